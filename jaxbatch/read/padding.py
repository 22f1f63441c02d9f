"""Copies rows of different lengths into an array of one width."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped

from jaxbatch.sources.ragged import Deferred, Flat, Framed, Interleaved, Ragged, with_time
from jaxbatch.storage.buffers import aligned_empty

# A gather costs a few ns a frame. It beats copying each row if frames are this large or this few.
_LARGE_FRAME_BYTES, _FEW_FRAMES = 64, 512


class Places(NamedTuple):
    """For each sequence: `counts` frames from `starts` on go to row `slots`, at `offsets`."""

    slots: Int64[np.ndarray, " n"]
    offsets: Int64[np.ndarray, " n"] | None  # None if each sequence begins its own row
    starts: Int64[np.ndarray, " n"]
    counts: Int64[np.ndarray, " n"]

    def take(self, some: Int64[np.ndarray, " m"]) -> "Places":
        """Returns the places of some of the sequences."""
        offsets = None if self.offsets is None else self.offsets[some]
        return Places(self.slots[some], offsets, self.starts[some], self.counts[some])


def pad(
    ragged: Ragged, places: Places, rows: int, width: int, fill: Shaped[np.ndarray, ""]
) -> Shaped[np.ndarray, "rows ..."]:
    """Returns an array of `fill`'s type, which holds it wherever no sequence goes."""
    out = aligned_empty((rows, *with_time(ragged.row_shape, width)), fill.dtype)
    one_each = places.offsets is None and len(ragged) == rows
    if one_each and isinstance(ragged, Framed) and _can_gather(ragged, width, fill):
        _gather(ragged, places, width, out)
        return out
    timed = out.swapaxes(1, ragged.axis + 1)
    timed[:, places.counts.min() if one_each else 0 :] = fill
    _copy_each(ragged, places, timed)
    return out


def _copy_each(ragged: Ragged, places: Places, timed: Shaped[np.ndarray, "rows time ..."]) -> None:
    if isinstance(ragged, Interleaved):
        for part, at in ragged.parts:
            _copy_each(part, places.take(at), timed)
        return
    arrays: Iterable[np.ndarray] = ragged
    axis, starts, counts = ragged.axis, places.starts.tolist(), places.counts.tolist()
    if isinstance(ragged, Deferred):
        arrays, starts = map(ragged.window, range(len(ragged)), starts, counts), [0] * len(starts)
    offsets = 0 * places.slots if places.offsets is None else places.offsets
    columns = arrays, places.slots.tolist(), offsets.tolist(), starts, counts
    for array, slot, offset, start, count in zip(*columns, strict=True):
        frames = array.swapaxes(0, axis) if axis else array
        timed[slot, offset : offset + count] = frames[start : start + count]


def _can_gather(ragged: Framed, width: int, fill: Shaped[np.ndarray, ""]) -> bool:
    blank = ragged.frames[-1:]
    pays = blank.nbytes >= _LARGE_FRAME_BYTES or ragged.lines * width <= _FEW_FRAMES
    return pays and blank.dtype == fill.dtype and blank.tobytes() == fill.tobytes() * blank.size


def _gather(ragged: Framed, places: Places, width: int, out: np.ndarray) -> None:
    """Copies and pads in one call, during which other threads can run."""
    frames, times = ragged.frames, np.arange(width)
    lines = ragged.lengths[:, None] * np.arange(ragged.lines)
    firsts = (ragged.starts + places.starts)[:, None] + lines
    steps = np.where(times < places.counts[:, None], times, len(frames))  # clipped to the last
    chosen = (firsts[:, :, None] + steps[:, None]).reshape(-1)
    frames.take(chosen, axis=0, out=out.reshape(len(chosen), *frames.shape[1:]), mode="clip")


def windows(
    ragged: Ragged, starts: Int64[np.ndarray, " rows"], width: int
) -> Shaped[np.ndarray, "rows width"] | None:
    """Copies `width` values from each row's start on, if they lie in one array that long.

    Past a row's end they are the next row's, so the device must zero them.
    """
    if isinstance(ragged, Interleaved) and ragged.is_flat:
        out = aligned_empty((len(ragged), width), ragged.dtype)
        for part, at in ragged.parts:
            if (own := windows(part, starts[at], width)) is None:
                return None
            out[at] = own
        return out
    if not isinstance(ragged, Flat):
        return None
    values, starts = ragged.values, ragged.starts + starts
    if starts.max() + width > len(values):
        return None
    window = np.dtype((np.void, width * values.itemsize))  # as one item, it is one memcpy
    every = np.ndarray(len(values) - width + 1, window, values, 0, values.strides)
    return every[starts].view(values.dtype).reshape(-1, width)
