"""Finds the fields of `Arrays` in a dict or in files, and chooses among them.

A dict's arrays that lie in a file go to worker processes as references to it.
"""

import collections
import contextlib
import dataclasses
import functools
import mmap
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import gather
from jaxbatch.columns.ragged import format_shape
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import hdf5
from jaxbatch.formats.arrays.array_files import open_arrays
from jaxbatch.formats.arrays.hdf5_dataset import Hdf5Array, fill_by_slices, shape_of
from jaxbatch.formats.arrays.hdf5_fields import fields_of
from jaxbatch.formats.arrays.netcdf import are_alike
from jaxbatch.formats.arrays.npy import NpyArray
from jaxbatch.formats.arrays.stored import (
    RawArray,
    StoredArray,
    columns_of,
    is_wanted,
    with_plain_type,
)
from jaxbatch.offsets import Numbers
from jaxbatch.sources.core.checks import as_array, spread
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import MAX_THREADS, thread_map

Names = Mapping[str, str] | None  # each field's name in the data, or None to take them all
Parts = dict[str, list[StoredArray]]  # what each file holds of each field


def chosen_names(fields: Sequence[str] | Mapping[str, str] | None) -> Names:
    """Checks the argument `fields`."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        fields = {name: name for name in arguments.distinct("fields", fields)}
    arguments.distinct("fields", fields.values())
    return {_name(new): _name(old) for new, old in fields.items()}


def dict_fields(data: Mapping[Any, Any], names: Names, cache: Cache) -> Parts:
    """Returns the fields of a dict. What `names` leaves out is not looked at."""
    found: dict[str, StoredArray] = {}
    keys = {key: _name(key) for key in data if names is None or isinstance(key, str | bytes)}
    for key, name in keys.items():
        if is_wanted(name, names and names.values()):
            fields = given_fields(name, data[key], cache)
            if twice := fields.keys() & found.keys():
                raise ValueError(f"Two fields are named {twice.pop()!r}. Rename one.")
            found |= fields
    chosen = _choose(found, names, keys.values())
    _check_rows({name: array.shape[0] for name, array in chosen.items()})
    return {name: [array] for name, array in chosen.items()}


def file_fields(files: Sequence[StoredFile], names: Names, cache: Cache, dates: bool) -> Parts:
    """Returns the fields of some files, each with the rows of one file after those of another."""
    open_one = functools.partial(open_arrays, wanted=names and names.values(), cache=cache)
    opened = thread_map(open_one, files, MAX_THREADS if any(f.is_remote for f in files) else 1)
    chosen = []
    for at, arrays in enumerate(_npy_sets(opened, names) or opened):
        paths = dict.fromkeys(array.raw.path for array in arrays.values()) or [files[at].path]
        try:
            chosen.append(_choose(arrays, names))
            _check_rows({name: array.shape[0] for name, array in chosen[-1].items()})
            if odd := chosen[-1].keys() ^ chosen[0].keys():
                raise ValueError(
                    f"Only one of this and {files[0].path!r} has {arguments.listed(sorted(odd))}. "
                    "Choose fields that all files have with fields=[...]."
                )
        except (TypeError, ValueError) as error:
            raise DataError(f"In {arguments.listed(paths, 3)}: {error}") from None
    if not any(array.shape[0] for arrays in chosen for array in arrays.values()):
        raise DataError(f"There are no rows in {arguments.listed(file.path for file in files)}.")
    parts = {name: [arrays[name] for arrays in chosen] for name in chosen[0]}
    return {name: _alike(name, _with_dates(name, own, dates)) for name, own in parts.items()}


def _alike(name: str, parts: list[StoredArray]) -> list[StoredArray]:
    """Returns the parts that have rows, if they differ in nothing but the width of their types."""

    def row_type(part: StoredArray) -> tuple[object, ...]:
        dtype = part.dtype if part.item_dtype is None else part.item_dtype
        kind = dtype.name if dtype.kind == "V" else dtype.kind
        return part.shape[1:], part.item_dtype is None, kind

    def described(part: StoredArray) -> str:
        dtype = part.dtype if part.item_dtype is None else part.item_dtype
        shape = part.shape[1:] if part.item_dtype is None else (None,)
        return f"{dtype} {format_shape(shape)} in {part.raw.path!r}"

    first, *others = [part for part in parts if part.shape[0]]
    for part in others:
        if row_type(part) != row_type(first):
            raise DataError(
                f"{name!r} has rows of {described(first)}, but of {described(part)}. Save them "
                "alike, or leave one out."
            )
    return [first, *others]


def _with_dates(name: str, parts: list[StoredArray], always: bool) -> list[StoredArray]:
    """Turns times into dates if they count from different ones, so that files can be compared."""
    units = [*{part.time_units for part in parts if part.time_units}]
    if not units or (not always and all(are_alike(units[0], other) for other in units)):
        return parts
    dated = []
    for part in parts:
        try:
            if part.time_units is None:
                raise ValueError("it has no units")
            dated.append(
                dataclasses.replace(part.then(part.time_units), time_units=None, masks=False)
            )
        except ValueError as error:
            raise DataError(
                f"{name!r} in {part.raw.path!r} cannot be read as dates ({error}). Save it in days "
                "or hours since a date, or leave it out with fields=[...]."
            ) from error
    return dated


def _name(key: Any) -> str:
    if isinstance(key, bytes):  # as a pickle from Python 2 gives them
        return key.decode(errors="surrogateescape")
    if not isinstance(key, str):
        raise TypeError(f"A field's name must be a str, but one is {key!r}.")
    return key


def _choose(
    found: Mapping[str, StoredArray], names: Names, others: Collection[str] = ()
) -> dict[str, StoredArray]:
    if names is None:  # A lone string, such as a title, is about all the rows.
        names = {name: name for name, a in found.items() if a.shape or is_numeric(a.dtype)}
        names = names or {name: name for name in found}
    if not names:
        raise ValueError("There are no arrays. A source needs at least one.")
    known = [*found, *(other for other in others if not is_wanted(other, found))]
    chosen = {new: found[arguments.choice("field", old, known)] for new, old in names.items()}
    for name, array in chosen.items():
        if array.pickled:
            raise TypeError(
                f"Field {name!r} holds Python objects, which are pickled and so never loaded. Save "
                "it as numbers or with astype(str), or leave it out with fields=[...]."
            )
        if not array.shape:
            raise ValueError(
                f"Field {name!r} is a single value, not one for each row. "
                "Leave it out with fields=[...]."
            )
    return chosen


def _check_rows(counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        raise ValueError(
            f"All fields must have the same number of rows, but {lengths}. "
            "Make them the same length, or choose among them with fields=[...]."
        )


def _npy_sets(
    opened: Sequence[Mapping[str, StoredArray]], names: Names
) -> list[dict[str, StoredArray]] | None:
    """Puts `.npy` files side by side, as `x_0.npy` and `y_0.npy`, and then `x_1.npy` and `y_1.npy`.

    Returns `None` if any file is of another kind, and so has names of its own.
    """
    families = collections.defaultdict(list)  # of the files whose names differ only in numbers
    for arrays in opened:
        raws = [array.raw for array in arrays.values()]
        if not raws or type(raws[0]) is not NpyArray or raws[0].dtype.names:
            return None
        ((name, array),) = arrays.items()
        families[tuple(re.split(r"\d+", name))].append((name, array))
    series, numbers = {}, {}
    for family in families.values():
        words = list(zip(*(re.split(r"(\d+)", name) for name, _ in family), strict=True))
        varying = [word for word in words if len(set(word)) > 1]
        field = "".join(word[0] for word in words if word not in varying)
        field = (field.strip("_-. ") or "features") if varying else field
        if field in series:
            raise DataError(f"Two kinds of .npy file make the field {field!r}. Rename one kind.")
        series[field], numbers[field] = [array for _, array in family], varying
    if names is not None and set(names.values()) <= series.keys():
        series = {field: series[field] for field in names.values()}
    first, *others = series
    for other in others:
        if len(series[other]) != len(series[first]) or numbers[other] != numbers[first]:
            raise DataError(
                f"The .npy files of {first!r} ({len(series[first]):,} of them) and of {other!r} "
                f"({len(series[other]):,}) are not numbered alike, so their rows cannot be paired. "
                "Restore or rename the odd files, or choose with fields=[...]."
            )
    return [dict(zip(series, arrays, strict=True)) for arrays in zip(*series.values(), strict=True)]


def given_fields(name: str, value: Any, cache: Cache) -> dict[str, StoredArray]:
    """Returns the field that a dict's value stands for, or a field for each of its columns."""
    if isinstance(value, h5py.Dataset):
        stored = _by_reference(value, cache) if value.file.mode == "r" else None
        return fields_of(
            name, StoredArray.of(_OpenDataset(value, cache) if stored is None else stored)
        )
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
    columns = columns_of(name, StoredArray.of(_InMemory(array) if mapped is None else mapped))
    return {name: with_plain_type(column) for name, column in columns.items()}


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
