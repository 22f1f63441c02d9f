"""Runs a function of one example and its key on every example of a batch."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxbatch.ops.inputs import as_keys

T = TypeVar("T")

_MOST_CHANNELS = 4
# What each function folds into its keys: any numbers that users are unlikely to. A new name goes
# last, so that runs keep their draws.
_NAMES = ("flip", "vertical flip", "pad_crop", "color_jitter", "rand_augment", "spec_augment")
_STREAMS = {name: 0x61756700 + at for at, name in enumerate(_NAMES)}


def leading_axes(keys: Key[Array, "..."], images: Array) -> int:
    """Returns how many axes come before the height, in pictures with or without channels."""
    shape, rows = images.shape, as_keys(keys).ndim
    if len(shape) < rows + 2:
        raise ValueError(
            f"Pictures need a height and a width after the keys' axes, but the keys have shape "
            f"{as_keys(keys).shape} and the pictures {shape}."
        )
    if len(shape) > rows + 2 and shape[-1] > _MOST_CHANNELS and shape[-3] < min(shape[-2:]):
        raise ValueError(
            f"The pictures have shape {shape}, but their channels must come last. Move them there "
            "with jnp.moveaxis(images, -3, -1). For masks with views, pass masks[..., None]."
        )
    return max(len(shape) - 3, rows)


def own_keys(keys: Key[Array, "..."], name: str, shape: tuple[int, ...]) -> Key[Array, "*shape"]:
    """Returns a key for each example, which no function of another `name` gets from these keys.

    Where the keys lack the last axes of `shape`, as with a row's views, each place gets its own.
    """
    keys = as_keys(keys)
    if keys.shape != shape[: keys.ndim]:
        raise ValueError(
            f"keys has shape {keys.shape}, but the examples lie in shape {shape}. Pass batch.rngs, "
            "which has a key for each row."
        )
    return _own_keys(keys, _STREAMS[name], shape[keys.ndim :])


def map_examples(
    function: Callable[..., T], keys: Key[Array, "..."], *arrays: Any, branches: bool = False
) -> T:
    """Calls `function(key, *examples)` for each key. Its results are shaped as the first arrays.

    Under `vmap`, a function that `branches` runs every branch. That suits an accelerator, which
    would wait for the host at each choice. A single CPU takes the examples in turn instead.
    """

    together = _over_axes(function, keys.ndim)

    def in_turn(keys: Array, *arrays: Any) -> T:
        count, lead = math.prod(keys.shape), keys.ndim
        flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[lead:]), (keys, *arrays))
        results = jax.lax.map(lambda example: function(*example), flat)
        return jax.tree.map(lambda x: x.reshape(*keys.shape, *x.shape[1:]), results)

    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((keys, arrays))]
    mesh = max(meshes, key=lambda mesh: mesh.size)
    if mesh.explicit_axes:  # on which JAX would have to be told how each gather is split
        own = jax.tree.map(lambda x: jax.typeof(x).sharding.update(mesh=mesh), arrays[0])
        automatic = jax.sharding.auto_axes(together, axes=mesh.explicit_axes, out_sharding=own)
        return automatic(keys, *arrays)
    if branches and mesh.size <= 1:
        return jax.lax.platform_dependent(keys, *arrays, cpu=in_turn, default=together)
    return together(keys, *arrays)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _own_keys(keys: Array, stream: int, places: tuple[int, ...]) -> Array:
    def derived(key: Array) -> Array:
        key = jax.random.fold_in(key, jnp.uint32(stream))
        numbers = jnp.arange(math.prod(places), dtype=jnp.uint32)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers).reshape(places)

    return _over_axes(derived, keys.ndim)(keys)


def _over_axes(function: Callable[..., T], count: int) -> Callable[..., T]:
    for _ in range(count):
        function = jax.vmap(function)
    return function
