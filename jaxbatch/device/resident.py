"""A loader's data on the device, with batches that are planned and gathered there."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, ArrayLike, Int32, Integer

from jaxbatch import arguments
from jaxbatch.device.batch import Batch, Timing
from jaxbatch.device.placement import batch_axes
from jaxbatch.device.traced_orders import TracedOrder, traced_key
from jaxbatch.ops.padding import length_mask
from jaxbatch.permutation import Use, crop_starts, fold


class Settings(NamedTuple):
    """What a `Resident` knows while it is traced."""

    batch_size: int
    steps_per_epoch: int
    timing: Timing | None
    crop: bool
    sharding: Sharding | None
    finish: Callable[[Batch], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Resident:
    """A pytree for which `resident[step]` is `loader[step]`, with a step that may be traced.

    Pass it to a jitted function as an argument. In a closure, its data would become a constant of
    the compiled program.

    >>> resident = jb.Loader({"x": np.arange(10)}, 4).resident()
    >>> def epoch_sum(resident):
    ...     add = lambda total, step: (total + resident[step]["x"].sum(), None)
    ...     return jax.lax.scan(add, 0, jnp.arange(len(resident)))[0]
    >>> int(jax.jit(epoch_sum)(resident))
    45
    """

    _order: TracedOrder
    _dense: dict[str, Array]  # `[rows, ...]`
    _frames: dict[str, Array]  # all rows' frames end to end, with time first
    _starts: Int32[Array, " rows"] | None  # each row's first frame
    _fills: dict[str, Array]
    _valid: Array | None  # false on the rows that were masked, if any were
    _settings: Settings = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self._settings.steps_per_epoch

    def __getitem__(self, step: Integer[ArrayLike, ""]) -> Any:
        """Returns the batch at a step from 0 up. A traced step below 0 gives only filler."""
        if not isinstance(step, jax.Array):
            limit = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max
            step = arguments.integer("step", step, 0, limit)
        elif step.shape or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be one integer, but it is {step.dtype}{list(step.shape)}.")
        return _batch(self, step)

    def __iter__(self) -> Any:
        """Refuses, since indexing has no end."""
        raise TypeError("Index a resident loader with steps, as in jnp.arange(len(resident)).")

    def __repr__(self) -> str:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self))
        return f"Resident({len(self):,} steps an epoch, {size:,} bytes)"


@jax.jit
def _batch(resident: Resident, step: Integer[Array, ""]) -> Any:
    settings = resident._settings
    batch, sharding = _gather(resident, step), settings.sharding
    if isinstance(sharding, NamedSharding):
        batch = _sharded(batch, sharding)
    return settings.finish(batch)


def _sharded(batch: Batch, sharding: NamedSharding) -> Batch:
    """JAX has one call for explicit axes and another for automatic ones."""
    axes, explicit = batch_axes(sharding), sharding.mesh.explicit_axes
    if typed := tuple(axis for axis in axes if axis in explicit):
        return jax.reshard(batch, sharding.update(spec=PartitionSpec(typed)))
    return jax.lax.with_sharding_constraint(batch, sharding) if axes else batch


def _gather(resident: Resident, step: Integer[Array, ""]) -> Batch:
    settings, order = resident._settings, resident._order
    wide = step if step.dtype.itemsize >= 4 else step.astype(jnp.int32)
    epoch, place = divmod(jnp.maximum(wide, 0), settings.steps_per_epoch)
    slots = jnp.arange(settings.batch_size, dtype=jnp.uint32)
    positions = place.astype(jnp.uint32) * settings.batch_size + slots
    valid = (positions < order.size) & (step >= 0)
    positions = jnp.where(valid, positions, 0)
    rows = order.rows(epoch, positions)
    if resident._valid is not None:
        valid &= resident._valid[rows]
    keys = fold(traced_key(order.key(Use.ROW_KEYS), epoch), positions if order.repeats else rows)
    words = (jax.lax.bitcast_convert_type(jnp.where(valid, key, 0), jnp.int32) for key in keys)
    tags = jnp.stack([jnp.where(valid, rows, -1), *words], axis=-1)
    fields = {name: _take(array, rows, valid, 0) for name, array in resident._dense.items()}
    if settings.timing is not None and resident._starts is not None:
        width, starts = settings.timing.width, resident._starts[rows]
        lengths = jnp.minimum(fields["length"], width)
        if settings.crop:
            spare = (fields["length"] - lengths).astype(jnp.uint32)
            fields["start"] = crop_starts(keys, spare).astype(jnp.int32)
            starts += fields["start"]
        at, used = (
            starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None],
            length_mask(lengths, width),
        )
        for name, axis in settings.timing.axes:
            if axis is not None:
                frames = _take(resident._frames[name], at, used, resident._fills[name])
                fields[name] = jnp.moveaxis(frames, 1, axis + 1)
        fields["length"] = lengths
    chex.assert_tree_shape_prefix((fields, tags), (settings.batch_size,))
    return Batch(fields, tags, settings.timing)


def _take(array: Array, at: Array, used: Array, fill: Any) -> Array:
    taken = jnp.take(array, at, axis=0, mode="clip")
    used = jnp.expand_dims(used, range(used.ndim, taken.ndim))
    return jnp.where(used, taken, jnp.asarray(fill, array.dtype))
