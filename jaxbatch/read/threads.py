"""An executor whose threads end with their loop."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from jaxbatch.threads import CancellableThread

P = ParamSpec("P")
T = TypeVar("T")

# Only a source's own code can outlast a cancellation. Past this wait its thread, a daemon, is
# left to end when that call returns.
_JOIN_SECONDS = 3.0

# A `SimpleQueue`, since Ctrl-C cannot leave it locked and a finaliser may use it at any point.
_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Threads(Executor):
    """Unlike `ThreadPoolExecutor`, it cannot hang Ctrl-C or the exit on a read that is stuck."""

    def __init__(self, most: int) -> None:
        self._most, self._threads = most, list[CancellableThread]()
        self._tasks: _Tasks = queue.SimpleQueue()
        # This runs once: in `shutdown` or, if a loop is still suspended then, at exit.
        self._stop = weakref.finalize(self, _stop, self._threads, self._tasks)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queues a call, and starts another thread if there may be more."""
        future: Future[T] = Future()
        self._tasks.put((future, lambda: fn(*args, **kwargs)))
        if len(self._threads) < self._most:
            thread = CancellableThread(None, _work, "jaxbatch-worker", [self._tasks], daemon=True)
            self._threads.append(thread)
            thread.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Abandons all work, whose futures never finish, and waits a little for the threads."""
        self._stop()


def _work(tasks: _Tasks) -> None:
    thread: Any = threading.current_thread()
    while (task := tasks.get()) is not None and not thread.cancelled:
        try:
            task[0].set_result(task[1]())
        except BaseException as error:
            task[0].set_exception(error)
        del task  # or an idle thread would keep its latest batch alive


def _stop(threads: list[CancellableThread], tasks: _Tasks) -> None:
    for thread in threads:
        thread.cancelled = True
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
