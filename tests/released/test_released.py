"""A state that commit 0743120 saved over any source must resume to the batches that it gave there.

Never record an entry of `data/released.json` again: a failure means that the code must be mended.
"""

import contextlib
import json

import numpy as np
import pytest

from tests.released import data
from tests.released.cases import CASES, RECORD, TOLERANCES, describe, loader_of, observe
from tests.servers import WebServer

RELEASED = json.loads(RECORD.read_text())
STORED = [name for name, case in CASES.items() if case.stored]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("released")):
        data.write_all()
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def check(name, source, loaders):
    found = describe(source)
    if name == "Windows source":  # which had no attribute `classes`
        found["classes"] = "None"
    assert found == RELEASED[name]
    for kind in loaders:
        released = RELEASED[f"{name}: {kind}"]
        with contextlib.closing(loader_of(source, kind)) as loader:
            assert len(loader) == released["steps"], kind
            loader.load_state_dict(released["state"])
            hashes, values = observe(loader)
        assert hashes == released["hashes"], kind
        for field, expected in released["values"].items():
            np.testing.assert_allclose(
                values[field], expected, rtol=0, atol=TOLERANCES[field], err_msg=kind
            )


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_to_the_same_batches(name):
    check(name, CASES[name].make(), CASES[name].loaders)


@pytest.mark.parametrize("name", STORED)
def test_a_tiny_cache_changes_nothing(name, tmp_path):
    source = CASES[name].make(cache_bytes=64, cache_dir=tmp_path)
    check(name, source, CASES[name].loaders[:2])


@pytest.fixture(scope="module")
def url(folder):
    with WebServer(folder) as server:
        yield server.url + "/"


@pytest.mark.parametrize("name", STORED)
def test_a_url_changes_nothing(name, url, tmp_path):
    check(name, CASES[name].make(url, cache_dir=tmp_path), CASES[name].loaders[1:2])


def test_every_recorded_entry_is_checked():
    runs = {f"{name}: {kind}" for name, case in CASES.items() for kind in case.loaders}
    assert RELEASED.keys() == CASES.keys() | runs
