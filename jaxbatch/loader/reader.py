"""Reads the rows that a schedule plans into host arrays. Prefetch threads run only this."""

import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64

from jaxbatch.errors import SourceError
from jaxbatch.loader.layout import Layout
from jaxbatch.loader.schedule import Plan, Schedule
from jaxbatch.sources.access import read_rows
from jaxbatch.sources.protocol import Fields, Source

# Planning, reading and waking a thread each have a fixed cost, which a read of several steps
# shares. The limits keep such a read small in memory, and quick to deliver or abandon.
_MAX_READ_STEPS, _MAX_READ_BYTES, _MAX_READ_SECONDS = 32, 2**22, 0.05


class RowError(NamedTuple):
    """A row that `on_error="mask"` made invalid, and the first step at which it did."""

    row: int
    step: int
    message: str


class HostBatch(NamedTuple):
    """One step, ready to transfer."""

    step: int
    fields: Fields
    tags: Int32[np.ndarray, "batch 3"]
    errors: tuple[RowError, ...] = ()


class Reader:
    """Turns steps into `HostBatch`es. How steps are grouped into reads never shows in them."""

    def __init__(self, source: Source, schedule: Schedule, layout: Layout, mask: bool) -> None:
        self._source, self._schedule, self._layout, self._mask = source, schedule, layout, mask

    def reads(self, step: int, stop: int, *, ahead: bool) -> Generator[list[HostBatch], None, None]:
        """Yields the steps up to `stop`: one at a time or, if `ahead`, several to a read."""
        count = 1
        while step < stop:
            began = time.monotonic()
            plan = self._schedule.plan(step, min(count, stop - step))
            batches = self._read_together(step, plan) if len(plan) > 1 else None
            if batches is None:
                plan, count = plan[:1], 1
                batches = [self._read_alone(step, plan[0])]
            step += len(plan)
            if ahead and not batches[-1].errors:
                fit = _MAX_READ_BYTES // (plan[0].nbytes + plan.shape[1] * self._layout.row_bytes)
                in_time = len(plan) * _MAX_READ_SECONDS / max(time.monotonic() - began, 1e-6)
                count = max(min(4 * count, _MAX_READ_STEPS, fit, int(in_time)), 1)
            yield batches

    def _read_together(self, step: int, plan: Plan) -> list[HostBatch] | None:
        """Returns `None` on any error, which belongs to one step and must wait for it."""
        try:
            fields = self._read(plan[..., 0].reshape(-1))
        except Exception:
            return None
        steps = {name: a.reshape(*plan.shape[:2], *a.shape[1:]) for name, a in fields.items()}
        return [
            HostBatch(step + i, {name: array[i] for name, array in steps.items()}, tags)
            for i, tags in enumerate(plan)
        ]

    def _read_alone(self, step: int, tags: Int32[np.ndarray, "batch 3"]) -> HostBatch:
        rows = tags[:, 0]
        try:
            return HostBatch(step, self._read(rows), tags)
        except Exception as error:
            failure = error
        fields, errors = self._layout.zeros(len(rows)), []
        for slot, cause in self._salvage(rows, np.flatnonzero(rows >= 0), fields, failure):
            if isinstance(cause, MemoryError | SourceError):
                raise cause
            if not self._mask:
                cause.add_note(
                    f"This is row {rows[slot]}, at step {step}. "
                    'With on_error="mask", rows that cannot be read are skipped.'
                )
                raise cause
            errors.append(RowError(int(rows[slot]), step, f"{type(cause).__name__}: {cause}"))
            tags[slot] = (-1, 0, 0)
        if not errors and not self._mask:
            failure.add_note(f"This happened at step {step}, though no one row is to blame.")
            raise failure
        return HostBatch(step, fields, tags, tuple(errors))

    def _salvage(
        self,
        rows: Int32[np.ndarray, " batch"],
        slots: Int64[np.ndarray, " n"],
        fields: Fields,
        failure: Exception,
    ) -> Iterator[tuple[int, Exception]]:
        """Halves `slots`, whose read failed, until each row is in `fields` or yielded as bad."""
        if len(slots) == 1:
            yield int(slots[0]), failure
            return
        for half in np.array_split(slots, 2):
            try:
                part = self._read(rows[half])
            except Exception as error:
                failure = error
            else:
                for name, array in part.items():
                    fields[name][half] = array
                continue
            yield from self._salvage(rows, half, fields, failure)

    def _read(self, rows: Int32[np.ndarray, " n"]) -> Fields:
        """Reads the rows, with zeros for filler."""
        real = rows >= 0
        fields = self._layout.conform(read_rows(self._source, rows[real].astype(np.int64)))
        if real.all():
            return fields
        padded = self._layout.zeros(len(rows))
        for name, array in fields.items():
            padded[name][real] = array
        return padded
