"""Turns a source's draws into its rows and their keys."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from jaxbatch.offsets import Offsets, part_of
from jaxbatch.permutation import MAX_SEED, Key, Use, fold, permute, seed_key
from jaxbatch.plan.members import Members
from jaxbatch.plan.mixture.costs import CostIndex, costs_of
from jaxbatch.plan.mixture.cursors import ROUNDS
from jaxbatch.plan.orders import Order, Sequential, Shuffle
from jaxbatch.plan.packing import Packing
from jaxbatch.plan.schedule import packed_rows
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.plan.slots import Slots
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Rows

_SEED_STRIDE = 0x1E3779B97F4A7C15
_SEARCHED_UNITS = 2**14


def seed_of(seed: int, number: int) -> int:
    """Returns the seed of a run's source. The first has the loader's, as it would by itself."""
    return (seed + number * _SEED_STRIDE) & MAX_SEED


class Queue:
    """One source's rounds. Each is the epoch of a plain loader over it, with one shape.

    Args:
        first: The mixture's number for its first row.
        order: Of its members.

    Attributes:
        order: Of its units.
        size: The units in a round.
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

    def cost_index(self, shapes: Shapes) -> CostIndex:
        """Returns what its draws take of batches that differ in their rows."""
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
        """Returns the unit at each position, one round at a time."""
        units = positions.copy()
        for number in np.unique(rounds).tolist() if self._shuffled else ():
            units[rounds == number] = self.order.rows(number, positions[rounds == number])
        return units

    def rows(self, rounds: Rows, units: Rows) -> tuple[Rows | slice, Rows | int, Rows]:
        """Returns which of the units each of their rows is in, where in it, and the row."""
        if self.packing is None:
            return slice(None), 0, self.members.rows(0, units)
        rounds = rounds[:1] if rounds.min() == rounds.max() else rounds
        key = round_keys(seed_key(self.seed, Use.POOLS), rounds) if self._shuffled else None
        members = self.packing.sequences(units, key)
        at, segments = np.nonzero(members >= 0)
        return at, segments, self.members.rows(0, members[at, segments])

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

    def draw_of(self, row: int, round_: int) -> int | None:
        """Returns the draw of a round that holds one of the source's own rows, if any does."""
        kept, number = self.members.kept, round_ % ROUNDS
        if kept is not None and row not in kept:
            return None
        unit = row if kept is None else int(kept.searchsorted(row))
        for start in range(0, self.size, _SEARCHED_UNITS) if self.packing else ():
            units = np.arange(start, min(start + _SEARCHED_UNITS, self.size))
            at, _, rows = self.rows(np.array([number]), units)
            if (found := units[at][rows == row]).size:
                unit = int(found[0])
                break
        return round_ * self.size + self.order.position_of(number, unit)


class Draws(NamedTuple):
    """Some draws from one source, which are `first + more`, and the slots that they fill."""

    number: int
    places: Rows
    first: int
    more: Rows


class Queues(dict[int, Queue]):
    """The queues of a run's sources by number, but for those that the mixture does not hold."""

    def __init__(self, queues: Mapping[int, Queue]) -> None:
        super().__init__(queues)
        self.segments = max(own.packing.segments if own.packing else 1 for own in queues.values())
        self._seed_keys = {
            use: {number: np.concatenate(seed_key(own.seed, use)) for number, own in queues.items()}
            for use in (Use.ORDER, Use.ROW_KEYS)
        }

    def slots(self, count: int, draws: Sequence[Draws]) -> Slots:
        """Returns that many slots, with filler where no draw goes."""
        slots = Slots.empty(count, self.segments)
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
            at, segments, found = queue.rows(rounds[part], ordered)
            cells.append(own.places[at] * self.segments + segments)
            rows.append(found)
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
