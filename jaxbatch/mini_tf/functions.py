"""From a graph to a pure JAX function, and from a JAX function to an op."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbatch import arguments
from jaxbatch.casting import checked_cast
from jaxbatch.graph.interpreter import Program
from jaxbatch.graph.node import Node
from jaxbatch.graph.table import MAY_OVERFLOW
from jaxbatch.mini_tf.conversion import as_feed, check_feed, is_float
from jaxbatch.mini_tf.graphs import Graph, get_default_session
from jaxbatch.mini_tf.session import Session, leaves, map_leaves
from jaxbatch.mini_tf.tensors import Text, apply, graph_of, to_tensors


def to_function(
    fetches: Any, inputs: Any, *, session: Session | None = None
) -> tuple[Callable[..., tuple[Any, dict[str, Array]]], dict[str, Array]]:
    """Returns `(fn, variables)`, where `fn(variables, key, *arrays)` is pure.

    `fn` returns `(outputs, new_variables)`. `key` decides every random op, and may be `None` if
    there is none. `variables` maps the names of those that `fetches` use to arrays.

    Args:
        fetches: What `Session.run` takes.
        inputs: The tensors that `arrays` are the values of.
        session: Has the variables' values. By default it is the default session if that has the
            same graph, and otherwise the variables are newly initialised.

    `fn` cannot raise on values: a float gathered out of range and the loss of a label out of range
    are NaN, and others go unchecked. A graph with `float64`, or arithmetic in `int64`, needs `with
    jax.enable_x64(True):` around the call.

    >>> import jaxbatch.mini_tf as tf
    >>> with tf.Graph().as_default():
    ...     x = tf.placeholder(tf.float32)
    ...     fn, variables = tf.to_function(tf.Variable(3.0, name="w") * x, [x])
    >>> jax.grad(lambda variables: fn(variables, None, 2.0)[0])(variables)
    {'w': Array(2., dtype=float32)}
    """
    graph = graph_of(leaves([fetches, inputs])) if session is None else session.graph
    fetches = map_leaves(graph.find, fetches)
    for text in (node for node in leaves(fetches) if isinstance(node, Text)):
        raise TypeError(f"A JAX function cannot return {text}. Leave it out of fetches.")
    inputs = [graph.find(node) for node in leaves(inputs)]
    if inputs:
        arguments.distinct("inputs", inputs)
    program = Program(leaves(fetches), inputs)
    used = list(dict.fromkeys(program.reads + program.writes))

    start = dict(zip(used, _current_values(used, graph, session), strict=True))
    wide = next((x for x in program.nodes if _needs_64_bits(x, start.get(x))), None)
    if wide is None:  # in the dtypes that `fn` will return, as `scan` requires
        start = {node: _checked(value, node) for node, value in start.items()}

    def fn(variables: Mapping[str, Any], key: Any, *arrays: Any) -> tuple[Any, dict[str, Array]]:
        if wide is not None and not jax.enable_x64.value:
            raise TypeError(
                f"{wide} needs 64 bits, but JAX has them off. Call this function, and any jit "
                "around it, under `with jax.enable_x64(True):`, or build the graph in 32 bits."
            )
        if len(arrays) != len(inputs):
            raise TypeError(
                f"After variables and key, this function takes an array for each of {inputs}, "
                f"but it got {len(arrays)}."
            )
        if missing := [node.name for node in used if node.name not in variables]:
            raise ValueError(f"variables lacks {arguments.listed(missing)}. Pass all of them.")
        if program.keys and key is None:
            raise TypeError("key is None, but the graph has random ops. Pass jax.random.key(0).")
        key_data = (
            jax.random.bits(key, (len(program.keys), 2), jnp.uint32) if program.keys else None
        )
        values = [_checked(variables[node.name], node) for node in program.reads]
        outcome = program(values, key_data, list(map(_checked, arrays, inputs)))
        results = iter(outcome.outputs)
        written = zip((node.name for node in program.writes), outcome.written, strict=True)
        return map_leaves(lambda _: next(results), fetches), {**variables, **dict(written)}

    return fn, {node.name: value for node, value in start.items()}


def _needs_64_bits(node: Any, start: Array | None) -> bool:
    """Whether 32 bits could change its value. Labels and `argmax` are `int64`, but fit in them."""
    if node.dtype is None or node.kind == "key" or node.dtype.itemsize < 8:
        return False
    if is_float(node.dtype) or node.kind in MAY_OVERFLOW:
        return True
    narrow = np.dtype(f"{node.dtype.kind}4")
    if node.kind in ("constant", "variable"):
        return checked_cast(np.asarray(node.params.get("value", start)), narrow)[1] is not None
    source = node.inputs[0].dtype if node.kind == "cast" else node.dtype
    return source != node.dtype and not np.can_cast(source, narrow)


def _checked(value: Any, node: Node) -> Array:
    array = jnp.asarray(as_feed(value, node, jax.dtypes.canonicalize_dtype(node.dtype)))
    check_feed(array.shape, node)
    return array


def _current_values(variables: list[Any], graph: Graph, session: Session | None) -> list[Array]:
    default = get_default_session()
    if session is None and default is not None and default.graph is graph:
        session = default
    if session is not None:
        return session.compute(tuple(variables), {})
    # A variable may start from another, which the function itself does not use.
    started, waiting = set(), list(variables)
    while waiting:
        variable = waiting.pop()
        if variable not in started:
            started.add(variable)
            waiting += Program([variable.initial_value], []).reads
    with Session(graph=graph) as fresh:
        fresh.run([variable.initializer for variable in started])
        return fresh.compute(tuple(variables), {})


def lift(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a pure JAX function into one of tensors, with static shapes and gradients.

    Tensors among the arguments, which may nest, reach `function` as arrays, and the others as
    they are. Each array in its result comes back as a tensor.

    >>> import jaxbatch.mini_tf as tf
    >>> with tf.Graph().as_default():
    ...     tf.lift(jb.encode)(tf.placeholder(tf.uint8, [None, 512]), "8bits_11")
    Tensor("encode", shape=(None, 512, 8), dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"lift takes a function, but it got {function!r}.")
    name = getattr(function, "__name__", "lifted").strip("<>")

    @functools.wraps(function, updated=())
    def op(*args: Any, **options: Any) -> Any:
        parts, layout = jax.tree.flatten((args, options))
        inputs = to_tensors(*(part for part in parts if isinstance(part, Node)))
        result_layout: Any = None

        def result(place: int, *arrays: Array) -> Array:
            nonlocal result_layout
            values = iter(arrays)
            filled = [next(values) if isinstance(part, Node) else part for part in parts]
            args, options = jax.tree.unflatten(layout, filled)
            results, result_layout = jax.tree.flatten(function(*args, **options))
            if not results:
                raise ValueError("The function returns no array.")
            return jnp.asarray(results[place])

        # A node has one value, so each result gets a call of its own. XLA merges them.
        def tensor(place: int) -> Any:
            part = functools.partial(result, place)
            return apply("call", name, *inputs, function=part, x64=jax.enable_x64.value)

        first = tensor(0)  # which also finds the layout
        rest = map(tensor, range(1, result_layout.num_leaves))
        return jax.tree.unflatten(result_layout, [first, *rest])

    return op
