"""Finds the series in a timeline, and puts each one's rows in order of time."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.text_dates import looks_like_date, parse_dates
from jaxbatch.sources.base import fetch_rows
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import check_key_shape, column_runs
from jaxbatch.sources.scanning import Scan, runs_of
from jaxbatch.sources.timelines import Timeline

AUTO = "auto"
_REWRITE = "Write them as 2024-01-31, or pass time=None to take the rows as they are stored."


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
