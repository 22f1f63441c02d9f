"""Nodes as TensorFlow's tensors and operations, and `apply`, which every op is built with."""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from jaxbatch.graph.node import Node, Shape, Size, size_nodes
from jaxbatch.graph.shapes import infer
from jaxbatch.graph.table import SUMS
from jaxbatch.mini_tf.conversion import TensorShape, as_array, as_dtype, as_size, is_float
from jaxbatch.mini_tf.graphs import Graph, get_default_graph, get_default_session

Spec = tuple[Shape, Any]


def apply(op: str, name: str, *inputs: "Tensor", **params: Any) -> "Tensor":
    """Adds an op of the table to its inputs' graph, or says why they do not fit."""
    graph = graph_of(inputs)
    if op in SUMS and inputs[0].dtype == bool:
        raise TypeError(f"{name!r} needs numbers, but it got {inputs[0]}. Use tf.cast.")
    try:
        spec = infer(op, inputs, params)
    except ValueError as error:
        operands = " and ".join(map(str, inputs))
        raise ValueError(f"Cannot build {name!r} from {operands}: {error}") from error.__cause__
    return Tensor(graph, op, name, inputs, params, spec)


def apply_sized(op: str, name: str, spec: Spec, *inputs: "Tensor", **params: Any) -> "Tensor":
    """Like `apply`, but `params` may hold sizes from `tf.shape`, and then the result has `spec`."""
    if nodes := size_nodes(params):
        return Tensor(graph_of([*inputs, *nodes]), op, name, inputs, params, spec)
    return apply(op, name, *inputs, **params)


def is_sparse(x: Node) -> bool:
    """Whether this is a gradient of only some rows, whose values and numbers are its inputs."""
    return x.kind == "scatter_rows"


def keeping_sparse(function: Callable[["Tensor"], "Tensor"], value: Any) -> "Tensor":
    """Returns `function(value)`. Of a sparse gradient it takes each row, before repeats add up."""
    x: Any = convert_to_tensor(value)
    if not is_sparse(x):
        return function(x)
    values, rows = function(x.inputs[0]), x.inputs[1]
    return Tensor(x.graph, x.kind, "rows", (values, rows), x.params, (x.shape, values.dtype))


class _GraphNode(Node):
    """A node that joins a graph when it is made."""

    def __init__(
        self,
        graph: Graph,
        op: str,
        name: str,
        inputs: Sequence[Node] = (),
        params: Mapping[str, Any] | None = None,
        spec: Spec = (None, None),
        after: Sequence[Node] = (),
    ) -> None:
        shape = None if spec[0] is None else TensorShape(spec[0])
        params = dict(params or {})
        after = (*after, *size_nodes(params), *graph.scope.after)
        params = types.MappingProxyType(params)
        super().__init__(op, tuple(inputs), params, after, shape, spec[1], *graph.claim_name(name))
        self.graph = graph
        graph.add(self)

    @property
    def op(self) -> Self:
        """Itself, since a node stands for both a tensor and the op that makes it."""
        return self

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        """Runs it for its effect, in `session` or else in the default session."""
        self.eval(feed_dict, session)

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """Returns its value in `session`, or else in the default session."""
        session = session or get_default_session()
        if session is None:
            raise ValueError(
                f"There is no default session to run {self} in. Pass session=, or use "
                "`with tf.Session():` or tf.InteractiveSession()."
            )
        return session.run(self, feed_dict)


class Operation(_GraphNode):
    """A node that is run for its effect, and whose fetch gives `None`."""


class Text(_GraphNode):
    """A string constant. JAX has no strings, so no op takes it, and a fetch gives its bytes."""

    def __repr__(self) -> str:
        return f'Tensor("{self.name}", shape=(), dtype=string)'


def _operator(op: str, name: str, reflected: bool = False, dtype: Any = None) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        return apply(
            op, name, *to_common_dtype([other, self] if reflected else [self, other], dtype)
        )

    return method


