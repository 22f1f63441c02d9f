"""Reads parts of files with ordinary read calls.

Mapping the files would save the calls, but a mapped file that shrinks kills the process, and
every page touched would count towards its memory.
"""

import contextlib
import io
import os
from collections.abc import Iterator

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
            found = os.fstat(file.fileno()).st_size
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


def fill(file: io.FileIO, offset: int, buffer: memoryview) -> None:
    """Fills `buffer` with the file's bytes from `offset` on."""
    file.seek(offset)
    while buffer:
        count = file.readinto(buffer)
        if not count:
            raise DataError(
                f"{file.name!r} ends at byte {file.tell():,}, short of its listed size. "
                "Restore it, or make the source again."
            )
        buffer = buffer[count:]
