"""Knows each row of `Audio` before it is decoded: its file's header, and the segment it takes."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.audio import recordings
from jaxbatch.formats.audio.mp3 import Excerpt
from jaxbatch.formats.audio.recordings import MAX_FRAMES, AudioHeader, Compact, resampled_length
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.media.encoded import Encoded, FileField
from jaxbatch.sources.media.samples import Sampled, SampleField
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import thread_map

Sound = Encoded | Sampled
SoundField = FileField | SampleField

_FETCHED_WHOLE = 2**24  # the most bytes of a remote file that are fetched for a part of it
_MOST_OVERSHOOT = 0.5  # seconds by which a segment may end past its recording, as in Kaldi


class _Row(NamedTuple):
    """A row, with the values of its segment's columns."""

    number: int
    start: object
    end: object


class AudioIndex:
    """Reads each file's header once, however many rows take a segment of it.

    Args:
        start, end: The columns of seconds, or `None` for that end of the file.

    Attributes:
        lengths: Each row's samples at the wanted rate, or 0 if it is bad.
        spans: Each row's first frame and the one after its last, if rows are segments.
        faults: The reason for each bad row.
    """

    def __init__(
        self, inner: BaseSource, field: SoundField, rate: int, start: str | None, end: str | None
    ) -> None:
        self._inner, self._field, self._rate, self._times = inner, field, rate, (start, end)
        self._headers = np.zeros((len(inner), len(AudioHeader._fields)), np.int32)
        self._excerpts: dict[int, Excerpt] = {}
        self.lengths = np.zeros(len(inner), np.int32)
        self.spans = np.zeros((len(inner), 2), np.int32) if start or end else None
        self.faults = dict(inner.description.faults)
        scan = Scan(range(len(inner)))
        shared: dict[str, tuple[Sound, list[_Row]]] = {}  # files of which more rows may come
        with Progress(total=len(inner), desc="Reading audio headers") as bar:
            for rows in scan:
                good = rows[[row not in self.faults for row in rows.tolist()]]
                found, alone = self._find(good) if good.size else [], []
                for file, row in found:
                    content = getattr(file, "content", None)
                    if self.spans is not None and isinstance(content, StoredFile):
                        shared.setdefault(content.path, (file, []))[1].append(row)
                    else:
                        alone.append((file, [row]))
                self._read(alone)
                # Scan counts bytes. A file that is not read yet stands for some, to move the bar.
                scan.note_bytes(sum(_nbytes(file) for file, _ in found))
                bar.update(len(rows) - len(found) + len(alone))
            for file, own in shared.values():
                self._read([(file, own)])
                bar.update(len(own))
        self._indexed = {path: file for path, (file, _) in shared.items()}
        self.faults = dict(sorted(self.faults.items()))

    def header(self, row: int) -> AudioHeader:
        """Returns the header of a row's file, or raises if the row is bad."""
        if row in self.faults:
            raise DataError(self.faults[row])
        rate, channels, frames, seekable = self._headers[row].tolist()
        return AudioHeader(rate, channels, frames, bool(seekable))

    def clip(self, row: int) -> AudioHeader:
        """Returns the header of a file that would hold just a row's segment."""
        header = self.header(row)
        if self.spans is None:
            return header
        first, last = self.spans[row].tolist()
        return header._replace(frames=last - first)

    def check_times(self, request: Request) -> None:
        """Raises if random work has given these rows other segments than the index has."""
        if self.spans is None or not self._inner.description.random_stages:
            return
        for row in self._rows(request):
            name = self._inner.description.name_of(row.number)
            if [*self._span(row, name, self.header(row.number))] != self.spans[row.number].tolist():
                raise SourceError(
                    f"{name} has another start or end than when the source was made. Keep those "
                    'the same in every epoch. For random parts, give the loader too_long="crop".'
                )

    def decode(self, row: int, file: Sound, start: int, stop: int) -> Compact:
        """Returns these frames of a row's segment."""
        header = self.header(row)
        first, last = (0, header.frames) if self.spans is None else self.spans[row].tolist()
        if isinstance(content := getattr(file, "content", None), StoredFile):
            file = self._indexed.get(content.path, file)  # so that a read notices a change
        if isinstance(file, Sampled):
            return file.decode(header, first + start, first + stop)
        if header.seekable or self.spans is None:
            return recordings.decode(*file, header, first + start, first + stop)
        # The last bits depend on where decoding begins, so that is always at the same place.
        if (excerpt := self._excerpts.get(row)) is not None:
            return recordings.decode_excerpt(*file, excerpt, first, last)[start:stop]
        return recordings.decode(*file, header, first, last, exact=False)[start:stop]

    def _find(self, rows: Rows) -> list[tuple[Sound, _Row]]:
        """Returns the file of each row that has one, and notes the faults of the others."""
        field = self._field
        files: Sequence[Sound]
        try:
            if isinstance(field, SampleField):
                files = field.measured(rows)
            else:
                files, _ = files_of(field, Request.of(rows, ()))
            return [*zip(files, self._rows(Request.of(rows)), strict=True)]
        except SourceError:
            raise
        except DataError as error:
            if len(rows) == 1:
                self.faults[int(rows[0])] = str(error)
                return []
            first, second = np.array_split(rows, 2)
            return self._find(first) + self._find(second)

    def _rows(self, request: Request) -> Iterator[_Row]:
        rows, columns = request.rows.tolist(), frozenset(filter(None, self._times))
        fields = fetch_rows(self._inner, request._replace(fields=columns)) if columns else {}
        return map(_Row, rows, *(fields[n] if n else [None] * len(rows) for n in self._times))

    def _read(self, files: list[tuple[Sound, list[_Row]]]) -> None:
        def read(pair: tuple[Sound, list[_Row]]) -> None:
            file, rows = pair
            try:
                self._note(file, rows)
            except SourceError:
                raise
            except DataError as error:
                self.faults |= {row.number: str(error) for row in rows}

        remote = any(_is_remote(file) for file, _ in files)
        thread_map(read, files) if remote else list(map(read, files))

    def _note(self, file: Sound, rows: list[_Row]) -> None:
        header = file.header() if isinstance(file, Sampled) else recordings.read_header(*file)
        spans = {}
        for row in rows:
            try:
                spans[row.number] = self._span(row, file.name, header)
            except DataError as error:
                self.faults[row.number] = str(error)
        # After `map_rows`, a row may hold another file each epoch.
        keeps_file = self.spans is not None and not self._inner.description.random_stages
        if keeps_file and isinstance(file, Encoded) and not header.seekable:
            found = recordings.excerpts(*file, [*spans.values()])
            self._excerpts |= zip(spans, found or (), strict=False)
        for number, (first, last) in spans.items():
            self._headers[number] = header
            self.lengths[number] = resampled_length(
                header._replace(frames=last - first), self._rate
            )
            if self.spans is not None:
                self.spans[number] = first, last

    def _span(self, row: _Row, name: str, header: AudioHeader) -> tuple[int, int]:
        first, last = 0, header.frames
        if self.spans is not None:
            start = self._seconds(row.number, self._times[0], row.start, 0)
            end = self._seconds(row.number, self._times[1], row.end, header.seconds)
            first, last = round(start * header.rate), min(round(end * header.rate), last)
            if not 0 <= first < last or end > header.seconds + _MOST_OVERSHOOT:
                raise DataError(
                    f"{self._inner.description.name_of(row.number)} runs from {start:g} to {end:g} "
                    f"seconds, which is no part of the {header.seconds:g} of {name}. Correct it. "
                    "start and end are both in seconds from the beginning of the recording."
                )
        length = resampled_length(header._replace(frames=last - first), self._rate)
        if length > MAX_FRAMES:
            raise DataError(
                f"{name} has {length:,} samples at {self._rate:,} Hz, and a row may have "
                f"{MAX_FRAMES:,}. Cut it into parts."
            )
        return first, last

    def _seconds(self, row: int, column: str | None, value: object, default: float) -> float:
        if column is None:
            return default
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise DataError(
                f"{self._inner.description.name_of(row)} has {str(value)!r:.60} in {column!r}, "
                "which is not a number of seconds. Correct the row, or convert the column."
            )
        return float(value)


def files_of(field: SoundField, request: Request) -> tuple[Sequence[Sound], Fields]:
    """Returns the rows' sounds and other fields. Remote files are fetched together, unless long."""
    if isinstance(field, SampleField):
        return field.sounds_and_others(request)
    files, fields = field.files_and_others(request)
    short = [at for at, f in enumerate(files) if _is_remote(f, _FETCHED_WHOLE)]
    fetched = field.files(request.take(np.array(short)), read=True) if short else []
    for at, file in zip(short, fetched, strict=True):
        files[at] = file
    return files, fields


def _is_remote(file: Sound, most_bytes: float = float("inf")) -> bool:
    content = None if isinstance(file, Sampled) else file.content
    return isinstance(content, StoredFile) and content.is_remote and content.size <= most_bytes


def _nbytes(file: Sound) -> int:
    if isinstance(file, Sampled):
        return 1 if file.samples is None else file.samples.nbytes
    return len(file.content) if isinstance(file.content, bytes) else 2**14
