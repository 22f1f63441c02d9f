"""What `BlockShuffle` reads on one host and on 8, and what it costs in accuracy and padding."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Missing, Result, Settings, Target
from tests.helpers import Sized
from tests.hosts import fetching

CLASSES, FEATURES, CHUNK, BATCH, HOSTS = 10, 1024, 256, 128, 8


def run(settings: Settings) -> Iterator[Result]:
    rng, rows = np.random.default_rng(0), max(round(100_000 * settings.scale), 10 * CHUNK)
    centres = rng.normal(0, 0.1, (CLASSES, FEATURES))

    def synthetic(count: int) -> dict[str, np.ndarray]:
        labels = np.arange(count, dtype=np.int32) * CLASSES // count
        noise = rng.standard_normal((count, FEATURES), np.float32)
        return {"x": (noise + centres[labels].astype(np.float32)).round(1), "label": labels}

    data, test = synthetic(rows), synthetic(rows // 5)
    # The cache is a tenth of the data, and a window takes four fifths of the cache.
    order = jb.BlockShuffle(window=max(rows // CHUNK * 8 // 100, 2))
    yield from _bytes_read(data, order)
    accuracies = {}
    for name, own in {
        "full shuffle": "shuffle",
        "BlockShuffle": order,
        "in order": "sequential",
    }.items():
        if own is order:  # the arrays in memory have no chunks of their own
            own = jb.BlockShuffle(CHUNK, order.window)
        seeds = range(min(settings.rounds, 5))
        accuracies[name] = np.mean([_accuracy(data, test, own, seed) for seed in seeds])
        yield Target(f"Accuracy after an epoch, {name}", accuracies[name], "%")
    loss = accuracies["full shuffle"] - accuracies["BlockShuffle"]
    yield Target(f"Lost with windows of {order.window} blocks", loss, " points", most=1)
    yield from _fetched_by_hosts(settings.scale)
    yield from _padding_in_lanes(settings.scale)


def _fetched_by_hosts(scale: float) -> Iterator[Result]:
    """Counts all that real processes fetch from opening the data to the end of its first epoch."""
    with tempfile.TemporaryDirectory() as folder:
        table, tars = Path(folder, "table"), Path(folder, "tars")
        rows = {
            table: fetching.write_table(table, 8, 16, max(round(1000 * scale), 4)),
            tars: fetching.write_tars(tars, 64, max(round(100 * scale), 4)),
        }
        jobs = [(*pair, lanes) for pair in rows.items() for lanes in (1, HOSTS)]
        for (data, _, lanes), share in zip(jobs, fetching.fetched(jobs, HOSTS), strict=True):
            name = f"Fetched by {HOSTS} hosts with lanes={lanes}, over the {data.name}"
            yield Target(name, share, "x", most=1.3 if lanes > 1 else None)


def _padding_in_lanes(scale: float) -> Iterator[Result]:
    rng, blocks = np.random.default_rng(0), max(round(800 * scale), 8)
    for spread in (0, 0.3):
        medians = rng.lognormal(4.5, spread, blocks).repeat(CHUNK)
        source = Sized((medians * rng.lognormal(0, 0.7, len(medians))).clip(1, 1024))
        for lanes in (1, HOSTS):
            loader = jb.Loader(source, 256, order=jb.BlockShuffle(CHUNK, 64, lanes))
            for _ in loader:
                pass
            name = f"Padding with lanes={lanes}, where blocks differ by lognormal(0, {spread})"
            yield Target(name, 100 * loader.stats.padding, "%")


def _bytes_read(data: dict[str, np.ndarray], order: jb.BlockShuffle) -> Iterator[Result]:
    counter = Path("/proc/self/io")
    if not counter.exists():
        yield Missing("Bytes that BlockShuffle reads", "Only Linux counts them.")
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sorted.h5")
        with h5py.File(path, "w") as file:
            for name, array in data.items():
                chunks = (CHUNK, *array.shape[1:])
                file.create_dataset(name, data=array, chunks=chunks, compression=1)
        source = jb.Arrays(path, cache_bytes=data["x"].nbytes // 10, cache_dir=False)
        loader = jb.Loader(source, BATCH, order=order)
        loader.specs  # noqa: B018
        before = int(counter.read_text().split()[1])
        for _ in loader.stream(0, 2 * len(loader)):
            pass
        share = (int(counter.read_text().split()[1]) - before) / 2 / path.stat().st_size
    yield Target("Bytes read an epoch with no disk cache, over the file's", share, "x", most=1.2)


def _accuracy(data: dict, test: dict, order: object, seed: int) -> float:
    """Trains a network with one hidden layer for an epoch, at a rate that falls to 0."""
    loader, rng = jb.Loader(data, BATCH, order=order, seed=seed), np.random.default_rng(seed)
    weights = [rng.normal(0, n**-0.5, (n, m)) for n, m in ((FEATURES, 32), (32, CLASSES))]
    for batch in loader:
        weights = _step(weights, batch, 0.1 * (1 - loader.step / len(loader)))
    return 100 * float(np.mean(_logits(weights, test["x"]).argmax(axis=1) == test["label"]))


def _logits(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ weights[0]) @ weights[1]


@jax.jit
def _step(weights: list[jax.Array], batch: jb.Batch, rate: float) -> list[jax.Array]:
    def loss(weights: list[jax.Array]) -> jax.Array:
        chances = jax.nn.log_softmax(_logits(weights, batch["x"]))
        chosen = jnp.take_along_axis(chances, batch["label"][:, None], axis=1)
        return -jb.masked_mean(chosen, batch.valid)

    return jax.tree.map(lambda w, g: w - rate * g, weights, jax.grad(loss)(weights))
