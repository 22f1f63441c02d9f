"""Seeded permutations that are computed one element at a time, with no list of all elements.

Saved loader states and splits depend on every value here, so none may ever change. For the same
reason nothing comes from NumPy's or JAX's generators. The arithmetic is all `uint32`, which a
device without 64-bit integers can repeat bit for bit.
"""

import enum
import functools
from typing import Any

import numpy as np
from jaxtyping import Integer, UInt32

MAX_SIZE = 2**31 - 1
MAX_SEED = 2**63 - 1

Words = UInt32[Any, " n"]  # NumPy's, or JAX's inside a trace
Key = tuple[Words, Words]  # 64 bits, either one key (n = 1) or one for each element
Salts = UInt32[Any, "rounds n"]

_ROUNDS = 10
_MIN_SIDE = 4  # a smaller grid reaches some orders far more often than others
_TABULATED_CELLS = 4096  # to shuffle so few takes no longer than to follow one stray value
_GOLDEN = np.uint32(0x9E3779B9)
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)  # MurmurHash3's finaliser
_13, _16 = np.uint32(13), np.uint32(16)


class Use(enum.IntEnum):
    """Keeps the random streams of one seed apart."""

    ORDER = 1
    ROW_KEYS = 2
    QUOTAS = 3
    MEMBERS = 4
    SPLIT = 5
    STEPS = 6
    POOLS = 7
    DROP = 8
    MIX = 9
    BLOCKS = 10
    CLASSES = 11


def permute(
    positions: Integer[np.ndarray, " n"],
    size: int | Integer[np.ndarray, " shuffles"],
    key: Key,
    which: Integer[np.ndarray, " n"] | None = None,
) -> Integer[np.ndarray, " n"]:
    """Returns what a shuffle of `range(size)` holds at `positions`, each of them below `size`.

    There is one size and key, or one for each position, or some that `which` chooses among.

    >>> sorted(permute(np.arange(5), 5, make_key(0, Use.ORDER)).tolist())
    [0, 1, 2, 3, 4]
    """
    if not positions.size:
        return positions.astype(np.int64)
    return Shuffles(size, key)(positions, which)


def unpermute(value: int, size: int, key: Key) -> int:
    """Returns the position at which `permute` puts a value.

    >>> key = make_key(0, Use.ORDER)
    >>> unpermute(permute(np.array([3]), 10**9, key).item(), 10**9, key)
    3
    """
    (height, width), rounds = grid(np.array([size])), salts(key)
    cell = np.array([value], np.uint32)
    while True:
        row, column = np.divmod(cell, width)
        for salt in rounds[::-1]:
            height, width = width, height
            row, column = (column + height - _shift(row, salt, height)) % height, row
        if (cell := row * width + column) < size:
            return int(cell[0])


class Shuffles:
    """Is `permute` with its sizes and keys given, for calls that can then share work."""

    def __init__(self, size: int | Integer[np.ndarray, " shuffles"], key: Key) -> None:
        sizes = np.atleast_1d(size).astype(np.uint32)
        self._settings = [sizes, *grid(sizes), salts(key)]
        self._table: tuple[np.ndarray, Words] | None = None

    def __call__(
        self, positions: Integer[np.ndarray, " n"], which: Integer[np.ndarray, " n"] | None = None
    ) -> Integer[np.ndarray, " n"]:
        if self._table is None and (
            which is not None or all(a.shape[-1] == 1 for a in self._settings)
        ):
            self._table = self._tabulate()
        values, outside = self._step(positions.astype(np.uint32), which)
        # The grid is a little larger than the size. Following a stray value's cycle until it is
        # back in range keeps the whole a permutation.
        stray = np.flatnonzero(outside)
        while stray.size:
            values[stray], outside = self._step(
                values[stray], stray if which is None else which[stray]
            )
            stray = stray[outside]
        return values.astype(np.int64)

    def _step(self, values: Words, chosen: Any) -> tuple[Words, Any]:
        """Returns the cells that these go to, and which of them lie past the size."""

        def own(array: np.ndarray) -> np.ndarray:
            return array if array.shape[-1] == 1 or chosen is None else array.take(chosen, axis=-1)

        if self._table is None:
            height, width, salt = map(own, self._settings[1:])
            values = feistel(values, (height, width), salt)
        else:
            values = self._table[1][own(self._table[0]) + values]
        return values, values >= own(self._settings[0])

    def _tabulate(self) -> tuple[np.ndarray, Words] | None:
        """Returns where each grid begins in a list of all cells, and the cell that each goes to."""
        _, height, width, salt = self._settings
        cells = np.broadcast_to(height.astype(np.int64) * width, max(len(height), salt.shape[1]))
        if cells.sum() > _TABULATED_CELLS:
            return None
        firsts, shuffle = cells.cumsum() - cells, np.arange(len(cells)).repeat(cells)
        places = (np.arange(len(shuffle)) - firsts[shuffle]).astype(np.uint32)
        return firsts, self._step(places, shuffle)[0]


