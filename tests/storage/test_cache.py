import errno
import os
import pickle
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.storage import local, memory
from jaxbatch.storage.cache import Cache
from tests.helpers import DATA, python_command

BLOCKS = np.random.default_rng(0).integers(2**15, size=(20, 64, 100), dtype=np.int16)
BLOCK_BYTES = BLOCKS[0].nbytes + 256


class Loads(list):
    def __call__(self, block):
        self.append(block)
        return BLOCKS[block].copy()


def take(cache, load, rows):
    column = BlockColumn((1280, 100), np.int16, 64, Blocks(cache, [], ("blocks",), load))
    np.testing.assert_array_equal(column.take(rows), BLOCKS.reshape(-1, 100)[rows])


def epoch(cache, load, rows=None):
    rows = np.random.default_rng(len(load)).permutation(1280) if rows is None else rows
    for batch in rows.reshape(-1, 16):
        take(cache, load, batch)


def entries(folder):
    return sorted(folder.glob("*/*"))


@pytest.mark.parametrize("budget", [0, 2**20])
def test_a_key_is_loaded_once_whatever_the_threads(budget):
    cache, loads = Cache(budget, False), Loads()

    def slow():
        time.sleep(0.2)
        return loads(0)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: cache.get(("a",), slow), range(4)))
    assert loads == [0]
    assert all(value is found[0] and not value.flags.writeable for value in found)


def test_a_failed_load_is_tried_again():
    cache = Cache(100_000, False)
    for call in (lambda load: cache.get(("a",), load), lambda load: cache.pin("b", 60_000, load)):
        with pytest.raises(ZeroDivisionError):
            call(lambda: 1 / 0)
        assert call(lambda: b"x") == b"x"


def test_a_full_shuffle_loads_each_block_once_and_a_later_run_none(tmp_path):
    cache, loads = Cache(2 * BLOCK_BYTES, tmp_path), Loads()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: epoch(cache, loads), range(2)))
    assert BLOCK_BYTES < cache.budget.used <= 2 * BLOCK_BYTES
    assert len(pickle.dumps(cache)) < 300
    epoch(pickle.loads(pickle.dumps(cache)), loads)
    assert sorted(loads) == list(range(20))


def test_single_rows_hit_as_often_as_they_fit():
    cache, loads, rng = Cache(10 * BLOCK_BYTES, False), Loads(), np.random.default_rng(0)
    for block in np.concatenate([rng.permutation(20) for _ in range(4)]).tolist():
        cache.get((block,), lambda block=block: loads(block), no_evict=True)
    assert len(loads) == 20 + 3 * 10


def test_thrashing_warns_once_and_shuffling_by_blocks_does_not():
    cache, loads, rng = Cache(4 * BLOCK_BYTES, False), Loads(), np.random.default_rng(0)
    for _ in range(6):
        epoch(cache, loads, rng.permuted(np.arange(1280).reshape(-1, 4 * 64), axis=1))
    assert len(loads) == 6 * 20
    with pytest.warns(UserWarning, match=r"order=jb\.BlockShuffle\(\)") as caught:
        epoch(Cache(4 * BLOCK_BYTES, False), loads)
    assert len(caught) == 1


def test_a_whole_array_takes_its_room_for_good(monkeypatch):
    cache = Cache(3 * BLOCK_BYTES, False)
    epoch(cache, Loads(), np.arange(1280))
    whole = cache.pin("all", 2 * BLOCK_BYTES, list)
    epoch(cache, Loads(), np.arange(1280))
    assert cache.pin("all", 2 * BLOCK_BYTES, list) is whole is not None
    assert (cache.pin("more", 2 * BLOCK_BYTES, list), cache.budget.used) == (None, 3 * BLOCK_BYTES)
    monkeypatch.setattr(memory, "_processes", 1)
    memory.share_between(3)
    assert pickle.loads(pickle.dumps(cache)).budget.size == BLOCK_BYTES


