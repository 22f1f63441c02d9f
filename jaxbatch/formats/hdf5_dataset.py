"""Reads rows of an HDF5 dataset in any storage layout, by the fastest way that it allows."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5
from jaxbatch.formats.byte_ranges import Blocks, ByteRanges, bytes_in, room_for
from jaxbatch.formats.hdf5_chunks import Chunks, chunks_of
from jaxbatch.formats.hdf5_links import parts_of
from jaxbatch.formats.stored import Counts, RawArray, Reading, unchanged
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import Read, StoredFile
from jaxbatch.threads import check_cancelled

_SMALLEST_BLOCK_BYTES, _USUAL_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 2**16, 2**20, 2**28
# What a dataset with unwritten parts may claim. Variable-length values are read one by one.
_MAX_UNWRITTEN_ROW_BYTES, _MAX_UNWRITTEN_ROWS, _MAX_UNWRITTEN_OBJECTS = 2**24, 2**28, 2**16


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
        *,
        transposed: bool = False,
        being_written: bool = False,
    ) -> None:
        shape = shape_of(dataset)
        super().__init__(file.path, shape[::-1] if transposed else shape, dataset.dtype.base)
        self._name, self._transposed, self.is_remote = name, transposed, file.is_remote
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
        if self.dtype.hasobject:  # Its values lie apart, and may take up all of the files.
            self.nbytes = dataset.size * 128 + sum(f.size for f in self.files)
        elif self.row_bytes and shape:
            axis = -1 if transposed else 0
            chunk = max(part.chunks[axis] if part.chunks else 0 for part in parts)
            self._choose_blocks(
                chunk, tiled=bool(dataset.chunks) and dataset.chunks[1:] != shape[1:]
            )
        self._chunks: list[Chunks | None] = []  # has its one item once rows have been read
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chunks": [], "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def stretches(self, starts: Counts, counts: Counts, reading: Reading) -> np.ndarray:
        cache = reading.cache
        out, ranges = room_for(self, starts, counts)
        if not out.size:
            return out
        if self.block_rows:
            key = ("hdf5 rows 1", self._name, int(self._transposed))
            load = functools.partial(self._block, self.block_rows, cache)
            Blocks(self.files, key, self.block_rows * self.row_bytes, load).read(ranges, out, cache)
        elif (chunks := self._find_chunks(cache)) is None:
            with self._dataset(cache) as dataset:
                fill_by_slices(dataset, starts, counts, out)
        elif not chunks.filters and chunks.shape[1:] == self.shape[1:]:
            for link in self.files[:-1]:  # The read checks the file that holds the bytes.
                link.check()
            reading.pending.append(self._plain_read(chunks, ranges, out))
        else:  # Each row has chunks of its own.
            with unchanged(self.files[:-1]):
                places = np.cumsum(counts) - counts
                for place, start, count in np.column_stack([places, starts, counts]).tolist():
                    if count:
                        chunks.read_rows(self._home, start, out[place : place + count])
        return out

    def load(self, cache: Cache) -> np.ndarray:
        if self.is_remote:  # in many requests at once, and kept for the next run
            return super().load(cache)
        with self._dataset(cache) as dataset:
            return np.ascontiguousarray(dataset[()].T if self._transposed else dataset[()])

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

    def _choose_blocks(self, chunk_rows: int, *, tiled: bool) -> None:
        """Sets `block_rows` if getting one row means reading or inflating others too."""
        packed = bool(self._filters) or tiled
        if self._transposed or (packed and (chunk_rows > 1 or self.is_remote)):
            chunk_rows = chunk_rows or -(-_USUAL_BLOCK_BYTES // self.row_bytes)
            rows = chunk_rows * -(-_SMALLEST_BLOCK_BYTES // (chunk_rows * self.row_bytes))
            self.block_rows = max(min(rows, _LARGEST_BLOCK_BYTES // self.row_bytes), 1)

    def _find_chunks(self, cache: Cache) -> Chunks | None:
        if self._transposed or self.dtype.hasobject:
            return None
        with self._lock:
            if not self._chunks:
                with self._dataset(cache) as dataset:
                    self._chunks = [chunks_of(dataset)]
        return self._chunks[0]

    def _plain_read(self, chunks: Chunks, ranges: ByteRanges, out: np.ndarray) -> Read:
        blocks, pieces = ranges.cut(chunks.shape[0] * self.row_bytes)
        return Read(self._home, bytes_in(out).data, pieces.spans(chunks.offsets.ravel()[blocks]))

    def _block(self, size: int, cache: Cache, block: int) -> np.ndarray:
        start, stop = block * size, min((block + 1) * size, self.shape[0])
        chunks = self._find_chunks(cache)
        if chunks is None or size % chunks.shape[0]:
            with self._dataset(cache) as dataset:
                return dataset[..., start:stop].T if self._transposed else dataset[start:stop]
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        chunks.read_rows(self._home, start, out)
        return out

    @contextlib.contextmanager
    def _dataset(self, cache: Cache) -> Iterator[h5py.Dataset]:
        hdf5.load_filters(self.path, self._name, self._filters)
        with unchanged(self.files):
            for file in self.files:
                if not file.is_remote:
                    file.check()  # first too, so that HDF5 never parses a file that is half copied
            # The writer's lock would keep its own worker processes out.
            locking = None if self._writer in (None, os.getpid()) else False
            with hdf5.opened(self.files[0], cache, locking=locking) as opened:
                yield opened[self._name]


def shape_of(dataset: h5py.Dataset) -> tuple[int, ...]:
    """Returns the shape that reading it gives, in which a value that is an array adds its axes."""
    return () if dataset.shape is None else (*dataset.shape, *dataset.dtype.shape)


def fill_by_slices(dataset: h5py.Dataset, starts: Counts, counts: Counts, out: np.ndarray) -> None:
    """Reads a slice for each stretch, since h5py's own list indexing slows down on long lists."""
    for start, place, stop in sorted(ByteRanges.end_to_end(starts, counts).spans()):
        check_cancelled()
        out[place:stop] = dataset[start : start + stop - place]
