"""A source over a data set that gives one record at a time."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.permutation import Use, make_key, permute
from jaxbatch.sources.core import seeding
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.lengths import Axis, check_no_padding, lengths_or_width
from jaxbatch.sources.core.probing import first_results, spaced_rows
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.core.stacking import Record, flatten, named_parts, stack, time_axes_of
from jaxbatch.sources.custom import turn_at

# How many records are searched for a fraction in a field of Python's own numbers.
_SEARCHED_IN_MEMORY, _SEARCHED_OTHERWISE = 50_000, 16
_MOST_WRAPPERS = 8


class Records(BaseSource):
    """Anything with `__len__` and `__getitem__`, such as a PyTorch, Grain or Hugging Face data set.

    A record that is a dict, a named tuple or a dataclass gives its own field names, with nested
    ones joined by "/". The items of a tuple are named `"0"`, `"1"`, ..., and a lone array `"0"`.
    Text, paths and `None` become host fields, which batches leave out.

    Args:
        dataset: The records. Without `lengths` or `width`, each field has one shape in all.
        fields: The names to keep or, for records without names, a name for each item. A dict
            such as `{"image": "0", "label": "1/label"}` both chooses and renames.
        lengths: Each record's length, which makes this a variable-length source. A dict gives
            them by field, for fields that differ in length. Those it leaves out have one shape.
        width: If the lengths are not known, the one width to pad to, or a dict of them by field.
        axis: With either of those, the time axis, as for `Sequences`.
        fill: With either of those, the value that pads a field, by name. The default is 0,
            or -100 for a field named `labels`.
        thread_safe: Whether several threads may call the data set at once. By default they take
            turns, unless it is a list or has the attribute `thread_safe = True`.

    A data set's `__getitems__` is used if it has one. `classes` comes from its `classes` or its
    `ClassLabel`, also through a PyTorch `Subset`. With a `width`, a row that `too_long` drops
    becomes an invalid row.

    >>> Records([(1.5, 0), (2.5, 1)], fields=["x", "label"]).read([1])
    {'x': array([2.5]), 'label': array([1])}
    """

    def __init__(
        self,
        dataset: Any,
        *,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        lengths: Any = None,
        width: int | Mapping[str, int] | None = None,
        axis: Axis = 0,
        fill: Mapping[str, float] | None = None,
        thread_safe: bool | None = None,
    ) -> None:
        _check_indexable(dataset)
        self.dataset, self._in_memory = dataset, type(dataset) in (list, tuple)
        if thread_safe is None:
            thread_safe = self._in_memory or getattr(dataset, "thread_safe", False) is True
        self._serial, self._batched = not thread_safe, _has_batched_fetch(dataset)
        listed = [*fields] if isinstance(fields, Mapping) else fields
        names = [] if listed is None else arguments.distinct("fields", listed)
        # `_chosen` maps each field to its name in a record. `_item_names` names a tuple's items.
        if isinstance(fields, Mapping):
            self._chosen, self._item_names = dict(fields), []
        else:
            self._chosen, self._item_names = {name: name for name in names}, names
        self._axes: dict[str, int] = {}
        self._sizes = lengths, width, fill
        if (sizes := lengths_or_width(lengths, width)) is None:
            check_no_padding(axis, fill)
        else:
            with self._turn():
                records = first_results(self._one, spaced_rows(row_count(self)))
            self._axes = time_axes_of(records, axis, sizes)
            with_time_axes(super().describe(), self._axes, *self._sizes)  # for its checks

    def __len__(self) -> int:
        return len(self.dataset)

    def _classes(self) -> Any:
        """The data set's `classes` or its `ClassLabel`'s names, through any PyTorch `Subset`."""
        dataset = self.dataset
        while not hasattr(dataset, "classes") and hasattr(dataset, "indices"):
            dataset = getattr(dataset, "dataset", None)
        features = getattr(dataset, "features", None)
        label = self._chosen.get("label", "label")
        names = getattr(features.get(label), "names", None) if isinstance(features, dict) else None
        return getattr(dataset, "classes", None) if names is None else tuple(names)

    def describe(self) -> Description:
        """Adds how the data set may be called, and which fields hold fractions."""
        description = dataclasses.replace(
            super().describe(),
            classes=self._classes(),
            dtypes=dict.fromkeys(self._fields_with_fractions(), np.dtype(float)),
            bottleneck="memory" if self._serial or self._in_memory else "cpu",
            serial=self._serial,
        )
        return with_time_axes(description, self._axes, *self._sizes) if self._axes else description

    def fetch(self, request: Request) -> Fields:
        """Fetches the records and stacks each field."""
        with self._turn():
            if self._batched:
                rows = request.rows.tolist()
                records = seeding.unless_random(lambda: self.dataset.__getitems__(rows))
                if isinstance(records, list) and len(records) == len(rows):
                    flat = map(self._flat, records, rows)
                    return stack(flat, request, self._axes)
                self._batched = False  # it is random, or gives a batch that is already collated
            return stack(map(self._one, seeding.each_row(request)), request, self._axes)

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        """Locks what the data set wraps, which another wrapper, such as a `Subset`, may share."""
        inner = self.dataset
        for _ in range(_MOST_WRAPPERS if self._serial else 0):
            inner = getattr(inner, "__dict__", {}).get("dataset", inner)
        return turn_at(inner, self._serial)

    def _one(self, row: int) -> Record:
        # A pandas Series goes by its index's labels, unless asked by position.
        by_position = (
            self.dataset if self._in_memory else getattr(self.dataset, "iloc", self.dataset)
        )
        try:
            return self._flat(by_position[row], row)
        except StopIteration as error:  # which would pass for the end of the records
            raise RuntimeError(f"Record {row} raised StopIteration.") from error

    def _flat(self, record: Any, row: int) -> Record:
        if record is None:
            raise DataError(
                f"Record {row} is None. Mend the data set, or leave it out. In place of Grain's "
                "filter, use jb.subset."
            )
        chosen = self._chosen
        if named_parts(record) is None:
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
        try:
            values = flatten(record)
        except DataError as error:
            raise DataError(f"Record {row} cannot be used. {error}") from None
        if not chosen:
            return values
        return {new: values[arguments.choice("field", old, values)] for new, old in chosen.items()}

    def _fields_with_fractions(self) -> set[str]:
        """Python and JSON write 1.0 as 1, so a few rows of whole numbers do not settle a type."""
        most = min(_SEARCHED_IN_MEMORY if self._in_memory else _SEARCHED_OTHERWISE, len(self))
        kinds: dict[str, set[type]] = {}
        for row in permute(np.arange(most), len(self), make_key(0, Use.SPLIT)).tolist():
            with contextlib.suppress(Exception), self._turn():
                for name, value in self._one(row).items():
                    items = value if isinstance(value, list) else [value]
                    kinds.setdefault(name, set()).update(map(type, items[:64]))
                if not any(seen <= {int, bool, float} for seen in kinds.values()):
                    break
        return {name for name, seen in kinds.items() if float in seen}


def _check_indexable(dataset: Any) -> None:
    kind = type(dataset).__name__
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"Records needs __len__ and __getitem__, and a {kind} lacks one. "
            "Collect an iterable into a list first."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(
            f"Records takes rows by number, but this has the keys {arguments.listed(dataset)}. "
            "Pass one of its values, or give a dict of arrays to the loader as it is."
        )
    if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
        raise TypeError(f"Indexing a {kind} gives its columns, not its rows. Use jb.Table for it.")


def _has_batched_fetch(dataset: Any) -> bool:
    """An inherited `__getitems__` would pass by a subclass's own `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            inner = getattr(dataset, "dataset", None) if hasattr(dataset, "indices") else None
            # A PyTorch Subset has one whatever it holds, and would keep all records at once.
            return callable(vars(kind).get("__getitems__")) and (
                inner is None or _has_batched_fetch(inner)
            )
    return False


def _has_items(record: Any) -> bool:
    """Tells `[image, label]` from a list of numbers, which is one array."""
    if isinstance(record, list):
        return any(getattr(item, "ndim", 0) for item in record)
    return isinstance(record, tuple)
