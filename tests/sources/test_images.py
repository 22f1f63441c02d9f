import io
import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import jaxbatch as jb
from jaxbatch.formats.images import pictures as images
from tests.helpers import plain, read_all, rows_of, write_files
from tests.pictures import encoded, errors, opened, photograph

FILES = {
    "cat/0.jpg": encoded(photograph(64, 48), "JPEG"),
    "cat/1.JPG": encoded(photograph(250, 333), "JPEG"),
    "cat/2.png": encoded(photograph(31, 20), "JPEG"),
    "dog/3.png": encoded(photograph(200, 150)),
    "dog/4.webp": encoded(photograph(16, 16), "WEBP"),
    "dog/5": encoded(photograph(1, 1), "GIF"),
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "photos", FILES)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that were decoded."""
    names, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *args: names.append(args[1]) or decode(*args))
    return names


def epochs(source, count=2, **options):
    loader = jb.Loader(source, 4, **options)
    return [plain(batch) for batch in loader.stream(0, count * len(loader))]


def test_a_folder_gives_images_and_labels(folder):
    write_files(folder, {"LICENSE.txt": b"Free", "cat/labels.csv": b"a,b\n", "dog/notes": b""})
    source = jb.Images(folder, 8)
    batch = jb.Loader(source, 6, order="sequential")[0]
    assert list(batch.keys()) == ["image", "label"]
    assert (batch["image"].shape, batch["image"].dtype) == ((6, 8, 8, 3), np.uint8)
    assert (source.classes, batch["label"].tolist()) == (("cat", "dog"), [0, 0, 0, 1, 1, 1])
    assert read_all(source)["name"].tolist() == list(FILES) == list(source.names)
    others = ("LICENSE.txt", "cat/labels.csv", "dog/notes")
    assert set(source.skipped) == {str(folder / name) for name in others}


def test_a_folder_may_hold_any_picture_that_pillow_writes(tmp_path):
    picture, formats = photograph(16, 16), Image.registered_extensions()
    names = ["ppm", "pgm", "pbm", "pnm", "avif", "jp2", "j2k", "tga", "pcx", "sgi", "dds", "dib"]
    names += ["qoi", "ico", "xbm"]
    names = [name for name in names if formats.get(f".{name}") in Image.SAVE]
    for name in names:
        picture.convert({"pgm": "L", "pbm": "1", "xbm": "1"}.get(name, "RGB")).save(
            tmp_path / f"a.{name}"
        )
    source = jb.Images(tmp_path, 16, label=None)
    assert (len(names) >= 13, source.names) == (True, tuple(sorted(f"a.{n}" for n in names)))
    for row, name in enumerate(source.names):
        expected = opened((tmp_path / name).read_bytes()).convert("RGB")
        assert errors(source[row]["image"], expected).max() == 0


DATA_FILES = {
    "a.h5": b"\x89HDF\r\n\x1a\n",
    "a.pdf": b"%PDF-1.4\n",
    "a.mpg": b"\0\0\1\xb3\x01\x00\x10",
    "a.eps": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "a.grib": b"GRIB\0\0\0\1",
    "a.pcd": b"# .PCD v0.7\n",
    "a.pb": b"\n\x02id",
    "a.h": b"#define a_width 1\n",
}


def test_data_files_that_pillow_knows_by_name_are_no_pictures(folder):
    before = jb.Images(folder, 8)
    write_files(folder / "cat", {name: data + bytes(200) for name, data in DATA_FILES.items()})
    source = jb.Images(folder, 8)
    assert (source.names, source.fingerprint()) == (before.names, before.fingerprint())
    assert len(source.skipped) == len(DATA_FILES)
    for data in DATA_FILES.values():
        with pytest.raises(jb.DataError, match=r"is not a picture|PCX"):
            jb.Images(jb.Records([{"x": data + bytes(200)}]), 8)[0]


def test_the_samples_of_a_tar_may_each_have_another_format(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for at, suffix in enumerate(["ppm", "tga", "png"]):
            photograph(8, 8).save(path := tmp_path / f"{at}.{suffix}")
            tar.add(path, path.name)
    for image in read_all(jb.Images(jb.Tars(tmp_path), 8))["image"]:
        assert errors(image, photograph(8, 8)).max() == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize(("size", "channels"), [((24, 24), 3), ((100, 150), 1)])
def test_center_and_stretch_are_close_to_pillows(format, orientation, size, channels):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(photograph(633, 425), format, exif=exif, compress_level=0)
    image = ImageOps.exif_transpose(opened(data)).convert("RGB" if channels == 3 else "L")
    for crop, resize in {"center": ImageOps.fit, "stretch": Image.Image.resize}.items():
        source = jb.Images(jb.Records([{"x": data}]), size, crop=crop, channels=channels)
        assert errors(source[0]["image"], resize(image, size[::-1], Image.BILINEAR)).mean() < 1.5


def test_a_random_crop_is_a_box_of_the_given_area_and_ratio():
    across, down = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    data = encoded(Image.fromarray(np.dstack([across, down, down])))
    source = jb.Images(
        jb.Records([{"x": data}] * 20), 64, crop="random", area=(0.125, 0.125), ratio=(2, 2)
    )
    crops = read_all(source)["image"].astype(int)
    assert np.abs(np.ptp(crops[..., :2], (1, 2)) - (126, 63)).max() <= 1
    assert len({tuple(crop[0, 0]) for crop in crops}) == 20


@pytest.mark.parametrize("crop", ["random", "center"])
def test_batches_depend_on_neither_cache_nor_workers(folder, crop):
    expected = epochs(jb.Images(folder, 8, crop=crop), 3)
    for cache_bytes, workers in [(0, 1), (1500, 3), (30_000, 2)]:
        source = jb.Images(folder, 8, crop=crop, cache_bytes=cache_bytes)
        assert epochs(source, 3, workers=workers) == expected
        assert epochs(pickle.loads(pickle.dumps(source)), 3) == expected


def test_a_long_read_gives_what_its_rows_give_alone(folder):
    source, rows = jb.Images(folder, 8, crop="random", cache_bytes=5000), np.arange(250) * 5 % 6
    for name, values in source.read(rows).items():
        np.testing.assert_array_equal(values, read_all(source)[name][rows])


def test_crops_are_new_each_epoch_and_the_same_on_resuming(folder):
    def loader(size=8, **options):
        return jb.Loader(jb.Images(folder, size, crop="random", **options), 5, order="sequential")

    first = loader()
    before = [np.array(batch["image"]) for batch in first]
    state, resumed = first.state_dict(), loader()
    after = [np.array(batch["image"]) for batch in first]
    assert (before[0] != after[0]).any((1, 2, 3)).all()
    resumed.load_state_dict(state)
    np.testing.assert_array_equal([batch["image"] for batch in resumed], after)
    for other in (loader(9), loader(area=(0.5, 1)), loader(channels=1)):
        with pytest.raises(ValueError, match="state"):
            other.load_state_dict(state)


def test_cached_pictures_are_neither_read_nor_decoded(folder, decoded):
    source = jb.Images(folder, 8, crop="random")
    source.read([0, 0, 1])
    first = read_all(source)["image"]
    assert len(decoded) == 6
    write_files(folder, dict.fromkeys(FILES, b"changed"))
    np.testing.assert_array_equal(read_all(source)["image"], first)
    assert len(pickle.dumps(source)) < 3000


def test_a_full_cache_keeps_what_it_has(folder, decoded):
    source = jb.Images(folder, 100, cache_bytes=65_000)  # room for two
    for _ in range(3):
        read_all(source)
    assert len(decoded) == 6 + 4 + 4


def test_damage_below_the_crop_is_found_in_every_epoch(tmp_path):
    data = encoded(photograph(64, 400), "JPEG")
    write_files(tmp_path, {"0.jpg": data, "1.jpg": data[:-60] + data[-2:]})
    source = jb.Images(tmp_path, 64, crop="random", area=(0.1, 0.1), label=None, cache_bytes=0)
    with pytest.warns(UserWarning, match=r"1\.jpg"):
        batches = list(jb.Loader(source, 2, order="sequential", on_error="mask").stream(0, 6))
    assert [batch.valid.tolist() for batch in batches] == [[True, False]] * 6


def test_so_is_damage_to_a_file_that_took_the_place_of_a_sound_one(tmp_path):
    data, path = encoded(photograph(64, 400), "JPEG"), tmp_path / "a.jpg"
    path.write_bytes(data)
    rows = jb.Records([{"file": str(path)}])
    source = jb.Images(rows, 64, crop="random", area=(0.1, 0.1), field="file", cache_bytes=0)
    source.read([0])
    path.write_bytes(data[:-60] + data[-2:])
    with pytest.raises(jb.DataError, match="corrupt"):
        source.read([0])


@pytest.mark.parametrize("crop", ["random", "center"])
@pytest.mark.parametrize("of_bytes", [False, True])
def test_a_named_cache_dir_keeps_pictures_for_later_runs(folder, tmp_path, decoded, crop, of_bytes):
    def run(**options):
        files = jb.Records([{"x": data} for data in FILES.values()]) if of_bytes else folder
        source = jb.Images(files, 8, crop=crop, cache_bytes=0, **options)
        decoded.clear()
        return [read_all(source)["image"].tolist() for _ in range(2)], len(decoded)

    (expected, _), cache = run(), tmp_path / "cache"
    assert run() == (expected, 12)  # so the default folder has none
    assert [run(cache_dir=cache) for _ in range(2)] == [(expected, 6), (expected, 0)]
    entry = max(cache.glob("*/*"), key=lambda path: path.stat().st_size)
    entry.write_bytes(bytes([entry.read_bytes()[0] ^ 1]) + entry.read_bytes()[1:])
    assert [run(cache_dir=cache) for _ in range(2)] == [(expected, 1), (expected, 0)]


def test_a_cache_dir_may_be_damaged_or_emptied_during_a_run(folder, tmp_path):
    source = jb.Images(folder, 50, crop="random", cache_bytes=0, cache_dir=tmp_path / "cache")
    expected = epochs(jb.Images(folder, 50, crop="random"))
    assert epochs(source) == expected
    for spoil in (lambda path: path.write_bytes(bytes(path.stat().st_size)), Path.unlink):
        assert len([*map(spoil, list(tmp_path.glob("cache/*/*")))]) == 6
        assert epochs(source) == expected


def test_a_kept_picture_serves_no_other_file_or_settings(folder, tmp_path):
    def check(size=8, **options):
        kept = jb.Images(folder, size, cache_dir=tmp_path / "cache", **options)
        assert epochs(kept) == epochs(jb.Images(folder, size, **options))

    for options in ({}, {"size": 9}, {"channels": 1}, {"crop": "stretch"}, {"crop": "random"}):
        check(**options)
    check(crop="random", area=(1, 1))
    write_files(folder, {"cat/0.jpg": FILES["dog/3.png"]})
    check()


def test_pictures_leave_the_cache_dir_to_remote_files_in_the_first_epoch(tmp_path, web, decoded):
    write_files(web.folder, FILES)
    urls, counts = [f"{web.url}/{name}" for name in FILES], []
    source = jb.Images(urls, 8, cache_bytes=0, cache_dir=tmp_path / "cache")
    for _ in range(3):
        read_all(source)
        counts.append(len(decoded))
    assert counts == [6, 12, 12]


def test_labels_need_no_decoding(folder, decoded):
    source = jb.Images(folder, 8)
    train, test = jb.split(source, 1 / 3, stratify="label")
    assert np.repeat(*test.runs("label")).tolist() == [0, 1]
    assert (len(train), decoded) == (4, [])


@pytest.mark.parametrize("content", [FILES["cat/0.jpg"][:900], b"<html>404</html>", b""])
def test_a_bad_file_is_named_or_masked(folder, content):
    write_files(folder, {"cat/0.jpg": content})
    with pytest.raises(jb.DataError, match=r"photos.cat.0\.jpg' "):
        list(jb.Loader(jb.Images(folder, 8), 4))
    with pytest.warns(UserWarning, match=r"0\.jpg"):
        rows = rows_of(jb.Loader(jb.Images(folder, 8), 4, on_error="mask"))
    assert sorted(rows) == [1, 2, 3, 4, 5]


def test_every_kind_of_source_gives_the_same_pictures(folder, tmp_path, web):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for number, data in enumerate(FILES.values()):
            for suffix, content in {"jpg": data, "json": b"{}"}.items():
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    write_files(web.folder, FILES)
    expected = read_all(jb.Images(folder, 8))["image"]
    for source in (
        jb.Images(jb.concat([jb.subset(jb.Files(folder), rows) for rows in np.c_[:3, 3:6].T]), 8),
        jb.Images(jb.Tars(tmp_path / "shard.tar"), 8),
        jb.Images(jb.Records([{"file": str(folder / name)} for name in FILES]), 8, field="file"),
        jb.Images([f"{web.url}/{name}" for name in FILES], 8, cache_dir=tmp_path / "cache"),
    ):
        source.read([4, 1])
        fields = read_all(source)
        np.testing.assert_array_equal(fields["image"], expected)
        assert not fields.keys() & {"data", "jpg", "file"}


def test_a_hugging_face_column_holds_bytes_or_paths(folder, tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": data, "path": None} for data in FILES.values()]
    cells[1] = {"bytes": None, "path": str(folder / "cat/1.JPG")}
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"image": cells, "label": [0, 0, 0, 1, 1, 1]}
    datasets.Dataset.from_dict(columns, datasets.Features(kinds)).to_parquet(tmp_path / "a.parquet")
    source = jb.Images(jb.Table(tmp_path / "a.parquet"), 8, crop="random")
    assert tuple(source.classes) == ("cat", "dog")
    assert epochs(source) == epochs(jb.Images(folder, 8, crop="random"))


def test_a_row_whose_file_varies_is_not_served_from_the_cache():
    def draw(row, rng):
        shade = int(rng.integers(256))
        return {"png": encoded(Image.new("L", (2, 2), shade)), "shade": shade}

    source = jb.Images(jb.map_rows({"x": [0, 1]}, draw), 1, crop="random", channels=1)
    batches = list(jb.Loader(source, 2, order="sequential").stream(0, 3))
    assert len({batch["shade"][0].item() for batch in batches}) > 1
    for batch in batches:
        assert batch["image"].ravel().tolist() == batch["shade"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be from 1 to 4,096"),
        ({"size": (8, 8, 3)}, r"\(height, width\)"),
        ({"crop": "centre"}, "Unknown crop 'centre'"),
        ({"area": (0.5, 1)}, 'are for crop="random"'),
        ({"crop": "random", "area": (8, 100)}, "area must be"),
        ({"crop": "random", "ratio": 1}, "ratio must be"),
        ({"channels": 2}, "3 for RGB, 1 for grey or 4"),
        ({"dtype": "float32"}, "Unknown dtype 'float32'"),
        ({"views": 2}, "all views would be equal"),
        ({"resize": 7}, "resize must be from 8"),
        ({"resize": 9, "crop": "pad"}, 'resize is for crop="center"'),
        ({"filter": "cubic"}, "Unknown filter 'cubic'"),
        ({"box_format": "xyxy"}, "box_format is for the fields that boxes= names"),
        ({"masks": ["data"], "field": "data"}, "'data' is the picture"),
        ({"field": "jpg"}, "Unknown field 'jpg'"),
    ],
)
def test_bad_arguments_are_named(folder, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Images(folder, **{"size": 8} | options)


def test_a_missing_decoder_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match="the extra 'images'"):
        jb.Images(folder, 8)


def test_pictures_that_are_kept_decoded_are_not_fetched_ahead_again(web, tmp_path):
    rng = np.random.default_rng(0)
    for shard in range(8):
        with tarfile.open(web.folder / f"{shard}.tar", "w") as archive:
            for row in range(20):
                pixels = rng.integers(256, size=(100, 100, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(path := tmp_path / f"{shard}-{row}.png")
                archive.add(path, path.name)
    samples = jb.Tars(f"{web.url}/{{0..7}}.tar", counts=20, cache_bytes=2**21, cache_dir=False)
    loader = jb.Loader(jb.Images(samples, 8), 8, order=jb.BlockShuffle(window=1))
    assert sorted(rows_of(loader)) == list(range(160))
    sent = web.sent
    assert sorted(rows_of(loader)) == list(range(160))
    assert web.sent == sent
