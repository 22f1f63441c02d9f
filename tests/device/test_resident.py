import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from tests.helpers import DATA, Counting, numbered, plain
from tests.loader.test_saved_states import MIXTURES

RNG = np.random.default_rng(0)
FIXED = {"x": RNG.random((37, 2, 3), np.float32), "label": RNG.integers(4, size=37)}
LENGTHS = [*RNG.integers(12, size=20).tolist(), 0]
POSES = jb.Sequences(
    {"pose": [RNG.random((2, n, 3)) for n in LENGTHS], "labels": [[7] * n for n in LENGTHS]},
    axis=1,
    fill={"labels": -100},
)
PAIRS = jb.Sequences({"a": [range(n) for n in LENGTHS], "b": [range(n) for n in LENGTHS[::-1]]})
LOADERS = {
    "shuffle": lambda: jb.Loader(FIXED, 8, seed=2**40 + 1),
    "sequential": lambda: jb.Loader(FIXED, 8, order="sequential", drop_last=True),
    "balanced": lambda: jb.Loader(FIXED, 8, order=jb.Balanced("label", [0.3, 0, 1, 0.01])),
    "mixture": lambda: jb.Loader(jb.mix([FIXED, FIXED], [2, 1]), 32),
    "turns": lambda: jb.Loader(
        jb.mix([numbered(LENGTHS), numbered([4, 9, 2, 6, 1])], [3, 1]), 16, buckets=1
    ),
    "mixture, dropping": lambda: jb.Loader(
        jb.mix([numbered(LENGTHS), numbered([5]), numbered([4, 9, 2, 6, 1])], [3, 0, 1.3]),
        7,
        buckets=[6],
        too_long="drop",
        drop_last=True,
    ),
    "mixture in order": lambda: jb.Loader(jb.mix([FIXED, FIXED], [2, 5]), 32, order="sequential"),
    "weighted": lambda: jb.Loader(FIXED, 8, order=jb.Weighted(FIXED["x"][:, 0, 0])),
    "drop": lambda: jb.Loader(POSES, 4, buckets=[6], too_long="drop", padding_side="left"),
    "pairs": lambda: jb.Loader(PAIRS, 8, buckets=1, max_width={"a": 7}, too_long="truncate"),
    "mapped": lambda: jb.Loader(jb.map_rows(FIXED, lambda row, rng: {"x": 2 * row["x"]}), 8),
    "one row": lambda: jb.Loader({"x": [True]}, 3),
    "poses": lambda: jb.Loader(POSES, 4, buckets=1),
    "truncate": lambda: jb.Loader(numbered(LENGTHS), 4, buckets=[5], too_long="truncate"),
    "crop": lambda: jb.Loader(POSES, 4, buckets=[5], too_long="crop"),
    "width": lambda: jb.Loader(jb.Records([[1] * n for n in LENGTHS], width=16), 4),
    "transform": lambda: jb.Loader(FIXED, 8, transform=lambda b: b.replace(y=b["label"] + 1)),
}


@jax.jit
def scanned(resident, steps):
    return jax.lax.scan(lambda _, step: (None, resident[step]), None, steps)[1]


def assert_same(loader, resident, steps, dtype=np.int32):
    stacked = jax.device_get(scanned(resident, np.array(steps, dtype)))
    for at, step in enumerate(steps):
        batch, host = jax.tree.map(lambda leaf, at=at: leaf[at], stacked), loader[step]
        assert jax.tree.structure(batch) == jax.tree.structure(host)
        assert plain(batch) == plain(host)
        assert batch.step == host.step == (step if step < 2**31 else -1)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_a_scan_gives_the_hosts_batches_across_epochs(name):
    loader = LOADERS[name]()
    resident = loader.resident()
    assert len(resident) == len(loader)
    assert_same(loader, resident, [*range(4 * len(loader)), 2**31 - 1])


@pytest.mark.parametrize("name", ["balanced", "mixture, dropping"])
def test_with_64_bits_any_step_will_do(name):
    with jax.enable_x64(True):
        loader = LOADERS[name]()
        assert_same(loader, loader.resident(), [0, 7, 2**40 + 3], np.int64)


