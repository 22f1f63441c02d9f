"""Chooses the widths that a variable-length source is padded to.

Saved states depend on the choice, ties included, so it may never change.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int64, Integer

from jaxbatch import arguments
from jaxbatch.offsets import Numbers, expand
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.lengths import tally

MAX_BUCKETS = 256

Widths = tuple[int, ...]  # one for each length axis
CostOf = Callable[[Numbers], Numbers]  # gives the cost of a row at each width, as `Budget.costs`

_SAMPLE_ROWS = 2**16  # with several axes, the rows that the choice goes by
_WEIGHTS = (0, 4, 8, 12, 14, 18, 22, 32, 64)  # tried for each axis, where 16 is neutral


def choose_widths(lengths: Integer[np.ndarray, " rows"], buckets: int) -> tuple[int, ...]:
    """Returns the widths that leave the least padding on one axis.

    >>> choose_widths(np.array([3, 4, 4, 9, 30]), 2)
    (9, 30)
    """
    return tuple(width for (width,) in best_widths([lengths], buckets, 1, (MAX_SIZE,)))


def best_widths(
    lengths: Sequence[Integer[np.ndarray, " rows"]],
    buckets: int,
    multiple: int,
    limits: Widths,
    cost_of: CostOf | None = None,
) -> list[Widths]:
    """Returns at most `buckets` shapes for rows with these lengths on each axis.

    On one axis they are exactly those of the least total cost. By default a row costs its width.
    """
    count = arguments.integer("buckets", buckets, 1, MAX_BUCKETS)

    def rounded(values: np.ndarray, limit: int) -> Numbers:
        return np.clip(-(-values.astype(np.int64) // multiple) * multiple, multiple, limit)

    if len(lengths) == 1:
        values, counts = tally(lengths[0])
        return _best_chain(rounded(values, limits[0])[None], np.cumsum(counts), count, cost_of)[1]
    rows = np.append(spread(len(lengths[0]), _SAMPLE_ROWS), [own.argmax() for own in lengths])
    sample = np.stack([rounded(own[rows], most) for own, most in zip(lengths, limits, strict=True)])
    return _best_on_several_axes(sample, count, cost_of)


def checked_widths(given: Sequence[Widths], multiple: int, limits: Widths) -> list[Widths]:
    """Checks the widths that a user listed in `buckets`, and sorts them from the narrowest up."""
    shapes = sorted(set(given))
    if not 0 < len(shapes) <= MAX_BUCKETS:
        raise ValueError(f"buckets must have 1 to {MAX_BUCKETS} widths, but has {len(shapes):,}.")
    for widths, limit in zip(zip(*shapes, strict=True), limits, strict=True):
        arguments.integer("A width in buckets", max(widths), 1, limit)
        if odd := [width for width in widths if width % multiple]:
            raise ValueError(f"buckets has the width {odd[0]}, which is no multiple of {multiple}.")
        if list(widths) != sorted(widths):
            raise ValueError(
                f"buckets has the shapes {arguments.listed(shapes)}. Make each at least as wide as "
                "the one before in every field, since a bucket's leftover rows move up to the next."
            )
    return shapes


def _best_on_several_axes(
    lengths: Int64[np.ndarray, "axes rows"], count: int, cost_of: CostOf | None
) -> list[Widths]:
    """Sorts the rows by their longest axis, relative to its mean, and picks the cheapest cuts.

    It tries several weights for each axis in turn, since one may matter far more than another.
    """
    relative = (lengths << 10) // (lengths.sum(axis=1, keepdims=True) // lengths.shape[1])

    def attempt(weights: list[int]) -> tuple[int, list[Widths], list[int]]:
        order = np.argsort((relative * np.array(weights)[:, None]).max(axis=0), kind="stable")
        widths = np.maximum.accumulate(lengths[:, order], axis=1)
        return *_best_chain(widths, np.arange(1, len(order) + 1), count, cost_of), weights

    best = attempt([16] * len(lengths))
    for axis in range(len(lengths)):
        others = ([*best[2][:axis], weight, *best[2][axis + 1 :]] for weight in _WEIGHTS)
        best = min(best, *map(attempt, others))
    return best[1]


def _best_chain(
    widths: Int64[np.ndarray, "axes shapes"],
    rows_up_to: Numbers,
    count: int,
    cost_of: CostOf | None,
) -> tuple[int, list[Widths]]:
    """Picks the cheapest `count` of these ever wider shapes. Returns the cost and the shapes."""
    costs = widths.sum(axis=0) if cost_of is None else cost_of(widths.sum(axis=0))
    last = np.diff(costs, append=-1) != 0  # of the shapes that cost the same, it holds the most
    widths, costs, rows_up_to = widths[:, last], costs[last], rows_up_to[last]
    chosen = _cheapest_widths(costs, rows_up_to, count)
    total = int(costs[chosen] @ np.diff(rows_up_to[chosen], prepend=0))
    return total, [tuple(shape) for shape in widths[:, chosen].T.tolist()]


def _cheapest_widths(values: Numbers, rows_up_to: Numbers, count: int) -> list[int]:
    """Picks `count` of the rising `values` by dynamic programming, and returns their indices."""
    if count >= len(values):
        return list(range(len(values)))
    # cells[j] is the least that the rows up to values[j] take, with that as their widest width.
    cells, choices = values * rows_up_to, []
    for _ in range(count - 1):
        cells, below = _add_width(cells, values, rows_up_to)
        choices.append(below)
    chosen = [len(values) - 1]
    for below in reversed(choices):
        chosen.append(int(below[chosen[-1]]))
    return sorted(set(chosen))


def _add_width(cells: Numbers, values: Numbers, rows_up_to: Numbers) -> tuple[Numbers, Numbers]:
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
        tried = expand(lows, spans)
        costs = cells[tried] - np.repeat(values[points], spans) * rows_up_to[tried]
        least = np.minimum.reduceat(costs, starts)
        ties = np.flatnonzero(costs == np.repeat(least, spans))
        below[points] = tried[ties[np.searchsorted(ties, starts)]]
        best[points] = least + values[points] * rows_up_to[points]
    return best, below[:size]
