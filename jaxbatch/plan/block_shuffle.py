"""A shuffle that reads only a window of the data at a time."""

import dataclasses

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.offsets import Offsets, part_of
from jaxbatch.permutation import MAX_SIZE, Use, fold, make_key, permute, unpermute
from jaxbatch.plan.orders import Order
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Rows
from jaxbatch.sources.core.runs import Ranges

_DEFAULT_BLOCK_ROWS, _MAX_BLOCKS = 256, 2**24
_WINDOW_BYTES, _MIN_WINDOW = 2**28, 8

Edges = Int64[np.ndarray, " blocks+1"]  # each block's first row, and then the size


@dataclasses.dataclass(frozen=True)
class BlockShuffle:
    """An order for data that outgrows the cache: it shuffles blocks, then rows within windows.

    Every row comes once an epoch, and a block is needed only during its window.

    Args:
        block: The neighbouring rows in a block. By default the blocks are those that the data is
            stored in, such as HDF5 chunks or Parquet row groups, or else 256 rows.
        window: The blocks whose rows are shuffled together. By default about 256 MiB of rows, and
            at least 8 blocks.

    >>> loader = jb.Loader({"x": np.arange(12)}, 4, order=BlockShuffle(block=2, window=2))
    >>> len(set((loader[0]["x"] // 2).tolist()))
    2
    """

    block: int | None = None
    window: int | None = None

    def edges(self, source: Description) -> Edges:
        """Returns the first row of each of a source's blocks, and then its size."""
        block: int | Rows | None = source.block_rows if self.block is None else self.block
        if not isinstance(block, np.ndarray):
            block = arguments.integer("block", _DEFAULT_BLOCK_ROWS if block is None else block, 1)
            if source.size // block > _MAX_BLOCKS:
                raise ValueError(
                    f"Blocks of {block:,} rows make more than the limit of {_MAX_BLOCKS:,} blocks. "
                    f"Use block={-(-source.size // _MAX_BLOCKS)} or more."
                )
        edges = dataclasses.replace(source, block_rows=block).block_edges()
        assert edges is not None
        return edges

    def window_for(self, edges: Edges, row_bytes: float) -> int:
        """Returns the number of blocks in a window."""
        if self.window is not None:
            return arguments.integer("window", self.window, 1, MAX_SIZE)
        block_bytes = max(row_bytes * int(edges[-1]) / (len(edges) - 1), 1)
        return max(int(_WINDOW_BYTES / block_bytes), _MIN_WINDOW)


class BlockOrder(Order):
    """The `Order` of a `BlockShuffle`. Its memory grows with the blocks, not with the rows."""

    def __init__(self, edges: Edges, window: int, seed: int) -> None:
        self.edges, self.window, self.size, self._seed = edges, window, int(edges[-1]), seed
        self.name = f"windows of {window} blocks ({digest([edges])[:16]})"
        self._latest: tuple[int, Ranges, Offsets] | None = None

    def rows(self, epoch: int, positions: Rows) -> Rows:
        blocks, windows = self._layout(epoch)
        window, places = windows.locate(positions)
        keys = fold(make_key(self._seed, Use.ORDER, epoch), window)
        firsts = windows.edges[window]
        return blocks.rows(firsts + permute(places, windows.edges[window + 1] - firsts, keys))

    def position_of(self, epoch: int, member: int) -> int:
        blocks, windows = self._layout(epoch)
        first = self.edges[part_of(self.edges, np.array([member]))]
        place = blocks.offsets.edges[:-1][blocks.starts == first] + member - first
        window, (within,) = windows.locate(place)
        start, stop = windows.edges[window[0] : window[0] + 2].tolist()
        key = fold(make_key(self._seed, Use.ORDER, epoch), window)
        return start + unpermute(within, stop - start, key)

    def _layout(self, epoch: int) -> tuple[Ranges, Offsets]:
        """Returns an epoch's shuffled blocks, and the rows in each of its windows."""
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest[0] != epoch:
            count = len(self.edges) - 1
            order = permute(np.arange(count), count, make_key(self._seed, Use.BLOCKS, epoch))
            blocks = Ranges(self.edges[order], self.edges[order + 1] - self.edges[order])
            # Windows of nearly equal size, since a small last one would hardly be shuffled.
            windows = -(-count // self.window)
            cuts = blocks.offsets.edges[np.arange(windows + 1) * count // windows]
            self._latest = latest = epoch, blocks, Offsets(np.diff(cuts))
        return latest[1:]
