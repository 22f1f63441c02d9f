"""Joins a table's columns into one `float32` field, block by block, so a read is one gather."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from jaxbatch import arguments
from jaxbatch.casting import checked_cast
from jaxbatch.columns.blocks import BlockColumn
from jaxbatch.columns.column import ComputedColumn
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.errors import SourceError
from jaxbatch.formats.tables.arrow_columns import is_wanted
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.tables.fields import Field
from jaxbatch.sources.tables.layout import Layout, TableBlocks
from jaxbatch.sources.tables.numbers import NumberIndex, decode, fixed_shape, pinned

FLOAT32 = np.dtype(np.float32)
# Blocks that are being stacked may take this many bytes, or one part in this many of the budget.
_LEAST_ROOM, _ROOM_SHARE = 2**26, 4
_MOST_PASSES = 4


class Member(NamedTuple):
    """A stacked field, and how many values each of its rows has."""

    field: Field
    width: int


def checked_stack(given: Any) -> dict[str, list[str]]:
    """Checks the argument, which has a list of columns for each new field."""
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f'stack must be a dict, such as {{"x": ["age", "height"]}}, but it is {given!r:.80}.'
        )
    return {
        str(name): [*map(str, arguments.distinct(f"stack[{name!r}]", members))]
        for name, members in (given or {}).items()
    }


def with_members_hidden(
    fields: Mapping[str, Field],
    stacks: Mapping[str, Sequence[str]],
    kept: Sequence[str],
    label: str | None,
) -> dict[str, Field]:
    """Marks the members that are not `kept` as fields, and refuses a stack whose name is taken."""
    hidden = {name for members in stacks.values() for name in members if not is_wanted(name, kept)}
    taken = (fields.keys() - hidden) | (set() if label is None else {label, "label"})
    for name in stacks.keys() & taken:
        raise ValueError(
            f"stack makes a field {name!r}, but the table has one already. Choose another name."
        )
    return {n: dataclasses.replace(own, hidden=n in hidden) for n, own in fields.items()}


def member_of(stack: str, field: Field, index: NumberIndex | None) -> Member:
    """Refuses a field that does not have equally many numbers in every row."""
    name, leaf = field.name, field.leaf
    shape = fixed_shape(field, index) if leaf.kind == "numbers" and index is not None else None
    if shape is not None:
        return Member(field, math.prod(shape))
    holds, remedy = leaf.contents, "Leave it out of stack, and make numbers of it with jb.map_rows"
    if all(own.kind == "nulls" for own in field.leaves):
        holds, remedy = "only nulls", f"Fill them, as in missing={{{name!r}: 0}}"
    elif leaf.kind == "numbers":
        holds = "lists that may differ in length"
        remedy = "Leave it out of stack to have it as a variable-length field"
    elif leaf.kind == "text":
        remedy = f"To number its values, add it to categories, as in categories=[{name!r}]"
    raise ValueError(f"stack[{stack!r}] names {name!r}, which holds {holds}. {remedy}.")


class StackBlocks(TableBlocks):
    """The blocks of a stack, which are made from the files without caching any member."""

    def __init__(self, layout: Layout, members: Sequence[Member]) -> None:
        form = digest([[field.key, width] for field, width in members])
        super().__init__(layout, members[0].field, f"table stack {form}", None)
        edges = Offsets([member.width for member in members]).edges.tolist()
        self._members = [*zip(members, map(slice, edges, edges[1:]), strict=False)]
        self._width = edges[-1]
        self._room = max(_LEAST_ROOM, layout.cache.budget.size // _ROOM_SHARE)
        largest = int(layout.group_rows.max()) * self._width * FLOAT32.itemsize
        self.threads = min(self.threads, self._room // max(largest, 1) or 1)

    def column(self) -> PinnedColumn:
        """Returns the stacked rows."""
        layout, shape = self._layout, (self._layout.rows.total, self._width)
        if layout.is_loaded:
            return pinned(layout, ComputedColumn(shape, FLOAT32, self._take))
        return pinned(layout, BlockColumn(shape, FLOAT32, layout.blocks.counts, self))

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        """Reads one member after another, since each open reader holds megabytes.

        A group that is too large to hold is made in a few passes, each from its start.
        """
        layout, blocks = self._layout, np.array(self.in_group(group))
        size = int(layout.group_rows[group]) * self._width * FLOAT32.itemsize
        passes = min(size // self._room + 1, _MOST_PASSES, len(blocks))
        with layout.fetched([member.field for member, _ in self._members], group):
            for some in np.array_split(blocks, passes):
                # Filling lines and turning them once is quicker than writing columns in strides.
                counts = layout.blocks.counts
                lines = {b: np.empty((self._width, counts[b]), FLOAT32) for b in some.tolist()}
                for member, place in self._members:
                    for block, rows, array, _ in layout.pieces(member.field, group):
                        if block > some[-1]:
                            break
                        if block in lines:
                            lines[block][place] = self._values(member, rows, array).T
                for block in some.tolist():
                    yield block, lines.pop(block).T.copy()

    def _take(self, rows: Numbers) -> Float32[np.ndarray, "n width"]:
        lines = np.empty((self._width, len(rows)), FLOAT32)
        for member, place in self._members:
            for at, array in self._layout.take(member.field, rows):
                lines[place, at] = self._values(member, rows[at], array).T
        return lines.T.copy()

    def _values(self, member: Member, rows: Numbers, array: Any) -> Float32[np.ndarray, "n own"]:
        """Returns one member's part of these rows."""
        field, width = member
        given, index = decode(self._layout, field, rows, array, measure=False)
        if field.leaf.depth and not (present := index.lengths >= 0).all():  # null lists
            whole = np.full((len(rows), width), field.missing or 0, given.dtype)
            whole[present], given = given.reshape(present.sum(), width), whole
        values, lost = checked_cast(given.reshape(len(rows), width), FLOAT32)
        if lost is not None:  # Masking would hide the whole block.
            row = self._layout.row_name(int(rows[lost.any(axis=1).argmax()]))
            raise SourceError(
                f"Column {field.name!r} holds {given.flat[lost.argmax()]} in {row}, which does not "
                "fit the float32 of a stack. Rescale it, or leave it out."
            )
        return values
