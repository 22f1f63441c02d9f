"""Gathers a mixture's draws into batches of similar length, a stretch of steps at a time."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch.offsets import Offsets
from jaxbatch.plan.mixture.queues import ROUNDS, Cursor, Draws, Queue, Queues
from jaxbatch.plan.mixture.stages import MixedSchedule, Stage, missing_source
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.plan.slots import Slots, Steps
from jaxbatch.plan.timeline import Epoch, Held, held_slots
from jaxbatch.sources.protocol import Rows

# A stretch is long enough that few rows move up to a wider bucket, and that little is filler.
_LEAST_ROWS, _LEAST_BATCHES_A_BUCKET, _STEPS_A_SPARE_ONE = 4096, 2, 32
_LEAST_COST = 1024
_SUMMED_ROWS = 512


def costs_of(shapes: Sequence[BatchShape]) -> tuple[list[int], int]:
    """Returns the positions that a row takes in each shape, and those that a batch has room for.

    >>> costs_of([BatchShape(4), BatchShape(4)]), costs_of([BatchShape(4), BatchShape(1)])
    (([1, 1], 4), ([1024, 4096], 4096))
    """
    room = shapes[0].rows * (1 if shapes[0].rows == shapes[-1].rows else _LEAST_COST)
    return [-(-room // shape.rows) for shape in shapes], room


class Batches(NamedTuple):
    """Each step's bucket, and where its draws begin and end in `order`."""

    order: Rows
    buckets: Rows
    starts: Rows
    stops: Rows


class Stretch(NamedTuple):
    """The batches of some steps.

    Attributes:
        slots: One for each draw, source after source, and then one of filler.
        turns: Each source's turns.
    """

    steps: range
    slots: Slots
    turns: dict[int, range]
    batches: Batches


