"""The legacy lazy graph: `jaxbatch.mini_tf`, with the old defaults in place of TensorFlow's."""

import types
from typing import Any

import numpy as np

from jaxbatch import mini_tf
from jaxbatch.mini_tf.conversion import is_float

__all__ = list(mini_tf.__all__)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # or this module would take the package's `__path__` for its own
        raise AttributeError(name)
    return getattr(mini_tf, name)


def constant(val: Any = None, *options: Any, **named: Any) -> mini_tf.Tensor:
    """Like `mini_tf.constant`, but NumPy's `float64` becomes `float32` unless a dtype is given."""
    given = [named.get("dtype"), *options[:2]]
    typed = any(isinstance(option, np.dtype | type | str) for option in given)
    if not typed and getattr(val, "dtype", None) == np.float64:
        named["dtype"] = mini_tf.float32
    return mini_tf.constant(val, *options, **named)


def get_variable(
    name: str, shape: Any = None, dtype: Any = None, initializer: Any = None, **options: Any
) -> mini_tf.Variable:
    """Like `mini_tf.get_variable`, but floats start uniform in [0, 1) by default."""
    initializer = _uniform if initializer is None else initializer
    return mini_tf.get_variable(name, shape, dtype, initializer, **options)


def _uniform(shape: Any, dtype: Any) -> mini_tf.Tensor:
    return (mini_tf.random_uniform if is_float(dtype) else mini_tf.zeros)(shape, dtype=dtype)


class Dense(mini_tf.layers.Dense):
    """A dense layer whose `weights` and `biases` start uniform in [0, 1) by default."""

    def __init__(
        self,
        units: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        **options: Any,
    ) -> None:
        starts = (_uniform if x is None else x for x in (kernel_initializer, bias_initializer))
        super().__init__(units, activation, use_bias, *starts, **options)

    @property
    def weights(self) -> mini_tf.Variable | None:
        return self.kernel

    @property
    def biases(self) -> mini_tf.Variable | None:
        return self.bias


layers = types.SimpleNamespace(
    **{name: getattr(mini_tf.layers, name) for name in mini_tf.layers.__all__} | {"Dense": Dense}
)
