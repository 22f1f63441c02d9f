"""Reductions that leave out filler rows and padding."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Inexact, Shaped
from numpy.lib.array_utils import normalize_axis_tuple

from jaxbatch.ops.inputs import as_rounded


def masked_mean(
    x: Shaped[ArrayLike, "..."],
    mask: Shaped[ArrayLike, "..."],
    *,
    axis: int | Sequence[int] | None = None,
) -> Inexact[Array, "..."]:
    """Averages the entries of `x` that `mask` marks, and gives 0 where it marks none.

    A NaN under a false mask reaches neither the result nor the gradient with respect to `x`.

    Args:
        x: The values. Floats keep their type, but are summed in at least `float32`. Integers
            and booleans give `float32`.
        mask: True, or not zero, where `x` counts. Its axes are the leading axes of `x`, each of
            the same size or of size 1.
        axis: The axes of `x` to average over, by default all.

    >>> float(masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])))
    2.0
    """
    x = as_rounded(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, "axis")
    return _masked_mean(x, as_mask(mask, x.shape), axes)


def as_mask(mask: Shaped[ArrayLike, "..."], shape: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Returns `mask` on the device, if it fits the leading axes of an `x` of this shape."""
    mask = as_rounded(mask)
    sizes = zip(mask.shape, shape, strict=False)
    if mask.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"mask has shape {mask.shape}, but its axes must be the leading axes of x, which has "
            f"shape {shape}, each of the same size or of size 1."
        )
    return mask


@functools.partial(jax.jit, static_argnums=2)
def _masked_mean(x: Array, mask: Array, axes: tuple[int, ...]) -> Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(np.float32)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    mask = mask.astype(bool).reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
    total = jnp.where(mask, x.astype(wide), 0).sum(axes)
    repeats = float(np.prod([x.shape[a] for a in axes if mask.shape[a] == 1]))
    count = mask.sum(axes).astype(jnp.finfo(wide).dtype) * repeats
    return (total / jnp.maximum(count, 1)).astype(dtype)
