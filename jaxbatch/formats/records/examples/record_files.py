"""TFRecord and ArrayRecord files, read a run of records at a time with their checksums verified.

A TFRecord is records end to end, with no index. Each has its length as 8 bytes, their checksum, the
contents, and theirs. A checksum is CRC-32C, rotated right by 15 bits, plus a constant.
"""

import contextlib
import functools
import gzip
import math
import re
import shutil
import struct
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from jaxbatch.errors import DataError, extra
from jaxbatch.formats.records.examples.naming import GZIP, RIEGELI
from jaxbatch.offsets import Numbers, grouped
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import StoredFile, read_spans, unchanged
from jaxbatch.threads import check_cancelled, holding

RUN_BYTES = 2**21  # It sets `block_rows`, which saved states depend on.
MOST_RECORD_BYTES = 2**31 - 1  # as for any Protocol Buffer
_HEADER, _FRAME_BYTES = struct.Struct("<QI"), 16
_LARGE_BYTES = 2**14  # of a value that is worth a request of its own
_OPEN_READERS, _MOST_RUN_RECORDS, _MOST_READ_BYTES = 256, 2**14, 2**24
_DAMAGED = "is damaged: its checksum does not match"


class Run(NamedTuple):
    """Records that follow one another.

    Attributes:
        position: From where `runs` reads them again.
        shifts: What turns a place in `data` into one for `read_values`, for each record.
        faults: What is wrong with each damaged record, whose size is then 0.
    """

    position: int
    data: bytes
    starts: Numbers
    sizes: Numbers
    shifts: Numbers
    faults: dict[int, str]


