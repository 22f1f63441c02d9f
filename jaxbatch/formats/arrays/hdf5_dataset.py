"""Reads rows of an HDF5 dataset in any storage layout, by the fastest way that it allows.

h5py takes one lock for all threads, and is slow to open a file or to read a slice. So plain and
gzipped chunks are read straight from the file's bytes.
"""

import contextlib
import functools
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from jaxtyping import Int64

from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.columns.files import FileColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import hdf5
from jaxbatch.formats.arrays.hdf5 import parts_of
from jaxbatch.formats.arrays.stored import RawArray
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import StoredFile, unchanged
from jaxbatch.threads import check_cancelled, holding

_SHUFFLE, _GZIP = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_MOST_CHUNKS = 2**20  # at 16 bytes and a few microseconds each
_SMALLEST_BLOCK_BYTES, _USUAL_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 2**16, 2**20, 2**28
_LOAD_BYTES = 2**24
# What a dataset with unwritten parts may claim. Variable-length values are read one by one.
_MAX_UNWRITTEN_ROW_BYTES, _MAX_UNWRITTEN_ROWS, _MAX_UNWRITTEN_OBJECTS = 2**24, 2**28, 2**16


class Chunks(NamedTuple):
    """Where each chunk lies. A contiguous dataset is one chunk."""

    shape: tuple[int, ...]  # of one chunk
    offsets: Int64[np.ndarray, "*grid"]
    sizes: Int64[np.ndarray, "*grid"]
    filters: tuple[int, ...]

    def read_rows(self, file: StoredFile, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start`, which is the first row of a chunk."""
        first = start // self.shape[0]
        chosen = slice(first, first - (-len(out) // self.shape[0]))
        offsets, sizes = self.offsets[chosen], self.sizes[chosen]
        if offsets.min() < 0 or (offsets > file.size - sizes).any():
            raise _damaged(file, "a chunk lies outside it")
        stored = file.read_ranges(offsets.ravel(), sizes.ravel())
        pieces = np.split(stored, np.cumsum(sizes)[:-1])
        for place, piece in zip(np.ndindex(offsets.shape), pieces, strict=True):
            corner = zip(place, self.shape, strict=True)
            room = out[tuple(slice(at * size, (at + 1) * size) for at, size in corner)]
            # A chunk at an edge is stored whole.
            room[...] = self._decode(file, piece, out.dtype)[tuple(map(slice, room.shape))]

    def _decode(self, file: StoredFile, data: np.ndarray, dtype: np.dtype) -> np.ndarray:
        size = math.prod(self.shape) * dtype.itemsize
        try:
            if _GZIP in self.filters:
                data = np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8)
            if _SHUFFLE in self.filters:  # All first bytes come first, then all second bytes.
                planes, data = data.reshape(dtype.itemsize, -1), np.empty_like(data)
                for at, plane in enumerate(planes):
                    data[at :: dtype.itemsize] = plane
            return data.view(dtype).reshape(self.shape)
        except (ValueError, zlib.error) as error:
            raise _damaged(file, f"a chunk cannot be decoded ({error})") from error


def chunks_of(dataset: h5py.Dataset) -> Chunks | None:
    """Returns the dataset's chunks, or `None` if only h5py can read it."""
    ident, filters = dataset.id, hdf5.filters_of(dataset)
    if (
        not dataset.size
        or dataset.dtype.hasobject
        or dataset.dtype.shape
        or ident.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True)
        or dataset.file.userblock_size  # Versions of HDF5 differ on whether offsets count it.
        or filters not in ((), (_GZIP,), (_SHUFFLE, _GZIP))
    ):
        return None
    if dataset.chunks is None:
        offset = ident.get_offset()  # None if it is compact, virtual, external or never written
        if offset is None or offset + dataset.nbytes > dataset.file.id.get_filesize():
            return None
        grid = (1,) * dataset.ndim
        return Chunks(dataset.shape, np.full(grid, offset), np.full(grid, dataset.nbytes), ())
    grid = tuple(-(-a // b) for a, b in zip(dataset.shape, dataset.chunks, strict=True))
    if math.prod(grid) > _MOST_CHUNKS:
        return None
    found: list[tuple[int, ...]] = []
    ident.chunk_iter(
        lambda c: found.append((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask))
    )
    table = np.array(found, np.uint64).astype(np.int64).reshape(-1, dataset.ndim + 3)
    places = table[:, :-3] // dataset.chunks
    # h5py fills in a chunk that was never written, and knows when one skipped a filter.
    if not np.array_equal(places, np.indices(grid).reshape(len(grid), -1).T) or table[:, -1].any():
        return None
    offsets, sizes = (table[:, at].reshape(grid).copy() for at in (-3, -2))
    return Chunks(dataset.chunks, offsets, sizes, filters)


def _damaged(file: StoredFile, fault: str) -> DataError:
    return DataError(f"{file.path!r} is damaged: {fault}. Download or save it again.")


class Hdf5Array(RawArray):
    """The dataset `name` of a file. It holds no open file, and so no lock.

    Args:
        transposed: Whether the axes are stored in reverse, as MATLAB's are.
        being_written: Whether the program that made this has the file open to write.

    Attributes:
        files: The file, and all those that its links lead to.
    """

    def __init__(
        self,
        file: StoredFile,
        name: str,
        dataset: h5py.Dataset,
        cache: Cache,
        *,
        transposed: bool = False,
        being_written: bool = False,
    ) -> None:
        shape = shape_of(dataset)
        super().__init__(file.path, shape[::-1] if transposed else shape, dataset.dtype.base)
        self._name, self._transposed, self._cache = name, transposed, cache
        self.bottleneck = "latency" if file.is_remote else "memory"
        self._writer = os.getpid() if being_written else None
        if (claim := self._large_claim(file)) and not (dataset.size and hdf5.written(dataset)):
            raise DataError(
                f"{name!r} in {file.path!r} claims {claim}, but parts were never written. Write "
                "it again."
            )
        parts = list(parts_of(file, dataset))
        self.files = tuple({f.path: f for f in [file, *(p.file for p in parts)]}.values())
        self._home = parts[0].file  # where an external link leads
        self._filters = {number for part in parts for number in part.filters}
        hdf5.load_filters(file.path, name, self._filters)
        axis = -1 if transposed else 0
        self._chunk_rows = max(part.chunks[axis] if part.chunks else 0 for part in parts)
        self._blocks: BlockColumn | None = None
        self._found: tuple[Chunks | None, FileColumn | None] | None = None  # when first needed
        if self.dtype.hasobject:  # Its values lie apart, and may take up all of the files.
            self.memory = dataset.size * 128 + sum(f.size for f in self.files)
        elif self.row_bytes and shape:
            self._choose_blocks(tiled=bool(dataset.chunks) and dataset.chunks[1:] != shape[1:])
            if dataset.chunks is None and not transposed and len(self.files) == 1:
                self.in_file = self._extents(chunks_of(dataset))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_found": None}

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        if (column := self.in_file if self._blocks is None else self._blocks) is not None:
            return column.read(starts, counts, out)
        out = self.empty(counts.sum(), out)
        if not out.size:
            return out
        chunks, extents = self._find_chunks()
        if chunks is None:
            with self._dataset() as dataset:
                fill_by_slices(dataset, starts, counts, out)
            return out
        with unchanged(self.files[:-1]):  # A read checks the file that holds the bytes.
            if extents is not None:
                return extents.read(starts, counts, out)
            # Each row has chunks of its own.
            for start, place, stop in Spans.end_to_end(starts, counts).merged().tolist():
                chunks.read_rows(self._home, start, out[place:stop])
        return out

    def load(self, out: np.ndarray) -> None:
        if self._home.is_remote or self.in_file is not None:
            return super().load(out)  # in many requests at once, and kept for the next run
        chunk = self._chunk_rows or 1
        step = -(-_LOAD_BYTES // max(chunk * self.row_bytes, 1)) * chunk
        with self._dataset() as dataset:
            if self._transposed:
                out[...] = dataset[()].T
            for start in () if self._transposed else range(0, len(self), step):
                out[start : start + step] = dataset[start : start + step]

    def _large_claim(self, file: StoredFile) -> str | None:
        """Says what is too large for a sparse dataset, since it would exhaust memory or time."""
        values = math.prod(self.shape)
        if values and self.row_bytes > _MAX_UNWRITTEN_ROW_BYTES:
            return f"{self.row_bytes:,} bytes a row"
        if self.dtype.hasobject and values > max(file.size, _MAX_UNWRITTEN_OBJECTS):
            return f"{values:,} variable-length values"
        if self.shape and self.shape[0] > max(file.size, _MAX_UNWRITTEN_ROWS):
            return f"{self.shape[0]:,} rows"
        return None

    def _choose_blocks(self, *, tiled: bool) -> None:
        """Caches blocks of rows if getting one row means reading or inflating others too."""
        packed = bool(self._filters) or tiled
        if self._transposed or (packed and (self._chunk_rows > 1 or self._home.is_remote)):
            chunk_rows = self._chunk_rows or -(-_USUAL_BLOCK_BYTES // self.row_bytes)
            rows = chunk_rows * -(-_SMALLEST_BLOCK_BYTES // (chunk_rows * self.row_bytes))
            self.block_rows = rows = max(min(rows, _LARGEST_BLOCK_BYTES // self.row_bytes), 1)
            name = ("hdf5 rows", self._name, int(self._transposed), rows)
            blocks = Blocks(self._cache, self.files, name, functools.partial(self._block, rows))
            self._blocks = BlockColumn(self.shape, self.dtype, rows, blocks)
            self.bottleneck = self._blocks.bottleneck

    def _find_chunks(self) -> tuple[Chunks | None, FileColumn | None]:
        if self._transposed or self.dtype.hasobject:
            return None, None
        with holding(self._cache.lock(id(self))):
            if self._found is None:
                with self._dataset() as dataset:
                    self._found = (chunks := chunks_of(dataset)), self._extents(chunks)
        return self._found

    def _extents(self, chunks: Chunks | None) -> FileColumn | None:
        """Returns the rows as they lie in the file, if each chunk holds whole rows, unfiltered."""
        if chunks is None or chunks.filters or chunks.shape[1:] != self.shape[1:]:
            return None
        counts, offsets = Offsets([len(self)]).split(chunks.shape[0]).counts, chunks.offsets.ravel()
        layout = offsets, counts, self.shape[1:], self.dtype
        return FileColumn([self._home], *layout, self._cache, file_numbers=np.zeros_like(counts))

    def _block(self, size: int, block: int) -> np.ndarray:
        start, stop = block * size, min((block + 1) * size, len(self))
        chunks, _ = self._find_chunks()
        if chunks is None or size % chunks.shape[0]:
            with self._dataset() as dataset:
                return dataset[..., start:stop].T if self._transposed else dataset[start:stop]
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        chunks.read_rows(self._home, start, out)
        return out

    @contextlib.contextmanager
    def _dataset(self) -> Iterator[h5py.Dataset]:
        hdf5.load_filters(self.path, self._name, self._filters)
        with unchanged(self.files):
            for file in self.files:
                if not file.is_remote:
                    file.check()  # first too, so that HDF5 never parses a file that is half copied
            # The writer's lock would keep its own worker processes out.
            locking = None if self._writer in (None, os.getpid()) else False
            with hdf5.opened(self.files[0], self._cache, locking=locking) as opened:
                yield opened[self._name]


def shape_of(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Returns the shape that reading it gives, in which a value that is an array adds its axes."""
    return () if dataset.shape is None else (*dataset.shape, *dataset.dtype.shape)


def fill_by_slices(
    dataset: h5py.Dataset, starts: Numbers, counts: Numbers, out: np.ndarray
) -> None:
    """Reads a slice for each stretch, since h5py's own list indexing slows down on long lists."""
    for start, place, stop in sorted(Spans.end_to_end(starts, counts).merged().tolist()):
        check_cancelled()
        out[place:stop] = dataset[start : start + stop - place]
