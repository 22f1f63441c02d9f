"""Checks and converts the dtypes, shapes, sizes and arrays that users pass to ops."""

import reprlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import checked_cast
from jaxbatch.graph.node import Node, Shape, Size, compatible, size_steps
from jaxbatch.mini_tf.unsupported import SEE_TABLE

# A lone `Size` stands for a whole shape whose length only a run will tell.
Sizes = tuple[int | Size, ...] | Size


class TensorShape(tuple[int | None, ...]):
    """A tuple of sizes, with `None` for one that only a run will tell."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return TensorShape(found) if isinstance(index, slice) else found

    def as_list(self) -> list[int | None]:
        """The sizes as a list."""
        return list(self)

    @property
    def ndims(self) -> int:
        """The number of axes."""
        return len(self)


def as_shape(shape: Any) -> TensorShape:
    """Takes an integer or a sequence of them, which may hold `None`."""
    shape = _unwrapped(shape)
    if isinstance(shape, str) or not np.iterable(shape):
        shape = [shape]
    return TensorShape(None if n is None else static_integer("A size", n, 0) for n in shape)


def known_shape(shape: Any, user: str) -> tuple[int, ...]:
    """Like `as_shape`, for an op that makes an array and so needs every size."""
    sizes: Any = tuple(as_shape(shape))
    if None in sizes:
        raise ValueError(f"{user} needs every size, but its shape is {sizes}. Replace None.")
    return sizes


def static_integer(name: str, value: Any, low: int = -(2**63)) -> int:
    """Returns an integer that must be known when an op is built, such as an axis."""
    value = _unwrapped(value)
    if isinstance(value, Node):
        raise TypeError(
            f"{name} must be known when the graph is built, but it is {value}. Use an integer."
        )
    return arguments.integer(name, value, low)


def static_integers(name: str, values: Any, low: int = -(2**63)) -> tuple[int, ...]:
    """Like `static_integer`, for one or several."""
    values = _unwrapped(values)
    several: Iterable[Any] = values if np.iterable(values) else [values]
    return tuple(static_integer(name, value, low) for value in several)


def as_pair(name: str, value: Any) -> tuple[int, int]:
    """Returns a window's or a stride's height and width."""
    sizes = static_integers(name, value, 1)
    if len(sizes) == 4 and sizes[0] == sizes[3] == 1:
        sizes = sizes[1:3]
    if len(sizes) not in (1, 2):
        raise ValueError(
            f"{name} must be an integer, [height, width] or [1, height, width, 1], "
            f"but it is {list(sizes)}."
        )
    return sizes[0], sizes[-1]


def as_padding(padding: Any) -> str:
    """Returns `"SAME"` or `"VALID"`, given in either case."""
    padding = padding.upper() if isinstance(padding, str) else padding
    return arguments.choice("padding", padding, ("SAME", "VALID"))


def as_dtype(dtype: Any) -> np.dtype:
    """Returns the NumPy dtype for a dtype as TensorFlow takes it."""
    if dtype is float or (isinstance(dtype, str) and dtype == "float"):
        return np.dtype(np.float32)  # NumPy takes both for float64
    try:
        found = None if dtype is None else jnp.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or not _is_real(found):
        raise TypeError(
            f"dtype must be a float, integer or bool type, but it is {dtype!r}. {SEE_TABLE}"
        )
    return found.newbyteorder("=")


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def as_array(value: Any, dtype: np.dtype | None, what: str) -> np.ndarray:
    """Returns a copy of `value` as `dtype`. By default Python's numbers are 32 bits wide."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be an array of numbers: {error}") from None
    if not _is_real(array.dtype):
        raise TypeError(f"{what} must be real numbers, but it is {reprlib.repr(value)}.")
    if dtype is None:
        dtype = as_dtype(array.dtype)
        if not hasattr(value, "dtype") and array.dtype == np.float64:
            dtype = np.dtype(np.float32)
        elif not hasattr(value, "dtype") and array.dtype == np.int64:
            dtype = np.dtype(np.int32) if (array == array.astype(np.int32)).all() else dtype
    result, lost = checked_cast(array, dtype)
    if lost is not None:
        raise ValueError(f"{what} holds {array[lost][0]}, which {dtype} cannot. Use another dtype.")
    return result.copy() if result is array else result


def as_feed(value: Any, node: Node, dtype: Any) -> Any:
    """Returns a value for `node` as an array of `dtype`. One that is so already is not copied."""
    if (type(value) is np.ndarray or isinstance(value, jax.Array)) and value.dtype == dtype:
        return value
    what = f"The value for {node}"
    if node.dtype is None:
        raise TypeError(f"{node} holds no numbers, so it cannot be fed.")
    if not isinstance(value, jax.core.Tracer):
        return as_array(value, dtype, what)
    if not is_float(dtype) and not np.can_cast(value.dtype, dtype):
        raise TypeError(f"{what} is {value.dtype}, which may not fit. Cast it first.")
    return value.astype(dtype)


def check_feed(shape: tuple[int, ...], node: Any) -> None:
    if node in node.graph.unfeedable:
        raise ValueError(
            f"{node} cannot be fed, because an op took a size, an index or an axis from it. "
            "Feed a tensor whose tf.shape gives the size."
        )
    if not compatible(shape, node.shape):
        raise ValueError(f"The value for {node} has shape {shape}. Give it the tensor's shape.")


def _unwrapped(value: Any) -> Any:
    """Returns a constant's array, and anything else as it is."""
    if getattr(value, "kind", None) != "constant":
        return value
    value.graph.unfeedable.add(value)
    return value.params["value"]


def _is_real(dtype: np.dtype) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or dtype == jnp.bfloat16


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
