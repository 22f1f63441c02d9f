"""Cuts planned steps into tasks, keeps the workers busy, and hands out results in step order."""

import collections
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.errors import warn
from jaxbatch.limits import usable_cores
from jaxbatch.plan.shapes import BatchShape
from jaxbatch.plan.slots import Steps
from jaxbatch.plan.timeline import MAX_STEP
from jaxbatch.read.processes import Processes
from jaxbatch.read.reader import Read, Reader, SharedStep
from jaxbatch.sources.core.description import Description
from jaxbatch.threads import Pool, end_idle_threads

MAX_WORKERS = 1024
_MAX_DEFAULT_WORKERS, _WAITING_WORKERS = 32, 8

# Reading and waking a thread each have a fixed cost, which a task of several steps shares. The
# limits keep such a task small in memory, and quick to deliver or abandon.
_MAX_TASK_STEPS, _MAX_TASK_BYTES, _MAX_TASK_SECONDS = 128, 2**24, 0.1
_MAX_BYTES_AHEAD = 2**29
# A slow step is shared out into tasks of about this long, or shorter ones if the loop is waiting.
_SHARE_SECONDS, _URGENT_SHARE_SECONDS = 0.04, 0.002


class _Pending(NamedTuple):
    """A read that the workers have been given: one task, or the parts of a shared step."""

    tasks: list[Future[Read]]
    shared: SharedStep | None = None

    def done(self) -> bool:
        return all(task.done() for task in self.tasks)

    def result(self, pool: Pool) -> Read:
        reads = [pool.result(task) for task in self.tasks]
        return reads[0] if self.shared is None else self.shared.finish(reads)


