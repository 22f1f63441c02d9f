"""The inputs and targets of a model that predicts the next token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped

from jaxbatch import arguments
from jaxbatch.ops.inputs import INT32_RANGE, as_integers
from jaxbatch.ops.token_fields import columns, ids_field, is_flat, real_tokens, token_field

_LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")  # ours, transformers' and TRL's


def lm_inputs(
    batch: Any, *, eos_id: int | None = None, ignore_index: int = -100
) -> dict[str, Shaped[Array, "batch time"]]:
    """Expands a `Batch` from a `TokenFile`, or from any source of `input_ids`, padded or packed.

    Args:
        batch: The fields `loss_mask`, `assistant_masks` and `completion_mask` are 0 where a token
            may not be a label. A field `labels` is taken as Hugging Face has it: not shifted, and
            negative where a token is no label.
        eos_id: A token that ends a sequence, so that the next one starts a new segment.
        ignore_index: The label where there is nothing to predict.

    Returns:
        `input_ids`, `labels`, `segment_ids` and `position_ids` as `int32`, and `attention_mask` as
        `bool`. A label is the next token of the same segment. On padding, the ids are the
        source's `fill`, the labels `ignore_index`, and the rest 0.

    >>> source = jb.Sequences({"input_ids": [[5, 6, 7], [8, 9]]})
    >>> inputs = lm_inputs(jb.Loader(source, 1, pack=6)[0])
    >>> inputs["labels"].tolist(), inputs["position_ids"].tolist()
    ([[6, 7, -100, 9, -100, -100]], [[0, 1, 2, 0, 1, 0]])
    """
    if (name := ids_field(batch, flat=True)) is None:
        raise TypeError(
            "lm_inputs takes a Batch of a jb.TokenFile, or of a source whose field 'input_ids' "
            f"holds a list of ids for each row, but it got {batch!r:.200}."
        )
    if eos_id is not None:
        eos_id = arguments.integer("eos_id", eos_id, 0, INT32_RANGE[1])
    ignore_index = arguments.integer("ignore_index", ignore_index, *INT32_RANGE)
    return _lm_inputs(batch, name, eos_id, ignore_index)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _lm_inputs(batch: Any, name: str, eos_id: int | None, ignore_index: int) -> dict[str, Array]:
    ids, real = as_integers(name, batch[name]), real_tokens(batch, name)
    restarts = []  # each marks tokens that are not of one segment with the token before
    if (packed_ids := token_field(batch, "segment_ids", name)) is not None:
        real &= packed_ids != 0
        restarts.append(packed_ids != _previous(packed_ids))
    elif (given_positions := token_field(batch, "position_ids", name)) is not None:
        restarts.append(given_positions == 0)
    if eos_id is not None:
        restarts.append(_previous((ids == eos_id) & real))
    starts = functools.reduce(jnp.logical_or, restarts, jnp.zeros_like(real))

    targets, wanted = _targets(batch, name, ids)
    labels = jnp.where(wanted & real & _previous(real) & ~starts, targets, ignore_index)
    if is_flat(batch, name) and not restarts and "attention_mask" not in batch:
        segments, positions = jnp.ones_like(ids), columns(ids)  # no need to scan along time
    else:
        segments, positions = _number_segments(real, starts)
    if batch.padding and batch.padding.packed and eos_id is None:
        segments = batch["segment_ids"]  # these count empty sequences too, as batch.index does
    inputs = {
        "input_ids": ids,
        "attention_mask": real,
        "segment_ids": (real * segments).astype(jnp.int32),
        "position_ids": real * positions,
    }
    if is_flat(batch, name):  # the last token is only a label
        return {key: x[..., :-1] for key, x in inputs.items()} | {"labels": labels[..., 1:]}
    # The first token is never a label, so it brings `ignore_index` round to the end.
    return inputs | {"labels": jnp.concatenate([labels[..., 1:], labels[..., :1]], axis=-1)}


def _targets(batch: Any, name: str, ids: Array) -> tuple[Array, Array]:
    """Returns what is to be predicted in each token's place, and whether anything is."""
    targets, wanted = ids, jnp.ones_like(ids, bool)
    if (labels := token_field(batch, "labels", name)) is not None:
        targets = as_integers("labels", labels)
        wanted = targets >= 0
    for mask in filter(batch.__contains__, _LOSS_MASKS):
        if (loss_mask := token_field(batch, mask, name)) is None:
            raise ValueError(
                f"Field {mask!r} must have a value for each token of {name!r}, but it has one "
                "for each sequence. To leave sequences out, use jb.subset."
            )
        wanted &= loss_mask != 0
    return targets, wanted


def _number_segments(
    real: Bool[Array, "*batch time"], starts: Bool[Array, "*batch time"]
) -> tuple[Int32[Array, "*batch time"], Int32[Array, "*batch time"]]:
    """Returns each real token's segment, from 1, and how many real tokens precede it in that."""
    time = real.ndim - 1
    before = jnp.cumsum(real, time, jnp.int32) - real
    positions = before - jax.lax.cummax(starts * before, time)
    return jnp.cumsum(real & (positions == 0), time, jnp.int32), positions


def _previous(x: Shaped[Array, "*batch time"]) -> Shaped[Array, "*batch time"]:
    """Moves each row one place later, with 0 in front."""
    return jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], axis=-1)
