"""Groups an epoch's draws into batches of similar length."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64, UInt8

from jaxbatch.permutation import Use, fold, make_key, permute
from jaxbatch.plan.orders import Order
from jaxbatch.sources.protocol import Rows

_CHUNK = 2**16


class _Pools(NamedTuple):
    """An epoch's draws in order of bucket. A pool is a bucket with the leftovers from below.

    Pool `k` has the places from `starts[k]` up to `bounds[k + 1]`, and is shuffled. Its whole
    batches end at `starts[k + 1]`, and its places past that belong to the next pool too.
    """

    members: Int32[np.ndarray, " draws"]
    bounds: Int64[np.ndarray, " buckets+1"]
    starts: Int64[np.ndarray, " buckets"]
    skips: Int64[np.ndarray, " dropped"]  # the places before which `members` has a dropped draw


class Bucketed:
    """Shuffles each bucket, cuts it into batches and shuffles those, one position at a time.

    Args:
        order: Gives each draw's row.
        bucket_of: The narrowest of `widths` that each row fits in.
        size: The draws to keep in an epoch. The others are dropped at random.
    """

    def __init__(
        self,
        order: Order,
        bucket_of: UInt8[np.ndarray, " rows"],
        widths: tuple[int, ...],
        size: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._order, self._bucket_of, self._widths = order, bucket_of, np.array(widths)
        self.size, self._batch_size, self._seed = size, batch_size, seed
        self._sorted = None if order.repeats else _sort(bucket_of)
        self._latest: tuple[int, _Pools] | None = None

    def deal(self, epoch: int, steps: Rows, positions: Rows) -> tuple[Rows, list[int]]:
        """Returns the draw at each position, and the width of each of the consecutive steps."""
        pools, firsts = self._pools(epoch), self._first_places(epoch, steps)
        step_pools = np.searchsorted(pools.starts, firsts, "right") - 1
        at, slots = np.divmod(positions - steps[0] * self._batch_size, self._batch_size)
        places, pool = firsts[at] + slots, step_pools[at]
        pending, sizes = np.arange(len(places)), pools.bounds[1:] - pools.starts
        keys = fold(make_key(self._seed, Use.POOLS, epoch), np.arange(len(sizes)))
        while pending.size:
            starts = pools.starts[pool]
            places[pending] = starts + permute(places[pending] - starts, sizes, keys, pool)
            left_over = places[pending] < pools.bounds[pool]
            pending, pool = pending[left_over], pool[left_over] - 1
        draws = pools.members[places + np.searchsorted(pools.skips, places, "right")]
        return draws.astype(np.int64), self._widths[step_pools].tolist()

    def _first_places(self, epoch: int, steps: Rows) -> Rows:
        """Shuffles the whole batches. One with filler stays last."""
        whole, batches = self.size // self._batch_size, steps.copy()
        key = make_key(self._seed, Use.STEPS, epoch)
        batches[steps < whole] = permute(steps[steps < whole], max(whole, 1), key)
        return batches * self._batch_size

    def _pools(self, epoch: int) -> _Pools:
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest[0] != epoch:
            self._latest = latest = epoch, self._make_pools(epoch)
        return latest[1]

    def _make_pools(self, epoch: int) -> _Pools:
        total = len(self._bucket_of)
        if self._sorted is None:
            chunks = (np.arange(at, min(at + _CHUNK, total)) for at in range(0, total, _CHUNK))
            drawn = [self._bucket_of[self._order.rows(epoch, chunk)] for chunk in chunks]
        members, bounds = self._sorted or _sort(np.concatenate(drawn))
        count = total - self.size
        dropped = np.sort(permute(np.arange(count), total, make_key(self._seed, Use.DROP, epoch)))
        # As if all the dropped draws lay below, so that every epoch has the same shapes.
        starts = np.maximum(bounds[:-1] - count, 0) // self._batch_size * self._batch_size
        bounds = bounds - np.searchsorted(dropped, bounds)
        return _Pools(members, bounds, starts, dropped - np.arange(count))


def _sort(
    buckets: UInt8[np.ndarray, " draws"],
) -> tuple[Int32[np.ndarray, " draws"], Int64[np.ndarray, " buckets+1"]]:
    """Returns the draws in order of bucket, and where each bucket up to the last in use begins."""
    members = np.argsort(buckets, kind="stable").astype(np.int32)
    return members, np.concatenate([[0], np.cumsum(np.bincount(buckets))])
