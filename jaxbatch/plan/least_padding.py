"""Chooses the widths that a variable-length source is padded to.

Saved states depend on the choice, ties included, so it may never change.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int64, Integer

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SIZE

MAX_BUCKETS = 256

Buckets = int | Sequence[int]
Column = Int64[np.ndarray, " distinct"]


def choose_widths(
    lengths: Integer[np.ndarray, " rows"],
    buckets: Buckets,
    multiple_of: int = 1,
    max_width: int | None = None,
) -> tuple[int, ...]:
    """Returns the given widths or, for a count, those that leave the least padding.

    >>> choose_widths(np.array([3, 4, 4, 9, 30]), 2)
    (9, 30)
    """
    multiple = arguments.integer("multiple_of", multiple_of, 1, MAX_SIZE)
    limit = MAX_SIZE if max_width is None else max_width
    limit = arguments.integer("max_width", limit, multiple, MAX_SIZE) // multiple * multiple
    if isinstance(buckets, Iterable) and np.shape(buckets) != ():
        return _given(buckets, multiple, limit)
    count = arguments.integer("buckets", buckets, 1, MAX_BUCKETS)
    values, counts = np.unique(lengths, return_counts=True)
    rounded = np.clip(-(-values.astype(np.int64) // multiple) * multiple, multiple, limit)
    last = np.diff(rounded, append=-1) != 0
    return _best(rounded[last], np.cumsum(counts)[last], count)


def _given(buckets: Iterable[int], multiple: int, limit: int) -> tuple[int, ...]:
    widths = sorted({arguments.integer("A width in buckets", w, 1, limit) for w in buckets})
    if not 0 < len(widths) <= MAX_BUCKETS:
        raise ValueError(f"buckets must have 1 to {MAX_BUCKETS} widths, but has {len(widths):,}.")
    if odd := [width for width in widths if width % multiple]:
        raise ValueError(f"buckets has the width {odd[0]}, which is no multiple of {multiple}.")
    return tuple(widths)


def _best(values: Column, rows_up_to: Column, count: int) -> tuple[int, ...]:
    """Picks `count` of the rising `values`, so that all rows pad to the fewest cells."""
    if count >= len(values):
        return tuple(values.tolist())
    # cells[j] is the least that the rows up to values[j] take, with that as their widest width.
    cells, choices = values * rows_up_to, []
    for _ in range(count - 1):
        cells, below = _add_width(cells, values, rows_up_to)
        choices.append(below)
    chosen = [len(values) - 1]
    for below in reversed(choices):
        chosen.append(below[chosen[-1]])
    return tuple(sorted(set(values[chosen].tolist())))


def _add_width(cells: Column, values: Column, rows_up_to: Column) -> tuple[Column, Column]:
    """Returns the cells with one more width, and for each widest width the best one below it.

    The best one below never falls as the widest rises. So each pass solves the points midway
    between those already solved, and searches only between their answers.
    """
    size = len(values)
    best, below = cells.copy(), np.zeros(size + 1, np.int64)
    below[size] = size
    for power in reversed(range((size - 1).bit_length())):
        stride = 1 << power
        points = np.arange(stride, size, 2 * stride)
        lows = below[points - stride]
        spans = np.minimum(below[np.minimum(points + stride, size)], points - 1) - lows + 1
        starts = np.cumsum(spans) - spans
        tried = np.arange(spans.sum()) + np.repeat(lows - starts, spans)
        costs = cells[tried] - np.repeat(values[points], spans) * rows_up_to[tried]
        least = np.minimum.reduceat(costs, starts)
        ties = np.flatnonzero(costs == np.repeat(least, spans))
        below[points] = tried[ties[np.searchsorted(ties, starts)]]
        best[points] = least + values[points] * rows_up_to[points]
    return best, below[:size]
