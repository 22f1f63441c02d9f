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
from jaxbatch.device.batch import Batch, Padding, pack_bookkeeping
from jaxbatch.device.layout import Layout
from jaxbatch.device.placement import batch_axes
from jaxbatch.device.traced_orders import TracedMixture, TracedOrder
from jaxbatch.permutation import crop_starts


class ResidentSettings(NamedTuple):
    """The static part of a `Resident`, which is known while it is traced."""

    batch_size: int
    steps_per_epoch: int
    padding: Padding | None
    counted: tuple[tuple[str, str], ...]
    crop: bool
    sharding: Sharding | None
    layout: Layout
    finish: Callable[[Batch], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Resident:
    """A pytree for which `resident[step]` is `loader[step]`, with a step that may be traced.

    Pass it to a jitted function as an argument. In a closure, its data would become a constant of
    the compiled program.

    Notes:
        - It covers fixed-size sources, and variable-length ones at a single width. It refuses
          packing, split rows, `BlockShuffle`, `per_class`, weights or a batch size that change,
          rows that change by epoch, and data larger than the device's or the process's memory.
        - Under a `sharding`, every device holds all the data, and the batches are sharded.
        - Each `resident()` traces the loader's `transform` anew, so make it once.
        - It has no position, so save the step yourself. With `jax_enable_x64` off, steps end at
          2**31.

    >>> resident = jb.Loader({"x": np.arange(10)}, 4).resident()
    >>> def epoch_sum(resident):
    ...     add = lambda total, step: (total + resident[step]["x"].sum(), None)
    ...     return jax.lax.scan(add, 0, jnp.arange(len(resident)))[0]
    >>> int(jax.jit(epoch_sum)(resident))
    45
    """

    order: TracedOrder | TracedMixture
    dense: dict[str, Array]  # `[rows, ...]`
    frames: dict[str, Array]  # all rows' frames end to end, with time first
    starts: dict[str, Int32[Array, " rows"]]  # each row's first frame in those
    fills: dict[str, Array]
    valid: Array | None  # false on the rows that were masked, if any were
    settings: ResidentSettings = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self.settings.steps_per_epoch

    def __getitem__(self, step: Integer[ArrayLike, ""]) -> Any:
        """Returns the batch at a step from 0 up. A traced step below 0 gives only filler."""
        if not isinstance(step, jax.Array):
            limit = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max
            step = arguments.integer("step", step, 0, limit)
        elif step.shape or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be one integer, but it is {step.dtype}{list(step.shape)}.")
        with jax.transfer_guard_host_to_device("allow"):
            return _batch(self, step)

    def __iter__(self) -> Any:
        """Raises, since Python would otherwise loop by indexing, which never ends."""
        raise TypeError("Index a resident loader with steps, as in jnp.arange(len(resident)).")

    def __repr__(self) -> str:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self))
        return f"Resident({len(self):,} steps an epoch, {size:,} bytes)"


@jax.jit
def _batch(resident: Resident, step: Integer[Array, ""]) -> Any:
    settings = resident.settings
    batch = jax.tree.map(settings.layout.stacked, _gather(resident, step))
    if isinstance(sharding := settings.sharding, NamedSharding):
        batch = _sharded(batch, sharding)
    return settings.finish(batch)


def _sharded(batch: Batch, sharding: NamedSharding) -> Batch:
    """Shards the batch axis. JAX has one call for explicit axes and another for automatic ones."""
    axes, explicit = batch_axes(sharding), sharding.mesh.explicit_axes
    if typed := tuple(axis for axis in axes if axis in explicit):
        return jax.reshard(batch, sharding.update(spec=PartitionSpec(*sharding.spec[:-1], typed)))
    return jax.lax.with_sharding_constraint(batch, sharding) if axes else batch


def _gather(resident: Resident, step: Integer[Array, ""]) -> Batch:
    """Plans a step and takes its rows, as `plan/` and `read/` do on the host."""
    settings, order = resident.settings, resident.order
    wide = step if step.dtype.itemsize >= 4 else step.astype(jnp.int32)
    epoch, place = divmod(jnp.maximum(wide, 0), settings.steps_per_epoch)
    slots = jnp.arange(settings.batch_size, dtype=jnp.uint32)
    positions = place.astype(jnp.uint32) * settings.batch_size + slots
    valid = (positions < order.size) & (step >= 0)
    rows, keys = order.draw(epoch, jnp.where(valid, positions, 0))
    if resident.valid is not None:
        valid &= resident.valid[rows]
    words = jnp.stack([jnp.where(valid, key, 0) for key in keys], axis=-1)
    columns = pack_bookkeeping(jnp.where(valid, rows, -1), words, wide)
    dense = {name: _take(array, rows, valid, 0) for name, array in resident.dense.items()}
    fields, padding = dict(dense), settings.padding
    for name, width in padding.widths if padding else ():
        assert padding is not None
        whole, starts = dense[padding.length_field(name)], resident.starts[name][rows]
        fields[padding.length_field(name)] = lengths = jnp.minimum(whole, width)
        if settings.crop:
            spare = (whole - lengths).astype(jnp.uint32)
            fields["start"] = crop_starts(keys, spare).astype(jnp.int32)
            starts += fields["start"]
        offsets = width - lengths if padding.left else 0 * lengths
        times = jnp.arange(width, dtype=jnp.int32)[None] - offsets[:, None]
        used = (times >= 0) & (times < lengths[:, None])
        frames = _take(resident.frames[name], starts[:, None] + times, used, resident.fills[name])
        fields[name] = jnp.moveaxis(frames, 1, (dict(padding.axes)[name] or 0) + 1)
    chex.assert_tree_shape_prefix((fields, columns), (settings.batch_size,))
    return Batch(fields, columns, None, padding, settings.counted)


def _take(array: Array, at: Array, used: Array, fill: Any) -> Array:
    taken = jnp.take(array, at, axis=0, mode="clip")
    used = jnp.expand_dims(used, range(used.ndim, taken.ndim))
    return jnp.where(used, taken, jnp.asarray(fill, array.dtype))
