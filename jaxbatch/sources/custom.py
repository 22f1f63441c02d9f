"""Reads a user's own source safely: one thread at a time, and with its answer checked."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbatch.columns.ragged import Ragged, joined
from jaxbatch.sources import seeding
from jaxbatch.sources.access import as_array
from jaxbatch.sources.base import BaseSource, DerivedSource
from jaxbatch.sources.description import Description, read_members
from jaxbatch.sources.protocol import Fields, Rows, Source
from jaxbatch.sources.request import Request

# By `id` of what is read, so that all its loaders and parts share a lock. An entry lasts only
# while a thread holds it or waits for it, and that thread keeps the object alive.
_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()


def turn_at(shared: object, needed: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Returns the lock under which threads take turns at an object."""
    if not needed:
        return contextlib.nullcontext()
    with _locks_lock:
        return _locks.setdefault(id(shared), threading.RLock())


class CustomSource(DerivedSource):
    """Adapts any object with `__len__` and `read`."""

    def __init__(self, source: Source) -> None:
        self._original, self._safe = source, bool(getattr(source, "thread_safe", False))
        self._draws_at_random = False

    def __len__(self) -> int:
        return len(self._original)

    def describe(self) -> Description:
        """Reads the optional members."""
        source = self._original
        if isinstance(source, BaseSource):  # a subclass with a `read` of its own
            return source.description
        bottleneck: Any = "cpu" if self._safe else "memory"
        return dataclasses.replace(
            read_members(source), bottleneck=bottleneck, serial=not self._safe
        )

    def fetch(self, request: Request) -> Fields:
        """Returns arrays that the source will not touch again."""
        if not self._draws_at_random:
            if (fields := seeding.unless_random(lambda: self._read(request.rows))) is not None:
                return fields
            self._draws_at_random = True
        return joined([self._read(np.array([row])) for row in seeding.each_row(request)])

    def _read(self, rows: Rows) -> Fields:
        if self._safe:
            return self._checked(self._original.read(rows), rows)
        with turn_at(self._original):
            fields = self._checked(self._original.read(rows.copy()), rows)
            return {name: array.copy() for name, array in fields.items()}

    def _checked(self, answer: Any, rows: Rows) -> Fields:
        method, axes = f"{self.description.kind}.read", self.description.time_axes
        if not (isinstance(answer, Mapping) and answer and all(isinstance(k, str) for k in answer)):
            raise TypeError(
                f"{method} must return a dict from one or more field names to arrays, but it "
                f"returned a {type(answer).__name__}: {answer!r:.80}"
            )
        fields: Fields = {}
        for name, value in answer.items():
            if name not in axes:
                value = as_array(name, value)
            elif not isinstance(value, Ragged):
                arrays = [as_array(name, row) for row in value]
                fits = len(arrays) == len(rows)
                value = Ragged.of(name, arrays, axes[name], rows) if fits else np.empty(len(arrays))
            if value.shape[:1] != (len(rows),):
                raise ValueError(
                    f"{method} was asked for {len(rows)} rows, but its field {name!r} has shape "
                    f"{value.shape}. The first axis must have one entry for each row."
                )
            fields[name] = value
        return fields
