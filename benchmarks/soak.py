"""A long run with many abandoned loops, over which memory, threads and open files stay flat."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.loaders import CACHES, WORKLOADS, consume, written
from benchmarks.processes import in_new_process, status_bytes
from benchmarks.timing import Missing, Result, Settings, Target
from jaxbatch.storage import buffers

BATCHES, ABANDONED, PARTS = 100_000, 1000, 10


def run(settings: Settings) -> Iterator[Result]:
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        yield Missing("The soak run", "It needs Linux and glibc 2.33.")
        return
    with ExitStack() as stack:
        folders = {
            name: stack.enter_context(written(kind, settings.scale / 4))
            for name, kind in WORKLOADS.items()
        }
        batches, abandoned, samples = in_new_process(_soak, folders, settings.scale)
    job = f"{batches:,} batches and {abandoned:,} abandoned loops"
    # The allocator's state moves memory both ways from one part to the next, hence the medians.
    start, end = np.median(samples[:3], axis=0) / 1e6, np.median(samples[-3:], axis=0) / 1e6
    for column, what in ((0, "Resident memory"), (3, "Memory in use")):
        name = f"{what} over {job} ({start[column]:.0f} to {end[column]:.0f} MB)"
        yield Target(name, end[column] / start[column], "x", most=1.1)
    for column, what in ((1, "Threads"), (2, "Open files")):
        yield Target(f"{what} gained", float(samples[-1, column] - samples[0, column]), "", most=0)


def _soak(folders: dict[str, Path], scale: float) -> tuple[int, int, np.ndarray]:
    """Returns the work done, and resident bytes, threads, files and used bytes after each part."""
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
        samples.append([status_bytes("VmRSS"), *counts, _in_use()])
    return steps * PARTS * len(loaders), loops * PARTS * len(loaders), np.array(samples)


def _in_use() -> int:
    """Returns what glibc has handed out and not got back, less the loader's spare buffers."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts, mapped, allocated = mallinfo().counts, 4, 7
    return counts[mapped] + counts[allocated] - sum(block.nbytes for block in buffers._spare)
