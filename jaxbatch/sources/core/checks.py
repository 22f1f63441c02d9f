"""Checks of what sources hold."""

from typing import Any

import numpy as np

from jaxbatch.casting import from_torch, is_numeric
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.protocol import Rows, Source

MAX_DEPTH = 64  # of lists in lists, which is NumPy's limit on axes, and of records in records


def row_count(source: Source) -> int:
    """Returns the source's length, once it is known to be usable."""
    count, kind = len(source), type(source).__name__
    if count == 0:
        raise DataError(f"This {kind} has no rows. A source needs at least one.")
    if count > MAX_SIZE:
        raise ValueError(
            f"This {kind} has {count:,} rows, and the limit is {MAX_SIZE:,}, since batch.index is "
            "int32. Use larger rows or blocks, or load it in several parts. If it repeats without "
            "end, take that out: the loader repeats it."
        )
    return count


def spread(count: int, most: int) -> Rows:
    """Returns up to `most` evenly spaced rows of `count`, the first and the last among them."""
    most = min(most, count)
    return np.arange(most, dtype=np.int64) * (count - 1) // max(most - 1, 1)


def as_array(name: str, value: Any) -> np.ndarray:
    """Converts a field's value, without a copy where none is needed.

    Text and bytes become Python objects, since NumPy's own strings lose their trailing zeros.
    """
    if type(value) is np.ndarray:
        return value
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, str | bytes):
        return np.array(value, object)
    if isinstance(first, list | tuple):
        _check_depth(name, first)
    try:
        array = np.asanyarray(from_torch(value))
    except ValueError as error:
        raise ValueError(
            f"Field {name!r} is not one array: {error} Give all its rows the same shape."
        ) from error
    except TypeError as error:
        raise TypeError(f"Field {name!r} cannot become a NumPy array: {error}") from error
    if np.ma.is_masked(array) or (isinstance(value, list) and _has_masks(value)):
        raise TypeError(
            f"Field {name!r} is a masked array, and its mask would be lost. Pass its "
            ".filled() values and its mask as two fields."
        )
    return np.asarray(array)


def check_numeric(name: str, dtype: np.dtype) -> None:
    """Refuses a type that no device array can have."""
    if not is_numeric(dtype):
        held = "strings" if dtype.kind in "STU" else "Python objects" if dtype.hasobject else None
        raise TypeError(
            f"Field {name!r} holds {held or 'values'} of type {dtype}, which a device cannot hold. "
            "Convert it to numbers, or leave it out."
        )


def _check_depth(name: str, value: Any) -> None:
    """NumPy takes the count of axes from the first items, and would search a cycle for ever."""
    for _ in range(MAX_DEPTH):
        if not (isinstance(value, list | tuple) and value):
            return
        value = value[0]
    raise DataError(f"Field {name!r} is a list that holds itself. Give it plain numbers.")


def _has_masks(rows: list[Any]) -> bool:
    return bool(rows) and isinstance(rows[0], np.ndarray) and any(map(np.ma.is_masked, rows))
