"""Reads parts of files with ordinary read calls.

Mapping the files would save the calls, but a mapped file that shrinks kills the process, and
every page touched would count towards its memory.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import Integer

from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError

Span = tuple[int, int, int]  # an offset in a file, and a start and a stop in a buffer
Counts = Integer[np.ndarray, " n"]

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def consecutive(rows: Integer[np.ndarray, " n"]) -> tuple[list[int], list[int]]:
    """Returns where each stretch of consecutive numbers in `rows` starts, and where it stops.

    >>> consecutive(np.array([4, 5, 6, 9]))
    ([0, 3], [3, 4])
    """
    starts = np.flatnonzero(np.diff(rows, prepend=rows[:1]) != 1).tolist()
    return starts, [*starts[1:], len(rows)] if starts else []


@contextlib.contextmanager
def opened(path: str) -> Iterator[io.FileIO]:
    """Opens a file. An `OSError` becomes a `DataError`."""
    check_cancelled()
    try:
        with io.FileIO(path) as file:
            yield file
    except OSError as error:
        raise _unreadable(path, error) from error


def read_into(path: str, buffer: memoryview, spans: Iterable[Span], size: int = 0) -> None:
    """Like `fill`, for a file that is known to have had `size` bytes.

    It takes half the time of `opened`, which counts when each file gives only a block or two.
    """
    check_cancelled()
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            if size and (found := os.lseek(descriptor, 0, os.SEEK_END)) < size:
                raise DataError(
                    f"{path!r} shrank from {size:,} to {found:,} bytes after it was listed. "
                    "Restore it, or make the source again."
                )
            fill(path, descriptor, buffer, spans)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(path, error) from error


def fill(path: str, descriptor: int, buffer: memoryview, spans: Iterable[Span]) -> None:
    """Fills each span of `buffer` with the open file's bytes."""
    for offset, place, stop in spans:
        while place < stop:
            count = _read_at(descriptor, (buffer[place:stop],), offset)
            if not count:
                raise DataError(
                    f"{path!r} ends at byte {offset:,}, short of its listed size. "
                    "Restore it, or make the source again."
                )
            offset, place = offset + count, place + count


def spans_of(offsets: Counts, places: Counts, sizes: Counts) -> Iterator[Span]:
    """Says that `sizes` bytes go from `offsets` in a file to `places` in a buffer."""
    return zip(offsets.tolist(), places.tolist(), (places + sizes).tolist(), strict=True)


def merged_spans(offsets: Counts, places: Counts, sizes: Counts) -> Iterator[Span]:
    """Like `spans_of`, but joins each range to the one before if they touch on both sides.

    >>> list(merged_spans(np.array([8, 12, 0]), np.array([0, 4, 8]), np.array([4, 4, 4])))
    [(8, 0, 8), (0, 8, 12)]
    """
    apart = (np.diff(offsets) != sizes[:-1]) | (np.diff(places) != sizes[:-1])
    if apart.all():
        return spans_of(offsets, places, sizes)
    firsts = np.flatnonzero(np.concatenate([[True], apart]))
    return spans_of(offsets[firsts], places[firsts], np.add.reduceat(sizes, firsts))


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(
        f"{path!r} cannot be read: {error.strerror or error}. Check the path and its permissions."
    )


def _seek_and_read(descriptor: int, buffers: tuple[memoryview], offset: int) -> int:
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0])


_read_at: Callable[..., int] = getattr(os, "preadv", _seek_and_read)  # Windows lacks it
