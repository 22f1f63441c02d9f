"""A table's fields of numbers, times or lists of numbers: their index, and their columns."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int32

from jaxbatch.casting import checked_cast
from jaxbatch.columns.blocks import BlockColumn
from jaxbatch.columns.column import Column, ComputedColumn, ListColumn, scatter
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.columns.ragged import Packed
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import null_mask, plain_values, rows_of, unnest
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.progress import Progress
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Layout, TableBlocks
from jaxbatch.storage.spans import Spans
from jaxbatch.threads import thread_map

UNKNOWN, VARIES = -1, -2  # in place of an inner list's size
_NONE = np.zeros(0, np.int64)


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


def indexes_of(layout: Layout, fields: Sequence[Field]) -> list[NumberIndex]:
    """Asks each file's statistics, then the cache, and only then reads the fields."""
    parts = range(len(layout.parts))
    known = {(field.name, part): _known(layout, field, part) for field in fields for part in parts}
    unknown = [[field for field in fields if known[field.name, part] is None] for part in parts]
    part_of_group = np.arange(len(parts)).repeat(layout.part_groups.counts).tolist()
    groups = [group for group, part in enumerate(part_of_group) if unknown[part]]
    by_block: dict[tuple[str, int], NumberIndex] = {}

    def scan(group: int) -> None:
        for field in unknown[part_of_group[group]]:
            blocks = _blocks(layout, field)
            for block, rows, array, find in layout.pieces(field, group):
                values, index = _decode(layout, field, rows, array)
                by_block[field.name, block] = index._replace(offsets=np.array([at := find(values)]))
                if at < 0 and blocks.persists(block):
                    layout.cache.put_aside(blocks.key(block), values.copy())
                bar.update(len(rows))

    total = sum(len(own) * rows for own, rows in zip(unknown, layout.rows.counts, strict=True))
    with Progress(total=int(total), desc="Indexing columns") as bar:
        thread_map(scan, groups, layout.threads)
    for part, own in enumerate(unknown):
        blocks = range(*layout.first_blocks[part : part + 2])
        firsts = layout.blocks.edges[blocks] - layout.rows.edges[part]
        for field in own:
            index = NumberIndex.joined(
                [by_block.pop((field.name, block)) for block in blocks], firsts
            )
            known[field.name, part] = index
            if layout.files[part] is not None:
                arrays = {name: np.array(value) for name, value in index._asdict().items()}
                layout.cache.put_aside(("table index", layout.file_keys[part], field.key), arrays)
    each: Any = [[known[field.name, part] for part in parts] for field in fields]
    return [NumberIndex.joined(own, layout.rows.edges[:-1]) for own in each]


def number_column(layout: Layout, field: Field, index: NumberIndex) -> PinnedColumn:
    """Returns the field's rows. Lists that all have one length are rows of a fixed size."""
    frame, lengths = tuple(max(int(size), 0) for size in index.inner), index.lengths
    if not field.leaf.depth:
        column = _stored(layout, field, index, (), None)
    else:
        width, has_gaps = int(lengths.max()), lengths.min() < 0
        varies = width < 0 or lengths.min(where=lengths >= 0, initial=width) < width
        row_shape = field.leaf.tensor or (width, *frame)
        if varies or has_gaps:
            column = _stored(
                layout, field, index, frame, np.maximum(lengths, 0) if has_gaps else lengths
            )
        else:
            column = _stored(layout, field, index, row_shape, None)
        if has_gaps and not varies and not (field.filled and field.missing is None):
            column = _without_gaps(column, row_shape, field.missing or 0)
    # With no folder to read single rows from, a group moves into memory as soon as it is decoded.
    deferred = layout.is_loaded or layout.cache.has_folder or bool((index.offsets >= 0).all())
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
    blocks = _blocks(layout, field, index.offsets)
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
        values, own = _decode(layout, field, rows[places], array)[0], spans.take(places)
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


def _blocks(layout: Layout, field: Field, offsets: Numbers | None = None) -> TableBlocks:
    def encode(rows: Numbers, array: Any, _: object) -> np.ndarray:
        return _decode(layout, field, rows, array)[0].copy()

    return TableBlocks(layout, field, "table numbers", encode, offsets)


def _decode(
    layout: Layout, field: Field, rows: Numbers, array: Any
) -> tuple[np.ndarray, NumberIndex]:
    """Returns the values of these rows end to end, in the field's type, and their index."""
    dtype = np.dtype(field.leaf.dtype)
    levels, leaves = unnest(array, field.leaf)
    given = plain_values(leaves)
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
    is_wide = dtype.kind in "iu" and values.size > 0 and _is_wide(dtype, values.min(), values.max())
    return values, NumberIndex(is_wide, np.array(inner, np.int64), nulls, lengths, _NONE)


def _known(layout: Layout, field: Field, number: int) -> NumberIndex | None:
    """Returns a part's index, if its statistics or the cache can tell."""
    part, own, dtype = layout.parts[number], field.leaves[number], field.leaf.dtype
    if not field.leaf.depth and own.dtype is not None and dtype is not None:
        bounds = part.bounds(own) if np.can_cast(own.dtype, dtype) else None
        if bounds is not None:
            is_wide = dtype.kind in "iu" and _is_wide(dtype, *bounds)
            offsets = np.full(layout.first_blocks[number + 1] - layout.first_blocks[number], -1)
            return NumberIndex(is_wide, _NONE, _NONE, np.zeros(0, np.int32), offsets)
    if part.file is None:
        return None
    arrays = layout.cache.peek(("table index", layout.file_keys[number], field.key))
    return None if arrays is None else NumberIndex(**arrays)


def _size(lengths: Numbers) -> int:
    if not lengths.size:
        return UNKNOWN
    return int(lengths[0]) if lengths.min() == lengths.max() else VARIES


def _is_wide(dtype: np.dtype, low: Any, high: Any) -> bool:
    narrow = np.iinfo(np.int32 if dtype.kind == "i" else np.uint32)
    return bool(low < narrow.min or high > narrow.max)
