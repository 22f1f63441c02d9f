"""`jaxbatch inspect` on pictures, recordings, tables, token files and tar shards."""

import datetime
import os
import shutil
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
from matplotlib.image import imread
from PIL import Image

import jaxbatch as jb
from tests import pictures, sounds
from tests.cli.test_inspect import faults_of, pasted, report_of, run
from tests.corpora import write_tokenizer
from tests.helpers import write_files, write_shard
from tests.tf_files import serialized, write_pets, write_tfrecord

JPEG = pictures.encoded(pictures.photograph(64, 48), "JPEG")
PNG = pictures.encoded(pictures.photograph(30, 40))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_photos(root="pets"):
    files = {"cat/a.jpg": JPEG, "cat/b.JPG": JPEG, "dog/a.png": PNG, "LICENSE.txt": b"Free."}
    write_files(Path(root), files)


def write_clips():
    clips = {
        "no/a.wav": sounds.encoded(sounds.sweep(4000), 8000),
        "yes/a.flac": sounds.encoded(sounds.sweep(8000), 8000, "FLAC"),
        "yes/b.wav": sounds.encoded(sounds.sweep(32_000, 2), 16_000),
    }
    write_files(Path("clips"), clips)


def write_parquet(path, **columns):
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=3)


def counts(report):
    return {entry["name"]: entry["count"] for entry in report["classes"]}


def valid_rows(loader):
    return sum(int(batch.valid.sum()) for batch in loader)


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_a_tfds_folder_has_its_splits_classes_and_pictures(form):
    write_pets(Path("pets/1.0.0"), form)
    report = report_of("pets")
    assert (report["kind"], report["files"], counts(report)) == (
        "records",
        2,
        {"cat": 16, "dog": 16},
    )
    assert pasted("pets", "--split", "test")[0]["image"].shape == (8, 24, 24, 3)


def test_each_bad_file_of_records_is_listed():
    Path("data").mkdir()
    records = [serialized({"ids": [*range(n + 1)], "label": [n % 2]}) for n in range(9)]
    good, cut, damaged = (write_tfrecord(Path(f"data/{n}.tfrecord"), records) for n in "abc")
    assert valid_rows(pasted("data")) == 27
    cut.write_bytes(good.read_bytes()[:-3])
    damaged.write_bytes(good.read_bytes().replace(b"ids", b"idz", 1))
    faults = faults_of("data")
    assert [*faults] == ["data/b.tfrecord", "data/c.tfrecord"]
    assert "Record 8 of" in faults["data/b.tfrecord"]
    assert "Record 0 of" in faults["data/c.tfrecord"]


def test_pictures_have_their_classes_sizes_and_lines():
    write_photos()
    report, batch = report_of("pets", "--stats"), pasted("pets")[0]
    assert (report["kind"], counts(report)) == ("images", {"cat": 2, "dog": 1})
    assert report["formats"] == {"JPEG RGB": 2, "PNG RGB": 1}
    sizes = {name: (own["min"], own["max"]) for name, own in report["measures"].items()}
    assert sizes == {"height": (40, 48), "width": (30, 64)}
    assert [Path(entry["path"]).name for entry in report["skipped"]] == ["LICENSE.txt"]
    assert batch["image"].shape == (3, 48, 48, 3)
    means = np.asarray(batch["image"]).mean(axis=(0, 1, 2))
    np.testing.assert_allclose(report["stats"]["image"]["mean"], means)
    for arguments in ["pets/cat"], ["pets/cat/a.jpg"], ["pets/*/a.*", "--no-labels"]:
        assert list(pasted(*arguments)[0].keys()) == ["image"]


def test_its_lines_keep_16_bits_and_pass_boxes_on_with_a_note():
    png = pictures.encoded(Image.new("I;16", (9, 9), 2880))
    write_parquet("scans/a.parquet", image=[png] * 4, bbox=[[[1, 2, 3, 4]], [[5, 6, 7, 8]] * 2] * 2)
    assert "To move the boxes in 'bbox'" in run("scans")[1]
    row = pasted("scans").source[0]
    assert (np.unique(row["image"]).tolist(), row["bbox"].tolist()) == ([2880], [[1, 2, 3, 4]])


