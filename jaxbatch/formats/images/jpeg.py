"""Decodes JPEG strictly, but forgives the flaws that leave every pixel right.

Left to itself, libjpeg paints over damaged data and only warns, and Pillow drops the warning.
simplejpeg raises it, but does the same for some harmless habits of cameras.
"""

import re

import numpy as np
from jaxtyping import UInt8

MOST_REDUCTION = 8

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JFIF, _SCAN, _END = b"\xff\xe0", b"\xff\xda", b"\xff\xd9"
_SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1")
# Damage puts the decoder out of step, so that it finishes with many bytes left over.
_LEFT_OVER, _MOST_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9"), 16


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
    pixels = simplejpeg.decode_jpeg(
        data,
        "CMYK" if is_ink else "RGB" if channels == 3 else "GRAY",
        min_height=-(-height // factor) if factor > 1 else 0,
        min_width=-(-width // factor) if factor > 1 else 0,
        strict=strict,
    )
    if not is_ink:
        return pixels
    inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I")
    return np.atleast_3d(np.asarray(inks.convert("RGB" if channels == 3 else "L")))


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
