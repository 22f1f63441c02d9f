"""Gradients as more nodes: each carries a gradient back through one op with `jax.vjp`.

As they are ordinary nodes, they see what is fed, share a run's random numbers, and can be
differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxbatch.graph.node import Node, run_order
from jaxbatch.graph.table import NO_GRADIENT

# Adds a node from an op, its inputs, its parameters and a node with the same shape and dtype.
Maker = Callable[[str, Sequence[Node], dict[str, Any], Node], Node]


def backprop(
    seeds: Sequence[tuple[Node, Node]], xs: Sequence[Node], stops: Sequence[Node], make: Maker
) -> list[Node | None]:
    """Returns the gradient at each of `xs`, or `None` where none arrives.

    Args:
        seeds: Pairs of a node and the gradient that starts there.
        stops: Nodes that no gradient passes.
    """
    order, varying = run_order(y for y, _ in seeds), set(filter(_is_float, xs))
    for node in order:
        if _is_float(node) and not varying.isdisjoint(node.inputs):
            varying.add(node)
    parts: dict[Node, list[Node]] = {}
    for y, seed in seeds:
        parts.setdefault(y, []).append(seed)
    totals = {}
    for node in reversed(order):
        if node not in parts or node not in varying:
            continue
        terms = parts[node]
        totals[node] = terms[0] if len(terms) == 1 else make("add_n", terms, {}, node)
        if node.op in NO_GRADIENT or node in stops:
            continue
        for place, x in enumerate(node.inputs):
            if x in varying:
                params = {"op": node.op, "params": node.params, "place": place}
                parts.setdefault(x, []).append(make("vjp", [totals[node], *node.inputs], params, x))
    return [totals.get(x) for x in xs]


def _is_float(node: Node) -> bool:
    return node.dtype is not None and jnp.issubdtype(node.dtype, jnp.floating)
