"""The result of planning: the source rows and random keys of some steps' batches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int32, UInt8, UInt32

from jaxbatch.offsets import Offsets, part_of
from jaxbatch.permutation import fold
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.sources.core.protocol import Rows

Held = Callable[[int], Rows]  # takes the rows of a batch, and gives the slots that this host holds


class Slots(NamedTuple):
    """Rows of batches, called slots. Each holds one source row, or several if it is packed.

    Attributes:
        rows: The source's rows, with -1 for none.
        keys: Each source row's random key. A slot's own key is that of its first row.
        starts: If long rows are split, where in its row each piece begins.
    """

    rows: Int32[np.ndarray, "slots segments"]
    keys: UInt32[np.ndarray, "slots segments 2"]
    starts: Int32[np.ndarray, "slots segments"] | None = None

    @classmethod
    def empty(cls, count: int, segments: int, split: bool = False) -> Self:
        """Returns `count` slots of filler, which have `starts` if rows are `split`."""
        rows, keys = np.full((count, segments), -1, np.int32), np.zeros((count, segments, 2), "u4")
        return cls(rows, keys, np.zeros_like(rows) if split else None)

    @classmethod
    def joined(cls, parts: Iterable["Slots"]) -> Self:
        """Returns one part's slots after another's."""
        return cls(*(np.concatenate(own) for own in zip(*parts, strict=True) if own[0] is not None))

    def own_keys(self) -> UInt32[np.ndarray, "slots 2"]:
        """Returns each slot's key. The pieces of a row are read with one, but each gets its own."""
        keys = self.keys[:, 0]
        if self.starts is None:
            return keys
        starts = self.starts[:, 0] * (self.rows.max(axis=1) >= 0)
        return np.where(starts[:, None] > 0, np.stack(fold(tuple(keys.T), starts), axis=1), keys)

    def without(self, lost: Bool[np.ndarray, "slots ..."]) -> Self:
        """Empties these slots or segments. A slot that is left with no row loses its key too."""
        rows = np.where(lost.reshape(len(lost), -1), -1, self.rows)
        return self._replace(rows=rows, keys=self.keys * (rows.max(axis=1) >= 0)[:, None, None])

    def take(self, places: Any) -> Self:
        """Returns the slots that a slice or an array chooses."""
        starts = None if self.starts is None else self.starts[places]
        if isinstance(places, slice):
            return type(self)(self.rows[places], self.keys[places], starts)
        return type(self)(self.rows.take(places, axis=0), self.keys.take(places, axis=0), starts)

    def buckets(self, shapes: Shapes) -> UInt8[np.ndarray, " slots"]:
        """Returns the narrowest shape that each slot's one row or piece fits in."""
        rows = self.rows[:, 0]
        lengths = [own[rows.clip(0)] for own in shapes.lengths or ()]
        if self.starts is not None:
            lengths = [own - self.starts[:, 0] for own in lengths]
        return shapes.bucket_of(lengths) * (rows >= 0)


class Steps(NamedTuple):
    """The plan of consecutive steps, or of part of one. A worker takes it as one task.

    Attributes:
        first: The number of the first step.
        shapes: Each step's shape.
        slots: The slots that this host holds, step after step.
        edges: Where each step's slots begin, and then their count.
    """

    first: int
    shapes: list[BatchShape]
    slots: Slots
    edges: list[int]

    def part(self, start: int, stop: int) -> "Steps":
        """Returns the steps from `start` up to `stop`, counted from this plan's first."""
        edges = self.edges[start : stop + 1]
        slots = self.slots.take(slice(edges[0], edges[-1]))
        return Steps(
            self.first + start, self.shapes[start:stop], slots, [e - edges[0] for e in edges]
        )

    def with_row(self, row: int) -> list[int]:
        """Returns the numbers of the steps that hold a source row."""
        slots = np.flatnonzero((self.slots.rows == row).any(axis=1))
        return [self.first + at for at in part_of(np.array(self.edges), slots).tolist()]


def in_lanes(held: Held, lanes: int) -> Held:
    """Renumbers the held slots, so that each equal part of a batch takes every `lanes`-th draw.

    >>> in_lanes(np.arange, 2)(6).tolist()
    [0, 2, 4, 1, 3, 5]
    """

    def places(rows: int) -> Rows:
        lane, along = np.divmod(held(rows), rows // lanes)
        return along * lanes + lane

    return held if lanes == 1 else functools.cache(places)


def across_microbatches(held: Held, lanes: int, count: int | None) -> Held:
    """Renumbers the held slots, so that each of `count` microbatches has a part from every lane.

    A host's part of each microbatch then comes from the same lanes.

    >>> across_microbatches(np.arange, 2, 2)(8).tolist()
    [0, 1, 4, 5, 2, 3, 6, 7]
    """
    if lanes == 1 or count is None:
        return held

    def places(rows: int) -> Rows:
        if rows % (lanes * count):
            raise ValueError(
                f"lanes={lanes} fills equal parts of each of {count} microbatches, so the batch's "
                f"{rows:,} rows must be a multiple of {lanes * count}. Change one of the three."
            )
        return np.arange(rows).reshape(lanes, count, -1).swapaxes(0, 1).reshape(-1)[held(rows)]

    return functools.cache(places)


def held_slots(rows: Iterable[int], held: Held) -> tuple[Rows, Rows, list[int]]:
    """Lists the slots that this host holds of batches with these numbers of `rows`.

    Returns:
        Each slot's batch, its place in that batch, and where each batch's slots begin.
    """
    own = [held(count) for count in rows]
    counts = [len(slots) for slots in own]
    return np.arange(len(own)).repeat(counts), np.concatenate(own), Offsets(counts).edges.tolist()
