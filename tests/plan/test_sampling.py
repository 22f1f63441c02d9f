import numpy as np
import pandas as pd
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, plain, rows_of

LABELS = np.repeat(np.arange(7), [1, 3, 4, 8, 9, 20, 30])


@pytest.mark.parametrize("source", [Counting(60), numbered(np.arange(60) % 9)])
def test_each_row_gets_its_weights_share_of_every_epoch(source):
    weights = np.random.default_rng(0).exponential(size=60) * (np.arange(60) % 7 > 0)
    loader, shares = jb.Loader(source, 32, order=jb.Weighted(weights)), weights / weights.mean()
    counts = np.array([np.bincount(rows_of(loader), minlength=60) for _ in range(50)])
    assert np.abs(counts - shares).max() < 1
    assert np.abs(counts.mean(axis=0) - shares).max() < 0.25
    assert not counts[:, ::7].any()


@pytest.mark.parametrize(
    "source",
    [{"label": LABELS}, jb.Sequences({"x": [[1] * n for n in range(75)], "label": LABELS})],
)
def test_per_class_fills_each_batch_with_several_rows_of_different_classes(source):
    loader = jb.Loader(source, 12, order=jb.Balanced("label", per_class=4))
    batches = list(loader.stream(0, 70))
    for batch in batches:
        labels, rows = np.reshape(batch["label"], (3, 4)), np.reshape(batch.index, (3, 4))
        assert (labels == labels[:, :1]).all()
        assert len(set(labels[:, 0].tolist())) == 3
        for label, own in zip(labels[:, 0], rows.tolist(), strict=True):
            assert len(set(own)) == min(4, (label == LABELS).sum())
        assert len({tuple(key) for key in plain(batch)[2]}) == 12
    counts = np.bincount(LABELS[rows_of(loader.stream(0, 700))]) // 4
    assert (len(loader), np.abs(counts - 300).max() < 30) == (7, True)
    assert set(rows_of(batches)) >= set(range(25))
    assert plain(loader[41]) == plain(batches[41])


def test_weights_by_text_and_from_a_series():
    data = {"x": np.arange(12), "voice": ["low"] * 10 + ["high"] * 2, "label": [1] * 9 + [0] * 3}
    rows = rows_of(jb.Loader(data, 12, order=jb.Balanced("voice", {"high": 2})))
    assert sum(row >= 10 for row in rows) == 8
    rows = rows_of(
        jb.Loader(data, 12, order=jb.Balanced("label", pd.Series(data["label"]).value_counts()))
    )
    assert sorted(rows) == list(range(12))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (jb.Balanced("label", np.ones(75)), r"shape \(75,\).*from 0 to 6.*jb.Weighted"),
        (jb.Weighted(np.ones(7)), r"each of the 75 rows.*\(7,\).*jb.Balanced"),
        (jb.Weighted(-np.ones(75)), "not negative"),
        (jb.Balanced(per_class=5), "multiple of per_class=5, but it is 16"),
        (jb.Balanced(per_class=2), "needs 8 values of 'label', and the source has 7"),
        (jb.Balanced(weights={0: 2}, per_class=4), "leave out weights"),
    ],
)
def test_bad_orders(order, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader({"label": LABELS}, 16, order=order)
