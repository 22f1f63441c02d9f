"""Scopes and groups: what names ops, and what orders them."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxbatch.mini_tf.graphs import get_default_graph
from jaxbatch.mini_tf.tensors import Operation, Tensor, apply, graph_of, keeping_sparse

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
    return keeping_sparse(lambda x: apply("identity", name or "Identity", x), input)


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
