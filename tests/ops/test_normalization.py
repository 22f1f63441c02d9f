import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb

normalize = jaxtyped(typechecker=beartype.beartype)(jb.normalize)
unnormalize = jaxtyped(typechecker=beartype.beartype)(jb.unnormalize)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((4, 4, 1), -1), ((2, 7, 3, 3), 1), ((3, 3, 3), -3)]
)
def test_matches_a_loop_over_channels(shape, axis):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=shape, dtype=np.uint8)
    mean, std = rng.uniform(1, 200, (2, shape[axis]))
    planes = [(x.take(c, axis) - mean[c]) / std[c] for c in range(shape[axis])]
    y = normalize(x, mean, std, channel_axis=axis)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, np.stack(planes, axis), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(unnormalize(y, mean, std, channel_axis=axis), x, atol=1e-4)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 4, 3), (1, 30_000, 3), (0, 4, 3), (2, 0, 3)], ids=str)
@pytest.mark.parametrize(("mean", "std"), [([1, 50, 9], [2, 3, 4]), (7, [2, 3, 4]), ([1, 5, 9], 2)])
def test_few_last_channels(shape, mean, std, traced):
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    y = (jax.jit(normalize) if traced else normalize)(x, mean, std)
    np.testing.assert_allclose(y, (x - np.float64(mean)) / std, rtol=1e-6)


def test_the_branch_for_accelerators_gives_the_same(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    with jax.disable_jit():  # or an earlier trace would be used
        y = normalize(PIXELS[None], 0.5, IMAGENET[1], scale=255)
    np.testing.assert_allclose(y[0], (PIXELS / 255 - 0.5) / IMAGENET[1], atol=1e-6)


@pytest.mark.parametrize("shape", ["b, h, w, 3", "b, 16, 16, 3"])
def test_it_exports_with_symbolic_shapes(shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.uint8)
    exported = jax.export.export(jax.jit(lambda x: jb.normalize(x, *IMAGENET, scale=255)))(spec)
    expected = (PIXELS / 255 - IMAGENET[0]) / IMAGENET[1]
    np.testing.assert_allclose(exported.call(PIXELS[None])[0], expected, atol=1e-6)


def test_scale_gives_the_units_of_the_statistics():
    y = normalize(PIXELS, *IMAGENET, scale=255)
    np.testing.assert_allclose(y, (PIXELS / 255 - IMAGENET[0]) / IMAGENET[1], atol=1e-6)
    np.testing.assert_array_equal(unnormalize(y, *IMAGENET, scale=255, dtype=np.uint8), PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("statistics", [IMAGENET, (0.1307, 0.3081), (0.5, 0.5), (0.5, 1.0)])
def test_a_forgotten_scale_is_an_error_or_nan(statistics, dtype):
    pixels = PIXELS.astype(dtype)
    with pytest.raises(ValueError, match="such as scale=255"):
        jb.normalize(pixels, *statistics)
    assert np.isnan(jax.jit(jb.normalize)(pixels, *statistics)).all()
    y = normalize(pixels, *statistics, scale=255)
    np.testing.assert_allclose(y, (PIXELS / 255 - statistics[0]) / statistics[1], atol=1e-6)
    with pytest.raises(ValueError, match="such as scale=255"):
        jb.unnormalize(y, *statistics, dtype=dtype)


def test_traced_statistics_need_a_scale_where_the_result_cannot_be_nan():
    undo = jax.jit(jb.unnormalize, static_argnames=("scale", "dtype"))
    with pytest.raises(TypeError, match="uint8 cannot flag that with NaN"):
        undo(np.ones(1), 100, 20, dtype=np.uint8)
    assert undo(np.ones(1), 100, 20, dtype=np.uint8, scale=1).tolist() == [120]


def test_a_scale_too_many_is_an_error_or_nan():
    with pytest.raises(ValueError, match="more than the data's uint8 can hold"):
        jb.normalize(PIXELS, 127.5, 74, scale=255)
    assert np.isnan(jax.jit(lambda mean: jb.normalize(PIXELS, mean, 74, scale=255))(127.5)).all()


def test_flags_and_counts_take_their_own_small_statistics():
    x = np.int32([[0, 0], [1, 0], [0, 2], [0, 0], [1, 1]])
    mean, std = jb.mean_std(x)
    for y in (
        normalize(x, mean, std),
        jax.jit(normalize)(x, mean, std),
        normalize(x.astype(np.uint8), mean, std, scale=1),
    ):
        np.testing.assert_allclose(y, (x - mean) / std, rtol=1e-6)
    np.testing.assert_array_equal(normalize(PIXELS, 0, 1), PIXELS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32, np.uint32])
def test_timestamps_keep_their_digits(dtype):
    times = (1.7e9 + np.arange(100)).astype(dtype)
    mean, std = times.mean(), times.std()

    def call(x):
        return normalize(x, mean, std)

    y = call(times) if times.itemsize == 8 else jax.jit(call)(times)
    np.testing.assert_allclose(y, (times - mean) / std, rtol=1e-6)
    np.testing.assert_array_equal(unnormalize(y, mean, std, dtype=np.int32), times)
    with pytest.raises(ValueError, match=r"steps of 128, but std is only 28.*dtype=jnp.int32"):
        jb.unnormalize(y, mean, std)
    np.testing.assert_allclose(unnormalize(y, np.float32(mean), std), times, rtol=1e-7)


def test_host_timestamps_with_traced_statistics_are_refused():
    times = 1.7e9 + np.arange(100)
    with pytest.raises(ValueError, match="would be equal in the device's float32"):
        jax.jit(lambda mean: jb.normalize(times, mean, 1))(1.7e9)
    with jax.enable_x64(True):
        assert jax.jit(lambda mean: jb.normalize(times, mean, 1))(1.7e9).tolist() == [*range(100)]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("mean", [-3e9, -2e9, 7.25, 2e9, 4.2e9, 9e9])
def test_wide_integers_never_wrap(dtype, mean):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, 0, 9, high], dtype)
    np.testing.assert_allclose(normalize(x, mean, 2), (x - mean) / 2, rtol=1e-6)
    y = np.float32([-1e10, -4e9, -1e9, -9, 0, 9, 1e9, 4e9, 1e10])
    expected = np.clip(np.round(np.float64(y) + mean), low, high)
    np.testing.assert_allclose(unnormalize(y, mean, 1, dtype=dtype), expected, rtol=1e-6, atol=512)


