import dataclasses
import io
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import plain, read_all, rows_of, run_python, slow_pad, write_files
from tests.servers import WebServer

RNG = np.random.default_rng(0)
NAMES = ["rest", "wave", "café au lait"]
MAPPING = "1 rest\n2 wave\n4 café au lait\n"


def npy(array, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asanyarray(array), **options)
    return buffer.getvalue()


@pytest.fixture
def data(tmp_path):
    """Seven files of 20 to 26 frames, in which frame `t` has the label `NAMES[t % 3]`."""
    arrays = [RNG.random((3, 20 + i, 2), np.float32) for i in range(7)]
    files = {f"features/S{i}.npy": npy(array) for i, array in enumerate(arrays)}
    files |= {f"truth/S{i}.txt": labels(20 + i).encode() for i in range(7)}
    files |= {"features/notes.txt": b"", "features/._S1.npy": b"x", "map.txt": MAPPING.encode()}
    write_files(tmp_path, files)
    return arrays


def labels(count):
    return "\n".join(NAMES[t % 3] for t in range(count))


def folder(root, **options):
    given = {"axis": 1, "labels": root / "truth", "mapping": root / "map.txt"}
    return jb.NpyFolder(root / "features", **given | options)


@pytest.mark.parametrize("cache_bytes", [0, 2000, 10**6])
@pytest.mark.parametrize("stride", [1, 4])
def test_batches_match_a_loop(tmp_path, data, stride, cache_bytes):
    source = folder(tmp_path, stride=stride, cache_bytes=cache_bytes)
    assert source.classes == (None, "rest", "wave", None, "café au lait")
    assert source.names == tuple(f"S{i}" for i in range(7))
    loader = jb.Loader(source, 8, order="sequential", buckets=[30])
    frames = [[[1, 2, 4][t % 3] for t in range(0, 20 + i, stride)] for i in range(7)]
    for batch in loader.stream(0, 2):
        expected = slow_pad([array[:, ::stride] for array in data], 30, axis=1)
        np.testing.assert_array_equal(batch["features"][:7], expected)
        np.testing.assert_array_equal(batch["labels"], slow_pad([*frames, []], 30, fill=-100))


@pytest.mark.parametrize("too_long", ["truncate", "crop"])
@pytest.mark.parametrize("shape", [(-1,), (3, -1, 25, 1), (2, 3, -1), (99, -1), (-1, 0), (0, -1)])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_cached_rows_give_the_batches_of_the_arrays_themselves(tmp_path, dtype, shape, too_long):
    lengths, axis = [5, 0, 17, 1, 12, 30, 8, 8, 3], shape.index(-1)
    arrays = [
        RNG.integers(1, 99, [n if s < 0 else s for s in shape]).astype(dtype) for n in lengths
    ]
    write_files(tmp_path, {f"{i}.npy": npy(array) for i, array in enumerate(arrays)})
    options = {"buckets": [8, 16], "too_long": too_long}
    loader = jb.Loader(jb.NpyFolder(tmp_path, axis=axis), 4, **options)
    for batch in loader.stream(0, 3 * len(loader)):
        starts = batch["start"].tolist() if too_long == "crop" else [0] * 4
        width = batch.mask.shape[1]
        for found, row, start in zip(batch["features"], batch.index.tolist(), starts, strict=True):
            kept = range(start, min(start + width, lengths[row]) if row >= 0 else 0)
            expected = slow_pad([arrays[row].take(kept, axis)], width, axis=axis)[0]
            np.testing.assert_array_equal(found, expected)


def test_cached_rows_take_another_fill_and_cannot_be_written_to(tmp_path, data):
    source = folder(tmp_path)
    read_all(source)
    source.description = dataclasses.replace(source.description, fill={"features": 7, "labels": -1})
    batch = jb.Loader(source, 7, order="sequential", buckets=[30])[0]
    np.testing.assert_array_equal(batch["features"], slow_pad(data, 30, axis=1, fill=7))
    assert (batch["labels"][:, -1] == -1).all()
    with pytest.raises(ValueError, match="read-only"):
        source.read(np.array([0]))["features"][0][:] = 0


