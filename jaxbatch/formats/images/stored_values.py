"""Decodes a picture to the numbers that it stores: class numbers, 16 bits or a fourth band."""

from typing import Any

import numpy as np
from jaxtyping import Integer

from jaxbatch.errors import DataError
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.jpeg import Bytes
from jaxbatch.formats.images.pictures import Picture

_PNG_DEPTH_AT, _TILE_WIDTH_TAG = 24, 322
_LOSSY = ("JPEG", "MPO", "AVIF")


def decode_mask(data: Bytes, name: str) -> tuple[Integer[np.ndarray, "height width"], int]:
    """Returns a mask's class numbers, upright by its own EXIF orientation, and that orientation."""
    with pictures.checked(bytes(data), name, any_integers=True) as image:
        orientation, to_apply = pictures.orientations(image)
        if image.format in _LOSSY or (image.format == "WEBP" and b"VP8L" not in bytes(data)):
            raise DataError(
                f"{name} has a mask in lossy {image.format}, which has blurred its class numbers. "
                "Round them back, and save the mask as a PNG."
            )
        values = _stored(image, data, name)
        if values.shape[2] > 1:
            has_alpha = image.mode.endswith("A")
            colours = values[..., : values.shape[2] - has_alpha]
            if (colours != colours[..., :1]).any() or (has_alpha and np.ptp(values[..., -1])):
                raise DataError(
                    f"{name} has a mask of colours ({image.mode}), and not a class number for each "
                    "pixel. Save it as a grey or palette PNG of class numbers."
                )
    return pictures.turned(values[..., :1], to_apply)[..., 0], orientation


def decode_bands(data: Bytes, name: str, channels: int, dtype: np.dtype) -> Picture:
    """Returns grey, RGB, or RGB and a fourth band, with nothing blended.

    Where the file has no fourth band, that is opaque. With `uint16`, no value is scaled.
    """
    import cv2

    with pictures.checked(bytes(data), name) as image:
        orientation, to_apply = pictures.orientations(image)
        if dtype == np.uint8 and not pictures.has_plain_band(image):
            values = None if image.format == "JPEG" else np.asarray(pictures.with_alpha(image))
        elif dtype == np.uint16 and _bits(image, data) <= 8:
            raise DataError(
                f'{name} has 8 bits a value, but dtype="uint16" is for files with more. Convert or '
                "remove it, or leave dtype out."
            )
        elif image.mode == "CMYK":
            raise DataError(f"{name} holds inks (CMYK). Save it as RGB, or leave dtype out.")
        else:
            values = _stored(image, data, name)
    if values is None:  # Our own decoder is the stricter.
        values, to_apply = pictures.decode(data, name).pixels, 1
    if values.itemsize > dtype.itemsize:
        values = (values >> 8).astype(dtype)
    if channels == 1 and values.shape[2] > 1:
        values = np.atleast_3d(cv2.cvtColor(values[..., :3], cv2.COLOR_RGB2GRAY))
    elif channels > values.shape[2]:
        rgb = np.broadcast_to(values, (*values.shape[:2], 3))
        values = np.dstack([rgb, np.full(values.shape[:2], np.iinfo(dtype).max, dtype)])
    pixels = pictures.turned(np.ascontiguousarray(values[..., :channels]), to_apply)
    return Picture(pixels, (0, 0, pixels.shape[1], len(pixels)), 1, orientation)


def _bits(image: Any, data: Bytes) -> int:
    """Returns the bits of a stored value. Pillow's mode for colour is the same for 8 and 16."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT]
    if image.format == "TIFF":
        return max(image.tag_v2.get(pictures.BITS_TAG, (1,)))
    if white := _stated_white(image):
        return white.bit_length()
    return 16 if image.mode.startswith("I") else 8


def _stated_white(image: Any) -> int | None:
    """Returns the largest value of an undecoded PGM or PPM file, if Pillow would rescale it."""
    if image.format != "PPM" or image.mode == "1" or image.tile[0][0] == "raw":
        return None
    return int(image.tile[0][3][-1])


def _unscaled(image: Any, bits: int) -> Integer[np.ndarray, "height width bands"]:
    """Decodes by Pillow, and undoes what it does to make 0 black and the type's most white."""
    white, values = _stated_white(image), np.atleast_3d(np.asarray(image))
    if image.mode == "1":  # Pillow stores true as 255
        values = np.minimum(values.view(np.uint8), 1) * np.uint8(255)
    elif (image.format, image.mode) == ("PPM", "I"):
        values = values.astype(np.uint16)
    if image.mode in ("1", "L"):
        if getattr(image, "tag_v2", {}).get(pictures.PHOTOMETRIC_TAG) == 0:  # 0 stands for white
            values = ~values
        white = white or (1 if image.mode == "1" else 2**bits - 1)
    if white and white != (most := np.iinfo(values.dtype).max):
        return np.round(values * (white / most)).astype(values.dtype)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _stored(image: Any, data: Bytes, name: str) -> Integer[np.ndarray, "height width bands"]:
    """Returns the values, by OpenCV where Pillow would narrow or drop some.

    Either library turns a TIFF upright, and no other format.
    """
    import cv2

    tags, bits = getattr(image, "tag_v2", {}), _bits(image, data)
    is_deep_colour = len(image.getbands()) > 1 and bits > 8
    if not (is_deep_colour or pictures.has_plain_band(image)):
        return _unscaled(image, bits)
    if pictures.orientations(image)[0] != 1 and _TILE_WIDTH_TAG in tags:
        raise pictures.odd_tiff(name, "tiles and a rotation, which OpenCV misreads")
    if is_deep_colour and pictures.is_planar(tags):
        raise pictures.odd_tiff(name, "16-bit bands stored apart, which OpenCV misreads")
    if (found := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise DataError(
            f"{name} is cut off or corrupt, or OpenCV lacks its coding. Save it again as a PNG."
        )
    values = np.atleast_3d(found)
    return values[..., [2, 1, 0, 3][: values.shape[2]]] if values.shape[2] > 2 else values
