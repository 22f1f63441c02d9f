"""Resizes with antialiasing, close to Pillow's bilinear filter and in about a third of its time.

To shrink by `s`, that filter averages under a triangle that reaches `s` pixels each way. Plain
bilinear sampling, which OpenCV does quickly, uses one that reaches 1 pixel. A blur beforehand makes
up the difference, and does so exactly when `s` is whole.
"""

import functools
import math

import numpy as np
from jaxtyping import Float32

from jaxbatch.formats.images import Pixels

Box = tuple[float, float, float, float]  # left, top, right and bottom

MAX_SIDE = 4096  # OpenCV samples from at most 32,767 pixels a side
# OpenCV hands a larger result to its own threads, which would compete with the loader's workers.
# Turning them off is a global setting, and so the user's.
_BAND_PIXELS = 2**16
_HALVE_FROM = 4  # the scale from which halving first is quicker, and makes no visible difference
_SCALE_STEPS = 64  # scales that are this close, to 1 in 64, share a kernel


def resize_into(out: Pixels, pixels: Pixels, box: Box) -> None:
    """Fills `out`, which is contiguous, with the part of `pixels` that lies in `box`."""
    import cv2

    (height, width, _), (left, top, right, bottom) = out.shape, box
    pixels = pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    across, down = (right - left) / width, (bottom - top) / height
    left, top = left % 1, top % 1
    while max(across, down) >= _HALVE_FROM:
        x, y = 1 + (across >= _HALVE_FROM), 1 + (down >= _HALVE_FROM)
        pixels = _averaged(pixels, x, y)
        left, across, top, down = left / x, across / x, top / y, down / y
    if max(across, down) > 1:
        kernels = (_kernel(round(scale * _SCALE_STEPS)) for scale in (across, down))
        pixels = cv2.sepFilter2D(pixels, -1, *kernels, borderType=cv2.BORDER_REFLECT)
    is_whole = math.isclose(across * width + down * height, sum(pixels.shape[:2]))
    if is_whole and not left and not top and height * width <= _BAND_PIXELS:
        cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR)  # the quicker
        return
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for first, band in _bands(out):
        # From the centre of a pixel of the band to the place in `pixels` that it shows.
        x0, y0 = left + across / 2 - 0.5, top + down * (first + 0.5) - 0.5
        matrix = np.array([[across, 0, x0], [0, down, y0]])
        cv2.warpAffine(pixels, matrix, (width, len(band)), band, flags, cv2.BORDER_REPLICATE)


def _averaged(pixels: Pixels, x: int, y: int) -> Pixels:
    """Averages blocks of `x` by `y` pixels. An odd last row or column is left out."""
    import cv2

    height, width, channels = pixels.shape
    out = np.empty((height // y, width // x, channels), np.uint8)
    for first, band in _bands(out):
        part = pixels[first * y : (first + len(band)) * y, : width // x * x]
        cv2.resize(part, band.shape[1::-1], band, interpolation=cv2.INTER_AREA)
    return out


def _bands(pixels: Pixels) -> list[tuple[int, Pixels]]:
    rows = max(_BAND_PIXELS // pixels.shape[1], 1)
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
