"""Accepts whatever a user may pass as a source, and reads their own safely."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.ragged import Ragged, joined
from jaxbatch.offsets import Numbers
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core import seeding
from jaxbatch.sources.core.base import BaseSource, DerivedSource
from jaxbatch.sources.core.checks import as_array, row_count
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.protocol import Fields, Request, Rows, Source
from jaxbatch.sources.core.runs import checked_runs

# By `id` of what is read, so that all its loaders and parts share a lock. An entry lasts only
# while a thread holds it or waits for it, and that thread keeps the object alive.
_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()
SourceLike = Source | Mapping[str, Any]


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
        return dataclasses.replace(_described(source), bottleneck=bottleneck, serial=not self._safe)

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


def as_source(source: SourceLike) -> BaseSource:
    """Wraps a dict of arrays or a user's own source, and refuses anything that is not usable."""
    if not isinstance(source, Source):
        if not isinstance(source, Mapping):
            raise TypeError(f"A {type(source).__name__} is not a source. {_remedy(source)}")
        # Another kind of mapping, such as an open .npz file, may read a value at each access.
        values = tuple(source.values()) if isinstance(source, dict) else (source,)
        source = Arrays(source)
        source._dict_values = values
    row_count(source)
    if isinstance(source, BaseSource) and getattr(source.read, "__func__", None) is BaseSource.read:
        return source
    return CustomSource(source)


def as_sources(function: str, sources: Iterable[SourceLike]) -> list[BaseSource]:
    """Does the same for each of a list."""
    if isinstance(sources, Mapping | Source | set) or not isinstance(sources, Iterable):
        kind = type(sources).__name__
        raise TypeError(f"{function} takes a list of sources, but it got a {kind}.")
    if not (parts := [as_source(source) for source in sources]):
        raise ValueError(f"{function} needs at least one source.")
    return parts


def _remedy(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return (
            "Use jb.Arrays(path) for an array file, jb.Table(path) for Parquet, CSV or JSON, "
            "jb.Images or jb.Audio for a folder of those, and jb.Files(path, label=None) for "
            "plain text."
        )
    if hasattr(value, "columns") or hasattr(value, "column_names"):
        return "Wrap it in jb.Table(...)."
    if hasattr(value, "shape") or isinstance(value, tuple):
        return 'Give each array a name, as in {"x": array}.'
    if hasattr(value, "__getitem__"):
        return "Wrap it in jb.Records(...)."
    return "A source has __len__() and read(rows)."


def _described(source: Source) -> Description:
    """Describes a source by the optional members that `Source` lists."""
    kind, size = type(source).__name__, len(source)

    def member(name: str) -> Any:
        return getattr(source, name, None)

    runs, fingerprint, names = member("runs"), member("fingerprint"), member("names")
    description = Description(
        kind,
        size,
        lambda key: checked_runs(kind, size, key, runs(key) if callable(runs) else None),
        lambda: str(fingerprint()) if callable(fingerprint) else None,
        counted_by=member("counted_by") or {},
        classes=member("classes"),
        names=names if hasattr(names, "__len__") and len(names) == size else None,
        faults=member("faults") or {},
        split_by=member("split_by"),
        origin=source,
        block_rows=_block_rows(member("block_rows"), size),
    )
    if not (axes := member("time_axes")):
        return description
    return with_time_axes(description, axes, member("lengths"), member("width"), member("fill"))


def _block_rows(given: Any, size: int) -> int | Numbers | None:
    if given is None or not np.ndim(given):
        return None if given is None else arguments.integer("block_rows", given, 1)
    counts = np.asarray(given, np.int64)
    if counts.sum() != size or counts.min() < 0:
        raise ValueError(f"block_rows must add up to {size:,} rows, but makes {counts.sum():,}.")
    return counts[counts > 0]
