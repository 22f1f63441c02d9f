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
_Pattern = tuple[int, tuple[tuple[int, int], ...]]


class Packing:
    """Decides which lengths share a packed row. `sequences` picks the sequences of those lengths.

    Args:
        segments: The most sequences that a row may hold.
        edges: Where each block of sequences that is packed by itself begins, and then their
            count. By default all are packed together.

    Attributes:
        size: The number of packed rows.
        segments: The most sequences in any packed row.
        blocks: How many packed rows each block makes.
    """

    def __init__(
        self,
        lengths: Int32[np.ndarray, " rows"],
        width: int,
        segments: int | None = None,
        edges: Rows | None = None,
    ) -> None:
        lengths = np.clip(lengths, 1, width).astype(np.min_scalar_type(width))  # sorts faster
        by_length, length_counts, places, sizes, block_rows = [], [], [], [], []
        for first, stop in itertools.pairwise(
            [0, len(lengths)] if edges is None else edges.tolist()
        ):
            by_length.append(
                first + np.argsort(lengths[first:stop], kind="stable").astype(np.int32)
            )
            values, counts = np.unique(lengths[first:stop], return_counts=True)
            firsts = first + Offsets(counts).edges[:-1]
            free = dict(zip(values.tolist(), firsts.tolist(), strict=True))
            patterns = _best_fit(
                dict(zip(free, counts.tolist(), strict=True)), width, segments or width
            )
            for rows, items in patterns:
                columns = []
                for length, count in items:
                    taken = np.arange(free[length], free[length] + rows * count, dtype=np.int32)
                    columns.append(taken.reshape(rows, count))
                    free[length] += rows * count
                places.append(np.concatenate(columns, axis=1).reshape(-1))
                sizes.append(np.full(rows, len(places[-1]) // rows, np.int32))
            length_counts.append(counts)
            block_rows.append(sum(rows for rows, _ in patterns))
        self._by_length = np.concatenate(by_length)
        self._length_groups = Offsets(np.concatenate(length_counts))
        self._places = np.concatenate(places)  # of each row's sequences, in `_by_length`
        self._offsets = np.concatenate([[0], *sizes]).cumsum(dtype=np.int32)
        self.size, self.blocks = len(self._offsets) - 1, Offsets(block_rows)
        self.segments = segments or max(int(size[0]) for size in sizes)

    def counts(self) -> Int32[np.ndarray, " packed"]:
        """Returns how many sequences each packed row holds."""
        return np.diff(self._offsets)

    def sequences(self, rows: Rows, key: Key | None) -> Int64[np.ndarray, "n segments"]:
        """Returns the sequences in each of these packed rows, padded with -1.

        Args:
            key: Shuffles the sequences of one length. There is one, or one for each row.
        """
        at = self._offsets[rows, None] + np.arange(self.segments)
        used = at < self._offsets[rows + 1, None]
        places = self._places[at[used]].astype(np.int64)
        if key is not None:
            owners = np.nonzero(used)[0] if len(key[0]) > 1 else slice(None)
            group, within = self._length_groups.locate(places)
            keys, edges = fold((key[0][owners], key[1][owners]), group), self._length_groups.edges
            places = edges[group] + permute(within, edges[group + 1] - edges[group], keys)
        found = np.full(at.shape, -1)
        found[used] = self._by_length[places]
        return found


class PackedRows(Unbucketed):
    """Batches packed rows in `order`. Each slot's draws are the members packed into it."""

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


def _best_fit(counts: dict[int, int], width: int, max_segments: int) -> list[_Pattern]:
    """Packs by best fit decreasing: each sequence, longest first, joins the fullest row with room.

    It fills all rows of one pattern at once, so its time grows only with the distinct lengths.
    """
    patterns: dict[int, list[_Pattern]] = collections.defaultdict(list)  # by the room left
    rooms: list[int] = []  # the keys of `patterns`, rising

    def put(room: int, pattern: _Pattern) -> None:
        if room not in patterns:
            bisect.insort(rooms, room)
        patterns[room].append(pattern)

    for length, left in sorted(counts.items(), reverse=True):
        while left:
            at = bisect.bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else width
            rows, items = patterns[room].pop() if at < len(rooms) else (left, ())
            places = max_segments - sum(count for _, count in items)
            each = min(room // length, left, places)
            filled = min(rows, left // each)
            left -= filled * each
            if items and filled < rows:
                patterns[room].append((rows - filled, items))
            elif items and not patterns[room]:
                del patterns[room], rooms[at]
            put(0 if each == places else room - each * length, (filled, (*items, (length, each))))
    return [pattern for room in rooms for pattern in patterns[room]]
