"""Mirrors and shifts pictures, with their masks and boxes."""

import functools
from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Key, Shaped

from jaxbatch import arguments
from jaxbatch.casting import fill_value
from jaxbatch.ops.augmentation.examples import leading_axes, map_examples, own_keys
from jaxbatch.ops.inputs import as_exact


def flip(
    keys: Key[Array, "..."],
    *arrays: Shaped[ArrayLike, "..."],
    boxes: Shaped[ArrayLike, "... 4"] | None = None,
    box_format: str | None = None,
    probability: float = 0.5,
    vertical: bool = False,
) -> Any:
    """Mirrors some rows from left to right, alike in each array.

    Args:
        keys: `batch.rngs`.
        *arrays: Pictures `[batch, height, width, channels]` and masks `[batch, height, width]`.
        boxes: Boxes in those pictures. One with no area, such as padding, stays as it is.
        box_format: As for `Images`. By default it is `"xywh"`, and a box of floats that seems to
            be in another format becomes NaN, since nothing can raise under `jit`.
        probability: The chance that a row is mirrored.
        vertical: Whether to mirror from top to bottom instead, by draws of its own.

    Returns:
        The arrays and then the boxes, or the array if there is only one.

    >>> mask, box = jnp.array([[[7, 0, 0]]]), jnp.array([[0, 0, 1, 1]])
    >>> mask, box = flip(jax.random.split(jax.random.key(0), 1), mask, boxes=box, probability=1)
    >>> mask.tolist(), box.tolist()
    ([[[0, 0, 7]]], [[2, 0, 1, 1]])
    """
    if not arrays:
        raise TypeError("flip needs the pictures, from which boxes take their size.")
    images = [as_exact("An array", array) for array in arrays]
    fullest = max(images, key=jnp.ndim)
    lead = leading_axes(keys, fullest)
    if any(image.shape[: lead + 2] != fullest.shape[: lead + 2] for image in images):
        raise ValueError(
            "The arrays must agree up to their width, but have shapes "
            f"{arguments.listed(image.shape for image in images)}. Pass boxes as boxes=."
        )
    given = None if boxes is None else as_exact("boxes", boxes)
    rows = fullest.shape[:lead]
    if given is not None and not (
        given.shape[:lead] == rows and arguments.holds_boxes(given.shape[lead:])
    ):
        raise ValueError(f"boxes has shape {given.shape}, but must begin {rows} and end in 4.")
    if box_format is not None:
        arguments.choice("box_format", box_format, arguments.BOX_FORMATS)
    keys = own_keys(keys, "vertical flip" if vertical else "flip", rows)
    chance = arguments.number("probability", probability, 0, 1)
    images, given = _flip(keys, images, given, box_format, chance, bool(vertical))
    results = images if given is None else [*images, given]
    return results[0] if len(results) == 1 else tuple(results)


def pad_crop(
    keys: Key[Array, "..."], images: Shaped[ArrayLike, "*shape"], padding: int, *, fill: float = 0
) -> Shaped[Array, "*shape"]:
    """Adds a border of `fill`, and cuts out a part of the old size at a random place.

    This is the usual shift for CIFAR. The same keys shift `masks[..., None]` alike.

    >>> keys = jax.random.split(jax.random.key(0), 50)
    >>> kept = pad_crop(keys, jnp.ones((50, 4, 4, 1), jnp.uint8), 1).sum((1, 2, 3))
    >>> sorted(set(kept.tolist()))
    [9, 12, 16]
    """
    images = as_exact("images", images)
    lead = leading_axes(keys, images)
    padding = arguments.integer("padding", padding, 0, max(images.shape[lead : lead + 2]))
    keys = own_keys(keys, "pad_crop", images.shape[:lead])
    return _pad_crop(keys, images, fill_value("fill", fill, images.dtype), padding)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _flip(
    keys: Array,
    images: list[Array],
    boxes: Array | None,
    box_format: str | None,
    chance: float,
    vertical: bool,
) -> tuple[list[Array], Array | None]:
    mirror = dm_pix.flip_up_down if vertical else dm_pix.flip_left_right

    def one(key: Array, example: Any) -> Any:
        (images, boxes), is_drawn = example, jax.random.uniform(key, (), jnp.float32) < chance
        height, width = images[0].shape[:2]
        mirrored = [mirror(jnp.atleast_3d(image)).reshape(image.shape) for image in images]
        images = jax.tree.map(functools.partial(jnp.where, is_drawn), mirrored, images)
        if boxes is None:
            return images, None
        flat, side = boxes.reshape(boxes.size // 4, 4), height if vertical else width
        moved = jnp.where(
            is_drawn, _mirrored_boxes(flat, box_format or "xywh", side, vertical), flat
        )
        if box_format is None and jnp.issubdtype(boxes.dtype, jnp.floating):
            x, y, w, h = flat.T
            are_fractions = ((flat > 0) & (flat <= 1)).all(axis=1)
            is_odd = (x + w > width + 1) | (y + h > height + 1) | are_fractions
            moved = jnp.where(is_odd[:, None], jnp.nan, moved)
        return images, moved.reshape(boxes.shape)

    return map_examples(one, keys, (images, boxes))


def _mirrored_boxes(boxes: Array, box_format: str, side: int, vertical: bool) -> Array:
    at = int(vertical != (box_format == "yxyx"))  # the column where the mirrored side begins
    side = 1 if box_format == "yxyx" else side
    first, second = boxes[..., at], boxes[..., at + 2]
    if box_format == "xywh":
        mirrored, has_area = boxes.at[..., at].set(side - first - second), boxes[..., 2:] > 0
    else:
        mirrored = boxes.at[..., at].set(side - second).at[..., at + 2].set(side - first)
        has_area = boxes[..., 2:] > boxes[..., :2]
    return jnp.where(has_area.all(axis=-1, keepdims=True), mirrored, boxes)


@functools.partial(jax.jit, static_argnums=3)
def _pad_crop(keys: Array, images: Array, fill: Array, padding: int) -> Array:
    def one(key: Array, image: Array) -> Array:
        layers = jnp.atleast_3d(image)
        padded = jnp.pad(layers, [(padding, padding)] * 2 + [(0, 0)], constant_values=fill)
        with jax.enable_x64(False):  # or the draws would depend on that setting
            return dm_pix.random_crop(key, padded, layers.shape).reshape(image.shape)

    return map_examples(one, keys, images)
