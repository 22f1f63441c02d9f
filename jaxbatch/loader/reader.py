"""Reads the rows that a schedule plans into host arrays. Prefetch threads run only this."""

import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from jaxbatch.errors import SourceError
from jaxbatch.loader.collation import Collator
from jaxbatch.loader.schedule import Plan, Schedule, Tags
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import joined

# Planning, reading and waking a thread each have a fixed cost, which a read of several steps
# shares. The limits keep such a read small in memory, and quick to deliver or abandon.
_MAX_READ_STEPS, _MAX_READ_BYTES, _MAX_READ_SECONDS = 32, 2**22, 0.05
_PLAN_SLOTS = 2**14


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
    errors: tuple[RowError, ...] = ()


class Read(NamedTuple):
    """Consecutive steps, the cells that hold data in each, and the seconds that they took."""

    batches: list[HostBatch]
    used: list[int]
    seconds: float


class Reader:
    """Turns steps into `HostBatch`es. How steps are grouped into reads never shows in them."""

    def __init__(self, schedule: Schedule, collator: Collator, slots: Rows, mask: bool) -> None:
        self._schedule, self._collator, self._slots, self._mask = schedule, collator, slots, mask

    def reads(self, step: int, stop: int, *, ahead: bool) -> Generator[Read, None, None]:
        """Yields the steps up to `stop`: one at a time or, if `ahead`, several to a read."""
        count, planned = 1, max(_PLAN_SLOTS // len(self._slots), 1)
        while step < stop:
            began = time.perf_counter()
            tags, widths = self._schedule.plan(step, min(planned, stop - step), self._slots)
            while widths:
                planned_at = time.perf_counter()
                batches = self._read_together(step, Plan(tags[:count], widths[:count]))
                if not batches:
                    count, batches = 1, [self.read_alone(step, tags[0], widths[0])]
                done, now = len(batches), time.perf_counter()
                if widths[0]:
                    used = [int(batch.fields["length"].sum()) for batch in batches]
                else:
                    used = (tags[:done, :, 0] >= 0).sum(axis=1).tolist()
                step, tags, widths = step + done, tags[done:], widths[done:]
                if ahead and not batches[-1].errors:
                    fit = _MAX_READ_BYTES // _bytes(batches[-1])
                    in_time = done * _MAX_READ_SECONDS / max(now - planned_at, 1e-6)
                    count = max(min(4 * count, _MAX_READ_STEPS, fit, int(in_time)), 1)
                yield Read(batches, used, now - began)
                began = time.perf_counter()

    def filler(self, width: int) -> HostBatch:
        """Returns a batch with no valid row."""
        tags = np.full((len(self._slots), self._schedule.segments + 2), -1, np.int32)
        return HostBatch(0, self._collator.read(tags, width), tags, width)

    def _read_together(self, step: int, plan: Plan) -> list[HostBatch]:
        """Stops short of any error, which belongs to one step and must wait for it."""
        batches: list[HostBatch] = []
        try:
            if len(plan.widths) > 1 and not plan.widths[0]:
                fields = self._collator.read(np.concatenate(plan.tags), 0)
                steps = {
                    n: a.reshape(*plan.tags.shape[:2], *a.shape[1:]) for n, a in fields.items()
                }
                for i, tags in enumerate(plan.tags):
                    batches.append(
                        HostBatch(step + i, {n: a[i] for n, a in steps.items()}, tags, 0)
                    )
            elif len(plan.widths) > 1:
                room = _MAX_READ_BYTES
                for i, (tags, width) in enumerate(zip(*plan, strict=True)):
                    batches.append(
                        HostBatch(step + i, self._collator.read(tags, width), tags, width)
                    )
                    if (room := room - _bytes(batches[-1])) <= 0:
                        break
        except Exception:
            pass
        return batches

    def read_alone(self, step: int, tags: Tags, width: int) -> HostBatch:
        """Reads one step, and raises or masks each row that fails."""
        try:
            return HostBatch(step, self._collator.read(tags, width), tags, width)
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
        if not errors and not self._mask:
            failure.add_note(f"This happened at step {step}, though no one row is to blame.")
            raise failure
        tags[(tags[:, :-2] < 0).all(axis=1), -2:] = 0
        fields = self._collator.collate(joined(parts), tags, width)
        return HostBatch(step, fields, tags, width, tuple(errors))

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


def _bytes(batch: HostBatch) -> int:
    return batch.tags.nbytes + sum(array.nbytes for array in batch.fields.values())
