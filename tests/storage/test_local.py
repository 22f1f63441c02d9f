"""A local file that is replaced under its old size and time, or only touched."""

import io
import os
import pickle
import shutil
import tarfile

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import read_all

VALUES = np.arange(20_000, dtype=np.int32).reshape(-1, 4)


def save_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


def save_tar(path, values):
    with tarfile.open(path, "w") as archive:
        member = tarfile.TarInfo("0.bin")
        member.size = values.nbytes
        archive.addfile(member, io.BytesIO(values.tobytes()))


def save_parquet(path, values):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"x": values.ravel()}), path, compression="none")


def save_arrow(path, values):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"x": values.ravel()})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def save_raw(path, values):
    values.tofile(path)


UNCACHED = {"cache_bytes": 0, "cache_dir": False}
KINDS = {
    "array.npy": (np.save, lambda path: jb.Arrays(path, **UNCACHED)),
    "array.npz": (np.savez, lambda path: jb.Arrays(path, **UNCACHED)),
    "array.h5": (save_hdf5, lambda path: jb.Arrays(path, **UNCACHED)),
    "mapped.npy": (np.save, lambda path: jb.Arrays({"x": np.load(path, mmap_mode="r")})),
    "table.parquet": (save_parquet, lambda path: jb.Table(path, **UNCACHED)),
    "table.arrow": (save_arrow, lambda path: jb.Table(path, **UNCACHED)),
    "sequence.npy": (np.save, lambda path: jb.NpyFolder(path.parent, **UNCACHED)),
    "shard.tar": (save_tar, lambda path: jb.Tars(path, **UNCACHED)),
    "tokens.bin": (save_raw, lambda path: jb.TokenFile(path, 99, dtype="int32", **UNCACHED)),
    "file.x": (save_raw, lambda path: jb.Files(path.parent, label=None, **UNCACHED)),
    "blocks.x": (save_raw, lambda path: jb.FileBlocks(path.parent, **UNCACHED)),
}


def rows_in(source):
    return {name: list(rows) for name, rows in read_all(source).items()}


def saved(path, values):
    """Saves with a fixed time, as archives and reproducible builds do."""
    path.parent.mkdir(exist_ok=True)
    KINDS[path.name][0](path, values)
    os.utime(path, (0, 0))
    return path


def wait_for_the_clock(path):
    """Returns once a change to the file would get a later time than its last one."""
    clock = path.parent.with_name("clock")
    clock.touch()
    while clock.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        clock.touch()


def remove_and_copy(new, path):
    path.unlink()
    shutil.copy2(new, path)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("replace", [os.replace, shutil.copy2, remove_and_copy])
def test_a_copy_of_the_same_size_and_time_is_noticed(tmp_path, name, replace):
    path, new = saved(tmp_path / "a" / name, VALUES), saved(tmp_path / "b" / name, VALUES + 1)
    assert path.stat().st_size == new.stat().st_size
    source, expected = KINDS[name][1](path), rows_in(KINDS[name][1](new))
    source.read([0])
    copy = pickle.dumps(source)
    wait_for_the_clock(path)
    replace(new, path)
    for stale in (source, pickle.loads(copy)):
        with pytest.raises(SourceError, match=f"{name}' was changed.*Make the source again"):
            rows_in(stale)
    np.testing.assert_equal(rows_in(KINDS[name][1](path)), expected)


def test_another_file_is_noticed_before_any_read_and_wherever_it_differs(tmp_path):
    values = VALUES.copy()
    values[2500] = 0
    path, new = saved(tmp_path / "a/file.x", VALUES), saved(tmp_path / "b/file.x", values)
    source = jb.Files(path.parent, label=None)
    wait_for_the_clock(path)
    os.replace(new, path)
    with pytest.raises(SourceError, match="was changed"):
        rows_in(source)


@pytest.mark.parametrize("name", KINDS)
def test_a_chmod_a_link_or_a_backup_stops_nothing(tmp_path, name):
    path, backup = saved(tmp_path / "a" / name, VALUES), tmp_path / "backup"
    source, unread = KINDS[name][1](path), KINDS[name][1](path)
    expected = rows_in(source)
    wait_for_the_clock(path)
    for touch in (
        lambda: path.chmod(path.stat().st_mode),
        lambda: os.link(path, backup),
        backup.unlink,
        lambda: (shutil.copy2(path, backup), os.utime(path, (0, 0))),
        lambda: path.chmod(0o400),
    ):
        touch()
        np.testing.assert_equal(rows_in(source), expected)
    np.testing.assert_equal(rows_in(unread), expected)
