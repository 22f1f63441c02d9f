"""An array of repeated pieces that holds each piece once, for the lengths of a mixture's rows."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from jaxbatch.offsets import Offsets


class Tiled(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for `concatenate([tile(piece, repeats) ...])`, which may not fit in memory.

    It has the few methods that planning needs. Any other NumPy call gets the whole array.

    >>> tiled = Tiled.of([(np.array([1, 5]), 10**9), (np.array([7]), 1)])
    >>> len(tiled), int(tiled[3]), (tiled > 4).sum()
    (2000000001, 5, 1000000001)
    """

    def __init__(self, values: np.ndarray, sizes: np.ndarray, repeats: np.ndarray) -> None:
        self.values, self._sizes, self._repeats = values, sizes, repeats
        self._rows, self._pieces = Offsets(sizes * repeats), Offsets(sizes)

    @classmethod
    def of(cls, pieces: Iterable[tuple[np.ndarray, int]]) -> "Tiled":
        """Takes each piece with how often it comes."""
        arrays, repeats = zip(*(pair for pair in pieces if pair[1] > 0), strict=True)
        return cls(np.concatenate(arrays), np.array([*map(len, arrays)]), np.array(repeats))

    def as_array(self) -> np.ndarray:
        """Returns itself, for the type checker to take as an array."""
        return cast(np.ndarray, self)

    def times(self) -> np.ndarray:
        """Returns how often each of `values` comes."""
        return self._repeats.repeat(self._sizes)

    def __len__(self) -> int:
        return self._rows.total

    def __getitem__(self, rows: Any) -> Any:
        if not isinstance(rows, Tiled):
            return self.values[self._places(rows)]
        kept = Offsets(rows.values).edges[self._pieces.edges]  # a mask, made from these values
        return Tiled(self.values[rows.values], np.diff(kept), self._repeats)

    def __setitem__(self, rows: Any, value: Any) -> None:
        """Sets rows in pieces that come once."""
        self.values[self._places(rows)] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pieces = np.split(self.values, self._pieces.edges[1:-1])
        return np.concatenate([*map(np.tile, pieces, self._repeats)], dtype=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        alike = all(np.isscalar(own) or self._is_tiled_like(own) for own in inputs)
        if method != "__call__" or options or not alike:
            return getattr(ufunc, method)(*map(np.asarray, inputs), **options)
        values = ufunc(*(own.values if isinstance(own, Tiled) else own for own in inputs))
        return Tiled(values, self._sizes, self._repeats)

    def min(self) -> Any:
        return self.values.min()

    def max(self) -> Any:
        return self.values.max()

    def any(self) -> bool:
        return bool(self.values.any())

    def all(self) -> bool:
        return bool(self.values.all())

    def sum(self, dtype: Any = None) -> int:
        return int(self.times() @ self.values)

    def mean(self) -> float:
        return self.sum() / len(self)

    def argmax(self) -> int:
        piece, within = self._pieces.locate(np.array([self.values.argmax()]))
        return int(self._rows.edges[piece[0]] + within[0])

    def _places(self, rows: Any) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else rows
        piece, within = self._rows.locate(np.asarray(rows, np.int64))
        return self._pieces.edges[piece] + within % self._sizes[piece]

    def _is_tiled_like(self, other: Any) -> bool:
        return isinstance(other, Tiled) and all(
            map(np.array_equal, (self._sizes, self._repeats), (other._sizes, other._repeats))
        )


def tally(array: np.ndarray | Tiled) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values, rising, and how often each comes."""
    if not isinstance(array, Tiled):
        return np.unique(array, return_counts=True)
    values, which = np.unique(array.values, return_inverse=True)
    return values, np.bincount(which, array.times()).astype(np.int64)
