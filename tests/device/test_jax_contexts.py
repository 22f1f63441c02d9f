"""A transform behaves as it would under the user's own `jax.jit`."""

import copy
import dataclasses
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from tests.devices import sharding_for

# Four rows are large enough to go around the jitted call on a CPU.
X = np.arange(24, dtype=np.float32)[:, None].repeat(2**16, axis=1)


@pytest.fixture(params=["default device", "sharded"])
def loader_of(request):
    data = {"x": X, "n": X[:, 0].copy()}
    sharding = sharding_for(4) if request.param == "sharded" else None
    return lambda fn: jb.Loader(data, 4, order="sequential", transform=fn, sharding=sharding)


@pytest.mark.parametrize("field", ["x", "n"])
@pytest.mark.parametrize("function", [lambda x: x, jnp.negative])
def test_a_result_that_holds_one_array_twice_can_be_donated(loader_of, field, function):
    step = jax.jit(lambda pair: (pair[0] + pair[1], pair[0] - pair[1]), donate_argnums=0)
    total, _ = step(loader_of(lambda batch: (function(batch[field]),) * 2)[1])
    np.testing.assert_array_equal(total.reshape(4, -1)[:, 0], 2 * function(X[4:8, 0]))


def test_a_transfer_guard_allows_the_loaders_own_transfers(loader_of):
    with jax.transfer_guard("disallow"):
        batches = list(loader_of(lambda batch: -batch["x"]))
    np.testing.assert_array_equal(np.concatenate(batches), -X)


def test_a_result_may_check_its_leaves(loader_of):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        n: jax.Array

        def __post_init__(self):
            assert isinstance(self.n, jax.Array)

    assert loader_of(lambda batch: Checked(batch["n"]))[0].n.tolist() == [0, 1, 2, 3]


def test_debug_nans_finds_the_users_line(loader_of):
    def faulty(batch):
        return jnp.log(-1 - batch["n"])

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log") as caught:
        loader_of(faulty)[0]
    assert "in faulty" in "".join(traceback.format_exception(caught.value))


def test_a_ref_is_read_when_its_batch_is_due(loader_of):
    ref, seen = jax.new_ref(jnp.int32(0)), []
    for value in loader_of(lambda batch: ref[...]):
        seen.append(int(value))
        ref[...] = jnp.int32(len(seen))
    assert seen == list(range(6))


def test_a_used_loader_follows_the_random_settings(loader_of):
    def draw(batch):
        return jax.random.bits(batch.rngs[0], (8,))

    used = loader_of(draw)
    before = used[0].tolist()
    with jax.threefry_partitionable(False):
        assert before != used[0].tolist() == loader_of(draw)[0].tolist()


def test_a_large_weak_result_compiles_once(loader_of):
    loader = loader_of(lambda batch: jnp.where(batch["x"] > 3, 1.0, 0.0))
    assert loader.specs[0].weak_type
    with compilations() as later:
        assert all(jax.typeof(x).weak_type for x in loader)
    assert later["count"] == 0


def test_a_used_loader_can_be_copied(loader_of):
    loader = loader_of(lambda batch: -batch["x"])
    np.testing.assert_array_equal(loader[1], copy.deepcopy(loader)[1])


def test_a_transform_may_close_over_a_tracer(loader_of):
    assert jax.grad(lambda w: loader_of(lambda batch: batch["x"][:, 0] * w)[0].sum())(1.0) == 6


def test_a_batch_that_is_asked_for_inside_jit_has_values(loader_of):
    loader = loader_of(lambda batch: -batch["x"])
    assert jax.jit(lambda: np.asarray(loader[1])[:, 0])().tolist() == [-4, -5, -6, -7]
