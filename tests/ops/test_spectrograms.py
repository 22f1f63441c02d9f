import functools
import os

import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb
from tests.helpers import run_python
from tests.ops.record_log_mel import CASES, PATH

log_mel = jaxtyped(typechecker=beartype.beartype)(jb.log_mel)
with np.load(PATH) as file:
    LIBROSA = dict(file)
AUDIO = LIBROSA["audio"]


@pytest.mark.parametrize("name", CASES)
def test_matches_librosa(name):
    features, count = jb.log_mel(AUDIO, **CASES[name])
    assert count == len(LIBROSA[name])
    np.testing.assert_allclose(features, np.log(LIBROSA[name]), atol=1e-3)


@pytest.mark.parametrize("x64", [False, True])
def test_a_row_does_not_depend_on_its_padding(x64):
    lengths = np.array([1500, 800, 0])
    padded = np.where(np.arange(2000)[None] < lengths[:, None], np.resize(AUDIO, 2000), np.nan)
    function = functools.partial(log_mel, rate=16_000)
    with jax.enable_x64(x64):
        features, counts = jax.jit(jax.vmap(function))(padded, lengths)
    assert (counts.tolist(), features.dtype) == ([10, 6, 0], jnp.float32)
    for row in range(2):
        alone = function(AUDIO[: lengths[row]])[0]
        np.testing.assert_allclose(features[row, : len(alone)], alone, atol=1e-4)
    padding = features[np.arange(13)[None] >= np.array(counts)[:, None]]
    np.testing.assert_array_equal(np.unique(padding), np.unique(function(np.zeros(800))[0]))


def test_silence_has_a_value_and_a_gradient():
    def total(audio):
        return log_mel(audio, rate=16_000)[0].mean()

    value, gradient = jax.jit(jax.value_and_grad(total))(jnp.zeros(800))
    assert value == pytest.approx(np.log(1e-10), rel=1e-5)
    assert not gradient.any()


@pytest.mark.slow
def test_rows_stay_on_their_devices():
    code = """
        import jax, jaxbatch as jb, numpy as np
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
            rows = jax.device_put((np.ones((2, 800), "f4"), np.int32([800, 9])), jax.P("data"))
            print(jb.log_mel(*rows, rate=16_000)[0].addressable_shards[0].data.shape)
    """
    assert run_python(code, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}) == "(1, 6, 80)\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"audio": np.zeros(9, np.int16)}, "must be floats.*int16"),
        ({"lengths": [1, 2]}, r"lengths has shape \(2,\)"),
        ({"high": 9000}, "from 0 to 8000, not 0.0 and 9000"),
        ({"floor": 0}, "floor must be"),
        ({"window": 64}, "bands hold no frequency"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.log_mel(**{"audio": AUDIO, "rate": 16_000} | changes)
