"""Packs whole sequences into rows of one width, by a plan made from all their lengths.

Saved states depend on the plan, ties included, so it may never change.
"""

import bisect
import collections
import itertools

import numpy as np
from jaxtyping import Int32, Int64

from jaxbatch.offsets import Offsets
from jaxbatch.permutation import Key, Use, fold, make_key, permute
from jaxbatch.plan.grouping import Unbucketed
from jaxbatch.plan.orders import Order
from jaxbatch.sources.core.protocol import Rows

# Rows that are packed alike: how many there are, and each length in them with its count.
_Kind = tuple[int, tuple[tuple[int, int], ...]]


class Packing:
    """Says which lengths share a row, and leaves open which sequences have them.

    Args:
        segments: The most sequences that a row may hold.
        edges: Where each stretch of sequences that is packed by itself begins, and then their
            count. By default all are packed together.

    Attributes:
        size: The packed rows.
        segments: The most sequences in one of them.
        stretches: How many packed rows each stretch makes.
    """

    def __init__(
        self,
        lengths: Int32[np.ndarray, " rows"],
        width: int,
        segments: int | None = None,
        edges: Rows | None = None,
    ) -> None:
        lengths = np.clip(lengths, 1, width).astype(np.min_scalar_type(width))  # sorts faster
        by_length, alike, places, sizes, made = [], [], [], [], []
        for first, stop in itertools.pairwise(
            [0, len(lengths)] if edges is None else edges.tolist()
        ):
            by_length.append(
                first + np.argsort(lengths[first:stop], kind="stable").astype(np.int32)
            )
            values, counts = np.unique(lengths[first:stop], return_counts=True)
            firsts = first + Offsets(counts).edges[:-1]
            free = dict(zip(values.tolist(), firsts.tolist(), strict=True))
            kinds = _best_fit(
                dict(zip(free, counts.tolist(), strict=True)), width, segments or width
            )
            for rows, items in kinds:
                columns = []
                for length, count in items:
                    taken = np.arange(free[length], free[length] + rows * count, dtype=np.int32)
                    columns.append(taken.reshape(rows, count))
                    free[length] += rows * count
                places.append(np.concatenate(columns, axis=1).reshape(-1))
                sizes.append(np.full(rows, len(places[-1]) // rows, np.int32))
            alike.append(counts)
            made.append(sum(rows for rows, _ in kinds))
        self._by_length, self._alike = np.concatenate(by_length), Offsets(np.concatenate(alike))
        self._places = np.concatenate(places)  # of each row's sequences, in `_by_length`
        self._offsets = np.concatenate([[0], *sizes]).cumsum(dtype=np.int32)
        self.size, self.stretches = len(self._offsets) - 1, Offsets(made)
        self.segments = segments or max(int(size[0]) for size in sizes)

    def counts(self) -> Int32[np.ndarray, " packed"]:
        """Returns how many sequences each packed row holds."""
        return np.diff(self._offsets)

    def sequences(self, rows: Rows, key: Key | None) -> Int64[np.ndarray, "n segments"]:
        """Returns each packed row's sequences, then -1s.

        Args:
            key: Shuffles the sequences of one length. There is one, or one for each row.
        """
        at = self._offsets[rows, None] + np.arange(self.segments)
        used = at < self._offsets[rows + 1, None]
        places = self._places[at[used]].astype(np.int64)
        if key is not None:
            whose = np.nonzero(used)[0] if len(key[0]) > 1 else slice(None)
            group, within = self._alike.locate(places)
            keys, edges = fold((key[0][whose], key[1][whose]), group), self._alike.edges
            places = edges[group] + permute(within, edges[group + 1] - edges[group], keys)
        found = np.full(at.shape, -1)
        found[used] = self._by_length[places]
        return found


class Packed(Unbucketed):
    """Batches packed rows in the given `order` of them. Its draws are the members themselves."""

    def __init__(
        self, packing: Packing, order: Order, seed: int | None, batch_size: int, drop_last: bool
    ) -> None:
        super().__init__(order, None, batch_size, drop_last)
        self._packing, self._seed, self.segments = packing, seed, packing.segments

    def draws_in(self, epoch: int, batches: Rows, at: Rows, slots: Rows, skip: int) -> Rows:
        positions = super().draws_in(epoch, batches, at, slots, skip)
        draws, real = np.full((len(positions), self.segments), -1), positions >= 0
        rows = self._order.rows(epoch, positions[real])
        key = None if self._seed is None else make_key(self._seed, Use.POOLS, epoch)
        draws[real] = self._packing.sequences(rows, key)
        return draws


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
