import io
import os
import zipfile

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.array_files import SAVERS, save_hdf5
from tests.helpers import read_all

RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.integers(256, size=(40, 512), dtype=np.uint8),
    "y": RNG.integers(75, size=40),
    "fortran": np.asfortranarray(RNG.normal(size=(40, 3, 2)).astype(np.float32)),
    "big_endian": np.arange(80, dtype=">i2").reshape(40, 2),
    "flag": RNG.random(40) < 0.5,
}
ROWS = np.array([39, 0, 1, 2, 17, 17, 5])


each_format = pytest.mark.parametrize("name", SAVERS)
either_cache = pytest.mark.parametrize("cache_bytes", [0, 2**20])


@each_format
@either_cache
def test_files_read_as_the_arrays_that_were_saved(tmp_path, name, cache_bytes):
    SAVERS[name](tmp_path / name, **ARRAYS)
    source = jb.Arrays(tmp_path / name, cache_bytes=cache_bytes)
    np.testing.assert_equal(source.read(ROWS), {k: v[ROWS] for k, v in ARRAYS.items()})
    assert source.fingerprint() == jb.Arrays(ARRAYS).fingerprint()
    batch = jb.Loader(source, 40, order="sequential")[0]
    np.testing.assert_equal({name: np.asarray(array) for name, array in batch.items()}, ARRAYS)


@either_cache
@pytest.mark.parametrize("field", ARRAYS)
@pytest.mark.parametrize("version", [(1, 0), (3, 0)])
def test_an_npy_file_is_one_field_of_its_name(tmp_path, field, cache_bytes, version):
    with open(tmp_path / "images.npy", "wb") as file:
        np.lib.format.write_array(file, ARRAYS[field], version)
    source = jb.Arrays(str(tmp_path / "images.npy"), cache_bytes=cache_bytes)
    np.testing.assert_equal(source.read(ROWS), {"images": ARRAYS[field][ROWS]})


def test_a_dict_takes_any_kind_of_array(tmp_path):
    x = np.arange(160).reshape(40, 4)
    np.save(tmp_path / "x.npy", x)
    save_hdf5(tmp_path / "x.h5", x=x)
    with h5py.File(tmp_path / "x.h5") as file:
        data = {
            "list": x.tolist(),
            "jax": jnp.asarray(x, jnp.bfloat16),
            "strided": np.repeat(x, 2, axis=1)[:, ::2],
            "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
            "hdf5": file["x"],
        }
        loader = jb.Loader(data, 7)
        batch = loader[0]
        assert loader.state_dict()["fingerprint"]["rows"] == 40
    assert batch["jax"].dtype == jnp.bfloat16
    assert all(batch[name].tolist() == x[batch.index].tolist() for name in data)


def test_an_hdf5_group_has_fields_under_each_of_its_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["b/c/x"], file["a"] = [1, 2], h5py.SoftLink("/b")
    assert jb.Arrays(tmp_path / "a.h5")[1] == {"a/c/x": 2, "b/c/x": 2}
    assert jb.Arrays(tmp_path / "a.h5", fields=["b/c/x"])[1] == {"b/c/x": 2}


