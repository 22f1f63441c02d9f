"""The types that JAX holds host arrays in."""

import jax
import numpy as np


def device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX will hold this one in, which depends on `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
