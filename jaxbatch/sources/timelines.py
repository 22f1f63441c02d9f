"""Opens whatever `Windows` is given, as a timeline for each item, file or store."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.chunked import is_chunked, libraries_of
from jaxbatch.formats.arrays.labelled import check_first_axis_is_time, is_dataset
from jaxbatch.formats.arrays.netcdf import differing_units
from jaxbatch.formats.arrays.zarr_arrays import find_stores, lone_array
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import as_array
from jaxbatch.sources.core.protocol import Source
from jaxbatch.sources.custom import as_source
from jaxbatch.sources.table import Table
from jaxbatch.storage.finding import check_not_versioned, find_files
from jaxbatch.storage.listing import relative_names
from jaxbatch.storage.urls import is_url, shown

_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", ".arrow", ".feather")
# How Spark, Dask, pyarrow and Hugging Face name the parts of a table, and Hive its folders.
_PART = re.compile(
    r"([/\\]part[-.]\d+|-\d+-of-\d+|[/\\][0-9a-f]{32}-\d+)[^/\\]*\.(parquet|arrow|csv)$"
    r"|=[^/\\]*[/\\][^/\\]*\.(parquet|arrow|[ct]sv(\.gz)?)$"
)


class Timeline(NamedTuple):
    """Rows in memory, as a dict of arrays, or those of a source. `name` is a path or a number."""

    name: str | int
    data: dict[str, np.ndarray] | BaseSource

    @property
    def size(self) -> int:
        """Its rows."""
        data = self.data
        return len(next(iter(data.values())) if isinstance(data, dict) else data)


def open_timelines(
    given: Any, options: dict[str, Any], grouped: bool, needed: Collection[str] | None
) -> tuple[list[Timeline], list[str]]:
    """Returns a timeline for each item or file, and the `mark` of the files' order.

    `options` are those of `Table` or `Arrays`. If a column says how the rows are `grouped`, the
    parts of one table are one timeline, since a series may be spread over them. If only some fields
    are `needed`, the other variables of a store are not opened.
    """
    items = list(given) if _is_several(given) else [given]
    if not items:
        raise ValueError("series is an empty list. Windows needs at least one series.")
    named: list[tuple[str | int, Any]] = []
    marks: list[str] = []
    stores: set[str] = set()
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            own = find_stores(item, access := options.get("storage_options"))
            files, mark = ([], []) if own else _named_paths(item, access, grouped)
            named += files + [(shown(store), store) for store in own]
            marks += mark
            stores.update(own)
        else:
            named.append((number, item))
    if paths := [name for name, item in named if isinstance(item, str)]:
        arguments.distinct("series", paths)
    shared = options
    if paths and (budget := options.get("cache_bytes")) is not None:
        shared = options | {
            "cache_bytes": arguments.integer("cache_bytes", budget, 0) // len(paths)
        }

    def opened(item: Any, **more: Any) -> dict[str, np.ndarray] | BaseSource:
        if not isinstance(item, str):
            return _open(item, options, needed)
        if item in stores:
            return _open_store(item, shared, needed)
        return _open_file(item, shared | more)

    lines = [Timeline(name, opened(item)) for name, item in named]
    sources = (line.data for line in lines if not isinstance(line.data, dict))
    if unlike := differing_units(one.description.time_units for one in sources):
        if len(paths) < len(named):
            raise ValueError(unlike)
        lines = [Timeline(name, opened(item, dates=True)) for name, item in named]
    return lines, marks


def _is_several(given: Any) -> bool:
    """A list of numbers is one series, and any other list is several."""
    if isinstance(given, list | tuple):
        return not (given and isinstance(given[0], int | float | np.number))
    if isinstance(given, set | frozenset):
        raise TypeError("series is a set, which has no order. Pass a list.")
    one = isinstance(given, str | Mapping | Source) or hasattr(given, "__getitem__")
    return not one and isinstance(given, Iterable)


def _named_paths(
    pattern: Any, storage_options: Any, grouped: bool
) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the name and path of each timeline in a pattern or a folder, and their `mark`."""
    if os.path.isfile(os.path.join(pattern, "dataset_info.json")):  # from `save_to_disk`
        return [(os.fspath(pattern),) * 2], []
    suffixes = Arrays.SUFFIXES + _TABLE_SUFFIXES
    files, given, mark = find_files(pattern, storage_options, suffixes=suffixes, by_number=True)
    if len(files) > 1:
        check_not_versioned(str(pattern), files)
    shared = len(relative_names(files)[0])
    if grouped and len(files) > 1 and all(_PART.search(file.path, shared) for file in files):
        return [(shown(str(pattern)), str(pattern))], []
    if len(files) == 1 and is_url(given[0]):
        return [(files[0].path, given[0])], []  # as it was given, with its signature if it has one
    return [(file.path, file.path) for file in files], mark


