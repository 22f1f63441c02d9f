"""Groups an epoch's draws into batches. `buckets.py` and `packing.py` have other groupings."""

import abc
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64, UInt8

from jaxbatch.plan.orders import Order
from jaxbatch.sources.core.protocol import Rows


class Grouping(abc.ABC):
    """Gives each batch a shape, and each slot its draws. A draw is a position in an `Order`.

    Attributes:
        size: The slots that an epoch can fill.
        segments: The most draws in one slot.
        batch_size: Set if the batches are consecutive parts of an order that does not depend on
            their size. An epoch can then `skip` any number of slots at its start.
    """

    size: int
    segments = 1
    batch_size: int | None = None

    @abc.abstractmethod
    def steps(self, skip: int) -> int:
        """Returns the number of steps in an epoch whose first `skip` slots are left out."""

    def batches_at(self, epoch: int, steps: Rows) -> Rows:
        """Returns which of the epoch's batches comes at each step."""
        return steps

    @abc.abstractmethod
    def shapes_of(self, epoch: int, batches: Rows, skip: int) -> Rows:
        """Returns the index of each batch's shape among the loader's shapes."""

    @abc.abstractmethod
    def draws_in(
        self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int
    ) -> Int64[np.ndarray, "n ..."]:
        """Returns the draws in slot `slots[i]` of batch `batches[at[i]]`, with -1 for none."""


class Unbucketed(Grouping):
    """Batches draws in the order given. Each batch gets the narrowest shape that fits its rows.

    Args:
        bucket_of: The narrowest shape that each member fits in, if there are several.
    """

    batch_size: int

    def __init__(
        self,
        order: Order,
        bucket_of: UInt8[np.ndarray, " members"] | None,
        batch_size: int,
        drop_last: bool,
    ) -> None:
        self._order, self._bucket_of, self._drop_last = order, bucket_of, drop_last
        self.size, self.batch_size = order.size, batch_size

    def steps(self, skip: int) -> int:
        whole, rest = divmod(self.size - skip, self.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def shapes_of(self, epoch: int, batches: Rows, skip: int) -> Rows:
        if self._bucket_of is None:
            return np.zeros_like(batches)
        draws = skip + batches[:, None] * self.batch_size + np.arange(self.batch_size)
        members = self._order.rows(epoch, np.minimum(draws, self.size - 1).reshape(-1))
        return self._bucket_of[members].reshape(draws.shape).max(axis=1).astype(np.int64)

    def draws_in(self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int) -> Rows:
        draws = (skip + batches * self.batch_size)[at] + slots
        draws[draws >= self.size] = -1
        return draws


class InOrderOnBudget(Grouping):
    """Batches rows in the source's order, each time in the largest batch that they fit in."""

    def __init__(
        self, bucket_of: UInt8[np.ndarray, " members"], batch_sizes: Sequence[int]
    ) -> None:
        self.size, firsts, shapes = len(bucket_of), [0], []
        while (first := firsts[-1]) < self.size:
            needs = np.maximum.accumulate(bucket_of[first : first + batch_sizes[bucket_of[first]]])
            fits = (needs[:rows][-1] <= shape for shape, rows in enumerate(batch_sizes))
            shapes.append(next(s for s, fit in enumerate(fits) if fit and s >= needs[0]))
            firsts.append(first + batch_sizes[shapes[-1]])
        self._firsts, self._shapes = np.array(firsts), np.array(shapes)

    def steps(self, skip: int) -> int:
        return len(self._shapes)

    def shapes_of(self, epoch: int, batches: Rows, skip: int) -> Rows:
        return self._shapes[batches]

    def draws_in(self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int) -> Rows:
        draws = self._firsts[batches][at] + slots
        return np.where(draws < self.size, draws, -1)
