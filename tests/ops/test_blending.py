import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbatch as jb

KEY, ROWS = jax.random.key(0), 8
LABELS = np.arange(ROWS)
IMAGES = np.random.default_rng(0).random((ROWS, 12, 10, 3), np.float32)
both = pytest.mark.parametrize("blend", ["mixup", "cutmix"])
masks = pytest.mark.parametrize("valid", [[1] * 8, [1, 0, 1, 1, 0, 1, 1, 0], [0] * 6 + [1, 1]])


@masks
def test_mixup_blends_pixels_as_it_does_labels(valid):
    valid = np.array(valid, bool)
    x, labels = map(np.asarray, jb.mixup(KEY, IMAGES, LABELS, valid, classes=ROWS, alpha=1))
    np.testing.assert_allclose(x, np.tensordot(labels, IMAGES, 1), atol=1e-6)
    np.testing.assert_allclose(labels.sum(1), 1, atol=1e-6)
    # Each valid row has one partner, and is the partner of one.
    assert (labels > 0).sum(0).tolist() == (labels > 0).sum(1).tolist() == (1 + valid).tolist()


@masks
def test_cutmix_pastes_one_box_and_counts_its_pixels(valid):
    valid = np.array(valid, bool)
    x, labels = map(np.asarray, jb.cutmix(KEY, IMAGES, LABELS, valid, classes=ROWS, alpha=1))
    for row in range(ROWS):
        shares = [(x[row] == IMAGES[other]).mean() for other in range(ROWS)]
        np.testing.assert_allclose(labels[row], shares, atol=1e-6)
        ys, xs = np.nonzero((x[row] != IMAGES[row]).all(-1))
        assert len(ys) == ((np.ptp(ys) + 1) * (np.ptp(xs) + 1) if valid[row] else 0)


@both
@pytest.mark.parametrize("valid", [[1, 0, 1, 1, 0, 1, 1, 0], [0] * 7 + [1], [0] * 8])
def test_other_rows_are_kept_apart(blend, valid):
    valid = np.array(valid, bool)
    images = np.where(valid[:, None, None, None], IMAGES, np.nan)
    x, labels = getattr(jb, blend)(KEY, images, LABELS, valid, classes=ROWS)
    assert np.isfinite(x[valid]).all()
    assert not labels[valid][:, ~valid].any()
    alone = ~valid | (valid.sum() == 1)
    np.testing.assert_array_equal(x[alone], images[alone])
    np.testing.assert_array_equal(labels[alone], np.eye(ROWS)[alone])


@pytest.mark.parametrize("alpha", [0.3, 4])
def test_weights_follow_the_beta_distribution(alpha):
    count = 2000
    _, labels = jb.mixup(KEY, np.zeros(count), np.eye(count), np.ones(count, bool), alpha=alpha)
    assert stats.kstest(np.diag(labels), stats.beta(alpha, alpha).cdf).pvalue > 0.01


def test_types_and_layouts():
    valid, pixels = np.ones(ROWS, bool), (IMAGES * 255).astype(np.uint8)
    x, labels = jb.cutmix(KEY, pixels, LABELS, valid, classes=ROWS)
    first = jb.cutmix(KEY, pixels.transpose(0, 3, 1, 2), np.eye(ROWS), valid, channel_axis=1)
    assert x.dtype == np.uint8
    np.testing.assert_array_equal(first[0].transpose(0, 2, 3, 1), x)
    np.testing.assert_array_equal(first[1], labels)
    assert jb.mixup(KEY, pixels > 99, LABELS, valid, classes=ROWS)[0].dtype == np.float32


@pytest.mark.slow
@both
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float16, jnp.bfloat16])
def test_the_examples_keep_their_type_and_labels_are_floats(blend, dtype):
    images, labels = (IMAGES * 255).astype(dtype), np.eye(ROWS, dtype=np.uint8)
    x, labels = getattr(jb, blend)(KEY, images, labels, np.ones(ROWS, bool))
    assert (x.dtype, labels.dtype) == (jnp.asarray(images).dtype, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.int32, np.uint32])
def test_integers_are_rounded_to_the_nearest_and_never_wrap(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    given = np.random.default_rng(0).integers(low, high, (ROWS, 500), dtype)
    given[:, 0], given[::2, 1], given[1::2, 1] = high - 1, low, high
    x, labels = map(np.asarray, jb.mixup(KEY, given, LABELS, LABELS > 0, classes=ROWS, alpha=1))
    error = 0.5 + (high - low) * 2e-7  # the weights are float32
    np.testing.assert_allclose(x, labels.astype(float) @ given, rtol=0, atol=error)
    assert (x[:, 0] == high - 1).all()
    assert (x[0] == given[0]).all()


@both
def test_blended_bytes_still_need_a_scale(blend):
    pixels, imagenet = (IMAGES * 255).astype(np.uint8), ([0.485, 0.456, 0.406], [0.229] * 3)
    x, _ = getattr(jb, blend)(KEY, pixels, LABELS, np.ones(ROWS, bool), classes=ROWS)
    with pytest.raises(ValueError, match="scale=255"):
        jb.normalize(x, *imagenet)
    assert 2 < np.abs(jb.normalize(x, *imagenet, scale=255)).max() < 2.7


@both
def test_as_a_transform_it_differs_by_epoch(blend):
    def transform(batch):
        x, y = getattr(jb, blend)(batch.rngs, batch["x"], batch["y"], batch.valid, classes=ROWS)
        return batch.replace(x=x, y=y)

    loader = jb.Loader({"x": IMAGES, "y": LABELS}, 12, order="sequential", transform=transform)
    first, second = loader.stream(0, 2)
    assert not np.array_equal(first["y"], second["y"])
    np.testing.assert_array_equal(first["y"], loader[0]["y"])


def test_a_label_out_of_range_shows():
    _, labels = jb.mixup(KEY, np.zeros(2), [5, -1], [True, False], classes=5)
    assert np.isnan(labels).all(1).tolist() == [True, False]


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": None}, "pass classes="),
        ({"labels": np.eye(ROWS, 3)}, r"have shape \(8, 8\)"),
        ({"valid": np.ones(3, bool)}, "one entry a row"),
        ({"alpha": 0}, "above 0"),
    ],
)
def test_bad_arguments_are_named(blend, change, message):
    given = {"labels": LABELS, "valid": np.ones(ROWS, bool), "classes": ROWS} | change
    with pytest.raises(ValueError, match=message):
        getattr(jb, blend)(KEY, IMAGES, **given)
