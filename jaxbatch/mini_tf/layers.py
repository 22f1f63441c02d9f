"""`tf.layers`: layers that make their own variables, and those that go between them."""

from collections.abc import Callable
from typing import Any

from jaxbatch.mini_tf import nn
from jaxbatch.mini_tf.arithmetic import matmul
from jaxbatch.mini_tf.arrays import cast
from jaxbatch.mini_tf.conversion import as_padding, as_pair, is_float, static_integer
from jaxbatch.mini_tf.scopes import name_scope, variable_scope
from jaxbatch.mini_tf.tensors import Tensor, apply, convert_to_tensor
from jaxbatch.mini_tf.unsupported import refuse_names
from jaxbatch.mini_tf.variables import Variable, get_variable, zeros_initializer

__all__ = ["Dense", "conv2d", "dense", "dropout", "flatten", "max_pooling2d"]
__getattr__ = refuse_names("tf.layers")


class _Layer:
    """`activation(product(inputs, kernel) + bias)`, where a subclass has the product."""

    _kind: str
    _window: tuple[int, ...] = ()  # the kernel's sizes before those of the inputs and the units

    def __init__(
        self,
        units: int,
        activation: Callable[[Tensor], Tensor] | None = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = zeros_initializer,
        *,
        trainable: bool = True,
        name: str | None = None,
        reuse: Any = None,
    ) -> None:
        if activation is not None and not callable(activation):
            raise TypeError(
                f"activation must be a function such as tf.nn.relu, but it is {activation!r}."
            )
        self.units, self.activation = static_integer("units", units, 1), activation
        self.use_bias, self.trainable = use_bias, trainable
        self.name, self._reuse = name or (self._kind if reuse else None), reuse
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel: Variable | None = None
        self.bias: Variable | None = None

    @property
    def weights(self) -> Any:
        """The list of the variables made so far."""
        return [variable for variable in (self.kernel, self.bias) if variable is not None]

    def __call__(self, inputs: Any) -> Tensor:
        x = convert_to_tensor(inputs)
        if not x.shape or x.shape[-1] is None or not is_float(x.dtype):
            raise ValueError(
                f"A {self._kind} layer needs floats whose last size is known, but it got {x}. "
                "Give the placeholder a shape, or use tf.reshape or tf.cast."
            )
        if self.name is None:
            made = x.graph.scope.layers
            self.name = f"{self._kind}_{made[self._kind]}" if made[self._kind] else self._kind
            made[self._kind] += 1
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

        kernel = variable("kernel", [*self._window, size, self.units], self.kernel_initializer)
        self.bias = variable("bias", [self.units], self.bias_initializer) if self.use_bias else None
        self.kernel = kernel

    def _apply(self, x: Tensor) -> Tensor:
        y = self._product(x)
        y = y if self.bias is None else nn.bias_add(y, self.bias)
        return y if self.activation is None else self.activation(y)

    def _product(self, x: Any) -> Tensor:
        raise NotImplementedError


class Dense(_Layer):
    """`activation(inputs @ kernel + bias)`. The first call makes the variables that all share.

    Args:
        reuse: Shares the variables of an earlier layer of this name, as in `variable_scope`.

    Attributes:
        kernel: The variable of shape `(inputs, units)`, by default Glorot uniform.
        bias: The variable of shape `(units,)`, by default zero.
    """

    _kind = "dense"

    def _product(self, x: Any) -> Tensor:
        return matmul(x[None], self.kernel)[0] if len(x.shape) == 1 else matmul(x, self.kernel)


class _Conv2D(_Layer):
    _kind = "conv2d"

    def __init__(self, filters: int, size: Any, strides: Any, padding: str, **options: Any) -> None:
        super().__init__(static_integer("filters", filters, 1), **options)
        self._window = as_pair("kernel_size", size)
        self._strides, self._padding = as_pair("strides", strides), as_padding(padding)

    def _product(self, x: Any) -> Tensor:
        return nn.conv2d(x, self.kernel, self._strides, self._padding)


def dense(inputs: Any, *args: Any, **options: Any) -> Tensor:
    """Applies a new `Dense`, which takes the other arguments."""
    return Dense(*args, **options)(inputs)


def conv2d(
    inputs: Any,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: str = "valid",
    **options: Any,
) -> Tensor:
    """Convolves images with a new kernel. `options` are those of `Dense`, such as `activation`."""
    return _Conv2D(filters, kernel_size, strides, padding, **options)(inputs)


def max_pooling2d(
    inputs: Any, pool_size: Any, strides: Any, padding: str = "valid", *, name: str | None = None
) -> Tensor:
    """Takes the largest value in each window of each channel."""
    x = convert_to_tensor(inputs)
    with x.graph.as_default(), name_scope(name or "max_pooling2d"):
        return nn.max_pool(x, as_pair("pool_size", pool_size), strides, padding)


def dropout(
    inputs: Any,
    rate: Any = 0.5,
    *,
    seed: int | None = None,
    training: Any = False,
    name: str | None = None,
) -> Tensor:
    """Applies `nn.dropout` only if `training`, which is a bool or a tensor of one."""
    x = convert_to_tensor(inputs)
    with x.graph.as_default(), name_scope(name or "dropout"):
        if isinstance(training, Tensor):
            rate = cast(convert_to_tensor(training, bool), x.dtype) * rate
        elif not training:
            rate = 0
        return nn.dropout(x, rate=rate, seed=seed)


def flatten(inputs: Any, name: str | None = None) -> Tensor:
    """Joins every axis but the first."""
    x = convert_to_tensor(inputs)
    with x.graph.as_default(), name_scope(name or "flatten"):
        return apply("flatten", "Reshape", x)
