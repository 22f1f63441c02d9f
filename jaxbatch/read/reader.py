"""Reads planned steps into host arrays, on a worker thread or in a worker process."""

import operator
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.offsets import Numbers
from jaxbatch.plan.shapes import BatchShape
from jaxbatch.plan.slots import Slots, Steps
from jaxbatch.read.bad_rows import RowError, salvage
from jaxbatch.read.bookkeeping import ROWS, Bookkeeping, pack
from jaxbatch.read.collation import Collated, Collator
from jaxbatch.read_lock import working_time
from jaxbatch.sources.core.protocol import Fields
from jaxbatch.storage.buffers import aligned_empty


class HostBatch(NamedTuple):
    """This host's slots of one step, ready to transfer.

    Attributes:
        used: The rows, or else the frames, that hold data.
        too_long: The rows that were cut or dropped.
    """

    step: int
    shape: BatchShape
    fields: Fields
    bookkeeping: Bookkeeping
    used: int = 0
    too_long: int = 0
    errors: tuple[RowError, ...] = ()

    @property
    def rows(self) -> Int32[np.ndarray, "slots segments"]:
        """The source's rows in each slot, with -1 for none."""
        return self.bookkeeping[:, ROWS]


class Read(NamedTuple):
    """What a task gave: its steps up to the first that failed, and that step's error."""

    batches: list[HostBatch]
    seconds: float
    error: Exception | None = None


class Reader(NamedTuple):
    """Turns steps into `HostBatch`es. How steps are cut into tasks never shows in them."""

    collator: Collator
    mask: bool

    def read(self, steps: Steps) -> Read:
        """Runs a task."""
        began, error = working_time(), None
        batches = self._read_together(steps) if len(steps.shapes) > 1 else []
        try:
            for at in range(len(batches), len(steps.shapes)):
                batches.append(self._read_alone(steps.part(at, at + 1)))
        except Exception as failure:
            error = failure
        return Read(batches, working_time() - began, error)

    def filler(self, shape: BatchShape, slots: Slots) -> HostBatch:
        """Returns a batch of slots that hold no row."""
        return self._split([0], shape, self.collator.read(slots, shape.widths))[0]

    def _read_together(self, steps: Steps) -> list[HostBatch]:
        """Reads the steps of each shape at once. After an error, each must be read alone."""
        # Filler takes a second copy, which only the step that has it should pay for.
        fillers = (steps.slots.rows[np.array(steps.edges[1:]) - 1, 0] < 0).tolist()
        kinds: dict[tuple[BatchShape, bool], list[int]] = {}
        for at, kind in enumerate(zip(steps.shapes, fillers, strict=True)):
            kinds.setdefault(kind, []).append(at)
        batches, edges = [], np.array(steps.edges)
        for (shape, _), chosen in kinds.items():
            slots, count = steps.slots, edges[chosen[0] + 1] - edges[chosen[0]]
            if len(kinds) > 1:
                slots = slots.take((edges[chosen][:, None] + np.arange(count)).reshape(-1))
            try:
                collated = self.collator.read(slots, shape.widths)
            except Exception:
                return []
            batches += self._split([steps.first + at for at in chosen], shape, collated)
        return sorted(batches, key=operator.attrgetter("step"))

    def _read_alone(self, steps: Steps) -> HostBatch:
        """Reads one step, and raises or masks each row that fails."""
        step, (shape,), slots, _ = steps
        try:
            return self._split([step], shape, self.collator.read(slots, shape.widths))[0]
        except Exception as error:
            failure = error
        collated, errors = salvage(self.collator, step, slots, shape.widths, failure, self.mask)
        return self._split([step], shape, collated)[0]._replace(errors=errors)

    def _split(self, steps: list[int], shape: BatchShape, collated: Collated) -> list[HostBatch]:
        """Cuts the fields of several steps apart."""

        def by_step(array: np.ndarray) -> np.ndarray:
            return array.reshape(len(steps), len(array) // len(steps), *array.shape[1:])

        def totals(array: np.ndarray) -> list[int]:
            return array.reshape(len(steps), -1).sum(axis=1).tolist()

        fields, slots, too_long = collated
        lengths = [fields[names[0]] for names in self.collator.length_fields]
        used = totals(sum(lengths[1:], lengths[0]) if lengths else slots.rows >= 0)
        cut = [0] * len(steps) if too_long is None else totals(too_long)
        columns = zip(*map(by_step, fields.values()), strict=True)
        packed = pack(slots, steps)
        return [
            HostBatch(step, shape, dict(zip(fields, arrays, strict=True)), own, count, lost)
            for step, arrays, own, count, lost in zip(
                steps, columns, packed, used, cut, strict=True
            )
        ]


class SharedStep:
    """The batch of a step that several workers share, each of which fills its own slots.

    A field is allocated by the first worker that has rows for it, so a step that is only queued
    takes no memory.
    """

    def __init__(self, slots: Slots) -> None:
        self._rows, self._lock = slots.rows, threading.Lock()
        self._arrays: dict[str | None, np.ndarray] = {}  # the fields, and the bookkeeping

    def add(self, part: Read, places: slice | Numbers) -> Read:
        """Copies a part to its slots, on its worker's thread. Returns it without its fields."""
        for batch in part.batches:
            for name, array in [*batch.fields.items(), (None, batch.bookkeeping)]:
                with self._lock:
                    if name not in self._arrays:
                        shape = len(self._rows), *array.shape[1:]
                        self._arrays[name] = aligned_empty(shape, array.dtype)
                self._arrays[name][places] = array
            batch.fields.update(dict.fromkeys(batch.fields))  # which frees their memory
        return part

    def finish(self, parts: Sequence[Read]) -> Read:
        """Returns the whole step once its parts have been added, or else their first error."""
        seconds = sum(part.seconds for part in parts)
        if errors := [part.error for part in parts if part.error is not None]:
            return Read([], seconds, errors[0])
        batches = [part.batches[0] for part in parts]
        masked = [error for batch in batches for error in batch.errors]
        masked.sort(key=lambda error: (self._rows == error.row).argmax())  # as one worker has them
        whole = batches[0]._replace(
            fields={name: self._arrays[name] for name in batches[0].fields},
            bookkeeping=self._arrays[None],
            used=sum(batch.used for batch in batches),
            too_long=sum(batch.too_long for batch in batches),
            errors=tuple(masked),
        )
        return Read([whole], seconds)
