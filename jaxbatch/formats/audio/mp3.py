"""Makes an MP3 file state its own length, and cuts short files out of a long one.

An MP3 file is a run of frames. Its first may be a "Xing" or "Info" frame that counts the others.
Without that, libsndfile guesses the length from the first frame's bit rate, and stops there.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_HAS_COUNT_AND_SIZE = 3
_ID3V1_BYTES = 128
# A frame's sound overlaps that of the frames before it, and its bits may begin in their bytes.
_OVERLAP_FRAMES, _MOST_BORROWED_BYTES = 3, 511
_MOST_TRIMMED = 2 * 4095 + 529  # samples: an encoder's delay and padding, and the decoder's delay


class _Frame(NamedTuple):
    size: int
    rate: int
    content: int  # where what follows its header and side information begins


class Excerpt(NamedTuple):
    """The part of a file that holds some samples. To seek there, libsndfile would read all before.

    Attributes:
        counting: The file's counting frame, which also says how many samples a decoder trims.
        start, stop: The bytes of the part.
        skipped: The samples before it.
    """

    counting: bytes
    start: int
    stop: int
    skipped: int

    def as_file(self, part: bytes) -> bytes:
        """Takes the bytes of the part. Raises `ValueError` with a cause."""
        counting, first = self.counting, _frame_at(self.counting, 0)
        assert first is not None
        frames, held = [], 0
        for place in _frames(part, 0, first.rate):
            frame, own = _muted_past(part[place], held)
            frames.append(frame)
            held += own
        counts = struct.pack(">II", len(frames), first.size + sum(map(len, frames)))
        at = first.content + 8
        return b"".join([counting[:at], counts, counting[at + len(counts) :], *frames])


def excerpts(data: bytes, spans: Iterable[tuple[int, int]]) -> list[Excerpt]:
    """Returns the part of a sound file for each first and last sample."""
    start, first = _first_frame(data)
    whole = counted(data)
    counting = whole[: _first_frame(whole)[1].size]
    frames = _frames(data, start, first.rate)[_counts(data, start, first)[0] :]
    samples = 1152 if first.rate in _RATES[3] else 576  # in a frame

    def excerpt(start: int, stop: int) -> Excerpt:
        at, held = max(start // samples - _OVERLAP_FRAMES, 0), 0
        while at and held < _MOST_BORROWED_BYTES:
            at -= 1
            held += len(frame := data[frames[at]]) - _side_information(frame).stop
        last = min((stop + _MOST_TRIMMED) // samples, len(frames) - 1)
        return Excerpt(counting, frames[at].start, frames[last].stop, at * samples)

    return [excerpt(*span) for span in spans]


def begins_with_frame(data: bytes) -> bool:
    """Whether the first bytes are the header of a Layer III frame."""
    return _frame_at(data, 0) is not None


def tag_size(head: bytes) -> int:
    """Returns the size of the ID3v2 tag that these ten bytes begin, or 0."""
    if len(head) < 10 or not head.startswith(b"ID3"):
        return 0
    size = head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]
    return 10 + size + 10 * bool(head[5] & 0x10)  # with its header, and perhaps a footer


def counted(data: bytes) -> bytes:
    """Returns the file's frames, led by one that counts them. Raises `ValueError` with a cause."""
    start, first = _first_frame(data)
    has_count, count, size = _counts(data, start, first)
    if size and 0 <= len(data) - start - size <= _ID3V1_BYTES:
        return data[start:]
    frames = [data[place] for place in _frames(data, start, first.rate)]
    if len(frames) - 1 < count:
        raise ValueError(f"it is cut off after {len(frames) - 1:,} of its {count:,} MP3 frames")
    if count and len(frames) - 1 == count:
        return b"".join(frames)
    frames = frames[has_count:]  # It has no count, or is several files joined.
    return _counting_frame(data[start : start + 4], frames) + b"".join(frames)


def _side_information(frame: bytes) -> slice:
    """Returns the part between a frame's header, with any checksum, and its sound's bytes."""
    facts, checksum = _frame_at(frame, 0), 0 if frame[1] & 1 else 2
    assert facts is not None
    return slice(4 + checksum, facts.content + checksum)