def test_the_cache_stays_within_its_budget(tmp_path, data):
    source = folder(tmp_path, cache_bytes=4000)
    read_all(source)
    for path in (tmp_path / "features").iterdir():
        path.unlink()
    source.read(np.arange(4))  # all labels, and 86 frames of 24 bytes with 256 more a row
    with pytest.raises(SourceError, match=r"S4\.npy' was changed"):
        source.read(np.array([4]))


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "i8", "f2", ">f4", "f8", ">c8"])
def test_whatever_np_save_writes_reads_as_np_load_reads_it(tmp_path, dtype, cache_bytes):
    whole = (RNG.random((4, 3, 12)) * 99 * (RNG.random((4, 3, 12)) < 0.7)).astype(dtype)
    files = [npy(whole), npy(np.asfortranarray(whole)), npy(whole[:, :, :0]), npy(whole[..., ::5])]
    files += [npy(whole, version=(2, 0)), npy(whole, version=(3, 0)), npy(whole) + b"trailing"]
    write_files(tmp_path, {f"{i}.NPY": content for i, content in enumerate(files)})
    source = jb.NpyFolder(tmp_path, axis=-1, cache_bytes=cache_bytes)
    expected = slow_pad([np.load(tmp_path / f"{i}.NPY") for i in range(7)], 12, axis=2)
    for batch in jb.Loader(source, 7, order="sequential").stream(0, 2):
        np.testing.assert_array_equal(batch["features"], expected.astype(batch["features"].dtype))
        assert batch["features"].dtype.kind == expected.dtype.kind


def test_files_of_several_types_share_one(tmp_path):
    arrays = [np.int64([i]) for i in range(9)]
    arrays[1], arrays[3] = np.float32([0.5]), np.float64([0.25])
    write_files(tmp_path, {f"{i}.npy": npy(array) for i, array in enumerate(arrays)})
    batch = jb.Loader(jb.NpyFolder(tmp_path), 9, order="sequential")[0]
    assert batch["features"].tolist() == [array.tolist() for array in arrays]


def test_labels_and_features_are_cut_to_the_shorter_and_then_strided(tmp_path, data):
    write_files(
        tmp_path, {"truth/S0.txt": labels(24).encode(), "truth/S1.txt": labels(18).encode()}
    )
    source = folder(tmp_path, stride=2)
    rows = source.read(np.array([0, 1]))
    assert [len(row) for row in rows["labels"]] == source.lengths[:2].tolist() == [10, 9]
    np.testing.assert_array_equal(rows["features"][1], data[1][:, :18:2])


SAVED = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "accents apart": lambda text: text.replace("é", "e\u0301").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n") + "\n \n").encode(),
    "spaces": lambda text: (" " + text.replace(" ", "\t").replace("\n", " \xa0\n")).encode(),
    "spreadsheet": lambda text: "".join(f'"{line}",,\n' for line in text.splitlines()).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_files_work_as_people_save_them(tmp_path, data, form):
    files = {"truth/S0.txt": labels(20), "map.txt": MAPPING, "list.txt": "S3.txt\nS0\n"}
    write_files(tmp_path, {name: SAVED[form](text) for name, text in files.items()})
    source = folder(tmp_path, names=tmp_path / "list.txt")
    assert (source.names, source.classes[4]) == (("S3", "S0"), "café au lait")
    assert read_all(source)["labels"][1].tolist() == [[1, 2, 4][t % 3] for t in range(20)]


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,rest\n2,wave\n4,café au lait",
        '"1";"rest"\n"2";"wave"\n"4";"café au lait"',
        "# classes\nrest 1\nwave 2\ncafé au lait 4",
        "04: café au lait\n01: rest\n02: wave\n02: wave",
        "Actions, version 2\n\n1 rest\n2 wave\n4 café au lait",
        "Actions,\nid,name\n1,rest\n2,wave\n4,café au lait",
        "1,,rest\n2,,wave\n4,,café au lait",
        ";1;rest;\n;2;wave;\n;4;café au lait;",
        "1\trest\tstill\n2\twave\t\n4\tcafé au lait\ta drink",
        ",note,Name,classId\n0,a,rest,1\n1,b,wave,2\n2,c,café au lait,4",
    ],
)
def test_other_layouts_of_a_mapping(tmp_path, data, text):
    write_files(tmp_path, {"map.txt": text.encode()})
    assert folder(tmp_path).classes == (None, "rest", "wave", None, "café au lait")


def test_a_header_says_which_numbers_are_the_ids(tmp_path):
    write_files(
        tmp_path, {"a.npy": npy(np.zeros(2)), "a.txt": b"1\n0", "map": b"name,id\n0,1\n1,2"}
    )
    source = jb.NpyFolder(tmp_path, labels=tmp_path, mapping=tmp_path / "map")
    assert read_all(source)["labels"][0].tolist() == [2, 1]


