"""What buckets and packing save, and what planning them costs."""

import resource
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.loaders import written
from benchmarks.processes import in_new_process, peak_bytes
from benchmarks.timing import Missing, Result, Settings, Target, compilations
from benchmarks.workloads.sequences import Sequences, sequence_lengths
from benchmarks.workloads.tokens import token_lengths


class Blank:
    """Sequences of the given lengths, for measures that go by the plan alone."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths, self.time_axes = lengths, {"x": 0}

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, rows: np.ndarray) -> dict:
        return {"x": [np.zeros(length, np.uint8) for length in self.lengths[rows]]}


def run(settings: Settings) -> Iterator[Result]:
    with written(Sequences, settings.scale) as folder:
        yield from _training(Sequences(folder), settings)
    yield from _padding(sequence_lengths(8000 * settings.scale))
    yield from _packing(token_lengths(100_000 * settings.scale))
    yield from _budget(token_lengths(100_000 * settings.scale))
    yield from _pairs(token_lengths(100_000 * settings.scale))
    yield from _balanced(round(10**6 * settings.scale))
    yield from _planning(sequence_lengths(10**7 * settings.scale))
    files = round(100_000 * settings.scale)
    seconds, peak = in_new_process(_many_files, files)
    yield Target(f"Opening {files:,} files, with at most 256 open", seconds, " s")
    yield Target("Peak memory over their epoch, cache off", peak / 1e6, " MB")


def _training(data: Sequences, settings: Settings) -> Iterator[Result]:
    """Trains two temporal convolutions, with every compile cache emptied first."""
    rng, shapes = np.random.default_rng(0), set()

    def loss(kernels, features, mask):
        x = features.swapaxes(1, 2).reshape(*mask.shape, -1)
        for kernel in kernels:
            layout = ("NWC", "WIO", "NWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)
            x = jnp.tanh(x) * mask[..., None]
        return jb.masked_mean(x**2, mask)

    @jax.jit
    def step(kernels, features, mask):
        shapes.add(mask.shape)
        gradients = jax.grad(loss)(kernels, features, mask)
        return [
            kernel - 0.1 * gradient for kernel, gradient in zip(kernels, gradients, strict=True)
        ]

    def epoch(batches: Iterable) -> None:
        kernels = jax.device_put([np.full((3, n, 32), 0.01, np.float32) for n in (75, 32)])
        for features, mask in batches:
            kernels = jax.block_until_ready(step(kernels, features, mask))

    ratios = []
    for _ in range(min(settings.rounds, 3)):
        jax.clear_caches()
        began = time.perf_counter()
        epoch(data.load_and_pad(rng))
        usual, usual_shapes = time.perf_counter() - began, len(shapes)
        jax.clear_caches()
        shapes.clear()
        began = time.perf_counter()
        loader = jb.Loader(data.source(data.folder), data.batch)
        epoch((batch["features"], batch.mask) for batch in loader)
        ratios.append(usual / (time.perf_counter() - began))
        with compilations() as later:
            epoch((batch["features"], batch.mask) for batch in loader)
        own_shapes = len(shapes)
        shapes.clear()
    yield Target("Shapes of the step when padding to the longest", usual_shapes, "")
    yield Target("Shapes of the step with 8 buckets", own_shapes, "", most=8)
    yield Target("Compilations of any kind in the second epoch", later["count"], "", most=0)
    speed_up = statistics.median(ratios)
    yield Target("A first training epoch, against padding to the longest", speed_up, "x", least=3)


def _padding(lengths: np.ndarray) -> Iterator[Result]:
    values, counts = np.unique(lengths.astype(np.int64), return_counts=True)
    rows = np.cumsum(counts)
    cells = values * rows
    for _ in range(7):  # the plain recurrence, which shares nothing with the loader's search
        every = cells[None, :] + values[:, None] * (rows[:, None] - rows[None, :])
        cells = np.where(np.tri(len(values), dtype=bool), every, 2**62).min(axis=1)
    best, found = 1 - lengths.sum() / cells[-1], _share_padded(jb.Loader(Blank(lengths), 32))
    yield Target(f"The least padding that 8 widths allow {len(lengths):,} rows", 100 * best, "%")
    yield Target("The loader's padding above that", 100 * (found - best), " points", most=3)


def _packing(lengths: np.ndarray) -> Iterator[Result]:
    rows = sum(int(batch.valid.sum()) for batch in jb.Loader(Blank(lengths), 256, pack=512))
    yield Target("Packed rows of 512, full", 100 * lengths.sum() / (512 * rows), "%", least=99)
    try:
        import grain
    except ImportError as error:
        yield Missing("Grain's packers", f'{error}. Try pip install ".[bench]".')
        return
    records = grain.MapDataset.source([{"x": np.ones(n, np.int32)} for n in lengths])
    for name in ("FirstFit", "BestFit"):
        packer = getattr(grain.experimental, f"{name}PackIterDataset")
        for bins in (256, 4096):
            stream = records.to_iter_dataset(grain.ReadOptions(0, 0))
            rows = sum(1 for _ in packer(stream, length_struct={"x": 512}, num_packing_bins=bins))
            yield Target(f"Grain's {name}, {bins:,} bins", 100 * lengths.sum() / (512 * rows), "%")


def _budget(lengths: np.ndarray) -> Iterator[Result]:
    loader = jb.Loader(Blank(lengths), jb.Budget(16_384))
    tokens = sum(int(batch["length"].sum()) for batch in loader)
    share = 100 * tokens / (len(loader) * 16_384)
    yield Target("Real tokens in a budget of 16,384, with 8 shapes", share, "%", least=84)


def _pairs(lengths: np.ndarray) -> Iterator[Result]:
    targets = (lengths * np.random.default_rng(1).lognormal(0, 0.2, len(lengths))).round()
    columns = {"source": lengths, "target": targets.astype(int)}
    source = jb.Sequences({n: [np.zeros(k, np.uint8) for k in own] for n, own in columns.items()})
    for size in 64, jb.Budget(16_384):
        loader = jb.Loader(source, size, buckets=12)
        for _ in loader:
            pass
        share = 100 * loader.stats.padding
        yield Target(f"Padding of pairs in 12 shapes, batch size {size}", share, "%", most=20)


def _balanced(rows: int) -> Iterator[Result]:
    """Times an epoch's first batch, for which every draw of the epoch is bucketed."""
    for count in rows, 10 * rows:
        source, labels = (
            Blank(sequence_lengths(count)),
            np.random.default_rng(0).integers(100, size=count),
        )
        source.runs = lambda key, labels=labels: (labels, np.ones_like(labels))
        loader, seconds = jb.Loader(source, 32, order=jb.Balanced()), []
        loader.specs  # noqa: B018
        for epoch in range(3):
            began = time.perf_counter()
            loader[epoch * len(loader)]
            seconds.append(time.perf_counter() - began)
        yield Target(f"Starting a balanced, bucketed epoch of {count:,} rows", min(seconds), " s")


