"""A source whose rows are a function of another's."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.core import seeding
from jaxbatch.sources.core.base import BaseSource, DerivedSource, fetch_rows, original_of
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.lengths import Axis, check_no_padding, lengths_or_width
from jaxbatch.sources.core.passes import each_piece, halved
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.core.stacking import SCALARS, Record, flatten, numbers_of, stack, time_axes_of
from jaxbatch.sources.custom import SourceLike, as_source

RowFunction = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]


def map_rows(
    source: SourceLike,
    fn: RowFunction,
    *,
    lengths: Any = None,
    width: int | Mapping[str, int] | None = None,
    axis: Axis = 0,
    fill: Mapping[str, float] | None = None,
) -> "Mapped":
    """Returns a source whose rows are `fn(row, rng)`, worked out by the loader's workers.

    Args:
        source: Any source.
        fn: Takes a dict of one row's fields, host fields included, and a NumPy generator that
            depends on the seed, the epoch and the example alone. It returns a dict. Several
            threads may call it at once.
        lengths, width, axis, fill: As for `Records`. Without `lengths` or `width`, a
            variable-length result must be as long as one of the source's fields. With
            `lengths="measure"`, `fn` is called on every row now. The fields whose length differs
            between rows are then variable-length, and `rng` must not change those lengths.

    >>> words = {"text": ["one", "three"]}
    >>> map_rows(words, lambda row, rng: {"letters": len(row["text"])}).read([0, 1])
    {'letters': array([3, 5])}
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a row and a generator, but it is {fn!r:.80}.")
    return Mapped(as_source(source), fn, lengths, width, axis, fill)


