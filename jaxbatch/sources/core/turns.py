"""Has threads take turns at reads that are too quick to gain from running together.

A small picture lets go of Python's lock several times, each for a microsecond or two. To hand the
lock to another thread takes longer than that, so two threads would be slower than one.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from jaxbatch.threads import holding

_QUICK_SECONDS = 80e-6  # for a row. Below this, four threads on two cores were slower than one.
_CONTENTION = 3  # how many times as much processor time a quick row may take among other threads
_MOST_PATIENCE = 64

_thread = threading.local()  # `waited` is the seconds for which it has waited for turns


def working_time() -> float:
    """Like `time.perf_counter`, but it stands still while this thread waits for a turn."""
    return time.perf_counter() - getattr(_thread, "waited", 0.0)


class Turns:
    """Tries turns if reads take little processor time, and keeps to them while they are quick.

    After a slow turn, such as one that waited for a disk, threads run together for a while: twice
    as long after each that follows.
    """

    def __init__(self) -> None:
        self._lock, self._is_light = threading.Lock(), False
        self._together: set[int] = set()  # the threads that are reading out of turn
        self._together_until, self._patience = 0.0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()

    @contextlib.contextmanager
    def taken(self, rows: int) -> Iterator[None]:
        """Surrounds a read of this many rows."""
        quick, worked = rows * _QUICK_SECONDS, time.thread_time()
        is_due = self._is_light and time.perf_counter() >= self._together_until
        with self._alone(quick) if is_due else self._beside_others():
            yield
        self._is_light = time.thread_time() - worked < _CONTENTION * quick

    @contextlib.contextmanager
    def _alone(self, quick: float) -> Iterator[None]:
        asked = working_time()
        with holding(self._lock):
            began, is_fair = time.perf_counter(), not self._together
            _thread.waited = began - asked
            if began >= self._together_until:  # or turns ended while this thread waited for one
                yield
                if (seconds := time.perf_counter() - began) < quick:
                    self._patience = 0
                elif is_fair:
                    self._together_until = began + self._patience * seconds
                    self._patience = min(2 * self._patience + 2, _MOST_PATIENCE)
                return
        with self._beside_others():
            yield

    @contextlib.contextmanager
    def _beside_others(self) -> Iterator[None]:
        try:
            self._together.add(threading.get_ident())
            yield
        finally:
            self._together.discard(threading.get_ident())
