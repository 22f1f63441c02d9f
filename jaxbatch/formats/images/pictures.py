"""Decodes an image file to the 8-bit pixels that a viewer shows.

Pillow reads the pixels of all formats but JPEG, and every header but that of a plain JPEG.
"""

import contextlib
import importlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import UInt

from jaxbatch.errors import DataError, extra
from jaxbatch.formats.images import jpeg

Pixels = UInt[np.ndarray, "height width channels"]

MAX_PIXELS = 2**27
_LIBRARIES = ("PIL.Image", "simplejpeg", "cv2")
# Pillow's extensions for pictures, without those that data files have too, such as .pcd and .pfm.
# The list is fixed, so that a folder has the same rows whichever decoders a host has.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".dib"),
    *(".tif", ".tiff", ".webp", ".avif", ".avifs", ".pbm", ".pgm", ".ppm", ".pnm", ".qoi"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".tga", ".pcx", ".dcx", ".psd", ".sgi"),
    *(".ras", ".dds", ".blp", ".pxr", ".xbm", ".xpm", ".ico", ".cur", ".icns"),
    # Without a plugin these are bad rows, since to skip them would lose photos unnoticed.
    *(".heic", ".heif", ".jxl", ".pam"),
)
# Pillow names these formats, but has no decoder for them or would run another program.
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")

