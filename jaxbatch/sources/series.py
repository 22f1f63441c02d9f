"""Finds the series in a timeline, and puts each one's rows in order of time."""

import contextlib
import datetime
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import check_key_shape, column_runs
from jaxbatch.sources.scanning import Scan, runs_of
from jaxbatch.sources.timelines import Timeline

AUTO = "auto"
# For dates that are still text. Only their order is used.
_DAYS = (
    *("%Y-%m", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y", "%d/%m/%y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y", "%b %Y", "%B %Y"),
    *("%d.%m.%y", "%d %b %y"),
)
_SPELLINGS = ("ISO", *(day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")))
_CENTURY = np.timedelta64(36_525, "D")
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
    """Groups rows by the field `by`, and orders them by `time`. `sample` has each field."""
    dates = (name for name, values in sample.items() if name != by and _holds_dates(values))
    field = next(dates, None) if time == AUTO else time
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


def _holds_dates(values: np.ndarray) -> bool:
    if values.ndim != 1 or not len(values):
        return False
    if isinstance(values[0], str):
        return not values[0].isalnum() and bool(_parsed(values[:1]))
    return values.dtype.kind == "M" or isinstance(values[0], datetime.date)


def _parsed(texts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the dates in each spelling that fits all the texts."""

    def parse(text: str, spelling: str) -> float:
        if spelling == "ISO" and "-" in text:  # without one, it may well be an id
            moment = datetime.datetime.fromisoformat(text)
        else:
            moment = datetime.datetime.strptime(text, spelling)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()

    found = {}
    for spelling in _SPELLINGS:
        with contextlib.suppress(ValueError, TypeError):
            seconds = {text: parse(text, spelling) for text in dict.fromkeys(texts.tolist())}
            found[spelling] = np.array([seconds[t] * 1e3 for t in texts.tolist()]).astype("M8[ms]")
    return found


def _times(line: Timeline, field: str) -> np.ndarray:
    if isinstance(line.data, dict):
        times = line.data[field].reshape(-1)
    else:
        scan, parts = Scan(range(line.size)), []
        for rows in scan:
            scan.note(fields := line.data.serve(Request.of(rows, [field])))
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
    if not (readings := _parsed(times)):
        raise DataError(
            f"In series {line.name!r}, {field!r} holds text such as {times[0]!r}, but not dates in "
            "one spelling. Convert it, or pass time=None to take the rows as they are stored."
        )
    where = f"In series {line.name!r}, {field!r} holds dates such as {times[0]!r}"
    dates, *others = (
        _in_one_run(dates, where) if "%y" in spelling else dates
        for spelling, dates in readings.items()
    )
    order = np.argsort(dates, kind="stable")
    if any((np.diff(other[order]) < np.timedelta64(0, "s")).any() for other in others):
        raise DataError(
            f"{where}, whose order depends on whether the day or the month comes first. {_REWRITE}"
        )
    return dates


def _in_one_run(dates: np.ndarray, where: str) -> np.ndarray:
    """Gives two-digit years their century: they begin after the long gap among the hundred."""
    years = np.unique(dates.astype("M8[Y]"))
    gaps = np.diff(years, prepend=years[-1] - np.timedelta64(100, "Y")).astype(np.int64)
    if np.count_nonzero(2 * gaps >= gaps.max()) > 1:
        raise DataError(f"{where}, whose order depends on each year's century. {_REWRITE}")
    return (
        np.where(dates >= years[gaps.argmax()], dates - _CENTURY, dates) if gaps.argmax() else dates
    )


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
