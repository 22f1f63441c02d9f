"""What a feature's rows are like, and how a run of records becomes a block of them."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.casting import checked_cast
from jaxbatch.columns.ragged import Shape, format_shape, with_time
from jaxbatch.formats.records.examples.parsing import Examples, Kind, Values, joined
from jaxbatch.formats.records.examples.record_files import MOST_RECORD_BYTES, Run
from jaxbatch.storage.buffers import bytes_in

_IN_PLACE_BYTES = 512  # values that are smaller on average are copied into their block
_NO_VALUES = np.zeros((0, 2), np.int64)


class Feature(NamedTuple):
    """A feature, as all records have it.

    Attributes:
        kind: What the records store.
        dtype: That of its rows. It is `object` for bytes and text.
        shape: A row's, of which the first axis may be `None`.
        encoding: `"text"` for UTF-8, `"bytes"` for numbers that are stored as an array's bytes, or
            `"zlib"` if those are compressed too.
        filling: What a bad row of a fixed size holds. `None` promises that there is none.
        is_optional: Whether a record may lack it, and is then no bad row.
    """

    name: str
    kind: Kind
    dtype: np.dtype
    shape: Shape = (None,)
    encoding: str = ""
    filling: Any = 0
    is_optional: bool = False

    @classmethod
    def as_stored(cls, name: str, kind: Kind, values: np.ndarray) -> "Feature":
        """Returns a list of any length, in the narrowest usual type that holds these values."""
        is_wide = kind == Kind.INTEGERS and checked_cast(values, np.dtype("i4"))[1] is not None
        dtype = {Kind.FLOATS: "f4", Kind.INTEGERS: "i8" if is_wide else "i4"}.get(kind, object)
        return cls(name, kind, np.dtype(dtype), is_optional=True)

    @property
    def key(self) -> str:
        """All that its blocks depend on, besides the records."""
        is_filled = None not in self.shape and self.filling is not None and not self.dtype.hasobject
        form = (self.shape, self.filling) if is_filled or self.encoding else None
        return ascii((self.name, int(self.kind), self.dtype.name, self.encoding, form))


class Block(NamedTuple):
    """A feature in a run of records.

    Attributes:
        values: Numbers end to end. For bytes, see `_bytes_block`.
        lengths: Each row's size along the axis that varies, or -1 if its record lacks the feature.
        faults: What is wrong with each record whose values do not suit the feature.
    """

    values: np.ndarray
    lengths: Int32[np.ndarray, " records"]
    faults: dict[int, str]


def block_of(feature: Feature, run: Run, examples: Examples, in_place: bool) -> Block:
    """Decodes a feature. `in_place` says whether bytes can later be read from the file."""
    nothing = Values(np.full(len(run.sizes), -1, np.int32), _NO_VALUES)
    counts, values = examples.features.get((feature.name, feature.kind), nothing)
    faults: dict[int, str] = {}
    for kind in Kind:
        if kind != feature.kind and (other := examples.features.get((feature.name, kind))):
            counts = np.where(other.counts == 0, 0, counts).astype(np.int32)
            fault = f"has {kind.name.lower()} in {feature.name!r}, not {feature.kind.name.lower()}"
            faults |= dict.fromkeys(np.flatnonzero(other.counts > 0).tolist(), fault)
    if feature.encoding in ("bytes", "zlib"):
        counts, values = _raw_arrays(feature, run.data, Values(counts, values), faults)
    step, varies = math.prod(with_time(feature.shape, 1)), None in feature.shape
    is_odd = (counts > 0) & (counts % max(step, 1) > 0) if varies else np.maximum(counts, 0) != step
    for row in np.flatnonzero(is_odd & ((counts >= 0) | (not feature.is_optional))).tolist():
        has = f"has {counts[row]:,} values in" if counts[row] >= 0 else "lacks"
        shape = format_shape(feature.shape)
        faults.setdefault(row, f"{has} {feature.name!r}, whose shape is {shape}")
    if is_odd.any():
        values = values[~is_odd.repeat(np.maximum(counts, 0))]
        counts = np.where(is_odd, -1, counts).astype(np.int32)
    if feature.dtype.hasobject:
        return Block(_bytes_block(run, Values(counts, values), in_place), counts, faults)
    values = _cast(feature, Values(counts, values.reshape(-1)), faults)
    if not varies and is_odd.any():
        sound, values = values, np.full((len(counts), step), feature.filling or 0, feature.dtype)
        values[~is_odd] = sound.reshape(-1, step)
    return Block(values.reshape(-1), counts // max(step, 1), faults)


def _cast(feature: Feature, found: Values, faults: dict[int, str]) -> np.ndarray:
    if feature.dtype == np.uint64:  # whose bits TFDS stores as an `int64`
        return found.values.astype(np.uint64)
    values, lost = checked_cast(found.values, feature.dtype)
    if lost is not None:
        rows = np.maximum(found.counts, 0).cumsum().searchsorted(np.flatnonzero(lost), "right")
        fault = f"has a value in {feature.name!r} that does not fit {feature.dtype}"
        faults |= dict.fromkeys(rows.tolist(), fault)
    return values.copy() if values.base is not None else values


def _raw_arrays(feature: Feature, data: bytes, found: Values, faults: dict[int, str]) -> Values:
    """Turns the bytes of arrays into their numbers."""
    records = np.arange(len(found.counts)).repeat(np.maximum(found.counts, 0))
    parts, counts = [], np.minimum(found.counts, 0)
    for record, (start, size) in zip(records.tolist(), found.values.tolist(), strict=True):
        try:
            part = data[start : start + size]
            if feature.encoding == "zlib":
                part = (inflater := zlib.decompressobj()).decompress(part, MOST_RECORD_BYTES)
                if not inflater.eof:
                    raise ValueError(f"it is cut off, or over {MOST_RECORD_BYTES:,} bytes")
            parts.append(np.frombuffer(part, feature.dtype))
            counts[record] += len(parts[-1])
        except (ValueError, zlib.error) as error:
            faults[record] = f"holds no array of {feature.dtype} in {feature.name!r} ({error})"
    return Values(counts, np.concatenate([np.zeros(0, feature.dtype), *parts]))


def _bytes_block(run: Run, found: Values, in_place: bool) -> np.ndarray:
    """Lays out a block that holds its own index, as `int64`.

    First comes where each row's heads begin, and where the last one's end. A head has a value's
    start in the block and its size. Then come the values. If they are large and stay in the file, a
    head has `~start` there instead.
    """
    counts, (starts, sizes) = np.maximum(found.counts, 0), found.values.T
    edges = 8 * (len(counts) + 1) + 16 * np.append(0, counts.cumsum(dtype=np.int64))
    parts: Sequence[np.ndarray] = ()
    if in_place and sizes.sum() >= _IN_PLACE_BYTES * len(sizes):
        places = ~(starts + run.shifts.repeat(counts))
    else:
        places, parts = edges[-1] + sizes.cumsum() - sizes, [joined(run.data, starts, sizes)]
    index = np.append(edges, np.column_stack([places, sizes])).astype("<i8")
    return np.concatenate([bytes_in(index), *parts])
