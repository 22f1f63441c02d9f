"""Says which bytes of a file go where in a buffer."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Integer

from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError
from jaxbatch.storage import local
from jaxbatch.storage.local import Span as Span

Counts = Integer[np.ndarray, " n"]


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


def fill(path: str, descriptor: int, buffer: memoryview, spans: Sequence[Span]) -> None:
    """Fills each span of `buffer` with the open file's bytes."""
    if not local.fill(descriptor, buffer, spans):
        raise local.past_the_end(path, os.fstat(descriptor).st_size)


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
