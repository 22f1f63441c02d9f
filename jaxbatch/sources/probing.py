"""Learns what rows are like from a few of them, some of which may be bad."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.sources.access import read_rows, spread
from jaxbatch.sources.lengths import lengths_of, time_axes_of
from jaxbatch.sources.protocol import Fields, Source

_PROBES, _PROBE_TRIES = 5, 65


def probe(source: Source) -> list[Fields]:
    """Reads a few rows, passing over empty ones, which may not show their type."""

    def read(row: int, empty_will_do: bool = False) -> Fields:
        fields = read_rows(source, np.array([row]))
        if not empty_will_do and any(not fields[n].lengths[0] for n in axes if n in fields):
            raise DataError(f"Row {row} is empty.")
        return fields

    axes, rows = time_axes_of(source), probe_rows(len(source))
    lengths = lengths_of(source) if axes else None
    if lengths is not None:
        rows.append(int(lengths.argmax()))
    try:
        return first_results(read, rows)
    except DataError:
        if not axes:
            raise
    return first_results(lambda row: read(row, empty_will_do=True), rows)


def probe_rows(count: int) -> list[int]:
    """Returns a few evenly spaced rows, and then more to fall back on."""
    rows = [*spread(count, _PROBES).tolist(), *spread(count, _PROBE_TRIES).tolist()]
    return list(dict.fromkeys(rows))


def first_results(attempt: Callable[[Any], Fields], rows: Iterable[Any]) -> list[Fields]:
    """Returns the first few results, or raises the first error if there are none."""
    results, errors = [], []
    for row in rows:
        try:
            results.append(attempt(row))
        except Exception as error:
            errors.append(error)
        if len(results) == _PROBES:
            break
    if not results:
        errors[0].add_note(f"None of the {len(errors)} rows tried could be used.")
        raise errors[0]
    return results
