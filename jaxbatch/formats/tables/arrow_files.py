"""Reads Arrow files (Feather) and streams, which `save_to_disk` writes."""

import functools
import struct
import threading
from bisect import bisect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int64

from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import Leaf
from jaxbatch.formats.tables.arrow_layout import batch_offsets, value_offsets
from jaxbatch.formats.tables.parquet import BinaryPart, ExactReader
from jaxbatch.formats.tables.parts import Part
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
_STREAM_END = STREAM_MAGIC + bytes(4)
_READS_A_BATCH = 32
_latest = threading.local()  # the batch whose columns this thread is going through


def open_arrow(file: StoredFile, wanted: Callable[[str], bool], cache: Cache) -> Part:
    """Reads by the record batch. A mapped file would kill the process if it were cut."""
    is_stream = file.read(0, len(FILE_MAGIC), cache) != FILE_MAGIC
    part = (_Stream if is_stream else _FileFormat)(file, cache)
    with part.reading():
        # A stream that is cut between two batches would otherwise pass for a shorter one.
        if is_stream and file.read(-len(_STREAM_END), None, cache) != _STREAM_END:
            raise pa.ArrowInvalid("the mark that ends a stream is missing")
        part.measure()
    part.wanted = [at for at, name in enumerate(part.schema.names) if wanted(name)]
    part.check_rows()
    return part


class _FileFormat(BinaryPart):
    """The file format, whose footer says where each record batch is.

    Attributes:
        wanted: The numbers of the columns that may be read.
    """

    wanted: list[int]

    def measure(self) -> None:
        def count() -> Int64[np.ndarray, " groups"]:
            narrow = [
                at for at, field in enumerate(self.schema) if pa.types.is_primitive(field.type)
            ]
            reader = self._reader(narrow[:1] or [0])
            batches = map(reader.get_batch, range(reader.num_record_batches))
            return np.array([_rows_of(batch) for batch in batches], np.int64)

        self.schema = self._reader([]).schema
        self.groups = self._cache.get(("arrow batches", self.file.key), count, persist=True)

    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        """Each read takes time for every column of the file, so a wide one is read by many."""
        column = self.schema.get_field_index(leaf.path[0])
        column_bytes = self.file.size // (len(self.groups) * len(self.schema)) + 1
        fitting = self._cache.budget.size // (_READS_A_BATCH * column_bytes)
        count, place = (
            min(len(self.wanted) // _READS_A_BATCH, fitting),
            bisect(self.wanted, column) - 1,
        )
        if count < 2 or self.wanted[place] != column:
            array = self._batch(group, [column]).column(0)
        else:
            columns = self.wanted[place - place % count :][:count]
            key = ("arrow columns", self.file.key, group, columns[0], count)
            array = self._cache.get(key, lambda: self._batch(group, columns)).column(place % count)
        array.validate(full=True)
        yield array

    def _batch(self, group: int, columns: list[int]) -> Any:
        batch = self._reader(columns).get_batch(group)
        batch.validate()
        return batch

    def find(self, group: int, leaf: Leaf, passed: int, values: np.ndarray) -> int:
        """Looks where the batch's metadata points. Values that took any decoding differ there."""
        if self.file.is_remote or leaf.name in self.constants:
            return -1
        start = self._value_offsets(group).get(leaf.path, -1 - passed) + passed
        if not 0 <= start <= self.file.size - values.nbytes:
            return -1
        stored = self.file.read_ranges(np.array([start]), np.array([values.nbytes]))
        return start if np.array_equal(stored, bytes_in(values)) else -1

    def _value_offsets(self, group: int) -> dict[tuple[str, ...], int]:
        key = self.file.key, group
        if getattr(_latest, "key", None) != key:
            try:
                offsets = value_offsets(self.file, int(self._batch_starts[group]), self.schema)
            except DataError:
                raise
            except (struct.error, ValueError, IndexError):
                offsets = {}  # A layout of before Arrow 0.15, which pyarrow still reads.
            _latest.key, _latest.offsets = key, offsets
        return _latest.offsets

    @functools.cached_property
    def _batch_starts(self) -> Int64[np.ndarray, " groups"]:
        return batch_offsets(self.file)

    def _reader(self, columns: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
        return pa.ipc.open_file(ExactReader(self.file, self._cache), options=options)


class _Stream(_FileFormat):
    """A stream has no footer, so it is read through once to find its record batches."""

    def measure(self) -> None:
        self.schema = pa.ipc.open_stream(ExactReader(self.file, self._cache)).schema
        found = self._cache.get(("arrow stream", self.file.key), self._messages, persist=True)
        self._batches, self._preludes = found[found[:, 2] >= 0], found[found[:, 2] < 0]
        self.groups, self._batch_starts = self._batches[:, 2], self._batches[:, 0]

    def _batch(self, group: int, columns: list[int]) -> Any:
        own = self._batches[group]
        wanted = np.vstack([self._preludes[self._preludes[:, 0] < own[0]], own])
        data = self.file.read_ranges(wanted[:, 0], wanted[:, 1], self._cache)
        options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
        batch = pa.ipc.open_stream(pa.py_buffer(data), options=options).read_next_batch()
        batch.validate()
        # Otherwise a few columns in the cache would keep the bytes of all.
        return batch if len(columns) == 1 else batch.copy_to(pa.default_cpu_memory_manager())

    def _messages(self) -> Int64[np.ndarray, "messages 3"]:
        """Returns each one's offset, size and rows, or -1 rows for a schema or a dictionary."""
        options = pa.ipc.IpcReadOptions(included_fields=[0], use_threads=False)
        batches = pa.ipc.open_stream(ExactReader(self.file, self._cache), options=options)
        stream, found, start = ExactReader(self.file, self._cache), [], 0
        for message in pa.ipc.MessageReader.open_stream(stream):
            rows = _rows_of(batches.read_next_batch()) if message.type == "record batch" else -1
            found.append((start, stream.tell() - start, rows))
            start = stream.tell()
        return np.array(found, np.int64)


def _rows_of(batch: Any) -> int:
    """Returns a record batch's count of rows, once its buffers are known to be that large."""
    batch.validate()
    return int(batch.num_rows)
