"""How a batch's arrays are laid out: in microbatches, and with time split over devices.

Rows always reach the devices whole, and a transform sees them so. Each device then keeps its own
stretch of the results, which takes no collective.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from jaxbatch.device.batch import Batch
from jaxbatch.ops.time_sharding import MeshAxes, split
from jaxbatch.ops.token_fields import is_flat
from jaxbatch.plan.shapes import Shapes
from jaxbatch.read.schema import Schema


class Layout(NamedTuple):
    """The default is one batch of whole rows.

    Attributes:
        split_over: The mesh axes that split time.
        time_parts: The devices along those.
    """

    microbatches: int | None = None
    split_over: MeshAxes = ()
    time_parts: int = 1

    def stacked(self, array: Any) -> Any:
        """Deals an array's rows to the microbatches, each of which gets consecutive ones."""
        if (count := self.microbatches) is None:
            return array
        if len(array) % count:  # at a step from before the run changed its batch size
            raise ValueError(
                f"This step has {len(array):,} rows, which {count} microbatches do not divide. To "
                "replay it, use a loader without microbatches."
            )
        return array.reshape(count, len(array) // count, *array.shape[1:])

    def apply(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        """Calls a function on a batch, or on each of its microbatches, and splits the results."""
        result = (function if self.microbatches is None else jax.vmap(function))(batch)
        if not self.split_over:
            return result
        lead = batch.bookkeeping.shape[:-1]

        def second_axis(x: Any) -> Any:
            has_time = isinstance(x, jax.Array) and x.ndim > len(lead)
            fits = has_time and x.shape[len(lead) - 1] % lead[-1] == 0  # as for a joined pair
            return split(x, len(lead), self.split_over) if fits else x

        def field(name: str, of: Batch) -> Any:
            axes = dict(of.padding.axes if of.padding else ())
            if name not in axes:
                return jax.tree.map(second_axis, of[name])
            axis = axes[name]
            return of[name] if axis is None else split(of[name], len(lead) + axis, self.split_over)

        def leaf(x: Any) -> Any:
            if not isinstance(x, Batch):
                return second_axis(x)
            fields = {name: field(name, x) for name in x.fields}
            return dataclasses.replace(x, fields=fields, split_over=self.split_over)

        return jax.tree.map(leaf, result, is_leaf=lambda x: isinstance(x, Batch))

    def check(self, schema: Schema, shapes: Shapes, has_transform: bool) -> None:
        """Raises if the devices cannot share the time axis, or the batch has none."""
        if (parts := self.time_parts) == 1:
            return
        cause = f"The {parts:,} devices along the time axis do not divide"
        if odd := [width for own in shapes.shapes for width in own.widths if width % parts]:
            is_given = shapes.packed or isinstance(shapes.options.buckets, Collection)
            how = "Make it a multiple of " if is_given else "Pass multiple_of="
            raise ValueError(f"{cause} the width {odd[0]:,}. {how}{parts}.")
        sizes = {name: own[0] for name, own in schema.shapes.items() if own and own[0] is not None}
        if is_flat(schema.shapes, "tokens") and "tokens" in sizes:
            if (length := sizes["tokens"] - 1) % parts:
                raise ValueError(
                    f"{cause} the TokenFile's length, {length:,}. Make it a multiple of {parts}."
                )
        elif not (shapes.axes or has_transform) and all(size % parts for size in sizes.values()):
            raise ValueError(
                f"{cause} the second axis of any field, where a row's are {schema}. Pad a field in "
                "transform, or split only the batch axis."
            )
