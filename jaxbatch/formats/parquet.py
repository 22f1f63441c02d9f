"""Reads a Parquet file, one column of one row group at a time."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from jaxbatch.formats.arrow_columns import Leaf
from jaxbatch.formats.table_parts import PIECE_ROWS, Part
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

_PIECE_BYTES = 2**23
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 2**20, 2**24
_FOOTER_GROWTH = 8  # about how much larger a footer is once it is parsed


class ParquetPart(Part):
    """Its groups are the row groups."""

    file: StoredFile

    def __init__(self, file: StoredFile, cache: Cache) -> None:
        self.file, self.name, self._cache = file, repr(file.path), cache
        self.path = file.path
        with self.reading():
            footer = self._footer()
            self.schema = pq.ParquetFile(ExactReader(file), metadata=footer).schema_arrow
            groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
        self.groups = np.array([group.num_rows for group in groups], np.int64)
        size = sum(group.total_byte_size for group in groups)
        self.piece_rows = min(_PIECE_BYTES * footer.num_rows // max(size, 1) + 1, PIECE_ROWS)

    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        # Unlike `ParquetFile`, this takes a column by number and does not list all the others.
        reader = pq.ParquetReader()
        reader.open(
            ExactReader(self.file),
            metadata=self._footer(),
            buffer_size=_REMOTE_READ_BYTES if self.file.is_remote else _LOCAL_READ_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        # Arrow's own threads stay out of it, since they could not be cancelled.
        for batch in reader.iter_batches(
            self.piece_rows, [group], [leaf.number], use_threads=False
        ):
            yield batch.column(0)

    def bounds(self, leaf: Leaf) -> tuple[Any, Any] | None:
        if leaf.name in self.constants:
            return None
        footer, values = self._footer(), []
        for group in np.flatnonzero(self.groups).tolist():
            found = footer.row_group(group).column(leaf.number).statistics
            if found is None or not found.has_min_max or found.null_count != 0:
                return None
            # Others need no bounds, and some times cannot be made into Python's.
            values += [found.min, found.max] if leaf.dtype and leaf.dtype.kind in "iu" else [0]
        return min(values, default=0), max(values, default=0)

    def _footer(self) -> Any:
        def parse() -> _Footer:
            footer = pq.read_metadata(ExactReader(self.file, self._cache))
            return _Footer(footer, _FOOTER_GROWTH * footer.serialized_size)

        return self._cache.get(("parquet footer", self.file.key), parse, used=0).parsed


class _Footer(NamedTuple):
    parsed: Any
    nbytes: int


class ExactReader(io.RawIOBase):
    """A file for pyarrow. Without a cache it fetches only what is asked for, however little."""

    def __init__(self, file: StoredFile, cache: Cache | None = None) -> None:
        self._file, self._cache, self._position = file, cache, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        stop = None if size < 0 else self._position + size
        data = self._file.read(self._position, stop, self._cache)
        self._position += len(data)
        return data
