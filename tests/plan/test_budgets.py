import itertools

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, plain, rows_of, slow_pad

LENGTHS = np.random.default_rng(0).lognormal(2.3, 0.6, 300).astype(int).clip(0, 60)


@pytest.mark.parametrize("order", ["shuffle", "sequential", jb.BlockShuffle(16, 4)])
@pytest.mark.parametrize("multiple", [1, 8])
def test_every_row_comes_once_in_batches_within_the_budget(order, multiple):
    source = numbered(LENGTHS)
    loader = jb.Loader(source, jb.Budget(500, multiple_of=multiple), buckets=4, order=order)
    shapes, epochs = {spec["x"].shape for spec in loader.specs}, [list(loader), list(loader)]
    assert len(shapes) == 4
    for rows, width in shapes:
        assert (rows % multiple, rows * width <= 500 < (rows + multiple) * width) == (0, True)
    for epoch in epochs:
        assert sorted(rows_of(epoch)) == list(range(300))
        assert all(batch.valid.all() for batch in epoch[:-1])
        for batch in epoch:
            assert batch["x"].shape in shapes
            expected = slow_pad(source.read(rows_of([batch]))["x"], batch["x"].shape[1])
            np.testing.assert_array_equal(batch["x"][: len(expected)], expected)
    assert (rows_of(epochs[0]) == rows_of(epochs[1]) == list(range(300))) == (order == "sequential")
    assert plain(loader[len(loader) + 3]) == plain(epochs[1][3])


def test_no_other_widths_take_less_of_the_budget():
    def steps(widths):
        fitting = [min(width for width in widths if width >= length) for length in LENGTHS]
        return sum(1 / (500 // width // 8 * 8) for width in fitting)

    chosen = jb.Loader(numbered(LENGTHS), jb.Budget(500), buckets=3).widths
    pairs = itertools.combinations(range(2, LENGTHS.max(), 1), 2)
    assert steps(chosen) <= 1.001 * min(steps([*pair, LENGTHS.max()]) for pair in pairs)


def test_a_row_longer_than_the_budget_follows_too_long():
    source, budget = numbered([3, 200, 5, 9]), jb.Budget(80)
    with pytest.raises(
        jb.DataError, match=r"length 200, which exceeds the width 10.*at least 8 rows"
    ):
        jb.Loader(source, budget)
    for too_long, lengths in (
        ("truncate", [3, 5, 9, 10]),
        ("crop", [3, 5, 9, 10]),
        ("drop", [3, 5, 9]),
    ):
        loader = jb.Loader(source, budget, too_long=too_long)
        assert sorted(n for b in loader for n in b["length"][b.valid].tolist()) == lengths
        assert (loader.stats.dropped, loader.stats.truncated) == (
            too_long == "drop",
            too_long != "drop",
        )


def test_packed_rows_on_a_budget():
    assert jb.Loader(numbered(LENGTHS), jb.Budget(1100), pack=64)[0]["x"].shape == (16, 64)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Counting(9), {}, "A Budget is for variable-length sources"),
        (numbered(LENGTHS), {"order": jb.Balanced()}, "another number of steps"),
        (numbered(LENGTHS), {"drop_last": True}, "would bias the data"),
        (numbered(LENGTHS), {"buckets": [70]}, r"8 rows of width 70 exceed Budget\(500"),
    ],
)
def test_what_a_budget_cannot_do_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(source, jb.Budget(500), **options)
