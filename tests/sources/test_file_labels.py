import ast
import io
import os
import re

import fsspec
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import read_all, write_files
from tests.pictures import encoded, photograph
from tests.servers import Reply
from tests.sounds import encoded as recording


@pytest.fixture(params=["Files", "FileBlocks"])
def by_folder(request):
    return lambda root, **options: getattr(jb, request.param)(root, label="folder", **options)


def lay_out(root, **splits):
    names = [f"{split}/{name}/0.x" for split, classes in splits.items() for name in classes]
    return write_files(root, dict.fromkeys(names, b"x"))


@pytest.mark.parametrize("left", [{}, {"b/.keep": b"x"}, {"b/empty.x": b""}])
def test_a_class_folder_without_data_keeps_its_number(tmp_path, by_folder, left):
    write_files(tmp_path, {"a/0.x": b"x", "c/0.x": b"x", ".git/HEAD": b"x"} | left)
    (tmp_path / "b").mkdir(exist_ok=True)
    for root in (tmp_path, tmp_path / "*" / "*.x", [tmp_path / name for name in "abc"]):
        source = by_folder(root)
        assert (source.classes, read_all(source)["label"].tolist()) == (("a", "b", "c"), [0, 2])


@pytest.mark.parametrize(
    ("full", "lacking"),
    [
        ("train", "test"),
        ("Validation", "Training"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("TrainingSet", "TestSet"),
        ("fold1", "fold2"),
    ],
)
def test_a_split_that_lacks_a_class_is_refused(tmp_path, by_folder, full, lacking):
    lay_out(tmp_path, **{full: "abc", lacking: "ac"})
    assert by_folder(tmp_path / full).classes == ("a", "b", "c")
    for root in (tmp_path / lacking / "*" / "*.x", f"{tmp_path / lacking}/"):
        with pytest.raises(jb.DataError, match=f"{lacking}' lacks 'b', which .*{full}'") as caught:
            by_folder(root)
    classes = ast.literal_eval(re.search(r"classes=(\[.*\])", str(caught.value))[1])
    assert read_all(by_folder(root, classes=classes))["label"].tolist() == [0, 2]


@pytest.mark.parametrize(
    "splits",
    [
        {"pets": "ac", "animals": "abc"},
        {"cifar10_test": "ac", "cifar100_train": "abc"},
        {"test": "ac", "train": "xyz"},  # as in few-shot learning
        {"test": "AC", "train": "ac"},
        {"latest": "ac", "train": "abc"},
        {"test": "a", "train": "a"},
    ],
)
def test_other_neighbours_are_left_alone(tmp_path, by_folder, splits):
    (name, classes), _ = splits.items()
    assert by_folder(lay_out(tmp_path, **splits) / name).classes == tuple(classes)


def saved_array():
    np.save(file := io.BytesIO(), np.zeros(3))
    return file.getvalue()


LABELLED = {
    "JPEG": (lambda: encoded(photograph(), "JPEG"), lambda *a, **k: jb.Images(*a, 8, **k)),
    "wav": (lambda: recording(np.zeros(9)), lambda *a, **k: jb.Audio(*a, 8000, **k)),
    "npy": (saved_array, lambda root, label="folder", **k: jb.NpyFolder(root, label=label, **k)),
    "x": (lambda: b"x", jb.Files),
    "bin": (lambda: b"x", lambda root, **k: jb.FileBlocks(root, label="folder", **k)),
}


@pytest.mark.parametrize("suffix", LABELLED)
def test_a_split_that_is_not_sorted_by_class_is_refused(tmp_path, suffix):
    content, source = LABELLED[suffix]
    names = ["train/a/images/0", "train/b/images/0", "val/images/0", "val/images/1"]
    write_files(tmp_path, {f"{name}.{suffix}": content() for name in names})
    (tmp_path / "val" / "annotations").mkdir()
    assert source(tmp_path / "train").classes == ("a", "b")
    with pytest.raises(
        jb.DataError, match=r"class 'images', but .*train' .* has 'a', 'b'"
    ) as error:
        source(tmp_path / "val")
    assert source(tmp_path / "val", classes=["images"]).classes == ("images",)
    if suffix == "bin":
        assert "label=None" not in str(error.value)
    else:
        assert "label=None" in str(error.value)
        assert "label" not in source(tmp_path / "val", label=None)[1]
    for at, name in enumerate("ab"):
        (tmp_path / "val" / name).mkdir()
        os.rename(tmp_path / f"val/images/{at}.{suffix}", tmp_path / f"val/{name}/0.{suffix}")
    for name in "images", "annotations":
        (tmp_path / "val" / name).rmdir()
    assert read_all(source(tmp_path / "val"))["label"].tolist() == [0, 1]


@pytest.mark.parametrize("suffix", ["JPEG", "wav"])
@pytest.mark.parametrize("other", ["labels/0.txt", "annotations/all/instances.json"])
@pytest.mark.parametrize("splits", [["train", "val"], ["alone"]])
def test_a_folder_of_annotations_is_no_class(tmp_path, suffix, other, splits):
    content, source = LABELLED[suffix]
    for split in splits:
        write_files(tmp_path / split, {f"images/0.{suffix}": content(), other: b"3 .5 .5"})
    folder, name = tmp_path / splits[-1], other.partition("/")[0]
    for root in folder, folder / "*" / f"*.{suffix}":
        with pytest.raises(jb.DataError, match=f"'images', but no file in '{name}'.*label=None"):
            source(root)
        assert "label" not in source(root, label=None)[0]
        assert source(root, classes=["images"]).classes == ("images",)


def test_one_class_may_have_all_the_chosen_pictures(tmp_path):
    picture = encoded(photograph(), "JPEG")
    write_files(tmp_path, {"a/.keep": b"", "c/0.jpg": picture, "c/0.txt": b"x"})
    (tmp_path / "b").mkdir()
    assert jb.Images(tmp_path, 8)[0]["label"] == 2
    write_files(tmp_path, {"b/1.jpg": picture, "b/1.txt": b"x"})
    assert read_all(jb.Images(tmp_path / "*" / "0.jpg", 8))["label"].tolist() == [2]


def test_a_store_may_have_an_empty_class_folder_but_none_of_annotations(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{url}/images/0.jpg", encoded(photograph(), "JPEG"))
    store.mkdir(f"{url}/empty")
    assert jb.Images(url, 8).classes == ("empty", "images")
    store.pipe(f"{url}/labels/0.txt", b"3")
    with pytest.raises(jb.DataError, match="no file in 'labels' is an image"):
        jb.Images(url, 8)
    store.rm(url, recursive=True)


@pytest.mark.parametrize("label", ["extension", lambda path: path.suffix[1:]])
def test_splits_must_agree_under_any_label(tmp_path, label):
    names = ["train/0.a", "train/0.b", "train/0.c", "test/0.a", "test/0.c"]
    write_files(tmp_path, dict.fromkeys(names, b"x"))
    with pytest.raises(jb.DataError, match=r"lacks 'b'.*classes=\['a', 'b', 'c'\]"):
        jb.FileBlocks(tmp_path / "test", label=label)
    assert jb.FileBlocks(tmp_path / "test" / "*.[ac]", label=label).classes == ("a", "c")


def test_an_outage_is_not_taken_for_a_lack_of_folders(web, by_folder):
    lay_out(web.folder, train="abc", test="ac")
    web.answer = lambda request: None if request.path.startswith("/test") else Reply(503, {})
    with pytest.raises(jb.DataError, match="status 503"):
        by_folder(f"{web.url}/test")


def test_remote_folders_are_checked_too(web, by_folder):
    lay_out(web.folder, train="abc", test="ac")
    with pytest.raises(jb.DataError, match="test' lacks 'b'"):
        by_folder(f"{web.url}/test")
    (web.folder / "test" / "b").mkdir()
    assert read_all(by_folder(f"{web.url}/test"))["label"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (
            ["pets/cat/0.x", "pets/dog/0.x"],
            "holds 'cat', 'dog'. If those are the classes, name .*pets",
        ),
        (["pets/all/a/0.x", "pets/all/b/0.x"], "name .*pets/all'"),
        (["pets/0.x", "pets/1.x", "Labels.CSV"], "Labels.CSV' lies beside it.* jb.Table"),
    ],
)
def test_one_class_is_refused_where_the_labels_seem_to_lie_elsewhere(
    tmp_path, by_folder, names, remedy
):
    write_files(tmp_path, dict.fromkeys(names, b"x"))
    with pytest.raises(jb.DataError, match=remedy):
        by_folder(tmp_path)
    assert read_all(by_folder(tmp_path, classes=["pets"]))["label"].tolist() == [0, 0]


def test_one_class_is_read_where_nothing_else_could_be_the_labels(tmp_path, by_folder):
    write_files(tmp_path, dict.fromkeys(["good/0.x", "good/more/1.x", "README.md"], b"x"))
    assert by_folder(tmp_path).classes == ("good",)
