"""Records that wait, records of pure Python work, and the user's share of a large batch."""

import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.python_records import Hashes
from benchmarks.timing import Missing, Result, Settings, Target, race
from jaxbatch.limits import usable_cores

BATCH = 64


def run(settings: Settings) -> Iterator[Result]:
    yield from _waiting(settings)
    yield from _working(settings)
    yield from _large_batches(settings)


def _waiting(settings: Settings) -> Iterator[Result]:
    class Remote:
        thread_safe = True

        def __len__(self) -> int:
            return max(round(1024 * settings.scale), BATCH)

        def __getitem__(self, row: int) -> np.ndarray:
            time.sleep(0.01)
            return np.full(256, row, np.int32)

    rates = {}
    for workers in 1, 32, None:
        loader = jb.Loader(jb.Records(Remote()), BATCH, workers=workers)
        loader.specs  # noqa: B018
        began = time.perf_counter()
        rows = sum(int(np.asarray(batch["0"]).shape[0]) for batch in loader)
        rates[workers] = rows / (time.perf_counter() - began)
        yield Target(
            f"Records that wait 10 ms, workers={workers}", rates[workers], " rows a second"
        )
    yield Target("32 workers against one", rates[32] / rates[1], "x", least=20)


def _working(settings: Settings) -> Iterator[Result]:

    data = Hashes(max(round(1024 * settings.scale), BATCH))
    ours = jb.Loader(jb.Records(data), BATCH, processes=True)
    threads = jb.Loader(jb.Records(data), BATCH)
    contenders = {
        "jaxbatch": lambda: _total(batch["0"] for batch in ours),
        "jaxbatch, no processes": lambda: _total(batch["0"] for batch in threads),
    }
    try:
        from torch.utils.data import DataLoader
    except ImportError as error:
        yield Missing("PyTorch on Python records", f'{error}. Try pip install ".[bench]".')
    else:
        spawned = {"persistent_workers": True, "multiprocessing_context": "spawn"}
        for count in 0, usable_cores(), usable_cores() + 1:
            loader = DataLoader(data, BATCH, True, num_workers=count, **spawned if count else {})
            contenders[f"PyTorch, {count} workers"] = lambda loader=loader: _total(
                jax.device_put(batch.numpy()) for batch in loader
            )
    with ours:
        title = f"Records of pure Python work, {len(data):,} rows, batch {BATCH}"
        yield (result := race(title, "jaxbatch", contenders, settings, batches=len(ours)))
    if ratios := [result.ratio(name) for name in contenders if name.startswith("PyTorch")]:
        yield Target("Python records: against PyTorch at its best", min(ratios), "x", least=1)


def _large_batches(settings: Settings) -> Iterator[Result]:
    """On a CPU the transfer copies nothing, so all that is left is the loader's own time."""
    pictures = np.ones((max(round(4096 * settings.scale), 64), 224, 224, 3), np.uint8)
    for rows in len(pictures) // 32, len(pictures) // 2:
        with jb.Loader({"image": pictures}, rows, workers=usable_cores()) as loader:
            batches, seconds = loader.stream(0), []
            for _ in range(30):
                began = time.thread_time()
                next(batches)["image"].block_until_ready()
                seconds.append(time.thread_time() - began)
        name = (
            f"The user's thread: CPU time for a batch of {rows * pictures[0].nbytes / 1e6:.0f} MB"
        )
        yield Target(name, np.mean(seconds[10:]) * 1e6, " µs")


def _total(arrays: Iterable[jax.Array]) -> int:
    return sum(int(np.asarray(array).sum(dtype=np.int64)) for array in arrays)
