"""Windows of a Zarr store past the cache, against xarray in PyTorch's workers.

The data is synthetic: six variables on WeatherBench's grid of 240 by 121, as Zarr 2 with Blosc.
The headline benchmark times it, and `run` measures memory.
"""

import itertools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.loaders import consume
from benchmarks.processes import forking_with, in_new_process, peak_own_bytes
from benchmarks.timing import Missing, Result, Settings, Target
from tests.devices import sharding_for

VARIABLES = ("t2m", "u10", "v10", "msl", "z500", "t850")
GRID, STEPS, LENGTH, BATCH = (240, 121), 2880, 3, 8  # which makes 2 GB of float32
_STORE, _CHUNK_STEPS, _STEPS_AT_ONCE = "weather.zarr", 8, 240
_BATCH_BYTES = BATCH * LENGTH * len(VARIABLES) * GRID[0] * GRID[1] * 4


def write(folder: Path, scale: float) -> None:
    """Writes smooth fields with noise, which compress about as badly as real ones."""
    import xarray

    rng, steps = np.random.default_rng(0), max(round(STEPS * scale), 4 * BATCH)
    east, north = np.meshgrid(*(np.linspace(0, 6, n, dtype="f4") for n in GRID), indexing="ij")
    for first in range(0, steps, _STEPS_AT_ONCE):
        own = np.arange(first, min(first + _STEPS_AT_ONCE, steps))
        waves = 280 + 20 * np.sin(east + own[:, None, None].astype("f4") / 9) * np.cos(north)
        fields = {
            name: (("time", "longitude", "latitude"), waves + rng.random(waves.shape, "f4"))
            for name in VARIABLES
        }
        times = np.datetime64("1979-01-01", "ns") + own * np.timedelta64(6, "h")
        encoding: dict[str, Any] = {name: {"chunks": (_CHUNK_STEPS, *GRID)} for name in VARIABLES}
        encoding["time"] = {"chunks": steps}
        how: dict[str, Any] = {"append_dim": "time"} if first else {"encoding": encoding}
        xarray.Dataset(fields, {"time": times}).to_zarr(folder / _STORE, zarr_format=2, **how)


def source(folder: Path, cache_bytes: int, scratch: Path) -> jb.Source:
    return jb.Windows(folder / _STORE, LENGTH, cache_bytes=cache_bytes, cache_dir=scratch)


def transform(batch: jb.Batch) -> tuple:
    return tuple(batch[name] for name in VARIABLES)


def checksums(*arrays: np.ndarray) -> np.ndarray:
    """Returns a number for each row, from the bits of each step of each variable."""
    sums = [a.view(np.uint32).sum(axis=(2, 3), dtype=np.int64) for a in arrays]
    return np.concatenate(sums, axis=1) @ np.arange(1, LENGTH * len(arrays) + 1)


class XarrayWindows:
    """A PyTorch data set. It has no Dask, which would make a graph for each window."""

    def __init__(self, folder: Path) -> None:
        import xarray

        data = xarray.open_zarr(folder / _STORE, chunks=None)
        self._variables = [data.variables[name] for name in VARIABLES]  # faster than `data.isel`

    def __len__(self) -> int:
        return len(self._variables[0]) - LENGTH + 1

    def __getitem__(self, start: int) -> list[np.ndarray]:
        return [variable[start : start + LENGTH].values for variable in self._variables]


def xarray_epochs(workers: int, job: object, folder: Path, _: Path) -> Iterator:
    import xarray  # noqa: F401
    import zarr  # noqa: F401
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    context = forking_with("torch", "xarray", "zarr", __name__) if workers else None
    yield None
    data, rng = XarrayWindows(folder), np.random.default_rng(0)
    cuts = range(BATCH, len(data), BATCH)
    parts = (np.split(rng.permutation(len(data)), cuts) for _ in itertools.count())
    sampler = (rows.tolist() for epoch in parts for rows in epoch)
    loader = DataLoader(
        data, batch_sampler=sampler, num_workers=workers, multiprocessing_context=context
    )
    batches = (jax.device_put([tensor.numpy() for tensor in batch]) for batch in loader)
    while True:
        yield itertools.islice(batches, len(cuts) + 1)


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as temporary:
        try:
            write(folder := Path(temporary), settings.scale)
        except ImportError as error:
            yield Missing("weather", f'{error}. Try pip install ".[zarr]".')
            return
        bound = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) // 10
        without, cached = (in_new_process(_growth, folder, size) for size in (0, bound))
    yield Target("weather: cache_bytes", bound / 1e6, " MB")
    yield Target("weather: a batch", _BATCH_BYTES / 1e6, " MB")
    yield Target("weather: peak memory of two epochs, with cache_bytes=0", without / 1e6, " MB")
    yield Target("weather: the same, with the cache", cached / 1e6, " MB")
    # Two peaks differ by some batches in any case, as workers happen to overlap.
    most = (bound + 2 * _BATCH_BYTES) / 1e6
    yield Target("weather: what the cache adds", (cached - without) / 1e6, " MB", most=most)


def _growth(folder: Path, cache_bytes: int) -> int:
    """Returns by how much this process's own memory grows, once its libraries are imported."""
    import xarray  # noqa: F401
    import zarr  # noqa: F401

    jax.block_until_ready(jb.Loader({"x": [1]}, 1, sharding=sharding_for(1))[0])
    before = peak_own_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        windows = source(folder, cache_bytes, Path(scratch))
        with jb.Loader(windows, BATCH, transform=transform, sharding=sharding_for(1)) as loader:
            consume(loader.stream(0, 2 * len(loader)))
            return peak_own_bytes() - before
