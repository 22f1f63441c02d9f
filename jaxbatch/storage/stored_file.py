"""A file, local or remote, as it was when it was listed. A read gives those bytes or an error."""

import contextlib
import dataclasses
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxbatch.offsets import Numbers
from jaxbatch.storage import fetching, local
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.mapping import Region, disk_faults
from jaxbatch.storage.remote import Store
from jaxbatch.storage.spans import Span, Spans
from jaxbatch.storage.stamps import Inode, Stamp
from jaxbatch.threads import check_cancelled

_OWN_CACHE_BYTES = 2**24  # for the headers that a library reads from a remote file, bit by bit
_NO_INODE = Inode(0, 0, [0])


# No field is ever set again, but a frozen one is slow to make, and a read makes one for each file.
@dataclasses.dataclass(slots=True, unsafe_hash=True)
class StoredFile:
    """Holds no handle, so it can be pickled and used by many threads.

    Every read raises `SourceError` if the file has changed or gone, or its store is down. A
    `cache` keeps only what is remote, since the system already caches local files.
    """

    path: str  # absolute, or a URL without its secrets
    stamp: Stamp
    inode: Inode = dataclasses.field(default=_NO_INODE, repr=False, compare=False)
    store: Store | None = dataclasses.field(default=None, repr=False, compare=False)
    location: str = dataclasses.field(default="", repr=False)  # in the store; may hold secrets
    only_whole: bool = dataclasses.field(default=False, repr=False)  # its server ignores ranges

    @classmethod
    def local(cls, path: str, status: os.stat_result) -> "StoredFile":
        """Returns the file at an absolute path, given what `os.stat` says of it."""
        inode = Inode(status.st_ctime_ns, hash(status.st_ino), [0])
        return cls(path, Stamp(status.st_size, status.st_mtime_ns), inode)

    @property
    def size(self) -> int:
        """Its bytes."""
        return self.stamp.size

    @property
    def is_remote(self) -> bool:
        """Whether it was named by a URL."""
        return self.store is not None

    @property
    def key(self) -> str:
        """Stands for this version of this file in the keys of a cache."""
        origin = self.inode.touched if self.store is None else self.store.identity
        parts = ascii((self.path, self.location, *self.stamp, origin))
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def check(self) -> None:
        """Raises unless the file is as it was."""
        if self.store is None:
            local.check_unchanged(self.path, self.stamp, self.inode)
        else:
            self.store.check(self.location, self.path, self.stamp)

    def read(self, start: int = 0, stop: int | None = None, cache: Cache | None = None) -> bytes:
        """Returns the bytes that slicing the whole file would."""
        start, stop, _ = slice(start, stop).indices(self.size)
        data = bytearray(max(stop - start, 0))
        self.read_into(memoryview(data), [(start, 0, len(data))], cache)
        return bytes(data)

    def read_ranges(
        self, offsets: Numbers, sizes: Numbers, cache: Cache | None = None
    ) -> UInt8[np.ndarray, " total"]:
        """Returns the ranges, end to end."""
        out = np.empty(sizes.sum(), np.uint8)
        self.read_into(out.data, Spans.end_to_end(offsets, sizes).merged().tolist(), cache)
        return out

    def read_into(
        self, buffer: memoryview, spans: Iterable[Span], cache: Cache | None = None
    ) -> None:
        """Fills each span of `buffer`."""
        read_all([FileRead(self, buffer, spans)], cache)

    def open(
        self, cache: Cache | None = None, buffer_size: int = io.DEFAULT_BUFFER_SIZE
    ) -> io.BufferedReader:
        """Returns a seekable file object, for one thread at a time."""
        return io.BufferedReader(_RawFile(self, cache), buffer_size)


class FileRead(NamedTuple):
    """The spans of a buffer that are to be filled from a file."""

    file: StoredFile
    buffer: memoryview
    spans: Iterable[Span]


