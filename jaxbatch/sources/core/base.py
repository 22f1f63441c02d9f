"""What all of jaxbatch's own sources have in common: columns, and a description of them."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import Column, Lengths, slowest
from jaxbatch.columns.padding import unread
from jaxbatch.columns.ragged import format_shape
from jaxbatch.errors import DataError, SourceError
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.lengths import as_given
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, checked_runs
from jaxbatch.threads import check_cancelled, thread_map

_KNOWN_GOOD_ROWS = 3
_COLUMNS_AT_ONCE = 4  # each of which asks a remote store for many ranges at once


class BaseSource:
    """A source whose fields are columns.

    A subclass passes them to this constructor, and adds `fingerprint` and perhaps `runs`, as
    `Source` describes them. One whose rows do not come from columns alone overrides `fetch`. It
    must pickle without locks or open files, since each worker process gets a copy.

    Args:
        columns: The fields by name, which all have the same count of rows.
        **facts: Attributes of its `Description`, where the columns do not tell them.
    """

    thread_safe = True
    _dict_values: tuple[Any, ...] = ()  # If it stands for a bare dict, that dict's values.

    _columns: Mapping[str, Column] = MappingProxyType({})
    _facts: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, columns: Mapping[str, Column], **facts: Any) -> None:
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise DataError(f"All fields must have the same number of rows, but have {counts}.")
        self._columns, self._facts = columns, facts

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def fetch(self, request: Request) -> Fields:
        """Returns each wanted field with an entry for each row, of which there is at least one.

        Several threads may call it at once, and nothing may write to what it has returned. A field
        whose type is not numeric is a host field. Text and bytes are arrays of Python objects.
        """
        names, columns = [*filter(request.wants, self._columns)], self._columns
        if not request.in_part:
            return self._take_columns(names, request.rows)
        later = {name: unread(columns[name], request.rows) for name in names}
        return later | self._take_columns([n for n in names if later[n] is None], request.rows)

    def describe(self) -> Description:
        """Works out `description`, from the columns and the constructor's facts."""
        kind, size, columns = type(self).__name__, len(self), self._columns
        batched = [c for c in columns.values() if is_numeric(c.dtype)] or [*columns.values()]
        description = Description(
            kind,
            size,
            lambda key: checked_runs(kind, size, key, self.runs(key)),
            self.fingerprint,
            origin=self,
            block_rows=max(batched, key=lambda c: c.nbytes).block_rows if batched else None,
            bottleneck=slowest([column.bottleneck for column in columns.values()]),
        )
        lengths = {name: c.lengths for name, c in columns.items() if c.lengths is not None}
        facts = dict(self._facts)
        if axes := {name: columns[name].shape[1:].index(None) for name in lengths}:
            description = with_time_axes(description, axes, lengths, None, facts.pop("fill", None))
        return dataclasses.replace(description, **facts)

    def runs(self, key: str) -> Any:
        """Returns every row's `key` as `(values, counts)`, or `None` if only a read can tell."""
        return None

    def fingerprint(self) -> str | None:
        """Returns a string that identifies the data, if there is one."""
        return None

    @functools.cached_property
    def description(self) -> Description:
        """All that is known before any row is read."""
        return self.describe()

    @property
    def classes(self) -> Any:
        """The name of each number in the field `label`, or `None`."""
        return self.description.classes

    @property
    def names(self) -> Sequence[str] | None:
        """Each row's name, or `None`."""
        return self.description.names

    @property
    def faults(self) -> Mapping[int, str]:
        """The reason for each row that is known to be bad."""
        return self.description.faults

    @property
    def time_axes(self) -> Mapping[str, int]:
        """The time axis of each variable-length field."""
        return self.description.time_axes

    @property
    def lengths(self) -> Lengths | dict[str, Lengths] | None:
        """Each row's length, or a dict of them by field if the fields differ in length."""
        return as_given(self.description.lengths)

    def read(self, rows: Any) -> Fields:
        """Returns the given rows of every field, host fields included.

        Args:
            rows: An array, a list or a range of row numbers.
        """
        rows = row_numbers(rows, len(self))
        if rows.size:
            return self.fetch(Request.of(rows))
        fields = self.fetch(Request.of(np.zeros(1, np.int64)))
        return {name: values[:0] for name, values in fields.items()}

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Returns one row's fields. A negative number counts from the end."""
        row = arguments.integer("A source's index", row, -(2**63), None)
        fields = self.read([row + len(self) if -len(self) <= row < 0 else row])
        return {name: values[0] for name, values in fields.items()}

    def __repr__(self) -> str:
        parts = [f"{len(self):,} rows"]
        try:
            fields = self.read([0])
        except Exception as error:
            parts.append(f"the first of which cannot be read ({type(error).__name__})")
        else:
            parts += [f"{name}={_type_of(values)}" for name, values in fields.items()]
        if self.description.classes is not None:
            parts.append(f"classes=[{arguments.listed(self.description.classes, 6)}]")
        return f"{self.description.kind}({', '.join(parts)})"

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("description", "_dict_values", "_threads")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def _take_columns(self, names: Collection[str], rows: Rows) -> Fields:
        columns = self._columns
        if self._threads == 1:
            return {name: columns[name].take(rows) for name in names}
        values = thread_map(lambda name: columns[name].take(rows), names, self._threads)
        return dict(zip(names, values, strict=True))

    @functools.cached_property
    def _threads(self) -> int:
        waiting = [column for column in self._columns.values() if column.bottleneck == "latency"]
        return _COLUMNS_AT_ONCE if len(waiting) > 1 else 1

    @functools.cached_property
    def _known_good_rows(self) -> set[int]:
        return set()


