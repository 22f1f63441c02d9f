"""Maps each position in an epoch to a source row: shuffle first, then skip the dropped rows.

The rows that an epoch keeps, or the pieces that it splits them into, are its members, numbered from
0. An `Order` gives each position a member, and `Members` gives each member its row in the source.
"""

import abc
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int32, Int64

from jaxbatch.errors import DataError
from jaxbatch.offsets import expand
from jaxbatch.permutation import MAX_SIZE, Use, make_key, permute, unpermute
from jaxbatch.plan.shapes import Shapes
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.lengths import Lengths
from jaxbatch.sources.core.protocol import Rows

ALL_TOO_LONG = 'Every row is too long, so too_long="drop" leaves none. Allow more.'


class Order(abc.ABC):
    """Gives each position in an epoch a member, for one source and one seed.

    Attributes:
        name: Identifies the order in a saved state.
        size: The number of positions in an epoch.
        repeats: Whether a member can come twice in an epoch.
    """

    name: str
    size: int
    repeats = False

    @abc.abstractmethod
    def rows(self, epoch: int, positions: Rows) -> Rows:
        """Returns the member at each position."""

    def position_of(self, epoch: int, member: int) -> int:
        """Returns a member's position. Only an order without repeats has this."""
        raise NotImplementedError

    def all_rows(self, epoch: int, table: np.ndarray) -> np.ndarray:
        """Returns `table[member]` for every position of an epoch, computed in small pieces."""
        pieces = np.array_split(np.arange(self.size), self.size // 2**15 + 1)
        return np.concatenate([table[self.rows(epoch, piece)] for piece in pieces])


class Sequential(Order):
    """Keeps the source's own order."""

    name = "sequential"

    def __init__(self, size: int) -> None:
        self.size = size

    def rows(self, epoch: int, positions: Rows) -> Rows:
        return positions

    def position_of(self, epoch: int, member: int) -> int:
        return member


class Shuffle(Order):
    """Shuffles all members, with another permutation each epoch."""

    name = "shuffle"

    def __init__(self, size: int, seed: int) -> None:
        self.size, self._seed = size, seed

    def rows(self, epoch: int, positions: Rows) -> Rows:
        return permute(positions, self.size, make_key(self._seed, Use.ORDER, epoch))

    def position_of(self, epoch: int, member: int) -> int:
        return unpermute(member, self.size, make_key(self._seed, Use.ORDER, epoch))


class Members:
    """Numbers the rows that an epoch keeps from 0, and maps those numbers back to source rows.

    The two numbers are equal, unless rows that are too long are dropped or split.

    Args:
        edges: The first row of each stored block and then the size, if the order goes by blocks.

    Attributes:
        span: The number of rows in the source.
        kept: Each member's row, if some are left out or split.
        starts: Where in its row each member begins, if some are split.
        is_source: Whether each member is the row of its own number.
        repeats: Whether a row number can come twice in an epoch.
    """

    def __init__(self, source: Description, shapes: Shapes, edges: Rows | None) -> None:
        self._lengths, self._edges = shapes.lengths and [*map(np.asarray, shapes.lengths)], edges
        self._widest, dropped = shapes.shapes[-1].widths, shapes.dropped()
        self.kept = None if dropped is None else np.flatnonzero(~dropped)
        self.starts: Int32[np.ndarray, " members"] | None = None
        if (pieces := shapes.pieces()) is not None:
            counts = np.asarray(pieces, np.int64)
            if counts.sum() > MAX_SIZE:
                raise ValueError(
                    f'too_long="split" would make {counts.sum():,} pieces of one source, and the '
                    f"limit is {MAX_SIZE:,}. Allow a larger width, or mix parts of the source."
                )
            self.kept = np.arange(source.size).repeat(counts)
            self.starts = (expand(0 * counts, counts) * self._widest[0]).astype(np.int32)
        self.span = source.size
        self.size = source.size if self.kept is None else len(self.kept)
        self.is_source, self.repeats = self.kept is None, False
        if not self.size:
            raise DataError(ALL_TOO_LONG)

    def rows(self, epoch: int, members: Rows) -> Rows:
        """Returns each member's row in this epoch."""
        return members if self.kept is None else self.kept[members]

    def of_row(self, row: int) -> range:
        """Returns the members that a row has."""
        ends = [row, row + 1]
        return range(*(ends if self.kept is None else self.kept.searchsorted(ends).tolist()))

    def lengths(self) -> Sequence[Lengths]:
        """Returns each member's length on each axis: the most that it has in any epoch."""
        assert self._lengths is not None
        if self.starts is not None:
            return [np.minimum(self._lengths[0][self.kept] - self.starts, self._widest[0])]
        return self._lengths if self.kept is None else [own[self.kept] for own in self._lengths]

    def block_edges(self) -> Int64[np.ndarray, " blocks+1"]:
        """Returns the first member of each stored block, and then the size."""
        assert self._edges is not None
        return np.unique(self._edges if self.kept is None else self.kept.searchsorted(self._edges))
