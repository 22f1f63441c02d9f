"""Mixes each example of a batch with another, and their labels to match."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32, Key, Shaped

from jaxbatch import arguments
from jaxbatch.ops.inputs import as_exact, as_keys, inexact_type
from jaxbatch.ops.time_sharding import whole_along

_OWN_STREAM = 0x6D6978  # any number that users are unlikely to fold in


def mixup(
    key: Key[Array, "..."],
    x: Shaped[ArrayLike, "batch ..."],
    labels: Shaped[ArrayLike, "batch ..."],
    valid: Bool[ArrayLike, " batch"],
    *,
    classes: int | None = None,
    alpha: float = 0.2,
) -> tuple[Shaped[Array, "batch ..."], Float[Array, "batch classes"]]:
    """Replaces each valid row by a weighted mean of itself and another valid row.

    Args:
        key: One key, or `batch.rngs`.
        x: The examples. Numbers keep their type, so integers are rounded: convert them first to
            keep the fractions. Booleans give `float32`.
        labels: A class number for each row, or a row of floats such as probabilities.
        valid: `batch.valid`. Other rows are left as they are, and never reach a valid one.
        classes: How many classes there are, if `labels` holds class numbers.
        alpha: Each row's own weight is drawn from `Beta(alpha, alpha)`.

    Returns:
        The mixed examples, and their labels as probabilities.

    A class number out of range gives labels of NaN.

    >>> x, valid = jnp.array([0.0, 1.0, jnp.nan]), jnp.array([True, True, False])
    >>> x, labels = mixup(jax.random.key(0), x, jnp.array([0, 1, 0]), valid, classes=2)
    >>> bool(jnp.allclose(x[:2], labels[:2, 1]))
    True
    """
    x = as_exact("x", x)
    return _mixup(key, x, *_checked(x, labels, valid, classes, alpha), float(alpha))


def cutmix(
    key: Key[Array, "..."],
    images: Shaped[ArrayLike, "batch height width channels"],
    labels: Shaped[ArrayLike, "batch ..."],
    valid: Bool[ArrayLike, " batch"],
    *,
    classes: int | None = None,
    alpha: float = 1.0,
    channel_axis: int = -1,
) -> tuple[Shaped[Array, "batch height width channels"], Float[Array, "batch classes"]]:
    """Pastes a box of another valid image into each valid image, and mixes labels by area.

    The box covers a share of the image drawn from `Beta(alpha, alpha)`, less what lies past the
    edges. The images keep their type. `channel_axis` is 1 for NCHW, and the rest is as for `mixup`.

    >>> images = jnp.arange(2, dtype=jnp.uint8).repeat(64).reshape(2, 8, 8, 1)
    >>> images, labels = cutmix(jax.random.key(0), images, [0, 1], [True, True], classes=2)
    >>> bool(jnp.allclose(images.mean((1, 2, 3)), labels[:, 1]))
    True
    """
    images = as_exact("images", images)
    axis = arguments.integer("channel_axis", channel_axis, -3, 3)
    if images.ndim != 4 or not axis:
        raise ValueError(
            f"images must have a batch, a height, a width and channels, but its shape is "
            f"{images.shape} and channel_axis is {axis}. For grey images, pass images[..., None]."
        )
    return _cutmix(
        key, images, *_checked(images, labels, valid, classes, alpha), float(alpha), axis
    )


@functools.partial(jax.jit, static_argnums=4)
def _mixup(key: Array, x: Array, labels: Array, valid: Array, alpha: float) -> tuple[Array, Array]:
    partners, shares, _ = _draw(key, valid, alpha)
    blend = _blend_integers if jnp.issubdtype(x.dtype, jnp.integer) else _blend
    return blend(x, partners, shares), _blend(labels, partners, shares)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _cutmix(
    key: Array, images: Array, labels: Array, valid: Array, alpha: float, axis: int
) -> tuple[Array, Array]:
    partners, shares, centers = _draw(key, valid, alpha)

    def covered(size: int, center: Array) -> Bool[Array, "batch size"]:
        places = (jnp.arange(size)[None] + 0.5) / size
        return jnp.abs(places - center[:, None]) < jnp.sqrt(shares)[:, None] / 2

    height, width = np.delete(images.shape, [0, axis]).tolist()
    rows, columns = covered(height, centers[:, 0]), covered(width, centers[:, 1])
    box = jnp.expand_dims(rows[:, :, None] & columns[:, None, :], axis)
    box |= jnp.zeros_like(images, bool)  # which splits it as they are
    pasted = rows.mean(1) * columns.mean(1)
    return jnp.where(box, _rows(images, partners), images), _blend(labels, partners, pasted)


def _draw(
    key: Array, valid: Array, alpha: float
) -> tuple[Int32[Array, " batch"], Float[Array, " batch"], Float[Array, "batch 2"]]:
    """Returns each row's partner, the partner's share, and a point in the unit square."""
    key, count = as_keys(key), len(valid)
    if key.shape not in ((), (count,)):
        raise ValueError(f"key must be one key or {count}, but it has shape {key.shape}.")

    def draw(own: Array, *shape: int) -> Array:
        # Another function may be given the same key, and should not draw the same numbers.
        return jax.random.uniform(jax.random.fold_in(own, _OWN_STREAM), (*shape, 5), jnp.float32)

    uniform = jax.vmap(draw)(key) if key.shape else draw(key, count)
    uniform, valid = whole_along(uniform, 0), whole_along(valid, 0)  # for the sort
    shares = _symmetric_beta(uniform[:, 3], uniform[:, 4], alpha)
    # The valid rows stand in a ring, in random order, and each takes the next.
    ring, places = jnp.argsort(jnp.where(valid, uniform[:, 0], 2)), jnp.arange(count)
    following = jnp.where(places < valid.sum(), (places + 1) % jnp.maximum(valid.sum(), 1), places)
    partners = ring[following][jnp.argsort(ring)]
    return partners, jnp.where(partners == places, 0, shares), uniform[:, 1:3]


def _symmetric_beta(u: Array, v: Array, alpha: float) -> Array:
    """Turns two uniform numbers into one from `Beta(alpha, alpha)`.

    `jax.random.beta` has loops, which take seconds to compile. Here `t * sqrt(2 * alpha)` follows
    Student's distribution, by the polar method, and the last line maps that to the beta.
    """
    t = jnp.sqrt(jnp.expm1(-jnp.log(u) / alpha)) * jnp.cos(2 * jnp.pi * v)
    return (1 + jnp.sin(jnp.arctan(t))) / 2


def _rows(x: Array, rows: Array) -> Array:
    """On an explicit mesh, JAX must be told how the result is split."""
    sharding = jax.typeof(x).sharding
    return x.at[rows].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)


def _blend(x: Array, partners: Array, shares: Array) -> Array:
    dtype = inexact_type(x)
    shares = shares.reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(shares == 0, x, (1 - shares) * x + shares * _rows(x, partners)).astype(dtype)


def _blend_integers(x: Array, partners: Array, shares: Array) -> Array:
    """Rounds each value's step towards its partner's, since `float32` cannot hold every integer."""
    others, shares = _rows(x, partners), shares.reshape(-1, *[1] * (x.ndim - 1))
    gaps = (jnp.maximum(x, others) - jnp.minimum(x, others)).astype(f"uint{8 * x.itemsize}")
    steps = jnp.minimum(jnp.round(shares * gaps).astype(gaps.dtype), gaps).astype(x.dtype)
    return jnp.where(x < others, x + steps, x - steps)


def _checked(
    x: Array, labels: ArrayLike, valid: ArrayLike, classes: int | None, alpha: float
) -> tuple[Array, Array]:
    """Returns the labels as rows of floats, and `valid`."""
    if not isinstance(alpha, int | float | np.number) or not 0 < float(alpha) < np.inf:
        raise ValueError(f"alpha must be a number above 0, but it is {alpha!r:.80}.")
    labels, valid = as_exact("labels", labels), jnp.asarray(valid)
    if valid.dtype != bool or valid.ndim != 1 or not valid.shape == x.shape[:1] == labels.shape[:1]:
        raise ValueError(
            f"The examples, labels and valid must have one entry a row, and valid must be boolean. "
            f"They have shapes {x.shape}, {labels.shape} and {valid.shape}, of {valid.dtype}."
        )
    if labels.ndim > 1 or jnp.issubdtype(labels.dtype, jnp.floating):
        if classes is not None and labels.shape[1:] != (classes,):
            raise ValueError(
                f"With classes={classes}, labels must be whole numbers of shape {valid.shape} or "
                f"have shape {(len(valid), classes)}, but it is {labels.dtype} of {labels.shape}."
            )
        return labels, valid
    if classes is None:
        raise ValueError("labels holds class numbers, so pass classes=len(source.classes).")
    classes, labels = arguments.integer("classes", classes, 1), labels.astype(jnp.int32)
    # A label that is out of range cannot raise under `jit`, and zeros would hide it.
    is_bad = valid & ((labels < 0) | (labels >= classes))
    return jnp.where(is_bad[:, None], jnp.nan, jax.nn.one_hot(labels, classes)), valid
