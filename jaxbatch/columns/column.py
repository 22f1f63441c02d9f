"""The column, which holds one field of a source, and the columns that are made of others."""

import functools
import math
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Int32, Shaped

from jaxbatch.columns.ragged import Packed, with_time
from jaxbatch.offsets import Numbers, Offsets, expand
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.spans import Spans

Bottleneck = Literal["memory", "cpu", "latency"]  # from the fewest useful workers to the most
Lengths = Int32[np.ndarray, " rows"]
Decoder = Callable[[np.ndarray], np.ndarray]  # from rows as stored to what they stand for

_DECODED_BYTES = 2**22  # at a time, when a column is loaded
_SLICE_ROWS = 32  # a slice costs about as much as indexing this many rows


class Column:
    """Numbered rows of one type and shape. A subclass defines `take` or `read`, or both.

    Any thread may call them. A column holds no lock, open file or cached value, so it pickles.

    Attributes:
        shape: The count of rows, and then a row's shape, with `None` for an axis that varies.
        lengths: Each row's size along that axis, if there is one.
        block_rows: The rows that are stored together, if reading one costs as much as all: one
            count for all blocks, or one for each.
        bottleneck: What a read waits for.
        in_file: A `FileColumn` of the same rows, if there is one. Those of many files can be read
            together.
    """

    lengths: Lengths | None = None
    block_rows: int | Numbers | None = None
    bottleneck: Bottleneck = "memory"
    in_file: Any = None

    def __init__(self, shape: tuple[Any, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    @functools.cached_property
    def row_bytes(self) -> int:
        """The bytes in a row, or in one step of a variable-length row."""
        return math.prod(with_time(self.shape[1:], 1)) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The memory that all its rows take."""
        count = len(self) if self.lengths is None else int(self.lengths.sum(dtype=np.int64))
        return count * self.row_bytes

    @functools.cached_property
    def starts(self) -> Numbers:
        """Where each variable-length row would begin if they lay end to end, and then the total."""
        assert self.lengths is not None
        return Offsets(self.lengths).edges

    def ranges_of(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Returns the `starts` and the lengths of some variable-length rows."""
        starts = self.starts[rows]
        return starts, self.starts[rows + 1] - starts

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Any:
        """Returns these rows: an array, which is `out` if that is given, or else a `Ragged`."""
        return self.read(rows, np.ones(len(rows), np.int64), out)

    def read(
        self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None
    ) -> Shaped[np.ndarray, "total ..."]:
        """Returns `counts` rows from each of `starts`, end to end."""
        return self.take(expand(starts, counts), out)

    def read_spans(self, spans: Spans, out: np.ndarray) -> None:
        """Reads each span of rows to its place in `out`."""
        scatter(self.read(spans.starts, spans.counts), spans, out)

    def load(self, out: Shaped[np.ndarray, "rows ..."]) -> None:
        """Reads all rows. A format can often do that faster, and with more checks."""
        self.read(np.zeros(1, np.int64), np.array([len(self)]), out)

    def empty(self, count: int, out: np.ndarray | None = None) -> Shaped[np.ndarray, "count ..."]:
        """Returns `out`, or else room for `count` rows."""
        return aligned_empty((int(count), *self.shape[1:]), self.dtype) if out is None else out


class ArrayColumn(Column):
    """An array in memory, which is not copied."""

    def __init__(self, array: Shaped[np.ndarray, "rows ..."]) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        return gather(self.array, rows, out)


class ComputedColumn(Column):
    """The rows that a function returns for their numbers."""

    def __init__(
        self,
        shape: tuple[Any, ...],
        dtype: np.dtype,
        compute: Callable[[Numbers], Any],
        lengths: Lengths | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self._compute, self.lengths = compute, lengths

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Any:
        return written_to(out, self._compute(rows))


class DecodedColumn(Column):
    """Another column's rows, after a function that works on any number of them."""

    def __init__(self, stored: Column, decode: Decoder) -> None:
        no_rows = decode(np.empty((0, *stored.shape[1:]), stored.dtype))
        super().__init__((len(stored), *no_rows.shape[1:]), no_rows.dtype)
        self._stored, self._decode = stored, decode
        self.block_rows, self.bottleneck = stored.block_rows, stored.bottleneck

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        return written_to(out, np.asarray(self._decode(self._stored.take(rows))))

    def load(self, out: np.ndarray) -> None:
        self._stored.load(stored := np.empty(self._stored.shape, self._stored.dtype))
        step = _DECODED_BYTES // max(self.row_bytes, 1) + 1
        for start in range(0, len(self), step):
            out[start : start + step] = self._decode(stored[start : start + step])


class ListColumn(Column):
    """Variable-length rows that lie end to end in a column of their values, from `starts` on."""

    def __init__(self, values: Column, lengths: Lengths, starts: Numbers) -> None:
        super().__init__((len(lengths), None, *values.shape[1:]), values.dtype)
        self.values, self.lengths, self.starts = values, lengths, starts
        self.bottleneck = values.bottleneck

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> Packed:
        starts, lengths = self.ranges_of(rows)
        return Packed.end_to_end(self.values.read(starts, lengths), lengths)


class BytesColumn(Column):
    """A `bytes` for each row, from a stretch of a column of bytes, or `None` for a size below 0."""

    def __init__(self, data: Column, starts: Numbers, sizes: Numbers) -> None:
        super().__init__(starts.shape, np.dtype(object))
        self._data, self._starts, self._sizes = data, starts, sizes
        self.bottleneck = data.bottleneck

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        sizes, out = self._sizes[rows], np.empty(len(rows), object) if out is None else out
        spans = Spans.end_to_end(self._starts[rows], np.maximum(sizes, 0))
        data = self._data.read(spans.starts, spans.counts).data
        out[:] = [bytes(data[place:stop]) for _, place, stop in spans.tolist()]
        out[sizes < 0] = None
        return out


def gather(
    array: Shaped[np.ndarray, "rows ..."], rows: Numbers, out: np.ndarray | None = None
) -> Shaped[np.ndarray, "n ..."]:
    """Returns `array[rows]`, in memory that JAX can read in place unless they are single values."""
    # `take` would first copy the whole of an array laid out in any other way.
    plain = array.ndim > 1 and array.flags.c_contiguous and array.flags.aligned
    if not (plain and rows.size and rows.min() >= 0 and rows.max() < len(array)):
        return written_to(out, array[rows])
    out = aligned_empty((len(rows), *array.shape[1:]), array.dtype) if out is None else out
    return array.take(rows, axis=0, out=out, mode="clip")  # "raise" writes through a second buffer


def scatter(values: Shaped[np.ndarray, "total ..."], places: Spans, out: np.ndarray) -> None:
    """Copies stretches that lie end to end in `values` to their places in `out`."""
    spans = Spans(places.counts.cumsum() - places.counts, places.places, places.counts).merged()
    if len(values) < _SLICE_ROWS * len(spans.counts):
        out[expand(spans.places, spans.counts)] = values
        return
    for start, place, stop in spans.tolist():
        out[place:stop] = values[start : start + stop - place]


def written_to(out: np.ndarray | None, values: Any) -> Any:
    """Returns `out` with these values, or the values themselves if there is no `out`."""
    if out is None:
        return values
    out[...] = values
    return out


def slowest(bottlenecks: Iterable[Bottleneck]) -> Bottleneck:
    """Returns the bottleneck that needs the most workers."""
    return max(bottlenecks, key=typing.get_args(Bottleneck).index, default="memory")


def joined_blocks(parts: Sequence[tuple[int, int | Numbers | None]], usual: int) -> Numbers:
    """Takes each part's rows and `block_rows`, which is `usual` if it has none. Joins them."""
    own = ((rows, usual if blocks is None else blocks) for rows, blocks in parts)
    return np.concatenate(
        [Offsets([rows]).split(b).counts if isinstance(b, int) else b for rows, b in own]
    )
