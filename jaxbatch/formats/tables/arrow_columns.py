"""Takes nested Arrow types and arrays apart, into lists' lengths and plain values."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int64
from pyarrow import types

Kind = Literal["numbers", "times", "text", "bytes", "objects", "nulls", "other"]
Step = str | type  # a key, `list` for each item of a list, or `dict` for JSON text

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Leaf(NamedTuple):
    """A column of plain values, perhaps inside structs and lists.

    Attributes:
        path: The name of the column, and then that of each struct's member.
        number: Its place among a schema's leaves, which is how Parquet numbers its columns.
        depth: How many lists it lies in.
        dtype: The type of numbers or times.
        optional: Whether it is half of a Hugging Face picture or sound, of which one may be null.
        tensor: The shape of a tensor that is stored as one flat list.
        size: The length of its outermost lists, if their type states one.
        steps: The way from the column's value to its own, by which they can be nested again.
    """

    path: tuple[str, ...]
    number: int = 0
    depth: int = 0
    kind: Kind = "other"
    dtype: np.dtype | None = None
    optional: bool = False
    tensor: tuple[int, ...] | None = None
    size: int | None = None
    steps: tuple[Step, ...] = ()

    @property
    def name(self) -> str:
        """The name of its field."""
        return "/".join(self.path)

    @property
    def contents(self) -> str:
        """Says what it holds, for a message."""
        return "lists of " * self.depth + (self.kind if self.dtype is None else self.dtype.name)


class Level(NamedTuple):
    """The lists at one depth. A null list has length 0."""

    lengths: Int64[np.ndarray, " lists"]
    nulls: Bool[np.ndarray, " lists"]


def leaves_of(schema: Any) -> list[Leaf]:
    """Returns the leaves of a schema, depth first.

    >>> schema = pa.schema({"box": pa.struct({"x": pa.int8(), "tags": pa.list_(pa.string())})})
    >>> [(leaf.name, leaf.contents) for leaf in leaves_of(schema)]
    [('box/x', 'int8'), ('box/tags', 'lists of text')]
    """
    found = (leaf for field in schema for leaf in _leaves(field.type, Leaf((field.name,))))
    return [leaf._replace(number=number) for number, leaf in enumerate(found)]


def is_within(name: str, chosen: str) -> bool:
    """Whether a field is the chosen one, or a member of it."""
    return name == chosen or name.startswith(chosen + "/")


def is_wanted(name: str, fields: Sequence[str] | None) -> bool:
    """Whether a column or member is one of `fields`, holds one or lies in one. `None` is all."""
    return fields is None or any(is_within(f, name) or is_within(name, f) for f in fields)


def unnest(array: Any, leaf: Leaf) -> tuple[list[Level], Any]:
    """Returns the lists around a leaf, outermost first, and its values end to end."""
    levels, members = [], list(leaf.path[1:])
    while True:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif types.is_dictionary(kind):
            array = _without_views(array.dictionary).take(array.indices)
        elif types.is_run_end_encoded(kind):
            array = pc.run_end_decode(array)
        elif types.is_map(kind):
            array = array.view(pa.list_(kind.field(0)))
        elif types.is_struct(kind):  # `flatten` passes a struct's nulls on to its members
            array = array.flatten()[kind.get_field_index(members.pop(0))]
        elif type(kind) in _LISTS[:2] and len(array) and not array.null_count:
            # Arrow's functions would each give up the GIL, which costs more than they do.
            offsets = array.offsets.to_numpy().astype(np.int64)
            levels.append(Level(np.diff(offsets), null_mask(array)))
            array = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        elif isinstance(kind, _LISTS):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            levels.append(Level(lengths.astype(np.int64), null_mask(array)))
            array = array.flatten()
        else:
            return levels, _without_views(array)


def rows_of(levels: list[Level], places: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
    """Returns the row that holds each of these values of a leaf."""
    for level in reversed(levels):
        places = np.searchsorted(np.cumsum(level.lengths), places, "right")
    return places


def null_mask(array: Any) -> Bool[np.ndarray, " n"]:
    """Marks the nulls."""
    if not array.null_count:
        return np.zeros(len(array), bool)
    return array.is_null().to_numpy(zero_copy_only=False)


def plain_values(values: Any) -> np.ndarray:
    """Returns numbers or times as NumPy has them, with zeros for nulls."""
    if types.is_null(values.type):
        return np.zeros(len(values), np.uint8)
    if types.is_decimal(values.type):  # by way of text, which alone rounds to the nearest float
        values = values.cast(pa.string()).cast(pa.float64())
    if not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    present = values.drop_null().to_numpy(zero_copy_only=False)
    filled = np.zeros(len(values), present.dtype)
    filled[~null_mask(values)] = present
    return filled


def distinct_values(values: Any) -> tuple[list[Any], Int64[np.ndarray, " n"]]:
    """Returns each value once, as text or a number, and each one's place there or -1 for a null.

    >>> distinct, places = distinct_values(pa.array([7.0, None, 0.5, 7.0]))
    >>> distinct, places.tolist()
    ([7, 0.5], [0, -1, 1, 0])
    """
    if values.null_count == len(values):
        return [], np.full(len(values), -1)
    if types.is_floating(values.type) or types.is_decimal(values.type):
        values = values.cast(pa.float64())
    elif not (types.is_integer(values.type) or types.is_boolean(values.type)):
        values = values.cast(pa.large_string())
    encoded = values.dictionary_encode()
    places = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
    return [*map(whole_if_can, encoded.dictionary.to_pylist())], places


def whole_if_can(value: Any) -> Any:
    """Returns 7 for 7.0, since pandas keeps whole numbers as floats if one of them is null."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def python_lists(levels: list[Level], values: Any) -> list[Any]:
    """Returns each row as nested lists of numbers, text or bytes."""
    if types.is_decimal(values.type) or types.is_temporal(values.type):
        number = types.is_decimal(values.type)
        values = values.cast(pa.string()).cast(pa.float64() if number else pa.string())
    for lengths, nulls in reversed(levels):
        offsets = np.append(0, np.cumsum(lengths))
        values = pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(nulls))
    return values.to_pylist()


