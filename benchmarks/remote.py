"""A first epoch over HTTP with 20 ms added to each request, and what resuming fetches."""

import multiprocessing
import pickle
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import jaxbatch as jb
from benchmarks import remote_peers, table
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing
from benchmarks.workloads import photos
from tests.servers import WebServer

DELAY, SHARDS = 0.02, 8
PEERS = {"table": ["Hugging Face"], "photos": ["WebDataset", "Hugging Face"]}
WORKERS = {"table": (0, 2), "photos": (2, 4)}
_MOST_ROUNDS = 3
_server: WebServer  # in the server's process


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), settings.scale)
        yield from measure(Path(folder), settings)


def write(folder: Path, scale: float) -> None:
    """Writes `SHARDS` files into each of `table/` and `photos/`."""
    for name in PEERS:
        (folder / name).mkdir()
    table.write_table(folder / "whole", max(table.ROWS * scale, SHARDS * table.BATCH))
    whole = pq.read_table(folder / "whole")
    for shard, rows in enumerate(np.array_split(np.arange(len(whole)), SHARDS)):
        pq.write_table(whole.take(rows), folder / "table" / f"{shard}.parquet", table.GROUP_ROWS)
    photos.write(folder / "loose", scale)
    paths = sorted(folder.glob("loose/*/*.jpg"))
    classes = sorted({path.parent.name for path in paths})
    for shard in range(SHARDS):
        with tarfile.open(folder / "photos" / f"{shard}.tar", "w") as archive:
            for path in paths[shard::SHARDS]:
                path.with_suffix(".cls").write_text(str(classes.index(path.parent.name)))
                for member in (path, path.with_suffix(".cls")):
                    archive.add(member, member.name)


def measure(
    folder: Path,
    settings: Settings,
) -> Iterator[Result]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn) as server,
        ProcessPoolExecutor(1, spawn, remote_peers.stay_local, (scratch,)) as peers,
    ):
        url = server.submit(_serve, folder).result()
        for workload in PEERS:
            files = sorted((folder / workload).iterdir())
            urls = [f"{url}/{workload}/{file.name}" for file in files]
            cache = Path(scratch, "cache")
            yield from _race(workload, urls, cache, peers, settings)
            size = sum(file.stat().st_size for file in files)
            yield from _resume(workload, urls, cache, size, lambda: server.submit(_sent).result())


def _source(workload: str, urls: list[str], cache: Path) -> jb.Source:
    if workload == "table":
        return jb.Table(urls, cache_dir=cache)
    return jb.Images(jb.Tars(urls, cache_dir=cache), photos.SIZE, crop="random")


def _loader(workload: str, source: jb.Source) -> jb.Loader:
    if workload == "table":
        return jb.Loader(source, table.BATCH, buckets=[table.WIDTH])
    return jb.Loader(source, photos.BATCH)


def _race(
    workload: str, urls: list[str], cache: Path, peers: Executor, settings: Settings
) -> Iterator[Result]:
    def ours() -> tuple[float, int]:
        shutil.rmtree(cache, ignore_errors=True)
        began, total = time.perf_counter(), 0
        with _loader(workload, _source(workload, urls, cache)) as loader:
            for batch in loader:
                valid = np.asarray(batch.valid)
                values, labels = (np.asarray(batch[name]) for name in (field, "label"))
                if not valid.all():
                    values, labels = values[valid], labels[valid]
                total += remote_peers.checksum(workload, values, labels)
        return time.perf_counter() - began, total

    def timed(name: str, epoch: Callable[[], tuple[float, int]]) -> float:
        seconds, total = epoch()
        if total != expected:
            raise RuntimeError(f"remote {workload}: {name!r} and jaxbatch give different results.")
        return seconds / len(loader)

    field = "input_ids" if workload == "table" else "image"
    # As for the peers, imports are left out. So is compiling, which they do not do.
    with _loader(workload, _source(workload, urls, cache)) as loader:
        loader[0]
    seconds, expected = ours()
    contenders, timings = {"jaxbatch": ours}, {"jaxbatch": Timing(0, [seconds / len(loader)])}
    for peer in PEERS[workload]:
        ways = {
            f"{peer}, {workers} workers": lambda job=(peer, workload, urls, workers): peers.submit(
                remote_peers.first_epoch, *job
            ).result()
            for workers in WORKERS[workload]
        }
        try:
            seconds, best = min((timed(name, epoch), name) for name, epoch in ways.items())
        except ImportError as error:
            yield Missing(f"{peer} on remote {workload}", f'{error}. Try pip install ".[bench]".')
        else:
            contenders[best], timings[best] = ways[best], Timing(0, [seconds])
    best_peer = sorted(list(timings)[1:], key=lambda name: timings[name].median)[:1]
    for _ in range(min(settings.rounds, _MOST_ROUNDS) - 1):
        for name in ("jaxbatch", *best_peer):
            timings[name].seconds.append(timed(name, contenders[name]))
    title = f"The remote {workload}, a first epoch of {len(loader)} batches"
    yield (result := Race(title, "jaxbatch", timings))
    if ratios := [result.ratio(name) for name in timings if name != "jaxbatch"]:
        yield Target(
            f"remote {workload}: a first epoch, against the best peer", min(ratios), "x", 2
        )


def _resume(
    workload: str, urls: list[str], cache: Path, size: int, sent: Callable[[], int]
) -> Iterator[Result]:
    """Counts what opening the source fetches, and then what a late step does with nothing kept."""
    shutil.rmtree(cache, ignore_errors=True)
    name, before = f"remote {workload}", sent()
    source = _source(workload, urls, cache)
    yield Target(f"{name}: all the files", size / 1e6, " MB")
    yield Target(f"{name}: fetched on opening, with an empty cache", (sent() - before) / 1e6, " MB")
    before = sent()
    _source(workload, urls, cache)
    yield Target(f"{name}: fetched on opening again", sent() - before, " B")
    with _loader(workload, pickle.loads(pickle.dumps(source))) as loader:  # a copy has no memory
        shutil.rmtree(cache, ignore_errors=True)
        before = sent()
        loader[10**6]
    yield Target(f"{name}: fetched for step 1,000,000", (sent() - before) / 1e6, " MB")


def _serve(folder: Path) -> str:
    global _server
    _server = WebServer(folder, DELAY).__enter__()  # it ends with its process
    return _server.url


def _sent() -> int:
    return _server.sent
