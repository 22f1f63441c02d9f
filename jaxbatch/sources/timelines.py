"""Opens whatever `Windows` is given, as rows that follow one another in time."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import joined
from jaxbatch.errors import DataError
from jaxbatch.formats.time_units import differing_units
from jaxbatch.sources.access import as_array, spread
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.coercion import as_source
from jaxbatch.sources.probing import probe
from jaxbatch.sources.protocol import Fields, Source
from jaxbatch.sources.table import Table
from jaxbatch.storage.finding import check_not_versioned, find_files
from jaxbatch.storage.listing import relative_names
from jaxbatch.storage.urls import is_url, shown

Field = tuple[tuple[int, ...], np.dtype]  # a step's shape and type

_SAMPLED_ROWS = 5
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
    given: Any, options: dict[str, Any], grouped: bool
) -> tuple[list[Timeline], list[str]]:
    """Returns a timeline for each item or file, and the `mark` of the files' order.

    `options` are those of `Table` or `Arrays`. If a column says how the rows are `grouped`, the
    parts of one table are one timeline, since a series may be spread over them.
    """
    items = list(given) if _is_several(given) else [given]
    if not items:
        raise ValueError("series is an empty list. Windows needs at least one series.")
    named: list[tuple[str | int, Any]] = []
    marks: list[str] = []
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            files, mark = _named_paths(item, options.get("storage_options"), grouped)
            named += files
            marks += mark
        else:
            named.append((number, item))
    if paths := [name for name, item in named if isinstance(item, str)]:
        arguments.distinct("series", paths)
    shared = options
    if paths and (budget := options.get("cache_bytes")) is not None:
        shared = options | {
            "cache_bytes": arguments.integer("cache_bytes", budget, 0) // len(paths)
        }
    lines = [
        Timeline(name, _open_file(item, shared) if isinstance(item, str) else _open(item, options))
        for name, item in named
    ]
    sources = (line.data for line in lines if not isinstance(line.data, dict))
    if unlike := differing_units(one.description.time_units for one in sources):
        if len(paths) < len(named):
            raise ValueError(unlike)
        lines = [Timeline(name, _open_file(item, shared | {"dates": True})) for name, item in named]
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


def _open(item: Any, options: dict[str, Any]) -> dict[str, np.ndarray] | BaseSource:
    if isinstance(item, Source) and not isinstance(item, Mapping):
        if options:
            raise ValueError(f"Give {arguments.listed(options)} to the source, not to Windows.")
        return as_source(item)
    item = _with_dates_of_index(item)
    if hasattr(item, "columns") or hasattr(item, "column_names"):
        return Table(item, **options)
    fields = item if isinstance(item, Mapping) else {"features": item}
    # Such as an open HDF5 data set, which is not to be read whole.
    lazy = any(hasattr(value, "chunks") or hasattr(value, "keys") for value in fields.values())
    if options or (lazy and not hasattr(item, "to_numpy")):
        return Arrays(fields, **options)
    arrays = {name: as_array(name, value) for name, value in fields.items()}
    if len(sizes := {array.shape[:1] for array in arrays.values()}) != 1 or () in sizes:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise DataError(
            f"The arrays of a series must share their first axis, which is time, but their shapes "
            f"are {shapes}. For several series, pass a list of them."
        )
    return arrays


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


def shared_fields(lines: list[Timeline]) -> tuple[list[Fields], dict[str, Field]]:
    """Returns a few rows of each timeline, and their fields. The numeric ones must agree."""
    samples = [_sample(line) for line in lines]
    # An empty list says nothing of the type or of the other axes.
    told = [pair for pair in zip(lines, samples, strict=True) if pair[0].size]
    if not told:
        raise DataError("The series have no steps. A source needs at least one row.")
    # A column of codes is text only in the files where some have leading zeros.
    firsts = ((n, a[0]) for _, row in told for n, a in row.items())
    codes = {name for name, value in firsts if isinstance(value, str) and value.isdecimal()}
    shapes = [
        {n: a.shape[1:] for n, a in row.items() if is_numeric(a.dtype) and n not in codes}
        for _, row in told
    ]
    for (line, _), own in zip(told, shapes, strict=True):
        if own != shapes[0]:
            raise DataError(
                f"A step of series {line.name!r} has the numbers {own}, but one of "
                f"{told[0][0].name!r} has {shapes[0]}. Make them agree, with time as the first "
                "axis, or choose among them with fields=[...]."
            )
    fields = {}
    for name, first in told[0][1].items():
        if all(name in row and row[name].shape[1:] == first.shape[1:] for _, row in told):
            dtypes = {row[name].dtype for _, row in told}
            alike = name in shapes[0] or len({dtype.kind for dtype in dtypes}) == 1
            fields[name] = first.shape[1:], np.result_type(*dtypes) if alike else np.dtype(object)
    return samples, fields


def _sample(line: Timeline) -> Fields:
    """Returns a few rows, in types that hold them all."""
    if isinstance(line.data, dict):
        return {name: array[spread(line.size, _SAMPLED_ROWS)] for name, array in line.data.items()}
    if axes := line.data.description.time_axes:
        raise ValueError(
            f"The rows of series {line.name!r} differ in length in {arguments.listed(axes)}, but "
            "each row must be one step. Pass a list of the series, or choose with fields=[...]."
        )
    found = probe(line.data)
    sample = joined(found.rows)
    return {name: a.astype(found.dtypes.get(name, a.dtype)) for name, a in sample.items()}
