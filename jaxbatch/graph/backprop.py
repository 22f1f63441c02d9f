"""Gradients as more nodes, each of which carries a gradient back through one op.

As they are ordinary nodes, they see what is fed, share a run's random numbers, and can be
differentiated again.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxbatch.graph.node import Node, run_order
from jaxbatch.graph.table import NO_GRADIENT


def backprop(
    seeds: Sequence[tuple[Node, Node]],
    xs: Sequence[Node],
    stops: Sequence[Node],
    carry_back: Callable[[Node, Node, int], Node],
    total: Callable[[Sequence[Node], Node], Node],
) -> list[Node | None]:
    """Returns the gradient at each of `xs`, or `None` where none arrives.

    Args:
        seeds: Pairs of a node and the gradient that starts there.
        stops: Nodes that no gradient passes.
        carry_back: Takes a gradient, its node and the number of an input, and makes the gradient
            at that input.
        total: Takes the gradients that reach a node and the node, and makes their sum.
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
        totals[node] = terms[0] if len(terms) == 1 else total(terms, node)
        if node.kind in NO_GRADIENT or node in stops:
            continue
        for place, x in enumerate(node.inputs):
            if x in varying:
                parts.setdefault(x, []).append(carry_back(totals[node], node, place))
    return [totals.get(x) for x in xs]


def _is_float(node: Node) -> bool:
    return node.dtype is not None and jnp.issubdtype(node.dtype, jnp.floating)
