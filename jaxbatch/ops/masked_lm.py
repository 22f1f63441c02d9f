"""The inputs and targets of a masked language model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Integer, Shaped

from jaxbatch import arguments
from jaxbatch.ops.inputs import INT32_RANGE, as_integers, as_keys, as_rounded
from jaxbatch.ops.segments import per_position
from jaxbatch.ops.time_sharding import on_whole_rows
from jaxbatch.ops.token_fields import columns, ids_field, real_tokens, token_field


def mlm_inputs(batch: Any, *, ignore_index: int = -100) -> dict[str, Shaped[Array, "batch time"]]:
    """Expands a `Batch` from `TokenShards`, or from any source of `input_ids`.

    Returns:
        `input_ids`, `token_type_ids` and `labels` as `int32`, and `attention_mask` as `bool`. A
        batch that is packed, or padded on the left, also gives `segment_ids` and `position_ids`.
        All are 0 on padding, but for `labels`, which is `ignore_index` wherever there is nothing
        to predict. The ids keep the source's `fill`, if it has one.

    >>> inputs = mlm_inputs(jb.Loader(jb.TokenShards("tokens.h5"), 8, buckets=[32])[0])
    >>> {name: array.shape for name, array in inputs.items()}  # doctest: +NORMALIZE_WHITESPACE
    {'attention_mask': (8, 32), 'input_ids': (8, 32), 'labels': (8, 32), 'token_type_ids': (8, 32)}
    """
    if (name := ids_field(batch)) is None:
        raise TypeError(
            "mlm_inputs takes a Batch with the field 'input_ids', which holds a list of ids for "
            f"each row, as jb.TokenShards does, but it got {batch!r:.200}."
        )
    ignore_index = arguments.integer("ignore_index", ignore_index, *INT32_RANGE)
    return on_whole_rows(_mlm_inputs, batch, name, ignore_index)


def mask_tokens(
    key: Array,
    ids: Integer[ArrayLike, "*batch time"],
    maskable: Shaped[ArrayLike, "*batch time"],
    *,
    mask_id: int,
    vocab_size: int,
    rate: float = 0.15,
    ignore_index: int = -100,
) -> tuple[Int[Array, "*batch time"], Int[Array, "*batch time"]]:
    """Picks targets at random, and returns the ids to show the model and the labels to predict.

    Of the targets, 80% become `mask_id`, 10% a random id below `vocab_size`, and 10% stay.

    Args:
        key: One key, or one for each row, such as `batch.rngs`.
        maskable: True where a token may be a target, so false on padding and special tokens.
        rate: Each such token's chance. A row in which chance picks none still gets one.

    >>> ids = jnp.array([[101, 7, 102, 0]])
    >>> mask_tokens(jax.random.key(0), ids, ids == 7, mask_id=103, vocab_size=200)[1].tolist()
    [[-100, 7, -100, -100]]
    """
    ids, maskable = as_integers("ids", ids), as_rounded(maskable)
    if not ids.ndim or maskable.shape != ids.shape:
        raise ValueError(
            f"ids and maskable must have one shape, with time last, but they have {ids.shape} and "
            f"{maskable.shape}."
        )
    key = as_keys(key)
    if key.shape not in ((), ids.shape[:-1]):
        raise ValueError(
            f"key has shape {key.shape}, but ids has {ids.shape}. Give one key, or one a row."
        )
    if not isinstance(rate, jax.Array) and not 0 <= rate <= 1:
        raise ValueError(f"rate must be a share from 0 to 1, but it is {rate!r}.")
    vocab_size = arguments.integer("vocab_size", vocab_size, 1, INT32_RANGE[1])
    mask_id = arguments.integer("mask_id", mask_id, 0, INT32_RANGE[1])
    ignore_index = arguments.integer("ignore_index", ignore_index, *INT32_RANGE)
    return _mask_tokens(key, ids, maskable, rate, mask_id, vocab_size, ignore_index)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _mlm_inputs(batch: Any, name: str, ignore_index: int) -> dict[str, Array]:
    ids, real = as_integers(name, batch[name]), real_tokens(batch, name)
    field = functools.partial(token_field, batch, ids=name)
    packed, left = (batch.padding.packed, batch.padding.left) if batch.padding else (False, False)
    segments, positions = jnp.ones_like(ids), columns(ids)
    if packed:
        segments, positions = batch["segment_ids"], batch["position_ids"]
    elif left and name not in dict(batch.padding.axes):  # made after loading
        positions = jnp.cumsum(real, real.ndim - 1, jnp.int32) - 1
    elif left and dict(batch.padding.axes)[name] is not None:
        positions += batch[batch.padding.length_field(name)][..., None] - ids.shape[-1]

    if "segment_a_length" in batch:
        first = batch["segment_a_length"].astype(jnp.int32)
        if "start" in batch:
            first -= batch["start"]
        types = positions >= (per_position(first, segments) if packed else first[..., None])
    elif (given := field("token_type_ids")) is not None:
        types = given
    else:
        types = jnp.zeros_like(ids)

    if (targets := field("mlm_targets")) is not None:
        # The loader's own padding has no targets, and to mask it again takes a third longer.
        narrowed = batch.replaced or "attention_mask" in batch
        chosen = real & (targets > 0) if narrowed else targets > 0
        labels = jnp.where(chosen, (targets - 1).astype(jnp.int32), ignore_index)
    elif (given := field("labels")) is not None:
        given = as_integers("labels", given)
        labels = jnp.where(real & (given >= 0), given, ignore_index)
    else:
        labels = jnp.full_like(ids, ignore_index)

    numbers = {"token_type_ids": types}
    if packed or left:  # otherwise a token's position is its column
        numbers |= {"segment_ids": segments, "position_ids": positions}
    zeroed = {key: jnp.where(real, values, 0).astype(jnp.int32) for key, values in numbers.items()}
    return {"input_ids": ids, "attention_mask": real, "labels": labels} | zeroed


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _mask_tokens(
    key: Array,
    ids: Array,
    maskable: Array,
    rate: Array,
    mask_id: int,
    vocab_size: int,
    ignore_index: int,
) -> tuple[Array, Array]:
    if not ids.size:
        return ids, ids
    # With time before the two words, a token's draw does not depend on the width.
    draw = functools.partial(jax.random.bits, shape=(*ids.shape[key.ndim :], 2), dtype=jnp.uint32)
    for _ in range(key.ndim):
        draw = jax.vmap(draw)
    bits, maskable = draw(key), maskable.astype(bool)
    sharding = jax.typeof(ids).sharding
    if any(sharding.spec):  # on explicit mesh axes, `where` wants all its arguments sharded alike
        bits = jax.reshard(bits, sharding.update(spec=(*sharding.spec, None)))
        maskable = jax.reshard(maskable, sharding)
    chance = jnp.where(maskable, (bits[..., 0] >> 8).astype(jnp.float32) / 2**24, 2)
    targets = maskable & ((chance < rate) | (chance == chance.min(axis=-1, keepdims=True)))
    tenth, random_ids = bits[..., 0] % 10, (bits[..., 1] % vocab_size).astype(jnp.int32)
    shown = jnp.where(tenth < 8, mask_id, jnp.where(tenth == 8, random_ids, ids))
    return jnp.where(targets, shown, ids), jnp.where(targets, ids, ignore_index)
