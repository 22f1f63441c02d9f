"""A source of decoded recordings, mono and at one rate."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.pinned import SlabCache
from jaxbatch.columns.ragged import Ragged
from jaxbatch.formats.audio import recordings
from jaxbatch.formats.audio.containers import is_audio
from jaxbatch.formats.audio.recordings import Resampler, Samples
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.custom import SourceLike
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.sources.media.audio_index import AudioIndex, Sound, SoundField, files_of
from jaxbatch.sources.media.encoded import (
    DecodedSource,
    EncodedField,
    choose_encoded,
    sample_rows,
    source_or_folder,
)
from jaxbatch.sources.media.named_files import NamedFiles
from jaxbatch.sources.media.samples import sample_field
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.threads import check_cancelled

SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".sph"),
    *(".au", ".caf", ".w64", ".rf64", ".bwf"),
    # These cannot be decoded. They count as bad rows, or a class could go missing unnoticed.
    *(".m4a", ".aac", ".wma", ".amr", ".m4b", ".mka", ".weba", ".mp2", ".ac3", ".ape", ".wv"),
    *(".shn", ".tta"),
)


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
        path: In its place, a local path with the row's columns in it, such as `"wav/{id}.flac"`.
        start, end: Columns of seconds, which `audio` also takes the place of. A row is then that
            segment of its recording, and reads as a file of just those samples would.
        label, classes, cache_dir, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded samples are kept in memory. By default, all sources
            share a quarter of the process's memory.

    Notes:
        - It reads WAV, FLAC, Ogg (Vorbis and Opus), MP3, AIFF, SPHERE, AU, CAF, Wave64, VOC, 8SVX,
          AVR, WVE, IRCAM, PAF and PVF, known by content. `header(row)` has a file's own rate,
          channels and seconds.
        - Channels are averaged, whole numbers are scaled to the range -1 to 1, and soxr resamples
          at high quality. Lengths are rounded up.
        - Making the source reads every header. For a table, a tar, Ogg, MP3 and small remote files,
          that reads all their bytes once.
        - A cut-off, empty or unknown file, such as M4A, is a bad row that `faults` lists. Damage
          within FLAC, and NaN, are found when that part is decoded. WAV and MP3 have no checksum,
          and a cut-off IRCAM, PAF or PVF file passes for a shorter one.
        - A loader's crop has exactly the values of that part of the whole clip. A segment is cut at
          the nearest samples and then resampled, and one of Opus can differ slightly from that part
          of the whole, though never between epochs.
        - `start` and `end` must be the same in every epoch, and either may be left out. A segment
          may end up to 0.5 s past its recording, and is then cut short. Any other outside it is a
          bad row.
        - Codings without seeking, such as GSM, are decoded from their start, and a segment near the
          end of a Vorbis file from a million samples before that end.
        - Decoded samples are the column `audio/array`, `audio`, `array` or `field`, beside a
          `sampling_rate`. Scale whole numbers that are not 16-bit, or average channels, with
          `map_rows`.
        - Paths are local, and work as in `Images`.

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
        path: str | os.PathLike[str] | None = None,
        start: str | None = None,
        end: str | None = None,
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
            field,
            path,
            label=label,
            classes=classes,
            cache_bytes=0,  # the memory is for decoded samples; remote files go to `cache_dir`
            cache_dir=cache_dir,
            storage_options=storage_options,
        )
        rows = sample_rows(self._inner)
        self._field: SoundField
        if path is not None:
            self._field = NamedFiles(self._inner, rows[0], path, "audio")
        elif samples := sample_field(self._inner, rows, field):
            self._field = samples
        else:
            found = [field] if field else choose_encoded(rows, "audio", is_audio, SUFFIXES)
            self._field = EncodedField(self._inner, rows, found, "audio")
        times = {"column for start": start, "column for end": end}
        self._field.replace_also(
            [
                arguments.choice(what, name, rows[0])
                for what, name in times.items()
                if name is not None
            ]
        )
        # After `map_rows`, a row may hold another file each epoch.
        self._kept = SlabCache(Cache(0, False) if self._inner.description.random_stages else cache)
        self._index = AudioIndex(self._inner, self._field, self.rate, start, end)

    def header(self, row: int) -> recordings.AudioHeader:
        """Returns the `rate`, `channels`, `frames` and `seconds` of a row's file."""
        return self._index.header(arguments.integer("row", row, 0, len(self) - 1))

    def fetch(self, request: Request) -> Fields:
        """Decodes nothing yet, since the loader may want only a crop."""
        if not request.wants("audio"):
            return self._field.others(request)
        rows = request.rows.tolist()
        clips = [Resampler(self._index.clip(row), self.rate) for row in rows]
        self._index.check_times(request)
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
        gone, spans = {"audio", *self._field.replaced}, self._index.spans
        settings = [field, self.rate, lengths, *[spans] * (spans is not None)]

        def remaining(by_field: Mapping[str, Any] | None) -> dict[str, Any]:
            return {name: value for name, value in (by_field or {}).items() if name not in gone}

        description = dataclasses.replace(
            inner,
            kind="Audio",
            runs=lambda key: None if key in gone else inner.runs(key),
            uniform_lists=remaining(inner.uniform_lists),
            counted_by=remaining(inner.counted_by),
            dtypes=remaining(inner.dtypes),
            fingerprint=lambda: digest([fingerprint_of(inner), *settings]),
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
            decoded = self._index.decode(row, file, first, last)
            for number in missing:
                blocks[number] = clip.block(number, decoded, first)
                self._kept.put((row, number), blocks[number])
        offset = wanted.start * clip.size
        return recordings.as_floats([blocks[number] for number in wanted])[
            start - offset : stop - offset
        ]
