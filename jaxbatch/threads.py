"""Lets a long read end early once nobody is waiting for it, and Ctrl-C end a wait."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.1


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
    if hasattr(_thread, "given_up") and _thread.given_up.is_set():
        raise Cancelled


def result_of(future: Future[T]) -> T:
    """Like `future.result()`, which on Windows would ignore Ctrl-C."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_POLL_SECONDS)
    return future.result()


MAX_THREADS = 32
POLL_SECONDS = 0.05  # how soon a wait notices that it was cancelled

_thread = (
    threading.local()
)  # in a thread of `thread_map`, `given_up` is set once its caller has left


def thread_map(call: Callable[[T], R], items: Iterable[T], most: int = MAX_THREADS) -> list[R]:
    """Returns `call(item)` for each item, from `most` threads. The first error ends them all."""
    waiting = list(enumerate(items))[::-1]
    if len(waiting) < 2:
        return [call(item) for _, item in waiting]
    results: dict[int, R] = {}
    given_up = threading.Event()

    def work() -> None:
        _thread.given_up = given_up
        while not given_up.is_set():
            try:
                place, item = waiting.pop()
            except IndexError:
                return
            results[place] = call(item)

    count = min(most, len(waiting))
    pool = futures.ThreadPoolExecutor(count, "jaxbatch-fetch")
    try:
        running = {pool.submit(work) for _ in range(count)}
        while running:
            check_cancelled()
            done, running = futures.wait(running, POLL_SECONDS, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        given_up.set()
        pool.shutdown(wait=False)
    return [results[place] for place in range(len(results))]


@contextlib.contextmanager
def holding(lock: Any) -> Iterator[None]:
    """Like `with lock`, but the wait ends on cancellation, and on Ctrl-C even on Windows."""
    while not lock.acquire(timeout=POLL_SECONDS):
        check_cancelled()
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
