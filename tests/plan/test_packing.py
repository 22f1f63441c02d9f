import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.permutation import Use, make_key
from jaxbatch.plan.packing import Packing
from tests.helpers import numbered, plain, rows_of

LENGTHS = np.random.default_rng(0).integers(1, 20, 150)


def slow_best_fit(lengths, width):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fits = [at for at, room in enumerate(rooms) if room >= length]
        if fits:
            rooms[min(fits, key=rooms.__getitem__)] -= length
        else:
            rooms.append(width - length)
    return rooms


def check_rows(batch, lengths):
    """Builds each packed row again from the sequences that `index` names."""
    width = batch["x"].shape[1]
    for slot, rows in enumerate(batch.index.tolist()):
        used = [(k, row, t) for k, row in enumerate(rows) if row >= 0 for t in range(lengths[row])]
        padding = [0] * (width - len(used))
        got = {name: np.asarray(array)[slot].tolist() for name, array in batch.items()}
        assert got == {
            "x": [1000 * row + t + 1 for _, row, t in used] + padding,
            "segment_ids": [k + 1 for k, _, _ in used] + padding,
            "position_ids": [t for _, _, t in used] + padding,
            "length": [lengths[row] if row >= 0 else 0 for row in rows],
            "label": [max(row, 0) % 3 for row in rows],
        }
        assert np.asarray(batch.mask)[slot].tolist() == [True] * len(used) + padding
        assert np.asarray(batch.valid)[slot] == (max(rows) >= 0)


@pytest.mark.parametrize("order", ["shuffle", "sequential"])
def test_every_sequence_comes_once_and_can_be_traced(order):
    lengths = [*LENGTHS, 0, 32]
    loader = jb.Loader(numbered(lengths), 8, pack=32, order=order)
    for _ in range(2):
        batches = list(loader)
        assert sorted(rows_of(batches)) == list(range(len(lengths)))
        for batch in batches:
            check_rows(batch, lengths)


def test_rows_are_as_full_as_a_plain_best_fit_makes_them():
    rng = np.random.default_rng(0)
    for _ in range(60):
        width = int(rng.integers(1, 40))
        lengths = rng.choice(rng.integers(1, width + 1, 6), rng.integers(1, 80))
        packing = Packing(lengths, width)
        rows = packing.sequences(np.arange(packing.size), make_key(0, Use.POOLS))
        rooms = width - np.where(rows >= 0, lengths[rows], 0).sum(axis=1)
        assert sorted(rooms) == sorted(slow_best_fit(lengths, width))


@pytest.mark.parametrize("most", [1, 3, 32])
def test_max_segments_fixes_the_shape(most):
    batches = list(jb.Loader(numbered(LENGTHS), 16, pack=32, max_segments=most))
    assert sorted(rows_of(batches)) == list(range(len(LENGTHS)))
    for batch in batches:
        assert batch.index.shape == (16, most)
        check_rows(batch, LENGTHS)


def test_steps_are_pure_and_companions_change():
    loader = jb.Loader(numbered(LENGTHS), 8, pack=32)
    first, second = list(loader), list(loader)
    assert [plain(b) for b in first + second] == [plain(loader[s]) for s in range(2 * len(loader))]
    groups = [{frozenset(r) for b in epoch for r in b.index.tolist()} for epoch in (first, second)]
    assert len(groups[0] & groups[1]) < len(groups[0]) / 4


def test_a_bad_sequence_leaves_its_companions():
    class Flaky(jb.Sequences):
        def read(self, rows):
            if bad & set(rows.tolist()):
                raise OSError("gone")
            return super().read(rows)

    clean, bad = numbered(LENGTHS), {3, 4, 77}
    columns = {name: list(values) for name, values in clean.read(np.arange(150)).items()}
    loader = jb.Loader(Flaky(columns), 8, pack=32, on_error="mask")
    with pytest.warns(UserWarning, match="Masked row"):
        batches = list(loader)
    for batch, whole in zip(batches, jb.Loader(clean, 8, pack=32), strict=True):
        expected = np.where(np.isin(whole.index, list(bad)), -1, whole.index)
        np.testing.assert_array_equal(batch.index, expected)
        check_rows(batch, LENGTHS)
    assert {error.row for error in loader.errors} == bad


def test_a_long_sequence_can_be_cropped_to_a_whole_row():
    batch = jb.Loader(numbered([9, 2, 2]), 2, pack=4, too_long="crop", order="sequential")[0]
    at = batch["start"].tolist()[0][0]
    assert batch["x"].tolist() == [[at + 1, at + 2, at + 3, at + 4], [1001, 1002, 2001, 2002]]


def test_a_field_that_packing_would_replace_is_refused():
    with pytest.raises(ValueError, match="has a field 'position_ids'"):
        jb.Loader(jb.Sequences({"position_ids": [[1], [2]]}), 2, pack=4)
