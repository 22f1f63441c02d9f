"""Copies rows out of an array in memory."""

import numpy as np
from jaxtyping import Shaped

from jaxbatch.sources.protocol import Rows
from jaxbatch.storage.buffers import aligned_empty


def gather(array: Shaped[np.ndarray, "rows ..."], rows: Rows) -> Shaped[np.ndarray, "n ..."]:
    """Returns `array[rows]`."""
    # `take` would first copy the whole of an array laid out in any other way.
    plain = array.flags.c_contiguous and array.flags.aligned
    plain = plain and not (array.dtype.hasobject or isinstance(array, np.ma.MaskedArray))
    if not (plain and rows.size and rows.min() >= 0 and rows.max() < len(array)):
        return array[rows]
    out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
    return array.take(rows, axis=0, out=out, mode="clip")  # "raise" writes through a second buffer
