import os
import unicodedata

import pytest

import jaxbatch as jb
from jaxbatch.storage.listing import list_files
from tests.helpers import write_files


def names(root):
    return [file.name for file in list_files(root).files]


def test_order_is_by_name_whatever_the_order_of_creation(tmp_path):
    expected = ["10.a", "2.a", "B.a", "a b/c.a", "a.a", "a/z/deep.a", "é.a"]
    assert names(write_files(tmp_path / "1", dict.fromkeys(expected, b"x"))) == expected
    assert names(write_files(tmp_path / "2", dict.fromkeys(expected[::-1], b"x"))) == expected


def test_accents_sort_alike_in_both_unicode_forms(tmp_path):
    for form in ("NFC", "NFD"):
        files = {unicodedata.normalize(form, name): b"x" for name in ("é", "f")}
        assert names(write_files(tmp_path / form, files)) == ["f", "é"]


def test_hidden_files_and_system_clutter_are_reported_as_skipped(tmp_path):
    clutter = [".DS_Store", "._a.txt", ".git/HEAD", "Thumbs.db", "__MACOSX/a.txt"]
    root = write_files(tmp_path / ".hidden root", dict.fromkeys(["a.txt", *clutter], b"x"))
    os.mkfifo(root / "pipe.txt")
    assert names(root) == ["a.txt"]
    assert list_files(root).skipped == {
        **{str(root / name.split("/")[0]): "hidden" for name in clutter},
        str(root / "pipe.txt"): "not a regular file",
    }


def test_links_are_followed_and_each_folder_comes_once(tmp_path):
    write_files(tmp_path, {"root/real/z.a": b"x", "out/b.a": b"x", "c.a": b"x", "other.a": b"x"})
    root = tmp_path / "root"
    links = {
        "alias.a": "real/z.a",
        "alias": "real",
        "outside": "../out",
        "outside2": "../out",
        "file.a": "../c.a",
        "broken.a": "nowhere",
        "self": "self",
        "up": "..",
        "real/loop": "..",
        "../out/back": ".",
    }
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert names(root) == ["alias.a", "file.a", "outside/b.a", "real/z.a"]
    assert len(list_files(root).skipped) == len(links) - 3
    (tmp_path / "link to root").symlink_to(root)
    assert names(tmp_path / "link to root") == names(root)
    assert names(root / "outside" / ".." / "out") == ["b.a"]


def test_several_roots_that_overlap(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/1", "a/sub/2", "b/3", "b/4"], b"x"))
    roots = [tmp_path / "b/3", str(tmp_path / "a"), tmp_path / "a/sub"]
    assert names(roots) == ["a/1", "a/sub/2", "b/3"]


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    # Permissions don't stop root, but a path that is too long stops everyone.
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    with pytest.raises(jb.DataError, match="ddd' cannot be listed"):
        list_files(tmp_path)
