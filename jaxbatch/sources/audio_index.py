"""Reads the header of every recording in a source, so that lengths are known before step 0."""

import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.audio import MAX_FRAMES, AudioHeader, read_header
from jaxbatch.formats.resampling import resampled_length
from jaxbatch.progress import Progress
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.encoded import Encoded, EncodedField
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.scanning import Scan
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import thread_map

_FETCHED_WHOLE = 2**24  # the most bytes of a remote file that are fetched for a part of it


class AudioIndex:
    """Each row's header.

    Attributes:
        lengths: Each row's samples at the wanted rate, or 0 if it is bad.
        faults: The reason for each bad row.
    """

    def __init__(self, inner: BaseSource, field: EncodedField, rate: int) -> None:
        self._headers = np.zeros((len(inner), len(AudioHeader._fields)), np.int32)
        self.lengths = np.zeros(len(inner), np.int32)
        self.faults = dict(inner.description.faults)
        scan = Scan(range(len(inner)))
        with Progress(total=len(inner), desc="Reading audio headers") as bar:
            for rows in scan:
                good = rows[[row not in self.faults for row in rows.tolist()]]
                files = self._files(field, good) if good.size else {}
                self._read(files, rate)
                # Scan counts bytes. A file that is not read yet stands for some, to move the bar.
                sizes = [_nbytes(file) for file in files.values()]
                scan.note({"files": np.broadcast_to(np.uint8(0), sum(sizes))})
                bar.update(len(rows))

    def header(self, row: int) -> AudioHeader:
        """Returns a good row's header."""
        rate, channels, frames, seekable = self._headers[row].tolist()
        return AudioHeader(rate, channels, frames, bool(seekable))

    def _files(self, field: EncodedField, rows: Rows) -> dict[int, Encoded]:
        """Returns the file of each row that has one, and notes the faults of the others."""
        try:
            files, _ = files_of(field, Request.of(rows, ()))
        except SourceError:
            raise
        except DataError as error:
            if len(rows) == 1:
                self.faults[int(rows[0])] = str(error)
                return {}
            first, second = np.array_split(rows, 2)
            return self._files(field, first) | self._files(field, second)
        return dict(zip(rows.tolist(), files, strict=True))

    def _read(self, files: dict[int, Encoded], rate: int) -> None:
        def read(row: int) -> None:
            try:
                header = read_header(files[row].name, files[row].content)
            except SourceError:
                raise
            except DataError as error:
                self.faults[row] = str(error)
                return
            if (length := resampled_length(header, rate)) > MAX_FRAMES:
                self.faults[row] = (
                    f"{files[row].name} has {length:,} samples at {rate:,} Hz, and a row may have "
                    f"{MAX_FRAMES:,}. Cut it into parts."
                )
            else:
                self._headers[row], self.lengths[row] = header, length

        remote = any(map(_is_remote, files.values()))
        thread_map(read, files) if remote else list(map(read, files))


def files_of(field: EncodedField, request: Request) -> tuple[list[Encoded], Fields]:
    """Returns the rows' files and other fields. Remote files are fetched together, unless long."""
    files, fields = field.files_and_others(request)
    short = [at for at, f in enumerate(files) if _is_remote(f, _FETCHED_WHOLE)]
    fetched = field.files(request.take(np.array(short)), read=True) if short else []
    for at, file in zip(short, fetched, strict=True):
        files[at] = file
    return files, fields


def _is_remote(file: Encoded, most_bytes: float = float("inf")) -> bool:
    content = file.content
    return isinstance(content, StoredFile) and content.is_remote and content.size <= most_bytes


def _nbytes(file: Encoded) -> int:
    return len(file.content) if isinstance(file.content, bytes) else 2**14
