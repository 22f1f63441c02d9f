import json

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, Sized, numbered, rows_of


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


def planned(loader, steps):
    """Returns the rows of some steps, as `[step, slot, ...]`."""
    return np.stack([loader.rows(step) for step in steps])


def uneven(rows, seed=0):
    """Sequences in stored blocks of about 100 rows, which differ in size and in their lengths."""
    rng = np.random.default_rng(seed)
    cuts = np.unique([0, rows, *rng.integers(rows, size=rows // 100)])
    longest = rng.integers(20, 40, len(cuts) - 1).repeat(np.diff(cuts))
    source = Sized(rng.integers(1, longest))
    source.block_rows = np.diff(cuts)
    return source, np.arange(len(cuts) - 1).repeat(np.diff(cuts))


def fetches(rows, block_of, hosts, room):
    """Counts the blocks that hosts would load in all, each with `room` for so many."""
    shares = np.split(rows, hosts, axis=1)
    return sum(loads(block_of[own[own >= 0]].tolist(), room) for own in shares)


class TestLanes:
    @pytest.mark.parametrize(
        ("rows", "lanes", "window"), [(1, 4, 1), (3, 12, 5), (150, 6, 2), (1201, 3, 7), (900, 4, 8)]
    )
    def test_each_part_of_a_batch_keeps_to_its_own_blocks(self, rows, lanes, window):
        source, block_of = uneven(rows)
        loader = jb.Loader(source, 12, buckets=1, order=jb.BlockShuffle(None, window, lanes))
        steps = len(loader)
        assert steps == -(-rows // 12)
        for epoch in range(2):
            found = planned(loader, range(epoch * steps, (epoch + 1) * steps))
            assert sorted(found[found >= 0]) == list(range(rows))
            assert found[:-1].min(initial=0) >= 0
            for hosts in (n for n in range(1, lanes + 1) if lanes % n == 0):
                room = (-(-window // lanes) + 1) * (lanes // hosts) * 2
                assert fetches(found, block_of, hosts, room) <= block_of[-1] + lanes
        row = rows // 2
        assert (
            loader.steps_of(row, max(200, 2 * steps))[1] == steps + np.argwhere(found == row)[0, 0]
        )
        assert loader[steps].index.tolist() == found[0].tolist()

    @pytest.mark.parametrize("mixed", [None, "no weights", [1, 2]])
    @pytest.mark.parametrize(
        "options",
        [{"buckets": 1}, {"buckets": 4}, {"buckets": 4, "drop_last": True}, {"pack": 128}],
    )
    def test_hosts_share_the_blocks_with_buckets_packing_and_mixtures(self, options, mixed):
        (one, first), (other, second) = uneven(20_003), uneven(10_001, 1)
        source, block_of = one, first
        if mixed:
            source = jb.mix([one, other], None if mixed == "no weights" else mixed)
            block_of = np.concatenate([first, np.resize(first[-1] + 1 + second, len(source))])

        def epoch(lanes):
            loader = jb.Loader(source, 128, order=jb.BlockShuffle(None, 32, lanes), **options)
            return planned(loader, range(len(loader), 2 * len(loader)))

        rows = epoch(4)
        if mixed is None or (mixed == "no weights" and "drop_last" not in options):
            kept = len(source) - len(source) % 128 * ("drop_last" in options)
            assert len(set(rows[rows >= 0].tolist())) == (rows >= 0).sum() == kept
        needed = (rows >= 0).sum() / 100
        assert fetches(rows, block_of, 4, 40) < 1.3 * needed
        assert fetches(epoch(1), block_of, 4, 80) > 3 * needed

    def test_buckets_pad_little_more_than_without_lanes(self):
        source, cells = uneven(20_003)[0], []
        for lanes in (1, 4):
            loader = jb.Loader(source, 128, order=jb.BlockShuffle(None, 32, lanes), buckets=4)
            plan = loader._timeline.plans(0, len(loader), np.arange)
            widths = np.array([shape.widths[0] for steps in plan for shape in steps.shapes])
            rows = planned(loader, range(len(loader)))
            assert (np.where(rows < 0, 0, source.lengths[rows]).max(axis=1) <= widths).all()
            cells.append(widths.sum())
        assert cells[1] < 1.06 * cells[0]

    def test_a_run_resumes_and_rebatches_with_the_same_lanes_only(self):
        def make(size=8, lanes=4):
            return jb.Loader(Counting(403), size, order=jb.BlockShuffle(10, 4, lanes))

        loader, resumed, wider = make(), make(), make(20)
        seen = rows_of(loader.stream(0, 13))
        state = json.loads(json.dumps(loader.state_dict()))
        resumed.load_state_dict(state)
        assert rows_of(resumed) == rows_of(loader.stream(13, len(loader)))
        wider.load_state_dict(state, rebatch=True)
        rest = np.stack([batch.index for batch in wider])
        assert sorted(seen + rest[rest >= 0].tolist()) == list(range(403))
        lanes = np.split(planned(loader, range(51)), 4, axis=1)
        for before, after in zip(lanes, np.split(rest, 4, axis=1), strict=True):
            assert set(after.ravel()) <= {-1, *before.ravel()}
        for lanes in (1, 2):
            with pytest.raises(ValueError, match=r"order was 'windows of .* in 4 lanes'"):
                make(lanes=lanes).load_state_dict(state)

    def test_a_plain_run_becomes_a_mixture(self):
        order = jb.BlockShuffle(10, 4, lanes=4)
        plain = jb.Loader(Counting(403), 8, order=order)
        seen = rows_of(plain.stream(0, 13))
        mixed = jb.Loader(jb.mix([Counting(403), Counting(90)]), 8, order=order)
        mixed.load_state_dict(plain.state_dict(), remix=True)
        assert (planned(mixed, range(13)) == planned(plain, range(13))).all()
        later = [row for row in planned(mixed, range(13, 55)).ravel() if 0 <= row < 403]
        assert len(set(seen + later)) == len(seen + later) > 370
        other = jb.Loader(mixed.source, 8, order=jb.BlockShuffle(10, 4))
        with pytest.raises(ValueError, match="Give the source, the order"):
            other.load_state_dict(plain.state_dict(), remix=True)
        with pytest.raises(ValueError, match=r"order was .*lanes=4"):
            other.load_state_dict(mixed.state_dict(), remix=True)

    @pytest.mark.parametrize("mixed", [False, True])
    @pytest.mark.parametrize(
        ("lanes", "size", "message"),
        [
            (0, 8, "lanes must be"),
            (2.5, 8, "lanes must be"),
            (3, 8, "must divide the batch's 8 rows"),
            (2, jb.Budget(256, multiple_of=2), "needs batches of one size"),
        ],
    )
    def test_what_lanes_cannot_share_is_refused(self, lanes, size, message, mixed):
        source = jb.mix([uneven(300)[0]]) if mixed else uneven(300)[0]
        with pytest.raises((TypeError, ValueError), match=message):
            jb.Loader(source, size, order=jb.BlockShuffle(lanes=lanes))

    def test_resident_refuses_a_mixture_in_lanes(self):
        loader = jb.Loader(jb.mix([Counting(9)]), 4, order=jb.BlockShuffle(lanes=2))
        with pytest.raises(ValueError, match="cannot follow a BlockShuffle"):
            loader.resident()