def test_every_bad_picture_is_listed():
    write_photos()
    bad = {"cat/cut.jpg": JPEG[:-300], "dog/empty.png": b"", "dog/page.jpg": b"<html>"}
    write_files(Path("pets"), bad)
    assert list(faults_of("pets")) == [f"pets/{name}" for name in bad]
    assert counts(report_of("pets")) == {"cat": 2, "dog": 1}


def test_recordings_have_their_classes_durations_and_lines():
    write_clips()
    report, loader = report_of("clips"), pasted("clips")
    assert (report["kind"], counts(report)) == ("audio", {"no": 1, "yes": 2})
    assert report["formats"] == {"8000 Hz mono": 2, "16000 Hz stereo": 1}
    assert [report["measures"]["seconds"][key] for key in ("min", "total")] == [0.5, 3.5]
    assert (loader.source.rate, report["lengths"]["max"], valid_rows(loader)) == (8000, 16_000, 3)

    flac = Path("clips/yes/a.flac").read_bytes()
    bad = {"no/hole.flac": flac[:2000] + bytes(2000) + flac[4000:], "no/text.wav": b"Hello."}
    write_files(Path("clips"), bad)
    assert list(faults_of("clips")) == [f"clips/{name}" for name in bad]


@pytest.mark.parametrize(("path", "panels"), [("pets", 2), ("clips", 3)])
def test_the_contact_sheet_passes_over_bad_files(path, panels):
    write_photos()
    write_clips()
    write_files(Path(), {"pets/$^$/bad.jpg": b"", "pets/$^$/b.jpg": JPEG, "clips/no/0.wav": b""})
    assert run(path, "--plot", "plot.png")[0] == 1
    sheet = np.split(imread("plot.png"), panels)[-1]
    assert len(sheet) == 385
    assert (np.ptp(sheet[..., :3], axis=-1) > 0.05).mean() > 0.01


def test_a_table_has_its_columns_lengths_label_and_lines():
    ids = [list(range(n)) for n in (1, 2, 3, 4, 5, 6)]
    columns = {"ids": ids, "text": ["a", None, "c", None, "e", "f"], "class": [*"xyxxyx"]}
    for name in "ab":
        write_parquet(f"rows/{name}.parquet", **columns, key=[2**40] * 6)
    report, loader = report_of("rows", "--stats"), pasted("rows/*.parquet")
    assert [tuple(column.values()) for column in report["columns"]] == [
        ("ids", "lists of int64", 0),
        ("text", "text", 4),
        ("class", "text", 0),
        ("key", "int64", 0),
    ]
    assert (report["files"], report["rows"], report["host_fields"]) == (2, 12, ["key", "text"])
    assert (report["lengths"]["total"], counts(report)) == (42, {"x": 8, "y": 4})
    np.testing.assert_allclose(report["stats"]["ids"]["mean"], np.concatenate(ids).mean())
    assert (valid_rows(loader), loader.source.classes) == (12, ("x", "y"))
    assert pasted("rows", "--no-labels").source.classes is None
    assert list(report_of("rows", "--fields", "ids", "--label", "key")["fields"]) == [
        "ids",
        "label",
    ]


def test_nulls_among_numbers_and_every_bad_file_of_a_table_are_listed():
    write_parquet("rows/a.parquet", x=[1, 2, 3, 4])
    write_parquet("rows/b.parquet", x=[5, None, None, 9])
    for name in "cd":
        Path(f"rows/{name}.parquet").write_bytes(Path("rows/a.parquet").read_bytes()[:-9])
    report, faults = report_of("rows", "--stats"), faults_of("rows")
    assert list(faults) == [f"rows/{name}.parquet" for name in "bcd"]
    assert "missing={'x': 0}" in faults["rows/b.parquet"]
    assert (report["rows"], report["columns"][0]["nulls"]) == (6, 2)
    assert report["stats"]["x"]["mean"] == [4]


@pytest.mark.parametrize(
    "value",
    [["a"], "a", JPEG, 2**40, [2**40], datetime.date(2020, 1, 1), datetime.timedelta(1)],
    ids=["texts", "text", "picture", "int64", "int64s", "date", "duration"],
)
def test_nulls_in_a_host_field_are_no_fault(value):
    write_parquet("a.parquet", host=[value, None] * 2, target=[5, 7, 7, 7])
    report = report_of("a.parquet")
    assert (report["faults"], report["rows"], report["columns"][0]["nulls"]) == ([], 4, 2)
    assert (list(report["fields"]), report["host_fields"]) == (["label"], ["host"])
    assert valid_rows(pasted("a.parquet")) == 4


