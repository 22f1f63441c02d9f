"""Pictures for tests, encoded by Pillow."""

import functools
import io

import numpy as np
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_image


@functools.cache
def photograph(width=64, height=48):
    """A real one, with fine detail."""
    return Image.fromarray(load_sample_image("china.jpg")).resize((width, height))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def errors(pixels, expected):
    """How far each value is from the one in a Pillow image or an array."""
    expected = np.atleast_3d(np.asarray(expected))
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    return np.abs(pixels.astype(int) - expected)
