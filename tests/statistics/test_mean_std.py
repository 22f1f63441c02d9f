import collections
import functools
import itertools
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.statistics import host_moments
from tests.helpers import prefetch_threads, run_python

IMAGES = np.random.default_rng(0).integers(100, 256, size=(50, 4, 5, 3), dtype=np.uint8)


@pytest.fixture(params=["host", "device"])
def either_path(request, monkeypatch):
    """Also sends CPU arrays the way that an accelerator's go."""
    if request.param == "device":
        monkeypatch.setattr(host_moments, "_in_host_memory", lambda x: False)


def assert_exact(found, x, axis=-1, ddof=0):
    x = np.asarray(x, np.float64)
    x = x.ravel() if axis is None else np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
    np.testing.assert_allclose(found[0], x.mean(axis=0), rtol=1e-6, strict=True)
    np.testing.assert_allclose(found[1], x.std(axis=0, ddof=ddof), rtol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_type_batch_size_and_order(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(2, 600), *rng.integers(1, 6, rng.integers(1, 4)))
    dtype = ["uint8", "int16", "int64", "float32", "float64", "bool"][seed % 6]
    x = rng.integers(256, size=shape) if seed % 6 < 3 else rng.normal(size=shape)
    x = (x + (rng.choice([0, 1e4]) if dtype != "uint8" else 0)).astype(dtype)
    x = np.sort(x, axis=0) if rng.random() < 0.5 else x
    axis, ddof = rng.choice([None, -1, 1]), seed % 2
    batches = np.split(x, np.sort(rng.integers(len(x), size=rng.integers(40))))
    assert_exact(jb.mean_std(iter(batches), channel_axis=axis, ddof=ddof), x, axis, ddof)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("order", ["sequential", "shuffle"])
def test_a_loaders_filler_is_left_out(batch_size, order):
    x = np.sort(np.random.default_rng(0).normal([0, 1e4], size=(300, 3, 2)), axis=0).astype("f4")
    assert_exact(jb.mean_std(jb.Loader({"x": x}, batch_size, order=order)), x)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("axis", [1, None])
def test_a_mask_may_have_axes_of_size_1(axis):
    x, lengths = IMAGES[:3].astype(np.float32), np.array([5, 0, 2])
    mask = (np.arange(5) < lengths[:, None])[:, None, :, None]
    parts = host_moments.partial_moments(jnp.where(mask, x, np.nan), jnp.asarray(mask), axis)
    size, mean, squares = functools.reduce(host_moments.HostMoments.merge, parts)
    real = np.concatenate([x[0], x[2, :, :2]], axis=1)
    real = real.reshape(1, -1) if axis is None else real
    assert_exact((mean, np.sqrt(squares / size)), real, 0)


@pytest.mark.slow
def test_sharded_arrays_are_reduced_where_they_lie():
    code = """
        import jax, numpy as np, jaxbatch as jb
        jax.config.update("jax_num_cpu_devices", 2)
        x = np.random.default_rng(0).normal(5, size=(8, 3, 2)).astype("f4")
        explicit, automatic = jax.make_mesh((2,), ("d",)), jax.sharding.Mesh(jax.devices(), "d")
        for mesh, spec in (explicit, jax.P("d")), (automatic, jax.P(None, None, "d")):
            found = jb.mean_std(jax.device_put(x, jax.NamedSharding(mesh, spec)))
            print(np.allclose(found, (x.mean((0, 1)), x.std((0, 1)))))
    """
    assert run_python(code).split() == ["True"] * 2


def test_the_loader_stays_where_it_was():
    loader = jb.Loader({"x": IMAGES, "y": np.arange(50)}, 8)
    loader.load_state_dict(loader.state_dict() | {"step": 10})
    assert_exact(jb.mean_std(loader, "x"), IMAGES)
    with pytest.raises(ValueError, match="field is None, but it must be one of 'x', 'y'"):
        jb.mean_std(loader)
    assert (loader.step, prefetch_threads(), len(list(loader))) == (10, [], 4)


def test_a_transform_is_applied_but_must_keep_the_batch():
    halved = jb.Loader({"x": IMAGES}, 8, transform=lambda b: b.replace(x=b["x"] / 2 + 1))
    assert_exact(jb.mean_std(halved), IMAGES / 2 + 1)
    with pytest.raises(TypeError, match="filler cannot be told from data"):
        jb.mean_std(jb.Loader({"x": IMAGES}, 8, transform=lambda b: (b["x"],)))


@pytest.mark.parametrize(
    ("wrap", "field"),
    [
        (lambda x: (x, np.zeros(len(x))), None),
        (lambda x: [["name"] * len(x), x], 1),
        (lambda x: {"image": x, "label": 0}, "image"),
        (lambda x: collections.namedtuple("Pair", "label image")(0, x), "image"),
        (lambda x: x.tolist(), None),
        (lambda x: jnp.asarray(x, jnp.bfloat16), None),
    ],
)
def test_batches_of_every_usual_form(wrap, field):
    assert_exact(jb.mean_std(map(wrap, (IMAGES[:7], IMAGES[7:])), field), IMAGES)


def test_a_pytorch_data_loader():
    torch = pytest.importorskip("torch")
    images = torch.tensor(IMAGES).permute(0, 3, 1, 2).bfloat16().requires_grad_()
    dataset = torch.utils.data.TensorDataset(images, torch.arange(50))
    assert_exact(jb.mean_std(torch.utils.data.DataLoader(dataset, 16), channel_axis=1), IMAGES)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(4_000_000, 2), (1, 2, 4_000_000)])
