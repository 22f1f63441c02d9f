"""A folder that holds several splits is never read as one."""

import io
import os
import tarfile

import numpy as np
import pytest

import jaxbatch as jb


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_tar(path):
    with tarfile.open(path, "w") as shard:
        shard.addfile(tarfile.TarInfo(f"{path.stem}.txt"), io.BytesIO())


KINDS = {
    "tar": (write_tar, jb.Tars),
    "npz": (lambda path: np.savez(path, x=[1]), jb.Arrays),
    "npy": (lambda path: np.save(path, [1, 2]), lambda paths: jb.TokenFile(paths, 1)),
    "csv": (lambda path: write(path, "x\n1\n"), lambda paths: jb.Windows(paths, 1)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", [("train-00", "val-00"), ("wikiTraining", "wikiEval")])
def test_a_folder_of_two_splits_is_refused_unless_they_are_named(tmp_path, kind, names):
    save, source = KINDS[kind]
    for path in (paths := [tmp_path / f"{name}.{kind}" for name in names]):
        save(path)
    with pytest.raises(jb.DataError, match=f"holds both '{names[0]}.*' and '{names[1]}"):
        source(tmp_path)
    assert len(source(tmp_path / f"{names[0]}*")) == 1
    assert len(source(paths)) == len(source(tmp_path / "*")) == 2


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
