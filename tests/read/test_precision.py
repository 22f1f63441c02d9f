import jax
import numpy as np
import pytest

import jaxbatch as jb

RNG = np.random.default_rng(0)
TIMES = 1.7e9 + np.arange(100)


@pytest.mark.parametrize(
    "source",
    [
        {"t": TIMES},
        {"t": RNG.permutation(TIMES)},
        {"t": RNG.permutation(1.7e9 + np.arange(100_000))},
        {"t": 1.7e9 + 60.0 * np.arange(10**6)},
        {"t": 1.7e18 + 1e6 * np.arange(100)},
        {"t": 2460000.5 + np.arange(500) / 24},
        {"t": np.column_stack([RNG.random((100, 9)), TIMES])},
        {"t": 1e8 * np.arange(1, 50)[:, None] + np.arange(20.0)},
        jb.Records([{"t": time} for time in TIMES]),
        jb.Sequences(
            {"t": [np.column_stack([TIMES[:n], TIMES[:n] * 0]) for n in (3, 50, 9)]}, axis=0
        ),
    ],
)
def test_values_that_float32_would_merge_are_refused(source):
    with pytest.raises(
        jb.DataError, match=r"'t' holds float64.*Subtract an offset.*jax_enable_x64"
    ):
        jb.Loader(source, 4, on_error="mask")


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(0, 1e12, (5000, 3)),
        RNG.uniform(1e9, 2e9, (2, 10**5)),
        RNG.normal(101_325, 100, 10**6),
        np.linspace(0, 1, 10**6),
        1 / (1 + np.exp(-np.arange(100.0))),
        1e9 * (np.arange(1, 100) * 0.1) / (np.arange(1, 100) / 10),  # one value, and noise
        np.repeat([1.7e9, 1.8e9, np.nan, np.inf], 25),
        1.7e9 + 86_400.0 * np.arange(1000),
    ],
)
def test_ordinary_float64_loads(values):
    batch = jb.Loader({"x": values}, 2, order="sequential")[0]
    np.testing.assert_array_equal(batch["x"], values[:2].astype(np.float32))


def test_each_remedy_works():
    assert len(set(jb.Loader({"t": TIMES - TIMES.min()}, 100)[0]["t"].tolist())) == 100
    assert len(set(jb.Loader({"t": TIMES.astype(np.float32)}, 100)[0]["t"].tolist())) == 2
    with jax.enable_x64(True):
        assert sorted(jb.Loader({"t": TIMES}, 100)[0]["t"].tolist()) == TIMES.tolist()
