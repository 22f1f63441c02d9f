"""Goes through all of a source's rows, a few megabytes at a time."""

from collections.abc import Iterator

import numpy as np

from jaxbatch import arguments
from jaxbatch.progress import Progress
from jaxbatch.sources.base import BaseSource, fetch_rows
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs, check_key_shape, check_plannable, column_runs

_CHUNK_BYTES, _CHUNK_ROWS = 2**22, 2**14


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
