import re
import runpy
import signal

import jax
import pytest

import jaxbatch as jb
from tests.helpers import ROOT
from tests.hosts import cluster

pytestmark = pytest.mark.slow


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, which has JAX and Flax imported already."""

    def run(name, *args):
        monkeypatch.setattr("sys.argv", [name, *map(str, args)])
        with jax.numpy_rank_promotion("allow"):  # as in a user's process
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_killed_gpt_resumes_bit_for_bit(tmp_path, run_here):
    options, saving = ["--layers", 1, "--save-every", 7], ["--checkpoint", tmp_path / "saved"]
    with cluster.started("examples/gpt.py", *options, *saving, "--steps", 10**6) as (process,):
        next(line for line in process.stdout if line.startswith("Step 28"))
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    step = jb.load_pickle(tmp_path / "saved")["loader"]["step"]

    resumed = run_here("gpt.py", *options, *saving, "--steps", step + 50)
    unbroken = run_here("gpt.py", *options, "--steps", step + 50)
    assert step >= 28
    assert "Parameters" in unbroken.splitlines()[-1]
    assert unbroken.endswith(resumed.split(f"Resumed at step {step}\n")[1])
    # A guess gives log(64), or 4.2. Only a model that saw its labels could get below log(2).
    assert 0.69 < float(re.search(r"Held-out loss: (\S+)", unbroken)[1]) < 1.5


def test_translation_learns_within_its_budget(run_here):
    output = run_here("translation.py", "--buckets", 2, "--steps", 200)
    shapes = [map(int, found) for found in re.findall(r"(\d+) pairs of (\d+) \+ (\d+)", output)]
    assert [768 < rows * (source + target) <= 1024 for rows, source, target in shapes] == [True] * 2
    assert float(re.search(r"200 held-out pairs: (\S+)%", output)[1]) > 80
