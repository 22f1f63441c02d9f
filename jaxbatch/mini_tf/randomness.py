"""Random ops. Each has a key node for its first input, which every run gives a new value."""

import hashlib
import secrets
from typing import Any

import jax
import numpy as np

from jaxbatch import arguments
from jaxbatch.graph.node import Node
from jaxbatch.mini_tf.conversion import as_dtype, as_sizes, is_float, is_number, static_shape
from jaxbatch.mini_tf.graphs import Graph, get_default_graph
from jaxbatch.mini_tf.tensors import Tensor, apply, apply_sized, graph_of, to_common_dtype


def set_random_seed(seed: int | None) -> None:
    """Makes the random ops built from now on give the same numbers in every session."""
    get_default_graph().seed = _checked(seed)


def new_key(graph: Graph, seed: int | None, name: str) -> Tensor:
    """Adds the key of the random op `name`."""
    # With no seed of its own, an op is told from the others by its place in the graph.
    own = f"op {graph.last_serial}" if seed is None else _checked(seed)
    seeds = None if seed is None and graph.seed is None else f"{graph.seed} {own}"
    dtype = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype
    return Tensor(graph, "key", f"{name}/key", params={"seeds": seeds}, spec=((), dtype))


def first_counter(key: Node) -> int:
    """Returns the 64-bit value of `key` in a session's first run. Each later run adds 1."""
    if key.params["seeds"] is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(key.params["seeds"].encode(), digest_size=8).digest())


def random_uniform(
    shape: Any = (),
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from `minval` up to but not including `maxval`, which for floats is 1 by default.

    The second argument may be the dtype instead.
    """
    if isinstance(minval, np.dtype | type | str):
        minval, dtype = 0, minval
    name = name or "random_uniform"
    empty = maxval is None or (is_number(minval) and is_number(maxval) and minval >= maxval)
    if empty and not is_float(as_dtype(dtype)):
        raise ValueError(f"{name} of integers needs a maxval above {minval}, but it is {maxval}.")
    with graph_of([shape, minval, maxval]).as_default():
        low, high = to_common_dtype([minval, 1 if maxval is None else maxval], dtype)
    key, sizes = new_key(low.graph, seed, name), as_sizes(f"The shape of {name}", shape)
    spec = static_shape(sizes), low.dtype
    return apply_sized("random_uniform", name, spec, key, low, high, shape=sizes)


def random_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from a normal distribution."""
    return _normal("random_normal", shape, [mean, stddev], dtype, seed, name)


def truncated_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from the part of a normal distribution within two deviations of its mean."""
    return _normal("truncated_normal", shape, [mean, stddev], dtype, seed, name)


def _normal(
    op: str, shape: Any, moments: list[Any], dtype: Any, seed: int | None, name: str | None
) -> Tensor:
    name = name or op
    with graph_of([shape, *moments]).as_default():
        mean, stddev = to_common_dtype(moments, dtype)
    key, sizes = new_key(mean.graph, seed, name), as_sizes(f"The shape of {name}", shape)
    spec = static_shape(sizes), mean.dtype
    noise = apply_sized(op, f"{name}/noise", spec, key, shape=sizes, dtype=mean.dtype)
    return apply("add", name, noise * stddev, mean)


def _checked(seed: Any) -> int | None:
    return None if seed is None else arguments.integer("seed", seed, -(2**63))
