"""Reads and writes on the device the columns that `read/bookkeeping.py` lays out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Key, UInt32

from jaxbatch.permutation import MAX_SIZE
from jaxbatch.read.bookkeeping import KEY, ROWS, STEP, Bookkeeping


def pack(rows: Int32[Array, " n"], keys: UInt32[Array, "n 2"], step: Array) -> Bookkeeping:
    """Lays out the slots of one step."""
    steps = jnp.broadcast_to(jnp.where(step <= MAX_SIZE, step, -1).astype(jnp.int32), rows.shape)
    words = jax.lax.bitcast_convert_type(keys, jnp.int32)
    return jnp.concatenate([steps[:, None], words, rows[:, None]], axis=1)


# Jitted, so that outside `jit` each of these is one call to the device.
@functools.partial(jax.jit, static_argnums=1)
def index(columns: Bookkeeping, packed: bool) -> Int32[Array, "..."]:
    """Returns each slot's row or, if they are `packed`, its rows."""
    return columns[..., ROWS] if packed else columns[..., ROWS.start]


@jax.jit
def valid(columns: Bookkeeping) -> Bool[Array, "*batch"]:
    """Says which slots hold a row."""
    return (columns[..., ROWS] >= 0).any(axis=-1)


@jax.jit
def rngs(columns: Bookkeeping) -> Key[Array, "*batch"]:
    """Returns each slot's key."""
    words = jax.lax.bitcast_convert_type(columns[..., KEY], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def step(columns: Bookkeeping) -> Int32[Array, "..."]:
    """Returns the step, which every slot holds. One process can ask for it without the others."""
    if (
        isinstance(columns, jax.core.Tracer | np.ndarray)
        or columns.is_fully_addressable
        or columns.ndim != 2
    ):
        return _step(columns)
    own = jax.device_get(columns.addressable_data(0))[0, STEP, ...]
    everywhere = jax.NamedSharding(columns.sharding.mesh, jax.P())
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback((), everywhere, lambda _: own)


@jax.jit
def _step(columns: Bookkeeping) -> Int32[Array, "..."]:
    steps = columns[..., STEP]
    return steps.max(axis=-1) if steps.ndim else steps  # under `vmap` there is only one slot
