"""Shifts and scales each channel, and undoes that."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxbatch.casting import LARGE
from jaxbatch.ops.inputs import (
    as_mask,
    as_numbers,
    as_rounded,
    channel_axis_of,
    check_real,
    is_narrowed,
)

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
    mask: Shaped[ArrayLike, "..."] | None = None,
) -> Float[Array, "*shape"]:
    """Returns `(x / scale - mean) / std`, worked out in at least `float32`.

    Without `scale`, `mean` and `std` are in the units of `x`, as `mean_std` gives them. For pixels
    from 0 to 255 and statistics quoted for 0 to 1, such as ImageNet's, pass `scale=255`. To leave
    that out for integer pixels is an error, or gives NaN if the statistics are traced.

    Args:
        x: Values of any shape, batched or not.
        mean: One number for each channel, or one for all.
        std: Likewise. Each must be above 0, which is checked unless it is traced.
        channel_axis: The axis of the channels, or `None` if there is none.
        scale: The value of `x` that is 1 in the units of `mean` and `std`.
        dtype: A floating type for the result. By default floats keep their type, and integers
            give `float32`.
        mask: Where it is false, the result is 0. It takes `batch.mask_for(name)`, `batch.mask`
            and `batch.valid`.

    >>> pixels = np.uint8([[0, 255], [255, 0]])
    >>> normalize(pixels, [0.5, 0.0], [0.25, 1.0], scale=255).tolist()
    [[-2.0, 1.0], [2.0, 0.0]]
    """
    narrowed = is_narrowed(x)
    values: Any = np.asarray(x) if narrowed else as_numbers(x)
    result = _result_type(values, dtype, jnp.floating)
    wide = np.float64 if not narrowed and np.float64 in (values.dtype, result) else np.float32
    centre, spread = _checked_statistics(mean, std, values.shape, channel_axis, wide)
    centre, spread = _in_raw_units(centre, spread, scale, values.dtype)

    # Timestamps differ only in digits that float32 lacks, so the mean comes off them first.
    if narrowed and isinstance(centre, np.ndarray):
        values, centre = as_rounded(values - centre), np.zeros_like(centre)
    elif narrowed:
        values = as_numbers(values)
    elif _is_wide_integer(values.dtype):
        whole, centre = _whole_and_rest(centre, values.dtype)
        values = _difference(values, whole, wide)

    centre, spread = centre.astype(wide), spread.astype(wide)
    if _has_few_last_channels(values, centre, spread):
        lines = _line(centre, values.shape), _line(spread, values.shape)
        normalized = _normalize_lines(values, *lines, result)
    else:
        normalized = _normalize(values, centre, spread, result)
    if mask is None:
        return normalized
    channels = np.broadcast_shapes(centre.shape, spread.shape)
    return jnp.where(_aligned(as_rounded(mask), values.shape, channels), normalized, 0)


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

    With traced statistics, an integer `dtype` needs a `scale`. Floats that `float32` would merge,
    such as timestamps, are refused.

    >>> unnormalize(jnp.array([-2.0, 0.4, 9.0]), 0.5, 0.25, scale=255, dtype=jnp.uint8).tolist()
    [0, 153, 255]
    """
    x = as_rounded(x)
    result = _result_type(x, dtype, jnp.floating, jnp.integer)
    wide = np.float64 if np.float64 in (x.dtype, result) else np.float32
    centre, spread = _checked_statistics(mean, std, x.shape, channel_axis, wide)
    traced = not (isinstance(centre, np.ndarray) and isinstance(spread, np.ndarray))
    if traced and scale is None and jnp.issubdtype(result, jnp.integer):
        raise TypeError(
            f"Traced statistics may be in other units than the result, and {result} cannot flag "
            "that with NaN. Pass scale=255 if they are quoted for pixels from 0 to 1, and scale=1 "
            "if they are in the result's own units."
        )
    centre, spread = _in_raw_units(centre, spread, scale, result)
    if _is_wide_integer(result):
        whole, rest = _whole_and_rest(centre, result)
        return _unnormalize_exactly(x, whole, rest.astype(wide), spread.astype(wide))
    if not traced and wide == np.float32 and np.asarray(mean).dtype.itemsize == 8:
        _check_digits(centre, spread)
    return _unnormalize(x, centre.astype(wide), spread.astype(wide), result)


@functools.partial(jax.jit, static_argnums=3)
def _normalize(x: Array, mean: Array, std: Array, dtype: np.dtype) -> Array:
    return ((x.astype(mean.dtype) - mean) / std).astype(dtype)


def _has_few_last_channels(x: Array, mean: Any, std: Any) -> bool:
    """Whether the last axis is a few channels, too short for XLA's CPU code to vectorise."""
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


@jax.jit
def _unnormalize_exactly(x: Array, whole: Array, rest: Array, std: Array) -> Array:
    """Adds the mean's whole part as an integer, wherever the sum is sure not to wrap."""
    rounded = _unnormalize(x, whole.astype(rest.dtype) + rest, std, whole.dtype)
    offset = _unnormalize(x, rest, std, np.dtype(np.int32))
    exact = whole + offset.astype(whole.dtype)
    near = jnp.abs(_difference(exact, rounded, rest.dtype)) < 2**-20 * jnp.iinfo(whole.dtype).max
    return jnp.where(near & (jnp.abs(offset.astype(rest.dtype)) < 2**24), exact, rounded)


def _is_wide_integer(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4)