class Mapped(DerivedSource):
    """The results of a function, row by row. `map_rows` makes these."""

    def __init__(
        self, inner: BaseSource, fn: RowFunction, lengths: Any, width: Any, axis: Axis, fill: Any
    ) -> None:
        sizes = lengths_or_width(lengths, width)
        self._inner, self._fn, given = inner, fn, inner.description
        self._stage = given.random_stages
        pairs = first_results(self._try, probe_rows(inner))
        records = [result for _, result in pairs]
        self._returned = {name for record in records for name in record}
        self._faults: dict[int, str] = {}
        if isinstance(lengths, str):
            arguments.choice("text for lengths", lengths, ("measure",))
            lengths = self._measured(time_axes_of(records, axis, None), isinstance(axis, Mapping))
            axes = time_axes_of(records, axis, lengths)
        elif sizes is not None:
            axes = time_axes_of(records, axis, sizes)
        else:
            found = {name: _followed(name, given.time_axes, pairs) for name in records[0]}
            follows = {name: pair for name, pair in found.items() if pair is not None}
            axes, width = {name: own for name, (_, own) in follows.items()}, given.width
            lengths = given.lengths and {n: given.lengths[old] for n, (old, _) in follows.items()}
            if isinstance(width, Mapping):
                width = {name: width[old] for name, (old, _) in follows.items()}
            if not axes:
                check_no_padding(axis, fill)
        if fill is None:
            fill = {name: value for name, value in given.fill.items() if name in axes}
        self._time = axes, lengths, width, fill
        self._changed = {
            name
            for row, result in pairs
            for name in row.keys() & result.keys()
            if not np.array_equal(row[name], result[name])
        }
        self._reshaped = {
            n
            for row, result in pairs
            for n in (*given.counted_by, *given.uniform_lists)
            if np.shape(row.get(n, 0)) != np.shape(result.get(n, 0))
        }
        self._axes = self.description.time_axes

    @property
    def source(self) -> Any:
        """The source whose rows are mapped."""
        return original_of(self._inner)

    def fetch(self, request: Request) -> Fields:
        """Calls the function on each row."""
        return stack((result for _, result in self._calls(request)), request, self._axes)

    def describe(self) -> Description:
        """Keeps what the function cannot have changed."""
        inner = self._inner.description

        def runs(key: str) -> Runs | None:
            return None if key in self._returned else inner.runs(key)

        description = dataclasses.replace(
            inner,
            kind="Mapped",
            runs=runs,
            faults=dict(sorted({**self._faults, **inner.faults}.items())),
            time_axes={},
            lengths=None,
            width=None,
            fill={},
            uniform_lists={
                name: fill
                for name, fill in inner.uniform_lists.items()
                if name not in self._reshaped and name not in self._time[0]
            },
            counted_by={n: by for n, by in inner.counted_by.items() if n not in self._reshaped},
            dtypes={name: t for name, t in inner.dtypes.items() if name not in self._changed},
            time_units={n: u for n, u in inner.time_units.items() if n not in self._changed},
            classes=None if "label" in self._changed else inner.classes,
            categories={n: c for n, c in inner.categories.items() if n not in self._changed},
            stacks={n: own for n, own in inner.stacks.items() if n not in self._changed},
            grids={} if self._changed else inner.grids,
            bottleneck="latency" if inner.bottleneck == "latency" else "cpu",
            serial=False,
            random_stages=self._stage + 1,
        )
        return with_time_axes(description, *self._time) if self._time[0] else description

    def _calls(self, request: Request) -> Iterator[tuple[Record, Record]]:
        """Yields each row, and the function's result."""
        fields = fetch_rows(self._inner, request._replace(fields=None))
        rngs = seeding.generators(request, self._stage)
        for at, number in enumerate(seeding.each_row(request, self._stage)):
            row = {name: values[at] for name, values in fields.items()}
            # The function may write to its row, which may be a view of the source's own data.
            own = {n: v if type(v) in SCALARS else _own(v) for n, v in row.items()}
            result = self._fn(own, next(rngs))
            if not isinstance(result, Mapping):
                raise DataError(
                    f"{self._inner.description.name_of(number)} was mapped to {result!r:.80}. "
                    'The function must return a dict, such as {"x": array}.'
                )
            yield row, flatten(result)

    def _measured(self, axes: Mapping[str, int], keeps_all: bool) -> dict[str, np.ndarray]:
        """Returns each row's length in the fields that vary, or in all if none does."""

        def lengths_of(rows: Rows) -> list[list[int]]:
            results = (result for _, result in self._calls(Request.of(rows)._replace(once=True)))
            return [[_length(n, own.get(n), axis) for n, axis in axes.items()] for own in results]

        def measure(rows: Rows) -> np.ndarray:
            found = np.full((len(rows), len(axes)), -1)
            for own, lengths in halved(lengths_of, rows, self._faults, self._inner):
                found[own - rows[0]] = lengths
            return found

        every = np.concatenate(each_piece(self._inner, measure, "Measuring")).T
        varies = [keeps_all or np.ptp(own[own >= 0]) > 0 for own in every]
        chosen = zip(axes, every, varies if any(varies) else [True] * len(axes), strict=True)
        return {name: np.maximum(own, 0) for name, own, is_kept in chosen if is_kept}

    def _try(self, row: int) -> tuple[Record, Record]:
        return next(self._calls(Request.of(np.array([row]))))


def _length(name: str, value: Any, axis: int) -> int:
    if (array := numbers_of(name, value)) is None or not array.ndim:
        raise DataError(
            f"Field {name!r} was mapped to {value!r:.80}, and not to a list of numbers."
        )
    return array.shape[axis] if array.size or array.ndim > 1 else 0


def _own(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy()
    mutable = isinstance(value, np.ndarray | list | dict | set | bytearray)
    return copy.deepcopy(value) if mutable else value


def _followed(
    name: str, axes: Mapping[str, int], pairs: list[tuple[Record, Record]]
) -> tuple[str, int] | None:
    """Finds the source's field whose length a result has in every row, and the result's axis."""
    shapes = [getattr(numbers_of(name, result.get(name)), "shape", ()) for _, result in pairs]
    for old in sorted(axes, key=lambda old: old != name):
        lengths = [row[old].shape[axes[old]] for row, _ in pairs]
        # One length throughout could be a fixed size by chance, unless the name says otherwise.
        if old == name or len(set(lengths)) > 1:
            rank = min(map(len, shapes))
            for axis in sorted(range(rank), key=lambda axis: axis != axes[old] % rank):
                if [shape[axis] for shape in shapes] == lengths:
                    return old, axis
    return None
