"""A source over named arrays, in memory or in files."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch.sources.access import row_count, spread
from jaxbatch.sources.array_columns import bottleneck_of, load_columns, read_columns
from jaxbatch.sources.array_fields import chosen_names, dict_columns, file_columns
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.gathering import gather
from jaxbatch.sources.lengths import Lengths, as_given, lengths_by_field
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import Listed
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs, check_key_shape, check_plannable, column_runs
from jaxbatch.sources.scanning import Scan
from jaxbatch.sources.stores import Store
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions

_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".nc", ".mat")
# A field's fingerprint covers this many windows of rows, which is all of it up to 64 MiB.
_WINDOWS, _WINDOW_BYTES = 64, 2**20
_SAMPLED_ROWS = 256  # or else this many rows, if they have no fixed size
_PIECE_BYTES = 2**24


class Arrays(BaseSource):
    """Arrays whose first axis counts the same rows.

    Args:
        data: A dict of arrays, which are not copied, or `.npy`, `.npz` or HDF5 files: a path, a
            URL, a glob pattern or a list of these. Each file's rows follow the last one's. The
            field of an `.npy` file is named after it: `images` for `images.npy`, and for
            `images_0.npy` with `images_1.npy`.
        fields: The names to keep, by default all. A dict such as `{"x": "x_train"}` renames too.
        dates: Whether netCDF's times, such as hours since a date, become dates on the host. They
            always do if the files differ in those units.
        cache_bytes: Arrays in files are loaded, smallest first, while they fit in this many bytes.
            The rest are read as needed, and what is left of it keeps their latest blocks.
        cache_dir: The folder that keeps inflated and remote blocks, or `False` for none.
        storage_options: Passed to fsspec for a URL.

    >>> Arrays({"x": [10, 20, 30]}).read([2, 0])
    {'x': array([30, 10])}
    """

    def __init__(
        self,
        data: Paths | Mapping[Any, Any],
        *,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        dates: bool = False,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache, names = Cache(cache_bytes, cache_dir), chosen_names(fields)
        self._mark: list[str] = []
        if isinstance(data, Mapping):
            self._columns = dict_columns(data, names)
        elif isinstance(data, str | os.PathLike | Iterable) and not hasattr(data, "shape"):
            files, _, self._mark = find_files(
                data,
                storage_options,
                suffixes=_SUFFIXES,
                by_number=True,
                recursive=False,
                never_joined=(".npy",),  # `x_train.npy` and `x_test.npy` are two fields
            )
            self._columns = file_columns(files, names, self._cache, dates)
        else:
            raise TypeError(f"Arrays takes paths or a dict, but it got a {type(data).__name__}.")
        row_count(self)
        self.time_axes = {n: 0 for n, c in self._columns.items() if c.item_dtype is not None}
        loaded = self._loaded()
        for name in self._columns.keys() - loaded.keys():
            for part in self._columns[name].parts:
                part.raw.prepare(self._cache)

    def __len__(self) -> int:
        return next(iter(self._columns.values())).shape[0]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: state[name] for name in state.keys() - {"lengths", "_load_plan"}}

    @functools.cached_property
    def lengths(self) -> Lengths | dict[str, Lengths] | None:
        """Each row's length in the variable-length fields, by field if they differ."""
        if not self.time_axes:
            raise AttributeError("This Arrays has no variable-length field, and so no lengths.")
        found = {name: np.concatenate(list(self._scan_lengths(name))) for name in self.time_axes}
        return as_given(lengths_by_field(found, found, len(self)))

    def describe(self) -> Description:
        """Takes the stored blocks of the largest field, and what the slowest read waits for."""
        batched = [column for column in self._columns.values() if not column.is_host_field]
        largest = max(batched or self._columns.values(), key=lambda column: column.nbytes or 0)
        loaded = self._loaded()
        raws = [part.raw for c in batched if c.name not in loaded for part in c.parts]
        remote, inflates = any(raw.is_remote for raw in raws), any(raw.block_rows for raw in raws)
        return dataclasses.replace(
            super().describe(),
            time_units={n: u for n, c in self._columns.items() if (u := c.parts[0].time_units)},
            block_rows=largest.block_rows(),
            bottleneck=bottleneck_of(remote=remote, inflates=inflates),
        )

    def fetch(self, request: Request) -> Fields:
        """Returns the rows of the fields that are wanted."""
        names = [n for n in self._columns if request.wants(n) and n not in request.located]
        fields: Fields = self._take(names, request.rows)
        for name, values in fields.items():
            column = self._columns[name]
            fields[name] = column.check_present(request.rows, values)
            if column.item_dtype is not None:
                arrays = [row.astype(column.item_dtype) for row in values]
                fields[name] = Listed(name, arrays, 0)
        return fields | dict.fromkeys(request.located, request.rows)

    def stores(self) -> dict[str, Store]:
        """Returns the arrays that were given or loaded."""
        loaded = self._loaded()
        arrays = {name: loaded.get(name, c.in_memory) for name, c in self._columns.items()}
        return {name: Store(array) for name, array in arrays.items() if array is not None}

    def runs(self, key: str) -> Runs | None:
        """Returns the field `key` without reading the others."""
        if key not in self._columns:
            return None
        column = self._columns[key]
        check_key_shape(key, (None,) if key in self.time_axes else column.shape[1:])
        check_plannable(len(self))
        rows = np.arange(len(self))
        return column_runs(key, column.check_present(rows, self._take_many(key, rows)))

    def fingerprint(self) -> str:
        """Depends on names, shapes and values, and not on where or how they are stored."""
        parts = (part for name in sorted(self._columns) for part in self._sample(name))
        return digest(itertools.chain(self._mark, parts))

    def _take(self, names: Sequence[str], rows: Rows) -> dict[str, np.ndarray]:
        loaded, fields, others = self._loaded(), {}, {}
        for name in names:
            column = self._columns[name]
            array = loaded.get(name, column.in_memory)
            if array is None:
                others[name] = column
            else:
                fields[name] = gather(array, rows)
        if not others:
            return fields
        fields |= read_columns(others, rows, self._cache)
        return {name: fields[name] for name in names}

    def _take_many(self, name: str, rows: Rows) -> np.ndarray:
        """Reads in pieces, since a column of a table comes with all the others."""
        stored = len(rows) * self._columns[name].parts[0].raw.row_bytes
        pieces = np.array_split(rows, min(stored // _PIECE_BYTES + 1, len(rows)))
        values = [self._take([name], piece)[name].copy() for piece in pieces]
        masked = any(map(np.ma.is_masked, values))
        return np.ma.concatenate(values) if masked else np.concatenate(values)

    @functools.cached_property
    def _load_plan(self) -> dict[str, int]:
        """The bytes of each field that is to be loaded. Those that go into batches come first."""
        left, plan = self._cache.budget, {}
        for column in sorted(
            self._columns.values(), key=lambda c: (c.is_host_field, c.nbytes or 0)
        ):
            # A column of a table is cut out of the whole table.
            stored = max(part.raw.nbytes or 0 for part in column.parts)
            if column.nbytes is not None and max(column.nbytes, stored) <= left:
                plan[column.name] = column.nbytes
                left -= column.nbytes
        return plan

    def _loaded(self) -> dict[str, np.ndarray]:
        if not (plan := self._load_plan):
            return {}
        return self._cache.whole("arrays", sum(plan.values()), self._load) or {}

    def _load(self) -> dict[str, np.ndarray]:
        return load_columns({name: self._columns[name] for name in self._load_plan}, self._cache)

    def _scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        """HDF5 tells a row's length only by reading the row."""
        for rows in (scan := Scan(range(len(self)))):
            fields = self.fetch(Request.of(rows, [name]))
            scan.note(fields)
            yield fields[name].lengths

    def _sample(self, name: str) -> Iterator[object]:
        column = self._columns[name]
        yield [name, column.shape]
        if column.dtype.hasobject:
            values = self._take([name], spread(len(self), _SAMPLED_ROWS))[name]
            yield from values if name in self.time_axes else map(_text_of, values.flat)
            return
        row_bytes = math.prod(column.shape[1:]) * column.dtype.itemsize
        size = min(-(-_WINDOW_BYTES // max(row_bytes, 1)), len(self))
        for start in spread(len(self) - size + 1, min(_WINDOWS, -(-len(self) // size))):
            yield np.asarray(self._take_many(name, np.arange(start, start + size)))


def _text_of(value: object) -> str:
    """Another object's `repr` may hold its address, which differs from run to run."""
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else value.hex()
    return type(value).__name__
