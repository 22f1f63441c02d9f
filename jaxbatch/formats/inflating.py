"""The inflated bytes of a compressed stream, as a column of cached blocks."""

import io
from collections.abc import Callable, Iterator

import numpy as np

from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.stored_file import StoredFile

BLOCK_BYTES = 2**20


class InflatedBlocks(Blocks):
    """A stream has no way in but its start, so all of its blocks are one group.

    Args:
        inflate: Yields the stream's bytes, `BLOCK_BYTES` at a time.
    """

    def __init__(
        self, cache: Cache, file: StoredFile, name: Key, inflate: Callable[[], Iterator[bytes]]
    ) -> None:
        super().__init__(cache, [file], name)
        self._inflate = inflate

    def group_of(self, block: int) -> int:
        return 0

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        for block, data in enumerate(self._inflate()):
            yield block, np.frombuffer(data, np.uint8)

    def column(self, size: int) -> BlockColumn:
        """Returns the stream's bytes, given how many there are."""
        return BlockColumn((size,), np.dtype(np.uint8), BLOCK_BYTES, self)


class InflatingReader(io.RawIOBase):
    """Reads a stream of unknown size, and caches each block that it passes.

    A seek to an earlier block inflates the stream again from its start.
    """

    def __init__(self, blocks: InflatedBlocks) -> None:
        self._blocks, self._position = blocks, 0
        self._rest: Iterator[tuple[int, np.ndarray]]
        self._restart()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        while whence == io.SEEK_END and self._advance():
            pass
        self._position = offset + (0, self._position, self._start + len(self._data))[whence]
        return self._position

    def read(self, size: int, /) -> bytes:  # type: ignore[override]
        if self._position < self._start:
            self._restart()
        data = self._data[self._position - self._start :][:size].tobytes()
        while len(data) < size and self._advance():
            data += self._data[max(self._position - self._start, 0) :][: size - len(data)].tobytes()
        self._position += len(data)
        return data

    def close(self) -> None:
        self._rest = iter(())  # which closes the file
        super().close()

    def _restart(self) -> None:
        self._rest, self._start, self._data = self._blocks.load_group(0), 0, memoryview(b"")

    def _advance(self) -> bool:
        """Moves on to the next block, if there is one."""
        for block, values in self._rest:
            self._blocks.cache.put_aside(self._blocks.key(block), values)
            self._start, self._data = block * BLOCK_BYTES, values.data
            return True
        return False
