"""The cache's folder: a file for each entry, shared by all of a user's processes without locks.

An entry is written under another name and then renamed. It has a checksum for each page, so that a
few rows can be read and verified alone. One that serves many rows is verified whole, once, and then
mapped. An entry that is missing, cut or damaged is just a miss, so nothing needs to be synced.

A quota shows only when a write is refused. The process that meets it halves the folder, and tells
the others the new bound in `bound.tmp`, which expires as any temporary file does.

Version 3 of a file: the value's bytes, its description in JSON, and the description's length as 4
bytes. Then, for each page of 4,096 bytes of those (the last may be shorter), the CRC-32 of all up
to its end, XOR the first 32 bits of the file's name. Numbers are little-endian. The description
lists the name, type and shape of each array, and is null for plain bytes.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch.errors import warn
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.local import READ_FLAGS, fill
from jaxbatch.storage.mapping import Region
from jaxbatch.storage.urls import is_url, shown

Key = tuple[str | int, ...]
Value = bytes | np.ndarray | dict[str, np.ndarray]  # the last is an index
Destination = tuple[int, memoryview]  # an offset in an entry, and the buffer to fill from there

DEFAULT_BYTES = 100 * 2**30
TOKEN = ".run-"  # If a key's first item begins so, that item ends the name of the entry's file.
_IS_TOKEN = re.compile(rf"{re.escape(TOKEN)}[0-9a-f]+").fullmatch
_PAGE, _VERSION = 4096, 3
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
        self._path = os.path.join(self.root, f"entries-v{_VERSION}-{self._user}", "")
        self._bound = _bound()
        self._lock, self._born = threading.Lock(), time.time()
        self._allowance = 0  # what may be written before the next survey
        self._full_until = 0.0
        self._private = self._unusable = self._warned = False
        for version in range(1, _VERSION):
            _remove_outdated(os.path.join(self.root, f"entries-v{version}-{self._user}"))

    def size_of(self, key: Key) -> int:
        """Returns the bytes in an entry's file, or 0 if there is none."""
        with contextlib.suppress(OSError):
            return os.path.getsize(_locate(self._path, key)[0])
        return 0

    def read(self, key: Key) -> Any:
        """Returns an entry, or `None`."""
        with contextlib.suppress(OSError, ValueError, TypeError), self._opened(key) as entry:
            data = entry.read(0, entry.size)
            size = len(data) - 4 - int.from_bytes(data[-4:], "little")
            return _decoded(json.loads(bytes(data[size:-4])), data, size)
        return None

    def read_parts(self, key: Key, parts: Sequence[Destination]) -> bool:
        """Fills each part's buffer. Returns whether the entry is there and sound."""
        try:
            with self._opened(key) as entry:
                for offset, room in parts:
                    if room:  # NumPy copies without the GIL.
                        np.copyto(np.asarray(room), entry.read(offset, offset + len(room)))
        except (OSError, ValueError):
            return False
        return True

    def mapped(self, key: Key) -> Region | None:
        """Verifies and maps an entry. Raises `OSError` or `ValueError` unless it is sound."""
        with self._opened(key) as entry:
            version = _version(os.fstat(entry.descriptor))

            def check() -> None:
                if _version(os.stat(entry.path)) != version:
                    raise ValueError("The entry has changed.")

            if (region := Region.mapped(entry.descriptor, entry.size, check)) is not None:
                entry.read(0, entry.size)
            return region

    def write(self, key: Key, value: Value, evict: bool) -> None:
        """Stores an entry if there is room. Only to `evict` does it replace this run's own."""
        data, description = _encoded(value)
        if not self._reserve(
            (len(data) + len(description)) // (_PAGE - 4) * _PAGE + 2 * _PAGE, evict
        ):
            return
        bound, (path, seed) = self._bound, _locate(self._path, key)
        temporary = f"{path}.{os.urandom(6).hex()}.tmp"
        try:
            with open(temporary, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                ending = description + len(description).to_bytes(4, "little")
                file.writelines([data, ending, _checksums(data, ending, seed)])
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

    def remove_all(self, token: str) -> None:
        """Removes the entries whose keys begin with a token."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._path) if self._is_private() else ():
                if name.endswith(token):
                    with contextlib.suppress(OSError):
                        os.unlink(self._path + name)

    def _opened(self, key: Key) -> "_Entry":
        if not (self._private or self._is_private()):
            raise PermissionError(self._path)
        return _Entry(*_locate(self._path, key))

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


class _Entry:
    """An entry's open file.

    Attributes:
        size: Its bytes before the checksums.
    """

    def __init__(self, path: str, seed: int) -> None:
        self.path, self.descriptor, self._seed = path, os.open(path, READ_FLAGS), seed

    def __enter__(self) -> "_Entry":
        size = os.lseek(self.descriptor, 0, os.SEEK_END)
        self.size = size - 4 * -(-size // (_PAGE + 4))
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def read(self, start: int, stop: int) -> memoryview:
        """Returns some of its bytes, or raises `ValueError` if their pages are damaged."""
        first, last = start // _PAGE, -(-stop // _PAGE)
        size, skip = min(last * _PAGE, self.size) - first * _PAGE, 4 * (first == 0)
        # The checksum before the first page, which is 0 for the file's own first, and all others.
        data = np.empty(size + 4 * (last - first + 1), np.uint8).data
        spans = (first * _PAGE, 0, size), (self.size + 4 * first - 4 + skip, size + skip, len(data))
        if not (start < stop <= self.size and fill(self.descriptor, data, spans)):
            raise ValueError("The entry is cut short.")
        before = 0 if skip else int.from_bytes(data[size : size + 4], "little") ^ self._seed
        if zlib.crc32(data[:size], before) != int.from_bytes(data[-4:], "little") ^ self._seed:
            raise ValueError("The entry is damaged.")
        return data[start - first * _PAGE : stop - first * _PAGE]


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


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


def _decoded(description: Any, data: memoryview, size: int) -> Value:
    """Undoes `_encoded`, for a value in the first `size` bytes of `data`."""
    if description is None:
        return bytes(data[:size])
    arrays, start = {}, 0
    for name, descr, shape in description:
        array = np.ndarray(shape, np.lib.format.descr_to_dtype(descr), data.toreadonly(), start)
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
    token = str(key[0]) if key and _IS_TOKEN(str(key[0])) else ""
    return folder + name + token, int(name[:8], 16)


def _descr(dtype: np.dtype) -> Any:
    if dtype.names is not None:
        return np.lib.format.drop_metadata(dtype).descr
    return dtype.str if np.dtype(dtype.str) == dtype else dtype.name  # as for bfloat16


def _bound() -> int:
    given = os.environ.get("JAXBATCH_CACHE_DIR_BYTES") or str(DEFAULT_BYTES)
    if not given.isdecimal():
        raise ValueError(f"JAXBATCH_CACHE_DIR_BYTES must be a whole number, but it is {given!r}.")
    return int(given)


def _checksums(data: memoryview, ending: bytes, seed: int) -> bytes:
    """Returns what follows `data` and `ending` in an entry's file."""

    def pages(some: memoryview | bytes) -> Iterator[memoryview | bytes]:
        return (some[start : start + _PAGE] for start in range(0, len(some), _PAGE))

    whole = len(data) // _PAGE * _PAGE
    every = itertools.chain(pages(data[:whole]), pages(bytes(data[whole:]) + ending))
    sums = itertools.accumulate(every, lambda before, page: zlib.crc32(page, before), initial=0)
    return (np.fromiter(sums, np.uint32)[1:] ^ seed).astype("<u4").tobytes()
