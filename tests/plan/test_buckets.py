import jax
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from tests.helpers import numbered, plain, rows_of, slow_pad

LENGTHS = np.random.default_rng(0).integers(1, 60, 203)


def keys_by_row(batches):
    pairs = ((b.index.tolist(), jax.random.key_data(b.rngs).tolist()) for b in batches)
    return sorted(
        pair for rows, keys in pairs for pair in zip(rows, keys, strict=True) if pair[0] >= 0
    )


@pytest.mark.parametrize("order", ["shuffle", "sequential"])
def test_an_epoch_has_every_example_once_and_whole(order):
    rng = np.random.default_rng(1)
    for _ in range(12):
        lengths = rng.choice([0, 1, 2, 3, 5, 8], rng.integers(1, 70))
        size = int(rng.choice([1, 4, 16]))
        loader = jb.Loader(numbered(lengths), size, order=order, buckets=[1, 3, 5, 8, 99])
        for _ in range(2):
            batches = list(loader)
            assert len(batches) == len(loader) == -(-len(lengths) // size)
            assert sorted(rows_of(batches)) == list(range(len(lengths)))
            assert all(np.all(batch.valid) for batch in batches[:-1])
            for batch in batches:
                rows, width = batch.index.tolist(), batch.mask.shape[1]
                sizes = [lengths[row] if row >= 0 else 0 for row in rows]
                xs = [np.arange(1, n + 1) + 1000 * r for r, n in zip(rows, sizes, strict=True)]
                assert width < 99
                np.testing.assert_array_equal(batch["x"], slow_pad(xs, width))
                np.testing.assert_array_equal(batch.mask, slow_pad(xs, width) > 0)
                assert batch["length"].tolist() == sizes
                assert batch["label"].tolist() == [max(row, 0) % 3 for row in rows]


def test_only_leftovers_move_up():
    loader = jb.Loader(numbered(LENGTHS), 8, buckets=[10, 20, 40, 60])
    widths = np.array([batch["x"].shape[1] for batch in loader])
    for width in loader.widths[:-1]:
        assert (widths <= width).sum() == (width >= LENGTHS).sum() // 8


def test_membership_and_order_change_each_epoch():
    loader = jb.Loader(numbered(LENGTHS), 8, buckets=4)
    first, second = list(loader), list(loader)
    groups = [{frozenset(rows_of([batch])) for batch in epoch} for epoch in (first, second)]
    assert not groups[0] & groups[1]
    assert [b["x"].shape for b in first] != [b["x"].shape for b in second]


@pytest.mark.parametrize("order", ["shuffle", "sequential", jb.Balanced("label", [5, 1, 1])])
def test_a_step_is_pure_and_resumes(order):
    def make(**options):
        return jb.Loader(numbered(LENGTHS[:50]), 4, buckets=3, order=order, **options)

    loader = make()
    expected = [plain(batch) for batch in loader.stream(0, 30)]
    assert [plain(batch) for batch in make(prefetch=0).stream(0, 30)] == expected
    assert [plain(loader[step]) for step in range(29, -1, -1)] == expected[::-1]
    resumed = make()
    resumed.load_state_dict(loader.state_dict() | {"step": 17})
    assert [plain(batch) for batch in resumed] == expected[17:26]


@pytest.mark.parametrize("order", ["shuffle", jb.Balanced("label", [5, 1, 1])])
def test_buckets_change_neither_an_epochs_draws_nor_their_keys(order):
    bucketed = jb.Loader(numbered(LENGTHS), 8, buckets=4, order=order)
    single = jb.Loader(numbered(LENGTHS), 5, buckets=1, order=order)
    assert keys_by_row(bucketed) == keys_by_row(single)
    assert np.mean([np.mean(np.asarray(batch.mask)) for batch in bucketed]) > 0.7


def test_sequential_order_takes_the_smallest_width_that_fits():
    loader = jb.Loader(numbered([1, 2, 9, 1, 4, 3, 1]), 2, order="sequential", buckets=[2, 4, 10])
    batches = list(loader)
    assert rows_of(batches) == list(range(7))
    assert [batch["x"].shape[1] for batch in batches] == [2, 10, 4, 2]


def test_drop_last_favours_no_length_and_keeps_its_shapes():
    loader = jb.Loader(numbered([2] * 12 + [5] * 8 + [9] * 3), 4, drop_last=True)
    seen, shapes = np.zeros(23), set()
    for _ in range(100):
        batches = list(loader)
        assert len(set(rows_of(batches))) == 20
        assert all(np.sum(np.asarray(b["x"]) > 0) == np.sum(b["length"].tolist()) for b in batches)
        seen[rows_of(batches)] += 1
        shapes.add(tuple(sorted(batch["x"].shape for batch in batches)))
    assert 72 < seen.min() <= seen.max() < 100
    assert len(shapes) == 1


def test_truncation_keeps_the_start():
    batch = jb.Loader(numbered([6, 2]), 2, order="sequential", buckets=[3], too_long="truncate")[0]
    assert batch["x"].tolist() == [[1, 2, 3], [1001, 1002, 0]]
    assert batch["length"].tolist() == [3, 2]


def test_a_read_has_room_for_the_frames_that_are_cut_off():
    class Watched(jb.Sequences):
        def read(self, rows):
            counts.append(len(rows))
            return super().read(rows)

    counts, row = [], np.zeros(2**20, np.uint8)
    list(jb.Loader(Watched([row] * 200), 2, max_width=4, too_long="crop"))
    assert 2 < max(counts) <= 16


def test_a_crop_is_seeded_and_reaches_every_place():
    options = {"order": "sequential", "buckets": [3], "too_long": "crop"}
    batches = list(jb.Loader(numbered([6, 2]), 2, **options).stream(0, 40))
    starts = [batch["start"].tolist()[0] for batch in batches]
    assert set(starts) == {0, 1, 2, 3}
    for batch, at in zip(batches, starts, strict=True):
        assert batch["x"].tolist() == [[at + 1, at + 2, at + 3], [1001, 1002, 0]]
    alone = jb.Loader(numbered([6, 2]), 1, **options)
    assert [alone[2 * epoch]["start"].tolist()[0] for epoch in range(40)] == starts


def test_a_step_compiles_once_a_width_and_nothing_does_in_the_second_epoch():
    traces = []

    @jax.jit
    def step(batch):
        traces.append(batch["x"].shape)
        return jb.masked_mean(batch["x"], batch.mask)

    def epoch():
        for batch in loader:
            step(batch), batch.mask, batch.valid, batch.rngs, batch.index

    loader = jb.Loader(numbered(LENGTHS), 8, buckets=3)
    epoch()
    with compilations() as seen:
        epoch()
    assert (sorted(traces), seen["count"]) == ([(8, width) for width in loader.widths], 0)


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 3},
        {"buckets": 2, "transform": lambda batch: {"y": batch["x"] / 2, "weak": 1.0}},
        {"pack": 64},
        {"buckets": 2, "sharding": "device"},
    ],
)
def test_compiling_for_the_specs_leaves_nothing_to_compile(options):
    if "sharding" in options:
        options = options | {"sharding": jax.device_put(0).sharding}
    loader = jb.Loader(numbered(LENGTHS), 7, **options)
    step = jax.jit(lambda scale, batch: [scale * leaf.sum() for leaf in jax.tree.leaves(batch)])
    scale = jax.numpy.ones(())
    assert len(loader.specs) == len(loader.widths)
    for spec in loader.specs:
        step.lower(scale, spec).compile()
    with compilations() as seen:
        for batch in loader:
            step(scale, batch)
    assert seen["count"] == 0


