"""A source whose rows are rows of other sources. `subset`, `split`, `concat` and `mix` make one."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.ragged import Ragged, interleaved
from jaxbatch.errors import DataError
from jaxbatch.offsets import grouped
from jaxbatch.sources.core.base import BaseSource, DerivedSource, fetch_rows, original_of
from jaxbatch.sources.core.description import Load, Loads
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.storage.buffers import aligned_empty


class SharedFields(NamedTuple):
    """The fields that several sources all have.

    Attributes:
        time_axes: The time axis of each one whose rows differ in length once they are joined.
        dtypes: For each numeric one, a type that holds every source's values.
    """

    names: Sequence[str]
    time_axes: Mapping[str, int]
    dtypes: Mapping[str, np.dtype]


class RowMap(DerivedSource):
    """Each row is a row of one of `parts`. A subclass says which, and describes the result.

    Args:
        shared: The fields to give, or `None` to pass on those of a lone source as they are.
    """

    def __init__(self, parts: list[BaseSource], shared: SharedFields | None = None) -> None:
        self._parts, self._shared = parts, shared

    @abc.abstractmethod
    def _locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Returns each row's source, and its number there."""

    @property
    def sources(self) -> tuple[Any, ...]:
        """The sources."""
        return tuple(map(original_of, self._parts))

    def locate(self, row: int) -> tuple[int, int]:
        """Returns the place of a row's source in `sources`, and the row's number there."""
        (part,), (own,) = self._locate(np.array([arguments.integer("row", row, 0, len(self) - 1)]))
        return int(part), int(own)

    def fetch(self, request: Request) -> Fields:
        """Returns the given rows."""
        return self._fetch_from(*self._locate(request.rows), request)

    def _fetch_from(self, parts: Rows, rows: Rows, request: Request) -> Fields:
        if self._shared is None:
            return fetch_rows(self._parts[0], request._replace(rows=rows))
        every, axes, dtypes = self._shared
        fields: Fields = dict.fromkeys(filter(request.wants, every))
        ragged: dict[str, list[tuple[Ragged, Rows]]] = {n: [] for n in fields if n in axes}
        for part, at in grouped(parts):
            own = request._replace(rows=rows[at], keys=request.keys.take(at, axis=0))
            read = fetch_rows(self._parts[part], own)
            for name in fields:
                if name not in ragged:  # placed at once, so that the next read can use its memory
                    fields[name] = _placed(
                        read[name], at, fields[name], len(rows), dtypes.get(name)
                    )
                elif isinstance(read[name], Ragged):
                    ragged[name].append((read[name], at))
                else:
                    arrays = [*map(np.asarray, read[name])]
                    ragged[name].append((Ragged.of(name, arrays, axes[name], request.rows[at]), at))
            del read
        for name, reads in ragged.items():
            dtype = np.result_type(dtypes.get(name, bool), *{read.dtype for read, _ in reads})
            fields[name] = interleaved(name, reads, dtype)
        return fields

    def _loads(self) -> Loads | None:
        """Returns the `loads` of its description, given those of its parts."""
        each = [part.description.loads for part in self._parts]

        def loads(rows: Rows) -> Iterator[tuple[Load, Rows]]:
            parts, own = self._locate(rows)
            for part, at in grouped(parts):
                for load, places in inner(own[at]) if (inner := each[part]) else ():
                    yield load, at[places]

        return loads if any(each) else None

    def _names(self) -> "Names":
        def name_of(row: int) -> str:
            part, own = self.locate(row)
            names = self._parts[part].description.names
            return f"row {own} of source {part}" if names is None else names[own]

        return Names(len(self), name_of)


class Names(Sequence[str]):
    """Row names that are looked up when they are asked for. `every` gives all at once."""

    def __init__(
        self,
        size: int,
        name_of: Callable[[int], str],
        every: Callable[[], Iterator[str]] | None = None,
    ) -> None:
        self._rows, self._name_of, self._every = range(size), name_of, every

    def __iter__(self) -> Iterator[str]:
        return map(self._name_of, self._rows) if self._every is None else self._every()

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> tuple[str, ...]: ...
    def __getitem__(self, row: int | slice) -> str | tuple[str, ...]:
        if isinstance(row, slice):
            return tuple(map(self._name_of, self._rows[row]))
        return self._name_of(self._rows[row])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return f"({arguments.listed(self)})"


def _placed(
    values: np.ndarray, places: Rows, out: np.ndarray | None, count: int, least: np.dtype | None
) -> np.ndarray:
    """Puts one source's values among `count` rows, in a type that holds every source's."""
    earlier = least if out is None else out.dtype
    dtype = values.dtype if earlier is None else np.result_type(values.dtype, earlier)
    if len(places) == count:
        return values.astype(dtype, copy=False)
    if out is None:
        out = aligned_empty((count, *values.shape[1:]), dtype)
    elif out.shape[1:] != values.shape[1:]:
        raise DataError(f"One row has shape {out.shape[1:]}, and another {values.shape[1:]}.")
    elif out.dtype != dtype:
        with np.errstate(all="ignore"):  # some rows are not set yet
            out = out.astype(dtype)
    out[places] = values
    return out