class Sorted(MixedSchedule):
    """Sorts each stretch into buckets, and gives out the batches in the order of their draws.

    A stretch has a fixed number of steps, so that any step can be found at once. Under a `Budget`
    a row therefore takes positions by its width, and a few steps are kept spare.
    """

    def __init__(self, stage: Stage, queues: Queues, shapes: Shapes, drop_last: bool) -> None:
        super().__init__(stage, queues, shapes, drop_last)
        self._costs, self._room = costs, room = costs_of(stage.shapes)
        # The most that is lost where rows fill up a wider batch, and where a source's last row
        # reaches past the stretch's end.
        pairs = itertools.pairwise(shape.rows for shape in stage.shapes)
        self._spare = math.ceil(room * sum(1 - Fraction(wide, narrow) for narrow, wide in pairs))
        self._spare += len(self._drawn_on) * (costs[-1] - 1)
        self._most_steps = max(
            -(-_LEAST_ROWS // self.most_rows),
            _LEAST_BATCHES_A_BUCKET * len(stage.shapes),
            -(-_STEPS_A_SPARE_ONE * self._spare // room),
        )
        self._meters: dict[int, Meter] = {}
        self._latest: Stretch | None = None

    def steps(self, skip: int) -> int:
        return self._layout(skip)[0]

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        shapes, parts, step = [], [], steps.start
        while step < steps.stop:
            whole, slots, _, (order, *columns) = self._planned(epoch, step)
            buckets, starts, stops = (
                own[step - whole.start : steps.stop - whole.start] for own in columns
            )
            own = [self.stage.shapes[bucket] for bucket in buckets.tolist()]
            at, places, _ = held_slots((shape.rows for shape in own), held)
            places += starts[at]
            parts.append(slots.take(np.append(order, -1)[np.where(places < stops[at], places, -1)]))
            shapes += own
            step = whole.stop
        edges = Offsets([len(held(shape.rows)) for shape in shapes]).edges
        slots = Slots(*map(np.concatenate, zip(*parts, strict=True)))
        return Steps(steps.start, shapes, slots, edges.tolist())

    def cursors_at(self, epoch: Epoch, step: int) -> tuple[Cursor, ...] | None:
        if not self.queues.keys() >= set(self._drawn_on):
            return None
        whole, slots, turns, batches = self._planned(epoch, step)
        waits, later = np.zeros(len(slots.rows), bool), slice(step - whole.start, None)
        for start, stop in zip(batches.starts[later], batches.stops[later], strict=True):
            waits[batches.order[start:stop]] = True
        cursors, first = list(self.stage.cursors), 0
        for number, own in turns.items():
            waiting = waits[first : first + len(own)]
            given = int(np.flatnonzero(~waiting).max(initial=-1)) + 1
            behind = (own[at] for at in np.flatnonzero(waiting[:given]).tolist())
            cursors[number] = cursors[number].after(own.start + given, behind)
            first += len(own)
        return tuple(cursors)

    def _layout(self, skip: int) -> tuple[int, int]:
        """Returns the steps in an epoch, and the stretches."""
        size = self.positions(skip)
        stretches = -(-size // (self._most_steps * self._room - self._spare))
        return -(-(size + stretches * self._spare) // self._room), stretches

    def _stretch(self, epoch: Epoch, step: int) -> tuple[range, range]:
        steps, stretches = self._layout(epoch.skip)
        at = ((step - epoch.start + 1) * stretches - 1) // steps
        first, last = at * steps // stretches, (at + 1) * steps // stretches
        start, stop = (
            first * self._room - at * self._spare,
            last * self._room - (at + 1) * self._spare,
        )
        positions = range(start, min(stop, self.positions(epoch.skip)))
        return range(epoch.start + first, epoch.start + last), positions

    def _turns(self, epoch: Epoch, position: int, number: int) -> int:
        return self._metered(number, self._positions_before(epoch, position)[number])

    def _metered(self, number: int, positions: int) -> int:
        """Returns how many of a source's turns begin within its first positions."""
        if self._costs[-1] == 1:
            return positions
        if number not in self._meters:
            queue = self.queues[number]
            buckets = self._shapes.bucket_of(queue.members.lengths())
            self._meters[number] = Meter(queue, self.stage.cursors[number], buckets, self._costs)
        return self._meters[number].turns(positions)

    def _planned(self, epoch: Epoch, step: int) -> Stretch:
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or step not in latest.steps:
            if not self.queues.keys() >= set(self._drawn_on):
                raise missing_source(range(step, step + 1))
            self._latest = latest = self._plan_stretch(epoch, *self._stretch(epoch, step))
        return latest

    def _plan_stretch(self, epoch: Epoch, steps: range, positions: range) -> Stretch:
        before, after = (
            self._positions_before(epoch, p) for p in (positions.start, positions.stop)
        )
        turns = {
            number: range(
                self._metered(number, before[number]), self._metered(number, after[number])
            )
            for number in self._drawn_on
        }
        draws, times, count = [], [np.zeros(0, np.int64)], 0
        for at, (number, own) in enumerate(turns.items()):
            if own:
                more = np.arange(len(own))
                draws.append(
                    Draws(number, count + more, *self.stage.cursors[number].draws(own[0], more))
                )
                # Each source's turns are spread over the stretch, a little after the last one's.
                times.append(((more << 31) + ((2 * at + 1) << 30) // len(turns)) // len(own))
                count += len(own)
        slots = self.queues.slots(count + 1, draws)
        rows = slots.rows[:count, 0]
        buckets = self._shapes.bucket_of([own[rows] for own in self._shapes.lengths or ()])
        return Stretch(
            steps, slots, turns, self._batches(buckets, np.concatenate(times), len(steps))
        )

    def _batches(self, buckets: np.ndarray, times: Rows, count: int) -> Batches:
        """Cuts draws into that many batches, the widest first, and then orders those by time."""
        order = np.argsort(times - (buckets.astype(np.int64) << 32), kind="stable")
        sizes, needs = [shape.rows for shape in self.stage.shapes], buckets[order].tobytes()
        edges, chosen = [0], list[int]()
        while edges[-1] < len(order) or not chosen:
            chosen.append(needs[edges[-1]] if needs else 0)
            edges.append(min(edges[-1] + sizes[chosen[-1]], len(order)))
        while len(chosen) < count:  # a spare step takes half of the batch that has the most rows
            at = int(np.diff(edges).argmax())
            chosen.insert(at, chosen[at])
            edges.insert(at + 1, (edges[at] + edges[at + 1]) // 2)
        rows = np.diff(edges)
        due = np.diff(Offsets(times[order]).edges[edges]) // np.maximum(rows, 1)
        is_last = rows < (1 if self._spare else self.most_rows)
        by_time = np.lexsort((due, is_last))
        return Batches(order, *(np.array(own)[by_time] for own in (chosen, edges[:-1], edges[1:])))


class Meter:
    """Counts the positions that a source's turns take, where each takes its row's cost.

    Args:
        buckets: The narrowest shape that each of the queue's members fits in.
    """

    def __init__(self, queue: Queue, cursor: Cursor, buckets: np.ndarray, costs: list[int]) -> None:
        self._order, self._buckets, self._costs = queue.order, buckets, np.array(costs)
        self._cursor, self._size, self._total = cursor, queue.size, round_cost(buckets, costs)
        self._sums: dict[int, Int64[np.ndarray, " sums"]] = {}  # for the latest rounds
        by_round = itertools.groupby(cursor.pending, lambda draw: draw // self._size)
        pending = [
            self._at(n, np.array([draw % self._size for draw in own])) for n, own in by_round
        ]
        self._pending = Offsets(np.concatenate([np.zeros(0, np.int64), *pending]))
        round_, place = divmod(cursor.next, self._size)
        self._start = round_ * self._total
        if place:
            part, within = divmod(place, _SUMMED_ROWS)
            self._start += int(self._starts(round_, part)[within])

    def turns(self, positions: int) -> int:
        """Returns how many turns begin within the first positions."""
        if positions <= self._pending.total:
            return int(self._pending.edges.searchsorted(positions))
        round_, rest = divmod(self._start + positions - self._pending.total, self._total)
        draw = round_ * self._size
        if rest:
            part = int(self._summed(round_).searchsorted(rest)) - 1
            draw += part * _SUMMED_ROWS + int(self._starts(round_, part).searchsorted(rest))
        return len(self._cursor.pending) + draw - self._cursor.next

    def _at(self, round_: int, places: Rows) -> Rows:
        return self._costs[self._buckets[self._order.rows(round_ % ROUNDS, places)]]

    def _starts(self, round_: int, part: int) -> Rows:
        """Returns the position in a round at which each draw of one part of it begins."""
        places = np.arange(part * _SUMMED_ROWS, min((part + 1) * _SUMMED_ROWS, self._size))
        return self._summed(round_)[part] + Offsets(self._at(round_, places)).edges

    def _summed(self, round_: int) -> Rows:
        """Returns the position in a round at which each part begins."""
        if (sums := self._sums.get(round_)) is None:
            buckets = self._order.all_rows(round_ % ROUNDS, self._buckets)
            parts = np.add.reduceat(self._costs[buckets], np.arange(0, self._size, _SUMMED_ROWS))
            sums = Offsets(parts).edges
            self._sums = dict([*self._sums.items(), (round_, sums)][-2:])
        return sums


def round_cost(buckets: np.ndarray, costs: list[int]) -> int:
    """Returns the positions that rows in these buckets take."""
    return sum(
        count * cost for count, cost in zip(np.bincount(buckets).tolist(), costs, strict=False)
    )
