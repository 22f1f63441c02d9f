"""Chooses a table's columns, and settles each one's type among its files."""

import collections
import dataclasses
import difflib
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import checked_cast, is_numeric
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import Leaf, is_within
from jaxbatch.formats.tables.parts import Part
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.voting import vote

_ROW_NUMBERS = re.compile(r"__index_level_\d+__")  # how pandas stores an index without a name


@dataclasses.dataclass(frozen=True)
class Field:
    """One field, as all the parts have it.

    Attributes:
        leaf: Its type, which holds the values of every part.
        leaves: Where it is in each part.
        filled: Whether `missing` takes the place of a null.
        forced: Whether the user chose its type.
        lazy: Whether it holds lists of numbers and was given a width, so that it needs no index.
        categories: The stored value that each of its numbers stands for, if they do.
        hidden: Whether it is read only as a member of a stack.
    """

    leaf: Leaf
    leaves: tuple[Leaf, ...]
    filled: bool = False
    missing: Any = None
    forced: bool = False
    lazy: bool = False
    categories: tuple[Any, ...] | None = None
    hidden: bool = False

    @property
    def name(self) -> str:
        """The name of the field."""
        return self.leaf.name

    def null_counts(self, parts: Sequence[Part]) -> Iterator[int]:
        """Yields each part's nulls that nothing fills, as far as they are known without reading."""
        for part, own in zip(parts, self.leaves, strict=True):
            yield 0 if self.filled else part.null_count(own) or 0

    @functools.cached_property
    def key(self) -> str:
        """All that its decoded values depend on, besides the file."""
        key = ascii((self.leaf.path, self.leaf.contents, self.filled, self.missing))
        return key if self.categories is None else f"{key} {digest([[*self.numbers]])}"

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """Each category's number by its spelling, since one file may have 7 and another "7"."""
        return {str(value): number for number, value in enumerate(self.categories or ())}


def choose_fields(
    parts: Sequence[Part],
    fields: Sequence[str] | None,
    missing: Mapping[str, Any],
    dtypes: Mapping[str, Any],
    label: str | None,
    named: Mapping[str, str] | None = None,
) -> dict[str, Field]:
    """Returns the columns that `fields` names, or all that have values which can be read.

    Args:
        named: The columns that `categories` or `stack` names, each with that argument.
    """
    named = named or {}
    found = [_by_name(part, fields) for part in parts]
    every = {name: leaf for leaves in found for name, leaf in leaves.items()}
    # A part with only nulls or empty lists in a column does not know that it holds structs.
    outer = {"/".join(leaf.path[:at]) for leaf in every.values() for at in range(len(leaf.path))}
    every = {n: leaf for n, leaf in every.items() if leaf.kind != "nulls" or n not in outer}
    known = dict.fromkeys([*getattr(parts[0], "columns", ()), *every])
    known = {n: None for n in known if n in every or not any(is_within(e, n) for e in every)}
    known.pop("", None)
    if label is not None and label not in _members(label, known, parts[0].name):
        raise ValueError(f"label={label!r} names a struct. Name a member, as in '{label}/...'.")
    for name, argument in named.items():
        if name not in (members := _members(name, known, parts[0].name)):
            raise ValueError(
                f"{argument} names the struct {name!r}. Name its members, as in {members[0]!r}."
            )
    if fields is None:
        names = [n for n, leaf in every.items() if leaf.kind != "other"]
        names = [name for name in names if name and not _ROW_NUMBERS.fullmatch(name)]
        names += [name for name in named if name not in names]
    else:
        names = [name for field in fields for name in _members(field, known, parts[0].name)]
    for argument, given in (("missing", missing), ("dtypes", dtypes)):
        for name in given:
            arguments.choice(f"field in {argument}", name, names)
    columns = {}
    for name in names:
        leaves = _in_each(name, parts, found)
        leaf = _with_dtype(_unified(parts, leaves), dtypes.get(name), missing.get(name))
        value = _checked_missing(leaf, missing[name]) if name in missing else None
        columns[name] = Field(leaf, leaves, name in missing or leaf.optional, value, name in dtypes)
    if fields is None:
        sizes = [int(part.groups.sum()) for part in parts]
        for name in columns.keys() - {label, *dtypes, *named}:
            if all(map(operator.eq, columns[name].null_counts(parts), sizes)):
                del columns[name]
    if not columns:
        raise DataError(f"{parts[0].name} has no columns that can be read.")
    for name in filter(columns.__contains__, _paths_of_samples(every)):
        columns[name] = dataclasses.replace(columns[name], filled=True)
    return columns


def with_width(fields: Mapping[str, Field], width: Any) -> dict[str, Field]:
    """Marks the fields that `width` names or, for a number, all lists whose type has no size."""
    leaves = {name: field.leaf for name, field in fields.items()}
    lists = [n for n, leaf in leaves.items() if leaf.kind == "numbers" and leaf.depth == 1]
    lists = [name for name in lists if not (leaves[name].tensor or fields[name].hidden)]
    if isinstance(width, Mapping):
        chosen = [arguments.choice("list of numbers in width", name, lists) for name in width]
    else:
        chosen = [name for name in lists if leaves[name].size is None]
    for own in width.values() if isinstance(width, Mapping) else [width]:
        arguments.integer("width", own, 1, MAX_SIZE)
    if not chosen:
        raise ValueError(
            f"width is for lists of numbers that differ in length, and it applies to none of "
            f"{arguments.listed(fields)}. Leave it out."
        )
    return {name: dataclasses.replace(own, lazy=name in chosen) for name, own in fields.items()}


