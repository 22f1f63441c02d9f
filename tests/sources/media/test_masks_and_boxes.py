import struct
import zlib

import cv2
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

import jaxbatch as jb
from tests.helpers import plain, read_all, write_files
from tests.pictures import encoded, errors, opened, photograph, tiff, turned

BOX = [130, 40, 150, 110]  # in a picture of 403 x 301
CROPS = [
    {"crop": "center"},
    {"crop": "stretch"},
    {"crop": "pad"},
    {"resize": 50, "filter": "bicubic"},
    {"crop": "random", "area": (0.3, 1)},
]


def scene(orientation=1, format="JPEG", mask_orientation=1):
    """A white object on black, with its mask of class 7 and its box, all as they are stored."""
    (x, y, w, h), mask = BOX, np.zeros((301, 403), np.uint8)
    mask[y : y + h, x : x + w] = 7
    picture = Image.fromarray(mask // 7 * 255).convert("RGB")
    return {
        "jpg": encoded(picture, format, exif=turned(orientation)),
        "png": encoded(Image.fromarray(mask), exif=turned(mask_orientation)),
        "bbox": BOX,
    }


def assert_agree(image, mask, box):
    """The object is where its mask and its box say, but for a pixel at each edge."""
    (x, y, w, h), (rows, columns) = box, np.indices(mask.shape) + 0.5
    depth = np.minimum(np.minimum(columns - x, x + w - columns), np.minimum(rows - y, y + h - rows))
    for found in image[..., 0] > 127, mask == 7:
        assert found[depth > 1].all()
        assert not found[depth < -1].any()


@pytest.mark.parametrize("options", CROPS)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_the_object_is_where_its_mask_and_box_say(options, format):
    rows = jb.Records([scene(orientation, format) for orientation in range(1, 9)])
    found = read_all(jb.Images(rows, (30, 44), masks=["png"], boxes="bbox", **options))
    assert (found["png"].shape, found["bbox"].dtype) == ((8, 30, 44), np.float32)
    assert set(np.unique(found["png"])) == {0, 7} | ({255} if "pad" in options.values() else {0})
    assert (found["bbox"][:, 2:] > 2).sum() >= 14
    for row in zip(found["image"], found["png"], found["bbox"], strict=True):
        assert_agree(*row)


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_mask_may_have_its_own_orientation_or_be_upright(orientation):
    def read(row, **options):
        source = jb.Images(jb.Records([row]), 32, masks="png", boxes="bbox", **options)
        return [source[0][name].tolist() for name in ("png", "bbox")]

    expected = read(scene(orientation))
    own = scene(orientation, mask_orientation=orientation)
    assert read(own) == expected
    upright = ImageOps.exif_transpose(opened(own["png"]))
    left, top, right, bottom = upright.getbbox()
    row = own | {"png": encoded(upright), "bbox": [left, top, right - left, bottom - top]}
    assert read(row, drawn_on="upright") == expected
    if orientation == 6:
        with pytest.raises(jb.DataError, match=r"403 x 301 pixels when upright.*drawn_on"):
            read(row)


@pytest.mark.parametrize("size", [(23, 31), (101, 90)])
def test_a_mask_is_resized_as_by_pillows_nearest(size):
    values = np.random.default_rng(0).integers(21, size=(47, 65), dtype=np.uint8)
    mask = Image.fromarray(values)
    mask.putpalette(bytes(range(255, -1, -1)) * 3)
    rows = jb.Records([{"a": encoded(photograph(65, 47)), "b": encoded(mask, transparency=3)}])
    found = jb.Images(rows, size, crop="stretch", masks="b")[0]["b"]
    # Where a centre lies on the edge between two pixels, either will do.
    assert np.mean(found == np.asarray(mask.resize(size[::-1], Image.NEAREST))) > 0.97


def grey_png(bits, line):
    """A PNG of 2 x 1 pixels. Pillow writes fewer than 8 bits only with a palette."""
    chunks = [
        b"IHDR" + struct.pack(">IIB4x", 2, 1, bits),
        b"IDAT" + zlib.compress(b"\0" + line),
        b"IEND",
    ]
    parts = [(len(own) - 4).to_bytes(4) + own + zlib.crc32(own).to_bytes(4) for own in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def mask_of(data):
    rows = jb.Records([{"a": encoded(photograph(2, 1)), "b": data}])
    return jb.Images(rows, (1, 2), masks="b")[0]["b"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(Image.fromarray(np.array([[False, True]]))), np.uint8([0, 1])),
        (encoded(Image.fromarray(np.uint16([[3, 26_001]]))), np.uint16([3, 26_001])),
        (tiff(np.array([[3, 26_001]], ">u2"), byteorder=">"), np.uint16([3, 26_001])),
        (tiff(np.int32([[-1, 70_000]])), np.int32([-1, 70_000])),
        (encoded(Image.fromarray(np.uint8([[3, 9]])).convert("RGBA")), np.uint8([3, 9])),
        (tiff(np.array([[False, True]])), np.uint8([0, 1])),
        (tiff(np.uint8([[0, 7]]), photometric="miniswhite"), np.uint8([0, 7])),
        (grey_png(4, b"\x3f"), np.uint8([3, 15])),
        (grey_png(2, b"\x70"), np.uint8([1, 3])),
        (encoded(Image.fromarray(np.uint8([[3, 9]])), "WEBP", lossless=True), np.uint8([3, 9])),
        (b"P5 2 1 20\n\x03\x14", np.uint8([3, 20])),
        (b"P2 2 1 20\n3 20\n", np.uint8([3, 20])),
    ],
)
def test_class_numbers_are_as_stored(data, expected):
    np.testing.assert_array_equal(mask_of(data)[0], expected, strict=True)


