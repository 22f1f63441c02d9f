"""Keeps threads from slowing each other down with many short reads."""

import contextlib
import threading
import time
from collections.abc import Iterator

_MANY_READS = 16
_SLOW_READ_SECONDS = 5e-5  # A few kilobytes from the page cache take a third of this.
_SLOW_TURNS = 8  # in a row, since any one turn may be held up
_PAUSE_RATIO = 200  # to the last turn, so that trying turns again costs little


class Turns:
    """Lets one thread at a time do many reads, unless such reads have lately been slow.

    From the page cache, a read takes less time than passing the GIL to another thread, so threads
    that interleave are slower than one. From a disk, they are faster.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slow_turns, self._paused_until = 0, 0.0

    @contextlib.contextmanager
    def take(self, reads: int) -> Iterator[None]:
        """Wraps that many reads."""
        if reads < _MANY_READS or time.monotonic() < self._paused_until:
            yield
            return
        with self._lock:
            start = time.monotonic()
            yield
            took = time.monotonic() - start
            self._slow_turns = self._slow_turns + 1 if took > reads * _SLOW_READ_SECONDS else 0
            if self._slow_turns == _SLOW_TURNS:
                self._slow_turns, self._paused_until = 0, start + _PAUSE_RATIO * took
