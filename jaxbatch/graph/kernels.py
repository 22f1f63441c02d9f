"""The ops that take more than a line, mostly where TensorFlow is stricter than NumPy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, Key, Shaped

from jaxbatch.graph.node import Shape, compatible

HeightWidth = tuple[int, int]


def require_shape(x: Array, shape: Shape) -> Array:
    """Returns `x` if it has this shape, for ops that must not broadcast."""
    if not compatible(x.shape, shape):
        raise ValueError(f"It needs shape {shape} where it has {x.shape}")
    return x


def is_integer(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def out_of_range(indices: Integer[Array, "*shape"], size: int) -> Bool[Array, "*shape"]:
    if not is_integer(indices):
        raise TypeError(f"Indices and labels must be integers, but they are {indices.dtype}")
    # A size that the indices' dtype cannot hold would wrap around in the comparison.
    return (indices < 0) | (indices > min(size - 1, jnp.iinfo(indices.dtype).max))


def checked_copy(new: Array, shape: Shape) -> Array:
    """Checks a shape and copies, since on a CPU a feed may share the caller's NumPy memory."""
    return jnp.array(require_shape(new, shape), new.dtype, copy=True)


def divide(x: Array, y: Array) -> Array:
    wide = is_integer(x) and x.dtype.itemsize >= 4  # TensorFlow divides these as float64
    return x.astype(float) / y.astype(float) if wide else x / y


def floordiv(x: Array, y: Array) -> Array:
    """Divides floats and then rounds down, so `1.0 // 0.1` is 10, where NumPy gives 9."""
    return jnp.floor_divide(x, y) if is_integer(x) else jnp.floor(x / y)


def power(x: Array, y: Array) -> Array:
    """Returns `x ** y`, whose gradient for `y` is 0 rather than NaN where `x` has no logarithm."""
    return jnp.power(x, jnp.where(x > 0, y, jax.lax.stop_gradient(y)))


def matmul(a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    if min(a.ndim, b.ndim) < 2:
        raise ValueError("Both must have two or more axes")
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def mean(x: Array, **axes: Any) -> Array:
    """Averages. The mean of integers is an integer, rounded towards zero."""
    if not is_integer(x):
        return jnp.mean(x, **axes)
    total = jnp.sum(x, **axes)
    count = jnp.full_like(total, x.size // max(total.size, 1))
    return jax.lax.div(total, count).astype(x.dtype)


def where(condition: Bool[Array, "..."], x: Array, y: Array) -> Array:
    """Selects from `x` or `y`. A vector of conditions picks rows, where NumPy's picks columns."""
    if condition.ndim == 1 and x.ndim > 1:
        condition = jnp.expand_dims(require_shape(condition, x.shape[:1]), range(1, x.ndim))
    elif condition.ndim:
        require_shape(condition, x.shape)
    return jnp.where(condition, x, require_shape(y, x.shape))


def sliced(x: Array, index: tuple[Any, ...]) -> Array:
    """Returns `x[index]`. Each slice comes as a tuple, since Python 3.11 cannot hash a slice."""
    index = tuple(slice(*part) if isinstance(part, tuple) else part for part in index)
    np.broadcast_to(False, x.shape)[index]  # raises past the end, where JAX would clamp
    return x[index]


def gather(x: Array, indices: Integer[Array, "..."], axis: int) -> Array:
    size = x.shape[axis]
    indices = jnp.where(out_of_range(indices, size), size, indices.astype(jnp.int32))
    return jnp.take(x, indices, axis, mode="fill")


def from_start(index: Integer[Array, ""], size: int) -> Integer[Array, ""]:
    """Turns an index that counts from the end into one that counts from the start."""
    return jnp.where(index < 0, index + jnp.int32(size), index) if is_integer(index) else index


def scatter_rows(
    values: Shaped[Array, "count ..."], rows: Integer[Array, " count"], shape: tuple[int, ...]
) -> Shaped[Array, "size ..."]:
    """Adds each of `values` to its row of an array of zeros. A row out of range is dropped."""
    rows = jnp.where(out_of_range(rows, shape[0]), shape[0], rows)
    return jnp.zeros(shape, values.dtype).at[rows].add(values, mode="drop")


def one_hot(indices: Integer[Array, "..."], on: Array, off: Array, depth: int, axis: int) -> Array:
    indices = jnp.where(out_of_range(indices, depth), -1, indices.astype(jnp.int32))
    hot = jax.nn.one_hot(indices, depth, dtype=bool, axis=axis)
    return jnp.where(hot, require_shape(on, ()), require_shape(off, ()))


def uniform(key: Key[Array, ""], low: Array, high: Array, shape: tuple[int, ...]) -> Array:
    if is_integer(low):
        return jax.random.randint(key, shape, low, high, low.dtype)
    return low + (high - low) * jax.random.uniform(key, shape, low.dtype)


def dropout(key: Key[Array, ""], x: Float[Array, "*shape"], rate: Array) -> Float[Array, "*shape"]:
    kept = require_shape(rate, ()) <= jax.random.uniform(key, x.shape, jnp.float32)
    return jnp.where(kept, x / jnp.where(rate == 1, 1, 1 - rate), 0)


def softmax_cross_entropy(
    labels: Float[Array, "..."], logits: Float[Array, "..."], axis: int
) -> Float[Array, "..."]:
    """Returns the loss, with TensorFlow's gradient `softmax - labels` whatever the labels' sum."""
    labels, logits = jnp.broadcast_arrays(labels, logits)
    scale = jax.nn.logsumexp(logits, axis)
    zero = (1 - labels.sum(axis)) * (scale - jax.lax.stop_gradient(scale))
    return zero - (labels * jax.nn.log_softmax(logits, axis)).sum(axis)


def sparse_cross_entropy(
    labels: Integer[Array, "*batch"], logits: Float[Array, "*batch classes"]
) -> Float[Array, "*batch"]:
    wrong = out_of_range(require_shape(labels, logits.shape[:-1]), logits.shape[-1])
    places = labels.astype(jnp.int32)[..., None]
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), places, -1)[..., 0]
    return jnp.where(wrong, jnp.nan, -picked)


