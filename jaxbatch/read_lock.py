"""Has threads take turns at reads that are too quick to gain from running together.

A read from the page cache, or a tiny picture's decoding, lets go of the GIL for a few microseconds.
To hand it to another thread takes longer than that, so two threads would be slower than one.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from jaxbatch.threads import holding

_MANY_READS = 16
_CONTENTION = 3  # how many times as much processor time a quick read may take among other threads
_MOST_PATIENCE = 64

_thread = threading.local()  # `waited` is the seconds for which it has waited for turns


def working_time() -> float:
    """Like `time.perf_counter`, but it stands still while this thread waits for a turn."""
    return time.perf_counter() - getattr(_thread, "waited", 0.0)


class ReadLock:
    """Tries turns if reads take little processor time, and keeps to them while they are quick.

    After a slow turn, such as one that waited for a disk, threads run together for a while: twice
    as long after each that follows.

    Args:
        quick_seconds: The time for one read below which threads lose by running together.
    """

    def __init__(self, quick_seconds: float) -> None:
        self._quick_seconds, self._lock, self._is_light = quick_seconds, threading.Lock(), False
        self._together: set[int] = set()  # the threads that are reading out of turn
        self._together_until, self._patience = 0.0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadLock, (self._quick_seconds,)

    @contextlib.contextmanager
    def held_for(self, reads: int) -> Iterator[None]:
        """Wraps that many reads."""
        if reads < _MANY_READS:
            yield
            return
        quick, worked = reads * self._quick_seconds, time.thread_time()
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