@pytest.mark.parametrize("pixel", [(128, 0, 0, 255), (0, 0, 0, 255)])
def test_a_mask_of_colours_or_of_alpha_is_refused(pixel):
    with pytest.raises(jb.DataError, match="not a class number"):
        mask_of(encoded(Image.fromarray(np.uint8([[pixel, (0, 0, 0, pixel[0] and 255)]]))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"png": encoded(Image.new("L", (40, 30)))}, "40 x 30 pixels .* of 403 x 301"),
        ({"png": encoded(Image.new("L", (403, 301)), "JPEG")}, "mask in lossy JPEG"),
        ({"png": encoded(Image.new("L", (403, 301)), "WEBP")}, "mask in lossy WEBP"),
        ({"png": encoded(Image.new("I;16", (403, 301), 300))}, "300, which does not fit the uint8"),
        ({"png": scene()["png"][:-30]}, "cut off or corrupt"),
        ({"png": None}, "None in 'png'"),
        ({"bbox": [130, 40, 280, 150]}, r"Row 1 has the box .* ends past its picture.*box_format"),
        ({"bbox": [0.5, 0.5, 0.1, 0.2]}, "is in fractions"),
        ({"bbox": [9, 9, -1, 1]}, "ends before it begins"),
        ({"bbox": [9, 9, np.nan, 1]}, "is not finite"),
    ],
)
def test_a_bad_mask_or_box_is_a_bad_row(change, message):
    rows = [scene()] * 20
    rows[1] = rows[1] | change
    source = jb.Images(jb.Records(rows), 8, crop="random", masks="png", boxes="bbox")
    with pytest.raises(jb.DataError, match=message):
        source.read([0, 1])
    with pytest.warns(UserWarning, match=message):
        batch = jb.Loader(source, 3, order="sequential", on_error="mask")[0]
    assert batch.valid.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("box_format", "given", "expected"),
    [
        ("xywh", [[40, 10, 40, 20], [0, 0, 50, 90], [150, 5, 90, 9]], [0, 5, 15, 10]),
        ("xyxy", [[40, 10, 80, 30], [0, 0, 50, 90], [150, 5, 240, 14]], [0, 5, 15, 15]),
        ("yxyx", [[0.1, 0.2, 0.3, 0.4], [0, 0, 1, 0.25], [0, 0.8, 1, 1]], [0.1, 0, 0.3, 0.3]),
    ],
)
def test_boxes_keep_their_format_and_are_clipped_or_zeroed(box_format, given, expected):
    rows = jb.Records([{"x": encoded(photograph(200, 100)), "boxes": given}])
    found = jb.Images(rows, 50, boxes="boxes", box_format=box_format)[0]["boxes"]
    np.testing.assert_allclose(found, [expected, [0] * 4, [0] * 4], atol=1e-6)


