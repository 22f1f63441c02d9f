import numpy as np
import pytest

from jaxbatch.sources.core.lengths import Tiled, tally


@pytest.mark.parametrize("seed", range(10))
def test_it_acts_as_the_whole_array(seed):
    rng = np.random.default_rng(seed)
    pieces = [(rng.integers(9, size=rng.integers(6)), int(rng.integers(4))) for _ in range(5)]
    pieces.insert(0, (np.array([4, 2]), 1))
    tiled, whole = Tiled.of(pieces), np.concatenate([np.tile(*piece) for piece in pieces])
    rows = rng.integers(len(whole), size=20)
    for use in [
        np.asarray,
        len,
        lambda a: [a[rows], a[rows]],
        lambda a: a[1 : len(a) - 1],
        lambda a: [a.min(), a.max(), a.sum(), a.mean(), a.argmax(), a[1]],
        lambda a: [(a > 7).any(), (a < 8).all(), ((a > 6) | (a < 1)).argmax()],
        lambda a: a[~(a > 4)],
        lambda a: a[a > 3][np.arange((a > 3).sum())],
        lambda a: a + whole,
        tally,
    ]:
        assert np.array_equal(use(tiled), use(whole))