def test_a_mixture_that_was_saved_in_version_2():
    loader = MIXTURES["one width"]()
    recorded = json.loads((DATA / "state_v2_mixtures.json").read_text())["one width"]
    loader.load_state_dict(recorded["state"])
    assert_same(loader, loader.resident(), range(4 * len(loader)))


def test_masked_rows_stay_masked():
    loader = jb.Loader(Counting(30, bad=[4, 29]), 8, on_error="mask")
    with pytest.warns(UserWarning, match="Masked row"):
        resident = loader.resident()
    assert [error.row for error in loader.errors] == [4, 29]
    assert_same(loader, resident, range(8))
    with pytest.raises(OSError, match="sector 4 is gone"):
        jb.Loader(Counting(30, bad=[4]), 8).resident()


def test_the_program_does_not_grow_with_the_data():
    def program(rows):
        resident = jb.Loader({"x": np.arange(rows)}, 8).resident()
        return scanned.lower(resident, jnp.arange(3)).as_text()

    assert len(program(100_000)) < 1.02 * len(program(1000))


class Shift:
    by = 0

    def __call__(self, batch):
        return batch["x"] - self.by


def shifted(batch):
    return batch["x"] - Shift.by


@pytest.mark.parametrize("transform", [Shift(), shifted])
def test_each_runs_its_transform_with_the_values_of_its_time(transform, monkeypatch):
    def make():
        return jb.Loader({"x": [5, 7]}, 2, order="sequential", transform=transform)

    kept = make()
    for by, loader in enumerate([kept, make(), kept]):
        monkeypatch.setattr(Shift, "by", by)
        resident = loader.resident()
        assert resident[0].tolist() == [5 - by, 7 - by]
        assert scanned(resident, jnp.arange(1)).tolist() == [[5 - by, 7 - by]]


def test_without_a_transform_a_later_one_compiles_nothing():
    steps = jnp.arange(2)
    scanned(jb.Loader({"x": [1, 2]}, 2).resident(), steps)
    resident = jb.Loader({"x": [3, 4]}, 2).resident()
    with compilations() as later:
        batches = scanned(resident, steps)
    assert (later["count"], batches["x"].sum()) == (0, 14)


def test_steps_that_are_no_steps():
    loader = LOADERS["shuffle"]()
    resident = loader.resident()
    assert plain(resident[6]) == plain(loader[6])
    assert not resident[jnp.array(-1)].valid.any()
    for step in (-1, 2**31, 1.5, jnp.array(1.5), jnp.arange(2)):
        with pytest.raises((TypeError, ValueError), match="step must be"):
            resident[step]
    with pytest.raises(TypeError, match="Index a resident"):
        list(resident)


def test_data_must_fit_in_the_memory_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("jaxbatch.loader.preloading.usable_memory", lambda: 4000)
    assert len(jb.Loader({"x": np.zeros(1000, np.int32)}, 4).resident()) == 250
    with pytest.raises(ValueError, match="takes 4,004 bytes, and a device has room for 4,000"):
        jb.Loader({"x": np.zeros(1001, np.int32)}, 4).resident()


class Huge(Counting):
    def read(self, rows):
        return {"x": np.zeros((len(rows), 2**20), np.uint8)}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (POSES, {"buckets": 3}, "has 3 widths. Make it with buckets=1"),
        (POSES, {"pack": 16}, "is packed"),
        (Huge(2**30), {}, "takes 1,125,899,906,842,624 bytes, and a device has room for"),
    ],
)
def test_what_cannot_be_resident_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(source, 4, **options).resident()


@pytest.mark.parametrize(
    ("source", "order", "message"),
    [
        (
            type("Noisy", (Counting,), {"read": lambda _, rows: {"x": RNG.random(len(rows))}})(9),
            "shuffle",
            "from epoch to",
        ),
        (FIXED, jb.BlockShuffle(4, 2), "cannot follow a BlockShuffle"),
        (FIXED, jb.Balanced(per_class=2), "or per_class"),
        (jb.mix([FIXED, FIXED], {0: [1, 1], 9: [1, 2]}), "shuffle", "weights or batch size change"),
        (
            jb.map_rows(FIXED, lambda row, rng: {"x": rng.random() < 0.2}),
            "shuffle",
            "from epoch to",
        ),
    ],
)
def test_what_it_cannot_follow_is_refused(source, order, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(source, 4, order=order).resident()
