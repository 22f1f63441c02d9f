"""Checks the arguments of device functions, and puts them on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Key, Shaped

from jaxbatch import arguments
from jaxbatch.casting import LARGE, checked_cast, merged_by_rounding

INT32_RANGE = (-(2**31), 2**31 - 1)


def is_narrowed(x: object) -> bool:
    """Whether `x` holds real numbers on the host, in 64 bits that the device does not have."""
    if not isinstance(x, np.ndarray | np.generic | list | tuple):
        return False
    dtype, has_x64 = np.asarray(x).dtype, jax.dtypes.canonicalize_dtype(np.float64) == np.float64
    return dtype.kind in "iuf" and dtype.itemsize == 8 and not has_x64


def as_rounded(x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `jnp.asarray`, but 64-bit integers on the host become `float32` rather than wrap."""
    if isinstance(x, np.ndarray | np.generic | list | tuple):
        x = np.asarray(x)
        if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
            x = x.astype(np.float32)
    return jnp.asarray(x)


def as_numbers(x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `as_rounded`, but it is an error if values such as timestamps would become equal."""
    if not is_narrowed(x):
        return jnp.asarray(x)
    _check_rounding("x", np.asarray(x))
    return as_rounded(x)


def as_exact(name: str, x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `jnp.asarray`, but refuses host integers that would wrap, and floats that merge."""
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
        if x.dtype.kind in "iu":
            _check_range(name, x, jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")))
        elif is_narrowed(x):
            _check_rounding(name, x)
    return jnp.asarray(x)


def as_integers(name: str, x: Shaped[ArrayLike, "*shape"]) -> Int[Array, "*shape"]:
    """Returns `x` as `int32`, so that sums of narrow integers don't wrap, or a device's `int64`."""
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but it is {array.dtype}.")
    if isinstance(array, np.ndarray):
        _check_range(name, array, np.dtype(np.int32))
    wide = isinstance(array, jax.Array) and array.dtype.itemsize == 8
    return jnp.asarray(array.astype(np.int64 if wide else np.int32))


def as_mask(mask: Shaped[ArrayLike, "..."], shape: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Returns `mask` on the device, if it fits the leading axes of an `x` of this shape."""
    mask = as_rounded(mask)
    check_mask(mask.shape, shape)
    return mask


def check_mask(own: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Raises unless a mask of the shape `own` fits the leading axes of an `x` of this shape."""
    sizes = zip(own, shape, strict=False)
    if len(own) > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"mask has shape {own}, but its axes must be the leading axes of x, which has "
            f"shape {shape}, each of the same size or of size 1."
        )


def channel_axis_of(shape: tuple[int, ...], channel_axis: int | None) -> int | None:
    """Returns `channel_axis` counted from the front, and `None` for data without channels."""
    if channel_axis is None:
        return None
    axis = arguments.integer("channel_axis", channel_axis, -64)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"channel_axis is {axis}, but the data has shape {shape}. Name one of its axes, or "
            "pass channel_axis=None if it has no channels."
        )
    return axis % len(shape)


def as_keys(key: Array) -> Key[Array, "..."]:
    """Returns typed random keys, given those or raw `uint32` key data."""
    if jnp.issubdtype(getattr(key, "dtype", np.int32), jax.dtypes.prng_key):
        return key
    if getattr(key, "dtype", None) != np.uint32:
        raise TypeError(f"key must come from jax.random.key or batch.rngs, not {key!r:.80}.")
    return jax.random.wrap_key_data(key)


def check_real(x: Array | np.ndarray) -> None:
    """Raises if `x` holds complex numbers."""
    if jnp.iscomplexobj(x):
        raise TypeError(f"x is {x.dtype}, but it must be real. Make its two parts two channels.")


def inexact_type(x: Array) -> np.dtype:
    """Returns the type of an average of `x`: its own, or `float32` for integers and booleans."""
    return x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(np.float32)


def _check_rounding(name: str, x: np.ndarray) -> None:
    if (np.abs(x) >= LARGE).any() and (pair := merged_by_rounding(x.astype(np.float64))):
        raise ValueError(
            f"{name} holds values such as {pair[0]!r} and {pair[1]!r}, which would be equal in the "
            "device's float32. Subtract an offset first, or turn on jax_enable_x64. If rounding "
            f"does no harm, convert {name} to float32 yourself."
        )


def _check_range(name: str, x: np.ndarray, dtype: np.dtype) -> None:
    if (lost := checked_cast(x, dtype)[1]) is not None:
        raise ValueError(f"{name} holds {x[lost][0]:,}, which would wrap in the device's {dtype}.")
