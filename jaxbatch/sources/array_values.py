"""Turns a dict's values into fields of `Arrays`, without copying or loading them.

Arrays that lie in a file go to worker processes as references to it.
"""

import contextlib
import mmap
import os
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from jaxbatch.columns.column import gather
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import hdf5
from jaxbatch.formats.arrays.chunked import ChunkedArray, Origin, is_chunked
from jaxbatch.formats.arrays.hdf5_dataset import Hdf5Array, fill_by_slices, shape_of
from jaxbatch.formats.arrays.hdf5_fields import fields_of
from jaxbatch.formats.arrays.stored import RawArray, StoredArray, columns_of, with_plain_type
from jaxbatch.offsets import Numbers
from jaxbatch.sources.core.checks import as_array, spread
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.stored_file import StoredFile


def given_fields(
    name: str, value: Any, cache: Cache, origin: Origin | None = None, axis: int = 0
) -> dict[str, StoredArray]:
    """Returns the field that a value stands for, or a field for each of its columns.

    `origin` and `axis` say where a variable of a store lies, and which axis counts its rows.
    """
    if isinstance(value, h5py.Dataset):
        stored = _by_reference(value, cache) if value.file.mode == "r" else None
        return fields_of(
            name, StoredArray.of(_OpenDataset(value, cache) if stored is None else stored)
        )
    if is_chunked(value):
        raw: RawArray = ChunkedArray(name, value, cache, origin, axis)
    else:
        raw = _unchunked(name, np.moveaxis(np.asarray(value), axis, 0) if axis else value)
    columns = columns_of(name, StoredArray.of(raw))
    return {name: with_plain_type(column) for name, column in columns.items()}


def _unchunked(name: str, value: Any) -> RawArray:
    array = as_array(name, value)
    first = array.flat[0] if array.dtype == object and array.size else None
    if not (array.ndim or first is None or isinstance(first, str | bytes | os.PathLike)):
        raise TypeError(f"Field {name!r} is a {type(first).__name__}. Convert it to an array.")
    if isinstance(first, np.ndarray):
        raise ValueError(
            f"Field {name!r} is not one array, but holds arrays. Stack them, or use jb.Sequences "
            "if their lengths differ."
        )
    mapped = _mapped(array)
    return _InMemory(array) if mapped is None else mapped


class _InMemory(RawArray):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__("", array.shape, array.dtype)
        self.array, self.memory = array, None

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        return gather(self.array, rows, out)


class _MapReference(_InMemory):
    """A view of a file's bytes, which are mapped at the first read."""

    def __init__(self, file: StoredFile, offset: int, like: np.ndarray) -> None:
        RawArray.__init__(self, file.path, like.shape, like.dtype)
        self.file, self._offset, self._strides, self.memory = file, offset, like.strides, None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        self.file.check()  # first too, since touching a map past the file's end kills the process
        if not hasattr(self, "array"):
            self.array = self.view()
        values = gather(self.array, rows, out)
        self.file.check()
        return values

    def view(self) -> np.ndarray:
        whole = np.memmap(self.path, mode="r")
        return np.ndarray(self.shape, self.dtype, whole, self._offset, self._strides)


class _MemoryMap(_InMemory):
    """The user's own map, which stays valid if its file is removed."""

    def __init__(self, array: np.ndarray, file: StoredFile, offset: int, writable: bool) -> None:
        super().__init__(array)
        self._file, self._offset, self._writable = file, offset, writable

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if not os.path.exists(self._file.path):
            return _InMemory, (self.array,)
        # The user may have written through the map since.
        file = find_file(self._file.path) if self._writable else self._file
        return _same, (_MapReference(file, self._offset, self.array),)

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        self._check()
        values = gather(self.array, rows, out)
        self._check()
        return values

    def _check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.getsize(self._file.path) < self._file.size or not self._writable:
                self._file.check()


class _OpenDataset(RawArray):
    """Read through the user's handle, since the file is open to write or has no path."""

    def __init__(self, dataset: h5py.Dataset, cache: Cache) -> None:
        super().__init__(dataset.file.filename, shape_of(dataset), dataset.dtype.base)
        self._dataset, self._cache, self.memory = dataset, cache, None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        self._dataset.file.flush()
        stored = _by_reference(self._dataset, self._cache)
        return _same, (_InMemory(self._dataset[()]) if stored is None else stored,)

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        out = self.empty(counts.sum(), out)
        fill_by_slices(self._dataset, starts, counts, out)
        return out


def _by_reference(dataset: h5py.Dataset, cache: Cache) -> Hdf5Array | None:
    """Returns `None` unless opening the dataset's file by its name leads to the same dataset."""
    try:
        file = find_file(os.path.abspath(dataset.file.filename))
        with hdf5.opened(file) as again:
            if again[dataset.name] != dataset:
                return None
    except DataError:
        return None
    return Hdf5Array(file, dataset.name, dataset, cache, being_written=dataset.file.mode != "r")


def _mapped(array: np.ndarray) -> _MemoryMap | None:
    """Returns `None` unless the array is a view of a file that still holds its values."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_map = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    if not (is_map and root.filename and root.mode != "c" and array.ndim and array.size):
        return None
    offset, rows = root.offset + array.ctypes.data - root.ctypes.data, spread(len(array), 3)
    try:
        file = find_file(root.filename)
        there = _MapReference(file, offset, array).view()
    except (OSError, TypeError, ValueError):
        return None
    same = there[rows].tobytes() == array[rows].tobytes()
    return _MemoryMap(array, file, offset, root.mode != "r") if same else None


def _same(array: RawArray) -> RawArray:
    return array
