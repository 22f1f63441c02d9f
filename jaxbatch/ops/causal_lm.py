"""The inputs and targets of a model that predicts the next token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped

from jaxbatch import arguments
from jaxbatch.ops.inputs import INT32_RANGE, as_integers
from jaxbatch.ops.time_sharding import on_whole_rows
from jaxbatch.ops.token_fields import columns, ids_field, is_flat, real_tokens, token_field

_LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")  # ours, transformers' and TRL's
_COMPANIONS = ("labels", "attention_mask", "segment_ids", "position_ids", *_LOSS_MASKS)


def lm_inputs(
    batch: Any, *, field: str = "input_ids", eos_id: int | None = None, ignore_index: int = -100
) -> dict[str, Shaped[Array, "batch time"]]:
    """Expands a `Batch` from a `TokenFile`, or from any source of `input_ids`, padded or packed.

    Args:
        batch: The fields `loss_mask`, `assistant_masks` and `completion_mask` are 0 where a token
            may not be a label. A field `labels` is taken as Hugging Face has it: not shifted, and
            negative where a token is no label.
        field: The field of ids. Another, such as `chosen`, takes only the masks and labels that
            have its name in front, as in `chosen_loss_mask`.
        eos_id: A token that ends a sequence, so that the next one starts a new segment.
        ignore_index: The label where there is nothing to predict.

    Returns:
        `input_ids`, `labels`, `segment_ids` and `position_ids` as `int32`, and `attention_mask` as
        `bool`. A label is the next token of the same segment. On padding, the ids are the
        source's `fill`, the labels `ignore_index`, and the rest 0.

    Notes:
        - A label needs all the masks that are there. They and `labels` need a value for each token,
          which is `length + 1` for a `TokenFile`.
        - Records that came padded need a field `attention_mask`. Those that came packed are kept
          apart by their `segment_ids`, or else their `position_ids`.
        - A field such as TRL's `chosen_input_ids` or `chosen_ids` also takes `chosen_labels` and
          `chosen_attention_mask`. With no `input_ids`, a bare `loss_mask` or `labels` of the
          field's shape is an error, since it has no owner.
        - Ids that you compute keep the mask of loaded `input_ids` of their shape, or else take the
          batch's one mask. If that is not known, add `attention_mask=batch.mask_of(name)` to
          `replace`. If they replace loaded `input_ids` but come from another field, also pass its
          `input_ids_length`.

    >>> source = jb.Sequences({"input_ids": [[5, 6, 7], [8, 9]]})
    >>> inputs = lm_inputs(jb.Loader(source, 1, pack=6)[0])
    >>> inputs["labels"].tolist(), inputs["position_ids"].tolist()
    ([[6, 7, -100, 9, -100, -100]], [[0, 1, 2, 0, 1, 0]])
    """
    if not isinstance(field, str) or (name := ids_field(batch, field, flat=True)) is None:
        raise TypeError(
            f"lm_inputs takes a Batch of a jb.TokenFile, or of a source whose field {field!r} "
            f"holds a list of ids for each row, but it got {batch!r:.200}. If another field holds "
            "the ids, pass its name as field=."
        )
    if eos_id is not None:
        eos_id = arguments.integer("eos_id", eos_id, 0, INT32_RANGE[1])
    ignore_index = arguments.integer("ignore_index", ignore_index, *INT32_RANGE)
    return on_whole_rows(_lm_inputs, batch, field, name, eos_id, ignore_index)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _lm_inputs(
    batch: Any, field: str, name: str, eos_id: int | None, ignore_index: int
) -> dict[str, Array]:
    own = {kind: _companions(batch, field, name, kind) for kind in _COMPANIONS}
    mask = own["attention_mask"][0]
    ids, real = as_integers(name, batch[name]), real_tokens(batch, name, mask)
    restarts = []  # each marks tokens that are not of one segment with the token before
    if (packed_ids := token_field(batch, own["segment_ids"][0], name)) is not None:
        real &= packed_ids != 0
        restarts.append(packed_ids != _previous(packed_ids))
    elif (given_positions := token_field(batch, own["position_ids"][0], name)) is not None:
        restarts.append(given_positions == 0)
    if eos_id is not None:
        restarts.append(_previous((ids == eos_id) & real))
    starts = functools.reduce(jnp.logical_or, restarts, jnp.zeros_like(real))

    targets, wanted = _targets(batch, name, ids, own)
    labels = jnp.where(wanted & real & _previous(real) & ~starts, targets, ignore_index)
    if is_flat(batch, name) and not restarts and mask not in batch:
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


def _companions(batch: Any, field: str, name: str, kind: str) -> list[str]:
    """Returns the ids' fields of a kind, such as their loss masks, or else the name for one.

    Args:
        field, name: What the caller calls the ids, and what they were loaded as. Only the first
            chooses, since `jit` may hide the second.
    """
    if batch.padding and batch.padding.packed and kind in ("segment_ids", "position_ids"):
        return [kind]  # the loader's, which hold for all fields
    # `input_ids` has `loss_mask`, and likewise TRL's `chosen_input_ids` has `chosen_loss_mask`.
    owner = "input_ids" if is_flat(batch, field) else field
    short = owner.removesuffix("ids").removesuffix("input_") + kind
    names = [short] * owner.endswith("_ids") + [f"{owner}_{kind}"]
    if found := [each for each in names if each in batch]:
        return found
    is_unclaimed = kind in batch and "input_ids" not in batch and not is_flat(batch, "tokens")
    if is_unclaimed and batch[kind].shape == batch[name].shape and kind != name:
        raise ValueError(
            f"Field {kind!r} goes with 'input_ids', which this batch lacks, so it may be meant for "
            f"{field!r}. If it is, name it '{field}_{kind}'. If not, rename it or leave it out."
        )
    return names[:1]


def _targets(batch: Any, name: str, ids: Array, own: dict[str, list[str]]) -> tuple[Array, Array]:
    """Returns what is to be predicted in each token's place, and whether anything is."""
    targets, wanted = ids, jnp.ones_like(ids, bool)
    if (labels := token_field(batch, own["labels"][0], name)) is not None:
        targets = as_integers(own["labels"][0], labels)
        wanted = targets >= 0
    for mask in (mask for kind in _LOSS_MASKS for mask in own[kind] if mask in batch):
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
    # As one op, since JAX 0.10.2 fails to compile a slice of a mask on explicit mesh axes.
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 1) + [(1, -1, 0)])
