"""Finds the epoch that a step lies in, and plans the step with that epoch's schedule."""

import abc
import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxbatch.offsets import part_of
from jaxbatch.plan.slots import Held, Steps, in_lanes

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
    schedule: "BaseSchedule"


class BaseSchedule(abc.ABC):
    """Chooses the source rows in each batch of an epoch.

    Attributes:
        most_rows: The rows of the largest batch.
        segments: The most sequences in one slot.
        batch_size: Set if the batches are consecutive parts of an order that does not depend on
            their size. An epoch can then skip any number of slots at its start.
        dropped: How many rows are left out for being too long.
        lanes: Those of a `BlockShuffle`. `plan` gives them a batch's slots in turn, and the
            timeline then puts each lane's slots side by side.
    """

    most_rows: int
    segments = 1
    batch_size: int | None = None
    dropped = 0
    lanes = 1
    _plan_slots = _MAX_PLAN_SLOTS

    @abc.abstractmethod
    def steps(self, skip: int) -> int:
        """Returns the number of steps in an epoch whose first `skip` slots are left out."""

    @abc.abstractmethod
    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        """Plans some steps of an epoch."""

    def candidates(self, epoch: Epoch, steps: range, row: int) -> Iterable[range] | None:
        """Narrows `steps` to the ranges that may hold a row, or gives `None` to search all."""
        return None

    def steps_with(self, epoch: Epoch, steps: range, row: int) -> list[int]:
        """Returns those of these steps that hold a row."""
        return self.plan(epoch, steps, np.arange).with_row(row)

    def chunks(self, steps: range, slots: int) -> Iterator[range]:
        """Cuts steps of `slots` slots each into the ranges that are planned together."""
        start, most = steps.start, _FIRST_PLAN_SLOTS
        while start < steps.stop:
            stop = min(start + max(most // slots // self.segments, 1), steps.stop)
            yield range(start, stop)
            start, most = stop, self._plan_slots


class Timeline:
    """Lays epochs end to end from step 0, with a new schedule where weights or batch size change.

    Args:
        schedules: The schedule from each step on. Each begins a new epoch.
        origin: Where a run went on at this batch size, if it began at another.
    """

    def __init__(
        self, schedules: Mapping[int, BaseSchedule], origin: Position | None = None
    ) -> None:
        self.schedules, self.origin = dict(schedules), origin
        self._stages: list[tuple[Position, BaseSchedule]] = []
        for step in sorted({*schedules, *([origin.step] if origin else [])}):
            schedule = schedules[step] if step in schedules else self._stages[-1][1]
            if origin is None or step != origin.step:
                self._stages.append((self.next_epoch(step), schedule))
            elif schedule.steps(origin.slots):
                self._stages.append((origin, schedule))
            else:
                self._stages.append((Position(step, origin.epoch + 1, 0), schedule))

    @property
    def is_uniform(self) -> bool:
        """Whether every epoch has the same schedule, and is whole."""
        return len(self._stages) == 1 and self._stages[0][0] == (0, 0, 0)

    def epoch_of(self, step: int) -> Epoch:
        """Returns the epoch that a step lies in."""
        at = bisect.bisect_right(self._stages, step, key=lambda stage: stage[0].step)
        (start, number, skip), schedule = self._stages[at - 1]
        steps = schedule.steps(skip)
        if step >= start + steps:
            start, steps, skip = start + steps, schedule.steps(0), 0
            whole = (step - start) // steps
            start, number = start + whole * steps, number + 1 + whole
        end = self._stages[at][0].step if at < len(self._stages) else MAX_STEP
        return Epoch(number, start, min(start + steps, end), skip, schedule)

    def next_epoch(self, step: int) -> Position:
        """Returns a step's position, supposing that a new epoch begins with it."""
        return Position(step, step and self.epoch_of(step - 1).number + 1, 0)

    def position(self, step: int) -> Position:
        """Returns a step's position. With buckets, `slots` only shows an epoch's start, as 0."""
        epoch = self.epoch_of(step)
        done = (step - epoch.start) * (epoch.schedule.batch_size or 1)
        return Position(step, epoch.number, epoch.skip + done)

    def plans(self, start: int, stop: int, held: Held) -> Iterator[Steps]:
        """Plans the slots that this host holds of the steps up to `stop`, some steps at a time."""
        for epoch, steps in self._epochs(start, stop):
            schedule = epoch.schedule
            for chunk in schedule.chunks(steps, len(held(schedule.most_rows))):
                yield schedule.plan(epoch, chunk, in_lanes(held, schedule.lanes))

    def steps_of(self, row: int, start: int, stop: int) -> list[int]:
        """Returns the steps from `start` up to `stop` that hold a row."""
        found: set[int] = set()
        for epoch, steps in self._epochs(start, stop):
            schedule, rows = epoch.schedule, epoch.schedule.most_rows
            is_short = len(steps) * rows <= _FIRST_PLAN_SLOTS
            candidates = None if is_short else schedule.candidates(epoch, steps, row)
            for some in [steps] if candidates is None else candidates:
                within = range(max(some.start, steps.start), min(some.stop, steps.stop))
                for chunk in schedule.chunks(within, rows):
                    found.update(schedule.steps_with(epoch, chunk, row))
        return sorted(found)

    def drawn(self, step: int, firsts: tuple[int, ...]) -> list[int]:
        """Counts the rows before a step, for each source whose rows begin at one of `firsts`."""
        counts, edges = np.zeros(len(firsts) - 1, np.int64), np.array(firsts)
        for plan in self.plans(0, step, np.arange):
            rows = plan.slots.rows[plan.slots.rows >= 0]
            counts += np.bincount(part_of(edges, rows), minlength=len(counts))
        return counts.tolist()

    def _epochs(self, start: int, stop: int) -> Iterator[tuple[Epoch, range]]:
        """Yields each epoch from `start` up to `stop`, with its steps in that range."""
        while start < stop:
            epoch = self.epoch_of(start)
            yield epoch, range(start, min(epoch.stop, stop))
            start = epoch.stop


def before_rebatch_error(step: int) -> ValueError:
    """Returns the error for a step from before a plain loader changed its batch size."""
    return ValueError(
        f"This run changed its batch size at step {step:,}, and its state does not hold the steps "
        f"before that. For those, ask a loader with the earlier size. steps_of takes start={step}."
    )
