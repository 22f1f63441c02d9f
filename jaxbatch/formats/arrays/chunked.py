"""An array of Zarr, TensorStore, Dask or xarray, which its own library reads a block at a time."""

import os
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.errors import DataError, SourceError, warn
from jaxbatch.formats.arrays.stored import RawArray
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile, unchanged
from jaxbatch.storage.urls import shown

_LIBRARIES = {"zarr", "tensorstore", "dask", "xarray"}
# A call to one of those takes about a millisecond, however little it reads.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**20, 2**28
_FAIR_CUTS = 4  # of a chunk into blocks
_URL = re.compile(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", re.IGNORECASE)


class Origin(NamedTuple):
    """The store that an array lies in.

    Attributes:
        path: For messages.
        files: Those that say how to read it. A read checks that they are unchanged.
        version: Changes with any of its values, or is `None` if nothing can tell.
        is_ours: Whether jaxbatch reads its bytes, and so can tell damage from an outage.
    """

    path: str = ""
    files: Sequence[StoredFile] = ()
    version: str | None = None
    is_ours: bool = False


def libraries_of(value: object) -> set[str]:
    """Returns the packages that define a value's class and its bases. It imports none."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def is_chunked(value: Any) -> bool:
    """Says whether a value is an array whose rows are read or computed only when it is sliced."""
    if not libraries_of(value) & _LIBRARIES or not len(getattr(value, "shape", ())):
        return False
    if hasattr(value, "dims"):
        return not getattr(value, "_in_memory", False)
    return hasattr(value, "chunks") or hasattr(value, "chunk_layout")


class ChunkedArray(RawArray):
    """The slices of `array` along `axis`, as rows. It is never loaded whole.

    Args:
        name: What the array is called, for messages.
        origin: Where it lies, if that is known.
    """

    def __init__(
        self, name: str, array: Any, cache: Cache, origin: Origin | None = None, axis: int = 0
    ) -> None:
        self._origin = origin = origin or Origin()
        if any(size != size for size in array.shape):
            raise ValueError(
                f"Field {name!r} has the shape {array.shape}, which Dask does not know yet. Call "
                "its compute_chunk_sizes() first."
            )
        shape = [int(size) for size in array.shape]
        dtype = getattr(array.dtype, "numpy_dtype", array.dtype)
        super().__init__(origin.path, (shape.pop(axis), *shape), dtype)
        array = array.translate_to[0] if hasattr(array, "translate_to") else array  # TensorStore
        self._name, self._axis, self.memory = name, axis, None
        self._array = array.variable if hasattr(array, "coords") else array
        row_bytes = max(self.row_bytes, 1)
        joined = _joined_chunks(self._array, axis, row_bytes)
        # Saved states depend on the blocks.
        self._blocks = joined.split(max(_MOST_BLOCK_BYTES // row_bytes, 1))
        if (cuts := len(self._blocks.counts) // max(len(joined.counts), 1)) > _FAIR_CUTS:
            warn(
                f"The chunks of {self._title} span {joined.counts.max():,} rows, too many to "
                f"decode at once, so each is decoded about {cuts:,} times. Give it shorter chunks."
            )
        self.block_rows = self._blocks.counts
        # Without a version, only this source and its worker processes may use what it has cached.
        version = (origin.version,) if origin.version else (cache.token, os.urandom(8).hex())
        key = (*version, "chunked 1", name, axis, zlib.crc32(self._blocks.edges.data))
        blocks = Blocks(cache, origin.files, key, self._load_block)
        self._cached = BlockColumn(self.shape, self.dtype, self.block_rows, blocks)
        self.bottleneck = self._cached.bottleneck

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        if self.dtype.hasobject:  # which have no bytes to cache
            return super().read(starts, counts, out)
        return self._cached.read(starts, counts, out)

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        if not self.dtype.hasobject:
            return self._cached.take(rows, out)
        out = np.empty((len(rows), *self.shape[1:]), self.dtype) if out is None else out
        with unchanged(self._origin.files):
            for block, places, own in self._blocks.group(rows):
                out[places] = self._load_block(block)[own]
        return out

    def _load_block(self, block: int) -> np.ndarray:
        start, stop = self._blocks.edges[block : block + 2].tolist()
        try:
            part = self._array[(*[slice(None)] * self._axis, slice(start, stop))]
            values = part.compute() if hasattr(part, "compute") else part
            values = np.asanyarray(values.data if hasattr(values, "dims") else values)
        except MemoryError:
            raise
        except Exception as error:
            failure = self._failure(error, start, stop)
        else:
            return self._checked(np.moveaxis(values, self._axis, 0), stop - start)
        raise failure  # outside `except`, since a library's own error may quote a URL's secrets

    def _checked(self, values: np.ndarray, count: int) -> np.ndarray:
        """Dask only guesses the type and shape of what it has not computed."""
        if np.ma.is_masked(values):
            raise SourceError(
                f"{self._title} gives masked arrays, and their masks would be lost. Fill them."
            )
        shape, casts = (count, *self.shape[1:]), np.can_cast(values.dtype, self.dtype)
        if values.shape != shape or not (casts or values.dtype.kind + self.dtype.kind == "OT"):
            raise SourceError(
                f"{self._title} gave {values.dtype} {values.shape} where it promised {self.dtype} "
                f"{shape}. Correct its dtype or its chunks, and make the source again."
            )
        values = np.asarray(values, self.dtype)
        # A view would keep all of a larger chunk in memory, or be the user's own array.
        is_view = isinstance(values.base, np.ndarray) and values.base.nbytes > values.nbytes
        return values.copy() if is_view else values

    def _failure(self, error: Exception, start: int, stop: int) -> DataError:
        if isinstance(error, SourceError):
            return error
        cause = _URL.sub(lambda url: shown(url[0]), f"{type(error).__name__}: {error}")
        fault = f"Rows {start:,} to {stop - 1:,} of {self._title} cannot be read ({cause:.300})."
        if self._origin.is_ours:
            return DataError(f'{fault} Restore that chunk, or pass on_error="mask" to skip them.')
        return SourceError(
            f"{fault} Restore the data or the connection to it. To have damaged chunks of a Zarr "
            "store skipped and failed requests tried again, pass its path."
        )

    @property
    def _title(self) -> str:
        return f"{self._name!r} in {self.path!r}" if self.path else repr(self._name)


def _chunks_of(array: Any, axis: int, usual: int) -> Offsets:
    """Returns the chunks along an axis, which have the `usual` size if the array states none."""
    count, lead = int(array.shape[axis]), 0
    if hasattr(array, "chunk_layout"):  # TensorStore, whose grid need not begin at 0
        layout = array.chunk_layout
        sizes = layout.read_chunk.shape and layout.read_chunk.shape[axis]
        lead = sizes and layout.grid_origin and (layout.grid_origin[axis] or 0) % sizes
    elif array.chunks is not None:
        sizes = array.chunks[axis]
    else:
        sizes = array.encoding.get("preferred_chunks", {}).get(array.dims[axis])
    if isinstance(sizes, tuple):
        sizes = sizes if sum(sizes) == count else max(sizes)
    if isinstance(sizes, tuple):
        return Offsets(sizes)
    lead = min(lead or 0, count)
    return Offsets([lead, count - lead]).split(sizes or usual)


def _joined_chunks(array: Any, axis: int, row_bytes: int) -> Offsets:
    """Returns the chunks along an axis, with small ones joined."""
    least, edges = -(-_LEAST_BLOCK_BYTES // row_bytes), [0]
    for edge in _chunks_of(array, axis, least).edges.tolist():
        if edge - edges[-1] >= least or edges[-1] < edge == array.shape[axis]:
            edges.append(edge)
    return Offsets(np.diff(edges))
