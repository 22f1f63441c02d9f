"""Says how the batches of each shape are padded, and completes that padding on the device."""

import dataclasses

import jax.numpy as jnp

from jaxbatch.device.batch import Batch, Padding, Remark
from jaxbatch.ops.segments import ids_and_positions
from jaxbatch.plan.shapes import Shapes
from jaxbatch.read.collation import Collator
from jaxbatch.read.schema import Schema
from jaxbatch.sources.description import Description


def expand(batch: Batch) -> Batch:
    """Zeroes the padding that the host left, or adds a packed batch's segments and positions."""
    if (padding := batch.padding) is None:
        return batch
    fields = {
        name: jnp.where(batch.mask_of(name), batch[name], batch[name].dtype.type(0))
        for name in padding.unzeroed
    }
    if padding.packed:
        ids, positions = ids_and_positions(batch["length"], padding.widths[0][1])
        fields = {"position_ids": positions, "segment_ids": ids}
        padding = padding._replace(
            axes=(*padding.axes, *((name, 0) for name in fields)),
            widths=(*padding.widths, *((name, ids.shape[1]) for name in fields)),
        )
    padding = padding._replace(unzeroed=())
    return dataclasses.replace(batch, fields=batch.fields | fields, padding=padding)


def common_padding(
    source: Description, schema: Schema, shapes: Shapes, collator: Collator
) -> Padding:
    """Returns the layout that all shapes of a variable-length source share, with no widths."""
    names = sorted({*schema.shapes, *collator.added})
    return Padding(
        widths=(),
        axes=tuple((name, schema.time_axes.get(name)) for name in names),
        packed=shapes.packed,
        left=shapes.options.padding_side == "left",
        unaligned=Remark(_mismatch(source, schema, shapes)) if shapes.by_field else None,
        groups=shapes.axes if shapes.by_field and shapes.lengths else (),
        unzeroed=collator.unzeroed,
    )


def _mismatch(source: Description, schema: Schema, shapes: Shapes) -> str:
    """Says where the fields first differ in length, and what to do."""
    remedy = f"Use batch.mask_of({shapes.axes[0][0]!r}) and the like"
    found = [
        (int(differs.argmax()), axis)
        for axis, own in enumerate(shapes.lengths or ())
        if shapes.lengths and (differs := own != shapes.lengths[0]).any()
    ]
    if not found or not shapes.lengths:
        return f"They were given widths by field. {remedy}."
    (row, axis), lengths = min(found), shapes.lengths
    varying = {
        name: schema.time_axes[name]
        for names, own in zip(shapes.axes, lengths, strict=True)
        for name in names
        if own.min() < own.max()
    }
    fixed = varying and len(varying) < len(schema.time_axes)
    return (
        f"{source.name_of(row)} has length {lengths[0][row]:,} in {shapes.axes[0][0]!r}, but "
        f"{lengths[axis][row]:,} in {shapes.axes[axis][0]!r}. {remedy}, or mend the row if they "
        f"should agree.{f' If only some fields vary, pass axis={varying}.' if fixed else ''}"
    )
