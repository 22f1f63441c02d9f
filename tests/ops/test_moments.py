import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb

moments = jaxtyped(typechecker=beartype.beartype)(jb.moments)


def assert_close(found, values, ddof=0):
    values = np.asarray(values, np.float64)
    np.testing.assert_allclose(found.mean, values.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(found.std(ddof), values.std(axis=0, ddof=ddof), rtol=1e-4)


@jax.jit
def scanned(batches):
    def step(total, x):
        return total.merge(jb.moments(x)), None

    return jax.lax.scan(step, jb.Moments.empty(batches.shape[-1]), batches)[0]


@pytest.mark.parametrize(
    ("mask_shape", "axis"), [((4,), -1), ((4, 1, 5), 1), ((4, 3, 5), 0), ((4, 3), None)]
)
def test_matches_numpy_masked_arrays(mask_shape, axis):
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(4, 3, 5)).astype(np.float32), np.array(rng.random(mask_shape) < 0.7)
    full = np.broadcast_to(mask.reshape(mask_shape + (1,) * (3 - mask.ndim)), x.shape)
    axes = tuple(other for other in range(3) if axis is None or other != axis % 3)
    expected = np.ma.array(x, np.float64, mask=~full)
    found = moments(np.where(full, x, np.nan), channel_axis=axis, mask=mask)
    np.testing.assert_array_equal(found.count, expected.count(axes))
    np.testing.assert_allclose(found.mean, expected.mean(axes), rtol=1e-6)
    np.testing.assert_allclose(found.std(ddof=1), expected.std(axes, ddof=1), rtol=1e-5)


def test_a_large_batch_whose_means_are_huge_or_tiny():
    x = np.random.default_rng(0).normal(size=(1_000_000, 4)) * [1, 1, 1e-12, 1e12]
    x = (x + np.array([1e5, 0, 0, -1e13])).astype(np.float32)
    assert_close(moments(x), x)


@pytest.mark.parametrize("batch_size", [1, 20_000])
@pytest.mark.parametrize("order", [np.asarray, lambda x: np.sort(x, axis=0)])
def test_a_scan_is_stable_when_the_mean_dwarfs_the_deviation(batch_size, order):
    x = order(np.random.default_rng(0).normal([1, 5e3, -1e5], size=(100_000, 3))).astype("f4")
    assert_close(scanned(x.reshape(-1, batch_size, 3)), x, ddof=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32, np.uint32])
def test_timestamps_keep_their_digits(dtype):
    sign = 1 if dtype == np.uint32 else -1
    x = (np.arange(100)[:, None] + np.array([[1_700_000_001, sign * 1_900_000_001, 0]])).astype(
        dtype
    )
    padded, mask = np.concatenate([x, 0 * x]), np.arange(200) < 100
    first = moments(padded, mask=np.arange(200) < 30)
    assert_close(first, x[:30])
    assert_close(first.merge(moments(x[30:])), x)
    assert_close(moments(padded), padded)
    assert moments(x, mask=np.zeros(100)).mean.tolist() == [0, 0, 0]
    if x.itemsize == 8:
        with pytest.raises(ValueError, match="would be equal in the device's float32"):
            jax.jit(lambda mask: jb.moments(padded, mask=mask))(mask)


def test_small_batches_still_count_past_2_to_the_31_values():
    total = moments(np.float32([[999], [1001]]))
    for _ in range(32):
        total = total.merge(total)
    one, steps = moments(np.float32([[9000]])), 100_000
    total = jax.lax.fori_loop(0, steps, lambda _, total: total.merge(one), total)
    share = steps / (2**33 + steps)
    assert total.count[0] == np.float32(2**33 + steps)
    np.testing.assert_allclose(total.mean, 1000 + 8000 * share, rtol=1e-7)
    np.testing.assert_allclose(total.std() ** 2, (1 - share) * (1 + share * 8000**2), rtol=1e-6)


def test_no_values_give_zeros_and_change_nothing():
    x = np.float32([[0.1, 3], [0.1, 4], [0.1, 9]])
    nothing = [jb.Moments.empty(2), moments(x[:0]), moments(x, mask=np.zeros(3))]
    for empty in nothing:
        both = empty.merge(empty)
        assert both.count.tolist() == both.mean.tolist() == both.std(1).tolist() == [0, 0]
        assert_close(empty.merge(moments(x)).merge(empty), x)


def test_a_constant_channel_has_no_deviation_at_all():
    x = np.full((1001, 1), 0.1, np.float32)
    parts = [moments(x, mask=np.arange(1001) < size) for size in (1001, 7)]
    assert parts[0].merge(parts[1]).std().tolist() == [0]


def test_nan_and_infinity_show_in_their_own_channel():
    found = moments(np.float32([[np.nan, np.inf, 1], [1, np.inf, 3]]))
    np.testing.assert_array_equal([found.mean, found.std()], [[np.nan] * 2 + [v] for v in (2, 1)])


def test_gradients_are_the_usual_ones_and_miss_the_padding():
    @jax.jit
    @jax.grad
    def slope(x):
        found = moments(x, channel_axis=None, mask=np.array([1, 1, 1, 0]))
        found = jb.Moments.empty(None).merge(found)
        return found.mean + found.std()

    for x in np.array([[1, 2.5, 7], [2, 2, 2]]):
        expected = 1 / 3 + (x - x.mean()) / (3 * x.std() or 1)
        np.testing.assert_allclose(slope(jnp.array([*x, np.nan])), [*expected, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("x64", "dtype", "result"),
    [(False, "uint8", "float32"), (True, "bfloat16", "float32"), (True, "float64", "float64")],
)
def test_types_under_vmap(x64, dtype, result):
    with jax.enable_x64(x64):
        found = jax.vmap(moments)(jnp.array([[[250], [254]], [[0], [2]]], dtype))
        assert (found.mean.tolist(), found.std().tolist()) == ([[252], [1]], [[2], [1]])
    assert found.mean.dtype == result


def test_it_lowers_for_other_devices():
    exported = jax.export.export(
        jax.jit(lambda x: scanned(jb.normalize(x, 1, 2)).std()), platforms=["cuda", "tpu"]
    )(jax.ShapeDtypeStruct((2, 8, 3), np.uint8))
    assert "callback" not in exported.mlir_module()


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match=r"mask has shape \(3,\).*\(4, 3\)"):
        jb.moments(np.ones((4, 3)), mask=np.ones(3))
    with pytest.raises(ValueError, match=r"shape \(1,\) cannot merge with ones of shape \(3,\)"):
        jb.Moments.empty(1).merge(jb.Moments.empty(3))
    with pytest.raises(ValueError, match="may mark the channels"):
        jb.moments(np.ones((4, 3, 3)), channel_axis=1, mask=np.ones((4, 3)))
    with pytest.raises(TypeError, match="must be real"):
        jb.moments(np.ones(2, np.complex64))
    with pytest.raises(ValueError, match="at most 2,147,483,647 values a channel"):
        jax.eval_shape(jb.moments, jax.ShapeDtypeStruct((2**16, 2**15, 1), np.uint8))
