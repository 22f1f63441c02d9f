"""Runs an iterator in a background thread that ends when its consumer does."""

import queue
import threading
import weakref
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from jaxbatch.cancellation import CancellableThread

T = TypeVar("T")

# Only a source's own code can outlast a cancellation. Past this wait the thread, a daemon, is
# left to end when that call returns, so that a stuck read cannot hang Ctrl-C or the exit.
_JOIN_SECONDS = 3.0


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yields `items`, working up to `depth` ahead. An error is raised in its item's place."""
    # SimpleQueue, since Ctrl-C cannot leave it locked and a finaliser may use it at any point.
    permits: queue.SimpleQueue[None] = queue.SimpleQueue()
    results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            while permits.get() is None and not thread.cancelled:
                results.put((next(items), None))
        except BaseException as error:
            results.put((None, error))

    def stop() -> None:
        thread.cancelled = True
        permits.put(None)
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)

    thread = CancellableThread(target=work, name="jaxbatch-prefetch", daemon=True)
    # Runs `stop` once: below or, if this generator is still suspended then, at exit.
    finish = weakref.finalize(thread, stop)
    try:
        for _ in range(depth):
            permits.put(None)
        thread.start()
        while True:
            item, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            permits.put(None)
            yield item
    finally:
        finish()
