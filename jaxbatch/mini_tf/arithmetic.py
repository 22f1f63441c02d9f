"""Element-wise functions, matrix products and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxbatch.mini_tf.conversion import as_dtype, is_float, static_integer, static_integers
from jaxbatch.mini_tf.tensors import (
    Tensor,
    apply,
    convert_to_tensor,
    keeping_sparse,
    to_common_dtype,
)

Op = Callable[..., Tensor]


def _label(op: str) -> str:
    """TensorFlow's default name for most ops, such as `LessEqual`."""
    return op.title().replace("_", "")


def _unary(op: str, label: str | None = None, dtype: Any = None) -> Op:
    def function(x: Any, name: str | None = None) -> Tensor:
        return apply(op, name or label or _label(op), convert_to_tensor(x, dtype))

    return documented(function, op, "of each element")


def _binary(op: str, label: str | None = None, dtype: Any = None) -> Op:
    def function(x: Any, y: Any, name: str | None = None) -> Tensor:
        return apply(op, name or label or _label(op), *to_common_dtype([x, y], dtype))

    return documented(function, op, "of each pair of elements, with broadcasting")


def _reduction(op: str, dtype: Any = None) -> Op:
    def function(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool | None = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        axis = aliased("axis", axis, "reduction_indices", reduction_indices)
        return apply(
            op,
            name or _label(op.removeprefix("reduce")),
            convert_to_tensor(input_tensor, dtype),
            axis=None if axis is None else static_integers("axis", axis),
            keepdims=bool(aliased("keepdims", keepdims, "keep_dims", keep_dims)),
        )

    return documented(function, op, "over `axis`, by default over every axis")


def _search(op: str, label: str) -> Op:
    def function(
        input: Any,
        axis: Any = None,
        name: str | None = None,
        dimension: Any = None,
        output_type: Any = "int64",
    ) -> Tensor:
        axis = static_integer("axis", aliased("axis", axis, "dimension", dimension, default=0))
        dtype = as_dtype(output_type)
        if dtype not in ("int32", "int64"):
            raise TypeError(f"output_type must be int32 or int64, but it is {dtype}.")
        return apply(op, name or label, convert_to_tensor(input), axis=axis, dtype=dtype)

    return documented(function, op, "along `axis`, by default axis 0")


def documented(function: Op, op: str, detail: str) -> Op:
    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"TensorFlow's `{op}` {detail}."
    return function


def aliased(name: str, value: Any, old_name: str, old_value: Any, default: Any = None) -> Any:
    """Returns an argument that TensorFlow takes under two names."""
    if value is not None and old_value is not None:
        raise ValueError(f"Pass {name} or {old_name}, but not both.")
    return next((x for x in (value, old_value) if x is not None), default)


add = _binary("add")
subtract = _binary("subtract", "Sub")
multiply = _binary("multiply", "Mul")
divide = _binary("divide", "truediv")
floordiv = _binary("floordiv", "floordiv")
mod = _binary("mod", "FloorMod")
pow = _binary("pow")
maximum = _binary("maximum")
minimum = _binary("minimum")
squared_difference = _binary("squared_difference")

equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and", dtype=bool)
logical_or = _binary("logical_or", dtype=bool)
logical_not = _unary("logical_not", dtype=bool)
is_nan = _unary("is_nan")

negative = _unary("negative", "Neg")
abs = _unary("abs")
sign = _unary("sign")
square = _unary("square")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
reciprocal = _unary("reciprocal")
exp = _unary("exp")
log = _unary("log")
log1p = _unary("log1p", "Log1p")
sin = _unary("sin")
cos = _unary("cos")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("round")

reduce_sum = _reduction("reduce_sum")
reduce_prod = _reduction("reduce_prod")
reduce_mean = _reduction("reduce_mean")
reduce_max = _reduction("reduce_max")
reduce_min = _reduction("reduce_min")
reduce_all = _reduction("reduce_all", bool)
reduce_any = _reduction("reduce_any", bool)
argmax = _search("argmax", "ArgMax")
argmin = _search("argmin", "ArgMin")


def arg_max(
    input: Any, dimension: Any, output_type: Any = "int64", name: str | None = None
) -> Tensor:
    """The older name of `argmax`."""
    return argmax(input, dimension, name, output_type=output_type)


def arg_min(
    input: Any, dimension: Any, output_type: Any = "int64", name: str | None = None
) -> Tensor:
    """The older name of `argmin`."""
    return argmin(input, dimension, name, output_type=output_type)


def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Divides as Python 2 did: integers round down."""
    x, y = to_common_dtype([x, y])
    return apply("divide" if is_float(x.dtype) else "floordiv", name or "div", x, y)


def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """Adds tensors of one shape."""
    return apply("add_n", name or "AddN", *tensor_list("inputs", inputs))


def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """Moves each element into a range."""
    t, low, high = to_common_dtype([t, clip_value_min, clip_value_max])
    return keeping_sparse(lambda x: maximum(minimum(x, high), low, name or "clip_by_value"), t)


def matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, *, name: str | None = None
) -> Tensor:
    """Multiplies matrices, or batches of them."""
    flips = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return apply("matmul", name or "MatMul", *to_common_dtype([a, b]), **flips)


def tensor_list(name: str, values: Any) -> list[Tensor]:
    """Returns a list of one or more values as tensors of one dtype."""
    if not isinstance(values, list | tuple) or not values:
        raise TypeError(f"{name} must be a list of one or more tensors, but it is {values!r}.")
    return to_common_dtype(values)
