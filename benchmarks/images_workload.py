"""Shuffled batches of 128 from 50,000 small images, normalised to float32, with labels.

All contenders hold the images in memory as bytes, and use the same jitted normalisation.
"""

import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.bytes_workload import Blocks, Epochs, _consume, _settle_allocator, _stack
from benchmarks.timing import Missing, Result, Settings, race

BATCH = 128
MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)


def run(settings: Settings) -> Iterator[Result]:
    data = synthetic_images(settings)
    _settle_allocator()
    loaders = {"jaxbatch": _jaxbatch(data)}
    peers = {"Grain": _grain, "PyTorch": _pytorch, "jax-dataloader": _jdl, "Cyreal": _cyreal}
    for peer, make in peers.items():
        try:
            loaders |= make(Blocks(data["image"], data["label"]))
        except ImportError as error:
            yield Missing(f"{peer} on images", f'{error}. Install it with pip install ".[bench]".')
    rows = len(data["label"])
    yield race(
        f"Images workload, {rows:,} images, batch {BATCH}",
        "jaxbatch",
        {name: lambda e=epochs: _consume(e()) for name, epochs in loaders.items()},
        settings,
        outputs={name: lambda e=epochs: _checksums(e()) for name, epochs in loaders.items()},
        batches=-(-rows // BATCH),
    )


def synthetic_images(settings: Settings) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), round(50_000 * settings.scale)
    images = rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)
    return {"image": images, "label": rng.integers(10, size=rows, dtype=np.int32)}


@jax.jit
def _expand(images, labels):
    return jb.normalize(images, MEAN, STD, scale=255), labels


def _jaxbatch(data: dict[str, np.ndarray]) -> Epochs:
    loader = jb.Loader(data, BATCH, transform=lambda b: (*_expand(b["image"], b["label"]), b.valid))
    return lambda: loader


def _grain(data: Blocks) -> dict[str, Epochs]:
    import grain

    rows, seeds = grain.MapDataset.source(data), itertools.count()

    def epoch(threads: int):
        options = grain.ReadOptions(threads, 4 * threads)
        batches = rows.shuffle(next(seeds)).batch(BATCH, batch_fn=_stack).to_iter_dataset(options)
        return itertools.starmap(_expand, batches)

    return {"Grain, no threads": lambda: epoch(0), "Grain, 1 thread": lambda: epoch(1)}


def _pytorch(data: Blocks) -> dict[str, Epochs]:
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    default = DataLoader(data, BATCH, shuffle=True)
    per_row = DataLoader(data, BATCH, shuffle=True, collate_fn=_stack)
    sampler = BatchSampler(RandomSampler(data), BATCH, drop_last=False)
    whole = DataLoader(data, None, sampler=sampler, collate_fn=tuple)
    return {
        "PyTorch, defaults": lambda: (_expand(x.numpy(), y.numpy()) for x, y in default),
        "PyTorch, per row": lambda: itertools.starmap(_expand, per_row),
        "PyTorch, whole batches": lambda: itertools.starmap(_expand, whole),
    }


def _jdl(data: Blocks) -> dict[str, Epochs]:
    import torch  # noqa: F401, I001 (without it, importing jax_dataloader fails in its type checks)
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(data.blocks, data.labels), "jax", BATCH, shuffle=True)
    return {"jax-dataloader": lambda: itertools.starmap(_expand, loader)}


def _cyreal(data: Blocks) -> dict[str, Epochs]:
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    def loader_of(arrays):
        return DataLoader([ArraySource(arrays), BatchTransform(BATCH, pad_last_batch=True)])

    # The data is an argument, or it would be compiled into the step as a constant.
    @jax.jit(donate_argnums=1)
    def step(arrays, state):
        batch, state, valid = loader_of(arrays).next(state)
        return (*_expand(*batch), valid), state

    arrays, seeds = jax.device_put((data.blocks, data.labels)), itertools.count()
    start = jax.jit(lambda arrays, seed: loader_of(arrays).init_state(jax.random.key(seed)))

    def epoch():
        state = start(arrays, next(seeds))
        for _ in range(0, len(data), BATCH):
            batch, state = step(arrays, state)
            yield batch

    return {"Cyreal, jitted next": epoch}


def _checksums(batches: Iterable[tuple[jax.Array, ...]]) -> np.ndarray:
    """An exact number for each image and its label, sorted, since the orders differ."""
    weights = np.random.default_rng(0).integers(16, size=32 * 32 * 3).astype(np.float32)
    mean, std = np.tile(255 * np.float32([MEAN, STD]), 32 * 32)
    sums = []
    for x, labels, *valid in batches:
        pixels = np.rint(np.asarray(x).reshape(len(x), -1) * std + mean)
        rows = np.einsum("ij,j->i", pixels, weights).astype(np.int64) * 10 + np.asarray(labels)
        sums.extend(rows[np.asarray(valid[0])] if valid else rows)
    return np.sort(sums)
