"""Lets a long read end early once nobody is waiting for it, and Ctrl-C end a wait."""

import contextlib
import threading
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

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


def result_of(future: Future[T]) -> T:
    """Like `future.result()`, which on Windows would ignore Ctrl-C."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_POLL_SECONDS)
    return future.result()
