"""Shifts and scales each channel, and undoes that."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxbatch.ops.channels import channel_axis_of
from jaxbatch.ops.inputs import as_numbers

PerChannel = ArrayLike | Sequence[ArrayLike]

_MAX_CONSTANT = 2**16  # the most values to add to the compiled code


def normalize(
    x: Shaped[ArrayLike, "*shape"],
    mean: PerChannel,
    std: PerChannel,
    *,
    channel_axis: int | None = -1,
    scale: int | float | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*shape"]:
    """Returns `(x / scale - mean) / std`, worked out in at least `float32`.

    Without `scale`, `mean` and `std` are in the units of `x`, as `mean_std` gives them. For pixels
    from 0 to 255 and statistics quoted for 0 to 1, such as ImageNet's, pass `scale=255`.

    Args:
        x: Values of any shape, batched or not.
        mean: One number for each channel, or one for all.
        std: Likewise. Each must be above 0, which is checked unless it is traced.
        channel_axis: The axis of the channels, or `None` if there is none.
        scale: The value of `x` that is 1 in the units of `mean` and `std`.
        dtype: A floating type for the result. By default floats keep their type, and integers
            give `float32`.

    >>> pixels = np.uint8([[0, 255], [255, 0]])
    >>> normalize(pixels, [0.5, 0.0], [0.25, 1.0], scale=255).tolist()
    [[-2.0, 1.0], [2.0, 0.0]]
    """
    x = as_numbers(x)
    result = _result_type(x, dtype, jnp.floating)
    centre, spread = _statistics(x, mean, std, channel_axis, scale, result)
    if _has_few_last_channels(x, centre, spread):
        return _normalize_lines(x, _line(centre, x.shape), _line(spread, x.shape), result)
    return _normalize(x, centre, spread, result)


def unnormalize(
    x: Shaped[ArrayLike, "*shape"],
    mean: PerChannel,
    std: PerChannel,
    *,
    channel_axis: int | None = -1,
    scale: int | float | None = None,
    dtype: DTypeLike | None = None,
) -> Shaped[Array, "*shape"]:
    """Returns `(x * std + mean) * scale`, which undoes `normalize` with the same arguments.

    `dtype` may also be an integer type, and the result is then rounded and clipped to its range.

    >>> unnormalize(jnp.array([-2.0, 0.4, 9.0]), 0.5, 0.25, scale=255, dtype=jnp.uint8).tolist()
    [0, 153, 255]
    """
    x = as_numbers(x)
    result = _result_type(x, dtype, jnp.floating, jnp.integer)
    return _unnormalize(x, *_statistics(x, mean, std, channel_axis, scale, result), result)


@functools.partial(jax.jit, static_argnums=3)
def _normalize(x: Array, mean: Array, std: Array, dtype: np.dtype) -> Array:
    return ((x.astype(mean.dtype) - mean) / std).astype(dtype)


def _has_few_last_channels(x: Array, mean: Any, std: Any) -> bool:
    """XLA's CPU code vectorises only the last axis, and three channels do not fill a vector."""
    few = x.ndim > 2 and 1 < max(mean.shape[-1], std.shape[-1]) < 16
    fixed = all(isinstance(size, int) and size for size in x.shape[-2:])  # unlike in `jax.export`
    return few and fixed and not any(jax.typeof(x).sharding.spec)


def _line(statistic: Any, shape: tuple[int, ...]) -> Shaped[ArrayLike, "... line"]:
    """Repeats a statistic over the last two axes, as one. A constant is the faster for XLA."""
    size = shape[-2] * shape[-1]
    xp: Any = np if isinstance(statistic, np.ndarray) and size <= _MAX_CONSTANT else jnp
    return xp.tile(statistic[0], size // statistic.size)


@functools.partial(jax.jit, static_argnums=3)
def _normalize_lines(x: Array, mean: Array, std: Array, dtype: np.dtype) -> Array:
    lines = (*x.shape[:-2], mean.size)
    return jax.lax.platform_dependent(
        cpu=lambda: _normalize(x.reshape(lines), mean, std, dtype).reshape(x.shape),
        default=lambda: _normalize(x, *(a[None, ..., : x.shape[-1]] for a in (mean, std)), dtype),
    )


@functools.partial(jax.jit, static_argnums=3)
def _unnormalize(x: Array, mean: Array, std: Array, dtype: np.dtype) -> Array:
    x = x.astype(mean.dtype) * std + mean
    if jnp.issubdtype(dtype, jnp.integer):
        x = jnp.clip(jnp.round(x), float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
    return x.astype(dtype)


def _result_type(x: Array, dtype: DTypeLike | None, *kinds: type) -> np.dtype:
    if jnp.iscomplexobj(x):
        raise TypeError(f"x is {x.dtype}, but it must be real. Make its two parts two channels.")
    if dtype is None:
        return x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else np.dtype(np.float32)
    if not any(jnp.issubdtype(dtype, kind) for kind in kinds):
        allowed = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"dtype must be a {allowed} type, but it is {np.dtype(dtype)}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _statistics(
    x: Array, mean: Any, std: Any, channel_axis: int | None, scale: Any, result: np.dtype
) -> tuple[Any, Any]:
    """Returns `mean` and `std`, checked, in the units of the raw data and with the rank of `x`."""
    if scale is not None and not (
        isinstance(scale, int | float | np.number) and 0 < scale < np.inf
    ):
        raise ValueError(f"scale must be a positive number, such as 255, but it is {scale!r}.")
    wide = np.float64 if np.float64 in (x.dtype, result) else np.float32
    mean = _per_channel("mean", mean, x.shape, channel_axis, wide)
    std = _per_channel("std", std, x.shape, channel_axis, wide)
    if isinstance(std, np.ndarray) and (bad := std < np.finfo(wide).tiny).any():
        raise ValueError(
            f"std is {std[bad][0]:g} for channel {bad.argmax()}, but it must be above 0. "
            "For a channel that never varies, pass 1."
        )
    if scale is not None:
        return mean * float(scale), std * float(scale)
    if np.uint8 in (x.dtype, result) and _fractions(mean) and _fractions(std):
        warnings.warn(
            "mean and std all lie between 0 and 1, but uint8 data runs to 255. If they are quoted "
            "for pixels from 0 to 1, pass scale=255. If they are in the data's own units, pass "
            "scale=1.",
            stacklevel=3,
        )
    return mean, std


def _per_channel(
    name: str, value: Any, shape: tuple[int, ...], channel_axis: int | None, dtype: type
) -> Any:
    """Returns a NumPy array unless `value` is traced, so that it can be checked under `jit` too."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        array: Any = jnp.asarray(value, dtype)
    elif not np.isfinite(array := np.asarray(value, dtype)).all():
        raise ValueError(f"{name} must be finite, but it is {value!r}.")
    if array.ndim == 0:
        return array.reshape((1,) * len(shape))
    axis = channel_axis_of(shape, channel_axis)
    if axis is None or array.shape != (shape[axis],):
        channels = "no" if axis is None else shape[axis]
        raise ValueError(
            f"{name} has shape {array.shape}, but x has shape {shape}, with {channels} channels on "
            f"channel_axis={channel_axis}. Give one number for each channel or one for all, or "
            "name another axis."
        )
    return array.reshape([-1 if other == axis else 1 for other in range(len(shape))])


def _fractions(values: Any) -> bool:
    return isinstance(values, np.ndarray) and bool(((values > 0) & (values < 1)).all())
