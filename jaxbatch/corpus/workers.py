"""Runs tasks here or on an executor, a few at a time, and gives their results in order."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from jaxbatch.corpus.tokenizer import use_one_thread
from jaxbatch.threads import result_of

Result = TypeVar("Result")

_MOST_ON_WINDOWS = 61  # a process there can wait for no more


@contextlib.contextmanager
def pool(executor: Executor | None, workers: int) -> Iterator[Executor | None]:
    """Yields the caller's executor, which stays open, or else processes if `workers` is over 1."""
    if executor is not None or workers == 1:
        yield executor
        return
    if sys.platform == "win32":
        workers = min(workers, _MOST_ON_WINDOWS)
    # Spawned, since a fork would copy the threads' locks of JAX or the tokenizer.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start) as processes:
        yield processes


def in_order(
    function: Callable[[Any], Result], tasks: Iterable[Any], executor: Executor | None, ahead: int
) -> Generator[Result, None, None]:
    """Unlike `Executor.map`, which takes all the tasks at once, this holds `ahead` at most."""
    if executor is None:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) >= ahead:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=_end_with_parent, daemon=True).start()
    use_one_thread()


def _end_with_parent() -> None:
    """Without this, the workers of a killed parent would wait for tasks for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
