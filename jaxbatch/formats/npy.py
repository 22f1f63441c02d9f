"""Arrays in `.npy` and `.npz` files. Pickled content is never loaded."""

import contextlib
import functools
import io
import lzma
import math
import os
import shutil
import struct
import sys
import tempfile
import threading
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Integer, Shaped
from numpy.lib import format as npy_format

from jaxbatch.errors import DataError
from jaxbatch.formats.stored import StoredArray
from jaxbatch.storage import spans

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
_COPY_BYTES = 2**22
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_MAX_DEFLATE_RATIO = 1_032  # the most that the method can achieve


class Header(NamedTuple):
    """What an `.npy` file says of its array, which is known to fit in the file."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int


def header_of(path: str) -> Header:
    """Reads only the header."""
    with spans.opened(path) as file, _intact(path):
        return _read_header(file, os.fstat(file.fileno()).st_size)


def claimed_shape(path: str) -> tuple[int, ...]:
    """Returns the shape in the header of a file that may be cut short, or `()` if it has none."""
    with contextlib.suppress(*_DAMAGE), open(path, "rb") as file:
        return _read_header(file, sys.maxsize).shape
    return ()


def load(path: str) -> np.ndarray:
    """Like `np.load`, but it never parses the same header twice."""
    with spans.opened(path) as file:
        with _intact(path):
            shape, fortran, dtype, offset = _read_header(file, os.fstat(file.fileno()).st_size)
        if dtype.hasobject:
            raise DataError(f"{path!r} holds pickled Python objects. Save it as numbers.")
        values = np.empty(math.prod(shape), dtype)
        spans.fill(path, file.fileno(), values.view(np.uint8).data, [(offset, 0, values.nbytes)])
    return values.reshape(shape, order="F" if fortran else "C")


def open_npy(path: str) -> dict[str, StoredArray]:
    """Returns the file's one array, under the file's name without its extension."""
    with _intact(path), open(path, "rb") as file:
        name = os.path.splitext(os.path.basename(path))[0]
        return {name: _Npy(path, file, os.path.getsize(path))}


def open_npz(path: str) -> dict[str, StoredArray]:
    """Returns the archive's arrays by name."""
    arrays: dict[str, StoredArray] = {}
    with _intact(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name, extension = os.path.splitext(member.filename)
            if extension == ".npy" and not os.path.basename(name).startswith("._"):
                with archive.open(member) as file:
                    arrays[name] = _Member(path, file, member)
    return arrays


class _Npy(StoredArray):
    """An array whose bytes lie one after another in a file."""

    def __init__(self, path: str, file: IO[bytes], size: int) -> None:
        shape, self._fortran, dtype, self._offset = _read_header(file, size)
        super().__init__(path, shape, dtype)

    def load(self) -> np.ndarray:
        with _intact(self.path), self._stream() as file:
            return np.asarray(npy_format.read_array(file, allow_pickle=False), order="C")

    def _stream(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return open(self.path, "rb")

    def _raw(self) -> contextlib.AbstractContextManager[io.FileIO]:
        return spans.opened(self.path)

    def _read(self, rows: Integer[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
        with self._raw() as file:
            if self._fortran:  # each row is spread over the whole file
                whole = np.memmap(file, self.dtype, "r", self._offset, self.shape, order="F")
                return np.array(whole[rows])
            out = np.empty((len(rows), *self.shape[1:]), self.dtype)
            buffer = out.reshape(-1).view(np.uint8).data
            size = self.nbytes // self.shape[0]
            starts, stops = (np.array(ends, np.int64) for ends in spans.consecutive(rows))
            offsets = self._offset + rows[starts] * size
            parts = spans.spans_of(offsets, starts * size, (stops - starts) * size)
            spans.fill(self.path, file.fileno(), buffer, parts)
            return out


class _Member(_Npy):
    """An array in a zip archive. To read single rows, a compressed one is inflated to disk."""

    def __init__(self, path: str, file: IO[bytes], member: zipfile.ZipInfo) -> None:
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}
        most = min(member.compress_size, os.path.getsize(path))
        if member.file_size > most * ratio.get(member.compress_type, member.file_size):
            raise ValueError(f"{member.filename!r} claims {member.file_size:,} bytes in {most:,}")
        super().__init__(path, file, member.file_size)
        self._member = member
        self._inflated: io.FileIO | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        if self._member.compress_type != zipfile.ZIP_STORED:
            self._inflated = self._inflate()
            return
        with _intact(self.path), open(self.path, "rb") as file:
            # The data follow a 30-byte header that ends with the sizes of two fields after it.
            file.seek(self._member.header_offset)
            name_size, extra_size = struct.unpack("<26xHH", file.read(30))
            self._offset += file.tell() + name_size + extra_size

    def _inflate(self) -> io.FileIO:
        folder, size = tempfile.gettempdir(), self._member.file_size
        if size > shutil.disk_usage(folder).free:
            raise DataError(
                f"{self._member.filename!r} in {self.path!r} inflates to {size:,} bytes, more than "
                f"is free in {folder!r}. Point TMPDIR at a larger disk, or save it uncompressed."
            )
        inflated = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, inflated.close)
        with self._stream() as file:
            while True:
                with _intact(self.path):  # not around the write: a full disk is no damage
                    piece = memoryview(file.read(_COPY_BYTES))
                if not piece:
                    return inflated
                while piece:
                    piece = piece[inflated.write(piece) :]

    @contextlib.contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(self.path) as archive, archive.open(self._member) as file:
            yield file

    @contextlib.contextmanager
    def _raw(self) -> Iterator[io.FileIO]:
        if self._inflated is None:
            with super()._raw() as file:
                yield file
        else:
            with self._lock:  # all threads share this file's position
                yield self._inflated


def _read_header(file: IO[bytes], size: int) -> Header:
    if not size:
        raise ValueError("it is empty")
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its format version is {version}")
    prefix = file.read(2 if version == (1, 0) else 4)
    length = int.from_bytes(prefix, "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes")
    header = _parse_header(prefix + file.read(length), version == (1, 0))
    shape, _, dtype, offset = header
    needed, found = math.prod(shape) * dtype.itemsize, size - offset
    if min(shape, default=0) < 0 or (needed > found and not dtype.hasobject):
        raise ValueError(f"{dtype} {shape} needs {needed:,} bytes, and it has {found:,}")
    return header


@functools.lru_cache(maxsize=4096)
def _parse_header(text: bytes, old: bool) -> Header:
    # Version 3 differs from 2 only in how it spells the names of structured fields.
    read = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(io.BytesIO(text))
    if dtype.shape or not dtype.itemsize:
        raise ValueError(f"no array has the type {dtype}")
    # This takes no memory, and refuses a shape that not even an empty array can have.
    size = min(dtype.itemsize, 32)
    np.ndarray(shape, f"V{size}", bytes(size), strides=[0] * len(shape))
    return Header(shape, fortran, dtype, npy_format.MAGIC_LEN + len(text))


@contextlib.contextmanager
def _intact(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(
            f"{path!r} is truncated or damaged: {error}. Download or save it again."
        ) from error
