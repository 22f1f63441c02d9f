"""Decodes recordings to mono samples, and resamples them."""

import contextlib
import functools
import io
import math
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int16

from jaxbatch.casting import checked_cast
from jaxbatch.errors import DataError, SourceError, extra
from jaxbatch.formats.audio import mp3
from jaxbatch.formats.audio.containers import Container, check_complete, container_of
from jaxbatch.storage.stored_file import StoredFile

Samples = Float32[np.ndarray, " time"]
Compact = Samples | Int16[np.ndarray, " time"]  # as whole numbers, twice as many fit in the cache
Content = bytes | StoredFile

MAX_FRAMES = 2**31 - 1
MIN_RATE, MAX_RATE = 100, 1_000_000
# With other codings a seek is refused or inexact: in Vorbis, it lands wrong in the last page.
_SEEKABLE = {"PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"}
# After a seek and a lead-in these give the whole file's values or, for Opus, values close to them.
_NEARLY_SEEKABLE, _LEAD_IN_FRAMES = {"VORBIS", "OPUS", "IMA_ADPCM", "MS_ADPCM"}, 4096
_MOST_PAGE_FRAMES = 255 * 4096  # of Vorbis
# NumPy scales whole numbers several times as fast as libsndfile does.
_READ_AS = {"PCM_S8": "int16", "PCM_U8": "int16", "PCM_16": "int16", "PCM_24": "int32"}
_UNKNOWN_FRAMES = 2**63 - 1
_STEP_FRAMES = 2**16
_MOST_UNCHECKED_FRAMES = 100  # for each byte of a file. Only near silence packs more
_BLOCK_SAMPLES = 2**15
_MARGIN_SAMPLES = 256  # at the lower of the two rates


class AudioHeader(NamedTuple):
    """What a recording holds. A frame is one sample of each channel."""

    rate: int
    channels: int
    frames: int
    seekable: bool  # whether a part can be decoded alone, to the same values

    @property
    def seconds(self) -> float:
        """Its duration."""
        return self.frames / self.rate


def read_header(name: str, content: Content) -> AudioHeader:
    """Raises `DataError` for a file that is not a recording, is cut off or is past the limits."""
    with _blaming(name), _stream(content) as stream:
        check_complete(stream, container := container_of(stream))
        with _opened(content, stream, container) as sound:
            rate, frames, seekable = sound.samplerate, sound.frames, sound.subtype in _SEEKABLE
            if frames == _UNKNOWN_FRAMES:  # It was written to a pipe.
                frames, seekable = _count(sound), False
            elif container == "FLAC" and not _reaches_end(sound):
                raise ValueError(f"it is cut off before the end of its {frames:,} samples")
            if not 0 < frames <= MAX_FRAMES:
                raise ValueError(f"it has {frames:,} samples, not from 1 to {MAX_FRAMES:,}")
            size = len(content) if isinstance(content, bytes) else content.size
            too_dense = not seekable and _MOST_UNCHECKED_FRAMES * size < frames == sound.frames
            if too_dense and (found := _count(sound)) < frames:
                raise ValueError(f"only {found:,} of its {frames:,} samples decode")
            if not MIN_RATE <= rate <= MAX_RATE:
                raise ValueError(f"its rate is {rate:,} Hz, not from {MIN_RATE} to {MAX_RATE:,}")
            return AudioHeader(rate, sound.channels, frames, seekable)


