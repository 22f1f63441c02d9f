"""A field of `Arrays`, whose rows may lie in several files, end to end."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.errors import DataError
from jaxbatch.formats.stored import Counts, RawArray, Reading, StoredArray, for_each
from jaxbatch.offsets import Offsets
from jaxbatch.sources.description import Bottleneck
from jaxbatch.sources.protocol import Rows
from jaxbatch.sources.ragged import format_shape
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache


class Column:
    """Rows of one shape, from one or more arrays.

    Attributes:
        item_dtype: The type of each row's values, if its rows are arrays of different lengths.
        in_memory: The user's own array, if a read is just a gather from it.
        nbytes: The memory that loading it takes, or `None` if it is never to be loaded.
    """

    def __init__(self, name: str, parts: Sequence[StoredArray]) -> None:
        self.name, self.parts = name, [part for part in parts if part.shape[0]] or parts[:1]
        first = self.parts[0]
        for part in self.parts:
            if _row_type(part) != _row_type(first):
                raise DataError(
                    f"{name!r} has rows of {_describe(first)} in {first.raw.path!r}, but of "
                    f"{_describe(part)} in {part.raw.path!r}. Save them alike, or leave one out."
                )
        self.offsets = Offsets([part.shape[0] for part in self.parts])
        self.shape = (self.offsets.total, *first.shape[1:])
        self.dtype = _common([part.dtype for part in self.parts])
        items = [part.item_dtype for part in self.parts if part.item_dtype is not None]
        self.item_dtype = _common(items) if items else None
        self.in_memory = None if first.steps else first.raw.in_memory
        self.nbytes: int | None = None
        if first.raw.nbytes is not None:
            stored = sum(part.raw.nbytes or 0 for part in self.parts)
            own = math.prod(self.shape) * self.dtype.itemsize
            self.nbytes = own + stored if self.dtype.hasobject else own

    @property
    def is_host_field(self) -> bool:
        """Whether batches leave it out."""
        return self.item_dtype is None and not is_numeric(self.dtype)

    def block_rows(self) -> int | Counts | None:
        """Returns the rows of each block that is stored together, if there are such blocks."""
        if len(self.parts) == 1 or not any(part.raw.block_rows for part in self.parts):
            return self.parts[0].raw.block_rows
        usual = max(part.raw.block_rows or 0 for part in self.parts)
        sizes = ((part.shape[0], part.raw.block_rows or usual) for part in self.parts)
        return np.concatenate([np.diff(np.r_[0:rows:block, rows]) for rows, block in sizes])

    def check_present(self, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Refuses missing integers, which have no NaN to stand for them."""
        if not isinstance(values, np.ma.MaskedArray):
            return values
        missing = np.ma.getmaskarray(values).reshape(len(rows), -1).any(axis=1)
        if missing.any():
            (part,), (row,) = self.offsets.locate(rows[missing][:1])
            raise DataError(
                f"Row {row} of {self.name!r} in {self.parts[part].raw.path!r} has a missing value, "
                "which an integer cannot show. Save it as floats to get NaN, or pass "
                'on_error="mask" to skip such rows.'
            )
        return values.data


def read_columns(columns: Mapping[str, Column], rows: Rows, cache: Cache) -> dict[str, np.ndarray]:
    """Reads the rows of several columns at once, and an array that they share only once."""
    wanted: dict[RawArray, Rows] = {}
    groups = {}
    for name, column in columns.items():
        alone = len(column.parts) == 1
        groups[name] = [(0, rows, rows)] if alone else list(column.offsets.group(rows))
        wanted |= {column.parts[part].raw: own for part, _, own in groups[name]}
    with Reading(cache) as reading:
        remote = any(raw.is_remote for raw in wanted)
        found = for_each(lambda raw: raw.take(wanted[raw], reading), wanted, remote=remote)
    stored, fields = dict(zip(wanted, found, strict=True)), {}
    for name, column in columns.items():
        count = 0 if len(column.parts) == 1 else len(rows)
        out = aligned_empty((count, *column.shape[1:]), column.dtype)
        for number, places, _ in groups[name]:
            part = column.parts[number]
            values = part.decode(stored[part.raw])
            out = values if len(column.parts) == 1 else _put(out, places, values)
        fields[name] = out
    return fields


def load_columns(columns: Mapping[str, Column], cache: Cache) -> dict[str, np.ndarray]:
    """Reads all of each column into one array, with one stored array in memory besides."""
    uses: dict[RawArray, list[tuple[str, int]]] = {}
    for name, column in columns.items():
        for number, part in enumerate(column.parts):
            uses.setdefault(part.raw, []).append((name, number))
    loaded = {name: np.empty(c.shape, c.dtype) for name, c in columns.items() if len(c.parts) > 1}
    for raw, users in uses.items():
        stored = raw.load(cache)
        for name, number in users:
            column = columns[name]
            values = column.parts[number].decode(stored)
            if len(column.parts) == 1:
                loaded[name] = np.require(values, requirements=["C", "A"])
            else:
                places = slice(*column.offsets.edges[number : number + 2])
                loaded[name] = _put(loaded[name], places, values)
    return loaded


def bottleneck_of(*, remote: bool, inflates: bool) -> Bottleneck:
    """Says what a read of stored arrays waits for. A cold disk is asked for all rows at once."""
    return "latency" if remote else "cpu" if inflates else "memory"


def _put(out: np.ndarray, places: Rows | slice, values: np.ndarray) -> np.ndarray:
    """Sets some rows of `out` and returns it, with a mask if they have one."""
    if isinstance(values, np.ma.MaskedArray):
        out = np.ma.asarray(out)
    out[places] = values
    return out


def _row_type(part: StoredArray) -> tuple[object, ...]:
    """What files must agree on. Only the width of a type may differ."""
    dtype = part.dtype if part.item_dtype is None else part.item_dtype
    return part.shape[1:], part.item_dtype is None, dtype.name if dtype.kind == "V" else dtype.kind


def _common(dtypes: Sequence[np.dtype]) -> np.dtype:
    return dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*set(dtypes))


def _describe(part: StoredArray) -> str:
    if part.item_dtype is not None:
        return f"{part.item_dtype} {format_shape((None,))}"
    return f"{part.dtype} {format_shape(part.shape[1:])}"
