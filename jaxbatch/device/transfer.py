"""The one jitted call that moves a batch to the device, expands it and transforms it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.device.batch import Batch, Padding, Remark
from jaxbatch.device.bypass import bypassing
from jaxbatch.device.dtypes import device_dtype
from jaxbatch.device.placement import Placement
from jaxbatch.ops.segments import ids_and_positions
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.read.collation import Collator
from jaxbatch.read.reader import HostBatch
from jaxbatch.read.schema import Schema
from jaxbatch.sources.description import Description

Transform = Callable[[Batch], Any] | None


class Transfer:
    """Turns a `HostBatch` into what the loader yields.

    NumPy arrays go to the device as the call's arguments, in a fraction of `device_put`'s time.

    Attributes:
        paddings: The layout of each shape of a variable-length source.
        counted: As a `Batch` has it.
        finish: What the call does on the device.
    """

    def __init__(
        self,
        source: Description,
        schema: Schema,
        shapes: Shapes,
        collator: Collator,
        placement: Placement,
        transform: Transform,
    ) -> None:
        self._placement = placement
        self._wide = {
            n: d for n, d in schema.dtypes.items() if d.itemsize >= 8 and d != np.complex64
        }
        self.counted = tuple(c for c in source.counted_by.items() if set(c) <= schema.shapes.keys())
        self.paddings = _paddings(source, schema, shapes, collator)
        # JAX shares compiled code between equal functions, and with it the batches' static parts.
        owner = object() if shapes.by_field else None
        self.finish = _Finish(transform, owner)
        self._call: Callable[[Batch], Any]
        if (sharding := placement.sharding) is None:
            self._call = _plain_call if self.finish == _Finish(None) else bypassing(self.finish)
        else:
            options: dict[str, Any] = {"out_shardings": sharding} if transform is None else {}
            self._call = jax.jit(self.finish, in_shardings=(sharding,), **options)

    def __call__(self, host: HostBatch) -> Any:
        self.check_types()
        padding = self.paddings.get(host.shape)
        batch = Batch(host.fields, host.bookkeeping, None, padding, self.counted)
        if getattr(jax.config, "jax_transfer_guard_host_to_device", "unknown") is None:
            return self._call(self._placement.put(batch, host.shape.rows))
        with jax.transfer_guard_host_to_device("allow"):  # to ask for a batch is to ask for this
            return self._call(self._placement.put(batch, host.shape.rows))

    def check_types(self) -> None:
        """Raises if JAX would now narrow a field, which it does without checking the values."""
        for name, dtype in self._wide.items():
            if device_dtype(dtype) != dtype:
                raise ValueError(
                    f"Field {name!r} is {dtype}, but jax_enable_x64 has been turned off since this "
                    "loader was made. Turn it on, or make the loader again."
                )

    def spec(self, filler: HostBatch) -> Any:
        """Describes the result for a batch of this shape, and leaves the call compiled for it."""

        def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = leaf.sharding if leaf.committed else None
            weak = jax.typeof(leaf).weak_type
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)

        return jax.tree.map(describe, self(filler))


@dataclasses.dataclass(frozen=True, eq=False)
class _Finish:
    """Expands and then transforms. It goes by the transform's identity, since not all can hash."""

    transform: Transform
    owner: object = None

    def __call__(self, batch: Batch) -> Any:
        return expand(batch) if self.transform is None else self.transform(expand(batch))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, _Finish) and other.owner is self.owner
        return same and getattr(other, "transform", None) is self.transform

    def __hash__(self) -> int:
        return id(self.transform)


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


def _paddings(
    source: Description, schema: Schema, shapes: Shapes, collator: Collator
) -> dict[BatchShape, Padding]:
    names = sorted({*schema.shapes, *collator.added})
    common = Padding(
        widths=(),
        axes=tuple((name, schema.time_axes.get(name)) for name in names),
        packed=shapes.packed,
        left=shapes.options.padding_side == "left",
        unaligned=Remark(_mismatch(source, schema, shapes)) if shapes.by_field else None,
        groups=shapes.axes if shapes.by_field and shapes.lengths else (),
        unzeroed=collator.unzeroed,
    )
    return {
        shape: common._replace(widths=tuple(sorted(widths)))
        for shape in shapes.shapes
        if (
            widths := [
                (n, w) for axis, w in zip(shapes.axes, shape.widths, strict=True) for n in axis
            ]
        )
    }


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


_plain_call = bypassing(_Finish(None))  # JAX keeps compiled code only while its function lives