@pytest.mark.parametrize(("axis", "channel_axis"), [(0, -1), (1, 1)])
def test_padding_stays_zero_with_as_many_channels_as_rows_and_frames(axis, channel_axis):
    rows = [np.full((length, 3), 7, np.float32).swapaxes(0, axis) for length in (3, 1)]
    batch = jb.Loader(jb.Sequences(rows, axis=axis), 3, buckets=1, order="sequential")[0]
    x, options = batch["features"], {"mean": [5, 5, 5], "std": 2, "channel_axis": channel_axis}
    for mask in (batch.mask, batch.mask_for("features")):
        np.testing.assert_array_equal(normalize(x, **options, mask=mask), x == 7)
    expected = (np.asarray(x) - 5) / 2 * np.reshape([1, 1, 0], (3, 1, 1))
    np.testing.assert_array_equal(normalize(x, **options, mask=batch.valid), expected)
    with pytest.raises(ValueError, match=r"in exactly one way.*mask_for"):
        jb.normalize(x, 5, 2, mask=batch.mask)


def test_a_mask_finds_a_later_time_axis():
    x, mask = np.full((1, 4, 2, 3), 3, np.float32), np.array([[True, False]])
    x[:, :, 1] = np.nan
    np.testing.assert_array_equal(normalize(x, 1, [2, 2, 2], mask=mask), x == 3)
    for wrong in (np.ones(4), np.ones((1, 5)), np.ones((1, 2, 4, 1))):
        with pytest.raises(ValueError, match="mask has shape"):
            jb.normalize(x, 1, 2, mask=wrong)


def test_bfloat16_is_rounded_once_at_the_end():
    y = normalize(PIXELS, 127.3, 0.7, dtype=jnp.bfloat16)
    assert y.dtype == normalize(y, 0, 1).dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, normalize(PIXELS, 127.3, 0.7).astype(jnp.bfloat16))


@pytest.mark.parametrize("x64", [False, True])
def test_under_jit_vmap_and_grad_with_traced_statistics(x64):
    x, mean, std = np.float32([[1, 2], [3, 6]]), np.array([1.0, 2]), np.array([2.0, 4])
    with jax.enable_x64(x64):
        y = jax.jit(jax.vmap(normalize, (0, None, None)))(x, mean, list(std))
        slope = jax.grad(lambda x: unnormalize(x, mean, std).sum())(x)
    assert (y.tolist(), y.dtype, slope.tolist()) == ([[0, 0], [1, 1]], np.float32, [[2, 4]] * 2)


@pytest.mark.parametrize("function", [jb.normalize, jb.unnormalize])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [1, 2]}, r"mean has shape \(2,\).*\(16, 16, 3\).*3 channels on channel_axis=-1"),
        ({"std": [1]}, r"std has shape \(1,\)"),
        ({"mean": [1, 2, 3], "channel_axis": None}, "no channels"),
        ({"mean": [1, 2, 3], "channel_axis": 3}, r"channel_axis is 3.*\(16, 16, 3\)"),
        ({"std": jnp.array([1, 0, 1])}, "std is 0 for channel 1"),
        ({"std": -1}, "must be above 0"),
        ({"mean": np.nan}, "mean must be finite"),
        ({"scale": 0}, "scale must be a positive number"),
        ({"dtype": bool}, "dtype must be a floating"),
    ],
)
def test_bad_arguments_are_refused_under_jit_too(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.jit(lambda x: function(x, **{"mean": 1, "std": 1} | options))(PIXELS)
