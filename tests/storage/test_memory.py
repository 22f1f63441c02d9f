"""The one bound on the memory of all sources. What a source has kept outlasts its files."""

import gc
import io
import tarfile
import time
import tracemalloc

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.storage import memory

MIB = 2**20


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 16 * MIB)  # so 4 are shared, and 3 pinned
    memory.default_budget.cache_clear()
    yield
    memory.default_budget.cache_clear()


def tokens(path, **options):
    np.arange(450_000, dtype=np.uint16).tofile(path)
    return jb.TokenFile(path, 1000, dtype="uint16", **options)


def is_kept(source):
    expected = source.read(range(len(source)))["tokens"]
    open(source.files[0], "w").close()
    try:
        return np.array_equal(source.read(range(len(source)))["tokens"], expected)
    except jb.DataError:
        return False


def test_sources_share_a_quarter_unless_they_are_given_their_own(tmp_path):
    shared = [tokens(tmp_path / f"{number}.bin") for number in range(30)]
    assert [*map(is_kept, shared)] == [True] * 3 + [False] * 27
    assert is_kept(tokens(tmp_path / "own.bin", cache_bytes=MIB))


def test_a_source_that_is_gone_gives_its_room_back(tmp_path):
    for number in range(8):
        source = tokens(tmp_path / f"{number}.bin")
        assert source.time_axes == {}  # Its description now refers back to it.
        assert is_kept(source)


def test_a_full_budget_does_not_collect_garbage_for_each_source(tmp_path, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(time.sleep(0.2)))
    sources = [tokens(tmp_path / f"{number}.bin") for number in range(4)]
    for number in range(10):
        np.save(path := tmp_path / f"{number}.npy", np.zeros(MIB, np.uint8))
        sources.append(jb.Arrays(path))
    assert len(collections) == 1


def test_blocks_of_many_sources_stay_within_the_bound(tmp_path):
    x = np.arange(2**20, dtype=np.int32).reshape(-1, 256)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(64, 256), compression=1)
    sources = [jb.Arrays(tmp_path / "a.h5", cache_dir=False) for _ in range(6)]
    rows = np.arange(0, len(x), 64)
    tracemalloc.start()
    try:
        for source in sources:
            np.testing.assert_array_equal(source.read(rows)["x"], x[rows])
        assert 3 * MIB < tracemalloc.get_traced_memory()[0] < 5 * MIB
    finally:
        tracemalloc.stop()


def test_a_gzipped_shard_is_never_whole_in_memory(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz", compresslevel=1) as archive:
        for row in range(400):
            member = tarfile.TarInfo(f"{row}.x")
            member.size = 100_000
            archive.addfile(member, io.BytesIO(bytes([row % 256]) * member.size))
    make = jb.Tars  # imported before the count begins
    tracemalloc.start()
    try:
        source = make(tmp_path, cache_bytes=MIB, cache_dir=False)
        assert source[399]["x"] == bytes([143]) * 100_000
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()
