"""Says which epoch a step lies in, and where in it."""

import bisect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.slots import Steps
from jaxbatch.sources.protocol import Rows

MAX_STEP = 2**63 - 1

# Planning has a fixed cost, which many steps share. The first plan is small, to start soon.
_FIRST_PLAN_SLOTS, _MAX_PLAN_SLOTS = 2**11, 2**15


class Position(NamedTuple):
    """A step, its epoch, and how many of that epoch's slots come before it."""

    step: int
    epoch: int
    slots: int


class Epoch(NamedTuple):
    """The steps from `start` up to `stop`, which begin after `skip` of the epoch's slots."""

    number: int
    start: int
    stop: int
    skip: int
    schedule: Schedule


class Timeline:
    """Epochs follow one another from step 0, until a mixture's weights or the batch size change.

    Args:
        schedules: The schedule from each step on. Each begins a new epoch.
        origin: Where a run went on at this batch size, if it began at another.
    """

    def __init__(self, schedules: Mapping[int, Schedule], origin: Position | None = None) -> None:
        self.schedules, self.origin = schedules, origin
        self._starts: list[Position] = []
        for step in sorted({*schedules, *([origin.step] if origin else [])}):
            if origin is not None and step == origin.step:
                used_up = not self._schedule_at(step).grouping.steps(origin.slots)
                self._starts.append(Position(step, origin.epoch + 1, 0) if used_up else origin)
            else:
                self._starts.append(Position(step, step and self.epoch_of(step - 1).number + 1, 0))

    def epoch_of(self, step: int) -> Epoch:
        """Returns the epoch that a step lies in."""
        at = bisect.bisect_right(self._starts, step, key=lambda start: start.step)
        (start, number, skip), schedule = self._starts[at - 1], self._schedule_at(step)
        steps = schedule.grouping.steps(skip)
        if step >= start + steps:
            start, steps, skip = start + steps, schedule.grouping.steps(0), 0
            whole = (step - start) // steps
            start, number = start + whole * steps, number + 1 + whole
        end = self._starts[at].step if at < len(self._starts) else MAX_STEP
        return Epoch(number, start, min(start + steps, end), skip, schedule)

    def position(self, step: int) -> Position:
        """Returns where a step stands. With buckets, `slots` only tells an epoch's start by 0."""
        epoch = self.epoch_of(step)
        done = (step - epoch.start) * (epoch.schedule.grouping.batch_size or 1)
        return Position(step, epoch.number, epoch.skip + done)

    def plans(self, step: int, stop: int, held: Mapping[int, Rows]) -> Iterator[Steps]:
        """Plans the slots that this host holds of the steps up to `stop`, some steps at a time."""
        slots, per_step = _FIRST_PLAN_SLOTS, max(map(len, held.values()))
        while step < stop:
            number, start, end, skip, schedule = self.epoch_of(step)
            count = min(max(slots // per_step // schedule.grouping.segments, 1), stop - step)
            steps = np.arange(step - start, min(step + count, end) - start)
            yield schedule.plan(step, number, steps, skip, held)
            step, slots = step + len(steps), _MAX_PLAN_SLOTS

    def _schedule_at(self, step: int) -> Schedule:
        return self.schedules[max(first for first in self.schedules if first <= step)]