def _planning(lengths: np.ndarray) -> Iterator[Result]:
    for name, options in {"8 buckets": {}, "packing": {"pack": 1500}}.items():
        began = time.perf_counter()
        jb.Loader(Blank(lengths), 32, **options)[0]
        seconds = time.perf_counter() - began
        yield Target(f"Planning {name} for {len(lengths):,} lengths", seconds, " s", most=5)
        tracemalloc.start()
        loader = jb.Loader(Blank(lengths), 32, **options)
        held, peak = np.array(tracemalloc.get_traced_memory()) / len(loader.source)
        tracemalloc.stop()
        yield Target("Bytes a row that the plan holds", held, "")
        yield Target("Bytes a row while it is made", peak, "")


def _many_files(count: int) -> tuple[float, int]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            np.save(Path(folder, f"{number}.npy"), np.zeros((1 + number % 50, 8), np.float32))
        began = time.perf_counter()
        loader = jb.Loader(jb.NpyFolder(folder, cache_bytes=0), 32)
        seconds = time.perf_counter() - began
        if sum(int(batch.valid.sum()) for batch in loader) != count:
            raise RuntimeError("The epoch did not have every file.")
    return seconds, peak_bytes()


def _share_padded(loader: jb.Loader) -> float:
    masks = [np.asarray(batch.mask) for batch in loader]
    return 1 - sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)
