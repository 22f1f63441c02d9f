"""Turns the types that NumPy stores into fields: columns, text and bfloat16."""

import functools
import operator
from collections.abc import Collection

import ml_dtypes
import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.stored import StoredArray


def columns_of(name: str, array: StoredArray) -> dict[str, StoredArray]:
    """Returns a field for each column of a structured array, and any other array as it is.

    The columns of `table` have names such as `table/x`, or just `x` if `name` is empty.
    """
    if array.dtype.names is None:
        return {name: array}
    columns: dict[str, StoredArray] = {}
    for column in array.dtype.names:
        values = array.then(operator.itemgetter(column))
        columns |= columns_of(f"{name}/{column}" if name else column, values)
    return columns


def restored_dtype(dtype: np.dtype) -> np.dtype:
    """NumPy and h5py save bfloat16 as two bytes of no type, which `jnp.load` takes back so too."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def with_plain_type(array: StoredArray) -> StoredArray:
    """Restores bfloat16, and turns strings and untyped bytes into objects: `str` or `bytes`."""
    if (dtype := restored_dtype(array.dtype)) != array.dtype:
        return array.then(operator.methodcaller("view", dtype))
    if array.dtype.kind in "STU" or array.dtype.type is np.void:
        return array.then(operator.methodcaller("astype", object))
    return array


def as_text(values: np.ndarray) -> np.ndarray:
    """Decodes each of an array's `bytes`. What is not UTF-8 can still be encoded back."""
    decode = functools.partial(bytes.decode, encoding="utf-8", errors="surrogateescape")
    return np.asarray(np.frompyfunc(decode, 1, 1)(values), object)


def is_wanted(name: str, wanted: Collection[str] | None) -> bool:
    """Whether the array with this name, or a part of it, is among the fields that are wanted."""
    return wanted is None or any(f"{field}/".startswith(f"{name}/") for field in wanted)


def with_way_out(error: Exception, path: str, name: str) -> DataError:
    """Returns the error for a member of a file that cannot be read, though the others may be."""
    way_out = f"To do without {name!r}, leave it out with fields=[...]."
    if isinstance(error, DataError):
        return type(error)(f"{error} {way_out}")
    return DataError(f"{name!r} in {path!r} cannot be read: {error}. {way_out}")