@pytest.mark.parametrize(
    "value",
    [
        b"",
        bytes(range(256)) * 5000,
        b"x" * 4088,  # which its description makes one whole page
        np.array(3.5),
        np.zeros((0, 3), bool),
        np.asfortranarray(BLOCKS[0]).astype(">i4"),
        np.arange(5).astype(ml_dtypes.bfloat16),
        np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f4", 2)]),
    ],
    ids=range(8),
)
def test_values_come_back_from_the_folder(tmp_path, value):
    Cache(0, tmp_path).put(("a",), value, persist=True)
    found = Cache(0, tmp_path).peek(("a",))
    assert type(found) is type(value)
    assert found == value if isinstance(value, bytes) else np.array_equal(found, value)
    assert getattr(found, "dtype", None) == getattr(value, "dtype", None)


def test_a_part_that_is_too_large_for_one_read_comes_from_the_folder(tmp_path, monkeypatch):
    def as_on_macos(descriptor, buffers, offset, real=local.read_at):
        if len(buffers[0]) >= 20_000:  # in place of 2 GiB
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(local, "LARGEST_READ", 10_000)
    monkeypatch.setattr(local, "read_at", as_on_macos)
    data, out = BLOCKS.tobytes(), bytearray(45_000)
    Cache(0, tmp_path).put(("a",), data, persist=True)
    assert Cache(0, tmp_path).copy_parts(("a",), [(7, memoryview(out))])
    assert out == data[7:45_007]


def test_an_index_of_version_3_is_read(tmp_path):
    Cache(0, tmp_path).put(("sample", 3), b"", persist=True)
    shutil.copyfile(DATA / "cache_entry_v3", *entries(tmp_path))
    found = Cache(0, tmp_path).peek(("sample", 3))
    np.testing.assert_equal(found, {"flags": [True, False, True], "offsets": np.arange(600)})


@pytest.mark.parametrize("version", [1, 2])
def test_entries_of_earlier_versions_give_their_space_back(tmp_path, version):
    old, other = tmp_path / f"entries-v{version}-{os.getuid()}", tmp_path / "mine.txt"
    old.mkdir()
    shutil.copy(DATA / f"cache_entry_v{version}", old)
    other.touch()
    jb.Arrays({"x": [1]}, cache_dir=tmp_path)
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize("damage", ["flip", "cut", "cut a page", "zeros", "swap", "empty"])
def test_a_damaged_entry_is_loaded_again(tmp_path, damage):
    cache, loads = Cache(0, tmp_path), Loads()
    take(cache, loads, np.array([0, 64]))
    data, other = (entry.read_bytes() for entry in entries(tmp_path))
    flipped = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
    damaged = {"flip": flipped, "cut": data[:-1], "cut a page": data[:8192], "swap": other}
    entries(tmp_path)[0].write_bytes((damaged | {"zeros": bytes(len(data)), "empty": b""})[damage])
    assert sum(cache.peek(("blocks", n)) is None for n in range(2)) == 1
    for _ in range(2):
        epoch(cache, loads, np.arange(128))
    assert len(loads) == 3


def test_the_folder_is_private(tmp_path):
    take(Cache(0, tmp_path), Loads(), np.array([0]))
    (entry,) = entries(tmp_path)
    assert (entry.stat().st_mode & 0o77, entry.parent.stat().st_mode & 0o77) == (0, 0)
    entry.parent.chmod(0o777)
    with pytest.warns(UserWarning, match=r"other users can write.*cache_dir=False"):
        take(Cache(0, tmp_path), loads := Loads(), np.array([0]))
    assert loads == [0]


@pytest.mark.parametrize("limit", ["setting", "free space"])
def test_the_folder_is_bounded(tmp_path, monkeypatch, limit):
    def taken():
        return sum(entry.stat().st_size for entry in entries(tmp_path))

    if limit == "setting":
        monkeypatch.setenv("JAXBATCH_CACHE_DIR_BYTES", "100000")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000 - taken()))
    cache = Cache(0, tmp_path)
    epoch(cache, Loads(), np.arange(1280))
    assert 50_000 < taken() <= 100_000
    assert cache.peek(("blocks", 19)) is not None


QUOTA = 400_000


@pytest.fixture(params=[errno.EDQUOT, errno.ENOSPC])
def quota(request, tmp_path, monkeypatch):
    """Refuses entries past a limit that the free space does not show, and counts the refusals."""
    quota = SimpleNamespace(refused=0, taken=lambda: sum(map(os.path.getsize, entries(tmp_path))))

    def replace(*paths, real=os.replace):
        if quota.taken() > QUOTA:
            quota.refused += 1
            raise OSError(request.param, os.strerror(request.param))
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)
    return quota


