import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, plain, rows_of, write_files

LABELS = np.random.default_rng(0).permutation([0] * 100 + [1] * 17 + [2] * 3)


@pytest.fixture
def blocks(tmp_path):
    files = {"a.jpg": b"x" * 50, "b.jpg": b"x" * 8, "c.txt": b"x" * 2}
    return jb.FileBlocks(write_files(tmp_path, files), block_size=1)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, [40, 40, 40]),
        ([1, 2, 5], [15, 30, 75]),
        ({0: 2}, [60, 30, 30]),
        ({1: 0}, [60, 0, 60]),
    ],
)
def test_an_epoch_has_each_share_spread_evenly_over_its_rows(weights, expected):
    loader = jb.Loader({"label": LABELS}, 16, order=jb.Balanced("label", weights))
    assert len(loader) == 8
    for _ in range(3):
        rows = rows_of(loader)
        assert np.bincount(LABELS[rows]).tolist() == expected
        visits = np.bincount(rows, minlength=120)
        assert all(np.ptp(visits[label == LABELS]) <= 1 for label in range(3))


def test_classes_are_mixed_and_every_row_gets_its_turn():
    loader = jb.Loader({"label": LABELS}, 40, order=jb.Balanced())
    batches = list(loader.stream(0, 90))
    assert all(set(batch["label"].tolist()) == {0, 1, 2} for batch in batches)
    assert set(rows_of(batches)) == set(range(120))


def test_shares_below_one_draw_an_epoch_hold_in_the_long_run():
    loader = jb.Loader({"y": [0, 0, 0, 1]}, 4, order=jb.Balanced("y", [19, 1]), prefetch=0)
    rare = rows_of(loader.stream(0, 500)).count(3)
    assert 70 < rare < 130  # 100 expected, with a deviation of 9


def test_pure_whatever_the_batch_size_or_kind_of_source():
    order = jb.Balanced("label")
    loader = jb.Loader({"label": LABELS}, 16, order=order)
    other = jb.Loader(jb.Records(LABELS, fields=["label"]), 7, order=order)
    assert rows_of(loader) == rows_of(other) == rows_of(loader[step] for step in range(8))
    assert rows_of(loader) != rows_of(loader)


def test_repeats_of_a_row_get_their_own_keys():
    _, rows, keys = plain(jb.Loader({"label": LABELS}, 120, order=jb.Balanced())[0])
    assert len(set(rows)) < len(set(map(tuple, keys))) == 120


def test_by_file_and_by_class_name(blocks):
    rows = rows_of(jb.Loader(blocks, 8, order=jb.Balanced("file")))
    paths = [blocks.locate(row)[0] for row in rows]
    assert [paths.count(path) for path in blocks.files] == [20, 20, 20]
    batch = jb.Loader(blocks, 60, order=jb.Balanced("label", {"txt": 3}))[0]
    assert np.bincount(batch["label"]).tolist() == [15, 45]


def test_classes_that_are_numbers_are_weighted_by_name(blocks):
    source = jb.FileBlocks(blocks.files, block_size=1, label=lambda path: "_abc".index(path.stem))
    batch = jb.Loader(source, 60, order=jb.Balanced("label", {1: 4}))[0]
    assert np.bincount(batch["label"]).tolist() == [40, 10, 10]
    with pytest.raises(ValueError, match=r"names 0.*Use 1, 2, 3"):
        jb.Loader(source, 60, order=jb.Balanced("label", {0: 4}))


def test_a_source_with_runs_is_not_scanned():
    source = Counting(2 * 10**9)
    source.runs = lambda key: ([7, 8, 7], [10**9, 5, 10**9 - 5])
    rows = np.array(rows_of([jb.Loader(source, 1000, order=jb.Balanced("group"))[10**9]]))
    assert 430 < ((rows >= 10**9) & (rows < 10**9 + 5)).sum() < 570
    assert sum(source.reads) < 1010
    source.runs = lambda key: ([7], [5])
    with pytest.raises(ValueError, match="sum of 2,000,000,000"):
        jb.Loader(source, 4, order=jb.Balanced("group"))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (jb.Balanced("kind"), "no field 'kind'.*'block', 'label'"),
        (jb.Balanced("label", {"png": 1}), "'png'.*Use 'jpg', 'txt'"),
        (jb.Balanced("label", [1]), "from 0 to 1. Give one weight for each"),
        (jb.Balanced("label", [1, 1, 1]), "Give one weight for each"),
        (jb.Balanced("label", [1, -1]), "not negative"),
        (jb.Balanced("label", [0, 0]), "above 0"),
        (jb.Balanced("label", [1, np.nan]), "finite"),
    ],
)
def test_bad_orders(blocks, order, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(blocks, 4, order=order)
