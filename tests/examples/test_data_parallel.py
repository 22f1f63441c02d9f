import re
import shutil
import signal

import pytest

from tests.hosts import cluster

pytestmark = [pytest.mark.slow, pytest.mark.long]

SCRIPT, OPTIONS = "examples/data_parallel.py", ["--steps", 200, "--save-every", 40]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"Step (\d+): loss (\S+)", output)}


def test_a_killed_run_resumes_to_the_same_parameters(tmp_path):
    left_alone = cluster.run(SCRIPT, *OPTIONS, devices=2)
    assert float(re.search(r"Accuracy: (\S+)% of 1000 rows", left_alone)[1]) > 70

    saved, copy = tmp_path / "saved", tmp_path / "copy"
    with cluster.started(SCRIPT, *OPTIONS, "--checkpoints", saved, devices=2) as (process,):
        next(line for line in process.stdout if line.startswith("Step 80"))
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    shutil.copytree(saved, copy)

    resumed = cluster.run(SCRIPT, *OPTIONS, "--checkpoints", saved, devices=2)
    assert 80 <= int(re.search(r"Resumed at step (\d+)", resumed)[1]) < 200
    assert resumed.splitlines()[-1].startswith("Parameters")
    assert resumed.splitlines()[-2:] == left_alone.splitlines()[-2:]

    # Sums over more devices round differently. Another batch would move the loss far more.
    spread = cluster.run(SCRIPT, *OPTIONS, "--checkpoints", copy, processes=2, devices=2)
    assert losses(spread) == pytest.approx(losses(resumed), abs=2e-4)
    assert "of 1000 rows, on 4 devices" in spread
