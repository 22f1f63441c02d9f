import ntpath
import os
import unicodedata

import pytest

import jaxbatch as jb
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import find_file, list_files, spelled_out, split_pattern
from tests.helpers import write_files


def files_of(root):
    return jb.Files(root, label=None)


def names(root):
    return list(files_of(root).names)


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
    assert files_of(root).skipped == {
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
    listing = list_files(root)
    assert [file.name for file in listing.files] == ["alias.a", "file.a", "outside/b.a", "real/z.a"]
    assert len(listing.skipped) == len(links) - 3
    assert names(root) == ["file.a", "outside/b.a", "real/z.a"]  # a source has each file once
    (tmp_path / "link to root").symlink_to(root)
    assert names(tmp_path / "link to root") == names(root)
    assert names(root / "outside" / ".." / "out") == ["b.a"]


def test_several_roots_that_overlap(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/1", "a/sub/2", "b/3", "b/4"], b"x"))
    roots = [tmp_path / "b/3", str(tmp_path / "a"), tmp_path / "a/sub"]
    assert names(roots) == ["a/1", "a/sub/2", "b/3"]
    assert names([tmp_path / "b", tmp_path / "b/3"]) == ["3", "4"]


def test_odd_files_keep_their_place_among_plain_ones(tmp_path):
    spellings = ["a", "e\u0301", "é", "f/x", "late", "z"]
    root = write_files(tmp_path, {name: name.encode() for name in spellings})
    os.utime(root / "late", ns=(0, 2**63 + 5))  # which fits no `int64`
    source, order = files_of(root), ["a", "f/x", "late", "z", "e\u0301", "é"]
    assert [source[row]["data"].decode() for row in range(6)] == order
    assert [source.locate(row) for row in range(6)] == [str(root / name) for name in order]


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    # Permissions don't stop root, but a path that is too long stops everyone.
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    with pytest.raises(jb.DataError, match="ddd' cannot be listed"):
        files_of(tmp_path)


@pytest.fixture(params=["local", "http", "memory"])
def root(request, web):
    """The same files, as a path or a URL."""
    names = ["s-09.tar", "s-10.tar", "S-11.TAR", "sub/a b.tar", "odd[1].tar", "notes.txt"]
    files = {name: name.encode() for name in [*names, "__MACOSX/x.tar", ".hidden.tar"]}
    write_files(web.folder / "data", files)
    if request.param != "memory":
        yield f"{web.url if request.param == 'http' else web.folder}/data"
        return
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe({f"/data/{name}": content for name, content in files.items()})
    yield "memory://data"
    memory.rm("/data", recursive=True)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([""], ["S-11.TAR", "odd[1].tar", "s-09.tar", "s-10.tar", "sub/a b.tar"]),
        (["/s-10.tar", "/notes.txt", "/sub/"], ["s-10.tar", "notes.txt", "sub/a b.tar"]),
        (["/s-{09..10}.tar"], ["s-09.tar", "s-10.tar"]),
        (["/*.txt", "/odd[1].tar"], ["notes.txt", "odd[1].tar"]),
        (["/**/*.tar"], ["odd[1].tar", "s-09.tar", "s-10.tar", "sub/a b.tar"]),
    ],
)
def test_paths_name_the_same_files_on_every_store(root, paths, expected):
    files = find_files([root + path for path in paths], suffixes=(".tar",)).files
    assert [file.read().decode() for file in files] == expected
    assert [file.path for file in files] == [f"{root}/{name}" for name in expected]


def test_a_listing_is_the_same_on_every_store(root):
    assert names(f"{root}/s*/*.tar") == ["sub/a b.tar"]
    assert names([f"{root}/sub", f"{root}/notes.txt"]) == ["notes.txt", "sub/a b.tar"]
    assert files_of(root).skipped[f"{root}/.hidden.tar"] == "hidden"


def test_paths_that_name_nothing_or_a_file_twice(root):
    for path in ("nothing", "*.zip", "s-{09..12}.tar", "s-{3..1}.tar", "s-{0..9999999999}.tar"):
        with pytest.raises(jb.DataError, match=r"does not exist|from 1 to 1,000,000 files"):
            find_files(f"{root}/{path}")
    with pytest.raises(jb.DataError, match=r"data' has no '\.h5' files"):
        find_files(root, suffixes=(".h5",))
    with pytest.raises(jb.DataError, match="data' is not a file"):
        find_file(root)
    with pytest.raises(ValueError, match=r"s-09\.tar' twice"):
        find_files([f"{root}/s-09.tar", f"{root}/s-*"])


def test_a_shard_whose_link_is_broken_is_not_passed_over(tmp_path):
    (write_files(tmp_path, {"a.tar": b"x"}) / "b.tar").symlink_to("nowhere")
    for path in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(jb.DataError, match=r"b\.tar' (is a broken link|does not exist)"):
            find_files(path, suffixes=(".tar",))


def test_roots_on_two_drives_are_named_in_full(tmp_path, monkeypatch):
    def as_on_windows(paths):
        raise ValueError("Paths don't have the same drive")

    write_files(tmp_path, {"c/a": b"x", "d/a": b"x"})
    monkeypatch.setattr(os.path, "commonpath", as_on_windows)
    assert names([tmp_path / "d", tmp_path / "c"]) == [f"{tmp_path}/c/a", f"{tmp_path}/d/a"]


def test_a_file_url_may_name_a_drive(monkeypatch):
    monkeypatch.setattr(os.path, "splitdrive", ntpath.splitdrive)
    urls = ["file:///C:/data", "file:////server/share/data", "file:///data"]
    assert spelled_out(urls) == ["C:/data", "//server/share/data", "/data"]


def test_a_pattern_may_start_at_the_top_of_a_disk(monkeypatch):
    assert split_pattern("/*/*.jpg") == ("/", "*/*.jpg")
    assert split_pattern("*/*.jpg") == (os.getcwd(), "*/*.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "abspath", ntpath.normpath)
        found = split_pattern("D:/*/*.jpg")
    assert found == ("D:\\", "*/*.jpg")
