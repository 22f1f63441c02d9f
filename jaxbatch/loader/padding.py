"""Copies rows of different lengths into an array of one width."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped

from jaxbatch.sources.buffers import aligned_empty
from jaxbatch.sources.ragged import Flat, Ragged


class Places(NamedTuple):
    """For each sequence: `counts` frames from `starts` on go to row `slots`, at `offsets`."""

    slots: Int64[np.ndarray, " n"]
    offsets: Int64[np.ndarray, " n"] | None  # None if each sequence has a row to itself
    starts: Int64[np.ndarray, " n"]
    counts: Int64[np.ndarray, " n"]


def pad(
    ragged: Ragged, places: Places, rows: int, width: int, fill: Shaped[np.ndarray, ""]
) -> Shaped[np.ndarray, "rows ..."]:
    """Returns an array of `fill`'s type, which holds it wherever no sequence goes."""
    out = aligned_empty((rows, *(width if s is None else s for s in ragged.row_shape)), fill.dtype)
    axis, timed = ragged.axis, out.swapaxes(1, ragged.axis + 1)
    one_each = places.offsets is None and len(ragged) == rows
    timed[:, places.counts.min() if one_each else 0 :] = fill
    offsets = 0 * places.slots if places.offsets is None else places.offsets
    columns = (column.tolist() for column in (places.slots, offsets, places.starts, places.counts))
    for array, slot, offset, start, count in zip(ragged, *columns, strict=True):
        frames = array.swapaxes(0, axis) if axis else array
        timed[slot, offset : offset + count] = frames[start : start + count]
    return out


def windows(
    ragged: Ragged, starts: Int64[np.ndarray, " rows"], width: int
) -> Shaped[np.ndarray, "rows width"] | None:
    """Copies `width` values from each row's start on, if they lie in one array that long.

    Past a row's end they are the next row's, so the device must zero them.
    """
    if not isinstance(ragged, Flat):
        return None
    values, starts = ragged.values, ragged.starts + starts
    if starts.max() + width > len(values):
        return None
    window = np.dtype((np.void, width * values.itemsize))  # as one item, it is one memcpy
    every = np.ndarray(len(values) - width + 1, window, values, 0, values.strides)
    return every[starts].view(values.dtype).reshape(-1, width)
