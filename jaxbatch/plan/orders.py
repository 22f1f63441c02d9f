"""Orders say which of an epoch's members stands at each position."""

import abc

import numpy as np

from jaxbatch.permutation import Use, make_key, permute, unpermute
from jaxbatch.sources.core.protocol import Rows


class Order(abc.ABC):
    """An order, bound to a source and a seed.

    Attributes:
        name: As a saved state holds it.
        size: The positions in an epoch.
        repeats: Whether a member can come twice in an epoch.
    """

    name: str
    size: int
    repeats = False

    @abc.abstractmethod
    def rows(self, epoch: int, positions: Rows) -> Rows:
        """Returns the member at each position."""

    def position_of(self, epoch: int, member: int) -> int:
        """Undoes `rows`, for an order without repeats."""
        raise NotImplementedError

    def all_rows(self, epoch: int, table: np.ndarray) -> np.ndarray:
        """Returns `table`'s entry for each position of an epoch, working in pieces."""
        pieces = np.array_split(np.arange(self.size), self.size // 2**15 + 1)
        return np.concatenate([table[self.rows(epoch, piece)] for piece in pieces])


class Sequential(Order):
    """The source's own order."""

    name = "sequential"

    def __init__(self, size: int) -> None:
        self.size = size

    def rows(self, epoch: int, positions: Rows) -> Rows:
        return positions

    def position_of(self, epoch: int, member: int) -> int:
        return member


class Shuffle(Order):
    """Another permutation each epoch."""

    name = "shuffle"

    def __init__(self, size: int, seed: int) -> None:
        self.size, self._seed = size, seed

    def rows(self, epoch: int, positions: Rows) -> Rows:
        return permute(positions, self.size, make_key(self._seed, Use.ORDER, epoch))

    def position_of(self, epoch: int, member: int) -> int:
        return unpermute(member, self.size, make_key(self._seed, Use.ORDER, epoch))
