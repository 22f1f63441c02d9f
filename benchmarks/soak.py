"""A long run with many abandoned loops, over which memory, threads and open files stay flat."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.loaders import CACHES, WORKLOADS, consume, written
from benchmarks.processes import in_new_process, status_bytes
from benchmarks.timing import Missing, Result, Settings, Target

BATCHES, ABANDONED, PARTS = 100_000, 1000, 10


def run(settings: Settings) -> Iterator[Result]:
    if sys.platform != "linux":
        yield Missing("The soak run", "It reads Linux's /proc.")
        return
    with ExitStack() as stack:
        folders = {
            name: stack.enter_context(written(kind, settings.scale / 4))
            for name, kind in WORKLOADS.items()
        }
        batches, abandoned, samples = in_new_process(_soak, folders, settings.scale)
    # The allocator's state moves memory both ways from one part to the next, hence the medians.
    memory = np.median(samples[-3:, 0]) / np.median(samples[:3, 0])
    job = f"{batches:,} batches and {abandoned:,} abandoned loops"
    yield Target(f"Memory at the end of {job}, over that at the start", memory, "x", most=1.1)
    for column, what in ((1, "Threads"), (2, "Open files")):
        yield Target(f"{what} gained", float(samples[-1, column] - samples[0, column]), "", most=0)


def _soak(folders: dict[str, Path], scale: float) -> tuple[int, int, np.ndarray]:
    """Returns the work done, and the memory, threads and open files after each part of it."""
    loaders = [WORKLOADS[n].loader(f, **c) for n, f in folders.items() for c in CACHES.values()]
    steps, loops = (-int(-total * scale // PARTS // len(loaders)) for total in (BATCHES, ABANDONED))
    samples = []
    for loader in loaders:
        consume(loader)  # compiles, and fills the caches
    for _ in range(PARTS):
        for loader in loaders:
            consume(loader.stream(stop=loader.step + steps))
            for _ in range(loops):
                next(iter(loader))
        counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
        samples.append([status_bytes("VmRSS"), *counts])
    return steps * PARTS * len(loaders), loops * PARTS * len(loaders), np.array(samples)
