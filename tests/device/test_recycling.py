import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.device import sharing

WIDTH = 2**18  # a row of float32 is large enough to be recycled
STEPS = 24


def make_loader():
    def widen(batch):
        return jnp.broadcast_to(batch["x"][:, None], (1, WIDTH))

    data = {"x": np.arange(STEPS, dtype=np.float32)}
    return jb.Loader(data, 1, order="sequential", transform=widen)


@pytest.fixture(params=["private functions", "public functions"], autouse=True)
def functions(request, monkeypatch):
    if request.param == "public functions":
        monkeypatch.setattr(sharing, "_batched_device_put", lambda: None)
        monkeypatch.setattr(sharing, "_collect_garbage", lambda: None)


KEEPERS = {
    "the array": lambda x: x,
    "a NumPy view": lambda x: np.asarray(x)[:, 1:],
    "an alias": jax.device_put,
    "a shard": lambda x: x.addressable_shards[0].data,
    "a running call": jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y[:, ::-1], x)),
    "a donation": jax.jit(lambda x: x[:, ::-1], donate_argnums=0),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_is_kept_of_a_batch_never_changes(keep):
    kept = {step: keep(x) for step, x in enumerate(make_loader()) if step % 3 == 0}
    assert {step: np.unique(x).tolist() for step, x in kept.items()} == {s: [s] for s in kept}


@pytest.mark.skipif(not sharing.on_one_cpu(), reason="only a CPU recycles")
def test_the_buffers_of_dropped_batches_are_used_again():
    places, blockers = set(), []
    for x in make_loader():
        places.add(x.unsafe_buffer_pointer())
        blockers.append(jnp.ones(WIDTH).block_until_ready())  # would take any freed memory
    assert len(places) <= STEPS // 3


@pytest.mark.parametrize("take", [list, lambda loader: [loader[0], loader[1], loader.close()]])
def test_no_buffer_is_kept_after_a_loop_or_close(take):
    def count():
        sharing.release_dropped()
        gc.collect()
        return sum(array.shape == (1, WIDTH) for array in jax.live_arrays())

    loader, before = make_loader(), count()
    take(loader)
    assert count() == before
