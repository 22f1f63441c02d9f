"""Chooses the source rows in each batch of an epoch."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxbatch.permutation import Use, fold, make_key
from jaxbatch.plan.block_shuffle import BlockOrder, BlockShuffle
from jaxbatch.plan.buckets import Bucketed, BucketedInLanes, BucketedInOrder
from jaxbatch.plan.grouping import Grouping, InOrderOnBudget, Unbucketed
from jaxbatch.plan.orders import Members, Order, Sequential, Shuffle
from jaxbatch.plan.packing import PackedRows, Packing
from jaxbatch.plan.sampling import (
    Balanced,
    ClassBatchOrder,
    Groups,
    Weighted,
    WeightedOrder,
    class_weights,
)
from jaxbatch.plan.shapes import Shapes, differ_in_rows
from jaxbatch.plan.slots import Held, Slots, Steps, held_slots
from jaxbatch.plan.timeline import BaseSchedule, Epoch
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.runs import Runs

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

    def lanes(self, shapes: Shapes) -> int:
        """Returns the number of lanes, which is 1 for any order but a `BlockShuffle`."""
        return self.order.lanes_for(shapes.shapes) if isinstance(self.order, BlockShuffle) else 1


class Schedule(BaseSchedule):
    """Maps each position in a batch to a source row: shuffle first, then apply drops and repeats.

    There are three stages. The `Grouping` gives each slot a draw, which is a position in the
    epoch's order. The `Order` gives that draw a member, which is one of the rows that the epoch
    keeps. `Members` gives that member its row in the source.

    Args:
        members: Makes the epoch's `Members`.

    Attributes:
        name: The order's name, as a saved state holds it.
    """

    def __init__(
        self,
        source: Description,
        shapes: Shapes,
        ordering: Ordering,
        members: Callable[..., Members] = Members,
    ) -> None:
        self._shapes, self._seed, dropped = shapes, ordering.seed, shapes.dropped()
        self.dropped = 0 if dropped is None else int(dropped.sum())
        edges = ordering.order.edges(source) if isinstance(ordering.order, BlockShuffle) else None
        self.members = members(source, shapes, edges)
        order = _make_order(ordering, source, shapes, self.members)
        self.name, self.most_rows = order.name, shapes.shapes[0].rows
        self.lanes = ordering.lanes(shapes)
        self.order, self.grouping = _make_grouping(order, self.members, shapes, ordering)
        self.segments, self.batch_size = self.grouping.segments, self.grouping.batch_size
        if not self.steps(0):
            raise no_batch_error(self.most_rows, self.grouping.size or order.size, shapes)

    def steps(self, skip: int) -> int:
        return self.grouping.steps(skip)

    def candidates(self, epoch: Epoch, steps: range, row: int) -> Iterable[range] | None:
        if (
            type(self.grouping) is not Unbucketed
            or self.order.repeats
            or not self.members.is_source
        ):
            return None
        place = (self.order.position_of(epoch.number, row) - epoch.skip) // self.most_rows
        return [range(epoch.start + place, epoch.start + place + 1)]

    def plan(self, epoch: Epoch, steps: range, held: Held) -> Steps:
        number, start, _, skip, _ = epoch
        batches = self.grouping.batches_at(number, np.arange(len(steps)) + (steps.start - start))
        shapes = [
            self._shapes.shapes[s] for s in self.grouping.shapes_of(number, batches, skip).tolist()
        ]
        at, places, edges = held_slots((shape.rows for shape in shapes), held)
        draws = self.grouping.draws_in(number, batches, at, places, skip).reshape(-1)
        starts = self.members.starts
        slots = Slots.empty(len(at), self.grouping.segments, starts is not None)
        real = slice(None) if draws.min() >= 0 else np.flatnonzero(draws >= 0)
        members = self.order.rows(number, draws[real])
        slots.rows.reshape(-1)[real] = rows = self.members.rows(number, members)
        if slots.starts is not None and starts is not None:
            slots.starts.reshape(-1)[real] = starts[members]
        # Repeats of a row get keys of their own, or they would all be augmented alike.
        examples = draws[real] if self.order.repeats else members if self.members.repeats else rows
        keys = slots.keys.reshape(-1, 2)
        keys[real, 0], keys[real, 1] = fold(make_key(self._seed, Use.ROW_KEYS, number), examples)
        return Steps(steps.start, shapes, slots, edges)


def no_batch_error(batch_size: int, rows: int, shapes: Shapes) -> ValueError:
    """Returns the error for an epoch in which `drop_last` leaves no batch."""
    return ValueError(
        f"drop_last=True leaves no batch of {batch_size:,}, since the source has only {rows:,} "
        f"rows{' when packed' * shapes.packed}. Lower batch_size, or keep the last batch."
    )


def check_budget(shapes: Shapes, ordering: Ordering) -> None:
    """Raises if `drop_last` is used with batches that differ in their number of rows."""
    if ordering.drop_last and differ_in_rows(shapes.shapes):
        raise ValueError(
            "With a Budget, the last batch holds the longest rows, so drop_last would bias the "
            "data. Leave it out: that batch's filler is flagged in batch.valid."
        )


def _make_order(ordering: Ordering, source: Description, shapes: Shapes, members: Members) -> Order:
    """Returns the `Order` over an epoch's members that the loader's `order` argument asks for."""
    order, seed = ordering.order, ordering.seed
    if isinstance(order, BlockShuffle):
        edges = members.block_edges()
        window = order.window_for(edges, ordering.row_bytes)
        return BlockOrder(edges, window, seed, ordering.lanes(shapes))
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


def _make_grouping(
    order: Order, members: Members, shapes: Shapes, ordering: Ordering
) -> tuple[Order, Grouping]:
    """Returns the order that turns draws into members, and how the draws form batches."""
    sizes, (_, seed, drop_last, *_) = [shape.rows for shape in shapes.shapes], ordering
    unshuffled = Sequential(members.size)  # for a grouping that does the shuffling itself
    if shapes.packed:
        packing, rows = packed_rows(order, members, shapes, seed)
        shuffle = None if isinstance(order, Sequential) else seed
        return unshuffled, PackedRows(packing, rows, shuffle, sizes[0], drop_last)
    if len(sizes) == 1:
        return order, Unbucketed(order, None, sizes[0], drop_last)
    bucket_of, on_budget = shapes.bucket_of(members.lengths()), differ_in_rows(shapes.shapes)
    if on_budget and order.repeats:
        raise ValueError(
            "With a Budget, an order that draws rows by chance would give each epoch another "
            "number of steps. Use a fixed batch_size, or weight data sets with jb.mix."
        )
    check_budget(shapes, ordering)
    size = order.size - order.size % sizes[0] * drop_last
    match order:
        case Sequential() if on_budget:
            return order, InOrderOnBudget(bucket_of, sizes)
        case Sequential() | ClassBatchOrder():
            return order, Unbucketed(order, bucket_of, sizes[0], drop_last)
        case Shuffle():
            return unshuffled, Bucketed(unshuffled, bucket_of, sizes, size, seed)
        case WeightedOrder():
            return order, Bucketed(order, bucket_of, sizes, size, seed)
        case BlockOrder(lanes=lanes) if lanes > 1:
            return order, BucketedInLanes(order, bucket_of, sizes, size, lanes)
        case BlockOrder():
            return order, BucketedInOrder(order, bucket_of, sizes, size, seed)
    raise ValueError(f"The order {order.name!r} cannot be bucketed. Use buckets=1.")


def packed_rows(order: Order, members: Members, shapes: Shapes, seed: int) -> tuple[Packing, Order]:
    """Packs the members, and returns the packing with an order like `order` for its rows."""
    (width,) = shapes.shapes[0].widths
    pack = functools.partial(Packing, members.lengths()[0], width, shapes.options.max_segments)
    rows: Order
    match order:
        case Sequential() | Shuffle():
            packing, in_order = pack(), isinstance(order, Sequential)
            rows = Sequential(packing.size) if in_order else Shuffle(packing.size, seed)
        case BlockOrder():
            # Neighbouring blocks are packed together, and their packed rows make one new block.
            joined = -(-_MIN_PACKED_TOGETHER * (len(order.edges) - 1) // order.size)
            joined = max(min(joined, order.window // order.lanes // 4), 1)
            packing = pack(np.append(order.edges[:-1:joined], order.size))
            rows = BlockOrder(packing.blocks.edges, order.window // joined, seed, order.lanes)
        case _:
            raise ValueError(
                "pack plans for every row once an epoch, so it cannot take a Balanced or Weighted "
                "order. To weight data sets, use jb.mix."
            )
    return packing, rows
