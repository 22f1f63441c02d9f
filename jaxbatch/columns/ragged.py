"""Rows that differ in length, on their way from a column to the loader that pads them."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from jaxbatch.errors import DataError
from jaxbatch.offsets import Numbers, Offsets

Shape = tuple[int | None, ...]  # None stands for the time axis


class Ragged:
    """A list of arrays that have the same shape but for their time axis.

    Args:
        arrays: They are not copied. With time as the first axis, each may also be an object that
            gives an array when it is sliced, so that a crop reads only its part.
        lengths: Each one's size along the time axis.
        row_shape: Their shape, with `None` for that axis.
        dtype: A type that holds them all.
    """

    is_flat = False  # whether `padding.windows` can copy it
    is_unread = False  # whether `arrays` would first have to read some

    def __init__(
        self, arrays: Sequence[Any], lengths: Numbers, row_shape: Shape, dtype: np.dtype
    ) -> None:
        self.arrays, self.lengths, self.row_shape, self.dtype = arrays, lengths, row_shape, dtype

    @staticmethod
    def of(
        name: str, arrays: list[np.ndarray], axis: int, numbers: Iterable[int] | None = None
    ) -> "Ragged":
        """Checks that the arrays differ only along `axis`. `numbers` names their rows in errors."""
        # An empty Python list says nothing of the type or of the other axes.
        told = [array for array in arrays if array.shape != (0,)] or arrays
        axis = 0 if told[0].shape == (0,) else axis
        if not -told[0].ndim <= axis < told[0].ndim:
            raise ValueError(
                f"Field {name!r} has rows of shape {told[0].shape}, which have no axis {axis}. "
                "Give the axis along which their lengths differ."
            )
        axis %= told[0].ndim
        row_shape = without_time(told[0].shape, axis)
        dtype = np.result_type(*{array.dtype for array in told})
        if len(told) < len(arrays):
            empty = np.zeros(with_time(row_shape, 0), dtype)
            arrays = [empty if array.shape == (0,) else array for array in arrays]
        shapes = [array.shape for array in arrays]
        if odd := {shape for shape in set(shapes) if without_time(shape, axis) != row_shape}:
            rows = zip(range(len(shapes)) if numbers is None else numbers, shapes, strict=True)
            row, shape = next((row, shape) for row, shape in rows if shape in odd)
            raise DataError(
                f"Field {name!r} has shape {shape} in row {row}, but {format_shape(row_shape)} in "
                f"another. Rows may differ only along axis {axis}: fix the row, or the axis."
            )
        return Ragged(arrays, np.array([s[axis] for s in shapes], np.int64), row_shape, dtype)

    @property
    def axis(self) -> int:
        """The time axis of each array."""
        return self.row_shape.index(None)

    @property
    def shape(self) -> Shape:
        """The count of arrays, and then `row_shape`."""
        return (len(self), *self.row_shape)

    @property
    def nbytes(self) -> int:
        """The bytes in all the arrays."""
        return math.prod(with_time(self.row_shape, int(self.lengths.sum()))) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[at] for at in range(len(self))[row]]
        array = self.arrays[row]
        return np.asarray(array if isinstance(array, np.ndarray) else array[:], self.dtype)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return repr(list(self))

    def take(self, rows: Numbers) -> "Ragged":
        """Returns some of the arrays."""
        arrays = self.arrays
        chosen = [arrays[row] for row in rows.tolist()]
        return Ragged(chosen, self.lengths[rows], self.row_shape, self.dtype)

    def copy(self) -> "Ragged":
        """Returns the same values in new arrays."""
        arrays = [array.copy() for array in self]
        return Ragged(arrays, self.lengths, self.row_shape, self.dtype)

    def frames(self) -> Shaped[np.ndarray, "total ..."]:
        """Returns the values of one array after another's, as `frame_layout` describes."""
        lines, frame = frame_layout(self.row_shape)
        values = np.concatenate([array.reshape(-1) for array in self])
        return values.reshape(lines * int(self.lengths.sum()), *frame)


class Buffer(NamedTuple):
    """Some of a `Packed`'s arrays.

    Attributes:
        frames: Their values, as `frame_layout` describes, and perhaps those of other rows.
        starts: Each one's first frame.
        rows: Which of the arrays they are.
    """

    frames: Shaped[np.ndarray, "total ..."]
    starts: Numbers
    rows: Numbers | slice