class DerivedSource(BaseSource, abc.ABC):
    """A source made of others, whose descriptions it transforms. It has no columns of its own."""

    @abc.abstractmethod
    def fetch(self, request: Request) -> Fields: ...

    @abc.abstractmethod
    def describe(self) -> Description: ...

    def __len__(self) -> int:
        return self.description.size

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `key`, if that takes no read."""
        return self.description.runs(key)

    def fingerprint(self) -> str | None:
        """Returns a string that identifies the data."""
        return self.description.fingerprint()


def fetch_rows(source: BaseSource, request: Request) -> Fields:
    """Calls `fetch` for a loader or another source, and tells a bad row from an outage."""
    check_cancelled()
    try:
        fields = source.fetch(request)
    except Exception as error:
        if request.is_retry and not isinstance(error, SourceError) and _is_down(source, request):
            raise SourceError(
                f"This {source.description.kind} now fails on rows that it gave before, so the "
                f"fault is not in one row: {type(error).__name__}: {error}. Restore the data or "
                "the connection to it, and resume."
            ) from error
        raise
    if len(source._known_good_rows) < _KNOWN_GOOD_ROWS:
        source._known_good_rows.update(request.rows[:1].tolist())
    return fields


def check_rows(faults: Mapping[int, str], rows: Rows) -> None:
    """Raises for the first of these rows that is known to be bad."""
    if faults and (bad := faults.keys() & rows.tolist()):
        raise DataError(faults[min(bad)])


def original_of(source: BaseSource) -> Any:
    """Returns the source as its user knows it, which is their own object if it wraps one."""
    return getattr(source, "_original", source)


def row_numbers(given: Any, size: int) -> Rows:
    """Checks that `given` lists rows of a source of this size."""
    rows = np.asarray(given)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"rows must be a list of row numbers, but it is {rows.dtype} of shape {rows.shape}."
        )
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not 0 <= row < size:
            hint = " For a batch's rows, use batch.index[batch.index >= 0]." * (row == -1)
            raise IndexError(f"There is no row {row:,}: the source has {size:,}.{hint}")
    return rows.astype(np.int64)


def _is_down(source: BaseSource, request: Request) -> bool:
    """Whether the source fails on all the other rows that it is known to have given."""
    others = sorted(source._known_good_rows - set(request.rows.tolist()))
    for row in others:
        try:
            source.fetch(Request.of(np.array([row]), request.fields))
        except Exception:
            continue
        return False
    return bool(others)


def _type_of(values: Any) -> str:
    if values.dtype.kind in "OSTU":
        return type(values[0]).__name__.removesuffix("_")
    shape = format_shape(values.shape[1:]).strip("(,)") if is_numeric(values.dtype) else ""
    return f"{values.dtype}[{shape}]" if shape else str(values.dtype)
