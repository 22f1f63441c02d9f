"""Arrays that grow on disk, and then become the contiguous datasets of an HDF5 file.

HDF5 only lays the file out, in memory. Python does all the writing, because the HDF5 library
cannot close a file on a full disk, and may then crash the process.
"""

import io
import math
import reprlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import IO, Any

import h5py
import numpy as np

from jaxbatch.threads import Pool

_COPY_ITEMS = 2**16


class Spool:
    """An array that is appended to in an open file, and widens to the widest type it is given."""

    def __init__(self, file: IO[bytes], dtype: str, row_shape: tuple[int, ...] = ()) -> None:
        self.dtype = np.dtype(dtype)
        self._file, self._row_shape = file, row_shape
        self._counts = {self.dtype: 0}  # the values stored in each type, in the file's order

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self._counts.values()) // math.prod(self._row_shape), *self._row_shape

    def append(self, rows: np.ndarray) -> None:
        if rows.itemsize > self.dtype.itemsize:
            self.dtype = rows.dtype.newbyteorder("<")
            self._counts[self.dtype] = 0
        self._file.write(rows.astype(self.dtype, copy=False).tobytes())
        self._counts[self.dtype] += rows.size

    def pieces(self) -> Iterator[bytes]:
        """Yields all the values, in the widest type."""
        self._file.seek(0)
        for dtype, count in self._counts.items():
            for start in range(0, count, _COPY_ITEMS):
                stored = self._file.read(min(_COPY_ITEMS, count - start) * dtype.itemsize)
                yield np.frombuffer(stored, dtype).astype(self.dtype, copy=False).tobytes()


class Attributes(UserDict[str, Any]):
    """Refuses what HDF5 cannot store when it is set, rather than once all the values are in."""

    def __setitem__(self, name: str, value: Any) -> None:
        try:
            _lay_out(_Outline(), {}, {name: value})
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"HDF5 cannot store {reprlib.repr(value)} as the attribute {name!r}. Give a "
                "number, a string such as json.dumps makes, or an array of under 64 kB."
            ) from error
        super().__setitem__(name, value)


def write_hdf5(path: str, spools: Mapping[str, Spool], attributes: Mapping[str, Any]) -> None:
    """Writes a dataset for each spool."""
    outline = _Outline()
    offsets = _lay_out(outline, spools, attributes)
    with open(path, "wb") as file:
        for name, offset in offsets.items():
            file.seek(offset)
            file.writelines(spools[name].pieces())
        file.truncate(outline.size)
        # The signature goes last, so that an unfinished file is not HDF5 at all.
        for offset, piece in sorted(outline.writes, key=lambda write: write[0] == 0):
            file.seek(offset)
            file.write(piece)


class _Outline(io.RawIOBase):
    """Stands for a new file, and notes what is written where."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._place = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        """HDF5 reads back what has left its cache, as large attributes do."""
        found = bytearray(len(buffer))
        for offset, piece in self.writes:
            start = max(offset - self._place, 0)
            part = piece[max(self._place - offset, 0) :][: max(len(found) - start, 0)]
            found[start : start + len(part)] = part
        memoryview(buffer)[:] = found
        self._place += len(found)
        return len(found)

    def write(self, piece: Any) -> int:
        self.writes.append((self._place, bytes(piece)))
        self.size = max(self.size, self.seek(len(piece), io.SEEK_CUR))
        return len(piece)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._place if size is None else size
        return self.size


def _lay_out(
    outline: _Outline, spools: Mapping[str, Spool], attributes: Mapping[str, Any]
) -> dict[str, int]:
    """Writes all but the values, and returns where those of each dataset belong."""

    def work() -> dict[str, int]:
        with h5py.File(outline, "w", alignment_threshold=1, alignment_interval=8) as file:
            file.attrs.update(attributes)
            for name, spool in spools.items():
                plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                plan.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
                file.create_dataset(name, spool.shape, spool.dtype, dcpl=plan)
            return {name: file[name].id.get_offset() for name in spools if file[name].size}

    with Pool(1) as pool:  # where Ctrl-C cannot land inside HDF5
        return pool.result(pool.submit(work))
