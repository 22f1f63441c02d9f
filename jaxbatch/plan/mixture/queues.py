"""Gives each source of a mixture an endless queue of rows, and a cursor in that queue.

A queue is a series of rounds. A round is one shuffle of all of the source's units, and a unit is a
row or, with `pack`, a packed row. A draw takes the next unit. Draws are numbered through all the
rounds, and turns are the same draws numbered from the start of a stage.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer, UInt8

from jaxbatch.offsets import Offsets, grouped, part_of
from jaxbatch.permutation import MAX_SEED, Key, Use, fold, permute, seed_key
from jaxbatch.plan.orders import Members, Order, Sequential, Shuffle
from jaxbatch.plan.packing import Packing
from jaxbatch.plan.schedule import packed_rows
from jaxbatch.plan.shapes import BatchShape, Shapes, differ_in_rows
from jaxbatch.plan.slots import Slots
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Rows

ROUNDS = 2**32  # after which the shuffles repeat, so that a device can follow them
_SEED_STRIDE = 0x1E3779B97F4A7C15
_SEARCHED_UNITS = 2**14
_MIN_COST = 1024  # that of the narrowest rows, beside which rounding is small
_PART_ROWS = 512  # a round's costs are kept as one sum for this many


class Cursor(NamedTuple):
    """A source's position in its queue.

    Attributes:
        next: The first draw that no step has planned.
        pending: Earlier draws that still waited for a batch of their width. They come first.
        owed: How far it is behind its share, where a stretch was cut short, in 2**-20 batches.
    """

    next: int = 0
    pending: tuple[int, ...] = ()
    owed: int = 0

    def draw(self, turn: int) -> int:
        """Returns the draw that a turn takes."""
        return (
            self.pending[turn] if turn < len(self.pending) else self.next + turn - len(self.pending)
        )

    def draws(self, first: int, more: Rows) -> tuple[int, Rows]:
        """Returns the draws of the turns `first + more`, as a base and offsets from it.

        The base is a Python integer, since it may not fit in 64 bits.
        """
        if first >= (count := len(self.pending)):
            return self.draw(first), more
        turns, behind = first + more, np.array([draw - self.next for draw in self.pending])
        return self.next, np.where(turns < count, behind.take(turns, mode="clip"), turns - count)

    def after(self, turns: int, waiting: Iterable[int] = ()) -> "Cursor":
        """Returns the cursor after some turns. Those in `waiting` are in no batch yet."""
        pending = (*map(self.draw, waiting), *self.pending[turns:])
        return Cursor(self.next + max(turns - len(self.pending), 0), pending)


def seed_of(seed: int, number: int) -> int:
    """Returns the seed of a run's source. Source 0 has the loader's, as it would alone."""
    return (seed + number * _SEED_STRIDE) & MAX_SEED


class Queue:
    """One source's endless rounds. Each equals an epoch of a plain loader with one shape.

    Args:
        first: The mixture's number for its first row.
        order: The order of its members.

    Attributes:
        order: The order of its units.
        size: The number of units in a round.
    """

    def __init__(
        self, first: int, members: Members, shapes: Shapes, order: Order, seed: int
    ) -> None:
        self.first, self.members, self.seed = first, members, seed
        self._name, self._shuffled = order.name, not isinstance(order, Sequential)
        self._has_lengths = bool(shapes.lengths)
        self.packing: Packing | None = None
        self.order = order
        if shapes.packed:
            self.packing, self.order = packed_rows(order, members, shapes, seed)
        self.size = self.order.size
        self._cost_indexes: dict[tuple[BatchShape, ...], CostIndex] = {}

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that decides the rounds, besides the loader's own arguments."""
        return digest([self._name, *(self.members.lengths() if self._has_lengths else ())])[:8]

    def cost_index(self, shapes: Shapes) -> "CostIndex":
        """Returns the index of how much of a `Budget` its draws take, at these shapes."""
        if shapes.shapes not in self._cost_indexes:
            buckets, costs = shapes.bucket_of(self.members.lengths()), costs_of(shapes.shapes)[0]
            self._cost_indexes[shapes.shapes] = CostIndex(self.order, buckets, costs)
        return self._cost_indexes[shapes.shapes]

    def locate(self, first: int, more: Rows) -> tuple[Rows, Rows]:
        """Returns the round of each of the draws `first + more`, and its position in that."""
        round_, position = divmod(first, self.size)
        positions = position + more
        rounds = positions // self.size
        return (rounds + round_ % ROUNDS) & (ROUNDS - 1), positions - rounds * self.size

    def ordered(self, rounds: Rows, positions: Rows) -> Rows:
        """Returns the unit at each of these positions in its round."""
        if not self._shuffled:
            return positions
        units = np.empty_like(positions)
        for number, places in grouped(rounds):
            units[places] = self.order.rows(number, positions[places])
        return units

    def members_in(self, rounds: Rows, units: Rows) -> tuple[Rows | slice, Rows | int, Rows]:
        """Lists the members in some units, as each one's unit, its segment, and the member."""
        if self.packing is None:
            return slice(None), 0, units
        rounds = rounds[:1] if rounds.min() == rounds.max() else rounds
        key = round_keys(seed_key(self.seed, Use.POOLS), rounds) if self._shuffled else None
        members = self.packing.sequences(units, key)
        at, segments = np.nonzero(members >= 0)
        return at, segments, members[at, segments]

    def rows_before(self, draw: int) -> int:
        """Returns how many rows the draws before this one hold."""
        rounds, units = divmod(draw, self.size)
        if self.packing is not None and units:
            units = int(self.order.all_rows(rounds % ROUNDS, self.packing.counts())[:units].sum())
        return rounds * self.members.size + units

    def rows_in_last(self, count: int, rounds: range) -> int:
        """Returns how many rows the last `count` draws of each of some rounds hold."""
        if self.packing is None or not count:
            return count * len(rounds)
        last, rows = np.arange(self.size - count, self.size), self.packing.counts()
        return sum(int(rows[self.order.rows(round_, last)].sum()) for round_ in rounds)

    def draw_of(self, member: int, round_: int) -> int:
        """Returns the draw of a round that holds a member."""
        unit, number = member, round_ % ROUNDS
        for start in range(0, self.size, _SEARCHED_UNITS) if self.packing else ():
            units = np.arange(start, min(start + _SEARCHED_UNITS, self.size))
            at, _, members = self.members_in(np.array([number]), units)
            if (found := units[at][members == member]).size:
                unit = int(found[0])
                break
        return round_ * self.size + self.order.position_of(number, unit)


