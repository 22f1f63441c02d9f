"""`tf.gradients`, and the sparse gradients that TensorFlow calls `IndexedSlices`.

The gradient of `gather` is a `scatter_rows` node. Its value is dense, but its inputs tell which
rows were gathered, and some optimizers leave the other rows alone. It stays sparse through the same
ops as in TensorFlow.
"""

from collections.abc import Sequence
from typing import Any

from jaxbatch.graph.backprop import backprop
from jaxbatch.mini_tf.arithmetic import negative
from jaxbatch.mini_tf.arrays import cast, concat, ones_like, reshape, shape, where
from jaxbatch.mini_tf.conversion import as_sizes
from jaxbatch.mini_tf.scopes import name_scope
from jaxbatch.mini_tf.tensors import (
    Tensor,
    apply,
    apply_sized,
    convert_to_tensor,
    graph_of,
    is_sparse,
    keeping_sparse,
)


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """Returns the same value, through which no gradient passes."""
    name = name or "StopGradient"
    return keeping_sparse(lambda x: apply("stop_gradient", name, x), input)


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
    with graph.as_default(), name_scope(name):
        seeds = []
        for y, weight in zip(map(convert_to_tensor, ys), weights, strict=True):
            if isinstance(weight, Tensor) and is_sparse(weight) and weight.shape == y.shape:
                seeds.append((y, convert_to_tensor(weight, y.dtype)))
            else:
                seeds.append((y, ones_like(y) if weight is None else ones_like(y) * weight))
        return backprop(seeds, [*map(graph.find, xs)], stops, _carry_back, _total)


def in_rows_of(gradient: Any, new: Tensor, old: Tensor) -> Tensor:
    """Takes `new` in the rows that a gradient has, which for a dense one is all, and else `old`."""
    if not is_sparse(gradient):
        return new
    rows = gradient.inputs[1]
    counts = apply("scatter_rows", "counts", ones_like(rows), rows, shape=gradient.shape[:1])
    return where(counts > 0, new, old)


def _carry_back(gradient: Any, node: Any, place: int) -> Tensor:
    """Returns what `gradient`, at `node`, adds to the gradient at its input number `place`."""
    x = node.inputs[place]
    if x.shape and node.kind == "gather" and node.params["axis"] == 0:
        values = reshape(gradient, concat([[-1], shape(x)[1:]], 0))
        return _sparse(values, reshape(cast(node.inputs[1], "int32"), [-1]), x)
    if x.shape and is_sparse(gradient):
        values, rows = gradient.inputs
        if node.kind == "concat":
            axis = node.params["axis"] % len(x.shape)
            start = sum(shape(earlier)[axis] for earlier in node.inputs[:place])
            if axis == 0:  # the rows of the other inputs fall out of range, and are dropped
                return _sparse(values, rows - start, x)
            columns = slice(start, start + shape(x)[axis])
            return _sparse(values[(slice(None),) * axis + (columns,)], rows, x)
        if sign := _sign_of_slope(node, place):
            return _sparse(cast(values if sign > 0 else negative(values), x.dtype), rows, x)
    params = {"op": node.kind, "params": dict(node.params), "place": place}
    return Tensor(x.graph, "vjp", "grad", [gradient, *node.inputs], params, (x.shape, x.dtype))


def _sign_of_slope(node: Any, place: int) -> int:
    """Gives 1 or -1 if an op passes a sparse gradient on to this input with that sign, else 0."""
    if node.kind in ("add", "subtract", "mod"):
        known = all(x.shape is not None and None not in x.shape for x in node.inputs)
        if not known or node.inputs[place].shape != node.shape:
            return 0
    if node.kind == "negative" or (node.kind, place) == ("subtract", 1):
        return -1
    first = place == 0 and node.kind in ("subtract", "mod", "bias_add")
    return int(first or node.kind in ("identity", "cast", "add", "add_n"))


def _total(terms: Sequence[Any], x: Any) -> Tensor:
    """Adds the gradients that reach `x`. One dense term makes the sum dense."""
    if all(map(is_sparse, terms)):
        values, rows = zip(*(term.inputs for term in terms), strict=True)
        return _sparse(concat(values, 0), concat(rows, 0), x)
    return Tensor(x.graph, "add_n", "grad", terms, {}, (x.shape, x.dtype))


def _sparse(values: Tensor, rows: Tensor, x: Tensor) -> Tensor:
    sizes = as_sizes("A size", shape(x))
    return apply_sized("scatter_rows", "grad", (x.shape, x.dtype), values, rows, shape=sizes)


def _listed(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, list | tuple) else [values]