def test_a_fixed_size_source_has_one_spec_and_no_mask():
    loader = jb.Loader({"x": np.zeros((5, 2), np.uint8)}, 4)
    (spec,) = loader.specs
    assert spec["x"] == jax.ShapeDtypeStruct((4, 2), np.uint8)
    assert loader[1].mask_for("x").tolist() == [[True], [False], [False], [False]]
    with pytest.raises(AttributeError, match=r"use batch\.valid"):
        _ = loader[0].mask


def test_the_mask_for_a_field_follows_its_time_axis():
    source = jb.Sequences({"x": [np.ones((2, 3, 4)), np.ones((2, 1, 4))], "y": [1, 2]}, axis=1)
    batch = jb.Loader(source, 3)[0]
    np.testing.assert_array_equal(np.broadcast_to(batch.mask_for("x"), (3, 2, 3, 4)), batch["x"])
    assert batch.mask_for("y").tolist() == [True, True, False]
    assert batch.replace(x=batch["x"] * 2).mask_for("x").shape == (3, 1, 3, 1)
    with pytest.raises(ValueError, match="time axis is not known"):
        batch.replace(x=batch["x"].swapaxes(1, 2)).mask_for("x")


@pytest.mark.parametrize("change", [{"buckets": 2}, {"too_long": "crop"}, {"pack": 64}])
def test_a_state_from_other_widths_is_refused(change):
    state = jb.Loader(numbered(LENGTHS), 8).state_dict()
    with pytest.raises(ValueError, match=r"widths was|too_long was"):
        jb.Loader(numbered(LENGTHS), 8, **change).load_state_dict(state)
