"""Checks the mean and deviation that `normalize` is given, and puts them in the data's units."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.ops.channels import channel_axis_of


def checked_statistics(
    mean: Any, std: Any, shape: tuple[int, ...], channel_axis: int | None, dtype: type
) -> tuple[Any, Any]:
    """Returns both with the rank of the data. Each is NumPy's `float64`, or traced as `dtype`."""
    mean = _per_channel("mean", mean, shape, channel_axis, dtype)
    std = _per_channel("std", std, shape, channel_axis, dtype)
    if isinstance(std, np.ndarray) and (bad := std < np.finfo(dtype).tiny).any():
        raise ValueError(
            f"std is {std[bad][0]:g} for channel {bad.argmax()}, but it must be above 0. "
            "For a channel that never varies, pass 1."
        )
    return mean, std


def in_raw_units(mean: Any, std: Any, scale: Any, raw: np.dtype) -> tuple[Any, Any]:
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
        wrong = _quoted_for_fractions(mean, std, raw)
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


def _quoted_for_fractions(mean: Any, std: Any, raw: np.dtype) -> Any:
    within = ((mean >= 0) & (mean <= 1) & (std <= 1)).all()
    if raw == np.uint8:
        return within & ((mean % 1 != 0) | (std != 1)).any()  # 0 and 1 only convert the type
    # Wider integers are often flags or counts. Their variance is at least mean * (1 - mean),
    # while that of fractions is at most that. A mean of 0.5 is also a convention for pixels.
    return within & ((std**2 < 0.95 * mean * (1 - mean)).any() | (mean == 0.5).all())


def _per_channel(
    name: str, value: Any, shape: tuple[int, ...], channel_axis: int | None, dtype: type
) -> Any:
    """Returns a NumPy array unless `value` is traced, so that it can be checked under `jit` too."""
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
