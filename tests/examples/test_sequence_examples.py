import re

import pytest

from tests.helpers import run_example

pytestmark = [pytest.mark.slow, pytest.mark.long]


def losses(done):
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


def test_action_segments_learns_within_its_compile_budget():
    done = run_example("action_segments", "--buckets", "2", "--epochs", "4")
    assert losses(done)[-1] < losses(done)[0] / 2
    assert "synthetic" in done.stdout
    assert "Compilations of the training step: 2\n" in done.stdout
    assert float(re.search(r"held-out frames: (\S+)%", done.stdout)[1]) > 70
    assert 20 < float(re.search(r"Padding: (\S+)%", done.stdout)[1]) < 60


def test_masked_lm_learns_from_context():
    first, *_, last = losses(run_example("masked_lm", "--steps", "200"))
    assert first > 4.5  # log(100) is 4.6, the least that a model can reach without the context
    assert last < 2.5


def test_scanned_epochs_learn():
    first, *_, last = losses(run_example("scanned_epochs"))
    assert last < first / 2
