"""Turns a mixture's weights into stages, for one loader's settings."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.plan.block_shuffle import BlockOrder, BlockShuffle
from jaxbatch.plan.members import Members
from jaxbatch.plan.mixture.queues import Queue, seed_of
from jaxbatch.plan.mixture.stretches import costs_of, round_cost
from jaxbatch.plan.orders import Order, Sequential, Shuffle
from jaxbatch.plan.schedule import Ordering, check_budget, no_batch
from jaxbatch.plan.shapes import Shapes
from jaxbatch.sources.description import Description

_MOST_POSITIONS = 2**62  # in an epoch
_PRECISION = 2**36  # the sum of rates that are not whole numbers


def takes_turns(source: Description, ordering: Ordering) -> bool:
    """Whether a source is a mixture whose sources each have a cursor under this order."""
    if source.shares is None:
        return False
    if isinstance(ordering.order, str) and ordering.order == "sequential":
        return any(shares.weights for shares in source.shares.mixtures())
    return isinstance(ordering.order, BlockShuffle) or ordering.order == "shuffle"


class Mixer:
    """A mixture's sources, as this loader cuts and drops their rows.

    Attributes:
        parts: The sources. The other attributes and arguments number them by their place here.
        members: The rows that are kept of each, if there are any.
        counts: The rows from each in an epoch, by the step from which that holds.
        dropped: How many rows are left out for being too long.
    """

    def __init__(self, source: Description, shapes: Shapes, ordering: Ordering) -> None:
        assert source.shares is not None
        self.shares, self.shapes, self.ordering = source.shares, shapes, ordering
        self.parts = list(source.shares.parts())
        self._queues: dict[tuple[int, int, int], Queue] = {}
        check_budget(shapes, ordering)
        mixtures = list(source.shares.mixtures())
        weighted, self.members, self.dropped = any(own.weights for own in mixtures), {}, 0
        for place, part in enumerate(self.parts):
            if part.first is None:
                continue
            own, description = self.shapes_of(place), part.source.description
            dropped, order = own.dropped(), ordering.order
            self.dropped += 0 if dropped is None else int(dropped.sum())
            if dropped is None or not dropped.all():
                edges = order.edges(description) if isinstance(order, BlockShuffle) else None
                self.members[place] = Members(description, dropped, own.lengths, edges)
            elif weighted or self.dropped == source.size:
                raise DataError(
                    f'Every row of source {part.place} is too long, so too_long="drop" leaves it '
                    "none for its share. Allow a larger width, or leave that source out."
                )
        by_tokens = any(own.tokens for own in mixtures)
        tokens = self._mean_tokens(source) if by_tokens else {}
        facts = [
            (self.members[place].size if place in self.members else 0, tokens.get(place))
            for place in range(len(self.parts))
        ]
        steps = sorted({0, *(step for own in mixtures for step in own.weights)})
        self.counts = {step: source.shares.draws(step, iter(facts)) for step in steps}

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
        return window if window < len(edges) - 1 else 0

    def queue(self, place: int, number: int, window: int) -> Queue:
        """Returns a source's queue, if it has this number in the run."""
        if (key := (place, number, window)) not in self._queues:
            members, first = self.members[place], self.parts[place].first
            seed = seed_of(self.ordering.seed, number)
            order: Order = Shuffle(members.size, seed)
            if window:
                order = BlockOrder(members.block_edges(), window, seed)
            elif self.ordering.order == "sequential":
                order = Sequential(members.size)
            assert first is not None
            self._queues[key] = Queue(first, members, self.shapes, order, seed)
        return self._queues[key]

    def rates(
        self, step: int, sources: Sequence[tuple[int, Queue] | None]
    ) -> tuple[tuple[int, ...], int]:
        """Returns a stage's `rates` and `size`, by the weights at a step.

        Args:
            sources: The place and the queue of each of the run's sources that is here.
        """
        counts = self.counts[max(first for first in self.counts if first <= step)]
        exact = [
            Fraction(counts[own[0]] * self._positions(*own), own[1].members.size) if own else 0
            for own in sources
        ]
        total = sum(exact)
        size = min(math.ceil(total), _MOST_POSITIONS)
        if self.ordering.drop_last and size < (rows := self.shapes.shapes[0].rows):
            raise no_batch(rows, size, self.shapes)
        scale = 1 if all(own.denominator == 1 for own in exact) else _PRECISION / Fraction(total)
        return tuple(math.ceil(own * scale) for own in exact), size

    def _positions(self, place: int, queue: Queue) -> int:
        """Returns the positions that one round of a source takes."""
        return queue.size if self._round_costs is None else self._round_costs[place]

    @functools.cached_property
    def _round_costs(self) -> dict[int, int] | None:
        if (costs := costs_of(self.shapes.shapes)[0])[-1] == 1:
            return None
        return {
            place: round_cost(self.shapes.bucket_of(members.lengths()), costs)
            for place, members in self.members.items()
        }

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
