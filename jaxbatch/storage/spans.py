"""Says which bytes of a file go where in a buffer."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Integer

from jaxbatch.storage.local import Span as Span

Counts = Integer[np.ndarray, " n"]


def consecutive(rows: Integer[np.ndarray, " n"]) -> tuple[list[int], list[int]]:
    """Returns where each stretch of consecutive numbers in `rows` starts, and where it stops.

    >>> consecutive(np.array([4, 5, 6, 9]))
    ([0, 3], [3, 4])
    """
    starts = np.flatnonzero(np.diff(rows, prepend=rows[:1]) != 1).tolist()
    return starts, [*starts[1:], len(rows)] if starts else []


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
