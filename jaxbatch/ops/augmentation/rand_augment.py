"""RandAugment, with the 14 operations and the magnitudes that torchvision gives it.

Five of the operations are one affine warp, seven are a table of 256 values for each channel, and
two are a blend. So a device that runs all branches makes a few passes over a picture, not 14.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32, Key, Shaped, UInt8

from jaxbatch import arguments
from jaxbatch.ops.augmentation.colors import (
    ONE,
    Pixels,
    blend,
    grey_of,
    keys_and_pictures,
    mean_grey,
    on_bytes,
)
from jaxbatch.ops.augmentation.examples import map_examples

Table = UInt8[Array, "channels 256"]

_MOST_MAGNITUDE, _MOST_OPS = 30, 16
_WARPS, _TABLES, _BLENDS = 5, 7, 2
# At the greatest magnitude. The shift is a share of the side.
_SHEAR, _SHIFT, _DEGREES, _ENHANCEMENT, _BITS_LOST = 0.3, 150 / 331, 30, 0.9, 4


def rand_augment(
    keys: Key[Array, "..."],
    images: Shaped[ArrayLike, "*batch height width channels"],
    *,
    ops: int = 2,
    magnitude: float = 9,
    fill: int = 0,
) -> Shaped[Array, "*batch height width channels"]:
    """Applies operations that are drawn for each picture, one after another.

    They are a shear or shift along either axis, rotation, brightness, contrast, colour, sharpness,
    posterize, solarize, autocontrast, equalize, and no change.

    Args:
        keys: `batch.rngs`.
        images: RGB or grey, as bytes or as floats from 0 to 1.
        ops: How many operations a picture gets.
        magnitude: Their strength, from 0 to 30.
        fill: The level of grey, up to 255, of the parts that a warp leaves empty.

    Notes:
        - Each operation is within one level of Pillow's, though a rotation may take the other of
          two equally near pixels. Floats are treated as in `color_jitter`, and each new magnitude
          compiles again.
        - On one CPU device it runs only the operations that a picture drew. On an accelerator, on a
          mesh or under `vmap` it runs all of them and selects, so that the device never waits for
          the host. That is many times slower on a CPU.

    >>> keys = jax.random.split(jax.random.key(0), 2)
    >>> images = rand_augment(keys, jnp.zeros((2, 8, 8, 3), jnp.uint8))
    >>> images.shape, images.dtype
    ((2, 8, 8, 3), dtype('uint8'))
    """
    ops = arguments.integer("ops", ops, 0, _MOST_OPS)
    share = arguments.number("magnitude", magnitude, 0, _MOST_MAGNITUDE) / _MOST_MAGNITUDE
    fill = arguments.integer("fill", fill, 0, 255)
    return _rand_augment(*keys_and_pictures("rand_augment", keys, images), ops, share, fill)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _rand_augment(keys: Array, images: Array, ops: int, share: float, fill: int) -> Array:
    def one(key: Array, image: Pixels) -> Pixels:
        draws = jax.random.randint(key, (ops,), 0, 2 * (_WARPS + _TABLES + _BLENDS), jnp.int32)
        image, _ = jax.lax.scan(
            lambda image, draw: (_apply(image, draw // 2, draw % 2, share, fill), None),
            image,
            draws,
        )
        return image

    return map_examples(on_bytes(one), keys, images, branches=True)


def _apply(image: Pixels, op: Array, direction: Array, share: float, fill: int) -> Pixels:
    """Applies one operation, in the first or the second of its directions."""
    amounts = share, -share
    factor = jnp.array([round((1 + _ENHANCEMENT * a) * ONE) for a in amounts], jnp.int32)[direction]
    matrices = np.stack([_matrices(len(image), image.shape[1], amount) for amount in amounts])
    matrix = jnp.asarray(matrices)[direction, jnp.minimum(op, _WARPS - 1)]

    def look_up() -> Pixels:
        table = jax.lax.switch(op - _WARPS, _tables(image, factor, share))
        return table.reshape(-1).at[_bins(image)].get(mode="promise_in_bounds")

    def enhance() -> Pixels:
        return jax.lax.cond(
            op == _WARPS + _TABLES,
            lambda: blend(grey_of(image), image, factor),
            lambda: blend(_smoothed(image), image, factor),
        )

    kind = (op >= _WARPS).astype(jnp.int32) + (op >= _WARPS + _TABLES)
    return jax.lax.switch(kind, [lambda: _warped(image, matrix, fill), look_up, enhance])


def _matrices(height: int, width: int, amount: float) -> Int32[np.ndarray, "warps 2 3"]:
    """Returns, in fixed point, each warp's map from a pixel's column and row to where it reads."""
    shear, angle = _SHEAR * amount, math.radians(_DEGREES * amount)
    cos, sin, x, y = math.cos(angle), math.sin(angle), width / 2, height / 2
    matrices = np.array(
        [
            [[1, shear, 0], [0, 1, 0]],
            [[1, 0, 0], [shear, 1, 0]],
            [[1, 0, int(_SHIFT * amount * width)], [0, 1, 0]],
            [[1, 0, 0], [0, 1, int(_SHIFT * amount * height)]],
            [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]],
        ]
    )
    matrices[..., 2] += matrices[..., :2].sum(axis=-1) / 2  # for the pixel's centre
    return np.round(matrices * ONE).astype(np.int32)


def _warped(image: Pixels, matrix: Int32[Array, "2 3"], fill: int) -> Pixels:
    """Takes the nearest pixel. `dm_pix.affine_transform` is far slower: it places each channel."""
    height, width, channels = image.shape
    rows, columns = jnp.indices((height, width), jnp.int32, sparse=True)
    x, y = ((across * columns + down * rows + start) >> 16 for across, down, start in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    places = jnp.where(inside, y * width + x, 0)
    taken = image.reshape(-1, channels).at[places].get(mode="promise_in_bounds")
    return jnp.where(inside[..., None], taken, np.uint8(fill))


def _tables(image: Pixels, factor: Array, share: float) -> list[Callable[[], Table]]:
    # In `shard_map`, all branches must vary over the devices as the picture does.
    levels = jnp.arange(256, dtype=jnp.uint8)[None] + 0 * image[0, 0, :, None]
    lost = round(_BITS_LOST * share)
    return [
        lambda: levels,
        lambda: blend(0, levels, factor),
        lambda: blend(mean_grey(image), levels, factor),
        lambda: levels >> lost << lost,
        lambda: jnp.where(levels < math.ceil(255 * (1 - share)), levels, 255 - levels),
        lambda: _stretched(image, levels),
        lambda: _equalized(image, levels),
    ]


def _stretched(image: Pixels, levels: Table) -> Table:
    """Makes each channel's darkest value black, and its lightest white."""
    extremes = jax.lax.reduce(  # on a CPU, `min` and `max` of bytes take 20 times as long
        (image, image),
        (np.uint8(255), np.uint8(0)),
        lambda one, other: (jnp.minimum(one[0], other[0]), jnp.maximum(one[1], other[1])),
        (0, 1),
    )
    low, high = (extreme.astype(jnp.int32)[:, None] for extreme in extremes)
    table = jnp.clip((levels - low) * 255 // jnp.maximum(high - low, 1), 0, 255)
    return jnp.where(high > low, table.astype(jnp.uint8), levels)


def _equalized(image: Pixels, levels: Table) -> Table:
    """Spreads each channel's values evenly, leaving its lightest out of the count."""
    counts = jnp.zeros(levels.size, jnp.int32).at[_bins(image)].add(1, mode="promise_in_bounds")
    counts = counts.reshape(levels.shape)
    darker = counts.cumsum(axis=1, dtype=jnp.int32) - counts
    step = jnp.where(counts > 0, darker, 0).max(axis=1, keepdims=True) // 255
    table = jnp.minimum((darker + step // 2) // jnp.maximum(step, 1), 255)
    return jnp.where(step > 0, table.astype(jnp.uint8), levels)


def _bins(image: Pixels) -> Int32[Array, "height width channels"]:
    """Returns each value's place in the tables of all channels."""
    return image + 256 * jnp.arange(image.shape[-1], dtype=jnp.int32)[None, None]


def _smoothed(image: Pixels) -> Int32[Array, "height width channels"]:
    """Averages each inner pixel with its 8 neighbours, counting it 5 times."""
    height, width, step = image.shape
    lines = jnp.pad(image.reshape(height, -1), [(1, 1), (step, step)]).astype(jnp.int32)
    down, own = lines[:-2] + lines[1:-1] + lines[2:], lines[1:-1, step:-step]
    total = down[:, : -2 * step] + down[:, step:-step] + down[:, 2 * step :] + 4 * own
    rows, places = jnp.indices(own.shape, jnp.int32, sparse=True)
    inner = (rows > 0) & (rows < height - 1) & (places >= step) & (places < (width - 1) * step)
    return jnp.where(inner, jax.lax.div(total + 6, np.int32(13)), own).reshape(image.shape)
