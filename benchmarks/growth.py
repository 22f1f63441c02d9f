"""Each workload at its own size and at 10 times that, with the source's cache on and off."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path

import jax

import jaxbatch as jb
from benchmarks.loaders import CACHES, WORKLOADS, consume, written
from benchmarks.processes import in_new_process, peak_own_bytes
from benchmarks.timing import Result, Settings, Target, race


def run(settings: Settings) -> Iterator[Result]:
    for name, kind in WORKLOADS.items():
        with written(kind, settings.scale) as small, written(kind, 10 * settings.scale) as large:
            cases = {
                f"{size}{label}": (folder, cache)
                for label, cache in CACHES.items()
                for size, folder in {"1x": small, "10x": large}.items()
            }
            for label, case in cases.items():
                first, peak = in_new_process(_cold_start, name, *case)
                yield Target(f"{name}, {label}: time to the first batch", first * 1e3, " ms")
                yield Target(f"{name}, {label}: peak memory over an epoch", peak / 1e6, " MB")
            loaders = {
                label: kind.loader(folder, **cache) for label, (folder, cache) in cases.items()
            }
            for loader in loaders.values():
                consume(loader)  # fills the caches
            # A turn has as many steps at either size. Each is a new stream, or a thread would
            # read on during the other contenders' turns.
            steps = len(loaders["1x"])
            turns = {
                label: functools.partial(_turn, loader, steps) for label, loader in loaders.items()
            }
            result = race(f"Growth of {name}", "1x", turns, settings, batches=steps, same_job=False)
        yield result
        for label in CACHES:
            growth = result.ratio(f"10x{label}") / result.ratio(f"1x{label}")
            yield Target(f"{name}{label}: a batch at 10x the data", growth, "x", most=1.3)


def _turn(loader: jb.Loader, steps: int) -> None:
    consume(loader.stream(stop=loader.step + steps))


def _cold_start(name: str, folder: Path, cache: dict[str, int]) -> tuple[float, int]:
    """Times making the source and the loader and compiling, but not starting JAX."""
    jax.jit(lambda x: x + 1)(0).block_until_ready()
    began = time.perf_counter()
    batches = iter(WORKLOADS[name].loader(folder, **cache))
    consume([next(batches)])
    first = time.perf_counter() - began
    consume(batches)
    return first, peak_own_bytes()
