"""Gathers rows of a column of numbers, times or lists of numbers."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32, Int64

from jaxbatch.offsets import part_of
from jaxbatch.sources.ragged import Flat, Framed
from jaxbatch.sources.tables.blocks import Blocks, Layout, Numbers
from jaxbatch.sources.tables.columns import Column
from jaxbatch.sources.tables.index import decode, index_of

_SPARE = 2**13  # these let the last row be copied as a window of the batch's width
_ROW_COST_BYTES = 2**14  # reading one row from the folder takes as long as this much of a block


class _Held(NamedTuple):
    """Room in memory for the whole column. The system gives it pages only as they are filled."""

    frames: np.ndarray
    is_filled: Bool[np.ndarray, " blocks"]
    reads: Int64[np.ndarray, " blocks"]


class NumberReader:
    """A row is a stretch of frames. A frame is one item of its list, or the row's only value.

    Attributes:
        index: What a read through the column found.
        lengths: Each row's length, if rows are lists that differ in it.
    """

    def __init__(self, layout: Layout, column: Column) -> None:
        self._layout, self._column, self._dtype = layout, column, np.dtype(column.leaf.dtype)
        self._blocks = Blocks(layout, column, "table numbers 1", self._decode)
        self.index = index = index_of(layout, column, self._blocks)
        self._frame = tuple(max(size, 0) for size in index.inner)
        self._frame_bytes = math.prod(self._frame) * self._dtype.itemsize
        self._width, self._counts = 1, None
        self.lengths: Int32[np.ndarray, " rows"] | None = None
        if column.leaf.depth:
            self._width, has_gaps = int(index.lengths.max()), index.lengths.min() < 0
            varies = index.lengths.min(where=index.lengths >= 0, initial=self._width) < self._width
            if varies or has_gaps:
                self._counts = np.maximum(index.lengths, 0, out=index.lengths)
            if varies or self._width < 0 or (has_gaps and column.filled and column.missing is None):
                self.lengths = self._counts
            self.index = index._replace(lengths=index.lengths[:0].copy())
        self._edges = self._starts(layout.blocks.edges)  # each block's first frame
        self._all: np.ndarray | None = None  # the column, once every block is in memory
        self._is_host = index.is_wide and not column.forced

    @property
    def is_numeric(self) -> bool:
        """Whether it is a field for the device."""
        return self._column.leaf.kind == "numbers" and not self._is_host

    @property
    def nbytes(self) -> int:
        """The bytes that the whole column takes in memory."""
        return (int(self._edges[-1]) + self._spare) * self._frame_bytes

    def read(self, rows: Numbers) -> Any:
        """Returns the rows as a field."""
        if self._all is not None and not self._column.leaf.depth and not self._is_host:
            return self._all[rows]  # a table may have hundreds of such columns
        if self._counts is None:
            counts = np.full(len(rows), self._width)
        else:
            counts = self._counts[rows].astype(np.int64)
        frames, starts = self._all, self._starts(rows)
        if frames is None:
            blocks = part_of(self._layout.blocks.edges, rows)
            if (frames := self._held(blocks)) is None:
                frames, starts = self._gather(rows, blocks, starts, counts)
        if self.lengths is None:
            return self._dense(frames, starts, counts)
        if self._frame:
            return Framed(frames, starts, counts, (None, *self._frame))
        return Flat(frames, starts, counts)

    def nulls(self, rows: Numbers) -> Bool[np.ndarray, " n"] | None:
        """Marks the rows with a null that nothing fills, if the column has any."""
        known = self.index.nulls
        return known[part_of(known, rows)] == rows if known.size else None

    def _decode(self, array: Any, rows: Numbers) -> np.ndarray:
        return decode(self._layout, self._column, array, rows)[0]

    def _starts(self, rows: Numbers) -> Numbers:
        return rows * self._width if self._counts is None else self._all_starts[rows]

    @functools.cached_property
    def _all_starts(self) -> np.ndarray:
        assert self._counts is not None
        starts = np.zeros(len(self._counts) + 1, np.int64)
        starts[1:] = self._counts  # `cumsum` would make another copy, to widen them
        return np.cumsum(starts, out=starts)

    def _dense(self, frames: np.ndarray, starts: Numbers, counts: Numbers) -> np.ndarray:
        if not self._column.leaf.depth:
            return frames[starts].astype(object) if self._is_host else frames[starts]
        windows = np.lib.stride_tricks.sliding_window_view(frames, self._width, axis=0)
        out = np.moveaxis(windows, -1, 1)[np.where(counts > 0, starts, 0)]
        if self._counts is not None:
            out[counts == 0] = self._column.missing or 0
        return out.reshape(len(out), *(self._column.leaf.tensor or out.shape[1:]))

    def _held(self, blocks: Numbers) -> np.ndarray | None:
        """Returns the column in memory, if these blocks are there by now.

        A block moves in once its single rows have cost as much as all of it would. So the first
        batch, or one after a resume, reads little, and later ones cost no more than a copy.
        """
        layout, total = self._layout, int(self._edges[-1]) + self._spare
        held = layout.cache.whole(
            ("table column", self._column.key),
            self.nbytes,
            lambda: _Held(
                np.zeros((total, *self._frame), self._dtype),
                np.zeros(layout.blocks.edges.size - 1, bool),
                np.zeros(layout.blocks.edges.size - 1, np.int64),
            ),
        )
        if held is None:
            return None
        if not held.is_filled[blocks].all():
            absent, counts = np.unique(blocks[~held.is_filled[blocks]], return_counts=True)
            held.reads[absent] += counts
            sizes = (self._edges[absent + 1] - self._edges[absent]) * self._frame_bytes
            is_due = held.reads[absent] * _ROW_COST_BYTES >= sizes
            is_due |= layout.overflow is layout.cache and not layout.is_loaded  # without a folder
            self._fill(held, absent[is_due])
            if not is_due.all():
                return None
        frames = held.frames.view()
        frames.flags.writeable = False
        if held.is_filled.all():
            self._all = frames
        return frames

    def _fill(self, held: _Held, blocks: Numbers) -> None:
        rooms = {b: held.frames[self._edges[b] : self._edges[b + 1]] for b in blocks.tolist()}
        if self._layout.is_loaded:  # each group is one block
            for block, room in rooms.items():
                for _, array in self._layout.pieces(self._column, block):
                    rows = np.arange(*self._layout.blocks.edges[block : block + 2])
                    room.reshape(-1)[:] = self._decode(array, rows)
        else:
            self._blocks.copy(
                {
                    b: [(0, room.reshape(-1).view(np.uint8).data)]
                    for b, room in rooms.items()
                    if room.size
                }
            )
        held.is_filled[blocks] = True

    def _gather(
        self, rows: Numbers, blocks: Numbers, starts: Numbers, counts: Numbers
    ) -> tuple[np.ndarray, Numbers]:
        """Returns the frames of these rows alone, and where each row starts in them."""
        size, total = self._frame_bytes, int(counts.sum()) + self._spare
        if not self._layout.is_loaded:
            offsets = (starts - self._edges[blocks]) * size
            data = self._blocks.gather(blocks, offsets, counts * size, self._spare * size)
            return data.view(self._dtype).reshape(total, *self._frame), np.cumsum(counts) - counts
        frames, starts, at = np.zeros((total, *self._frame), self._dtype), starts.copy(), 0
        for places, array in self._layout.take(self._column, rows):
            ends = at + np.cumsum(counts[places])
            frames[at : ends[-1]].reshape(-1)[:] = self._decode(array, rows[places])
            starts[places], at = ends - counts[places], ends[-1]
        return frames, starts

    @property
    def _spare(self) -> int:
        """How many frames of zeros follow the last row."""
        if self.lengths is None:
            return self._width
        return 1 if self._frame else _SPARE