def read_spans(
    files: Sequence[StoredFile],
    numbers: Numbers,
    spans: Spans,
    buffer: memoryview,
    cache: Cache,
    *,
    exact_ranges: bool = False,
) -> None:
    """Like `read_all`, for spans of bytes that each lie in the file of that number.

    A local file that is read often is mapped, for as long as no read has to wait for the disk: a
    map would wait for one page after another. With `exact_ranges` none is, since such rows are
    files that take far longer to decode.
    """
    maps, faults = cache.local_maps, disk_faults()

    def find(number: int, reads: int) -> Region | None:
        return None if (file := files[number]).is_remote else maps.find(file, reads, _mapped)

    if not exact_ranges:
        numbers, spans = maps.gather(find, numbers, spans, buffer)
    reads = (FileRead(files[number], buffer, own) for number, own in spans.by_part(numbers))
    if read_all(reads, cache, exact_ranges=exact_ranges) or disk_faults() > faults:
        maps.clear()


def read_all(
    reads: Iterable[FileRead], cache: Cache | None = None, *, exact_ranges: bool = False
) -> bool:
    """Does many reads, and waits for a cold disk or a remote store for all of them at once.

    `exact_ranges` says that each span serves only one row, so that no more than that is fetched.
    Returns whether it had to wait for a disk.
    """
    check_cancelled()
    cold, remote = [], []
    for file, buffer, spans in reads:
        if file.store is not None:
            source = fetching.Object(
                file.store, file.location, file.path, file.stamp, file.key, file.only_whole
            )
            remote.append((source, buffer, list(spans)))
        elif rest := local.read(file.path, file.stamp, file.inode, buffer, spans, wait=False):
            cold.append((file, buffer, rest))
    if remote:
        fetching.read(remote, cache, exact_ranges)
    for file, buffer, rest in cold:
        check_cancelled()
        local.read(file.path, file.stamp, file.inode, buffer, rest, wait=True)
    return bool(cold)


def _mapped(file: StoredFile) -> Region | None:
    with io.FileIO(file.path) as opened:
        local.check_unchanged(file.path, file.stamp, file.inode, opened.fileno())
        return Region.mapped(opened.fileno(), file.size, file.check)


@contextlib.contextmanager
def unchanged(files: Sequence[StoredFile]) -> Iterator[None]:
    """Raises if a local file changes before the block ends, whatever other error that caused.

    HDF5 reads zeros past the end of a file that was cut, and a cache outlives a file.
    """
    local_files = [file for file in files if not file.is_remote]
    try:
        yield
    except Exception:
        for file in local_files:
            file.check()
        raise
    for file in local_files:
        file.check()


class _RawFile(io.RawIOBase):
    def __init__(self, file: StoredFile, cache: Cache | None) -> None:
        self._file, self._cache, self._position, self.name = file, cache, 0, file.path
        self._descriptor: int | None = None
        if file.is_remote:
            self._own_cache = Cache(_OWN_CACHE_BYTES, False)
            return
        try:
            self._descriptor = os.open(file.path, local.READ_FLAGS)
        except OSError as error:
            raise local.unreadable(file.path, error) from error

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("Cannot seek to before the start of a file.")  # as zipfile expects
        self._position = position
        return position

    def readall(self) -> bytes:
        data = bytearray(max(self._file.size - self._position, 0))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any, /) -> int:
        file, room = self._file, memoryview(buffer).cast("B")
        count = max(min(len(room), file.size - self._position), 0)
        spans = [(self._position, 0, count)]
        if self._descriptor is None:
            own = self._own_cache if count < fetching.BLOCK_BYTES else None
            file.read_into(room, spans, self._cache or own)
        else:
            check_cancelled()
            try:
                complete = local.fill(self._descriptor, room, spans)
                local.check_unchanged(file.path, file.stamp, file.inode, self._descriptor)
            except OSError as error:
                raise local.unreadable(file.path, error) from error
            if not complete:
                raise local.past_the_end(file.path, file.size)
        self._position += count
        return count

    def close(self) -> None:
        if self._descriptor is not None and not self.closed:
            os.close(self._descriptor)
        super().close()
