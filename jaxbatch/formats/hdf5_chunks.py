"""Reads a dataset's chunks straight from the file's bytes, where they are plain or gzipped.

h5py takes one lock for all threads, and is slow to open a file or to read a slice.
"""

import math
import zlib
from typing import NamedTuple

import h5py
import numpy as np
from jaxtyping import Int64

from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5
from jaxbatch.storage.stored_file import StoredFile

_SHUFFLE, _GZIP = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_MOST_CHUNKS = 2**20  # at 16 bytes and a few microseconds each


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
