"""Makes a column of each of a table's fields, and refuses the nulls in them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch.columns.column import Column, DecodedColumn
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import Leaf
from jaxbatch.formats.tables.parts import Part
from jaxbatch.offsets import Numbers, grouped, part_of
from jaxbatch.sources.core.base import check_rows
from jaxbatch.sources.core.description import Load
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.runs import Runs, column_runs
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Layout
from jaxbatch.sources.tables.numbers import (
    VARIES,
    LazyLists,
    NumberIndex,
    indexes_of,
    number_blocks,
    number_column,
)
from jaxbatch.sources.tables.objects import ObjectColumn, nulls_in
from jaxbatch.sources.tables.stacks import FLOAT32, StackBlocks, member_of
from jaxbatch.storage.cache import Cache, Key

_SCAN_ROWS = 2**16
_MOST_NAMED = 100  # columns in one message
_MOST_FAULTS = 1000  # of a column. Any others are still found when they are read


class TableColumn(Column):
    """A field's rows in the table's order. It has an `index` if it holds numbers or times.

    Attributes:
        nulls: The stored rows with a null that nothing fills, or `None` if only a read can tell.
        is_numeric: Whether it is a field for the device.
        pinned: What keeps its numbers in memory, if it has numbers.
        blocks: What the cache keeps of it.
    """

    def __init__(self, table: "TableReader", field: Field, index: NumberIndex | None) -> None:
        self._table, self.field, leaf = table, field, field.leaf
        self.nulls: Numbers | None = None
        self.is_numeric, self.pinned = False, None
        if index is not None:
            is_wide = bool(index.is_wide) and not (field.forced or field.lazy or field.hidden)
            if not leaf.depth or not (is_wide or VARIES in index.inner):
                self.is_numeric, self.nulls = leaf.kind == "numbers" and not is_wide, index.nulls
                self.pinned = number_column(table.layout, field, index)
                self.blocks = number_blocks(table.layout, field, index.offsets)
        stored: Any = self.pinned
        if stored is None:
            stored = (LazyLists if field.lazy else ObjectColumn)(table.layout, field)
            self.is_numeric, self.blocks = field.lazy, stored.blocks
        elif leaf.kind == "numbers" and not self.is_numeric:
            stored = DecodedColumn(stored, lambda values: values.astype(object))
        super().__init__((table.size, *stored.shape[1:]), stored.dtype)
        self._stored, order = stored, table.order
        self.lengths = (
            stored.lengths if stored.lengths is None or order is None else stored.lengths[order]
        )

    @property
    def members(self) -> Sequence["TableColumn"]:
        """The stored columns that it is read from."""
        return [self]

    def take(self, rows: Numbers, out: np.ndarray | None = None, once: bool = False) -> Any:
        """`once` is as in a `Request`."""
        check_rows(self._table.broken, rows)
        values, is_null = self._take_with_nulls(rows, out, once)
        if is_null is not None and is_null.any():
            row = int(rows[is_null.argmax()])
            raise DataError(self._table.null_message(self._null_in(row), row))
        return values

    def take_unchecked(self, rows: Numbers) -> Any:
        """Returns these rows, whether or not they have nulls."""
        return self._stored.take(rows if self._table.order is None else self._table.order[rows])

    def null_rows(self) -> Numbers:
        """Returns the rows with a null that nothing fills. Of objects, that takes a full read."""
        if self.nulls is not None:
            order = self._table.order if self.nulls.size else None
            return self.nulls if order is None else np.flatnonzero(np.isin(order, self.nulls))
        found = [np.zeros(0, np.int64)]
        for rows in (scan := Scan(range(0 if self.field.filled else len(self)))):
            values, is_null = self._take_with_nulls(rows)
            scan.note({"": values})
            found.append(rows[is_null])
        return np.concatenate(found)

    def _null_in(self, row: int) -> str:
        """Returns the stored column to blame for a row's null."""
        return self.field.name

    def _take_with_nulls(
        self, rows: Numbers, out: np.ndarray | None = None, once: bool = False
    ) -> tuple[Any, Any]:
        """Also marks the rows with a null that nothing fills, or gives `None` if there are none."""
        stored = rows if self._table.order is None else self._table.order[rows]
        if isinstance(self._stored, LazyLists):
            return self._stored.take_with_nulls(stored)
        if isinstance(self._stored, ObjectColumn):
            values = self._stored.take(stored, out, once)
        else:
            values = self._stored.take(stored, out)
        if self.nulls is None:
            return values, None if self.field.filled else nulls_in(values)
        if not self.nulls.size:
            return values, None
        return values, self.nulls[part_of(self.nulls, stored)] == stored


