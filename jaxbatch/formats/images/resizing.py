"""Resizes with antialiasing, close to Pillow's bilinear filter and in about a third of its time.

To shrink by `s`, that filter averages under a triangle that reaches `s` pixels each way. Plain
bilinear sampling, which OpenCV does quickly, uses one that reaches 1 pixel. A blur beforehand makes
up the difference, and does so exactly when `s` is whole.
"""

import functools
import math

import numpy as np
from jaxtyping import Float32, Float64

from jaxbatch.formats.images.pictures import Pixels

Box = tuple[float, float, float, float]  # left, top, right and bottom

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
MAX_SIDE = 4096  # OpenCV samples from at most 32,767 pixels a side
# OpenCV hands results of more pixels than these to its own threads, which would compete with the
# loader's workers. To turn them off is a global setting, so larger results are made in bands.
_WARP_PIXELS, _RESIZE_PIXELS, _BLUR_PIXELS = 20_000, 90_000, 900_000
_SCALE_STEPS = 64  # scales that are this close, to 1 in 64, share a kernel


def resize_into(out: Pixels, pixels: Pixels, box: Box, filter: str | None = None) -> None:
    """Fills `out`, which is contiguous, with the part of `pixels` that lies in `box`.

    With one of `FILTERS`, Pillow itself does the work.
    """
    import cv2

    if filter is not None:
        _resize_by_pillow(out, pixels, box, filter)
        return
    (height, width, _), (left, top, right, bottom) = out.shape, box
    pixels = pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    across, down = (right - left) / width, (bottom - top) / height
    left, top = left % 1, top % 1
    # Halving is quicker than a wide blur, above all along both axes, and looks the same.
    while across >= 4 or down >= 4:
        x, y = 1 + (across >= 3), 1 + (down >= 3)
        pixels = _averaged(pixels, x, y)
        left, across, top, down = left / x, across / x, top / y, down / y
    if across > 1 or down > 1:
        pixels = _blurred(pixels, across, down)
    is_whole = math.isclose(across * width + down * height, len(pixels) + pixels.shape[1])
    if is_whole and not left and not top and height * width <= _RESIZE_PIXELS:
        cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR)  # the quicker
        return
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for first, band in _bands(out, _WARP_PIXELS):
        # From the centre of a pixel of the band to the place in `pixels` that it shows.
        x0, y0 = left + across / 2 - 0.5, top + down * (first + 0.5) - 0.5
        matrix = np.array([[across, 0, x0], [0, down, y0]])
        cv2.warpAffine(pixels, matrix, (width, len(band)), band, flags, cv2.BORDER_REPLICATE)


def nearest_into(out: np.ndarray, mask: np.ndarray, box: Box) -> None:
    """Fills `out` with the values of `mask` under the centres of its pixels, laid over `box`."""
    (height, width), (left, top, right, bottom) = out.shape, box
    rows = (top + _centres(height) * (bottom - top) / height).astype(np.intp)
    columns = (left + _centres(width) * (right - left) / width).astype(np.intp)
    mask.take(rows, 0, mode="clip").take(columns, 1, out, mode="clip")


@functools.lru_cache(maxsize=16)
def _centres(count: int) -> Float64[np.ndarray, " count"]:
    return np.arange(count) + 0.5


def _resize_by_pillow(out: Pixels, pixels: Pixels, box: Box, filter: str) -> None:
    from PIL import Image

    # Only 8-bit RGB can go whole. Pillow would take a fourth band for alpha, and weigh by it.
    is_rgb = (pixels.shape[2], pixels.itemsize) == (3, 1)
    for bands in [slice(None)] if is_rgb else range(pixels.shape[2]):
        image = Image.fromarray(pixels[..., bands])
        out[..., bands] = image.resize(out.shape[1::-1], Image.Resampling[filter.upper()], box)


def _averaged(pixels: Pixels, x: int, y: int) -> Pixels:
    """Averages blocks of `x` by `y` pixels, each 1 or 2. An odd last row or column is left out."""
    import cv2

    height, width, channels = pixels.shape
    out = np.empty((height // y, width // x, channels), pixels.dtype)
    for first, band in _bands(out, _RESIZE_PIXELS):
        part = pixels[first * y : (first + len(band)) * y, : width // x * x]
        cv2.resize(part, band.shape[1::-1], band, interpolation=cv2.INTER_LINEAR)
    return out


def _blurred(pixels: Pixels, across: float, down: float) -> Pixels:
    import cv2

    x, y = _kernel(round(across * _SCALE_STEPS)), _kernel(round(down * _SCALE_STEPS))
    if len(pixels) * pixels.shape[1] <= _BLUR_PIXELS:
        return cv2.sepFilter2D(pixels, -1, x, y, borderType=cv2.BORDER_REFLECT)
    parts = []
    for first, band in _bands(pixels, _BLUR_PIXELS):
        above = min(first, len(y) // 2)
        part = pixels[first - above : first + len(band) + len(y) // 2]
        part = cv2.sepFilter2D(part, -1, x, y, borderType=cv2.BORDER_REFLECT)
        parts.append(part[above : above + len(band)])
    return np.concatenate(parts)


def _bands(pixels: Pixels, most: int) -> list[tuple[int, Pixels]]:
    """Returns bands of up to `most` pixels, each with the number of its first row."""
    rows = max(most // pixels.shape[1], 1)
    return [(first, pixels[first : first + rows]) for first in range(0, len(pixels), rows)]


@functools.cache
def _kernel(steps: int) -> Float32[np.ndarray, " taps"]:
    """Mixes the triangles of the two nearest whole scales, to the variance of the one between."""
    scale = max(steps / _SCALE_STEPS, 1)
    reach = math.ceil(scale)
    distances = np.abs(np.arange(1 - reach, reach))
    wide = (reach - distances) / reach**2
    if reach == scale:
        return wide.astype(np.float32)
    narrow = (reach - 1 - distances) / (reach - 1) ** 2
    share = (scale**2 - (reach - 1) ** 2) / (2 * reach - 1)
    return (share * wide + (1 - share) * narrow).astype(np.float32)
