"""Columns whose rows come in blocks that are costly to get, such as compressed chunks."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxbatch.columns.column import Column
from jaxbatch.errors import DataError, SourceError
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.read_lock import ReadLock
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache, Key, copy_parts
from jaxbatch.storage.cache_folder import Destination
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import StoredFile, unchanged
from jaxbatch.threads import MAX_THREADS, check_cancelled, holding, thread_map

_ROUND_BYTES = 2**27  # of the blocks that are fetched from a remote store at once
_read_lock = ReadLock(50e-6)  # A few kilobytes from the page cache take a third of this.


class Blocks:
    """Loads each block once, and keeps it in memory and in the cache's folder.

    Blocks that can only be decoded one after another form a group. A subclass for such a format
    overrides `group_of` and `load_group`.

    Args:
        files: Those that the blocks come from. A read checks that they are unchanged.
        name: Tells these blocks from all else that is cached of those files. Change it whenever
            the blocks' contents change, since earlier runs have left theirs in the folder.
        load_block: Returns a block's rows, given its number.

    Attributes:
        threads: How many groups are loaded at once.
    """

    def __init__(
        self,
        cache: Cache,
        files: Sequence[StoredFile],
        name: Key,
        load_block: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        self.cache, self.files, self._name, self._load_block = cache, files, name, load_block
        self.is_remote = any(file.is_remote for file in files)
        self.threads = MAX_THREADS if self.is_remote else 1

    def key(self, block: int) -> Key:
        """Returns a block's key in the cache."""
        return (*self._prefix, block)

    def persists(self, block: int) -> bool:
        """Whether a block is worth keeping in the folder."""
        return True

    def group_of(self, block: int) -> int:
        """Returns the number of a block's group."""
        return block

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the number and contents of each block in a group. None is a view of more."""
        assert self._load_block is not None
        yield group, self._load_block(group)

    def copy(self, blocks: Numbers, spans: Spans, out: np.ndarray) -> None:
        """Copies each span of bytes, which lies within its block, to its place in `out`."""
        buffer, cache = bytes_in(out).data, self.cache
        blocks, spans = cache.gather(self.key, blocks, spans, buffer)
        wanted = {
            block: [(offset, buffer[place:stop]) for offset, place, stop in own]
            for block, own in spans.by_part(blocks)
        }
        missing: dict[int, list[int]] = collections.defaultdict(list)  # by group

        with unchanged(self.files):
            with _read_lock.held_for(len(blocks)):
                for block, parts in wanted.items():
                    if not cache.copy_parts(self.key(block), parts):
                        missing[self.group_of(block)].append(block)
            thread_map(lambda own: self._load(own, wanted), missing.values(), self.threads)

    def load(self, blocks: list[int]) -> None:
        """Brings some blocks of one group into the cache, if they are not there."""
        if blocks:
            self._load(blocks, collections.defaultdict(tuple))

    def _load(self, blocks: list[int], wanted: Mapping[int, Sequence[Destination]]) -> None:
        """Loads the group that these blocks are in, and copies what is wanted of them."""
        cache, group = self.cache, self.group_of(blocks[0])
        with holding(cache.lock((self._prefix, group))):
            # Another thread may have loaded it while this one waited.
            lacking = {b for b in blocks if not cache.copy_parts(self.key(b), wanted[b])}
            try:
                for block, values in self.load_group(group) if lacking else ():
                    check_cancelled()
                    if block in lacking or not cache.has(self.key(block)):
                        values = np.ascontiguousarray(values)
                        cache.put(self.key(block), values, persist=self.persists(block))
                    if block in lacking:
                        copy_parts(values, wanted[block])
                        lacking.remove(block)
            except DataError as error:  # Damage to a later block spoils only that block's rows.
                if lacking or isinstance(error, SourceError):
                    raise

    @functools.cached_property
    def _prefix(self) -> Key:
        return (*self._name, *(file.key for file in self.files))


class BlockColumn(Column):
    """Rows in cached `blocks`, which have `block_rows` each: one count for all, or one for each."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, block_rows: int | Numbers, blocks: Blocks
    ) -> None:
        super().__init__(shape, dtype)
        self.block_rows, self.blocks = block_rows, blocks
        self.bottleneck = "latency" if blocks.is_remote else "cpu"
        largest = int(np.max(block_rows, initial=0)) * self.row_bytes
        blocks.threads = min(blocks.threads, _ROUND_BYTES // max(largest, 1) or 1)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_edges"}

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        out = self.empty(counts.sum(), out)
        if out.size:
            blocks, pieces = Spans.end_to_end(starts, counts).merged().cut(self._edges)
            self.blocks.copy(blocks, pieces.times(self.row_bytes), out)
        return out

    @functools.cached_property
    def _edges(self) -> Numbers:
        if isinstance(self.block_rows, int):
            return Offsets([len(self)]).split(self.block_rows).edges
        return Offsets(np.asarray(self.block_rows)).edges
