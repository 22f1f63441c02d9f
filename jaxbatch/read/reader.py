"""Reads the rows that a schedule plans into host arrays. Prefetch threads run only this."""

import itertools
import operator
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import SourceError
from jaxbatch.plan.schedule import Plan, Schedule, Tags
from jaxbatch.read.collation import Collator
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import joined

# Planning, reading and waking a thread each have a fixed cost, which a read of several steps
# shares. The limits keep such a read small in memory, and quick to deliver or abandon.
_MAX_READ_STEPS, _MAX_READ_BYTES, _MAX_READ_SECONDS = 128, 2**24, 0.1
_FIRST_PLAN_SLOTS, _MAX_PLAN_SLOTS = 2**11, 2**15


class RowError(NamedTuple):
    """A row that `on_error="mask"` made invalid, and the first step at which it did."""

    row: int
    step: int
    message: str


class HostBatch(NamedTuple):
    """This process's slots of one step, ready to transfer."""

    step: int
    fields: Fields
    tags: Tags
    width: int
    used: int = 0  # the rows, or else the frames, that hold data
    errors: tuple[RowError, ...] = ()


class Read(NamedTuple):
    """Consecutive steps, and the seconds that they took."""

    batches: list[HostBatch]
    seconds: float


class Reader:
    """Turns steps into `HostBatch`es. How steps are grouped into reads never shows in them."""

    def __init__(self, schedule: Schedule, collator: Collator, slots: Rows, mask: bool) -> None:
        self._schedule, self._collator, self._slots, self._mask = schedule, collator, slots, mask

    def reads(self, step: int, stop: int, *, ahead: bool) -> Generator[Read, None, None]:
        """Yields the steps up to `stop`: one at a time or, if `ahead`, several to a read."""
        count, planned = 1, _FIRST_PLAN_SLOTS
        while step < stop:
            began = time.perf_counter()
            most = min(max(planned // len(self._slots), 1), stop - step)
            tags, widths = self._schedule.plan(step, most, self._slots)
            planned = _MAX_PLAN_SLOTS // self._schedule.segments
            while widths:
                planned_at, count = time.perf_counter(), self._fitting(widths[:count])
                batches = self._read_together(step, Plan(tags[:count], widths[:count]))
                batches = batches or [self.read_alone(step, tags[0], widths[0])]
                done, now = len(batches), time.perf_counter()
                step, tags, widths = step + done, tags[done:], widths[done:]
                in_time = int(done * _MAX_READ_SECONDS / max(now - planned_at, 1e-6))
                count = max(min(4 * done, _MAX_READ_STEPS, in_time), 1)
                count = count if ahead and not batches[-1].errors else 1
                yield Read(batches, now - began)
                began = time.perf_counter()

    def filler(self, width: int) -> HostBatch:
        """Returns a batch with no valid row."""
        tags = np.full((len(self._slots), self._schedule.segments + 2), -1, np.int32)
        return HostBatch(0, self._collator.read(tags, width), tags, width)

    def _fitting(self, widths: list[int]) -> int:
        """Returns how many of these steps one read has room for."""
        row, frame = self._collator.sizes
        ends = itertools.accumulate((row + frame * width) * len(self._slots) for width in widths)
        return max(sum(end <= _MAX_READ_BYTES for end in ends), 1)

    def _read_together(self, step: int, plan: Plan) -> list[HostBatch]:
        """Reads the steps of each width at once. An error must wait for its own step."""
        batches: list[HostBatch] = []
        # Filler takes a second copy, which only the step that has it should pay for.
        kinds = list(zip(plan.widths, (plan.tags[:, -1, 0] < 0).tolist(), strict=True))
        for width, filler in set(kinds) if len(kinds) > 1 else ():
            steps = [at for at, kind in enumerate(kinds) if kind == (width, filler)]
            tags = plan.tags[steps]
            try:
                fields = self._collator.read(tags.reshape(-1, tags.shape[-1]), width)
            except Exception:
                return []
            batches += _split([step + at for at in steps], fields, tags, width)
        return sorted(batches, key=operator.attrgetter("step"))

    def read_alone(self, step: int, tags: Tags, width: int) -> HostBatch:
        """Reads one step, and raises or masks each row that fails."""
        try:
            return _split([step], self._collator.read(tags, width), tags[None], width)[0]
        except Exception as error:
            failure = error
        parts, errors = [], []
        for cells, outcome in self._salvage(tags, np.argwhere(tags[:, :-2] >= 0), width, failure):
            row = int(tags[tuple(cells[0])])
            if not isinstance(outcome, Exception):
                parts.append(outcome)
            elif isinstance(outcome, MemoryError | SourceError):
                raise outcome
            elif self._mask:
                errors.append(RowError(row, step, f"{type(outcome).__name__}: {outcome}"))
                tags[tuple(cells[0])] = -1
            else:
                outcome.add_note(
                    f"This is row {row}, at step {step}. "
                    'With on_error="mask", rows that cannot be read are skipped.'
                )
                raise outcome
        if not self._mask:
            failure.add_note(f"This happened at step {step}, though no one row is to blame.")
            raise failure
        tags[(tags[:, :-2] < 0).all(axis=1), -2:] = 0
        fields = self._collator.collate(joined(parts), tags, width)
        return _split([step], fields, tags[None], width)[0]._replace(errors=tuple(errors))

    def _salvage(
        self, tags: Tags, cells: np.ndarray, width: int, failure: Exception
    ) -> Iterator[tuple[np.ndarray, Fields | Exception]]:
        """Halves the cells of `tags` whose read failed, until each is read or alone in failing."""
        if len(cells) == 1:
            yield cells, failure
            return
        for half in np.array_split(cells, 2):
            slots, at = np.unique(half[:, 0], return_inverse=True)
            some, rows = tags[slots], tags[half[:, 0], half[:, 1]]
            some[:, :-2] = -1
            some[at, half[:, 1]] = rows
            try:
                fields = self._collator.fetch(rows.astype(np.int64))
                self._collator.collate(fields, some, width)  # for its checks
            except Exception as error:
                failure = error
            else:
                yield half, fields
                continue
            yield from self._salvage(tags, half, width, failure)


def _split(
    steps: list[int], fields: Fields, tags: Int32[np.ndarray, "steps slots tags"], width: int
) -> list[HostBatch]:
    """Cuts the fields of several steps apart."""
    parts = {name: a.reshape(*tags.shape[:2], *a.shape[1:]) for name, a in fields.items()}
    used = (parts["length"] if width else tags[..., 0] >= 0).reshape(len(steps), -1).sum(axis=1)
    return [
        HostBatch(step, {name: part[at] for name, part in parts.items()}, tags[at], width, count)
        for at, (step, count) in enumerate(zip(steps, used.tolist(), strict=True))
    ]
