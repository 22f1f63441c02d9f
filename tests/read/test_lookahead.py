"""What a `BlockShuffle` over remote data fetches, and when. A web server counts it."""

import collections
import itertools
import os
import re
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import plain, prefetch_threads, run_python
from tests.servers import Reply
from tests.sources.test_tars import npy, write_tar

BLOCKS, ROWS, WIDTH, WINDOW, BATCH = 60, 25, 400, 2, 8
VALUES = np.random.default_rng(0).integers(1, 2**31, (BLOCKS * ROWS, WIDTH), np.int32)
LENGTHS = np.random.default_rng(1).integers(WIDTH - 100, WIDTH + 1, BLOCKS * ROWS)
PADDED = VALUES * (np.arange(WIDTH) < LENGTHS[:, None])


class Table:
    """Two files, whose blocks are row groups."""

    def __init__(self, web):
        self.web, self.spans = web, []
        for number, rows in enumerate(np.split(np.arange(len(VALUES)), 2)):
            lists, path = [VALUES[r, : LENGTHS[r]] for r in rows], web.folder / f"{number}.parquet"
            table = pa.table({"x": lists, "row": rows})
            pq.write_table(table, path, row_group_size=ROWS, use_dictionary=False)
            groups = map(pq.read_metadata(path).row_group, range(BLOCKS // 2))
            self.spans += [(path.name, group.column(0).data_page_offset) for group in groups]

    def open(self, **options):
        return jb.Table(f"{self.web.url}/{{0..1}}.parquet", width=WIDTH, **options)

    def fetched(self):
        """Counts the requests for the first bytes of each block, and forgets them."""
        with self.web.lock:
            requests, self.web.requests = self.web.requests, []
        counts = collections.Counter()
        for path, headers in requests:
            start, last = map(int, re.findall(r"\d+", headers["Range"]))
            if path.endswith("parquet") and last + 1 == (self.web.folder / path[1:]).stat().st_size:
                continue  # pyarrow takes the last 64 KiB for the footer
            for block, (name, at) in enumerate(self.spans):
                counts[block] += path == f"/{name}" and start <= at < last
        return +counts


class Tars(Table):
    """Its blocks are shards."""

    suffix = ".tar"

    def __init__(self, web):
        self.web, self.spans = web, [(f"{n:02}{self.suffix}", 1) for n in range(BLOCKS)]
        for block, (name, _) in enumerate(self.spans):
            members = {
                f"{r}.x.npy": npy(PADDED[r]) for r in range(block * ROWS, (block + 1) * ROWS)
            }
            write_tar(web.folder / name, members, "w:gz" if "gz" in name else "w")

    def open(self, **options):
        return jb.Tars(f"{self.web.url}/{{00..{BLOCKS - 1}}}{self.suffix}", counts=ROWS, **options)


@pytest.fixture(params=[Table, Tars])
def data(request, web):
    return request.param(web)


def loader_of(source, **options):
    return jb.Loader(source, BATCH, order=jb.BlockShuffle(window=WINDOW), **options)


def blocks_of(loader, steps):
    return {row // ROWS for step in steps for row in loader.rows(step).tolist() if row >= 0}


def check(batches):
    """Returns the rows, once they are known to hold what was written."""
    seen = []
    for batch in batches:
        valid, values = np.asarray(batch.valid), batch["x" if "x" in batch else "x.npy"]
        seen += (rows := np.asarray(batch.index)[valid]).tolist()
        np.testing.assert_array_equal(np.asarray(values)[valid], PADDED[rows])
    return seen


def tenth(web):
    return sum(path.stat().st_size for path in web.folder.iterdir()) // 10


def test_opening_a_table_reads_only_footers(web):
    data = Table(web)
    assert data.open().description.size == len(VALUES)
    assert not data.fetched()
    assert web.sent <= 2 * (2**16 + 1)


def test_opening_tars_reads_only_the_first_samples(web):
    for shard in range(3):
        write_tar(web.folder / f"{shard}.tar", {f"{n}.npy": npy(np.zeros(9000)) for n in range(80)})
    with jb.Loader(jb.Tars(f"{web.url}/{{0..2}}.tar", counts=80), 4) as loader:
        loader.state_dict()
    assert web.sent < tenth(web)


@pytest.mark.parametrize("step", [0, 10**9 + 3])
def test_a_resumed_run_first_fetches_only_its_window(data, step):
    with loader_of(data.open(cache_dir=False)) as loader:
        loader.step = step
        state = loader.state_dict()
    assert set(data.fetched()) == {0}, "the block from which the types are learned"
    with loader_of(data.open()) as loader:
        loader.load_state_dict(state)
        check(loader.stream(stop=step + 1))
        assert set(data.fetched()) == {0} | blocks_of(loader, [step])


@pytest.mark.parametrize("cache_dir", [False, None])
def test_with_ten_times_the_cache_each_block_is_fetched_once_an_epoch(data, cache_dir):
    with loader_of(data.open(cache_bytes=tenth(data.web), cache_dir=cache_dir)) as loader:
        for epoch in range(2):
            data.fetched()
            assert sorted(check(loader)) == list(range(len(VALUES)))
            counts = data.fetched()
            if epoch and cache_dir is None:
                assert not counts
            else:
                assert set(counts.values()) == {1}
                assert len(counts) >= BLOCKS * 0.8
    assert not [t for t in threading.enumerate() if t.name.startswith("jaxbatch")]


def test_an_indexed_table_is_fetched_once_an_epoch_too(web):
    data = Table(web)
    source = jb.Table(f"{web.url}/{{0..1}}.parquet", cache_bytes=tenth(web), cache_dir=False)
    with loader_of(source, buckets=[WIDTH]) as loader:
        data.fetched()
        assert sorted(check(loader)) == list(range(len(VALUES)))
    assert set(data.fetched().values()) == {1}


def test_indexed_tars_are_fetched_by_the_block_and_not_by_the_sample(web, monkeypatch):
    monkeypatch.setattr("jaxbatch.sources.tars._BLOCK_BYTES", 2**20)
    for shard in range(2):
        members = {f"{n}.npy": npy(np.full(2**13, 320 * shard + n, "i4")) for n in range(320)}
        write_tar(web.folder / f"{shard}.tar", members)
    source = jb.Tars(f"{web.url}/{{0..1}}.tar", cache_bytes=2**23, cache_dir=False)
    with loader_of(source) as loader:
        web.requests, web.sent = [], 0
        assert all((batch["npy"][:, -1] == batch.index).all() for batch in loader)
    assert len(web.requests) < 40
    assert web.sent < 13 * tenth(web)  # Neighbouring blocks share some of the cache's.


@pytest.mark.parametrize("counts", [None, 40])
def test_a_sparse_subset_of_large_samples_fetches_only_those(web, counts):
    for shard in range(8):
        write_tar(web.folder / f"{shard}.tar", {f"{n}.npy": npy(np.zeros(3000)) for n in range(40)})
    options = {"counts": counts, "cache_bytes": 2**22, "cache_dir": False}
    source = jb.subset(jb.Tars(f"{web.url}/{{0..7}}.tar", **options), range(0, 320, 20))
    with loader_of(source) as loader:
        list(loader)  # which indexes the shards, given counts
        web.sent = 0
        list(loader.stream(stop=12 * len(loader)))
    assert web.sent <= 11 * len(source) * len(npy(np.zeros(3000)))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_loop_that_waits_for_its_blocks_says_when_it_was_forked(web):
    Tars(web)
    code = f"""
        import os, signal, threading, jaxbatch as jb
        from jaxbatch.read.lookahead import Lookahead

        def plans():  # which never come
            threading.Event().wait()
            yield

        source = jb.Tars("{web.url}/00.tar", counts={ROWS}).description
        reads = Lookahead(source, plans(), 0, False).beside((r for r in ()), lambda: waits)
        waits = False
        next(reads)
        if not os.fork():
            signal.alarm(60)
            waits = True
            try:
                next(reads)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        os._exit(0)
    """
    assert "before the process was forked" in run_python(code)


def test_the_next_window_comes_while_this_one_is_used(data):
    with loader_of(data.open(), prefetch=1, workers=1) as loader:
        steps = WINDOW * ROWS // BATCH
        following = blocks_of(loader, range(steps + 1, 2 * steps)) - blocks_of(loader, [0])
        asked, seen = threading.Condition(), set()

        def note(request):
            with asked:
                seen.update(data.fetched())
                asked.notify()

        data.web.answer = note
        # Without a look ahead, one worker would not get that far until the loop moved on.
        next(loop := iter(loader))
        with asked:
            assert following
            assert asked.wait_for(lambda: following <= seen, 30)
        loop.close()
    assert len(seen) < BLOCKS / 2


@pytest.mark.filterwarnings("ignore:The data does not fit")
@pytest.mark.parametrize("cache_bytes", [0, 100_000])
def test_a_window_that_does_not_fit_only_costs_time(data, cache_bytes):
    with loader_of(data.open(cache_bytes=cache_bytes, cache_dir=False)) as loader:
        assert len(check(loader.stream(0, 9))) == 9 * BATCH


def test_batches_do_not_depend_on_looking_ahead(web):
    source = Table(web).open(cache_bytes=tenth(web), cache_dir=False)
    parts = jb.split(source, 0.2)[0], jb.subset(source, range(1000, 1200))
    for whole in jb.mix(parts, [3, 1]), jb.map_rows(jb.concat(parts), lambda row, rng: row):
        with loader_of(whole) as loader:
            web.requests.clear()
            found = [plain(batch) for batch in loader.stream(0, 30)]
            assert [plain(loader[step]) for step in range(0, 30, 7)] == found[::7]


def test_the_rows_of_a_part_fetch_only_their_own_blocks(web):
    data = Table(web)
    source = data.open(cache_dir=False)
    parts = [jb.subset(source, range(first * ROWS, (first + 5) * ROWS)) for first in (40, 10)]
    with loader_of(jb.concat(parts)) as loader:
        assert len(list(loader)) == len(loader)
    assert data.fetched() == dict.fromkeys([*range(10, 15), *range(40, 45)], 1)


def test_a_fault_stops_the_run_at_the_step_that_needs_the_block(web):
    data = Tars(web)
    with loader_of(data.open()) as loader:
        bad = max(blocks_of(loader, [30]))
        first = next(step for step in itertools.count() if bad in blocks_of(loader, [step]))
        web.answer = lambda request: request.path == f"/{bad:02}.tar" and Reply(404, {})
        with pytest.raises(SourceError, match=rf"{bad:02}\.tar' does not exist"):
            check(loader)
        assert loader.step == first
        assert not prefetch_threads()


def test_gzipped_shards_are_fetched_once(web, monkeypatch):
    monkeypatch.setattr(Tars, "suffix", ".tar.gz")
    data = Tars(web)
    with loader_of(data.open(cache_bytes=VALUES.nbytes // 4, cache_dir=False)) as loader:
        web.sent = 0
        assert sorted(check(loader)) == list(range(len(VALUES)))
    assert web.sent < 1.05 * 10 * tenth(web)


@pytest.mark.slow
def test_worker_processes_find_the_blocks_in_the_folder(web):
    data = Table(web)
    with loader_of(data.open(cache_bytes=tenth(web)), processes=True, workers=2) as loader:
        assert sorted(check(loader)) == list(range(len(VALUES)))
    assert data.fetched() == dict.fromkeys(range(BLOCKS), 1)
