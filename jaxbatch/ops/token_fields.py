"""Finds the fields of a batch that hold a value for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped

from jaxbatch.ops.padding import length_mask

INPUT_IDS = "input_ids"


def ids_field(batch: Any, *, flat: bool = False) -> str | None:
    """Returns the field of a `Batch` that holds token ids. With `flat`, a `TokenFile`'s counts."""
    if not hasattr(batch, "mask_of"):
        return None
    name = "tokens" if flat and "tokens" in batch and "token_count" in batch else INPUT_IDS
    return name if name in batch and batch[name].ndim == batch.bookkeeping.ndim else None


def token_field(batch: Any, name: str, ids: str) -> Shaped[Array, "batch time"] | None:
    """Returns a field that goes with the field `ids`, unless it is absent or of whole sequences."""
    if name not in batch or batch[name].ndim < batch[ids].ndim:
        return None
    padding = batch.padding
    if padding and padding.packed and dict(padding.axes).get(name, 0) is None:
        return None
    widths = dict(padding.widths) if padding and padding.unaligned is not None else {}
    groups = padding.groups if padding and ids in dict(padding.axes) else ()
    unaligned = name in widths and any((name in group) != (ids in group) for group in groups)
    if unaligned or batch[name].shape != batch[ids].shape:
        found = padding.unaligned if name in widths else f"It has shape {batch[name].shape}."
        raise ValueError(
            f"Field {name!r} must have a value for each token of {ids!r}, which has shape "
            f"{batch[ids].shape}. Replace it too, or rename it if it is something else. {found}"
        )
    return batch[name]


def real_tokens(batch: Any, ids: str) -> Bool[Array, "batch time"]:
    """Marks the tokens that are neither the loader's padding nor the records' own."""
    real, given = _unpadded(batch, ids), token_field(batch, "attention_mask", ids)
    if real is None and given is not None:
        real = _first(batch, given.shape[-1], ids)
    if real is None or real.shape != batch[ids].shape:
        raise ValueError(
            f"Field {ids!r} of shape {batch[ids].shape} was made after loading, so its padding is "
            f"not known. Give a loaded field as it is, as in batch.replace({ids}=batch[name]), or "
            "keep the rows and add their mask, as in attention_mask=batch.mask_of(name)."
        )
    return real if given is None else real & (given != 0)


def _unpadded(batch: Any, ids: str) -> Bool[Array, "batch time"] | None:
    """Marks what the loader did not pad, if that is known.

    Ids that were made after loading take the batch's mask, if it has just one of their shape.
    """
    padding, shape = batch.padding, batch[ids].shape
    axes = dict(padding.axes if padding else ())
    counted = dict(batch.counted) | ({ids: "token_count"} if ids == "tokens" else {})
    if axes.get(ids) is not None:
        return batch.mask_of(ids)
    if ids in counted:
        return _first(batch, batch[counted[ids]], ids)
    if ids in axes or not (padding or counted):
        return _first(batch, shape[-1], ids)
    if padding:
        return batch.mask if padding.unaligned is None and batch.mask.shape == shape else None
    counts = {by for name, by in counted.items() if batch[name].shape == shape}
    return _first(batch, batch[counts.pop()], ids) if len(counts) == 1 else None


def _first(batch: Any, counts: Int32[Array, " batch"] | int, ids: str) -> Bool[Array, "batch time"]:
    """Marks the first `counts` tokens of each valid row."""
    return length_mask(batch.valid * counts, batch[ids].shape[-1])


def columns(ids: Shaped[Array, "*batch time"]) -> Int32[Array, "*batch time"]:
    """Returns 0, 1, ... along each row."""
    return jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
