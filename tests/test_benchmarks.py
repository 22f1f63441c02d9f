"""Checks that the runner works. Nothing here depends on how long anything takes."""

import importlib
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks.__main__ import SUITES
from benchmarks.timing import Settings, compilations, race
from tests.helpers import ROOT


def test_every_suite_can_be_imported():
    for suite in SUITES.values():
        assert callable(importlib.import_module(f"benchmarks.{suite.split(':')[0]}").run)


@pytest.mark.slow
@pytest.mark.long
def test_the_runner_writes_tables_json_and_a_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--json", tmp_path / "out.json"]
    command += ["--only", "tokens", "headline-flat"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    races = [result for result in results if result["kind"] == "race"]
    assert all(f"### {result['title']}" in done.stdout for result in races)
    contenders = {name for result in races for name in result["timings"]}
    assert {"jaxbatch", "By hand: aligned", "Grain: 0 threads"} <= contenders
    assert "| flat, later epochs: against NumPy: a memory map" in done.stdout
    assert "PyTorch: 0 workers" in contenders or "| PyTorch on tokens | missing |" in done.stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("tolerance", [0, 0.01])
@pytest.mark.parametrize("wrong", [[1, 2.1], [1, np.nan], [[1, 2]]])
def test_contenders_that_disagree_stop_the_run(wrong, tolerance):
    contenders = {"right": lambda: [1, 2], "wrong": lambda: wrong}
    with pytest.raises(RuntimeError, match="'wrong' and 'right' give different results"):
        race("A job", "right", contenders, Settings(), tolerance=tolerance)


def test_compilations_are_counted():
    double = jax.jit(lambda x: 2 * x)
    with compilations() as seen:
        for size in (1, 2, 2):
            double(np.zeros(size, np.float32))
    assert seen["count"] == 2
