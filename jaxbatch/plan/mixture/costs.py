"""Measures rows by how much of a `Budget` they take."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from jaxbatch.offsets import Offsets
from jaxbatch.plan.mixture.cursors import ROUNDS, Cursor
from jaxbatch.plan.orders import Order
from jaxbatch.plan.shapes import BatchShape, differ_in_rows
from jaxbatch.sources.core.protocol import Rows

_LEAST_COST = 1024  # that of the narrowest rows, beside which rounding is small
_PART_ROWS = 512  # a round's costs are kept as one sum for this many


def costs_of(shapes: Sequence[BatchShape]) -> tuple[list[int], int]:
    """Returns the positions that a row takes in each shape, and those that a batch has room for.

    >>> costs_of([BatchShape(4), BatchShape(4)]), costs_of([BatchShape(4), BatchShape(1)])
    (([1, 1], 4), ([1024, 4096], 4096))
    """
    room = shapes[0].rows * (_LEAST_COST if differ_in_rows(shapes) else 1)
    return [-(-room // shape.rows) for shape in shapes], room


class CostIndex:
    """Finds a source's draws by the positions that they take.

    Args:
        buckets: The narrowest shape that each member fits in.

    Attributes:
        total: The positions that a round takes.
    """

    def __init__(self, order: Order, buckets: UInt8[np.ndarray, " n"], costs: list[int]) -> None:
        self._order, self._buckets, self._costs = order, buckets, np.array(costs)
        counts = np.bincount(buckets, minlength=len(costs)).tolist()
        self.total = sum(count * cost for count, cost in zip(counts, costs, strict=True))
        self._sums: dict[int, Rows] = {}  # for the latest rounds
        self._latest: tuple[Cursor, Offsets, int] | None = None

    def turns(self, cursor: Cursor, positions: int) -> int:
        """Returns how many turns from a cursor on begin within the first positions."""
        pending, start = self._measured(cursor)
        if positions <= pending.total:
            return int(pending.edges.searchsorted(positions))
        round_, rest = divmod(start + positions - pending.total, self.total)
        draw = round_ * self._order.size
        if rest:
            part = int(self._part_starts(round_).searchsorted(rest)) - 1
            draw += part * _PART_ROWS + int(self._starts(round_, part).searchsorted(rest))
        return len(cursor.pending) + draw - cursor.next

    def _measured(self, cursor: Cursor) -> tuple[Offsets, int]:
        """Returns the costs of a cursor's pending draws, and the positions before its next."""
        latest, size = self._latest, self._order.size  # another thread may replace it
        if latest is None or latest[0] is not cursor:
            pending = [np.zeros(0, np.int64)]
            for round_, draws in itertools.groupby(cursor.pending, lambda draw: draw // size):
                pending.append(self._costs_at(round_, np.array([draw % size for draw in draws])))
            round_, place = divmod(cursor.next, size)
            part, within = divmod(place, _PART_ROWS)
            start = round_ * self.total + (int(self._starts(round_, part)[within]) if place else 0)
            self._latest = latest = cursor, Offsets(np.concatenate(pending)), start
        return latest[1:]

    def _costs_at(self, round_: int, places: Rows) -> Rows:
        return self._costs[self._buckets[self._order.rows(round_ % ROUNDS, places)]]

    def _starts(self, round_: int, part: int) -> Rows:
        """Returns the position in a round at which each draw of one part of it begins."""
        places = np.arange(part * _PART_ROWS, min((part + 1) * _PART_ROWS, self._order.size))
        return self._part_starts(round_)[part] + Offsets(self._costs_at(round_, places)).edges

    def _part_starts(self, round_: int) -> Rows:
        if (sums := self._sums.get(round_)) is None:
            costs = self._costs[self._order.all_rows(round_ % ROUNDS, self._buckets)]
            sums = Offsets(np.add.reduceat(costs, np.arange(0, len(costs), _PART_ROWS))).edges
            self._sums = dict([*self._sums.items(), (round_, sums)][-2:])
        return sums
