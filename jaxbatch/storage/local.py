"""Reads parts of local files with ordinary read calls, and checks that they are unchanged."""

import contextlib
import io
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxbatch.errors import DataError, SourceError
from jaxbatch.storage.spans import Span
from jaxbatch.storage.stamps import Inode, Stamp, changed

READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # only Linux has it
LARGEST_READ = 2**30  # macOS refuses 2 GiB or more
_SLOW_SECONDS = 2e-4  # a byte that takes longer did not come from memory
_SAMPLE_BYTES = 2**12


def read(
    path: str, stamp: Stamp, inode: Inode, buffer: memoryview, spans: Iterable[Span], *, wait: bool
) -> Sequence[Span]:
    """Fills spans of `buffer` from a file, and then checks that it is unchanged.

    Unless it is to `wait`, it stops at the first span that is not in the page cache, asks the
    system to start on all the rest, and returns those. The disk then works on many at once.
    """
    try:
        descriptor = os.open(path, READ_FLAGS)
        try:
            if _NO_WAIT and not wait:
                spans = cold = _read_warm(descriptor, buffer, iter(spans))
                if cold and _ask_ahead(descriptor, cold):
                    return cold
            complete = fill(descriptor, buffer, spans)
            check_unchanged(path, stamp, inode, descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(path, error) from error
    if not complete:
        raise past_the_end(path, stamp.size)
    return ()


def fill(descriptor: int, buffer: memoryview, spans: Iterable[Span]) -> bool:
    """Fills each span of `buffer` with the open file's bytes. Returns whether it has them all."""
    for offset, place, stop in spans:
        while place < stop:
            count = read_at(descriptor, (buffer[place : min(stop, place + LARGEST_READ)],), offset)
            if not count:
                return False
            offset, place = offset + count, place + count
    return True


def check_unchanged(path: str, stamp: Stamp, inode: Inode, descriptor: int | None = None) -> None:
    """Raises unless a file, which may be open, is the one that was listed. Call it after a read.

    A copy can keep the stamp, but it touches the inode. So do a chmod and a new link, which are
    harmless. A touched file therefore passes if it has the same inode, and begins and ends as it
    did when it was first checked. Numbers of inodes alone prove nothing: ext4 gives that of a
    removed file to the next one, and some mounts number an untouched file anew.
    """
    try:
        status = os.stat(path if descriptor is None else descriptor)
        touched = status.st_ctime_ns != inode.touched
        is_another = touched and hash(status.st_ino) != inode.number
        if is_another or status.st_size != stamp.size or status.st_mtime_ns != stamp.modified:
            raise changed(path)
        if not inode.sample[0]:
            inode.sample[0] = _sample(path, stamp.size, descriptor)
        elif touched and inode.sample[0] != _sample(path, stamp.size, descriptor):
            raise changed(path)
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: str, error: OSError) -> DataError:
    """Returns the error for a failed read. Only a lack of permission is one file's own fault."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return changed(path)
    start = f"{path!r} cannot be read: {error.strerror or error}."
    if isinstance(error, PermissionError):
        return DataError(f"{start} Check its permissions.")
    return SourceError(f"{start} Check the disk or the mount, and resume.")


def past_the_end(path: str, size: int) -> DataError:
    """Returns the error for a range that an unchanged file does not have."""
    return DataError(
        f"{path!r} ends at byte {size:,}, short of what its contents describe. Copy it again."
    )


def _sample(path: str, size: int, descriptor: int | None) -> int:
    """Returns a checksum of a file's first and last bytes, which is never 0."""
    if descriptor is None:
        with io.FileIO(path) as file:
            return _sample(path, size, file.fileno())
    checksum = 0
    for offset in (0, size - _SAMPLE_BYTES) if size > _SAMPLE_BYTES else (0,):
        os.lseek(descriptor, offset, os.SEEK_SET)
        checksum = zlib.crc32(os.read(descriptor, _SAMPLE_BYTES), checksum)
    return checksum + 1


def _read_warm(descriptor: int, buffer: memoryview, spans: Iterator[Span]) -> Sequence[Span]:
    """Reads until a span would have to wait for the disk, and returns the spans that are left."""
    preadv, flags = os.preadv, _NO_WAIT  # The loop runs once for each row.
    try:
        for offset, place, stop in spans:
            count = preadv(descriptor, (buffer[place:stop],), offset, flags)
            if count != stop - place:
                return [(offset + count, place + count, stop), *spans]
    except OSError as error:
        left, start = [(offset, place, stop), *spans], time.perf_counter()
        if isinstance(error, BlockingIOError):
            return left
        os.pread(descriptor, 1, offset)  # This file system cannot tell, so the time has to.
        is_warm = time.perf_counter() - start < _SLOW_SECONDS
        return () if is_warm and fill(descriptor, buffer, left) else left
    return ()


def _ask_ahead(descriptor: int, spans: Sequence[Span]) -> bool:
    with contextlib.suppress(OSError):
        for offset, place, stop in spans:
            if place < stop:  # a length of 0 would mean all the rest of the file
                os.posix_fadvise(descriptor, offset, stop - place, os.POSIX_FADV_WILLNEED)
        return True
    return False


def _seek_and_read(descriptor: int, buffers: tuple[memoryview], offset: int) -> int:
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0])


read_at: Callable[..., int] = getattr(os, "preadv", _seek_and_read)  # Windows lacks it
