import errno
import os
import pickle
import runpy
import zipfile

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.storage import local
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file

DATA = np.random.default_rng(0).bytes(700_001)


@pytest.fixture(params=["local", "remote", "cached", "without ranges"])
def stored(request, web):
    """Gives a function from a served file's name to its `StoredFile`, and a cache for it."""
    (web.folder / "a").write_bytes(DATA)
    os.utime(web.folder / "a", (0, 0))
    web.ranges = request.param != "without ranges"
    root = web.folder if request.param == "local" else web.url
    cache = None if request.param == "remote" else Cache(300_000)
    return lambda name: pickle.loads(pickle.dumps(find_file(f"{root}/{name}"))), cache


def test_ranges_match_slices(stored):
    file, cache, rng = stored[0]("a"), stored[1], np.random.default_rng(0)
    for longest in (1, 100, 300_000):
        sizes = rng.integers(longest + 1, size=12)
        offsets = rng.integers(len(DATA) - sizes + 1)
        offsets[1] = min(offsets[0] + sizes[0], len(DATA) - sizes[1])
        expected = b"".join(DATA[at : at + n] for at, n in zip(offsets, sizes, strict=True))
        assert file.read_ranges(offsets, sizes, cache).tobytes() == expected
    assert file.read_ranges(offsets[:0], sizes[:0], cache).size == 0
    for start, stop in [(0, None), (-5, None), (699_990, 10**9), (9, 3)]:
        assert file.read(start, stop, cache) == DATA[start:stop]
    with pytest.raises(jb.DataError, match="ends at byte 700,001") as caught:
        file.read_ranges(np.array([700_000]), np.array([2]), cache)
    assert not isinstance(caught.value, SourceError)


def test_libraries_can_read_the_file_object(stored, web):
    find, cache = stored
    with h5py.File(web.folder / "b.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1000), compression="gzip")
    with zipfile.ZipFile(web.folder / "c.zip", "w") as archive:
        archive.writestr("x", DATA)
    with find("b.h5").open(cache) as opened, h5py.File(opened) as file:
        assert file["x"][990:].tolist() == list(range(990, 1000))
    with find("c.zip").open(cache) as opened, zipfile.ZipFile(opened) as archive:
        assert archive.read("x") == DATA


@pytest.mark.parametrize("content", [DATA[::-1], DATA[:10], DATA + b"x", None], ids=range(4))
def test_a_changed_file_is_an_error(stored, web, content):
    file, cache = stored[0]("a"), stored[1]
    with file.open(cache) as opened:
        if content is None:
            (web.folder / "a").unlink()
        else:
            (web.folder / "a").write_bytes(content)
            with pytest.raises(SourceError, match="/a' was changed"):
                opened.read(5)
    for read in (file.check, lambda: file.read(0, 5, cache), lambda: file.read(-5, None, cache)):
        with pytest.raises(SourceError, match=r"/a' .*removed"):
            read()


@pytest.fixture
def on_disk(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    os.utime(tmp_path / "a", (0, 0))
    return find_file(tmp_path / "a")


def test_a_change_during_the_read_is_noticed(on_disk, monkeypatch):
    def rewriting(*arguments, read=local.read_at):
        with open(on_disk.path, "r+b") as file:
            file.write(b"new")
        return read(*arguments)

    monkeypatch.setattr(local, "_NO_WAIT", 0)
    monkeypatch.setattr(local, "read_at", rewriting)
    with pytest.raises(SourceError, match="was changed"):
        on_disk.read()


def test_no_call_asks_for_more_than_macos_allows(on_disk, monkeypatch):
    asked = []

    def recording(descriptor, buffers, offset):
        asked.append(len(buffers[0]))
        return asked[-1]

    monkeypatch.setattr(local, "_NO_WAIT", 0)
    monkeypatch.setattr(local, "read_at", recording)
    on_disk.read_into(np.empty(2**31 + 5, np.uint8).data, [(0, 0, 2**31 + 5)])
    assert max(asked) < 2**31 < sum(asked)


def test_files_are_read_without_the_calls_that_windows_lacks(on_disk, monkeypatch):
    for name in ("pread", "preadv", "posix_fadvise", "RWF_NOWAIT"):
        monkeypatch.delattr(os, name, raising=False)
    read, out = runpy.run_path(local.__file__)["read"], bytearray(8)
    listed = on_disk.path, on_disk.stamp, on_disk.inode
    read(*listed, memoryview(out), [(9000, 0, 5), (3, 5, 8)], wait=False)
    assert out == DATA[9000:9005] + DATA[3:6]
    with pytest.raises(jb.DataError, match="ends at byte 700,001"):
        read(*listed, memoryview(out), [(700_000, 0, 8)], wait=False)


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs Linux")
@pytest.mark.parametrize(("warm", "advised"), [(3, []), (1, [(9000, 4), (300, 4)])])
def test_only_a_cold_disk_is_asked_ahead(on_disk, monkeypatch, warm, advised):
    calls, advice = [], []

    def preadv(descriptor, buffers, offset, flags, read=os.preadv):
        calls.append(offset)
        if len(calls) > warm:
            raise BlockingIOError
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, size, how: advice.append((at, size)))
    found = on_disk.read_ranges(np.array([0, 4, 9000, 300]), np.full(4, 4)).tobytes()
    assert (found, advice) == (DATA[:8] + DATA[9000:9004] + DATA[300:304], advised)


@pytest.mark.parametrize(("code", "outage"), [(errno.EIO, True), (errno.EACCES, False)])
def test_a_failing_disk_is_an_outage(on_disk, monkeypatch, code, outage):
    def failing(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing)
        with pytest.raises(jb.DataError, match=os.strerror(code)) as caught:
            on_disk.read()
    assert isinstance(caught.value, SourceError) == outage
