"""A source over named arrays, in memory or in a file."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5
from jaxbatch.formats.array_files import open_arrays
from jaxbatch.formats.stored import StoredArray
from jaxbatch.sources.access import as_array, check_numeric, row_count, spread
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.gathering import gather
from jaxbatch.sources.protocol import DEFAULT_CACHE_BYTES, Fields, Rows
from jaxbatch.sources.runs import Runs, check_key_shape, check_plannable, column_runs
from jaxbatch.storage.listing import StrPath

# A field's fingerprint covers this many windows of rows, which is all of it up to 64 MiB.
_WINDOWS, _WINDOW_BYTES = 64, 2**20


class Arrays:
    """Arrays whose first axis counts the same rows.

    Args:
        data: An `.npy`, `.npz` or HDF5 file, or a dict of arrays, which are not copied. The one
            field of an `.npy` file is named after the file: `images` for `images.npy`.
        fields: The names to keep, by default all. A dict such as `{"x": "x_train"}` renames too.
        cache_bytes: A file's arrays are loaded, smallest first, while they fit in this many
            bytes. The rest stay on disk, where a compressed `.npz` member is first inflated into
            a temporary file.

    >>> Arrays({"x": [10, 20, 30]}).read(np.array([2, 0]))
    {'x': array([30, 10])}
    """

    thread_safe = True

    def __init__(
        self,
        data: StrPath | Mapping[str, Any],
        *,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        budget = arguments.integer("cache_bytes", cache_bytes, 0)
        if fields is not None and not isinstance(fields, Mapping):
            fields = {name: name for name in arguments.distinct("fields", fields)}
        wanted = None if fields is None else arguments.distinct("fields", fields.values())
        self._columns: dict[str, Any]
        if isinstance(data, Mapping):
            self._columns = {new: _column(old, data[old]) for new, old in _names(data, fields)}
            _check(self._columns)
        elif isinstance(data, str | os.PathLike):
            stored = open_arrays(data, wanted)
            try:
                self._columns = {new: stored[old] for new, old in _names(stored, fields)}
                _check(self._columns)
            except (TypeError, ValueError) as error:
                raise DataError(f"In {os.fspath(data)!r}: {error}") from None
        else:
            raise TypeError(f"Arrays takes a path or a dict, but it got a {type(data).__name__}.")
        row_count(self)
        for name, column in sorted(self._columns.items(), key=lambda item: item[1].nbytes):
            if isinstance(column, StoredArray) and column.nbytes <= budget:
                self._columns[name] = column.load()
                budget -= column.nbytes
            elif isinstance(column, StoredArray):
                column.prepare()

    def __len__(self) -> int:
        return int(next(iter(self._columns.values())).shape[0])

    def read(self, rows: Rows) -> Fields:
        """Returns the given rows of every field."""
        return {name: _take(column, rows) for name, column in self._columns.items()}

    def runs(self, key: str) -> Runs | None:
        """Returns the field `key` without reading the others."""
        if key not in self._columns:
            return None
        check_key_shape(key, self._columns[key].shape[1:])
        check_plannable(len(self))
        return column_runs(key, _take(self._columns[key], np.arange(len(self))))

    def fingerprint(self) -> str:
        """Depends on names, shapes and values, and not on where or how they are stored."""
        return digest(part for name in sorted(self._columns) for part in self._describe(name))

    def _describe(self, name: str) -> Iterator[object]:
        column = self._columns[name]
        yield [name, column.shape]
        row_bytes = math.prod(column.shape[1:]) * column.dtype.itemsize
        size = min(-(-_WINDOW_BYTES // max(row_bytes, 1)), len(self))
        for start in spread(len(self) - size + 1, min(_WINDOWS, -(-len(self) // size))):
            yield _take(column, np.arange(start, start + size))


def _names(data: Mapping[str, Any], fields: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """Returns each field's name, and its name in `data`."""
    names = list((fields or {name: name for name in data}).items())
    if not names:
        raise ValueError("There are no arrays. A source needs at least one.")
    for name, old in names:
        if not isinstance(name, str):
            raise TypeError(f"A field's name must be a str, but one is {name!r}.")
        arguments.choice("field", old, data.keys())
    return names


def _column(name: str, value: Any) -> Any:
    return value if isinstance(value, h5py.Dataset) else as_array(name, value)


def _check(columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        check_numeric(name, column.dtype)
        if not column.shape:
            raise ValueError(
                f"Field {name!r} is a single value, not one for each row. "
                "Leave it out with fields=[...]."
            )
    if len({column.shape[0] for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {c.shape[0]:,}" for name, c in columns.items())
        raise ValueError(
            f"All fields must have the same number of rows, but {lengths}. "
            "Make them the same length, or choose among them with fields=[...]."
        )


def _take(column: Any, rows: Rows) -> np.ndarray:
    if isinstance(column, h5py.Dataset):
        return hdf5.take(column, rows)
    return column[rows] if isinstance(column, StoredArray) else gather(column, rows)
