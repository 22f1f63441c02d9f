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
    shape = (len(rows), *array.shape[1:])
    memory = np.empty(math.prod(shape) * array.itemsize + _ALIGNMENT, np.uint8)
    out = np.ndarray(shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    return array.take(rows, axis=0, out=out, mode="clip")  # "raise" writes through a second buffer
