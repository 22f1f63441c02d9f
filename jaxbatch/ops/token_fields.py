"""Finds the fields of a batch that hold a value for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped

from jaxbatch.ops.padding import length_mask


def ids_field(batch: Any, field: str = "input_ids", *, flat: bool = False) -> str | None:
    """Returns the field of a `Batch` that holds token ids. With `flat`, a `TokenFile`'s counts.

    If `field` is a loaded field under a second name, it is that field, whose mask is known.
    `jit` gives each leaf a tracer of its own, so this must be called before it.
    """
    if not hasattr(batch, "mask_of"):
        return None
    name = "tokens" if flat and field == "input_ids" and is_flat(batch, "tokens") else field
    if name not in batch or batch[name].ndim != batch.bookkeeping.ndim:
        return None
    loaded = dict(batch.padding.axes if batch.padding else batch.counted)
    origins = (other for other in loaded if other in batch and batch[other] is batch[name])
    return name if name in loaded else next(origins, name)


def is_flat(batch: Any, ids: str) -> bool:
    """Whether the field holds a `TokenFile`'s rows, whose last token is only a label."""
    return ids == "tokens" and ids in batch and "token_count" in batch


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


def real_tokens(batch: Any, ids: str, mask: str = "attention_mask") -> Bool[Array, "batch time"]:
    """Marks the tokens that are neither the loader's padding nor the records' own, in `mask`."""
    real, given = _unpadded(batch, ids), token_field(batch, mask, ids)
    if real is None and given is not None:
        real = _first(batch, given.shape[-1], ids)
    if real is None or real.shape != batch[ids].shape:
        stale = batch.padding and batch.padding.unaligned is not None and f"{ids}_length" in batch
        lengths = f" and {ids}_length=batch[name + '_length']" if stale else ""
        raise ValueError(
            f"Field {ids!r} of shape {batch[ids].shape} was made after loading, so its padding is "
            "not known. Keep the rows, and give batch.replace their mask too, as in "
            f"{mask}=batch.mask_of(name){lengths}."
        )
    return real if given is None else real & (given != 0)


def _unpadded(batch: Any, ids: str) -> Bool[Array, "batch time"] | None:
    """Marks what the loader did not pad, if that is known.

    Ids that were made after loading take the batch's mask, if it has just one of their shape.
    """
    padding, shape = batch.padding, batch[ids].shape
    axes = dict(padding.axes if padding else ())
    counted = dict(batch.counted) | ({ids: "token_count"} if is_flat(batch, ids) else {})
    if axes.get(ids) is not None:
        return batch.mask_of(ids)
    if ids in counted:
        return _first(batch, batch[counted[ids]], ids)
    alike = [n for n in axes if n in batch and batch[n].shape == shape and _is_integer(batch[n])]
    if ids in axes or not (padding or counted):
        real = _first(batch, shape[-1], ids)
        # A field of fixed size has no lengths for `replace` to set, so only its values can show
        # that it now holds a padded field.
        for name in (name for name in alike if axes[name] is not None):
            real = jnp.where((batch[name] == batch[ids]).all(), batch.mask_of(name), real)
        return real
    if padding:
        one = padding.unaligned is None and (padding.packed or None not in map(axes.get, alike))
        return batch.mask if one and batch.mask.shape == shape else None
    counts = {by for name, by in counted.items() if batch[name].shape == shape}
    return _first(batch, batch[counts.pop()], ids) if len(counts) == 1 else None


def _is_integer(values: Array) -> bool:
    return jnp.issubdtype(values.dtype, jnp.integer)


def _first(batch: Any, counts: Int32[Array, " batch"] | int, ids: str) -> Bool[Array, "batch time"]:
    """Marks the first `counts` tokens of each valid row."""
    return length_mask(batch.valid * counts, batch[ids].shape[-1])


def columns(ids: Shaped[Array, "*batch time"]) -> Int32[Array, "*batch time"]:
    """Returns 0, 1, ... along each row."""
    return jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
