"""`tf.layers`: the fully connected layer."""

from collections.abc import Callable
from typing import Any

from jaxbatch.mini_tf import nn
from jaxbatch.mini_tf.arithmetic import matmul
from jaxbatch.mini_tf.conversion import is_float, static_integer
from jaxbatch.mini_tf.flow import name_scope, variable_scope
from jaxbatch.mini_tf.initial_values import glorot_uniform_initializer, zeros_initializer
from jaxbatch.mini_tf.tensors import Tensor, convert_to_tensor
from jaxbatch.mini_tf.unsupported import refuse_names
from jaxbatch.mini_tf.variables import Variable, get_variable

__all__ = ["Dense", "dense"]
__getattr__ = refuse_names("tf.layers")


class Dense:
    """`activation(inputs @ kernel + bias)`. The first call makes the variables that all share.

    By default both start uniform in [0, 1), as in the legacy interface. `dense` has TensorFlow's
    defaults, which suit deep networks better.

    Attributes:
        kernel, weights: The variable of shape `(inputs, units)`.
        bias, biases: The variable of shape `(units,)`.
    """

    def __init__(
        self,
        units: int = 1,
        activation: Callable[[Tensor], Tensor] | None = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        *,
        trainable: bool = True,
        name: str | None = None,
        reuse: Any = None,
    ) -> None:
        self.units = static_integer("units", units, 1)
        self.activation = _activation(activation)
        self.use_bias, self.trainable, self.name = use_bias, trainable, name
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel: Variable | None = None
        self.bias: Variable | None = None
        self._reuse = reuse

    @property
    def weights(self) -> Variable | None:
        return self.kernel

    @property
    def biases(self) -> Variable | None:
        return self.bias

    def __call__(self, inputs: Any) -> Tensor:
        x = convert_to_tensor(inputs)
        if not x.shape or x.shape[-1] is None or not is_float(x.dtype):
            raise ValueError(
                f"A dense layer needs floats whose last size is known, but it got {x}. "
                "Give the placeholder a shape, or use tf.reshape or tf.cast."
            )
        if self.name is None:
            made = x.graph.scope.layers
            self.name = f"dense_{made['dense']}" if made["dense"] else "dense"
            made["dense"] += 1
        with x.graph.as_default():
            if self.kernel is not None:
                with name_scope(self.name):
                    return self._apply(x)
            with variable_scope(self.name, reuse=self._reuse):
                self._build(x.shape[-1], x.dtype)
                return self._apply(x)

    def _build(self, size: int, dtype: Any) -> None:
        def variable(name: str, shape: list[int], initializer: Any) -> Variable:
            return get_variable(name, shape, dtype, initializer, trainable=self.trainable)

        kernel = variable("kernel", [size, self.units], self.kernel_initializer)
        self.bias = variable("bias", [self.units], self.bias_initializer) if self.use_bias else None
        self.kernel = kernel

    def _apply(self, x: Any) -> Tensor:
        y = matmul(x[None], self.kernel)[0] if len(x.shape) == 1 else matmul(x, self.kernel)
        y = y if self.bias is None else nn.bias_add(y, self.bias)
        return y if self.activation is None else self.activation(y)


def dense(
    inputs: Any,
    units: int,
    activation: Callable[[Tensor], Tensor] | None = None,
    use_bias: bool = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = None,
    *,
    trainable: bool = True,
    name: str | None = None,
    reuse: Any = None,
) -> Tensor:
    """Applies a new `Dense`, by default with a Glorot uniform kernel and a bias of zero.

    Args:
        reuse: Shares the variables of an earlier layer of this name, as in `variable_scope`.
    """
    kernel = glorot_uniform_initializer if kernel_initializer is None else kernel_initializer
    bias = zeros_initializer if bias_initializer is None else bias_initializer
    name = name or ("dense" if reuse else None)
    layer = Dense(
        units, activation, use_bias, kernel, bias, trainable=trainable, name=name, reuse=reuse
    )
    return layer(inputs)


def _activation(activation: Any) -> Callable[[Tensor], Tensor] | None:
    if activation is None or callable(activation):
        return activation
    raise TypeError(f"activation must be a function such as tf.nn.relu, but it is {activation!r}.")
