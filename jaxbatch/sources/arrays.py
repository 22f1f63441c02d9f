"""A source over named arrays: in memory, in files or in Zarr stores."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import Column, DecodedColumn, Lengths, gather, slowest
from jaxbatch.columns.files import concatenate
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays.chunked import ChunkedArray, libraries_of
from jaxbatch.formats.arrays.labelled import is_dataset
from jaxbatch.formats.arrays.stored import StoredArray
from jaxbatch.formats.arrays.zarr_arrays import find_stores
from jaxbatch.offsets import Offsets
from jaxbatch.sources.array_fields import Parts, chosen_names, dict_fields, file_fields
from jaxbatch.sources.array_stores import dataset_fields, store_fields
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count, spread
from jaxbatch.sources.core.description import Description, Grids, with_time_axes
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, check_key_shape, check_plannable, column_runs
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions

_GAPS = "\0gaps"  # ends the name of the flags that mark a field's rows with a missing integer
# A field's fingerprint covers this many windows of rows, which is all of it up to 64 MiB.
_WINDOWS, _WINDOW_BYTES = 64, 2**20
_STORE_WINDOWS = 2  # or this many of a Zarr store or an xarray Dataset, whose rows may be huge
_SAMPLED_ROWS = 256  # or else this many rows, if they have no fixed size
_PIECE_BYTES = 2**24


class Arrays(BaseSource):
    """Arrays whose first axis counts the same rows.

    Args:
        data: A dict of arrays, which are not copied, an `xarray.Dataset`, or `.npy`, `.npz` or
            HDF5 files or Zarr stores: a path, a URL, a glob pattern or a list of these. Each file's
            rows follow the last one's. The field of an `.npy` file is named after it: `images` for
            `images.npy`, and for `images_0.npy` with `images_1.npy`. Arrays of Zarr, TensorStore,
            Dask and xarray are read by chunk.
        fields: The names to keep, by default all. A dict such as `{"x": "x_train"}` renames too.
        dim: The dimension that counts the rows of a Dataset, or of a store that xarray wrote. By
            default it is `time`, the one of dates, or else the largest variable's first.
        dates: Whether netCDF's times, such as hours since a date, become dates on the host. They
            always do if the files differ in those units.
        cache_bytes: Arrays in files are loaded, smallest first, while they fit in this many bytes.
            The rest are read as needed, and what is left of it keeps their latest blocks. By
            default, all sources share a quarter of the process's memory.
        cache_dir: The folder that keeps inflated and remote blocks, or `False` for none.
        storage_options: Passed to fsspec for a URL.

    Notes:
        - A dataset in a group is named like `train/x`, and a structured one gives a field for each
          column. A variable-length numeric dataset is a variable-length field, which is read once
          for its lengths. Two bytes of no type, as `jnp.save` writes, are `bfloat16`. A lone string
          or `None` gives no field, and pickled objects are an error.
        - netCDF's scale, offset and missing values are applied as netCDF4 does, with NaN where a
          value is missing. A missing integer makes a bad row. Dates need the `netcdf` extra.
        - MATLAB 7.3 arrays have MATLAB's shape. Cells and sparse matrices are refused. Zstd, Blosc
          and LZ4 need `hdf5plugin`, and filters other than gzip and shuffle are read one block at a
          time. HDF5 at a URL may not link to other files.
        - A dict's values may be lists, tensors, memory maps or `h5py.Dataset`s, whose attributes
          are ignored. Don't change them while a loop runs. Prefer a path to a map: cutting a mapped
          file in the middle of a read kills the process.
        - An uncompressed array that is not loaded is read in place, without verifying an archive's
          checksum. A compressed `.npz` is inflated into the cache on opening.
        - Zarr chunks are decoded in blocks of up to 256 MiB, for which each worker needs memory
          besides `cache_bytes`. Opening a store lists the chunks of its fields, so name the
          `fields` of a large one, or of one with both variables and groups. A zipped store must be
          unpacked.
        - For a store's path, a damaged chunk makes bad rows of its block, a changed one stops the
          run, and later runs reuse the cache. A URL gets the last two in a bucket, for arrays of up
          to 50,000 chunks. For a `Dataset` or a dict, damage stops the run, changes go unnoticed,
          and the cached blocks end with the source. Give `BlockShuffle` a dict's `block`.
        - A web server must answer 404 for a chunk that was never written, and needs consolidated
          metadata if it shows no folders.
        - Stores whose dimensions or coordinates differ only in their order, as with a flipped
          latitude, cannot be joined.

    >>> Arrays({"x": [10, 20, 30]}).read([2, 0])
    {'x': array([30, 10])}
    """

    SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".nc", ".mat")

    def __init__(
        self,
        data: Paths | Mapping[Any, Any],
        *,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        dim: str | None = None,
        dates: bool = False,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        cache, names = Cache(cache_bytes, cache_dir), chosen_names(fields)
        self._mark: list[str] = []
        is_paths = isinstance(data, str | os.PathLike | Iterable) and not hasattr(data, "shape")
        if not (is_paths or isinstance(data, Mapping)):
            raise TypeError(f"Arrays takes paths or a dict, but it got a {type(data).__name__}.")
        if "zarr" in libraries_of(data):
            raise TypeError(
                "Arrays takes a Zarr group by its path. If it has none, pass "
                "xarray.open_zarr(store, chunks=None), or else dict(group.arrays())."
            )
        data, again = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
        stores = [] if isinstance(again, Mapping) else find_stores(again, storage_options)
        grids: Grids = {}
        self._is_lazy = bool(stores) or is_dataset(data)
        if stores:
            self._parts, grids = store_fields(stores, names, dim, cache, storage_options)
        elif self._is_lazy:
            self._parts, grids = dataset_fields(data, names, dim, cache)
        elif dim is not None:
            raise ValueError(
                f"dim is {dim!r}, but only a Zarr store or an xarray.Dataset has named dimensions. "
                "Leave it out, or open the data with xarray."
            )
        elif isinstance(data, Mapping):
            self._parts = dict_fields(data, names, cache)
        else:
            files, _, self._mark = find_files(
                data,
                storage_options,
                suffixes=self.SUFFIXES,
                by_number=True,
                recursive=False,
                never_joined=(".npy",),  # `x_train.npy` and `x_test.npy` are two fields
            )
            self._parts = file_fields(files, names, cache, dates)
        self._item_dtypes = {
            name: np.result_type(*(part.item_dtype for part in parts))
            for name, parts in self._parts.items()
            if parts[0].item_dtype is not None
        }
        self._groups = _grouped(self._parts)
        self._group_of = {name: group for group, names in self._groups.items() for name in names}
        columns = {key: _column(own) for key, own in self._groups.items()}
        # The largest field's blocks are the source's, and the smallest fields are loaded first.
        batched = [name for name in self._parts if self._is_batched(name)]
        size = _stored_bytes if self._is_lazy else _memory
        largest = max(batched or self._parts, key=lambda name: size(self._parts[name]) or 0)
        units = {name: u for name, parts in self._parts.items() if (u := parts[0].time_units)}
        block_rows = columns[self._group_of[largest]].block_rows
        if not self._is_lazy and isinstance(self._parts[largest][0].raw, ChunkedArray):
            block_rows = None  # A dict has the same order of rows, whatever holds its values.
        for key in sorted(columns, key=self._load_order):
            columns[key] = _loaded(columns[key], self._groups[key], cache)
        waits = slowest([columns[self._group_of[name]].bottleneck for name in batched])
        super().__init__(
            columns,
            block_rows=block_rows,
            time_units=units,
            grids=grids,
            bottleneck=waits,
            lazy=self._is_lazy,
        )
        row_count(self)

    def describe(self) -> Description:
        """Adds the lengths of variable-length fields, which HDF5 tells only by reading them."""
        description = super().describe()
        if not (lengths := {name: self._lengths_of(name) for name in self._item_dtypes}):
            return description
        return with_time_axes(description, dict.fromkeys(lengths, 0), lengths, None, None)

    def fetch(self, request: Request) -> Fields:
        """Returns the rows of the fields that are wanted."""
        names, rows = [name for name in self._parts if request.wants(name)], request.rows
        gaps = [name + _GAPS for name in names if name + _GAPS in self._group_of]
        found = self._take([*names, *gaps], rows)
        for name in gaps:
            self._check_present(name.removesuffix(_GAPS), rows[found[name]])
        for name in filter(self._item_dtypes.__contains__, names):
            arrays = [row.astype(self._item_dtypes[name]) for row in found[name]]
            found[name] = Ragged.of(name, arrays, 0)
        return {name: found[name] for name in names}

    def runs(self, key: str) -> Runs | None:
        """Returns the field `key` without reading the others."""
        if key not in self._parts:
            return None
        check_key_shape(key, (None,) if key in self._item_dtypes else self._parts[key][0].shape[1:])
        check_plannable(len(self))
        rows = np.arange(len(self))
        if key + _GAPS in self._group_of:
            self._check_present(key, rows[self._take_many(key + _GAPS, rows)])
        return column_runs(key, self._take_many(key, rows))

    def fingerprint(self) -> str:
        """Depends on names, shapes and values, and not on where or how they are stored."""
        parts = (part for name in sorted(self._parts) for part in self._sample(name))
        return digest(itertools.chain(self._mark, parts))

    def _take(self, names: Sequence[str], rows: Rows) -> Fields:
        """Reads each column once, however many of the fields it holds."""
        keys, found = dict.fromkeys(self._group_of[name] for name in names), Fields()
        for key in [key for key in keys if len(self._groups[key]) > 1]:
            column = self._columns[key]
            if isinstance(column, PinnedColumn) and (records := column.in_memory()) is not None:
                del keys[key]
                found |= {n: gather(records[n], rows) for n in names if n in self._groups[key]}
        taken = self._take_columns(keys, rows)
        for name in (name for name in names if name not in found):
            values = taken[self._group_of[name]]
            found[name] = np.ascontiguousarray(values[name]) if values.dtype.names else values
        return found

    def _take_many(self, name: str, rows: Rows) -> np.ndarray:
        """Reads in pieces, since a column of a table comes with all the others."""
        stored = len(rows) * self._groups[self._group_of[name]][name][0].raw.row_bytes
        pieces = np.array_split(rows, min(stored // _PIECE_BYTES + 1, len(rows)))
        return np.concatenate([self._take([name], piece)[name] for piece in pieces])

    def _is_batched(self, name: str) -> bool:
        return name in self._item_dtypes or is_numeric(self._parts[name][0].dtype)

    def _load_order(self, key: str) -> tuple[bool, int]:
        fields = self._groups[key]
        is_batched = any(self._is_batched(name) for name in fields if name in self._parts)
        return not is_batched, sum(_memory(parts) or 0 for parts in fields.values())

    def _check_present(self, name: str, with_gaps: Rows) -> None:
        """Refuses missing integers, which have no NaN to stand for them."""
        if with_gaps.size:
            parts = self._parts[name]
            (part,), (row,) = Offsets([own.shape[0] for own in parts]).locate(with_gaps[:1])
            raise DataError(
                f"Row {row} of {name!r} in {parts[part].raw.path!r} has a missing value, which an "
                'integer cannot show. Save it as floats to get NaN, or pass on_error="mask" to '
                "skip such rows."
            )

    def _lengths_of(self, name: str) -> Lengths:
        lengths = []
        for rows in (scan := Scan(range(len(self)))):
            scan.note(fields := self.fetch(Request.of(rows, [name])))
            lengths.append(fields[name].lengths)
        return np.concatenate(lengths)

    def _sample(self, name: str) -> Iterator[object]:
        shape, dtype = (len(self), *self._parts[name][0].shape[1:]), _dtype(self._parts[name])
        yield [name, shape]
        windows, rows = (_STORE_WINDOWS,) * 2 if self._is_lazy else (_WINDOWS, _SAMPLED_ROWS)
        if dtype.hasobject:
            values = self._take([name], spread(len(self), rows))[name]
            yield from values if name in self._item_dtypes else map(_text_of, values.flat)
            return
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        size = min(-(-_WINDOW_BYTES // max(row_bytes, 1)), len(self))
        for start in spread(len(self) - size + 1, min(windows, -(-len(self) // size))):
            try:
                yield self._take_many(name, np.arange(start, start + size))
            except SourceError:
                raise
            except DataError:  # A run that masks these rows must still be able to save its state.
                yield "damaged"


def _grouped(fields: Parts) -> dict[str, Parts]:
    """Groups the fields that are decoded from the same stored arrays, by the first one's name."""
    groups: dict[tuple[int, ...], Parts] = collections.defaultdict(dict)
    for name, parts in fields.items():
        group = groups[tuple(id(part.raw) for part in parts)]
        group[name] = parts
        if _dtype(parts).kind in "iu" and any(part.masks for part in parts):
            group[name + _GAPS] = [part.then(_rows_with_gaps) for part in parts]
    return {next(iter(group)): group for group in groups.values()}


