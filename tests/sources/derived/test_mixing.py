import collections
import tracemalloc

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, Sized, numbered, plain, read_all, rows_of, write_files


def sources(*sizes):
    return [{"x": 1000 * number + np.arange(size)} for number, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("sizes", "weights", "counts"),
    [
        ((10, 3), None, (10, 3)),
        ((10, 3), [3, 1], (12, 4)),
        ((10, 3), [0.3, 0.7], (12, 28)),
        ((5, 5, 5), [1 / 3, 2 / 3, 0], (5, 10, 0)),
        ((100, 7), [1, np.pi], (100, 314)),
    ],
)
def test_an_epoch_has_exact_shares_and_rows_come_equally_often(sizes, weights, counts):
    mixture = jb.mix(sources(*sizes), weights)
    loader = jb.Loader(mixture, 8)
    assert mixture.counts == counts
    totals = [np.zeros(size, int) for size in sizes]
    for epoch in range(1, 4):
        batches = [jax.device_get((b["x"], b["source"], b.index)) for b in loader]
        x, source, index = (np.concatenate(column) for column in zip(*batches, strict=True))
        x, source, index = x[index >= 0], source[index >= 0], index[index >= 0]
        assert [mixture.locate(row) for row in index] == [divmod(value, 1000) for value in x]
        for number, (times, count) in enumerate(zip(totals, counts, strict=True)):
            np.add.at(times, x[source == number] % 1000, 1)
            assert times.sum() == epoch * count
            assert times.max() - times.min() <= 1


def test_steps_are_pure_and_repeats_have_keys_of_their_own():
    loader = jb.Loader(jb.mix(sources(9, 1), [1, 1]), 6)
    batches = list(loader.stream(0, 6))
    assert [plain(batch) for batch in batches] == [plain(loader[step]) for step in range(6)]
    assert len({tuple(key) for batch in batches for key in plain(batch)[2]}) == 36
    with pytest.raises(ValueError, match=r"sources \[1\] are new or have other data"):
        jb.Loader(jb.mix(sources(9, 2), [1, 1]), 6).load_state_dict(loader.state_dict())


def test_extra_repeats_do_not_go_to_the_first_rows():
    x = read_all(jb.mix(sources(100, 150), [1, 1]))["x"]
    twice = [value for value, times in collections.Counter(x.tolist()).items() if times == 2]
    assert len(twice) == 50
    assert 35 < np.mean(twice) < 65


@pytest.mark.parametrize("options", [{"buckets": 2}, {"pack": 12}])
def test_variable_length_sources(options):
    lengths = [[1, 5, 9, 2], [12, 3]]
    mixture = jb.mix([numbered(each) for each in lengths], [1, 2])
    found = []
    for batch in jb.Loader(mixture, 4, **options):
        found += np.asarray(batch["x"])[np.asarray(batch.mask)].tolist()
    frames = [[1000 * i + t + 1 for i, n in enumerate(each) for t in range(n)] for each in lengths]
    assert sorted(found) == sorted(frames[0] + 4 * frames[1])


def test_a_source_with_only_a_width_sets_one_for_all():
    mixture = jb.mix([jb.Sequences({"0": [[1, 2, 3]]}), jb.Records([[4]], width=2)])
    assert jb.Loader(mixture, 2, order="sequential")[0]["0"].tolist() == [[1, 2, 3], [4, 0, 0]]


def named(classes):
    source = Counting(1)
    source.classes = classes
    return source


@pytest.mark.parametrize("make", [lambda x: {"x": x}, lambda x: jb.Sequences({"x": x[:, None]})])
def test_a_small_source_keeps_its_wider_type(make):
    narrow = make(np.ones(100, np.uint16))
    batch = jb.Loader(jb.mix([narrow, make(np.int32([70_000])), narrow, narrow]), 301)[0]
    assert np.max(np.asarray(batch["x"])) == 70_000