@functools.lru_cache(maxsize=64)
def make_key(seed: int, use: Use, epoch: int = 0) -> Key:
    """Hashes its arguments into one key."""
    return fold(fold(seed_key(seed, use), np.array([epoch % 2**32])), np.array([epoch >> 32]))


@functools.lru_cache(maxsize=64)
def seed_key(seed: int, use: Use) -> Key:
    """Does the part of `make_key` that all epochs share."""
    key = (np.zeros(1, np.uint32), np.zeros(1, np.uint32))
    for word in (use, seed % 2**32, seed >> 32):
        key = fold(key, np.array([word]))
    return key


def fold(key: Key, words: Integer[Any, " n"]) -> Key:
    """Derives a key for each word. Different words always get different keys."""
    high = _mix(key[0] ^ words.astype(np.uint32))
    low = _mix(key[1] + high + _GOLDEN)
    return high + low, low


def crop_starts(keys: Key, spare: Words) -> Words:
    """Returns a number from 0 to `spare`, both included, for each row's key."""
    return _mix(keys[0] + _mix(keys[1])) % (spare + np.uint32(1))


def grid(sizes: Integer[np.ndarray, " n"]) -> tuple[Words, Words]:
    """Returns the height and width of a nearly square grid with at least `sizes` cells."""
    sizes = sizes.astype(np.uint32, copy=False)
    height = np.maximum(np.ceil(np.sqrt(sizes.astype(np.float64))), _MIN_SIDE).astype(np.uint32)
    width = np.maximum((sizes + height - 1) // height, _MIN_SIDE)
    width += width & 1  # with two odd sides, only even permutations could come out
    return height, width


def salts(key: Key) -> Salts:
    """Derives a word for each of `feistel`'s rounds."""
    rounds = np.arange(1, _ROUNDS + 1, dtype=np.uint32)[:, None]
    words = _mix(_mix(key[0][None] + rounds * _GOLDEN) ^ key[1][None])
    return words ^ (words >> _16)  # the first step of `_mix`, which `feistel` leaves out


def feistel(values: Words, sides: tuple[Words, Words], rounds: Salts, xp: Any = np) -> Words:
    """Permutes the cells of a grid. `xp` is `numpy` or `jax.numpy`."""
    height, width = sides
    row, column = xp.divmod(values, width)
    for salt in rounds:
        row += _shift(column, salt, height)
        # `row % height`, without a division: below `height` the difference wraps and loses.
        row, column = column, xp.minimum(row, row - height)
        height, width = width, height
    return row * width + column


def _shift(column: Words, salt: Words, height: Words) -> Words:
    """Returns how far one of `feistel`'s rounds moves a column's cells, which is below `height`."""
    # The top half of `_mix`. Sides are below 2**16, so its first and last steps add nothing.
    words = column ^ salt
    words *= _FIRST
    words ^= words >> _13
    words *= _SECOND
    words >>= _16
    words *= height
    words >>= _16
    return words


def _mix(words: Words) -> Words:
    """A bijection in which every input bit reaches every output bit."""
    words = words ^ (words >> _16)
    words *= _FIRST
    words ^= words >> _13
    words *= _SECOND
    words ^= words >> _16
    return words