def detections():
    """As Hugging Face stores COCO."""
    rows = [
        {
            "image": {"bytes": (own := scene(row + 1))["jpg"], "path": None},
            "seg": {"bytes": own["png"], "path": None},
            "objects": {"bbox": [BOX] * (row % 3), "category": [5] * (row % 3)},
        }
        for row in range(6)
    ]
    return jb.Table(pa.Table.from_pylist(rows))


def views(**options):
    options = {"crop": "random", "area": (0.3, 1), "views": 2} | options
    return jb.Images(detections(), 24, masks="seg", boxes="objects/bbox", **options)


def test_each_view_has_its_own_crop_mask_and_boxes():
    batch = jb.Loader(views(), 6, order="sequential", buckets=[2])[0]
    image, mask, boxes = (np.asarray(batch[name]) for name in ("image", "seg", "objects/bbox"))
    assert (image.shape, mask.shape, boxes.shape) == (
        (6, 2, 24, 24, 3),
        (6, 2, 24, 24),
        (6, 2, 2, 4),
    )
    assert batch["length"].tolist() == [0, 1, 2] * 2
    assert (image[:, 0] != image[:, 1]).any((1, 2, 3)).all()
    assert not boxes[::3].any()
    for row, view in np.ndindex(6, 2):
        for box in boxes[row, view, : row % 3]:
            assert_agree(image[row, view], mask[row, view], box)
    one = jb.Loader(views(views=None), 6, order="sequential", buckets=[2])[0]
    np.testing.assert_array_equal(one["objects/bbox"], boxes[:, 0])
    np.testing.assert_array_equal(one["image"], image[:, 0])


@pytest.mark.parametrize("options", [{}, {"filter": "bicubic"}, {"crop": "pad", "area": (0.08, 1)}])
def test_no_cache_changes_them(tmp_path, options):
    def epochs(**cache):
        source = views(**options, **cache, views=None if "crop" in options else 2)
        return [*map(plain, jb.Loader(source, 1, buckets=[2]).stream(0, 18))]

    expected = epochs()
    assert epochs(cache_bytes=0) == epochs(cache_bytes=80_000) == expected
    assert epochs(cache_bytes=0, cache_dir=tmp_path) == expected
    for entry in sorted(tmp_path.glob("*/*"))[::2]:
        entry.write_bytes(bytes(entry.stat().st_size))
    assert epochs(cache_bytes=0, cache_dir=tmp_path) == expected


def test_a_kept_picture_gets_its_new_mask(tmp_path):
    for value in 1, 2:
        mask = encoded(Image.new("L", (64, 48), value))
        rows = jb.Records([{"a": encoded(photograph()), "b": mask}])
        assert (jb.Images(rows, 8, masks="b", cache_dir=tmp_path)[0]["b"] == value).all()


