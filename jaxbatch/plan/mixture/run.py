"""A mixture's steps from 0 on, through every change of its weights, sources and batch size."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.plan.mixture.mixer import Mixer
from jaxbatch.plan.mixture.queues import Cursor, Queues
from jaxbatch.plan.mixture.stages import InTurn, MixedSchedule, Stage, missing_source
from jaxbatch.plan.mixture.stretches import Sorted
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.slots import Steps
from jaxbatch.plan.timeline import MAX_STEP, BaseSchedule, Epoch, Held, Position, Timeline


class Member(NamedTuple):
    """One of a run's sources.

    Attributes:
        place: Which of the mixer's parts it is, unless it has been removed.
        window: Its share of a `BlockShuffle`'s window, which it keeps when the weights change.
        saved: What the loaded state held of it, for later states to hold too.
    """

    place: int | None
    window: int
    saved: Any = None


class Run(Timeline):
    """A timeline of stages, each of which goes on from the cursors that the last one left.

    Args:
        sources: In the order in which they joined the run.
        stages: Those that a saved state holds.
    """

    def __init__(self, mixer: Mixer, sources: Sequence[Member], stages: Iterable[Stage]) -> None:
        super().__init__({})
        self.mixer, self.sources = mixer, sources
        self.queues = Queues(
            {
                number: mixer.queue(place, number, window)
                for number, (place, window, _) in enumerate(sources)
                if place is not None and place in mixer.members
            }
        )
        self.stages: list[Stage] = []
        for stage in stages:
            self._add(stage)

    @classmethod
    def new(cls, mixer: Mixer) -> "Run":
        """Returns the run that begins with this mixture."""
        run = cls(mixer, [Member(at, mixer.window(at)) for at in range(len(mixer.parts))], [])
        run.go_on(Position(0, 0, 0), ())
        return run

    def go_on(self, position: Position, cursors: tuple[Cursor, ...]) -> None:
        """Plans the steps from a position on by the mixer's weights and shapes.

        Args:
            cursors: Where the sources stand there. Those that have just joined are left out.
        """
        step, number, slots = position
        running = self.epoch_of(step) if self.stages else None
        while self.stages and self.stages[-1].start.step > step:
            del self.stages[-1], self._stages[-1]
        stage = self._stage(Position(step, number + (slots > 0), 0), cursors)
        if running is not None and isinstance(old := running.schedule, MixedSchedule):
            rates = old.stage.rates + (0,) * (len(stage.rates) - len(old.stage.rates))
            if (rates, old.stage.size, old.stage.shapes) == (stage.rates, stage.size, stage.shapes):
                stage = self.stages[-1]
            elif (rates, old.stage.size) == (stage.rates, stage.size) and isinstance(old, InTurn):
                # Only the shapes differ, so the epoch can go on.
                new, stage = (
                    self._schedule(stage),
                    stage._replace(phase=old.phase_at(running, step)),
                )
                if isinstance(new, InTurn) and new.steps(slots):
                    stage = stage._replace(start=position)
        self._add(stage)
        for later in (first for first in self.mixer.counts if step < first < MAX_STEP):
            cursors_then = self.cursors_at(later)
            assert cursors_then is not None
            self._add(self._stage(self.next_epoch(later), cursors_then))

    def cursors_at(self, step: int) -> tuple[Cursor, ...] | None:
        """Returns where each source stands before a step, if that can be told."""
        epoch = self.epoch_of(step)
        if isinstance(epoch.schedule, MixedSchedule):
            return epoch.schedule.cursors_at(epoch, step)
        return None

    def drawn(self, step: int, firsts: tuple[int, ...]) -> list[int]:
        if (cursors := self.cursors_at(step)) is None:
            return super().drawn(step, firsts)
        counts = [0] * (len(firsts) - 1)
        for number, ((place, *_), cursor) in enumerate(zip(self.sources, cursors, strict=False)):
            if place is not None:
                draws, queue = cursor.next - len(cursor.pending), self.queues.get(number)
                if draws and queue is None and self.mixer.shapes.packed:
                    raise missing_source(range(step))
                counts[self.mixer.parts[place].place] += (
                    queue.rows_before(draws) if queue else draws
                )
        return counts

    def _stage(self, start: Position, cursors: tuple[Cursor, ...]) -> Stage:
        sources = [
            (place, self.queues[number]) if place is not None and number in self.queues else None
            for number, (place, *_) in enumerate(self.sources)
        ]
        rates, size = self.mixer.rates(start.step, sources)
        cursors += (Cursor(),) * (len(rates) - len(cursors))
        return Stage(start, self.mixer.shapes.shapes, rates, size, 0, cursors)

    def _add(self, stage: Stage) -> None:
        """Puts a stage last, in place of one that begins at the same step."""
        if self.stages and self.stages[-1].start.step == stage.start.step:
            del self.stages[-1], self._stages[-1]
        self.stages.append(stage)
        self._stages.append((stage.start, self._schedule(stage)))

    def _schedule(self, stage: Stage) -> BaseSchedule:
        if not stage.rates:
            return Alone(stage, self)
        mixer, shapes = self.mixer, stage.shapes
        in_order = mixer.ordering.order == "sequential" and shapes[0].rows == shapes[-1].rows
        kind = InTurn if len(shapes) == 1 or in_order else Sorted
        schedule = kind(stage, self.queues, mixer.shapes, mixer.ordering.drop_last)
        schedule.dropped = mixer.dropped
        return schedule


class Alone(BaseSchedule):
    """The steps that a plain loader took over a run's first source, before it became a mixture.

    Attributes:
        plain: That loader's schedule, if its source is here and the state held its batch size.
    """

    def __init__(self, stage: Stage, run: Run) -> None:
        self.most_rows, self.plain = 1, None
        (place, window, _), mixer = run.sources[0], run.mixer
        if place is None or 0 not in run.queues or not stage.shapes:
            return
        ordering, self._first = mixer.ordering, run.queues[0].first
        if isinstance(ordering.order, BlockShuffle):
            ordering = ordering._replace(order=dataclasses.replace(ordering.order, window=window))
        shapes = dataclasses.replace(mixer.shapes_of(place), shapes=stage.shapes)
        self.plain = plain = Schedule(mixer.parts[place].source.description, shapes, ordering)
        self.most_rows, self.segments, self.batch_size = (
            plain.most_rows,
            plain.segments,
            plain.batch_size,
        )

    def steps(self, skip: int) -> int:
        return self.plain.steps(skip) if self.plain else MAX_STEP

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        if self.plain is None:
            raise missing_source(steps[:1])
        planned = self.plain.plan(epoch, steps, held)
        planned.slots.rows[planned.slots.rows >= 0] += np.int32(self._first)
        return planned

    def candidates(self, epoch: Epoch, row: int) -> Iterable[range] | None:
        if self.plain is None or not 0 <= row - self._first < self.plain.members.span:
            return ()
        return self.plain.candidates(epoch, row - self._first)
