import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

import jaxbatch as jb
from tests.helpers import run_python
from tests.pictures import errors, photograph

KEYS = jax.random.split(jax.random.key(0), 256)
PHOTO = photograph(45, 32).point(lambda level: 20 + level * 3 // 4)  # which autocontrast changes
FUNCTIONS = {
    "flip": jb.flip,
    "pad_crop": functools.partial(jb.pad_crop, padding=3),
    "color_jitter": functools.partial(jb.color_jitter, probability=0.8, grey=0.2),
    "rand_augment": jb.rand_augment,
}


def copies(image=PHOTO, count=256):
    return np.repeat(np.atleast_3d(image)[None], count, axis=0)


def outcomes(image, magnitude):
    """What torchvision's RandAugment has Pillow do, for each operation and direction."""
    share, found = magnitude / 30, {}

    def warped(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix)

    for sign in 1, -1:
        amount = sign * share
        across, down = (int(150 / 331 * amount * side) for side in image.size)
        found["shear x", sign] = warped(1, 0.3 * amount, 0, 0, 1, 0)
        found["shear y", sign] = warped(1, 0, 0, 0.3 * amount, 1, 0)
        found["shift x", sign] = warped(1, 0, across, 0, 1, 0)
        found["shift y", sign] = warped(1, 0, 0, 0, 1, down)
        found["rotate", sign] = image.rotate(30 * amount)
        for name in "Brightness", "Color", "Contrast", "Sharpness":
            found[name, sign] = getattr(ImageEnhance, name)(image).enhance(1 + 0.9 * amount)
    found["identity", 0] = image
    found["posterize", 0] = ImageOps.posterize(image, 8 - round(4 * share))
    found["solarize", 0] = ImageOps.solarize(image, 255 * (1 - share))
    found["autocontrast", 0] = ImageOps.autocontrast(image)
    found["equalize", 0] = ImageOps.equalize(image)
    return found


@pytest.mark.parametrize(("mode", "magnitude"), [("RGB", 9), ("RGB", 29), ("L", 20)])
def test_rand_augment_gives_each_of_pillows_operations(mode, magnitude):
    image = PHOTO.convert(mode)
    expected, counts = outcomes(image, magnitude), {}
    for found in np.asarray(jb.rand_augment(KEYS, copies(image), ops=1, magnitude=magnitude)):
        off = {name: errors(found, own) for name, own in expected.items()}
        name = min(off, key=lambda name: off[name].mean())
        # A centre may lie on the edge between two pixels.
        assert np.mean(off[name] > 0) < 0.01 if "rotate" in name else off[name].max() <= 1, name
        counts[name] = counts.get(name, 0) + 1
    if mode == "RGB":
        shares = [(1 if sign else 2) * len(KEYS) / 28 for _, sign in counts]
        assert counts.keys() == expected.keys()
        assert stats.chisquare([*counts.values()], shares).pvalue > 0.001


def test_rand_augment_applies_one_operation_after_another():
    image = PHOTO.resize((24, 20))
    twice = [outcomes(own, 20).values() for own in outcomes(image, 20).values()]
    expected, once = np.int16([[*own] for own in twice]), np.int16([*outcomes(image, 20).values()])
    found = np.asarray(jb.rand_augment(KEYS[:24], copies(image, 24), magnitude=20))
    assert all(np.abs(expected - own).mean((2, 3, 4)).min() < 1 for own in found)
    assert sum(np.abs(once - own).mean((1, 2, 3)).min() > 1 for own in found) > 12


def test_rand_augment_is_the_same_when_it_runs_every_branch():
    np.testing.assert_array_equal(
        jax.vmap(jb.rand_augment)(KEYS, copies()), jb.rand_augment(KEYS, copies())
    )


def test_one_colour_or_one_pixel_keeps_its_level():
    for shape in (1, 1, 3), (40, 40, 1):
        flat = np.full((len(KEYS), *shape), 100, np.uint8)
        assert np.unique(jb.rand_augment(KEYS, flat, ops=1, fill=100)).tolist() == [73, 100, 127]


@pytest.mark.parametrize("factor", [0.3, 1.7])
def test_color_jitter_is_pillows_at_fixed_factors(factor):
    expected, options = PHOTO, {}
    for name, enhancer in [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ]:
        found = jb.color_jitter(KEYS[0], np.asarray(PHOTO), **{name: (factor, factor)})
        assert errors(np.asarray(found), enhancer(PHOTO).enhance(factor)).max() <= 1
        expected, options[name] = enhancer(expected).enhance(factor), (factor, factor)
    found = jb.color_jitter(KEYS[0], np.asarray(PHOTO), **options)
    assert errors(np.asarray(found), expected).mean() < 1


@pytest.mark.parametrize("steps", [-100, 20])
def test_hue_is_pillows(steps):
    hue, *others = PHOTO.convert("HSV").split()
    expected = Image.merge("HSV", [hue.point(lambda h: (h + steps) % 255), *others]).convert("RGB")
    found = jb.color_jitter(KEYS[0], np.asarray(PHOTO), hue=(steps / 255, steps / 255))
    assert (
        errors(np.asarray(found), expected).mean() < 0.6 < errors(np.asarray(found), PHOTO).mean()
    )


def test_color_jitter_draws_as_it_is_told():
    pixels = np.full((len(KEYS), 1, 1, 3), (100, 50, 0), np.uint8)
    found = np.asarray(jb.color_jitter(KEYS, pixels, brightness=0.5))[:, 0, 0]
    assert stats.kstest((found[:, 0] - 49.5) / 100, "uniform").pvalue > 0.001
    found = np.asarray(jb.color_jitter(KEYS, pixels, brightness=(2, 2), probability=0.75, grey=0.5))
    levels, counts = np.unique(found[:, 0, 0], axis=0, return_counts=True)
    assert levels.tolist() == [[59] * 3, [100, 50, 0], [118] * 3, [200, 100, 0]]
    assert stats.chisquare(counts, [32, 32, 96, 96]).pvalue > 0.001


@pytest.mark.parametrize("vertical", [False, True])
@pytest.mark.parametrize("box_format", ["xywh", "xyxy", "yxyx"])
def test_flip_turns_a_rows_picture_mask_and_boxes_alike(vertical, box_format):
    def box_of(mask):
        left, top, right, bottom = Image.fromarray(np.asarray(mask)).getbbox()
        return {
            "xywh": [left, top, right - left, bottom - top],
            "xyxy": [left, top, right, bottom],
            "yxyx": [top / 32, left / 45, bottom / 32, right / 45],
        }[box_format]

    masks = np.zeros((len(KEYS), 32, 45), np.uint8)
    masks[:, 3:9, 5:20] = 1
    boxes = np.tile(np.float32([box_of(masks[0]), [0] * 4]), (len(KEYS), 1, 1))
    options = {"boxes": boxes, "box_format": box_format, "vertical": vertical}
    found = jax.device_get(jb.flip(KEYS, copies(), masks, **options))
    mirrored, count = (ImageOps.flip if vertical else ImageOps.mirror)(PHOTO), 0
    for image, mask, own in zip(*found, strict=True):
        is_mirrored = not np.array_equal(mask, masks[0])
        assert errors(image, mirrored if is_mirrored else PHOTO).max() == 0
        np.testing.assert_allclose(own, [box_of(mask), [0] * 4], atol=1e-6)
        count += is_mirrored
    assert 100 < count < 156


def test_flip_flags_boxes_that_do_not_fit_an_unstated_format():
    flat = np.float32([[1, 2, 3, 4, 0, 0, 0, 0, 30, 2, 40, 9, 0.1, 0.2, 0.5, 0.6]])
    found = jb.flip(KEYS[:1], copies(count=1), boxes=flat, probability=1)[1]
    np.testing.assert_array_equal(found, [[41, 2, 3, 4, 0, 0, 0, 0, *[np.nan] * 8]])


def test_pad_crop_cuts_every_place_out_of_pillows_border():
    padded = ImageOps.expand(PHOTO, 2)
    places = {padded.crop((x, y, x + 45, y + 32)).tobytes() for x in range(5) for y in range(5)}
    found = np.asarray(jb.pad_crop(KEYS, copies(), 2))
    assert {image.tobytes() for image in found} == places
    masks = jb.pad_crop(KEYS, np.zeros((len(KEYS), 32, 45), np.uint8), 2, fill=255)
    np.testing.assert_array_equal(masks == 255, found[..., 0] == 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_row_is_the_same_in_any_batch_and_keeps_its_type(name):
    function, rows = FUNCTIONS[name], np.array([200, 7, 31])
    expected = np.asarray(function(KEYS, copies()))[rows]
    assert expected.dtype == np.uint8
    with jax.enable_x64(True):
        found = function(jax.random.key_data(KEYS[rows]), copies(count=3) / 255)
    assert found.dtype == np.float64
    np.testing.assert_array_equal(np.round(np.asarray(found) * 255), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_view_gets_its_own_draw_unless_they_share_a_key(name):
    views = copies().reshape(128, 2, 32, 45, 3)
    found = np.asarray(FUNCTIONS[name](KEYS[:128], views))
    assert (found[:, 0] != found[:, 1]).any((1, 2, 3)).mean() > 0.35
    found = FUNCTIONS[name](jnp.broadcast_to(KEYS[:128, None], (128, 2)), views)
    np.testing.assert_array_equal(found[:, 0], found[:, 1])


def test_functions_draw_independently_from_the_same_keys():
    pixels = np.tile(np.uint8([[10, 20], [30, 40]])[..., None], (len(KEYS), 1, 1, 1))
    changed = [
        jb.flip(KEYS, pixels),
        jb.flip(KEYS, pixels, vertical=True),
        jb.color_jitter(KEYS, pixels, brightness=(2, 2), probability=0.5),
        jb.pad_crop(KEYS, pixels, 1).at[:, 1].set(pixels[:, 1]),
    ]
    draws = [np.asarray(own[:, 0, 0, 0] != 10) for own in changed[:3]]
    draws += [
        np.asarray(changed[3][:, 0, 0, 0] == 0),
        np.asarray(jax.vmap(jax.random.bernoulli)(KEYS)),
    ]
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 4 / math.sqrt(len(KEYS))


def test_normalised_pictures_become_nan_and_are_not_clipped():
    pictures = copies(count=2) / np.float32([255, 1])[:, None, None, None]
    found = jb.color_jitter(KEYS[:2], pictures, brightness=0.1)
    assert np.isnan(found).mean((1, 2, 3)).tolist() == [0, 1]


@pytest.mark.slow
def test_a_row_is_the_same_on_any_mesh_and_stays_on_its_device():
    code = """
        import jax, jaxbatch as jb, numpy as np
        from jax.sharding import AxisType
        x = np.random.default_rng(0).integers(256, size=(16, 8, 9, 3), dtype=np.uint8)
        def augment(batch):
            keys, x = batch.rngs, batch["x"]
            x, mask, boxes = jb.flip(keys, x, x[..., 0], boxes=x[:, 0, :4, 0])
            x = jb.rand_augment(keys, jb.color_jitter(keys, jb.pad_crop(keys, x, 2)), ops=1)
            return x, mask, boxes, jb.spec_augment(keys, mask / 3, batch.index % 8, time_share=1)
        expected = jb.Loader({"x": x}, 16, transform=augment)[0]
        for kind in AxisType.Auto, AxisType.Explicit:
            rows = jax.NamedSharding(jax.make_mesh((2,), ("data",), (kind,)), jax.P("data"))
            found = jax.jit(augment)(jb.Loader({"x": x}, 16, sharding=rows)[0])
            sizes = {len(array.addressable_data(0)) for array in found}
            print(all(map(np.array_equal, found, expected)), sizes)
        keys = jax.random.split(jax.random.key(0), 16)
        expected, specs = jb.rand_augment(keys, x), {"in_specs": rows.spec, "out_specs": rows.spec}
        by_hand = jax.jit(jax.shard_map(jb.rand_augment, mesh=rows.mesh, **specs))
        print(np.array_equal(by_hand(*jax.device_put((keys, x), rows)), expected))
        print(np.array_equal(jb.flip(jax.device_put(keys, rows), x), jb.flip(keys, x)))
    """
    output = run_python(code, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    assert output == "True {8}\n" * 2 + "True\n" * 2


X = np.zeros((2, 8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: jb.flip(KEYS, X), r"keys has shape \(256,\)"),
        (lambda k: jb.flip(X, k), "key must come from"),
        (lambda k: jb.flip(k, X.transpose(0, 3, 1, 2)), "channels must come last"),
        (lambda k: jb.flip(k, X, np.zeros((2, 5, 4))), "Pass boxes as boxes="),
        (lambda k: jb.flip(k, X, boxes=np.zeros((2, 6))), "end in 4"),
        (lambda k: jb.pad_crop(k, np.zeros((2, 2, 8, 8)), 1), "masks with views"),
        (lambda k: jb.pad_crop(k, X[:, 0, 0], 1), "need a height and a width"),
        (lambda k: jb.pad_crop(k, X, 1, fill=-1), "which uint8 cannot hold"),
        (lambda k: jb.color_jitter(k, X.astype(np.uint16)), "takes uint8, or floats"),
        (lambda k: jb.color_jitter(k, X, hue=0.6), "hue must be from 0 to 0.5"),
        (lambda k: jb.color_jitter(k, X, contrast=(2, 1)), "high end of contrast"),
        (lambda k: jb.rand_augment(k, X[..., 0]), "a last axis of 3 channels"),
        (lambda k: jb.rand_augment(k, X, magnitude=31), "magnitude must be from 0 to 30"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(KEYS[:2])