def test_two_length_axes_and_text_alone_get_lines_that_run():
    write_parquet("pairs.parquet", source=[[1], [2, 3]], target=[[4, 5, 6], [7]])
    assert report_of("pairs.parquet")["lengths"]["total"] == 4
    assert valid_rows(pasted("pairs.parquet")) == 2
    write_parquet("text.parquet", city=["a", "b"], street=["c", "d"])
    np.savez("text.npz", city=["a", "b"], street=["c", "d"])
    for path in "text.parquet", "text.npz":
        report = report_of(path, "--stats")
        exec("\n".join(report["code"]), names := {})
        assert names["source"][1]["city"] == "b"
        assert "jb.map_rows" in report["notes"][-1]


def test_csv_flags_reach_the_lines_and_its_text_stays_text():
    name = "x'); raise SystemExit #\x1b[2J_label"
    lines = ["Title", f"größe|{name}", "1,5|é\x1b", "2,5|é\x1b"]
    Path("a.csv").write_text("\n".join(lines), "cp1252")
    assert "encoding=" in faults_of("a.csv")["a.csv"]
    flags = ["--encoding=cp1252", "--separator=|", "--decimal=,", "--skip-lines=1"]
    loader = pasted("a.csv", *flags)
    assert (sorted(loader[0]["größe"].tolist()), loader.source.classes) == ([1.5, 2.5], ("é\x1b",))
    assert run("a.csv", *flags)[1].replace("\n", "").isprintable()
    Path("b.tsv").write_text("1\t2\n3\t4\n")
    assert valid_rows(pasted("b.tsv", "--names", "a", "b")) == 2


def test_a_saved_hugging_face_data_set_of_pictures():
    datasets = pytest.importorskip("datasets")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    rows = {"image": [{"bytes": data, "path": None} for data in (JPEG, PNG, JPEG)]}
    data = datasets.Dataset.from_dict(rows | {"label": [1, 0, 1]}, datasets.Features(features))
    datasets.DatasetDict(train=data, test=data).save_to_disk("saved")
    assert counts(report_of("saved/train")) == {"dog": 1, "cat": 2}
    assert pasted("saved/train")[0]["image"].shape == (3, 48, 48, 3)
    status, _, err = run("saved")
    assert (status, "splits 'train', 'test'" in err) == (2, True)


def test_splits_are_never_taken_for_classes():
    write_photos("pets/train")
    write_photos("pets/val")
    for split in "train", "val":
        write_parquet(f"rows/{split}.parquet", x=[1])
        write_files(Path("flat"), {f"{split}.bin": bytes(8)})
        write_shard(f"flat/{split}.h5", [{"token_ids": [5, 6]}])
    for arguments in (
        ["pets"],
        ["rows"],
        ["flat", "--kind=tokens"],
        ["flat", "--kind=flat", "--dtype=uint16"],
    ):
        status, _, err = run(*arguments)
        assert (status, "Name " in err) == (2, True), err
    assert counts(report_of("pets/train")) == {"cat": 2, "dog": 1}


def test_subfolders_of_sequences_are_classes():
    for name, length in {"run/a": 3, "run/b": 4, "sit/a": 5}.items():
        os.makedirs(f"moves/{name[:3]}", exist_ok=True)
        np.save(f"moves/{name}.npy", np.ones((length, 2)))
    assert counts(report_of("moves")) == {"run": 2, "sit": 1}
    assert sorted(pasted("moves")[0]["label"].tolist()) == [0, 0, 1]
    assert pasted("moves", "--no-labels").source.classes is None


def test_label_files_take_an_encoding():
    write_files(Path(), {"groundTruth/a.txt": b"caf\xe9\n" * 3, "mapping.txt": b"0 caf\xe9"})
    os.mkdir("features")
    np.save("features/a.npy", np.ones((3, 2)))
    assert "encoding=" in faults_of("features")["mapping.txt"]
    assert pasted("features", "--encoding", "cp1252")[0]["labels"].tolist() == [[0, 0, 0]]


