"""Sizes as users write them: integers, or tensors worked out from `tf.shape`."""

from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.graph.node import Node, Shape
from jaxbatch.graph.sizes import Size, size_steps

# A lone `Size` stands for a whole shape whose length only a run will tell.
Sizes = tuple[int | Size, ...] | Size


def as_size(name: str, value: Any, low: int = -(2**63)) -> int | Size:
    """Returns an integer if the graph already tells it, and otherwise where a run will find it."""
    if not isinstance(value, Node):
        return arguments.integer(name, value, low)
    sizes = as_sizes(name, value, low)
    if value.shape != () or isinstance(sizes, Size):
        raise TypeError(f"{name} must be a scalar, but it is {value}.")
    return sizes[0]


def as_sizes(name: str, values: Any, low: int = 0) -> Sizes:
    """Like `as_size`, for a shape: one size, a list of them, or a vector."""
    if not isinstance(values, Node):
        values = list(values) if np.iterable(values) else [values]
        if any(value is None for value in values):
            raise ValueError(f"{name} needs every size, but it is {values}. Use tf.shape for None.")
        return tuple(as_size(name, value, low) for value in values)
    steps: list[Any] = size_steps(values)
    for step in steps:
        if step.kind in ("placeholder", "variable", "key"):
            raise TypeError(
                f"{name} must come from integers and tf.shape, but it depends on the value of "
                f"{step}. Use tf.shape of a tensor that has this size."
            )
    if values.dtype is None or values.dtype.kind not in "iu" or len(values.shape or ()) > 1:
        raise TypeError(f"{name} must be an integer or a vector of them, but it is {values}.")
    steps[0].graph.unfeedable.update(steps)
    elements = _elements(values)
    if elements is None:
        return Size(values, None)
    return tuple(n if isinstance(n, Size) else as_size(name, n, low) for n in elements)


def static_shape(sizes: Sizes) -> Shape:
    """Returns what is known of a shape before a run."""
    if isinstance(sizes, Size):
        return None
    return tuple(None if isinstance(n, Size) or n < 0 else n for n in sizes)


def _elements(node: Node) -> list[Any] | None:
    """Lists a scalar's or a vector's elements, or gives `None` if their number is unknown.

    Following the ops that only move sizes about keeps the 3 in `tf.zeros(tf.shape(x))` for an `x`
    of shape `(None, 3)`, which a layer after it needs.
    """
    if node.shape is None or None in node.shape or len(node.shape) > 1:
        return None
    length: Any = node.shape[0] if node.shape else 1
    if node.kind == "constant":
        return node.params["value"].ravel().tolist()
    if node.kind == "shape" and (shape := node.inputs[0].shape) is not None:
        return [Size(node, axis) if n is None else n for axis, n in enumerate(shape)]
    if node.kind in ("stack", "concat", "slice"):
        parts: list[Any] = [*map(_elements, node.inputs)]
        if None not in parts and node.kind != "slice":
            return [n for part in parts for n in part]
        if None not in parts and len(index := node.params["index"]) == 1:
            if isinstance(index[0], int):
                return [parts[0][index[0]]]
            if isinstance(index[0], tuple):
                return parts[0][slice(*index[0])]
    return [Size(node, place) for place in range(length)]
