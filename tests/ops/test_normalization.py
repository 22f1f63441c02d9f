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


def test_a_forgotten_scale_is_pointed_out():
    with pytest.warns(UserWarning, match="pass scale=255") as seen:
        warned = jb.normalize(PIXELS, *IMAGENET)
    assert seen[0].filename == __file__
    np.testing.assert_array_equal(warned, normalize(PIXELS, *IMAGENET, scale=1))
    with pytest.warns(UserWarning, match="pass scale=255"):
        unnormalize(warned, *IMAGENET, dtype=np.uint8)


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
