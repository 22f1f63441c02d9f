"""Shuffled batches of 256 blocks from 512 files, as `8bits_11` in float32, with labels.

Each peer gets the blocks ready in memory and sends bytes to the same jitted encoder, which is
faster for it than encoding on the host.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Missing, Result, Settings, Target, race

BATCH = 256
# Each is held against the fastest contender whose name begins with it.
TARGETS = {"Grain": 10, "PyTorch, defaults": 3, "PyTorch, per row": 3, "PyTorch, whole batches": 3}
# Gives the next epoch each time it is called, as (x, label) or (x, label, valid) on the device.
Epochs = Callable[[], Iterable[tuple[jax.Array, ...]]]


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        data = _write_corpus(Path(folder), max(round(512 * settings.scale), 8))
        _settle_allocator()
        loaders = {
            "jaxbatch": _jaxbatch(jb.FileBlocks(folder)),
            "jaxbatch, cache off": _jaxbatch(jb.FileBlocks(folder, cache_bytes=0)),
            "NumPy gather by hand": _by_hand(data),
        }
        for peer, make in (("Grain", _grain), ("PyTorch", _pytorch)):
            try:
                loaders |= make(data)
            except ImportError as error:
                yield Missing(peer, f'{error}. Install it with pip install ".[bench]".')
        result = race(
            f"Bytes workload, {len(data):,} blocks, batch {BATCH}",
            "jaxbatch",
            {name: lambda e=epochs: _consume(e()) for name, epochs in loaders.items()},
            settings,
            outputs={name: lambda e=epochs: _checksums(e()) for name, epochs in loaders.items()},
            batches=-(-len(data) // BATCH),
        )
    yield result
    for peer, least in TARGETS.items():
        ratios = [result.ratio(name) for name in loaders if name.startswith(peer)]
        if ratios:
            yield Target(f"Bytes workload against {peer}", min(ratios), "x", least=least)


class Blocks:
    """The corpus as a peer's data set. An array of rows fetches a whole batch."""

    def __init__(self, blocks: np.ndarray, labels: np.ndarray) -> None:
        self.blocks, self.labels = blocks, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows):
        if isinstance(rows, int):
            return self.blocks[rows], self.labels[rows]
        rows = np.asarray(rows)
        return self.blocks.take(rows, axis=0), self.labels[rows]


def _write_corpus(folder: Path, files: int) -> Blocks:
    rng = np.random.default_rng(0)
    blocks, labels = [], []
    for number in range(files):
        content = rng.bytes(rng.integers(20_000, 500_000))
        (folder / f"{number}.class{number % 8}").write_bytes(content)
        padded = content + bytes(-len(content) % 512)
        blocks.append(np.frombuffer(padded, np.uint8).reshape(-1, 512))
        labels.append(np.full(len(blocks[-1]), number % 8, np.int32))
    return Blocks(np.concatenate(blocks), np.concatenate(labels))


def _settle_allocator() -> None:
    """Stops glibc from giving each 4 MB output back to the system, for all contenders alike.

    It keeps freed memory in proportion to the largest block, up to 32 MiB, that it has yet seen
    freed. Without this, the figures would depend on what the process happened to do earlier.
    """
    np.empty(31 * 2**20, np.uint8)


@jax.jit
def _expand(blocks, labels):
    return jb.encode(blocks, "8bits_11"), labels


def _jaxbatch(source: jb.Source) -> Epochs:
    loader = jb.Loader(
        source, BATCH, transform=lambda b: (*_expand(b["block"], b["label"]), b.valid)
    )
    return lambda: loader


def _by_hand(data: Blocks) -> Epochs:
    rng = np.random.default_rng(0)

    def epoch():
        order = rng.permutation(len(data))
        return (_expand(*data[order[at : at + BATCH]]) for at in range(0, len(data), BATCH))

    return epoch


def _grain(data: Blocks) -> dict[str, Epochs]:
    import grain

    seeds = iter(range(10**6))

    def epoch(threads: int):
        batches = grain.MapDataset.source(data).shuffle(next(seeds)).batch(BATCH, batch_fn=_stack)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
        return (_expand(*batch) for batch in batches.to_iter_dataset(options))

    return {"Grain, no threads": lambda: epoch(0), "Grain, 1 thread": lambda: epoch(1)}


def _pytorch(data: Blocks) -> dict[str, Epochs]:
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    rows = {"batch_size": BATCH, "shuffle": True, "collate_fn": _stack}
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    whole = {"batch_size": None, "collate_fn": tuple}
    sampler = BatchSampler(RandomSampler(data), BATCH, drop_last=False)
    loaders = {
        "PyTorch, per row": DataLoader(data, **rows),
        "PyTorch, per row, 2 workers": DataLoader(data, **rows, **workers),
        "PyTorch, whole batches": DataLoader(data, sampler=sampler, **whole),
    }
    epochs = {
        name: lambda loader=loader: (_expand(*batch) for batch in loader)
        for name, loader in loaders.items()
    }
    default = DataLoader(data, BATCH, shuffle=True)
    epochs["PyTorch, defaults"] = lambda: (
        _expand(blocks.numpy(), labels.numpy()) for blocks, labels in default
    )
    return epochs


def _stack(records):
    """Faster than either peer's default collation."""
    return tuple(np.array(column) for column in zip(*records, strict=True))


def _consume(batches: Iterable[tuple[jax.Array, ...]]) -> None:
    for batch in batches:
        batch[0].block_until_ready()  # all outputs of one call are ready together


def _checksums(batches: Iterable[tuple[jax.Array, ...]]) -> np.ndarray:
    """One exact number for each row and its label, sorted, since each loader has its own order."""
    weights = np.random.default_rng(0).integers(4096, size=512 * 8).astype(np.float32)
    sums = []
    for x, labels, *valid in batches:
        rows = np.einsum("ij,j->i", np.asarray(x).reshape(len(x), -1), weights).astype(np.int64)
        rows = rows * 8 + np.asarray(labels)
        sums.append(rows[np.asarray(valid[0])] if valid else rows)
    return np.sort(np.concatenate(sums))
