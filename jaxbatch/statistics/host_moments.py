"""Reduces a batch to `float64` moments on the host, from wherever the batch lies."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float64, UInt8

from jaxbatch.ops.moments import Moments, moments

_PIECE = 2**19  # values at a time, which bounds the copies that a huge batch needs


class HostMoments(NamedTuple):
    """Each channel's number of values, mean, and sum of squared differences from the mean."""

    size: int
    mean: Float64[np.ndarray, " channels"]
    squares: Float64[np.ndarray, " channels"]

    def merge(self, other: "HostMoments") -> "HostMoments":
        """Returns the moments of both, as `Moments.merge` does, but in `float64`."""
        size, gap = self.size + other.size, other.mean - self.mean
        move = gap * (other.size / size)
        squares = self.squares + other.squares + move * gap * self.size
        return HostMoments(size, self.mean + move, squares)


def partial_moments(x: Any, mask: Any, axis: int | None) -> Iterator[HostMoments]:
    """Yields the moments of non-empty parts of `x`, which together cover what the mask marks.

    The mask is `None`, or has the rank of `x` and is the same for all channels.
    """
    if isinstance(x, jax.Array) and not _in_host_memory(x):
        yield from _on_device(x, mask, axis)
        return
    x, mask = np.asarray(x), np.asarray(True if mask is None else mask)
    if axis is None:
        x, mask, axis = x[..., None], mask[..., None], x.ndim
    if not mask.all():
        x = np.moveaxis(x, axis, -1)
        x, axis = x[np.broadcast_to(mask.squeeze(axis), x.shape[:-1])], 1
    for piece in _pieces(x, axis):
        yield _of_bytes(piece, axis) if x.dtype == np.uint8 and axis else _of_numbers(piece, axis)


def _in_host_memory(x: jax.Array) -> bool:
    """Whether NumPy can read `x` in place."""
    devices: set[Any] = x.sharding.device_set
    return x.is_fully_addressable and [device.platform for device in devices] == ["cpu"]


def _on_device(x: jax.Array, mask: Any, axis: int | None) -> Iterator[HostMoments]:
    found = _replicated_moments(getattr(x.sharding, "mesh", None))(x, mask, axis)
    count, mean, squares = (
        pair.astype(np.float64).reshape(-1, 2).sum(axis=1)
        for pair in jax.device_get((found._count, found._mean, found._squares))
    )
    if count.any():
        yield HostMoments(int(count[0]), mean, squares)


@functools.lru_cache(maxsize=8)
def _replicated_moments(mesh: jax.sharding.Mesh | None) -> Callable[..., Moments]:
    """Returns a jitted `moments` that gives every process the whole result, even if sharded."""
    return jax.jit(
        lambda x, mask, axis: moments(x, channel_axis=axis, mask=mask),
        static_argnums=2,
        out_shardings=None if mesh is None else jax.NamedSharding(mesh, jax.P()),
    )


def _pieces(x: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    long_axes = [other for other, size in enumerate(x.shape) if other != axis and size > 1]
    if x.size > _PIECE and long_axes:
        for half in np.array_split(x, 2, long_axes[0]):
            yield from _pieces(half, axis)
    elif x.size:
        yield x


def _of_numbers(x: np.ndarray, axis: int) -> HostMoments:
    values = x.swapaxes(0, axis).astype(np.float64, order="C").reshape(x.shape[axis], -1)
    first = values[:, 0].copy()
    values -= first[:, None]  # so that a constant channel gets a deviation of exactly 0
    offset = values.mean(axis=1)
    values -= offset[:, None]
    return HostMoments(values.shape[1], first + offset, np.einsum("ij,ij->i", values, values))


def _of_bytes(x: UInt8[np.ndarray, "rows ..."], axis: int) -> HostMoments:
    """Sums bytes exactly, as integers. Adding whole rows in the narrowest type makes it fast."""

    def total(values: np.ndarray, most: int) -> np.ndarray:
        row = values.sum(axis=0, dtype=np.min_scalar_type(most * len(x)))
        by_channel = row.swapaxes(0, axis - 1).astype(np.int64, order="C")
        return by_channel.reshape(x.shape[axis], -1).sum(axis=1)

    size, values = x.size // x.shape[axis], x.astype(np.uint16)
    sums = total(values, 255)
    sums_of_squares = total(np.square(values, out=values), 255**2)
    return HostMoments(size, sums / size, (size * sums_of_squares - sums**2) / size)