class Packed(Ragged):
    """Arrays that lie whole in a few buffers, so that padding needs no Python work for each."""

    def __init__(
        self, buffers: list[Buffer], lengths: Numbers, row_shape: Shape, dtype: np.dtype
    ) -> None:
        self.buffers, self.lengths, self.row_shape, self.dtype = buffers, lengths, row_shape, dtype
        self.is_flat, self._is_compact = row_shape == (None,), False

    @classmethod
    def within(
        cls, frames: np.ndarray, starts: Numbers, lengths: Numbers, row_shape: Shape
    ) -> "Packed":
        """Takes arrays in one buffer, and guards it from writes, since it may be a cache's own."""
        frames = frames.view()
        frames.flags.writeable = False
        return cls([Buffer(frames, starts, slice(None))], lengths, row_shape, frames.dtype)

    @classmethod
    def end_to_end(cls, frames: Shaped[np.ndarray, "total ..."], lengths: Numbers) -> "Packed":
        """Takes the frames of one array after another's, where time is the first axis."""
        packed = cls.within(frames, lengths.cumsum() - lengths, lengths, (None, *frames.shape[1:]))
        packed._is_compact = True
        return packed

    @functools.cached_property
    def arrays(self) -> list[np.ndarray]:  # type: ignore[override]
        """A view of each array."""
        lines, arrays = frame_layout(self.row_shape)[0], np.empty(len(self), object)
        for frames, starts, rows in self.buffers:
            bounds = zip(starts.tolist(), self.lengths[rows].tolist(), strict=True)
            views = (frames[start : start + lines * length] for start, length in bounds)
            arrays[rows] = np.fromiter(views, object, len(starts))
        if self.axis == 0:
            return arrays.tolist()
        shapes = (with_time(self.row_shape, length) for length in self.lengths.tolist())
        return [*map(np.ndarray.reshape, arrays, shapes)]

    def frames(self) -> Shaped[np.ndarray, "total ..."]:
        return self.buffers[0].frames if self._is_compact else super().frames()


class Interleaved(Ragged):
    """The arrays of several `parts`, each with their places. Those that are unread stay so."""

    is_unread = True

    def __init__(
        self, parts: list[tuple[Ragged, Numbers]], lengths: Numbers, dtype: np.dtype
    ) -> None:
        self.parts, self.lengths, self.dtype = parts, lengths, dtype
        self.row_shape = parts[0][0].row_shape

    @functools.cached_property
    def arrays(self) -> list[Any]:  # type: ignore[override]
        """Each array."""
        arrays = [array for part, _ in self.parts for array in part.arrays]
        return [arrays[at] for at in np.concatenate([own for _, own in self.parts]).argsort()]

    def take(self, rows: Numbers) -> "Interleaved":
        order = np.concatenate([own for _, own in self.parts]).argsort()
        groups = Offsets([len(part) for part, _ in self.parts]).group(order[rows])
        parts = [(self.parts[number][0].take(own), at) for number, at, own in groups]
        return Interleaved(parts, self.lengths[rows], self.dtype)


def interleaved(name: str, parts: list[tuple[Any, Numbers]], dtype: np.dtype) -> Ragged:
    """Joins several `Ragged`s, each of which comes with the places of its arrays."""
    reads, places = zip(*parts, strict=True)
    order, first = np.empty(sum(map(len, places)), np.int64), reads[0]
    order[np.concatenate(places)] = np.arange(len(order))
    if len({read.row_shape for read in reads}) > 1:  # only a bad or an empty row leads here
        return Ragged.of(name, [row for read in reads for row in read], first.axis).take(order)
    lengths = np.concatenate([read.lengths for read in reads])
    if any(read.is_unread for read in reads):
        return Interleaved(parts, lengths[order], dtype)
    if not all(isinstance(read, Packed) for read in reads):
        arrays = [array for read in reads for array in read.arrays]
        return Ragged(arrays, lengths, first.row_shape, dtype).take(order)
    buffers = [one._replace(rows=own[one.rows]) for read, own in parts for one in read.buffers]
    return Packed(buffers, lengths[order], first.row_shape, dtype)


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenates the fields of several reads."""

    def join(name: str, reads: list[Any]) -> Any:
        if not isinstance(reads[0], Ragged):
            return np.concatenate(reads)
        if not any(read.is_unread for read in reads):
            return Ragged.of(name, [row for read in reads for row in read], reads[0].axis)
        edges = itertools.pairwise(Offsets([*map(len, reads)]).edges)
        placed = [(read, np.arange(*ends)) for read, ends in zip(reads, edges, strict=True)]
        return interleaved(name, placed, np.result_type(*{read.dtype for read in reads}))

    return {name: join(name, [part[name] for part in parts]) for name in parts[0]} if parts else {}


def frame_layout(row_shape: Shape) -> tuple[int, tuple[int, ...]]:
    """Returns how many runs of frames a row is in C order, and the shape of a frame.

    A frame is all that follows the time axis, or the whole row if there is none.

    >>> frame_layout((3, None, 25, 1))
    (3, (25, 1))
    """
    sizes = with_time(row_shape, 1)
    axis = row_shape.index(None) if None in row_shape else -1
    return math.prod(sizes[: max(axis, 0)]), sizes[axis + 1 :]


def without_time(shape: Shape, axis: int) -> Shape:
    """Puts `None` at `axis`, if the shape has one."""
    if not -len(shape) <= axis < len(shape):
        return shape
    return (*shape[:axis], None, *shape[axis % len(shape) + 1 :])


def with_time(shape: Shape, length: int) -> tuple[int, ...]:
    """Puts `length` in place of `None`, if the shape has one."""
    return tuple(length if size is None else size for size in shape)


def format_shape(shape: Shape) -> str:
    """Writes a shape for a message.

    >>> format_shape((3, None))
    '(3, T)'
    """
    return str(shape).replace("None", "T")
