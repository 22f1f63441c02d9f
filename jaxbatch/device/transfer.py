"""The one jitted call that moves a batch to the device, expands it and transforms it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.device.batch import Batch, Timing
from jaxbatch.device.bypass import bypassing
from jaxbatch.device.placement import Placement
from jaxbatch.ops.segments import ids_and_positions
from jaxbatch.plan.shapes import Sizing
from jaxbatch.read.reader import HostBatch
from jaxbatch.read.schema import Layout

Transform = Callable[[Batch], Any] | None


class Delivery:
    """Turns a `HostBatch` into what the loader yields.

    NumPy arrays go to the device as the call's arguments, in a fraction of `device_put`'s time.

    Attributes:
        timings: The static part of a batch, by width.
        finish: What the call does on the device.
    """

    def __init__(
        self,
        layout: Layout,
        sizing: Sizing,
        added: list[str],
        placement: Placement,
        transform: Transform,
    ) -> None:
        self._layout, self._placement = layout, placement
        axes = tuple((name, layout.time_axes.get(name)) for name in {*layout.shapes, *added})
        facts = sizing.packed, tuple(sorted(axes)), () if sizing.packed else layout.windowed
        self.timings = {width: Timing(width, *facts) for width in sizing.widths}
        self.finish: Callable[[Batch], Any] = (
            expand if transform is None else _Transformed(transform)
        )
        self._call: Callable[[Batch], Any]
        if (sharding := placement.sharding) is None:
            self._call = _expand_call if transform is None else bypassing(self.finish)
        else:
            options: dict[str, Any] = {"out_shardings": sharding} if transform is None else {}
            self._call = jax.jit(self.finish, in_shardings=(sharding,), **options)

    def __call__(self, host: HostBatch) -> Any:
        self._layout.check_transferable()
        batch = Batch(host.fields, host.tags, self.timings.get(host.width))
        return self._call(self._placement.put(batch))

    def spec(self, filler: HostBatch) -> Any:
        """Describes the result for a batch of this shape, and leaves the call compiled for it."""

        def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = leaf.sharding if leaf.committed else None
            weak = jax.typeof(leaf).weak_type
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)

        return jax.tree.map(describe, self(filler))


@dataclasses.dataclass(frozen=True, eq=False)
class _Transformed:
    """Expands and then transforms. It goes by the transform's identity, since not all can hash."""

    transform: Callable[[Batch], Any]

    def __call__(self, batch: Batch) -> Any:
        return self.transform(expand(batch))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Transformed) and other.transform is self.transform

    def __hash__(self) -> int:
        return id(self.transform)


def expand(batch: Batch) -> Batch:
    """Zeroes the padding of windows, or adds a packed batch's `segment_ids` and `position_ids`."""
    timing = batch._timing
    if timing is not None and timing.windowed:
        zeroed = {name: jnp.where(batch.mask, batch[name], 0) for name in timing.windowed}
        return Batch({**batch, **zeroed}, batch._tags, timing._replace(windowed=()))
    if timing is None or not timing.packed:
        return batch
    ids, positions = ids_and_positions(batch["length"], timing.width)
    fields = {**batch, "segment_ids": ids, "position_ids": positions}
    axes = (*timing.axes, ("position_ids", 0), ("segment_ids", 0))
    return Batch(fields, batch._tags, timing._replace(axes=axes))


_expand_call = bypassing(expand)  # JAX keeps compiled code only while its function lives
