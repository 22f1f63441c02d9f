"""An array in a file, and the steps that turn its stored values into a field's."""

import dataclasses
import functools
import operator
from collections.abc import Collection

import ml_dtypes
import numpy as np

from jaxbatch.columns.column import Column, DecodedColumn, Decoder
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.netcdf import TimeUnits


class RawArray(Column):
    """Values just as they are stored.

    Attributes:
        path: The file, for messages.
        memory: The bytes that loading it takes, or `None` if it is never to be loaded.
    """

    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self.path = path
        self.memory: int | None = self.nbytes if shape else 0

    def prepare(self) -> None:
        """Does once whatever reading single rows needs."""


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """One file's part of a field: a raw array, and the steps that decode its rows.

    Attributes:
        item_dtype: The type of each row's values, if its rows are arrays of different lengths.
        pickled: Whether its values are pickled, and so cannot be read.
        time_units: What its numbers count, if they stand for dates.
        masks: Whether a step masks the values that are missing.
    """

    raw: RawArray
    shape: tuple[int, ...]
    dtype: np.dtype
    steps: tuple[Decoder, ...] = ()
    item_dtype: np.dtype | None = None
    pickled: bool = False
    time_units: TimeUnits | None = None
    masks: bool = False

    @classmethod
    def of(cls, raw: RawArray) -> "StoredArray":
        """Returns the field whose values are those stored."""
        return cls(raw, raw.shape, raw.dtype)

    def then(self, step: Decoder) -> "StoredArray":
        """Returns the field with one more step."""
        none = step(np.empty((0, *self.shape[1:]), self.dtype))
        shape = self.shape and (self.shape[0], *none.shape[1:])
        return dataclasses.replace(self, shape=shape, dtype=none.dtype, steps=(*self.steps, step))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """Turns rows of `raw` into the field's."""
        for step in self.steps:
            rows = step(rows)
        return rows

    def column(self) -> Column:
        """Returns the decoded rows."""
        return DecodedColumn(self.raw, self.decode) if self.steps else self.raw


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
