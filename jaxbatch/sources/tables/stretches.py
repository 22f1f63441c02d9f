"""Cached blocks that hold their own index, for rows of any size that nothing has measured."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt8

from jaxbatch.offsets import Numbers
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Finder, Layout, TableBlocks
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.spans import Spans

Bytes = UInt8[np.ndarray, " total"]
# The bytes of some rows end to end, how many each has, and which rows are null.
Stretches = tuple[Bytes, Numbers, Bool[np.ndarray, " rows"]]

_HEAD_BYTES, _BLOCK_SPACING = 16, 2**38


class StretchBlocks(TableBlocks):
    """A field whose rows are each a stretch of bytes.

    A block has two `int64` for each row: where its bytes start, and how many there are or -1 for a
    null. The bytes follow. If the file has the bytes as they are, the block leaves them out, and
    has `~offset` for their start there.

    Args:
        flatten: Takes a block's row numbers and their Arrow array.
    """

    def __init__(
        self, layout: Layout, field: Field, form: str, flatten: Callable[[Numbers, Any], Stretches]
    ) -> None:
        super().__init__(layout, field, form, self._block)
        self._flatten = flatten

    def read(self, rows: Numbers) -> Stretches:
        """Returns these rows. A null has no bytes."""
        blocks, within = self._layout.blocks.locate(rows)
        heads = self._read(blocks, within * _HEAD_BYTES, np.full(len(rows), _HEAD_BYTES))
        starts, sizes = heads.view("<i8").reshape(-1, 2).T
        nulls, sizes = sizes < 0, np.maximum(sizes, 0)
        return self._read(blocks, starts, sizes), sizes, nulls

    def _read(self, blocks: Numbers, starts: Numbers, sizes: Numbers) -> Bytes:
        """Returns stretches of bytes end to end, each from its block or from that block's file."""
        spans = Spans.end_to_end(starts, sizes)
        out = aligned_empty((int(sizes.sum()),), np.dtype(np.uint8))
        # Apart by this much, stretches of two blocks are never taken for neighbours.
        cached = spans._replace(starts=starts + blocks * _BLOCK_SPACING)
        if (in_file := starts < 0).any():
            cached, in_file = cached.take(~in_file), in_file & (sizes > 0)
            self.copy_from_files(blocks[in_file], spans._replace(starts=~starts).take(in_file), out)
        merged = cached.merged()
        own_blocks, within = np.divmod(merged.starts, _BLOCK_SPACING)
        self.copy(own_blocks, merged._replace(starts=within), out)
        return out

    def _block(self, rows: Numbers, array: Any, find: Finder) -> Bytes:
        body, sizes, nulls = self._flatten(rows, array)
        firsts = sizes.cumsum() - sizes
        starts = firsts + _HEAD_BYTES * len(rows)
        if (offset := find(body)) >= 0:
            starts, body = ~(firsts + offset), body[:0]
        heads = np.column_stack([starts, np.where(nulls, -1, sizes)])
        return np.concatenate([heads.astype("<i8").reshape(-1).view(np.uint8), body])
