"""TensorFlow 1's lazy graphs on JAX, as `import jaxbatch.mini_tf as tf`.

docs/run_legacy_code.md has the table of what is supported.
"""

import numpy as np

# fmt: off
# isort: off
from jaxbatch.mini_tf import contrib, layers, losses, nn, train
from jaxbatch.mini_tf.arithmetic import (
    abs, add, add_n, arg_max, arg_min, argmax, argmin, ceil, clip_by_value, cos, div, divide, equal,
    exp, floor, floordiv, greater, greater_equal, is_nan, less, less_equal, log, log1p, logical_and,
    logical_not, logical_or, matmul, maximum, minimum, mod, multiply, negative, not_equal, pow,
    reciprocal, reduce_all, reduce_any, reduce_max, reduce_mean, reduce_min, reduce_prod,
    reduce_sum, round, rsqrt, sigmoid, sign, sin, sqrt, square, squared_difference, subtract, tanh,
)
from jaxbatch.mini_tf.arrays import (
    cast, concat, constant, expand_dims, fill, gather, one_hot, ones, ones_like, placeholder,
    reshape, shape, squeeze, stack, transpose, where, zeros, zeros_like,
)
from jaxbatch.mini_tf.derivatives import gradients, stop_gradient
from jaxbatch.mini_tf.functions import lift, to_function
from jaxbatch.mini_tf.graphs import (
    Graph, get_default_graph, get_default_session, reset_default_graph,
)
from jaxbatch.mini_tf.randomness import (
    random_normal, random_uniform, set_random_seed, truncated_normal,
)
from jaxbatch.mini_tf.scopes import (
    AUTO_REUSE, control_dependencies, group, identity, name_scope, no_op, variable_scope,
)
from jaxbatch.mini_tf.session import InteractiveSession, Session
from jaxbatch.mini_tf.tensors import Operation, Tensor, convert_to_tensor
from jaxbatch.mini_tf.variables import (
    Variable, assign, assign_add, assign_sub, constant_initializer, get_variable, global_variables,
    global_variables_initializer, glorot_uniform_initializer, initialize_all_variables,
    ones_initializer, random_normal_initializer, random_uniform_initializer, trainable_variables,
    truncated_normal_initializer, variables_initializer, zeros_initializer,
)
from jaxbatch.mini_tf.unsupported import refuse_names

__all__ = [
    "AUTO_REUSE", "Graph", "InteractiveSession", "Operation", "Session", "Tensor", "Variable",
    "abs", "add", "add_n", "arg_max", "arg_min", "argmax", "argmin", "assign", "assign_add",
    "assign_sub", "bool", "cast", "ceil", "clip_by_value", "concat", "constant",
    "constant_initializer", "contrib", "control_dependencies", "convert_to_tensor", "cos",
    "disable_eager_execution", "disable_v2_behavior", "div", "divide", "equal", "exp",
    "expand_dims", "fill", "float16", "float32", "float64", "floor", "floordiv", "gather",
    "get_default_graph", "get_default_session", "get_variable", "global_variables",
    "global_variables_initializer", "glorot_uniform_initializer", "gradients", "greater",
    "greater_equal", "group", "identity", "initialize_all_variables", "int8", "int16", "int32",
    "int64", "is_nan", "layers", "less", "less_equal", "lift", "log", "log1p", "logical_and",
    "logical_not", "logical_or", "losses", "matmul", "maximum", "minimum", "mod", "multiply",
    "name_scope", "negative", "newaxis", "nn", "no_op", "not_equal", "one_hot", "ones",
    "ones_initializer", "ones_like", "placeholder", "pow", "random_normal",
    "random_normal_initializer", "random_uniform", "random_uniform_initializer", "reciprocal",
    "reduce_all", "reduce_any", "reduce_max", "reduce_mean", "reduce_min", "reduce_prod",
    "reduce_sum", "reset_default_graph", "reshape", "round", "rsqrt", "set_random_seed", "shape",
    "sigmoid", "sign", "sin", "sqrt", "square", "squared_difference", "squeeze", "stack",
    "stop_gradient", "subtract", "tanh", "to_function", "train", "trainable_variables", "transpose",
    "truncated_normal", "truncated_normal_initializer", "uint8", "uint16", "variable_scope",
    "variables_initializer", "where", "zeros", "zeros_initializer", "zeros_like",
]
# fmt: on
__getattr__ = refuse_names("tf")

bool = np.dtype("bool")
float16, float32, float64 = map(np.dtype, ("float16", "float32", "float64"))
int8, int16, int32, int64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16 = map(np.dtype, ("uint8", "uint16"))
newaxis = None


def disable_v2_behavior() -> None:
    """Does nothing, as graphs are always lazy. Scripts for `tensorflow.compat.v1` call it."""


disable_eager_execution = disable_v2_behavior
