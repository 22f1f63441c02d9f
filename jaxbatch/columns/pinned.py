"""Keeps rows in memory for good: a whole column if it fits, or else single rows while they do."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped, UInt8

from jaxbatch.columns.column import Column, ComputedColumn, Lengths, gather, scatter
from jaxbatch.columns.ragged import Packed, Ragged, frame_layout
from jaxbatch.errors import DataError, SourceError
from jaxbatch.offsets import Numbers, Offsets, expand, part_of
from jaxbatch.storage.cache import ENTRY_BYTES, Cache
from jaxbatch.storage.spans import Spans
from jaxbatch.threads import check_cancelled, thread_map

_BLOCK_BYTES = 2**18  # what moves into memory at a time, so that the first batch need not wait
_ROUND_BYTES = 2**24  # of the blocks that are read in one call
_ROW_COST_BYTES = 2**14  # reading one row by itself takes as long as this much of a block
_EMPTY, _LOADING, _FILLED, _BAD = range(4)  # the states of a block
_FIRST_SLAB_BYTES, _LARGEST_SLAB_BYTES = 2**22, 2**26


class _Room(NamedTuple):
    """Memory for a whole column. The system gives it pages only as they are filled."""

    array: Shaped[np.ndarray, "frames ..."]
    blocks: Offsets
    states: UInt8[np.ndarray, " blocks"]
    reads: Int64[np.ndarray, " blocks"]  # of single rows
    complete: threading.Event
    lock: threading.Lock


class PinnedColumn(Column):
    """Keeps a column in one array if the cache has room for all of it, and else reads through.

    A block moves in when one of its rows is first read. A block with a bad row never does, so that
    the row spoils no other.

    Args:
        parts: The rows in each file or other part. No block spans two.
        block_rows: The most rows in a block, by default those of 256 KiB.
        deferred: Whether a block waits until reading its rows singly has cost as much as reading
            all of it would. The first batch after a start or a resume then reads little.
        load_whole: Whether to load the whole column in one step instead.
        nbytes: The memory that it takes, if its rows are objects that take more than the array.
    """

    def __init__(
        self,
        column: Column,
        cache: Cache,
        *,
        parts: Numbers | None = None,
        block_rows: int | None = None,
        deferred: bool = False,
        load_whole: bool = False,
        nbytes: int | None = None,
    ) -> None:
        super().__init__(column.shape, column.dtype)
        self.column, self.lengths, self.block_rows = column, column.lengths, column.block_rows
        self._cache, self._key, self._nbytes = cache, object(), nbytes or column.nbytes
        self._parts = np.array([len(column)]) if parts is None else parts
        self._most_rows = block_rows or max(_BLOCK_BYTES * len(column) // max(self._nbytes, 1), 1)
        self._deferred, self._load_whole = deferred, load_whole
        self._lines, self._frame = frame_layout(column.shape[1:])

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def fits(self) -> bool:
        """Whether the cache has set memory aside for it. Asking does so, if there is room."""
        return self._room() is not None

    @property
    def bottleneck(self) -> Any:  # type: ignore[override]
        return "memory" if self.fits else self.column.bottleneck

    def in_memory(self) -> np.ndarray | None:
        """Returns all rows of a fixed size, once they are there."""
        room = self._room()
        return room.array if room is not None and room.complete.is_set() else None

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Any:
        room = self._room()
        if room is None or not (room.complete.is_set() or self._holds(room, rows)):
            return self.column.take(rows, out)
        if self.lengths is None:
            return gather(room.array, rows, out)
        starts, lengths = self.column.ranges_of(rows)
        return Packed.within(room.array, starts * self._lines, lengths, self.shape[1:])

    def load_now(self) -> None:
        """Moves all blocks in, if the column fits."""
        if (room := self._room()) is not None:
            self._fill(room, np.arange(len(room.states)))

    def _room(self) -> _Room | None:
        return self._cache.pin(self._key, self._nbytes, self._allocate)

    def _allocate(self) -> _Room:
        # One more frame, of zeros, lets variable-length rows be gathered and padded in one step.
        frames = len(self) if self.lengths is None else self.column.starts[-1] * self._lines + 1
        array, complete = np.zeros((frames, *self._frame), self.dtype), threading.Event()
        blocks = Offsets([]) if self._load_whole else Offsets(self._parts).split(self._most_rows)
        if self._load_whole:
            self.column.load(array)
            complete.set()
        count = len(blocks.counts)
        states, reads = np.zeros(count, np.uint8), np.zeros(count, np.int64)
        return _Room(array, blocks, states, reads, complete, threading.Lock())

    def _holds(self, room: _Room, rows: Numbers) -> bool:
        """Moves in the rows' blocks that are due. Returns whether all of them are then there."""
        blocks = part_of(room.blocks.edges, rows)
        absent = blocks[room.states[blocks] != _FILLED]
        if not absent.size:
            return True
        due, counts = np.unique(absent, return_counts=True)
        if self._deferred:
            room.reads[due] += counts
            rows_in = room.blocks.edges[due + 1] - room.blocks.edges[due]
            needed = np.minimum(self._block_bytes(room, due) // _ROW_COST_BYTES, rows_in)
            due = due[room.reads[due] >= needed]
        self._fill(room, due)
        return bool((room.states[absent] == _FILLED).all())

    def _fill(self, room: _Room, blocks: Numbers) -> None:
        """Loads those of the blocks that no other thread has taken on."""
        with room.lock:
            mine = blocks[room.states[blocks] == _EMPTY]
            room.states[mine] = _LOADING
        try:
            rounds = self._block_bytes(room, mine).cumsum() // _ROUND_BYTES
            for some in np.split(mine, np.flatnonzero(np.diff(rounds)) + 1) if mine.size else ():
                self._load_blocks(room, some)
        finally:
            room.states[mine[room.states[mine] == _LOADING]] = _EMPTY
        if mine.size and room.states.min() == room.states.max() == _FILLED:
            room.complete.set()

    def _load_blocks(self, room: _Room, blocks: Numbers) -> None:
        check_cancelled()
        firsts, stops = room.blocks.edges[blocks], room.blocks.edges[blocks + 1]
        try:
            values = self.column.take(expand(firsts, stops - firsts))
        except SourceError:
            raise
        except DataError:
            if len(blocks) == 1:
                room.states[blocks] = _BAD
            for half in np.array_split(blocks, 2) if len(blocks) > 1 else ():
                self._load_blocks(room, half)
            return
        if self.lengths is not None:
            firsts, stops = (self.column.starts[rows] * self._lines for rows in (firsts, stops))
            values = values.frames()
        scatter(values, Spans(firsts, firsts, stops - firsts), room.array)
        room.states[blocks] = _FILLED

    def _block_bytes(self, room: _Room, blocks: Numbers) -> Numbers:
        firsts, stops = room.blocks.edges[blocks], room.blocks.edges[blocks + 1]
        if self.lengths is not None:
            firsts, stops = self.column.starts[firsts], self.column.starts[stops]
        return (stops - firsts) * self.row_bytes


class RowColumn(PinnedColumn):
    """Variable-length rows that are loaded one by one, such as a file each.

    If they do not all fit in memory, it keeps those that are read first.

    Args:
        load_row: Returns a row's array, given its number.
        threads: How many rows are loaded at once.
    """

    def __init__(
        self,
        shape: tuple[Any, ...],
        dtype: np.dtype,
        lengths: Lengths,
        load_row: Callable[[int], np.ndarray],
        cache: Cache,
        threads: int = 1,
    ) -> None:
        self._load_row, self._threads, self._kept = load_row, threads, SlabCache(cache)
        super().__init__(ComputedColumn(shape, dtype, self._load, lengths), cache, block_rows=1)
        self._room()  # A column that is made later gets what is left.

    def _load(self, rows: Numbers) -> Ragged:
        numbers, room = rows.tolist(), 0 if self.fits else self._kept.room
        arrays = [*map(self._kept.arrays.get, numbers)]
        missing = [at for at, array in enumerate(arrays) if array is None]
        loaded = thread_map(lambda at: self._load_row(numbers[at]), missing, self._threads)
        for at, array in zip(missing, loaded, strict=True):
            arrays[at] = array
            if array.nbytes + ENTRY_BYTES <= room:
                self._kept.put(numbers[at], array)
        return Ragged(arrays, self.column.ranges_of(rows)[1], self.shape[1:], self.dtype)


def pinned_if_local(column: Column, cache: Cache, parts: Numbers) -> Column:
    """Pins a column that is read from local files. A remote one is cached as it is fetched."""
    return column if column.bottleneck == "latency" else PinnedColumn(column, cache, parts=parts)


class SlabCache:
    """Keeps arrays, such as decoded pictures, until the cache is full. It then keeps those it has.

    Each is wanted once an epoch, so to replace one by another would gain nothing. Filling memory
    is mostly page faults, so the arrays lie side by side in slabs, which get huge pages.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache, self._key = cache, object()

    @property
    def room(self) -> int:
        """About how many more bytes it would take."""
        return len(self._slabs.free) + self._cache.budget.pinnable

    @property
    def arrays(self) -> Mapping[Hashable, np.ndarray]:
        """What it holds, none of which can be written to."""
        return self._slabs.arrays

    def put(self, key: Hashable, array: np.ndarray) -> None:
        """Keeps a copy, if there is room."""
        slabs, size = self._slabs, math.ceil(array.nbytes / 16) * 16  # which keeps any type aligned
        with self._cache.lock((self._key, "put")):
            if key in slabs.arrays or not self._make_room(slabs, size + ENTRY_BYTES):
                return
            # What stands for Python's share is never touched, so it takes no memory itself.
            memory, slabs.free = slabs.free[:size], slabs.free[size:-ENTRY_BYTES]
        copy = np.ndarray(array.shape, array.dtype, memory)
        copy[...] = array
        copy.flags.writeable = False
        slabs.arrays[key] = copy

    @property
    def _slabs(self) -> "_Slabs":
        slabs = self._cache.pin(self._key, 0, _Slabs)
        assert slabs is not None  # since it asked for no bytes
        return slabs

    def _make_room(self, slabs: "_Slabs", needed: int) -> bool:
        if needed <= len(slabs.free):
            return True
        usual = min(_FIRST_SLAB_BYTES << min(slabs.count, 8), _LARGEST_SLAB_BYTES)
        size = max(min(max(usual, 8 * needed), self._cache.budget.pinnable), needed)
        slab = self._cache.pin((self._key, slabs.count), size, lambda: np.empty(size, np.uint8))
        if slab is not None:
            slabs.free, slabs.count = slab, slabs.count + 1
        return slab is not None


class _Slabs:
    """What a `SlabCache` holds in one process."""

    def __init__(self) -> None:
        self.arrays: dict[Hashable, np.ndarray] = {}
        self.free, self.count = np.empty(0, np.uint8), 0
