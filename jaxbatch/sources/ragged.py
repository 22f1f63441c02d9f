"""A field whose rows differ in length, between a source and the loader that pads it."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
from jaxtyping import Int64, Integer, Shaped

from jaxbatch.errors import DataError

Shape = tuple[int | None, ...]  # None stands for the time axis


class Ragged(abc.ABC):
    """A list of arrays that have the same shape but for `axis`.

    Attributes:
        lengths: Each array's size along `axis`.
        dtype: A type that holds them all.
        row_shape: Their shape, with `None` at `axis`.
        is_flat: Whether they are all in `Flat`s.
    """

    lengths: Int64[np.ndarray, " n"]
    axis: int
    dtype: np.dtype
    row_shape: Shape
    is_flat = False

    @abc.abstractmethod
    def array(self, row: int) -> np.ndarray:
        """Returns one of the arrays."""

    def window(self, row: int, start: int, count: int) -> np.ndarray:
        """Returns `count` frames of one array, from `start` on."""
        return self.array(row)[(slice(None),) * self.axis + (slice(start, start + count),)]

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self.array(at) for at in range(len(self))[row]]
        return self.array(row)

    def __repr__(self) -> str:
        return repr(list(self))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.array, range(len(self)))

    @property
    def shape(self) -> Shape:
        """The count of arrays, and then `row_shape`."""
        return (len(self), *self.row_shape)

    @property
    def nbytes(self) -> int:
        """The bytes in all the arrays."""
        return math.prod(with_time(self.row_shape, int(self.lengths.sum()))) * self.dtype.itemsize

    def copy(self) -> "Ragged":
        """Returns the same values in new arrays."""
        return Listed("", [array.astype(self.dtype) for array in self], self.axis)


class Listed(Ragged):
    """Separate arrays, which are not copied. `numbers` names their rows in an error."""

    def __init__(
        self, name: str, arrays: list[np.ndarray], axis: int, numbers: Iterable[int] | None = None
    ) -> None:
        # An empty Python list says nothing of the type or of the other axes.
        told = [array for array in arrays if array.shape != (0,)] or arrays
        axis = 0 if told[0].shape == (0,) else axis
        if not -told[0].ndim <= axis < told[0].ndim:
            raise ValueError(
                f"Field {name!r} has rows of shape {told[0].shape}, which have no axis {axis}. "
                "Give the axis along which their lengths differ."
            )
        self.axis = axis = axis % told[0].ndim
        self.row_shape = without_time(told[0].shape, axis)
        self.dtype = np.result_type(*{array.dtype for array in told})
        if len(told) < len(arrays):
            empty = np.zeros(with_time(self.row_shape, 0), self.dtype)
            arrays = [empty if array.shape == (0,) else array for array in arrays]
        shapes = [array.shape for array in arrays]
        if odd := {shape for shape in set(shapes) if without_time(shape, axis) != self.row_shape}:
            rows = zip(range(len(shapes)) if numbers is None else numbers, shapes, strict=True)
            row, shape = next((row, shape) for row, shape in rows if shape in odd)
            raise DataError(
                f"Field {name!r} has shape {shape} in row {row}, but "
                f"{format_shape(self.row_shape)} in another. Rows may differ only along axis "
                f"{axis}: fix the row, or the axis."
            )
        self.lengths = np.array([shape[axis] for shape in shapes], np.int64)
        self._arrays = arrays

    def array(self, row: int) -> np.ndarray:
        return self._arrays[row]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._arrays)

    @classmethod
    def checked(
        cls,
        arrays: list[np.ndarray],
        lengths: Int64[np.ndarray, " n"],
        row_shape: Shape,
        dtype: np.dtype,
    ) -> Self:
        """Takes arrays that are known to be as described."""
        ragged = cls.__new__(cls)
        ragged._arrays, ragged.lengths, ragged.dtype = arrays, lengths, dtype
        ragged.row_shape, ragged.axis = row_shape, row_shape.index(None)
        return ragged

    def take(self, rows: Integer[np.ndarray, " n"]) -> Self:
        """Returns some of the arrays."""
        arrays = [self._arrays[row] for row in rows.tolist()]
        return self.checked(arrays, self.lengths[rows], self.row_shape, self.dtype)


class Flat(Ragged):
    """Stretches of one long array, which can be padded with no Python work for each."""

    is_flat = True

    def __init__(
        self,
        values: Shaped[np.ndarray, " total"],
        starts: Int64[np.ndarray, " n"],
        lengths: Int64[np.ndarray, " n"],
    ) -> None:
        self.values, self.starts, self.lengths = values, starts, lengths
        self.axis, self.dtype, self.row_shape = 0, values.dtype, (None,)

    def array(self, row: int) -> np.ndarray:
        return self.values[self.starts[row] : self.starts[row] + self.lengths[row]]


class Framed(Ragged):
    """Arrays that lie whole in `frames`, in C order. A frame is all that follows the time axis.

    The last frame is no array's. It holds the value that they are likely to be padded with.

    Attributes:
        lines: How many runs of frames each array has: the product of its axes before time.
    """

    def __init__(
        self,
        frames: Shaped[np.ndarray, "total ..."],
        starts: Int64[np.ndarray, " n"],
        lengths: Int64[np.ndarray, " n"],
        row_shape: Shape,
    ) -> None:
        self.frames, self.starts, self.lengths = frames.view(), starts, lengths
        self.frames.flags.writeable = False
        self.axis, self.dtype, self.row_shape = row_shape.index(None), frames.dtype, row_shape
        self.lines = math.prod(with_time(row_shape, 1)[: self.axis])

    def array(self, row: int) -> np.ndarray:
        start, length = int(self.starts[row]), int(self.lengths[row])
        shape = with_time(self.row_shape, length)
        return self.frames[start : start + self.lines * length].reshape(shape)


class Deferred(Ragged):
    """Arrays that are read only when they are asked for, so that a crop reads only its part.

    `load(row, start, count)` returns those frames of one array.
    """

    def __init__(
        self,
        load: Callable[[int, int, int], np.ndarray],
        lengths: Int64[np.ndarray, " n"],
        row_shape: Shape,
        dtype: np.dtype,
    ) -> None:
        self._load, self.lengths, self.dtype = load, lengths, dtype
        self.row_shape, self.axis = row_shape, row_shape.index(None)

    def array(self, row: int) -> np.ndarray:
        return self._load(row, 0, int(self.lengths[row]))

    def window(self, row: int, start: int, count: int) -> np.ndarray:
        return self._load(row, start, count)


class Interleaved(Ragged):
    """The arrays of several reads of one row shape. Each comes with its arrays' places here."""

    def __init__(
        self, parts: list[tuple[Ragged, Int64[np.ndarray, " _n"]]], dtype: np.dtype
    ) -> None:
        self.parts, self.dtype = parts, dtype
        self.axis, self.row_shape = parts[0][0].axis, parts[0][0].row_shape
        self.is_flat = all(part.is_flat for part, _ in parts)
        self.lengths = np.empty(sum(len(places) for _, places in parts), np.int64)
        for part, places in parts:
            self.lengths[places] = part.lengths

    def array(self, row: int) -> np.ndarray:
        part, own = self._origins[range(len(self))[row]]
        return part.array(own).astype(self.dtype, copy=False)

    def window(self, row: int, start: int, count: int) -> np.ndarray:
        part, own = self._origins[row]
        return part.window(own, start, count).astype(self.dtype, copy=False)

    @functools.cached_property
    def _origins(self) -> dict[int, tuple[Ragged, int]]:
        return {
            at: (part, own) for part, places in self.parts for own, at in enumerate(places.tolist())
        }


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenates the fields of several reads."""
    return {
        name: Listed(name, [row for part in parts for row in part[name]], first.axis)
        if isinstance(first, Ragged)
        else np.concatenate([part[name] for part in parts])
        for name, first in (parts[0] if parts else {}).items()
    }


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
