"""A source of the windows of time series."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.column import slowest
from jaxbatch.errors import DataError
from jaxbatch.offsets import Offsets
from jaxbatch.permutation import MAX_SIZE, fold
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import row_count, spread
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.derived.row_map import Names
from jaxbatch.sources.series import AUTO, Timeline, arrange, open_timelines, shared_fields
from jaxbatch.storage.buffers import aligned_empty

_BLOCK_WINDOWS = 256  # for data that has no stored blocks
_SAMPLED_TIMELINES, _LISTED_FAULTS = 64, 1000


class Windows(BaseSource):
    """Every stretch of `length` steps along the first axis of one or more series.

    A row has the series' own fields as `[length, ...]` (`features` for a bare array), `series`
    (its number) and `start` (the window's first step in it). No window spans two series.

    Args:
        series: An array, a dict of arrays, a data frame, a source, or a file that `Arrays` or
            `Table` reads. For several series, a list of these, a folder or a glob pattern.
        length: The steps in a window.
        stride: The steps from one window's start to the next.
        by: A field that says which series each row belongs to, where a table holds several.
        time: A field to sort each series by, or `None` to take the rows as they are stored. By
            default the first field of dates, if any, must rise or fall, and is read oldest first.
        **options: For `Table` or `Arrays`, such as `fields`, `missing` or `cache_bytes`.

    Attributes:
        series: What each number stands for: a value of `by`, a path, or else a place in the list.
        skipped: The reason for each series that is too short for a window, by number.

    >>> source = Windows([np.arange(4), np.arange(10, 15)], 3, stride=2)
    >>> source.read(range(len(source)))["features"].tolist()
    [[0, 1, 2], [10, 11, 12], [12, 13, 14]]
    """

    def __init__(
        self,
        series: Any,
        length: int,
        *,
        stride: int = 1,
        by: str | None = None,
        time: str | None = AUTO,
        **options: Any,
    ) -> None:
        self.length = arguments.integer("length", length, 1, MAX_SIZE)
        self.stride = arguments.integer("stride", stride, 1, MAX_SIZE)
        self._lines, self._mark = open_timelines(series, options, grouped=by is not None)
        samples, self._fields = shared_fields(self._lines)
        if by == "series":  # Its values are in `self.series`.
            self._fields.pop(by, None)
        if taken := sorted({"series", "start"} & self._fields.keys()):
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
        self._counts = np.maximum((sizes - self.length) // self.stride + 1, 0)
        self._windows = Offsets(self._counts)
        if not self._counts.any():
            raise DataError(
                f"length is {self.length:,}, but the longest series has {sizes.max():,} steps. "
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
        """Copies each window into place."""
        series, windows = self._windows.locate(request.rows)
        starts = windows * self.stride
        fields = {
            name: aligned_empty((len(series), self.length, *shape), dtype)
            for name, (shape, dtype) in self._fields.items()
            if request.wants(name)
        }
        if fields:
            self._fill(fields, self._steps.edges[series] + starts, request)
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
        parts: list[object] = [self.length, self.stride, self._steps.edges, *self._mark]
        for at in spread(len(self._lines), _SAMPLED_TIMELINES).tolist():
            if (line := self._lines[at]).size:
                source = Arrays(line.data) if isinstance(line.data, dict) else line.data
                parts += [fingerprint_of(source.description), self._orders[at]]
        return digest(parts)

    def describe(self) -> Description:
        """Says where each window lies, so that a split can keep the two sides apart."""
        inner = [ln.data.description for ln in self._lines if not isinstance(ln.data, dict)]
        classes = {None if one.classes is None else tuple(one.classes) for one in inner}
        if len(classes - {None}) > 1:
            raise DataError("The series number their labels differently. Pass classes=[...].")
        return dataclasses.replace(
            super().describe(),
            classes=next(iter(classes - {None}), None),
            names=Names(len(self), self._name_of),
            faults=dict(self._faults()),
            extents=self._extents,
            block_rows=self._blocks(inner),
            bottleneck=slowest(one.bottleneck for one in inner),
            serial=bool(inner) and all(one.serial for one in inner),
            random_stages=max((one.random_stages for one in inner), default=0),
            exact=all(one.exact for one in inner),
        )

    def _fill(self, fields: Fields, firsts: Rows, request: Request) -> None:
        lines, starts = self._line_steps.locate(firsts)
        others: dict[int, list[int]] = {}
        for at, (line, start) in enumerate(zip(lines.tolist(), starts.tolist(), strict=True)):
            data = self._lines[line].data
            if isinstance(data, dict) and self._orders[line] is None:
                for name, out in fields.items():
                    out[at] = data[name][start : start + self.length]
            else:
                others.setdefault(line, []).append(at)
        for line, places in others.items():
            rows = (starts[places][:, None] + np.arange(self.length)).reshape(-1)
            order = self._orders[line]
            rows = rows if order is None else order[rows]
            read = _read(self._lines[line], rows, request.take(np.array(places)), fields)
            for name, out in fields.items():
                out[places] = read[name].reshape(len(places), *out.shape[1:])

    def _extents(self, rows: Rows) -> tuple[Rows, Rows]:
        series, windows = self._windows.locate(rows)
        firsts = self._steps.edges[series] + windows * self.stride
        return firsts, firsts + self.length

    def _name_of(self, row: int) -> str:
        series, window = (int(part[0]) for part in self._windows.locate(np.array([row])))
        return f"series {self.series[series]} from step {window * self.stride}"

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
            windows = np.maximum((steps - self.length) // self.stride + 1, 0)
            held = (windows < self._counts[series]) & (windows * self.stride <= steps)
            windows += self._windows.edges[series]
            for row, window in zip(rows[held], windows[held], strict=True):
                yield int(window), bad[int(row)]


def _read(line: Timeline, rows: Rows, request: Request, names: Fields) -> Fields:
    """Returns these steps, which are those of the request's windows, one after another."""
    if isinstance(line.data, dict):
        return {name: line.data[name][rows] for name in names}
    keys = np.broadcast_to(request.keys[:1], (len(rows), 2))
    if line.data.description.random_stages:
        high, low = np.repeat(request.keys, len(rows) // len(request.rows), axis=0).T
        keys = np.stack(fold((high, low), rows), axis=-1)
    return fetch_rows(line.data, Request(rows, keys, frozenset(names), request.is_retry))
