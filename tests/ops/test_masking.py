import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb

masked_mean = jaxtyped(typechecker=beartype.beartype)(jb.masked_mean)


@pytest.mark.parametrize("mask_shape", [(), (4,), (4, 3), (4, 3, 5), (4, 1, 5)])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1), (1, 2)])
def test_matches_numpy_masked_arrays(mask_shape, axis):
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(4, 3, 5)).astype(np.float32), np.array(rng.random(mask_shape) < 0.6)
    full = np.broadcast_to(mask.reshape(mask_shape + (1,) * (3 - mask.ndim)), x.shape)
    expected = np.ma.filled(np.ma.array(x, mask=~full).mean(axis), 0)
    result = masked_mean(np.where(full, x, np.nan), mask, axis=axis)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_under_jit_and_vmap(x64):
    x, mask = np.float32([[1, 3], [5, 7]]), np.array([[True, True], [False, True]])
    with jax.enable_x64(x64):
        result = jax.jit(jax.vmap(masked_mean))(x, mask)
    assert (result.tolist(), result.dtype) == ([2, 7], np.float32)


@pytest.mark.parametrize(
    ("mask", "value", "gradient"), [([1, 0, 0, 1], 2, [0.5, 0, 0, 0.5]), ([0] * 4, 0, [0] * 4)]
)
def test_padding_reaches_neither_value_nor_gradient(mask, value, gradient):
    result = jax.value_and_grad(masked_mean)(jnp.array([1, np.nan, np.inf, 3]), np.array(mask))
    assert (result[0].tolist(), result[1].tolist()) == (value, gradient)


@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [("bfloat16", "bfloat16"), ("float16", "float16"), ("uint8", "float32"), (bool, "float32")],
)
def test_narrow_types_do_not_overflow(dtype, result_dtype):
    result = masked_mean(jnp.ones(100_000, dtype), jnp.ones(100_000, bool))
    assert (result.dtype, float(result)) == (result_dtype, 1)


@pytest.mark.parametrize("shape", [(3,), (4, 3, 1), (4, 2)])
def test_a_mask_of_other_axes_is_refused(shape):
    with pytest.raises(ValueError, match=r"leading axes.*\(4, 3\)"):
        jb.masked_mean(np.ones((4, 3)), np.ones(shape, bool))


def test_large_integers_on_the_host_do_not_wrap():
    assert float(jb.masked_mean(np.array([2**40, 0, 5]), np.array([1, 2**32, 0]))) == 2**39
