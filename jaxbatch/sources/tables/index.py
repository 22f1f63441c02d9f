"""Reads through a column of numbers once, for its lists' lengths, its nulls and its range."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int32

from jaxbatch.casting import checked_cast
from jaxbatch.errors import DataError
from jaxbatch.formats.arrow_columns import null_mask, plain_values, rows_of, unnest
from jaxbatch.progress import Progress
from jaxbatch.sources.tables.blocks import Blocks, Layout, Numbers
from jaxbatch.sources.tables.columns import Column

UNKNOWN, VARIES = -1, -2  # in place of an inner list's size


class Index(NamedTuple):
    """What is known of some rows of a column.

    Attributes:
        is_wide: Whether it has an integer that needs more than 32 bits.
        inner: The size of the lists at each depth but the first.
        nulls: The rows with a null that nothing fills.
        lengths: Each row's length, or -1 for a null list. Empty if the rows are not lists.
    """

    is_wide: bool
    inner: tuple[int, ...]
    nulls: Numbers
    lengths: Int32[np.ndarray, " rows"]

    @classmethod
    def joined(cls, indexes: Sequence[Self], firsts: Sequence[int] | Numbers) -> Self:
        """Puts indexes end to end, given the row at which each begins."""
        sizes = (set(found) - {UNKNOWN} for found in zip(*(i.inner for i in indexes), strict=True))
        return cls(
            any(index.is_wide for index in indexes),
            tuple(VARIES if len(found) > 1 else min(found, default=UNKNOWN) for found in sizes),
            np.concatenate([i.nulls + first for i, first in zip(indexes, firsts, strict=True)]),
            np.concatenate([index.lengths for index in indexes]),
        )

    def packed(self) -> Int32[np.ndarray, " total"]:
        """Returns it as one array, for the cache."""
        head = [self.is_wide, len(self.inner), *self.inner, len(self.nulls)]
        return np.concatenate([head, self.nulls, self.lengths], dtype=np.int32, casting="same_kind")

    @classmethod
    def unpacked(cls, array: Int32[np.ndarray, " total"]) -> Self:
        """Undoes `packed`."""
        inner, rest = np.split(array[2:], [array[1]])
        nulls, lengths = np.split(rest[1:], [rest[0]])
        return cls(bool(array[0]), tuple(inner.tolist()), nulls.astype(np.int64), lengths)


def decode(layout: Layout, column: Column, array: Any, rows: Numbers) -> tuple[np.ndarray, Index]:
    """Returns the values of these rows end to end, in the column's type, and their index."""
    dtype = column.leaf.dtype
    assert dtype is not None
    levels, leaves = unnest(array, column.leaf)
    given = plain_values(leaves)
    values, lost = (given.astype(dtype), None) if dtype.kind in "mM" else checked_cast(given, dtype)
    if lost is not None:
        place = np.flatnonzero(lost)[:1]
        raise DataError(
            f"Column {column.name!r} holds {given[place[0]]} in "
            f"{layout.row_name(int(rows[rows_of(levels, place)[0]]))}, which does not fit "
            f"{dtype}. Choose another type with dtypes."
        )
    holes, nulls = np.flatnonzero(null_mask(leaves)) if leaves.null_count else rows[:0], rows[:0]
    if holes.size and column.missing is not None:
        values = values.copy()
        values[holes] = column.missing
    elif holes.size:
        nulls = np.unique(rows_of(levels, holes))
    lengths = np.zeros(0, np.int32)
    if levels:
        lengths = np.where(levels[0].nulls, -1, levels[0].lengths).astype(np.int32)
    elif column.leaf.depth:  # a file in which the column has only nulls may not say it has lists
        values, nulls, lengths = values[:0], rows[:0], np.full(len(rows), -1, np.int32)
    if not column.filled:
        nulls = np.union1d(nulls, np.flatnonzero(lengths < 0)) if array.null_count else nulls
    inner = [_size(level.lengths) for level in levels[1:]]
    inner += [UNKNOWN] * (column.leaf.depth - 1 - len(inner))
    is_wide = dtype.kind in "iu" and values.size > 0 and _is_wide(dtype, values.min(), values.max())
    return values, Index(is_wide, tuple(inner), nulls, lengths)


def index_of(layout: Layout, column: Column, blocks: Blocks) -> Index:
    """Asks each file's statistics, then the cache, and only then reads the column."""
    found = [_known(layout, column, part) for part in range(len(layout.parts))]
    edges, firsts = layout.part_groups.edges.tolist(), layout.blocks.edges
    unknown = {p: range(edges[p], edges[p + 1]) for p, index in enumerate(found) if index is None}
    groups = [group for own in unknown.values() for group in own]
    by_block: dict[int, Index] = {}

    def scan(group: int) -> None:
        for block, array in layout.pieces(column, group):
            rows = np.arange(firsts[block], firsts[block + 1])
            values, by_block[block] = decode(layout, column, array, rows)
            if layout.is_costly(block):
                blocks.keep(layout.overflow, block, values)
            bar.update(len(rows))

    with Progress(
        total=int(layout.group_rows[groups].sum()), desc=f"Indexing {column.name!r}"
    ) as bar:
        layout.each(scan, groups)
    for part, own in unknown.items():
        first, stop = layout.groups.edges[[own.start, own.stop]]
        indexes = [by_block.pop(block) for block in range(first, stop)]
        found[part] = index = Index.joined(indexes, firsts[first:stop] - firsts[first])
        if (file := layout.parts[part].file) is not None:
            layout.overflow.put(
                ("table index 1", file.key, column.key), index.packed(), costly=True
            )
    return Index.joined([index for index in found if index is not None], layout.rows.edges[:-1])


def _known(layout: Layout, column: Column, number: int) -> Index | None:
    part, own, dtype = layout.parts[number], column.leaves[number], column.leaf.dtype
    if not column.leaf.depth and own.dtype is not None and dtype is not None:
        bounds = part.bounds(own) if np.can_cast(own.dtype, dtype) else None
        if bounds is not None:
            is_wide = dtype.kind in "iu" and _is_wide(dtype, *bounds)
            return Index(is_wide, (), np.zeros(0, np.int64), np.zeros(0, np.int32))
    if part.file is None:
        return None
    packed = layout.overflow.peek(("table index 1", part.file.key, column.key), costly=True)
    return None if packed is None else Index.unpacked(packed)


def _size(lengths: Numbers) -> int:
    if not lengths.size:
        return UNKNOWN
    return int(lengths[0]) if lengths.min() == lengths.max() else VARIES


def _is_wide(dtype: np.dtype, low: Any, high: Any) -> bool:
    narrow = np.iinfo(np.int32 if dtype.kind == "i" else np.uint32)
    return bool(low < narrow.min or high > narrow.max)
