import re
import runpy

import jax
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_it_learns_and_draws_pixels_like_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["digits.py", "--epochs", "3"])
    with jax.numpy_rank_promotion("allow"):  # as in a user's process
        runpy.run_path(str(ROOT / "examples" / "digits.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) > 85
    with Image.open("digits.png") as image:
        grid = np.asarray(image)
    assert (grid.shape, grid.min(), grid.max()) == ((512, 512), 0, 255)
    assert abs(grid.mean() - float(re.search(r"mean ([\d.]+)", output)[1])) < 8
