"""Per-row values and sets of rows, held as runs so that a large file costs one entry."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Integer

from jaxbatch import arguments
from jaxbatch.progress import Progress
from jaxbatch.sources.access import read_rows
from jaxbatch.sources.protocol import Rows, Source
from jaxbatch.sources.ragged import Shape, format_shape

MAX_RUNS = 100_000_000  # planning takes up to about 140 bytes a run
_SCAN_BYTES = 2**22


class Runs(NamedTuple):
    """The first `counts[0]` rows have `values[0]`, the next `counts[1]` have `values[1]`, ..."""

    values: Int64[np.ndarray, " runs"]
    counts: Int64[np.ndarray, " runs"]

    def starts(self) -> Int64[np.ndarray, " runs"]:
        """Returns the first row of each run."""
        return np.cumsum(self.counts) - self.counts

    def at(self, rows: Rows) -> Int64[np.ndarray, " n"]:
        """Returns the value of each row."""
        return self.values[np.searchsorted(self.starts(), rows, "right") - 1]


class Ranges:
    """Ranges of rows laid end to end, and numbered from 0 in that order."""

    def __init__(
        self, starts: Integer[np.ndarray, " runs"], counts: Integer[np.ndarray, " runs"]
    ) -> None:
        self.starts = starts
        self.offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def rows(self, positions: Rows) -> Rows:
        """Returns the row at each position."""
        run = np.searchsorted(self.offsets, positions, "right") - 1
        return self.starts[run] + (positions - self.offsets[run])


def runs_of(source: Source, key: str) -> Runs:
    """Returns every row's `key`, reading the whole source only if it cannot say otherwise."""
    runs = known_runs(source, key)
    if runs is None:
        check_plannable(len(source))
        runs = column_runs(key, np.concatenate(list(_scan(source, key))))
    return runs


def known_runs(source: Source, key: str) -> Runs | None:
    """Returns the source's own answer for `key`, if it has one."""
    answer = source.runs(key) if hasattr(source, "runs") else None
    if answer is None:
        return None
    values, counts = _whole_numbers(key, np.asarray(answer[0])), np.asarray(answer[1], np.int64)
    if values.shape != counts.shape or counts.sum() != len(source) or counts.min() < 0:
        raise ValueError(
            f"{type(source).__name__}.runs({key!r}) must return one count for each value, with a "
            f"sum of {len(source):,}. It returned {values.size:,} values and {counts.size:,} "
            f"counts, from {counts.min(initial=0)} up, with a sum of {counts.sum():,}."
        )
    return Runs(values[counts > 0], counts[counts > 0])


def column_runs(key: str, column: np.ndarray) -> Runs:
    """Turns one value a row into runs."""
    values = _whole_numbers(key, column)
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    return Runs(values[starts], np.diff(starts, append=len(values)))


def check_plannable(rows: int) -> None:
    """Refuses to build a table with one entry a row where it would not fit in memory."""
    if rows > MAX_RUNS:
        raise ValueError(
            f"Splitting or balancing row by row takes at most {MAX_RUNS:,} rows, and this source "
            f"has {rows:,}. Give the source a runs(key) method, or use it in parts."
        )


def check_key_shape(key: str, row_shape: Shape) -> None:
    """Refuses a field that has more than one value a row."""
    if any(size != 1 for size in row_shape):
        raise ValueError(
            f"Rows cannot be grouped by {key!r}, since each has shape {format_shape(row_shape)} "
            "there. Use a field with one whole number a row, such as the argmax of one-hot labels."
        )


def _whole_numbers(key: str, column: np.ndarray) -> Int64[np.ndarray, " n"]:
    check_key_shape(key, column.shape[1:])
    column = column.reshape(-1)
    with np.errstate(invalid="ignore"):
        values = column.astype(np.int64)
    if column.dtype.kind not in "biu" and (values != column).any():
        raise ValueError(
            f"Rows cannot be grouped by {key!r}, since it holds {column[values != column][0]}. "
            "Use a field of whole numbers."
        )
    return values


def _scan(source: Source, key: str) -> Iterator[np.ndarray]:
    start, count, total = 0, 1, len(source)
    with Progress(total=total, desc=f"Reading {key!r}") as bar:
        while start < total:
            rows = np.arange(start, min(start + count, total))
            try:
                fields = read_rows(source, rows)
            except Exception as error:
                error.add_note(f"Grouping by {key!r} must read every row, whatever on_error is.")
                raise
            if key not in fields:
                raise ValueError(
                    f"The source has no field {key!r}. Use one of {arguments.listed(fields)}."
                )
            check_key_shape(key, fields[key].shape[1:])
            yield fields[key]
            bar.update(len(rows))
            start += len(rows)
            small = sum(array.nbytes for array in fields.values()) < _SCAN_BYTES
            count = min(count * 2 if small else count, 4096)