def _open_file(path: str, options: dict[str, Any]) -> BaseSource:
    plain = (path.partition("?")[0] if is_url(path) else path).lower()
    if not plain.endswith(Arrays.SUFFIXES):
        return Table(path, **options)
    if plain.endswith(".npy") and "fields" not in options:  # It holds a bare array.
        unloaded: dict[str, Any] = options | {"cache_bytes": 0}
        (name,) = Arrays(path, **unloaded)[0]
        options = options | {"fields": {"features": name}}
    return Arrays(path, **options)


def _open_store(path: str, options: dict[str, Any], needed: Collection[str] | None) -> BaseSource:
    if "fields" not in options and (name := lone_array(path, options.get("storage_options"))):
        return Arrays(path, **options, fields={"features": name})
    return Arrays(path, **_with_fields(options, needed))


def _with_fields(options: dict[str, Any], needed: Collection[str] | None) -> dict[str, Any]:
    return options if needed is None else {"fields": list(needed)} | options


def _open(
    item: Any, options: dict[str, Any], needed: Collection[str] | None
) -> dict[str, np.ndarray] | BaseSource:
    if is_dataset(item):
        return Arrays(item, **_with_fields(options, needed))
    if "xarray" in libraries_of(item) and hasattr(type(item), "to_dataset"):
        dataset = item.to_dataset(name="features")
        return Arrays(dataset, **_with_fields(options, needed or ["features"]))
    if is_chunked(item):
        return Arrays({"features": item}, **options)
    if "zarr" in libraries_of(item):
        return Arrays(item, **options)  # which says how to pass a group
    if isinstance(item, Source) and not isinstance(item, Mapping):
        if options:
            raise ValueError(f"Give {arguments.listed(options)} to the source, not to Windows.")
        return as_source(item)
    item = _with_dates_of_index(item)
    if hasattr(item, "columns") or hasattr(item, "column_names"):
        return Table(item, **options)
    fields = item if isinstance(item, Mapping) else {"features": item}
    for name, value in fields.items():
        check_first_axis_is_time(name, value)
    if options or (any(map(_is_lazy, fields.values())) and not hasattr(item, "to_numpy")):
        if needed is not None and "fields" not in options and set(needed) <= fields.keys():
            # Those with a single value for each step stay, since they may be the dates.
            fields = {n: a for n, a in fields.items() if n in needed or not _is_lazy_grid(a)}
        return Arrays(fields, **options)
    arrays = {name: as_array(name, value) for name, value in fields.items()}
    if len(sizes := {array.shape[:1] for array in arrays.values()}) != 1 or () in sizes:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise DataError(
            f"The arrays of a series must share their first axis, which is time, but their shapes "
            f"are {shapes}. For several series, pass a list of them."
        )
    return arrays


def _is_lazy(value: Any) -> bool:
    """Says whether a value, such as an open HDF5 data set, is not to be read whole."""
    return hasattr(value, "chunks") or hasattr(value, "keys") or is_chunked(value)


def _is_lazy_grid(value: Any) -> bool:
    return _is_lazy(value) and len(getattr(value, "shape", ())) > 1


def _with_dates_of_index(item: Any) -> Any:
    """Makes columns of a pandas index that holds dates, since they set the order."""
    if not hasattr(item, "reset_index"):
        return item
    if hasattr(item.index, "to_timestamp") and not item.index.is_monotonic_increasing:  # periods
        item = item.to_timestamp()
    levels = getattr(item.index, "levels", [item.index])
    if not any(level.dtype.kind == "M" for level in levels):
        return item
    frame = item if hasattr(item, "columns") else item.to_frame("features")
    return frame if set(frame.index.names) & set(frame.columns) else frame.reset_index()
