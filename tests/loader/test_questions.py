"""What a loader says of its plan: `rows`, `steps_of` and `drawn`."""

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered

LENGTHS = np.arange(40) * 7 % 11 + 1
PARTS = [numbered(LENGTHS), numbered(LENGTHS[:9])]
LOADERS = {
    "shuffle": lambda: jb.Loader(Counting(41), 4),
    "drop_last": lambda: jb.Loader(Counting(41), 4, drop_last=True),
    "sequential": lambda: jb.Loader(Counting(41), 4, order="sequential"),
    "blocks": lambda: jb.Loader(Counting(41), 4, order=jb.BlockShuffle(3, 4)),
    "weighted": lambda: jb.Loader(Counting(41), 4, order=jb.Weighted(np.arange(41))),
    "buckets": lambda: jb.Loader(PARTS[0], jb.Budget(24, multiple_of=2), buckets=2),
    "dropped": lambda: jb.Loader(PARTS[0], 4, buckets=[8], too_long="drop"),
    "packed": lambda: jb.Loader(PARTS[0], 2, pack=13),
    "mixture": lambda: jb.Loader(jb.mix(PARTS, [2, 1]), 4, buckets=2),
    "packed mixture": lambda: jb.Loader(jb.mix(PARTS, {0: [2, 1], 7: [0, 1]}), 2, pack=13),
    "balanced mixture": lambda: jb.Loader(jb.mix(PARTS), 4, buckets=1, order=jb.Balanced("source")),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_answers_are_those_of_the_batches(name, monkeypatch):
    monkeypatch.setattr("jaxbatch.plan.timeline._FIRST_PLAN_SLOTS", 8)  # or it would only scan
    loader = LOADERS[name]()
    batches = list(loader.stream(0, 25))
    indexes = [np.asarray(batch.index) for batch in batches]
    for step, index in enumerate(indexes):
        np.testing.assert_array_equal(loader.rows(step), index, strict=True)
    for row in range(0, len(loader.source), 3):
        assert loader.steps_of(row, 25) == [s for s, index in enumerate(indexes) if row in index]
    for step in (0, 5, 24) if "mixture" in name else ():
        given = [s for b in batches[:step] for s in np.asarray(b["source"])[b.index >= 0]]
        assert loader.drawn(step) == (given.count(0), given.count(1))


@pytest.mark.parametrize("order", ["shuffle", jb.BlockShuffle(2**16)])
def test_a_long_run_is_questioned_without_a_read(order):
    loader = jb.Loader(source := Counting(2 * 10**9), 1000, order=order)
    source.reads.clear()
    steps = loader.steps_of(123_456_789, 10**7)
    assert [step // len(loader) for step in steps] == [0, 1, 2, 3, 4]
    assert all(123_456_789 in loader.rows(step) for step in steps)
    assert not source.reads


def test_bad_questions():
    loader = jb.Loader(Counting(9), 4)
    with pytest.raises(ValueError, match="row must be from 0 to 8"):
        loader.steps_of(-1, 5)
    with pytest.raises(ValueError, match="step must be from 0"):
        loader.rows(-1)
    with pytest.raises(TypeError, match="drawn is for a mixture"):
        loader.drawn(1)
    loader.step, other = 2, jb.Loader(Counting(9), 2)
    other.load_state_dict(loader.state_dict(), rebatch=True)
    assert other.rows(2).tolist() == loader.rows(2)[:2].tolist()
    for question in lambda: other.rows(1), lambda: other.steps_of(0, 5):
        with pytest.raises(ValueError, match="changed its batch size at step 2"):
            question()
