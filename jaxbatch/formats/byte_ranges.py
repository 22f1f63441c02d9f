"""Turns stretches of rows into ranges of bytes, and reads ranges out of cached blocks."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch.formats.stored import Counts, RawArray, unchanged
from jaxbatch.formats.turns import Turns
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.spans import Span, spans_of
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import MAX_THREADS, thread_map

_ROUND_BYTES = 2**27  # of the blocks that are fetched from a remote store at once
_turns = Turns()


class ByteRanges(NamedTuple):
    """`sizes` bytes go from `offsets` to `places` in a buffer."""

    offsets: Counts
    places: Counts
    sizes: Counts

    @classmethod
    def end_to_end(cls, offsets: Counts, sizes: Counts) -> "ByteRanges":
        """Lays ranges out one after another. Those that touch become one."""
        offsets, sizes = offsets[sizes > 0], sizes[sizes > 0]
        touching = offsets[1:] == (offsets + sizes)[:-1]
        if touching.any():
            firsts = np.flatnonzero(np.concatenate([[True], ~touching]))
            offsets, sizes = offsets[firsts], np.add.reduceat(sizes, firsts)
        return cls(offsets, np.cumsum(sizes) - sizes, sizes)

    def cut(self, block_bytes: int) -> tuple[Counts, "ByteRanges"]:
        """Cuts the ranges at the ends of blocks. Returns each piece's block and its range there.

        >>> blocks, pieces = ByteRanges.end_to_end(np.array([7]), np.array([5])).cut(10)
        >>> blocks.tolist(), pieces.spans()
        ([0, 1], [(7, 0, 3), (0, 3, 5)])
        """
        stops = self.offsets + self.sizes
        firsts, within = np.divmod(self.offsets, block_bytes)
        if (within + self.sizes <= block_bytes).all():
            return firsts, self._replace(offsets=within)
        counts = (stops - 1) // block_bytes - firsts + 1
        owners = np.arange(len(counts)).repeat(counts)
        blocks = (firsts - (np.cumsum(counts) - counts))[owners] + np.arange(len(owners))
        starts = np.maximum(self.offsets[owners], blocks * block_bytes)
        sizes = np.minimum(stops[owners], (blocks + 1) * block_bytes) - starts
        places = (self.places - self.offsets)[owners] + starts
        return blocks, ByteRanges(starts - blocks * block_bytes, places, sizes)

    def spans(self, shift: int | Counts = 0) -> list[Span]:
        """Returns the ranges as storage takes them, with `shift` added to their offsets."""
        return list(spans_of(self.offsets + shift, self.places, self.sizes))


def room_for(array: RawArray, starts: Counts, counts: Counts) -> tuple[np.ndarray, ByteRanges]:
    """Returns an empty array for stretches of rows, and their ranges in the array's C order."""
    out = np.empty((counts.sum(), *array.shape[1:]), array.dtype)
    size = np.int64(array.row_bytes)
    return out, ByteRanges.end_to_end(starts * size, counts * size)


def bytes_in(array: np.ndarray) -> np.ndarray:
    """Returns the bytes of an array in C order, which are a view if it lies in that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Blocks(NamedTuple):
    """Bytes that are costly to get out of `files`, and are therefore cached in blocks of `size`."""

    files: Sequence[StoredFile]
    name: Key  # tells them from all else that is cached of those files
    size: int
    load: Callable[[int], np.ndarray]  # gives a block's values, by its number

    @property
    def key(self) -> Key:
        """What a block's key holds before its number."""
        return (*self.name, *(file.key for file in self.files), self.size)

    def read(self, ranges: ByteRanges, out: np.ndarray, cache: Cache) -> None:
        """Fills the ranges of `out`."""
        blocks, pieces = ranges.cut(self.size)
        key, buffer, wanted = self.key, bytes_in(out).data, collections.defaultdict(list)
        for block, (offset, place, stop) in zip(blocks.tolist(), pieces.spans(), strict=True):
            wanted[block].append((offset, buffer[place:stop]))

        def fetch(block: int) -> None:
            values = cache.get(
                (*key, block), lambda: bytes_in(self.load(block)), costly=True, used=0
            )
            for offset, room in wanted[block]:
                room[:] = values.data[offset : offset + len(room)]

        with unchanged(self.files):
            with _turns.take(len(blocks)):
                missing = [
                    b for b, parts in wanted.items() if not cache.copy_parts((*key, b), parts)
                ]
            if self.files[0].is_remote:
                thread_map(fetch, missing, min(max(_ROUND_BYTES // self.size, 1), MAX_THREADS))
                return
            for block in missing:
                fetch(block)
