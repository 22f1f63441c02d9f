"""Says which of a source's rows an epoch holds."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int64

from jaxbatch.errors import DataError
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.lengths import Lengths
from jaxbatch.sources.core.protocol import Rows

ALL_TOO_LONG = 'Every row is too long, so too_long="drop" leaves none. Allow more.'


class Members:
    """The rows of an epoch, numbered from 0. An order arranges these numbers.

    They are the source's own, unless rows that are too long are left out.

    Args:
        dropped: The rows to leave out, if any.
        lengths: The source's lengths on each axis, if they are known.
        edges: The first row of each stored block and then the size, if the order goes by blocks.

    Attributes:
        span: The source's rows.
        kept: Each member's row, if some are left out.
        is_source: Whether each member is the row of its own number.
        repeats: Whether a row number can come twice in an epoch.
    """

    def __init__(
        self,
        source: Description,
        dropped: Bool[np.ndarray, " rows"] | None,
        lengths: Sequence[Lengths] | None,
        edges: Rows | None,
    ) -> None:
        self._lengths, self._edges = lengths and [*map(np.asarray, lengths)], edges
        self.kept = None if dropped is None else np.flatnonzero(~dropped)
        self.span = source.size
        self.size = source.size if self.kept is None else len(self.kept)
        self.is_source, self.repeats = self.kept is None, False
        if not self.size:
            raise DataError(ALL_TOO_LONG)

    def rows(self, epoch: int, members: Rows) -> Rows:
        """Returns each member's row in this epoch."""
        return members if self.kept is None else self.kept[members]

    def lengths(self) -> Sequence[Lengths]:
        """Returns the room that each member needs on each axis, in any epoch."""
        assert self._lengths is not None
        return self._lengths if self.kept is None else [own[self.kept] for own in self._lengths]

    def block_edges(self) -> Int64[np.ndarray, " blocks+1"]:
        """Returns the first member of each stored block, and then the size."""
        assert self._edges is not None
        return np.unique(self._edges if self.kept is None else self.kept.searchsorted(self._edges))
