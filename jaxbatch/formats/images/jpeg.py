"""Decodes JPEG strictly, but forgives the flaws that leave every pixel right.

Left to itself, libjpeg paints over damaged data and only warns, and Pillow drops the warning.
simplejpeg raises it, but does the same for some harmless habits of cameras.
"""

import re
import struct

import numpy as np
from jaxtyping import UInt8

Bytes = bytes | bytearray | memoryview

MOST_REDUCTION = 8
LEAST_ROWS = 32  # that `decode_top` decodes: with fewer, simplejpeg may choose another reduction

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JFIF, _SCAN, _END = b"\xff\xe0", b"\xff\xda", b"\xff\xd9"
_SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1")
# Markers by their second byte. A plain file has no others than JFIF, a comment, tables and a frame.
_BASELINE, _PROGRESSIVE, _START_OF_SCAN = 0xC0, 0xC2, 0xDA
_PLAIN = frozenset({0xE0, 0xFE, 0xDB, 0xC4, 0xDD, _BASELINE, _PROGRESSIVE})
_FRAME = struct.Struct(">5xHHB")  # height, width and components
_COLOURS = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_CONTEXT_ROWS = 2  # a row's colour is interpolated from the rows around it
# Damage puts the decoder out of step, so that it finishes with many bytes left over.
_LEFT_OVER, _MOST_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9"), 16


def plain_size(data: Bytes) -> tuple[int, int] | None:
    """Returns the height and width of a grey or colour JPEG that has no metadata, or else `None`.

    Nothing else in such a header matters, and Pillow takes longer over it than a small picture
    takes to decode.
    """
    segments = _segments(data)
    frame = segments.get(_BASELINE) or segments.get(_PROGRESSIVE)
    if frame is None or not _PLAIN.issuperset(segments) or frame + _FRAME.size > len(data):
        return None
    height, width, components = _FRAME.unpack_from(data, frame)
    return (height, width) if components in (1, 3) and height and width else None


def decode_top(
    data: Bytes, channels: int, factor: int, rows: int
) -> UInt8[np.ndarray, "rows w channels"] | None:
    """Returns the first rows of what `decode` gives, or `None` if that would save nothing.

    The file must be known to be sound, since the rest of it goes unread: the decoder is told that
    the picture ends there.
    """
    height = max((rows + _CONTEXT_ROWS) * factor, LEAST_ROWS)
    if (frame := _segments(data).get(_BASELINE)) is None:
        return None
    whole, width, components = _FRAME.unpack_from(data, frame)
    if height >= whole or components not in (1, 3):
        return None
    shortened = bytearray(data)
    shortened[frame + 5 : frame + 7] = height.to_bytes(2)
    return decode_plain(shortened, height, width, channels, factor, strict=False)[:rows]


def decode_plain(
    data: Bytes, height: int, width: int, channels: int, factor: int, strict: bool = True
) -> UInt8[np.ndarray, "h w channels"]:
    """Calls simplejpeg, which raises `ValueError` or `KeyError`. With 4 channels it gives inks."""
    import simplejpeg

    least = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)
    return simplejpeg.decode_jpeg(
        data, _COLOURS[channels], min_height=least[0], min_width=least[1], strict=strict
    )


def decode(data: bytes, channels: int, factor: int) -> UInt8[np.ndarray, "h w channels"] | None:
    """Returns the pixels, reduced by 1, 2, 4 or 8, or `None` if simplejpeg lacks this variant.

    Raises:
        ValueError: If the file is cut off or damaged.
    """
    import simplejpeg

    try:
        return _decode(data, channels, factor, strict=True)
    except (ValueError, KeyError):
        data = _tidied(data)
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # as for unusual subsampling
        return None
    try:
        return _decode(data, channels, factor, strict=True)
    except ValueError as error:
        if not (left := _LEFT_OVER.search(str(error))) or int(left[1]) > _MOST_LEFT_OVER:
            raise
    return _decode(data, channels, factor, strict=False)


def _decode(data: bytes, channels: int, factor: int, strict: bool) -> np.ndarray:
    import simplejpeg
    from PIL import Image

    height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
    is_ink = stored in ("CMYK", "YCCK")
    pixels = decode_plain(data, height, width, 4 if is_ink else channels, factor, strict)
    if not is_ink:
        return pixels
    inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I")
    return np.atleast_3d(np.asarray(inks.convert("RGB" if channels == 3 else "L")))


def _segments(data: Bytes) -> dict[int, int]:
    """Returns where each kind of segment before the pixels is, or none if the header is odd."""
    places: dict[int, int] = {}
    at, last = 2, len(data) - 4
    if data[:2] == b"\xff\xd8":
        while at <= last and data[at] == 0xFF:
            if (kind := data[at + 1]) == _START_OF_SCAN:
                return places
            places[kind] = at
            at += 2 + (data[at + 2] << 8) + data[at + 3]
    return {}


def _tidied(data: bytes) -> bytes:
    """Drops stray bytes between segments and padding after them, and resets two unused fields."""
    segments, at = [data[:2]], 2
    while not segments[-1].startswith(_SCAN):
        if not (marker := _MARKER.search(data, at)):
            return data
        start = marker.start()
        at = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment = data[start:at]
        if segment.startswith(_JFIF) and segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\1" + segment[10:]  # the version
        segments.append(segment)
    if any(segment.startswith(_SEQUENTIAL_FRAMES) for segment in segments):
        segments[-1] = segments[-1][:-3] + b"\0\x3f\0"  # the scan has all 64 coefficients
    scans, end, rest = data[at:].partition(_END)
    kept = len(scans.rstrip(b"\0")) + _MOST_LEFT_OVER // 2  # a few zeros may be data
    return b"".join([*segments, scans[:kept], end, rest])
