import re
import runpy

import jax
import pytest

from tests.helpers import ROOT

pytest.importorskip("xarray")


@pytest.mark.slow
def test_the_forecast_beats_persistence(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["weather.py", "--epochs", "2"])
    with jax.numpy_rank_promotion("allow"):  # as in a user's process
        runpy.run_path(str(ROOT / "examples" / "weather.py"), run_name="__main__")
    errors = dict(re.findall(r"error of (.*): (.*)", capsys.readouterr().out))
    assert float(errors["the model"]) < 0.7 * float(errors["persistence"])
