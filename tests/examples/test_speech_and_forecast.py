import re

import pytest

pytestmark = pytest.mark.slow


def test_speech_learns(run):
    output = run("speech.py", "--epochs", "10", "--buckets", "1")
    assert float(re.search(r"30 held-out clips: ([\d.]+)%", output)[1]) > 80


def test_the_forecast_beats_both_naive_ones(run):
    errors = dict(re.findall(r"error of (.*): (.*)", run("forecast.py", "--epochs", "3")))
    model = float(errors.pop("the model"))
    assert [model < 0.9 * float(naive) for naive in errors.values()] == [True, True]


def test_the_forecast_lists_the_columns(run):
    with pytest.raises(SystemExit, match=r"no column 'price'.*'load'"):
        run("forecast.py", "--column", "price")
