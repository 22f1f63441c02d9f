"""Copies rows of different lengths into an array of one width."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped

from jaxbatch.sources.gathering import aligned_empty
from jaxbatch.sources.ragged import Flat, Ragged

# Past this many bytes a row, it pays to fill only what its sequence leaves free.
_LARGE_ROW = 2**14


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
    alone = places.offsets is None and len(ragged) == rows
    if alone and isinstance(ragged, Flat) and ragged.dtype == fill.dtype and not fill:
        starts = ragged.starts + places.starts
        if starts.max() + width <= len(ragged.values):
            return _windows(ragged.values, starts, places.counts, width)
    out = aligned_empty((rows, *(width if s is None else s for s in ragged.row_shape)), fill.dtype)
    tails_only = alone and out[0].nbytes > _LARGE_ROW
    if not tails_only:
        out[...] = fill
    axis, timed = ragged.axis, out.swapaxes(1, ragged.axis + 1)
    offsets = 0 * places.slots if places.offsets is None else places.offsets
    columns = (column.tolist() for column in (places.slots, offsets, places.starts, places.counts))
    for array, slot, offset, start, count in zip(ragged, *columns, strict=True):
        frames = array.swapaxes(0, axis) if axis else array
        timed[slot, offset : offset + count] = frames[start : start + count]
        if tails_only:
            timed[slot, count:] = fill
    return out


def _windows(
    values: Shaped[np.ndarray, " total"],
    starts: Int64[np.ndarray, " rows"],
    counts: Int64[np.ndarray, " rows"],
    width: int,
) -> Shaped[np.ndarray, "rows width"]:
    """Copies `width` values from each start, and zeroes those past the count."""
    ones_then_zeros = np.zeros(2 * width, values.dtype)
    ones_then_zeros[:width] = 1
    out = aligned_empty((len(starts), width), values.dtype)
    mask = _every_window(ones_then_zeros, width)[width - counts]
    return np.multiply(_every_window(values, width)[starts], mask, out=out)


def _every_window(values: np.ndarray, width: int) -> np.ndarray:
    """Does what `sliding_window_view` does, without its checks."""
    return np.ndarray((len(values) - width + 1, width), values.dtype, values, 0, values.strides * 2)
