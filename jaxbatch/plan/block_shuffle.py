"""A shuffle that reads only a window of the data at a time."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.offsets import Offsets, part_of
from jaxbatch.permutation import MAX_SIZE, Use, fold, make_key, permute, unpermute
from jaxbatch.plan.orders import Order
from jaxbatch.plan.shapes import BatchShape, differ_in_rows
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
        lanes: Deals the blocks to this many lanes, which share the window, and fills each equal
            part of a batch from one lane. A host then fetches only its own lanes' blocks, if the
            number of hosts divides this. It must divide the batch size.

    Notes:
        - No default depends on the machine. With buckets, a rare one gathers its rows from several
          windows. With `pack`, sequences are packed among a few thousand neighbours.
        - `lanes` is part of the saved state, so choose a multiple of every count of hosts that the
          run may have. Hosts that hold copies of the same rows count as one, and each fetches them.
          Every host also fetches what the source's fingerprint covers.
        - Each lane has its own filler and is bucketed by itself, which pads more. A `Budget` with
          several widths is refused, since a lane of short rows would run out first.
        - With `k` lanes a mixture's shares of a batch go in steps of `k` rows. A new epoch, new
          weights or a new batch size can move the lanes to other hosts, which then fetch the window
          again.

    >>> loader = jb.Loader({"x": np.arange(12)}, 4, order=BlockShuffle(block=2, window=2))
    >>> len(set((loader[0]["x"] // 2).tolist()))
    2
    """

    block: int | None = None
    window: int | None = None
    lanes: int = 1

    def __repr__(self) -> str:
        # A mixture's saved state holds this text, so it names lanes only if there are several.
        lanes = "" if self.lanes == 1 else f", lanes={self.lanes}"
        return f"BlockShuffle(block={self.block!r}, window={self.window!r}{lanes})"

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

    def lanes_for(self, shapes: Sequence[BatchShape]) -> int:
        """Returns the number of lanes, and raises unless they can share batches of these shapes."""
        lanes, rows = arguments.integer("lanes", self.lanes, 1, _MAX_BLOCKS), shapes[0].rows
        if lanes > 1 and differ_in_rows(shapes):
            raise ValueError(
                f"lanes={lanes} needs batches of one size. Under a Budget with several widths, a "
                "lane of short rows would run out before one of long rows. Use a fixed "
                "batch_size, pack or buckets=1."
            )
        if rows % lanes:
            raise ValueError(
                f"lanes={lanes} fills equal parts of a batch, so it must divide the batch's "
                f"{rows:,} rows. Make batch_size, or a Budget's multiple_of, a multiple of {lanes}."
            )
        return lanes


class BlockOrder(Order):
    """The `Order` of a `BlockShuffle`. Its memory grows with the blocks, not with the rows.

    An epoch's shuffled blocks lie end to end, and are cut into lanes of equal length, so a block
    at a cut is in two lanes. Each lane is cut into windows. Position `p` is in lane `p % lanes`.
    """

    def __init__(self, edges: Edges, window: int, seed: int, lanes: int = 1) -> None:
        self.edges, self.window, self.size, self._seed = edges, window, int(edges[-1]), seed
        self.lanes, self._lanes = lanes, Offsets(-((np.arange(lanes) - self.size) // lanes))
        self.name = f"windows of {window} blocks ({digest([edges])[:16]})"
        self.name += f" in {lanes} lanes" if lanes > 1 else ""
        self._latest: tuple[int, Ranges, Offsets] | None = None

    def rows(self, epoch: int, positions: Rows) -> Rows:
        blocks, windows = self._layout(epoch)
        along, lane = np.divmod(positions, self.lanes)
        window, places = windows.locate(self._lanes.edges[lane] + along)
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
        lane, along = self._lanes.locate(np.array([start + unpermute(within, stop - start, key)]))
        return int(along[0] * self.lanes + lane[0])

    def _layout(self, epoch: int) -> tuple[Ranges, Offsets]:
        """Returns an epoch's shuffled blocks, and the rows in each window, lane after lane."""
        latest = self._latest  # read once, since another thread may replace it
        if latest is None or latest[0] != epoch:
            count = len(self.edges) - 1
            order = permute(np.arange(count), count, make_key(self._seed, Use.BLOCKS, epoch))
            blocks = Ranges(self.edges[order], self.edges[order + 1] - self.edges[order])
            self._latest = latest = epoch, blocks, self._windows(blocks.offsets.edges)
        return latest[1:]

    def _windows(self, edges: Edges) -> Offsets:
        """Cuts each lane into windows, given the edges of the shuffled blocks."""
        cuts = np.setdiff1d(self._lanes.edges, edges[part_of(edges, self._lanes.edges)])
        edges = np.insert(edges, edges.searchsorted(cuts), cuts)
        firsts = edges.searchsorted(self._lanes.edges)
        blocks, most = np.diff(firsts), -(-self.window // self.lanes)
        # Windows of nearly equal size, since a small last one would hardly be shuffled.
        windows = Offsets(-(-blocks // most))
        lane, number = windows.locate(np.arange(windows.total))
        starts = edges[firsts[lane] + number * blocks[lane] // windows.counts[lane]]
        return Offsets(np.diff(starts, append=self.size))
