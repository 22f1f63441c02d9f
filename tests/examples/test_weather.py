import re

import pytest

pytest.importorskip("xarray")


@pytest.mark.slow
def test_the_forecast_beats_persistence(run):
    errors = dict(re.findall(r"error of (.*): (.*)", run("weather.py", "--epochs", "2")))
    assert float(errors["the model"]) < 0.7 * float(errors["persistence"])
