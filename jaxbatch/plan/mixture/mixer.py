"""Turns a mixture's weights into each source's queue and rate, for one loader's settings."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.plan.block_shuffle import BlockOrder, BlockShuffle
from jaxbatch.plan.mixture.queues import Queue, seed_of
from jaxbatch.plan.orders import ALL_TOO_LONG, Members, Order, Sequential, Shuffle
from jaxbatch.plan.schedule import Ordering, check_budget, no_batch_error
from jaxbatch.plan.shapes import Shapes, differ_in_rows
from jaxbatch.sources.core.description import Description

_MAX_POSITIONS = 2**62  # in an epoch
_PRECISION = 2**36  # the sum of rates that are not whole numbers


def has_cursors(source: Description, ordering: Ordering) -> bool:
    """Whether a source is a mixture whose sources each have a cursor under this order."""
    if source.shares is None:
        return False
    if isinstance(ordering.order, str) and ordering.order == "sequential":
        return any(shares.weights for shares in source.shares.mixtures())
    return isinstance(ordering.order, BlockShuffle) or ordering.order == "shuffle"


class Mixer:
    """Applies a loader's shapes and order to a mixture's sources, and works out their shares.

    Attributes:
        parts: The sources. The other attributes and arguments number them by their place here.
        members: The rows that are kept of each, if there are any.
        lanes: Those of a `BlockShuffle`, or else 1.
        counts: The rows from each in an epoch, by the step from which that holds.
        dropped: How many rows are left out for being too long.
        starved: A source that has a weight, though none of its rows is kept.
    """

    def __init__(self, source: Description, shapes: Shapes, ordering: Ordering) -> None:
        assert source.shares is not None
        self.shares, self.shapes, self.ordering = source.shares, shapes, ordering
        self.parts = list(source.shares.parts())
        self._queues: dict[tuple[int, int, int], Queue] = {}
        check_budget(shapes, ordering)
        self.lanes = ordering.lanes(shapes)
        mixtures = list(source.shares.mixtures())
        weighted, self.members, self.dropped = any(own.weights for own in mixtures), {}, 0
        self.starved: int | None = None
        for place, part in enumerate(self.parts):
            if part.first is None:
                continue
            own = self.shapes_of(place)
            dropped = own.dropped()
            self.dropped += 0 if dropped is None else int(dropped.sum())
            if dropped is None or not dropped.all():
                self.members[place] = self._members(place, own)
            elif weighted:
                self.starved = part.outer
        if not self.members:
            raise DataError(ALL_TOO_LONG)
        by_tokens = any(own.tokens for own in mixtures)
        tokens = self._mean_tokens(source) if by_tokens else {}
        facts = [
            (self.members[place].size if place in self.members else 0, tokens.get(place))
            for place in range(len(self.parts))
        ]
        steps = sorted({0, *(step for own in mixtures for step in own.weights)})
        self.counts = {step: source.shares.draws(step, iter(facts)) for step in steps}
        if not all(map(any, self.counts.values())):
            self.check_shares()

    def check_shares(self) -> None:
        """Raises if a source has a weight, but all of its rows are dropped."""
        if self.starved is not None:
            raise DataError(
                f'Every row of source {self.starved} is too long, so too_long="drop" leaves it '
                "none for its share. Allow a larger width, or leave that source out."
            )

    def shapes_of(self, place: int) -> Shapes:
        """Returns the loader's shapes, with the lengths of one source's rows."""
        source, first, _ = self.parts[place]
        assert first is not None
        return self.shapes.of_rows(first, first + len(source))

    def window(self, place: int) -> int:
        """Returns a source's share of a `BlockShuffle`'s window, or 0 to shuffle all its rows."""
        if not isinstance(order := self.ordering.order, BlockShuffle) or place not in self.members:
            return 0
        edges = self.members[place].block_edges()
        share = max(Fraction(counts[place], sum(counts)) for counts in self.counts.values())
        window = max(round(order.window_for(edges, self.ordering.row_bytes) * share), 1)
        return window if window < len(edges) - 1 or self.lanes > 1 else 0

    def queue(self, place: int, number: int, window: int) -> Queue:
        """Returns the queue of the source at `place`, which has this `number` in the run."""
        if (key := (place, number, window)) not in self._queues:
            first = self.parts[place].first
            assert first is not None
            self._queues[key] = self._queue(first, self.members[place], number, window)
        return self._queues[key]

    def idle_queue(self, place: int, number: int, window: int) -> Queue | None:
        """Returns the queue that a source of weight 0 would have, if it states its lengths."""
        lengths = self.parts[place].source.description.lengths or {}
        if not all(names[0] in lengths for names in self.shapes.axes):
            return None
        own = tuple(lengths[names[0]] for names in self.shapes.axes)
        members = self._members(place, dataclasses.replace(self.shapes, lengths=own))
        return self._queue(0, members, number, window)

    def rates(
        self, step: int, sources: Sequence[tuple[int, Queue] | None]
    ) -> tuple[tuple[int, ...], int]:
        """Returns a stage's `rates` and `size`, by the weights at a step.

        Args:
            sources: The place and the queue of each of the run's sources that is here.
        """
        counts = self.counts[max(first for first in self.counts if first <= step)]
        exact = [
            Fraction(counts[own[0]] * self._positions(own[1]), own[1].members.size) if own else 0
            for own in sources
        ]
        total = sum(exact)
        size = min(math.ceil(total), _MAX_POSITIONS)
        if self.ordering.drop_last and size < (rows := self.shapes.shapes[0].rows):
            raise no_batch_error(rows, size, self.shapes)
        scale = 1 if all(own.denominator == 1 for own in exact) else _PRECISION / Fraction(total)
        return tuple(math.ceil(own * scale) for own in exact), size

    def _members(self, place: int, shapes: Shapes) -> Members:
        source, order = self.parts[place].source.description, self.ordering.order
        edges = order.edges(source) if isinstance(order, BlockShuffle) else None
        return Members(source, shapes, edges)

    def _queue(self, first: int, members: Members, number: int, window: int) -> Queue:
        seed = seed_of(self.ordering.seed, number)
        order: Order = Shuffle(members.size, seed)
        if window:
            order = BlockOrder(members.block_edges(), window, seed, self.lanes)
        elif self.ordering.order == "sequential":
            order = Sequential(members.size)
        return Queue(first, members, self.shapes, order, seed)

    def _positions(self, queue: Queue) -> int:
        """Returns the positions that one round of a source takes."""
        on_budget = differ_in_rows(self.shapes.shapes)
        return queue.cost_index(self.shapes).total if on_budget else queue.size

    def _mean_tokens(self, source: Description) -> dict[int, Fraction]:
        """Returns the tokens that batches get of each source's average row, if that is known."""
        totals, widths = {}, self.shapes.shapes[-1].widths
        for place, members in self.members.items():
            if self.shapes.lengths:
                cut = map(np.minimum, members.lengths(), widths)
                totals[place] = sum(int(own.sum(dtype=np.int64)) for own in cut)
                continue
            own = self.parts[place].source.description
            counts = [own.runs(field) for field in source.counted_by.values()]
            if not counts or None in counts:
                return {}
            totals[place] = sum(int(runs.values @ runs.counts) for runs in counts)
        return {at: Fraction(total, self.members[at].size) for at, total in totals.items()}
