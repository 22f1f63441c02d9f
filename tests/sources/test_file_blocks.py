import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import read_all, run_python, write_files

either_cache = pytest.mark.parametrize("cache_bytes", [0, 2**20])


@either_cache
@pytest.mark.parametrize("size", [1, 7, 512])
def test_blocks_match_a_plain_read(tmp_path, size, cache_bytes):
    rng = np.random.default_rng(0)
    lengths = {"a.y": 1, "b/c.x": 512, "b/d/e.y": 513, "f.x": 1536, "g.z": 511}
    files = {name: rng.bytes(length) for name, length in lengths.items()}
    expected = [
        (data[at : at + size], "xyz".index(name[-1]), (str(tmp_path / name), at))
        for name, data in files.items()
        for at in range(0, len(data), size)
    ]
    source = jb.FileBlocks(write_files(tmp_path, files), block_size=size, cache_bytes=cache_bytes)
    assert (len(source), source.classes) == (len(expected), ("x", "y", "z"))
    reads = [np.arange(len(source)), np.arange(0), *rng.integers(len(source), size=(8, 20))]
    with ThreadPoolExecutor(4) as pool:
        for rows, fields in zip(reads, pool.map(source.read, reads), strict=True):
            assert fields["block"].shape == (len(rows), size)
            for place, row in enumerate(rows):
                data, label, location = expected[row]
                assert fields["block"][place].tobytes() == data.ljust(size, b"\0")
                assert (fields["length"][place], fields["label"][place]) == (len(data), label)
                assert source.locate(row) == location


def test_extensions_of_odd_names(tmp_path):
    odd = ["a.JPG", "b.jpg", "c.tar.gz", "Makefile", "d.", "v1.2/e", "new\nline *[?].Jpg"]
    files = dict.fromkeys([*odd, os.fsdecode(b"\xff\xfe.gz")], b"x")
    source = jb.FileBlocks(write_files(tmp_path, {**files, "empty.png": b""}))
    assert source.classes == ("", "gz", "jpg")
    assert read_all(source)["label"].tolist() == [0, 2, 2, 1, 0, 2, 0, 1]
    assert source.skipped == {str(tmp_path / "empty.png"): "empty"}
    assert len(source.fingerprint()) == 32


def test_labels_by_folder(tmp_path):
    write_files(tmp_path, dict.fromkeys(["Dogs/old/a.x", "cats/b.x", "README"], b"x"))
    source = jb.FileBlocks(tmp_path, label="folder")
    assert (source.classes, read_all(source)["label"].tolist()) == (("Dogs", "cats"), [0, 1])
    assert source.skipped == {str(tmp_path / "README"): "not in a class folder"}


def test_labels_by_function(tmp_path):
    write_files(tmp_path, {"a": b"10", "b": b"9", "c": b"?"})
    source = jb.FileBlocks(tmp_path, label=lambda p: None if p.name == "c" else int(p.read_text()))
    assert (source.classes, read_all(source)["label"].tolist()) == ((9, 10), [1, 0])
    with pytest.raises(ValueError, match=r"labelling '.*/c'"):
        jb.FileBlocks(tmp_path, label=lambda path: int(path.read_text()))


