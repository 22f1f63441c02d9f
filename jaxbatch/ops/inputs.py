"""Brings the arguments of device functions onto the device."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped


def as_numbers(x: Shaped[ArrayLike, "*shape"]) -> Shaped[Array, "*shape"]:
    """Like `jnp.asarray`, but 64-bit integers on the host become `float32` rather than wrap."""
    if isinstance(x, np.ndarray | np.generic | list | tuple):
        x = np.asarray(x)
        if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
            x = x.astype(np.float32)
    return jnp.asarray(x)
