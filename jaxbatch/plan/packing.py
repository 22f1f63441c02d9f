"""Packs whole sequences into rows of one width, by a plan made from all their lengths.

Saved states depend on the plan, ties included, so it may never change.
"""

import bisect
import collections

import numpy as np
from jaxtyping import Int32, Int64

from jaxbatch.permutation import Use, fold, make_key, permute
from jaxbatch.sources.protocol import Rows

# Rows that are packed alike: how many there are, and each length in them with its count.
_Kind = tuple[int, tuple[tuple[int, int], ...]]


class Packed:
    """A plan that says which lengths share a row, and leaves open which sequences have them.

    With a `seed`, each epoch shuffles the rows and deals the sequences of each length anew.

    Attributes:
        size: The packed rows in an epoch.
        segments: The most sequences in one of them, which may be given.
    """

    def __init__(
        self,
        lengths: Int32[np.ndarray, " rows"],
        width: int,
        seed: int | None,
        segments: int | None = None,
    ) -> None:
        self._width, self._seed = width, seed
        lengths = np.clip(lengths, 1, width).astype(np.min_scalar_type(width))  # sorts faster
        self._by_length = np.argsort(lengths, kind="stable").astype(np.int32)
        values, self._counts = np.unique(lengths, return_counts=True)
        self._firsts = np.cumsum(self._counts) - self._counts
        free = dict(zip(values.tolist(), self._firsts.tolist(), strict=True))
        places, sizes = [], []  # of each kind's sequences in `_by_length`, and of its rows
        counts = dict(zip(free, self._counts.tolist(), strict=True))
        for rows, items in _best_fit(counts, width, segments or width):
            columns = []
            for length, count in items:
                taken = np.arange(free[length], free[length] + rows * count, dtype=np.int32)
                columns.append(taken.reshape(rows, count))
                free[length] += rows * count
            places.append(np.concatenate(columns, axis=1).reshape(-1))
            sizes.append(np.full(rows, len(places[-1]) // rows, np.int32))
        self._places = np.concatenate(places)
        self._offsets = np.concatenate([[0], *sizes]).cumsum(dtype=np.int32)
        self.size = len(self._offsets) - 1
        self.segments = segments or max(int(size[0]) for size in sizes)

    def deal(
        self, epoch: int, steps: Rows, positions: Rows
    ) -> tuple[Int64[np.ndarray, "n segments"], list[int]]:
        """Returns each position's sequences and then -1s, and each step's width."""
        if self._seed is not None:
            positions = permute(positions, self.size, make_key(self._seed, Use.ORDER, epoch))
        at = self._offsets[positions, None] + np.arange(self.segments)
        used = at < self._offsets[positions + 1, None]
        places = self._places[at[used]].astype(np.int64)
        if self._seed is not None:
            group = np.searchsorted(self._firsts, places, "right") - 1
            keys, firsts = fold(make_key(self._seed, Use.POOLS, epoch), group), self._firsts[group]
            places = firsts + permute(places - firsts, self._counts[group], keys)
        draws = np.full(at.shape, -1)
        draws[used] = self._by_length[places]
        return draws, [self._width] * len(steps)


def _best_fit(counts: dict[int, int], width: int, most: int) -> list[_Kind]:
    """Puts each sequence, longest first, in the fullest row that has room.

    It moves all rows of one kind at once, so its time goes by the lengths and not by the rows.
    """
    kinds: dict[int, list[_Kind]] = collections.defaultdict(list)  # by the room that they have left
    rooms: list[int] = []  # the keys of `kinds`, rising

    def put(room: int, kind: _Kind) -> None:
        if room not in kinds:
            bisect.insort(rooms, room)
        kinds[room].append(kind)

    for length, left in sorted(counts.items(), reverse=True):
        while left:
            at = bisect.bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else width
            rows, items = kinds[room].pop() if at < len(rooms) else (left, ())
            places = most - sum(count for _, count in items)
            each = min(room // length, left, places)
            filled = min(rows, left // each)
            left -= filled * each
            if items and filled < rows:
                kinds[room].append((rows - filled, items))
            elif items and not kinds[room]:
                del kinds[room], rooms[at]
            put(0 if each == places else room - each * length, (filled, (*items, (length, each))))
    return [kind for room in rooms for kind in kinds[room]]
