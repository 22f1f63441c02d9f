"""Optimizers, built from `gradients` and assignments with TensorFlow's formulas.

For a sparse gradient, momentum and RMSProp change only the rows that it has. Adam changes all.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxbatch import arguments
from jaxbatch.mini_tf.arithmetic import sqrt, square
from jaxbatch.mini_tf.arrays import cast, fill, zeros_like
from jaxbatch.mini_tf.derivatives import gradients, in_rows_of
from jaxbatch.mini_tf.graphs import get_default_graph
from jaxbatch.mini_tf.scopes import group
from jaxbatch.mini_tf.session import leaves
from jaxbatch.mini_tf.tensors import Operation, Tensor, convert_to_tensor, graph_of
from jaxbatch.mini_tf.variables import Variable, require_variable

Pairs = Sequence[tuple[Tensor, Variable]]


class _Optimizer:
    """The optimizers' base. Each setting may be a number or a tensor, such as a placeholder."""

    def __init__(self, name: str, **settings: Any) -> None:
        self._name, self._settings = name, settings
        self._state: dict[Any, Variable] = {}

    def minimize(
        self,
        loss: Tensor,
        global_step: Variable | None = None,
        var_list: Iterable[Variable] | None = None,
        *,
        name: str | None = None,
    ) -> Operation:
        """Returns the operation that takes one step down `loss`, and adds 1 to `global_step`."""
        return self.apply_gradients(self.compute_gradients(loss, var_list), global_step, name)

    def compute_gradients(
        self, loss: Tensor, var_list: Iterable[Variable] | None = None
    ) -> list[tuple[Tensor | None, Variable]]:
        """Returns `(gradient, variable)` pairs, by default for all trainable variables."""
        if var_list is None:
            var_list = [variable for variable in graph_of([loss]).variables if variable.trainable]
        variables = list(dict.fromkeys(map(require_variable, leaves([*var_list]))))
        if not variables:
            raise ValueError(f"There is no variable to train {loss} with. Make one first.")
        return list(zip(gradients(loss, variables), variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """Returns the operation that takes one step. A gradient of `None` is skipped."""
        given = [(gradient, require_variable(variable)) for gradient, variable in grads_and_vars]
        graph = graph_of([variable for _, variable in given])
        with graph.as_default():
            pairs = [(convert_to_tensor(g, v.dtype), v) for g, v in given if g is not None]
            if not pairs:
                raise ValueError(
                    f"No gradient reaches any of [{arguments.listed(v.name for _, v in given)}]. "
                    "Check that the loss depends on them through floats, and not through argmax."
                )
            updates = self._updates(pairs)
            if global_step is not None:
                with graph.control_dependencies(updates):
                    updates = [require_variable(global_step).assign_add(1)]
            return group(updates, name=name or self._name)

    def variables(self) -> list[Variable]:
        """Lists the variables that hold the optimizer's own state."""
        return list(self._state.values())

    def _updates(self, pairs: Pairs) -> list[Tensor]:
        return [self._update(g, v, **self._settings_as(v.dtype)) for g, v in pairs]

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        raise NotImplementedError

    def _settings_as(self, dtype: Any) -> dict[str, Tensor]:
        """As in TensorFlow, a Python float passes through `float32` on its way to `float64`."""
        return {name: cast(value, dtype) for name, value in self._settings.items()}

    def _slot(self, variable: Variable, role: str, start: float = 0) -> Variable:
        """Returns state of the variable's shape."""
        return self._state_variable(
            (variable, role),
            f"{variable.name}/{self._name}",
            lambda: fill(variable.shape, convert_to_tensor(start, variable.dtype)),
        )

    def _state_variable(self, key: tuple[Any, str], name: str, initial_value: Any) -> Variable:
        if key not in self._state:
            with get_default_graph().scoped(op_prefix=""):
                self._state[key] = Variable(initial_value, trainable=False, name=name)
        return self._state[key]


class GradientDescentOptimizer(_Optimizer):
    """`variable -= learning_rate * gradient`."""

    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(name, rate=learning_rate)

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        return variable.assign_sub(settings["rate"] * gradient)


class MomentumOptimizer(_Optimizer):
    """`velocity = momentum * velocity + gradient`, then `variable -= learning_rate * velocity`."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        *,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(name, rate=learning_rate, momentum=momentum)
        self._use_nesterov = use_nesterov

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        slot, momentum = self._slot(variable, "velocity"), settings["momentum"]
        velocity = slot.assign(in_rows_of(gradient, momentum * slot + gradient, slot))
        direction = gradient + momentum * velocity if self._use_nesterov else velocity
        step = settings["rate"] * direction
        return variable.assign_sub(in_rows_of(gradient, step, zeros_like(step)))


class AdagradOptimizer(_Optimizer):
    """Divides each step by the root of the sum of all squared gradients so far."""

    def __init__(
        self, learning_rate: Any, initial_accumulator_value: float = 0.1, *, name: str = "Adagrad"
    ) -> None:
        if not initial_accumulator_value > 0:
            raise ValueError(
                f"initial_accumulator_value must be above 0, but it is {initial_accumulator_value}."
            )
        super().__init__(name, rate=learning_rate)
        self._start = initial_accumulator_value

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        total = self._slot(variable, "total", self._start).assign_add(square(gradient))
        return variable.assign_sub(settings["rate"] * gradient / sqrt(total))


class RMSPropOptimizer(_Optimizer):
    """Divides each step by the root of a running mean of squared gradients, which starts at 1."""

    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        *,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(name, rate=learning_rate, decay=decay, momentum=momentum, epsilon=epsilon)
        self._centered = centered

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        def running_mean(slot: Variable, value: Tensor) -> Tensor:
            mean = slot + (value - slot) * (1 - settings["decay"])
            return slot.assign(in_rows_of(gradient, mean, slot))

        spread = running_mean(self._slot(variable, "spread", 1), square(gradient))
        if self._centered:
            spread -= square(running_mean(self._slot(variable, "mean"), gradient))
        slot = self._slot(variable, "velocity")
        scaled = settings["rate"] * gradient / sqrt(spread + settings["epsilon"])
        step = slot.assign(in_rows_of(gradient, settings["momentum"] * slot + scaled, slot))
        return variable.assign_sub(in_rows_of(gradient, step, zeros_like(step)))


class AdamOptimizer(_Optimizer):
    """Adam as TensorFlow has it, where `epsilon` is added before the correction of bias."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adam",
    ) -> None:
        super().__init__(name, rate=learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon)

    def _updates(self, pairs: Pairs) -> list[Tensor]:
        powers = self._power("beta1"), self._power("beta2")
        updates = super()._updates(pairs)
        betas = self._settings_as("float32")
        return [*updates, *(p.assign(p * betas[f"beta{n}"]) for n, p in enumerate(powers, 1))]

    def _power(self, beta: str) -> Variable:
        return self._state_variable(
            (get_default_graph(), beta), f"{beta}_power", lambda: self._settings_as("float32")[beta]
        )

    def _update(self, gradient: Tensor, variable: Variable, **settings: Tensor) -> Tensor:
        mean, spread = self._slot(variable, "mean"), self._slot(variable, "spread")
        power1, power2 = (cast(self._power(beta), variable.dtype) for beta in ("beta1", "beta2"))
        m = mean.assign_add((gradient - mean) * (1 - settings["beta1"]))
        v = spread.assign_add((square(gradient) - spread) * (1 - settings["beta2"]))
        rate = settings["rate"] * sqrt(1 - power2) / (1 - power1)
        return variable.assign_sub(rate * m / (sqrt(v) + settings["epsilon"]))
