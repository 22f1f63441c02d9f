"""The graph that collects and names nodes, and each thread's default graph and session."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from jaxbatch.graph.node import Node


@dataclasses.dataclass(frozen=True)
class Scope:
    """What the enclosing `with` blocks say about new nodes."""

    op_prefix: str = ""
    variable_prefix: str = ""
    reuse: Any = False
    after: tuple[Node, ...] = ()
    # How often each kind of layer has been named, which starts again in each variable scope.
    layers: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Graph:
    """The ops built so far. It holds no values: those belong to a `Session`.

    Attributes:
        variables: The variables, in the order in which they were made.
        seed: What `set_random_seed` set, or `None`.
        shared_variables: Those that `get_variable` made, by name.
        unfeedable: Nodes whose values ops have built in, so that a feed would go unseen.
        last_serial: The serial of the newest node or name scope.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forgets every op and variable. Their tensors can no longer be used."""
        self.variables: list[Any] = []
        self.seed: int | None = None
        self._nodes: dict[str, Node] = {}
        self.shared_variables: dict[str, Any] = {}
        self.unfeedable: set[Node] = set()
        self._uses: collections.Counter[str] = collections.Counter()
        self.last_serial = 0
        self._root = Scope()
        self._thread = threading.local()

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Makes this the graph of new ops in this thread, within a `with` block."""
        with pushed(defaults.graphs, self):
            yield self

    def get_tensor_by_name(self, name: str) -> Any:
        """Finds a tensor or an operation by its name, with or without TensorFlow's `:0`."""
        node = self._nodes.get(name.removesuffix(":0"))
        if node is None:
            raise ValueError(f"The graph has no tensor named {name!r}. Check the tensor's .name.")
        return node

    get_operation_by_name = get_tensor_by_name

    def control_dependencies(self, control_inputs: Iterable[Any] | None) -> Any:
        """Makes the ops built in a `with` block run after these. `None` lifts outer blocks."""
        if control_inputs is None:
            return self.scoped(after=())
        return self.scoped(after=(*self.scope.after, *map(self.find, control_inputs)))

    def add(self, node: Node) -> None:
        """Makes a new node, named by `claim_name`, part of this graph."""
        self._nodes[node.name] = node

    def find(self, node: Any) -> Any:
        """Returns a node of this graph, given itself or its name."""
        if isinstance(node, Node):
            if self._nodes.get(node.name) is node:
                return node
            raise ValueError(
                f"{node} is from another graph, or from before a reset. Build all tensors, and "
                "the session, under the same graph.as_default()."
            )
        if isinstance(node, str):
            return self.get_tensor_by_name(node)
        raise TypeError(f"Expected a tensor, an operation or a name, but got {node!r}.")

    @property
    def scope(self) -> Scope:
        """What this thread's `with` blocks say about new nodes."""
        return getattr(self._thread, "scope", self._root)

    @contextlib.contextmanager
    def scoped(self, **changes: Any) -> Iterator[None]:
        """Changes fields of `scope`, and makes this the default graph, in a `with` block."""
        thread, outer = self._thread, self.scope
        thread.scope = dataclasses.replace(outer, **changes)
        try:
            with self.as_default():
                yield
        finally:
            thread.scope = outer

    def claim_name(self, name: str) -> tuple[str, int]:
        """Returns a name and a serial that no other node has. Names ignore case."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, but it is {name!r}.")
        wanted = free = self.scope.op_prefix + name
        with self._lock:
            while self._uses[free.lower()]:
                free = f"{wanted}_{self._uses[wanted.lower()]}"
                self._uses[wanted.lower()] += 1
            self._uses[free.lower()] += 1
            self.last_serial += 1
            return free, self.last_serial


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.graphs = [Graph()]
        self.sessions: list[Any] = []


defaults = _Defaults()


@contextlib.contextmanager
def pushed(stack: list[Any], item: Any) -> Iterator[None]:
    """Puts `item` on top for a while. Interactive sessions may close in any order."""
    stack.append(item)
    try:
        yield
    finally:
        del stack[len(stack) - 1 - stack[::-1].index(item)]


def get_default_graph() -> Graph:
    """Returns the graph of the innermost `as_default()`, or else this thread's own."""
    return defaults.graphs[-1]


def reset_default_graph() -> None:
    """Gives this thread a new, empty default graph."""
    if len(defaults.graphs) > 1:
        raise ValueError(
            "reset_default_graph() cannot replace a graph that a `with` block or an "
            "InteractiveSession has made the default. Leave the block, or close the session."
        )
    defaults.graphs[0] = Graph()


def get_default_session() -> Any:
    """Returns the session of the innermost `with` block or `InteractiveSession`, or `None`."""
    return defaults.sessions[-1] if defaults.sessions else None
