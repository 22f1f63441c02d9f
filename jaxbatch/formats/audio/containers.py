"""Tells an audio file's container from its bytes, and whether the file is all there.

libsndfile takes a cut-off file of nearly any kind for a shorter recording.
"""

import os
import re
import zlib
from typing import IO, Literal

from jaxbatch.formats.audio import mp3

Container = str  # "MP3", or a key of `_SIGNATURES`

_SIGNATURES: dict[Container, re.Pattern[bytes]] = {
    "WAV": re.compile(b"(RIFF|RIFX|RF64)....WAVE", re.DOTALL),
    "AIFF": re.compile(b"FORM....AIF[FC]", re.DOTALL),
    "SPHERE": re.compile(b"NIST_1A\n"),
    "FLAC": re.compile(b"fLaC"),
    "Ogg": re.compile(b"OggS"),
    "AU": re.compile(rb"\.snd\0|dns\....\0", re.DOTALL),
    "CAF": re.compile(b"caff\0\x01"),
    "Wave64": re.compile(rb"riff\x2e\x91\xcf\x11"),
    "8SVX": re.compile(b"FORM....(8SVX|16SV)", re.DOTALL),
    "VOC": re.compile(b"Creative Voice F"),
    "AVR": re.compile(b"2BIT.{8}(\0\0|\xff\xff)\0", re.DOTALL),
    "WVE": re.compile(b"ALawSoundFile"),
    "IRCAM": re.compile(rb"\x64\xa3[\x01-\x04]\0|\0[\x01-\x04]\xa3\x64"),
    "PAF": re.compile(b"( paf|fap )\0"),
    "PVF": re.compile(b"PVF1\n"),
}
# What ffmpeg, SoX, arecord and others put for a size when they write to a pipe.
_UNKNOWN_SIZES = (range(0x7FFF0000 - 0x1000000, 0x80000001), range(0xFFFFFF00, 2**32))
_FIRST_PAGE, _LAST_PAGE = 2, 4  # flags of an Ogg page
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MOST_CHUNKS = 1000


def is_audio(head: bytes) -> bool:
    """Whether a file that begins so is a recording."""
    return _signed(head) is not None or head.startswith(b"ID3") or mp3.begins_with_frame(head)


def container_of(stream: IO[bytes]) -> Container:
    """Raises `ValueError` with the cause if the file is of another kind."""
    head = _read(stream, 0, 16)
    if tag := mp3.tag_size(head):
        return "FLAC" if _read(stream, tag, 4) == b"fLaC" else "MP3"
    if not is_audio(head):
        cause = "it is not WAV, FLAC, Ogg, MP3 or another kind that libsndfile reads"
        raise ValueError(f"{cause}, but begins with {head[:12]!r}" if head else "it is empty")
    return _signed(head) or "MP3"


def check_complete(stream: IO[bytes], container: Container) -> None:
    """Raises `ValueError` if the container says that there is more than the file holds."""
    size = stream.seek(0, os.SEEK_END)
    if container == "Ogg":
        _check_pages(_read(stream, 0, size))
    if size < (end := _stated_end(stream, container)):
        raise ValueError(f"it is cut off after {size:,} of its {end:,} bytes")


def _signed(head: bytes) -> Container | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def _read(stream: IO[bytes], start: int, count: int) -> bytes:
    stream.seek(start)
    return stream.read(count)


def _stated_end(stream: IO[bytes], container: Container) -> int:
    """Returns the byte at which the samples should end, or 0 if the file does not say."""

    def number(start: int, count: int, order: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(_read(stream, start, count), order)

    match container:
        case "WAV" | "AIFF" | "8SVX":
            return _samples_end(stream)
        case "SPHERE":
            return _sphere_end(stream)
        case "CAF":
            return _caf_end(stream)
        case "AU":
            order: Literal["big", "little"] = "big" if _read(stream, 0, 1) == b"." else "little"
            size = number(8, 4, order)
            return 0 if size == 2**32 - 1 else number(4, 4, order) + size
        case "Wave64":  # A program that writes to a pipe puts a size that no file has.
            return size if (size := number(16, 8, "little")) < 2**62 else 0
        case "VOC":  # Its first block has a byte for its type and three for its size.
            return (start := number(20, 2, "little")) + 4 + number(start + 1, 3, "little")
        case "AVR":  # frames, of one or two channels, of 8 or 16 bits
            return 128 + number(26, 4) * (1 + bool(number(12, 2))) * number(14, 2) // 8
        case "WVE":
            return 32 + number(18, 4)
    return 0


def _caf_end(stream: IO[bytes]) -> int:
    at = 8
    for _ in range(_MOST_CHUNKS):
        chunk = _read(stream, at, 12)
        if len(chunk) < 12 or (size := int.from_bytes(chunk[4:], signed=True)) < 0:
            break
        at += 12 + size
        if chunk.startswith(b"data") or at >= 2**62:
            return at
    return 0


def _samples_end(stream: IO[bytes]) -> int:
    head, at = _read(stream, 0, 36), 12
    order: Literal["big", "little"] = "big" if head.startswith((b"RIFX", b"FORM")) else "little"
    for _ in range(_MOST_CHUNKS):
        if len(chunk := _read(stream, at, 8)) < 8:
            break
        size = int.from_bytes(chunk[4:], order)
        if chunk.startswith((b"data", b"SSND", b"BODY")):
            if head.startswith(b"RF64"):  # Its first chunk has the sizes, in 64 bits.
                return at + 8 + int.from_bytes(head[28:36], order)
            return 0 if any(size in sizes for sizes in _UNKNOWN_SIZES) else at + 8 + size
        at += 8 + size + size % 2
    return 0


def _sphere_end(stream: IO[bytes]) -> int:
    header, size = _read(stream, 0, 1024), 1
    if b"embedded-" in header:  # compressed, which libsndfile refuses
        return 0
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        found = re.search(name + rb" -\w+ (\d+)", header)
        size *= int(found[1]) if found else 0
    return len(header) + size


def _check_pages(data: bytes) -> None:
    """libsndfile would pass over a damaged first or last page, and all streams but one."""
    at, streams, ended = 0, 0, False
    while data.startswith(b"OggS", at) and at + 27 <= len(data):
        sizes = data[at + 27 : at + 27 + data[at + 26]]
        if (end := at + 27 + data[at + 26] + sum(sizes)) > len(data):
            ended = False
            break
        page, flags = data[at:end].translate(_MIRRORED), data[at + 5]
        # Ogg's checksum is zlib's with the bits in the other order, and none of them inverted.
        checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum != int.from_bytes(page[22:26], "big"):
            raise ValueError(f"its Ogg page at byte {at:,} is damaged")
        at, streams, ended = end, streams + bool(flags & _FIRST_PAGE), bool(flags & _LAST_PAGE)
    if streams > 1:
        raise ValueError(f"it holds {streams:,} Ogg streams, not one")
    if not ended:
        raise ValueError(f"it is cut off or damaged at byte {at:,}, before its last Ogg page")
