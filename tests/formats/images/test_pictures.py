import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, features

import jaxbatch as jb
from jaxbatch.formats.images import pictures as images
from tests.pictures import encoded, errors, opened, photograph, tiff, turned

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "SGI"]
FORMATS += ["AVIF"] * ("avif" in features.get_supported())
JPEG = encoded(photograph(320, 240), "JPEG", quality=90)


def pixels(data, channels=3):
    return images.decode(data, "'a.jpg'", channels).pixels


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *((format, mode, {}) for format in FORMATS for mode in ("RGB", "L")),
        *((format, mode, {}) for format in ("PNG", "BMP", "TIFF") for mode in ("P", "1")),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"subsampling": "4:2:2", "restart_marker_rows": 1}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (9, 9))]}),
        ("GIF", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (1, 1))]}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        ("TIFF", "LAB", {}),
        ("TIFF", "RGB", {"big_tiff": True}),
    ],
)
@pytest.mark.parametrize("size", [(37, 21), (1, 1)])
def test_pixels_are_pillows(format, mode, options, size):
    data = encoded(photograph(*size).convert(mode), format, **options)
    expected = opened(data).convert("RGB")
    assert images.is_image(data[:64])
    assert errors(pixels(data), expected).max() == 0
    assert errors(pixels(data, 1), expected.convert("L")).mean() < 0.5


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_transparent_parts_lie_on_white(format):
    rgba = np.array([[[200, 0, 0, 255], [200, 0, 0, 51], [9, 9, 9, 0]]], np.uint8)
    data = encoded(Image.fromarray(rgba), format, lossless=True)
    assert pixels(data).tolist() == [[[200, 0, 0], [244, 204, 204], [255, 255, 255]]]


@pytest.mark.parametrize(("format", "mode"), [("GIF", "P"), ("PNG", "P"), ("PNG", "L")])
def test_so_does_a_transparent_colour(format, mode):
    image = Image.fromarray(np.array([[0, 7]], np.uint8)).convert(mode)
    assert pixels(encoded(image, format, transparency=0), 1).tolist() == [[[255], [7]]]


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_are_scaled_and_not_clipped(suffix, channels):
    values = np.array([[[0], [257 * 100], [65535]]], np.uint16).repeat(channels, 2)
    data = cv2.imencode(suffix, values)[1].tobytes()
    assert pixels(data).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_a_pgm_file_says_which_value_is_white():
    assert pixels(b"P2 3 1 1000 0 200 1000\n", 1).tolist() == [[[0], [51], [255]]]


def test_16_bit_grey_may_be_transparent_or_inverted():
    image = Image.fromarray(np.array([[0, 257 * 100]], np.uint16))
    assert pixels(encoded(image, transparency=0), 1).tolist() == [[[255], [100]]]
    black_is_0, white_is_0 = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    inverted = encoded(image, "TIFF").replace(black_is_0, white_is_0)
    assert pixels(inverted, 1).tolist() == [[[255], [155]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", *{"AVIF"} & {*FORMATS}])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_picture_upright(format, orientation):
    data = encoded(photograph(37, 21), format, exif=turned(orientation))
    expected = ImageOps.exif_transpose(opened(data))
    assert expected.size == ((21, 37) if 5 <= orientation <= 8 else (37, 21))
    assert errors(pixels(data), expected).max() == 0
    assert images.read_header(io.BytesIO(data), "") == (format, "RGB", *expected.size[::-1])


def test_broken_exif_is_ignored():
    data = encoded(photograph(), "JPEG", exif=b"Exif\0\0not a TIFF header", dpi=(72, 72))
    assert errors(pixels(data), opened(data)).max() == 0


SCAN = JPEG.index(b"\xff\xda")


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(JPEG + b"a video" * 99, id="appended"),
        pytest.param(JPEG[:-2] + bytes(500) + JPEG[-2:], id="padded"),
        pytest.param(JPEG[:-2] + b"\1" * 12 + JPEG[-2:], id="stray bytes at the end"),
        pytest.param(JPEG[:20] + bytes(3) + JPEG[20:], id="stray bytes in the header"),
        pytest.param(JPEG[:11] + b"\2" + JPEG[12:], id="JFIF version"),
        pytest.param(JPEG[: SCAN + 12] + b"\0" + JPEG[SCAN + 13 :], id="scan parameters"),
    ],
)
def test_harmless_flaws_of_a_jpeg_are_forgiven(data):
    assert errors(pixels(data), opened(JPEG)).max() == 0


