"""Checks the loader's options for variable-length rows against a source, and settles them."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.least_padding import Buckets, choose_widths
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.lengths import Lengths, as_given
from jaxbatch.sources.protocol import Source

_DEFAULTS: dict[str, Any] = {
    "buckets": 8,
    "multiple_of": 1,
    "max_width": None,
    "pack": None,
    "max_segments": None,
    "too_long": "raise",
}


@dataclasses.dataclass(frozen=True)
class Sizing:
    """How rows of any length come to fit a batch. For a fixed-size source it has no widths."""

    widths: tuple[int, ...] = ()
    lengths: Lengths | None = None  # None if they show only as rows are read
    packed: bool = False
    too_long: str = "raise"
    max_segments: int | None = None

    def bucket_of(self) -> UInt8[np.ndarray, " rows"]:
        """Returns the narrowest width that each row fits in, or else the widest, by its place."""
        assert self.lengths is not None
        return np.searchsorted(np.array(self.widths[:-1], np.int32), self.lengths).astype(np.uint8)

    def settings(self) -> dict[str, Any]:
        """Returns what decides the batches, as a saved state holds it."""
        if not self.widths:
            return {}
        return {
            "widths": list(self.widths),
            "packed": self.packed,
            "too_long": self.too_long,
            "lengths": digest([self.lengths]),
        } | ({"max_segments": self.max_segments} if self.max_segments else {})


def make_sizing(source: Source, **options: Any) -> Sizing:
    """Takes those of the loader's options that `_DEFAULTS` names."""
    options = _DEFAULTS | options
    given = [name for name, value in options.items() if not np.array_equal(value, _DEFAULTS[name])]
    too_long = arguments.choice("too_long", options.pop("too_long"), ("raise", "truncate", "crop"))
    pack, lengths = options.pop("pack"), as_given(source.description.lengths)
    if not source.description.time_axes:
        if given:
            raise ValueError(
                f"{given[0]} is for variable-length sources, and the rows of this "
                f"{source.description.kind} have a fixed size. Leave it out, or use jb.Sequences."
            )
        return Sizing()
    if (segments := options.pop("max_segments")) is not None:
        if pack is None:
            raise ValueError("max_segments has no use without pack=, the width of a packed row.")
        segments = arguments.integer(
            "max_segments", segments, 1, arguments.integer("pack", pack, 1)
        )
    if lengths is None:
        return Sizing(_only_width(source, given, **options), None, False, too_long)
    if pack is None:
        known_bad = [row for row in source.description.faults if not lengths[row]]
        usable = np.delete(lengths, known_bad) if 0 < len(known_bad) < len(lengths) else lengths
        widths = choose_widths(usable, **options)
    elif clash := [name for name in given if name in options]:
        raise ValueError(f"pack sets the one width of all batches, so leave out {clash[0]}.")
    else:
        widths = (arguments.integer("pack", pack, 1, MAX_SIZE),)
    if too_long == "raise" and lengths.max() > widths[-1]:
        row, others = int(lengths.argmax()), int((lengths > widths[-1]).sum()) - 1
        raise too_long_error(source, row, int(lengths[row]), widths[-1], others)
    return Sizing(widths, lengths, pack is not None, too_long, segments)


def too_long_error(source: Source, row: int, length: int, width: int, others: int = 0) -> DataError:
    """Says that a row does not fit the widest batch."""
    more = f", and so do {others:,} other rows" if others else ""
    return DataError(
        f"{source.description.name_of(row)} has length {length:,}, which exceeds the width {width:,}{more}. "
        'Allow a larger width, or pass too_long="truncate" or too_long="crop".'
    )


def _only_width(
    source: Source, given: list[str], buckets: Buckets, multiple_of: int, max_width: int | None
) -> tuple[int]:
    kind, width = source.description.kind, source.description.width
    if width is None:
        raise TypeError(f"This {kind} has time_axes, so it needs lengths or a width as well.")
    width = arguments.integer("The source's width", width, 1, MAX_SIZE)
    widths = choose_widths(np.array([width]), buckets, multiple_of, max_width)
    if "pack" in given or len(widths) > 1:
        raise ValueError(
            f"Packing and buckets need every row's length, and this {kind} has only a width. "
            "Give it lengths instead."
        )
    return (widths[0],)
