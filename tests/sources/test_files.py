import os
import pickle

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import read_all, write_files
from tests.pictures import encoded, photograph

PETS = {"cat/b.JPG": b"meow\0", "cat/old/a.png": b"purr", "dog/c.jpg": b"woof", "notes.txt": b"?"}


def test_rows_are_the_files_in_order_of_name(tmp_path):
    source = jb.Files(write_files(tmp_path, PETS))
    fields = source.read([2, 0, 2, 1])
    names = ["dog/c.jpg", "cat/b.JPG", "dog/c.jpg", "cat/old/a.png"]
    assert fields["name"].tolist() == names
    assert fields["data"].tolist() == [PETS[name] for name in names]
    assert (fields["label"].tolist(), source.classes) == ([1, 0, 1, 0], ("cat", "dog"))
    assert fields.keys() == {"data", "name", "label"}
    assert source.skipped == {str(tmp_path / "notes.txt"): "not in a class folder"}
    assert source.locate(2) == str(tmp_path / "dog" / "c.jpg")
    np.testing.assert_equal(read_all(pickle.loads(pickle.dumps(source))), read_all(source))


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.jpg", ("cat/b.JPG", "dog/c.jpg")),
        ("**/*.txt", ("notes.txt",)),
        (["old/*", "c.*"], ("cat/old/a.png", "dog/c.jpg")),
    ],
)
def test_patterns(tmp_path, pattern, names):
    source = jb.Files(write_files(tmp_path, PETS), pattern=pattern, label=None)
    assert (source.names, source.classes, source[0].keys()) == (names, None, {"data", "name"})


def test_a_kind_is_told_by_name_or_else_by_content(tmp_path):
    picture = encoded(photograph(8, 8))
    write_files(tmp_path, PETS | {"dog/empty.jpg": b"", "dog/unnamed": picture, "dog/x": b""})
    source = jb.Files(tmp_path, kind=jb.Images.KIND)
    assert source.names[2:] == ("dog/c.jpg", "dog/empty.jpg", "dog/unnamed")
    assert (source[3]["data"], list(source.skipped.values())) == (b"", ["not an image"] * 2)


def test_a_glob_names_files_from_the_folder_before_its_wildcard(tmp_path):
    source = jb.Files(write_files(tmp_path, PETS) / "*" / "*.jpg")
    assert (source.names, source.classes, source[0]["label"]) == (("dog/c.jpg",), ("cat", "dog"), 1)


def test_folders_that_are_all_numbers_sort_by_value(tmp_path):
    write_files(tmp_path, dict.fromkeys(["10/a", "2/a", "-1/a"], b"x"))
    assert jb.Files(tmp_path).classes == ("-1", "2", "10")
    assert jb.FileBlocks(tmp_path, label="folder").classes == ("-1", "10", "2")
    assert read_all(jb.Files(tmp_path, classes=range(-1, 11)))["label"].tolist() == [0, 11, 3]


def test_a_flat_folder_is_told_to_go_without_labels(tmp_path):
    write_files(tmp_path, {"a.jpg": b"x"})
    with pytest.raises(jb.DataError, match=r"not in a class folder.*label=None"):
        jb.Files(tmp_path)
    assert len(jb.Files(tmp_path, label=None)) == 1


def test_a_file_is_read_only_if_its_data_is_wanted(tmp_path):
    os.utime(write_files(tmp_path, PETS) / "dog/c.jpg", (0, 0))
    source = jb.Files(tmp_path)
    loader = jb.Loader(source, 1, order="sequential")
    write_files(tmp_path, {"dog/c.jpg": b"bark"})
    assert loader[2]["label"].tolist() == [1]
    with pytest.raises(SourceError, match=r"c\.jpg' was changed"):
        source.read([2])


def test_odd_names(tmp_path):
    names = ["a/e\u0301 [1].x", os.fsdecode(b"a/\xff.x")]
    source = jb.Files(write_files(tmp_path, dict(zip(names, [b"1", b"2"], strict=True))))
    assert read_all(source)["data"].tolist() == [b"1", b"2"]
    assert source.names[0] == "a/\xe9 [1].x"
    assert len(source.fingerprint()) == 32


def test_a_url_is_fetched_once_and_all_at_once(web):
    files = {f"{number % 2}/{number}.x": os.urandom(100) for number in range(16)}
    local, remote = jb.Files(write_files(web.folder, files)), jb.Files(web.url + "/", cache_bytes=0)
    web.requests.clear()
    web.delay, web.most_at_once = 0.05, 0
    for _ in range(2):
        np.testing.assert_equal(read_all(remote), read_all(local))
    assert (len(web.requests), remote.fingerprint()) == (16, local.fingerprint())
    assert web.most_at_once > 1