class Draws(NamedTuple):
    """The draws `first + more` from source `number`, and the `places` of their slots."""

    number: int
    places: Rows
    first: int
    more: Rows


class Queues(dict[int, Queue]):
    """The queues of a run's sources, by number. A source that the mixture lacks has none."""

    def __init__(self, queues: Mapping[int, Queue]) -> None:
        super().__init__(queues)
        self.segments = max(own.packing.segments if own.packing else 1 for own in queues.values())
        self._split = any(own.members.starts is not None for own in queues.values())
        self._seed_keys = {
            use: {number: np.concatenate(seed_key(own.seed, use)) for number, own in queues.items()}
            for use in (Use.ORDER, Use.ROW_KEYS)
        }

    def slots(self, count: int, draws: Sequence[Draws]) -> Slots:
        """Returns `count` slots with the rows and keys of these draws, and filler elsewhere."""
        slots = Slots.empty(count, self.segments, self._split)
        if not draws:
            return slots
        queues = [self[own.number] for own in draws]
        each = [queue.locate(own.first, own.more) for queue, own in zip(queues, draws, strict=True)]
        rounds, units = map(np.concatenate, zip(*each, strict=True))
        edges = Offsets([len(own.more) for own in draws]).edges
        # Keys are made for each run of draws from one round, and all sources are shuffled at once.
        starts = np.union1d(edges[:-1], np.flatnonzero(rounds[1:] != rounds[:-1]) + 1)
        owners = part_of(edges, starts)
        run = np.arange(len(starts)).repeat(np.diff(starts, append=len(rounds)))

        def keys(use: Use) -> Key:
            high, low = np.array([self._seed_keys[use][own.number] for own in draws])[owners].T
            return round_keys((high, low), rounds[starts])

        sizes = np.array([queue.size for queue in queues])[owners]
        is_shuffle = [isinstance(queue.order, Shuffle) for queue in queues]
        shuffled = permute(units, sizes, keys(Use.ORDER), run) if any(is_shuffle) else units
        cells, rows, runs = [], [], []
        for number, (queue, own) in enumerate(zip(queues, draws, strict=True)):
            part = slice(*edges[number : number + 2])
            ordered = shuffled[part]
            if not is_shuffle[number]:
                ordered = queue.ordered(rounds[part], units[part])
            at, segments, members = queue.members_in(rounds[part], ordered)
            cells.append(own.places[at] * self.segments + segments)
            rows.append(queue.members.rows(0, members))
            if slots.starts is not None and queue.members.starts is not None:
                slots.starts.reshape(-1)[cells[-1]] = queue.members.starts[members]
            runs.append(run[part][at])
        firsts = np.array([queue.first for queue in queues])[owners]
        cell, row, run = map(np.concatenate, (cells, rows, runs))
        slots.rows.reshape(-1)[cell] = row + firsts[run]
        (high, low), words = keys(Use.ROW_KEYS), slots.keys.reshape(-1, 2)
        words[cell, 0], words[cell, 1] = fold((high[run], low[run]), row)
        return slots


def round_keys(key: Key, rounds: Integer[Any, " n"]) -> Key:
    """Returns each round's key, as `make_key` gives it for that epoch."""
    return fold(fold(key, rounds), np.zeros(1, np.uint32))


def costs_of(shapes: Sequence[BatchShape]) -> tuple[list[int], int]:
    """Returns the cost of a row in each shape, and the capacity of a batch, both in positions.

    >>> costs_of([BatchShape(4), BatchShape(4)]), costs_of([BatchShape(4), BatchShape(1)])
    (([1, 1], 4), ([1024, 4096], 4096))
    """
    room = shapes[0].rows * (_MIN_COST if differ_in_rows(shapes) else 1)
    return [-(-room // shape.rows) for shape in shapes], room


class CostIndex:
    """Counts a source's draws by their cost, since under a `Budget` wide rows take more positions.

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
        pending, start = self._cursor_costs(cursor)
        if positions <= pending.total:
            return int(pending.edges.searchsorted(positions))
        round_, rest = divmod(start + positions - pending.total, self.total)
        draw = round_ * self._order.size
        if rest:
            part = int(self._part_starts(round_).searchsorted(rest)) - 1
            draw += part * _PART_ROWS + int(self._starts(round_, part).searchsorted(rest))
        return len(cursor.pending) + draw - cursor.next

    def _cursor_costs(self, cursor: Cursor) -> tuple[Offsets, int]:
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
