"""Changes of plan: another batch size, and a step that is set."""

import json

import numpy as np
import pytest
from tqdm import tqdm

import jaxbatch as jb
from tests.helpers import DATA, Counting, numbered, plain, rows_of

LENGTHS = np.arange(50) * 7 % 11 + 1


def resumed(loader, batch_size, **options):
    other = jb.Loader(loader.source, batch_size, **options)
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())), rebatch=True)
    return other


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 1},
        {"buckets": 3, "order": "sequential"},
        {"buckets": 1, "order": jb.Balanced()},
        {"buckets": 1, "order": jb.BlockShuffle(4, 3)},
        {"pack": 12},
    ],
)
def test_a_ramp_of_batch_sizes_sees_the_rows_that_one_size_would(options):
    whole, loader = (jb.Loader(numbered(LENGTHS), size, **options) for size in (64, 3))
    seen = rows_of(loader.stream(stop=2))
    for size, steps in (5, 3), (5, 1), (16, 2), (7, 9):
        loader = resumed(loader, size, **options)
        seen += rows_of(loader.stream(stop=loader.step + steps))
    epoch = loader.epoch
    seen += rows_of(resumed(loader, 9, **options))
    assert loader.step == 17
    assert seen == rows_of(whole.stream(0, len(seen) // 50))
    assert len(seen) // 50 in (epoch, epoch + 1)


def test_a_rebatched_run_resumes_like_any_other():
    first = jb.Loader(Counting(50), 4)
    list(first.stream(stop=3))
    loader, other = resumed(first, 7), jb.Loader(first.source, 7)
    batches = [plain(batch) for batch in loader]
    assert (len(batches), len(loader), loader.step, loader.epoch) == (6, 8, 9, 1)
    other.load_state_dict(loader.state_dict())
    assert [plain(other[step]) for step in range(3, 9)] == batches
    assert rows_of(other) == rows_of(jb.Loader(first.source, 50).stream(1, 2))


def test_with_drop_last_too_few_unseen_rows_end_the_epoch():
    first = jb.Loader(Counting(20), 4, drop_last=True)
    list(first.stream(stop=4))
    loader = resumed(first, 8, drop_last=True)
    assert (loader.epoch, len(rows_of(loader)), loader.step) == (1, 16, 6)


def test_a_version_1_state_can_be_rebatched():
    recorded = json.loads((DATA / "state_v1.json").read_text())["records"]
    loader = jb.Loader(jb.Records([{"x": i} for i in range(40)]), 5, seed=1)
    loader.load_state_dict(recorded["state"], rebatch=True)
    rows = [row for _, index, _ in recorded["batches"] for row in index]
    assert rows_of(loader.stream(stop=loader.step + 4))[:12] == rows


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (4, 8, {"buckets": 3}),
        (jb.Budget(100), jb.Budget(200), {"buckets": 3}),
        (4, 6, {"buckets": 1, "order": jb.Balanced(per_class=2)}),
    ],
)
def test_buckets_allow_it_only_between_epochs(old, new, options):
    loader = jb.Loader(numbered(LENGTHS), old, **options)
    list(loader.stream(stop=1))
    with pytest.raises(ValueError, match=r"middle of epoch 0.*Finish this epoch at the old size"):
        resumed(loader, new, **options)
    list(loader.stream(stop=len(loader)))
    other, fresh = resumed(loader, new, **options), jb.Loader(loader.source, new, **options)
    assert (other.step, other.epoch) == (len(loader), 1)
    assert rows_of(other) == rows_of(fresh.stream(len(fresh), 2 * len(fresh)))


def test_only_the_batch_size_may_differ_and_only_on_request():
    state = jb.Loader(Counting(50), 4).state_dict()
    with pytest.raises(ValueError, match=r"batch_size was 4 and is now 5.*rebatch=True"):
        jb.Loader(Counting(50), 5).load_state_dict(state)
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        jb.Loader(Counting(50), 5, seed=1).load_state_dict(state, rebatch=True)


def test_setting_the_step_moves_running_and_later_loops():
    loader, steps = jb.Loader(Counting(40), 4, transform=lambda batch: batch.step), []
    for _ in range(2):
        for step in loader:
            steps.append(int(step))
            if step in (1, 7):
                loader.step += 4
    assert steps == [0, 1, 6, 7, *range(12, 20)]
    stream = loader.stream()
    loader.step = 3
    assert next(stream) == 3
    loader.step = 8
    assert (loader.epoch, [int(step) for step in loader]) == (0, [8, 9])
    with pytest.raises(ValueError, match="step must be from 0"):
        loader.step = -1


def test_a_bounded_stream_has_a_length():
    loader = jb.Loader(Counting(40), 4)
    assert [tqdm(loader.stream(3, stop), disable=True).total for stop in (25, None)] == [22, None]
