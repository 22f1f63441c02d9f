"""Reads a Parquet file, one column of one row group at a time."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.tables.arrow_columns import Leaf, leaves_of
from jaxbatch.formats.tables.parts import PIECE_ROWS, Part
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import FileRead, StoredFile, read_all

_PIECE_BYTES = 2**23
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 2**20, 2**24
_FOOTER_GROWTH = 8  # about how much larger a footer is once it is parsed
_MOST_UNCHECKED_ROWS = 1000  # for each byte of a file. Only constant columns pack more
_fetched = threading.local()  # the column chunks of the group that this thread reads, by offset


class BinaryPart(Part):
    """A Parquet or Arrow file, whose own counts and sizes may be false."""

    file: StoredFile

    def __init__(self, file: StoredFile, cache: Cache) -> None:
        self.file, self.name, self._cache = file, repr(file.path), cache
        self.path = file.path

    def check_rows(self) -> None:
        """Refuses counts of rows that cannot be true, before anything takes memory for them."""
        counts = self.groups.tolist()
        if min(counts, default=0) < 0 or sum(counts) > MAX_SIZE:
            raise DataError(
                f"{self.name} claims {min(counts) if min(counts) < 0 else sum(counts):,} rows, and "
                f"a table has from 0 to {MAX_SIZE:,}. Download or write it again."
            )
        if sum(counts) > _MOST_UNCHECKED_ROWS * self.file.size:
            # A column of Arrow's null type takes no bytes, so it bears out any count.
            stored = [leaf for leaf in leaves_of(self.schema) if leaf.kind != "nulls" or leaf.depth]
            if not stored:
                raise DataError(
                    f"{self.name} claims {sum(counts):,} rows, but holds only nulls. Write it "
                    "again, or leave it out."
                )
            for group in np.flatnonzero(self.groups).tolist():
                for _ in self.pieces(group, stored[0]):  # which raises if rows are missing
                    pass

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with super().reading():
                yield
        except pa.ArrowMemoryError as error:  # A true lack of memory must not be masked.
            raise SourceError(
                f"{self.name} asks for more memory than there is ({error}), so it may be damaged. "
                "Download it again, or write it in smaller groups of rows."
            ) from error


class ParquetPart(BinaryPart):
    """Its groups are the row groups."""

    def __init__(self, file: StoredFile, cache: Cache) -> None:
        super().__init__(file, cache)
        self._footers = Cache(cache_dir=False)  # or it would vie with the blocks for `cache_bytes`
        with self.reading():
            footer = self._footer().parsed
            self.schema = pq.ParquetFile(ExactReader(file), metadata=footer).schema_arrow
            groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
            _check_values(footer, groups)
        self.groups = np.array([group.num_rows for group in groups], np.int64)
        size = sum(group.total_byte_size for group in groups)
        rows = sum(group.num_rows for group in groups)
        self.piece_rows = min(_PIECE_BYTES * rows // max(size, 1) + 1, PIECE_ROWS)
        self.check_rows()

    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        # Opening a reader takes time for every column of the file, so each is used again.
        footer = self._footer()
        try:
            reader = footer.idle_readers.pop()
        except IndexError:
            reader = pq.ParquetReader()  # Unlike `ParquetFile`, this takes a column by number.
            reader.open(
                ExactReader(self.file),
                metadata=footer.parsed,
                buffer_size=_REMOTE_READ_BYTES if self.file.is_remote else _LOCAL_READ_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        # Arrow's own threads stay out of it, since they could not be cancelled.
        for batch in reader.iter_batches(
            self.piece_rows, [group], [leaf.number], use_threads=False
        ):
            yield batch.column(0)
        footer.idle_readers.append(reader)

    def fetched(self, group: int, leaves: Sequence[Leaf]) -> contextlib.AbstractContextManager[Any]:
        if getattr(_fetched, "chunks", None):  # This thread's caller has fetched them.
            return contextlib.nullcontext()
        chunks = []  # the first byte and the size of each
        for leaf in leaves:
            if self.file.is_remote and leaf.name not in self.constants:
                with self.reading():
                    chunk = self._footer().parsed.row_group(group).column(leaf.number)
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or math.inf)
                chunks.append((start, chunk.total_compressed_size))
        chunks = [(at, size) for at, size in sorted(chunks) if 0 < at < at + size <= self.file.size]
        if not 0 < sum(size for _, size in chunks) <= _REMOTE_READ_BYTES:
            return contextlib.nullcontext()
        starts, sizes = np.array(chunks).T
        data = np.split(self.file.read_ranges(starts, sizes), sizes.cumsum()[:-1])
        return _reading_from(dict(zip(starts.tolist(), data, strict=True)))

    def bounds(self, leaf: Leaf) -> tuple[Any, Any] | None:
        if leaf.name in self.constants:
            return None
        footer, values = self._footer().parsed, []
        for group in np.flatnonzero(self.groups).tolist():
            found = footer.row_group(group).column(leaf.number).statistics
            if found is None or not found.has_min_max or found.null_count != 0:
                return None
            # Others need no bounds, and some times cannot be made into Python's.
            values += [found.min, found.max] if leaf.dtype and leaf.dtype.kind in "iu" else [0]
        return min(values, default=0), max(values, default=0)

    def null_count(self, leaf: Leaf) -> int | None:
        if leaf.name in self.constants or leaf.kind == "nulls" or leaf.depth:
            return super().null_count(leaf)  # Parquet counts an empty list as a null too.
        footer, count = self._footer().parsed, 0
        for group in np.flatnonzero(self.groups).tolist():
            found = footer.row_group(group).column(leaf.number).statistics
            if found is None or not found.has_null_count:
                return None
            count += found.null_count
        return count

    def _footer(self) -> "_Footer":
        def parse() -> _Footer:
            cache = self._cache if self._cache.has_folder or self.file.only_whole else None
            footer = pq.read_metadata(ExactReader(self.file, cache, exact_ranges=True))
            return _Footer(footer, _FOOTER_GROWTH * footer.serialized_size, [])

        return self._footers.get(("footer",), parse)


@contextlib.contextmanager
def _reading_from(chunks: dict[int, np.ndarray]) -> Iterator[None]:
    _fetched.chunks = chunks
    try:
        yield
    finally:
        _fetched.chunks = {}


def _check_values(footer: Any, groups: list[Any]) -> None:
    """Raises unless the first column without lists has one value for each row of each group."""
    schema = footer.schema
    plain = (at for at in range(len(schema)) if not schema.column(at).max_repetition_level)
    if (column := next(plain, None)) is None:
        return
    for group in groups:
        if column >= group.num_columns or group.column(column).num_values != group.num_rows:
            raise pa.ArrowInvalid(f"a group claims {group.num_rows:,} rows, unlike its columns")


class _Footer(NamedTuple):
    parsed: Any
    nbytes: int
    idle_readers: list[Any]


class ExactReader(io.RawIOBase):
    """A file for pyarrow. With no cache or with `exact_ranges`, it fetches only what is read."""

    def __init__(
        self, file: StoredFile, cache: Cache | None = None, exact_ranges: bool = False
    ) -> None:
        self._file, self._cache, self._exact_ranges, self._position = file, cache, exact_ranges, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> Any:
        wanted = slice(self._position, None if size < 0 else self._position + size)
        start, stop, _ = wanted.indices(self._file.size)
        data = getattr(_fetched, "chunks", {}).get(start)
        if data is None or len(data) != size:
            data = np.empty(max(stop - start, 0), np.uint8)
            read = FileRead(self._file, data.data, [(start, 0, len(data))])
            read_all([read], self._cache, exact_ranges=self._exact_ranges)
        self._position += len(data)
        return data.data
