import errno
import os
from pathlib import Path

import pytest

from jaxbatch.storage import atomic
from jaxbatch.storage.atomic import replacing


def write(path, content, then=lambda: None):
    with replacing(path) as temporary:
        Path(temporary).write_bytes(content)
        then()


@pytest.mark.parametrize("name", ["a.bin", "é" * 127])
def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path, name):
    path, seen = tmp_path / name, []
    write(path, b"old")
    write(path, b"new", lambda: seen.append(path.read_bytes()))
    assert (seen, path.read_bytes(), os.listdir(tmp_path)) == ([b"old"], b"new", [name])


def test_a_temporary_name_is_cut_between_characters(tmp_path):
    with replacing(tmp_path / ("a" + "é" * 120)) as temporary:
        assert os.fsencode(os.path.basename(temporary)).decode().startswith(".a" + "é" * 99 + ".")


def test_ctrl_c_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    write(tmp_path / "a", b"old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a", b"new", interrupt)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_links_and_permissions_are_kept(tmp_path):
    write(tmp_path / "real", b"old")
    (tmp_path / "real").chmod(0o440)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o440


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/a'"):
        write(tmp_path / "missing" / "a", b"")
    with pytest.raises(IsADirectoryError):
        write(tmp_path, b"")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        write(tmp_path / "pipe", b"")


@pytest.fixture
def refusals(monkeypatch):
    """Acts as Windows, which removes no read-only file, and refuses a replace for each item."""
    left = []

    def replace(*paths, real=os.replace):
        if left:
            raise PermissionError(errno.EACCES, left.pop())
        real(*paths)

    def unlink(path, real=os.unlink):
        if not os.stat(path).st_mode & 0o200:
            raise PermissionError(errno.EACCES, "Access is denied")
        real(path)

    monkeypatch.setattr(atomic, "_ON_WINDOWS", True)
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "unlink", unlink)
    return left


def test_windows_waits_for_a_reader_to_close_the_file(tmp_path, refusals):
    refusals += ["Access is denied"] * 2
    write(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"new"


def test_a_file_that_windows_never_gives_up_stays_as_it_was(tmp_path, refusals, monkeypatch):
    write(tmp_path / "a", b"old")
    (tmp_path / "a").chmod(0o444)
    refusals += ["Access is denied"] * 100
    monkeypatch.setattr(atomic, "_BUSY_SECONDS", 0.1)
    with pytest.raises(PermissionError, match=r"open or read-only\. Close.*/a'"):
        write(tmp_path / "a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}
