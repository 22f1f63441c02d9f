"""`jaxbatch inspect` on data that no source reads, and on its look-alikes that one does."""

import gzip
import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests import sounds
from tests.cli.test_inspect import pasted, report_of, run
from tests.cli.test_inspect_kinds import JPEG, PNG
from tests.helpers import write_files


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def saved(save, *args, **arrays):
    save(buffer := io.BytesIO(), *args, **arrays)
    return buffer.getvalue()


def each(*patterns, **contents):
    """Three files for each pattern, with the content that is given for its extension."""
    contents = {"jpg": JPEG, "png": PNG, "wav": WAV} | contents
    return {p.format(n): contents.get(p.rpartition(".")[2], BYTES) for p in patterns for n in "abc"}


BYTES = bytes(range(200))
WAV = sounds.encoded(sounds.sweep(4000), 8000)
IDX = struct.pack(">4i", 2051, 2, 28, 28) + bytes(2 * 28 * 28)
ZIP = zipped({"cat/a.jpg": JPEG, "dog/a.jpg": JPEG})
MNIST = {"train-images-idx3-ubyte": IDX, "train-labels-idx1-ubyte": IDX[:10]}
VOC = each("JPEGImages/{}.jpg", "Annotations/{}.xml", "SegmentationClass/{}.png")

UNKNOWN_FILES = {
    "a.txt.gz": gzip.compress(b"Hello."),
    "train-images-idx3-ubyte": IDX,
    "train-images.idx": IDX,
    "pets.zip": ZIP,
    "a.tfrecord": BYTES,
    "a.pt": zipped({"a/data.pkl": BYTES}),
}
UNKNOWN_FOLDERS = {
    "mnist": MNIST | {f"{name}.gz": gzip.compress(data) for name, data in MNIST.items()},
    "mnist with dots": {"train-images.idx3-ubyte": IDX, "train-labels.idx1-ubyte": IDX[:10]},
    "cifar": each("data_batch_{}") | {"batches.meta": b"names", "readme.html": BYTES},
    "cifar as binary": each("data_batch_{}.bin") | {"batches.meta.txt": b"cat"},
    "zip": {"pets.zip": ZIP, "labels.csv": b"id\n1\n"},
    "tfds": each("mnist-train.tfrecord-0000{}-of-00003") | {"features.json": b"{}"},
    "recordio": {"train.rec": BYTES, "train.idx": b"0\t0\n"},
    "zarr": {"wind/0.0": BYTES, "wind/1.0": BYTES, "rain/0.0": BYTES, "rain/1.0": BYTES},
    "lmdb": {"data.mdb": BYTES, "lock.mdb": BYTES},
    "videos": each("{}.mp4"),
    "voc": VOC,
    "voc with more lists than pictures": VOC | {f"Sets/{n}.txt": b"a" for n in range(40)},
    "voc by year": {f"VOC{year}/{name}": VOC[name] for year in (2007, 2012) for name in VOC},
    "coco": each("train2017/{}.jpg") | {"annotations/instances.json": b"{}"},
    "yolo": each("images/{}.jpg", "labels/{}.txt"),
    "boxes beside pictures": each("{}.jpg", "{}.xml"),
    "masks": each("images/{}.jpg", "masks/{}.png"),
    "masks as arrays": each("photos/{}.jpg", "masks/{}.npy", npy=saved(np.save, np.eye(3))),
    "depth maps": each("images/{}.jpg", "depth/{}.png"),
    "transcripts": each("{}.wav", "{}.txt"),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(*arguments):
    for flags in [], ["--json"]:
        status, out, err = run(*arguments, *flags)
        assert (status, out) == (2, ""), out
    assert f"does not know the data in {arguments[0]!r}" in err
    assert "Parquet" in err
    return err


@pytest.mark.parametrize("name", UNKNOWN_FILES)
def test_an_unknown_file_gets_no_verdict_and_no_loader(name):
    Path(name).write_bytes(UNKNOWN_FILES[name])
    assert "write a jb.Records" in refusal(name)


@pytest.mark.parametrize("layout", UNKNOWN_FOLDERS)
def test_an_unknown_folder_gets_neither_but_can_be_read_as_bytes(layout):
    write_files(Path("data"), files := UNKNOWN_FOLDERS[layout])
    err = refusal("data")
    assert any(repr(name) in err for name in files)
    assert report_of("data", "--kind", "files")["files"] == len(files)


def test_an_unknown_pattern():
    write_files(Path(), each("{}.avro"))
    assert "3 like 'a.avro'" in refusal("*.avro")


def test_annotated_pictures_can_be_checked_in_each_way_that_the_message_gives():
    write_files(Path("voc"), VOC)
    assert "--no-labels" in refusal("voc")
    for arguments in ["voc/JPEGImages"], ["voc", "--no-labels"], ["voc", "--kind", "images"]:
        assert list(pasted(*arguments)[0].keys()) == ["image"]
    write_files(Path("shop"), each("hats/{}.jpg", "masks/{}.jpg"))
    assert pasted("shop", "--label", "folder").source.classes == ("hats", "masks")


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        (
            each("{}.pdf", "{}.html", "{}.zip", "{}.jpg", jpg=JPEG[:200]),
            ("html", "jpg", "pdf", "zip"),
        ),
        (each("{}.pdf", "{}.csv", "{}.doc") | {"d.pdf": BYTES}, ("csv", "doc", "pdf")),
        (each("good/{}.bin", "bad/{}.bin"), ("bad", "good")),
    ],
)
def test_a_folder_of_arbitrary_files_is_read_as_blocks_and_not_called_clean(files, classes):
    write_files(Path("data"), files)
    assert pasted("data").source.classes == classes
    out = run("data")[1]
    assert ("No bad files" in out, "content is not checked" in out) == (False, True)


@pytest.mark.parametrize(
    "files",
    [
        each("cat/{}.jpg", "dog/{}.jpg", "cat/{}.xml", "dog/{}.xml"),
        each("mask/{}.jpg", "no_mask/{}.jpg"),
        each("n01/images/{}.jpg", "n02/images/{}.jpg") | {"n01/boxes.txt": BYTES},
    ],
)
def test_class_folders_are_not_taken_for_annotations(files):
    write_files(Path("data"), files)
    assert len(pasted("data").source.classes) == 2


def test_an_array_file_is_known_by_any_name_and_a_folder_of_them_gets_directions():
    write_files(Path("data"), each("{}.npz", npz=saved(np.savez, x=[1, 2])))
    Path("arrays.zip").write_bytes(Path("data/a.npz").read_bytes())
    assert report_of("arrays.zip")["rows"] == 2
    status, _, err = run("data")
    assert (status, "Name one, such as 'data/a.npz'" in err) == (2, True)
