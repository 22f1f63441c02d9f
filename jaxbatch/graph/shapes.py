"""An op's static shape and dtype, from JAX's abstract evaluation of it.

JAX needs every size, so unknown ones are tried at several values. A size of the result is known
if it is the same in each trial that works, and the inputs do not fit if none works. Symbolic sizes
would not do: they refuse `[None] + [3]`, which only says that `None` will be 3 or 1.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxbatch.graph.interpreter import call
from jaxbatch.graph.node import Node, Shape

Shapes = tuple[tuple[int | None, ...], ...]
Sizes = tuple[int, ...]

_MAX_TRIALS = 500
_MAX_TRIALS_PER_RANK = 30
_MAX_RANK = 5
_MANY_DIVISORS = 420


def infer(op: str, inputs: Sequence[Node], params: Mapping[str, Any]) -> tuple[Shape, Any]:
    """Returns the shape and the dtype of an op's result, or raises `ValueError`."""
    shapes, dtypes = tuple(x.shape for x in inputs), tuple(x.dtype for x in inputs)
    # A lifted function is not remembered, since that would keep all that it holds alive.
    find = _infer.__wrapped__ if op == "call" else _infer
    with jax.enable_x64(True):
        return find(op, shapes, dtypes, tuple(params.items()))


@functools.lru_cache(maxsize=4096)
def _infer(op: str, shapes: tuple[Shape, ...], dtypes: Any, params: Any) -> tuple[Shape, Any]:
    trials = _Trials(op, dtypes, dict(params))
    for ranked in _with_ranks(shapes):
        trials.search(ranked, _MAX_TRIALS_PER_RANK if None in shapes else _MAX_TRIALS)
        if len({result.ndim for result in trials.results}) > 1:
            return None, trials.results[0].dtype
    if not trials.results:
        raise ValueError(re.sub(r"\b[1-9]\d*\b", trials.hide, str(trials.error))) from trials.error
    axes = zip(*(result.shape for result in trials.results), strict=True)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
    return shape, trials.results[0].dtype


def _with_ranks(shapes: tuple[Shape, ...]) -> Iterator[Shapes]:
    """Gives the inputs of unknown rank each likely rank: the same for all, then mixed."""
    count = shapes.count(None)
    ranks = range(max([_MAX_RANK, *(len(shape) + 1 for shape in shapes if shape)]) + 1)
    mixed = itertools.islice(itertools.product(ranks, repeat=count), len(ranks) ** 2)
    for choice in map(iter, dict.fromkeys([*((rank,) * count for rank in ranks), *mixed])):
        yield tuple((None,) * next(choice) if shape is None else shape for shape in shapes)


class _Trials:
    """What one op has given so far, and its first error."""

    def __init__(self, op: str, dtypes: Sequence[Any], params: Mapping[str, Any]) -> None:
        self.op, self.dtypes, self.params = op, dtypes, params
        self.results: list[jax.ShapeDtypeStruct] = []
        self.error: Exception | None = None
        numbers = [abs(n) for n in jax.tree.leaves(params) if type(n) is int and n]
        self.product = math.prod(numbers)
        # Beyond any index among the parameters, and a multiple of any shape among them.
        self.large = 2 * math.lcm(_MANY_DIVISORS, self.product if self.product < 2**24 else 1)

    def search(self, shapes: Shapes, most: int) -> None:
        """Finds unknown sizes that work, and then tries others around them."""
        count = sum(shape.count(None) for shape in shapes)
        if self._works(shapes, (self.large,) * count) and (
            not count or self._works(shapes, (2 * self.large,) * count)
        ):
            # Small sizes tell `x[:5]` from a size that is always 5.
            if count and not self._works(shapes, (1,) * count):
                for small in range(count):
                    self._works(
                        shapes, tuple(1 if n == small else self.large for n in range(count))
                    )
            if self.op == "slice":  # even `x[:1]` is empty if `x` is
                for empty in range(count):
                    self._works(shapes, tuple(self.large * (n != empty) for n in range(count)))
            return
        guesses = itertools.islice(self._guesses(shapes, count), most)
        found = next((sizes for sizes in guesses if self._works(shapes, sizes)), None)
        if found is not None:
            changes = itertools.product(*((size, 2 * size) for size in found))
            together = [
                tuple(n if size == self.large else size for size in found)
                for n in (1, 2 * self.large)
            ]
            for sizes in [*together, *itertools.islice(changes, 1, most)]:
                self._works(shapes, sizes)

    def hide(self, number: re.Match[str]) -> str:
        """Keeps trial sizes, which the user never wrote, out of an error's text."""
        return number[0] if int(number[0]) % self.large else "None"

    def _guesses(self, shapes: Shapes, count: int) -> Iterator[Sizes]:
        """First what other inputs have on the same axis, then any size that the op mentions."""
        axes = [(axis - len(shape), n) for shape in shapes for axis, n in enumerate(shape)]
        known = {axis: n for axis, n in axes if n not in (None, 1)}
        yield tuple(known.get(axis) or self.large for axis, n in axes if n is None)
        # What is left for an unknown size, if the parameters are a shape to reshape to.
        rest = [self.product // math.prod(filter(None, shape)) for shape in shapes]
        sizes = [self.large, *(n for _, n in axes if n is not None), *filter(None, rest), 1]
        sizes.append(self.large * 1024)  # for a lifted function that cuts an axis into blocks
        yield from itertools.product(dict.fromkeys(sizes), repeat=count)

    def _works(self, shapes: Shapes, sizes: Sizes) -> bool:
        unknown = iter(sizes)
        specs = [
            jax.ShapeDtypeStruct([next(unknown) if n is None else n for n in shape], dtype)
            for shape, dtype in zip(shapes, self.dtypes, strict=True)
        ]
        result = jax.eval_shape(lambda *args: self._attempt(args), *specs)
        if result is not None:
            self.results.append(result)
        return result is not None

    def _attempt(self, args: Sequence[Any]) -> Any:
        """Catches inside the trace, since JAX takes milliseconds over each error that leaves."""
        try:
            return call(self.op, args, self.params)
        except Exception as error:  # a lifted function may refuse a size in any way
            self.error = self.error or error
            return None