def test_hdf5_groups_and_links(tmp_path):
    save_hdf5(tmp_path / "a.h5", **{"train/x": [1, 2]})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["alias"], file["train/loop"] = h5py.SoftLink("/train/x"), h5py.SoftLink("/")
    np.testing.assert_equal(
        read_all(jb.Arrays(tmp_path / "a.h5")), {"alias": [1, 2], "train/x": [1, 2]}
    )
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["lost"] = h5py.ExternalLink("gone.h5", "x")
    with pytest.raises(jb.DataError, match=r"'lost' in .*a\.h5' is a link that leads nowhere"):
        jb.Arrays(tmp_path / "a.h5")
    assert len(jb.Arrays(tmp_path / "a.h5", fields=["alias"])) == 2


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"x": [1, 2, 3], "y": [1, 2]}, ValueError, "'x' has 3, 'y' has 2. Make them the same"),
        ({"x": [1], "y": {1: 2}.values()}, TypeError, "'y' is a dict_values. Convert it"),
        ({"x": np.array([np.ones(1), np.ones(2)], object)}, ValueError, "use jb.Sequences"),
        ({"x": [1], b"x": [2]}, ValueError, "Two fields are named 'x'"),
        ({"x": [[1], [1, 2]]}, ValueError, "'x' is not one array.*same shape"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "'x' is a masked array"),
        ({"x": 3}, ValueError, "'x' is a single value"),
        ({"x": []}, jb.DataError, "no rows"),
        ({0: [1]}, TypeError, "name must be a str"),
        ({}, ValueError, "no arrays"),
    ],
)
def test_bad_dicts(data, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(data, 2)


def test_fields_leaves_out_what_cannot_be_loaded(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=[1, 2], names=np.array([{}, {}]), classes=[0, 1, 2])
    with pytest.raises(jb.DataError, match=r"a\.npz.*'names' holds Python objects.*fields="):
        jb.Arrays(path)
    with pytest.raises(jb.DataError, match=r"a\.npz.*'x' has 2, 'classes' has 3"):
        jb.Arrays(path, fields=["x", "classes"])
    with pytest.raises(jb.DataError, match=r"Unknown field 'z'.*'x', 'names'"):
        jb.Arrays(path, fields=["z"])
    np.testing.assert_equal(read_all(jb.Arrays(path, fields=["x"])), {"x": [1, 2]})


@pytest.mark.parametrize("name", [*SAVERS, "a.npy"])
@either_cache
def test_missing_and_truncated_files(tmp_path, name, cache_bytes):
    path = tmp_path / name
    with pytest.raises(jb.DataError, match=f"{name}' does not exist"):
        jb.Arrays(path)
    SAVERS.get(name, lambda path, x: np.save(path, x))(path, x=ARRAYS["x"])
    for size in (path.stat().st_size - 30, 1000, 40, 7, 0):
        os.truncate(path, size)
        with pytest.raises(jb.DataError, match=name):
            jb.Arrays(path, cache_bytes=cache_bytes)


@pytest.mark.parametrize(
    ("name", "cache_bytes"), [("plain.npz", 2**20), ("fft75.npz", 2**20), ("fft75.npz", 0)]
)
def test_a_flipped_bit_in_an_archive_is_found(tmp_path, name, cache_bytes):
    SAVERS[name](tmp_path / name, x=ARRAYS["x"])
    content = bytearray((tmp_path / name).read_bytes())
    content[10_000] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jb.DataError, match=f"{name}' is truncated or damaged"):
        jb.Arrays(tmp_path / name, cache_bytes=cache_bytes)


