"""What all of jaxbatch's own sources have in common."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.errors import SourceError
from jaxbatch.sources.description import Description, read_members
from jaxbatch.sources.lengths import Lengths, as_given
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import format_shape
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs
from jaxbatch.sources.stores import Store
from jaxbatch.threads import check_cancelled

_KNOWN_GOOD_ROWS = 3


class BaseSource(abc.ABC):
    """A subclass has `__len__`, `fetch`, and any of the optional members that `Source` lists.

    To say more of itself, it extends `describe`. It must pickle without its cache, locks or open
    files, since each worker process gets a copy.
    """

    thread_safe = True
    # If it stands for a bare dict, that dict's values. Two wrappers of them have the same rows.
    dict_values: tuple[Any, ...] = ()

    def __init_subclass__(cls) -> None:
        if "fetch" in vars(cls) and "stores" not in vars(cls):  # it may change its parent's values
            cls.stores = BaseSource.stores  # type: ignore[method-assign]

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def fetch(self, request: Request) -> Fields:
        """Returns each field with an entry for each row, of which there is at least one.

        Several threads may call it at once, and nothing may write to what it has returned. A field
        whose type is not numeric is a host field. Text and bytes are arrays of Python objects.
        """

    def describe(self) -> Description:
        """Works out `description`."""
        return read_members(self)

    def stores(self) -> Mapping[str, Store]:
        """Returns the fields that lie whole in memory, which a request may ask to have located."""
        return {}

    @functools.cached_property
    def description(self) -> Description:
        """All that is known before any row is read."""
        return self.describe()

    @property
    def original(self) -> Any:
        """The source as its user knows it."""
        return self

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

    def serve(self, request: Request) -> Fields:
        """Calls `fetch` for a loader or another source, and tells a bad row from an outage."""
        check_cancelled()
        try:
            fields = self.fetch(request)
        except Exception as error:
            if request.is_retry and not isinstance(error, SourceError) and self._is_down(request):
                raise SourceError(
                    f"This {self.description.kind} now fails on rows that it gave before, so the "
                    f"fault is not in one row: {type(error).__name__}: {error}. Restore the data "
                    "or the connection to it, and resume."
                ) from error
            raise
        if len(self._known_good_rows) < _KNOWN_GOOD_ROWS:
            self._known_good_rows.update(request.rows[:1].tolist())
        return fields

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
        return {n: v for n, v in vars(self).items() if n not in ("description", "dict_values")}

    @functools.cached_property
    def _known_good_rows(self) -> set[int]:
        """A few rows that have been read without fault."""
        return set()

    def _is_down(self, request: Request) -> bool:
        others = sorted(self._known_good_rows - set(request.rows.tolist()))
        for row in others:
            try:
                self.fetch(Request.of(np.array([row]), request.fields))
            except Exception:
                continue
            return False
        return bool(others)


class DerivedSource(BaseSource):
    """A source made of others. It transforms their descriptions, and its members come from that."""

    @abc.abstractmethod
    def describe(self) -> Description: ...

    def __len__(self) -> int:
        return self.description.size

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

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `key`, if that takes no read."""
        return self.description.runs(key)

    def fingerprint(self) -> str | None:
        """Returns a string that identifies the data."""
        return self.description.fingerprint()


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


def _type_of(values: Any) -> str:
    if values.dtype.kind in "OSTU":
        return type(values[0]).__name__.removesuffix("_")
    shape = format_shape(values.shape[1:]).strip("(,)") if is_numeric(values.dtype) else ""
    return f"{values.dtype}[{shape}]" if shape else str(values.dtype)
