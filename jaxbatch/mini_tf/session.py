"""Runs parts of a graph as compiled functions, and keeps the variables' values."""

import contextlib
import functools
import operator
import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxbatch.graph.interpreter import Program
from jaxbatch.graph.node import Node, by_serial
from jaxbatch.graph.table import FAULTS
from jaxbatch.mini_tf.conversion import as_feed, check_feed
from jaxbatch.mini_tf.graphs import Graph, defaults, get_default_graph, pushed
from jaxbatch.mini_tf.randomness import first_counter
from jaxbatch.mini_tf.unsupported import SEE_TABLE

MOST_COMPILED = 64

_shape_of = operator.attrgetter("shape")


class Session:
    """Computes the tensors of `graph`, by default the default graph.

    In a `with` block it is the default session, and it closes at the end. Threads may share it,
    and their runs then take turns.

    Notes:
        - Each set of fetches and feed shapes compiles once, and the last 64 are kept. Any tensor
          can be fed, unless an op took a size or an axis from it.
        - An op sees a variable as it was at the start of the run, unless it depends on an update of
          it. So `run([step, loss])` gives the loss before the step. Updates happen once a run, in
          the order in which they were built, and a fetched variable comes back as it is at the end.
        - A run that fails changes no variable. Bad feeds, uninitialised variables, indices or
          labels out of range, and integers divided by 0 are a `ValueError` that names the tensor.

    >>> import jaxbatch.mini_tf as tf
    >>> with tf.Graph().as_default(), tf.Session() as session:
    ...     x = tf.placeholder(tf.float32, [None])
    ...     session.run({"twice": 2 * x}, {x: [1, 2]})
    {'twice': array([2., 4.], dtype=float32)}
    """

    def __init__(self, target: Any = "", graph: Graph | None = None) -> None:
        if isinstance(target, Graph):
            target, graph = "", target
        if target:
            raise ValueError(f"Sessions run in this process, but target is {target!r}. {SEE_TABLE}")
        self.graph = get_default_graph() if graph is None else graph
        if not isinstance(self.graph, Graph):
            raise TypeError(f"graph must be a tf.Graph, but it is {graph!r}.")
        self._values: dict[Node, jax.Array] = {}
        self._counters: dict[Node, int] = {}
        self._compiled = functools.lru_cache(MOST_COMPILED)(_compile)
        self._closed = False
        self._lock = threading.RLock()
        self._as_default = contextlib.ExitStack()

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """Returns the values of `fetches` as NumPy values, in the same nesting.

        Args:
            fetches: Tensors, operations or their names, which may nest in lists, tuples and dicts.
            feed_dict: Values for placeholders, or for any other tensor in place of its own.
        """
        find, feeds = self.graph.find, {}
        if feed_dict is not None:
            if not hasattr(feed_dict, "items"):
                raise TypeError(f"feed_dict must be a dict, but it is {reprlib.repr(feed_dict)}.")
            for key, value in feed_dict.items():
                node = find(key)
                feeds[node] = as_feed(value, node, node.dtype)
        if len(feeds) > 1:  # in one order, so that another order does not compile again
            feeds = {node: feeds[node] for node in sorted(feeds, key=by_serial)}
        if isinstance(fetches, Node):
            return _fetched(fetches, self.compute((find(fetches),), feeds)[0])
        outputs = tuple(sorted(set(map(find, leaves(fetches))), key=by_serial))
        results = dict(zip(outputs, self.compute(outputs, feeds), strict=True))
        return map_leaves(lambda fetch: _fetched(node := find(fetch), results[node]), fetches)

    def compute(self, outputs: tuple[Node, ...], feeds: dict[Node, Any]) -> list[Any]:
        """Like `run`, from nodes and checked feeds to device arrays."""
        # Overhead dominates a small graph's run, so each step is skipped unless it is needed.
        arrays = [*feeds.values()]
        with self._lock:
            if self._closed:
                raise RuntimeError(f"The session is closed, so it cannot run {list(outputs)}.")
            program, compiled = self._compiled(outputs, tuple(feeds), *map(_shape_of, arrays))
            key_data = None
            if program.keys:
                counters = {
                    key: self._counters.get(key) or first_counter(key) for key in program.keys
                }
                key_data = np.array(
                    [divmod(n % 2**64, 2**32) for n in counters.values()], np.uint32
                )
            variables = [*map(self._values.get, program.reads)]
            with jax.enable_x64(True):  # for this thread alone
                results, written, faults = compiled(variables, key_data, arrays)
            # Nothing is stored until the run is known to have worked.
            if faults:
                _raise_faults(program.checks, faults)
            if written:
                jax.block_until_ready((results, written))
                self._values.update(zip(program.writes, written, strict=True))
            if program.keys:
                self._counters.update((key, n + 1) for key, n in counters.items())
        return results

    def set_variables(self, values: Mapping[Node, np.ndarray]) -> None:
        """Gives variables new values, which have their shapes and dtypes, all at once."""
        with self._lock, jax.enable_x64(True):
            if self._closed:
                raise RuntimeError("The session is closed, so its variables cannot be set.")
            self._values.update({node: jax.device_put(value) for node, value in values.items()})

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Makes this the session of `eval` and `run` in a `with` block, and leaves it open."""
        with pushed(defaults.sessions, self):
            yield self

    def close(self) -> None:
        """Frees the variables and the compiled functions."""
        with self._lock:
            self._closed = True
            self._values.clear()
            self._compiled.cache_clear()

    def __enter__(self) -> Self:
        self._as_default.enter_context(self.graph.as_default())
        self._as_default.enter_context(self.as_default())
        return self

    def __exit__(self, *error: object) -> None:
        self._as_default.close()
        self.close()


class InteractiveSession(Session):
    """A session that is the default one from now until it is closed."""

    def __init__(self, target: Any = "", graph: Graph | None = None) -> None:
        super().__init__(target, graph)
        self._as_default.enter_context(self.as_default())
        if self.graph is not get_default_graph():
            self._as_default.enter_context(self.graph.as_default())

    def close(self) -> None:
        """Also ends its time as the default session."""
        self._as_default.close()
        super().close()


def _compile(
    outputs: tuple[Node, ...], inputs: tuple[Node, ...], *shapes: tuple[int, ...]
) -> tuple[Program, Any]:
    """Jits a program for one set of shapes, so that the cache can drop each set alone."""
    for shape, node in zip(shapes, inputs, strict=True):
        check_feed(shape, node)
    program = Program(outputs, inputs)
    return program, jax.jit(lambda *args: tuple(program(*args)))


def _raise_faults(nodes: list[Node], faults: list[jax.Array]) -> None:
    for node, fault in zip(nodes, faults, strict=True):
        if np.asarray(fault):
            raise ValueError(f"Cannot compute {node}: {FAULTS[node.kind][0]}.")


def _fetched(node: Node, value: jax.Array | None) -> Any:
    """A copy, which the caller may write to, a NumPy scalar, or a string constant's bytes."""
    if value is None:
        return node.params.get("text")
    array = np.array(value)
    return array if array.ndim else array[()]


def leaves(nest: Any) -> list[Any]:
    """Lists what lies inside lists, tuples and dicts.

    Unlike a pytree's, a dict's keys keep their order and need not sort.
    """
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Returns the same nesting, with `function` applied to each leaf."""
    if isinstance(nest, list | tuple):
        items = [map_leaves(function, item) for item in nest]
        return getattr(nest, "_make", type(nest))(items)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return function(nest)
