"""Gathers a mixture's draws into batches of similar length, a stretch of steps at a time."""

import functools
import itertools
import math
import operator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxbatch.offsets import Offsets
from jaxbatch.permutation import Use, fold, make_key
from jaxbatch.plan.buckets import STEPS_PER_BUCKET, TIMES, widest_first
from jaxbatch.plan.mixture.queues import Cursor, Draws, Queues, costs_of
from jaxbatch.plan.mixture.stages import Interleave, MixedSchedule, Stage, missing_source_error
from jaxbatch.plan.shapes import Shapes, differ_in_rows
from jaxbatch.plan.slots import Held, Slots, Steps, held_slots
from jaxbatch.plan.timeline import Epoch
from jaxbatch.sources.core.protocol import Rows

# A stretch has at least this many rows in each lane, and this many steps for each spare step.
# With fewer, more rows would move up to a wider bucket, and more would be filler.
_MIN_ROWS, _STEPS_PER_SPARE = 4096, 32
_OWED_BITS = 20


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
        costs: The positions that each draw takes.
        turns: Each source's turns.
    """

    steps: range
    slots: Slots
    costs: Rows
    turns: dict[int, range]
    batches: Batches


class BucketedSchedule(MixedSchedule):
    """Sorts each stretch into buckets, and gives out the batches in the order of their draws.

    A stretch has a fixed number of steps, so that any step can be found at once. Under a `Budget`
    a row therefore takes positions by its width, and a few steps are kept spare.
    """

    def __init__(
        self, stage: Stage, queues: Queues, shapes: Shapes, drop_last: bool, lanes: int
    ) -> None:
        super().__init__(stage, queues, shapes, drop_last, lanes)
        self._costs, self._room = costs, room = costs_of(stage.shapes)
        # The most that is lost where rows fill up a wider batch, and where a source's last row
        # reaches past the stretch's end.
        pairs = itertools.pairwise(shape.rows for shape in stage.shapes)
        self._spare = math.ceil(room * sum(1 - Fraction(wide, narrow) for narrow, wide in pairs))
        self._spare += len(self._active) * (costs[-1] - 1)
        self._max_steps = max(
            -(-_MIN_ROWS * lanes // self.most_rows),
            STEPS_PER_BUCKET * len(stage.shapes),
            -(-_STEPS_PER_SPARE * self._spare // room),
        )
        self._latest: Stretch | None = None

    def release(self) -> None:
        self._latest = None

    def steps(self, skip: int) -> int:
        return self._layout(skip)[0]

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        shapes, parts, step = [], [], steps.start
        while step < steps.stop:
            whole, slots, _, _, (order, *columns) = self._planned(epoch, step)
            wanted = slice(step - whole.start, steps.stop - whole.start)
            buckets, starts, stops = (column[wanted] for column in columns)
            own = [self.stage.shapes[bucket] for bucket in buckets.tolist()]
            at, places, _ = held_slots((shape.rows for shape in own), held)
            places += starts[at]
            parts.append(slots.take(np.append(order, -1)[np.where(places < stops[at], places, -1)]))
            shapes += own
            step = whole.stop
        edges = Offsets([len(held(shape.rows)) for shape in shapes]).edges
        return Steps(steps.start, shapes, Slots.joined(parts), edges.tolist())

    def cursors_at(self, epoch: Epoch, step: int) -> tuple[Cursor, ...] | None:
        if self._missing:
            return None
        whole, _, costs, turns, batches = self._planned(epoch, step)
        waits, later = np.zeros(len(costs), bool), slice(step - whole.start, None)
        for start, stop in zip(batches.starts[later], batches.stops[later], strict=True):
            waits[batches.order[start:stop]] = True
        taken = self._positions_before(epoch, self._stretch(epoch, step)[1].start)
        cursors, first = [cursor._replace(owed=0) for cursor in self.stage.cursors], 0
        for number, own in turns.items():
            waiting = waits[first : first + len(own)]
            given = int(np.flatnonzero(~waiting).max(initial=-1)) + 1
            behind = (own[at] for at in np.flatnonzero(waiting[:given]).tolist())
            cursors[number] = cursors[number].after(own.start + given, behind)
            taken[number] += int(costs[first : first + len(own)][~waiting].sum())
            first += len(own)
        shares = self._shares_of(sum(taken))
        for number in turns:
            more = ((shares[number] - taken[number]) << _OWED_BITS) // self._room
            cursors[number] = cursors[number]._replace(owed=self.stage.cursors[number].owed + more)
        return tuple(cursors)

    def _positions_before(self, epoch: Epoch, position: int) -> list[int]:
        counts = super()._positions_before(epoch, position)
        return [*map(operator.add, counts, self._catch_up)] if any(counts) else counts

    @functools.cached_property
    def _catch_up(self) -> list[int]:
        """The positions that each source gains in the first stretch, for what it is owed."""
        step, number, skip = self.stage.start
        size = self._stretch(Epoch(number, step, step, skip, self), step)[1].stop
        shares = self._shares_of(size)
        wanted = [
            max(share + (cursor.owed * self._room >> _OWED_BITS), 0) if rate else 0
            for share, cursor, rate in zip(
                shares, self.stage.cursors, self.stage.rates, strict=True
            )
        ]
        given = Interleave(wanted).before(size) if any(wanted) else shares
        return [*map(operator.sub, given, shares)]

    def _layout(self, skip: int) -> tuple[int, int]:
        """Returns the number of steps in an epoch, and the number of stretches."""
        size = self.positions(skip)
        stretches = -(-size // (self._max_steps * self._room - self._spare))
        return -(-(size + stretches * self._spare) // self._room), stretches

    def _stretch(self, epoch: Epoch, step: int) -> tuple[range, range]:
        steps, stretches = self._layout(epoch.skip)
        at = ((step - epoch.start + 1) * stretches - 1) // steps
        first, last = at * steps // stretches, (at + 1) * steps // stretches
        start = first * self._room - at * self._spare
        stop = min(last * self._room - (at + 1) * self._spare, self.positions(epoch.skip))
        return range(epoch.start + first, epoch.start + last), range(start, stop)

    def _turns(self, number: int, positions: int) -> int:
        if not differ_in_rows(self.stage.shapes):
            return positions
        index = self.queues[number].cost_index(self._shapes)
        return index.turns(self.stage.cursors[number], positions)

    def _planned(self, epoch: Epoch, step: int) -> Stretch:
        """Returns the plan of the stretch that holds a step, and caches it."""
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or step not in latest.steps:
            if self._missing:
                raise missing_source_error(range(step, step + 1))
            self._latest = latest = self._plan_stretch(epoch, *self._stretch(epoch, step))
        return latest

    def _plan_stretch(self, epoch: Epoch, steps: range, positions: range) -> Stretch:
        before = self._positions_before(epoch, positions.start)
        after = self._positions_before(epoch, positions.stop)
        turns = {
            n: range(self._turns(n, before[n]), self._turns(n, after[n])) for n in self._active
        }
        draws, times, count = [], [np.zeros(0, np.int64)], 0
        for at, (number, own) in enumerate(turns.items()):
            if not own:
                continue
            cursor, more = self.stage.cursors[number], np.arange(len(own))
            first, offsets = cursor.draws(own[0], more)
            draws.append(Draws(number, count + more, first, offsets))
            count += len(own)
            # Each source's turns are spread over the stretch, a little after the last one's.
            spread = (more * TIMES + (2 * at + 1) * TIMES // (2 * len(turns))) // len(own)
            # A draw that change after change has left pending for two stretches waits no longer.
            times.append(
                np.where(offsets < -2 * max(len(own), _MIN_ROWS * self.lanes // 2), -1, spread)
            )
        slots = self.queues.slots(count + 1, draws)
        buckets = slots.buckets(self._shapes)[:count]
        lanes = None if self.lanes == 1 else self._lanes_of(epoch, positions)
        batches = self._batches(buckets, np.concatenate(times), lanes, steps)
        return Stretch(steps, slots, np.array(self._costs)[buckets], turns, batches)

    def _lanes_of(self, epoch: Epoch, positions: range) -> Rows:
        """Returns the lane of each of a stretch's draws, source after source."""
        first = self._first_position(epoch) + positions.start
        turns = sorted(self._interleave.turns(first, np.arange(len(positions))), key=lambda t: t[0])
        return np.concatenate([places for _, places, _, _ in turns]) % self.lanes

    def _batches(
        self, buckets: np.ndarray, times: Rows, lanes: Rows | None, steps: range
    ) -> Batches:
        """Cuts draws into a batch for each step, the widest first."""
        order = widest_first(buckets, times, lanes)
        sizes, needs = [shape.rows for shape in self.stage.shapes], buckets[order].tobytes()
        edges, chosen = [0], list[int]()
        while edges[-1] < len(order) or not chosen:
            chosen.append(max(needs[edges[-1] : edges[-1] + self.lanes], default=0))
            edges.append(min(edges[-1] + sizes[chosen[-1]], len(order)))
        assert len(chosen) <= len(steps), "too few steps were spare"
        while len(chosen) < len(steps):  # a spare step takes half of the batch with the most rows
            at = int(np.diff(edges).argmax())
            chosen.insert(at, chosen[at])
            edges.insert(at + 1, (edges[at] + edges[at + 1]) // 2)
        batches = Batches(order, np.array(chosen), np.array(edges[:-1]), np.array(edges[1:]))
        by_time = np.argsort(self._batch_times(batches, times, steps[0]), kind="stable")
        return Batches(order, *(column[by_time] for column in batches[1:]))

    def _batch_times(self, batches: Batches, times: Rows, step: int) -> Rows:
        """Returns each batch's time, which is that of one of its draws, chosen by chance.

        So a stretch that a change cuts short has given each bucket about its share.
        """
        order, buckets, starts, stops = batches
        times, rows = np.append(times[order], TIMES), stops - starts
        chance = fold(make_key(0, Use.STEPS, step), buckets)[0].astype(np.int64)
        is_overdue = np.minimum.reduceat(times, starts) < 0
        due = np.where(is_overdue, -1, times[starts + (chance * rows >> 32)])
        is_last = rows < (1 if self._spare else self.most_rows)  # as an epoch's filler always is
        return np.where(is_last, TIMES, due)
