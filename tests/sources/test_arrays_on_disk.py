"""Arrays past the cache, at URLs and in other processes, and files that change meanwhile."""

import os
import pickle
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.storage import local
from tests.array_files import chunked, save_hdf5
from tests.helpers import ROOT
from tests.servers import web  # noqa: F401

X = np.random.default_rng(0).integers(1, 9, size=(700, 30, 32), dtype=np.int32)  # 2.7 MB
ROWS = np.r_[np.random.default_rng(1).integers(700, size=30), 699, 699, 260:290]


def hdf5(options=None):
    return lambda path, x: save_hdf5(path, options, x=x)


def linked(kind):
    """Saves the values in a second file, `real`."""

    def save(path, x):
        real = path.with_name("real")
        with h5py.File(path, "w") as file:
            if kind == "raw":
                file.create_dataset("x", data=x, external=str(real))
            elif kind == "link":
                file["x"] = h5py.ExternalLink(save_hdf5(real, y=x).name, "y")
            else:
                save_hdf5(real, chunked(50, compression="lzf") if kind == "lzf" else None, y=x)
                layout = h5py.VirtualLayout(x.shape, x.dtype)
                layout[:9] = h5py.VirtualSource("real", "y", x.shape)[:9]
                layout[9:] = h5py.VirtualSource("real", "y", x.shape)[9:]
                file.create_virtual_dataset("x", layout)

    return save


ONE_FILE = {
    "x.npy": np.save,
    "fortran/x.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "plain.npz": lambda path, x: np.savez(path, x=x),
    "deflated.npz": lambda path, x: np.savez_compressed(path, x=x),
    "fortran.npz": lambda path, x: np.savez_compressed(path, x=np.asfortranarray(x)),
    "plain.h5": hdf5(),
    "chunks.h5": hdf5(chunked(33)),
    "tiles.h5": hdf5({"chunks": (90, 7, 9)}),
    "gzip.h5": hdf5(chunked(64, compression=1)),
    "gzip rows.h5": hdf5(chunked(1, compression=1)),
    "shuffled tiles.h5": hdf5({"chunks": (9, 16, 20), "compression": 1, "shuffle": True}),
    "lzf.h5": hdf5(chunked(64, compression="lzf", fletcher32=True)),
}
LINKED = {f"{kind}.h5": linked(kind) for kind in ("link", "virtual", "raw")}
LINKED["virtual lzf.h5"] = linked("lzf")
LAYOUTS = ONE_FILE | LINKED


def saved(folder, layout, x=X):
    (folder / layout).parent.mkdir(exist_ok=True)
    LAYOUTS[layout](folder / layout, x)
    return folder / layout


