"""Turns records, which come one at a time, into fields."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import DataError
from jaxbatch.sources.core.checks import MAX_DEPTH, as_array
from jaxbatch.sources.core.lengths import Axis, choose_axes
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.storage.buffers import aligned_empty

Record = dict[str, Any]  # a flat one

# Most values have one of these exact types, which a set finds sooner than any other check.
_NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
SCALARS = _NUMBERS | {str, bytes, type(None)}
_LEAVES = SCALARS | {np.ndarray, list}


def stack(records: Iterable[Record], request: Request, time_axes: Mapping[str, int]) -> Fields:
    """Copies each record before the next is made, in case both lie in one buffer."""
    rows, columns = request.rows, dict[str, Any]()
    for at, record in enumerate(records):
        wanted = {}
        for name, value in record.items():
            if (array := numbers_of(name, value)) is not None or request.wants(name):
                wanted[name] = array
        if at and columns.keys() != wanted.keys():
            raise DataError(
                f"Record {rows[at]} has the fields {arguments.listed(wanted)}, but record "
                f"{rows[0]} has {arguments.listed(columns)}. Give all records the same."
            )
        for name, array in wanted.items():
            if name not in time_axes:
                columns[name] = _put(columns.get(name), at, array, record[name], name, request)
            elif array is None:
                raise DataError(f"Record {rows[at]} has {record[name]!r:.80} as {name!r}.")
            else:
                columns.setdefault(name, []).append(array.copy())
    return {
        name: Ragged.of(name, column, time_axes[name], rows) if name in time_axes else column
        for name, column in columns.items()
    }


def numbers_of(name: str, value: Any) -> np.ndarray | None:
    """Returns a value as a numeric array, or `None` if it belongs in a host field."""
    if type(value) is np.ndarray or type(value) in _NUMBERS:
        array = np.asarray(value)
    elif value is None or isinstance(value, str | bytes):
        return None
    else:
        array = as_array(name, value)
    return array if array.dtype.type in _NUMBERS or is_numeric(array.dtype) else None


def time_axes_of(records: list[Record], axis: Axis, sizes: Any) -> dict[str, int]:
    """Finds the variable-length fields. `sizes` is the lengths or the width, perhaps by field."""
    arrays = ((name, numbers_of(name, value)) for r in records for name, value in r.items())
    ranks = {name: array.ndim for name, array in arrays if array is not None}
    if isinstance(sizes, Mapping):
        ranks = {arguments.choice("numeric field", name, ranks): ranks[name] for name in sizes}
    return choose_axes(axis, ranks)


def flatten(value: Any, path: tuple[str, ...] = ()) -> Record:
    """Returns the leaves of nested dicts, named tuples and dataclasses, as `outer/inner`."""
    parts = named_parts(value)
    if parts is None:
        return {"/".join(path): value}
    if len(path) == MAX_DEPTH:
        raise DataError(
            f"Field '{'/'.join(path[:4])}/...' never ends, since the record holds itself. Leave "
            "out the part that leads back to it."
        )
    leaves = {}
    for name, part in parts.items():
        if type(name) is not str:
            name = name.decode() if type(name) is bytes else str(name)
        if path or type(part) not in _LEAVES:
            leaves.update(flatten(part, (*path, name)))
        else:
            leaves[name] = part
    return leaves


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of `value` by name, if they have names."""
    if type(value) is dict:
        return value
    if isinstance(value, np.ndarray | int | float):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _put(
    column: Any, at: int, array: np.ndarray | None, value: Any, name: str, request: Request
) -> np.ndarray:
    """Writes a record's value into its column, which is made or widened as needed."""
    size = len(request.rows)
    if array is None or (column is not None and column.dtype == object):
        if column is None or column.dtype != object:
            earlier, column = column, np.empty(size, object)
            for place in range(at):
                column[place] = earlier[place]
        column[at] = value
        return column
    if column is None:
        column = aligned_empty((size, *array.shape), array.dtype)
    elif array.shape != column.shape[1:]:
        raise DataError(
            f"Record {request.rows[at]} has shape {array.shape} in {name!r}, but record "
            f"{request.rows[0]} has {column.shape[1:]}. Give all records the same shape, or pass "
            f"lengths={{{name!r}: ...}} to pad them."
        )
    elif array.dtype != column.dtype and (wide := np.result_type(array, column)) != column.dtype:
        earlier, column = column, aligned_empty(column.shape, wide)
        column[:at] = earlier[:at]
    column[at] = array
    return column
