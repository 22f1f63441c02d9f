import itertools

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.plan.least_padding import best_widths, choose_widths
from tests.helpers import numbered


def cells(lengths, widths):
    return sum(min(width for width in widths if width >= length) for length in lengths)


@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_no_other_widths_leave_less_padding(count, multiple):
    rng = np.random.default_rng(count)
    for _ in range(40):
        top = 11 * multiple
        lengths = rng.choice(rng.integers(top + 1, size=9), rng.integers(1, 30)).tolist()
        widths = [w for (w,) in best_widths([np.array(lengths)], count, multiple, (1000,))]
        options = itertools.combinations(range(multiple, top + 1, multiple), count)
        best = min(cells(lengths, option) for option in options if option[-1] >= max(lengths))
        assert cells(lengths, widths) == best
        assert len(widths) <= count
        assert all(width % multiple == 0 for width in widths)


def test_many_lengths_match_the_plain_quadratic_recurrence():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.7, 3000).astype(int)
    values = np.unique(lengths)
    rows = np.array([(lengths <= value).sum() for value in values])
    best = values * rows
    for _ in range(7):
        best = [
            min([best[j], *(best[:j] + value * (rows[j] - rows[:j]))])
            for j, value in enumerate(values)
        ]
        best = np.array(best)
    assert cells(lengths.tolist(), choose_widths(lengths, 8)) == best[-1]


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({}, (3, 4, 9, 30)),
        ({"buckets": np.array([32, 8, 8])}, (8, 32)),
        ({"buckets": 2, "multiple_of": 8}, (8, 32)),
        ({"buckets": 2, "max_width": 13, "multiple_of": 4, "too_long": "crop"}, (4, 12)),
    ],
)
def test_the_loaders_widths(options, widths):
    assert jb.Loader(numbered([3, 4, 4, 9, 30]), 2, **options).widths == widths


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": 0}, "buckets must be from 1 to 256"),
        ({"buckets": 2.5}, "buckets must be an integer"),
        ({"buckets": None}, "buckets must be an integer"),
        ({"buckets": []}, "1 to 256 widths"),
        ({"buckets": [0, 40]}, "A width in buckets"),
        ({"buckets": [30, 40], "multiple_of": 8}, "30, which is no multiple of 8"),
        ({"max_width": 4, "multiple_of": 8}, "max_width must be from 8"),
        ({"too_long": "skip"}, "Unknown too_long"),
        ({"buckets": [8]}, "Row 4 has length 30, which exceeds the width 8, and so do 1 other"),
        ({"max_width": 29}, "exceeds the width 29"),
        ({"pack": 29}, "exceeds the width 29"),
        ({"pack": 32, "buckets": 4}, "leave out buckets"),
        ({"pack": 32, "order": jb.Balanced()}, "cannot take a Balanced"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Loader(numbered([3, 4, 4, 9, 30]), 2, **options)


@pytest.mark.parametrize("options", [{"buckets": [8]}, {"pack": 8}, {"too_long": "crop"}])
def test_a_fixed_size_source_refuses_them(options):
    assert jb.Loader({"x": [1]}, 2).widths == ()
    with pytest.raises(ValueError, match="is for variable-length sources"):
        jb.Loader({"x": [1]}, 2, **options)
