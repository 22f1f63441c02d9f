"""Sizes that come from `shape` ops. JAX needs them as integers, and each trace knows them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxbatch.graph.node import Node, by_serial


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
    found, stack = set(), [node]
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            stack += () if node.kind == "shape" else node.inputs
    return sorted(found, key=by_serial)
