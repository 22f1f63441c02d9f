import re
import runpy

import jax
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_it_learns(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["photos.py"])
    with jax.numpy_rank_promotion("allow"):  # as in a user's process
        runpy.run_path(str(ROOT / "examples" / "photos.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "300 pictures in 3 classes" in output
    assert (
        float(re.search(r"on 60 held-out pictures: ([\d.]+)%", output)[1]) > 70
    )  # chance gives 33
