"""A folder that holds several splits is never read as one."""

import os
import re

import pytest

import jaxbatch as jb
from tests.storage.one_row_files import KINDS, save_all, write_tar


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "names",
    [
        ("train-00", "val-00"),
        ("wikiTraining", "wikiEval"),
        ("00-web_train", "01-books_holdout"),
        ("test_run_train", "test_run_test"),
        ("train_val", "test"),
    ],
)
def test_a_folder_of_two_splits_is_refused_unless_they_are_named(tmp_path, kind, names):
    source, paths = save_all(kind, tmp_path, names)
    for folder in tmp_path, [tmp_path]:
        with pytest.raises(jb.DataError, match=f"both '{names[0]}.*' and '{names[1]}") as caught:
            source(folder)
    assert len(source(tmp_path / re.search('such as "(.*?)"', str(caught.value))[1])) == 1
    assert len(source(paths)) == 2
    if kind == "Table":
        with pytest.raises(jb.DataError, match="holds both"):
            source(tmp_path / "*")
    else:
        assert len(source(tmp_path / "*")) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_is_refused_though_its_name_also_says_train(tmp_path, kind):
    source, _ = save_all(kind, tmp_path, ["train_log_train", "train_log_test"])
    with pytest.raises(jb.DataError, match=r"both 'train_log_train.*' and 'train_log_test"):
        source(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "names",
    [
        ("dev-server", "prod-server"),
        ("dev-server", "test-server", "prod-server"),
        ("test_results", "sales"),
        ("train_times", "bus_times"),
        ("fold1", "fold2", "extra"),
    ],
)
def test_a_word_for_a_split_is_not_enough_to_refuse_a_folder(tmp_path, kind, names):
    source, _ = save_all(kind, tmp_path, names)
    assert len(source(tmp_path)) == len(source(tmp_path / "*")) == len(names)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("held_out", ["test", "Val_set", "validation-00000-of-00002"])
def test_a_file_that_is_named_only_as_held_out_is_refused_beside_others(tmp_path, kind, held_out):
    source, paths = save_all(kind, tmp_path, ["data", held_out])
    with pytest.raises(jb.DataError, match=f"holds '{held_out}.*' beside 'data"):
        source(tmp_path)
    assert len(source(paths)) == 2


def test_npy_files_of_two_splits_are_two_fields(tmp_path):
    save_all("TokenFile", tmp_path, ["x_train", "x_test"])
    assert jb.Arrays(tmp_path)[0].keys() == {"x_train", "x_test"}


def test_names_that_only_resemble_splits_are_read(tmp_path):
    (tmp_path / "test").mkdir()
    for name in "train_1", "train_latest", "contest", "fold1":
        write_tar(tmp_path / "test" / f"{name}.tar")
    assert len(jb.Tars(tmp_path / "test")) == 4


def test_split_folders_are_not_classes(tmp_path):
    for name in "train/bus", "train/train", "train/test tube", "train/van", "test/bus":
        write(tmp_path / name / "a.txt")
    with pytest.raises(jb.DataError, match="holds the splits 'test', 'train'"):
        jb.Files(tmp_path)
    assert jb.Files(tmp_path / "train").classes == ("bus", "test tube", "train", "van")
    assert jb.Files(tmp_path, classes=["train", "test"]).classes == ("train", "test")


def test_a_table_in_a_split_folder_numbers_its_classes_as_its_sibling_does(tmp_path):
    write(tmp_path / "train/a.csv", "x,kind\n1,ant\n2,bee\n3,cow\n")
    write(tmp_path / "test/a.csv", "x,kind\n1,ant\n3,cow\n")
    with pytest.raises(jb.DataError, match="lacks 'bee'"):
        jb.Table(tmp_path / "test", label="kind")
    classes = jb.Table(tmp_path / "train", label="kind").classes
    assert jb.Table(tmp_path / "test", label="kind", classes=classes)[1]["label"] == 2


def test_class_folders_on_two_drives_are_not_labelled_by_drive(tmp_path, monkeypatch):
    def on_two_drives(paths):
        raise ValueError("Paths don't have the same drive")

    roots = [tmp_path / "c" / "cat", tmp_path / "d" / "dog"]
    for root in roots:
        write(root / "a.txt")
    monkeypatch.setattr(os.path, "commonpath", on_two_drives)
    with pytest.raises(jb.DataError, match="two drives"):
        jb.FileBlocks(roots, label="folder")
    assert jb.FileBlocks(roots, label=lambda path: path.parent.name).classes == ("cat", "dog")
