"""`.npy` files that each hold one sequence, and so are read whole."""

import io
import math
import sys

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats import npy
from jaxbatch.formats.named_files import NamedFiles
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

_START_BYTES = 4_096  # a page, and far more than the header of any array of numbers


def header_of(file: StoredFile) -> npy.NpyHeader:
    """Reads only the header, which must describe numbers that the file has room for."""
    header = _header(file, file.read(0, _START_BYTES), file.size)
    if not is_numeric(header.dtype):
        raise DataError(
            f"{file.path!r} holds {header.dtype}, which a device cannot hold. Save it as numbers."
        )
    return header


def claimed_shape(files: NamedFiles, name: str) -> tuple[int, ...]:
    """Returns the shape in the header of a file that may be cut short, or `()` if it has none."""
    try:
        file = files.file(name)
        return _header(file, file.read(0, _START_BYTES), sys.maxsize).shape
    except SourceError:
        raise
    except DataError:
        return ()


def load(file: StoredFile, cache: Cache) -> np.ndarray:
    """Like `np.load`, for a file that `header_of` has accepted."""
    content = np.empty(file.size, np.uint8)
    file.read_into(content.data, [(0, 0, file.size)], cache)
    shape, fortran, dtype, offset = _header(file, content[:_START_BYTES].tobytes(), file.size)
    values = np.frombuffer(content, dtype, math.prod(shape), offset)
    return values.reshape(shape, order="F" if fortran else "C")


def _header(file: StoredFile, start: bytes, size: int) -> npy.NpyHeader:
    with npy.intact(file.path):
        return npy.read_header(io.BytesIO(start), size)
