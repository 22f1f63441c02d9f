"""A variable-length source over arrays in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import ComputedColumn
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import DataError
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import as_array, check_numeric, spread
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.lengths import Axis, choose_axes
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.core.runs import Runs

_FINGERPRINT_ROWS = 256


class Sequences(BaseSource):
    """Arrays of different lengths. They are not copied, and may be memory maps.

    Args:
        arrays: A list of arrays, which become the field `features`, or a dict of such lists. In
            a dict, a list of single numbers gives a value for each sequence, such as its label.
        axis: The time axis of every field whose rows have two or more axes. A dict gives the
            axis by field, and those that it leaves out have a fixed shape.
        fill: The value that pads a field, by name. The default is 0, or -100 for `labels`.

    Attributes:
        lengths: Each row's length, or a dict of them by field if the fields differ in length.

    >>> source = Sequences({"ids": [[5], [6, 7, 8]], "label": [0, 1]})
    >>> batch = jb.Loader(source, 2, order="sequential")[0]
    >>> batch["ids"].tolist(), batch["label"].tolist(), batch["length"].tolist()
    ([[5, 0, 0], [6, 7, 8]], [0, 1], [1, 3])
    """

    def __init__(
        self,
        arrays: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        axis: Axis = 0,
        fill: Mapping[str, float] | None = None,
    ) -> None:
        given = arrays if isinstance(arrays, Mapping) else {"features": arrays}
        columns = {name: _rows(name, column) for name, column in given.items()}
        counts = {name: len(rows) for name, rows in columns.items()}
        if not any(counts.values()):
            raise DataError("There are no sequences. A source needs at least one.")
        if len(set(counts.values())) > 1:
            raise ValueError(f"All fields must have the same number of rows, but have {counts}.")
        host = {name: _objects(columns.pop(name)) for name in counts if _is_text(columns[name])}
        if not columns:
            raise TypeError(
                f"{arguments.listed(host)} holds strings or other objects, and no field holds "
                "numbers. To tokenise text as it is read, use jb.map_rows."
            )
        ranks = {name: max(row.ndim for row in rows) for name, rows in columns.items()}
        axes = choose_axes(axis, ranks)
        self._ragged = {n: Ragged.of(n, columns.pop(n), axis) for n, axis in axes.items()}
        for name, ragged in self._ragged.items():
            check_numeric(name, ragged.dtype)
        self._fixed = Arrays(columns | host) if columns or host else None
        ragged_columns = {
            name: ComputedColumn(own.shape, own.dtype, own.take, own.lengths)
            for name, own in self._ragged.items()
        }
        super().__init__(ragged_columns, fill=fill)

    def fetch(self, request: Request) -> Fields:
        """Returns the given rows, unpadded."""
        fields = super().fetch(request)
        return fields if self._fixed is None else fields | fetch_rows(self._fixed, request)

    def runs(self, key: str) -> Runs | None:
        """Returns a field of fixed size without reading the others."""
        return None if self._fixed is None else self._fixed.runs(key)

    def fingerprint(self) -> str:
        """Depends on the fields of fixed size, and on some evenly spaced rows of the others."""
        rows = spread(len(self), _FINGERPRINT_ROWS)
        ragged = [row for name in sorted(self._ragged) for row in self._ragged[name].take(rows)]
        return digest([None if self._fixed is None else self._fixed.fingerprint(), *ragged])


def _is_text(rows: list[np.ndarray]) -> bool:
    """Whether a field is for the host: names, paths or words, though perhaps not in every row."""
    return any(not is_numeric(row.dtype) for row in rows) and not any(
        row.size and is_numeric(row.dtype) for row in rows
    )


def _objects(rows: list[np.ndarray]) -> np.ndarray:
    return np.fromiter((row.tolist() for row in rows), object, len(rows))


def _rows(name: str, column: Any) -> list[np.ndarray]:
    if not isinstance(name, str):
        raise TypeError(f"A field's name must be a str, but one is {name!r}.")
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        raise TypeError(
            f"Field {name!r} must be a list of arrays, but it is {column!r:.80}. For a folder of "
            ".npy files, use jb.NpyFolder."
        )
    return [as_array(name, row) for row in column]