def test_one_huge_array_is_read_in_pieces(dtype, shape):
    x = np.full(shape, 255, dtype)
    x.flat[::7] = 3
    tracemalloc.start()
    found = jb.mean_std(x, channel_axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # all of it in float64 would be 64 MB
    assert_exact(found, x, 1)


def test_a_constant_channel_has_no_deviation_at_all():
    assert [part.tolist() for part in jb.mean_std([np.full((n, 1), 0.1) for n in (3, 7)])] == [
        [0.1],
        [0],
    ]


def test_a_long_run_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=3).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jb.mean_std(jb.Loader({"x": IMAGES}, 8))
    assert "7/7" in capsys.readouterr().err


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_nan_names_its_batch(bad):
    x = IMAGES.astype(np.float32)
    x[17, 0, 0, 1] = bad
    with pytest.raises(jb.DataError, match=r"Batch 2 .* NaN.* channel 1"):
        jb.mean_std(jb.Loader({"x": x}, 8, order="sequential"))


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no data"),
        ([np.ones((0, 3))], {}, "no data"),
        ([np.ones((1, 3))], {"ddof": 1}, "ddof is 1, but each channel has only 1"),
        ([np.ones((2, 3)), np.ones((2, 1))], {}, r"Batch 1 has shape \(2, 1\).*have 3"),
        ([np.ones(3)], {"channel_axis": 1}, r"channel_axis is 1.*\(3,\)"),
        (jb.Loader({"x": np.ones(5)}, 2), {}, "is its batch axis"),
        ([list(IMAGES)], {}, "50 arrays of shape"),
        ([[np.ones((3, 2)), np.ones((9, 2))]], {}, r"2 arrays of shapes \(3, 2\), \(9, 2\)"),
        ([[np.ones((2, 3)), np.ones((2, 9))]], {}, r"2 arrays of shapes \(2, 3\), \(2, 9\)"),
        ([[np.ones((2, 4, t)) for t in (5, 6, 5)]], {}, "3 arrays of shapes"),
        ([IMAGES], {"field": 0}, "no such part"),
        ([(IMAGES, 0)], {"field": 2}, "field must be from -2 to 1"),
        ([np.array(["a"])], {}, "not real numbers"),
        ([np.ma.array([1, 2], mask=[0, 1])], {}, "masked array"),
        (jb.Arrays({"x": IMAGES}), {}, r"pass jb.Loader\(source"),
    ],
)
def test_mistakes_are_refused(batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.mean_std(batches, **options)


@pytest.mark.parametrize("options", [{"buckets": 2}, {"pack": 16}])
def test_padding_is_left_out_whatever_the_time_axis(options):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(5, 2, (3, length, 2)).astype(np.float32) for length in range(1, 12)]
    frames = np.concatenate(arrays, axis=1, dtype=np.float64)
    found = jb.mean_std(jb.Loader(jb.Sequences(arrays, axis=1), 4, **options), channel_axis=1)
    np.testing.assert_allclose(found, [frames.mean((1, 2)), frames.std((1, 2))], rtol=1e-6)


def test_a_mask_leaves_out_the_padding_of_a_field_that_was_added():
    clips = [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in (900, 2000, 400)]

    def spectrograms(batch):
        features, frames = jb.log_mel(batch["features"], batch["length"], rate=16_000)
        return batch.replace(mel=features, real=jb.length_mask(frames, features.shape[1]))

    loader = jb.Loader(jb.Sequences(clips), 4, buckets=1, transform=spectrograms)
    mel, real = (np.asarray(loader[0][name]) for name in ("mel", "real"))
    expected = mel[real].mean(axis=0), mel[real].std(axis=0)
    assert real.sum() == 6 + 13 + 3
    for found in (
        jb.mean_std(loader, "mel", mask="real"),
        jb.mean_std([(mel, real)], 0, mask=1),
        jb.mean_std({"mel": mel, "real": real}, mask="real"),
        jb.mean_std(mel, mask=real),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    with pytest.raises(TypeError, match=r"must be boolean.*length_mask"):
        jb.mean_std(loader, "mel", mask="length")
    with pytest.raises(ValueError, match="leading axes"):
        jb.mean_std(mel, mask=real.T)


def test_filler_stays_out_whatever_the_mask_says():
    loader = jb.Loader({"x": [[1, 9], [3, 9]], "skip": [[False, True]] * 2}, 3)
    batches = [batch.replace(keep=~batch["skip"]) for batch in loader]
    assert jb.mean_std(batches, "x", mask="keep", channel_axis=None) == (2, 1)
