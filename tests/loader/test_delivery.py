import threading

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.loader.loader import pipeline_of
from jaxbatch.read.reader import Read
from tests.devices import copies_to_devices, sharding_for


def with_reads_ready(monkeypatch, count=8, error=None, **options):
    """Returns a loader that finds `count` steps read, so that no test depends on timing."""
    loader = jb.Loader(
        {"x": np.arange(8)}, 1, order="sequential", sharding=sharding_for(1), **options
    )
    pipeline = pipeline_of(loader)
    hosts = [host for read in pipeline.reads(pipeline.timeline, 0, count) for host in read.batches]

    def reads(*args, **options):
        yield Read(hosts, 0)
        if error:
            raise error

    monkeypatch.setattr(pipeline, "reads", reads)
    return loader


@pytest.mark.parametrize(("prefetch", "ahead"), [(0, 0), (1, 1), (2, 2), (8, 2)])
def test_an_accelerator_gets_batches_before_they_are_due(prefetch, ahead, monkeypatch):
    loader = with_reads_ready(monkeypatch, prefetch=prefetch)
    with copies_to_devices() as copies:
        seen = [(batch["x"].item(), len(copies)) for batch in loader]
    assert seen == [(step, min(step + 1 + ahead, 8)) for step in range(8)]


def test_an_error_in_an_early_copy_waits_for_its_own_step(monkeypatch):
    loader, seen = with_reads_ready(monkeypatch), []
    monkeypatch.setattr("jax.device_put", lambda arrays, _: 1 / 0 if arrays[1] == 5 else arrays)
    with pytest.raises(ZeroDivisionError):
        seen.extend(batch["x"].item() for batch in loader)
    assert seen == [0, 1, 2, 3, 4]


def test_batches_that_were_read_come_before_a_workers_death(monkeypatch):
    loader, seen = with_reads_ready(monkeypatch, 6, RuntimeError("A worker died")), []
    with pytest.raises(RuntimeError, match="died"):
        seen.extend(batch["x"].item() for batch in loader)
    assert seen == [0, 1, 2, 3, 4, 5]


def test_a_batch_never_waits_for_a_later_read():
    first_has_come = threading.Event()

    class Gated:
        armed = False

        def __len__(self):
            return 4

        def read(self, rows):
            assert not (self.armed and rows.any()) or first_has_come.wait(20)
            return {"x": rows}

    loader = jb.Loader(Gated(), 1, order="sequential")
    Gated.armed, seen = True, []
    for batch in loader:
        first_has_come.set()
        seen.append(batch["x"].item())
    assert seen == [0, 1, 2, 3]