@pytest.mark.parametrize(
    ("mode", "options", "stops_early"),
    [
        *(("RGB", {"subsampling": way}, True) for way in ("4:2:0", "4:2:2", "4:4:4")),
        ("RGB", {"restart_marker_blocks": 3}, True),
        ("RGB", {"exif": turned(1), "optimize": True}, True),
        ("L", {}, True),
        ("RGB", {"exif": turned(3)}, False),
        ("RGB", {"progressive": True}, False),
        ("CMYK", {}, False),
    ],
)
@pytest.mark.parametrize(("width", "factor"), [(45, 1), (45, 2), (5, 4), (45, 8)])
def test_the_top_of_a_jpeg_is_as_in_the_whole(mode, options, stops_early, width, factor):
    noise = np.random.default_rng(0).integers(256, size=(149, width, 3), dtype=np.uint8)
    data = encoded(Image.fromarray(noise).convert(mode), "JPEG", **options)
    for channels in (1, 3):
        whole = images.decode(data, "", channels, lambda *_: factor).pixels
        for rows in range(1, len(whole) + 1):
            top = images.decode(data, "", channels, lambda *_: factor, rows).pixels
            assert np.array_equal(top[:rows], whole[:rows])
            assert rows > 9 or (len(top) < len(whole)) == stops_early


def test_orientation_may_be_given_as_xmp():
    data = encoded(photograph(37, 21), "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    assert errors(pixels(data), ImageOps.exif_transpose(opened(data))).max() == 0


def test_a_jpeg_that_is_cut_anywhere_in_its_header_is_an_error():
    for size in range(3, SCAN + 20):
        with pytest.raises(jb.DataError, match="cut off"):
            pixels(JPEG[:size])


def test_a_plain_jpeg_with_too_many_pixels_is_refused():
    at = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(jb.DataError, match="20,000 x 30,000 pixels"):
        pixels(JPEG[:at] + struct.pack(">HH", 30_000, 20_000) + JPEG[at + 4 :])


@pytest.mark.parametrize("size", [(30_000, 20_000), (11_586, 11_586)])
def test_a_jpeg_header_with_too_many_pixels_is_not_called_corrupt(size):
    at = JPEG.index(b"\xff\xc0") + 5
    file = io.BytesIO(JPEG[:at] + struct.pack(">HH", *size) + JPEG[at + 4 :])
    # Pillow 13.1's parser meets its own limit first, and words the error.
    with pytest.raises(jb.DataError, match=r"pixels.*limit.*Shrink or remove it"):
        images.read_header(file, "a.jpg")


def test_unusual_subsampling_is_read():
    sampling = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411]
    data = cv2.imencode(".jpg", np.full((64, 64, 3), 90, np.uint8), sampling)[1].tobytes()
    for factors in (b"\x41", b"\x14"):  # in a picture of one colour, the blocks fit either way
        changed = data.replace(b"\x03\x01\x41", b"\x03\x01" + factors, 1)
        assert errors(pixels(changed), np.full((64, 64, 3), 90)).max() == 0


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(JPEG[:9000] + JPEG[-2:], id="cut, with an end marker"),
        pytest.param(JPEG[:9000] + bytes(4096) + JPEG[9000 + 4096 :], id="a lost sector"),
        pytest.param(JPEG[:9000].ljust(len(JPEG), b"\0"), id="an unfinished download"),
        pytest.param(JPEG[:9000].ljust(len(JPEG), b"\0") + JPEG[-2:], id="zeros to the end"),
    ],
)
def test_damage_that_pillow_paints_over_is_an_error(data):
    assert errors(np.asarray(opened(data)), opened(JPEG)).mean() > 5
    with pytest.raises(jb.DataError, match=r"'a\.jpg' is cut off or corrupt"):
        pixels(data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.5, 0.95])
