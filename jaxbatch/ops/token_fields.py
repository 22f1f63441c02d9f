"""Finds the fields of a batch that hold a value for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped

from jaxbatch.ops.padding import length_mask


def ids_field(batch: Any, *, flat: bool = False) -> str | None:
    """Returns the field of a `Batch` that holds token ids. With `flat`, a `TokenFile`'s counts."""
    if not hasattr(batch, "mask_of"):
        return None
    name = "tokens" if flat and "tokens" in batch and "token_count" in batch else "input_ids"
    return name if name in batch and batch[name].ndim == batch.bookkeeping.ndim else None


def token_field(batch: Any, name: str, ids: str) -> Shaped[Array, "batch time"] | None:
    """Returns a field that goes with the field `ids`, unless it is absent or of whole sequences."""
    if name not in batch or batch[name].ndim < batch[ids].ndim:
        return None
    padding = batch.padding
    if padding and padding.packed and dict(padding.axes).get(name, 0) is None:
        return None
    widths = dict(padding.widths) if padding and padding.unaligned is not None else {}
    groups = padding.groups if padding else ()
    unaligned = name in widths and any((name in group) != (ids in group) for group in groups)
    if unaligned or batch[name].shape != batch[ids].shape:
        found = padding.unaligned if name in widths else f"It has shape {batch[name].shape}."
        raise ValueError(
            f"Field {name!r} must have a value for each token of {ids!r}, which has shape "
            f"{batch[ids].shape}. Rename it if it means something else. {found}"
        )
    return batch[name]


def real_tokens(batch: Any, ids: str) -> Bool[Array, "batch time"]:
    """Marks the tokens that are neither the loader's padding nor the records' own."""
    if batch.padding is not None and ids in dict(batch.padding.widths):
        real = batch.mask_of(ids)
        if real.shape != batch[ids].shape:
            raise ValueError(
                f"Field {ids!r} has shape {batch[ids].shape}, but it was loaded as {real.shape}, "
                "so its padding is not known. Change the shape of the inputs afterwards instead."
            )
    else:
        width = batch[ids].shape[-1]
        counts = batch["token_count"] if ids == "tokens" else width
        real = length_mask(batch.valid * counts, width)
    if (given := token_field(batch, "attention_mask", ids)) is not None:
        real &= given != 0
    return real


def columns(ids: Shaped[Array, "*batch time"]) -> Int32[Array, "*batch time"]:
    """Returns 0, 1, ... along each row."""
    return jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
