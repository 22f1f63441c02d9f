"""Takes large fields around a jitted call that would only copy them.

On a CPU, `device_put` shares a host buffer, while `jit` copies an argument that it returns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxbatch.device.batch import Batch

_MIN_BYTES = 2**20  # a smaller field is copied in less time than `device_put` takes


def bypassing(function: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
    """Like `jax.jit`, for batches of host arrays that nothing will write to again."""
    jitted = jax.jit(_Remainder(function))

    def call(batch: Batch) -> Any:
        result = jitted(batch)
        if not isinstance(result, _Partial):
            return result
        for place, name in result.gaps:
            result.leaves[place] = jax.device_put(batch[name])
        return result.structure.unflatten(result.leaves)

    return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Partial:
    """A flattened result, with `None` at each gap. A gap is a place, and the field to put there."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    gaps: tuple[tuple[int, str], ...] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Remainder:
    """Gives a function's result, less the large fields that it leaves unchanged."""

    function: Callable[[Batch], Any]

    def __call__(self, batch: Batch) -> Any:
        result = self.function(batch)
        platforms = [device.platform for device in jax.devices()]
        if platforms != ["cpu"] or not jax.sharding.get_abstract_mesh().empty:
            return result
        large = {id(array): name for name, array in batch.items() if array.nbytes >= _MIN_BYTES}
        leaves, structure = jax.tree.flatten(result)
        gaps = tuple((at, large[id(leaf)]) for at, leaf in enumerate(leaves) if id(leaf) in large)
        rest = [None if id(leaf) in large else leaf for leaf in leaves]
        return _Partial(rest, structure, gaps) if gaps else result