def _whole_and_rest(mean: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Splits a mean into an integer of this type, and the float that is left."""
    info = np.iinfo(dtype)
    whole = mean.clip(float(info.min), info.max * (1 - 2**-23)).astype(dtype)
    return whole, mean - whole.astype(mean.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _difference(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Subtracts integers without wrapping, and only then rounds to the floating `dtype`."""
    gap = (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(f"uint{8 * a.itemsize}").astype(dtype)
    return jnp.where(a < b, -gap, gap)


def _check_digits(mean: np.ndarray, std: np.ndarray) -> None:
    """Raises if `float32` is too coarse near `mean` to resolve `std`."""
    mean, std = np.broadcast_arrays(mean, std)
    steps = np.spacing(np.abs(mean).astype(np.float32))
    if (coarse := (np.abs(mean) >= LARGE) & (steps > std / 10)).any():
        raise ValueError(
            f"mean is {mean[coarse][0]}, where the device's float32 has steps of "
            f"{steps[coarse][0]:g}, but std is only {std[coarse][0]:g}. For whole numbers, pass "
            "dtype=jnp.int32. Otherwise work out np.float64(x) * std + mean in NumPy or, if "
            "rounding does no harm, convert mean to float32 yourself."
        )


def _aligned(mask: Array, shape: tuple[int, ...], channels: tuple[int, ...]) -> Array:
    """Gives a mask the rank of the data. `channels` is the shape of the statistics at that rank."""
    if mask.ndim < len(shape):
        free = [axis for axis, size in enumerate(channels) if size == 1]
        axes = free[: mask.ndim]
        if mask.ndim == 2 and mask.shape[1] != 1:  # as batch.mask, whose time may be on any axis
            axes[1:] = [axis for axis in free[1:] if shape[axis] == mask.shape[1]]
        if len(axes) != mask.ndim or any(
            size not in (1, shape[axis]) for axis, size in zip(axes, mask.shape, strict=True)
        ):
            raise ValueError(
                f"mask has shape {mask.shape}, which does not fit x, of shape {shape}, in exactly "
                "one way. Give it all the axes of x, as batch.mask_for(name) does."
            )
        mask = jnp.expand_dims(mask, [axis for axis in range(len(shape)) if axis not in axes])
    return as_mask(mask, shape).astype(bool)


def _result_type(x: Array | np.ndarray, dtype: DTypeLike | None, *kinds: type) -> np.dtype:
    check_real(x)
    if dtype is None:
        dtype = x.dtype.type if jnp.issubdtype(x.dtype, jnp.floating) else np.float32
    if not any(jnp.issubdtype(dtype, kind) for kind in kinds):
        allowed = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"dtype must be a {allowed} type, but it is {np.dtype(dtype)}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _checked_statistics(
    mean: Any, std: Any, shape: tuple[int, ...], channel_axis: int | None, dtype: type
) -> tuple[Any, Any]:
    """Checks `mean` and `std`, and returns both with the data's rank.

    Each is NumPy's `float64` or, if it is traced, `dtype`.
    """
    mean = _per_channel("mean", mean, shape, channel_axis, dtype)
    std = _per_channel("std", std, shape, channel_axis, dtype)
    if isinstance(std, np.ndarray) and (bad := std < np.finfo(dtype).tiny).any():
        raise ValueError(
            f"std is {std[bad][0]:g} for channel {bad.argmax()}, but it must be above 0. "
            "For a channel that never varies, pass 1."
        )
    return mean, std


def _in_raw_units(mean: Any, std: Any, scale: Any, raw: np.dtype) -> tuple[Any, Any]:
    """Applies `scale`, and refuses statistics that are not in the units of integers of type `raw`.

    Traced statistics cannot be refused, so the deviation becomes NaN instead.
    """
    if scale is not None and not (
        isinstance(scale, int | float | np.number) and 0 < scale < np.inf
    ):
        raise ValueError(f"scale must be a positive number, such as 255, but it is {scale!r}.")
    if scale is not None:
        mean, std = mean * float(scale), std * float(scale)
    if not jnp.issubdtype(raw, jnp.integer) or scale == 1:
        return mean, std
    if scale is None:
        wrong = _look_like_fractions(mean, std, raw)
        problem = (
            f"mean and std all lie from 0 to 1, but the data is {raw}. If they are quoted for "
            "pixels from 0 to 1, pass the value of white, such as scale=255."
        )
    else:
        wrong = (mean > float(jnp.iinfo(raw).max)).any()
        problem = f"mean times scale={scale} is more than the data's {raw} can hold."
    if isinstance(wrong, jax.core.Tracer):
        return mean, std * jnp.where(wrong, jnp.nan, 1)
    if wrong:
        raise ValueError(f"{problem} If the statistics are in the data's own units, pass scale=1.")
    return mean, std


def _look_like_fractions(mean: Any, std: Any, raw: np.dtype) -> Any:
    """Whether statistics for integer data seem to be quoted for values from 0 to 1."""
    within = ((mean >= 0) & (mean <= 1) & (std <= 1)).all()
    if raw == np.uint8:
        return within & ((mean % 1 != 0) | (std != 1)).any()  # 0 and 1 only convert the type
    # Wider integers are often flags or counts. Their variance is at least mean * (1 - mean),
    # while that of fractions is at most that. A mean of 0.5 is also a convention for pixels.
    return within & ((std**2 < 0.95 * mean * (1 - mean)).any() | (mean == 0.5).all())


def _per_channel(
    name: str, value: Any, shape: tuple[int, ...], channel_axis: int | None, dtype: type
) -> Any:
    """Shapes a statistic for broadcasting. Unless traced, it stays in NumPy to be checked."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        array: Any = jnp.asarray(value, dtype)
    elif not (np.abs(array := np.asarray(value, np.float64)) <= np.finfo(dtype).max).all():
        raise ValueError(f"{name} must be finite in {np.dtype(dtype)}, but it is {value!r}.")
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
