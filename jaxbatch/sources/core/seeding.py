"""Turns each row's key into random numbers: a generator of its own, and the global generators.

The global ones are seeded only in worker processes. A data set that augments with `random`,
`np.random` or `torch.rand` then repeats on resuming. In the user's own process they are the user's.
"""

import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from jaxtyping import UInt32, UInt64

from jaxbatch.sources.core.protocol import Request
from jaxbatch.threads import check_cancelled

T = TypeVar("T")

# The factors of `np.random.SeedSequence`, whose results NumPy promises never to change. Each step
# of its hash takes the next of a series: one series for the words that go in, and one for those
# that come out.
_IN = np.cumprod([0x43B0D7E5] + [0x931E8875] * 16, dtype=np.uint32)[:, None]
_OUT = np.cumprod([0x8B51F9DD] + [0x58F38DED] * 8, dtype=np.uint32)[:, None]
_OWN, _OTHER = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)

_enabled = False


def generators(request: Request, stage: int) -> Iterator[np.random.Generator]:
    """Yields generators that draw and spawn as each row's `request.generator` does.

    Nearly all of the time to make one goes on hashing its seed, which this does for all at once.
    """
    pool = np.zeros((4, len(request.keys)), np.uint32)
    pool[:2], pool[2] = request.keys.T, stage
    pool = _hashed(pool, _IN[:5])
    for word in range(4):  # each is mixed into the three others
        others = np.arange(4) != word
        mixed = _OWN * pool[others] - _OTHER * _hashed(pool[word], _IN[4 + 3 * word :][:4])
        pool[others] = mixed ^ (mixed >> 16)
    halves = _hashed(np.concatenate([pool, pool]), _OUT).T
    states = np.ascontiguousarray(halves, "<u4").view("<u8").astype(np.uint64)
    seeds: Iterator[Any] = map(_HashedSeed, states, request.keys.tolist(), itertools.repeat(stage))
    return map(np.random.Generator, map(np.random.PCG64, seeds))


def enable() -> None:
    """Called once, by a worker process."""
    global _enabled
    _enabled = True


def each_row(request: Request, stage: int = -1) -> Iterator[int]:
    """Yields the rows, and seeds before each. `stage` keeps stacked sources' draws apart."""
    for at, row in enumerate(request.rows.tolist()):
        check_cancelled()
        if _enabled:
            high, low = request.keys[at].tolist()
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


class _HashedSeed(np.random.bit_generator.ISpawnableSeedSequence):
    """Hands `PCG64` the state that was worked out for it. Any other use makes NumPy's own seed."""

    def __init__(self, state: UInt64[np.ndarray, " 4"], key: list[int], stage: int) -> None:
        self._state, self.entropy = state, [*key, stage]

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == 4 and dtype is np.uint64:
            return self._state
        return self._seed.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._seed.spawn(n_children)

    @functools.cached_property
    def _seed(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.entropy)


def _hashed(words: UInt32[np.ndarray, "..."], factors: UInt32[np.ndarray, "steps 1"]) -> Any:
    words = (words ^ factors[:-1]) * factors[1:]
    return words ^ (words >> 16)


def _seed(high: int, low: int, stage: int) -> None:
    # Python and NumPy use one algorithm, so they must not get the same words.
    random.seed(((stage << 32 | high) << 32 | low) << 1)
    np.random.seed([high, low, stage])  # noqa: NPY002
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(random.getrandbits(63))


def _draw() -> tuple[float, ...]:
    torch = sys.modules.get("torch")
    return random.random(), np.random.random(), float(torch.rand(())) if torch else 0  # noqa: NPY002
