"""Ops that make arrays, and that move their elements about."""

import math
from typing import Any

import numpy as np

from jaxbatch.graph.node import compatible
from jaxbatch.mini_tf.arithmetic import aliased, tensor_list
from jaxbatch.mini_tf.conversion import (
    as_array,
    as_dtype,
    as_shape,
    as_size,
    as_sizes,
    known_shape,
    static_integer,
    static_integers,
    static_shape,
)
from jaxbatch.mini_tf.graphs import get_default_graph
from jaxbatch.mini_tf.tensors import (
    Tensor,
    Text,
    apply,
    apply_sized,
    convert_to_tensor,
    graph_of,
    keeping_sparse,
    to_common_dtype,
    to_tensors,
)
from jaxbatch.mini_tf.unsupported import SEE_TABLE


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """Stands for a value that each run feeds. With no shape, it takes any."""
    spec = None if shape is None else as_shape(shape), as_dtype(dtype)
    return Tensor(get_default_graph(), "placeholder", name or "Placeholder", spec=spec)


def constant(
    value: Any = None,
    *options: Any,
    dtype: Any = None,
    shape: Any = None,
    name: str | None = None,
    val: Any = None,
) -> Any:
    """Holds a copy of `value`, whose last element is repeated to fill `shape`.

    `options` are the dtype and the shape, in either order, and then the name. A single string
    gives a constant that can only be fetched.
    """
    if len(options) > 3:
        raise TypeError(f"constant takes a dtype, a shape and a name, but it got {options}.")
    for option in options[:2]:
        if isinstance(option, int | np.integer | list | tuple | np.ndarray):
            shape = aliased("shape", shape, "a positional one", option)
        else:
            dtype = aliased("dtype", dtype, "a positional one", option)
    dtype = None if dtype is None else as_dtype(dtype)
    value, name = aliased("value", value, "val", val), options[2] if len(options) == 3 else name
    if isinstance(value, str | bytes) and dtype is None and shape is None:
        text = value.encode() if isinstance(value, str) else value
        return Text(get_default_graph(), "no_op", name or "Const", params={"text": text})
    array = as_array(value, dtype, "A constant")
    if shape is not None and not compatible(array.shape, as_shape(shape)):
        sizes = known_shape(shape, f"A constant of shape {array.shape}")
        if not 0 < array.size <= math.prod(sizes):
            raise ValueError(f"A constant of {array.size:,} elements cannot have shape {sizes}.")
        array = np.pad(array.ravel(), (0, math.prod(sizes) - array.size), "edge").reshape(sizes)
    return convert_to_tensor(array, name=name)


def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    """Repeats a scalar."""
    return _fill(dims, value, None, name or "Fill")


def zeros(shape: Any, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """Makes an array of zeros."""
    return _fill(shape, 0, dtype, name or "zeros")


def ones(shape: Any, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """Makes an array of ones."""
    return _fill(shape, 1, dtype, name or "ones")


def _fill(shape: Any, value: Any, dtype: Any, name: str) -> Tensor:
    sizes = as_sizes(f"The shape of {name}", shape)
    with graph_of([shape, value]).as_default():
        value = convert_to_tensor(value, dtype)
    return apply_sized("fill", name, (static_shape(sizes), value.dtype), value, shape=sizes)


def zeros_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Makes zeros in the shape that `tensor` has in each run."""
    return _full_like(tensor, 0, dtype, name or "zeros_like")


def ones_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Makes ones in the shape that `tensor` has in each run."""
    return _full_like(tensor, 1, dtype, name or "ones_like")


def _full_like(tensor: Any, value: int, dtype: Any, name: str) -> Tensor:
    dtype = None if dtype is None else as_dtype(dtype)
    return apply("full_like", name, convert_to_tensor(tensor), fill_value=value, dtype=dtype)


def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """Adds an axis with `on_value` at each index. An index out of range has it nowhere."""
    given = [value for value in (on_value, off_value) if value is not None]
    with graph_of([indices, depth, *given]).as_default():
        if dtype is None:
            dtype = to_common_dtype(given)[0].dtype if given else "float32"
        values = [1 if on_value is None else on_value, 0 if off_value is None else off_value]
        inputs = convert_to_tensor(indices), *to_common_dtype(values, dtype)
    axis = -1 if axis is None else static_integer("axis", axis)
    depth, shape = as_size("depth", depth, 0), inputs[0].shape
    if shape is not None:  # for a depth from `tf.shape`
        place = axis % (len(shape) + 1)
        shape = (*shape[:place], None, *shape[place:])
    spec = shape, inputs[1].dtype
    return apply_sized("one_hot", name or "one_hot", spec, *inputs, depth=depth, axis=axis)


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Converts to another dtype. Floats become integers by rounding towards zero."""
    return keeping_sparse(lambda x: apply("cast", name or "Cast", x, dtype=as_dtype(dtype)), x)


def shape(input: Any, name: str | None = None) -> Tensor:
    """Gives the sizes that `input` has in each run, as `int32`."""
    return apply("shape", name or "Shape", convert_to_tensor(input))


def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """Lays the elements out in another shape, in which one size may be -1."""
    sizes = as_sizes("The shape of reshape", shape, -1)
    with graph_of([tensor, shape]).as_default():
        x = convert_to_tensor(tensor)
    return apply_sized("reshape", name or "Reshape", (static_shape(sizes), x.dtype), x, shape=sizes)


def transpose(a: Any, perm: Any = None, name: str | None = None) -> Tensor:
    """Puts the axes in the order `perm`, by default in reverse."""
    axes = None if perm is None else static_integers("perm", perm)
    return apply("transpose", name or "transpose", convert_to_tensor(a), axes=axes)


def expand_dims(input: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """Adds an axis of size 1."""
    axis = static_integer("axis", aliased("axis", axis, "dim", dim))
    return apply("expand_dims", name or "ExpandDims", convert_to_tensor(input), axis=axis)


def squeeze(input: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """Removes axes of size 1, by default all of them."""
    axes = () if axis is None else static_integers("axis", axis)
    return apply("squeeze", name or "Squeeze", convert_to_tensor(input), axis=axes or None)


def concat(values: Any, axis: int, name: str = "concat") -> Tensor:
    """Joins tensors along an axis that they have."""
    return apply("concat", name, *tensor_list("values", values), axis=static_integer("axis", axis))


def stack(values: Any, axis: int = 0, name: str = "stack") -> Tensor:
    """Joins tensors along a new axis."""
    return apply("stack", name, *tensor_list("values", values), axis=static_integer("axis", axis))


def gather(params: Any, indices: Any, *, name: str | None = None, axis: int | None = 0) -> Tensor:
    """Takes slices of `params` along an axis."""
    axis = 0 if axis is None else static_integer("axis", axis)
    return apply("gather", name or "GatherV2", *to_tensors(params, indices), axis=axis)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """Takes `x` where `condition` holds and `y` elsewhere. A vector of conditions picks rows."""
    if x is None or y is None:
        raise TypeError(
            f"where needs both x and y, because no shape can depend on values. {SEE_TABLE}"
        )
    with graph_of([condition, x, y]).as_default():
        return apply(
            "where", name or "Select", convert_to_tensor(condition, bool), *to_common_dtype([x, y])
        )
