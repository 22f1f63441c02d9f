"""Lets a long read end early once nobody is waiting for it."""

import threading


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