def put_many(cache, name, single=False):
    for number in range(50):
        cache.put((name, number), bytes(20_000), persist=True, no_evict=single)


@pytest.mark.parametrize("single", [False, True])
def test_a_folder_at_its_quota_gives_space_back_and_says_so_once(tmp_path, quota, single):
    first, peer = Cache(0, tmp_path), Cache(0, tmp_path)
    peer.put(("early",), b"", persist=True)
    with pytest.warns(UserWarning, match="ran out of room.*JAXBATCH_CACHE_DIR_BYTES") as caught:
        put_many(first, "first", single)
    assert (len(caught), quota.refused) == (1, 1)
    assert QUOTA // 3 < quota.taken() < QUOTA * 0.55
    put_many(peer, "peer", single)  # which meets the quota once, and finds it dealt with
    put_many(Cache(0, tmp_path), "later", single)
    assert quota.refused == 2
    assert QUOTA // 3 < quota.taken() < QUOTA * 0.55


def test_workers_that_meet_the_quota_together_warn_once(tmp_path, quota, monkeypatch):
    peers = [Cache(0, tmp_path)]
    peers[0].put(("early",), b"", persist=True)

    def disk_usage(path, real=shutil.disk_usage):
        if quota.refused and peers:  # while the first is still making room
            peers.pop().put(("late",), bytes(20_000), persist=True)
        return real(path)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.warns(UserWarning, match="ran out of room") as caught:
        put_many(Cache(0, tmp_path), "first")
    assert (len(caught), quota.refused) == (1, 2)
    assert QUOTA // 3 < quota.taken() < QUOTA * 0.6


def test_a_bound_within_the_quota_never_meets_it(tmp_path, quota, monkeypatch):
    monkeypatch.setenv("JAXBATCH_CACHE_DIR_BYTES", str(QUOTA // 2))
    put_many(Cache(0, tmp_path), "a")
    assert quota.refused == 0 < quota.taken()


def test_a_lowered_bound_expires(tmp_path, quota, monkeypatch):
    with pytest.warns(UserWarning, match="ran out of room"):
        put_many(Cache(0, tmp_path), "a")
    monkeypatch.undo()
    for entry in entries(tmp_path):
        os.utime(entry, (0, 0))
    put_many(Cache(0, tmp_path), "b")
    assert quota.taken() > 2 * QUOTA


def test_a_failing_disk_or_a_removed_folder_only_costs_time(tmp_path, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    cache, loads = Cache(0, tmp_path / "c"), Loads()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        take(cache, loads, np.array([0]))
    assert entries(tmp_path / "c") == []
    take(cache, loads, np.array([0]))
    shutil.rmtree(tmp_path / "c")
    for _ in range(4):
        take(cache, loads, np.array([0]))
    assert len(loads) == 4


def test_processes_share_the_folder_and_may_be_killed(tmp_path):
    code = f"""
        import itertools, numpy as np
        from jaxbatch.storage.cache import Cache
        cache = Cache(0, {str(tmp_path)!r})
        for turn in itertools.count():
            cache.put((turn % 4,), np.full(100_000, turn % 4), persist=True)
            if turn == 3:
                print(flush=True)
    """
    cache, command = Cache(0, tmp_path), python_command(code)
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for turn in range(100):
            assert (cache.peek((turn % 4,)) == turn % 4).all()
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    left = entries(tmp_path)[0].with_name("abandoned.tmp")
    left.touch()
    os.utime(left, (0, 0))
    cache.put(("another",), b"", persist=True)
    assert not left.exists()
    assert all((cache.peek((n,)) == n).all() for n in range(4))


def test_bad_settings(monkeypatch):
    with pytest.raises(TypeError, match="cache_dir must be a path, None or False, but it is True"):
        Cache(0, True)
    monkeypatch.setenv("JAXBATCH_CACHE_DIR_BYTES", "5G")
    with pytest.raises(ValueError, match="JAXBATCH_CACHE_DIR_BYTES must be a whole number"):
        Cache()
