"""Arrays in `.npy` files. Pickled content is never loaded."""

import contextlib
import functools
import io
import lzma
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.columns.column import Column
from jaxbatch.columns.files import FileColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.stored import (
    RawArray,
    StoredArray,
    columns_of,
    restored_dtype,
    with_plain_type,
)
from jaxbatch.offsets import Numbers
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

MAGIC = npy_format.MAGIC_PREFIX
# What NumPy's header parser and `zipfile` raise on damaged input.
_DAMAGE = (
    ValueError,
    TypeError,
    OverflowError,
    SyntaxError,
    EOFError,
    RuntimeError,
    OSError,
    lzma.LZMAError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_MAX_EMPTY_AXIS = 2**24  # The file's size sets no limit to the axes of an array without values.
# A block of an array in Fortran order takes a read for each value of a row.
_BLOCK_BYTES, _LARGEST_BLOCK_BYTES, _LEAST_READ_BYTES = 2**20, 2**26, 512


class NpyHeader(NamedTuple):
    """What an `.npy` file says of its array, which is known to fit in the file."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int


def open_npy(file: StoredFile, cache: Cache) -> dict[str, StoredArray]:
    """Returns the file's columns, or its one array under the file's name without its extension."""
    with intact(file.path), file.open(cache) as stream:
        header = read_header(stream, file.size)
    name = "" if header.dtype.names else os.path.splitext(os.path.basename(file.path))[0]
    return NpyArray(file, header, cache).fields(name)


class NpyArray(RawArray):
    """An array whose bytes follow one another from `header.offset` on, in a file or in `data`."""

    _place = 0  # tells it from the other arrays in its file

    def __init__(
        self, file: StoredFile, header: NpyHeader, cache: Cache, data: Column | None = None
    ) -> None:
        shape, fortran, dtype, self._offset = header
        super().__init__(file.path, shape, dtype)
        self._data = FileColumn.of_bytes([file], [file.size], cache) if data is None else data
        self.bottleneck, self._blocks = self._data.bottleneck, None
        # With one long axis, the two orders are the same.
        self.fortran = fortran and sum(size > 1 for size in shape) > 1
        if self.fortran and self.row_bytes:  # Each row is spread over the whole array.
            rows = max(_BLOCK_BYTES // self.row_bytes, _LEAST_READ_BYTES // dtype.itemsize)
            self.block_rows = rows = max(min(rows, _LARGEST_BLOCK_BYTES // self.row_bytes), 1)
            name = ("npy rows", self._place, rows)
            blocks = Blocks(cache, [file], name, functools.partial(self._block, rows))
            self._blocks = BlockColumn(shape, dtype, rows, blocks)
            self.bottleneck = self._blocks.bottleneck
        elif data is None and shape:
            self.in_file = FileColumn([file], [self._offset], shape[:1], shape[1:], dtype, cache)

    def fields(self, name: str) -> dict[str, StoredArray]:
        """Returns the array as a field, or as one for each of its columns."""
        if self.dtype.hasobject:
            return {name: StoredArray(self, self.shape, np.dtype(object), pickled=True)}
        columns = columns_of(name, StoredArray.of(self))
        return {name: with_plain_type(column) for name, column in columns.items()}

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        if (column := self.in_file if self._blocks is None else self._blocks) is not None:
            return column.read(starts, counts, out)
        out, size = self.empty(counts.sum(), out), self.row_bytes
        self._data.read(starts * size + self._offset, counts * size, bytes_in(out))
        return out

    def load(self, out: np.ndarray) -> None:
        if self.fortran:
            out[...] = self._block(len(self), 0)
        else:
            super().load(out)

    def _block(self, size: int, block: int) -> np.ndarray:
        """Reads a block of `size` rows of an array in Fortran order."""
        start, item = block * size, self.dtype.itemsize
        count = min(size, len(self) - start)
        out = np.empty((*self.shape[:0:-1], count), self.dtype)
        offsets = (np.arange(self.row_bytes // item) * len(self) + start) * item + self._offset
        self._data.read(offsets, np.full(len(offsets), count * item), bytes_in(out))
        return out.T


def read_header(file: IO[bytes], size: int) -> NpyHeader:
    """Reads the header at the start of a stream of `size` bytes, within an `intact` block."""
    if not size:
        raise ValueError("it is empty")
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its format version is {version}")
    prefix = file.read(2 if version == (1, 0) else 4)
    length = int.from_bytes(prefix, "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes")
    header = _parse_header(prefix + file.read(length), version[0])
    shape, _, dtype, offset = header
    needed, found = math.prod(shape) * dtype.itemsize, size - offset
    if min(shape, default=0) < 0 or (needed > found and not dtype.hasobject):
        raise ValueError(f"{dtype} {shape} needs {needed:,} bytes, and it has {found:,}")
    if not needed and max(shape) > _MAX_EMPTY_AXIS:
        raise ValueError(f"it claims the shape {shape}, and holds no values")
    return header


@functools.lru_cache(maxsize=4096)
def _parse_header(text: bytes, version: int) -> NpyHeader:
    offset = npy_format.MAGIC_LEN + len(text)
    if version == 3:  # It differs from 2 only in spelling the names of columns in UTF-8.
        escaped = text[4:].decode().encode("ascii", "backslashreplace")
        length = int.from_bytes(text[:4], "little") + len(escaped) - len(text[4:])
        text = length.to_bytes(4, "little") + escaped
    read = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(io.BytesIO(text))
    if dtype.shape or not dtype.itemsize:
        raise ValueError(f"no array has the type {dtype}")
    # This takes no memory, and refuses a shape that not even an empty array can have.
    size = min(dtype.itemsize, 32)
    np.ndarray(shape, f"V{size}", bytes(size), strides=[0] * len(shape))
    return NpyHeader(shape, fortran, restored_dtype(dtype), offset)


@contextlib.contextmanager
def intact(path: str) -> Iterator[None]:
    """Turns a parser's errors in the block into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(
            f"{path!r} is truncated or damaged: {error}. Download or save it again."
        ) from error