def test_a_fixed_class_list(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.jpg", "b.txt", "c.png"], b"x"))
    classes = ["txt", "pdf", ".JPG"]
    with pytest.raises(jb.DataError, match=r"c\.png' is of class 'png'.*unknown=\"skip\""):
        jb.FileBlocks(tmp_path, classes=classes)
    source = jb.FileBlocks(tmp_path, classes=classes, unknown="skip")
    assert source.classes == ("txt", "pdf", "jpg")
    assert read_all(source)["label"].tolist() == [2, 0]


def test_a_linked_file_comes_once_even_if_its_target_is_left_out(tmp_path):
    write_files(tmp_path, {"libz.so.1": b"x"})
    for link in ("a.so", "libz.so"):
        (tmp_path / link).symlink_to("libz.so.1")
    assert jb.FileBlocks(tmp_path).files == (str(tmp_path / "libz.so.1"),)
    source = jb.FileBlocks(tmp_path, classes=["so"], unknown="skip")
    assert source.files == (str(tmp_path / "a.so"),)
    assert source.skipped[str(tmp_path / "libz.so")] == f"the same as {source.files[0]!r}"


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(jb.DataError, match=r"nowhere' does not exist.*Check the path"):
        jb.FileBlocks(tmp_path / "nowhere")
    with pytest.raises(jb.DataError, match=f"{tmp_path.name}' has no files.*Name a folder"):
        jb.FileBlocks(tmp_path)
    with pytest.raises(jb.DataError, match="1 skipped as hidden, 1 skipped as empty"):
        jb.FileBlocks(write_files(tmp_path, {".a": b"x", "b": b""}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size must be from 1"),
        ({"label": "suffix"}, ValueError, "'suffix'.*'extension', 'folder'"),
        ({"label": lambda path: 0.5}, TypeError, "str or an int"),
        ({"classes": "txt"}, TypeError, "must be a list"),
        ({"classes": {"txt", "jpg"}}, TypeError, "must be a list"),
        ({"classes": ["txt", "TXT"]}, ValueError, "each once"),
    ],
)
def test_bad_options(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        jb.FileBlocks(write_files(tmp_path, {"a.txt": b"x"}), **options)


@either_cache
@pytest.mark.parametrize("content", [b"1" * 20, b"1" * 7, b"2" * 8, None])
def test_a_file_that_changes_after_listing_stops_the_run(tmp_path, cache_bytes, content):
    write_files(tmp_path, {"a": b"0" * 4, "b": b"1" * 8})
    os.utime(tmp_path / "b", (0, 0))
    source = jb.FileBlocks(tmp_path, block_size=4, cache_bytes=cache_bytes)
    if content is None:
        (tmp_path / "b").unlink()
    else:
        write_files(tmp_path, {"b": content})
    assert source.read(np.array([0]))["block"].tobytes() == b"0000"
    with pytest.raises(SourceError, match=r"b' was changed.*Make the source again"):
        source.read(np.array([1]))
    with pytest.raises(SourceError):
        list(jb.Loader(source, 3, on_error="mask"))


def test_a_url_gives_what_the_folder_does(web):
    files = {"a.x": os.urandom(700_000), "b/c d.y": b"12345"}
    local = jb.FileBlocks(write_files(web.folder, files))
    remote = jb.FileBlocks(web.url + "/")
    assert remote.read([len(local) - 1])["block"][0, :6].tobytes() == b"12345\0"
    assert web.sent < 1000
    np.testing.assert_equal(read_all(remote), read_all(local))
    assert remote.fingerprint() == local.fingerprint()
    assert remote.locate(len(local) - 1) == (f"{web.url}/b/c d.y", 0)


def test_it_pickles_without_its_blocks(tmp_path):
    source = jb.FileBlocks(write_files(tmp_path, {"a.x": os.urandom(100_000)}))
    fields, pickled = read_all(source), pickle.dumps(source)
    assert len(pickled) < 2000
    np.testing.assert_equal(read_all(pickle.loads(pickled)), fields)


def test_a_stable_split_keeps_files_on_their_side(tmp_path):
    def held_out():
        source = jb.FileBlocks(tmp_path, block_size=2)
        _, part = jb.split(source, 0.5, stable=True)
        return {source.locate(row)[0] for row in part.source_rows(np.arange(len(part)))}

    write_files(tmp_path, {f"m{number}": b"abcd" for number in range(20)})
    before = held_out()
    write_files(tmp_path, {f"a{number}": b"abcd" for number in range(5)})
    assert {path for path in held_out() if os.path.basename(path)[0] == "m"} == before


def test_a_relative_root_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"corpus/a": b"xy"}))
    source = jb.FileBlocks("corpus/", block_size=2)
    os.chdir("corpus")
    assert read_all(source)["block"].tobytes() == b"xy"


def test_a_state_follows_the_data_and_not_its_place(tmp_path):
    files = {"a.x": b"1" * 900, "b.y": b"2" * 900}
    state = jb.Loader(jb.FileBlocks(write_files(tmp_path / "0", files)), 2).state_dict()
    shutil.copytree(tmp_path / "0", tmp_path / "moved", copy_function=shutil.copy)
    write_files(tmp_path / "moved", {".DS_Store": b"x"})
    assert jb.Loader(jb.FileBlocks(tmp_path / "moved", cache_bytes=0), 2).state_dict() == state
    for number, change in enumerate([{"a.x": b"3" * 900}, {"a.x": b"1" * 901}, {"c.x": b"1"}], 1):
        changed = jb.FileBlocks(write_files(tmp_path / str(number), files | change))
        with pytest.raises(ValueError, match="other data"):
            jb.Loader(changed, 2).load_state_dict(state)


def test_offsets_past_4_gib_and_the_limit_on_rows(tmp_path):
    with open(tmp_path / "sparse.img", "wb") as file:
        file.seek(2**33)
        file.write(b"end")
    source = jb.FileBlocks(tmp_path)
    last = source.read(np.array([len(source) - 1]))
    assert (last["block"][0, :4].tobytes(), last["length"].tolist()) == (b"end\0", [3])
    with pytest.raises(ValueError, match=r"2,147,483,649 rows.*limit is 2,147,483,647.*larger"):
        jb.FileBlocks(tmp_path, block_size=4)


@pytest.mark.slow
def test_more_files_than_may_be_open(tmp_path):
    write_files(tmp_path, {f"{number}.a": b"x" for number in range(300)})
    code = """
        import resource, jaxbatch as jb
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(int(b.valid.sum()) for b in jb.Loader(jb.FileBlocks(".", cache_bytes=0), 256)))
    """
    assert run_python(code, cwd=tmp_path) == "300\n"