# How files begin, where no other kind of file does. The names are those of Pillow's plugins.
_SIGNATURE = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)|(?P<Gif>GIF8[79]a)"
    rb"|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Bmp>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|....ftypavi[fs]|\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51|qoif\0|8BPS\0\x01|\x59\xa6\x6a\x95"
    rb"|\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]|P[56]\s(?:#|\d+\s+\d+\s+(?:255|65535)\s)",
    re.DOTALL,
)
_SIGNATURE_BYTES, _PNG_SIGNATURE_BYTES = 18, 8
BITS_TAG, _COMPRESSION_TAG, PHOTOMETRIC_TAG, _ORIENTATION_TAG = 258, 259, 262, 274
_BANDS_TAG, _PLANAR_TAG, _EXTRA_BANDS_TAG, _SAMPLE_FORMAT_TAG = 277, 284, 338, 339
_RGB, _ALPHAS = 2, {1, 2}  # values of the photometric tag, and of that of extra bands
# For each EXIF orientation, whether to reverse the stored rows and the stored columns. From 5 on,
# rows and columns then change places.
FLIPS = {2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


class ImageHeader(NamedTuple):
    """An image's format, Pillow's name for its mode, and its size when upright."""

    format: str
    mode: str
    height: int
    width: int


class Picture(NamedTuple):
    """Upright pixels, which may have been reduced.

    A reduced picture has a last row and column that only partly belong to it, or a first if it was
    flipped.

    Attributes:
        box: Its true left, top, right and bottom edges.
        factor: By how much it was reduced.
        orientation: The EXIF orientation by which it was turned.
    """

    pixels: Pixels
    box: tuple[float, float, float, float]
    factor: int
    orientation: int


def check_installed() -> None:
    """Raises unless the decoders can be imported."""
    with extra("images", "Reading images"):
        for package in _LIBRARIES:
            importlib.import_module(package)


def decoder_versions() -> list[str]:
    """Returns the releases of the libraries, on which the last bits of a pixel may depend."""
    return [importlib.import_module(name).__version__ for name in _LIBRARIES]


def is_image(data: bytes) -> bool:
    """Tells whether a file begins as an image does, from its first 64 bytes."""
    return _SIGNATURE.match(data) is not None


def read_header(file: IO[bytes], name: str) -> ImageHeader:
    """Decodes no pixels. `name` stands for the file in errors."""
    with _opened(file, name) as image:
        width, height = image.size
        if orientations(image)[1] >= 5:
            width, height = height, width
        return ImageHeader(image.format, image.mode, height, width)


def decode(
    data: jpeg.Bytes,
    name: str,
    channels: int = 3,
    spare: Callable[[int, int], float] | None = None,
    rows: int | None = None,
) -> Picture:
    """Returns a file's first frame, with white behind what is transparent.

    Args:
        name: Stands for the file in errors.
        channels: 3 for RGB, or 1 for grey.
        spare: Given the upright height and width, says by what factor the picture may be reduced.
        rows: How many rows of the result are needed, from the top. Those below may be left out, and
            damage to them missed, so give this only for a file that has been decoded whole before.
    """
    if size := jpeg.plain_size(data):
        height, width = size
        check_size(height, width, name)
        factor = min(_reduction(height, width, spare), jpeg.MOST_REDUCTION)
        try:
            is_tall = height > jpeg.LEAST_ROWS
            pixels = jpeg.decode_top(data, channels, factor, rows) if rows and is_tall else None
            if pixels is None:
                pixels = jpeg.decode_plain(data, height, width, channels, factor)
            return Picture(pixels, (0, 0, width / factor, height / factor), factor, 1)
        except (ValueError, KeyError):  # what follows forgives the flaw, or words the error
            pass
    data = bytes(data)
    with checked(data, name) as image:
        (stated, orientation), (width, height) = orientations(image), image.size
        upright = (width, height) if orientation >= 5 else (height, width)
        factor, pixels = _reduction(*upright, spare), None
        if image.format == "JPEG":
            factor = min(factor, jpeg.MOST_REDUCTION)
            if rows and orientation == 1:
                with contextlib.suppress(ValueError, KeyError):
                    pixels = jpeg.decode_top(data, channels, factor, rows)
            if pixels is None:
                pixels = jpeg.decode(data, channels, factor)
        if pixels is None:
            pixels = np.atleast_3d(np.asarray(_flattened(image, channels).reduce(factor)))
    box = _upright_box(pixels, height / factor, width / factor, orientation)
    return Picture(turned(pixels, orientation), box, factor, stated)


@contextlib.contextmanager
def checked(data: bytes, name: str, any_integers: bool = False) -> Iterator[Any]:
    """Yields a Pillow image that is to be decoded. It may hold 32 bits only with `any_integers`."""
    with _opened(io.BytesIO(data), name, any_integers) as image:
        if image.format == "PNG":
            _check_chunks(memoryview(data))
        yield image


def orientations(image: Any) -> tuple[int, int]:
    """Returns the EXIF orientation of an undecoded image, and that which Pillow leaves to apply."""
    from PIL import Image

    try:
        # A PNG's own method would decode all the pixels to look behind them. Browsers do not.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore broken metadata
        return 1, 1
    stated = int(orientation) if orientation in FLIPS else 1
    return stated, 1 if image.format == "TIFF" else stated


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns pixels `[height, width, channels]` upright."""
    if orientation == 1:
        return pixels
    import cv2  # NumPy takes many times as long, as it moves each channel by itself

    flip_rows, flip_columns = FLIPS[orientation]
    if flip_rows or flip_columns:
        pixels = cv2.flip(pixels, -1 if flip_rows and flip_columns else flip_columns)
    return np.atleast_3d(cv2.transpose(pixels) if orientation >= 5 else pixels)


def has_plain_band(image: Any) -> bool:
    """Whether it is RGB with a fourth band that it does not call alpha, such as infrared."""
    tags = getattr(image, "tag_v2", {})
    has_four = tags.get(PHOTOMETRIC_TAG) == _RGB and tags.get(_BANDS_TAG) == 4
    return has_four and _ALPHAS.isdisjoint(tags.get(_EXTRA_BANDS_TAG, ()))


def with_alpha(image: Any) -> Any:
    """Returns a Pillow image as 8-bit RGBA."""
    is_odd = _is_16_bit_grey(image) or image.mode == "LAB"  # which `convert` would clip or refuse
    return (_flattened(image, 3) if is_odd else image).convert("RGBA")


def check_size(height: int, width: int, name: str) -> None:
    """Raises for a picture of too many pixels."""
    if height * width > MAX_PIXELS:
        raise DataError(
            f"{name} has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all. "
            "Shrink or remove it."
        )


def _check_chunks(png: memoryview) -> None:
    """Decoding ignores the pixels' checksums, and Pillow's `verify` needs a second opening."""
    at = _PNG_SIGNATURE_BYTES
    while (kind := bytes(png[at + 4 : at + 8])) != b"IEND":
        end = at + 8 + int.from_bytes(png[at : at + 4])
        if zlib.crc32(png[at + 4 : end]).to_bytes(4) != png[end : end + 4]:
            raise ValueError(f"the chunk {kind!r} at byte {at:,} fails its checksum")
        at = end + 4


def _reduction(height: int, width: int, spare: Callable[[int, int], float] | None) -> int:
    """Returns the largest power of two that `spare` allows."""
    most = spare(height, width) if spare else 1
    return 1 if most < 1.5 else 2 ** int(np.log2(min(most, height, width)))


@contextlib.contextmanager
def _opened(file: IO[bytes], name: str, any_integers: bool = False) -> Iterator[Any]:
    """Yields a Pillow image, and turns what goes wrong with it into a `DataError`."""
    head = file.read(_SIGNATURE_BYTES)
    common = match.lastgroup if (match := _SIGNATURE.match(head)) else None
    with extra("images", "Reading images"):
        from PIL import Image

        # Not `Image.open` for the common formats, since its limit on pixels is a global setting.
        # The parsers of some apply it all the same.
        plugin = importlib.import_module(f"PIL.{common}ImagePlugin" if common else "PIL.Image")
    file.seek(0)
    try:
        if common is None:
            image = _open_other(file, head, name)
        elif common == "Tiff":
            image = _open_tiff(file, head, name, any_integers)
        else:
            image = getattr(plugin, f"{common}ImageFile")(file)
        check_size(image.height, image.width, name)
        if image.mode == "F" or (
            image.mode == "I" and not (any_integers or _is_16_bit_grey(image))
        ):
            raise DataError(
                f"{name} holds signed, 32-bit or floating-point values, which have no set black "
                "and white. Save it with 8 or 16 unsigned bits, or decode it with jb.map_rows."
            )
        yield image
    except (DataError, MemoryError, ImportError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"{name} has too many pixels: {error} Shrink or remove it.") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise DataError(f"{name} is cut off or corrupt ({error}). Fix or remove it.") from error


def _open_other(file: IO[bytes], head: bytes, name: str) -> Any:
    """Opens a picture in any format that Pillow, or a plugin that was added to it, decodes."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        return Image.open(file, formats=[one for one in Image.ID if one not in _NOT_PICTURES])
    except UnidentifiedImageError:
        found = f"begins with {head!r}" if head else "is empty"
        raise DataError(
            f"{name} {found}, and is not a picture that the installed Pillow reads. Convert or "
            "remove it, or leave it out with jb.Files(..., pattern=...). If these are raw pixels, "
            "read them with jb.map_rows."
        ) from None


def _open_tiff(file: IO[bytes], head: bytes, name: str, any_integers: bool) -> Any:
    """Gives the true cause for a valid TIFF that Pillow would misread, or take for damaged."""
    from PIL import TiffImagePlugin

    if head.startswith(b"MM\0+"):
        raise odd_tiff(name, "BigTIFF's header in big-endian order, which Pillow cannot read")
    tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if head[2:3] == b"+" else 8])
    file.seek(tags.next)
    tags.load(file)
    bands, bits = tags.get(_BANDS_TAG, 1), max(tags.get(BITS_TAG, (1,)))
    kind, apart = max(tags.get(_SAMPLE_FORMAT_TAG, (1,))), is_planar(tags)
    is_int32 = (bands, bits, kind) == (1, 32, 2)
    if (bits > 16 or kind > 1) and not (any_integers and is_int32):
        found = "signed, 32-bit or floating-point values, which have no set black and white"
    elif tags.get(_COMPRESSION_TAG, 1) not in TiffImagePlugin.COMPRESSION_INFO:
        found = f"compression number {tags[_COMPRESSION_TAG]}, which Pillow lacks"
    else:
        found = f"{bands:,} bands{' stored apart' * apart}, of which Pillow makes no picture"
        # Grey has one band and perhaps alpha. Of more, Pillow may read just the first.
        is_picture = bands <= 2 or tags.get(PHOTOMETRIC_TAG) not in (0, 1)
        # Unless libtiff inflates them, it takes planes of 16 bits for planes of 8.
        is_misread = apart and bands > 1 and bits > 8 and tags.get(_COMPRESSION_TAG, 1) == 1
        if is_picture and not is_misread:
            file.seek(0)
            try:
                return TiffImagePlugin.TiffImageFile(file)
            except SyntaxError:
                if bands <= 4 and not apart:
                    raise
    raise odd_tiff(name, found)


