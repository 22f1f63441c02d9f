"""For each source that joins the rows of many files, a way to save a file of one row."""

import io
import tarfile

import numpy as np

import jaxbatch as jb
from tests.helpers import write_shard
from tests.shards import instance


def write_tar(path, value=0):
    with tarfile.open(path, "w") as shard:
        member = tarfile.TarInfo(f"{path.stem}.cls")
        member.size = len(data := str(value).encode())
        shard.addfile(member, io.BytesIO(data))


def write_csv(path, value):
    path.write_text(f"x\n{value}\n")


# The suffix, a function that saves a number, the source, and the field that gives the number back.
KINDS = {
    "Tars": (".tar", write_tar, jb.Tars, "label"),
    "Arrays": (".npz", lambda path, value: np.savez(path, x=[value]), jb.Arrays, "x"),
    "Table": (".csv", write_csv, jb.Table, "x"),
    "Windows": (".csv", write_csv, lambda paths: jb.Windows(paths, 1), "x"),
    "TokenFile": (
        ".npy",
        lambda path, value: np.save(path, [value, value]),
        lambda paths: jb.TokenFile(paths, 1),
        "tokens",
    ),
    "TokenShards": (
        ".h5",
        lambda path, value: write_shard(path, [instance([value, value])]),
        jb.TokenShards,
        "input_ids",
    ),
}


def save_all(kind, folder, names):
    """Saves files that hold 0, 1 and so on. Returns the source and their paths."""
    suffix, save, source, _ = KINDS[kind]
    paths = [folder / f"{name}{suffix}" for name in names]
    for value, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, value)
    return source, paths


def values(kind, source):
    """Returns the number that each row holds."""
    return [np.ravel(source[row][KINDS[kind][3]])[0] for row in range(len(source))]