def test_balanced_draws_by_source():
    loader = jb.Loader(jb.mix(sources(18, 2)), 20, order=jb.Balanced("source", [1, 3]))
    assert np.bincount(loader[0]["source"]).tolist() == [5, 15]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.mix([]), "at least one"),
        (lambda: jb.mix({"x": [1]}), "list of sources"),
        (lambda: jb.mix(sources(1, 1), [1]), "each of the 2 sources"),
        (lambda: jb.mix(sources(1, 1), [1, -1]), "0 or more"),
        (lambda: jb.mix(sources(1, 1), [0, 0]), "not all 0"),
        (lambda: jb.mix([Counting(2**30)] * 2, [1, 9]), "the limit is 2,147,483,647"),
        (lambda: jb.mix([{"x": [1]}, {"y": [1]}]), "but source 1 has {'y'"),
        (lambda: jb.mix([numbered([1]), numbered([1], fill={"x": 1})]), "has the fill"),
        (lambda: jb.mix(sources(1, 1), {0: 3, 1: 1}), "must be a list"),
        (lambda: jb.mix([{"x": [255]}, {"x": [0.5]}]), "'x' in integers, but source 1 has floats"),
        (lambda: jb.mix([Counting(1), named("ab"), named("ba")]), "Source 1 has the classes"),
        (lambda: jb.mix([{"source": [1]}]), "adds the field 'source'"),
        (lambda: jb.split(jb.mix(sources(9, 9))), "Split each source"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_mixture_keeps_names_and_labels(tmp_path):
    write_files(tmp_path, {f"{root}/{kind}/{root}.x": b"1" for root in "pq" for kind in "ab"})
    mixture = jb.mix([jb.Files(tmp_path / "p"), jb.Files(tmp_path / "q")], [2, 1])
    rows = read_all(mixture)
    assert list(mixture.names) == rows["name"].tolist()
    assert np.repeat(*mixture.runs("label")).tolist() == rows["label"].tolist()


def test_weights_by_tokens():
    short, long = numbered([2, 4] * 50), numbered([20, 40] * 4)
    batches = list(jb.Loader(jb.mix([short, long], [1, 3], by="tokens"), 8, pack=64))
    sources, lengths = (
        np.concatenate([b[n] for b in batches]).ravel() for n in ("source", "length")
    )
    assert np.bincount(sources, lengths) == pytest.approx([300, 900], abs=20)
    with pytest.raises(ValueError, match="only a width"):
        jb.mix([jb.Records([[1]], width=2)], [1], by="tokens")


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 1},
        {"buckets": 4},
        {"pack": 64},
        {"batch_size": jb.Budget(512)},
        {"order": jb.BlockShuffle(8, 4), "pack": 64},
        {"order": jb.BlockShuffle(8, 4), "buckets": 3},
    ],
)
def test_the_rows_that_repeat_take_turns(options):
    lengths = np.random.default_rng(0).permutation(30) + 1
    mixture = jb.mix([numbered([5] * 50), numbered(lengths)], [1, 1])
    loader, counts = jb.Loader(mixture, **{"batch_size": 32} | options), np.zeros(30)
    for _ in range(6):
        batches = list(loader)
        found = [mixture.locate(row) for row in rows_of(batches)]
        own = [row for source, row in found if source == 1]
        tokens = 5 * (len(found) - len(own)) + lengths[own].sum()
        assert sum(int(batch.mask.sum()) for batch in batches) == tokens
        assert [len(found), len(own)] == pytest.approx([100, 50], abs=12)
        counts += np.bincount(own, minlength=30)
        assert np.ptp(counts) <= 1
    assert loader.drawn(loader.step) == (pytest.approx(counts.sum(), abs=12), counts.sum())


def test_a_row_that_comes_twice_has_two_keys():
    batch = jb.Loader(jb.mix([Counting(5), Counting(3)], [1, 1]), 10)[0]
    assert len({tuple(key) for key in plain(batch)[2]}) == 10


def test_weights_change_at_the_stated_steps():
    def make():
        weights = {0: [3, 1], 25: [1, 0], 31: [1, 4]}
        return jb.Loader(jb.mix([Counting(30), Counting(10)], weights), 4)

    loader = make()
    epochs = [list(loader) for _ in range(5)]
    assert [len(epoch) for epoch in epochs] == [10, 10, 5, 6, 38]
    shares = [
        np.bincount([s for b in e for s in b["source"][b.valid]], minlength=2) for e in epochs
    ]
    assert [shares[n].tolist() for n in (0, 3, 4)] == [[30, 10], [24, 0], [30, 120]]
    assert (loader.epoch, len(loader)) == (5, 38)
    batches, resumed = [plain(b) for epoch in epochs for b in epoch], make()
    list(loader.stream(0, 23))
    resumed.load_state_dict(loader.state_dict())
    assert [plain(batch) for batch in resumed.stream(stop=40)] == batches[23:40]
    assert plain(make()[33]) == batches[33]
    with pytest.raises(ValueError, match="cannot be split"):
        jb.split(loader.source, by="x")
    with pytest.raises(ValueError, match="weights at step 0 too"):
        jb.mix([Counting(3)], {5: [1]})