class Prefetcher:
    """Runs a loader's reads.

    Each loop has a pool of its own, so that its threads end with it and a read that is stuck holds
    up no other loop. Worker processes serve all of the loops.

    Args:
        slot_bytes: The memory that reading one slot of each shape takes.
        prefetch, workers, processes: The loader's arguments.

    Attributes:
        workers: How many tasks run at once.
    """

    def __init__(
        self,
        reader: Reader,
        source: Description,
        slot_bytes: Mapping[BatchShape, float],
        prefetch: int,
        workers: int | None,
        processes: bool,
    ) -> None:
        self._reader, self._slot_bytes, self._prefetch = reader, slot_bytes, prefetch
        self._most_slot_bytes = max(slot_bytes.values())  # for a shape from before a remix
        self.workers = _count_workers(source, prefetch, workers, processes)
        self._processes = Processes(reader, self.workers) if processes else None
        self._tasks_ahead = 2 * self.workers if self.workers > 1 else 0
        self._task_bytes = min(_MAX_TASK_BYTES, _MAX_BYTES_AHEAD // (2 * self.workers))
        # A read has its fixed cost once for each of a mixture's sources.
        self._task_steps = _MAX_TASK_STEPS * (len(source.shares.sources) if source.shares else 1)
        self._slot_seconds = math.inf  # as the latest read took

    def reads(
        self,
        plans: Iterable[Steps],
        *,
        ahead: bool = True,
        wait: Callable[[], bool] = lambda: True,
        limit: Callable[[], int] = lambda: MAX_STEP,
    ) -> Generator[Read, None, None]:
        """Yields the planned steps in order.

        Args:
            ahead: Whether this is a loop, which reads steps before they are due. If not, its
                threads are left idle for the next call.
            wait: Says whether to wait for a read that is not done, or to yield an empty one.
            limit: Gives the first step that must not be read yet. It never falls, and it must be
                past the steps yielded so far whenever the next read is asked for.
        """
        depth, pool = self._prefetch * ahead, Pool(self.workers)
        pending: collections.deque[_Pending] = collections.deque()
        tasks = self._tasks(iter(plans), pool if depth else None, lambda: not pending, limit)
        upcoming = 0  # the step after those that have been submitted
        if self._processes is not None and self._processes.closed:
            self._processes = Processes(self._reader, self.workers)
        run = (self._processes or self._reader).read

        def submit(parts: list[Steps]) -> None:
            nonlocal upcoming
            upcoming = parts[0].first + len(parts[0].shapes)
            shared = SharedStep(sum(part.edges[-1] for part in parts)) if len(parts) > 1 else None
            pending.append(_Pending([], shared))  # first, so that Ctrl-C here cancels its tasks
            start = 0
            for part in parts:
                pending[-1].tasks.append(pool.submit(run, part, shared and shared.allocator(start)))
                start += part.edges[-1]

        def top_up() -> None:
            while depth and (
                len(pending) < depth or sum(len(read.tasks) for read in pending) < self._tasks_ahead
            ):
                if upcoming >= limit() or (parts := next(tasks, None)) is None:
                    return
                submit(parts)

        try:
            while True:
                if not pending:
                    if (parts := next(tasks, None)) is None:
                        return
                    if len(parts) == 1 and not depth and self._processes is None:
                        yield self._timed(run(parts[0]))
                        continue
                    submit(parts)
                    top_up()
                while not (wait() or pending[0].done()):
                    yield Read([], 0)
                read = self._timed(pending[0].result(pool))
                del pending[0]
                if read.error is None:
                    top_up()
                yield read
        finally:
            if ahead or pending:
                pool.close()
            else:
                pool.release()

    def close(self) -> None:
        """Ends any worker processes and idle threads. Later loops start new ones."""
        if self._processes is not None:
            self._processes.close()
        end_idle_threads()

    def _timed(self, read: Read) -> Read:
        """Notes how long a slot took, which decides how later steps are cut into tasks."""
        if slots := sum(len(batch.bookkeeping) for batch in read.batches):
            self._slot_seconds = max(read.seconds, 1e-6) / slots
        return read

    def _tasks(
        self,
        plans: Iterator[Steps],
        pool: Pool | None,
        urgent: Callable[[], bool],
        limit: Callable[[], int],
    ) -> Iterator[list[Steps]]:
        """Yields the tasks of each read: one with one or more steps, or the parts of one step.

        With a `pool`, it works ahead: a task may hold several steps, and a worker plans the next.
        """
        plan, most = next(plans, None), 1  # `most` grows, so that the first batch comes soon
        while plan is not None:
            at, following = 0, None
            while at < len(plan.shapes):
                count = self._steps_in_task(plan, at, min(most, limit() - plan.first - at))
                task = plan.part(at, at + count)
                parts = self._count_parts(task, urgent()) if len(task.shapes) == 1 else 1
                yield task.shared_out(parts) if parts > 1 else [task]
                at += len(task.shapes)
                if pool is not None:
                    most = min(4 * len(task.shapes), self._task_steps)
                    following = following or pool.submit(next, plans, None)
            plan = pool.result(following) if pool and following else next(plans, None)

    def _steps_in_task(self, plan: Steps, at: int, most: int) -> int:
        """Returns how many steps from place `at` on make a task that is small and quick."""
        # The last steps are spread over all workers too.
        most = min(most, -(-(len(plan.shapes) - at) // self.workers))
        most_slots = _MAX_TASK_SECONDS / min(self.workers, 2) / self._slot_seconds
        size, edges = 0.0, plan.edges
        for step in range(at, at + most) if most > 1 else ():
            slot_bytes = self._slot_bytes.get(plan.shapes[step], self._most_slot_bytes)
            size += (edges[step + 1] - edges[step]) * slot_bytes
            if size > self._task_bytes or edges[step + 1] - edges[at] > most_slots:
                return max(step - at, 1)
        return most

    def _count_parts(self, step: Steps, urgent: bool) -> int:
        """Returns how many workers should share one step, for being slow or large."""
        slots, seconds = step.edges[-1], _URGENT_SHARE_SECONDS if urgent else _SHARE_SECONDS
        by_size = math.ceil(slots * self._slot_bytes.get(step.shapes[0], 0) / self._task_bytes)
        return int(min(max(slots * self._slot_seconds / seconds, by_size), self.workers, slots))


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
