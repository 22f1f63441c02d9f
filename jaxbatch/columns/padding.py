"""Copies rows of different lengths into an array of one width."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from jaxbatch.columns.column import Column, ListColumn, scatter
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.columns.ragged import Interleaved, Packed, Ragged, Shape, frame_layout, with_time
from jaxbatch.offsets import Numbers
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.spans import Spans

# A gather costs a few ns a frame. It beats copying each row if frames are this large or this few.
_LARGE_FRAME_BYTES, _FEW_FRAMES = 64, 512
_PIECE_BYTES = 2**20


class Places(NamedTuple):
    """For each sequence: `counts` frames from `starts` on go to row `slots`, at `offsets`."""

    slots: Numbers
    offsets: Numbers | None  # None if each sequence begins its own row
    starts: Numbers
    counts: Numbers


class Unread(Ragged):
    """Arrays that are still in a `column` of their frames, from `starts` on.

    Padding reads each straight to its place, which saves a copy. Any other use first reads them.
    """

    is_unread = True

    def __init__(self, column: Column, starts: Numbers, lengths: Numbers, row_shape: Shape) -> None:
        self.column, self.starts, self.lengths = column, starts, lengths
        self.row_shape, self.dtype = row_shape, column.dtype

    @functools.cached_property
    def arrays(self) -> list[np.ndarray]:  # type: ignore[override]
        """Each array."""
        counts = self.lengths * frame_layout(self.row_shape)[0]
        frames = self.column.read(self.starts, counts)
        return Packed.within(frames, counts.cumsum() - counts, self.lengths, self.row_shape).arrays

    def take(self, rows: Numbers) -> "Unread":
        return Unread(self.column, self.starts[rows], self.lengths[rows], self.row_shape)


def unread(column: Column, rows: Numbers) -> Unread | None:
    """Returns some rows without reading them, if the column can later give a stretch of each."""
    if isinstance(column, PinnedColumn) and column.lengths is not None and not column.fits:
        column = column.column
    if not isinstance(column, ListColumn):
        return None
    return Unread(column.values, *column.ranges_of(rows), column.shape[1:])


def pad(
    ragged: Ragged, places: Places, rows: int, width: int, fill: Shaped[np.ndarray, ""]
) -> Shaped[np.ndarray, "rows ..."]:
    """Returns an array of `fill`'s type, which holds it wherever no sequence goes."""
    out = aligned_empty((rows, *with_time(ragged.row_shape, width)), fill.dtype)
    one_each = places.offsets is None and len(ragged) == rows
    if one_each and isinstance(ragged, Packed) and _can_gather(ragged, width, fill):
        _gather(ragged, places, width, out)
        return out
    out.swapaxes(1, ragged.axis + 1)[:, places.counts.min() if one_each else 0 :] = fill
    offsets = 0 * places.slots if places.offsets is None else places.offsets
    _copy(ragged, [places.slots, offsets, places.starts, places.counts], width, out)
    return out


def windows(ragged: Packed, starts: Numbers, width: int) -> Shaped[np.ndarray, "rows width"]:
    """Copies `width` values from each flat row's start on, which is faster than padding.

    Past a row's end they are the next row's, so the caller or the device must replace them.
    """
    if len(ragged.buffers) == 1 and isinstance(ragged.buffers[0].rows, slice):
        values, firsts, _ = ragged.buffers[0]
        return _windows(values, firsts + starts, width)
    out = aligned_empty((len(ragged), width), ragged.dtype)
    for values, firsts, rows in ragged.buffers:
        out[rows] = _windows(values, firsts + starts[rows], width)
    return out


def _windows(values: Shaped[np.ndarray, " total"], starts: Numbers, width: int) -> np.ndarray:
    last = len(values) - width  # the last start with a whole window after it
    if last < 0:
        return _windows(np.append(values, np.zeros(width, values.dtype)), starts, width)
    window = np.dtype((np.void, width * values.itemsize))  # as one item, it is one memcpy
    every = np.ndarray(last + 1, window, values, 0, values.strides)
    if starts.max() <= last:
        # Indexing makes a new array. A large one would stay in the worker's malloc arena, and
        # `take` has an `out` but would first copy all the windows.
        out = aligned_empty((len(starts), width), values.dtype)
        items, step = out.view(window)[:, 0], max(_PIECE_BYTES // window.itemsize, 1)
        for at in range(0, len(starts), step):
            items[at : at + step] = every[starts[at : at + step]]
        return out
    out, late = _windows(values, np.minimum(starts, last), width), starts > last
    tail = np.append(values[last:], np.zeros(width, values.dtype))
    out[late] = _windows(tail, starts[late] - last, width)
    return out


def _copy(ragged: Ragged, places: list[Numbers], width: int, out: np.ndarray) -> None:
    """Copies each sequence's frames. `places` has the four arrays of a `Places`."""
    if isinstance(ragged, Interleaved):
        for part, at in ragged.parts:
            _copy(part, [own[at] for own in places], width, out)
    elif isinstance(ragged, Unread):
        _read_into(ragged, Places(*places), width, out)
    else:
        axis, timed = ragged.axis, out.swapaxes(1, ragged.axis + 1)
        columns = (own.tolist() for own in places)
        for array, slot, offset, start, count in zip(ragged.arrays, *columns, strict=True):
            frames = array.swapaxes(0, axis) if axis else array
            timed[slot, offset : offset + count] = frames[start : start + count]


def _read_into(ragged: Unread, places: Places, width: int, out: np.ndarray) -> None:
    count, frame = frame_layout(ragged.row_shape)
    lines = np.arange(count)
    starts = (ragged.starts + places.starts)[:, None] + ragged.lengths[:, None] * lines
    targets = (places.slots * count * width + places.offsets)[:, None] + width * lines
    spans = Spans(starts.reshape(-1), targets.reshape(-1), places.counts.repeat(count))
    frames = out.reshape(len(out) * count * width, *frame)
    if ragged.dtype == out.dtype:
        ragged.column.read_spans(spans, frames)
    else:
        scatter(ragged.column.read(spans.starts, spans.counts), spans, frames)


def _can_gather(ragged: Packed, width: int, fill: Shaped[np.ndarray, ""]) -> bool:
    """Whether the frames lie in one buffer whose last frame holds `fill`, and a gather pays."""
    blank, lines = ragged.buffers[0].frames[-1:], frame_layout(ragged.row_shape)[0]
    pays = blank.nbytes >= _LARGE_FRAME_BYTES or lines * width <= _FEW_FRAMES
    is_blank = blank.dtype == fill.dtype and blank.tobytes() == fill.tobytes() * blank.size
    return pays and is_blank and len(blank) == 1 and isinstance(ragged.buffers[0].rows, slice)


def _gather(ragged: Packed, places: Places, width: int, out: np.ndarray) -> None:
    """Copies and pads in one call, during which other threads can run."""
    (frames, starts, _), times = ragged.buffers[0], np.arange(width)
    lines = ragged.lengths[:, None] * np.arange(frame_layout(ragged.row_shape)[0])
    firsts = (starts + places.starts)[:, None] + lines
    steps = np.where(times < places.counts[:, None], times, len(frames))  # clipped to the last
    chosen = (firsts[:, :, None] + steps[:, None]).reshape(-1)
    frames.take(chosen, axis=0, out=out.reshape(len(chosen), *frames.shape[1:]), mode="clip")
