"""Convolution and pooling: the ops that slide a window over a batch of images."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Pair = tuple[int, int]


def conv2d(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "rows columns channels filters"],
    strides: Pair,
    padding: str,
) -> Float[Array, "batch new_height new_width filters"]:
    if kernel.ndim != 4 or kernel.shape[2:3] != x.shape[3:]:
        raise ValueError(
            "It needs images [batch, height, width, channels] and a filter "
            "[height, width, channels, filters] with the same number of channels"
        )
    _check(x, kernel.shape[:2], padding)
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def max_pool(
    x: Float[Array, "batch height width channels"], window: Pair, strides: Pair, padding: str
) -> Float[Array, "batch new_height new_width channels"]:
    _check(x, window, padding)
    return jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, *window, 1), (1, *strides, 1), padding
    )


def avg_pool(
    x: Float[Array, "batch height width channels"], window: Pair, strides: Pair, padding: str
) -> Float[Array, "batch new_height new_width channels"]:
    """The mean of the pixels in each window. Padding does not count."""
    _check(x, window, padding)

    def sums(x: Array) -> Array:
        return jax.lax.reduce_window(
            x, 0.0, jax.lax.add, (1, *window, 1), (1, *strides, 1), padding
        )

    return sums(x) / sums(jnp.ones((1, *x.shape[1:3], 1), x.dtype))


def _check(x: Array, window: tuple[int, ...], padding: str) -> None:
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError("The images must be floats of shape [batch, height, width, channels]")
    if padding == "VALID" and (x.shape[1] < window[0] or x.shape[2] < window[1]):
        raise ValueError("The window is larger than the image. Use a smaller one, or SAME padding")
