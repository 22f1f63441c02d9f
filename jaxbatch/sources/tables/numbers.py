"""A table's fields of numbers, times or lists of numbers: their index, and their columns."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int32

from jaxbatch.casting import checked_cast
from jaxbatch.columns.blocks import BlockColumn
from jaxbatch.columns.column import Column, ComputedColumn, ListColumn, scatter
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.columns.ragged import Packed
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.tables.arrow_columns import (
    distinct_values,
    null_mask,
    plain_values,
    rows_of,
    unnest,
)
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Layout, TableBlocks
from jaxbatch.sources.tables.stretches import StretchBlocks, Stretches
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Key
from jaxbatch.storage.sharing import Piece, shared_map
from jaxbatch.storage.spans import Spans
from jaxbatch.threads import thread_map

UNKNOWN, VARIES = -1, -2  # in place of an inner list's size
_NONE = np.zeros(0, np.int64)
_RUNS_AT_ONCE = 8


class NumberIndex(NamedTuple):
    """What a read through some rows of a field has found.

    Attributes:
        is_wide: Whether it has an integer that needs more than 32 bits.
        inner: The size of the lists at each depth but the first.
        nulls: The rows with a null that nothing fills.
        lengths: Each row's length, or -1 for a null list. Empty if the rows are not lists.
        offsets: Where each block's values lie in its file just as they are needed, or else -1.
    """

    is_wide: Any
    inner: Numbers
    nulls: Numbers
    lengths: Int32[np.ndarray, " rows"]
    offsets: Numbers

    @classmethod
    def joined(cls, indexes: Sequence[Self], firsts: Numbers) -> Self:
        """Puts indexes end to end, given the row at which each begins."""
        if len(indexes) == 1:
            return indexes[0]
        sizes = (set(found) - {UNKNOWN} for found in zip(*(i.inner for i in indexes), strict=True))
        return cls(
            any(index.is_wide for index in indexes),
            np.array([VARIES if len(s) > 1 else min(s, default=UNKNOWN) for s in sizes], np.int64),
            np.concatenate([i.nulls + first for i, first in zip(indexes, firsts, strict=True)]),
            np.concatenate([index.lengths for index in indexes]),
            np.concatenate([index.offsets for index in indexes]),
        )


class LazyLists(Column):
    """Lists of numbers that have no index, since each block holds the lengths of its own."""

    def __init__(self, layout: Layout, field: Field) -> None:
        super().__init__((layout.rows.total, None), np.dtype(field.leaf.dtype))
        self._layout, self._field = layout, field
        self.blocks = StretchBlocks(layout, field, "table lists", self._flatten)

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Packed:
        return self.take_with_nulls(rows)[0]

    def take_with_nulls(self, rows: Numbers) -> tuple[Packed, Bool[np.ndarray, " n"]]:
        """Also marks the rows that have a null which nothing fills. Those come out empty."""
        data, sizes, nulls = self.blocks.read(rows)
        return Packed.end_to_end(data.view(self.dtype), sizes // self.dtype.itemsize), nulls

    def _flatten(self, rows: Numbers, array: Any) -> Stretches:
        try:
            values, index = decode(self._layout, self._field, rows, array, measure=False)
        except DataError as error:  # Its type is too narrow. Masking would hide the whole block.
            raise SourceError(str(error)) from None
        nulls = np.zeros(len(rows), bool)
        nulls[index.nulls] = True
        return bytes_in(values), np.maximum(index.lengths, 0) * np.int64(values.itemsize), nulls


def indexes_of(layout: Layout, fields: Sequence[Field]) -> list[NumberIndex]:
    """Asks each file's statistics, then the cache, and only then reads the fields."""
    parts = range(len(layout.parts))
    stated = [{field.name: _stated(layout, field, part) for field in fields} for part in parts]
    unknown = [[field for field in fields if own[field.name] is None] for own in stated]
    runs = [(part, run) for part in parts if unknown[part] for run in layout.runs_of_groups(part)]
    at_once = max(min(len(runs), layout.threads, _RUNS_AT_ONCE), 1)

    def key(part: int, run: list[int]) -> Key | None:
        return layout.key_of_run("table index", part, run, unknown[part])

    def scan(number: int) -> Piece:
        part, run = runs[number]
        scan_group = functools.partial(_scan, layout, unknown[part])
        groups = thread_map(scan_group, run, layout.threads // at_once)
        firsts = Offsets(layout.group_rows[run]).edges[:-1]
        joined = (NumberIndex.joined(own, firsts) for own in zip(*groups, strict=True))
        return {
            f"{at} {n}": np.array(a) for at, i in enumerate(joined) for n, a in i._asdict().items()
        }

    keys, sizes = [key(*run) for run in runs], [int(layout.group_rows[r].sum()) for _, r in runs]
    pieces = shared_map(
        scan, keys, layout.cache, threads=at_once, title="Indexing rows", sizes=sizes
    )
    # By field and then by first row.
    found = {
        field.name: {
            int(first): index
            for first, own in zip(layout.rows.edges, stated, strict=False)
            if (index := own[field.name]) is not None
        }
        for field in fields
    }
    for (part, run), piece in zip(runs, pieces, strict=True):
        first = int(layout.blocks.edges[layout.groups.edges[run[0]]])
        for at, field in enumerate(unknown[part]):
            found[field.name][first] = NumberIndex(
                *(piece[f"{at} {n}"] for n in NumberIndex._fields)
            )
    return [
        NumberIndex.joined([own[first] for first in sorted(own)], np.array(sorted(own)))
        for own in found.values()
    ]


def _scan(layout: Layout, fields: Sequence[Field], group: int) -> list[NumberIndex]:
    """Returns each field's index in a group, and keeps the blocks that it had to decode."""
    indexes = []
    with layout.fetched(fields, group):
        for field in fields:
            blocks, own, firsts = number_blocks(layout, field), [], []
            for block, rows, array, find in layout.pieces(field, group):
                values, index = decode(layout, field, rows, array)
                own.append(index._replace(offsets=np.array([at := find(values)])))
                firsts.append(rows[0])
                if at < 0 and blocks.persists(block) and not field.hidden:
                    layout.cache.put_aside(blocks.key(block), values.copy())
            indexes.append(NumberIndex.joined(own, np.array(firsts) - firsts[0]))
    return indexes


def fixed_shape(field: Field, index: NumberIndex) -> tuple[int, ...] | None:
    """Returns the shape that every row has, or `None` if they may differ."""
    if not field.leaf.depth:
        return ()
    lengths, width = index.lengths, int(index.lengths.max())
    if field.lazy or width < 0 or VARIES in index.inner:
        return None
    has_empty = lengths.min() < 0 and field.filled and field.missing is None
    if has_empty or lengths.min(where=lengths >= 0, initial=width) < width:
        return None
    return field.leaf.tensor or (width, *(max(int(size), 0) for size in index.inner))


def number_column(layout: Layout, field: Field, index: NumberIndex) -> PinnedColumn:
    """Returns the field's rows. Lists that all have one length are rows of a fixed size."""
    shape, lengths = fixed_shape(field, index), index.lengths
    has_gaps = bool(field.leaf.depth) and lengths.min() < 0
    if shape is not None and not has_gaps:
        column = _stored(layout, field, index, shape, None)
    else:
        frame = tuple(max(int(size), 0) for size in index.inner)
        column = _stored(
            layout, field, index, frame, np.maximum(lengths, 0) if has_gaps else lengths
        )
        if shape is not None:
            column = _without_gaps(column, shape, field.missing or 0)
    return pinned(layout, column, bool((index.offsets >= 0).all()))


def pinned(layout: Layout, column: Column, is_in_files: bool = False) -> PinnedColumn:
    """Keeps a column in memory if it fits. One that `is_in_files` as it is needs no decoding."""
    # With no folder to read single rows from, a group moves into memory as soon as it is decoded.
    deferred = layout.is_loaded or layout.cache.has_folder or is_in_files
    parts = layout.blocks.counts if deferred else layout.group_rows
    return PinnedColumn(
        column, layout.cache, parts=parts, block_rows=len(column), deferred=deferred
    )


def _stored(
    layout: Layout, field: Field, index: NumberIndex, shape: tuple[int, ...], lengths: Any
) -> Column:
    """Returns rows of this shape or, given their `lengths`, lists of items of this shape."""
    dtype, rows = np.dtype(field.leaf.dtype), layout.rows.total
    if layout.is_loaded:
        take = functools.partial(_from_memory, layout, field, shape, lengths)
        return ComputedColumn((rows, *[None] * (lengths is not None), *shape), dtype, take, lengths)
    blocks = number_blocks(layout, field, index.offsets)
    if lengths is None:
        return BlockColumn((rows, *shape), dtype, layout.blocks.counts, blocks)
    starts = Offsets(lengths).edges
    values = BlockColumn(
        (int(starts[-1]), *shape), dtype, np.diff(starts[layout.blocks.edges]), blocks
    )
    return ListColumn(values, lengths, starts)


def _from_memory(
    layout: Layout, field: Field, shape: tuple[int, ...], lengths: Any, rows: Numbers
) -> Any:
    counts = np.ones(len(rows), np.int64) if lengths is None else lengths[rows].astype(np.int64)
    spans, out = Spans.end_to_end(rows, counts), np.empty((counts.sum(), *shape), field.leaf.dtype)
    for places, array in layout.take(field, rows):
        values, own = decode(layout, field, rows[places], array)[0], spans.take(places)
        scatter(values.reshape(own.counts.sum(), *shape), own, out)
    return out if lengths is None else Packed.end_to_end(out, counts)


def _without_gaps(lists: Column, row_shape: tuple[int, ...], missing: Any) -> Column:
    """Turns lists of one length into rows of a fixed size, with `missing` for a null list."""

    def take(rows: Numbers) -> np.ndarray:
        found, out = lists.take(rows), np.full((len(rows), *row_shape), missing, lists.dtype)
        present = found.lengths > 0
        out[present] = found.frames().reshape(present.sum(), *row_shape)
        return out

    column = ComputedColumn((len(lists), *row_shape), lists.dtype, take)
    column.bottleneck = lists.bottleneck
    return column


def number_blocks(layout: Layout, field: Field, offsets: Numbers | None = None) -> TableBlocks:
    """Returns the blocks of an indexed field, which hold only its values."""

    def encode(rows: Numbers, array: Any, _: object) -> np.ndarray:
        return decode(layout, field, rows, array, measure=False)[0].copy()

    return TableBlocks(layout, field, "table numbers", encode, offsets)


def decode(
    layout: Layout, field: Field, rows: Numbers, array: Any, measure: bool = True
) -> tuple[np.ndarray, NumberIndex]:
    """Returns the values of these rows end to end, in the field's type, and their index.

    Its `is_wide` takes a pass over the values, and is false unless it is to `measure` that.
    """
    dtype = np.dtype(field.leaf.dtype)
    levels, leaves = unnest(array, field.leaf)
    given = plain_values(leaves) if field.categories is None else _numbered(field, leaves)
    values, lost = (given.astype(dtype), None) if dtype.kind in "mM" else checked_cast(given, dtype)
    if lost is not None:
        place = np.flatnonzero(lost)[:1]
        raise DataError(
            f"Column {field.name!r} holds {given[place[0]]} in "
            f"{layout.row_name(int(rows[rows_of(levels, place)[0]]))}, which does not fit "
            f"{dtype}. Choose another type with dtypes."
        )
    holes, nulls = np.flatnonzero(null_mask(leaves)) if leaves.null_count else _NONE, _NONE
    if holes.size and field.missing is not None:
        values = values.copy()
        values[holes] = field.missing
    elif holes.size:
        nulls = np.unique(rows_of(levels, holes))
    lengths = np.zeros(0, np.int32)
    if levels:
        lengths = np.where(levels[0].nulls, -1, levels[0].lengths).astype(np.int32)
    elif field.leaf.depth:  # a file in which the column has only nulls may not say it has lists
        values, nulls, lengths = values[:0], _NONE, np.full(len(rows), -1, np.int32)
    if not field.filled and array.null_count:
        nulls = np.union1d(nulls, np.flatnonzero(lengths < 0))
    inner = [_size(level.lengths) for level in levels[1:]]
    inner += [UNKNOWN] * (field.leaf.depth - 1 - len(inner))
    is_wide = measure and dtype.kind in "iu" and values.size > 0
    is_wide = is_wide and _is_wide(dtype, values.min(), values.max())
    return values, NumberIndex(is_wide, np.array(inner, np.int64), nulls, lengths, _NONE)


def _numbered(field: Field, values: Any) -> Int32[np.ndarray, " n"]:
    """Returns each value's number among the categories, with 0 for a null.

    Opening has refused unknown values, but for those in rows that a data set has filtered out.
    """
    distinct, places = distinct_values(values)
    numbers = [field.numbers.get(str(value), 0) for value in distinct]
    return np.array([*numbers, 0], np.int32)[places]


def _stated(layout: Layout, field: Field, number: int) -> NumberIndex | None:
    """Returns a part's index, if its statistics can tell."""
    part, own, dtype = layout.parts[number], field.leaves[number], field.leaf.dtype
    is_fixed = not field.leaf.depth or (field.leaf.depth == 1 and bool(own.size))
    if is_fixed and own.dtype is not None and dtype is not None:
        is_plain = field.categories is None and np.can_cast(own.dtype, dtype)
        bounds = part.bounds(own) if is_plain else None
        if bounds is not None:
            is_wide = dtype.kind in "iu" and _is_wide(dtype, *bounds)
            lengths = np.full(part.groups.sum() * field.leaf.depth, own.size or 0, np.int32)
            offsets = np.full(layout.first_blocks[number + 1] - layout.first_blocks[number], -1)
            return NumberIndex(is_wide, _NONE, _NONE, lengths, offsets)
    return None


def _size(lengths: Numbers) -> int:
    if not lengths.size:
        return UNKNOWN
    return int(lengths[0]) if lengths.min() == lengths.max() else VARIES


def _is_wide(dtype: np.dtype, low: Any, high: Any) -> bool:
    narrow = np.iinfo(np.int32 if dtype.kind == "i" else np.uint32)
    return bool(low < narrow.min or high > narrow.max)
