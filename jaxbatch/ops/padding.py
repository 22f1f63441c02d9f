"""Pads rows of different lengths, masks the padding, and averages without it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Inexact, Integer, Shaped
from numpy.lib.array_utils import normalize_axis_tuple

from jaxbatch import arguments
from jaxbatch.casting import fill_value
from jaxbatch.ops.inputs import as_exact, as_integers, as_mask, as_rounded, inexact_type


def length_mask(lengths: Integer[ArrayLike, "*batch"], width: int) -> Bool[Array, "*batch width"]:
    """Marks the first `lengths` positions of each row.

    >>> length_mask(jnp.array([1, 3]), 3).tolist()
    [[True, False, False], [True, True, True]]
    """
    return _length_mask(as_integers("lengths", lengths), arguments.integer("width", width, 0))


def pad_ragged(
    values: Shaped[ArrayLike, "total ..."],
    lengths: Integer[ArrayLike, "..."],
    width: int,
    *,
    fill: float = 0,
) -> Shaped[Array, "..."]:
    """Cuts rows that lie end to end in `values` apart, into `[*lengths.shape, width, *frame]`.

    A row longer than `width` is cut short. `values` may go on past the last row, so that it can
    have one size at every call. Lengths that are negative or run past it are an error if they are
    on the host, and give `fill` if they are on the device.

    >>> pad_ragged(jnp.array([1, 2, 3, 4]), jnp.array([1, 3]), 3).tolist()
    [[1, 0, 0], [2, 3, 4]]
    """
    on_host = not isinstance(lengths, jax.Array)
    array, counts = as_exact("values", values), as_integers("lengths", lengths)
    if not array.ndim:
        raise ValueError("values is a single number, but it must hold the rows end to end.")
    if on_host and not (np.min(lengths, initial=0) >= 0 and np.sum(lengths) <= len(array)):
        raise ValueError(
            f"lengths must be 0 or more and add up to at most the {len(array):,} values, but they "
            f"add up to {np.sum(lengths):,}, and the least is {np.min(lengths):,}."
        )
    width = arguments.integer("width", width, 0)
    return _pad_ragged(array, counts, fill_value("fill", fill, array.dtype), width)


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

    An earlier operation can still put NaN into a parameter's gradient, if its own derivative is not
    finite on a filler row of zeros, as with `log(0)`.

    >>> float(masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])))
    2.0
    """
    x = as_rounded(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, "axis")
    return _masked_mean(x, as_mask(mask, x.shape), axes)


@functools.partial(jax.jit, static_argnums=1)
def _length_mask(lengths: Array, width: int) -> Array:
    positions = jnp.arange(width, dtype=jnp.int32).reshape((1,) * lengths.ndim + (width,))
    return positions < lengths[..., None]


@functools.partial(jax.jit, static_argnums=3)
def _pad_ragged(values: Array, lengths: Array, fill: Array, width: int) -> Array:
    if split := [s for s in (jax.typeof(a).sharding for a in (lengths, values)) if any(s.spec)]:
        sharding = split[0].update(spec=jax.typeof(lengths).sharding.spec)
        # On explicit mesh axes, any row may need any device's values.
        values, whole = jax.reshard((values, lengths), sharding.update(spec=()))
        return jax.reshard(_pad_ragged(values, whole, fill, width), sharding)
    counts = jnp.maximum(lengths, 0).reshape(-1)
    at = (jnp.cumsum(counts) - counts)[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    used = _length_mask(counts, width) & (at < len(values))
    frame = values.shape[1:]
    rows = jnp.take(values, at, axis=0, mode="clip") if len(values) else fill
    padded = jnp.where(used.reshape(used.shape + (1,) * len(frame)), rows, fill)
    return jnp.broadcast_to(padded, used.shape + frame).reshape(*lengths.shape, width, *frame)


@functools.partial(jax.jit, static_argnums=2)
def _masked_mean(x: Array, mask: Array, axes: tuple[int, ...]) -> Array:
    dtype = inexact_type(x)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    mask = mask.astype(bool).reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
    total = jnp.where(mask, x.astype(wide), 0).sum(axes)
    repeats = float(np.prod([x.shape[a] for a in axes if mask.shape[a] == 1]))
    count = mask.sum(axes).astype(jnp.finfo(wide).dtype) * repeats
    return (total / jnp.maximum(count, 1)).astype(dtype)
