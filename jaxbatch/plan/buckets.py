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

# A stretch has this many steps for each bucket, and this many rows in each lane, or more. With
# fewer, more rows would move up to a wider bucket.
STEPS_PER_BUCKET, _MIN_LANE_ROWS = 16, 2048
TIMES = 2**31  # a draw's time in its stretch is below this
_KEPT_STRETCHES = 4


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


class BucketedInLanes(Grouping):
    """Buckets each lane's draws by themselves, a stretch of steps at a time.

    Every lane is sorted from wide to narrow, and a batch takes the same places from all of them.
    The batches come in the order of their draws, so a lane's rows stay close to their window.
    """

    def __init__(
        self,
        order: Order,
        bucket_of: UInt8[np.ndarray, " members"],
        batch_sizes: Sequence[int],
        size: int,
        lanes: int,
    ) -> None:
        self._order, self._bucket_of, self._rows = order, bucket_of, batch_sizes[0]
        self.size, self._lanes, self._steps = size, lanes, -(-size // self._rows)
        least = max(STEPS_PER_BUCKET * len(batch_sizes), _MIN_LANE_ROWS * lanes // self._rows)
        count = max(self._steps // least, 1)
        self._stretches = Offsets(np.diff(np.arange(count + 1) * self._steps // count))
        self._recent: dict[tuple[int, int], tuple[Rows, Rows]] = {}

    def steps(self, skip: int) -> int:
        return self._steps

    def shapes_of(self, epoch: int, batches: Rows, skip: int) -> Rows:
        shapes = np.empty_like(batches)
        for stretch, places, within in self._stretches.group(batches):
            shapes[places] = self._stretch(epoch, stretch)[1][within]
        return shapes

    def draws_in(self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int) -> Rows:
        draws = np.empty_like(slots)
        for stretch, places, within in self._stretches.group(batches[at]):
            draws[places] = self._stretch(epoch, stretch)[0][within, slots[places]]
        return draws

    def _stretch(self, epoch: int, number: int) -> tuple[Rows, Rows]:
        """Returns the draws and the shape of each step in a stretch, and keeps the latest few."""
        if (found := self._recent.get((epoch, number))) is not None:
            return found
        start, stop = (self._stretches.edges[number : number + 2] * self._rows).tolist()
        times = np.arange(min(stop, self.size) - start)
        buckets = self._bucket_of[self._order.rows(epoch, start + times)]
        order = widest_first(buckets, times, times % self._lanes)
        shapes = np.maximum.reduceat(buckets[order], times[:: self._rows])
        filler = np.full(-len(order) % self._rows, -1)
        draws = np.append(start + order, filler).reshape(-1, self._rows)
        queue = np.lexsort((draws.sum(axis=1), draws[:, -1] < 0))  # filler comes last
        found = draws[queue], shapes[queue]
        self._recent = dict([*self._recent.items(), ((epoch, number), found)][-_KEPT_STRETCHES:])
        return found


def widest_first(buckets: np.ndarray, times: Rows, lanes: Rows | None = None) -> Rows:
    """Returns the order that sorts draws from wide to narrow, and by time within a bucket.

    Args:
        lanes: Each draw's lane. Every lane is then sorted by itself, and they come in turn. None
            may have fewer draws than a later one, or two more.
    """
    # Every other bucket runs backwards, so that the batch in which two meet spans little time.
    ranks = np.cumsum(np.bincount(buckets, minlength=1) > 0)[buckets]
    order = np.argsort(np.where(ranks % 2, -times, times) - 4 * TIMES * ranks, kind="stable")
    if lanes is not None:
        count = int(lanes.max()) + 1
        turns = np.argsort(np.arange(len(order)) % count, kind="stable")
        order[turns] = order[np.argsort(lanes[order], kind="stable")]
    return order


def _sort_by_bucket(
    buckets: UInt8[np.ndarray, " draws"],
) -> tuple[Int32[np.ndarray, " draws"], Int64[np.ndarray, " buckets+1"]]:
    """Returns the draws in order of bucket, and where each bucket up to the last in use begins."""
    return np.argsort(buckets, kind="stable").astype(np.int32), Offsets(np.bincount(buckets)).edges
