"""Arrays in `.npz` archives, compressed or not."""

import contextlib
import copy
import functools
import os
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays.npy import NpyArray, NpyHeader, intact, read_header
from jaxbatch.formats.arrays.stored import StoredArray, is_wanted, with_way_out
from jaxbatch.formats.inflating import BLOCK_BYTES, InflatedBlocks
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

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
                    arrays |= _open_member(file, stream, archive, member, cache).fields(name)
            except DataError as error:
                if isinstance(error, SourceError) or is_wanted(name, wanted):
                    raise with_way_out(error, file.path, name) from error
    return arrays


def _open_member(
    file: StoredFile,
    stream: IO[bytes],
    archive: zipfile.ZipFile,
    member: zipfile.ZipInfo,
    cache: Cache,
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
    return _ZippedArray(file, header, member, start, cache)


class _ZippedArray(NpyArray):
    """An array in a zip archive, whose data begin at `start`."""

    def __init__(
        self, file: StoredFile, header: NpyHeader, member: zipfile.ZipInfo, start: int, cache: Cache
    ) -> None:
        self._open = functools.partial(_content, file, member, cache)
        self._place, self._header_bytes, self._inflated = start, header.offset, None
        if member.compress_type == zipfile.ZIP_STORED:
            super().__init__(file, header._replace(offset=start + header.offset), cache)
            return
        if member.compress_type == zipfile.ZIP_DEFLATED:
            blocks: InflatedBlocks = _Bookmarked(cache, file, member, start)
        else:  # NumPy writes no other method, and theirs cannot be bookmarked.
            blocks = InflatedBlocks(
                cache,
                file,
                ("npz member", start),
                functools.partial(_blocks_of, file, member, cache),
            )
        self._inflated = blocks.column(member.file_size)
        super().__init__(file, header, cache, self._inflated)
        self.block_rows = self.block_rows or max(BLOCK_BYTES // max(self.row_bytes, 1), 1)

    def load(self, out: np.ndarray) -> None:
        """Goes through `zipfile`, which verifies the checksum."""
        stored = np.empty(self.shape[::-1], self.dtype) if self.fortran else out
        buffer = bytes_in(stored).data
        with self._open() as content:
            content.read(self._header_bytes)
            for start in range(0, len(buffer), 4 * BLOCK_BYTES):
                room = buffer[start : start + 4 * BLOCK_BYTES]
                room[:] = _exactly(content.read(len(room)), len(room))
        if self.fortran:
            out[...] = stored.T

    def prepare(self) -> None:
        """Inflates all into the cache. The last block is not kept until the checksum is right."""
        if (data := self._inflated) is not None:
            data.take(np.array([len(data) - 1]))


@contextlib.contextmanager
def _content(file: StoredFile, member: zipfile.ZipInfo, cache: Cache) -> Iterator[IO[bytes]]:
    with (
        intact(file.path),
        file.open(cache) as stream,
        zipfile.ZipFile(stream) as archive,
        archive.open(member) as content,
    ):
        yield content


def _blocks_of(file: StoredFile, member: zipfile.ZipInfo, cache: Cache) -> Iterator[bytes]:
    with _content(file, member, cache) as content:
        for start in range(0, member.file_size, BLOCK_BYTES):
            size = min(BLOCK_BYTES, member.file_size - start)
            yield _exactly(content.read(size), size)


class _Bookmarked(InflatedBlocks):
    """A deflated member. Bookmarks let it inflate again just the blocks that the cache has lost."""

    def __init__(self, cache: Cache, file: StoredFile, member: zipfile.ZipInfo, start: int) -> None:
        inflate = functools.partial(_blocks_of, file, member, cache)
        super().__init__(cache, file, ("npz member", start), inflate)
        self._member, self._start = member, start
        self._count = -(-member.file_size // BLOCK_BYTES)
        self._group_size = -(-self._count // _MOST_BOOKMARKS)
        self._bookmarks: dict[int, _Inflater] = {}  # by the block that each gives next
        self._is_first_pass = True  # which is usually the only one, and so leaves no bookmarks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bookmarks": {}}

    def group_of(self, block: int) -> int:
        return block // self._group_size

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        (file,), wanted = self.files, group * self._group_size
        is_first_pass, self._is_first_pass = self._is_first_pass, False
        with intact(file.path):
            first = max((block for block in [*self._bookmarks] if block <= wanted), default=0)
            fresh = _Inflater(file, self._member, self._start, self.cache)
            content = self._bookmarks.get(first, fresh).copy()
            for block in range(first, min(wanted + self._group_size, self._count)):
                size = min(BLOCK_BYTES, self._member.file_size - block * BLOCK_BYTES)
                data = _exactly(content.read(size), size)
                if not (is_first_pass or (block + 1) % self._group_size or size < BLOCK_BYTES):
                    self._bookmarks[block + 1] = content.copy()
                yield block, np.frombuffer(data, np.uint8)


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
