import re
import runpy

import jax
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def run(monkeypatch, *args):
    monkeypatch.setattr("sys.argv", ["fine_tune.py", *map(str, args)])
    with jax.numpy_rank_promotion("allow"):  # as in a user's process
        runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")


def test_it_learns(monkeypatch, capsys):
    run(monkeypatch, "--epochs", 1)
    assert float(re.search(r"Epoch 1: ([\d.]+)% of 400", capsys.readouterr().out)[1]) > 85


def test_a_wrong_column_is_named(monkeypatch, tmp_path):
    (tmp_path / "a.csv").write_text("sentence,label\nfine,1\n")
    with pytest.raises(SystemExit, match="has no column 'text'"):
        run(monkeypatch, tmp_path / "a.csv")