def test_a_header_that_claims_a_terabyte(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("a.npy", "a.npz"):
        with pytest.raises(jb.DataError, match="needs 1,000,000,000,000 bytes, and it has 0"):
            jb.Arrays(tmp_path / name)


def test_fingerprint_sees_any_one_value():
    x = np.zeros((3000, 1000), np.uint8)
    seen = {jb.Arrays({"x": x}).fingerprint(), jb.Arrays({"y": x}).fingerprint()}
    for row in (0, 1048, 1049, 2000, 2999):
        x[row, 5] = 1
        seen.add(jb.Arrays({"x": x}).fingerprint())
    assert len(seen) == 7


def test_a_dict_of_fields_renames(tmp_path):
    arrays = {"x_train": np.arange(3), "x_test": np.arange(2)}
    np.savez(tmp_path / "a.npz", **arrays)
    for data in (arrays, tmp_path / "a.npz"):
        assert jb.Arrays(data, fields={"x": "x_test"}).read(np.array([1]))["x"].tolist() == [1]


@each_format
@either_cache
def test_many_files_are_one_source(tmp_path, name, cache_bytes):
    for number, part in enumerate([slice(0, 3), slice(3, 20), slice(20, 40)]):
        SAVERS[name](tmp_path / f"{number}{name}", **{k: v[part] for k, v in ARRAYS.items()})
    np.savez(tmp_path / "1.npz", **{k: v[:0] for k, v in ARRAYS.items()})
    (tmp_path / "test").mkdir()
    np.savez(tmp_path / "test" / "0.npz", **ARRAYS)
    for paths in (tmp_path / "*.*", sorted(tmp_path.glob("*.*")), tmp_path.glob("*.*"), tmp_path):
        source = jb.Arrays(paths, cache_bytes=cache_bytes)
        np.testing.assert_equal(source.read(ROWS), {k: v[ROWS] for k, v in ARRAYS.items()})
        assert source.fingerprint() == jb.Arrays(ARRAYS).fingerprint()


@either_cache
def test_files_may_differ_only_in_the_width_of_a_type(tmp_path, cache_bytes):
    np.savez(tmp_path / "a.npz", x=np.uint8([1]), id=["a"])
    np.savez(tmp_path / "b.npz", x=np.uint16([300]), id=["longer"])
    found = jb.Arrays(tmp_path, cache_bytes=cache_bytes).read([1, 0])
    assert (found["x"].tolist(), found["id"].tolist()) == ([300, 1], ["longer", "a"])
    for odd, message in [
        ({"x": [0.5], "id": ["c"]}, r"uint8 \(\) in .*a\.npz', but of float64 \(\) in .*c\.npz"),
        ({"x": np.uint8([[1, 2]]), "id": ["c"]}, r"uint8 \(2,\) in .*c\.npz"),
        ({"x": np.uint8([1])}, r"c\.npz': Only one of this and .*a\.npz' has 'id'.*fields="),
    ]:
        np.savez(tmp_path / "c.npz", **odd)
        with pytest.raises(jb.DataError, match=message):
            jb.Arrays(tmp_path)
    assert len(jb.Arrays(tmp_path, fields=["x"])) == 3


@either_cache
def test_npy_files_go_side_by_side_by_name_and_end_to_end_by_number(tmp_path, cache_bytes):
    expected = {"x": ARRAYS["x"], "y": ARRAYS["y"]}
    for name, array in expected.items():
        np.save(tmp_path / f"{name}.npy", array)
        for number, part in enumerate(np.split(array, [5, 30])):
            np.save(tmp_path / f"{name}_{number}.npy", part)
    for pattern in ("?.npy", "*_*.npy"):
        source = jb.Arrays(tmp_path / pattern, cache_bytes=cache_bytes)
        np.testing.assert_equal(read_all(source), expected)
    (tmp_path / "y_1.npy").rename(tmp_path / "y_3.npy")
    with pytest.raises(jb.DataError, match=r"'x' \(3 of them\) and of 'y' \(3\) are not numbered"):
        jb.Arrays(tmp_path / "*_*.npy")
    assert len(jb.Arrays(tmp_path / "*_*.npy", fields=["x"])) == 40


@either_cache
def test_text_and_dates_are_host_fields(tmp_path, cache_bytes):
    names, days = ["é", "b", "b", "longer"], np.arange(4).astype("datetime64[D]")
    np.savez(tmp_path / "a.npz", x=range(4), name=names, day=days, title="A title", notes=None)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["name"], file["title"] = range(4), names, "A title"
        file["fixed"] = np.char.encode(names)
    given = {"x": range(4), "name": np.array(names), "note": [None, "a", None, b"\0"], "path": None}
    others = [
        (tmp_path / "a.npz", {"day": days.tolist()}),
        (tmp_path / "a.h5", {"fixed": names}),
        (given, {"note": given["note"]}),
    ]
    for data, expected in others:
        source = jb.Arrays(data, cache_bytes=cache_bytes)
        found = source.read(range(4))
        assert {k: v.tolist() for k, v in found.items()} == {
            "x": [0, 1, 2, 3],
            "name": names,
            **expected,
        }
        assert found["name"].dtype == object
        assert [a.tolist() for a in source.runs("name")] == [["é", "b", "longer"], [1, 2, 1]]
    texts = {jb.Arrays(data, fields=["name"]).fingerprint() for data, _ in others}
    assert len(texts) == 1
    assert jb.Arrays({"name": names[::-1]}).fingerprint() not in texts


def test_a_batch_of_cifar():
    batch = {
        b"batch_label": b"training batch 1 of 5",
        b"labels": [6, 9],
        b"data": np.arange(6, dtype=np.uint8).reshape(2, 3),
        b"filenames": [b"frog.png", b"truck.png"],
    }
    row = jb.Arrays(batch)[1]
    np.testing.assert_equal(row, {"labels": 9, "data": [3, 4, 5], "filenames": b"truck.png"})
    assert jb.Arrays(batch, fields={"y": b"labels", "x": "data"})[0].keys() == {"x", "y"}


def test_tensors_in_a_dict():
    torch = pytest.importorskip("torch")
    half, tracked = torch.tensor([1.5, 2], dtype=torch.bfloat16), torch.ones(2, requires_grad=True)
    assert jb.Arrays({"half": half, "tracked": tracked})[0] == {"half": 1.5, "tracked": 1}


@either_cache
def test_bfloat16_as_jax_saves_it(tmp_path, cache_bytes):
    x = jnp.array([[1.5, -2], [3, 1e30]], jnp.bfloat16)
    jnp.save(tmp_path / "x.npy", x)
    jnp.savez(tmp_path / "x.npz", x=x)
    save_hdf5(tmp_path / "x.h5", x=np.asarray(x))
    for data in (*tmp_path.iterdir(), {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}):
        found = jb.Arrays(data, cache_bytes=cache_bytes).read([0, 1])["x"]
        assert (found.dtype, found.tolist()) == (x.dtype, x.tolist())
    assert jb.NpyFolder(tmp_path, axis=0)[0]["features"].tolist() == x.tolist()


@either_cache
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_has_a_field_for_each_column(tmp_path, cache_bytes):
    kind = np.dtype([("größe€", "u1"), ("at", [("xy", ">f4", 2)]), ("id", "S2")], align=True)
    table = np.array([(1, ([2, 3],), b"a"), (4, ([5, 6],), b"bc")], kind)
    np.save(tmp_path / "t.npy", table)
    np.savez_compressed(tmp_path / "t.npz", t=table)
    save_hdf5(tmp_path / "t.h5", t=table)
    for data, prefix, name in [
        (tmp_path / "t.npy", "", b"bc"),
        (tmp_path / "t.npz", "t/", b"bc"),
        (tmp_path / "t.h5", "t/", "bc"),
        ({"t": table}, "t/", b"bc"),
    ]:
        expected = {f"{prefix}größe€": 4, f"{prefix}at/xy": [5, 6], f"{prefix}id": name}
        np.testing.assert_equal(jb.Arrays(data, cache_bytes=cache_bytes)[1], expected)
        chosen = jb.Arrays(data, fields={"xy": f"{prefix}at/xy"}, cache_bytes=cache_bytes)
        assert jb.Loader(chosen, 2, order="sequential")[0]["xy"].tolist() == [[2, 3], [5, 6]]


def test_an_odd_member_can_be_left_out(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2])
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("odd.npy", b"no array")
    for name in ("reference", "time", "huge"):
        with h5py.File(save_hdf5(tmp_path / f"{name}.h5", x=[1, 2]), "a") as file:
            if name == "reference":
                file.create_dataset("odd", data=[file.ref] * 2, dtype=h5py.ref_dtype)
            elif name == "time":  # for which NumPy has no type
                h5py.h5d.create(file.id, b"odd", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
            else:
                file.create_dataset("odd", (2, 2**40), "u1")
    for path in tmp_path.iterdir():
        with pytest.raises(jb.DataError, match=f"{path.name}.*without 'odd'.*fields="):
            jb.Arrays(path)
        assert jb.Arrays(path, fields=["x"])[1] == {"x": 2}
    assert len(jb.Arrays({"x": [1, 2], "odd": [[1], []], 3: None}, fields=["x"])) == 2
