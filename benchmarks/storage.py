"""Shuffled epochs over files that do not fit in memory: compressed ones, and on a cold disk."""

import gc
import os
import statistics
import tempfile
import time
import tracemalloc
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Missing, Result, Settings, Target

BATCH, CHUNK_ROWS, ROW_BYTES, ROWS = 128, 256, 4096, 97_792  # 400 MB
COLD_STEPS = 100  # an eighth of an epoch, so that most rows are still cold at the end


def run(settings: Settings) -> Iterator[Result]:
    rows = max(round(ROWS * settings.scale / CHUNK_ROWS), 2) * CHUNK_ROWS
    x = np.random.default_rng(0).integers(64, size=(rows, ROW_BYTES), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        yield from chunked(x, Path(folder), min(settings.rounds, 3))
        yield from cold(x, Path(folder), min(settings.rounds, 5))


def chunked(x: np.ndarray, folder: Path, rounds: int) -> Iterator[Result]:
    path, budget, shape = folder / "x.h5", x.nbytes // 10, (CHUNK_ROWS, ROW_BYTES)
    with h5py.File(path, "w") as file, ThreadPoolExecutor() as pool:
        dataset = file.create_dataset("x", x.shape, x.dtype, chunks=shape, compression=1)
        chunks = pool.map(lambda chunk: zlib.compress(chunk, 1), x.reshape(-1, *shape))
        for at, chunk in enumerate(chunks):  # h5py would compress on one core
            dataset.id.write_direct_chunk((at * CHUNK_ROWS, 0), chunk)
    _sync(path)

    def loader(cache_dir: Any, **options: Any) -> jb.Loader:
        return jb.Loader(jb.Arrays(path, cache_bytes=budget, cache_dir=cache_dir), BATCH, **options)

    _check(loader(folder / "checked"), x)
    seconds: dict[str, list[float]] = {}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=folder) as cache, loader(cache) as shuffled:
            epochs = {
                "in order, by h5py": _h5py_in_order(path),
                "in order": loader(False, order="sequential"),
                "shuffled, first epoch": shuffled,
                "shuffled, second epoch": shuffled,
            }
            for name, batches in epochs.items():
                seconds.setdefault(name, []).append(_time(batches))
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, took in median.items():
        yield Target(f"chunked, {name}", len(x) / took, " rows/s")
    for epoch, most in {"first": 2, "second": 1}.items():
        for other in ("in order, by h5py", "in order"):
            ratio = median[f"shuffled, {epoch} epoch"] / median[other]
            yield Target(f"chunked: {epoch} epoch's time over {other}", ratio, "x", most=most)

    traced = loader(folder / "cache")  # Within a quarter of an epoch, it has met every chunk.
    peak = _peak_bytes(lambda: _time(traced.stream(0, len(traced) // 4)))
    yield Target("chunked: cache_bytes", budget / 1e6, " MB")
    yield Target("chunked: peak allocated as it fills the cache", peak / 1e6, " MB")

    name = "chunked, BlockShuffle with no folder: bytes read over the file's"
    if os.path.exists("/proc/self/io"):
        window = max(budget // (2 * CHUNK_ROWS * ROW_BYTES), 1)  # Two windows fit in the cache.
        blocks, before = loader(False, order=jb.BlockShuffle(window=window)), _bytes_read()
        took = _time(blocks)
        yield Target(name, (_bytes_read() - before) / path.stat().st_size, "x", most=1.2)
        yield Target("chunked, BlockShuffle with no folder", len(x) / took, " rows/s")
    else:
        yield Missing(name, "only Linux counts a process's reads")


def cold(x: np.ndarray, folder: Path, rounds: int) -> Iterator[Result]:
    if not hasattr(os, "posix_fadvise"):
        yield Missing("cold file", "this system cannot evict a file from its page cache")
        return
    np.save(path := folder / "x.npy", x)
    _sync(path)

    def new_loader() -> jb.Loader:
        return jb.Loader(jb.Arrays(path, cache_bytes=0), BATCH)

    steps = min(COLD_STEPS, len(loader := new_loader()))
    plan = [np.asarray(batch.index) for batch in loader.stream(0, steps)]
    _check(loader, x)
    ours, theirs = [], []
    for _ in range(rounds):
        loader = new_loader()
        evict(path)
        ours.append(_time(loader.stream(0, steps)))
        del loader
        evict(path)
        theirs.append(_time(_one_at_a_time(path, path.stat().st_size - x.nbytes, plan)))
    took, plain = statistics.median(ours), statistics.median(theirs)
    yield Target("cold file, jaxbatch", steps * BATCH / took, " rows/s")
    yield Target("cold file, one pread at a time", steps * BATCH / plain, " rows/s")
    yield Target("cold file: speed over one pread at a time", plain / took, "x", least=5)


def evict(path: Path) -> None:
    """Drops a file from the page cache, which keeps it for as long as any source has it mapped."""
    gc.collect()
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync(path: Path) -> None:
    """Only pages that have been written out can be evicted."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def _h5py_in_order(path: Path) -> Iterator[jax.Array]:
    with h5py.File(path, rdcc_nbytes=2**24) as file:
        dataset = file["x"]
        for start in range(0, len(dataset), BATCH):
            yield jax.device_put(dataset[start : start + BATCH])


def _one_at_a_time(path: Path, start: int, plan: list[np.ndarray]) -> Iterator[jax.Array]:
    with open(path, "rb", buffering=0) as file:
        for rows in plan:
            out = np.empty((len(rows), ROW_BYTES), np.uint8)
            for room, row in zip(out, rows.tolist(), strict=True):
                os.preadv(file.fileno(), [room], start + row * ROW_BYTES)
            yield jax.device_put(out)


def _check(loader: jb.Loader, x: np.ndarray) -> None:
    batch = loader[0]
    if not np.array_equal(batch["x"], x[batch.index]):
        raise RuntimeError("The loader's rows are not those that were written.")


def _time(batches: Iterable[Any]) -> float:
    began = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
    return time.perf_counter() - began


def _peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _bytes_read() -> int:
    """Counts what all the read calls of this process have returned."""
    return int(Path("/proc/self/io").read_text().split()[1])