def decode(
    name: str, content: Content, header: AudioHeader, start: int, stop: int, exact: bool = True
) -> Compact:
    """Returns the mean of the channels in these frames. `as_floats` scales what is 16-bit mono.

    Args:
        exact: Whether they must be those of the whole file to the last bit, which may mean
            decoding all of it.
    """
    first, last = (start, stop) if header.seekable else (0, header.frames if exact else stop)
    whole = (exact or not start) and last - first == header.frames
    if whole and isinstance(content, StoredFile):
        content = content.read()
    with _blaming(name):
        frames = _whole_flac(content, header) if whole and isinstance(content, bytes) else None
        if frames is None:
            with (
                _stream(content) as stream,
                _opened(content, stream, container_of(stream)) as sound,
            ):
                stated = sound.frames if sound.frames != _UNKNOWN_FRAMES else header.frames
                if (sound.samplerate, sound.channels, stated) != header[:3]:
                    raise SourceError(
                        f"{name} has changed since its length was read. Make the source again."
                    )
                if not exact and sound.subtype in _NEARLY_SEEKABLE:
                    latest = header.frames - _MOST_PAGE_FRAMES * (sound.subtype == "VORBIS")
                    first = max(min(start - _LEAD_IN_FRAMES, latest), 0)
                if first:
                    sound.seek(first)
                frames = sound.read(last - first, _READ_AS.get(sound.subtype, "float32"), True)
        if len(frames) != last - first:
            raise ValueError(
                f"only {first + len(frames):,} of its {header.frames:,} samples decode"
            )
        frames = frames[start - first : stop - first]
        return frames[:, 0] if (frames.dtype, header.channels) == (np.int16, 1) else _mono(frames)


def excerpts(name: str, content: Content, spans: list[tuple[int, int]]) -> list[mp3.Excerpt] | None:
    """Returns where the frames of each span are, if the file is MP3."""
    with _blaming(name), _stream(content) as stream:
        if container_of(stream) != "MP3":
            return None
        stream.seek(0)
        return mp3.excerpts(stream.read(), spans)


def decode_excerpt(
    name: str, content: Content, excerpt: mp3.Excerpt, start: int, stop: int
) -> Compact:
    """As `decode`, from the part of an MP3 file that holds these frames."""
    with _blaming(name), _stream(content) as stream:
        stream.seek(excerpt.start)
        data = excerpt.as_file(stream.read(excerpt.stop - excerpt.start))
    header, skipped = read_header(name, data), excerpt.skipped
    return decode(name, data, header, start - skipped, stop - skipped, exact=False)


def from_array(name: str, samples: np.ndarray) -> Compact:
    """Takes one channel that is already decoded. Whole numbers are 16-bit samples."""
    is_whole = samples.dtype.kind == "i"
    compact, lost = checked_cast(samples, np.dtype(np.int16 if is_whole else np.float32))
    if is_whole and lost is not None:
        raise DataError(
            f"{name} has the sample {samples[lost][0]:,}, but whole numbers must be 16-bit "
            "samples, from -32,768 to 32,767. Scale wider ones to floats from -1 to 1."
        )
    if not (is_whole or np.isfinite(compact).all()):
        raise DataError(f"{name} holds NaN or infinite samples. Correct or remove the row.")
    return compact


def as_floats(parts: Sequence[Compact]) -> Samples:
    """Joins decoded parts of one recording into a new array, from -1 up to 1."""
    samples = np.concatenate(parts, dtype=np.float32)
    if parts[0].dtype == np.int16:
        samples *= np.float32(2**-15)
    return samples


