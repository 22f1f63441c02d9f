"""Files that are read often are mapped, which must change nothing that a user can see."""

import gc
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.storage import mapping, stored_file
from jaxbatch.storage.spans import Spans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")

ROWS = np.random.default_rng(0).integers(1, 2**31, size=(3000, 9), dtype=np.int32)
ORDER = np.random.default_rng(1).permutation(len(ROWS))


def maps_in(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum(str(folder) in line for line in lines)


def read_often(source):
    for _ in range(3):
        np.testing.assert_array_equal(source.read(ORDER)["x"], ROWS[ORDER])


@pytest.fixture(autouse=True)
def warm_disk(monkeypatch):
    monkeypatch.setattr(stored_file, "disk_faults", lambda: 0)


@pytest.fixture
def array(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    return jb.Arrays(tmp_path / "x.npy", cache_bytes=0)


@pytest.fixture
def table(tmp_path):
    pq.write_table(pa.table({"x": ROWS.tolist()}), tmp_path / "x.parquet", row_group_size=500)
    return jb.Table(tmp_path / "x.parquet", cache_bytes=0, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("seed", range(8))
def test_spans_are_copied_as_slices_would_be(seed):
    rng = np.random.default_rng(seed)
    data = [rng.bytes(5000) for _ in range(5)]
    count = rng.choice([40, 1024, 1025, 3000])
    parts, counts = rng.integers(5, size=count), rng.integers(1, 50, size=count)
    gaps = rng.integers(3, size=count) * (seed % 2)
    spans = Spans(rng.integers(4990, size=count), (counts + gaps).cumsum() - counts, counts)
    if seed % 4 > 1:
        spans = spans.take(rng.permutation(count))
    out, expected = bytearray(60 * count), bytearray(60 * count)
    missed = []
    for part, (start, place, stop) in zip(parts.tolist(), spans.tolist(), strict=True):
        if part == 3 or start + stop - place > 5000:
            missed.append((part, (start, place, stop)))
        else:
            expected[place:stop] = data[part][start : start + stop - place]

    def find(part, reads):
        return None if part == 3 else mapping.Region.of(data[part])

    left_parts, left = mapping.Maps().gather(find, parts, spans, memoryview(out))
    assert out == expected
    assert list(zip(left_parts.tolist(), left.tolist(), strict=True)) == missed


@pytest.mark.parametrize(("kind", "count"), [("array", 1), ("table", 6)])
def test_maps_last_as_long_as_their_source_and_hold_no_descriptor(tmp_path, request, kind, count):
    source = pickle.loads(pickle.dumps(request.getfixturevalue(kind)))
    read_often(source)
    assert maps_in(tmp_path) == count
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not any(link.startswith(str(tmp_path)) for link in links)
    del source
    gc.collect()
    assert maps_in(tmp_path) == 0


@pytest.mark.parametrize("change", ["cut", "rewrite", "replace", "remove"])
def test_a_mapped_file_that_changes_stops_the_run(tmp_path, array, change):
    read_often(array)
    path = tmp_path / "x.npy"
    if change == "cut":
        os.truncate(path, 200)
    elif change == "rewrite":
        np.load(path, mmap_mode="r+")[:] = 0
        os.utime(path, (1, 1))
    elif change == "replace":
        np.save(tmp_path / "y.npy", -ROWS)
        os.replace(tmp_path / "y.npy", path)
    else:
        path.unlink()
    with pytest.raises(SourceError, match=r"x\.npy.*changed"):
        array.read(ORDER)


@pytest.mark.parametrize("damage", ["empty", "cut in its last page", "overwrite"])
def test_a_mapped_entry_that_is_damaged_is_made_again(tmp_path, table, damage):
    read_often(table)
    for entry in tmp_path.glob("cache/*/*"):
        if damage == "overwrite":
            with open(entry, "r+b") as file:
                file.write(b"damage")
            os.utime(entry, (1, 1))  # A file system's clock may not have ticked.
        else:
            os.truncate(entry, 0 if damage == "empty" else min(entry.stat().st_size, 17_000))
    read_often(table)


def test_a_damaged_entry_is_not_mapped(tmp_path, table):
    for _ in range(3):  # These rows are all in the first pages of the blocks.
        table.read(np.arange(0, 3000, 500).repeat(5))
    for entry in tmp_path.glob("cache/*/*"):
        if len(data := bytearray(entry.read_bytes())) > 15_000:
            data[15_000] ^= 1
            entry.write_bytes(data)
    for _ in range(2):
        table.read(np.arange(0, 3000, 500).repeat(20))
    assert maps_in(tmp_path) == 0
    read_often(table)


def test_a_file_is_unmapped_once_a_read_waits_for_the_disk(tmp_path, array, monkeypatch):
    read_often(array)
    monkeypatch.setattr(stored_file, "disk_faults", iter(range(100)).__next__)
    read_often(array)
    assert maps_in(tmp_path) == 0


@pytest.mark.parametrize("kind", ["array", "table"])
@pytest.mark.parametrize(
    "obstacle", [("_works", lambda: False), ("usable_memory", lambda: 10_000), ("_MOST_MAPS", 0)]
)
def test_files_are_read_without_maps(tmp_path, request, monkeypatch, kind, obstacle):
    monkeypatch.setattr(mapping, *obstacle)
    read_often(request.getfixturevalue(kind))
    assert maps_in(tmp_path) == 0