def test_another_encoding_must_be_named(tmp_path):
    texts = {"шаги.txt": "шаги\nждёт", "map": "0 ждёт\n1 шаги", "list": "шаги"}
    write_files(tmp_path, {name: text.encode("cp1251") for name, text in texts.items()})
    np.save(tmp_path / "шаги.npy", np.zeros(2))
    options = {"labels": tmp_path, "mapping": tmp_path / "map", "names": tmp_path / "list"}
    with pytest.raises(jb.DataError, match=r"map' cannot be read as utf-8.*encoding="):
        jb.NpyFolder(tmp_path, **options)
    source = jb.NpyFolder(tmp_path, **options, encoding="cp1251")
    assert source.classes == ("ждёт", "шаги")
    assert read_all(source)["labels"][0].tolist() == [1, 0]


@pytest.mark.parametrize("frames", [5, 300_000])
def test_a_long_label_file_takes_little_more_memory_than_its_frames(tmp_path, frames):
    expected = np.arange(300_000) % 90
    text = "".join(f"{number}\n" for number in expected)
    write_files(tmp_path, {"a.npy": npy(np.zeros(frames, "u1")), "a.txt": text.encode()})
    make = jb.NpyFolder  # imported before the count begins
    tracemalloc.start()
    try:
        source = make(tmp_path, labels=tmp_path, cache_bytes=0)
        assert tracemalloc.get_traced_memory()[1] < 4e6 + 5 * frames
    finally:
        tracemalloc.stop()
    if frames == 5:
        assert "labels, but its features have 5 frames" in source.faults[0]
    else:
        np.testing.assert_array_equal(source.read(np.array([0]))["labels"][0], expected)


def test_labels_that_are_numbers_need_no_mapping(tmp_path):
    write_files(tmp_path, {"a.npy": npy(np.zeros(3))})
    np.savetxt(tmp_path / "a.txt", [3, -100, 12])
    assert read_all(jb.NpyFolder(tmp_path, labels=tmp_path))["labels"][0].tolist() == [3, -100, 12]


@pytest.mark.parametrize(
    ("texts", "without_header"),
    [
        (["0 1 2 3", "0 0 0 1"], [[1, 2, 3], [0, 0, 1]]),
        (["0 1 2 3", "0 1 2 3 4", "0 1 2"], [[1, 2, 3], [1, 2, 3], [1, 2]]),
        (["0 0 1", "0 0 2"], None),
        (["0 1 2 3", "1 1 2 3"], None),
        (["0 0 1 1 1", "0 0"], None),
    ],
)
def test_a_header_of_pandas_does_not_shift_the_labels(tmp_path, texts, without_header):
    def found(**options):
        source = jb.NpyFolder(tmp_path, labels=tmp_path, **options)
        return [row.tolist() for row in read_all(source)["labels"]]

    for number, text in enumerate(texts):
        np.save(tmp_path / f"{number}.npy", np.zeros(3))
        (tmp_path / f"{number}.txt").write_text(text.replace(" ", "\n"))
    as_labels = [[*map(int, text.split())][:3] for text in texts]
    assert found(skip_lines=0) == as_labels
    if without_header is None:
        assert found() == as_labels
    else:
        with pytest.raises(jb.DataError, match=r"0.txt', line 1, is '0'.*pass skip_lines=1"):
            found()
        assert found(skip_lines=1) == without_header


