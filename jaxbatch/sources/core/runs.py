"""Per-row values and sets of rows, held as runs so that a large file costs one entry."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32, Int64, Integer, Shaped

from jaxbatch.casting import checked_cast, is_numeric
from jaxbatch.columns.ragged import Shape, format_shape
from jaxbatch.offsets import Offsets, part_of
from jaxbatch.sources.core.protocol import Rows

MAX_RUNS = 100_000_000  # planning takes up to about 140 bytes a run


class Runs(NamedTuple):
    """The first `counts[0]` rows have `values[0]`, the next `counts[1]` have `values[1]`, ...

    The values are `int64`, or else those of a host field, such as text.
    """

    values: Shaped[np.ndarray, " runs"]
    counts: Int64[np.ndarray, " runs"]

    def starts(self) -> Int64[np.ndarray, " runs"]:
        """Returns the first row of each run."""
        return np.cumsum(self.counts) - self.counts

    def at(self, rows: Rows) -> Shaped[np.ndarray, " n"]:
        """Returns the value of each row."""
        return self.values[part_of(self.starts(), rows)]

    def numbered(self) -> tuple["Runs", Shaped[np.ndarray, " distinct"]]:
        """Returns the runs with each value's place among the sorted values, and those values."""
        try:
            distinct, numbers = np.unique(self.values, return_inverse=True)
        except TypeError as error:
            raise ValueError(
                f"Rows cannot be grouped by values such as {self.values[0]!r:.80}, which have no "
                f"order ({error}). Use a field of whole numbers or of text."
            ) from None
        return Runs(numbers, self.counts), distinct


class Ranges:
    """Ranges of rows laid end to end, and numbered from 0 in that order."""

    def __init__(
        self, starts: Integer[np.ndarray, " runs"], counts: Integer[np.ndarray, " runs"]
    ) -> None:
        self.starts, self.offsets = starts, Offsets(counts)

    @classmethod
    def of(cls, rows: Rows) -> "Ranges":
        """Joins the rows that follow one another."""
        firsts = np.flatnonzero(np.diff(rows, prepend=rows[:1]) != 1)
        return cls(rows[firsts], np.diff(firsts, append=len(rows)))

    def __len__(self) -> int:
        return self.offsets.total

    def rows(self, positions: Rows) -> Rows:
        """Returns the row at each position."""
        run, within = self.offsets.locate(positions)
        return self.starts[run] + within

    def all_rows(self) -> Int32[np.ndarray, " rows"]:
        """Returns the row at every position."""
        edges = self.offsets.edges
        shifts = (self.starts - edges[:-1]).astype(np.int32).repeat(np.diff(edges))
        return shifts + np.arange(len(self), dtype=np.int32)

    def pieces(self, firsts: Rows) -> tuple[Rows, Rows]:
        """Cuts the ranges where parts that begin at the rising rows `firsts` do.

        Returns the part that each piece lies in, and the piece's count of rows.
        """
        counts = np.diff(self.offsets.edges)
        low, high = part_of(firsts, self.starts), part_of(firsts, self.starts + counts - 1)
        pieces = Offsets(high - low + 1)
        run, within = pieces.locate(np.arange(pieces.total))
        parts = low[run] + within
        begins = self.offsets.edges[run] + np.maximum(firsts[parts] - self.starts[run], 0)
        return parts, np.diff(begins, append=len(self))


def checked_runs(kind: str, size: int, key: str, answer: Any) -> Runs | None:
    """Checks what a source's `runs(key)` returned."""
    if answer is None:
        return None
    values, counts = _group_values(key, np.asarray(answer[0])), np.asarray(answer[1], np.int64)
    if values.shape != counts.shape or counts.sum() != size or counts.min() < 0:
        raise ValueError(
            f"{kind}.runs({key!r}) must return one count for each value, with a sum of {size:,}. "
            f"It returned {values.size:,} values and {counts.size:,} counts, from "
            f"{counts.min(initial=0)} up, with a sum of {counts.sum():,}."
        )
    return Runs(values[counts > 0], counts[counts > 0])


def column_runs(key: str, column: np.ndarray) -> Runs:
    """Turns one value a row, a whole number or text, into runs."""
    values = _group_values(key, column)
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


def _group_values(key: str, column: np.ndarray) -> Shaped[np.ndarray, " n"]:
    check_key_shape(key, column.shape[1:])
    column = column.reshape(-1)
    if column.dtype.kind in "biu":
        return column.astype(np.int64)
    if is_numeric(column.dtype):
        values, odd = checked_cast(column, np.dtype(np.int64))
    else:  # one missing value would otherwise end in a failed sort
        values = column.astype(object) if column.dtype.kind in "STU" else column
        odd = (
            np.equal(values, np.array(None)) | (values != values)
            if values.dtype == object
            else None
        )
    if odd is not None and odd.any():
        raise ValueError(
            f"Rows cannot be grouped by {key!r}, since it holds {column[odd][0]}. "
            "Use a field of whole numbers or of text."
        )
    return values