def _without_views(array: Any) -> Any:
    """Few of Arrow's functions take view types."""
    if types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if types.is_binary_view(array.type) else array


def _leaves(kind: Any, leaf: Leaf) -> Iterator[Leaf]:
    if isinstance(kind, pa.FixedShapeTensorType) and not leaf.depth:
        (inner,) = _leaves(kind.storage_type, leaf._replace(tensor=tuple(kind.shape)))
        in_order = list(kind.permutation or []) == sorted(kind.permutation or [])
        yield inner if in_order else leaf
    elif isinstance(kind, pa.JsonType):
        yield leaf._replace(kind="text", steps=(*leaf.steps, dict))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(kind.storage_type, leaf)
    elif types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        yield from _leaves(kind.value_type, leaf)
    elif types.is_map(kind):
        yield from _leaves(pa.list_(kind.field(0)), leaf)
    elif types.is_struct(kind):
        optional = {member.name for member in kind} == {"bytes", "path"}
        for member in kind:
            path, steps = (*leaf.path, member.name), (*leaf.steps, member.name)
            yield from _leaves(
                member.type, leaf._replace(path=path, optional=optional, steps=steps)
            )
    elif isinstance(kind, _LISTS):
        size = leaf.size if leaf.depth else getattr(kind, "list_size", None)
        inner = leaf._replace(depth=leaf.depth + 1, size=size, steps=(*leaf.steps, list))
        yield from _leaves(kind.value_type, inner)
    elif kind in _TEXT or types.is_time(kind):
        yield leaf._replace(kind="text")
    elif kind in _BYTES or types.is_fixed_size_binary(kind):
        yield leaf._replace(kind="bytes")
    elif types.is_null(kind):
        yield leaf._replace(kind="nulls")
    elif (types.is_primitive(kind) and not types.is_interval(kind)) or types.is_decimal(kind):
        dtype = plain_values(pa.array([], kind)).dtype
        yield leaf._replace(kind="times" if dtype.kind in "mM" else "numbers", dtype=dtype)
    else:
        yield leaf