def test_a_cut_off_file_is_an_error(format, share):
    data = encoded(photograph(), format)
    with pytest.raises(jb.DataError, match=r"'a\.jpg' (is cut off|is empty|begins with)"):
        pixels(data[: int(share * len(data))])


def test_a_flipped_bit_in_a_png_is_an_error():
    data = bytearray(encoded(photograph(), compress_level=0))
    data[-40] ^= 64
    with pytest.raises(jb.DataError, match="corrupt"):
        pixels(bytes(data))


def test_too_many_pixels_are_refused_from_the_header():
    def claiming(side):
        data = encoded(Image.new("1", (1, 1)))
        chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]

    assert images.read_header(io.BytesIO(claiming(11_585)), "").width == 11_585
    with pytest.raises(jb.DataError, match="11,586 x 11,586 pixels, and the limit is 134,217,728"):
        pixels(claiming(11_586))


def test_values_with_no_set_range_are_refused():
    with pytest.raises(jb.DataError, match="floating-point"):
        pixels(encoded(Image.new("F", (2, 2), 0.5), "TIFF"))


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}])
def test_a_tiff_of_13_bands_is_not_called_corrupt(photometric, options):
    bands = np.arange(2 * 3 * 13, dtype=np.uint16).reshape(2, 3, 13)
    data = tiff(bands, photometric=photometric, planarconfig="contig", **options)
    with pytest.raises(jb.DataError, match=r"'a\.jpg' is a TIFF with 13 bands.*map_rows.*tifffile"):
        pixels(data)
    source = jb.map_rows(
        jb.Records([{"data": data}]), lambda row, _: {"x": tifffile.imread(io.BytesIO(row["data"]))}
    )
    np.testing.assert_array_equal(source[0]["x"], bands)


def test_a_big_endian_bigtiff_is_not_called_corrupt():
    values = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    np.testing.assert_array_equal(pixels(tiff(values, bigtiff=True, byteorder="<")), values)
    data = tiff(values, bigtiff=True, byteorder=">")
    with pytest.raises(jb.DataError, match=r"'a\.jpg' is a TIFF with BigTIFF.*big-endian.*PNG"):
        pixels(data)
    saved = encoded(Image.fromarray(tifffile.imread(io.BytesIO(data))), "PNG")
    np.testing.assert_array_equal(pixels(saved), values)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_bands_that_are_stored_apart_are_not_cut_down_to_the_first(compression):
    options = {"photometric": "minisblack", "planarconfig": "separate", "compression": compression}
    with pytest.raises(jb.DataError, match="13 bands"):
        pixels(tiff(np.ones((13, 2, 3), np.uint8), **options))


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_tiffs_of_other_numbers_are_not_called_corrupt(dtype, photometric):
    with pytest.raises(jb.DataError, match="no set black and white"):
        pixels(tiff(np.ones((2, 2, 3), dtype), photometric=photometric))


def test_a_compression_that_pillow_lacks_is_named():
    none, lerc = (struct.pack("<HHIH", 259, 3, 1, number) for number in (1, 34887))
    with pytest.raises(jb.DataError, match="compression number 34887"):
        pixels(encoded(photograph(), "TIFF").replace(none, lerc))


@pytest.mark.parametrize(
    "text",
    [b"BMW,Audi,Fiat,Ford,Kia\n", b"RIFF\0\0\0\0WAVEfmt ", b"GIFs", b"P5 12 30\nP6 11 28\n"],
)
def test_other_files_are_not_taken_for_images(text):
    assert not images.is_image(text)
