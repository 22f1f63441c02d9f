"""Brings the arguments of device functions onto the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Shaped


def as_numbers(x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `jnp.asarray`, but 64-bit integers on the host become `float32` rather than wrap."""
    if isinstance(x, np.ndarray | np.generic | list | tuple):
        x = np.asarray(x)
        if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
            x = x.astype(np.float32)
    return jnp.asarray(x)


def as_exact(name: str, x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `jnp.asarray`, but it is an error if an integer from the host would wrap."""
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
        if x.dtype.kind in "iu":
            _check_range(name, x, jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")))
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


def fill_value(name: str, value: Any, dtype: np.dtype) -> Shaped[np.ndarray, ""]:
    """Returns a number as `dtype`. It may round, but not wrap or lose a fraction."""
    number = np.asarray(value)
    if number.shape or not (jnp.issubdtype(number.dtype, jnp.number) or number.dtype == bool):
        raise TypeError(f"{name} must be a number, but it is {value!r:.80}.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = number.astype(dtype)
    if np.isinf(cast) != np.isinf(number) if jnp.issubdtype(dtype, jnp.inexact) else cast != number:
        raise ValueError(f"{name} is {value}, which {dtype} cannot hold. Change either of them.")
    return cast


def _check_range(name: str, x: np.ndarray, dtype: np.dtype) -> None:
    for bound in (int(x.min(initial=0)), int(x.max(initial=0))):
        if not np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max:
            raise ValueError(f"{name} holds {bound:,}, which would wrap in the device's {dtype}.")
