import contextlib
import threading

import jax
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


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("size", [2**10, 2**20])
def test_a_small_batch_for_one_device_needs_no_copy_of_its_own(monkeypatch, within, axis, size):
    x = np.random.default_rng(0).integers(256, size=(16, size // 4), dtype=np.uint8)
    mesh = sharding_for(4).mesh.update(axis_types=(axis,))
    sharding, copies, put = jax.NamedSharding(mesh, jax.P("data")), [], jax.device_put
    options = {"order": "sequential", "sharding": sharding, "transform": lambda b: b["x"] // 2}
    monkeypatch.setattr(jax, "device_put", lambda *args: copies.append(args) or put(*args))
    with jax.set_mesh(mesh) if within else contextlib.nullcontext():
        batches = list(jb.Loader({"x": x}, 4, **options))
    is_direct = size < 2**20 and mesh.size == 1 and not mesh.explicit_axes
    assert len(copies) == (0 if is_direct else 4)
    assert all(batch.sharding.is_equivalent_to(sharding, 2) for batch in batches)
    assert jax.typeof(batches[0]).sharding.spec == jax.typeof(put(x[:4], sharding)).sharding.spec
    np.testing.assert_array_equal(np.concatenate(batches), x // 2)


def test_an_error_in_an_early_copy_waits_for_its_own_step(monkeypatch):
    loader, seen = with_reads_ready(monkeypatch), []
    monkeypatch.setattr("jaxbatch.device.transfer._EARLY_COPY_BYTES", 0)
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
