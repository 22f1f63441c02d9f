"""Splits an array's time axis over some axes of its mesh, and joins it again.

JAX has one call for explicit mesh axes and another for automatic ones. An array that is on no such
mesh, or inside `shard_map`, is left as it is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Shaped

MeshAxes = tuple[str, ...]


def names_in(entry: Any) -> MeshAxes:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split(x: Shaped[Array, "*shape"], axis: int, over: MeshAxes) -> Shaped[Array, "*shape"]:
    """Splits an axis `over` some mesh axes, if their devices divide it."""
    return _split(x, axis, over) if over else x


def joined(x: Shaped[Array, "*shape"], over: MeshAxes) -> Shaped[Array, "*shape"]:
    """Undoes `split` on explicit mesh axes, along which JAX would refuse to shift or scan."""
    sharding = jax.typeof(x).sharding
    kept = [tuple(name for name in names_in(own) if name not in over) for own in sharding.spec]
    if kept == [*map(names_in, sharding.spec)]:
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(*(own or None for own in kept))))


def whole_along(x: Shaped[Array, "*shape"], axis: int) -> Shaped[Array, "*shape"]:
    """Joins one axis, whichever explicit mesh axes split it."""
    spec = jax.typeof(x).sharding.spec
    return joined(x, names_in(spec[axis])) if spec else x


def on_whole_rows(function: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
    """Calls a function of a `Batch` with time joined, and splits the last axis of its results."""
    if not (over := batch.split_over):
        return function(batch, *arguments)
    if manual := [name for name in over if name in jax.sharding.get_abstract_mesh().manual_axes]:
        raise ValueError(
            f"A model's inputs are made from whole rows, but shard_map splits time over "
            f"{manual[0]!r}. Make them before it, or in the loader's transform."
        )
    whole = dataclasses.replace(jax.tree.map(lambda x: joined(x, over), batch), split_over=())
    return jax.tree.map(lambda x: split(x, -1, over), function(whole, *arguments))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split(x: Array, axis: int, over: MeshAxes) -> Array:
    mesh = jax.typeof(x).sharding.mesh
    if x.shape[axis] % math.prod(mesh.shape.get(name, 1) for name in over):
        return x
    if explicit := tuple(name for name in over if name in mesh.explicit_axes):
        spec = list(jax.typeof(x := joined(x, over)).sharding.spec)
        spec[axis] = explicit
        x = jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))
    if automatic := tuple(name for name in over if name in mesh.auto_axes):
        spec = [jax.P.UNCONSTRAINED] * x.ndim
        spec[axis] = automatic
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))
    return x
