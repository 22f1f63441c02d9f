"""Keeps a column's decoded blocks in the cache, so that each is fetched and inflated once."""

import collections
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int64, UInt8

from jaxbatch.formats.table_parts import LoadedPart, Part
from jaxbatch.offsets import Offsets
from jaxbatch.sources.tables.columns import Column
from jaxbatch.storage import cache_folder
from jaxbatch.storage.cache import Cache, CacheDir, Key
from jaxbatch.threads import MAX_THREADS, check_cancelled, thread_map

Numbers = Int64[np.ndarray, " n"]
Wanted = Mapping[int, Sequence[cache_folder.Part]]  # by block: offsets, and the buffers to fill


class Layout:
    """Numbers the rows, groups and blocks of all parts. A block is a piece of a group.

    Attributes:
        cache: The table's cache.
        overflow: Takes what need not stay in memory: the folder alone, if there is one.
        rows, blocks: The rows of each part, and of each block.
        groups: The blocks of each group.
        is_loaded: Whether any row can be had without decoding its neighbours.
    """

    def __init__(self, parts: Sequence[Part], cache: Cache, cache_dir: CacheDir) -> None:
        self.parts, self.cache = parts, cache
        self.overflow = cache if cache_dir is False else Cache(0, cache_dir)
        self.is_loaded = all(isinstance(part, LoadedPart) for part in parts)
        self.is_remote = any(part.file is not None and part.file.is_remote for part in parts)
        self.rows = Offsets([int(part.groups.sum()) for part in parts])
        self.part_groups = Offsets([len(part.groups) for part in parts])
        self.group_rows = np.concatenate([part.groups for part in parts])
        piece = np.repeat([part.piece_rows for part in parts], np.diff(self.part_groups.edges))
        self.groups = Offsets(-(-self.group_rows // piece))
        group, within = self.groups.locate(np.arange(self.groups.total))
        self.blocks = Offsets(
            np.minimum(self.group_rows[group] - within * piece[group], piece[group])
        )
        self._part_of_block = self.part_groups.locate(group)[0]
        self._first_blocks = self.groups.edges[self.part_groups.edges].tolist()
        self._file_keys = [part.file.key if part.file else "" for part in parts]

    def key(self, form: str, column: Column, block: int) -> Key:
        """Names a block in a way that does not depend on the other files."""
        part = self._part_of_block[block]
        own, size = block - self._first_blocks[part], self.parts[part].piece_rows
        return form, self._file_keys[part], column.key, size, own

    def is_costly(self, block: int) -> bool:
        """Whether a block is worth keeping in the folder."""
        return not isinstance(self.parts[self._part_of_block[block]], LoadedPart)

    def pieces(self, column: Column, group: int) -> Iterator[tuple[int, Any]]:
        """Yields each block of a group, with its Arrow array."""
        part, own = (int(found[0]) for found in self.part_groups.locate(np.array([group])))
        arrays = self.parts[part].pieces(own, column.leaves[part]) if self.group_rows[group] else ()
        for block, array in enumerate(arrays, int(self.groups.edges[group])):
            check_cancelled()
            yield block, array

    def each(self, call: Callable[[int], Any], items: Iterable[int]) -> list[Any]:
        """Works on several groups at once. Arrow releases the GIL while it decodes."""
        most = MAX_THREADS if self.is_remote else min(os.cpu_count() or 1, 8)
        return thread_map(call, items, most) if not self.is_loaded else [*map(call, items)]

    def take(self, column: Column, rows: Numbers) -> Iterator[tuple[Numbers, Any]]:
        """Yields the places of the rows that each loaded part holds, and their Arrow array."""
        for number, places, own in self.rows.group(rows):
            part = self.parts[number]
            assert isinstance(part, LoadedPart)
            with part.reading():
                yield places, part.take(own, column.leaves[number])

    def row_name(self, row: int) -> str:
        """Names a row by its file and its number there."""
        part, own = self.rows.locate(np.array([row]))
        return self.parts[part[0]].row_name(int(own[0]))


class Blocks:
    """One column's blocks.

    Args:
        form: Names the layout of an entry, and its version.
        encode: Makes an entry from an Arrow array and the numbers of its rows.
    """

    def __init__(
        self,
        layout: Layout,
        column: Column,
        form: str,
        encode: Callable[[Any, Numbers], np.ndarray],
    ) -> None:
        self._layout, self._column, self._form, self._encode = layout, column, form, encode
        self._keys: dict[int, Key] = {}
        self._locks: dict[int, threading.Lock] = {}

    def keep(self, cache: Cache, block: int, entry: np.ndarray) -> None:
        """Stores an entry."""
        # `get` counts what is loaded again and again, and warns. An entry must own its bytes.
        cache.get(self._key(block), entry.copy, costly=self._layout.is_costly(block), used=0)

    def gather(
        self, blocks: Numbers, offsets: Numbers, sizes: Numbers, spare: int = 0
    ) -> UInt8[np.ndarray, " total"]:
        """Returns these ranges of bytes end to end, and then `spare` zeros."""
        ends = np.cumsum(sizes)
        out = np.zeros(int(ends[-1]) + spare, np.uint8)
        apart = (np.diff(blocks) != 0) | (np.diff(offsets) != sizes[:-1])
        firsts = np.flatnonzero(np.append(True, apart))
        starts = (ends - sizes)[firsts]
        ranges = [blocks[firsts], offsets[firsts], starts, np.append(starts[1:], ends[-1])]
        wanted, room = collections.defaultdict(list), out.data
        for block, offset, start, stop in np.column_stack(ranges).tolist():
            if stop > start:
                wanted[block].append((offset, room[start:stop]))
        self.copy(wanted)
        return out

    def copy(self, wanted: Wanted) -> None:
        """Fills buffers from the cache, or else by decoding."""
        cache = self._layout.cache
        absent = [b for b, parts in wanted.items() if not cache.copy_parts(self._key(b), parts)]
        by_group = collections.defaultdict(list)
        groups = self._layout.groups.locate(np.array(absent, np.int64))[0]
        for group, block in zip(groups.tolist(), absent, strict=True):
            by_group[group].append(block)

        def decode(group: int) -> None:
            with self._locks.setdefault(group, threading.Lock()):
                # Another thread may have decoded it while this one waited.
                if all(cache.copy_parts(self._key(b), wanted[b]) for b in by_group[group]):
                    return
                for block, array in self._layout.pieces(self._column, group):
                    rows = np.arange(*self._layout.blocks.edges[block : block + 2])
                    entry = self._encode(array, rows)
                    self.keep(cache, block, entry)
                    data = cache_folder.bytes_of(entry)
                    for offset, room in wanted.get(block, ()):
                        room[:] = data[offset : offset + len(room)]

        self._layout.each(decode, by_group)

    def _key(self, block: int) -> Key:
        if block not in self._keys:
            self._keys[block] = self._layout.key(self._form, self._column, block)
        return self._keys[block]
