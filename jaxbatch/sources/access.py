"""Reads any source safely: one thread at a time, and with its answer checked."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int64

from jaxbatch.cancellation import check_cancelled
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.lengths import time_axes_of
from jaxbatch.sources.protocol import Fields, Rows, Source
from jaxbatch.sources.ragged import Listed, Ragged

# By `id` of the source, so that all loaders and parts of one source share a lock. An entry
# lasts only while a thread holds it or waits for it, and that thread keeps the source alive.
_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()


def read_rows(source: Source, rows: Rows) -> Fields:
    """Returns arrays of `len(rows)` entries that the source will not touch again."""
    check_cancelled()
    if getattr(source, "thread_safe", False):
        return _checked(source, source.read(rows), rows)
    with _locks_lock:
        lock = _locks.setdefault(id(source), threading.RLock())
    with lock:
        fields = _checked(source, source.read(rows.copy()), rows)
        return {name: array.copy() for name, array in fields.items()}


def row_count(source: Source) -> int:
    """Returns the source's length, once it is known to be usable."""
    count, kind = len(source), type(source).__name__
    if count == 0:
        raise DataError(f"This {kind} has no rows. A source needs at least one.")
    if count > MAX_SIZE:
        raise ValueError(
            f"This {kind} has {count:,} rows, and the limit is {MAX_SIZE:,}, since batch.index is "
            "int32. Use larger rows or blocks, or load it in several parts."
        )
    return count


def spread(count: int, most: int) -> Rows:
    """Returns up to `most` evenly spaced rows of `count`, the first and the last among them."""
    most = min(most, count)
    return np.arange(most, dtype=np.int64) * (count - 1) // max(most - 1, 1)


def as_array(name: str, value: Any) -> np.ndarray:
    """Converts a field's value, without a copy where none is needed."""
    if isinstance(value, np.ma.MaskedArray):
        if np.ma.is_masked(value):
            raise TypeError(
                f"Field {name!r} is a masked array, and its mask would be lost. Pass its "
                ".filled() values and its mask as two fields."
            )
        value = value.data
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"Field {name!r} is not one array: {error} Give all its rows the same shape."
        ) from error
    except TypeError as error:
        raise TypeError(f"Field {name!r} cannot become a NumPy array: {error}") from error


def check_numeric(name: str, dtype: np.dtype) -> None:
    """Refuses a type that no device array can have."""
    # bfloat16 and its kin come from ml_dtypes, and NumPy gives them no numeric kind.
    if dtype.type.__module__.startswith("ml_dtypes"):
        return
    if dtype.kind in "biufc" and dtype.char not in "gG":
        return
    held = {"U": "strings", "S": "strings", "T": "strings", "O": "Python objects"}.get(dtype.kind)
    raise TypeError(
        f"Field {name!r} holds {held or 'values'} of type {dtype}, which a device cannot hold. "
        "Convert it to numbers, or leave it out with fields=[...]."
    )


def common_lengths(fields: Mapping[str, Ragged], rows: Rows) -> Int64[np.ndarray, " n"]:
    """Returns each row's length, which must be the same in all these fields."""
    (first, lengths), *others = ((name, ragged.lengths) for name, ragged in fields.items())
    for name, other in others:
        if other is not lengths and (other != lengths).any():
            at = (other != lengths).argmax()
            raise DataError(
                f"Row {rows[at]} has length {lengths[at]:,} in {first!r}, but {other[at]:,} in "
                f"{name!r}. A row's variable-length fields must have one length. If {name!r} has "
                f"one shape in all rows, name only the others, as in axis={{{first!r}: "
                f"{fields[first].axis}}}. If not, pad it to one yourself."
            )
    return lengths


def _checked(source: Source, answer: Any, rows: Rows) -> Fields:
    method, count, axes = f"{type(source).__name__}.read", len(rows), time_axes_of(source)
    if not (isinstance(answer, Mapping) and answer and all(isinstance(k, str) for k in answer)):
        raise TypeError(
            f"{method} must return a dict from one or more field names to arrays, but it "
            f"returned a {type(answer).__name__}: {answer!r:.80}"
        )
    fields: Fields = {}
    for name, value in answer.items():
        if name not in axes:
            value = as_array(name, value)
        elif not isinstance(value, Ragged):
            arrays = [as_array(name, row) for row in value]
            value = (
                Listed(name, arrays, axes[name], rows)
                if len(arrays) == count
                else np.empty(len(arrays))
            )
        fields[name] = array = value
        check_numeric(name, array.dtype)
        if array.shape[:1] != (count,):
            raise ValueError(
                f"{method} was asked for {count} rows, but its field {name!r} has shape "
                f"{array.shape}. The first axis must have one entry for each row."
            )
    return fields
