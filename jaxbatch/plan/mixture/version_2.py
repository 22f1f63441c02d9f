"""The order of a weighted mixture in a run whose state has format version 2.

An epoch shuffles all of its draws together, repeats included. This is part of that format, so it
may never change.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch.offsets import Offsets, part_of
from jaxbatch.plan.orders import Members
from jaxbatch.plan.schedule import Ordering, Schedule
from jaxbatch.plan.shapes import Shapes
from jaxbatch.plan.timeline import Timeline
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.lengths import Lengths
from jaxbatch.sources.core.protocol import Rows


def timeline(source: Description, shapes: Shapes, ordering: Ordering) -> Timeline:
    """Returns the steps of a run over a mixture. Each change of weights begins a new shuffle."""
    assert source.shares is not None
    each = {s: functools.partial(RepeatedMembers, own) for s, own in source.shares.counts.items()}
    members: Any = each or {0: Members}
    return Timeline({s: Schedule(source, shapes, ordering, own) for s, own in members.items()})


class Quota(NamedTuple):
    """What an epoch draws from one source: whole rounds of its rows, and then some extra ones.

    Attributes:
        first: The row at which the source's rows begin.
        span: How many it has.
        laid_out: How many whole rounds of them have row numbers of their own.
        kept: Which of them may be drawn, counted from `first`, unless all may.
        size: How many that is.
        draws: How many an epoch takes.
        ranked: The kept rows' places in the order that they take turns in, if not their own.
    """

    first: int
    span: int
    laid_out: int
    kept: Rows | None
    size: int
    draws: int
    ranked: Rows | None = None

    @property
    def extra(self) -> int:
        """The draws after the whole rounds."""
        return self.draws % self.size

    def row_at(self, places: Rows) -> Rows:
        """Returns the row at each place among the kept ones."""
        return self.first + (places if self.kept is None else self.kept[places])

    def row_in_turn(self, ranks: Rows) -> Rows:
        """Returns the row at each place in the order that they take turns in."""
        return self.row_at(ranks if self.ranked is None else self.ranked[ranks])

    def marks(self, extras: Rows) -> Rows:
        """Spaces the extra draws evenly over the rows."""
        return extras * self.size // max(self.extra, 1)

    def rows(self, epoch: int, draws: Rows) -> Rows:
        """Returns the row of each draw.

        With 5 rows and 2 extra draws, the marks are at 0 and 2, and move down by one each epoch:

        >>> quota = Quota(first=0, span=5, laid_out=1, kept=None, size=5, draws=7)
        >>> [quota.rows(epoch, np.array([5, 6])).tolist() for epoch in range(5)]
        [[0, 2], [1, 4], [0, 3], [2, 4], [1, 3]]
        """
        rounds, places = np.divmod(draws, self.size)
        rows = self.row_at(places) + np.where(rounds < self.laid_out, rounds, 0) * self.span
        # The marks move by one row each epoch, so all rows take turns. Each extra draw takes the
        # mark that has come to lie nearest its own, and so always gets a row of about one length.
        moved, is_extra = epoch % self.size, rounds == self.draws // self.size
        nearest = (places[is_extra] + -(-moved * self.extra // self.size)) % max(self.extra, 1)
        rows[is_extra] = self.row_in_turn((self.marks(nearest) - moved) % self.size)
        return rows


class RepeatedMembers(Members):
    """Members that repeat rows: an epoch's draws from each source, source after source.

    Args:
        counts: How many rows to draw from each source, if none were dropped.

    Attributes:
        quotas: What is drawn from each source.
    """

    def __init__(
        self, counts: tuple[int, ...], source: Description, shapes: Shapes, edges: Rows | None
    ) -> None:
        assert source.shares is not None
        firsts, sizes = source.shares.firsts, [len(own) for own in source.shares.sources]
        if edges is not None:  # no block spans two sources
            edges = np.unique([*edges, *firsts, *np.add(firsts[:-1], sizes).clip(max=source.size)])
        super().__init__(source, shapes, edges)
        dropped, drawn, self.quotas = shapes.dropped(), [], []
        for part, (span, count) in enumerate(zip(sizes, counts, strict=True)):
            first, laid_out = firsts[part], (firsts[part + 1] - firsts[part]) // span
            kept = None if dropped is None else np.flatnonzero(~dropped[first : first + span])
            if count and (size := span if kept is None else len(kept)):
                drawn.append(Quota(first, span, laid_out, kept, size, count))
        # After dropping rows, the epoch is again the smallest with these shares and every row.
        scale = max(Fraction(quota.size, quota.draws) for quota in drawn)
        for quota in drawn:
            quota = quota if dropped is None else quota._replace(draws=round(quota.draws * scale))
            self.quotas.append(quota._replace(ranked=self._ranked(quota)))
        self._offsets = Offsets([quota.draws for quota in self.quotas])
        self.size = self._offsets.total
        self.repeats = any(quota.draws > quota.laid_out * quota.size for quota in self.quotas)
        self.is_source = self.size == source.size and dropped is None and not self.repeats

    def rows(self, epoch: int, members: Rows) -> Rows:
        if self.is_source:
            return members
        rows = np.empty_like(members)
        for part, places, draws in self._offsets.group(members):
            rows[places] = self.quotas[part].rows(epoch, draws)
        return rows

    def lengths(self) -> Sequence[Lengths]:
        assert self._lengths is not None
        if self.is_source:
            return self._lengths
        return [np.concatenate([_room(s, own) for s in self.quotas]) for own in self._lengths]

    def block_edges(self) -> Int64[np.ndarray, " blocks+1"]:
        assert self._edges is not None
        blocks = []
        for quota in self.quotas:
            own = np.unique(np.clip(self._edges - quota.first, 0, quota.span))
            own = own if quota.kept is None else np.searchsorted(quota.kept, own)
            blocks += [np.diff(own)] * (quota.draws // quota.size)
            blocks.append(np.diff(own * quota.extra // quota.size))
        return np.unique(Offsets(np.concatenate(blocks)).edges)

    def _ranked(self, quota: Quota) -> Rows | None:
        """Sorts the rows by length, within each block if there are blocks."""
        if self._lengths is None or not quota.extra:
            return None
        rows = quota.row_at(np.arange(quota.size))
        keys = [np.sum([own[rows] for own in self._lengths], axis=0, dtype=np.int64)]
        return np.lexsort(keys if self._edges is None else [*keys, part_of(self._edges, rows)])


def _room(quota: Quota, lengths: Lengths) -> Lengths:
    """Returns the greatest length that each of a source's draws has in any epoch."""
    places = np.arange(quota.size)
    rounds = np.tile(lengths[quota.row_at(places)], quota.draws // quota.size)
    if not quota.extra:
        return rounds
    ranked, marks = lengths[quota.row_in_turn(places)], quota.marks(np.arange(quota.extra))
    up_to_next = np.maximum(np.maximum.reduceat(ranked, marks), ranked[np.append(marks[1:], -1)])
    return np.concatenate([rounds, up_to_next])
