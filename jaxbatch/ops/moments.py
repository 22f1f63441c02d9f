"""Each channel's mean and deviation, as a value that merges without losing precision."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxbatch import arguments
from jaxbatch.ops.inputs import (
    as_mask,
    as_numbers,
    as_rounded,
    channel_axis_of,
    check_real,
    is_narrowed,
)

_MAX_VALUES = 2**31 - 1  # of a channel in one call, which counts them in int32

# A number as the sum of two floats: its rounded value, and what the rounding lost. A lone float32
# would stop growing once it was 2**24 times the size of what is added to it.
Pair = Float[Array, "*channels 2"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A pytree that sums up the values seen in each channel. `moments` makes one.

    >>> def step(total, x):
    ...     return total.merge(moments(x)), None
    >>> total, _ = jax.lax.scan(step, Moments.empty(1), jnp.array([[[1.0]], [[5.0]]]))
    >>> total.count.tolist(), total.mean.tolist(), total.std().tolist()
    ([2.0], [3.0], [2.0])
    """

    _count: Pair
    _mean: Pair
    _squares: Pair  # the sum of squared differences from the mean

    @classmethod
    def empty(cls, channels: int | None, *, dtype: DTypeLike = jnp.float32) -> "Moments":
        """The moments of no values, to merge into. `None` goes with `channel_axis=None`."""
        shape = () if channels is None else (arguments.integer("channels", channels, 0),)
        return cls(*(jnp.zeros((*shape, 2), _wide(dtype)) for _ in range(3)))

    @property
    def count(self) -> Float[Array, "*channels"]:
        """The number of values, rounded to a float."""
        return self._count[..., 0]

    @property
    def mean(self) -> Float[Array, "*channels"]:
        """The mean, and 0 where there are no values."""
        return self._mean[..., 0]

    def std(self, ddof: int = 0) -> Float[Array, "*channels"]:
        """The deviation with `count - ddof` as divisor, and 0 where that is not positive."""
        divisor = self.count - arguments.integer("ddof", ddof, 0)
        zero = (divisor <= 0) | (self._squares[..., 0] == 0)
        variance = self._squares[..., 0] / jnp.maximum(divisor, 1)
        return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))  # keeps gradients finite

    def merge(self, other: "Moments") -> "Moments":
        """Returns the moments of the values of both."""
        if not isinstance(other, Moments):
            raise TypeError(f"merge takes a Moments, not a {type(other).__name__}. Use moments(x).")
        if self._mean.shape != other._mean.shape:
            raise ValueError(
                f"Moments of shape {self.mean.shape} cannot merge with ones of shape "
                f"{other.mean.shape}. Give both the same channels."
            )
        return _merge(self, other)


def moments(
    x: Shaped[ArrayLike, "..."],
    *,
    channel_axis: int | None = -1,
    mask: Shaped[ArrayLike, "..."] | None = None,
) -> Moments:
    """Sums up each channel of `x` over all its other axes, in `float32` unless `x` is `float64`.

    Args:
        x: The values.
        channel_axis: The axis of the channels, or `None` for one figure over all values.
        mask: True, or not zero, where `x` counts. Its axes are the leading axes of `x`, each of
            the same size or of size 1. A NaN under a false mask reaches no result or gradient.

    Each figure is held as two floats. So in `float32` the deviation stays right when the mean is
    100,000 times as large, and merged counts are exact to 2**48. The sum of squared deviations must
    fit the type, and `merge` can add an error of about 1e-7 of the gap between two means. For
    timestamps, use `mean_std`.

    >>> found = moments(jnp.array([[1, 10], [3, 10], [99, 99]]), mask=jnp.array([1, 1, 0]))
    >>> found.mean.tolist(), found.std().tolist()
    ([2.0, 10.0], [1.0, 0.0])
    """
    on_host = is_narrowed(x) and not isinstance(mask, jax.core.Tracer)
    x = np.asarray(x, np.float64) if on_host else as_numbers(x)
    check_real(x)
    axis = channel_axis_of(x.shape, channel_axis)
    axes = tuple(other for other in range(x.ndim) if other != axis)
    if math.prod(x.shape[other] for other in axes) > _MAX_VALUES:
        raise ValueError(
            f"x has shape {x.shape}, and one call takes at most {_MAX_VALUES:,} values a channel. "
            "Take the moments of its parts, and merge them."
        )
    given = True if mask is None else mask
    mask = as_mask(given, x.shape)
    if mask.ndim == 2 and axis == 1 and mask.shape[1] in set(x.shape[2:]) - {1}:
        raise ValueError(
            f"mask has shape {mask.shape}, which may mark the channels of x, of shape {x.shape}, "
            "or a later axis. Give it all the axes of x, as batch.mask_for(name) does."
        )
    if isinstance(x, np.ndarray):
        origin = _nearest_to_zero(np, x, np.asarray(given), axes, (-np.inf, np.inf))
        origin = np.where(np.isfinite(origin), origin, 0)
        rounded = origin.astype(np.float32)
        pair = np.stack([rounded, (origin - rounded).astype(np.float32)], -1).squeeze(axes)
        return _moved(_moments(as_rounded(x - origin), mask, axes), pair)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4:
        return _moments_of_wide_integers(x, mask, axes)
    return _moments(x, mask, axes)


