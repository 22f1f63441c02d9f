"""Opens whatever `Windows` is given, finds the series in it, and puts each in order of time."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import joined
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.netcdf import differing_units
from jaxbatch.formats.tables.text_dates import looks_like_date, parse_dates
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import as_array, spread
from jaxbatch.sources.core.probing import Scan, probe, runs_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows, Source
from jaxbatch.sources.core.runs import check_key_shape, column_runs
from jaxbatch.sources.custom import as_source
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

AUTO = "auto"
_REWRITE = "Write them as 2024-01-31, or pass time=None to take the rows as they are stored."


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


class Arrangement(NamedTuple):
    """A timeline's series, one after another.

    Attributes:
        keys: Each one's value of `by`, or `None` if the timeline is one series.
        sizes: Each one's rows.
        order: The timeline's row at each place, or `None` if they are stored in that order.
    """

    keys: list[Any] | None
    sizes: Int64[np.ndarray, " series"]
    order: Rows | None


def arrange(line: Timeline, sample: Fields, by: str | None, time: str | None) -> Arrangement:
    """Groups rows by the field `by`, and orders them by `time`. `sample` has a few rows."""
    field = _first_dates(sample, by) if time == AUTO else time
    if by is None and field is None:
        return Arrangement(None, np.array([line.size]), None)
    keys, groups = None, np.zeros(line.size, np.int64)
    if by is not None:
        arguments.choice("field in by", by, sample)
        data = line.data
        runs = column_runs(by, data[by]) if isinstance(data, dict) else runs_of(data, by)
        runs, values = runs.numbered()
        keys, groups = values.tolist(), np.repeat(runs.values, runs.counts)
    order = np.argsort(groups, kind="stable")
    if field is not None:
        check_key_shape(field, sample[arguments.choice("field in time", field, sample)].shape[1:])
        times = _times(line, field)
        if time == AUTO:
            _check_ordered(line.name, field, times[order], groups[order], order)
        order = _by_time(times, groups, order)
    in_place = np.array_equal(order, np.arange(line.size))
    return Arrangement(keys, np.bincount(groups), None if in_place else order)


def _first_dates(sample: Fields, by: str | None) -> str | None:
    """Returns the first field of dates. Months, and text that cannot be read, come last."""
    fields = [name for name, values in sample.items() if name != by and _holds_dates(values)]
    for name in fields:
        if not isinstance(first := sample[name][0], str):
            return name
        with contextlib.suppress(ValueError):
            parse_dates([first])
            if len(re.findall(r"\d+|[^\W\d]+", first)) > 2:
                return name
    return next(iter(fields), None)


def _holds_dates(values: np.ndarray) -> bool:
    """Most of the cells decide, so that an empty or odd one is blamed."""
    if values.ndim != 1 or values.dtype.kind not in "OUT":
        return values.ndim == 1 and values.dtype.kind == "M" and len(values) > 0
    marks = [
        looks_like_date(value) if isinstance(value, str) else hasattr(value, "timetuple")
        for value in values
        if not isinstance(value, float | None) and not (isinstance(value, str) and not value)
    ]
    return 2 * sum(marks) >= len(marks) > 0


def _times(line: Timeline, field: str) -> np.ndarray:
    if isinstance(line.data, dict):
        times = line.data[field].reshape(-1)
    else:
        scan, parts = Scan(range(line.size)), []
        for rows in scan:
            scan.note(fields := fetch_rows(line.data, Request.of(rows, [field])))
            parts.append(fields[field].reshape(-1))
        times = np.concatenate(parts)
    absent = (times != times) | (
        np.equal(times, np.array(None)) if times.dtype == object else False
    )
    if absent.any():
        raise DataError(
            f"Row {absent.argmax()} of series {line.name!r} has no {field!r}. Fill it in, or pass "
            "time=None to take the rows as they are stored."
        )
    if not len(times) or not isinstance(times[0], str):
        return times
    try:
        return parse_dates(times.tolist())
    except ValueError as error:
        raise DataError(
            f"In series {line.name!r}, {field!r} holds text such as {str(times[0])!r:.80}, but "
            f"{error}. {_REWRITE}"
        ) from None


def _by_time(times: np.ndarray, groups: Rows, order: Rows) -> Rows:
    """Sorts within each series. Rows of one time keep their order, or reverse it with the rest."""
    rises, falls = _steps(times[order], groups[order])
    if not falls.any():
        return order
    order = order if rises.any() else order[::-1]
    order = order[np.argsort(times[order], kind="stable")]
    return order[np.argsort(groups[order], kind="stable")]


def _steps(times: np.ndarray, groups: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Marks the rows after which time rises, and those after which it falls, within a series."""
    within = groups[1:] == groups[:-1]
    return within & (times[1:] > times[:-1]), within & (times[1:] < times[:-1])


def _check_ordered(
    name: str | int, field: str, times: np.ndarray, groups: Rows, rows: Rows
) -> None:
    """Refuses dates that look like several series in one table, or like rows out of order."""
    rises, falls = _steps(times, groups)
    within = groups[1:] == groups[:-1]
    if len(both := np.intersect1d(groups[1:][rises], groups[1:][falls])):
        own = groups[1:] == both[0]
        at = int(min(rises & own, falls & own, key=np.count_nonzero).argmax())
    elif (repeats := within & ~rises & ~falls).any() and 2 * repeats.sum() >= within.sum():
        at = int(repeats.argmax())
    else:
        return
    raise DataError(
        f"In series {name!r}, {field!r} goes from {times[at]} in row {rows[at]} to {times[at + 1]} "
        f'in row {rows[at + 1]}. If it holds several series, pass by="the column that names them". '
        f"Otherwise pass time={field!r} to sort the rows, or time=None to take them as they are."
    )