def test_dropping_long_rows_keeps_the_shares():
    mixture = jb.mix([numbered([2] * 100), numbered([2] * 10 + [9] * 90)], [1, 1])
    rows = rows_of(jb.Loader(mixture, 50, max_width=8, too_long="drop"))
    assert np.bincount(rows).tolist() == [1] * 100 + [10] * 10


def draws(loader, steps):
    """Returns the source and its own row for each draw, by the plan."""
    rows = np.concatenate([loader.rows(step).ravel() for step in range(steps)])
    rows, firsts = rows[rows >= 0], np.cumsum([0, *loader.source.counts])
    source = firsts.searchsorted(rows, "right") - 1
    return source, rows - firsts[source]


@pytest.mark.parametrize("order", ["shuffle", jb.BlockShuffle()])
def test_a_small_source_gives_every_row_before_any_comes_again(order):
    mixture = jb.mix([Counting(300_000), Counting(10_000)], [7, 3])
    source, row = draws(jb.Loader(mixture, 1000, order=order), 70)
    first, second = np.split(row[source == 1][:20_000], 2)
    assert sorted(first) == sorted(second) == list(range(10_000))
    assert (first == second).mean() < 0.01
    assert (source.reshape(-1, 10).sum(axis=1) == 3).all()


def test_a_change_of_weights_moves_no_cursor():
    weights = {0: [50, 50], 70: [51, 49]}
    source, row = draws(jb.Loader(jb.mix([Counting(6000), Counting(6000)], weights), 100), 110)
    assert len(set(zip(source, row, strict=True))) == 11_000
    assert np.bincount(source[7000:]).tolist() == [2040, 1960]


def lognormal(size, mean, seed=0):
    lengths = np.random.default_rng(seed).lognormal(np.log(mean), 0.7, size).clip(1, 500)
    return Sized(lengths)


@pytest.mark.parametrize(
    ("options", "stretch"),
    [
        ({"batch_size": 32}, 4096),
        ({"batch_size": 128}, 16_384),
        ({"batch_size": jb.Budget(4096)}, 11_000),
    ],
)
def test_buckets_keep_to_the_order_within_a_stretch_and_pad_as_little(options, stretch):
    mixture = jb.mix([lognormal(40_000, 40), lognormal(6000, 80, seed=1)], [1, 1])
    loader = jb.Loader(mixture, **options)
    source, row = draws(loader, len(loader))
    assert np.abs(np.cumsum(source - 0.5)).max() < stretch / 10
    for own in 0, 1:
        rows, times = row[source == own], np.flatnonzero(source == own)
        rounds = np.empty_like(rows)  # how often each row has come before
        order = np.argsort(rows, kind="stable")
        rounds[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
        for number in range(rounds.max()):
            assert times[rounds == number].max() - times[rounds == number + 1].min() < stretch

    def cells(loader):
        plans = loader._timeline.plans(0, len(loader), np.arange)
        return sum(rows * width for plan in plans for rows, (width,) in plan.shapes)

    as_one_source = jb.Loader(jb.subset(mixture, range(len(mixture))), **options)
    assert loader.widths == as_one_source.widths
    assert cells(loader) < 1.05 * cells(as_one_source)


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": [32], "too_long": "truncate"},
        {"buckets": [8, 32], "too_long": "crop"},
        {"pack": 32, "too_long": "truncate"},
        {"pack": 32, "too_long": "drop"},
        {"batch_size": jb.Budget(512), "max_width": 32, "too_long": "drop"},
    ],
)
def test_token_shares_count_the_tokens_that_are_delivered(options):
    mixture = jb.mix([lognormal(900, 10), lognormal(700, 60)], [1, 1], by="tokens")
    tokens = np.zeros(2)
    for batch in jb.Loader(mixture, **{"batch_size": 64} | options):
        np.add.at(tokens, np.asarray(batch["source"]), np.asarray(batch["length"]))
    assert tokens / tokens.sum() == pytest.approx([0.5, 0.5], abs=0.01)


