import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, rows_of


def loads(blocks, room):
    """Counts the blocks that a cache of the `room` latest used would have to load."""
    held, count = {}, 0
    for block in blocks:
        count += held.pop(block, None) is None
        held[block] = True
        if len(held) > room:
            del held[next(iter(held))]
    return count


@pytest.mark.parametrize(
    ("size", "block", "window"), [(1, 1, 1), (97, 10, 3), (96, 8, 4), (50, 99, 2)]
)
def test_windows_of_whole_blocks_come_one_after_another(size, block, window):
    loader = jb.Loader(Counting(size), 7, order=jb.BlockShuffle(block, window))
    epochs = [rows_of(loader) for _ in range(2)]
    for rows in epochs:
        assert sorted(rows) == list(range(size))
        assert loads(np.array(rows) // block, window) == -(-size // block)
    assert size == 1 or epochs[0] != epochs[1] != sorted(epochs[1])
    assert rows_of(jb.Loader(Counting(size), 50, order=jb.BlockShuffle(block, window))) == epochs[0]


def test_any_step_of_a_huge_source_is_planned_alone():
    batch = jb.Loader(Counting(2**31 - 1), 64, order=jb.BlockShuffle(2**16, 4))[10**12]
    assert len(set(batch["x"].tolist())) == 64
    assert len(set((batch["x"] >> 16).tolist())) <= 4


def test_the_default_blocks_are_the_stored_ones_even_through_a_split():
    source = Counting(1000)
    source.block_rows = [10, 190, 300, 100, 150, 250]
    train, edges = jb.split(source, 0.3)[0], np.cumsum(source.block_rows)
    rows = train.source_rows(
        np.array(rows_of(jb.Loader(train, 50, order=jb.BlockShuffle(window=1))))
    )
    assert loads(edges.searchsorted(rows, "right"), 1) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 3},
        {"buckets": 3, "drop_last": True},
        {"pack": 64},
        {"batch_size": jb.Budget(256), "buckets": 3},
    ],
)
def test_buckets_budgets_and_packing_keep_to_the_windows(options):
    source = numbered(np.random.default_rng(0).integers(1, 30, 6007))
    options = {"batch_size": 16, "order": jb.BlockShuffle(100, 8)} | options
    rows = np.array(rows_of(jb.Loader(source, **options)))
    assert len(set(rows)) == len(rows) == 6007 - 7 * ("drop_last" in options)
    assert loads(rows // 100, 20) < 1.6 * 61
    assert loads(np.array(rows_of(jb.Loader(source, 16)))[:1000] // 100, 20) > 5 * 61


def test_the_parts_of_a_mixture_share_one_window():
    mixture = jb.mix([Counting(3000), Counting(700)], [3, 1])
    rows = rows_of(jb.Loader(mixture, 500, order=jb.BlockShuffle(50, 16)))
    places = np.array([mixture.locate(row) for row in rows])
    assert np.bincount(places[:, 0]).tolist() == [3000, 1000]
    # A block of the last, short round may straddle two stored ones.
    assert loads(map(tuple, places // [1, 50]), 17) <= 60 + 14 + 2 * 14
    assert all(0.05 < part.mean() < 0.5 for part in np.split(places[:, 0], 4))