def test_a_folders_masks_are_found_by_their_stem(tmp_path):
    row = scene()
    write_files(tmp_path, {"images/a/b.1.jpg": row["jpg"], "masks/a/b.1.png": row["png"]})
    source = jb.Images(tmp_path / "images", 9, masks={"png": tmp_path / "masks" / "{stem}.png"})
    expected = jb.Images(jb.Records([row]), 9, masks="png", boxes=[])
    np.testing.assert_array_equal(source[0]["png"], expected[0]["png"])
    beside = jb.Images(tmp_path / "masks", 9, masks={"png": tmp_path / "masks" / "{stem}.png"})
    with pytest.raises(jb.DataError, match="both a picture and its mask"):
        beside[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": BOX},
        {"objects/bbox": [BOX, BOX]},
        *({name: BOX} for name in ("gtBoxes", "boxes.npy", "bbox_xyxy", "bndbox", "box2d")),
        {"boxes_and_classes": [[*BOX, 1]]},
        {"boxes": []},
        {"x1": 1, "y1": 1, "x2": 9, "y2": 9},
        {"bbox_x": 1, "bbox_y": 1, "bbox_w": 9, "bbox_h": 9},
        {"xmin": 1, "ymin": 1, "xmax": 9, "ymax": 9},
    ],
)
@pytest.mark.parametrize("crop", ["center", "stretch"])
def test_boxes_are_not_passed_on_unasked(fields, crop):
    rows = jb.Records([{"x": encoded(photograph())} | fields])
    name = next(iter(fields))
    with pytest.raises(ValueError, match=rf"boxes in '{name}'.*boxes=\[\]"):
        jb.Images(rows, 8, crop=crop)
    assert jb.Images(rows, 8, crop=crop, boxes=[])[0][name].tolist() == fields[name]


def test_what_needs_no_moving_passes():
    fields = {"inbox": BOX, "box": 3, "box_labels": BOX, "bbox": [0, 0, 0.5, 1]}
    row = jb.Images(jb.Records([{"x": encoded(photograph())} | fields]), 8, crop="stretch")[0]
    assert {name: row[name].tolist() for name in fields} == fields


def test_each_option_is_in_the_fingerprint():
    table = jb.Table(pa.Table.from_pylist([scene()]))
    changes = [{}, {"masks": "png"}, {"boxes": "bbox"}, {"boxes": "bbox", "box_format": "xyxy"}]
    changes += [{"resize": 9}, {"resize": 10}, {"filter": "bicubic"}, {"dtype": "uint16"}]
    changes += [{"crop": "random"}, {"crop": "random", "views": 2}, {"drawn_on": "upright"}]
    sources = [jb.Images(table, 8, **{"field": "jpg", "boxes": []} | own) for own in changes]
    assert len({source.fingerprint() for source in sources}) == len(changes)


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(633, 425), (90, 301), (20, 21)])
def test_resize_and_filter_give_pillows_pixels(filter, shape):
    data = encoded(photograph(*shape), "JPEG")
    width, height = (int(40 * side / min(shape)) for side in shape)
    whole = opened(data).resize((width, height), Image.Resampling[filter.upper()])
    left, top = (width - 36) // 2, (height - 31) // 2
    found = jb.Images(jb.Records([{"x": data}]), (31, 36), resize=40, filter=filter)[0]["image"]
    assert errors(found, whole.crop((left, top, left + 36, top + 31))).max() == 0


def test_a_sliver_is_not_resized_past_the_limit():
    with pytest.raises(jb.DataError, match="Resized, Row 0 has 256 x 2,560,000 pixels"):
        pixels(encoded(Image.new("L", (1, 10_000))), 224, resize=256)


@pytest.mark.parametrize("shape", [(633, 425), (90, 301), (1, 900)])
def test_pad_keeps_all_in_the_middle(shape):
    image = photograph(*shape)
    found = jb.Images(jb.Records([{"x": encoded(image)}]), 40, crop="pad")[0]["image"]
    width, height = (max(round(40 * side / max(shape)), 1) for side in shape)
    expected = Image.new("RGB", (40, 40))
    corner = (40 - width) // 2, (40 - height) // 2
    expected.paste(image.resize((width, height), Image.BILINEAR), corner)
    assert errors(found, expected).mean() < 1


