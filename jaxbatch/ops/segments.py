"""The sequences inside a packed row."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32, Integer

from jaxbatch.ops.inputs import as_integers
from jaxbatch.ops.time_sharding import joined, names_in


def attention_mask(
    segment_ids: Integer[ArrayLike, "*batch time"] | Bool[ArrayLike, "*batch time"],
    *,
    causal: bool = False,
) -> Bool[Array, "*batch 1 time time"]:
    """Lets each query see the keys of its own sequence, with an axis for the heads.

    It is the `mask` that Flax and `jax.nn.dot_product_attention` take. A query on padding sees only
    itself: with no key at all, a softmax gives NaN or else averages every key, later ones too.

    Args:
        segment_ids: 0 on padding. For rows of one sequence, `batch.mask` will do.
        causal: Whether to hide later keys.

    >>> attention_mask(jnp.array([[1, 1, 2, 0]]), causal=True).astype(int).tolist()
    [[[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]]]
    """
    return _with_diagonal_and_heads(segment_mask(segment_ids, causal=causal))


def segment_mask(
    segment_ids: Integer[ArrayLike, "*batch time"] | Bool[ArrayLike, "*batch time"],
    *,
    causal: bool = False,
) -> Bool[Array, "*batch time time"]:
    """Marks the pairs of a query and a key that lie in one sequence. Padding, 0, is in none.

    With `causal`, a query sees no later key. For an attention layer, use `attention_mask`.

    >>> segment_mask(jnp.array([1, 1, 2, 0])).astype(int).tolist()
    [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    """
    given = segment_ids if isinstance(segment_ids, jax.Array) else np.asarray(segment_ids)
    ids = jnp.asarray(given) if given.dtype == bool else as_integers("segment_ids", given)
    if not ids.ndim:
        raise ValueError("segment_ids is a single number, but it must have a time axis.")
    return _segment_mask(ids, bool(causal))


@functools.partial(jax.jit, static_argnums=1)
def _segment_mask(ids: Array, causal: bool) -> Array:
    # If time is split over devices, each has its own queries and all the keys.
    keys = joined(ids, names_in(jax.typeof(ids).sharding.spec[-1]))
    same = (ids[..., :, None] == keys[..., None, :]) & (ids[..., :, None] != 0)
    if not causal:
        return same
    return same & jnp.expand_dims(jnp.tri(ids.shape[-1], dtype=bool), range(ids.ndim - 1))


@jax.jit
def _with_diagonal_and_heads(pairs: Array) -> Array:
    diagonal = jnp.expand_dims(jnp.eye(pairs.shape[-1], dtype=bool), range(pairs.ndim - 2))
    return (pairs | diagonal)[..., None, :, :]


def ids_and_positions(
    lengths: Int32[Array, "batch segments"], width: int
) -> tuple[Int32[Array, "batch width"], Int32[Array, "batch width"]]:
    """Returns each position's sequence, from 1, and its place in that. Padding has 0 for both."""
    chex.assert_rank(lengths, 2)
    ends = jnp.cumsum(lengths, axis=-1, dtype=jnp.int32)
    positions = jnp.arange(width, dtype=jnp.int32)[None]
    # A binary search for the sequences that end at or before each position.
    before = 0 * ends[:, :1] + 0 * positions  # zeros, sharded as the rows are
    for bit in reversed(range((lengths.shape[-1] - 1).bit_length())):
        before += (per_position(ends, before + (1 << bit)) <= positions).astype(jnp.int32) << bit
    ids = jnp.where(positions < ends[:, -1:], before + 1, 0)
    return ids, jnp.where(ids > 0, positions - per_position(ends - lengths, ids), 0)


def per_position(
    values: Integer[Array, "*batch segments"], segment_ids: Int32[Array, "*batch time"]
) -> Integer[Array, "*batch time"]:
    """Gives each position its sequence's value. Padding gets the first one's."""
    return jnp.take_along_axis(values, jnp.maximum(segment_ids - 1, 0), axis=-1, mode="clip")
