"""Where a source stands in its endless series of shuffles.

A round is one shuffle of all of a source's units. A unit is a row or, with `pack`, a packed row of
that source's sequences. Draws are numbered through all the rounds, and turns within a stage.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxbatch.sources.core.protocol import Rows

ROUNDS = 2**32  # after which the shuffles repeat, so that a device can follow them


class Cursor(NamedTuple):
    """Where a source stands.

    Attributes:
        next: The first draw that no step has planned.
        pending: Earlier draws that still waited for a batch of their width. They come first.
        owed: How far it is behind its share, where a stretch was cut short, in 2**-20 batches.
    """

    next: int = 0
    pending: tuple[int, ...] = ()
    owed: int = 0

    def draw(self, turn: int) -> int:
        """Returns the draw that a turn takes."""
        return (
            self.pending[turn] if turn < len(self.pending) else self.next + turn - len(self.pending)
        )

    def draws(self, first: int, more: Rows) -> tuple[int, Rows]:
        """Returns the draws of the turns `first + more`, as a large number and offsets from it."""
        if first >= (count := len(self.pending)):
            return self.draw(first), more
        turns, behind = first + more, np.array([draw - self.next for draw in self.pending])
        return self.next, np.where(turns < count, behind.take(turns, mode="clip"), turns - count)

    def after(self, turns: int, waiting: Iterable[int] = ()) -> "Cursor":
        """Returns the cursor after some turns, of which those `waiting` are in no batch yet."""
        pending = (*map(self.draw, waiting), *self.pending[turns:])
        return Cursor(self.next + max(turns - len(self.pending), 0), pending)