def test_an_array_file_with_text_and_rows_that_differ_in_length():
    with h5py.File("a.h5", "w") as file:
        file["name"], file["y"] = ["a", "b", "c"], [0, 1, 1]
        ids = file.create_dataset("ids", (3,), h5py.vlen_dtype(np.int32))
        ids[0], ids[1], ids[2] = [1], [2, 3], [4, 5, 6]
    report = report_of("a.h5", "--stats")
    assert (report["host_fields"], report["lengths"]["total"]) == (["name"], 6)
    assert report["stats"]["ids"]["mean"] == [3.5]
    assert valid_rows(pasted("a.h5")) == 3


def test_a_zarr_store_has_its_rows_and_its_damaged_chunk_is_named():
    days = np.datetime64("2024-01-01", "ns") + np.arange(9) * np.timedelta64(1, "D")
    variables = {"heat": (("time", "x"), np.arange(18.0).reshape(9, 2)), "land": ("x", [0, 1])}
    xarray.Dataset(variables, {"time": days}).to_zarr("store", zarr_format=2)
    report = report_of("store", "--stats")
    assert (report["kind"], report["rows"], report["host_fields"]) == ("arrays", 9, ["time"])
    assert report["stats"].keys() == {"heat"}
    assert valid_rows(pasted("store")) == 9
    Path("store/heat/0.0").write_bytes(b"damaged")
    assert "Rows 0 to 8 of 'heat'" in faults_of("store")["store"]


def test_flat_token_files():
    os.mkdir("flat")
    np.arange(3000, dtype=np.uint16).tofile("flat/train.bin")
    status, _, err = run("flat")
    assert (status, "--dtype uint16" in err) == (2, True)
    assert pasted("flat", "--dtype", "uint16")[0]["labels"].shape == (3, 1024)
    Path("flat/odd.bin").write_bytes(bytes(7))
    assert list(faults_of("flat", "--dtype", "uint16")) == ["flat/odd.bin"]

    Path("text.txt").write_text("Some text.\n\n" * 9)
    tokenizer = write_tokenizer(Path("tokenizer.json"))
    jb.prepare("text.txt", "out", tokenizer=tokenizer, flat=True, eos="[SEP]")
    assert isinstance(pasted("out").source, jb.TokenFile)


def test_the_time_axis_fits_the_labels_exactly_if_two_axes_fit_within_the_tolerance():
    write_files(Path(), {"groundTruth/a.txt": b"1\n" * 22})
    os.mkdir("features")
    np.save("features/a.npy", np.ones((25, 22)))
    assert pasted("features").source.time_axes["features"] == 1


def test_tar_shards():
    write_files(Path("0"), {"a.jpg": JPEG, "a.cls": b"1", "b.jpg": JPEG, "b.cls": b"0"})
    os.mkdir("shards")
    with tarfile.open("shards/0.tar", "w") as shard:
        shard.add("0")
    batch = pasted("shards")[0]
    assert (batch["image"].shape, sorted(batch["label"].tolist())) == ((2, 48, 48, 3), [0, 1])
    os.truncate(shutil.copy("shards/0.tar", "shards/1.tar"), 3000)
    assert (list(faults_of("shards")), report_of("shards")["rows"]) == (["shards/1.tar"], 2)
    os.rename("shards/0.tar", "shards/train.tar")
    os.rename("shards/1.tar", "shards/val.tar")
    status, _, err = run("shards")
    assert (status, "Name the files of one split" in err) == (2, True)


def test_pictures_can_be_read_as_bytes_without_their_extra(monkeypatch):
    write_photos()
    monkeypatch.setitem(sys.modules, "cv2", None)
    status, _, err = run("pets")
    assert (status, ".[images]" in err, "--kind files" in err) == (2, True, True)
    assert report_of("pets", "--kind", "files")["files"] == 4
    assert pasted("pets", "--label", "extension").source.classes == ("jpg", "png", "txt")


def test_a_csv_file_whose_quotes_are_plain_text():
    Path("a.csv").write_text('x,state\n1,"open\n2,shut\n')
    assert "quoted=False" in faults_of("a.csv")["a.csv"]
    assert valid_rows(pasted("a.csv", "--no-quoted")) == 2


def test_a_label_column_of_amounts_is_not_taken_for_classes():
    Path("a.csv").write_text("label\n" + "".join(f"{n * n}\n" for n in range(9)))
    assert sorted(pasted("a.csv")[0]["label"].tolist())[-1] == 64
