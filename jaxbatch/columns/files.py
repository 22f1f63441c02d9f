"""Columns whose rows lie in files as they are, and are read from there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbatch.columns.column import Column, joined_blocks, scatter, slowest
from jaxbatch.offsets import Numbers, Offsets, grouped
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import StoredFile, read_spans
from jaxbatch.threads import MAX_THREADS, thread_map

_RUN_ROWS = 32  # reading a run of windows as one stretch costs as much as reading this many


class FileColumn(Column):
    """Rows in extents: runs of rows that follow one another in a file.

    Args:
        offsets: The byte at which each extent begins.
        counts: The rows in each.
        cache: Keeps what is fetched of remote files, and the maps of local ones.
        file_numbers: Which of `files` each lies in. By default, the first lies in the first, and so
            on.
        exact_ranges: Whether to fetch no more of a remote file than is read, since each stretch
            serves only one row of the source. Otherwise whole blocks are fetched.

    >>> from jaxbatch.storage.listing import find_file
    >>> np.arange(9, dtype="<u2").tofile("numbers.bin")
    >>> pairs = FileColumn([find_file("numbers.bin")], [2], [4], (2,), np.dtype("<u2"), Cache())
    >>> pairs.take(np.array([3, 0])).tolist()
    [[7, 8], [1, 2]]
    """

    def __init__(
        self,
        files: Sequence[StoredFile],
        offsets: Sequence[int] | Numbers,
        counts: Sequence[int] | Numbers,
        row_shape: tuple[int, ...],
        dtype: np.dtype,
        cache: Cache,
        *,
        file_numbers: Numbers | None = None,
        exact_ranges: bool = False,
    ) -> None:
        self.files, self.offsets, self.extents = files, np.asarray(offsets), Offsets(counts)
        super().__init__((self.extents.total, *row_shape), dtype)
        self.file_numbers = np.arange(len(counts)) if file_numbers is None else file_numbers
        self.cache, self.exact_ranges = cache, exact_ranges
        self.bottleneck = "latency" if files[0].is_remote else "memory"

    @classmethod
    def of_bytes(
        cls, files: Sequence[StoredFile], sizes: Any, cache: Cache, *, exact_ranges: bool = False
    ) -> "FileColumn":
        """Returns all the bytes of files of these sizes, end to end."""
        starts = np.zeros(len(sizes), np.int64)
        return cls(files, starts, sizes, (), np.dtype(np.uint8), cache, exact_ranges=exact_ranges)

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        """Asks for all stretches before it waits, so that a disk or a store works on many."""
        out = self.empty(counts.sum(), out)
        self.read_spans(Spans.end_to_end(starts, counts), out)
        return out

    def read_spans(self, spans: Spans, out: np.ndarray) -> None:
        if not out.size:
            return
        extents, pieces = spans.merged().cut(self.extents.edges)
        pieces = pieces.times(self.row_bytes)
        pieces = Spans(pieces.starts + self.offsets[extents], pieces.places, pieces.counts)
        numbers, buffer = self.file_numbers[extents], bytes_in(out).data
        read_spans(self.files, numbers, pieces, buffer, self.cache, exact_ranges=self.exact_ranges)


class ConcatColumn(Column):
    """The rows of one column after another's, such as those of several files.

    Args:
        parts: Their rows have one shape.
        dtype: A type that holds the values of all.
    """

    def __init__(self, parts: Sequence[Column], dtype: np.dtype) -> None:
        self.parts, self.offsets = parts, Offsets([len(part) for part in parts])
        super().__init__((self.offsets.total, *parts[0].shape[1:]), dtype)
        self.bottleneck = slowest(part.bottleneck for part in parts)
        if known := [np.max(part.block_rows) for part in parts if part.block_rows is not None]:
            blocks = [(len(part), part.block_rows) for part in parts]
            self.block_rows = joined_blocks(blocks, int(max(known)))
        self._in_files = _joined_extents(parts, dtype)

    def read(self, starts: Numbers, counts: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        out = self.empty(counts.sum(), out)
        self.read_spans(Spans.end_to_end(starts, counts), out)
        return out

    def read_spans(self, spans: Spans, out: np.ndarray) -> None:
        if self._in_files is not None:
            return self._in_files.read_spans(spans, out)
        numbers, pieces = spans.merged().cut(self.offsets.edges)

        def read_part(group: tuple[int, Numbers]) -> None:
            own = pieces.take(group[1])
            scatter(self.parts[group[0]].read(own.starts, own.counts), own, out)

        groups = grouped(numbers) if numbers.size else ()
        thread_map(read_part, groups, MAX_THREADS if self.bottleneck == "latency" else 1)

    def load(self, out: np.ndarray) -> None:
        for part, room in zip(self.parts, np.split(out, self.offsets.edges[1:-1]), strict=True):
            if part.dtype == self.dtype:
                part.load(room)
            else:
                part.load(own := np.empty(part.shape, part.dtype))
                room[...] = own


class WindowColumn(Column):
    """Windows of `width` values that begin `stride` apart. None spans two parts of `values`.

    Args:
        values: The values of one part after another's.
        sizes: The values in each part.
        counts: The windows in each part. One that passes its part's end has zeros there.

    Attributes:
        windows: Numbers the windows of all parts.
    """

    def __init__(
        self,
        values: Column,
        sizes: Numbers,
        counts: Numbers,
        width: int,
        stride: int,
    ) -> None:
        self.windows, self._parts = Offsets(counts), Offsets(sizes)
        super().__init__((self.windows.total, width), values.dtype)
        self._values, self._stride, self.bottleneck = values, stride, values.bottleneck
        # Where each part would end if its windows began at `stride` times their number.
        self._ends = self.windows.edges[:-1] * stride + sizes

    def filled(self, rows: Numbers, parts: Numbers) -> Numbers:
        """Returns how many values of each window are real, given the part that it lies in."""
        return np.minimum(self._ends[parts] - rows * self._stride, self.shape[1])

    def take(self, rows: Numbers, out: np.ndarray | None = None) -> np.ndarray:
        out, width = self.empty(len(rows), out), self.shape[1]
        order = rows.argsort()  # in which they are quicker to find
        rows = rows[order]
        parts, own = self.windows.locate(rows)
        starts, counts = self._parts.edges[parts] + own * self._stride, self.filled(rows, parts)
        if np.count_nonzero(counts - width):
            out[order[counts < width]] = 0
        if self._stride < width and len(rows) >= _RUN_ROWS and order[1] == order[0] + 1:
            runs = Spans(rows + parts, order, np.ones_like(rows)).merged()  # none spans two parts
            if len(rows) >= _RUN_ROWS * len(runs.counts):
                firsts = runs.counts.cumsum() - runs.counts
                self._read_runs(
                    starts[firsts], (starts + counts)[firsts + runs.counts - 1], runs, out
                )
                return out
        self._values.read_spans(Spans(starts, order * width, counts), out.reshape(-1))
        return out

    def _read_runs(self, starts: Numbers, stops: Numbers, runs: Spans, out: np.ndarray) -> None:
        """Reads the values of each run of overlapping windows once."""
        for at, (_, first, stop) in enumerate(runs.tolist()):
            values = np.zeros((stop - first - 1) * self._stride + self.shape[1], self.dtype)
            size = stops[[at]] - starts[at]
            self._values.read(starts[[at]], size, values[: size[0]])
            out[first:stop] = sliding_window_view(values, self.shape[1])[:: self._stride]


def concatenate(parts: Sequence[Column], dtype: np.dtype | None = None) -> Column:
    """Returns the rows of all `parts` as one column, by default in a type that holds them all."""
    dtypes = {part.dtype for part in parts}
    if dtype is None:
        dtype = parts[0].dtype if len(dtypes) == 1 else np.result_type(*dtypes)
    if len(parts) == 1 and dtypes == {dtype}:
        return parts[0]
    are_files = all(isinstance(part, FileColumn) for part in parts)
    joined = _joined_extents(parts, dtype) if are_files else None
    return ConcatColumn(parts, dtype) if joined is None else joined


def _joined_extents(parts: Sequence[Column], dtype: np.dtype) -> FileColumn | None:
    each = [part if isinstance(part, FileColumn) else part.in_file for part in parts]
    plain = [part for part in each if part is not None and part.dtype == dtype]
    if len(plain) < len(parts):
        return None
    firsts = Offsets([len(part.files) for part in plain]).edges
    numbers = [part.file_numbers + first for part, first in zip(plain, firsts, strict=False)]
    return FileColumn(
        [file for part in plain for file in part.files],
        np.concatenate([part.offsets for part in plain]),
        np.concatenate([part.extents.counts for part in plain]),
        plain[0].shape[1:],
        dtype,
        plain[0].cache,
        file_numbers=np.concatenate(numbers),
        exact_ranges=plain[0].exact_ranges,
    )
