"""Finds the series in a timeline, and puts each one's rows in order of time."""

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
    dates = [name for name, values in sample.items() if _holds_dates(values) and name != by]
    field = next(iter(dates), None) if time == AUTO else time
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
    if values.ndim != 1:
        return False
    return values.dtype.kind == "M" or (len(values) > 0 and hasattr(values[0], "toordinal"))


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
    if len(times) and isinstance(times[0], str):
        raise DataError(
            f"{field!r} holds text such as {times[0]!r}, not dates or numbers. Convert it, or pass "
            "time=None to take the rows as they are stored."
        )
    return times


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
