"""Reads a table's columns by row number, and refuses nulls."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import DataError
from jaxbatch.formats.table_parts import Part
from jaxbatch.sources.runs import Runs, column_runs
from jaxbatch.sources.tables.blocks import Layout, Numbers
from jaxbatch.sources.tables.columns import Column
from jaxbatch.sources.tables.index import VARIES
from jaxbatch.sources.tables.numbers import NumberReader
from jaxbatch.sources.tables.objects import ObjectReader, nulls_in
from jaxbatch.storage.cache import Cache, CacheDir

_SCAN_ROWS = 2**16
_MOST_NAMED = 100  # columns in one message
_MOST_FAULTS = 1000  # of a column. Any others are still found when they are read


class Reader:
    """Knows the columns by name. Making one reads through those that have no index yet."""

    def __init__(
        self,
        parts: Sequence[Part],
        columns: Mapping[str, Column],
        cache: Cache,
        cache_dir: CacheDir,
    ) -> None:
        self.layout, self.columns = Layout(parts, cache, cache_dir), columns
        self.order: Numbers | None = getattr(parts[0], "order", None)
        self.size = self.layout.rows.total if self.order is None else len(self.order)
        self._readers = {name: self._reader(column) for name, column in columns.items()}

    def is_numeric(self, name: str) -> bool:
        """Whether a column is a field for the device."""
        return self._readers[name].is_numeric

    def fits(self) -> bool:
        """Whether reads will come to be mere copies from memory."""
        layout = self.layout
        sizes = [r.nbytes for r in self._readers.values() if isinstance(r, NumberReader)]
        if layout.is_remote and len(sizes) < len(self._readers):
            # The size of text and bytes is not known, so that of the files stands for it.
            sizes += [part.file.size for part in layout.parts if part.file is not None]
        return layout.is_loaded or sum(sizes) <= layout.cache.budget

    def lengths(self, name: str) -> Int32[np.ndarray, " rows"] | None:
        """Returns each row's length, if the column's lists differ in it."""
        lengths = self._readers[name].lengths
        return lengths if lengths is None or self.order is None else lengths[self.order]

    def read(self, names: Sequence[str], rows: Numbers) -> dict[str, Any]:
        """Returns these rows of the columns."""
        return {name: self._read(name, rows) for name in names}

    def raw(self, name: str, rows: Numbers) -> Any:
        """Returns these rows of a column, whether or not they have nulls."""
        return self._readers[name].read(self._stored(rows))

    def runs(self, name: str) -> Runs:
        """Returns every row's value, with a few at a time in memory."""
        chunks = np.split(np.arange(self.size), range(_SCAN_ROWS, self.size, _SCAN_ROWS))
        shared: dict[Any, Any] = {}  # so that equal texts are one object
        found = []
        for rows in chunks:
            values, counts = column_runs(name, self._read(name, rows))
            if values.dtype == object:
                values = np.fromiter(map(shared.setdefault, values, values), object, len(values))
            found.append((values, counts))
        return Runs(*map(np.concatenate, zip(*found, strict=True)))

    def faults(self, names: Sequence[str]) -> dict[int, str]:
        """Returns the first rows in which each numeric column has a null, with one reason each."""
        blamed: dict[int, str] = {}
        for name in sorted(names, key=repr):
            reader = self._readers[name]
            if isinstance(reader, NumberReader) and reader.is_numeric:
                rows = reader.index.nulls
                if self.order is not None:
                    rows = np.flatnonzero(np.isin(self.order, rows))
                blamed |= dict.fromkeys(rows[:_MOST_FAULTS].tolist(), name)
        return {row: self._null_message(blamed[row], row) for row in sorted(blamed)}

    def row_name(self, row: int) -> str:
        """Names a row for a message."""
        return (
            self.layout.row_name(row) if self.order is None else self.layout.parts[0].row_name(row)
        )

    def _reader(self, column: Column) -> NumberReader | ObjectReader:
        leaf = column.leaf
        if leaf.kind == "numbers" or (leaf.kind == "times" and not leaf.depth):
            reader = NumberReader(self.layout, column)
            if not leaf.depth or (reader.is_numeric and VARIES not in reader.index.inner):
                return reader
        return ObjectReader(self.layout, column)

    def _stored(self, rows: Numbers) -> Numbers:
        return rows if self.order is None else self.order[rows]

    def _read(self, name: str, rows: Numbers) -> Any:
        reader, stored = self._readers[name], self._stored(rows)
        values = reader.read(stored)
        if isinstance(reader, NumberReader):
            nulls = reader.nulls(stored)
        else:
            nulls = None if self.columns[name].filled else nulls_in(values)
        if nulls is not None and nulls.any():
            raise DataError(self._null_message(name, int(rows[nulls.argmax()])))
        return values

    def _null_message(self, name: str, row: int) -> str:
        """Names the other columns with nulls too, so that one correction is enough."""
        examples = {name: self._example(name)} | self._fillings
        others = f" There are nulls in {len(examples):,} columns." * (len(examples) > 1)
        shown = [*examples.values()][:_MOST_NAMED] + ["..."] * (len(examples) > _MOST_NAMED)
        return (
            f"Column {name!r} has no value in {self.row_name(row)}.{others} Fill the nulls, as in "
            f"missing={{{', '.join(shown)}}}, choose other columns with fields, or pass "
            'on_error="mask" to the loader to skip such rows.'
        )

    @functools.cached_property
    def _fillings(self) -> dict[str, str]:
        """An item of `missing` for each column that is known to need one."""
        return {
            name: self._example(name)
            for name, reader in self._readers.items()
            if (
                reader.index.nulls.size
                if isinstance(reader, NumberReader)
                else any(self.columns[name].null_counts(self.layout.parts))
            )
        }

    def _example(self, name: str) -> str:
        leaf = self.columns[name].leaf
        value = {"numbers": "0", "times": '"NaT"', "bytes": 'b""'}.get(leaf.kind, '""')
        return f"{name!r}: {'[]' if leaf.depth and leaf.kind != 'numbers' else value}"
