import numpy as np
import pytest
from PIL import Image

from jaxbatch.formats.images.resizing import resize_into
from tests.pictures import errors, photograph


def resized(image, size, box=None):
    pixels = np.atleast_3d(np.asarray(image))
    out = np.zeros((size[1], size[0], pixels.shape[2]), np.uint8)
    resize_into(out, pixels, box or (0, 0, *image.size))
    return out


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "size", [(700, 500), (600, 400), (457, 301), (224, 224), (150, 99), (33, 47), (640, 9), (7, 7)]
)
def test_it_is_close_to_pillows_bilinear(size, mode):
    image = photograph(640, 427).convert(mode)
    off = errors(resized(image, size), image.resize(size, Image.BILINEAR))
    assert off.mean() < 2
    assert np.percentile(off, 99) <= 12


def test_so_is_any_box():
    rng, image = np.random.default_rng(0), photograph(640, 427)
    for _ in range(40):
        box = (*rng.uniform(0, 150, 2), rng.uniform(250, 640), rng.uniform(250, 427))
        size = tuple(rng.integers(16, 400, 2).tolist())
        assert errors(resized(image, size, box), image.resize(size, Image.BILINEAR, box)).mean() < 2


@pytest.mark.parametrize("side", [60, 1200])  # the larger is worked on in bands
@pytest.mark.parametrize("scale", [1, 2, 3])
def test_a_whole_scale_gives_pillows_values(side, scale):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(side, side), dtype="u1"))
    size = (side // scale, side // scale)
    assert errors(resized(noise, size), noise.resize(size, Image.BILINEAR))[1:-1, 1:-1].max() <= 1


@pytest.mark.parametrize("side", [250, 170, 101, 37])
def test_stripes_too_fine_to_show_become_grey(side):
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (8, 250)))
    assert errors(resized(stripes, (side, 8)), np.full((8, side), 128))[:, 1:-1].max() < 20


@pytest.mark.parametrize("size", [(1, 1), (70_001, 1), (2, 70_001), (140_001, 9)])
def test_any_shape_keeps_its_colour(size):
    assert (resized(Image.new("RGB", size, (1, 128, 255)), (5, 2)) == (1, 128, 255)).all()
