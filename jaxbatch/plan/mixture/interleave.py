"""Deals an endless series of positions out to sources, evenly and in a given ratio."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbatch.sources.core.protocol import Rows


class Interleave:
    """Splits the positions between two halves of the sources by rounding, and so on down.

    So any position takes the same time, and before it each source has had its share to within half
    a turn for each level of halves. Each `sum(rates)` positions hold exactly `rates`.

    >>> [Interleave([2, 1]).before(position) for position in range(4)]
    [[0, 0], [1, 0], [1, 1], [2, 1]]
    """

    def __init__(self, rates: Sequence[int]) -> None:
        self._edges = [0, *itertools.accumulate(rates)]

    def before(self, position: int) -> list[int]:
        """Returns how many turns each source has had before a position."""

        def split(low: int, high: int, count: int) -> list[int]:
            if high - low == 1 or not count:
                return [count] * (high - low)
            middle, left, total = self._halves(low, high)
            lefts = (count * left + total // 2) // total
            return split(low, middle, lefts) + split(middle, high, count - lefts)

        return split(0, len(self._edges) - 1, position)

    def turns(self, start: int, offsets: Rows) -> Iterator[tuple[int, Rows, int, Rows]]:
        """Finds whose turn each of the positions `start + offsets` is.

        Yields:
            Each source that has some, their places in `offsets`, its turns before `start`, and how
            many more it has had before each.
        """
        # Python's integers hold the large part of each position, and NumPy's the small one.
        pending = [(0, len(self._edges) - 1, np.arange(len(offsets)), start, offsets)]
        while pending:
            low, high, places, start, offsets = pending.pop()
            if not places.size:
                continue
            if high - low == 1:
                yield low, places, start, offsets
                continue
            middle, left, total = self._halves(low, high)
            first, rest = divmod(start * left + total // 2, total)
            fits = (int(offsets.max()) + 2) * total < 2**63
            scaled = offsets.astype(np.int64 if fits else object, copy=False) * left + rest
            lefts = (scaled // total).astype(np.int64, copy=False)
            goes_left = (scaled + left) // total > lefts
            pending += [
                (low, middle, places[goes_left], first, lefts[goes_left]),
                (middle, high, places[~goes_left], start - first, (offsets - lefts)[~goes_left]),
            ]

    def _halves(self, low: int, high: int) -> tuple[int, int, int]:
        """Returns where these sources divide, the first half's rate, and the rate of both."""
        middle, edges = (low + high) // 2, self._edges
        return middle, edges[middle] - edges[low], edges[high] - edges[low]
