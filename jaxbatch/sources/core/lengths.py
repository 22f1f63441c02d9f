"""What a variable-length source says of its rows before any is read."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.offsets import Offsets
from jaxbatch.permutation import MAX_SIZE

Axis = int | Mapping[str, int]
Lengths = Int32[np.ndarray, " rows"]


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


def lengths_or_width(lengths: Any, width: Any) -> Any:
    """Returns whichever of these two arguments is given, or `None`."""
    if lengths is not None and width is not None:
        raise ValueError("Give lengths or width, not both. The loader's max_width cuts rows.")
    return width if lengths is None else lengths


def check_no_padding(axis: Axis, fill: Any) -> None:
    """Refuses these arguments, for a source whose rows all have one shape."""
    if axis != 0 or fill is not None:
        raise ValueError("axis and fill are for variable-length records. Give lengths or width.")


def lengths_by_field(given: Any, fields: Collection[str], rows: int) -> dict[str, Lengths]:
    """Takes one list of lengths for all `fields`, or a dict. Equal ones come out as one array."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(fields, as_lengths(given, rows))
    if set(given) != set(fields):
        raise ValueError(
            f"lengths names {arguments.listed(given)}, but the variable-length fields are "
            f"{arguments.listed(fields)}. Give the lengths of each."
        )
    found: dict[str, Lengths] = {}
    for name in fields:
        own = as_lengths(given[name], rows)
        found[name] = next((other for other in found.values() if (other == own).all()), own)
    return found


def aligned_fields(lengths: Mapping[str, Lengths]) -> list[tuple[str, ...]]:
    """Groups the fields that share their lengths, in order of name."""
    groups: dict[int, tuple[str, ...]] = {}
    for name in sorted(lengths):
        groups[id(lengths[name])] = (*groups.get(id(lengths[name]), ()), name)
    return list(groups.values())


def map_lengths(
    function: Callable[[Lengths], Lengths], lengths: Mapping[str, Lengths] | None
) -> dict[str, Lengths] | None:
    """Applies a function to each field's lengths. Those that were aligned stay so."""
    if lengths is None:
        return None
    results = {names: function(lengths[names[0]]) for names in aligned_fields(lengths)}
    return {name: result for names, result in results.items() for name in names}


def as_given(lengths: Mapping[str, Lengths] | None) -> Lengths | dict[str, Lengths] | None:
    """Returns lengths as a source shows them: one array, unless the fields differ."""
    if lengths is None or len(aligned_fields(lengths)) > 1:
        return map_lengths(np.asarray, lengths)
    return np.asarray(next(iter(lengths.values())))


def as_lengths(value: Any, rows: int) -> Lengths:
    """Checks that `value` holds one length for each row."""
    if isinstance(value, Tiled) and len(value) == rows:
        return value.as_array()
    lengths = np.asarray(value)
    if lengths.shape != (rows,) or (rows and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold one integer for each of the {rows:,} rows, but it is "
            f"{lengths.dtype} of shape {lengths.shape}."
        )
    for bound in (lengths.min(initial=0), lengths.max(initial=0)):
        arguments.integer("Each of lengths", int(bound), 0, MAX_SIZE)
    return lengths.astype(np.int32, copy=False)


def choose_axes(axis: Axis, ranks: Mapping[str, int]) -> dict[str, int]:
    """Turns a source's `axis` argument into its `time_axes`, given the rank of each field's rows.

    >>> choose_axes(1, {"pose": 3, "frame_label": 1, "label": 0})
    {'pose': 1, 'frame_label': 0}
    """
    if isinstance(axis, Mapping):
        axes = {arguments.choice("field", name, ranks): value for name, value in axis.items()}
    else:
        axis = arguments.integer("axis", axis, -64, 63)
        axes = {name: axis if rank > 1 else 0 for name, rank in ranks.items() if rank}
    if not axes:
        raise ValueError(
            f"None of the fields {arguments.listed(ranks) or 'of numbers'} has a time axis. For "
            "rows of a fixed size, give the loader a dict of arrays."
        )
    return {name: arguments.integer(f"axis of {name!r}", a, -64, 63) for name, a in axes.items()}