def _muted_past(frame: bytes, held: int) -> tuple[bytes, int]:
    """Returns a frame and its bytes of sound. It is silenced if it borrows more than are `held`.

    libmpg123 would print errors. The silent frame borrows all there are, which passes them on.
    """
    side, bits = _side_information(frame), 9 if frame[1] >> 3 & 3 == 3 else 8
    size = side.stop - side.start
    if int.from_bytes(frame[side]) >> (shift := 8 * size - bits) > held:
        frame = frame[: side.start] + (held << shift).to_bytes(size) + frame[side.stop :]
    return frame, len(frame) - side.stop


def _first_frame(data: bytes) -> tuple[int, _Frame]:
    start = _next_frame(data, _past_tags(data, 0))
    if start is None or (first := _frame_at(data, start)) is None:
        raise ValueError("it has no MP3 frames")
    return start, first


def _counts(data: bytes, start: int, first: _Frame) -> tuple[bool, int, int]:
    """Returns whether the first frame counts the others, and the frames and bytes it states."""
    marker = data[start + first.content : start + first.content + 16].ljust(16, b"\0")
    word, flags, count, size = struct.unpack(">4sIII", marker)
    has_count = word in (b"Xing", b"Info")
    if not has_count or flags & _HAS_COUNT_AND_SIZE != _HAS_COUNT_AND_SIZE:
        return has_count, 0, 0
    return True, count, size


def _frame_at(data: bytes, at: int) -> _Frame | None:
    if at + 4 > len(data) or data[at] != 0xFF or data[at + 1] & 0xE6 != 0xE2:
        return None
    version, speed = data[at + 1] >> 3 & 3, data[at + 2]
    mpeg1, mono = version == 3, data[at + 3] >> 6 == 3
    kilobits = (_MPEG1_KILOBITS if mpeg1 else _MPEG2_KILOBITS)[speed >> 4]
    if not kilobits or version not in _RATES or speed >> 2 & 3 == 3:
        return None
    rate = _RATES[version][speed >> 2 & 3]
    size = (144_000 if mpeg1 else 72_000) * kilobits // rate + (speed >> 1 & 1)
    side_information = ((17, 9), (32, 17))[mpeg1][mono]
    return _Frame(size, rate, 4 + side_information)


def _past_tags(data: bytes, at: int) -> int:
    while size := tag_size(data[at : at + 10]) or _ID3V1_BYTES * data.startswith(b"TAG", at):
        at += size
    return at


def _next_frame(data: bytes, at: int) -> int | None:
    """Finds three frames in a row, since other bytes can look like one or two by chance."""
    while (at := data.find(b"\xff", at)) >= 0:
        end, found = at, 0
        while found < 3 and (frame := _frame_at(data, end)):
            end, found = end + frame.size, found + 1
        if found == 3 or (found and end == len(data)):
            return at
        at += 1
    return None


def _frames(data: bytes, at: int, rate: int) -> list[slice]:
    frames = []
    while frame := _frame_at(data, at):
        if at + frame.size > len(data):
            raise ValueError("it is cut off within an MP3 frame")
        if frame.rate != rate:
            raise ValueError(f"its rate changes from {rate:,} to {frame.rate:,} Hz")
        frames.append(slice(at, at + frame.size))
        at = _past_tags(data, at + frame.size)
    if _next_frame(data, at) is not None:
        raise ValueError(f"it is damaged at byte {at:,}")
    return frames


def _counting_frame(like: bytes, frames: list[bytes]) -> bytes:
    # It has no checksum, and a bit rate that leaves room for the counts at any sample rate.
    header = bytes([0xFF, like[1] | 1, like[2] & 0x0C | 0x90, like[3]])
    frame = _frame_at(header, 0)
    assert frame is not None
    size = frame.size + sum(map(len, frames))
    counts = struct.pack(">4sIII", b"Xing", _HAS_COUNT_AND_SIZE, len(frames), size)
    return (header.ljust(frame.content, b"\0") + counts).ljust(frame.size, b"\0")
