import numpy as np
import pytest
from scipy import stats

from jaxbatch.formats.images.crops import AREA, RATIO, Crop


def sides(crop, height, width, count):
    rng = np.random.default_rng(0)
    boxes = np.array([crop.random_box(height, width, rng) for _ in range(count)])
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= (width, height)).all()
    return boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1], boxes


def test_area_ratio_and_place_are_uniform_where_all_fit():
    w, h, boxes = sides(Crop.checked("random", 8, (0.1, 0.4), (0.5, 2)), 4000, 4000, 3000)
    area, ratio = (w * h / 4000**2 - 0.1) / 0.3, (np.log2(w / h) + 1) / 2
    for shares in (area, ratio, boxes[:, 0] / (4000 - w), boxes[:, 1] / (4000 - h)):
        assert stats.kstest(shares, "uniform").pvalue > 0.001


def test_a_panorama_gives_its_middle():
    *_, boxes = sides(Crop.checked("random", 8, AREA, RATIO), 30, 1000, 5)
    assert boxes.tolist() == [[480, 0, 520, 30]] * 5


@pytest.mark.parametrize("shape", [(3000, 4000), (4000, 900), (300, 9000), (1, 1), (1, 50)])
@pytest.mark.parametrize("size", [64, (32, 96)])
def test_no_crop_needs_the_pixels_that_are_spare(shape, size):
    crop = Crop.checked("random", size, AREA, RATIO)
    w, h, _ = sides(crop, *shape, 500)
    assert min(w.min(), h.min()) >= 1
    assert crop.spare(*shape) <= 1.01 * min(w.min() / crop.width, h.min() / crop.height)