def _nearest_to_zero(xp: Any, x: Any, mask: Any, axes: tuple[int, ...], limits: Any) -> Any:
    """Returns the point of each channel's range that is nearest to 0, with NumPy or JAX as `xp`.

    Measured from there, no value grows, and timestamps keep the digits that `float32` would drop.
    """
    mask = xp.expand_dims(mask.astype(bool), tuple(range(mask.ndim, x.ndim)))
    least, most = (x.dtype.type(limit) for limit in limits)
    low = xp.where(mask, x, most).min(axes, initial=most, keepdims=True)
    high = xp.where(mask, x, least).max(axes, initial=least, keepdims=True)
    return xp.where(low <= high, xp.minimum(xp.maximum(low, 0), high), 0)


@functools.partial(jax.jit, static_argnums=2)
def _moments_of_wide_integers(x: Array, mask: Array, axes: tuple[int, ...]) -> Moments:
    info = jnp.iinfo(x.dtype)
    origin = _nearest_to_zero(jnp, x, mask, axes, (info.min, info.max))
    low_bits = origin & (2 ** (info.bits - 24) - 1)
    pair = _pair((origin - low_bits).astype(jnp.float32), low_bits.astype(jnp.float32))
    return _moved(_moments(x - origin, mask, axes), pair.squeeze(axes))


@jax.jit
def _moved(found: Moments, origin: Pair) -> Moments:
    return Moments(found._count, _add(found._mean, origin), found._squares)


@functools.partial(jax.jit, static_argnums=2)
def _moments(x: Array, mask: Array, axes: tuple[int, ...]) -> Moments:
    def total(values: Array) -> Array:
        return jnp.where(mask, values, 0).sum(axes, values.dtype, keepdims=True)

    dtype = _wide(x.dtype)
    mask = jnp.expand_dims(mask.astype(bool), range(mask.ndim, x.ndim))
    x = jnp.where(mask, x.astype(dtype), 0)
    count = total(jnp.ones_like(x, jnp.int32))
    divisor = jnp.maximum(count, 1).astype(dtype)
    low = jnp.where(mask, x, jnp.inf).min(axes, initial=jnp.inf, keepdims=True)
    high = jnp.where(mask, x, -jnp.inf).max(axes, initial=-jnp.inf, keepdims=True)

    # A float sum would blur a mean that is far smaller than the values, or far larger than their
    # spread. So each value's top 16 bits are summed as integers, less a guess at their mean that
    # keeps the result within int32, and only the small remainders are summed as floats.
    unit = _power_of_two_below(jnp.maximum(jnp.maximum(high, -low), 2.0**-100)) * 2.0**-15
    scaled = x / unit
    whole = jnp.round(scaled)
    guess = jnp.round(total(whole) / divisor)
    excess = total((whole - guess).astype(jnp.int32)).astype(dtype) + total(scaled - whole)
    offset = excess / divisor
    squares = total(jnp.square(scaled - guess - offset)) * unit * unit

    constant = (low == high) & jnp.isfinite(high)  # these get a deviation of exactly 0
    found = Moments(
        _pair((count & ~255).astype(dtype), (count & 255).astype(dtype)),
        _pair(jnp.where(constant, high, guess * unit), jnp.where(constant, 0, offset * unit)),
        _pair(jnp.where(constant, 0, squares), 0),
    )
    return jax.tree.map(lambda pair: pair.squeeze(axes), found)


@jax.jit
def _merge(a: Moments, b: Moments) -> Moments:
    """Chan's update, which moves the larger side's mean, since the shorter move rounds less."""
    count = _add(a._count, b._count)
    gap = (b._mean - a._mean).sum(-1)
    move = gap * (jnp.minimum(a.count, b.count) / jnp.maximum(count[..., 0], 1))
    mean = jnp.where(
        (a.count >= b.count)[..., None],
        _add(a._mean, _pair(move, 0)),
        _add(b._mean, _pair(-move, 0)),
    )
    between = move * gap * jnp.maximum(a.count, b.count)
    return Moments(count, mean, _add(_add(a._squares, b._squares), _pair(between, 0)))


def _pair(a: Array, b: Array | int) -> Pair:
    """Returns `a + b` exactly, by Knuth's two-sum."""
    rounded = a + b
    part = rounded - a
    return jnp.stack([rounded, (a - (rounded - part)) + (b - part)], axis=-1)


def _add(a: Pair, b: Pair) -> Pair:
    first = _pair(a[..., 0], b[..., 0])
    return _pair(first[..., 0], first[..., 1] + a[..., 1] + b[..., 1])


def _power_of_two_below(x: Array) -> Array:
    """Clears the fraction's bits. Unlike `exp2`, that is exact on every device."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, np.dtype(f"int{info.bits}"))
    return jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)


def _wide(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)
