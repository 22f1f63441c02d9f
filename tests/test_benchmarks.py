"""Checks that the runner works. Nothing here depends on how long anything takes."""

import importlib
import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks import report
from benchmarks.__main__ import SUITES
from benchmarks.sweep import runner as sweep
from benchmarks.timing import Settings, compilations, race
from tests.helpers import ROOT


def test_every_suite_can_be_imported():
    for suite in SUITES.values():
        assert callable(importlib.import_module(f"benchmarks.{suite.split(':')[0]}").run)


@pytest.mark.slow
@pytest.mark.long
def test_the_runner_writes_tables_json_and_a_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--json", tmp_path / "out.json"]
    command += ["--only", "tokens", "headline-flat", "sweep"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    races = [result for result in results if result["kind"] == "race"]
    assert all(f"### {result['title']}" in done.stdout for result in races)
    contenders = {name for result in races for name in result["timings"]}
    assert {"jaxbatch", "By hand: aligned", "Grain: 0 threads"} <= contenders
    assert "| flat, later epochs: against NumPy: a memory map" in done.stdout
    assert "PyTorch: 0 workers" in contenders or "| PyTorch on tokens | missing |" in done.stdout
    assert all(re.search(rf"^\| (sweep: )?{name} \|", done.stdout, re.M) for name in sweep.CASES)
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


def test_the_sweep_has_a_case_for_every_source_and_device_function():
    lines = (ROOT / "docs" / "reference.md").read_text("utf-8").splitlines()
    listed = "".join(own for own in lines if own.startswith(("| Sources", "| Device functions")))
    in_manual = set(re.findall(r"`jb\.(\w+)`", listed))
    homes = {name: getattr(getattr(jb, name), "__module__", "") for name in jb.__all__}
    in_code = {
        name for name in homes if homes[name].startswith(("jaxbatch.sources", "jaxbatch.ops"))
    }
    cases = {name.split(":")[0] for name in sweep.CASES}
    assert cases == (in_manual | in_code) - {"Source", "Moments"}


@pytest.mark.parametrize("name", ["Sequences", "mix", "decode"])
def test_a_case_of_the_sweep_is_checked_and_reported(name):
    result = sweep.compare(name, Settings(rounds=1, turn_seconds=0, scale=0.01))
    assert list(result.seconds) == ["small, first epoch", "small, later epoch"]
    assert f"| {name} | {result.peer} | values |" in report.comparison_table([result])


@pytest.mark.parametrize(
    ("x", "y", "agrees"),
    [
        ([[3, 4, 0], [1, 2, 0]], [6, 5], True),
        ([[1, 2], [3, 4]], [6, 5], False),
        ([[2, 1], [3, 4]], [5, 6], False),
        ([[1, 2], [3, np.nan]], [5, 6], False),
        ([[1, 2]], [5], False),
    ],
)
def test_the_sweeps_check_ignores_only_the_order_of_rows_and_padding(x, y, agrees):
    expected = sweep.checksums([{"x": [[1, 2], [3, 4]], "y": [5, 6]}])
    assert sweep.agree(expected, sweep.checksums([{"x": x, "y": y}]), 1e-6) == agrees
