"""What orders ops and names them, and gradients."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxbatch.graph.backprop import backprop
from jaxbatch.graph.node import Node
from jaxbatch.mini_tf.arrays import ones_like
from jaxbatch.mini_tf.graphs import get_default_graph
from jaxbatch.mini_tf.tensors import Operation, Tensor, apply, convert_to_tensor, graph_of

AUTO_REUSE = "auto"


def group(*inputs: Any, name: str | None = None) -> Operation:
    """Returns one operation that runs all of `inputs`, which may nest."""
    members = jax.tree.leaves(inputs)
    graph = graph_of(members)
    return Operation(graph, "no_op", name or "group_deps", after=[*map(graph.find, members)])


def no_op(name: str | None = None) -> Operation:
    """Returns an operation that only waits for the control dependencies around it."""
    return group(name=name or "NoOp")


def control_dependencies(control_inputs: Iterable[Any] | None) -> Any:
    """Makes the ops built in a `with` block run after these, and see their updates."""
    return get_default_graph().control_dependencies(control_inputs)


def identity(input: Any, name: str | None = None) -> Tensor:
    """Returns a new tensor with the same value."""
    return apply("identity", name or "Identity", convert_to_tensor(input))


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[str]:
    """Puts `name/` before the names of the ops built in a `with` block.

    What it yields enters the same scope again, and `""` leaves all scopes.
    """
    graph = get_default_graph()
    whole = isinstance(name, str) and name[-1:] in ("", "/")
    prefix = name if whole else f"{graph.claim_name(name)[0]}/"
    with graph.scoped(op_prefix=prefix):
        yield prefix


@contextlib.contextmanager
def variable_scope(name_or_scope: str, *, reuse: Any = None) -> Iterator[None]:
    """Like `name_scope`, for the names in `get_variable` too.

    Args:
        reuse: `True` finds variables rather than making them, and `AUTO_REUSE` does either.
    """
    graph = get_default_graph()
    with name_scope(graph.scope.op_prefix if name_or_scope == "" else name_or_scope):
        prefix = graph.scope.variable_prefix + (name_or_scope and f"{name_or_scope}/")
        reuse = reuse or graph.scope.reuse
        with graph.scoped(variable_prefix=prefix, reuse=reuse, layers=collections.Counter()):
            yield


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """Returns the same value, through which no gradient passes."""
    return apply("stop_gradient", name or "StopGradient", convert_to_tensor(input))


def gradients(
    ys: Any, xs: Any, grad_ys: Any = None, name: str = "gradients", *, stop_gradients: Any = None
) -> list[Any]:
    """Returns the gradient of the sum of `ys` for each of `xs`, or `None` where there is none.

    Args:
        grad_ys: What to multiply each of `ys` by.
        stop_gradients: Tensors to treat as constants.
    """
    ys, xs, stops = _listed(ys), _listed(xs), _listed(stop_gradients)
    weights = _listed(grad_ys) or [None] * len(ys)
    if len(weights) != len(ys):
        raise ValueError(f"There are {len(ys)} ys, but {len(weights)} grad_ys. Give one for each.")
    graph = graph_of([*ys, *xs, *stops])

    def make(op: str, inputs: Sequence[Node], params: dict[str, Any], like: Node) -> Tensor:
        return Tensor(graph, op, "grad", inputs, params, (like.shape, like.dtype))

    with graph.as_default(), name_scope(name):
        seeds = []
        for y, weight in zip(map(convert_to_tensor, ys), weights, strict=True):
            seed = ones_like(y)
            seeds.append((y, seed if weight is None else seed * weight))
        return backprop(seeds, [*map(graph.find, xs)], stops, make)


def _listed(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, list | tuple) else [values]
