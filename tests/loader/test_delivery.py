import threading

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.device.transfer import Transfer
from jaxbatch.loader.delivery import deliver
from jaxbatch.loader.stats import Stats
from jaxbatch.read.reader import Read

DATA = {"x": np.arange(8)}


def delivered(loader, reads, monkeypatch):
    """Delivers reads that are all ready."""
    pipeline = loader.pipeline
    hosts = [h for read in pipeline.reads(pipeline.timeline, 0, 8) for h in read.batches]
    monkeypatch.setattr(pipeline, "reads", lambda *a, **k: (read for read in reads(hosts)))
    return deliver(pipeline, pipeline.timeline, range(8), Stats(), pytest.fail, ahead=True)


@pytest.mark.parametrize(("prefetch", "ahead"), [(0, 0), (1, 1), (2, 2), (8, 2)])
def test_an_accelerator_gets_batches_before_they_are_due(prefetch, ahead, monkeypatch):
    monkeypatch.setattr("jaxbatch.device.placement.on_one_cpu", lambda: False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    loader, put, copies = (
        jb.Loader(DATA, 1, order="sequential", prefetch=prefetch),
        jax.device_put,
        [],
    )
    monkeypatch.setattr(jax, "device_put", lambda *args: copies.append(args) or put(*args))
    batches = delivered(loader, lambda hosts: [Read(hosts, 0)], monkeypatch)
    seen = [(batch["x"].item(), len(copies)) for _, batch in batches]
    assert seen == [(step, min(step + 1 + ahead, 8)) for step in range(8)]


def test_several_processes_keep_one_order_of_transfers_and_calls(monkeypatch):
    loader, events = jb.Loader(DATA, 1, order="sequential"), []
    monkeypatch.setattr(loader.pipeline.placement, "mesh", "of several processes")
    monkeypatch.setattr(Transfer, "start", lambda self, host: events.append(host.step) or list)
    for _ in delivered(loader, lambda hosts: [Read(hosts, 0)], monkeypatch):
        events.append("due")
    assert events == [event for step in range(8) for event in (step, "due")]


def test_an_error_in_an_early_start_waits_for_its_own_step(monkeypatch):
    start = Transfer._start
    monkeypatch.setattr(Transfer, "_start", lambda s, h: 1 / 0 if h.step == 5 else start(s, h))
    loader, seen = jb.Loader(DATA, 1, order="sequential"), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(
            b["x"].item() for _, b in delivered(loader, lambda h: [Read(h, 0)], monkeypatch)
        )
    assert seen == [0, 1, 2, 3, 4]


def test_batches_that_were_read_come_before_a_workers_death(monkeypatch):
    def reads(hosts):
        yield Read(hosts[:6], 0)
        raise RuntimeError("A worker died")

    loader, seen = jb.Loader(DATA, 1, order="sequential"), []
    with pytest.raises(RuntimeError, match="died"):
        seen.extend(batch["x"].item() for _, batch in delivered(loader, reads, monkeypatch))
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
