"""A source over a data set that gives one record at a time."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Integer

from jaxbatch import arguments
from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.access import as_array, check_numeric, row_count
from jaxbatch.sources.lengths import Axis, as_lengths, choose_axes
from jaxbatch.sources.probing import first_results, probe_rows
from jaxbatch.sources.protocol import Fields, Rows


class Records:
    """Anything with `__len__` and `__getitem__`, such as a PyTorch, Grain or Hugging Face data set.

    A record that is a dict, a named tuple or a dataclass gives its own field names, with nested
    ones joined by "/". The items of a tuple are named `"0"`, `"1"`, ..., and a lone array `"0"`.
    Only one thread calls the data set at a time.

    Args:
        dataset: The records. Without `lengths` or `width`, each field has one shape in all.
        fields: The names to keep or, for records without names, a name for each item. A dict
            such as `{"image": "0", "label": "1/label"}` both chooses and renames.
        lengths: Each record's length, which makes this a variable-length source.
        width: If the lengths are not known, the one width to pad all records to.
        axis: With either of those, the time axis, as for `Sequences`.
        fill: With either of those, the value that pads a field, by name. The default is 0.

    >>> Records([(1.5, 0), (2.5, 1)], fields=["x", "label"]).read(np.array([1]))
    {'x': array([2.5]), 'label': array([1])}
    """

    def __init__(
        self,
        dataset: Any,
        *,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        lengths: Sequence[int] | Integer[np.ndarray, " rows"] | None = None,
        width: int | None = None,
        axis: Axis = 0,
        fill: Mapping[str, float] | None = None,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"Records needs __len__ and __getitem__, and a {type(dataset).__name__} lacks one. "
                "Collect an iterable into a list first."
            )
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise TypeError(
                f"Records takes rows by number, but this has the keys {arguments.listed(dataset)}. "
                "Pass one of its values, or give a dict of arrays to the loader as it is."
            )
        self.dataset = dataset
        names = [] if fields is None else arguments.distinct("fields", fields)
        # `_chosen` maps each field to its name in a record. `_item_names` names a tuple's items.
        if isinstance(fields, Mapping):
            self._chosen, self._item_names = dict(fields), []
        else:
            self._chosen, self._item_names = {name: name for name in names}, names
        if lengths is not None and width is not None:
            raise ValueError("Give lengths or width, not both. The loader's max_width cuts rows.")
        self.lengths = None if lengths is None else as_lengths(lengths, len(dataset))
        self.width = None if width is None else arguments.integer("width", width, 1, MAX_SIZE)
        self.fill, self.time_axes = fill, {}
        if lengths is not None or width is not None:
            records = first_results(self._fetch, probe_rows(row_count(self)))
            ranks = {name: value.ndim for record in records for name, value in record.items()}
            self.time_axes = choose_axes(axis, ranks)
        elif axis != 0 or fill is not None:
            raise ValueError(
                "axis and fill are for variable-length records. Give lengths or width."
            )

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def classes(self) -> Any:
        """The data set's own `classes`, or `None`."""
        return getattr(self.dataset, "classes", None)

    def read(self, rows: Rows) -> Fields:
        """Fetches the records and stacks each field."""
        records = [self._fetch(row) for row in rows.tolist()]
        axes = self.time_axes
        shapes = [{n: "any" if n in axes else a.shape for n, a in r.items()} for r in records]
        for row, shape in zip(rows, shapes, strict=True):
            if shape != shapes[0]:
                raise DataError(
                    f"Record {row} has the fields and shapes {shape}, but record {rows[0]} has "
                    f"{shapes[0]}. Give all records the same, or pass lengths= to pad them."
                )
        columns = {name: [record[name] for record in records] for name in shapes[0]}
        return {name: c if name in axes else np.array(c) for name, c in columns.items()}

    def _fetch(self, row: int) -> dict[str, np.ndarray]:
        check_cancelled()
        record = self.dataset[row]
        chosen = self._chosen
        if _named(record) is None:
            items = record if _has_items(record) else [record]
            names = self._item_names or range(len(items))
            if len(names) != len(items):
                raise ValueError(
                    f"fields has {len(names)} names, but record {row} has {len(items)} items. Give "
                    'one name for each, or choose items by place, as in fields={"image": "0"}.'
                )
            record = dict(zip(names, items, strict=True))
            if self._item_names:
                chosen = {}  # all that lies below the named items is kept
        values = dict(_flatten(record))
        if chosen:
            values = {
                new: values[arguments.choice("field", old, values)] for new, old in chosen.items()
            }
        # Copied, in case the data set fills the same buffer for its next record.
        arrays = {name: as_array(name, value).copy() for name, value in values.items()}
        for name, array in arrays.items():
            check_numeric(name, array.dtype)
        return arrays


def _named(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of `value` by name, if they have names."""
    if isinstance(value, np.ndarray | int | float):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _has_items(record: Any) -> bool:
    """Tells `[image, label]` from a list of numbers, which is one array."""
    if isinstance(record, list):
        return any(getattr(item, "ndim", 0) for item in record)
    return isinstance(record, tuple)


def _flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    parts = _named(value)
    if parts is None:
        yield "/".join(path), value
    else:
        for name, part in parts.items():
            yield from _flatten(part, (*path, str(name)))
