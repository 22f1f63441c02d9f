"""Changes an array's type, and finds the values that did not survive it."""

from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float64, Shaped

LARGE = 1e4  # from here on, rounding to `float32` can lose a thousandth and more
_NEIGHBOURS = 64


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


def fill_value(name: str, value: Any, dtype: np.dtype) -> Shaped[np.ndarray, ""]:
    """Returns a number as `dtype`. It may round, but not wrap or lose a fraction."""
    number = np.asarray(value)
    if number.shape or not is_numeric(number.dtype):
        raise TypeError(f"{name} must be a number, but it is {value!r:.80}.")
    cast, lost = checked_cast(number, dtype)
    if lost is not None:
        raise ValueError(f"{name} is {value}, which {dtype} cannot hold. Change either of them.")
    return cast


def merged_by_rounding(array: Float64[np.ndarray, "n ..."]) -> tuple[float, float] | None:
    """Returns two values that `float32` makes equal, if it does so to many large neighbours.

    That is so if, along some axis and in some column, it merges over a third of the different
    values. Ordinary data of any size loses only digits that hardly ever tell two values apart.

    >>> merged_by_rounding(1.7e9 + np.arange(100.0)), merged_by_rounding(1.7e9 * np.arange(100.0))
    ((1700000000.0, 1700000001.0), None)
    """
    for axis in range(array.ndim):
        lines = np.sort(np.moveaxis(array, axis, 0)[:_NEIGHBOURS], axis=0)
        low, high = lines[:-1], lines[1:]
        with np.errstate(over="ignore", invalid="ignore"):
            # The last few bits of a float64 are only the noise of its own arithmetic.
            differ = (np.abs(low) >= LARGE) & (high - low > 1e-14 * np.abs(low))
            merged = differ & (high.astype(np.float32) - low.astype(np.float32) == 0)
        over = (0, 1) if axis else (0,)  # each row holds a line of the same column
        if (merged := merged & (3 * merged.sum(over) > differ.sum(over))).any():
            return float(low[merged][0]), float(high[merged][0])
    return None


def from_torch(value: Any) -> Any:
    """Returns a tensor as a NumPy array, and anything else as it is."""
    if not (hasattr(value, "detach") and hasattr(value, "numpy")):
        return value
    if value.is_floating_point() and value.element_size() < 4:
        value = value.float()  # PyTorch cannot hand bfloat16 to NumPy
    return value.numpy(force=True)