def _paths_of_samples(leaves: Mapping[str, Leaf]) -> Iterator[str]:
    """Yields the `path` beside Hugging Face's decoded sound, which is null if there is no file."""
    for name, leaf in leaves.items():
        outer = name.removesuffix("path")
        is_path = outer != name and leaf.kind in ("text", "nulls") and not leaf.depth
        if is_path and f"{outer}array" in leaves and f"{outer}sampling_rate" in leaves:
            yield name


def _by_name(part: Part, fields: Sequence[str] | None) -> dict[str, Leaf]:
    leaves = part.leaves()
    for name, count in collections.Counter(leaf.name for leaf in leaves).items():
        if count > 1 and (fields is None or any(is_within(name, field) for field in fields)):
            raise DataError(
                f"{part.name} has {count} columns named {name!r}. Rename one, or choose the other "
                "columns with fields. For a CSV file with two header lines, pass names and "
                "skip_lines."
            )
    return {leaf.name: leaf for leaf in leaves}


def _members(field: str, known: Iterable[str], where: str) -> list[str]:
    if members := [name for name in known if is_within(name, field)]:
        return members
    spellings = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(field.casefold(), spellings, 1)
    guess = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    raise DataError(
        f"{where} has no column {field!r}. It has {arguments.listed(known, 30)}.{guess}"
    )


def _in_each(name: str, parts: Sequence[Part], found: list[dict[str, Leaf]]) -> tuple[Leaf, ...]:
    first = next(number for number, leaves in enumerate(found) if name in leaves)
    owner, path, each = parts[first], found[first][name].path, []
    outer = ["/".join(path[:at]) for at in range(1, len(path))]
    for part, leaves in zip(parts, found, strict=True):
        empty = (leaves[n] for n in outer if n in leaves and leaves[n].kind == "nulls")
        if (leaf := leaves.get(name) or next(empty, None)) is None:
            raise DataError(
                f"{part.name} has no column {name!r}, but {owner.name} has. It has "
                f"{arguments.listed(leaves)}. Choose the columns that all files have with fields, "
                "or leave a file out."
            )
        each.append(leaf)
    return tuple(each)


def _unified(parts: Sequence[Part], leaves: Sequence[Leaf]) -> Leaf:
    """A part in which the column has only nulls has no say."""
    typed = [pair for pair in zip(parts, leaves, strict=True) if pair[1].kind != "nulls"]
    if not typed:
        return max(leaves, key=lambda leaf: (len(leaf.path), leaf.depth))

    def form(leaf: Leaf) -> tuple[Any, ...]:
        return leaf.kind, leaf.depth, leaf.tensor, leaf.kind == "times" and str(leaf.dtype)[0]

    usual = vote(form(leaf) for _, leaf in typed).winner
    model, leaf = next(pair for pair in typed if form(pair[1]) == usual)
    for part, own in typed:
        if form(own) != usual:
            raise DataError(
                f"Column {leaf.name!r} holds {own.contents} in {part.name}, but {leaf.contents} in "
                f"{model.name}. Give it one type in all files, or leave it out of fields."
            )
    if leaf.kind == "other":
        raise DataError(
            f"Column {leaf.name!r} of {model.name} has the type "
            f"{model.schema.field(leaf.path[0]).type}, which cannot be read. Leave it out "
            "of fields."
        )
    dtypes = {own.dtype for _, own in typed if own.dtype is not None}
    if not dtypes:
        return leaf
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(own.kind != "f" for own in dtypes):  # uint64 beside a signed type
        dtype = np.dtype(np.int64)
    return leaf._replace(dtype=dtype)


def _with_dtype(leaf: Leaf, given: Any, missing: Any) -> Leaf:
    if leaf.kind == "nulls":  # only the user's arguments can give it a type
        if given is not None and is_numeric(np.dtype(given)):
            leaf = leaf._replace(kind="numbers")
        elif isinstance(missing, int | float | np.number):
            leaf = leaf._replace(kind="numbers", dtype=np.asarray(missing).dtype)
        else:
            leaf = leaf._replace(kind="bytes" if leaf.path[-1] == "bytes" else "text")
    if given is None:
        return leaf
    dtype = np.dtype(given)
    if dtype.kind == "U" and (leaf.kind == "text" or not leaf.depth):
        return leaf._replace(kind="text", dtype=None)
    if leaf.kind != "numbers" or not is_numeric(dtype):
        raise ValueError(
            f"dtypes cannot make {dtype.name} of {leaf.name!r}, which holds {leaf.contents}. To "
            f"number its values, pass label={leaf.name!r} or categories=[{leaf.name!r}]. For "
            "anything else, use jb.map_rows."
        )
    return leaf._replace(dtype=dtype)


def _checked_missing(leaf: Leaf, value: Any) -> Any:
    """Returns the value as the column holds it. `None` stands for an empty list, in lists."""
    if leaf.depth and isinstance(value, list | tuple) and not value:
        return None if leaf.kind == "numbers" else []
    if leaf.dtype is None or (leaf.depth and leaf.kind == "times"):
        if value is None or isinstance(value, bytes if leaf.kind == "bytes" else str):
            return value
    elif leaf.kind == "times":
        try:
            return np.array(value, leaf.dtype)[()]
        except (TypeError, ValueError):
            pass
    elif np.ndim(value) == 0 and is_numeric(np.asarray(value).dtype):
        cast, lost = checked_cast(np.asarray(value), leaf.dtype)
        if lost is None:
            return cast[()]
    wider = f", or another type with dtypes={{{leaf.name!r}: 'float32'}}" * (leaf.kind == "numbers")
    raise ValueError(
        f"missing gives {value!r:.80} for {leaf.name!r}, which holds {leaf.contents}. Give a value "
        f"that it can hold{wider}."
    )
