"""Chooses how many workers to use, and cuts planned steps into tasks for them."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import warn
from jaxbatch.limits import usable_cores
from jaxbatch.offsets import Numbers, grouped
from jaxbatch.plan.shapes import BatchShape
from jaxbatch.plan.slots import Steps
from jaxbatch.read.reader import Read
from jaxbatch.sources.core.description import Description
from jaxbatch.threads import Pool

MAX_WORKERS = 1024
_MAX_DEFAULT_WORKERS, _WAITING_WORKERS = 32, 8
_JUDGED_SECONDS = 0.25  # of a loop's waiting, after which the count of workers is looked at again
_IDLE_CORES, _BUSY_CORES = 0.4, 0.8  # in use meanwhile: in all, and for each of the usual workers

# Reading and waking a thread each have a fixed cost, which a task of several steps shares. The
# limits keep such a task small in memory, and quick to deliver or abandon.
_MAX_TASK_STEPS, _MAX_TASK_BYTES, _MAX_TASK_SECONDS = 128, 2**24, 0.1
_MAX_BYTES_AHEAD = 2**29
# A slow step is shared out into tasks of about this long, or shorter ones if the loop is waiting.
_SHARE_SECONDS, _URGENT_SHARE_SECONDS = 0.04, 0.002
_GOLDEN = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio


class Workers:
    """How many tasks run at once.

    The default goes by what the source's reads wait for. Files on a network disk look like any
    others, so it also rises while a loop waits for reads that leave the process idle.

    Args:
        prefetch, workers, processes: The loader's arguments.

    Attributes:
        count: The number now.
        own_rows: Whether each row must go to one process. Each would otherwise have to cache every
            row, in its share of the memory.
    """

    def __init__(self, source: Description, prefetch: int, workers: Any, processes: bool) -> None:
        self.count = self._usual = _count_workers(source, prefetch, workers, processes)
        self.own_rows = processes and source.caches_rows and self.count > 1
        # A remote source already asks for many ranges at once.
        is_fixed = processes or source.serial or source.bottleneck == "latency" or not prefetch
        self._adapts = workers is None and not is_fixed
        self._waits, self._waited, self._cpu = 0, 0.0, 0.0

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Wraps a wait for a read."""
        began, cpu = time.perf_counter(), time.process_time()
        yield
        self._waits += 1
        self._waited += time.perf_counter() - began
        self._cpu += time.process_time() - cpu
        if self._adapts and self._waits > 1 and self._waited >= _JUDGED_SECONDS:
            if (cores := self._cpu / self._waited) < _IDLE_CORES:
                self.count = min(int(self.count / max(cores, 0.01)), _MAX_DEFAULT_WORKERS)
            elif cores > _BUSY_CORES * self._usual:  # as once the files are in the page cache
                self.count = max(self.count // 2, self._usual)
            self._waits, self._waited, self._cpu = 0, 0.0, 0.0


class Part(NamedTuple):
    """Some slots of a step, and the number of the process that must read them, if one must."""

    places: slice | Numbers
    process: int | None = None


class Task(NamedTuple):
    """The steps of one read. It has `parts` if it is one step that several workers share."""

    steps: Steps
    parts: list[Part]


class TaskCutter:
    """Makes tasks that are small and quick, going by how long the latest read took.

    Args:
        slot_bytes: The memory that reading one slot of each shape takes.
    """

    def __init__(
        self, source: Description, slot_bytes: Mapping[BatchShape, float], workers: Workers
    ) -> None:
        self._slot_bytes, self._workers = slot_bytes, workers
        self._most_slot_bytes = max(slot_bytes.values())  # for a shape from before a remix
        # A read has its fixed cost once for each of a mixture's sources.
        sources = len(source.shares.sources) if source.shares else 1
        self._most_steps = 1 if workers.own_rows else _MAX_TASK_STEPS * sources
        self._slot_seconds = math.inf

    def tasks(
        self,
        plans: Iterator[Steps],
        pool: Pool | None,
        urgent: Callable[[], bool],
        limit: Callable[[], int],
    ) -> Iterator[Task]:
        """Yields tasks in order, none of which reaches the step that `limit` gives.

        With a `pool`, it works ahead: a task may hold several steps, and a worker plans the next.
        """
        plan, most = next(plans, None), 1  # `most` grows, so that the first batch comes soon
        while plan is not None:
            at, following = 0, None
            while at < len(plan.shapes):
                count = self._count_steps(plan, at, min(most, limit() - plan.first - at))
                steps = plan.part(at, at + count)
                yield Task(steps, self._parts(steps, urgent()) if count == 1 else [])
                at += count
                if pool is not None:
                    most = min(4 * count, self._most_steps)
                    following = following or pool.submit(next, plans, None)
            plan = pool.result(following) if pool and following else next(plans, None)

    def timed(self, read: Read) -> Read:
        """Notes how long a slot took, and returns the read."""
        if slots := sum(len(batch.bookkeeping) for batch in read.batches):
            self._slot_seconds = max(read.seconds, 1e-6) / slots
        return read

    @property
    def _task_bytes(self) -> int:
        return min(_MAX_TASK_BYTES, _MAX_BYTES_AHEAD // (2 * self._workers.count))

    def _count_steps(self, plan: Steps, at: int, most: int) -> int:
        """Returns how many steps from place `at` on make a task."""
        workers, most_bytes = self._workers.count, self._task_bytes
        most = min(most, -(-(len(plan.shapes) - at) // workers))  # which spreads the last steps too
        most_slots = _MAX_TASK_SECONDS / min(workers, 2) / self._slot_seconds
        size, edges = 0.0, plan.edges
        for step in range(at, at + most) if most > 1 else ():
            slot_bytes = self._slot_bytes.get(plan.shapes[step], self._most_slot_bytes)
            size += (edges[step + 1] - edges[step]) * slot_bytes
            if size > most_bytes or edges[step + 1] - edges[at] > most_slots:
                return max(step - at, 1)
        return most

    def _parts(self, step: Steps, urgent: bool) -> list[Part]:
        """Shares a step out if it is slow or large, or if each row has its own process."""
        workers = self._workers.count
        if self._workers.own_rows:
            hashes = step.slots.rows[:, 0].astype(np.uint32) * _GOLDEN  # even for any stride
            owners = hashes.astype(np.int64) * workers >> 32
            return [Part(places, process) for process, places in grouped(owners)]
        slots, seconds = step.edges[-1], _URGENT_SHARE_SECONDS if urgent else _SHARE_SECONDS
        by_size = math.ceil(slots * self._slot_bytes.get(step.shapes[0], 0) / self._task_bytes)
        count = int(min(max(slots * self._slot_seconds / seconds, by_size), workers, slots))
        cuts = [slots * at // count for at in range(count + 1)] if count > 1 else []
        return [Part(slice(*ends)) for ends in itertools.pairwise(cuts)]


def _count_workers(source: Description, prefetch: int, workers: Any, processes: bool) -> int:
    """Checks `workers`, or chooses it from what the source's reads wait for."""
    cores = min(usable_cores(), _MAX_DEFAULT_WORKERS)
    if workers is None:
        if processes:
            return cores
        useful = {"memory": 1, "cpu": cores, "latency": max(cores, _WAITING_WORKERS)}
        return useful[source.bottleneck] if prefetch else 1
    count = arguments.integer("workers", workers, 1, MAX_WORKERS)
    if count > 1 and source.serial and not processes:
        warn(
            f"workers={count} has no effect, since this {source.kind} is not known to be "
            "thread-safe and is read one call at a time. If it is, give it thread_safe=True. If "
            "not, pass processes=True."
        )
        return 1
    return count
