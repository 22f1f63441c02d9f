import collections

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, plain, read_all, rows_of, write_files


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
def test_an_epoch_has_exact_shares_and_every_row(sizes, weights, counts):
    mixture = jb.mix(sources(*sizes), weights)
    loader = jb.Loader(mixture, 8)
    assert mixture.counts == counts
    for _ in range(2):
        batches = [jax.device_get((b["x"], b["source"], b.index)) for b in loader]
        x, source, index = (np.concatenate(column) for column in zip(*batches, strict=True))
        x, source, index = x[index >= 0], source[index >= 0], index[index >= 0]
        assert [mixture.locate(row) for row in index] == [divmod(value, 1000) for value in x]
        for number, (size, count) in enumerate(zip(sizes, counts, strict=True)):
            times = np.bincount(x[source == number] % 1000, minlength=size)
            assert (times.sum(), times.min()) == (count, count // size)
            assert times.max() - times.min() <= 1


def test_steps_are_pure_and_repeats_have_keys_of_their_own():
    loader = jb.Loader(jb.mix(sources(9, 1), [1, 1]), 6)
    batches = list(loader.stream(0, 6))
    assert [plain(batch) for batch in batches] == [plain(loader[step]) for step in range(6)]
    assert len({tuple(key) for batch in batches for key in plain(batch)[2]}) == 36
    with pytest.raises(ValueError, match="other data"):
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
        (lambda: jb.mix([Counting(2**30), Counting(1)], [1, 9]), "the limit is 2,147,483,647"),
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
    for epoch in range(1, 7):
        batches = list(loader)
        found = [mixture.locate(row) for row in rows_of(batches)]
        own = [row for source, row in found if source == 1]
        assert sum(int(batch.mask.sum()) for batch in batches) == 250 + lengths[own].sum()
        assert (len(found), len(own), len(set(own))) == (100, 50, 30)
        counts += np.bincount(own)
        assert np.abs(counts - epoch * 50 / 30).max() < 1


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
