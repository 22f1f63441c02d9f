"""Waits for many remote calls at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from jaxbatch.cancellation import Cancelled, check_cancelled

T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 32
POLL_SECONDS = 0.05  # how soon a wait notices that it was cancelled

_thread = threading.local()  # in a thread of `at_once`, `given_up` is set once its caller has left


def at_once(call: Callable[[T], R], items: Iterable[T], most: int = MOST_AT_ONCE) -> list[R]:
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
            check_wanted()
            done, running = futures.wait(running, POLL_SECONDS, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        given_up.set()
        pool.shutdown(wait=False)
    return [results[place] for place in range(len(results))]


def check_wanted() -> None:
    """Raises `Cancelled` if nobody is waiting for this thread's work any more."""
    check_cancelled()
    if hasattr(_thread, "given_up") and _thread.given_up.is_set():
        raise Cancelled


@contextlib.contextmanager
def holding(lock: Any) -> Iterator[None]:
    """Like `with lock`, but the wait ends on cancellation, and on Ctrl-C even on Windows."""
    while not lock.acquire(timeout=POLL_SECONDS):
        check_wanted()
    try:
        yield
    finally:
        lock.release()


def pause(seconds: float) -> None:
    """Sleeps, unless the thread is cancelled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_wanted()
        time.sleep(min(left, POLL_SECONDS))
