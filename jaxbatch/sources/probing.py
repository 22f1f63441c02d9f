"""Learns what rows are like from a few of them, some of which may be bad."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import Shape
from jaxbatch.errors import DataError
from jaxbatch.sources.access import spread
from jaxbatch.sources.base import BaseSource, fetch_rows
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.request import Request
from jaxbatch.voting import vote

PROBES, _PROBE_TRIES = 5, 65

T = TypeVar("T")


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


def probe_rows(count: int) -> list[int]:
    """Returns a few evenly spaced rows, and then more to fall back on."""
    rows = [*spread(count, PROBES).tolist(), *spread(count, _PROBE_TRIES).tolist()]
    return list(dict.fromkeys(rows))


def first_results(attempt: Callable[[Any], T], rows: Iterable[Any]) -> list[T]:
    """Returns the first few results, or raises the first error if there are none."""
    results, errors = [], []
    for row in rows:
        try:
            results.append(attempt(row))
        except Exception as error:
            errors.append(error)
        if len(results) == PROBES:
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

    axes, rows = source.description.time_axes, probe_rows(len(source))
    rows += [int(lengths.argmax()) for lengths in (source.description.lengths or {}).values()]
    try:
        return first_results(read, rows)
    except DataError:
        if not axes:
            raise
    return first_results(lambda row: read(row, empty_will_do=True), rows)