def overwrite(path):
    """Writes the same number of bytes, as a rerun of the program that made the file would."""
    modified = path.stat().st_mtime_ns + 10**9
    path.write_bytes(path.read_bytes().replace(b"\7\0\0\0\7", b"\6\0\0\0\6"))
    os.utime(path, ns=(modified, modified))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_any_cache_and_as_a_copy(tmp_path, layout):
    path = saved(tmp_path, layout)
    for cache_bytes, folder in [(2**22, False), (0, tmp_path / "cache"), (1_100_000, False)]:
        source = jb.Arrays(path, cache_bytes=cache_bytes, cache_dir=folder)
        with ThreadPoolExecutor(3) as pool:
            parts = [fields["x"] for fields in pool.map(source.read, np.array_split(ROWS, 3))]
        np.testing.assert_array_equal(np.concatenate(parts), X[ROWS])
        content = pickle.dumps(source)
        assert len(content) < 3000
        np.testing.assert_array_equal(pickle.loads(content).read(ROWS[-9:])["x"], X[ROWS[-9:]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", [overwrite, os.unlink, lambda path: os.truncate(path, 999)])
def test_a_file_that_changes_is_never_masked(tmp_path, layout, change):
    path = saved(tmp_path, layout, X[:100])
    source, copy = jb.Arrays(path, cache_bytes=0), pickle.dumps(jb.Arrays(path))
    source.read([0])
    change(changed := tmp_path / "real" if layout in LINKED else path)
    for reader in (source, pickle.loads(copy)):
        with pytest.raises(SourceError, match=f"{changed.name}' was changed.*again"):
            reader.read([0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cache_bytes", [0, 2**22])
def test_a_file_that_is_cut_in_the_middle_of_a_read(tmp_path, monkeypatch, layout, cache_bytes):
    path = saved(tmp_path, layout, X[:100])
    victim = tmp_path / "real" if layout in LINKED else path

    def cutting(read, is_values):
        def cut_first(*arguments):
            if is_values(*arguments):
                os.truncate(victim, victim.stat().st_size // 2)
            return read(*arguments)

        return cut_first

    def past_the_headers(_, buffers, offset, *flags):
        return len(buffers[0]) > 8192 or offset > 8192

    monkeypatch.setattr(os, "preadv", cutting(os.preadv, past_the_headers))
    monkeypatch.setattr(local, "read_at", cutting(local.read_at, past_the_headers))
    sliced = cutting(h5py.Dataset.__getitem__, lambda *_: True)
    monkeypatch.setattr(h5py.Dataset, "__getitem__", sliced)
    with pytest.raises(SourceError, match="was changed"):
        jb.Arrays(path, cache_bytes=cache_bytes, cache_dir=False).read(range(100))


@pytest.mark.parametrize("layout", ["virtual.h5", "raw.h5"])
def test_values_in_another_file_must_all_be_there(tmp_path, layout):
    path, real = saved(tmp_path, layout, X[:20]), tmp_path / "real"
    for harm in (
        lambda: save_hdf5(real, y=X[:10]),
        lambda: save_hdf5(real, z=X[:1]),
        lambda: os.truncate(real, 99),
        real.unlink,
    ):
        harm()
        with pytest.raises(jb.DataError, match=r"takes its values from '.*real', which"):
            jb.Arrays(path)


def test_a_virtual_dataset_whose_source_is_being_written(tmp_path):
    source = jb.Arrays(saved(tmp_path, "virtual.h5", X[:20]), cache_bytes=0)
    hold = "import fcntl; fcntl.flock(f := open('real'), fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        try:
            with pytest.raises(SourceError, match=r"cannot be read.*Close any program"):
                source.read([0])
        finally:
            writer.communicate(b"\n")


def test_a_shuffle_past_memory_inflates_each_chunk_once(tmp_path, monkeypatch):
    path, calls = saved(tmp_path, "gzip.h5"), []
    inflate = zlib.decompress
    monkeypatch.setattr(zlib, "decompress", lambda *a, **k: calls.append(1) or inflate(*a, **k))
    for _ in range(2):  # The second source finds them all in the folder.
        source = jb.Arrays(path, cache_bytes=300_000, cache_dir=tmp_path / "cache")
        for batch in jb.Loader(source, 100):
            np.testing.assert_array_equal(batch["x"], X[batch.index])
        assert len(calls) == 11
    assert (source.description.block_rows, source.description.bottleneck) == (64, "cpu")
    twice = jb.Arrays([path, saved(tmp_path, "lzf.h5", X[:70])]).description
    assert (twice.block_rows.tolist(), twice.bottleneck) == ([64] * 10 + [60, 64, 6], "memory")


def test_a_cached_chunk_is_not_taken_for_a_new_files(tmp_path):
    for x in (X[:99], X[1:100]):
        source = jb.Arrays(saved(tmp_path, "gzip.h5", x), cache_bytes=0, cache_dir=tmp_path / "c")
        np.testing.assert_array_equal(source[5]["x"], x[5])


def test_chunks_that_were_never_written_hold_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, compression in {"plain": None, "gzip": 1}.items():
            file.create_dataset(name, 6, "i4", chunks=2, fillvalue=7, compression=compression)
            file[name][4:] = 1
    found = jb.Arrays(tmp_path / "a.h5", cache_bytes=0).read([5, 0])
    np.testing.assert_equal(found, {"plain": [1, 7], "gzip": [1, 7]})


@pytest.mark.parametrize("layout", ONE_FILE)
def test_a_url_is_read_once(web, layout):  # noqa: F811
    path = saved(web.folder, layout, X[:300])
    rows = ROWS % 300
    for cache_bytes in (0, 2**22):
        source = jb.Arrays(f"{web.url}/{layout}", cache_bytes=cache_bytes)
        np.testing.assert_array_equal(source.read(rows)["x"], X[rows])
        assert source.description.bottleneck == ("memory" if cache_bytes else "latency")
    assert web.sent < path.stat().st_size + 2 * 2**18 + 99  # and the blocks with the headers


def test_a_pattern_of_urls_and_an_outage(web):  # noqa: F811
    (web.folder / "test").mkdir()
    for name, part in {"0": X[:300], "1": X[300:], "test/2": X[:64]}.items():
        save_hdf5(web.folder / f"{name}.h5", chunked(64, compression="lzf"), x=part)
    for url in (f"{web.url}/*.h5", f"{web.url}/"):
        source = jb.Arrays(url, cache_bytes=0, cache_dir=False)
        assert len(source) == 700
    np.testing.assert_array_equal(source.read([699, 0])["x"], X[[699, 0]])
    web.down = 503
    with pytest.raises(SourceError):
        source.read([400])


@pytest.mark.parametrize("layout", LINKED)
def test_a_link_from_a_url_is_refused(web, layout):  # noqa: F811
    with h5py.File(saved(web.folder, layout, X[:60]), "a") as file:
        file["y"] = np.arange(60)  # which the link would lead to, if HDF5 followed it
        file["alias"] = h5py.SoftLink("/x")
    for field in ("x", "alias"):
        with pytest.raises(jb.DataError, match="lies in another file"):
            jb.Arrays(f"{web.url}/{layout}", fields=[field])
    assert len(jb.Arrays(f"{web.url}/{layout}", fields=["y"])) == 60


@pytest.mark.slow
def test_maps_and_datasets_in_a_dict_pickle_as_references(tmp_path):
    paths = saved(tmp_path, "x.npy"), saved(tmp_path, "plain.h5")
    mapped = np.load(paths[0], mmap_mode="r")
    with h5py.File(paths[1]) as file, h5py.File(tmp_path / "open.h5", "w") as writable:
        data = {
            "map": mapped,
            "view": np.asarray(mapped)[::-1, 3:, ::2],
            "dataset": file["x"],
            "open": writable.create_dataset("x", data=X),
        }
        source = jb.Arrays(data)
        content = pickle.dumps(source)
        assert len(content) < 5000
        code = "import pickle as p, sys; p.dump(p.load(sys.stdin.buffer)[5], sys.stdout.buffer)"
        done = subprocess.run(
            [sys.executable, "-c", code], input=content, cwd=ROOT, stdout=subprocess.PIPE
        )
        expected = {name: np.asarray(array[5]) for name, array in data.items()}
        np.testing.assert_equal(pickle.loads(done.stdout), expected)
        np.testing.assert_equal(source[5], expected)
        copies = [pickle.dumps(jb.Arrays(data, fields=[name])) for name in ("map", "dataset")]
    for path, copy in zip(paths, copies, strict=True):
        os.truncate(path, 999)
        with pytest.raises(SourceError, match=f"{path.name}' was changed"):
            pickle.loads(copy)[699]
    with pytest.raises(SourceError, match=r"x\.npy' was changed"):
        source[699]


def test_what_no_file_holds_pickles_as_values(tmp_path):
    changed = np.load(saved(tmp_path, "x.npy", X[:2]), mmap_mode="c")
    changed[:] = X[2:4]
    np.save(tmp_path / "old.npy", X[2:4])
    replaced = np.load(tmp_path / "old.npy", mmap_mode="r")
    np.save(tmp_path / "new.npy", X[:2])
    os.replace(tmp_path / "new.npy", tmp_path / "old.npy")
    with h5py.File("nowhere", "w", driver="core", backing_store=False) as file:
        data = {"a": changed, "b": replaced, "c": file.create_dataset("x", data=X[2:4])}
        content = pickle.dumps(jb.Arrays(data))
    np.testing.assert_equal(pickle.loads(content)[1], dict.fromkeys(data, X[3]))
