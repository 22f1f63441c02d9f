"""Says which rows make up each step of an epoch."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxbatch.offsets import Offsets
from jaxbatch.permutation import Use, fold, make_key
from jaxbatch.plan.block_shuffle import BlockOrder, BlockShuffle
from jaxbatch.plan.buckets import Bucketed, Queued
from jaxbatch.plan.grouping import Grouping, InOrderOnBudget, Unbucketed
from jaxbatch.plan.members import Members
from jaxbatch.plan.orders import Order, Sequential, Shuffle
from jaxbatch.plan.packing import Packed, Packing
from jaxbatch.plan.sampling import (
    Balanced,
    ClassBatchOrder,
    Groups,
    Weighted,
    WeightedOrder,
    class_weights,
)
from jaxbatch.plan.shapes import Shapes
from jaxbatch.plan.slots import Slots, Steps
from jaxbatch.sources.description import Description
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Rows
from jaxbatch.sources.runs import Runs

OrderArgument = str | Balanced | Weighted | BlockShuffle

_MIN_PACKED_TOGETHER = 2048  # sequences. Fewer would leave more padding


class Ordering(NamedTuple):
    """The loader's arguments that decide the order, with what they need to know of the source.

    Attributes:
        runs: Every row's value of a `Balanced` order's key.
        row_bytes: The size of an average row, for a `BlockShuffle`.
    """

    order: OrderArgument
    seed: int
    drop_last: bool
    runs: Runs | None = None
    row_bytes: float = 0


class Schedule:
    """A slot holds a draw, the order turns that into a member, and the member stands for a row.

    Args:
        counts: How many rows to draw from each source of a mixture whose repeats take turns.

    Attributes:
        name: The order's, as a saved state holds it.
        dropped: How many rows are left out for being too long.
    """

    def __init__(
        self,
        source: Description,
        shapes: Shapes,
        ordering: Ordering,
        counts: tuple[int, ...] | None = None,
    ) -> None:
        self._shapes, self._seed = shapes, ordering.seed
        too_long = (
            shapes.too_long() if shapes.lengths and shapes.options.too_long == "drop" else None
        )
        self.dropped = 0 if too_long is None else int(too_long.sum())
        edges = ordering.order.edges(source) if isinstance(ordering.order, BlockShuffle) else None
        dropped = too_long if self.dropped else None
        self.members = Members(source, dropped, shapes.lengths, counts, edges)
        order = _bind(ordering, source, shapes, self.members)
        self.name = order.name
        self.order, self.grouping = _compose(order, self.members, shapes, ordering)
        if not self.grouping.steps(0):
            raise ValueError(
                f"drop_last=True leaves no batch of {shapes.shapes[0].rows:,}, since the source "
                f"has only {self.grouping.size or order.size:,} rows"
                f"{' when packed' * shapes.packed}. Lower batch_size, or keep the last batch."
            )

    def plan(
        self, first: int, epoch: int, steps: Rows, skip: int, held: Mapping[int, Rows]
    ) -> Steps:
        """Plans consecutive `steps` of an epoch, the first of which has the number `first`.

        Args:
            skip: The slots that were used before this epoch's step 0, at another batch size.
            held: The slots that this host holds, by the rows of a batch.
        """
        batches = self.grouping.batches_at(epoch, steps)
        shapes = [
            self._shapes.shapes[s] for s in self.grouping.shapes_of(epoch, batches, skip).tolist()
        ]
        own = [held[shape.rows] for shape in shapes]
        counts = [len(slots) for slots in own]
        at = np.arange(len(steps)).repeat(counts)
        draws = self.grouping.draws_in(epoch, batches, at, np.concatenate(own), skip).reshape(-1)
        slots = Slots.empty(len(at), self.grouping.segments)
        real = slice(None) if draws.min() >= 0 else np.flatnonzero(draws >= 0)
        members = self.order.rows(epoch, draws[real])
        slots.rows.reshape(-1)[real] = rows = self.members.rows(epoch, members)
        # Repeats of a row get keys of their own, or they would all be augmented alike.
        examples = draws[real] if self.order.repeats else members if self.members.repeats else rows
        keys = slots.keys.reshape(-1, 2)
        keys[real, 0], keys[real, 1] = fold(make_key(self._seed, Use.ROW_KEYS, epoch), examples)
        return Steps(first, shapes, slots, Offsets(counts).edges.tolist())


def _bind(ordering: Ordering, source: Description, shapes: Shapes, members: Members) -> Order:
    """Binds the loader's `order` argument to an epoch's members."""
    order, seed = ordering.order, ordering.seed
    if isinstance(order, BlockShuffle):
        edges = members.block_edges()
        window = order.window_for(edges, ordering.row_bytes)
        name = f"windows of {window} blocks ({digest([edges])[:16]})"
        return BlockOrder(edges, window, seed, name)
    if isinstance(order, str) and order in ("shuffle", "sequential"):
        return Shuffle(members.size, seed) if order == "shuffle" else Sequential(members.size)
    if isinstance(order, Weighted):
        weights, numbers = order.of_rows(source.size), np.arange(members.size)
        groups = Groups(Runs(numbers, np.ones_like(numbers)))
        return WeightedOrder("weighted", groups, weights[members.rows(0, numbers)], seed)
    if not isinstance(order, Balanced) or (runs := ordering.runs) is None:
        raise ValueError(
            f"Unknown order {order!r}. Use 'shuffle', 'sequential', or a jb.Balanced, jb.Weighted "
            "or jb.BlockShuffle."
        )
    classes = [] if source.classes is None or order.key != "label" else list(source.classes)
    whole = groups = Groups(runs)
    if not members.is_source:
        values = runs.at(members.rows(0, np.arange(members.size)))
        groups = Groups(Runs(values, np.ones(members.size, np.int64)))
    if order.per_class is not None:
        sizes = {shape.rows for shape in shapes.shapes}
        return ClassBatchOrder(order, groups, sizes.pop() if len(sizes) == 1 else sizes, seed)
    weights = class_weights(order, whole.values, classes)
    kept = np.searchsorted(whole.values, groups.values)
    return WeightedOrder(f"balanced by {order.key}", groups, weights[kept], seed)


def _compose(
    order: Order, members: Members, shapes: Shapes, ordering: Ordering
) -> tuple[Order, Grouping]:
    """Returns the order that turns draws into members, and how the draws form batches."""
    sizes, (_, seed, drop_last, *_) = [shape.rows for shape in shapes.shapes], ordering
    as_they_are = Sequential(members.size)  # for a grouping that does the shuffling itself
    if shapes.packed:
        return as_they_are, _packed(order, members, shapes, ordering)
    if len(sizes) == 1:
        return order, Unbucketed(order, None, sizes[0], drop_last)
    bucket_of, on_budget = shapes.bucket_of(members.lengths()), len(set(sizes)) > 1
    if on_budget and order.repeats:
        raise ValueError(
            "With a Budget, an order that draws rows by chance would give each epoch another "
            "number of steps. Use a fixed batch_size, or weight data sets with jb.mix."
        )
    if on_budget and drop_last:
        raise ValueError(
            "With a Budget, the last batch holds the longest rows, so drop_last would bias the "
            "data. Leave it out: that batch's filler is flagged in batch.valid."
        )
    size = order.size - order.size % sizes[0] * drop_last
    match order:
        case Sequential() if on_budget:
            return order, InOrderOnBudget(bucket_of, sizes)
        case Sequential() | ClassBatchOrder():
            return order, Unbucketed(order, bucket_of, sizes[0], drop_last)
        case Shuffle():
            return as_they_are, Bucketed(as_they_are, bucket_of, sizes, size, seed)
        case WeightedOrder():
            return order, Bucketed(order, bucket_of, sizes, size, seed)
        case BlockOrder():
            return order, Queued(order, bucket_of, sizes, size, seed)
    raise ValueError(f"The order {order.name!r} cannot be bucketed. Use buckets=1.")


def _packed(order: Order, members: Members, shapes: Shapes, ordering: Ordering) -> Packed:
    (batch_size, (width,)), seed = shapes.shapes[0], ordering.seed
    pack = functools.partial(Packing, members.lengths()[0], width, shapes.options.max_segments)
    rows: Order
    match order:
        case Sequential() | Shuffle():
            packing, in_order = pack(), isinstance(order, Sequential)
            rows = Sequential(packing.size) if in_order else Shuffle(packing.size, seed)
        case BlockOrder():
            # Neighbouring blocks are packed together, and their packed rows make one new block.
            joined = -(-_MIN_PACKED_TOGETHER * (len(order.edges) - 1) // order.size)
            joined = max(min(joined, order.window // 4), 1)
            packing = pack(np.append(order.edges[:-1:joined], order.size))
            rows = BlockOrder(packing.stretches.edges, order.window // joined, seed)
        case _:
            raise ValueError(
                "pack plans for every row once an epoch, so it cannot take a Balanced or Weighted "
                "order. To weight data sets, use jb.mix."
            )
    shuffle = None if isinstance(order, Sequential) else seed
    return Packed(packing, rows, shuffle, batch_size, ordering.drop_last)
