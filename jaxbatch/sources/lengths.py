"""What a variable-length source says of its rows before any is read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.protocol import Source

Axis = int | Mapping[str, int]
Lengths = Int32[np.ndarray, " rows"]


def time_axes_of(source: Source) -> Mapping[str, int]:
    """Returns the time axis of each variable-length field. A fixed-size source has none."""
    return getattr(source, "time_axes", None) or {}


def lengths_of(source: Source) -> Lengths | None:
    """Returns each row's length, if the source knows them."""
    lengths = getattr(source, "lengths", None)
    return None if lengths is None else as_lengths(lengths, len(source))


def as_lengths(value: Any, rows: int) -> Lengths:
    """Checks that `value` holds one length for each row."""
    lengths = np.asarray(value)
    if lengths.shape != (rows,) or (rows and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold one integer for each of the {rows:,} rows, but it is "
            f"{lengths.dtype} of shape {lengths.shape}."
        )
    for bound in (lengths.min(initial=0), lengths.max(initial=0)):
        arguments.integer("Each of lengths", int(bound), 0, MAX_SIZE)
    return lengths.astype(np.int32, copy=False)


def name_of(source: Source, row: int) -> str:
    """Names a row for a message."""
    names = getattr(source, "names", None)
    return f"Row {row}" if names is None else f"Row {row} ({names[row]!r})"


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
