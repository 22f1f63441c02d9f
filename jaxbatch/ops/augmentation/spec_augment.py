"""SpecAugment: hides stretches of time and ranges of frequency in padded spectrograms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Key

from jaxbatch import arguments
from jaxbatch.casting import fill_value
from jaxbatch.ops.augmentation.examples import map_examples, own_keys
from jaxbatch.ops.inputs import as_integers

_MOST_MASKS = 1000
_MOST_SIZE = 2**18  # of either axis
_LEVELS = 2**12  # to which a mean's values are rounded. A sum along either axis fits in 32 bits.


def spec_augment(
    keys: Key[Array, "..."],
    features: Float[ArrayLike, "*batch time bands"],
    frames: Integer[ArrayLike, "*batch"] | None = None,
    *,
    freq_masks: int = 2,
    freq_width: int = 27,
    time_masks: int = 2,
    time_width: int = 100,
    time_share: float = 0.2,
    fill: float | None = None,
) -> Float[Array, "*batch time bands"]:
    """Hides random bands and frames of each row. Its padding stays, and changes nothing.

    Args:
        keys: `batch.rngs`.
        features, frames: As `log_mel` gives them. Without `frames`, no row has padding.
        freq_masks, time_masks: How many ranges of bands, and stretches of frames, are hidden.
        freq_width, time_width: The most bands or frames in one. Each width from 0 is as likely.
        time_share: The most of a row's frames that one stretch covers.
        fill: What hidden cells hold, by default the row's mean. Pass 0 for normalised features.

    >>> ones = jnp.ones((1, 50, 80))
    >>> hidden = spec_augment(jax.random.key(0), ones, jnp.array([20]), fill=0) == 0
    >>> bool(hidden[0, :20].any()), bool(hidden[0, 20:].any())
    (True, False)
    """
    values = jnp.asarray(features)
    if values.ndim < 2 or not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(
            f"features must be floats with time and bands as the last axes, but it is "
            f"{values.dtype} of shape {values.shape}."
        )
    rows, (time, bands) = values.shape[:-2], values.shape[-2:]
    arguments.integer("The count of frames or bands", max(time, bands), 0, _MOST_SIZE)
    counts = as_integers("frames", np.full(rows, time) if frames is None else frames)
    if counts.shape != rows:
        raise ValueError(
            f"frames has shape {counts.shape}, but features of shape {values.shape} need {rows}: "
            "a count for each row."
        )
    return _spec_augment(
        own_keys(keys, "spec_augment", rows),
        values,
        counts,
        None if fill is None else fill_value("fill", fill, values.dtype),
        arguments.integer("freq_masks", freq_masks, 0, _MOST_MASKS),
        min(arguments.integer("freq_width", freq_width, 0), bands),
        arguments.integer("time_masks", time_masks, 0, _MOST_MASKS),
        min(arguments.integer("time_width", time_width, 0), time),
        arguments.number("time_share", time_share, 0, 1),
    )


@functools.partial(jax.jit, static_argnums=range(4, 9))
def _spec_augment(
    keys: Array,
    features: Array,
    frames: Array,
    fill: Array | None,
    freq_masks: int,
    freq_width: int,
    time_masks: int,
    time_width: int,
    time_share: float,
) -> Array:
    def one(key: Array, values: Array, count: Array) -> Array:
        (time, bands), (for_time, for_bands) = values.shape, jax.random.split(key)
        count = jnp.clip(count, 0, time).astype(jnp.int32)
        widest = jnp.minimum(time_width, (count.astype(jnp.float32) * time_share).astype(jnp.int32))
        in_time = _covered(for_time, time_masks, widest, count, time)
        in_bands = _covered(for_bands, freq_masks, freq_width, bands, bands)
        real = (jnp.arange(time) < count)[:, None]
        value = _mean(jnp.where(real, values, 0), count) if fill is None else fill
        return jnp.where(real & (in_time[:, None] | in_bands[None]), value, values)

    return map_examples(one, keys, features, frames)


def _covered(
    key: Array, masks: int, widest: Array | int, length: Array | int, size: int
) -> Bool[Array, " size"]:
    """Marks what some random stretches cover, each of which lies within `length`."""
    for_width, for_start = jax.random.split(key)
    widths = jax.random.randint(for_width, (masks, 1), 0, widest + 1, jnp.int32)
    starts = jax.random.randint(for_start, (masks, 1), 0, length - widths + 1, jnp.int32)
    places = jnp.arange(size)[None]
    return ((starts <= places) & (places < starts + widths)).any(axis=0)


def _mean(values: Float[Array, "time bands"], count: Array) -> Float[Array, ""]:
    """Averages `count` frames that are followed by zeros.

    A sum of floats would round differently for each width of batch, so this one is of integers.
    """
    wide, bands = values.astype(jnp.float32), values.shape[1]
    peak = jnp.abs(wide).max(initial=np.finfo(np.float32).tiny * _LEVELS)
    sums = jnp.round(wide / peak * _LEVELS).astype(jnp.int32).sum(axis=1)
    total = ((sums + bands // 2) // bands).sum().astype(jnp.float32)
    return (total / (jnp.maximum(count, 1) * _LEVELS) * peak).astype(values.dtype)
