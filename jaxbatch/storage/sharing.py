"""Does a long job in pieces, which are kept as they finish and shared out among processes.

A process claims a piece by locking a file in the cache's folder, and the system ends that lock when
the process dies. A claim only saves work. Where there are no locks, or a claim outlasts everyone's
patience, two processes do the same piece and keep the same result.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxbatch.progress import Progress
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.threads import POLL_SECONDS, pause, thread_map

Piece = dict[str, np.ndarray]

# How long to wait while no other process finishes a piece, as when its host hangs. It grows to some
# times the longest piece that this process did.
PATIENCE_SECONDS, _PATIENCE_PIECES = 60.0, 4


def shared_map(
    work: Callable[[int], Piece],
    keys: Sequence[Key | None],
    cache: Cache,
    *,
    threads: int,
    title: str,
    sizes: Sequence[int] | None = None,
) -> list[Piece]:
    """Returns each piece: from the cache's folder, from another process, or from `work(number)`.

    Args:
        keys: Each piece's key, which must cover all that it depends on. One of `None` is not kept.
        threads: How many pieces this process works on at once.
        title, sizes: For the progress bar, which by default counts pieces.

    >>> squares = lambda number: {"square": np.array(number**2)}
    >>> keys = [("squares", number) for number in range(3)]
    >>> int(shared_map(squares, keys, Cache(cache_dir="kept"), threads=2, title="")[2]["square"])
    4
    """
    root, sizes = cache.folder_root, sizes or [1] * len(keys)
    done: dict[int, Piece] = {}
    patience, is_overdue = PATIENCE_SECONDS, False

    def made(number: int) -> Piece:
        nonlocal patience
        began, piece = time.monotonic(), work(number)
        patience = max(patience, _PATIENCE_PIECES * (time.monotonic() - began))
        return piece

    def attempt(number: int) -> None:
        if (key := keys[number]) is None or root is None:
            piece = made(number)
        elif (piece := cache.peek(key)) is None:
            with _claim(root, key) as is_mine:
                if not (is_mine or is_overdue):
                    return
                if (piece := cache.peek(key)) is None:  # or it was finished a moment ago
                    cache.put_aside(key, piece := made(number))
        done[number] = piece
        bar.update(sizes[number])

    with Progress(total=sum(sizes), desc=title) as bar:
        left, latest = list(range(len(keys))), time.monotonic()
        while left:
            thread_map(attempt, left, threads)
            if len(still := [number for number in left if number not in done]) < len(left):
                left, latest = still, time.monotonic()
            else:
                is_overdue = time.monotonic() - latest > patience
                pause(POLL_SECONDS)
    return [done[number] for number in range(len(keys))]


@contextlib.contextmanager
def _claim(root: str, key: Key) -> Iterator[bool]:
    """Yields false if another process or thread is at work on a piece."""
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            folder = os.path.join(root, f"claims-{os.getuid()}")
            os.makedirs(root, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
            path = os.path.join(folder, hashlib.sha256(ascii(key).encode()).hexdigest()[:40])
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(_remove, path)  # which also frees the claim if a fork shares the lock
            is_mine = True
        except (ImportError, OSError) as error:
            is_mine = not isinstance(error, BlockingIOError)
        yield is_mine


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