def _column(fields: Parts) -> Column:
    """Returns the rows of a lone field, or else records with a member for each field."""
    if len(fields) == 1:
        (parts,) = fields.values()
        return concatenate([part.column() for part in parts], _dtype(parts))
    members = [(name, _dtype(parts), parts[0].shape[1:]) for name, parts in fields.items()]
    record = functools.partial(_as_records, np.dtype(members, align=True))
    files = zip(*fields.values(), strict=True)
    return concatenate([DecodedColumn(own[0].raw, functools.partial(record, own)) for own in files])


def _loaded(column: Column, fields: Parts, cache: Cache) -> Column:
    """Loads a column if it fits, and else prepares it for reading single rows."""
    sizes, raws = [*map(_memory, fields.values())], [p.raw for p in next(iter(fields.values()))]
    # A field of a table is cut out of the whole table, so that must fit too.
    if None not in sizes and max(raw.memory or 0 for raw in raws) <= cache.budget.size:
        column = PinnedColumn(column, cache, load_whole=True, nbytes=sum(filter(None, sizes)))
    if not (isinstance(column, PinnedColumn) and column.fits):
        for raw in raws:
            raw.prepare()
    return column


def _dtype(parts: Sequence[StoredArray]) -> np.dtype:
    dtypes = {part.dtype for part in parts}
    return parts[0].dtype if len(dtypes) == 1 else np.result_type(*dtypes)


def _memory(parts: Sequence[StoredArray]) -> int | None:
    """Returns the bytes that loading a field takes, or `None` if it is never to be loaded."""
    if parts[0].raw.memory is None:
        return None
    own = sum(math.prod(part.shape) for part in parts) * _dtype(parts).itemsize
    return own + sum(part.raw.memory or 0 for part in parts) * _dtype(parts).hasobject


def _stored_bytes(parts: Sequence[StoredArray]) -> int:
    return sum(part.raw.nbytes for part in parts)


def _as_records(dtype: np.dtype, fields: Sequence[StoredArray], stored: np.ndarray) -> np.ndarray:
    records = np.empty(len(stored), dtype)
    for name, field in zip(dtype.names or (), fields, strict=True):
        records[name] = field.decode(stored)
    return records


def _rows_with_gaps(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.ma.getmaskarray(values).any(axis=tuple(range(1, values.ndim))))


def _text_of(value: object) -> str:
    """Another object's `repr` may hold its address, which differs from run to run."""
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else value.hex()
    return type(value).__name__
