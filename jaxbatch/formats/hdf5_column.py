"""Reads many short stretches of a flat HDF5 dataset."""

import h5py
import numpy as np
from jaxtyping import Int64, Shaped

from jaxbatch.formats import hdf5
from jaxbatch.storage import spans

Counts = Int64[np.ndarray, " n"]


class Column:
    """Goes to the file's bytes where it can, since h5py takes one lock for all threads and is slow
    to open a file or to read a slice. It holds no open file.
    """

    def __init__(self, path: str, name: str, dataset: h5py.Dataset) -> None:
        self._path, self._name, self.dtype = path, name, dataset.dtype
        self._chunk = int((dataset.chunks or dataset.shape)[0])
        self._offsets = _offsets(path, dataset)

    def read(self, starts: Counts, counts: Counts) -> Shaped[np.ndarray, " total"]:
        """Returns the stretches, end to end."""
        out = np.empty(counts.sum(), self.dtype)
        starts, counts = starts[counts > 0], counts[counts > 0]
        if not out.size:
            return out
        first = np.flatnonzero(np.concatenate([[True], starts[1:] != (starts + counts)[:-1]]))
        counts = np.add.reduceat(counts, first)  # stretches that touch are read as one
        places = np.cumsum(counts) - counts
        starts = starts[first]
        if self._offsets is None:
            with hdf5.opened(self._path) as file:
                dataset = file[self._name]
                for place, start, count in np.column_stack([places, starts, counts]).tolist():
                    out[place : place + count] = dataset[start : start + count]
            return out
        size, room = self.dtype.itemsize, out.view(np.uint8).data
        while counts.size:  # each pass reads the stretches up to the ends of their chunks
            chunks, within = np.divmod(starts, self._chunk)
            parts = np.minimum(counts, self._chunk - within)
            offsets = self._offsets[chunks] + within * size
            spans.read_into(self._path, room, spans.spans_of(offsets, places * size, parts * size))
            rest = parts < counts
            places, starts, counts = (
                a[rest] for a in (places + parts, starts + parts, counts - parts)
            )
        return out


def _offsets(path: str, dataset: h5py.Dataset) -> Counts | None:
    """Returns where each chunk's values lie in the file, if they all lie there as NumPy's do."""
    file, ident = dataset.file, dataset.id
    plain = ident.get_type() == h5py.h5t.py_create(dataset.dtype)
    if not plain or file.filename != path or file.userblock_size:
        return None
    if dataset.chunks is None:
        offset = ident.get_offset()  # None if it is compact, virtual, external or never written
        return None if offset is None or offset > file.id.get_filesize() else np.array([offset])
    count = -(-len(dataset) // dataset.chunks[0])
    if ident.get_create_plist().get_nfilters() or count > 2**16:
        return None
    found: dict[int, int] = {}
    ident.chunk_iter(lambda chunk: found.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    starts = range(0, len(dataset), dataset.chunks[0])
    # A damaged list of chunks is left to h5py, which reports it.
    sound = found.keys() == set(starts) and max(found.values(), default=0) < file.id.get_filesize()
    return np.array([found[start] for start in starts], np.int64) if sound else None
