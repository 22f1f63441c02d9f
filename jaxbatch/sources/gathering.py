"""Copies rows out of an array in memory."""

import math

import numpy as np
from jaxtyping import Shaped

from jaxbatch.sources.protocol import Rows

_ALIGNMENT = 64  # JAX's CPU backend reads such a buffer in place, and first copies any other


def gather(array: Shaped[np.ndarray, "rows ..."], rows: Rows) -> Shaped[np.ndarray, "n ..."]:
    """Returns `array[rows]`."""
    # `take` would first copy the whole of an array laid out in any other way.
    plain = array.flags.c_contiguous and array.flags.aligned
    if not (plain and rows.size and rows.min() >= 0 and rows.max() < len(array)):
        return array[rows]
    out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
    return array.take(rows, axis=0, out=out, mode="clip")  # "raise" writes through a second buffer


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
