"""A source of decoded recordings, mono and at one rate."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.pinned import SlabCache
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.audio import recordings
from jaxbatch.formats.audio.containers import is_audio
from jaxbatch.formats.audio.recordings import (
    MAX_FRAMES,
    AudioHeader,
    Resampler,
    Samples,
    read_header,
    resampled_length,
)
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.custom import SourceLike
from jaxbatch.sources.encoded import (
    DecodedSource,
    Encoded,
    EncodedField,
    sample_rows,
    source_or_folder,
)
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.sources.samples import Sampled, SampleField, sample_field
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import check_cancelled, thread_map

SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".sph"),
    *(".au", ".caf", ".w64", ".rf64", ".bwf"),
    # These cannot be decoded. They count as bad rows, or a class could go missing unnoticed.
    *(".m4a", ".aac", ".wma", ".amr", ".m4b", ".mka", ".weba", ".mp2", ".ac3", ".ape", ".wv"),
    *(".shn", ".tta"),
)

Sound = Encoded | Sampled
SoundField = EncodedField | SampleField

_FETCHED_WHOLE = 2**24  # the most bytes of a remote file that are fetched for a part of it


class _Clip:
    """A recording that is decoded when it is sliced, so that a crop decodes only its part."""

    def __init__(self, decode: Callable[[slice], Samples]) -> None:
        self._decode = decode

    def __getitem__(self, part: slice) -> Samples:
        return self._decode(part)


class Audio(DecodedSource):
    """WAV, FLAC, Ogg, MP3 and other recordings, at any rate and with any number of channels.

    The variable-length field `audio`, mono `float32[T]` at `rate`, takes the place of the encoded
    one. A folder also gives `label` and the host field `name`. It needs the `audio` extra.

    Args:
        source: A folder, glob pattern or URL, or any source with a field of encoded files or of
            their local paths, such as `Files`, `Tars` or `Table`. Or a source whose sound is
            decoded, as an `array` of one channel with its `sampling_rate`. Whole numbers there are
            16-bit samples.
        rate: Samples a second.
        field: The field of files or samples, if the source has several that could be meant.
        label, classes, cache_dir, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded samples are kept in memory. By default, all sources
            share a quarter of the process's memory.

    >>> import soundfile
    >>> soundfile.write("quiet.flac", np.zeros((44_100, 2)), 44_100)
    >>> source = Audio("quiet.flac", 16_000, label=None)
    >>> source.lengths.tolist(), source[0]["audio"].dtype
    ([16000], dtype('float32'))
    """

    KIND = FileKind("a recording", SUFFIXES, is_audio)

    def __init__(
        self,
        source: SourceLike | Paths,
        rate: int,
        *,
        field: str | None = None,
        label: Label | None = "folder",
        classes: Sequence[Class] | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.rate = arguments.integer(
            "rate, in Hz,", rate, recordings.MIN_RATE, recordings.MAX_RATE
        )
        recordings.libraries()
        cache = Cache(cache_bytes, False)
        self._inner = source_or_folder(
            source,
            self.KIND,
            label=label,
            classes=classes,
            cache_bytes=0,  # the memory is for decoded samples; remote files go to `cache_dir`
            cache_dir=cache_dir,
            storage_options=storage_options,
        )
        rows = sample_rows(self._inner)
        samples = sample_field(self._inner, rows, field)
        self._field = samples or EncodedField(self._inner, field, "audio", is_audio, SUFFIXES, rows)
        # After `map_rows`, a row may hold another file each epoch.
        self._kept = SlabCache(Cache(0, False) if self._inner.description.random_stages else cache)
        self._index = AudioIndex(self._inner, self._field, self.rate)

    def header(self, row: int) -> recordings.AudioHeader:
        """Returns the `rate`, `channels`, `frames` and `seconds` of a row's file."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        if row in self._index.faults:
            raise DataError(self._index.faults[row])
        return self._index.header(row)

    def fetch(self, request: Request) -> Fields:
        """Decodes nothing yet, since the loader may want only a crop."""
        if not request.wants("audio"):
            return self._field.others(request)
        rows = request.rows.tolist()
        clips = [Resampler(self.header(row), self.rate) for row in rows]
        missing = [
            at
            for at, (row, clip) in enumerate(zip(rows, clips, strict=True))
            if any(self._kept.arrays.get((row, number)) is None for number in range(clip.count))
        ]
        if len(missing) == len(rows):
            found, fields = files_of(self._field, request)
        else:
            fields = self._field.others(request)
            some = request.take(np.array(missing, np.int64))._replace(fields=frozenset())
            found = files_of(self._field, some)[0] if missing else []
        files = dict(zip(missing, found, strict=True))

        pairs = enumerate(zip(rows, clips, strict=True))
        arrays = [
            _Clip(functools.partial(self._samples, *pair, files.get(at))) for at, pair in pairs
        ]
        lengths = self._index.lengths[request.rows].astype(np.int64)
        return {"audio": Ragged(arrays, lengths, (None,), np.dtype(np.float32)), **fields}

    def describe(self) -> Description:
        """Keeps all that is known of the other fields, and their lengths beside the audio's."""
        inner, field, lengths = self._inner.description, self._field.name, self._index.lengths
        gone = {"audio", *self._field.replaced}

        def remaining(by_field: Mapping[str, Any] | None) -> dict[str, Any]:
            return {name: value for name, value in (by_field or {}).items() if name not in gone}

        description = dataclasses.replace(
            inner,
            kind="Audio",
            runs=lambda key: None if key in ("audio", field) else inner.runs(key),
            uniform_lists=remaining(inner.uniform_lists),
            counted_by=remaining(inner.counted_by),
            dtypes=remaining(inner.dtypes),
            fingerprint=lambda: digest([fingerprint_of(inner), field, self.rate, lengths]),
            faults=self._index.faults,
            bottleneck="latency" if inner.bottleneck == "latency" else "cpu",
            loads=self._loads_unless(lambda row: (row, 0) in self._kept.arrays),
            serial=False,
            caches_rows=True,
            exact=False,
        )
        axes, fill = {"audio": 0, **remaining(inner.time_axes)}, remaining(inner.fill)
        if (width := inner.width) is None or len(axes) == 1:
            known = {"audio": lengths, **remaining(inner.lengths)}
            return with_time_axes(description, axes, known, None, fill)
        # Lengths are known for all fields or for none.
        widths = dict(width) if isinstance(width, Mapping) else dict.fromkeys(axes, width)
        widths["audio"] = max(int(lengths.max()), 1)
        return with_time_axes(description, axes, None, widths, fill)

    def _samples(self, row: int, clip: Resampler, file: Sound | None, part: slice) -> Samples:
        """Joins the blocks that hold these samples. A row with no `file` is all in the cache."""
        check_cancelled()
        (start, stop, _), header = part.indices(clip.length), self._index.header(row)
        if stop <= start:
            return np.zeros(0, np.float32)
        wanted = range(start // clip.size, (stop - 1) // clip.size + 1)
        blocks = {n: kept for n in wanted if (kept := self._kept.arrays.get((row, n))) is not None}
        if missing := [number for number in wanted if number not in blocks]:
            assert file is not None
            if not header.seekable and 4 * clip.length <= self._kept.room:
                missing = list(range(clip.count))  # It is all decoded anyway.
            first, last = clip.frames_for(missing[0], missing[-1])
            if isinstance(file, Sampled):
                decoded = file.decode(header, first, last)
            else:
                decoded = recordings.decode(file.name, file.content, header, first, last)
            for number in missing:
                blocks[number] = clip.block(number, decoded, first)
                self._kept.put((row, number), blocks[number])
        offset = wanted.start * clip.size
        return recordings.as_floats([blocks[number] for number in wanted])[
            start - offset : stop - offset
        ]


class AudioIndex:
    """Each row's header.

    Attributes:
        lengths: Each row's samples at the wanted rate, or 0 if it is bad.
        faults: The reason for each bad row.
    """

    def __init__(self, inner: BaseSource, field: SoundField, rate: int) -> None:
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

    def _files(self, field: SoundField, rows: Rows) -> dict[int, Sound]:
        """Returns the file of each row that has one, and notes the faults of the others."""
        files: Sequence[Sound]
        try:
            if isinstance(field, SampleField):
                files = field.measured(rows)
            else:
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

    def _read(self, files: dict[int, Sound], rate: int) -> None:
        def read(row: int) -> None:
            file = files[row]
            try:
                header = file.header() if isinstance(file, Sampled) else read_header(*file)
            except SourceError:
                raise
            except DataError as error:
                self.faults[row] = str(error)
                return
            if (length := resampled_length(header, rate)) > MAX_FRAMES:
                self.faults[row] = (
                    f"{file.name} has {length:,} samples at {rate:,} Hz, and a row may have "
                    f"{MAX_FRAMES:,}. Cut it into parts."
                )
            else:
                self._headers[row], self.lengths[row] = header, length

        remote = any(map(_is_remote, files.values()))
        thread_map(read, files) if remote else list(map(read, files))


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