DEEP = np.random.default_rng(0).integers(4096, size=(6, 9, 4), dtype=np.uint16)


def pixels(data, size=(6, 9), **options):
    return jb.Images(jb.Records([{"x": data}]), size, **options)[0]["image"]


@pytest.mark.parametrize(
    ("suffix", "channels"),
    [(s, c) for s in (".png", ".tiff", ".pnm") for c in (1, 3, 4) if (s, c) != (".pnm", 4)],
)
def test_16_bits_keep_their_values(suffix, channels):
    data = cv2.imencode(suffix, DEEP[..., [2, 1, 0, 3][:channels] if channels > 1 else 0])[1]
    for options in (
        {},
        {"filter": "bicubic"},
        {"crop": "random", "area": (1, 1), "ratio": (1.5, 1.5)},
    ):
        found = pixels(data.tobytes(), channels=channels, dtype="uint16", **options)
        np.testing.assert_array_equal(found, DEEP[..., :channels], strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bits_are_turned_upright(orientation):
    grey = encoded(Image.fromarray(DEEP[..., 0]), exif=turned(orientation))
    expected = np.asarray(ImageOps.exif_transpose(opened(grey)))
    colour = tiff(DEEP[..., :3], photometric="rgb", extratags=[(274, 3, 1, orientation)])
    for data in grey, colour:
        found = pixels(data, expected.shape, dtype="uint16")
        np.testing.assert_array_equal(found[..., 0], expected)


def test_16_bits_are_resized_in_16_bits():
    ramp = np.tile(np.arange(2880, dtype=np.uint16), (9, 1))
    found = pixels(encoded(Image.fromarray(ramp)), (2, 360), crop="stretch", dtype="uint16")
    assert np.abs(found[0, 1:-1, 0] - (np.arange(1, 359) * 8 + 3.5)).max() <= 1
    assert pixels(b"P5 1 1 4095\n\x0b\x40", 1, dtype="uint16").tolist() == [[[2880] * 3]]


def test_what_has_no_true_16_bits_is_refused():
    with pytest.raises(jb.DataError, match='has 8 bits a value, but dtype="uint16"'):
        pixels(encoded(photograph()), dtype="uint16")
    tiles = tiff(DEEP, photometric="rgb", tile=(16, 16), extratags=[(274, 3, 1, 3)])
    with pytest.raises(jb.DataError, match="tiles and a rotation"):
        pixels(tiles, dtype="uint16")
    planes = np.moveaxis(DEEP[..., :3], 2, 0)
    for dtype, compression in ("uint8", None), ("uint16", None), ("uint16", "zlib"):
        data = tiff(planes, photometric="rgb", planarconfig="separate", compression=compression)
        with pytest.raises(jb.DataError, match="bands stored apart"):
            pixels(data, dtype=dtype)


def test_a_fourth_band_is_blended_only_if_it_is_called_alpha():
    bands = (DEEP >> 4).astype(np.uint8)
    unnamed = cv2.imencode(".tiff", bands[..., [2, 1, 0, 3]])[1].tobytes()
    unspecified = tiff(bands, photometric="rgb", extrasamples=["unspecified"])
    for data in unnamed, unspecified:
        np.testing.assert_array_equal(pixels(data), bands[..., :3])
    alpha = [tiff(bands, photometric="rgb", extrasamples=["unassalpha"])]
    alpha.append(encoded(Image.fromarray(bands)))
    for data in unnamed, unspecified, *alpha:
        np.testing.assert_array_equal(pixels(data, channels=4), bands)
    assert all((pixels(data) != bands[..., :3]).mean() > 0.9 for data in alpha)
    data = encoded(photograph(9, 6), "JPEG")
    assert errors(pixels(data, channels=4), opened(data).convert("RGBA")).max() == 0
