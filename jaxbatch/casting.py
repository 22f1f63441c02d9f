"""Changes an array's type, and finds the values that did not survive it."""

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Shaped


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a device array can have this type. A field of any other type is a host field."""
    # bfloat16 and its kin come from ml_dtypes, and NumPy gives them no numeric kind.
    from_ml_dtypes = dtype.type.__module__.startswith("ml_dtypes")
    return from_ml_dtypes or (dtype.kind in "biufc" and dtype.char not in "gG")


def is_inexact(dtype: np.dtype) -> bool:
    """Whether this is a floating or complex type, `bfloat16` and its kin included."""
    try:
        ml_dtypes.finfo(dtype)
    except ValueError:
        return False
    return True


def checked_cast(
    array: Shaped[np.ndarray, "*shape"], dtype: np.dtype
) -> tuple[Shaped[np.ndarray, "*shape"], Bool[np.ndarray, "*shape"] | None]:
    """Returns the array as `dtype`, and a mask of the values that were lost, if there are any.

    A float may round. A value is lost if it wraps, overflows or drops a fraction.

    >>> checked_cast(np.array([7, 300]), np.dtype(np.uint8))[1].tolist()
    [False, True]
    """
    if array.dtype == dtype:
        return array, None
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if not is_inexact(dtype):
            lost = result != array
        elif (lost := ~np.isfinite(result)).any():
            lost &= np.isfinite(array)
    return result, np.asarray(lost) if lost.any() else None