def is_planar(tags: Any) -> bool:
    """Whether a TIFF with these tags stores each band by itself."""
    return tags.get(_PLANAR_TAG) == 2


def odd_tiff(name: str, found: str) -> DataError:
    """Returns the error for a valid TIFF that cannot be read."""
    return DataError(
        f"{name} is a TIFF with {found}. Save it as an RGB or grey PNG, or decode it with "
        "jb.map_rows and a library such as tifffile."
    )


def _is_16_bit_grey(image: Any) -> bool:
    """Pillow puts the 16 bits of a PGM file into 32."""
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _flattened(image: Any, channels: int) -> Any:
    from PIL import Image

    if _is_16_bit_grey(image):  # `convert` would clip these at 255
        tags = getattr(image, "tag_v2", {})
        values, white = np.asarray(image), 2 ** tags.get(BITS_TAG, (16,))[0] - 1
        grey = ((values.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        if tags.get(PHOTOMETRIC_TAG) == 0:  # 0 stands for white
            grey = 255 - grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.has_transparency_data and not has_plain_band(image):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":  # converts to nothing else
        image = image.convert("RGB")
    return image.convert("RGB" if channels == 3 else "L")


def _upright_box(
    pixels: Pixels, height: float, width: float, orientation: int
) -> tuple[float, float, float, float]:
    """Returns where a picture of this size lies in its stored pixels, once they are turned."""
    flip_rows, flip_columns = FLIPS.get(orientation, (0, 0))
    top, left = flip_rows * (pixels.shape[0] - height), flip_columns * (pixels.shape[1] - width)
    if orientation >= 5:
        left, top, width, height = top, left, height, width
    return left, top, left + width, top + height
