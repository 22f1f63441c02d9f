import fractions

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.compat import util

Y = np.random.default_rng(0).normal(size=(6, 5, 2, 3)).astype(np.float32)
MEAN, STD = np.arange(5.0), np.array([0, 0.5, 1, 2, 3])
EXPECTED = Y * STD[:, None, None] + MEAN[:, None, None]


@pytest.fixture(params=["numpy", "torch"])
def tensor(request):
    if request.param == "numpy":
        return np.array
    torch = pytest.importorskip("torch")
    return lambda values: torch.tensor(values, requires_grad=True)


def test_every_channel_is_unnormalised_and_the_input_left_alone(tensor):
    y, inverse = tensor(Y), util.NormalizeInverse(tensor(MEAN), list(tensor(STD)))
    for found in (inverse(y), util.unnormalize(y, tensor(MEAN), tensor(STD))):
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, EXPECTED.astype(np.float32), atol=1e-6, strict=True)
    np.testing.assert_allclose(inverse(y[0]), EXPECTED[0], atol=1e-6)
    assert y.tolist() == Y.tolist()


def test_the_inverse_keeps_the_legacy_epsilon_and_broadcasting():
    np.testing.assert_allclose(util.NormalizeInverse((0,), (1e-7,))(Y), Y * 2e-7, rtol=1e-6)


def test_bytes_and_large_means_give_the_legacy_results():
    y = np.full((1, 1, 1, 1), 128, np.uint8)
    assert util.unnormalize(y, [0.5], [0.25]).item() == 32.5
    assert util.NormalizeInverse([1.7e9], [1.0])(y).item() == 1.7e9 + 128


def test_statistics_are_of_the_whole_data_set(tensor):
    x = np.sort(Y, axis=0)
    mean, std = util.data_mean_std((tensor(part), None) for part in (x[:1], x[1:2], x[2:]))
    np.testing.assert_allclose(mean, x.mean((0, 2, 3)), atol=1e-6, strict=True)
    np.testing.assert_allclose(std, x.std((0, 2, 3), ddof=1), rtol=1e-6, strict=True)


def test_pickles_hold_any_object(tmp_path):
    util.save_pickle(data_object=fractions.Fraction(1, 3), filename=str(tmp_path / "a"))
    assert util.load_pickle(filename=tmp_path / "a") == fractions.Fraction(1, 3)


def test_only_a_file_that_cannot_be_opened_gives_none(tmp_path, capsys):
    assert util.load_pickle(tmp_path / "a") is None
    assert f"Cannot open {tmp_path / 'a'}" in capsys.readouterr().out
    (tmp_path / "a").touch()
    with pytest.raises(jb.DataError, match="truncated"):
        util.load_pickle(tmp_path / "a")


def test_disp_to_term(capsys):
    util.disp_to_term("50%")
    assert capsys.readouterr().out == "50%\r"
