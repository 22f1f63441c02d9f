"""A first epoch over HTTP with 20 ms added to each request, and what a start or a resume fetches.

Each trial is a new process with an empty cache folder, and the data is ten times `cache_bytes`.
"""

import contextlib
import importlib
import multiprocessing
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow.parquet as pq

import jaxbatch as jb
from benchmarks import table
from benchmarks.processes import in_new_process
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing
from benchmarks.workloads import photos
from tests.devices import sharding_for
from tests.servers import WebServer

DELAY, SHARDS, OURS = 0.02, 8, "jaxbatch"
PEERS = {"table": ["Hugging Face"], "photos": ["WebDataset", "Hugging Face"]}
WORKERS = {"table": (0, 2), "photos": (2, 4)}
WINDOWS = {"table": 10, "photos": 2}  # as many rows as the peers' buffers hold
_IMPORTS = {  # pyarrow imports pandas on first use, if it is installed, as Hugging Face has it
    "table": ["pyarrow.compute", "jaxbatch.sources.tables.labels", "pandas"],
    "photos": ["cv2", "simplejpeg", "PIL.Image", "jaxbatch.sources.images"],
}
_MOST_ROUNDS = 5
_server: WebServer  # in the server's process


class Data(NamedTuple):
    """A workload's files on the server, with their bytes and, for tars, their counts of samples."""

    workload: str
    urls: list[str]
    size: int
    counts: list[int]

    @classmethod
    def of(cls, workload: str, folder: Path, url: str) -> "Data":
        files, counts = sorted((folder / workload).iterdir()), []
        for file in files if workload == "photos" else ():
            with tarfile.open(file) as archive:
                counts.append(len(archive.getnames()) // 2)
        urls = [f"{url}/{workload}/{file.name}" for file in files]
        return cls(workload, urls, sum(file.stat().st_size for file in files), counts)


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


def measure(folder: Path, settings: Settings) -> Iterator[Result]:
    with serving(folder) as (url, sent):
        for workload in PEERS:
            yield from _race(data := Data.of(workload, folder, url), settings)
            yield from _fetched(data, sent)


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[tuple[str, Callable[[], int]]]:
    """Yields the URL of a server in another process, and a count of the bytes that it has sent."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        yield server.submit(_serve, folder).result(), lambda: server.submit(_sent).result()


def source(data: Data, cache_dir: Any) -> jb.Source:
    """Opens the files, with a tenth of their bytes as the cache."""
    cache = {"cache_bytes": data.size // 10, "cache_dir": cache_dir}
    if data.workload == "table":
        return jb.Table(data.urls, width=table.WIDTH, **cache)
    samples = jb.Tars(data.urls, counts=data.counts, **cache)
    return jb.Images(samples, photos.SIZE, crop="random", cache_bytes=data.size // 10)


def loader(workload: str, source: jb.Source, **options: Any) -> jb.Loader:
    """Its batches are the values, the labels and the flags, and go the way to an accelerator."""
    field, batch = ("input_ids", table.BATCH) if workload == "table" else ("image", photos.BATCH)
    options = {"order": jb.BlockShuffle(window=WINDOWS[workload])} | options

    def transform(batch: jb.Batch) -> tuple:
        return batch[field], batch["label"], batch.valid

    return jb.Loader(source, batch, transform=transform, sharding=sharding_for(1), **options)


def first_epoch(data: Data, peer: str, workers: int = 0) -> tuple[float, int]:
    """Returns the seconds from the URLs to the last batch, and a checksum. Imports are left out."""
    jax.block_until_ready(jb.Loader({"x": [1]}, 1, sharding=sharding_for(1))[0])
    with tempfile.TemporaryDirectory() as scratch:
        if peer == OURS:
            for module in "aiohttp", "fsspec.implementations.http", *_IMPORTS[data.workload]:
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
            began = time.perf_counter()
            batches: Iterable = loader(data.workload, source(data, scratch))
        else:
            from benchmarks import remote_peers

            epoch = remote_peers.prepared(peer, data.workload, workers, scratch)
            began = time.perf_counter()
            batches = map(jax.device_put, epoch(data.urls))
        total = sum(_checksum(*map(np.asarray, batch)) for batch in batches)
        return time.perf_counter() - began, total


def _checksum(values: np.ndarray, labels: np.ndarray, valid: Any = True) -> int:
    """Is the same for any order. Crops are random, so photos count by their labels and shape."""
    each = values[0].size if values.ndim > 2 else values.sum(axis=1, dtype=np.int32)
    return int((each * (labels + np.int64(1)) * valid).sum())


def _race(data: Data, settings: Settings) -> Iterator[Result]:
    ways, timings, totals = {OURS: (OURS,)}, {}, set()

    def trial(name: str) -> None:
        seconds, total = in_new_process(first_epoch, data, *ways[name])
        timings.setdefault(name, Timing(0, [])).seconds.append(seconds)
        totals.add(total)
        if len(totals) > 1:
            raise RuntimeError(f"remote {data.workload}: {name!r} and jaxbatch give other results.")

    trial(OURS)
    for peer in PEERS[data.workload]:
        try:
            for workers in WORKERS[data.workload]:
                ways[name := f"{peer}, {workers} workers"] = peer, workers
                trial(name)
        except ImportError as error:
            yield Missing(
                f"{peer} on remote {data.workload}", f'{error}. Try pip install ".[bench]".'
            )
    best = sorted(list(timings)[1:], key=lambda name: timings[name].median)[:1]
    for name in [OURS, *best] * (min(settings.rounds, _MOST_ROUNDS) - 1):
        trial(name)
    yield (race := Race(f"The remote {data.workload}, a first epoch", OURS, timings))
    for name in best:
        title = f"remote {data.workload}: a first epoch, against the best peer"
        yield Target(title, race.ratio(name), "x", 1.5)


def _fetched(data: Data, sent: Callable[[], int]) -> Iterator[Result]:
    before, name = sent(), f"remote {data.workload}"

    def count(what: str) -> Target:
        nonlocal before
        before, size = (now := sent()), now - before
        return Target(f"{name}: fetched {what}", size / 1e6, " MB")

    yield Target(f"{name}: all the files", data.size / 1e6, " MB")
    with tempfile.TemporaryDirectory() as scratch:
        opened = source(data, scratch)
        yield count("on opening")
        with loader(data.workload, opened) as own:
            own.state_dict()
            yield count("to make a loader and its state")
            own[10**6]
            yield count("for step 1,000,000")
    if data.workload == "table":  # A shard of the photos is larger than the whole cache.
        with loader("table", source(data, False), order=jb.BlockShuffle(window=4)) as own:
            for epoch in "a first", "a second":
                before = sent()
                jax.block_until_ready(list(own))
                yield count(f"in {epoch} epoch with no folder")


def _serve(folder: Path) -> str:
    global _server
    _server = WebServer(folder, DELAY).__enter__()  # it ends with its process
    return _server.url


def _sent() -> int:
    return _server.sent