class TFRecordFile:
    """A TFRecord, plain or gzipped.

    Attributes:
        can_seek: Whether a run can be read without all those before it.
    """

    FORMAT = "TFRecord"

    def __init__(self, file: StoredFile, cache: Cache, is_gzipped: bool = False) -> None:
        self.file, self._cache, self.can_seek = file, cache, not is_gzipped

    def reads_values(self) -> bool:
        """Whether `read_values` can be called."""
        return self.can_seek

    def runs(self, position: int = 0, count: int | None = None, first: int = 0) -> Iterator[Run]:
        """Yields `count` records at a time, or else about `RUN_BYTES`, from record `first` on."""
        with self.file.open(self._cache if self.can_seek else None) as raw:
            raw.seek(position)
            stream: Any = raw if self.can_seek else gzip.GzipFile(fileobj=raw)
            data = b""
            while True:
                data, edges, sums = self._next_run(stream, data, count, first, position)
                if not sums:
                    return
                starts, sizes = edges[:-1] + _HEADER.size, np.diff(edges) - _FRAME_BYTES
                stored = np.ndarray(len(data) - 3, "<u4", data, 0, (1,))[edges[1:] - 4]
                damaged = np.flatnonzero(_masked(np.array(sums)) != stored)
                sizes[damaged], shifts = 0, np.full(len(sums), position)
                faults = dict.fromkeys(damaged.tolist(), _DAMAGED)
                yield Run(position, data, starts, sizes, shifts, faults)
                data, position = data[edges[-1] :], position + int(edges[-1])
                first += len(sums)

    @staticmethod
    def read_values(
        files: Sequence["TFRecordFile"], numbers: Numbers, records: Numbers, spans: Spans
    ) -> list[bytes]:
        """Returns stretches that each lie in a record of one of the files, given by number."""
        data = aligned_empty((int(spans.counts.sum()),), np.dtype(np.uint8)).data
        stored, exact = [own.file for own in files], len(data) >= _LARGE_BYTES * len(numbers)
        read_spans(stored, numbers, spans, data, files[0]._cache, exact_ranges=exact)
        return [bytes(data[place:stop]) for _, place, stop in spans.tolist()]

    def _next_run(
        self, stream: IO[bytes], data: bytes, count: int | None, first: int, position: int
    ) -> tuple[bytes, Numbers, list[int]]:
        """Reads on from `data`. Returns that, the records' edges and their contents' CRCs."""

        def refusal(fault: str, remedy: str = "Copy the file again.") -> DataError:
            where = f"Record {first + len(sums):,} of {self.file.path!r}, at byte {position + at:,}"
            return DataError(f"{where}, {fault}. {remedy}")

        def extended(size: int) -> bytes:
            check_cancelled()
            if self.can_seek and position + size > self.file.size:
                return data
            # The records so far tell how much the run will take, but one may be far above average.
            expected = min(at * count // len(sums), _MOST_READ_BYTES) if count and sums else 0
            size = max(size, expected + expected // 8, len(data) + RUN_BYTES + 2**16)
            if self.can_seek and not self.file.is_remote:
                stream.seek(position)  # to read `data` again, since joining would hold the GIL
                return stream.read(min(size, self.file.size - position))
            try:
                return data + stream.read(size - len(data))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise refusal(f"or a later one cannot be inflated: {error}") from None

        at, edges, sums = 0, [0], list[int]()
        most, stop = (count, math.inf) if count else (math.inf, RUN_BYTES)
        unpack, crc, size = _HEADER.unpack_from, google_crc32c.value, len(data)
        while at < stop and len(sums) < most:
            if at + _HEADER.size > size:
                size = len(data := extended(at + 1))
                if at == size:
                    break
                if at + _HEADER.size > size:
                    raise refusal("is cut off")
            length, checksum = unpack(data, at)
            if checksum != _checksum_of_length(length):
                raise refusal("has a damaged length, so no later one can be found")
            if (end := at + length + _FRAME_BYTES) > size:
                if length > MOST_RECORD_BYTES:
                    limit = f"The limit is {MOST_RECORD_BYTES:,}."
                    raise refusal(f"claims to have {length:,} bytes", limit)
                if end > (size := len(data := extended(end))):
                    raise refusal(f"is cut off, short of its {length:,} bytes")
            sums.append(crc(data[at + 12 : end - 4]))
            edges.append(at := end)
        return data, np.array(edges), sums


class ArrayRecordFile:
    """An ArrayRecord, which its own library reads. That takes only a local file.

    So a remote one is first copied to a temporary file, and its records then come from the cache.
    """

    FORMAT = "ArrayRecord"

    def __init__(self, file: StoredFile, cache: Cache) -> None:
        self.file, self._cache, self.can_seek = file, cache, not file.is_remote

    def reads_values(self) -> bool:
        """Whether each record was compressed by itself, so that `read_values` is quick."""
        return self.can_seek and self._reader().group == 1

    def runs(self, position: int = 0, count: int | None = None, first: int = 0) -> Iterator[Run]:
        """As for a TFRecord. A position is a record's number."""
        with contextlib.ExitStack() as stack:
            if self.can_seek:
                reader = self._reader()
            else:
                path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/records"
                with self.file.open() as remote, open(path, "wb") as copy:
                    shutil.copyfileobj(remote, copy, 16 * RUN_BYTES)
                reader = _Reader(self.file, path)
            count = count or reader.run_records()
            for start in range(position, reader.count, count):
                check_cancelled()
                records, faults = reader.run(start, min(start + count, reader.count))
                sizes = np.fromiter(map(len, records), np.int64, len(records))
                starts = sizes.cumsum() - sizes
                yield Run(start, b"".join(records), starts, sizes, -starts, faults)

    @staticmethod
    def read_values(
        files: Sequence["ArrayRecordFile"], numbers: Numbers, records: Numbers, spans: Spans
    ) -> list[bytes]:
        """As for a TFRecord."""
        values, starts, sizes = [b""] * len(numbers), spans.starts.tolist(), spans.counts.tolist()
        for number, places in grouped(numbers):
            distinct, which = np.unique(records[places], return_inverse=True)
            found = files[number]._reader().read(distinct.tolist())
            for at, own in zip(places.tolist(), which.tolist(), strict=True):
                values[at] = found[own][starts[at] : starts[at] + sizes[at]]
        return values

    def _reader(self) -> "_Reader":
        """Keeps the latest files open, since opening one reads its whole index."""
        opener = self._cache.pin("readers", 0, lambda: functools.lru_cache(_OPEN_READERS)(_Reader))
        assert opener is not None  # since it asked for no bytes
        return opener(self.file, self.file.path)


RecordFile = TFRecordFile | ArrayRecordFile


def open_records(file: StoredFile, cache: Cache) -> RecordFile:
    """Tells a file's format from its first bytes."""
    start = file.read(0, _HEADER.size)
    length, checksum = _HEADER.unpack(start.ljust(_HEADER.size))
    if not start or checksum == _checksum_of_length(length):
        return TFRecordFile(file, cache)
    if start.startswith(GZIP):
        return TFRecordFile(file, cache, is_gzipped=True)
    if start.startswith(RIEGELI):
        return ArrayRecordFile(file, cache)
    raise DataError(
        f"{file.path!r} begins with {start!r}, so it is no TFRecord, plain or gzipped, and no "
        "ArrayRecord, or else its record 0 is damaged. Leave it out of the paths, or write it "
        'again with no compression or with "GZIP".'
    )


class _Reader:
    """An open ArrayRecord, for any thread.

    Attributes:
        group: How many records were compressed together.
    """

    def __init__(self, file: StoredFile, path: str) -> None:
        with extra("records", "Reading ArrayRecord"):
            from array_record.python.array_record_module import ArrayRecordReader

        self._file, self._lock = file, threading.Lock()
        with self._reading("The index at the end"):
            options = "readahead_buffer_size:0,max_parallelism:0"
            # The library fills its buffer anew for each group, which may be one small record.
            self._reader = ArrayRecordReader(path, options, file_reader_buffer_size=2**10)
            if not self._reader.ok():
                self._reader.close()  # which raises the cause
            self.count: int = self._reader.num_records()
        stated = re.search(r"group_size:(\d+)", self._reader.writer_options_string() or "")
        self.group = int(stated[1]) if stated else 1

    def run_records(self) -> int:
        """Returns how many records take about `RUN_BYTES`, in whole groups."""
        if self.group > _MOST_RUN_RECORDS or not self.count:
            return self.group
        size = max(len(self.run(0, 1)[0][0]), self._file.size // self.count, 1)
        return -(-min(RUN_BYTES // size + 1, _MOST_RUN_RECORDS) // self.group) * self.group

    def run(self, start: int, stop: int) -> tuple[list[bytes], dict[int, str]]:
        """Returns some records, and the faults of those whose group is damaged."""
        with holding(self._lock), unchanged([self._file]), contextlib.suppress(RuntimeError):
            return self._reader.read(start, stop), {}
        middle = max((start + stop) // 2 // self.group, start // self.group + 1) * self.group
        if middle >= stop:
            return [b""] * (stop - start), dict.fromkeys(range(stop - start), _DAMAGED)
        (before, early), (after, late) = self.run(start, middle), self.run(middle, stop)
        return before + after, early | {at + len(before): fault for at, fault in late.items()}

    def read(self, numbers: list[int]) -> list[bytes]:
        """Returns the records of these numbers."""
        with self._reading(f"One of the records {numbers!r:.80}"):
            return self._reader.read(numbers)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        with holding(self._lock), unchanged([self._file]):
            try:
                yield
            except RuntimeError as error:
                raise DataError(
                    f"{what} of {self._file.path!r} is damaged or cut off ({error}). Copy the file "
                    "again."
                ) from None


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(2**14)
def _checksum_of_length(length: int) -> int:
    return _masked(google_crc32c.value(length.to_bytes(8, "little")))
