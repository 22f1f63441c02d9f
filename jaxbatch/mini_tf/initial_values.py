"""Initializers: callables from a shape and a dtype to a tensor, which variables may share."""

import dataclasses
import math
from typing import Any

from jaxbatch.mini_tf import arrays, randomness
from jaxbatch.mini_tf.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class _Initializer:
    """As in TensorFlow, a variable's dtype overrides this one."""

    dtype: Any = dataclasses.field(default="float32", kw_only=True)

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        return self._make(shape, self.dtype if dtype is None else dtype)

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class constant_initializer(_Initializer):
    """Starts at `value`, laid out in the variable's shape."""

    value: Any = 0

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return arrays.constant(self.value, dtype=dtype, shape=shape)


class zeros_initializer(_Initializer):
    """Starts at 0."""

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return arrays.zeros(shape, dtype)


class ones_initializer(_Initializer):
    """Starts at 1."""

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return arrays.ones(shape, dtype)


@dataclasses.dataclass(frozen=True)
class random_uniform_initializer(_Initializer):
    """Starts uniform, by default in [0, 1)."""

    minval: Any = 0
    maxval: Any = None
    seed: int | None = None

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return randomness.random_uniform(shape, self.minval, self.maxval, dtype, self.seed)


@dataclasses.dataclass(frozen=True)
class _Normal(_Initializer):
    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None


class random_normal_initializer(_Normal):
    """Starts normal."""

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return randomness.random_normal(shape, self.mean, self.stddev, dtype, self.seed)


class truncated_normal_initializer(_Normal):
    """Starts normal, within two deviations of the mean."""

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        return randomness.truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclasses.dataclass(frozen=True)
class glorot_uniform_initializer(_Initializer):
    """Starts uniform around 0, with a variance of 2 / (inputs + outputs)."""

    seed: int | None = None

    def _make(self, shape: Any, dtype: Any) -> Tensor:
        sizes = list(shape) if len(shape) > 1 else [math.prod(shape)] * 2
        limit = math.sqrt(6 / max(math.prod(sizes[:-2]) * sum(sizes[-2:]), 2))
        return randomness.random_uniform(shape, -limit, limit, dtype, self.seed)
