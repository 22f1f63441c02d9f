"""Learns what a source's rows are like: from a few, some of which may be bad, or from all."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import Shape
from jaxbatch.errors import DataError
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, check_key_shape, check_plannable, column_runs
from jaxbatch.voting import vote

PROBES, _PROBE_TRIES = 5, 65

T = TypeVar("T")
_CHUNK_BYTES, _CHUNK_ROWS = 2**22, 2**14


class Probe(NamedTuple):
    """What most of a few evenly spaced rows are like, so that an odd one is the one blamed.

    Attributes:
        shapes: The shape of a row in each numeric field, with `None` for a time axis.
        dtypes: A type that holds each of those fields.
        host_fields: The names of the other fields, but not of those that held only `None`, since
            other rows may have numbers there.
        rows: The rows that are so, each as a read of one row.
    """

    shapes: dict[str, Shape]
    dtypes: dict[str, np.dtype]
    host_fields: list[str]
    rows: list[Fields]


def probe(source: BaseSource) -> Probe:
    """Reads a few rows."""
    rows = _without_gaps(_read_some(source))
    shapes = [
        tuple(sorted((name, a.shape[1:]) for name, a in row.items() if is_numeric(a.dtype)))
        for row in rows
    ]
    usual = vote(shapes)
    if not usual.has_majority:
        raise DataError(
            f"The rows have no usual shape: one has {dict(usual.winner)} and another has "
            f"{dict(usual.rival or ())}. Give all rows the same shape or, to have them padded, "
            "use jb.Sequences, or give jb.Records or jb.map_rows their lengths."
        )
    rows = [row for row, shape in zip(rows, shapes, strict=True) if shape == usual.winner]
    least = source.description.dtypes
    dtypes = {
        name: np.result_type(*(row[name].dtype for row in rows), least.get(name, bool))
        for name, _ in usual.winner
    }
    others = sorted(rows[0].keys() - dtypes.keys())
    shown = [n for n in others if any(n in row and row[n][0] is not None for row in rows)]
    return Probe(dict(usual.winner), dtypes, shown if dtypes else others, rows)


def probe_rows(source: BaseSource) -> list[int]:
    """Returns a few rows that stand for all, and then more to fall back on."""
    count = len(source)
    return spaced_rows(count) if not source.description.lazy else [*range(min(count, _PROBE_TRIES))]


def spaced_rows(count: int) -> list[int]:
    """Returns a few evenly spaced rows, and then more to fall back on."""
    rows = [*spread(count, PROBES).tolist(), *spread(count, _PROBE_TRIES).tolist()]
    return list(dict.fromkeys(rows))


def first_results(attempt: Callable[[Any], T], rows: Iterable[Any], most: int = PROBES) -> list[T]:
    """Returns the first few results, or raises the first error if there are none."""
    results, errors = [], []
    for row in rows:
        try:
            results.append(attempt(row))
        except Exception as error:
            errors.append(error)
        if len(results) == most:
            break
    if not results:
        errors[0].add_note(f"None of the {len(errors)} rows tried could be used.")
        raise errors[0]
    return results


def _without_gaps(rows: list[Fields]) -> list[Fields]:
    """Leaves out rows with `None` in place of numbers, which would vote for a host field."""
    numeric = {name for row in rows for name, a in row.items() if is_numeric(a.dtype)}
    for name in sorted(numeric):
        rows = [row for row in rows if not _has_none(row.get(name))]
        if not rows:
            raise DataError(
                f"Field {name!r} holds None in a row, but numbers in other rows. Give it numbers "
                "in all rows, or leave the field out."
            )
    return rows


def _has_none(values: Any) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype != object:
        return False
    return any(item is None for item in np.asarray(values[0], object).flat)


def _read_some(source: BaseSource) -> list[Fields]:
    """Passes over empty rows, which may not show their type."""

    def read(row: int, empty_will_do: bool = False) -> Fields:
        fields = fetch_rows(source, Request.of(np.array([row])))
        if not empty_will_do and any(not fields[n].lengths[0] for n in axes if n in fields):
            raise DataError(f"Row {row} is empty.")
        return fields

    axes, rows = source.description.time_axes, probe_rows(source)
    rows += [int(lengths.argmax()) for lengths in (source.description.lengths or {}).values()]
    try:
        return first_results(read, rows)
    except DataError:
        if not axes:
            raise
    return first_results(lambda row: read(row, empty_will_do=True), rows)


class Scan:
    """An iterable of consecutive chunks of rows, sized by what `note` is told of earlier ones."""

    def __init__(self, rows: range) -> None:
        self._rows, self._count = rows, 1

    def __iter__(self) -> Iterator[Rows]:
        start = self._rows.start
        while start < self._rows.stop:
            chunk = np.arange(start, min(start + self._count, self._rows.stop))
            yield chunk
            start += len(chunk)

    def note(self, fields: Fields) -> None:
        """Takes what the latest chunk held."""
        self.note_bytes(sum(_nbytes(values) for values in fields.values()))

    def note_bytes(self, size: int) -> None:
        """Takes the size of the latest chunk."""
        fitting = _CHUNK_BYTES * self._count // (size + 1) + 1
        self._count = min(fitting, 16 * self._count, _CHUNK_ROWS)


def runs_of(source: BaseSource, key: str) -> Runs:
    """Returns every row's `key`, reading the whole source only if it cannot say otherwise."""
    if (runs := source.description.runs(key)) is not None:
        return runs
    check_plannable(len(source))
    scan, columns = Scan(range(len(source))), []
    with Progress(total=len(source), desc=f"Reading {key!r}") as bar:
        for rows in scan:
            try:
                fields = fetch_rows(source, Request.of(rows, [key]))
            except Exception as error:
                error.add_note(f"Grouping by {key!r} must read every row, whatever on_error is.")
                raise
            if key not in fields:
                known = arguments.listed(source.read(rows[:1]))
                raise ValueError(f"The source has no field {key!r}. Use one of {known}.")
            check_key_shape(key, fields[key].shape[1:])
            columns.append(fields[key])
            scan.note(fields)
            bar.update(len(rows))
    return column_runs(key, np.concatenate(columns))


def groups_of(source: BaseSource, by: str | None) -> Runs:
    """Numbers from 0 the groups of rows that a split keeps together."""
    if (key := by or source.description.split_by) is not None:
        return runs_of(source, key).numbered()[0]
    check_plannable(len(source))
    return Runs(np.arange(len(source)), np.ones(len(source), np.int64))


def _nbytes(values: np.ndarray) -> int:
    if values.dtype != object:
        return values.nbytes
    return sum(len(value) if isinstance(value, str | bytes) else 8 for value in values.flat)
