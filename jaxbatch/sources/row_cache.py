"""Keeps variable-length rows in one array a field, from which a batch is one gather."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from jaxbatch.sources.protocol import Rows
from jaxbatch.sources.ragged import Framed, Shape, with_time
from jaxbatch.storage.cache import Cache


class FieldLayout(NamedTuple):
    """What a field's rows are like, and what it is padded with."""

    shape: Shape
    dtype: np.dtype
    fill: int


class RowCache:
    """Takes rows as they come, while they fit in `budget` bytes. Any thread may use it."""

    def __init__(
        self, lengths: Integer[np.ndarray, " rows"], layouts: Sequence[FieldLayout], budget: int
    ) -> None:
        self._lengths, self._layouts, self._lock = lengths, layouts, threading.Lock()
        step = _bytes_a_step(layouts)
        self._room = min(int(lengths.sum(dtype=np.int64)), budget // max(step, 1))  # in time steps
        self._used, self._starts = 0, np.full(len(lengths), -1, np.int64)
        self._stores = []
        for shape, dtype, fill in layouts:
            axis, sizes = shape.index(None), with_time(shape, 1)
            lines, frame = math.prod(sizes[:axis]), sizes[axis + 1 :]
            frames = np.empty((self._room * lines + 1, *frame), dtype)  # untouched pages are free
            frames[-1] = fill
            self._stores.append((frames, lines))

    @classmethod
    def within(
        cls,
        cache: Cache,
        lengths: Integer[np.ndarray, " rows"],
        layouts: Sequence[FieldLayout],
        steps: int,
    ) -> "RowCache":
        """Returns the one that `cache` holds. `steps` is the sum of `lengths`."""
        size = min(steps * _bytes_a_step(layouts), cache.budget)
        return cache.whole("rows", size, lambda: cls(lengths, layouts, size)) or cls(
            lengths, layouts, 0
        )

    def has(self, rows: Rows) -> Bool[np.ndarray, " n"]:
        """Says which of the rows are kept."""
        return self._starts[rows] >= 0

    def add(self, row: int, arrays: Sequence[np.ndarray]) -> None:
        """Copies a row's array of each field, if there is room."""
        length = int(self._lengths[row])
        with self._lock:
            start, stop = self._used, self._used + length
            if self._starts[row] >= 0 or stop > self._room:
                return
            for (frames, lines), array in zip(self._stores, arrays, strict=True):
                frames[start * lines : stop * lines].reshape(array.shape)[...] = array
            self._used, self._starts[row] = stop, start

    def get(self, rows: Rows) -> list[Framed]:
        """Returns each field of rows that are kept, as views that cannot be written to."""
        starts, lengths = self._starts[rows], self._lengths[rows].astype(np.int64)
        return [
            Framed(frames, starts * lines, lengths, layout.shape)
            for (frames, lines), layout in zip(self._stores, self._layouts, strict=True)
        ]


def _bytes_a_step(layouts: Sequence[FieldLayout]) -> int:
    return sum(math.prod(with_time(layout.shape, 1)) * layout.dtype.itemsize for layout in layouts)
