import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from tests.helpers import Counting, plain, rows_of


@pytest.mark.parametrize("case", range(25))
def test_epochs_of_random_sizes(case):
    rng = np.random.default_rng(case)
    size, batch_size = int(rng.integers(1, 200)), int(rng.choice([1, 3, 8, 64]))
    x = rng.normal(size=(size, 2)).astype(np.float32)
    order = ["shuffle", "sequential"][case % 2]
    loader = jb.Loader({"x": x}, batch_size, seed=case, order=order, prefetch=case % 3)
    assert len(loader) == -(-size // batch_size)
    for epoch in range(2):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert (sorted if order == "shuffle" else list)(rows_of(batches)) == list(range(size))
        for step, batch in enumerate(batches, epoch * len(loader)):
            index = np.asarray(batch.index)
            np.testing.assert_array_equal(batch.valid, index >= 0)
            np.testing.assert_array_equal(batch["x"], np.where(index[:, None] >= 0, x[index], 0))
            assert plain(batch) == plain(loader[step])


def test_order_changes_with_seed_and_epoch_but_not_batch_size():
    def order(seed, epoch, batch_size=10):
        loader = jb.Loader(Counting(50), batch_size, seed=seed)
        return tuple(rows_of(loader.stream(epoch * len(loader), (epoch + 1) * len(loader))))

    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9
    assert order(1, 2) == order(1, 2, batch_size=7)


def test_drop_last_leaves_out_other_rows_each_epoch():
    loader = jb.Loader(Counting(50), 8, drop_last=True)
    first, second = set(rows_of(loader)), set(rows_of(loader))
    assert (len(loader), len(first), len(second)) == (6, 48, 48)
    assert first != second


def test_a_far_step_reads_only_its_own_rows():
    source = Counting(2 * 10**9)
    loader = jb.Loader(source, 4)
    source.reads.clear()
    batches = [loader[step] for step in (0, 10**9, np.int64(2**62))]
    assert source.reads == [4, 4, 4]
    assert len(set(rows_of(batches))) == 12
    assert loader.step == 0


def test_stream_crosses_epochs():
    loader = jb.Loader(Counting(10), 4)
    assert [plain(b) for b in loader.stream(2, 11)] == [plain(loader[s]) for s in range(2, 11)]
    assert plain(next(loader.stream())) == plain(loader[11])
    assert list(loader.stream(5, 5)) == list(loader.stream(6, 5)) == []


def test_a_loop_after_a_break_is_the_next_whole_epoch():
    loader = jb.Loader(Counting(10), 4)
    iter(loader)
    for batch in loader:
        assert plain(batch) == plain(loader[0])
        break
    assert [plain(batch) for batch in loader] == [plain(loader[step]) for step in (3, 4, 5)]


def test_nothing_compiles_after_the_first_batch():
    loader = jb.Loader({"x": np.zeros((30, 13), np.uint8)}, 7)

    @jax.jit
    def step(batch):
        return jb.masked_mean(jb.encode(batch["x"], "16bits"), batch.valid)

    def use(batch):
        return step(batch), batch.valid, batch.index, batch.rngs

    with compilations() as first:
        use(loader[0])
    with compilations() as later:
        for batch in [*loader, *loader, loader[10**9], *loader.stream(7, 20)]:
            use(batch)
    assert first["count"] > 0
    assert later["count"] == 0


def test_transform_is_traced_once_and_may_return_anything():
    @dataclasses.dataclass
    class Scale:  # unhashable
        factor: int
        traces: int = 0

        def __call__(self, batch):
            self.traces += 1
            return batch["x"] * self.factor, {"valid": batch.valid}

    transform = Scale(10)
    loader = jb.Loader(Counting(3), 2, order="sequential", transform=transform)
    results = [(x.tolist(), rest["valid"].tolist()) for x, rest in [*loader, loader[1]]]
    assert results == [([0, 10], [True, True])] + [([20, 0], [True, False])] * 2
    assert transform.traces == 1


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_a_kept_batch_never_changes(prefetch, transform):
    x = np.arange(64 * 1024, dtype=np.int32).reshape(64, 1024)
    data = {"x": x.copy()}
    loader = jb.Loader(data, 16, order="sequential", prefetch=prefetch, transform=transform)
    kept = list(loader)
    data["x"][:] = -1
    list(loader.stream(0, 50))
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in kept]), x)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.int64(2**31), "holds 2147483648, which would wrap.*int32.*jax_enable_x64"),
        (np.int64(-(2**31) - 1), "holds -2147483649, which would wrap"),
        (np.uint64(2**32), "holds 4294967296, which would wrap.*uint32"),
        (np.float64(1e39), r"holds 1e\+39, which would overflow.*float32"),
    ],
)
def test_values_that_the_device_cannot_hold(value, message):
    data = {"id": np.array([0, 1, value], value.dtype)}
    with pytest.raises(jb.DataError, match=f"(?s)'id' {message}.*row 2"):
        list(jb.Loader(data, 2))
    with jax.enable_x64():
        loader = jb.Loader(data, 3, order="sequential")
        assert next(iter(loader))["id"].tolist() == data["id"].tolist()
    with pytest.raises(ValueError, match="jax_enable_x64 has been turned off"):
        loader[0]


def test_values_at_the_edge_are_kept():
    data = {"i": np.array([-(2**31), 2**31 - 1]), "f": np.array([np.nan, -np.inf])}
    batch = jb.Loader(data, 2, order="sequential")[0]
    assert (batch["i"].dtype, batch["f"].dtype) == (jnp.int32, jnp.float32)
    np.testing.assert_equal({name: np.asarray(batch[name]) for name in data}, data)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be from 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer, but it is 2.0"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"order": "random"}, ValueError, "'random'. Use 'shuffle'"),
        ({"on_error": "skip"}, ValueError, "'skip'.*'raise', 'mask'"),
        ({"prefetch": -1}, ValueError, "prefetch must be from 0"),
        ({"transform": 3}, TypeError, "transform must be a function"),
        ({"batch_size": 11, "drop_last": True}, ValueError, "only 10 rows. Lower batch_size"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(Counting(10), **{"batch_size": 2, **options})


@pytest.mark.parametrize(("step", "error"), [(-1, ValueError), (slice(2), TypeError)])
def test_bad_steps(step, error):
    loader = jb.Loader(Counting(10), 2)
    with pytest.raises(error, match="step must be"):
        loader[step]
    with pytest.raises(error, match="start must be"):
        loader.stream(step)
