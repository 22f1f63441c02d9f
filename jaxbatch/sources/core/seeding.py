"""Seeds the global generators from each row's key, in worker processes.

A data set that augments with `random`, `np.random` or `torch.rand` then repeats on resuming. In the
user's own process the generators are the user's, and nothing here touches them.
"""

import random
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from jaxbatch.sources.core.protocol import Request
from jaxbatch.threads import check_cancelled

T = TypeVar("T")

_enabled = False


def enable() -> None:
    """Called once, by a worker process."""
    global _enabled
    _enabled = True


def each_row(request: Request, stage: int = -1) -> Iterator[int]:
    """Yields the rows, and seeds before each. `stage` keeps stacked sources' draws apart."""
    for row, (high, low) in zip(request.rows.tolist(), request.keys.tolist(), strict=True):
        check_cancelled()
        if _enabled:
            _seed(high, low, stage + 1)
        yield row


def unless_random(read: Callable[[], T]) -> T | None:
    """Does a read of many rows. Returns `None` if it is random, and so must be done row by row."""
    if not _enabled:
        return read()
    _seed(0, 0, 0)
    result, following = read(), _draw()
    _seed(0, 0, 0)
    return result if following == _draw() else None


def _seed(high: int, low: int, stage: int) -> None:
    # Python and NumPy use one algorithm, so they must not get the same words.
    random.seed(((stage << 32 | high) << 32 | low) << 1)
    np.random.seed([high, low, stage])  # noqa: NPY002
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(random.getrandbits(63))


def _draw() -> tuple[float, ...]:
    torch = sys.modules.get("torch")
    return random.random(), np.random.random(), float(torch.rand(())) if torch else 0  # noqa: NPY002
