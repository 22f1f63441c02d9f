import jax
import numpy as np
import pytest

import jaxbatch as jb

KEYS = jax.random.split(jax.random.key(0), 300)
FEATURES = np.random.default_rng(0).normal(-9, 4, (300, 60, 10)).astype(np.float32)
FRAMES = np.tile([60, 20, 0], 100)


def test_it_hides_one_stretch_of_each_axis_within_the_limits():
    options = {"freq_masks": 1, "freq_width": 4, "time_masks": 1, "time_width": 9}
    found = np.asarray(jb.spec_augment(KEYS, FEATURES, FRAMES, **options))
    times, bands = {60: set(), 20: set()}, set()
    for row, given, count in zip(found, FEATURES, FRAMES, strict=True):
        np.testing.assert_array_equal(row[count:], given[count:])
        if count:
            hidden = (row != given)[:count]
            in_time, in_bands = hidden.all(axis=1), hidden.all(axis=0)
            np.testing.assert_array_equal(hidden, in_time[:, None] | in_bands[None])
            np.testing.assert_allclose(row[:count][hidden], given[:count].mean(), atol=0.01)
            for marks, widths in (in_time, times[count]), (in_bands, bands):
                assert (np.diff(np.flatnonzero(marks)) == 1).all()
                widths.add(marks.sum())
    assert (times, bands) == ({60: set(range(10)), 20: set(range(5))}, set(range(5)))


def test_a_row_depends_on_neither_its_padding_nor_its_batch():
    padded = np.where(np.arange(60)[None, :, None] < FRAMES[:, None, None], FEATURES, np.nan)
    alone = jb.spec_augment(KEYS[1::3], FEATURES[1::3, :20])
    np.testing.assert_array_equal(jb.spec_augment(KEYS, padded, FRAMES)[1::3, :20], alone)


def test_it_keeps_the_type_and_takes_a_fill():
    found = jb.spec_augment(KEYS, np.ones((300, 9, 9), np.float16), fill=-2)
    assert (found.dtype, np.unique(found).tolist()) == (np.float16, [-2, 1])


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"frames has shape \(300, 60\)"):
        jb.spec_augment(KEYS, FEATURES, np.zeros((300, 60), int))
    with pytest.raises(TypeError, match="must be floats"):
        jb.spec_augment(KEYS, FEATURES.astype(int))
