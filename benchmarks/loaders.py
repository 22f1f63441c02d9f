"""Races jaxbatch against the other loaders, over whole epochs of one workload."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.peers import PEERS
from benchmarks.timing import Missing, Result, Settings, Target, race
from benchmarks.workloads.base import Outputs, Workload
from benchmarks.workloads.blocks import Bytes
from benchmarks.workloads.images import Images
from benchmarks.workloads.sequences import Sequences
from benchmarks.workloads.tokens import Tokens

WORKLOADS = {kind.name: kind for kind in (Bytes, Sequences, Images, Tokens)}
CACHES = {"": {}, ", cache off": {"cache_bytes": 0}}


def run(settings: Settings, name: str) -> Iterator[Result]:
    kind = WORKLOADS[name]
    with written(kind, settings.scale) as folder:
        data, cached, uncached = (
            kind(folder),
            kind.loader(folder),
            kind.loader(folder, cache_bytes=0),
        )
        loaders = {"jaxbatch": lambda: cached, "jaxbatch, cache off": lambda: uncached}
        for peer, make in PEERS.items():
            try:
                loaders |= make(data)
            except ImportError as error:
                yield Missing(f"{peer} on {name}", f'{error}. Try pip install ".[bench]".')
        result = race(
            f"The {name} workload, {len(data):,} rows, batch {kind.batch}",
            "jaxbatch",
            {label: lambda e=epochs: consume(e()) for label, epochs in loaders.items()},
            settings,
            outputs={label: lambda e=epochs: _sums(data, e()) for label, epochs in loaders.items()},
            batches=len(cached),
        )
        size = np.mean([sum(array.nbytes for array in batch) for batch in cached], dtype=int)
    yield result
    targets = {**kind.targets, "By hand": 1}
    targets["PyTorch, by rows"] = targets["PyTorch, whole batches"] = targets.pop("PyTorch")
    for peer, least in targets.items():  # each is held against the peer's fastest way
        if ratios := [result.ratio(label) for label in loaders if label.startswith(peer)]:
            yield Target(f"{name}: against {peer}", min(ratios), "x", least=least)
    warm = np.ones(size, np.uint8)
    limit = race("", "write", {"write": lambda: warm.fill(7)}, settings, same_job=False)
    seconds = limit.timings["write"].median
    yield Target(f"{name}: the limit, to write {size / 1e6:.1f} MB once", seconds * 1e6, " µs")


@contextlib.contextmanager
def written(kind: type[Workload], scale: float) -> Iterator[Path]:
    """Yields a folder with the workload's files, which are then in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        kind.write(Path(folder), scale)
        yield Path(folder)


def consume(batches: Iterable[Outputs]) -> None:
    for batch in batches:
        for array in batch:  # in less time than `jax.block_until_ready(batch)`
            array.block_until_ready()


def _sums(data: Workload, batches: Iterable[Outputs]) -> np.ndarray:
    """Sorts the rows' checksums, since each loader has its own order."""
    sums = []
    for batch in batches:
        arrays = list(map(np.asarray, batch))
        rows = data.checksums(*arrays[: data.outputs])
        sums.append(rows[arrays[-1]] if len(arrays) > data.outputs else rows)
    return np.sort(np.concatenate(sums))