def sigmoid_cross_entropy(
    labels: Float[Array, "*shape"], logits: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    require_shape(labels, logits.shape)
    return labels * jax.nn.softplus(-logits) + (1 - labels) * jax.nn.softplus(logits)


def mean_squared_error(
    labels: Shaped[Array, "*shape"], predictions: Shaped[Array, "*shape"], weights: Array
) -> Float[Array, ""]:
    """The weighted sum, over the number of errors whose weight is not zero."""
    errors = jnp.square(predictions - require_shape(labels, predictions.shape))
    if weights.ndim not in (0, errors.ndim):
        raise ValueError("weights must be a scalar, or have as many axes as the labels")
    weights = jnp.broadcast_to(weights, errors.shape)
    count = jnp.maximum(jnp.count_nonzero(weights), 1)
    return jnp.sum(errors * weights) / count.astype(errors.dtype)


def conv2d(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "rows columns channels filters"],
    strides: HeightWidth,
    padding: str,
) -> Float[Array, "batch new_height new_width filters"]:
    if kernel.ndim != 4 or kernel.shape[2:3] != x.shape[3:]:
        raise ValueError(
            "It needs images [batch, height, width, channels] and a filter "
            "[height, width, channels, filters] with the same number of channels"
        )
    _check_window(x, kernel.shape[:2], padding)
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def max_pool(
    x: Float[Array, "batch height width channels"],
    window: HeightWidth,
    strides: HeightWidth,
    padding: str,
) -> Float[Array, "batch new_height new_width channels"]:
    _check_window(x, window, padding)
    return jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, *window, 1), (1, *strides, 1), padding
    )


def avg_pool(
    x: Float[Array, "batch height width channels"],
    window: HeightWidth,
    strides: HeightWidth,
    padding: str,
) -> Float[Array, "batch new_height new_width channels"]:
    """The mean of the pixels in each window. Padding does not count."""
    _check_window(x, window, padding)

    def sums(x: Array) -> Array:
        return jax.lax.reduce_window(
            x, 0.0, jax.lax.add, (1, *window, 1), (1, *strides, 1), padding
        )

    return sums(x) / sums(jnp.ones((1, *x.shape[1:3], 1), x.dtype))


def _check_window(x: Array, window: tuple[int, ...], padding: str) -> None:
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError("The images must be floats of shape [batch, height, width, channels]")
    if padding == "VALID" and (x.shape[1] < window[0] or x.shape[2] < window[1]):
        raise ValueError("The window is larger than the image. Use a smaller one, or SAME padding")
