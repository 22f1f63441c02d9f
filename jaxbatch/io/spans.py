"""Reads parts of files with ordinary read calls.

Mapping the files would save the calls, but a mapped file that shrinks kills the process, and
every page touched would count towards its memory.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Integer

from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError


def consecutive(rows: Integer[np.ndarray, " n"]) -> tuple[list[int], list[int]]:
    """Returns where each stretch of consecutive numbers in `rows` starts, and where it stops.

    >>> consecutive(np.array([4, 5, 6, 9]))
    ([0, 3], [3, 4])
    """
    starts = np.flatnonzero(np.diff(rows, prepend=rows[:1]) != 1).tolist()
    return starts, [*starts[1:], len(rows)] if starts else []


@contextlib.contextmanager
def opened(path: str, size: int = 0) -> Iterator[io.FileIO]:
    """Opens a file that is known to have had `size` bytes. An `OSError` becomes a `DataError`."""
    check_cancelled()
    try:
        with io.FileIO(path) as file:
            found = os.fstat(file.fileno()).st_size if size else 0
            if found < size:
                raise DataError(
                    f"{path!r} shrank from {size:,} to {found:,} bytes after it was listed. "
                    "Restore it, or make the source again."
                )
            yield file
    except OSError as error:
        raise DataError(
            f"{path!r} cannot be read: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


def fill(
    file: io.FileIO, buffer: memoryview, offsets: list[int], places: list[int], stops: list[int]
) -> None:
    """Fills each `buffer[place:stop]` with the file's bytes from its offset on."""
    descriptor = file.fileno()
    for offset, place, stop in zip(offsets, places, stops, strict=True):
        while place < stop:
            count = _read_at(descriptor, (buffer[place:stop],), offset)
            if not count:
                raise DataError(
                    f"{file.name!r} ends at byte {offset:,}, short of its listed size. "
                    "Restore it, or make the source again."
                )
            offset, place = offset + count, place + count


def _seek_and_read(descriptor: int, buffers: tuple[memoryview], offset: int) -> int:
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0])


_read_at: Callable[..., int] = getattr(os, "preadv", _seek_and_read)  # Windows lacks it
