"""What a variable-length source says of its rows before any is read."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.tiled import Tiled

Axis = int | Mapping[str, int]
Lengths = Int32[np.ndarray, " rows"]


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
            f"None of the fields {arguments.listed(ranks)} has a time axis. For rows of a fixed "
            "size, give the loader a dict of arrays."
        )
    return {name: arguments.integer(f"axis of {name!r}", a, -64, 63) for name, a in axes.items()}
