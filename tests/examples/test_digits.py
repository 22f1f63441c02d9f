import re

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow


def test_it_learns_and_draws_pixels_like_the_data(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    output = run("digits.py", "--epochs", 3)
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) > 85
    with Image.open("digits.png") as image:
        grid = np.asarray(image)
    assert (grid.shape, grid.min(), grid.max()) == ((512, 512), 0, 255)
    assert abs(grid.mean() - float(re.search(r"mean ([\d.]+)", output)[1])) < 8
