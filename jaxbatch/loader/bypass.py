"""Takes large fields around a jitted call that would only copy them.

On a CPU, `device_put` shares a host buffer, while `jit` copies an argument that it returns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxbatch.loader.batch import Batch

_MIN_BYTES = 2**20  # a smaller field is copied in less time than `device_put` takes


def bypassing(function: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
    """Like `jax.jit`, for batches of host arrays that nothing will write to again."""
    jitted = jax.jit(_Remainder(function))

    def call(batch: Batch) -> Any:
        leaves, gaps = jitted(batch)
        for place, name in gaps.fields:
            leaves[place] = jax.device_put(batch[name])
        return gaps.structure.unflatten(leaves)

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Gaps:
    """A result's structure, and the field that each of its missing leaves is."""

    structure: Any
    fields: tuple[tuple[int, str], ...]


@dataclasses.dataclass(frozen=True)
class _Remainder:
    """Gives the leaves of a function's result, with `None` for a large field that is unchanged."""

    function: Callable[[Batch], Any]

    def __call__(self, batch: Batch) -> tuple[list[Any], _Gaps]:
        shared = [device.platform for device in jax.devices()] == ["cpu"]
        large = {id(a): name for name, a in batch.items() if shared and a.nbytes >= _MIN_BYTES}
        leaves, structure = jax.tree.flatten(self.function(batch))
        fields = tuple((at, large[id(leaf)]) for at, leaf in enumerate(leaves) if id(leaf) in large)
        return [None if id(leaf) in large else leaf for leaf in leaves], _Gaps(structure, fields)