def test_token_shares_leave_out_the_padding_of_short_files(tmp_path):
    ids = np.arange(1, 4001, dtype=np.uint16)
    write_files(tmp_path, {f"short/{n}.bin": ids[:10].tobytes() for n in range(20)})
    write_files(tmp_path, {"long/0.bin": ids.tobytes()})
    files = [jb.TokenFile(tmp_path / name, 100, dtype="uint16") for name in ("short", "long")]
    tokens = np.zeros(2)
    for batch in jb.Loader(jb.mix(files, [1, 1], by="tokens"), 64):
        np.add.at(tokens, np.asarray(batch["source"]), np.asarray(batch["token_count"]))
    assert tokens[0] == pytest.approx(tokens[1], rel=0.01)


def without_source(mixture):
    return jb.map_rows(mixture, lambda row, rng: {"x": row["x"]})


def test_a_mixture_within_a_mixture_keeps_its_weights_and_cursors():
    inner, other = sources(400, 300, 90)[:2], sources(400, 300, 90)[2]
    staged = without_source(jb.mix(inner, {0: [9, 1], 5: [1, 3]}))
    loader = jb.Loader(jb.mix([staged, other], [4, 1]), 50)
    x = np.array([batch["x"] for batch in loader.stream(stop=9)])
    assert np.bincount(x[:5].ravel() // 1000) == pytest.approx([180, 20, 50], abs=1)
    assert np.bincount(x[5:].ravel() // 1000) == pytest.approx([40, 120, 40], abs=1)
    assert len(np.unique(x)) >= x.size - 1
    assert loader.drawn(9) == pytest.approx((360, 90), abs=1)
    for refused in jb.concat, lambda parts: jb.subset(parts[0], [0]):
        with pytest.raises(ValueError, match="mixture"):
            refused([without_source(jb.mix([staged, other]))])


def test_a_trillion_tokens_can_have_a_small_share():
    mixture = jb.mix([Counting(10**12 // 1024), Counting(1000)], [15, 85])
    loader = jb.Loader(mixture, 100)
    assert len(mixture) == sum(mixture.counts) == 10**12 // 1024 + 1000
    assert len(loader) == pytest.approx(10**12 / 1024 / 15, abs=1)
    batch = loader[10**7]
    assert np.bincount(batch["source"]).tolist() == [15, 85]
    assert [mixture.locate(row)[1] for row in batch.index] == batch["x"].tolist()
    assert loader.drawn(10**7) == (15 * 10**7, 85 * 10**7)
    assert 10**7 in loader.steps_of(batch.index[batch["source"] == 0][0], 10**8)
    with pytest.raises(ValueError, match="Mix subsets"):
        jb.subset(mixture, [0])
    with pytest.raises(ValueError, match="would override"):
        jb.Loader(mixture, 4, order=jb.Balanced("source"))


@pytest.mark.parametrize("weight", [10**5, 10**9, 10**30])
@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 4},
        {"pack": 512},
        {"batch_size": jb.Budget(4096), "max_width": 64, "too_long": "drop"},
        {"order": jb.BlockShuffle(), "max_width": 64, "too_long": "truncate"},
    ],
)
def test_memory_goes_by_the_sources_and_not_by_the_draws(options, weight):
    parts = [lognormal(5000, 40), lognormal(100, 20)]
    tracemalloc.start()
    try:
        mapped = without_source(jb.mix(parts, [1, weight]))
        loader = jb.Loader(mapped, **{"batch_size": 32} | options)
        loader.step = 10**15
        loader.load_state_dict(loader.state_dict())
        assert (loader.rows(loader.step) >= 0).any()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_in_order_the_sources_take_turns_if_they_have_weights():
    def first(weights):
        return jb.Loader(jb.mix(sources(4, 2), weights), 6, order="sequential")[0]["x"].tolist()

    assert first([1, 1]) == [0, 1000, 1, 1001, 2, 1000]
    assert first(None) == [0, 1, 2, 3, 1000, 1001]


def test_sources_of_one_size_have_shuffles_of_their_own():
    source, row = draws(jb.Loader(jb.mix([Counting(500)] * 2), 1000), 1)
    assert (row[source == 0] == row[source == 1]).mean() < 0.02


def test_a_source_whose_rows_are_all_dropped_cannot_have_its_share():
    parts, options = [numbered([2, 3]), numbered([9])], {"max_width": 4, "too_long": "drop"}
    with pytest.raises(jb.DataError, match="Every row of source 1 is too long"):
        jb.Loader(jb.mix(parts, [1, 1]), 2, **options)[0]
    assert sorted(rows_of(jb.Loader(jb.mix(parts), 2, **options))) == [0, 1]
