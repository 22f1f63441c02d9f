"""Bytes to vectors and back. Each scheme is a table with one row for each byte value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact, Int8, Integer, Real, Shaped, UInt8

from jaxbatch import arguments
from jaxbatch.ops.inputs import as_rounded, inexact_type

_ONE_HOT = np.eye(256, dtype=np.int8)
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.int8)
_SIGNS = 2 * _BITS - 1

SCHEMES: dict[str, Int8[np.ndarray, "256 width"]] = {
    "one_hot": _ONE_HOT,
    "8bits01": _BITS,
    "8bits_11": _SIGNS,
    "16bits": np.hstack([_BITS, 1 - _BITS]),
    "264bits": np.hstack([_ONE_HOT, _SIGNS]),
}


def encode(
    blocks: Integer[ArrayLike, "*batch n"], scheme: str, *, dtype: DTypeLike = jnp.float32
) -> Shaped[Array, "*batch n width"]:
    """Turns each byte into a vector.

    Args:
        blocks: `uint8`, or other integers from 0 to 255. A value outside that range is an
            error, or a vector of NaN under `jit`, where values cannot be checked.
        scheme: `"one_hot"` (width 256), `"8bits01"` (8, most significant bit first),
            `"8bits_11"` (8, as -1 and +1), `"16bits"` (the bits, then their complements) or
            `"264bits"` (`one_hot`, then `8bits_11`).
        dtype: The result's type.

    >>> encode(jnp.array([5], jnp.uint8), "8bits01", dtype=jnp.int8).tolist()
    [[0, 0, 0, 0, 0, 1, 0, 1]]
    """
    arguments.choice("scheme", scheme, SCHEMES)
    return _encode(as_bytes(blocks), scheme, np.dtype(dtype))


def embed(
    blocks: Integer[ArrayLike, "*batch n"], scheme: str, kernel: Shaped[ArrayLike, "width features"]
) -> Inexact[Array, "*batch n features"]:
    """Computes `encode(blocks, scheme) @ kernel` as a row lookup, without the encoding.

    The result has the kernel's type, or `float32` for an integer kernel.

    >>> embed(jnp.array([3, 255], jnp.uint8), "8bits01", jnp.ones((8, 1))).tolist()
    [[2.0], [8.0]]
    """
    width = SCHEMES[arguments.choice("scheme", scheme, SCHEMES)].shape[1]
    kernel = as_rounded(kernel)
    if kernel.ndim != 2 or kernel.shape[0] != width:
        raise ValueError(
            f"kernel has shape {kernel.shape}, but scheme {scheme!r} needs ({width}, features)."
        )
    return _embed(as_bytes(blocks), scheme, kernel)


def decode(x: Real[ArrayLike, "*batch width"], scheme: str) -> UInt8[Array, "*batch"]:
    """Returns the byte whose encoding is nearest to each vector, and the lowest one on a tie.

    It takes a model's soft outputs. For `"8bits01"`, pass probabilities and not logits.

    >>> decode(jnp.array([0.1, 0.0, 0.2, 0.4, 0.3, 0.9, 0.1, 0.6]), "8bits01").tolist()
    5
    """
    width = SCHEMES[arguments.choice("scheme", scheme, SCHEMES)].shape[1]
    x = as_rounded(x)
    if x.shape[-1:] != (width,):
        raise ValueError(f"x has shape {x.shape}, but scheme {scheme!r} needs (..., {width}).")
    return _decode(x, scheme)


def as_bytes(blocks: object) -> Integer[Array | np.ndarray, "..."]:
    """Returns `blocks` as `uint8`. Traced integers, whose values are unknown, keep their type."""
    if isinstance(blocks, bytes | bytearray):
        return np.frombuffer(bytes(blocks), np.uint8)
    array = blocks if isinstance(blocks, jax.Array) else np.asarray(blocks)
    if array.dtype == np.uint8:
        return array
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"blocks must be integers from 0 to 255, but they are {array.dtype}.")
    if not isinstance(array, jax.core.Tracer):
        values = np.asarray(array)
        wrong = values[(values < 0) | (values > 255)]
        if wrong.size:
            remedy = "View signed bytes as uint8" if array.dtype == np.int8 else "Pass raw bytes"
            raise ValueError(f"blocks holds {wrong[0]}, but a byte is from 0 to 255. {remedy}.")
        return array.astype(np.uint8)
    return array


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(blocks: Array, scheme: str, dtype: np.dtype) -> Array:
    table = SCHEMES[scheme]
    if dtype.kind in "bu" and table.min() < 0:
        raise ValueError(f"Scheme {scheme!r} holds -1, which {dtype} cannot. Use a signed dtype.")
    # Not shifts: on a CPU, a dense layer on top of those takes several times as long.
    return _look_up(jnp.asarray(table.astype(dtype)), blocks)


@functools.partial(jax.jit, static_argnums=1)
def _embed(blocks: Array, scheme: str, kernel: Array) -> Array:
    dtype = inexact_type(kernel)
    # The gradient adds up one term a byte, and a 16-bit sum would stall after a few hundred.
    table = kernel.astype(dtype if dtype.itemsize >= 4 else jnp.float32)
    if scheme != "one_hot":
        table = jnp.matmul(SCHEMES[scheme].astype(table.dtype), table, precision="highest")
    return _look_up(table, blocks).astype(dtype)


def _look_up(table: Shaped[Array, "256 width"], blocks: Array) -> Shaped[Array, "... width"]:
    sharding = jax.typeof(blocks).sharding
    if any(sharding.spec):  # on explicit mesh axes, a gather must be told how to shard its result
        like = sharding.update(spec=(*sharding.spec, None))
        rows = table.at[blocks].get(mode="clip", wrap_negative_indices=False, out_sharding=like)
    else:  # `take` uses the bytes as they are, where `at` first widens them in a pass of its own
        rows = jnp.take(table, blocks, axis=0, mode="clip")
    if blocks.dtype == np.uint8:
        return rows
    if not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(
            f"Traced blocks of {blocks.dtype} may hold values that are not bytes, and an encoding "
            f"in {table.dtype} cannot flag them with NaN. Pass uint8 blocks."
        )
    is_byte = (blocks >= 0) & (blocks <= min(255, jnp.iinfo(blocks.dtype).max))
    return jnp.where(is_byte[..., None], rows, jnp.nan)


@functools.partial(jax.jit, static_argnums=1)
def _decode(x: Array, scheme: str) -> Array:
    if scheme == "one_hot":
        return jnp.argmax(x, axis=-1).astype(jnp.uint8)
    if scheme == "264bits":
        # All rows of this table have one norm, so the nearest has the largest dot product.
        x = x.astype(x.dtype if x.dtype == np.float64 else jnp.float32)
        signs = jnp.matmul(x[..., 256:], _SIGNS.T.astype(x.dtype), precision="highest")
        return _decode(x[..., :256] + signs, "one_hot")
    threshold = x[..., 8:] if scheme == "16bits" else {"8bits01": 0.5, "8bits_11": 0}[scheme]
    return jnp.packbits(x[..., :8] > threshold, axis=-1)[..., 0]
