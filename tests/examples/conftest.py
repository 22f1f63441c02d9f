import runpy

import jax
import pytest

from tests.helpers import ROOT


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, and returns what it prints."""

    def run(name, *args):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [name, *map(str, args)])
        with jax.numpy_rank_promotion("allow"):  # as in a user's process
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
