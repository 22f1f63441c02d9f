"""Races jaxbatch against the other loaders over whole epochs, each in a new process each round."""

import contextlib
import hashlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.peers import BY_HAND, PEERS, Epochs
from benchmarks.processes import in_new_process
from benchmarks.timing import (
    Missing,
    Race,
    Result,
    Settings,
    Target,
    Timing,
    compilations,
    time_turn,
)
from benchmarks.workloads.base import Outputs, Workload, aligned
from benchmarks.workloads.blocks import Bytes
from benchmarks.workloads.images import Images
from benchmarks.workloads.sequences import Sequences
from benchmarks.workloads.tokens import Tokens

WORKLOADS = {kind.name: kind for kind in (Bytes, Sequences, Images, Tokens)}
CACHES = {"": {}, ", cache off": {"cache_bytes": 0}}
OURS = "jaxbatch"

_PROCESSES, _TRIES, _COPIES = 5, 3, 64
_TURNS = 5  # the length of a process's one timing, in the other suites' turns
_NEAR_THE_BEST = 2


def run(settings: Settings, name: str) -> Iterator[Result]:
    kind, contenders = WORKLOADS[name], [OURS]
    for label, peer in PEERS.items():
        if absent := [module for module in peer.needs if not importlib.util.find_spec(module)]:
            yield Missing(
                f"{label} on {name}", f'No module {absent[0]}. Try pip install ".[bench]".'
            )
        elif issubclass(kind, peer.does):
            contenders.append(label)
    with written(kind, settings.scale) as folder:
        timings = _rounds(kind, folder, contenders, settings)
        rows, size, again = in_new_process(_sizes_and_next_loader, kind, folder)
    result = Race(f"The {name} workload, {rows:,} rows, batch {kind.batch}", "jaxbatch", timings)
    yield result

    best = {c: min(result.ratio(label) for label in _of(c, timings)) for c in contenders[1:]}
    yield Target(f"{name}: against the hand-written loop", best.pop(BY_HAND), "x", kind.over_hand)
    if best:
        peer = min(best, key=best.__getitem__)
        yield Target(f"{name}: against the best peer, {peer}", best[peer], "x", kind.over_libraries)
    ours = timings["jaxbatch"]
    spread = max(ours.seconds) / min(ours.seconds)
    yield Target(f"{name}: the slowest process over the fastest", spread, "x", most=1.5)
    copy = _copy_seconds(size, settings)
    rate = f"{size / 1e6:.1f} MB at {size / copy / 1e9:.1f} GB/s"
    yield Target(f"{name}: share of the copy rate ({rate})", 100 * copy / ours.median, "%")
    yield Target(f"{name}: a second loader's first batch", again * 1e3, " ms")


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


def _rounds(
    kind: type[Workload], folder: Path, contenders: list[str], settings: Settings
) -> dict[str, Timing]:
    """The first round tries every way, and checks that all give the same rows."""
    timings: dict[str, Timing] = {}
    seconds, expected = _TURNS * settings.turn_seconds, None
    for contender in contenders:
        found = in_new_process(_time_ways, kind, folder, contender, None, seconds)
        for label, (timing, rows) in found.items():
            if rows != (expected := expected or rows):
                raise RuntimeError(f"{kind.name}: {label!r} and 'jaxbatch' give different results.")
            timings[label] = timing
    kept = {
        contender: _worth_repeating(_of(contender, timings), timings) for contender in contenders
    }
    for turn in range(1, min(settings.rounds, _PROCESSES)):
        for contender in contenders[turn:] + contenders[:turn]:
            found = in_new_process(_time_ways, kind, folder, contender, kept[contender], seconds)
            for label, (timing, _) in found.items():
                timings[label].seconds += timing.seconds
                timings[label].later_compilations += timing.later_compilations
    return timings


def _worth_repeating(labels: list[str], timings: dict[str, Timing]) -> list[str]:
    """Keeps the ways near a contender's best, and its first two, in case of bad luck."""
    slowest = _NEAR_THE_BEST * min(timings[label].median for label in labels)
    return [label for at, label in enumerate(labels) if at < 2 or timings[label].median <= slowest]


def _of(contender: str, labels: Iterable[str]) -> list[str]:
    return [label for label in labels if label.partition(": ")[0] == contender]


def _time_ways(
    kind: type[Workload], folder: Path, contender: str, only: list[str] | None, seconds: float
) -> dict[str, tuple[Timing, str | None]]:
    """Times the ways in `only`. Without it, times all and gives a digest of each one's rows."""
    ways: dict[str, Epochs]
    if contender == OURS:
        loader = kind.loader(folder)
        ways, rows = {contender: lambda: loader}, len(loader.source)
    else:
        data = kind(folder)
        ways = {f"{contender}: {way}": e for way, e in PEERS[contender].ways(data).items()}
        rows = len(data)
    timings = {}
    for label in only or ways:
        with compilations() as first:
            consume(ways[label]())  # also fills caches and starts workers
        later_compilations = 0
        for _ in range(_TRIES):  # a random batch may bring a peer a new width
            with compilations() as later:
                epoch = time_turn(lambda epochs=ways[label]: consume(epochs()), seconds)
            later_compilations += int(later["count"])
            if not later["count"]:
                break
        batches = -(-rows // kind.batch)
        timings[label] = Timing(first["seconds"], [epoch / batches], later_compilations)
    # Checking comes last, since its large arrays change what the allocator does afterwards.
    return {n: (t, None if only else _digest(kind, ways[n]())) for n, t in timings.items()}


def _digest(kind: type[Workload], batches: Iterable[Outputs]) -> str:
    """Sorts the rows' checksums, since each loader has its own order."""
    sums = []
    for batch in batches:
        arrays = list(map(np.asarray, batch))
        rows = kind.checksums(*arrays[: kind.outputs])
        sums.append(rows[arrays[-1]] if len(arrays) > kind.outputs else rows)
    return hashlib.sha256(np.sort(np.concatenate(sums))).hexdigest()


def _sizes_and_next_loader(kind: type[Workload], folder: Path) -> tuple[int, int, float]:
    """Returns the rows, a batch's mean bytes, and the seconds to a later loader's first batch."""
    first, seconds = kind.loader(folder), []
    size = np.mean([sum(array.nbytes for array in batch) for batch in first], dtype=int)
    for _ in range(_PROCESSES):
        later, began = kind.loader_of(first.source), time.perf_counter()
        consume([later[0]])
        seconds.append(time.perf_counter() - began)
    return len(first.source), int(size), statistics.median(seconds)


def _copy_seconds(size: int, settings: Settings) -> float:
    """Times one core as it copies `size` bytes again and again between the same two arrays."""
    source, target = aligned((2, size), np.uint8)
    source[:] = 7

    def copies() -> None:
        for _ in range(_COPIES):
            np.copyto(target, source)

    turns = [time_turn(copies, settings.turn_seconds) for _ in range(settings.rounds)]
    return statistics.median(turns) / _COPIES
