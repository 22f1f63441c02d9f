"""Every op, as a function of its inputs' arrays and its static parameters.

To add an op, add a line to `OPS`. Its shapes, dtypes and gradient follow from JAX.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbatch.graph import kernels


def _lifted(*args: Array, function: Callable[..., Array], x64: bool) -> Array:
    with _lifted_x64(args, x64):
        return function(*args)


def _lifted_x64(args: Sequence[Array], x64: bool) -> Any:
    """Sessions have x64 on, under which a user's function written for 32 bits would give 64."""
    return jax.enable_x64(x64 or any(arg.dtype.itemsize == 8 for arg in args))


def _vjp(cotangent: Array, *args: Array, op: str, params: Mapping[str, Any], place: int) -> Array:
    """Carries a gradient from an op's result back to its input number `place`."""
    with _lifted_x64(args, params["x64"]) if op == "call" else contextlib.nullcontext():
        _, back = jax.vjp(
            lambda x: OPS[op](*args[:place], x, *args[place + 1 :], **params), args[place]
        )
        gradient = back(cotangent)[0]
    if op in ("sqrt", "rsqrt", "reciprocal"):  # TensorFlow takes 0 times their infinite slope as 0
        return jnp.where((cotangent == 0) & jnp.isnan(gradient), 0, gradient)
    return gradient


OPS: dict[str, Callable[..., Any]] = {
    # Structure
    "constant": lambda value: jnp.asarray(value),
    "identity": lambda x: x,
    "stop_gradient": jax.lax.stop_gradient,
    "no_op": lambda text=None: None,  # a string constant is one, whose text the session gives
    "call": _lifted,
    "vjp": _vjp,
    # Updates
    "initialize": lambda old, new, shape: kernels.checked_copy(new, shape),
    "assign": lambda old, new, shape: kernels.checked_copy(new, shape),
    "assign_add": lambda old, x, shape: old + kernels.require_shape(x, shape),
    "assign_sub": lambda old, x, shape: old - kernels.require_shape(x, shape),
    # Arithmetic
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": kernels.divide,
    "floordiv": kernels.floordiv,
    "mod": jnp.mod,
    "pow": kernels.power,
    "squared_difference": lambda x, y: jnp.square(x - y),
    "add_n": lambda x, *others: sum((kernels.require_shape(y, x.shape) for y in others), x),
    "matmul": kernels.matmul,
    "negative": jnp.negative,
    "sign": jnp.sign,
    "square": jnp.square,
    "sqrt": jnp.sqrt,
    "rsqrt": jax.lax.rsqrt,
    "reciprocal": jnp.reciprocal,
    "exp": jnp.exp,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tanh": jnp.tanh,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "round": jnp.round,
    # JAX's own versions have another gradient than TensorFlow's at 0 and at ties.
    "abs": lambda x: x * jnp.sign(x),
    "maximum": lambda x, y: jnp.where((x >= y) | jnp.isnan(x), x, y),
    "minimum": lambda x, y: jnp.where((x <= y) | jnp.isnan(x), x, y),
    "leaky_relu": lambda x, alpha: jnp.where(x > 0, x, alpha * x),
    # Logic
    "equal": jnp.equal,
    "not_equal": jnp.not_equal,
    "less": jnp.less,
    "less_equal": jnp.less_equal,
    "greater": jnp.greater,
    "greater_equal": jnp.greater_equal,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_not": jnp.logical_not,
    "is_nan": jnp.isnan,
    "where": kernels.where,
    # Reductions
    "reduce_sum": lambda x, **axes: jnp.sum(x, dtype=x.dtype, **axes),
    "reduce_prod": lambda x, **axes: jnp.prod(x, dtype=x.dtype, **axes),
    "reduce_mean": kernels.mean,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_all": jnp.all,
    "reduce_any": jnp.any,
    "argmax": lambda x, axis, dtype: jnp.nanargmax(x, axis).clip(0).astype(dtype),
    "argmin": lambda x, axis, dtype: jnp.nanargmin(x, axis).clip(0).astype(dtype),
    # Arrays
    "cast": lambda x, dtype: x.astype(dtype),
    "shape": lambda x: jnp.array(x.shape, jnp.int32),
    "reshape": lambda x, shape: x.reshape(shape),
    "flatten": lambda x: x.reshape(len(x), math.prod(x.shape[1:])),
    "transpose": jnp.transpose,
    "expand_dims": jnp.expand_dims,
    "squeeze": jnp.squeeze,
    "slice": kernels.sliced,
    "concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "stack": lambda *xs, axis: jnp.stack(xs, axis),
    "gather": kernels.gather,
    "index": lambda x, i: kernels.gather(x, kernels.from_start(i, len(x)), 0),
    "scatter_rows": kernels.scatter_rows,
    "one_hot": kernels.one_hot,
    "fill": lambda x, shape: jnp.full(shape, kernels.require_shape(x, ())),
    "full_like": jnp.full_like,
    # Random numbers
    "random_uniform": kernels.uniform,
    "random_normal": lambda key, shape, dtype: jax.random.normal(key, shape, dtype),
    "truncated_normal": lambda key, **spec: jax.random.truncated_normal(key, -2, 2, **spec),
    "dropout": kernels.dropout,
    # Networks
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "elu": jax.nn.elu,
    "softplus": jax.nn.softplus,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "bias_add": lambda x, bias: x + kernels.require_shape(bias, (x.shape[-1],)),
    "conv2d": kernels.conv2d,
    "max_pool": kernels.max_pool,
    "avg_pool": kernels.avg_pool,
    "softmax_cross_entropy": kernels.softmax_cross_entropy,
    "sparse_cross_entropy": kernels.sparse_cross_entropy,
    "sigmoid_cross_entropy": kernels.sigmoid_cross_entropy,
    "mean_squared_error": kernels.mean_squared_error,
}

# These give the variable that is their first input a new value.
OVERWRITES = {"initialize", "assign"}
UPDATES = OVERWRITES | {"assign_add", "assign_sub"}

# On bools these would give "or" where a count was meant. TensorFlow refuses them too.
SUMS = {"add", "add_n", "assign_add", "matmul", "reduce_sum"}

# These can give a larger integer than any that they were given.
MAY_OVERFLOW = SUMS | {
    "subtract", "assign_sub", "multiply", "pow", "square", "squared_difference", "reduce_prod",
    "reduce_mean", "leaky_relu", "bias_add", "call",
}  # fmt: skip

NO_GRADIENT = UPDATES | {"stop_gradient", "full_like", "floor", "ceil", "round", "floordiv"}

# Compiled code cannot raise. So an op that refuses some values has a message here, and a test for
# those values, whose result the session looks at after the run.
_ZERO = "an integer divisor is 0", lambda x, y: kernels.is_integer(y) & (y == 0)
FAULTS: dict[str, tuple[str, Callable[..., Any]]] = {
    "floordiv": _ZERO,
    "mod": _ZERO,
    "pow": ("an integer exponent is negative", lambda x, y: kernels.is_integer(y) & (y < 0)),
    "gather": (
        "an index is negative, or past the end of the axis",
        lambda x, indices, axis: kernels.out_of_range(indices, x.shape[axis]),
    ),
    "index": (
        "the index is out of range",
        lambda x, i: kernels.out_of_range(kernels.from_start(i, len(x)), len(x)),
    ),
    "sparse_cross_entropy": (
        "a label is negative, or not below the number of classes",
        lambda labels, logits: kernels.out_of_range(labels, logits.shape[-1]),
    ),
    "dropout": ("its rate is not from 0 to 1", lambda key, x, rate: ~((rate >= 0) & (rate <= 1))),
}
