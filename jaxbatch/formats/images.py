"""Decodes an image file to the 8-bit pixels that a viewer shows.

Pillow reads every header, and the pixels of all formats but JPEG.
"""

import contextlib
import importlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxbatch.errors import DataError
from jaxbatch.extras import extra
from jaxbatch.formats import jpeg

Pixels = UInt8[np.ndarray, "height width channels"]

MAX_PIXELS = 2**27
SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    # These cannot be decoded. They are bad rows, since to skip them would lose photos unnoticed.
    *(".avif", ".heic", ".heif", ".jp2", ".jxl"),
)

# How each format's files begin. The names are those of Pillow's plugins.
_SIGNATURE = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)|(?P<Gif>GIF8[79]a)"
    rb"|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Bmp>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)",
    re.DOTALL,
)
_SIGNATURE_BYTES = 18
_BITS_TAG, _PHOTOMETRIC_TAG, _ORIENTATION_TAG = 258, 262, 274
# For each EXIF orientation, whether to reverse the stored rows and the stored columns. From 5 on,
# rows and columns then change places.
_FLIPS = {2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


class Header(NamedTuple):
    """An image's format, Pillow's name for its mode, and its size when upright."""

    format: str
    mode: str
    height: int
    width: int


class Picture(NamedTuple):
    """Upright pixels, which may have been reduced.

    A reduced picture has a last row and column that only partly belong to it, or a first if it was
    flipped. `box` has its true left, top, right and bottom edges.
    """

    pixels: Pixels
    box: tuple[float, float, float, float]


def check_installed() -> None:
    """Raises unless the decoders can be imported."""
    with extra("images", "Reading images"):
        for package in ("PIL.Image", "simplejpeg", "cv2"):
            importlib.import_module(package)


def is_image(data: bytes) -> bool:
    """Tells whether a file begins as an image does, from 18 or more of its bytes."""
    return _SIGNATURE.match(data) is not None


def read_header(file: IO[bytes], name: str) -> Header:
    """Decodes no pixels. `name` stands for the file in errors."""
    with _opened(file, name) as image:
        width, height = image.size
        if _orientation(image) >= 5:
            width, height = height, width
        return Header(image.format, image.mode, height, width)


def decode(
    data: bytes, name: str, channels: int = 3, spare: Callable[[int, int], float] | None = None
) -> Picture:
    """Returns a file's first frame, with white behind what is transparent.

    Args:
        name: Stands for the file in errors.
        channels: 3 for RGB, or 1 for grey.
        spare: Given the upright height and width, says by what factor the picture may be reduced.
    """
    if data.startswith(b"\x89PNG"):
        with _opened(io.BytesIO(data), name) as image:
            image.verify()  # decoding alone ignores the pixels' checksums
    with _opened(io.BytesIO(data), name) as image:
        orientation, (width, height) = _orientation(image), image.size
        upright = (width, height) if orientation >= 5 else (height, width)
        most = min(spare(*upright), height, width) if spare else 1
        factor = 2 ** int(np.log2(max(most, 1)))
        pixels = None
        if image.format == "JPEG":
            factor = min(factor, jpeg.MOST_REDUCTION)
            pixels = jpeg.decode(data, channels, factor)
        if pixels is None:
            pixels = np.atleast_3d(np.asarray(_flattened(image, channels).reduce(factor)))
    return _upright(pixels, height / factor, width / factor, orientation)


@contextlib.contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator[Any]:
    """Yields a Pillow image, and turns what goes wrong with it into a `DataError`."""
    head = file.read(_SIGNATURE_BYTES)
    if not (match := _SIGNATURE.match(head)):
        found = f"begins with {head!r}" if head else "is empty"
        raise DataError(
            f"{name} {found}, so it is not a JPEG, PNG, WebP, BMP, GIF or TIFF image. Convert or "
            "remove it, or leave it out with jb.Files(..., pattern=...)."
        )
    with extra("images", "Reading images"):
        # Not `Image.open`, whose own limit on pixels is a global setting.
        plugin = importlib.import_module(f"PIL.{match.lastgroup}ImagePlugin")
    file.seek(0)
    try:
        image = getattr(plugin, f"{match.lastgroup}ImageFile")(file)
        if image.width * image.height > MAX_PIXELS:
            raise DataError(
                f"{name} has {image.width:,} x {image.height:,} pixels, and the limit is "
                f"{MAX_PIXELS:,} in all. Shrink or remove it."
            )
        if image.mode in ("I", "F"):
            raise DataError(
                f"{name} holds signed, 32-bit or floating-point values, which have no set black "
                "and white. Save it with 8 or 16 unsigned bits, or decode it with jb.map_rows."
            )
        yield image
    except (DataError, MemoryError, ImportError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds
        raise DataError(f"{name} is cut off or corrupt ({error}). Fix or remove it.") from error


def _orientation(image: Any) -> int:
    """Returns the EXIF orientation that is still to be applied."""
    from PIL import Image

    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # A PNG's own method would decode all the pixels to look behind them. Browsers do not.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore broken metadata
        return 1
    return int(orientation) if orientation in _FLIPS else 1


def _flattened(image: Any, channels: int) -> Any:
    from PIL import Image

    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        tags = getattr(image, "tag_v2", {})
        values, white = np.asarray(image), 2 ** tags.get(_BITS_TAG, (16,))[0] - 1
        grey = ((values.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        if tags.get(_PHOTOMETRIC_TAG) == 0:  # 0 stands for white
            grey = 255 - grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":  # converts to nothing else
        image = image.convert("RGB")
    return image.convert("RGB" if channels == 3 else "L")


def _upright(pixels: Pixels, height: float, width: float, orientation: int) -> Picture:
    flip_rows, flip_columns = _FLIPS.get(orientation, (0, 0))
    top, left = flip_rows * (pixels.shape[0] - height), flip_columns * (pixels.shape[1] - width)
    if orientation == 1:
        return Picture(pixels, (left, top, width, height))
    import cv2  # NumPy takes many times as long, as it moves each channel by itself

    if flip_rows or flip_columns:
        pixels = cv2.flip(pixels, -1 if flip_rows and flip_columns else flip_columns)
    if orientation >= 5:
        pixels, left, top, width, height = cv2.transpose(pixels), top, left, height, width
    return Picture(np.atleast_3d(pixels), (left, top, left + width, top + height))
