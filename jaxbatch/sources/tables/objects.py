"""A table's fields of text, bytes, or lists that no array can hold."""

import marshal
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Shaped

from jaxbatch.columns.column import Column, written_to
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import null_mask, python_lists, unnest
from jaxbatch.formats.tables.json_values import MARSHAL_VERSION
from jaxbatch.offsets import Numbers, grouped, part_of
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Layout
from jaxbatch.sources.tables.stretches import StretchBlocks, Stretches


class ObjectColumn(Column):
    """A host field of Python objects, with `None` for a null that nothing fills.

    In the cache, the bytes of a list are what `marshal` makes of it.
    """

    def __init__(self, layout: Layout, field: Field) -> None:
        super().__init__((layout.rows.total,), np.dtype(object))
        self._layout, self._field = layout, field
        self._is_text = field.leaf.kind == "text" and not field.leaf.depth
        self.blocks = StretchBlocks(layout, field, "table objects", self._flatten)

    def take(
        self, rows: Numbers, out: np.ndarray | None = None, once: bool = False
    ) -> Shaped[np.ndarray, " n"]:
        """With `once`, it caches nothing if that costs no more: if each group is one block."""
        layout = self._layout
        if layout.is_loaded or (once and layout.groups.counts.max() == 1):
            values, take = (
                np.empty(len(rows), object),
                layout.take if layout.is_loaded else self._decoded,
            )
            for places, array in take(self._field, rows):
                values[places] = self._objects(array, rows[places])
        else:
            values = self._cached(rows)
        if self._field.missing is not None:
            for place in np.flatnonzero(nulls_in(values)).tolist():
                values[place] = [] if self._field.leaf.depth else self._field.missing
        return written_to(out, values)

    def _decoded(self, field: Field, rows: Numbers) -> Iterator[tuple[Numbers, Any]]:
        layout = self._layout
        for block, places in grouped(part_of(layout.blocks.edges, rows)):
            with layout.fetched([field], group := int(layout.group_of_block[block])):
                ((_, own, array, _),) = layout.pieces(field, group)
            is_all = np.array_equal(own, rows[places])
            yield places, array if is_all else array.take(rows[places] - own[0])

    def _cached(self, rows: Numbers) -> Shaped[np.ndarray, " n"]:
        data, sizes, nulls = self.blocks.read(rows)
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
        if self._field.leaf.kind == "objects":
            return np.fromiter(map(_loaded, python_lists(levels, values)), object, len(rows))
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

    def _flatten(self, rows: Numbers, array: Any) -> Stretches:
        if self._field.leaf.depth:
            lists = self._objects(array, rows)
            dumped = [None if row is None else marshal.dumps(row, MARSHAL_VERSION) for row in lists]
            strings = pa.array(dumped, pa.large_binary())
        else:
            strings = self._strings(array)
        _, offsets, data = strings.buffers()
        edges = np.frombuffer(offsets, np.int64)[strings.offset :][: len(rows) + 1]
        body = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
        return body, np.diff(edges), null_mask(strings)


def _loaded(value: Any) -> Any:
    """Takes lists of the bytes that `marshal` made of JSON's objects."""
    return [*map(_loaded, value)] if isinstance(value, list) else value and marshal.loads(value)


def nulls_in(objects: Shaped[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Marks each `None`."""
    return np.equal(objects, np.array(None))