@functools.cache
def libraries() -> tuple[Any, Any, Any]:
    """Returns the class of an open sound file, miniaudio and soxr."""
    with extra("audio", "Reading audio"):
        import miniaudio
        import soundfile
        import soxr

    class Sound(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or `read` would seek after each call, which is slow, and fails at an unknown end."""
            return False

    return Sound, miniaudio, soxr


def _whole_flac(data: bytes, header: AudioHeader) -> np.ndarray | None:
    """Decodes 16-bit FLAC twice as fast as libsndfile, which judges all that this cannot read."""
    facts = int.from_bytes(data[18:26])  # 20 bits of rate, 3 of channels, 5 of depth, 36 of frames
    expected = header.rate << 44 | header.channels - 1 << 41 | 16 - 1 << 36 | header.frames
    if not data.startswith(b"fLaC") or facts != expected:
        return None
    miniaudio = libraries()[1]
    try:
        samples = np.frombuffer(miniaudio.flac_read_s16(data).samples, np.int16)
    except miniaudio.DecodeError:
        return None
    complete = len(samples) == header.frames * header.channels
    return samples.reshape(-1, header.channels) if complete else None


def _mono(frames: np.ndarray) -> Samples:
    channels = frames.shape[1]
    samples = frames[:, 0].astype(np.float32, copy=channels > 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for channel in range(1, channels):  # much faster than a sum along the short axis
            samples += frames[:, channel]
    full_scale = -np.iinfo(frames.dtype).min if frames.dtype.kind == "i" else 1
    if full_scale == 1 and not np.isfinite(samples).all():
        raise ValueError("it holds NaN or infinite samples")
    if channels * full_scale != 1:
        samples *= np.float32(1 / (channels * full_scale))
    return samples


def _count(sound: Any) -> int:
    total = 0
    while total <= MAX_FRAMES and (count := len(sound.read(_STEP_FRAMES, "int16"))):
        total += count
    return total


def _reaches_end(sound: Any) -> bool:
    try:
        sound.seek(sound.frames - 1)
        return len(sound.read(1, "int16")) == 1
    except RuntimeError:
        return False


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Turns a cause into an error that names the file."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, RuntimeError) as error:  # libsndfile's errors are of the second kind
        cause = str(getattr(error, "error_string", error)).removeprefix("Error : ").rstrip(".")
        raise DataError(
            f"{name} cannot be read as audio: {cause}. Copy it again, convert it or remove it."
        ) from None


def _stream(content: Content) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open()


@contextlib.contextmanager
def _opened(content: Content, stream: IO[bytes], container: Container) -> Iterator[Any]:
    sound_file = libraries()[0]
    stream.seek(0)
    if container == "MP3":
        content = mp3.counted(stream.read())
        stream = io.BytesIO(content)
    if isinstance(content, StoredFile) and not content.is_remote:
        try:  # By its path, libsndfile reads without the interpreter.
            with sound_file(os.fsencode(content.path)) as sound:
                yield sound
        finally:
            content.check()
        return
    guarded = _Guarded(stream)
    try:
        with sound_file(guarded) as sound:
            yield sound
    finally:
        if guarded.error is not None:
            raise guarded.error


class _Guarded:
    """Keeps a stream's error, which would be lost in libsndfile and look like the file's end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.tell = stream, stream.tell
        self.error: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        with contextlib.suppress(OSError, ValueError, OverflowError):  # a damaged size, say
            self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.error else self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except BaseException as error:
            self.error = error
            return 0


class Resampler:
    """A recording at `rate`, as `count` blocks of `size` samples. The last ends at `length`.

    Any part has exactly the values that the whole has. A resampler's rounding depends on where its
    input begins, so each block always comes from the same stretch of input, with a margin on either
    side that is wider than the filter.
    """

    def __init__(self, header: AudioHeader, rate: int) -> None:
        self._header, self._rate = header, rate
        # Blocks and margins are whole periods, after which the two rates' samples line up again.
        common = math.gcd(header.rate, rate)
        self._period_in, self._period_out = header.rate // common, rate // common
        shorter = min(self._period_in, self._period_out)
        self._margin = 0 if header.rate == rate else -(-_MARGIN_SAMPLES // shorter)
        self._periods = -(-_BLOCK_SAMPLES // self._period_out)
        self.size = self._periods * self._period_out
        self.length = resampled_length(header, rate)
        self.count = -(-self.length // self.size)

    def frames_for(self, first: int, last: int) -> tuple[int, int]:
        """Returns where the input of these blocks, both included, starts and stops."""
        start = max(first * self._periods - self._margin, 0) * self._period_in
        stop = ((last + 1) * self._periods + self._margin) * self._period_in
        return start, min(stop, self._header.frames)

    def block(self, number: int, decoded: Compact, offset: int) -> Compact:
        """Makes a block from input that begins at frame `offset`."""
        start, stop = self.frames_for(number, number)
        samples = decoded[start - offset : stop - offset]
        if self._header.rate == self._rate:
            return samples
        samples = as_floats([samples])
        if stop == self._header.frames:  # soxr rounds the length, where it must be rounded up
            samples = np.append(samples, np.zeros(-(-self._header.rate // self._rate), np.float32))
        resampled = libraries()[2].resample(samples, self._header.rate, self._rate, "HQ")
        skipped = number * self.size - start // self._period_in * self._period_out
        count = min(self.size, self.length - number * self.size)
        return resampled[skipped : skipped + count]


def resampled_length(header: AudioHeader, rate: int) -> int:
    """Returns a recording's samples at another rate, rounded up."""
    return -(-header.frames * rate // header.rate)
