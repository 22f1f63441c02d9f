"""Changes the brightness, contrast, saturation and hue of pictures, as Pillow defines them.

Sums and blends are in integers, so that a row's result does not depend on how a batch is split.
"""

import functools
from collections.abc import Callable
from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32, Key, Shaped, UInt8

from jaxbatch import arguments
from jaxbatch.ops.augmentation.examples import leading_axes, map_examples, own_keys

Pixels = UInt8[Array, "height width channels"]
Strength = float | tuple[float, float] | None

ONE = 2**16  # in fixed-point numbers
MAX_SIDE = 4096  # so that a picture's sum, and places in fixed point, fit in 32 bits
_MOST_FACTOR = 100
_LUMA = (19595, 38470, 7471)  # of ITU-R BT.601
_USUAL = (0.4, 0.4, 0.4, 0.1)


def color_jitter(
    keys: Key[Array, "..."],
    images: Shaped[ArrayLike, "*batch height width channels"],
    *,
    brightness: Strength = None,
    contrast: Strength = None,
    saturation: Strength = None,
    hue: Strength = None,
    probability: float = 1.0,
    grey: float = 0.0,
) -> Shaped[Array, "*batch height width channels"]:
    """Changes each picture's brightness, contrast, saturation and hue at random, in that order.

    If none of the four is given, they are 0.4, 0.4, 0.4 and 0.1.

    Args:
        keys: `batch.rngs`.
        images: RGB or grey, as bytes or as floats from 0 to 1.
        brightness, contrast, saturation: How far the factor may be from 1, or its `(low, high)`.
        hue: How far colours may turn, up to 0.5 of the circle, or the turn's `(low, high)`.
        probability: The chance that a picture gets those changes.
        grey: The chance that a picture then loses its colour.

    The order is fixed, where torchvision shuffles it. Each change is within one level of Pillow's,
    and hue on average. Floats are rounded to 256 levels, and a picture with values below -0.5 or
    above 1.5, as after normalising, becomes NaN. Each new strength compiles again.

    >>> color_jitter(jax.random.key(0), np.uint8([[[200, 100, 0]]]), brightness=(0.5, 0.5)).tolist()
    [[[100, 50, 0]]]
    """
    given = brightness, contrast, saturation, hue
    *factors, turn = _USUAL if all(strength is None for strength in given) else given
    names = "brightness", "contrast", "saturation"
    ranges = [_range(name, s, 1, 0, _MOST_FACTOR) for name, s in zip(names, factors, strict=True)]
    ranges.append(_range("hue", turn, 0, -0.5, 0.5))
    chances = (
        arguments.number("probability", probability, 0, 1),
        arguments.number("grey", grey, 0, 1),
    )
    keys, images = keys_and_pictures("color_jitter", keys, images)
    return _color_jitter(keys, images, tuple(ranges), *chances)


def keys_and_pictures(name: str, keys: Array, given: Any) -> tuple[Array, Array]:
    """Checks the pictures of the function of this name, and gives each its own key."""
    images = jnp.asarray(given)
    if images.dtype != jnp.uint8 and not jnp.issubdtype(images.dtype, jnp.floating):
        raise TypeError(
            f"images is {images.dtype}, but {name} takes uint8, or floats from 0 to 1. Divide "
            "other whole numbers by the value of white."
        )
    lead = leading_axes(keys, images)
    if images.shape[lead + 2 :] not in ((1,), (3,)):
        raise ValueError(
            f"images has shape {images.shape}, but {name} needs a last axis of 3 channels for RGB, "
            "or of 1 for grey."
        )
    for side in images.shape[-3:-1]:
        arguments.integer("A picture's side", side, 1, MAX_SIDE)
    return own_keys(keys, name, images.shape[:lead]), images


def on_bytes(function: Callable[[Array, Pixels], Pixels]) -> Callable[[Array, Array], Array]:
    """Lets a function of a key and a picture also take floats, which it rounds to 256 levels.

    Floats far outside 0 to 1 are normalised or on another scale. That cannot raise under `jit`,
    and clipping would hide it, so such a picture becomes NaN.
    """

    def converting(key: Array, image: Array) -> Array:
        if image.dtype == jnp.uint8:
            return function(key, image)
        values = image.astype(jnp.float32)
        result = function(key, _as_bytes(values)).astype(jnp.float32) / 255
        return jnp.where((jnp.abs(values - 0.5) <= 1).all(), result, jnp.nan).astype(image.dtype)

    return converting


def grey_of(image: Pixels) -> Int32[Array, "height width 1"]:
    """Returns the luma."""
    values = image.astype(jnp.int32)
    if image.shape[-1] == 1:
        return values
    red, green, blue = (values[..., at : at + 1] * weight for at, weight in enumerate(_LUMA))
    return (red + green + blue + ONE // 2) >> 16


def mean_grey(image: Pixels) -> Int32[Array, ""]:
    """Returns the mean luma, rounded."""
    grey = grey_of(image).astype(jnp.uint32)
    return ((grey.sum(dtype=jnp.uint32) + grey.size // 2) // grey.size).astype(jnp.int32)


def blend(base: Array | int, image: Array, factor: Int32[Array, ""]) -> UInt8[Array, "..."]:
    """Gives `base` at a factor of 0 and `image` at `ONE`, and goes on past that."""
    values = base + (((image.astype(jnp.int32) - base) * factor + ONE // 2) >> 16)
    return jnp.clip(values, 0, 255).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _color_jitter(
    keys: Array, images: Array, ranges: tuple[Any, ...], probability: float, grey: float
) -> Array:
    def one(key: Array, image: Pixels) -> Pixels:
        *draws, for_changes, for_grey = jax.random.uniform(key, (6,), jnp.float32)
        changed = image
        for change, bounds, draw in zip(_CHANGES, ranges, draws, strict=True):
            if bounds is not None:
                low, high = (round(bound * ONE) for bound in bounds)
                changed = change(changed, low + (draw * (high - low)).astype(jnp.int32))
        image = jnp.where(for_changes < probability, changed, image)
        if not grey:
            return image
        return jnp.where(for_grey < grey, grey_of(image).astype(jnp.uint8), image)

    return map_examples(on_bytes(one), keys, images)


def _turned(image: Pixels, turn: Int32[Array, ""]) -> Pixels:
    if image.shape[-1] == 1:
        return image
    values = dm_pix.adjust_hue(image.astype(jnp.float32) / 255, turn.astype(jnp.float32) / ONE)
    return _as_bytes(values)


_CHANGES: list[Callable[[Pixels, Array], Pixels]] = [
    lambda image, factor: blend(0, image, factor),
    lambda image, factor: blend(mean_grey(image), image, factor),
    lambda image, factor: blend(grey_of(image), image, factor),
    _turned,
]


def _as_bytes(values: Array) -> UInt8[Array, "..."]:
    return jnp.round(jnp.clip(values, 0, 1) * 255).astype(jnp.uint8)


def _range(
    name: str, strength: Any, neutral: float, least: float, most: float
) -> tuple[float, float] | None:
    """Returns the bounds of a draw, or `None` if it would change nothing."""
    if strength is None:
        return None
    if np.shape(strength) == (2,):
        low = arguments.number(f"The low end of {name}", strength[0], least, most)
        high = arguments.number(f"The high end of {name}", strength[1], low, most)
    else:
        reach = arguments.number(name, strength, 0, most - neutral)
        low, high = max(neutral - reach, least), neutral + reach
    return None if low == high == neutral else (low, high)
