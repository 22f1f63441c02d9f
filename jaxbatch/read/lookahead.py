"""Fetches the blocks of coming steps before they are read, and lets go of those that are done.

It knows nothing of the order. It plans this host's steps ahead of the readers, asks the source what
their rows need, and loads that in the order of first use. It runs ahead by as much as is in use,
which under a `BlockShuffle` is the next window, but never by more than the cache can hold. Readers
are kept to the steps whose blocks are there, or they would evict each other's.
"""

import collections
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator

import numpy as np

from jaxbatch.limits import usable_cores
from jaxbatch.offsets import part_of
from jaxbatch.plan.slots import Steps
from jaxbatch.plan.timeline import MAX_STEP
from jaxbatch.read.reader import Read
from jaxbatch.sources.core.description import Description, Load
from jaxbatch.storage.cache import Cache
from jaxbatch.threads import MAX_THREADS, Pool, check_cancelled, wait_for

# Small windows would leave a distant store idle. So it also runs ahead by as much as the loop has
# used so far, up to this.
_STREAM_BYTES = 2**26
_CACHE_SHARE = 0.9  # The rest is for footers, and for loads that are larger than was thought.
_MOST_DECODERS, _NAME = 8, "jaxbatch-fetch"
_MOST_ROWS = 2**21  # that are planned ahead


@dataclasses.dataclass(slots=True)
class _Need:
    """A load, with the first and last step that need it as far as they have been planned."""

    load: Load
    first: int
    last: int
    size: float = 0  # its bytes in the cache, which are an estimate until it is done
    is_done: bool = False


