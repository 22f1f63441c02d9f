"""Arrays in `.npz` archives, compressed or not."""

import contextlib
import copy
import functools
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.byte_ranges import Blocks, ByteRanges, bytes_in
from jaxbatch.formats.decoding import is_wanted, with_way_out
from jaxbatch.formats.npy import Header, NpyArray, intact, read_header
from jaxbatch.formats.stored import Reading, StoredArray
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

_BLOCK_BYTES = 2**20
_MAX_DEFLATE_RATIO = 1_032  # the most that the method can achieve
_MOST_BOOKMARKS = 256  # of a member, at about 100 kB each


def open_npz(
    file: StoredFile, wanted: Collection[str] | None, cache: Cache
) -> dict[str, StoredArray]:
    """Returns the archive's arrays by name. One that cannot be read is an error if `wanted`."""
    arrays: dict[str, StoredArray] = {}
    with intact(file.path), file.open(cache) as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            name, extension = os.path.splitext(member.filename)
            if extension != ".npy" or os.path.basename(name).startswith("._"):
                continue
            try:
                with intact(file.path):
                    arrays |= _open_member(file, stream, archive, member).fields(name)
            except DataError as error:
                if isinstance(error, SourceError) or is_wanted(name, wanted):
                    raise with_way_out(error, file.path, name) from error
    return arrays


def _open_member(
    file: StoredFile, stream: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> NpyArray:
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}
    most = min(member.compress_size, file.size)
    if member.file_size > most * ratio.get(member.compress_type, member.file_size):
        raise ValueError(f"{member.filename!r} claims {member.file_size:,} bytes in {most:,}")
    with archive.open(member) as content:
        header = read_header(content, member.file_size)
    # The data follow a 30-byte header that ends with the sizes of two fields after it.
    stream.seek(member.header_offset)
    start = member.header_offset + 30 + sum(struct.unpack("<26xHH", stream.read(30)))
    kind = _Member if member.compress_type == zipfile.ZIP_STORED else _CompressedMember
    return kind(file, header, member, start)


class _Member(NpyArray):
    """An array in a zip archive, whose data begin at `start`."""

    def __init__(
        self, file: StoredFile, header: Header, member: zipfile.ZipInfo, start: int
    ) -> None:
        super().__init__(file, header._replace(offset=start + header.offset))
        self._member, self._start, self._header_bytes = member, start, header.offset

    def load(self, cache: Cache) -> np.ndarray:
        """Goes through `zipfile`, which verifies the checksum."""
        out = np.empty(self.shape[::-1] if self.fortran else self.shape, self.dtype)
        buffer = bytes_in(out).data
        with self._content(cache) as content:
            content.read(self._header_bytes)
            for start in range(0, len(buffer), 4 * _BLOCK_BYTES):
                room = buffer[start : start + 4 * _BLOCK_BYTES]
                room[:] = _exactly(content.read(len(room)), len(room))
        return np.ascontiguousarray(out.T) if self.fortran else out

    @contextlib.contextmanager
    def _content(self, cache: Cache) -> Iterator[IO[bytes]]:
        with (
            intact(self.path),
            self.file.open(cache) as stream,
            zipfile.ZipFile(stream) as archive,
            archive.open(self._member) as content,
        ):
            yield content


class _CompressedMember(_Member):
    """Is inflated once from end to end, into the cache.

    Bookmarks along the way let it inflate again just a block that the cache has lost.
    """

    def __init__(
        self, file: StoredFile, header: Header, member: zipfile.ZipInfo, start: int
    ) -> None:
        super().__init__(file, header, member, start)
        self.block_rows = self.block_rows or max(_BLOCK_BYTES // max(self.row_bytes, 1), 1)
        self._last = (member.file_size - 1) // _BLOCK_BYTES
        self._lock = threading.Lock()
        self._bookmarks: dict[int, _Inflater] = {}  # by the block that each gives next
        self._seen = 0  # the blocks before this one have been put in the cache

    def __reduce__(self) -> tuple[Any, ...]:
        header = Header(self.shape, self.fortran, self.dtype, self._header_bytes)
        return type(self), (self.file, header, self._member, self._start)

    def prepare(self, cache: Cache) -> None:
        """Reads the last byte, which is not cached until the checksum has been verified."""
        last = ByteRanges.end_to_end(np.array([self._member.file_size - 1]), np.array([1]))
        self._blocks(cache).read(last, np.empty(1, np.uint8), cache)

    def fill(self, out: np.ndarray, ranges: ByteRanges, reading: Reading) -> None:
        shifted = ranges._replace(offsets=ranges.offsets + self._header_bytes)
        self._blocks(reading.cache).read(shifted, out, reading.cache)

    def _blocks(self, cache: Cache) -> Blocks:
        load = functools.partial(self._inflate, cache)
        return Blocks([self.file], ("npz member 1", self._start), _BLOCK_BYTES, load)

    def _inflate(self, cache: Cache, wanted: int) -> np.ndarray:
        with self._lock, intact(self.path), contextlib.ExitStack() as stack:
            first = max((block for block in self._bookmarks if block <= wanted), default=0)
            content: _Inflater | IO[bytes]
            if first:
                content = self._bookmarks[first].copy()
            elif self._member.compress_type == zipfile.ZIP_DEFLATED:
                content = _Inflater(self.file, self._member, self._start, cache)
            else:  # NumPy writes no other method, and theirs cannot be bookmarked.
                content = stack.enter_context(self._content(cache))
            for block in range(first, wanted + 1):
                size = min(_BLOCK_BYTES, self._member.file_size - block * _BLOCK_BYTES)
                values = np.frombuffer(_exactly(content.read(size), size), np.uint8)
                if self._seen <= block < wanted:
                    cache.put((*self._blocks(cache).key, block), values, costly=True)
                self._seen = max(self._seen, block + 1)
                spacing = self._last // _MOST_BOOKMARKS + 1
                if isinstance(content, _Inflater) and (block + 1) % spacing == 0:
                    self._bookmarks[block + 1] = content.copy()
        return values


class _Inflater:
    """Reads a deflated member as `zipfile` does, but can be copied at any point."""

    def __init__(self, file: StoredFile, member: zipfile.ZipInfo, start: int, cache: Cache) -> None:
        self._file, self._member, self._cache = file, member, cache
        self._position, self._stop = start, start + member.compress_size
        self._left, self._checksum = member.file_size, 0
        self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)

    def copy(self) -> "_Inflater":
        other = copy.copy(self)
        other._zlib = self._zlib.copy()
        return other

    def read(self, size: int) -> bytes:
        pieces = []
        while size and not self._zlib.eof:
            stop = min(self._position + 2**16, self._stop)
            deflated = self._file.read(self._position, stop, self._cache)
            pieces.append(self._zlib.decompress(deflated, size))
            self._position += len(deflated) - len(self._zlib.unconsumed_tail)
            size -= len(pieces[-1])
            if not (deflated or pieces[-1]):
                break
        data = b"".join(pieces)
        self._left, self._checksum = self._left - len(data), zlib.crc32(data, self._checksum)
        if not self._left and self._checksum != self._member.CRC:
            raise ValueError(f"{self._member.filename!r} fails its checksum")
        return data


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise ValueError("an array ends early")
    return data