FAULTS = {
    "empty": ("features/S3.npy", b"", "it is empty"),
    "cut header": ("features/S3.npy", npy(np.zeros(3))[:40], "truncated or damaged"),
    "cut data": ("features/S3.npy", npy(np.zeros((3, 23, 2)))[:-1], "needs 1,104 bytes"),
    "not npy": ("features/S3.npy", b"<html>Not found</html>", "truncated or damaged"),
    "objects": ("features/S3.npy", npy(np.array([None])), "holds object"),
    "strings": ("features/S3.npy", npy(np.full((3, 23, 2), "a")), "holds <U1"),
    "shape": ("features/S3.npy", npy(np.zeros((3, 23, 1))), r"\(3, 23, 1\).*\(3, T, 2\)"),
    "scalar": ("features/S3.npy", npy(1.0), r"has shape \(\)"),
    "no labels": ("truth/S3.txt", None, "cannot be read: No such file"),
    "empty labels": ("truth/S3.txt", b"", "has 0 labels"),
    "unknown": ("truth/S3.txt", b"rest\n\nWave\n", "line 3, is 'Wave'.*perhaps to 'wave'"),
    "far": ("truth/S3.txt", labels(32).encode(), "has 32 labels.*23 frames"),
    "late start": ("truth/S3.txt", b"\n" * 4 + labels(19).encode(), "line 1, is blank"),
    "gap": ("truth/S3.txt", labels(23).replace("wave", "", 1).encode(), "line 2, is blank"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_or_masked(tmp_path, data, fault):
    name, content, message = FAULTS[fault]
    (tmp_path / name).unlink() if content is None else write_files(tmp_path, {name: content})
    with pytest.raises(jb.DataError, match=f"{name}'.*{message}"):
        jb.Loader(folder(tmp_path), 2)
    loader = jb.Loader(folder(tmp_path), 8, on_error="mask", order="sequential", buckets=[26])
    with pytest.warns(UserWarning, match="Masked row 3"):
        (batch,) = loader
    assert rows_of([batch]) == [0, 1, 2, 4, 5, 6]
    assert [(error.row, name in error.message) for error in loader.errors] == [(3, True)]
    data[3] = data[3][:, :0]
    np.testing.assert_array_equal(batch["features"][:7], slow_pad(data, 26, axis=1))


def test_a_bad_file_spoils_only_its_own_part_and_takes_no_width(tmp_path, data):
    write_files(tmp_path, {"features/S3.npy": b""})
    assert jb.Loader(folder(tmp_path), 2, on_error="mask").widths == (20, 21, 22, 24, 25, 26)
    for part in jb.split(folder(tmp_path), 0.5):
        assert [part.names[row] for row in part.faults] == ["S3"] * ("S3" in part.names)


@pytest.mark.parametrize("fault", ["cut data", "shape", "no labels", "unknown"])
def test_a_bad_file_with_a_header_moves_no_other_row(tmp_path, data, fault):
    clean = [plain(batch)[1] for batch in jb.Loader(folder(tmp_path), 2, buckets=3)]
    name, content, _ = FAULTS[fault]
    (tmp_path / name).unlink() if content is None else write_files(tmp_path, {name: content})
    with pytest.warns(UserWarning, match="Masked row 3"):
        batches = list(jb.Loader(folder(tmp_path), 2, buckets=3, on_error="mask"))
    assert [plain(b)[1] for b in batches] == [[-1 if r == 3 else r for r in rows] for rows in clean]


@pytest.mark.parametrize("name", ["features/S3.npy", "truth/S3.txt"])
@pytest.mark.parametrize("change", ["same size", "cut"])
def test_a_file_that_changes_later_stops_the_run(tmp_path, data, name, change):
    os.utime(tmp_path / name, (0, 0))  # the clock may not tick during so short a test
    source = folder(tmp_path)
    new = npy(data[3] + 1) if "npy" in name else labels(23).replace("rest", "wave").encode()
    write_files(tmp_path, {name: new if change == "same size" else new[:9]})
    with pytest.raises(SourceError, match=f"{name}' was changed"):
        list(jb.Loader(source, 2, on_error="mask"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 0}, r"no usual shape.*Try axis=1"),
        ({"axis": 5}, "no usual shape"),
        ({"shape": (3, 20, 2)}, "None at axis 1"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"labels": None}, "no use without labels"),
        ({"mapping": None}, "pass mapping="),
        ({"mapping": {0: "rest"}}, "dict from name to id"),
        ({"names": ["S1", "S9"]}, "has 'S9', but.*no such .npy file"),
        ({"names": ["S1", "S1.npy"]}, "'S1' twice"),
        ({"label": "truth"}, "goes in labels="),
        ({"classes": ["a"]}, "no use without label="),
        ({"names": []}, "names is empty"),
    ],
)
def test_bad_arguments(tmp_path, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Loader(folder(tmp_path, **options), 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no labels"),
        ("0 rest\nwave\n", "line 2, is 'wave'"),
        ("0 rest\n1 rest\n", "line 2.*already has the id 0"),
        ("0,rest,1\n1,wave,2\n", "numbers in columns 1 and 3.*header row"),
        ("0,rest\n1,wave\n2,a,b\n", "line 3.*laid out as the other lines"),
        ("2 actions\n\n0 rest\n1 wave\n", "line 1.*may be a title.*begin it with #"),
        ("999999999 rest\n", "id from 0 to 1,048,575"),
    ],
)
def test_bad_mappings(tmp_path, data, text, message):
    write_files(tmp_path, {"map.txt": text.encode()})
    with pytest.raises(jb.DataError, match=f"map.txt'.*{message}"):
        folder(tmp_path)


def test_a_sequence_that_is_too_long_is_named(tmp_path, data):
    with pytest.raises(jb.DataError, match=r"Row 6 \('S6'\) has length 26"):
        jb.Loader(folder(tmp_path), 2, buckets=[25])


@pytest.mark.slow
def test_more_files_than_may_be_open(tmp_path):
    write_files(tmp_path, {f"{i}.npy": npy(np.ones(1 + i % 5)) for i in range(600)})
    code = f"""
        import resource, numpy as np, jaxbatch as jb
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        print(sum(map(len, jb.NpyFolder({str(tmp_path)!r}).read(np.arange(600))["features"])))
    """
    assert run_python(code) == "1800\n"


