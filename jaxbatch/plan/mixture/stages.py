"""Plans a stage: a part of a run in which the weights and the shapes stay the same."""

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch.plan.mixture.queues import Cursor, Draws, Queues
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.plan.slots import Held, Slots, Steps, held_slots
from jaxbatch.plan.timeline import BaseSchedule, Epoch, Position
from jaxbatch.sources.core.protocol import Rows

_SEARCH_COST = 2**13  # finding one draw takes about as long as planning this many slots
_MAX_PLAN_GROWTH = 32


class Stage(NamedTuple):
    """All that decides a stage's batches besides the sources, as a saved state holds it.

    Sources have the numbers in which they joined the run.

    Attributes:
        rates: Each source's share of the positions. A position is a unit or, under a `Budget`, a
            small fraction of a batch. It is empty for steps that a plain loader took.
        size: The positions in an epoch.
        phase: The position among the sources' turns at which the stage begins.
        cursors: Where each source stands then.
    """

    start: Position
    shapes: tuple[BatchShape, ...]
    rates: tuple[int, ...] = ()
    size: int = 0
    phase: int = 0
    cursors: tuple[Cursor, ...] = ()


class MixedSchedule(BaseSchedule):
    """Plans a stage: the sources take turns without end, and every `size` positions are an epoch.

    A stretch is some consecutive steps that hold exactly the draws of one range of positions.
    """

    def __init__(
        self, stage: Stage, queues: Queues, shapes: Shapes, drop_last: bool, lanes: int
    ) -> None:
        self.stage, self.queues, self._drop_last, self.lanes = stage, queues, drop_last, lanes
        self._shapes = dataclasses.replace(shapes, shapes=stage.shapes)
        self.most_rows, self.segments = stage.shapes[0].rows, queues.segments
        self._interleave = (
            Interleave(stage.rates) if lanes == 1 else InterleaveInLanes(stage.rates, lanes)
        )
        self._at_start = self._interleave.before(stage.phase)
        self._active = [number for number, rate in enumerate(stage.rates) if rate]
        self._missing = [number for number in self._active if number not in queues]
        if shapes.packed:  # each source's sequences are found apart, at a fixed cost
            self._plan_slots *= min(2 * len(self._active), _MAX_PLAN_GROWTH)

    def positions(self, skip: int) -> int:
        """Returns the positions in an epoch. What `drop_last` leaves out begins the next."""
        size = max(self.stage.size - skip, 0)
        return size - size % self.most_rows * self._drop_last

    @abc.abstractmethod
    def cursors_at(self, epoch: Epoch, step: int) -> tuple[Cursor, ...] | None:
        """Returns each source's cursor before a step, or `None` if that needs a missing source."""

    def release(self) -> None:
        """Frees the cached plan of the latest steps."""

    def candidates(self, epoch: Epoch, steps: range, row: int) -> Iterable[range] | None:
        for number in self._active:
            queue = self.queues.get(number)
            if queue is not None and 0 <= row - queue.first < queue.members.span:
                return self._stretches_with(epoch, steps, number, row - queue.first)
        return ()

    @abc.abstractmethod
    def _stretch(self, epoch: Epoch, step: int) -> tuple[range, range]:
        """Returns the steps of the stretch that holds a step, and its positions in the epoch."""

    def _turns(self, number: int, positions: int) -> int:
        """Returns how many of a source's turns begin within its first positions of this stage."""
        return positions

    def _positions_before(self, epoch: Epoch, position: int) -> list[int]:
        """Returns how many of this stage's positions each source has had, before this one."""
        return self._shares_of(self._first_position(epoch) + position - self.stage.phase)

    def _shares_of(self, positions: int) -> list[int]:
        """Returns how many of this stage's first `positions` each source gets."""
        counts = self._interleave.before(self.stage.phase + positions)
        return [count - earlier for count, earlier in zip(counts, self._at_start, strict=True)]

    def _first_position(self, epoch: Epoch) -> int:
        _, first, skip = self.stage.start
        if epoch.number == first:
            return self.stage.phase
        whole = (epoch.number - first - 1) * self.positions(0)
        return self.stage.phase + self.positions(skip) + whole

    def _stretches_with(
        self, epoch: Epoch, steps: range, number: int, row: int
    ) -> Iterator[range] | None:
        """Returns the stretches that may hold a source's row, or `None` if a scan is faster."""
        queue, cursor = self.queues[number], self.stage.cursors[number]

        def draw_at(position: int) -> int:
            return cursor.draw(self._turns(number, self._positions_before(epoch, position)[number]))

        def draw_after(step: int) -> int:
            return draw_at(self._stretch(epoch, step)[1].stop)

        first = draw_at(self._stretch(epoch, steps[0])[1].start)
        rounds = range(first // queue.size, draw_after(steps[-1]) // queue.size + 1)
        members = queue.members.of_row(row)
        searches = (rounds.stop - rounds.start) * len(members) - 1
        if searches * _SEARCH_COST > len(steps) * self.most_rows:
            return None
        draws = (queue.draw_of(member, round_) for round_ in rounds for member in members)
        wanted = (draw for draw in draws if draw >= first)
        places = (bisect.bisect_right(steps, draw, key=draw_after) for draw in wanted)
        return (self._stretch(epoch, steps[at])[0] for at in places if at < len(steps))


class InterleavedSchedule(MixedSchedule):
    """Fills the slots in the order of the sources' turns, so that each step is a stretch."""

    batch_size: int

    def __init__(
        self, stage: Stage, queues: Queues, shapes: Shapes, drop_last: bool, lanes: int
    ) -> None:
        super().__init__(stage, queues, shapes, drop_last, lanes)
        self.batch_size = self.most_rows

    def steps(self, skip: int) -> int:
        return -(-self.positions(skip) // self.batch_size)

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        if self._missing:
            ends = self._stretch(epoch, steps[0])[1].start, self._stretch(epoch, steps[-1])[1].stop
            before, after = (self._positions_before(epoch, end) for end in ends)
            if any(before[number] < after[number] for number in self._missing):
                raise missing_source_error(steps)
        return self._plan(epoch, steps, held)

    def steps_with(self, epoch: Epoch, steps: range, row: int) -> list[int]:
        return self._plan(epoch, steps, np.arange).with_row(row)

    def cursors_at(self, epoch: Epoch, step: int) -> tuple[Cursor, ...]:
        turns = self._positions_before(epoch, self._stretch(epoch, step)[1].start)
        return tuple(map(Cursor.after, self.stage.cursors, turns))

    def phase_at(self, epoch: Epoch, step: int) -> int:
        """Returns the `phase` of a stage that would begin at this step."""
        position = self._first_position(epoch) + self._stretch(epoch, step)[1].start
        return position % sum(self.stage.rates)

    def _stretch(self, epoch: Epoch, step: int) -> tuple[range, range]:
        start = (step - epoch.start) * self.batch_size
        end = min(start + self.batch_size, self.positions(epoch.skip))
        return range(step, step + 1), range(start, end)

    def _plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        shapes, size = self.stage.shapes, self.batch_size
        at, places, edges = held_slots([size] * len(steps), held)
        if len(shapes) == 1:
            slots = self._slots(epoch, steps[0], at * size + places)
            return Steps(steps[0], [shapes[0]] * len(steps), slots, edges)
        slots = self._slots(epoch, steps[0], np.arange(len(steps) * size))
        widest = slots.buckets(self._shapes).reshape(-1, size).max(axis=1).tolist()
        return Steps(
            steps[0], [shapes[own] for own in widest], slots.take(at * size + places), edges
        )

    def _slots(self, epoch: Epoch, step: int, offsets: Rows) -> Slots:
        """Fills the slots at these `offsets` from a step's first. A missing source's stay empty."""
        start = self._stretch(epoch, step)[1].start
        real = np.flatnonzero(offsets < self.positions(epoch.skip) - start)
        turns = self._interleave.turns(self._first_position(epoch) + start, offsets[real])
        cursors, at_start = self.stage.cursors, self._at_start
        draws = [
            Draws(number, real[places], *cursors[number].draws(first - at_start[number], more))
            for number, places, first, more in turns
            if number in self.queues
        ]
        return self.queues.slots(len(offsets), draws)


def missing_source_error(steps: range) -> ValueError:
    """Returns the error for steps that need a source that the mixture no longer has."""
    which = (
        f"Step {steps[0]:,}" if len(steps) == 1 else f"A step from {steps[0]:,} to {steps[-1]:,}"
    )
    return ValueError(
        f"{which} needs a source that this mixture lacks, or gives a weight of 0. To replay it, "
        "load the state with remix=True into a loader whose mixture draws on that source. To "
        "search only later steps, give steps_of a start."
    )


class Interleave:
    """Assigns an endless series of positions to sources, evenly and in the ratio of `rates`.

    It splits the positions between two halves of the sources by rounding, and so on down a tree.
    So any position takes the same time, and before it each source has had its share to within half
    a turn for each level of the tree. Each `sum(rates)` positions hold exactly `rates`.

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
            Each source that has some, their places in `offsets`, a count of its earlier turns, and
            how many more it has had before each.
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


class InterleaveInLanes:
    """Is an `Interleave` whose sources take `lanes` turns at a time: one for each lane.

    A source's lanes thus keep to their own parts of the batches. Each period of `sum(rates)`
    positions ends with the few turns that are left over, so that it still holds exactly `rates`.

    >>> [InterleaveInLanes([3, 2], 2).before(position) for position in range(6)]
    [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2], [3, 2]]
    """

    def __init__(self, rates: Sequence[int], lanes: int) -> None:
        self._rates, self._lanes, self._period = rates, lanes, sum(rates)
        self._groups = Interleave([rate // lanes for rate in rates])
        self._rest = Interleave([rate % lanes for rate in rates])
        self._grouped = sum(rate - rate % lanes for rate in rates)  # positions in a period

    def before(self, position: int) -> list[int]:
        """Returns how many turns each source has had before a position."""
        periods, place = divmod(position, self._period)
        groups, more = divmod(min(place, self._grouped), self._lanes)
        wholes, begun = self._groups.before(groups), self._groups.before(groups + bool(more))
        rest = self._rest.before(max(place - self._grouped, 0))
        return [
            periods * rate + whole * self._lanes + (own - whole) * more + last
            for rate, whole, own, last in zip(self._rates, wholes, begun, rest, strict=True)
        ]

    def turns(self, start: int, offsets: Rows) -> Iterator[tuple[int, Rows, int, Rows]]:
        """Is `Interleave.turns`, except that a source may come again, for later positions."""
        low, end = 0, int(offsets.max(initial=-1)) + 1
        while low < end:
            place = (start + low) % self._period
            is_grouped = place < self._grouped
            high = min(low + (self._grouped if is_grouped else self._period) - place, end)
            inner, size = (self._groups, self._lanes) if is_grouped else (self._rest, 1)
            group, begun = divmod(place if is_grouped else place - self._grouped, size)
            chosen = np.flatnonzero((offsets >= low) & (offsets < high))
            groups, within = np.divmod(offsets[chosen] - low + begun, size)
            firsts = self.before(start + low - begun)
            for number, places, _, more in inner.turns(group, groups):
                # Counted from the first of these turns, since a stage may begin within a group.
                more = more * size + within[places]
                least = int(more.min())
                yield number, chosen[places], firsts[number] + least, more - least
            low = high