class Tensor(_GraphNode):
    """An array that a session can compute. It has a `name`, a `shape`, a `dtype` and a `graph`.

    `==` tells whether two tensors are the same one, so that they can be the keys of a feed.
    """

    def get_shape(self) -> Any:
        """Returns `shape`."""
        return self.shape

    def __add__(self, other: Any) -> "Tensor":
        return apply("add", "add", *_summands(self, other))

    def __radd__(self, other: Any) -> "Tensor":
        return apply("add", "add", *_summands(self, other)[::-1])

    __sub__, __rsub__ = _operator("subtract", "sub"), _operator("subtract", "sub", True)
    __mul__, __rmul__ = _operator("multiply", "mul"), _operator("multiply", "mul", True)
    __truediv__ = _operator("divide", "truediv")
    __rtruediv__ = _operator("divide", "truediv", True)
    __floordiv__ = _operator("floordiv", "floordiv")
    __rfloordiv__ = _operator("floordiv", "floordiv", True)
    __mod__, __rmod__ = _operator("mod", "mod"), _operator("mod", "mod", True)
    __pow__, __rpow__ = _operator("pow", "pow"), _operator("pow", "pow", True)
    __matmul__, __rmatmul__ = _operator("matmul", "matmul"), _operator("matmul", "matmul", True)
    __lt__, __le__ = _operator("less", "Less"), _operator("less_equal", "LessEqual")
    __gt__, __ge__ = _operator("greater", "Greater"), _operator("greater_equal", "GreaterEqual")
    __and__ = __rand__ = _operator("logical_and", "and", dtype=bool)
    __or__ = __ror__ = _operator("logical_or", "or", dtype=bool)
    __xor__ = __rxor__ = _operator("not_equal", "xor", dtype=bool)
    __array_ufunc__ = None  # makes `array * tensor` come here, rather than loop over the array

    def __neg__(self) -> "Tensor":
        return keeping_sparse(lambda x: apply("negative", "Neg", x), self)

    def __abs__(self) -> "Tensor":
        return apply("abs", "Abs", self)

    def __invert__(self) -> "Tensor":
        return apply("logical_not", "LogicalNot", *to_common_dtype([self], bool))

    def __getitem__(self, index: Any) -> "Tensor":
        if isinstance(index, Tensor) and index.shape == ():
            return apply("index", "strided_slice", self, index)
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(map(self._index_part, parts))
        shape = self._sliced_shape(parts) if size_nodes({"index": parts}) else None
        return apply_sized("slice", "strided_slice", (shape, self.dtype), self, index=parts)

    def _sliced_shape(self, parts: tuple[Any, ...]) -> Shape:
        """Finds the axes whose slices have ends from `tf.shape`, by trying them whole and empty."""

        def shape_with(ends: tuple[Any, ...]) -> Any:
            def stand_in(part: Any) -> Any:
                if not size_nodes({"part": part}):
                    return part
                return 0 if isinstance(part, Size) else ends

            return infer("slice", [self], {"index": tuple(map(stand_in, parts))})[0]

        whole, empty = shape_with((None, None, None)), shape_with((0, 0, None))
        return whole and tuple(m if m == n else None for m, n in zip(whole, empty, strict=True))

    def _index_part(self, part: Any) -> Any:
        what = f"An index of {self} (tf.gather takes arrays)"
        if isinstance(part, slice):
            ends = part.start, part.stop, part.step
            return tuple(None if end is None else as_size(what, end) for end in ends)
        return part if part is None or part is ... else as_size(what, part)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self} has no value yet, so it cannot be used as a bool. Use tf.where to choose "
            "between values, `is not None` to see if it is set, or run it first."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be iterated over. Index it, or run it first.")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(f"{self} has no value yet, so it is not an array. Run it first.")


def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Returns a tensor as it is, stacks a list that holds tensors, and makes others constants."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, Node):
        if isinstance(value, Text):
            raise TypeError(f"{value} can only be fetched, since no op takes strings.")
        if not isinstance(value, Tensor):
            raise TypeError(f"{value} has no value. Run it, or pass it to tf.group.")
        if dtype is not None and value.dtype != dtype:
            raise TypeError(f"{value} is used where {dtype} is needed. Use tf.cast.")
        return value
    if _first_node([value]) is not None:
        return apply("stack", name or "packed", *to_common_dtype(value, dtype), axis=0)
    array = as_array(value, dtype, "A constant")
    spec = array.shape, array.dtype
    return Tensor(get_default_graph(), "constant", name or "Const", (), {"value": array}, spec)


def to_common_dtype(values: Sequence[Any], dtype: Any = None) -> list[Tensor]:
    """Returns tensors of one dtype and one graph: those of the first tensor among `values`."""
    first = _first_node(values)
    if first is None and dtype is None:
        natural = [as_array(value, None, "A constant").dtype for value in values]
        dtype = next(filter(is_float, natural), natural[0])
    elif first is not None and dtype is None:
        dtype = first.dtype
    with graph_of(values).as_default():
        return [convert_to_tensor(value, dtype) for value in values]


def to_tensors(*values: Any) -> list[Tensor]:
    """Returns tensors of one graph, each with its own dtype."""
    with graph_of(values).as_default():
        return [convert_to_tensor(value) for value in values]


def graph_of(values: Sequence[Any]) -> Graph:
    """Returns the graph that the tensors among `values` share, or else the default graph."""
    first = _first_node(values)
    graph = get_default_graph() if first is None else first.graph
    for value in values:
        if isinstance(value, Node):
            graph.find(value)
    return graph


def _first_node(values: Iterable[Any]) -> Any:
    for value in values:
        found = _first_node(value) if isinstance(value, list | tuple) else value
        if isinstance(found, Node):
            return found
    return None


def _summands(tensor: Tensor, other: Any) -> list[Tensor]:
    """Converts the operands of `+`, which unlike TensorFlow's adds integers to floats."""
    if isinstance(other, Tensor):
        pair = [tensor, other]
    elif is_float(tensor.dtype) or _first_node([other]) is not None or not _holds_floats(other):
        return to_common_dtype([tensor, other])
    else:
        pair = to_tensors(tensor, other)
    dtype = next((x.dtype for x in pair if is_float(x.dtype)), None)
    if dtype is not None:
        pair = [x if is_float(x.dtype) else apply("cast", "Cast", x, dtype=dtype) for x in pair]
    return to_common_dtype(pair)


def _holds_floats(value: Any) -> bool:
    return is_float(np.asarray(value).dtype)
