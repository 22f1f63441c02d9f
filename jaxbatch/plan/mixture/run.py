"""Plans a mixture from step 0, through every change of its weights, sources and batch size."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.plan.mixture.mixer import Mixer
from jaxbatch.plan.mixture.queues import Cursor, Queue, Queues
from jaxbatch.plan.mixture.stages import (
    InterleavedSchedule,
    MixedSchedule,
    Stage,
    missing_source_error,
)
from jaxbatch.plan.mixture.stretches import BucketedSchedule
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.shapes import differ_in_rows
from jaxbatch.plan.slots import Held, Steps
from jaxbatch.plan.timeline import (
    MAX_STEP,
    BaseSchedule,
    Epoch,
    Position,
    Timeline,
    before_rebatch_error,
)
from jaxbatch.sources.core.fingerprints import digest


class RunSource(NamedTuple):
    """One of a run's sources.

    Attributes:
        place: Which of the mixer's parts it is, unless it has been removed.
        window: Its share of a `BlockShuffle`'s window, which it keeps when the weights change.
        skipped: The rows that a plain loader's `drop_last` passed over.
        saved: What the loaded state held of it, for later states to hold too.
    """

    place: int | None
    window: int
    skipped: int = 0
    saved: Any = None


class Run(Timeline):
    """A timeline of stages, each of which goes on from the cursors that the last one left.

    Args:
        sources: In the order in which they joined the run.
        stages: Those that a saved state holds.
    """

    def __init__(self, mixer: Mixer, sources: Sequence[RunSource], stages: Iterable[Stage]) -> None:
        super().__init__({})
        self.mixer, self.sources = mixer, list(sources)
        self.queues = Queues(
            {
                number: mixer.queue(place, number, window)
                for number, (place, window, *_) in enumerate(sources)
                if place is not None and place in mixer.members
            }
        )
        for stage in stages:
            self._add(stage)

    @classmethod
    def new(cls, mixer: Mixer) -> "Run":
        """Returns the run that begins with this mixture."""
        run = cls(mixer, [RunSource(at, mixer.window(at)) for at in range(len(mixer.parts))], [])
        run.go_on(Position(0, 0, 0), ())
        return run

    @property
    def stages(self) -> list[Stage]:
        """All the stages, in order."""
        return [cast(MixedSchedule | PlainSchedule, own).stage for _, own in self._stages]

    def go_on(self, position: Position, cursors: tuple[Cursor, ...]) -> None:
        """Plans the steps from a position on by the mixer's weights and shapes.

        Args:
            cursors: Where the sources stand there. Those that have just joined are left out.
        """
        step, number, slots = position
        running = self.epoch_of(step) if self._stages else None
        stage = self._stage(Position(step, number + (slots > 0), 0), cursors)
        self._add(stage if running is None else self._continued(running, position, stage))
        for later in (first for first in self.mixer.counts if step < first < MAX_STEP):
            epoch = self.epoch_of(later)
            assert isinstance(epoch.schedule, MixedSchedule)
            cursors = epoch.schedule.cursors_at(epoch, later) or ()
            epoch.schedule.release()
            self._add(self._stage(self.next_epoch(later), cursors))

    def cursors_at(self, step: int) -> tuple[Cursor, ...] | None:
        """Returns where each source stands before a step, if that can be told."""
        epoch = self.epoch_of(step)
        if isinstance(epoch.schedule, MixedSchedule):
            return epoch.schedule.cursors_at(epoch, step)
        return None

    def plans(self, start: int, stop: int, held: Held) -> Iterator[Steps]:
        # Not when the loader is made, since a state of version 2 may yet be loaded.
        self.mixer.check_shares()
        return super().plans(start, stop, held)

    def drawn(self, step: int, firsts: tuple[int, ...]) -> list[int]:
        if (cursors := self.cursors_at(step)) is None:
            return super().drawn(step, firsts)
        counts = [0] * (len(firsts) - 1)
        for number, (source, cursor) in enumerate(zip(self.sources, cursors, strict=False)):
            if source.place is not None:
                rows = draws = cursor.next - len(cursor.pending)
                if draws and self.mixer.shapes.packed:
                    rows = self._queue(number, source.place, step).rows_before(draws)
                counts[self.mixer.parts[source.place].outer] += rows - source.skipped
        return counts

    def _queue(self, number: int, place: int, step: int) -> Queue:
        """Returns a source's queue, even if its weight is now 0."""
        if number in self.queues:
            return self.queues[number]
        source = self.sources[number]
        queue = self.mixer.idle_queue(place, number, source.window)
        if queue is None or queue.digest != source.saved.order:
            raise missing_source_error(range(step))
        return queue

    def _continued(self, running: Epoch, position: Position, stage: Stage) -> Stage:
        """Returns the stage to add, which continues the running one if their weights are equal."""
        if not isinstance(schedule := running.schedule, MixedSchedule):
            return stage
        old = schedule.stage
        joined = (0,) * (len(stage.rates) - len(old.rates))
        if (old.rates + joined, old.size) != (stage.rates, stage.size):
            return stage
        if old.shapes == stage.shapes:
            return old
        new = self._schedule(stage)
        if not (isinstance(schedule, InterleavedSchedule) and isinstance(new, InterleavedSchedule)):
            return stage
        start = position if new.steps(position.slots) else stage.start
        return stage._replace(start=start, phase=schedule.phase_at(running, position.step))

    def _stage(self, start: Position, cursors: tuple[Cursor, ...]) -> Stage:
        sources = [
            (place, self.queues[number]) if place is not None and number in self.queues else None
            for number, (place, *_) in enumerate(self.sources)
        ]
        rates, size = self.mixer.rates(start.step, sources)
        cursors += (Cursor(),) * (len(rates) - len(cursors))
        # From one phase, short stages would all round a small share down, or all up.
        phase = start.step and int(digest([start.step]), 16) % sum(rates)
        return Stage(start, self.mixer.shapes.shapes, rates, size, phase, cursors)

    def _add(self, stage: Stage) -> None:
        """Appends a stage, and removes any that begin at its step or later."""
        while self._stages and self._stages[-1][0].step >= stage.start.step:
            del self._stages[-1]
        self._stages.append((stage.start, self._schedule(stage)))

    def _schedule(self, stage: Stage) -> BaseSchedule:
        if not stage.rates:
            return PlainSchedule(stage, self)
        mixer, shapes = self.mixer, stage.shapes
        in_order = mixer.ordering.order == "sequential" and not differ_in_rows(shapes)
        kind = InterleavedSchedule if len(shapes) == 1 or in_order else BucketedSchedule
        schedule = kind(stage, self.queues, mixer.shapes, mixer.ordering.drop_last, mixer.lanes)
        schedule.dropped = mixer.dropped
        return schedule


