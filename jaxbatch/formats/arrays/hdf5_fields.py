"""Finds the fields of an HDF5 file, which may be netCDF's or MATLAB's."""

import collections
import dataclasses
from collections.abc import Collection, Iterator

import h5py

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays import hdf5, matlab, netcdf
from jaxbatch.formats.arrays.hdf5 import member_of
from jaxbatch.formats.arrays.hdf5_dataset import Hdf5Array
from jaxbatch.formats.arrays.netcdf import time_units_of
from jaxbatch.formats.arrays.stored import (
    StoredArray,
    as_text,
    columns_of,
    is_wanted,
    with_plain_type,
    with_way_out,
)
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile, unchanged

_MOST_NAMES = 100  # of one group. Groups that link to each other have billions


def open_hdf5(
    file: StoredFile, wanted: Collection[str] | None, cache: Cache
) -> dict[str, StoredArray]:
    """Returns the file's fields, with names such as `"train/x"` for those in groups.

    One that cannot be read is an error if it is `wanted`.
    """
    arrays: dict[str, StoredArray] = {}
    with unchanged([file]), hdf5.opened(file, cache) as root:
        for name, item in _members(file, wanted, collections.Counter(), [root]):
            try:
                arrays |= _open_member(file, name, item, cache)
            except hdf5.ERRORS as error:
                outage = isinstance(error, SourceError) and file.is_remote
                if outage or is_wanted(name, wanted):
                    raise with_way_out(error, file.path, name) from error
    return arrays


def fields_of(name: str, array: StoredArray) -> dict[str, StoredArray]:
    """Gives a compound dataset a field for each column, and h5py's own types their meaning."""
    fields = {}
    for field, column in columns_of(name, array).items():
        item = h5py.check_vlen_dtype(column.dtype)
        if h5py.check_string_dtype(column.dtype):
            fields[field] = column.then(as_text)
        elif item is not None and not item.isnative:  # h5py would give their bytes unswapped
            raise _odd(array.raw.path, field, "made of sequences in another machine's byte order")
        elif item is not None and item.kind in "biufc" and len(column.shape) <= 1:
            fields[field] = dataclasses.replace(column, item_dtype=item)
        elif column.dtype.hasobject:
            raise _odd(array.raw.path, field, "made of references or nested sequences")
        else:
            fields[field] = with_plain_type(column)
    return fields


def _members(
    file: StoredFile,
    wanted: Collection[str] | None,
    visits: collections.Counter[tuple[str, int]],
    groups: list[h5py.Group],
    prefix: str = "",
) -> Iterator[tuple[str, h5py.HLObject | DataError]]:
    """Walks the last of `groups`. Unlike `visititems`, this follows soft and external links.

    If only some fields are `wanted`, a group is walked again only on the way to one of them.
    """
    for key in groups[-1]:
        name = f"{prefix}{key}"
        if name in matlab.PRIVATE_GROUPS:
            continue
        if isinstance(key, bytes):  # as h5py gives a name that it cannot decode
            yield name, DataError(f"The name {key!r} in {file.path!r} is not UTF-8. Rename it.")
            continue
        try:
            item = member_of(file, groups[-1], key)
        except DataError as error:
            yield name, error
            continue
        if item is None:
            message = f"{name!r} in {file.path!r} is a link that leads nowhere. Restore its target."
            yield name, DataError(message)
        elif oddity := matlab.oddity(item):
            yield name, _odd(file.path, name, oddity)
        elif isinstance(item, h5py.Dataset):
            yield name, item
        elif isinstance(item, h5py.Group) and item not in groups:
            visits[place := (item.file.filename, h5py.h5o.get_info(item.id).addr)] += 1
            if wanted is None and visits[place] > _MOST_NAMES:
                fault = f"is a group that links give more than {_MOST_NAMES} names"
                yield name, DataError(f"{name!r} in {file.path!r} {fault}.")
            elif visits[place] == 1 or is_wanted(name, wanted):
                yield from _members(file, wanted, visits, [*groups, item], f"{name}/")


def _open_member(
    file: StoredFile, name: str, dataset: h5py.Dataset | DataError, cache: Cache
) -> dict[str, StoredArray]:
    if isinstance(dataset, DataError):
        raise dataset
    field = netcdf.variable_name(name, dataset)
    if field is None:
        return {}
    from_matlab = matlab.is_variable(dataset)
    array = StoredArray.of(Hdf5Array(file, name, dataset, cache, transposed=from_matlab))
    if array.dtype.kind in "iuf":
        array = dataclasses.replace(array, time_units=time_units_of(dataset.attrs))
    step = matlab.decoder(dataset) if from_matlab else netcdf.unpacking(dataset)
    if step is None:
        return fields_of(field, array)
    array = dataclasses.replace(array.then(step), masks=not from_matlab)
    lone = from_matlab and matlab.is_one_string(dataset)
    return {field: dataclasses.replace(array, shape=()) if lone else array}


def _odd(path: str, name: str, what: str) -> DataError:
    return DataError(f"{name!r} in {path!r} is {what}. Save it as a plain array.")
