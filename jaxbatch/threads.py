"""A pool of threads whose work can be cancelled, and waits that end on cancellation or Ctrl-C.

Python cannot stop a thread from outside. So cancelling sets a flag on it, and long work calls
`check_cancelled()` between its steps.
"""

import atexit
import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 32
POLL_SECONDS = 0.05  # how soon a wait notices that it was cancelled
_IDLE_SECONDS = 1.0  # how long a thread waits for another pool to take it
# Only a call that never checks can outlast a cancellation. Past this wait its thread, a daemon, is
# left to end when that call returns.
_JOIN_SECONDS = 3.0


class Cancelled(BaseException):
    """Unwinds a cancelled thread. Not an `Exception`, so it is never taken for a bad row."""


class CancellableThread(threading.Thread):
    """A thread that stops at its next `check_cancelled()` once `cancelled` is set."""

    cancelled = False


def check_cancelled() -> None:
    """Raises `Cancelled` in a cancelled thread, and does nothing in any other."""
    thread = threading.current_thread()
    if isinstance(thread, CancellableThread) and thread.cancelled:
        raise Cancelled


class Pool:
    """Runs calls on up to `most` threads, which are its own until it releases or cancels them.

    It takes idle threads before it starts new ones, so it is cheap to make. It never waits for
    another pool's threads, so pools can be nested. Unlike `ThreadPoolExecutor`, it cannot hang
    Ctrl-C or the exit on a call that is stuck.

    Attributes:
        most: It may be raised at any time.
    """

    # A loop that is still suspended at exit closes its pool after this module's names are gone.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, most: int, name: str = "jaxbatch-worker") -> None:
        self.most, self._name, self._pid = most, name, os.getpid()
        self._threads: list[_PoolThread] = []
        self._tasks: _Tasks = queue.SimpleQueue()

    def submit(self, call: Callable[..., T], *args: Any) -> Future[T]:
        """Queues `call(*args)`, and takes another thread if the pool has room for one."""
        self._tasks.put(task := _Task(functools.partial(call, *args)))
        if len(self._threads) < self.most:
            self._threads.append(thread := _take_idle() or _PoolThread())
            thread.serve(self._tasks, self._name)
        return task

    def result(self, future: Future[T]) -> T:
        """Waits for one of this pool's calls, unless a fork has left its threads behind."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "This loop began before the process was forked, and its threads stayed in the "
                "parent. Start a new loop here."
            )
        return result_of(future)

    def release(self) -> None:
        """Leaves the threads idle, for any later pool. Every call must have finished."""
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.name = "jaxbatch-idle"
        _idle.extend(threads)
        for _ in threads:
            self._tasks.put(None)

    def cancel(self) -> None:
        """Tells the threads to end, without waiting. Calls that are still queued never finish."""
        _cancel(self._threads)

    def close(self) -> None:
        """Cancels the threads, and waits a few seconds at most for them to end.

        Idle threads end too, since they may be from pools that its calls made.
        """
        if not self._is_finalizing():
            _end(self._threads)
            end_idle_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def thread_map(call: Callable[[T], R], items: Iterable[T], most: int = MAX_THREADS) -> list[R]:
    """Returns `call(item)` for each item, from up to `most` threads.

    The first error cancels the other calls, as does Ctrl-C or the caller's own cancellation. If one
    thread is enough, it is the caller's.
    """
    waiting = list(enumerate(items))[::-1]
    results: list[Any] = [None] * len(waiting)

    def work() -> None:
        while True:
            check_cancelled()
            try:
                place, item = waiting.pop()
            except IndexError:
                return
            results[place] = call(item)

    if (count := min(most, len(waiting))) < 2:
        work()
        return results
    pool = Pool(count, "jaxbatch-fetch")
    try:
        running = {pool.submit(work) for _ in range(count)}
        while running:
            check_cancelled()
            done, running = futures.wait(running, POLL_SECONDS, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
        pool.release()
    finally:
        pool.cancel()
    return results


def end_idle_threads() -> None:
    """Ends the threads that are waiting for a pool to take them."""
    _end(list(iter(_take_idle, None)))


def wait_for(ready: Callable[..., Any]) -> None:
    """Calls `ready(timeout=...)`, such as an event's `wait`, until it returns true.

    A wait with no timeout would ignore cancellation, and on Windows also Ctrl-C.
    """
    while not ready(timeout=POLL_SECONDS):
        check_cancelled()


def result_of(future: Future[T]) -> T:
    """Like `future.result()`, but the wait ends on cancellation and on Ctrl-C."""

    def done(timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            future.exception(timeout)
        return future.done()

    if not future.done():
        wait_for(done)
    return future.result()


@contextlib.contextmanager
def holding(lock: Any) -> Iterator[None]:
    """Like `with lock`, but the wait ends on cancellation and on Ctrl-C."""
    wait_for(lock.acquire)
    try:
        yield
    finally:
        lock.release()


def pause(seconds: float) -> None:
    """Sleeps, unless the thread is cancelled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))


class _Task(Future[Any]):
    """A call and its outcome."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__()
        self._call = [call]  # popped to run, so that it is freed before the caller goes on

    def run(self) -> None:
        try:
            self.set_result(self._call.pop()())
        except BaseException as error:
            self.set_exception(error)
            del self  # or the traceback would close a cycle, and keep what the call used alive


# A `SimpleQueue`, since Ctrl-C cannot leave it locked and a finaliser may use it at any point.
# `None` sends one thread away.
_Tasks = queue.SimpleQueue[_Task | None]


class _PoolThread(CancellableThread):
    """Serves one pool after another, until it is cancelled or has been idle for a while."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._pools: queue.SimpleQueue[_Tasks | None] = queue.SimpleQueue()
        self._tasks: _Tasks | None = None

    def serve(self, tasks: _Tasks, name: str) -> None:
        """Has the thread run a pool's tasks."""
        self._tasks, self.name = tasks, name
        self._pools.put(tasks)
        if self.ident is None:
            self.start()

    def wake(self) -> None:
        """Ends a wait for a task or for a pool."""
        self._pools.put(None)
        if self._tasks is not None:
            self._tasks.put(None)

    def run(self) -> None:
        while (tasks := self._next_pool()) is not None:
            while (task := tasks.get()) is not None and not self.cancelled:
                task.run()
                del task  # or a waiting thread would keep its latest batch alive

    def _next_pool(self) -> _Tasks | None:
        while not self.cancelled:
            with contextlib.suppress(queue.Empty):
                return self._pools.get(timeout=_IDLE_SECONDS)
            with contextlib.suppress(ValueError):  # a pool has just taken this thread
                _idle.remove(self)
                break
        return None


# The latest is last and is taken first, so that spare threads time out. There is no lock, since a
# finaliser or a fork can come at any point, and each of a list's methods is atomic.
_idle: list[_PoolThread] = []


def _take_idle() -> _PoolThread | None:
    with contextlib.suppress(IndexError):
        while True:
            if (thread := _idle.pop()).is_alive() and not thread.cancelled:  # none is, after a fork
                return thread
    return None


def _cancel(threads: Sequence[_PoolThread]) -> None:
    for thread in threads:
        thread.cancelled = True
    for thread in threads:  # only now, since a pool's `None` goes to any one of its threads
        thread.wake()


def _end(threads: Sequence[_PoolThread]) -> None:
    _cancel(threads)
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _end_all() -> None:
    """Ends every thread, since one that is still inside a C library can crash the exit."""
    _end([thread for thread in threading.enumerate() if isinstance(thread, _PoolThread)])
