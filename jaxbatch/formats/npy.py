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

from jaxbatch.errors import DataError
from jaxbatch.formats.byte_ranges import Blocks, ByteRanges, bytes_in, room_for
from jaxbatch.formats.decoding import columns_of, restored_dtype, with_plain_type
from jaxbatch.formats.stored import Counts, RawArray, Reading, StoredArray
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import Read, StoredFile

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


class Header(NamedTuple):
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
    return NpyArray(file, header).fields(name)


class NpyArray(RawArray):
    """An array whose bytes lie one after another in a file, from `header.offset` on."""

    def __init__(self, file: StoredFile, header: Header) -> None:
        super().__init__(file.path, header.shape, header.dtype)
        self.file, self.offset, self.is_remote = file, header.offset, file.is_remote
        # With one long axis, the two orders are the same.
        self.fortran = header.fortran and sum(size > 1 for size in header.shape) > 1
        if self.fortran and self.row_bytes:
            rows = max(_BLOCK_BYTES // self.row_bytes, _LEAST_READ_BYTES // self.dtype.itemsize)
            self.block_rows = max(min(rows, _LARGEST_BLOCK_BYTES // self.row_bytes), 1)

    def fields(self, name: str) -> dict[str, StoredArray]:
        """Returns the array as a field, or as one for each of its columns."""
        if self.dtype.hasobject:
            return {name: StoredArray(self, self.shape, np.dtype(object), pickled=True)}
        columns = columns_of(name, StoredArray.of(self))
        return {name: with_plain_type(column) for name, column in columns.items()}

    def stretches(self, starts: Counts, counts: Counts, reading: Reading) -> np.ndarray:
        out, ranges = room_for(self, starts, counts)
        if not self.fortran:
            self.fill(out, ranges, reading)
        elif self.block_rows:  # Each row is spread over the whole array, so blocks are cached.
            key, size = ("npy rows 1", self.offset), self.block_rows * self.row_bytes
            load = functools.partial(self._block, self.block_rows, reading.cache)
            Blocks([self.file], key, size, load).read(ranges, out, reading.cache)
        return out

    def load(self, cache: Cache) -> np.ndarray:
        return self._block(self.shape[0], cache, 0) if self.fortran else super().load(cache)

    def fill(self, out: np.ndarray, ranges: ByteRanges, reading: Reading) -> None:
        """Reads ranges of the array's bytes, in the order that they are stored in."""
        reading.pending.append(Read(self.file, bytes_in(out).data, ranges.spans(self.offset)))

    def _block(self, size: int, cache: Cache, block: int) -> np.ndarray:
        """Reads a block of `size` rows of an array in Fortran order."""
        start, rows, item = block * size, self.shape[0], self.dtype.itemsize
        count = min(size, rows - start)
        out = np.empty((*self.shape[:0:-1], count), self.dtype)
        offsets = (np.arange(self.row_bytes // item) * rows + start) * item
        ranges = ByteRanges.end_to_end(offsets, np.full(len(offsets), count * item))
        with Reading(cache) as reading:
            self.fill(out, ranges, reading)
        return np.ascontiguousarray(out.T)


def read_header(file: IO[bytes], size: int) -> Header:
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
def _parse_header(text: bytes, version: int) -> Header:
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
    return Header(shape, fortran, restored_dtype(dtype), offset)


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
