"""Variables, their initializers, and the ops that change them. Their values live in sessions."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

from jaxbatch.graph.node import compatible
from jaxbatch.mini_tf import arrays, randomness
from jaxbatch.mini_tf.conversion import as_dtype, is_float, known_shape
from jaxbatch.mini_tf.graphs import get_default_graph
from jaxbatch.mini_tf.scopes import AUTO_REUSE, group
from jaxbatch.mini_tf.tensors import (
    Operation,
    Tensor,
    apply,
    convert_to_tensor,
    graph_of,
    to_common_dtype,
)


class Variable(Tensor):
    """A tensor that keeps its value from one run of a session to the next.

    Attributes:
        initial_value: The tensor that it starts from.
        initializer: The operation that sets it to that.
        trainable: Whether optimizers update it by default.
    """

    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        *,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        graph, name = graph_of([initial_value]), name or "Variable"
        with graph.scoped(after=()):  # or reading it would run the block's dependencies
            value = initial_value() if callable(initial_value) else initial_value
            value = convert_to_tensor(value, dtype)
            if value.shape is None or None in value.shape:
                raise ValueError(f"Variable {name!r} needs every size, but it starts as {value}.")
            super().__init__(graph, "variable", name, spec=(value.shape, value.dtype))
        with graph.scoped(after=(), op_prefix=f"{self.name}/"):
            params = {"shape": self.shape}
            self.initializer = Operation(graph, "initialize", "Assign", (self, value), params)
        self.initial_value, self.trainable = value, bool(trainable)
        graph.variables.append(self)

    def assign(self, value: Any, *, name: str | None = None) -> Tensor:
        """Returns `tf.assign(self, value)`, which does nothing until it is run."""
        return assign(self, value, name=name)

    def assign_add(self, delta: Any, *, name: str | None = None) -> Tensor:
        """Returns `tf.assign_add(self, delta)`."""
        return assign_add(self, delta, name=name)

    def assign_sub(self, delta: Any, *, name: str | None = None) -> Tensor:
        """Returns `tf.assign_sub(self, delta)`."""
        return assign_sub(self, delta, name=name)

    def initialized_value(self) -> Tensor:
        """Returns the variable itself, from which another may start."""
        return self


def assign(ref: Variable, value: Any, *, name: str | None = None) -> Tensor:
    """Returns the op that sets a variable, and gives its new value."""
    return _update("assign", name or "Assign", ref, value)


def assign_add(ref: Variable, value: Any, *, name: str | None = None) -> Tensor:
    """Returns the op that adds to a variable, and gives its new value."""
    return _update("assign_add", name or "AssignAdd", ref, value)


def assign_sub(ref: Variable, value: Any, *, name: str | None = None) -> Tensor:
    """Returns the op that subtracts from a variable, and gives its new value."""
    return _update("assign_sub", name or "AssignSub", ref, value)


def _update(op: str, name: str, ref: Any, value: Any) -> Tensor:
    return apply(op, name, *to_common_dtype([require_variable(ref), value]), shape=ref.shape)


def require_variable(value: Any) -> Variable:
    if not isinstance(value, Variable):
        raise TypeError(
            f"Only a variable can be updated or saved, but this is {value!r}. Use tf.Variable."
        )
    return value


def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    *,
    trainable: bool = True,
) -> Variable:
    """Makes the variable of this name, or finds it under a `variable_scope` that reuses.

    Args:
        initializer: An initializer, called or not, or else the value itself. By default floats
            start Glorot uniform, and others at 0.
    """
    graph = get_default_graph()
    path, reuse = graph.scope.variable_prefix + name, graph.scope.reuse
    shape = None if shape is None else known_shape(shape, f"Variable {path!r}")
    variable = graph.shared_variables.get(path)
    if variable is not None and not reuse:
        raise ValueError(
            f"Variable {path!r} already exists. Choose another name, or share it under "
            "tf.variable_scope(..., reuse=True)."
        )
    if variable is None and reuse and reuse is not AUTO_REUSE:
        raise ValueError(f"Variable {path!r} does not exist yet. Use reuse=tf.AUTO_REUSE.")
    with graph.scoped(after=(), op_prefix=f"{path}/Initializer/"):
        value = variable if variable is not None else _initial_value(initializer, shape, dtype)
        value = convert_to_tensor(value, dtype)
    if not compatible(value.shape, shape):
        raise ValueError(f"Variable {path!r} should have shape {shape}, but it gets {value}.")
    if variable is None:
        with graph.scoped(op_prefix=""):
            variable = graph.shared_variables[path] = Variable(value, trainable, name=path)
    return variable


def _initial_value(initializer: Any, shape: Any, dtype: Any) -> Any:
    dtype = as_dtype("float32" if dtype is None else dtype)
    if initializer is None:
        initializer = glorot_uniform_initializer if is_float(dtype) else zeros_initializer
    if isinstance(initializer, type):
        initializer = initializer()
    return initializer(shape or (), dtype=dtype) if callable(initializer) else initializer


def global_variables(scope: str | None = None) -> list[Variable]:
    """Lists the default graph's variables, or those whose names start with the pattern `scope`."""
    # The pattern was written for TensorFlow's names, where ":0" tells "w" from "w_1".
    return [v for v in get_default_graph().variables if re.match(scope or "", f"{v.name}:0")]


def trainable_variables(scope: str | None = None) -> list[Variable]:
    """Lists those of `global_variables` that optimizers update by default."""
    return [variable for variable in global_variables(scope) if variable.trainable]


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    """Returns the operation that initialises these variables."""
    return group([require_variable(variable).initializer for variable in var_list], name=name)


def global_variables_initializer() -> Operation:
    """Returns the operation that initialises every variable made so far."""
    return variables_initializer(global_variables())


initialize_all_variables = global_variables_initializer  # its older name


@dataclasses.dataclass(frozen=True)
class _Initializer:
    """Makes a variable's initial value from its shape and its dtype, which overrides `dtype`."""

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