class Lookahead:
    """Serves one loop, which begins at step `start`. No batch depends on what it does.

    Args:
        processes: Whether the readers are other processes, which share only a cache's folder.
    """

    def __init__(
        self, source: Description, plans: Iterable[Steps], start: int, processes: bool
    ) -> None:
        self._source, self._plans, self._start, self._processes = source, plans, start, processes
        self._step = start  # all before it have been read
        self._frontier = start  # all before it have had their loads begun
        self._limit = start  # all before it have had them finished
        self._held: dict[tuple[Cache, Hashable], _Need] = {}
        # The rows so far of each load in the latest plan that too few rows need.
        self._too_few: dict[tuple[Cache, Hashable], np.ndarray] = {}
        self._running: collections.deque[_Need] = collections.deque()  # by first step
        self._bytes_a_weight: dict[Cache, float] = {}  # as in the latest load
        self._used = 0.0  # the bytes that have been let go
        self._changed = threading.Condition()
        self._fetchers = Pool(MAX_THREADS, _NAME)
        self._decoders = Pool(min(usable_cores(), _MOST_DECODERS), _NAME)

    def limit(self) -> int:
        """Returns the first step that must not be read yet."""
        return self._limit

    def beside(
        self, reads: Generator[Read, None, None], wait: Callable[[], bool]
    ) -> Generator[Read, None, None]:
        """Yields the loop's reads, which must keep to `limit`. `wait` is as for those."""
        # Each pool ends before those that it gives work to.
        with self._decoders, self._fetchers, Pool(1, _NAME) as driver, contextlib.closing(reads):
            driving, process = driver.submit(self._drive), os.getpid()
            while True:
                while self._limit <= self._step:
                    if os.getpid() != process:
                        driver.result(driving)  # which says that a fork has left the threads behind
                    if wait():
                        self._wait_until(lambda: self._limit > self._step)
                    else:
                        yield Read([], 0)
                if (read := next(reads, None)) is None:
                    return
                if read.batches:
                    with self._changing():
                        self._step = read.batches[-1].step + 1
                yield read

    def _drive(self) -> None:
        """Begins each load when its turn comes. After an error, the readers are on their own."""
        try:
            for plan in self._plans:
                self._begin_all(self._needs_of(plan))
                with self._changing():
                    self._frontier = stop = plan.first + len(plan.shapes)
                rows = min(_MOST_ROWS, self._source.size)
                soon = stop - len(plan.shapes) * rows / max(plan.slots.rows.size, 1)
                self._wait_until(lambda soon=soon: self._step >= soon)  # type: ignore[misc]
        finally:
            with self._changing():
                self._frontier = MAX_STEP + 1

    def _needs_of(self, plan: Steps) -> list[_Need]:
        assert self._source.loads is not None
        slots, segments = np.nonzero(plan.slots.rows >= 0)
        steps, rows = part_of(np.array(plan.edges), slots), plan.slots.rows[slots, segments]
        needs, earlier, self._too_few = [], self._too_few, {}
        for load, at in self._source.loads(rows.astype(np.int64)) if rows.size else ():
            if self._processes and not load.cache.has_folder:
                continue
            if load.least and (key := load[:2]) not in self._held:
                wanted = np.union1d(earlier.get(key, rows[:0]), rows[at])
                if len(wanted) < load.least:
                    self._too_few[key] = wanted
                    continue
            first, last = (plan.first + int(steps[place]) for place in (at.min(), at.max()))
            needs.append(_Need(load, first, last))
        return sorted(needs, key=lambda need: need.first)

    def _begin_all(self, needs: list[_Need]) -> None:
        cache, room, reach = None, 0.0, 0.0  # kept from load to load, since taking stock is slow
        for need in needs:
            check_cancelled()
            if (known := self._held.get(key := need.load[:2])) is not None:
                known.last = max(known.last, need.last)
                continue
            with self._changing():
                self._frontier = need.first
            rate = self._bytes_a_weight.get(need.load.cache, 0)
            need.size, is_due = need.load.weight * rate, need.first <= self._step
            if need.load.cache is not cache or not self._may_begin(need, room, reach, is_due):
                cache, (room, reach) = need.load.cache, self._wait_for_turn(need)
            self._held[key] = need
            if need.size <= room:  # or it would evict what this very step needs
                with self._changing():
                    self._running.append(need)
                self._fetchers.submit(self._run, need, need.load.run)
            room, reach = room - need.size, reach - need.size

    def _may_begin(self, need: _Need, room: float, reach: float, is_due: bool) -> bool:
        # The first batch has the network to itself, and shows how large a load is.
        is_next = self._limit > self._start and need.size > 0 and reach > 0
        return need.size <= room and (is_due or is_next)

    def _wait_for_turn(self, need: _Need) -> tuple[float, float]:
        """Waits until a load may begin or is due, and returns what `_take_stock` then says."""
        while True:
            seen = step, _ = self._step, self._limit
            need.size = need.load.weight * self._bytes_a_weight.get(need.load.cache, 0)
            room, reach = self._take_stock(need.load.cache, step)
            if need.first <= step or self._may_begin(need, room, reach, is_due=False):
                return room, reach
            self._wait_until(lambda seen=seen: (self._step, self._limit) != seen)  # type: ignore[misc]

    def _take_stock(self, cache: Cache, step: int) -> tuple[float, float]:
        """Lets go of what is done. Returns the cache's free bytes, and those it may run ahead."""
        room, in_use, ahead = cache.room * _CACHE_SHARE, 0.0, 0.0
        for key, need in list(self._held.items()):
            if need.last < step:
                del self._held[key]
                self._used += need.size
                with contextlib.suppress(Exception):
                    need.load.cache.retire(need.load.keys())
                continue
            room -= need.size * (need.load.cache.budget is cache.budget)
            in_use += need.size * (need.first <= step)
            ahead += need.size * (need.first > step)
        return room, max(in_use, min(self._used, _STREAM_BYTES)) - ahead

    def _run(self, need: _Need, stage: Callable[[], Callable[[], None] | None]) -> None:
        cache, _, weight, _, keys, _ = need.load
        # An error is left for the read that needs those rows, which meets it again.
        with contextlib.suppress(Exception):
            if (rest := stage()) is not None:
                with self._changed:
                    self._decoders.submit(self._run, need, rest)
                return
            if all(sizes := [*map(cache.size_of, keys())]):
                need.size = max(sum(sizes), 1)
                self._bytes_a_weight[cache] = need.size / weight
        with self._changing():
            need.is_done = True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            before = self._step, self._limit
            yield
            while self._running and self._running[0].is_done:
                self._running.popleft()
            self._limit = self._running[0].first if self._running else self._frontier
            if (self._step, self._limit) != before:
                self._changed.notify_all()

    def _wait_until(self, holds: Callable[[], bool]) -> None:
        with self._changed:
            wait_for(lambda timeout: self._changed.wait_for(holds, timeout))
