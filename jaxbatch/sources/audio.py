"""A source of decoded recordings, mono and at one rate."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.pinned import RowCache
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import DataError
from jaxbatch.formats import audio
from jaxbatch.formats.audio import Samples
from jaxbatch.formats.audio_containers import is_audio
from jaxbatch.formats.resampling import Resampler
from jaxbatch.sources.audio_index import AudioIndex, files_of
from jaxbatch.sources.coercion import SourceLike
from jaxbatch.sources.description import Description, with_time_axes
from jaxbatch.sources.encoded import DecodedSource, Encoded, EncodedField, source_or_folder
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.sources.fingerprints import digest, fingerprint_of
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.request import Request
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
            their local paths, such as `Files`, `Tars` or `Table`.
        rate: Samples a second.
        field: The encoded field, if the source has several that could be meant.
        label, classes, cache_dir, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded samples are kept in memory.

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
        self.rate = arguments.integer("rate, in Hz,", rate, audio.MIN_RATE, audio.MAX_RATE)
        audio.libraries()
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
        self._field = EncodedField(self._inner, field, "audio", is_audio, SUFFIXES)
        # After `map_rows`, a row may hold another file each epoch.
        self._kept = RowCache(Cache(0, False) if self._inner.description.random_stages else cache)
        self._index = AudioIndex(self._inner, self._field, self.rate)

    def header(self, row: int) -> audio.AudioHeader:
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
        description = dataclasses.replace(
            inner,
            kind="Audio",
            runs=lambda key: None if key in ("audio", field) else inner.runs(key),
            fingerprint=lambda: digest([fingerprint_of(inner), field, self.rate, lengths]),
            faults=self._index.faults,
            bottleneck="latency" if inner.bottleneck == "latency" else "cpu",
            serial=False,
            exact=False,
        )
        axes, width = {"audio": 0, **inner.time_axes}, inner.width
        if width is None:
            known = {"audio": lengths, **(inner.lengths or {})}
            return with_time_axes(description, axes, known, None, inner.fill)
        # Lengths are known for all fields or for none.
        widths = dict(width) if isinstance(width, Mapping) else dict.fromkeys(axes, width)
        widths["audio"] = max(int(lengths.max()), 1)
        return with_time_axes(description, axes, None, widths, inner.fill)

    def _samples(self, row: int, clip: Resampler, file: Encoded | None, part: slice) -> Samples:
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
            decoded = audio.decode(file.name, file.content, header, first, last)
            for number in missing:
                blocks[number] = clip.block(number, decoded, first)
                self._kept.put((row, number), blocks[number])
        offset = wanted.start * clip.size
        return audio.as_floats([blocks[number] for number in wanted])[
            start - offset : stop - offset
        ]
