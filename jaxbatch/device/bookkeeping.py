"""A batch's row numbers, keys and step, which travel as the columns of one `int32` array.

Each array that a batch holds adds to the cost of its transfer and of every call that takes it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Key, UInt32

from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.slots import Slots

Bookkeeping = Int32[Any, "*batch columns"]

_STEP, _KEY, _ROWS = 0, slice(1, 3), slice(3, None)


def pack(slots: Slots, step: int) -> Bookkeeping:
    """Lays the columns out on the host."""
    columns = np.empty((len(slots.rows), _ROWS.start + slots.rows.shape[1]), np.int32)
    columns[:, _STEP] = step if step <= MAX_SIZE else -1
    columns[:, _KEY], columns[:, _ROWS] = slots.keys[:, 0].view(np.int32), slots.rows
    return columns


def unpack_rows(columns: Bookkeeping) -> Int32[Any, "*batch segments"]:
    """Returns the rows in each slot."""
    return columns[..., _ROWS]


def pack_traced(rows: Int32[Array, " n"], keys: UInt32[Array, "n 2"], step: Array) -> Bookkeeping:
    """Lays them out on the device."""
    steps = jnp.broadcast_to(jnp.where(step <= MAX_SIZE, step, -1).astype(jnp.int32), rows.shape)
    words = jax.lax.bitcast_convert_type(keys, jnp.int32)
    return jnp.concatenate([steps[:, None], words, rows[:, None]], axis=1)


# Jitted, so that outside `jit` each of these is one call to the device.
@functools.partial(jax.jit, static_argnums=1)
def index(columns: Bookkeeping, packed: bool) -> Int32[Array, "..."]:
    """Returns each slot's row or, if they are `packed`, its rows."""
    return columns[..., _ROWS] if packed else columns[..., _ROWS.start]


@jax.jit
def valid(columns: Bookkeeping) -> Bool[Array, "*batch"]:
    """Says which slots hold a row."""
    return (columns[..., _ROWS] >= 0).any(axis=-1)


@jax.jit
def rngs(columns: Bookkeeping) -> Key[Array, "*batch"]:
    """Returns each slot's key."""
    words = jax.lax.bitcast_convert_type(columns[..., _KEY], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@jax.jit
def step(columns: Bookkeeping) -> Int32[Array, "..."]:
    """Returns the step, which every slot holds. Under `vmap` there is only one slot."""
    steps = columns[..., _STEP]
    return steps.max(axis=-1) if steps.ndim else steps
