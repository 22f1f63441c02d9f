"""A source of the windows of time series."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch.columns.column import slowest
from jaxbatch.errors import DataError
from jaxbatch.offsets import Offsets
from jaxbatch.permutation import MAX_SIZE, fold
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import row_count, spread
from jaxbatch.sources.core.description import (
    Description,
    shared_categories,
    shared_grids,
    shared_stacks,
)
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.derived.row_map import Names
from jaxbatch.sources.series import AUTO, arrange, shared_fields
from jaxbatch.sources.timelines import Timeline, open_timelines
from jaxbatch.sources.window_steps import Steps, WindowSteps, as_numbers
from jaxbatch.storage.buffers import aligned_empty

_BLOCK_WINDOWS = 256  # for data that has no stored blocks
_SAMPLED_TIMELINES, _LISTED_FAULTS = 64, 1000
_VALID = "_valid"


class Windows(BaseSource):
    """Every stretch of `length` steps along the first axis of one or more series.

    A row has the series' own fields as `[length, ...]` (`features` for a bare array), `series`
    (its number) and `start` (the row's own step in it, which is the window's first). No window
    spans two series.

    Args:
        series: An array, a dict of arrays, a data frame, an `xarray.Dataset`, a source, or a file
            or store that `Arrays` or `Table` reads. For several series, a list of these, a folder
            or a glob pattern.
        length: The steps in a window. Or the offsets from the row's own step at which to take each
            field, as in `{"image": [-1, 0], "action": range(16)}`. Other fields are then left out.
        stride: The steps from one row to the next.
        pad: Whether a window may reach past its series' ends, where the nearest step is repeated.
            Each field `x` then comes with `x_valid`, which marks the steps that are real.
        by: A field that says which series each row belongs to, where a table holds several.
        time: A field to sort each series by, or `None` to take the rows as they are stored. By
            default the first field of dates, if any, must rise or fall, and is read oldest first.
        **options: For `Table` or `Arrays`, such as `fields`, `missing` or `cache_bytes`.

    Attributes:
        series: What each number stands for: a value of `by`, a path, or else a place in the list.
        skipped: The reason for each series that is too short for a window, by number.

    Notes:
        - Without `pad`, a row needs its own step and all its offsets to lie in the series. With it,
          `mean_std` counts the repeated steps, so take statistics from the series itself.
        - Dates may be a pandas index, or text that dateutil reads. Text that looks like dates and
          cannot be read is an error, as with `2020Q1` or mixed spellings. So are dates whose order
          depends on whether the day or the month comes first, unless they have dots, and two-digit
          years that leave no clear gap in the century.
        - Dates that go both ways, or of which half repeat, are an error that asks for `by` or
          `time`.
        - With `by`, files named as parts of one table, such as `part-00000` or `year=2024/`, are
          read as one. Others each have their own series.
        - An empty cell makes a bad row of every window that holds it, unless `missing` fills it.
        - `split` holds out the end of a lone series, and a fold's training part lies on both sides
          of its validation part. A `concat` of several `Windows` of the same data is split as one.
          Steps that are stored in two series are not noticed.

    >>> source = Windows([np.arange(4), np.arange(10, 15)], 3, stride=2)
    >>> source.read(range(len(source)))["features"].tolist()
    [[0, 1, 2], [10, 11, 12], [12, 13, 14]]
    >>> last = Windows({"x": np.arange(5)}, {"x": [-1, 0, 2]}, pad=True)[-1]
    >>> last["x"].tolist(), last["x_valid"].tolist()
    ([3, 4, 4], [True, True, False])
    """

    def __init__(
        self,
        series: Any,
        length: int | Mapping[str, Sequence[int]],
        *,
        stride: int = 1,
        pad: bool = False,
        by: str | None = None,
        time: str | None = AUTO,
        **options: Any,
    ) -> None:
        self._shape = shape = WindowSteps(length, stride, pad)
        self.length, self.stride = shape.span, shape.stride
        keys = [key for key in (by, None if time == AUTO else time) if key is not None]
        needed = shape.named and dict.fromkeys([*shape.named, *keys])
        self._lines, self._mark = open_timelines(series, options, by is not None, needed)
        samples, self._fields = shared_fields(self._lines, shape.named)
        if by == "series":  # Its values are in `self.series`.
            self._fields.pop(by, None)
        flags = [name + _VALID for name in self._fields if pad]
        if taken := sorted({"series", "start", *flags} & self._fields.keys()):
            raise ValueError(
                f"The data has a field {taken[0]!r}, and Windows adds one of that name. Rename it, "
                "or choose the others with fields=[...]. If it names each row's series, pass by=."
            )
        found = [arrange(*pair, by, time) for pair in zip(self._lines, samples, strict=True)]
        self._orders = [arranged.order for arranged in found]
        self.series: tuple[Any, ...] = tuple(
            key
            for line, arranged in zip(self._lines, found, strict=True)
            for key in ([line.name] if arranged.keys is None else arranged.keys)
        )
        # Steps are numbered through all the series, which lie timeline after timeline.
        sizes = np.concatenate([arranged.sizes for arranged in found])
        self._steps, self._line_steps = Offsets(sizes), Offsets([ln.size for ln in self._lines])
        self._counts = shape.counts(sizes)
        self._windows = Offsets(self._counts)
        if not self._counts.any():
            asked = "length is" if shape.named is None else "The offsets, with 0, span"
            raise DataError(
                f"{asked} {self.length:,}, but the longest series has {sizes.max():,} steps. "
                "Use shorter windows, and check that time is the first axis."
            )
        super().__init__({}, split_by="series")
        row_count(self)
        self.skipped = {
            number: f"{sizes[number]:,} steps, fewer than a window's {self.length:,}"
            for number in np.flatnonzero(self._counts == 0).tolist()
        }

    def __len__(self) -> int:
        return self._windows.total

    def fetch(self, request: Request) -> Fields:
        """Reads the steps that each field names."""
        series, windows = self._windows.locate(request.rows)
        starts, found = self._shape.step_of(windows), Fields()
        for steps, names in self._shape.grouped(self._fields).items():
            within = starts[:, None] + as_numbers(steps)
            if self._shape.pad:
                wanted, within = within, self._clamped(series, within)
                found |= {name + _VALID: wanted == within for name in names}
            if names := [*filter(request.wants, names)]:
                found |= self._take(names, steps, self._steps.edges[series, None] + within, request)
        fields = {n: found[n] for name in self._fields for n in (name, name + _VALID) if n in found}
        fits = self._steps.total <= MAX_SIZE
        return fields | {
            "series": series.astype(np.int32),
            "start": starts.astype(np.int32 if fits else np.int64),
        }

    def runs(self, key: str) -> Runs | None:
        """Returns every window's `"series"`, or the `"name"` of that, whatever its place."""
        if key == "series":
            return Runs(np.arange(len(self._counts)), self._counts)
        if key != "name" or key in self._fields:
            return None
        return Runs(np.array([os.path.basename(str(n)) for n in self.series], object), self._counts)

    def fingerprint(self) -> str:
        """Depends on the windows, on the series' sizes and order, and on the data of up to 64."""
        return digest([*self._shape.identity(), *self._steps_identity()[0]])

    def describe(self) -> Description:
        """Says where each window lies, so that a split can keep the two sides apart."""
        named = {name: data.description for name, data in self._lines if not isinstance(data, dict)}
        inner = [*named.values()]
        classes = {None if one.classes is None else tuple(one.classes) for one in inner}
        if len(classes - {None}) > 1:
            raise DataError("The series number their labels differently. Pass classes=[...].")
        return dataclasses.replace(
            super().describe(),
            classes=next(iter(classes - {None}), None),
            categories=shared_categories(inner, "series"),
            stacks=shared_stacks(inner),
            grids=shared_grids({f"series {name!r}": one.grids for name, one in named.items()}),
            names=Names(len(self), self._name_of),
            faults=dict(self._faults()),
            extents=self._extents,
            line_data=self._line_data,
            block_rows=self._blocks(inner),
            bottleneck=slowest(one.bottleneck for one in inner),
            serial=bool(inner) and all(one.serial for one in inner),
            random_stages=max((one.random_stages for one in inner), default=0),
            exact=all(one.exact for one in inner),
            # Saved states of windows over other lazy sources hold evenly spaced rows.
            lazy=any(one.lazy and isinstance(one.origin, Arrays) for one in inner),
        )

    def _steps_identity(self) -> tuple[list[object], bool]:
        """Returns what stands for the series in a fingerprint, and whether that covers any data."""
        parts: list[object] = [self._steps.edges, *self._mark]
        has_data = False
        for at in spread(len(self._lines), _SAMPLED_TIMELINES).tolist():
            if (line := self._lines[at]).size:
                source = Arrays(line.data) if isinstance(line.data, dict) else line.data
                parts += [own := fingerprint_of(source.description), self._orders[at]]
                has_data |= own is not None
        return parts, has_data

    def _line_data(self) -> str | None:
        parts, has_data = self._steps_identity()
        return digest(parts) if has_data else None

    def _take(self, names: list[str], steps: Steps, places: np.ndarray, request: Request) -> Fields:
        """Returns some fields at `places`, which has the steps of each of the request's rows."""
        lines = self._line_steps.locate(places[:, 0])[0]
        places = places - self._line_steps.edges[lines, None]
        if (lines == lines[0]).all() and not isinstance(self._lines[lines[0]].data, dict):
            return self._from_line(int(lines[0]), names, places, request)  # with no second copy
        fields = {
            name: aligned_empty((*places.shape, *self._fields[name][0]), self._fields[name][1])
            for name in names
        }
        count, others = len(steps), dict[int, list[int]]()
        are_slices = isinstance(steps, range) & (places[:, -1] - places[:, 0] == count - 1)
        firsts = np.where(are_slices, places[:, 0], -1)
        for at, (line, first) in enumerate(zip(lines.tolist(), firsts.tolist(), strict=True)):
            data = self._lines[line].data
            if first >= 0 and isinstance(data, dict) and self._orders[line] is None:
                for name, out in fields.items():
                    out[at] = data[name][first : first + count]
            else:
                others.setdefault(line, []).append(at)
        for line, rows in others.items():
            read = self._from_line(line, names, places[rows], request.take(np.array(rows)))
            for name, out in fields.items():
                out[rows] = read[name]
        return fields

    def _from_line(
        self, line: int, names: list[str], places: np.ndarray, request: Request
    ) -> Fields:
        rows, order = places.reshape(-1), self._orders[line]
        read = _read(self._lines[line], rows if order is None else order[rows], request, names)
        return {
            name: np.asarray(read[name], dtype).reshape(*places.shape, *shape)
            for name in names
            for shape, dtype in [self._fields[name]]
        }

    def _clamped(self, series: Rows, steps: np.ndarray) -> np.ndarray:
        """Takes some steps for each of `series`, and returns the nearest that it has."""
        sizes = self._steps.edges[series + 1] - self._steps.edges[series]
        return np.clip(steps, 0, sizes[:, None] - 1)

    def _extents(self, rows: Rows) -> tuple[Rows, Rows]:
        series, windows = self._windows.locate(rows)
        ends = self._shape.step_of(windows)[:, None] + [self._shape.lowest, self._shape.highest]
        firsts, lasts = self._steps.edges[series] + self._clamped(series, ends).T
        return firsts, lasts + 1

    def _name_of(self, row: int) -> str:
        series, window = (int(part[0]) for part in self._windows.locate(np.array([row])))
        return f"series {self.series[series]} from step {self._shape.step_of(window)}"

    def _blocks(self, inner: list[Description]) -> Rows:
        """Cuts each series into blocks of about the steps that are stored together."""
        stored = [np.diff(edges) for one in inner if (edges := one.block_edges()) is not None]
        steps = int(np.median(np.concatenate(stored))) if stored else 0
        size = max(steps // self.stride, 1) if steps else _BLOCK_WINDOWS
        return self._windows.split(size).counts

    def _faults(self) -> Iterator[tuple[int, str]]:
        """Yields the first window that holds each step that is known to be bad."""
        for number, (line, order) in enumerate(zip(self._lines, self._orders, strict=True)):
            if isinstance(line.data, dict) or not (bad := line.data.description.faults):
                continue
            rows = np.array(list(bad)[:_LISTED_FAULTS])
            places = rows if order is None else np.argsort(order)[rows]
            series, steps = self._steps.locate(self._line_steps.edges[number] + places)
            for row, own, step in zip(rows.tolist(), series.tolist(), steps.tolist(), strict=True):
                if (window := self._shape.first_reader(step, self._counts[own])) is not None:
                    yield int(self._windows.edges[own]) + window, bad[row]


def _read(line: Timeline, rows: Rows, request: Request, names: list[str]) -> Fields:
    """Returns these steps, which are those of the request's windows, one after another."""
    if isinstance(line.data, dict):
        return {name: line.data[name][rows] for name in names}
    keys = np.broadcast_to(request.keys[:1], (len(rows), 2))
    if line.data.description.random_stages:
        high, low = np.repeat(request.keys, len(rows) // len(request.rows), axis=0).T
        keys = np.stack(fold((high, low), rows), axis=-1)
    return fetch_rows(line.data, Request(rows, keys, frozenset(names), request.is_retry))
