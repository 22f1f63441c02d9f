"""Keeps the workers busy with a loop's tasks, and hands out their results in step order."""

import collections
import contextlib
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from jaxbatch.plan.shapes import BatchShape
from jaxbatch.plan.slots import Steps
from jaxbatch.plan.timeline import MAX_STEP
from jaxbatch.read.processes import Processes
from jaxbatch.read.reader import Read, Reader, SharedStep
from jaxbatch.read.tasks import Part, Task, TaskCutter, Workers
from jaxbatch.sources.core.description import Description
from jaxbatch.storage.buffers import reusing
from jaxbatch.threads import Pool, end_idle_threads


class Prefetcher:
    """Runs a loader's reads.

    Each loop has threads of its own, so that they end with it and a read that is stuck holds up no
    other loop. Worker processes serve all of the loops.

    Args:
        slot_bytes: The memory that reading one slot of each shape takes.
        prefetch, workers, processes: The loader's arguments.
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
        self._reader, self._prefetch = reader, prefetch
        self._workers = Workers(source, prefetch, workers, processes)
        self._cutter = TaskCutter(source, slot_bytes, self._workers)
        self._processes = Processes(reader, self.workers) if processes else None
        self._step_bytes = int(max(shape.rows * size for shape, size in slot_bytes.items()))

    @property
    def workers(self) -> int:
        """How many tasks run at once."""
        return self._workers.count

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
        if self._processes is not None and self._processes.closed:
            self._processes = Processes(self._reader, self.workers)
        run, depth = (self._processes or self._reader).read, self._prefetch * ahead
        queue = _Queue(run, self._workers)
        pool, pending = queue.pool if depth else None, queue.pending
        tasks = self._cutter.tasks(iter(plans), pool, lambda: not pending, limit)

        def top_up() -> None:
            while depth and queue.has_room(depth) and queue.next_step < limit():
                if (task := next(tasks, None)) is None:
                    return
                queue.submit(task)

        with reusing(self._step_bytes):
            try:
                while True:
                    if not pending:
                        if (task := next(tasks, None)) is None:
                            return
                        if not (task.parts or depth or self._processes):
                            yield self._cutter.timed(run(task.steps))
                            continue
                        queue.submit(task)
                        top_up()
                    while not (wait() or pending[0].done()):
                        yield Read([], 0)
                    read = self._cutter.timed(queue.take())
                    if read.error is None:
                        top_up()
                    yield read
            finally:
                queue.end(keep_threads=not (ahead or pending))

    def close(self) -> None:
        """Ends any worker processes and idle threads. Later loops start new ones."""
        if self._processes is not None:
            self._processes.close()
        end_idle_threads()


class _Pending(NamedTuple):
    """A task that the workers have been given: one call, or one for each part of a shared step."""

    calls: list[Future[Read]]
    shared: SharedStep | None

    def done(self) -> bool:
        return all(call.done() for call in self.calls)


class _Queue:
    """One loop's threads, and the tasks that they have been given.

    Attributes:
        next_step: The one after those that have been submitted.
    """

    def __init__(self, run: Callable[..., Read], workers: Workers) -> None:
        self._run, self._workers, self.pool = run, workers, Pool(workers.count)
        # A process with rows of its own has a thread of its own, so that none waits for another.
        self._own_pools = [Pool(1) for _ in range(workers.count * workers.own_rows)]
        self.pending: collections.deque[_Pending] = collections.deque()
        self.next_step = 0

    def has_room(self, depth: int) -> bool:
        """Whether it holds under `depth` tasks, or under two calls for each of several workers."""
        calls, count = sum(len(read.calls) for read in self.pending), self._workers.count
        return len(self.pending) < depth or (count > 1 and calls < 2 * count)

    def submit(self, task: Task) -> None:
        steps, parts = task
        self.next_step, self.pool.most = steps.first + len(steps.shapes), self._workers.count
        read = _Pending([], SharedStep(steps.slots) if parts else None)
        self.pending.append(read)  # first, so that Ctrl-C here cancels its calls
        if not parts:
            read.calls.append(self.pool.submit(self._run, steps))
        for part in parts:
            pool = self.pool if part.process is None else self._own_pools[part.process]
            read.calls.append(pool.submit(_run_part, self._run, steps, part, read.shared))

    def take(self) -> Read:
        """Waits for the earliest task."""
        calls, shared = first = self.pending[0]
        with contextlib.nullcontext() if first.done() else self._workers.awaited():
            reads = [self.pool.result(call) for call in calls]
        del self.pending[0]
        return reads[0] if shared is None else shared.finish(reads)

    def end(self, keep_threads: bool) -> None:
        """Ends the threads, or leaves them idle for a later loop."""
        for pool in self._own_pools if not keep_threads else ():
            pool.cancel()  # all of them, before the wait for any
        for pool in self.pool, *self._own_pools:
            if keep_threads:
                pool.release()
            else:
                pool.close()


def _run_part(run: Callable[..., Read], step: Steps, part: Part, shared: SharedStep) -> Read:
    slots = step.slots.take(part.places)
    own = step._replace(slots=slots, edges=[0, len(slots.rows)])
    return shared.add(run(own) if part.process is None else run(own, part.process), part.places)
