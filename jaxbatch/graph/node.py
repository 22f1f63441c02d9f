"""The one type that a graph is made of, and the order in which its nodes run."""

import dataclasses
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import jax

# `None` stands for a size, or a whole shape, that only a run will tell.
Shape = tuple[int | None, ...] | None

by_serial = operator.attrgetter("serial")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """The result of `OPS[kind](*inputs, **params)`, not yet computed.

    Three kinds are not in the table, because the caller gives their values: `"placeholder"`,
    `"variable"` and `"key"`, which is the randomness of one random op.

    Attributes:
        after: Nodes that must run first, though their values are not used.
        dtype: A NumPy dtype, or `None` for a node that has no value.
        serial: Higher than that of every node made earlier in the same graph.
    """

    kind: str
    inputs: tuple["Node", ...]
    params: Mapping[str, Any]
    after: tuple["Node", ...]
    shape: Shape
    dtype: Any
    name: str
    serial: int

    def __repr__(self) -> str:
        if self.dtype is None:
            return f'Operation("{self.name}")'
        shape = "<unknown>" if self.shape is None else self.shape
        return f'Tensor("{self.name}", shape={shape}, dtype={self.dtype})'


def run_order(outputs: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """Returns the nodes that `outputs` need besides those `given`, each after its inputs."""
    return _reachable(outputs, lambda node: node.inputs + node.after, given)


def compatible(a: Shape, b: Shape) -> bool:
    """Says whether one array could have both shapes.

    >>> compatible((None, 3), (2, 3)), compatible((None, 3), (3,)), compatible(None, ())
    (True, False, True)
    """
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(None in (m, n) or m == n for m, n in zip(a, b, strict=True))


@dataclasses.dataclass(frozen=True)
class Size:
    """Stands among an op's parameters for element `place` of `node`, or with `None` for all."""

    node: Node
    place: int | None


def size_nodes(params: Mapping[str, Any]) -> list[Node]:
    """Returns the nodes that an op's parameters take sizes from."""
    return [leaf.node for leaf in jax.tree.leaves(params) if isinstance(leaf, Size)]


def size_steps(node: Node) -> list[Node]:
    """Returns the nodes that work out `node` from shapes and constants, each after its inputs."""
    return _reachable([node], lambda step: () if step.kind == "shape" else step.inputs, ())


def _reachable(
    starts: Iterable[Node], needs: Callable[[Node], tuple[Node, ...]], given: Container[Node]
) -> list[Node]:
    """Follows `needs` from `starts` up to the `given` nodes, and returns the oldest node first."""
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        node = stack.pop()
        if node not in found and node not in given:
            found.add(node)
            stack += needs(node)
    return sorted(found, key=by_serial)
