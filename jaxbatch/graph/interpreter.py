"""Computes nodes with one loop, which JAX traces like any other function."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt32

from jaxbatch.graph.node import Node, Size, run_order, size_steps
from jaxbatch.graph.table import FAULTS, OPS, OVERWRITES, UPDATES


class Results(NamedTuple):
    """The values of a program's `outputs`, of its `writes`, and whether its `checks` failed."""

    outputs: list[Any]
    written: list[Array]
    faults: list[Bool[Array, ""]]


class Program:
    """The pure function from the values of `inputs` to those of `outputs`.

    Updates happen in the order in which they were made. An op sees a variable as it was at the
    start, unless the op depends on an update of it. A variable that is itself an output comes
    back as it is at the end.

    Attributes:
        nodes: All that a call computes, each after its inputs.
        reads: The variables whose values a call takes.
        keys: The nodes for which a call takes a random key each.
        writes: The variables that a call updates.
        checks: The nodes that may meet one of the table's `FAULTS`.
    """

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.nodes = order = run_order(outputs, set(inputs))
        for node in order:
            if node.kind == "placeholder":
                raise ValueError(f"The placeholder {node} is needed, but not fed. Give it a value.")
        self.keys = [node for node in order if node.kind == "key"]
        self.checks = [node for node in order if node.kind in FAULTS]
        self._steps = [node for node in order if node.kind not in ("key", "variable")]
        self.writes = _variables(node.inputs[0] for node in order if node.kind in UPDATES)
        used = (x for node in order for x in node.inputs[node.kind in OVERWRITES :])
        self.reads = [x for x in _variables([*used, *outputs]) if x not in inputs]
        for variable in set(self.writes).intersection(inputs):
            raise ValueError(f"{variable} is both fed and updated. Do one or the other.")

    def __call__(
        self,
        variables: Sequence[Any],
        key_data: UInt32[Any, "keys 2"] | None,
        arrays: Sequence[Any],
    ) -> Results:
        """`variables` holds `None` for one that is not initialised."""
        latest = dict(zip(self.reads, variables, strict=True))
        values = latest | dict(zip(self.inputs, arrays, strict=True))
        for node, pair in zip(self.keys, () if key_data is None else key_data, strict=True):
            values[node] = jax.random.wrap_key_data(pair, impl="threefry2x32")
        updated_before: dict[Node, set[Node]] = {}
        faults = []
        for node in self._steps:
            updated = {v for x in node.inputs + node.after for v in updated_before.get(x, ())}
            args = [(latest if x in updated else values).get(x) for x in node.inputs]
            if node.kind in UPDATES:
                args[0] = latest.get(node.inputs[0])
            for x, arg in list(zip(node.inputs, args, strict=True))[node.kind in OVERWRITES :]:
                _require_value(x, arg)
            try:
                params = _resolved(node.params, values)
                values[node] = call(node.kind, args, params)
            except (TypeError, ValueError, IndexError) as error:
                shapes = ", ".join(str(jnp.shape(arg)) for arg in args if arg is not None)
                raise ValueError(f"Cannot compute {node} from shapes {shapes}: {error}") from error
            if node.kind in FAULTS:
                faults.append(jnp.any(FAULTS[node.kind][1](*args, **params)))
            if node.kind in UPDATES:
                latest[node.inputs[0]] = values[node]
                updated.add(node.inputs[0])
            if node.kind == "initialize":  # so that one variable can start from another
                values[node.inputs[0]] = values[node]
            if updated:
                updated_before[node] = updated
        values |= latest
        outputs = [None if x.dtype is None else _require_value(x, values[x]) for x in self.outputs]
        return Results(outputs, [latest[variable] for variable in self.writes], faults)


def call(op: str, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Computes one op. Graphs broadcast, whatever the caller has told JAX to allow."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return OPS[op](*args, **params)


def _resolved(params: Mapping[str, Any], values: Mapping[Node, Any]) -> dict[str, Any]:
    """Returns `params` with integers in place of each `Size`, and dtypes that JAX now allows."""

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, np.dtype):
            return jax.dtypes.canonicalize_dtype(leaf)
        if not isinstance(leaf, Size):
            return leaf
        known: dict[Node, Any] = {}
        with jax.ensure_compile_time_eval():
            for node in size_steps(leaf.node):
                if node.kind == "shape":
                    x = node.inputs[0]
                    shape = x.shape if x.kind == "variable" else jnp.shape(values[x])
                    known[node] = np.array(shape, np.int32)
                else:
                    args = [jnp.asarray(known[x]) for x in node.inputs]
                    known[node] = call(node.kind, args, _resolved(node.params, values))
        sizes = tuple(np.ravel(np.asarray(known[leaf.node])).tolist())
        return sizes if leaf.place is None else sizes[leaf.place]

    return jax.tree.map(resolve, dict(params))


def _variables(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in dict.fromkeys(nodes) if node.kind == "variable"]


def _require_value(node: Node, value: Any) -> Any:
    if value is None:
        raise ValueError(
            f"The variable {node} is not initialised. "
            "Run global_variables_initializer() in this session, after making every variable."
        )
    return value
