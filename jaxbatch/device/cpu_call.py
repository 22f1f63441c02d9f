"""The jitted call on a process's only CPU device, where arrays can share memory with NumPy.

An argument that comes out unchanged goes around the call, which would copy it. If all do, as when
there is no transform, there is no call and nothing to compile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params

from jaxbatch.device.compiling import cached
from jaxbatch.device.recycling import Recycler
from jaxbatch.device.sharing import to_device

_MIN_SHARED_BYTES = 2**20  # a smaller field is copied, or a kept batch would hold on to its read
_MIN_RECYCLED_BYTES = 2**19 + 1  # the allocator itself uses a smaller block again
_MIN_BATCHES_RECYCLED = 2  # a loop still holds one batch when it asks for the next

# A light program does only these to arrays that are not small, and has a few megabytes of results.
_CHEAP = {
    *("add", "sub", "mul", "div", "min", "max", "and", "or", "not", "select_n", "iota"),
    *("eq", "ne", "lt", "le", "gt", "ge", "convert_element_type", "broadcast_in_dim", "reshape"),
    *("squeeze", "slice", "gather", "optimization_barrier", "jit", "cond"),
}
_SMALL_VALUES, _LIGHT_VALUES, _LIGHT_BYTES = 2**12, 2**23, 2**21


class CpuCall:
    """Runs a program, whose results are the leaves of `structure`.

    Args:
        room: The most bytes to keep for later results.
        gathers: Whether it reads a source's own arrays.

    Attributes:
        is_light: Whether one thread runs it in about the time that waking the others would take.
    """

    def __init__(self, program: ClosedJaxpr, structure: Any, room: int, gathers: bool) -> None:
        jaxpr, types = program.jaxpr, program.out_avals
        self._structure, self._gathers = structure, gathers
        arguments = {id(variable): at for at, variable in enumerate(jaxpr.invars)}
        read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
        self._read = tuple(at for variable, at in arguments.items() if variable in read)

        # Each leaf goes by its place. Two that are one variable get an array each, as from `jit`.
        origins = [arguments.get(id(variable)) for variable in jaxpr.outvars]
        sizes = list(map(_viewable_bytes, types))
        passed = {leaf: origin for leaf, origin in enumerate(origins) if origin is not None}
        computed = tuple(leaf for leaf in range(len(origins)) if leaf not in passed)
        self._order = [[*computed, *passed].index(leaf) for leaf in range(len(origins))]
        self._passed = [
            (origin, to_device(types[leaf], share=sizes[leaf] >= _MIN_SHARED_BYTES))
            for leaf, origin in passed.items()
        ]

        total = sum(sizes[leaf] for leaf in computed)
        self.is_light = total <= _LIGHT_BYTES and sum(_work(jaxpr)) <= _LIGHT_VALUES
        self._recyclers = {
            at: Recycler(types[leaf], room // total)
            for at, leaf in enumerate(computed)
            if sizes[leaf] >= _MIN_RECYCLED_BYTES and room // total >= _MIN_BATCHES_RECYCLED
        }
        self._call: Callable[..., list[jax.Array]] = lambda *arguments: []
        if computed:
            self._call = cached(_jit_with_donation, program, self._read, computed, self.is_light)

    def start(self, arrays: Sequence[Any]) -> Callable[[], Any]:
        """Dispatches the call, and returns a function that gives its result."""
        buffers = [recycler.take() for recycler in self._recyclers.values()]
        results = self._call(buffers, *[arrays[at] for at in self._read])
        passed = [put(arrays[at]) for at, put in self._passed]

        def finish() -> Any:
            if self._gathers:  # or a write to the user's array could change the batch
                for result in results:
                    result.block_until_ready()
            for at, recycler in self._recyclers.items():
                results[at] = recycler.lend(results[at])
            leaves = results + passed
            return self._structure.unflatten([leaves[at] for at in self._order])

        return finish

    def release(self) -> None:
        """Frees the buffers that wait for later results."""
        for recycler in self._recyclers.values():
            recycler.release()


def _jit_with_donation(
    program: ClosedJaxpr, read: tuple[int, ...], results: tuple[int, ...], light: bool
) -> Any:
    def transform(buffers: list[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(read, arrays, strict=True))
        inputs = [
            given[at] if at in given else jnp.zeros(like.shape, like.dtype)
            for at, like in enumerate(program.in_avals)
        ]
        outputs = jaxpr_as_fun(program)(*inputs)
        return [outputs[at] for at in results]

    # The one pass shares loops among threads, and the other drops the barrier after a gather.
    left_out = "cpu-parallel-task-assigner" if light else "cse_barrier_expander"
    options = {"xla_disable_hlo_passes": left_out}
    return jax.jit(transform, donate_argnums=0, keep_unused=True, compiler_options=options)


def _work(jaxpr: Jaxpr) -> Iterator[float]:
    """Yields how many values each operation gives, or infinity if it is not a cheap one."""
    for equation in jaxpr.eqns:
        arrays = [*equation.outvars, *equation.invars]
        sizes = [math.prod(getattr(array.aval, "shape", ())) for array in arrays]
        if equation.primitive.name not in _CHEAP and max(sizes, default=0) > _SMALL_VALUES:
            yield math.inf
        if inner := list(jaxprs_in_params(equation.params)):
            yield sum(sum(_work(own)) for own in inner)
        else:
            yield sum(sizes[: len(equation.outvars)])


def _viewable_bytes(like: Any) -> int:
    """Returns 0 for a type that a NumPy array cannot stand for, such as a key's or a weak one."""
    viewable = isinstance(like.dtype, np.dtype) and jax.dtypes.itemsize_bits(like.dtype) >= 8
    return math.prod(like.shape) * like.dtype.itemsize if viewable and not like.weak_type else 0
