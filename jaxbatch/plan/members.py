"""Says which of a source's rows an epoch holds, and how often."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from jaxbatch.errors import DataError
from jaxbatch.offsets import Offsets, part_of
from jaxbatch.sources.description import Description, Shares
from jaxbatch.sources.lengths import Lengths
from jaxbatch.sources.protocol import Rows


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


class Members:
    """The rows of an epoch, numbered from 0. An order arranges these numbers.

    They are the source's own, unless rows that are too long are left out or a mixture repeats some.

    Args:
        dropped: The rows to leave out, if any.
        lengths: The source's lengths on each axis, if they are known.
        counts: For a mixture whose repeats take turns, how many rows to draw from each source.
        edges: The first row of each stored block and then the size, if the order goes by blocks.

    Attributes:
        quotas: What is drawn from each source.
        is_source: Whether each member is the row of its own number.
        repeats: Whether a row number can come twice in an epoch.
    """

    def __init__(
        self,
        source: Description,
        dropped: Bool[np.ndarray, " rows"] | None,
        lengths: Sequence[Lengths] | None,
        counts: tuple[int, ...] | None,
        edges: Rows | None,
    ) -> None:
        whole = Shares((0, source.size), (source.size,), {})
        firsts, sizes, _ = source.shares if counts and source.shares else whole
        self.quotas, self._lengths, self._edges = [], lengths, edges
        drawn = []
        for part, (span, count) in enumerate(zip(sizes, counts or sizes, strict=True)):
            first, laid_out = firsts[part], (firsts[part + 1] - firsts[part]) // span
            kept = None if dropped is None else np.flatnonzero(~dropped[first : first + span])
            if count and (size := span if kept is None else len(kept)):
                drawn.append(Quota(first, span, laid_out, kept, size, count))
        # After dropping rows, the epoch is again the smallest with these shares and every row.
        scale = max((Fraction(quota.size, quota.draws) for quota in drawn), default=1)
        for quota in drawn:
            quota = quota if dropped is None else quota._replace(draws=round(quota.draws * scale))
            self.quotas.append(quota._replace(ranked=self._ranked(quota)))
        if not self.quotas:
            raise DataError('Every row is too long, so too_long="drop" leaves none. Allow more.')
        self._offsets = Offsets([quota.draws for quota in self.quotas])
        self.size = self._offsets.total
        self.repeats = any(quota.draws > quota.laid_out * quota.size for quota in self.quotas)
        self.is_source = self.size == source.size and dropped is None and not self.repeats

    def rows(self, epoch: int, members: Rows) -> Rows:
        """Returns each member's row in this epoch."""
        if self.is_source:
            return members
        rows = np.empty_like(members)
        for part, places, draws in self._offsets.group(members):
            rows[places] = self.quotas[part].rows(epoch, draws)
        return rows

    def lengths(self) -> Sequence[Lengths]:
        """Returns the room that each member needs on each axis, in any epoch."""
        assert self._lengths is not None
        if self.is_source:
            return self._lengths
        return [np.concatenate([_room(s, own) for s in self.quotas]) for own in self._lengths]

    def block_edges(self) -> Int64[np.ndarray, " blocks+1"]:
        """Returns the first member of each stored block, and then the size."""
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
    places = np.arange(quota.size)
    rounds = np.tile(lengths[quota.row_at(places)], quota.draws // quota.size)
    if not quota.extra:
        return rounds
    ranked, marks = lengths[quota.row_in_turn(places)], quota.marks(np.arange(quota.extra))
    up_to_next = np.maximum(np.maximum.reduceat(ranked, marks), ranked[np.append(marks[1:], -1)])
    return np.concatenate([rounds, up_to_next])
