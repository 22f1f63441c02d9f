"""A table's fields of text, bytes, or lists that no array can hold."""

import marshal
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Shaped, UInt8

from jaxbatch.columns.column import Column, written_to
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import null_mask, python_lists, unnest
from jaxbatch.offsets import Numbers
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Finder, Layout, TableBlocks
from jaxbatch.storage.spans import Spans

_HEAD_BYTES, _BLOCK_SPACING = 16, 2**38
_MARSHAL_VERSION = 4


class ObjectColumn(Column):
    """A host field of Python objects, with `None` for a null that nothing fills.

    A cached block has two `int64` for each row: where its bytes start, and how many there are or
    -1 for a null. The bytes follow. Those of a list are what `marshal` makes of it. If the file has
    the bytes as they are, the block leaves them out, and has `~offset` for their start there.
    """

    def __init__(self, layout: Layout, field: Field) -> None:
        super().__init__((layout.rows.total,), np.dtype(object))
        self._layout, self._field = layout, field
        self._is_text = field.leaf.kind == "text" and not field.leaf.depth
        self._blocks = TableBlocks(layout, field, "table objects", self._block)

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Shaped[np.ndarray, " n"]:
        if self._layout.is_loaded:
            values = np.empty(len(rows), object)
            for places, array in self._layout.take(self._field, rows):
                values[places] = self._objects(array, rows[places])
        else:
            values = self._cached(rows)
        if self._field.missing is not None:
            for place in np.flatnonzero(nulls_in(values)).tolist():
                values[place] = [] if self._field.leaf.depth else self._field.missing
        return written_to(out, values)

    def _read(
        self, blocks: Numbers, starts: Numbers, sizes: Numbers
    ) -> UInt8[np.ndarray, " total"]:
        """Returns stretches of bytes end to end, each from its block or from that block's file."""
        spans, out = Spans.end_to_end(starts, sizes), np.empty(sizes.sum(), np.uint8)
        cached, in_file = (starts >= 0) & (sizes > 0), (starts < 0) & (sizes > 0)
        # Apart by this much, stretches of two blocks are never taken for neighbours.
        merged = spans._replace(starts=starts + blocks * _BLOCK_SPACING).take(cached).merged()
        own_blocks, within = np.divmod(merged.starts, _BLOCK_SPACING)
        self._blocks.copy(own_blocks, merged._replace(starts=within), out)
        self._blocks.copy_from_files(
            blocks[in_file], spans._replace(starts=~starts).take(in_file), out
        )
        return out

    def _cached(self, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        blocks, within = self._layout.blocks.locate(rows)
        heads = self._read(blocks, within * _HEAD_BYTES, np.full(len(rows), _HEAD_BYTES))
        starts, sizes = heads.view("<i8").reshape(-1, 2).T
        nulls, sizes = sizes < 0, np.maximum(sizes, 0)
        data = self._read(blocks, starts, sizes)
        buffers = [None, pa.py_buffer(np.append(0, np.cumsum(sizes))), pa.py_buffer(data)]
        kind = pa.large_string() if self._is_text else pa.large_binary()
        out = self._python(pa.Array.from_buffers(kind, len(rows), buffers), rows)
        if self._field.leaf.depth:
            out = np.fromiter(
                (marshal.loads(row) if row else None for row in out), object, len(out)
            )
        out[nulls] = None
        return out

    def _objects(self, array: Any, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        if not self._field.leaf.depth:
            return self._python(self._strings(array), rows)
        levels, values = unnest(array, self._field.leaf)
        missing = self._field.missing
        if values.null_count and levels and not (missing is None or isinstance(missing, list)):
            values = (
                pa.array([missing] * len(values))
                if values.null_count == len(values)
                else values.fill_null(missing)
            )
        return np.fromiter(python_lists(levels, values), object, len(rows))

    def _strings(self, array: Any) -> Any:
        values = unnest(array, self._field.leaf)[1]
        return values.cast(pa.large_string() if self._is_text else pa.large_binary())

    def _python(self, strings: Any, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        try:
            strings.validate(full=True)
        except pa.ArrowInvalid as error:
            others = " or a row read with it" if len(rows) > 1 else ""
            raise DataError(
                f"Column {self._field.name!r} is damaged, or is not UTF-8, in "
                f"{self._layout.row_name(int(rows[0]))}{others} ({error})."
                " Write the file again."
            ) from error
        return np.require(strings.to_numpy(zero_copy_only=False), object, "W")

    def _block(self, rows: Numbers, array: Any, find: Finder) -> UInt8[np.ndarray, " total"]:
        if self._field.leaf.depth:
            lists = self._objects(array, rows)
            dumped = [
                None if row is None else marshal.dumps(row, _MARSHAL_VERSION) for row in lists
            ]
            strings = pa.array(dumped, pa.large_binary())
        else:
            strings = self._strings(array)
        _, offsets, data = strings.buffers()
        edges = np.frombuffer(offsets, np.int64)[strings.offset :][: len(rows) + 1]
        body = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
        starts = edges[:-1] - edges[0] + _HEAD_BYTES * len(rows)
        if (offset := find(body)) >= 0:
            starts, body = ~(edges[:-1] - edges[0] + offset), body[:0]
        heads = np.column_stack([starts, np.where(null_mask(strings), -1, np.diff(edges))])
        return np.concatenate([heads.astype("<i8").reshape(-1).view(np.uint8), body])


def nulls_in(objects: Shaped[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks each `None`."""
    return np.equal(objects, np.array(None))
