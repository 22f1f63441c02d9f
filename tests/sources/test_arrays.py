import io
import os
import zipfile

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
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


def save_hdf5(path, options=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options or {}))


SAVERS = {
    "plain.npz": np.savez,
    "fft75.npz": np.savez_compressed,
    "plain.h5": save_hdf5,
    "gzip.HDF5": lambda path, **arrays: save_hdf5(path, {"compression": "gzip"}, **arrays),
}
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
        ({"x": ["a", "b"]}, TypeError, "'x' holds strings.*Convert it"),
        ({"x": [None, 1]}, TypeError, "'x' holds Python objects.*Convert it"),
        ({"x": np.zeros(2, "datetime64[s]")}, TypeError, "'x' holds values of type datetime64"),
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
    with pytest.raises(jb.DataError, match=f"{name}' cannot be read: No such file"):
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


@each_format
def test_a_file_on_disk_that_changes_is_an_error(tmp_path, name):
    SAVERS[name](tmp_path / name, x=ARRAYS["x"])
    source = jb.Arrays(tmp_path / name, cache_bytes=0)
    SAVERS[name](tmp_path / name, x=ARRAYS["x"][:30])
    with pytest.raises(jb.DataError, match=f"{name}' was changed.*again"):
        source.read(ROWS)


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
