"""The cache's folder: a file for each entry, shared by all of a user's processes without locks.

An entry is written under another name and then renamed. Its bytes are cut into pages, each with a
checksum, so that a few rows can be read and verified alone. An entry that is missing, cut or
damaged is just a miss, so nothing needs to be synced.

A quota shows only when a write is refused. The process that meets it halves the folder, and tells
the others the new bound in `bound.tmp`, which expires as any temporary file does.

Version 2 of a file: the value's bytes, its description in JSON, and the description's length as 4
bytes, in pages of 4,092 bytes (the last may be shorter). Each page is followed by its CRC-32,
started from the first 32 bits of the file's name plus the page's number. Numbers are little-endian.
The description lists the name, type and shape of each array, and is null for plain bytes.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
import threading
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch.errors import warn
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.local import LARGEST_READ, READ_FLAGS, read_at
from jaxbatch.storage.urls import is_url, shown

Key = tuple[str | int, ...]
Value = bytes | np.ndarray | dict[str, np.ndarray]  # the last is an index
Destination = tuple[int, memoryview]  # an offset in an entry, and the buffer to fill from there

DEFAULT_BYTES = 100 * 2**30
_PAGE, _DATA = 4096, 4092
_SOUND = 0x2144DF1C  # the CRC-32 of any bytes that are followed by their own
_SURVEYS = 32  # other processes write too, so the folder is measured this often as it fills
_ABANDONED_SECONDS = 3600  # a temporary file of this age was left by a killed process
_LOWERED = "bound.tmp"


class CacheFolder:
    """Keeps entries in a private folder inside `root`, which is made at the first write."""

    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        if root is None:
            caches = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
            root = os.environ.get("JAXBATCH_CACHE_DIR") or os.path.join(caches, "jaxbatch")
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"cache_dir must be a path, None or False, but it is {root!r:.80}.")
        if is_url(root):
            raise ValueError(f"cache_dir must be a local folder, but it is {shown(str(root))!r}.")
        self.root = os.path.abspath(os.path.expanduser(root))
        self._user = os.getuid() if hasattr(os, "getuid") else 0
        self._path = os.path.join(self.root, f"entries-v2-{self._user}", "")
        self._bound = _bound()
        self._lock, self._born = threading.Lock(), time.time()
        self._allowance = 0  # what may be written before the next survey
        self._full_until = 0.0
        self._private = self._unusable = self._warned = False
        _remove_outdated(os.path.join(self.root, f"entries-v1-{self._user}"))

    def has(self, key: Key) -> bool:
        """Whether there is a file for the entry."""
        return os.path.exists(_locate(self._path, key)[0])

    def read(self, key: Key) -> Any:
        """Returns an entry, or `None`."""
        path, seed = _locate(self._path, key)
        if not (self._private or self._is_private()):
            return None
        try:
            with open(path, "rb", buffering=0) as file:
                data = _verified(memoryview(file.readall()), seed)
            length = int.from_bytes(data[-4:], "little")
            return _decoded(json.loads(data[-4 - length : -4]), data, len(data) - 4 - length)
        except (OSError, ValueError, TypeError):
            return None

    def read_parts(self, key: Key, parts: Sequence[Destination]) -> bool:
        """Fills each part's buffer. Returns whether the entry is there and sound."""
        if not (self._private or self._is_private()):
            return False
        path, seed = _locate(self._path, key)
        try:
            descriptor = os.open(path, READ_FLAGS)
            try:
                for offset, room in parts:
                    _read_part(descriptor, seed, offset, room)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return False
        return True

    def write(self, key: Key, value: Value, evict: bool) -> None:
        """Stores an entry if there is room. Only to `evict` does it replace this run's own."""
        data, description = _encoded(value)
        if not self._reserve((len(data) + len(description)) // _DATA * _PAGE + 2 * _PAGE, evict):
            return
        bound, (path, seed) = self._bound, _locate(self._path, key)
        temporary = f"{path}.{os.urandom(6).hex()}.tmp"
        try:
            with open(temporary, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                _write_pages(file, data, description + len(description).to_bytes(4, "little"), seed)
            os.replace(temporary, path)
        except FileNotFoundError:  # Somebody removed the folder.
            self._allowance = 0
        except OSError as error:
            if error.errno in (errno.EDQUOT, errno.ENOSPC):
                with self._lock, contextlib.suppress(OSError):
                    self._give_back(bound, error)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _is_private(self) -> bool:
        """In a shared place such as /tmp, another user could have made the folder first."""
        with contextlib.suppress(OSError):
            status = os.lstat(os.path.dirname(self._path))
            self._private = os.name == "nt" or (
                status.st_uid == self._user and not status.st_mode & 0o022
            )
        return self._private

    def _reserve(self, size: int, evict: bool) -> bool:
        with self._lock:
            if size > self._allowance and not self._unusable and time.time() >= self._full_until:
                try:
                    self._survey(size, evict)
                except OSError as error:
                    self._unusable = True
                    warn(
                        f"The cache folder {self._path!r} cannot be used: {error.strerror}. Pass "
                        "another cache_dir, or cache_dir=False to do without one."
                    )
            if size > self._allowance:
                return False
            self._allowance -= size
            return True

    def _give_back(self, bound: int, error: OSError) -> None:
        """Makes room for the user's own files, after a write under `bound` found none."""
        total = sum(taken for _, taken, _ in self._entries())
        is_first = self._bound == bound  # or another thread or process has lowered it since
        if is_first:
            self._bound = min(bound, total // 2)
        self._survey(0, evict=False)
        if not is_first:
            return
        lowered = Path(self._path, _LOWERED)
        with contextlib.suppress(OSError):
            try:
                lowered.touch(0o600, exist_ok=False)
            except FileExistsError:  # Workers meet a quota together, and one warning will do.
                self._warned = True
            lowered.write_text(str(self._bound), "ascii")
        if not self._warned:
            self._warned = True
            warn(
                f"The cache folder {self._path!r} ran out of room: {error.strerror}. It gave back "
                f"half of what it held, and now keeps at most {self._bound:,} bytes. Pass a "
                "cache_dir with more room, or set JAXBATCH_CACHE_DIR_BYTES to what you can spare."
            )

    def _entries(self) -> list[tuple[float, int, str]]:
        """Returns each entry's last use, bytes and path, and heeds a bound that was lowered."""
        entries, abandoned = [], time.time() - _ABANDONED_SECONDS
        for entry in list(os.scandir(self._path)):
            with contextlib.suppress(OSError, ValueError):  # another process may be changing it
                status = entry.stat()
                if entry.name.endswith(".tmp") and status.st_mtime < abandoned:
                    os.unlink(entry.path)
                elif entry.name == _LOWERED:
                    self._bound = min(self._bound, int(Path(entry).read_bytes()))
                else:
                    taken = -(-status.st_size // _PAGE) * _PAGE
                    entries.append((max(status.st_atime, status.st_mtime), taken, entry.path))
        return entries

    def _survey(self, size: int, evict: bool) -> None:
        """Measures the folder, and evicts the entries used longest ago to make an allowance."""
        start = time.time()
        os.makedirs(self.root, exist_ok=True)
        os.makedirs(self._path, 0o700, exist_ok=True)
        if not self._is_private():
            raise PermissionError(0, "other users can write to it")
        entries = self._entries()
        total = sum(taken for _, taken, _ in entries)
        bound = min(self._bound, (total + shutil.disk_usage(self._path).free) // 2)
        wanted = max(size, bound // _SURVEYS) if size <= bound else 0
        for used, taken, path in sorted(entries):
            if total + wanted <= bound or (total <= bound and used >= self._born and not evict):
                break
            with contextlib.suppress(OSError):
                os.unlink(path)
            total -= taken
        self._allowance = min(max(wanted, bound // _SURVEYS), bound - total)
        if size > self._allowance:  # Spend at most a hundredth of the time on looking again.
            self._full_until = time.time() + 100 * (time.time() - start)


def bytes_of(value: bytes | np.ndarray) -> memoryview:
    """Returns the bytes of a value, in C order."""
    return bytes_in(value).data if isinstance(value, np.ndarray) else memoryview(value)


def _encoded(value: Value) -> tuple[memoryview, bytes]:
    """Returns a value's bytes and its description."""
    if isinstance(value, bytes):
        return memoryview(value), b"null"
    arrays: dict[Any, np.ndarray] = value if isinstance(value, dict) else {None: value}
    data = b"".join(map(bytes_of, arrays.values())) if isinstance(value, dict) else value
    kinds = [[name, _descr(array.dtype), array.shape] for name, array in arrays.items()]
    return bytes_of(data), json.dumps(kinds).encode()


def _decoded(description: Any, data: bytes, size: int) -> Value:
    """Undoes `_encoded`, for a value in the first `size` bytes of `data`."""
    if description is None:
        return data[:size]
    arrays, start = {}, 0
    for name, descr, shape in description:
        array = np.ndarray(shape, np.lib.format.descr_to_dtype(descr), data, start)
        arrays[name], start = np.require(array, requirements="A"), start + array.nbytes
    if start != size:
        raise ValueError("The entry is not as it is described.")
    return arrays.get(None, arrays)


@functools.cache
def _remove_outdated(path: str) -> None:
    """Frees the space of entries in an earlier format. `rmtree` follows no link."""
    shutil.rmtree(path, ignore_errors=True)


@functools.lru_cache(2**14)  # a full shuffle asks once for each row
def _locate(folder: str, key: Key) -> tuple[str, int]:
    """Returns an entry's path, and what its checksums start from."""
    text = "\0".join(map(str, key)).encode("utf-8", "surrogatepass")
    name = hashlib.sha256(text).hexdigest()[:40]
    return folder + name, int(name[:8], 16)


def _descr(dtype: np.dtype) -> Any:
    if dtype.names is not None:
        return np.lib.format.drop_metadata(dtype).descr
    return dtype.str if np.dtype(dtype.str) == dtype else dtype.name  # as for bfloat16


def _bound() -> int:
    given = os.environ.get("JAXBATCH_CACHE_DIR_BYTES") or str(DEFAULT_BYTES)
    if not given.isdecimal():
        raise ValueError(f"JAXBATCH_CACHE_DIR_BYTES must be a whole number, but it is {given!r}.")
    return int(given)


def _write_pages(file: Any, data: memoryview, ending: bytes, seed: int) -> None:
    whole, step = len(data) // _DATA * _DATA, 256 * _DATA
    pieces = [data[start : min(start + step, whole)] for start in range(0, whole, step)]
    for piece in [*pieces, memoryview(bytes(data[whole:]) + ending)]:
        out: list[bytes | memoryview] = []
        for start in range(0, len(piece), _DATA):
            page = piece[start : start + _DATA]
            out += page, zlib.crc32(page, seed).to_bytes(4, "little")
            seed += 1
        file.write(b"".join(out))


def _read_part(descriptor: int, seed: int, offset: int, room: memoryview) -> None:
    """Fills `room` from `offset` in an entry, or raises `ValueError`."""
    while len(room) > LARGEST_READ:
        _read_part(descriptor, seed, offset, room[:LARGEST_READ])
        offset, room = offset + LARGEST_READ, room[LARGEST_READ:]
    first, skip = divmod(offset, _DATA)
    size, place = len(room), 0
    pages = memoryview(bytearray((skip + size + _DATA - 1) // _DATA * _PAGE))
    count = read_at(descriptor, (pages,), first * _PAGE)
    for number, start in enumerate(range(0, count, _PAGE), seed + first):
        page = pages[start:count][:_PAGE]
        if zlib.crc32(page, number) != _SOUND:
            raise ValueError("A page is damaged.")
        data = page[skip:-4][: size - place]
        room[place : place + len(data)] = data
        place, skip = place + len(data), 0
    if place < size:
        raise ValueError("The entry is cut short.")


def _verified(pages: memoryview, seed: int) -> bytes:
    """Returns the pages without their checksums, or raises `ValueError`."""
    cut = [pages[start : start + _PAGE] for start in range(0, len(pages), _PAGE)]
    if any(zlib.crc32(page, number) != _SOUND for number, page in enumerate(cut, seed)):
        raise ValueError("A page is damaged.")
    return b"".join(page[:-4] for page in cut)
