"""Groups an epoch's draws into batches of similar length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64, UInt8

from jaxbatch.offsets import Offsets, part_of
from jaxbatch.permutation import Shuffles, Use, fold, make_key, permute
from jaxbatch.plan.grouping import Grouping
from jaxbatch.plan.orders import Order, Sequential
from jaxbatch.sources.core.protocol import Rows


class _Pools(NamedTuple):
    """An epoch's draws, sorted by bucket. A pool is a bucket plus the narrower ones' leftovers.

    Pool `k` has the places from `starts[k]` up to `bounds[k + 1]`. Its whole batches end at
    `starts[k + 1]`, and its places past that belong to the next pool too.
    """

    epoch: int
    draws: Int32[np.ndarray, " draws"]
    bounds: Int64[np.ndarray, " buckets+1"]
    starts: Int64[np.ndarray, " buckets"]
    batches: Offsets  # how many each pool gives
    skips: Int64[np.ndarray, " dropped"]  # the places before which `draws` has a dropped one
    queue: Rows | None = None  # the batches in order, if they are not shuffled


class Bucketed(Grouping):
    """Shuffles each bucket, cuts it into batches, and shuffles the batches.

    The shuffles are computed for each position alone, so any step can be planned directly.

    Args:
        order: Gives each draw's member.
        bucket_of: The narrowest shape that each member fits in.
        batch_sizes: The rows of each shape.
        size: The draws to keep in an epoch. The others are dropped at random.
    """

    def __init__(
        self,
        order: Order,
        bucket_of: UInt8[np.ndarray, " members"],
        batch_sizes: Sequence[int],
        size: int,
        seed: int,
    ) -> None:
        self._order, self._bucket_of, self._batch_sizes = order, bucket_of, np.array(batch_sizes)
        self.size, self._seed = size, seed
        self._sorted = _sort_by_bucket(bucket_of) if isinstance(order, Sequential) else None
        self._latest: _Pools | None = None
        # The count of batches is the same for any draws, unless the shapes differ in their rows,
        # and then every epoch has the same draws.
        bounds = Offsets(np.bincount(bucket_of)).edges
        starts, batches = self._cut(bounds)
        self._steps = batches.total
        self._whole = self._steps - bool((size - starts[-1]) % self._batch_sizes[len(starts) - 1])

    def steps(self, skip: int) -> int:
        return self._steps

    def shapes_of(self, epoch: int, batches: Rows, skip: int) -> Rows:
        return self._pools(epoch).batches.locate(batches)[0]

    def draws_in(self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int) -> Rows:
        pools = self._pools(epoch)
        pool, batch = pools.batches.locate(batches)
        places = (pools.starts[pool] + batch * self._batch_sizes[pool])[at] + slots
        draws, real = np.full(len(places), -1), places < self.size
        places = self._shuffled(pools, places[real], pool[at][real])
        draws[real] = pools.draws[places + part_of(pools.skips, places) + 1]
        return draws

    def _shuffled(self, pools: _Pools, places: Rows, pool: Rows) -> Rows:
        """Shuffles places in their pools. A leftover is shuffled again in its earlier pool."""
        pending, sizes = np.arange(len(places)), pools.bounds[1:] - pools.starts
        keys = fold(make_key(self._seed, Use.POOLS, pools.epoch), np.arange(len(sizes)))
        shuffles = Shuffles(sizes, keys)
        while pending.size:
            starts = pools.starts[pool]
            places[pending] = starts + shuffles(places[pending] - starts, pool)
            left_over = places[pending] < pools.bounds[pool]
            pending, pool = pending[left_over], pool[left_over] - 1
        return places

    def batches_at(self, epoch: int, steps: Rows) -> Rows:
        """Shuffles the full batches. The batch with filler, if there is one, stays last."""
        batches, whole = steps.copy(), steps < self._whole
        key = make_key(self._seed, Use.STEPS, epoch)
        batches[whole] = permute(steps[whole], max(self._whole, 1), key)
        return batches

    def _pools(self, epoch: int) -> _Pools:
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest.epoch != epoch:
            self._latest = latest = self._make_pools(epoch)
        return latest

    def _make_pools(self, epoch: int) -> _Pools:
        draws, bounds = self._sorted or _sort_by_bucket(
            self._order.all_rows(epoch, self._bucket_of)
        )
        count, key = len(draws) - self.size, make_key(self._seed, Use.DROP, epoch)
        dropped = np.sort(permute(np.arange(count), len(draws), key))
        kept_bounds = bounds - np.searchsorted(dropped, bounds)
        return _Pools(epoch, draws, kept_bounds, *self._cut(bounds), dropped - np.arange(count))

    def _cut(self, bounds: Rows) -> tuple[Rows, Offsets]:
        """Returns where each pool begins, and how many batches it gives."""
        # As if all the dropped draws lay below, so that every epoch has the same shapes.
        ends = np.maximum(bounds[1:] - (bounds[-1] - self.size), 0).tolist()
        starts, counts = [0], []
        for end, rows in zip(ends[:-1], self._batch_sizes.tolist(), strict=False):
            counts.append((end - starts[-1]) // rows)
            starts.append(starts[-1] + counts[-1] * rows)
        counts.append(-((starts[-1] - self.size) // self._batch_sizes[len(counts)]))
        return np.array(starts), Offsets(counts)


class BucketedInOrder(Bucketed):
    """Buckets draws without shuffling them, and orders the batches by their middle draw.

    A batch's rows thus lie close together in that order, as `BlockShuffle` needs.
    """

    def _shuffled(self, pools: _Pools, places: Rows, pool: Rows) -> Rows:
        return places

    def batches_at(self, epoch: int, steps: Rows) -> Rows:
        queue = self._pools(epoch).queue
        assert queue is not None
        return queue[steps]

    def _make_pools(self, epoch: int) -> _Pools:
        pools = super()._make_pools(epoch)
        pool, batch = pools.batches.locate(np.arange(self._whole))
        middles = (
            pools.starts[pool] + batch * self._batch_sizes[pool] + self._batch_sizes[pool] // 2
        )
        queue = np.argsort(pools.draws[middles + part_of(pools.skips, middles) + 1], kind="stable")
        return pools._replace(queue=np.append(queue, self._whole))


def _sort_by_bucket(
    buckets: UInt8[np.ndarray, " draws"],
) -> tuple[Int32[np.ndarray, " draws"], Int64[np.ndarray, " buckets+1"]]:
    """Returns the draws in order of bucket, and where each bucket up to the last in use begins."""
    return np.argsort(buckets, kind="stable").astype(np.int32), Offsets(np.bincount(buckets)).edges
