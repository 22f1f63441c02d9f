"""Turns the rows that a step plans into the dense host arrays of its batch."""

import contextlib
import math
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxbatch.columns.padding import Places, pad, windows
from jaxbatch.columns.ragged import Packed, Ragged, with_time
from jaxbatch.errors import DataError
from jaxbatch.offsets import Numbers
from jaxbatch.permutation import crop_starts
from jaxbatch.plan.shapes import Shapes, Widths, too_long_error
from jaxbatch.plan.slots import Slots
from jaxbatch.read.schema import Schema, cast
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows


class Collated(NamedTuple):
    """The fields of some slots.

    Attributes:
        slots: As planned, but for rows that turned out to be too long and were dropped.
        too_long: Which slots had a row that was cut or dropped, if any could.
    """

    fields: Fields
    slots: Slots
    too_long: Bool[np.ndarray, " slots"] | None = None


class Collator:
    """Reads rows, checks them, pads or packs them, and adds filler.

    Attributes:
        length_fields: For each length axis, the fields that hold its lengths.
        added: The `int32` fields that it adds to the source's, with a value for each sequence.
        unzeroed: The fields whose padding holds other rows' values, for the device to zero.
    """

    def __init__(self, source: BaseSource, schema: Schema, shapes: Shapes) -> None:
        self._source, self._schema, self._shapes = source, schema, shapes
        self._too_long, self._left = shapes.options.too_long, shapes.options.padding_side == "left"
        self._wanted = frozenset(schema.shapes)
        self.length_fields = [shapes.length_fields(axis) for axis in range(len(shapes.axes))]
        own = ["start"] * (self._too_long in ("crop", "keep_end", "split") and len(shapes.axes) < 2)
        pairs = zip(shapes.lengths or (), shapes.shapes[-1].widths, strict=False)
        self._cuts = self._too_long != "drop" and any(own.max() > width for own, width in pairs)
        self._adds_start = bool(own)
        self.added = [*(name for names in self.length_fields for name in names), *own]
        self.unzeroed = () if shapes.packed or self._left else schema.flat
        for name in [*own, *["segment_ids", "position_ids"] * shapes.packed]:
            if name in schema.shapes:
                raise ValueError(
                    f"The source has a field {name!r}, and with these options the loader adds one "
                    "of that name. Rename the source's."
                )

    def slot_bytes(self, widths: Widths | list[float], leave_out: Container[str] = ()) -> float:
        """Returns the size of one slot's fields at these widths."""
        size: dict[str, float] = {
            name: self._schema.dtypes[name].itemsize * math.prod(with_time(shape, 1))
            for name, shape in self._schema.shapes.items()
        }
        for names, width in zip(self._shapes.axes, widths, strict=True):
            size |= {name: size[name] * width for name in names}
        return sum(own for name, own in size.items() if name not in leave_out)

    def read(self, slots: Slots, widths: Widths) -> Collated:
        """Returns the fields of these slots."""
        return self.collate(self.fetch(slots), slots, widths)

    def fetch(self, slots: Slots, is_retry: bool = False) -> Fields:
        """Returns the slots' rows as the source has them, once their shapes are known to fit."""
        rows, keys = slots.rows.reshape(-1), slots.keys.reshape(-1, 2)
        if rows.min() < 0:
            rows, keys = rows[rows >= 0], keys[rows >= 0]
        if not rows.size:
            return {}
        # A retry reads at once, since only then can `fetch_rows` tell a bad row from an outage.
        how = {"may_defer": True, "in_part": self._cuts and not is_retry}
        request = Request(rows.astype(np.int64), keys, self._wanted, is_retry, **how)
        if slots.starts is not None:  # a source that gives whole rows gives each just once
            pairs = np.column_stack([rows, keys.view(np.int64)]).view("V16")[:, 0]
            _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
            if len(firsts) < len(rows):
                fields = self._schema.check(fetch_rows(self._source, request.take(firsts)))
                return {name: _taken(field, places) for name, field in fields.items()}
        return self._schema.check(fetch_rows(self._source, request))

    def collate(self, fields: Fields, slots: Slots, widths: Widths) -> Collated:
        """Lays out `fields`, which has an entry for each row that the slots hold."""
        real = slots.rows >= 0 if self._shapes.packed else slots.rows[:, 0] >= 0
        if not fields:
            return Collated(self._filler(real.shape, widths), slots)
        schema = self._schema
        dense = {
            name: schema.cast(name, array)
            for name, array in fields.items()
            if name not in schema.time_axes
        }
        if not widths:
            return Collated({name: _spread(array, real) for name, array in dense.items()}, slots)
        rows = slots.rows.reshape(real.shape)[real].astype(np.int64)
        lengths = [self._lengths(axis, fields, rows, w) for axis, w in enumerate(widths)]
        too_long: Any = None
        if self._too_long not in ("raise", "split"):
            over = np.logical_or.reduce([own > w for own, w in zip(lengths, widths, strict=True)])
            too_long = _spread(over, real).reshape(len(real), -1).any(axis=1)
            if self._too_long == "drop" and over.any():
                fits = np.flatnonzero(~over)
                kept = {n: _taken(a, fits) for n, a in fields.items()} if fits.size else {}
                collated = self.collate(kept, slots.without(too_long), widths)
                return collated._replace(too_long=too_long)
        out = {}
        for axis, width in enumerate(widths):
            places = self._places(lengths[axis], slots, real, width)
            dense |= dict.fromkeys(self.length_fields[axis], places.counts.astype(np.int32))
            if self._adds_start:
                dense["start"] = places.starts.astype(np.int32)
            for name in self._shapes.axes[axis]:
                out[name] = self._padded(name, fields[name], places, len(real), width)
        return Collated({n: _spread(a, real) for n, a in dense.items()} | out, slots, too_long)

    def _filler(self, slots: tuple[int, ...], widths: Widths) -> Fields:
        """Returns fields with no rows. `slots` is their count, and then segments if packed."""
        width_of = {n: w for names, w in zip(self._shapes.axes, widths, strict=True) for n in names}
        fields = {name: np.zeros(slots, np.int32) for name in self.added}
        for name, shape in self._schema.shapes.items():
            leading = slots[:1] if name in width_of else slots
            whole = (*leading, *with_time(shape, width_of.get(name, 0)))
            fields.setdefault(name, np.broadcast_to(self._schema.fills[name], whole))
        return fields

    def _padded(
        self, name: str, field: Ragged, places: Places, slots: int, width: int
    ) -> np.ndarray:
        fill, whole = self._schema.fills[name], places.offsets is None and len(field) == slots
        if field.dtype == np.uint64 and fill.dtype.kind == "i":  # no integer type holds both
            field = Ragged.of(
                name, [cast(name, row, np.dtype(np.int64)) for row in field], field.axis
            )
        if not np.can_cast(field.dtype, fill.dtype):  # then `cast` must see the real values
            fill = fill.astype(np.result_type(field.dtype, fill.dtype))
        if not (whole and isinstance(field, Packed) and field.is_flat):
            return self._schema.cast(name, pad(field, places, slots, width, fill))
        padded = windows(field, places.starts, width)
        if name in self.unzeroed:
            with contextlib.suppress(DataError):  # which another row's value may have caused
                return self._schema.cast(name, padded)
        is_real = np.arange(width) < places.counts[:, None]
        return self._schema.cast(name, np.where(is_real, padded, fill))

    def _places(
        self, lengths: Numbers, slots: Slots, real: Bool[np.ndarray, "slots ..."], width: int
    ) -> Places:
        at, counts = np.nonzero(real)[0], np.minimum(lengths, width)
        starts, offsets = np.zeros_like(counts), None
        if slots.starts is not None:
            starts = slots.starts.reshape(real.shape)[real].astype(np.int64)
            counts = np.minimum(lengths - starts, width)
        elif self._too_long == "keep_end":
            starts = lengths - counts
        elif self._too_long == "crop":
            high, low = slots.keys[at, 0].T
            starts = crop_starts((high, low), (lengths - counts).astype(np.uint32)).astype(np.int64)
        if self._shapes.packed:
            offsets = _spread(counts, real).cumsum(axis=1)[real] - counts
        return Places(at, width - counts if self._left else offsets, starts, counts)

    def _lengths(self, axis: int, fields: Fields, rows: Rows, width: int) -> Numbers:
        """Returns the rows' lengths along an axis, once all that states them is known to agree."""
        source, known = self._source.description, self._shapes.lengths
        first, *others = self._shapes.axes[axis]
        lengths = fields[first].lengths
        for name in others:
            if fields[name].lengths is not lengths and (fields[name].lengths != lengths).any():
                raise self._misaligned(fields, rows, first, name)
        stated = {f"its field {n!r}": fields[n] for n in self.length_fields[axis] if n in fields}
        if known is not None:
            stated = {"the source's lengths": known[axis][rows]} | stated
        for where, claim in stated.items():
            if claim.shape != lengths.shape or (claim != lengths).any():
                at = (lengths != claim).argmax() if claim.shape == lengths.shape else 0
                raise DataError(
                    f"{source.name_of(int(rows[at]))} has length {lengths[at]:,} in {first!r}, but "
                    f"{claim[at]} according to {where}. Make them agree."
                )
        if self._too_long == "raise" and lengths.max() > width:
            row = int(rows[lengths.argmax()])
            raise too_long_error(source, self._shapes, row, int(lengths.max()), width)
        return lengths

    def _misaligned(self, fields: Fields, rows: Rows, one: str, other: str) -> DataError:
        at = (fields[one].lengths != fields[other].lengths).argmax()
        axes, steady = self._schema.time_axes, self._schema.steady
        varying = {name: axis for name, axis in axes.items() if name not in steady}
        remedy = "If they are meant to differ, give lengths or width as a dict by field."
        if varying and (fixed := [name for name in (one, other) if name in steady]):
            remedy = (
                f"If {fixed[0]!r} has one shape in all rows, pass axis={varying}, or give a Table "
                f"a width for only those fields. {remedy}"
            )
        return DataError(
            f"{self._source.description.name_of(int(rows[at]))} has length "
            f"{fields[one].lengths[at]:,} in {one!r}, but {fields[other].lengths[at]:,} in "
            f"{other!r}. {remedy}"
        )


def _taken(field: np.ndarray | Ragged, places: Numbers) -> object:
    return field[places] if isinstance(field, np.ndarray) else field.take(places)


def _spread(array: np.ndarray, real: Bool[np.ndarray, "slots ..."]) -> np.ndarray:
    """Puts the array's rows where `real` is true, and zeros elsewhere."""
    if len(array) == real.size:
        return array.reshape(real.shape + array.shape[1:])
    out = np.zeros(real.shape + array.shape[1:], array.dtype)
    out[real] = array
    return out