def test_it_pickles_without_its_rows(tmp_path):
    arrays = [RNG.random(50_000 + i) for i in range(3)]
    write_files(tmp_path, {f"{i}.npy": npy(array) for i, array in enumerate(arrays)})
    source = jb.NpyFolder(tmp_path)
    read_all(source)
    packed = pickle.dumps(source)
    assert len(packed) < 5_000
    np.testing.assert_array_equal(pickle.loads(packed)[2]["features"], arrays[2])


def test_folders_give_classes(tmp_path):
    names = ["train/10/a", "train/2/deep/b", "train/2/c", "train/loose", "test/2/d", "test/10/e"]
    write_files(tmp_path, {f"{n}.npy": npy(np.full(at + 1, at)) for at, n in enumerate(names)})
    (tmp_path / "train/7").mkdir()
    source = jb.NpyFolder(tmp_path / "train", label="folder")
    assert (source.names, source.classes) == (("10/a", "2/c", "2/deep/b"), ("2", "7", "10"))
    for batch in jb.Loader(source, 3, order="sequential", buckets=[3]).stream(0, 2):
        assert batch["label"].tolist() == [2, 0, 0]
        assert batch["features"].tolist() == [[0, 0, 0], [2, 2, 2], [1, 1, 0]]
    assert jb.NpyFolder(tmp_path / "train", label="folder", names=["10/a"])[0]["label"] == 2
    with pytest.raises(jb.DataError, match=r"lacks '7'.*classes="):
        jb.NpyFolder(tmp_path / "test", label="folder")
    test = jb.NpyFolder(tmp_path / "test", label="folder", classes=source.classes)
    assert test.read([0, 1])["label"].tolist() == [2, 0]
    for options in ({"names": ["loose"]}, {"classes": ["2"]}):
        with pytest.raises(jb.DataError, match="is in none of the class folders"):
            jb.NpyFolder(tmp_path / "train", label="folder", **options)


def test_a_remote_folder_is_fetched_once_and_an_outage_is_no_bad_file(
    tmp_path, tmp_path_factory, data, monkeypatch
):
    monkeypatch.setenv("JAXBATCH_RETRY_SECONDS", "0")
    write_files(tmp_path, {"list.txt": b"S4\nS0\nS3\nS6", "features/S3.npy": b"damaged"})
    local = folder(tmp_path, names=tmp_path / "list.txt", stride=2)
    with WebServer(tmp_path) as web:
        urls = {"labels": "truth", "mapping": "map.txt", "names": "list.txt"}
        remote = jb.NpyFolder(
            f"{web.url}/features",
            **{option: f"{web.url}/{name}" for option, name in urls.items()},
            axis=1,
            stride=2,
            cache_bytes=0,
            cache_dir=tmp_path_factory.mktemp("cache"),
        )
        assert (remote.fingerprint(), list(remote.faults)) == (local.fingerprint(), [2])
        for web.down in (None, 503):
            for name, rows in remote.read([1, 0]).items():
                for found, expected in zip(rows, local.read([1, 0])[name], strict=True):
                    np.testing.assert_array_equal(found, expected)
        with pytest.raises(SourceError, match=r"S6\.npy' cannot be read"):
            remote.read([3])


def test_a_list_of_urls_is_refused_without_showing_them():
    with pytest.raises(ValueError, match=r"but got a list\.$"):
        jb.NpyFolder(["http://me:password@127.0.0.1/features"])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 2},
        {"buckets": [5], "too_long": "crop"},
        {"buckets": [6], "too_long": "drop", "padding_side": "left"},
        {"pack": 12},
    ],
)
def test_files_that_are_read_straight_into_a_batch_give_the_same_one(tmp_path, axis, options):
    rng = np.random.default_rng(0)
    arrays = [rng.random((n, 2, 3), np.float32) for n in rng.integers(10, size=45)]
    arrays = [np.ascontiguousarray(np.moveaxis(array, 0, axis)) for array in arrays]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number:02}.npy", array)
    source, expected = (
        jb.NpyFolder(tmp_path, axis=axis, cache_bytes=0),
        jb.Sequences(arrays, axis=axis),
    )
    for ours, theirs in (source, expected), (jb.concat([source] * 2), jb.concat([expected] * 2)):
        # Enough steps for the files to be mapped.
        batches = [jb.Loader(own, 16, **options).stream(0, 60) for own in (ours, theirs)]
        assert [*map(plain, batches[0])] == [*map(plain, batches[1])]
