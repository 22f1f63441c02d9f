"""Gathers rows of a column of text, bytes, or lists that no array can hold."""

import marshal
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Shaped, UInt8

from jaxbatch.errors import DataError
from jaxbatch.formats.arrow_columns import null_mask, python_lists, unnest
from jaxbatch.sources.tables.blocks import Blocks, Layout, Numbers
from jaxbatch.sources.tables.columns import Column

_HEAD_BYTES = 16
_MARSHAL_VERSION = 4


class ObjectReader:
    """Gives a host field of Python objects, with `None` for a null that nothing fills.

    A cached block has two `int64` for each row: where its bytes start, and how many there are or
    -1 for a null. The bytes follow. Those of a list are what `marshal` makes of it.
    """

    lengths, is_numeric = None, False

    def __init__(self, layout: Layout, column: Column) -> None:
        self._layout, self._column = layout, column
        self._is_text = column.leaf.kind == "text" and not column.leaf.depth
        self._blocks = Blocks(layout, column, "table objects 1", self._entry)

    def read(self, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        """Returns the rows as a field."""
        if self._layout.is_loaded:
            out = np.empty(len(rows), object)
            for places, array in self._layout.take(self._column, rows):
                out[places] = self._objects(array, rows[places])
        else:
            out = self._cached(rows)
        if self._column.missing is not None:
            for place in np.flatnonzero(nulls_in(out)).tolist():
                out[place] = [] if self._column.leaf.depth else self._column.missing
        return out

    def _cached(self, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        blocks, within = self._layout.blocks.locate(rows)
        heads = self._blocks.gather(blocks, within * _HEAD_BYTES, np.full(len(rows), _HEAD_BYTES))
        starts, sizes = heads.view("<i8").reshape(-1, 2).T
        nulls, sizes = sizes < 0, np.maximum(sizes, 0)
        data = self._blocks.gather(blocks, starts, sizes)
        buffers = [None, pa.py_buffer(np.append(0, np.cumsum(sizes))), pa.py_buffer(data)]
        kind = pa.large_string() if self._is_text else pa.large_binary()
        out = self._python(pa.Array.from_buffers(kind, len(rows), buffers), rows)
        if self._column.leaf.depth:
            out = np.fromiter(
                (marshal.loads(row) if row else None for row in out), object, len(out)
            )
        out[nulls] = None
        return out

    def _objects(self, array: Any, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        if not self._column.leaf.depth:
            return self._python(self._strings(array), rows)
        levels, values = unnest(array, self._column.leaf)
        missing = self._column.missing
        if values.null_count and levels and not (missing is None or isinstance(missing, list)):
            values = (
                pa.array([missing] * len(values))
                if values.null_count == len(values)
                else values.fill_null(missing)
            )
        return np.fromiter(python_lists(levels, values), object, len(rows))

    def _strings(self, array: Any) -> Any:
        values = unnest(array, self._column.leaf)[1]
        return values.cast(pa.large_string() if self._is_text else pa.large_binary())

    def _python(self, strings: Any, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        try:
            strings.validate(full=True)
        except pa.ArrowInvalid as error:
            others = " or a row read with it" if len(rows) > 1 else ""
            raise DataError(
                f"Column {self._column.name!r} is damaged, or is not UTF-8, in "
                f"{self._layout.row_name(int(rows[0]))}{others} ({error})."
                " Write the file again."
            ) from error
        return np.require(strings.to_numpy(zero_copy_only=False), object, "W")

    def _entry(self, array: Any, rows: Numbers) -> UInt8[np.ndarray, " total"]:
        if self._column.leaf.depth:
            lists = self._objects(array, rows)
            dumped = [
                None if row is None else marshal.dumps(row, _MARSHAL_VERSION) for row in lists
            ]
            strings = pa.array(dumped, pa.large_binary())
        else:
            strings = self._strings(array)
        _, offsets, data = strings.buffers()
        edges = np.frombuffer(offsets, np.int64)[strings.offset :][: len(rows) + 1]
        starts = edges[:-1] - edges[0] + _HEAD_BYTES * len(rows)
        heads = np.column_stack([starts, np.where(null_mask(strings), -1, np.diff(edges))])
        body = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
        return np.concatenate([heads.astype("<i8").reshape(-1).view(np.uint8), body])


def nulls_in(objects: Shaped[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks each `None`."""
    return np.equal(objects, np.array(None))