class StackColumn(TableColumn):
    """The numbers of several columns side by side. A row with a null in any of them is bad."""

    def __init__(
        self, table: "TableReader", name: str, names: Sequence[str], indexes: Mapping[str, Any]
    ) -> None:
        self._table, self._members = table, [table.stored[own] for own in names]
        members = [member_of(name, table.stored[own].field, indexes.get(own)) for own in names]
        self._nulls_of = {own: indexes[own].nulls for own in names}
        self.blocks = blocks = StackBlocks(table.layout, members)
        self._stored = self.pinned = stored = blocks.column()
        self.field = Field(Leaf((name,), 0, 1, "numbers", FLOAT32, tensor=stored.shape[1:]), ())
        self.is_numeric, self.nulls = True, np.unique(np.concatenate([*self._nulls_of.values()]))
        Column.__init__(self, (table.size, *stored.shape[1:]), FLOAT32)

    @property
    def members(self) -> Sequence[TableColumn]:
        return self._members

    def _null_in(self, row: int) -> str:
        stored = row if self._table.order is None else self._table.order[row]
        return next(name for name, nulls in self._nulls_of.items() if stored in nulls)


class TableReader:
    """The columns of a table's parts. Making it reads through numbers that have no index yet.

    Attributes:
        order: The stored row that each row is, if a data set was shuffled, filtered or selected.
        broken: The reason for each row that is bad in all fields.
        stored: A column for each field.
        columns: Those that are not hidden, and the stacks.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        fields: Mapping[str, Field],
        cache: Cache,
        stacks: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.layout = Layout(parts, cache)
        self.order: Numbers | None = getattr(parts[0], "order", None)
        self.size = self.layout.rows.total if self.order is None else len(self.order)
        self.broken = {
            first + row: f"{reason} Mend or remove it."
            for first, part in zip(self.layout.rows.edges.tolist(), parts, strict=False)
            for row, reason in part.faults.items()
        }
        numbers = {
            name: field
            for name, field in fields.items()
            if _has_numbers(field.leaf) and (self.layout.is_loaded or not field.lazy)
        }
        indexes = dict(zip(numbers, indexes_of(self.layout, [*numbers.values()]), strict=True))
        self.stored = {n: TableColumn(self, field, indexes.get(n)) for n, field in fields.items()}
        self.columns = {n: own for n, own in self.stored.items() if not own.field.hidden}
        for name, members in (stacks or {}).items():
            self.columns[name] = StackColumn(self, name, members, indexes)

    def fits(self) -> bool:
        """Whether reads will come to be mere copies from memory."""
        layout, pinned = self.layout, [column.pinned for column in self.columns.values()]
        numbers: list[PinnedColumn] = [column for column in pinned if column is not None]
        if layout.is_remote and len(numbers) < len(pinned):
            # The size of text and bytes is not known, so that of the files stands for it.
            files = sum(part.file.size for part in layout.parts if part.file is not None)
            if files + sum(column.nbytes for column in numbers) > layout.cache.budget.size:
                return False
        return layout.is_loaded or all(column.fits for column in numbers)

    def loads(self, names: Sequence[str], rows: Numbers) -> Iterator[tuple[Load, Numbers]]:
        """Yields a load of these fields for each group that holds some of the rows."""
        layout = self.layout
        for group, places in grouped(layout.group_of_block[part_of(layout.blocks.edges, rows)]):
            run = functools.partial(self._load, names, group)
            keys = functools.partial(self._keys, names, group)
            yield Load(layout.cache, group, int(layout.group_rows[group]), run, keys), places

    def runs(self, name: str) -> Runs:
        """Returns every row's value, with a few at a time in memory."""
        chunks = np.split(np.arange(self.size), range(_SCAN_ROWS, self.size, _SCAN_ROWS))
        shared: dict[Any, Any] = {}  # so that equal texts are one object
        found = []
        for rows in chunks:
            values, counts = column_runs(name, self.stored[name].take(rows))
            if values.dtype == object:
                values = np.fromiter(map(shared.setdefault, values, values), object, len(values))
            found.append((values, counts))
        return Runs(*map(np.concatenate, zip(*found, strict=True)))

    def faults(self, names: Sequence[str]) -> dict[int, str]:
        """Returns the broken rows, and the first in which each numeric column has a null."""
        blamed: dict[int, str] = {}
        numeric = (self.columns[name] for name in names if self.columns[name].is_numeric)
        for name in sorted({own.field.name for c in numeric for own in c.members}, key=repr):
            if (column := self.stored[name]).nulls is not None:
                blamed |= dict.fromkeys(column.null_rows()[:_MOST_FAULTS].tolist(), name)
        nulls = {row: self.null_message(name, row) for row, name in blamed.items()}
        return dict(sorted((nulls | self.broken).items()))

    def row_name(self, row: int) -> str:
        """Names a row for a message."""
        return (self.layout if self.order is None else self.layout.parts[0]).row_name(row)

    def null_message(self, name: str, row: int) -> str:
        """Names the other columns with nulls too, so that one correction is enough."""
        examples = {name: self._example(name)} | self._fillings
        others = f" There are nulls in {len(examples):,} columns." * (len(examples) > 1)
        shown = [*examples.values()][:_MOST_NAMED] + ["..."] * (len(examples) > _MOST_NAMED)
        return (
            f"Column {name!r} has no value in {self.row_name(row)}.{others} Fill the nulls, as in "
            f"missing={{{', '.join(shown)}}}, choose other columns with fields, or pass "
            'on_error="mask" to the loader to skip such rows.'
        )

    def _cached(self, names: Sequence[str]) -> list[TableColumn]:
        """Returns those of the columns that have not wholly moved into memory."""
        columns = (self.columns[name] for name in names)
        return [c for c in columns if c.pinned is None or c.pinned.in_memory() is None]

    def _keys(self, names: Sequence[str], group: int) -> Iterator[Key]:
        return (c.blocks.key(b) for c in self._cached(names) for b in c.blocks.in_group(group))

    def _load(self, names: Sequence[str], group: int) -> Callable[[], None]:
        has, columns = self.layout.cache.has, self._cached(names)
        blocks = [(column.blocks, column.blocks.in_group(group)) for column in columns]
        lacking = [not all(map(has, map(own.key, numbers))) for own, numbers in blocks]
        members = (own for c in itertools.compress(columns, lacking) for own in c.members)
        fetched = self.layout.fetched([own.field for own in dict.fromkeys(members)], group)

        def decode() -> None:
            with fetched:
                for own, numbers in blocks:  # which also marks those that are there as used
                    own.load(numbers)

        return decode

    @functools.cached_property
    def _fillings(self) -> dict[str, str]:
        """An item of `missing` for each column that is known to need one."""
        parts = self.layout.parts
        return {
            name: self._example(name)
            for name, column in self.stored.items()
            if (any(column.field.null_counts(parts)) if column.nulls is None else column.nulls.size)
        }

    def _example(self, name: str) -> str:
        field = self.stored[name].field
        if field.categories:
            return f"{name!r}: " + ('""' if isinstance(field.categories[0], str) else "-1")
        leaf = field.leaf
        value = {"numbers": "0", "times": '"NaT"', "bytes": 'b""'}.get(leaf.kind, '""')
        return f"{name!r}: {'[]' if leaf.depth and leaf.kind != 'numbers' else value}"


def _has_numbers(leaf: Leaf) -> bool:
    return leaf.kind == "numbers" or (leaf.kind == "times" and not leaf.depth)