class PlainSchedule(BaseSchedule):
    """The steps that a plain loader took over a run's first source, before it became a mixture.

    Attributes:
        plain: That loader's schedule, if its source is here and the state held its batch size.
    """

    def __init__(self, stage: Stage, run: Run) -> None:
        self.stage, self.most_rows, self.plain = stage, 1, None
        (place, window, *_), mixer = run.sources[0], run.mixer
        if place is None or 0 not in run.queues or not stage.shapes:
            return
        ordering, self._first = mixer.ordering, run.queues[0].first
        if isinstance(ordering.order, BlockShuffle):
            ordering = ordering._replace(order=dataclasses.replace(ordering.order, window=window))
        shapes = dataclasses.replace(mixer.shapes_of(place), shapes=stage.shapes)
        self.plain = plain = Schedule(mixer.parts[place].source.description, shapes, ordering)
        self.most_rows, self.segments = plain.most_rows, plain.segments
        self.batch_size, self.lanes = plain.batch_size, plain.lanes

    def steps(self, skip: int) -> int:
        return self.plain.steps(skip) if self.plain else MAX_STEP

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        if self.plain is None and self.stage.shapes:
            raise missing_source_error(steps[:1])
        if self.plain is None:
            raise before_rebatch_error(epoch.stop)
        planned = self.plain.plan(epoch, steps, held)
        planned.slots.rows[planned.slots.rows >= 0] += np.int32(self._first)
        return planned

    def candidates(self, epoch: Epoch, steps: range, row: int) -> Iterable[range] | None:
        if self.plain is None:
            return () if self.stage.shapes else None
        if not 0 <= row - self._first < self.plain.members.span:
            return ()
        return self.plain.candidates(epoch, steps, row - self._first)
