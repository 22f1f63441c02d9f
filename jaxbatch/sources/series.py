"""Finds the series in the timelines of `Windows`, and puts each in order of time."""

import contextlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import joined
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.text_dates import holds_dates, parse_dates
from jaxbatch.sources.core.base import fetch_rows
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.probing import Scan, probe, runs_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import check_key_shape, column_runs
from jaxbatch.sources.timelines import Timeline

Field = tuple[tuple[int, ...], np.dtype]  # a step's shape and type

_SAMPLED_ROWS = 5

AUTO = "auto"
_REWRITE = "Write them as 2024-01-31, or pass time=None to take the rows as they are stored."


def shared_fields(
    lines: list[Timeline], named: Collection[str] | None
) -> tuple[list[Fields], dict[str, Field]]:
    """Returns a few rows of each timeline, and the `named` fields or else all that they share.

    The numeric ones must agree.
    """
    samples = [_sample(line) for line in lines]
    # An empty list says nothing of the type or of the other axes.
    told = [pair for pair in zip(lines, samples, strict=True) if pair[0].size]
    if not told:
        raise DataError("The series have no steps. A source needs at least one row.")
    if named is not None:
        told = [
            (line, {arguments.choice("field", name, row): row[name] for name in named})
            for line, row in told
        ]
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
        elif named is not None:
            raise DataError(f"The series differ in the shape of {name!r}. Make them agree.")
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
    fields = [name for name, values in sample.items() if name != by and holds_dates(values)]
    for name in fields:
        if not isinstance(first := sample[name][0], str):
            return name
        with contextlib.suppress(ValueError):
            parse_dates([first])
            if len(re.findall(r"\d+|[^\W\d]+", first)) > 2:
                return name
    return next(iter(fields), None)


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
