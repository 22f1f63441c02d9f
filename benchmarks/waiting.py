"""How long a loop stands still for data when its step takes 5 ms and uses every core."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp

from benchmarks.loaders import CACHES, WORKLOADS, consume, written
from benchmarks.timing import Result, Settings, Target

STEP_SECONDS = 0.005


def run(settings: Settings) -> Iterator[Result]:
    step, steps = _step(), max(round(160 * settings.scale), 2)
    for name, kind in WORKLOADS.items():
        with written(kind, settings.scale) as folder:
            for label, cache in CACHES.items():
                loader = kind.loader(folder, **cache)
                consume(loader)
                ready, shares, slowdowns = loader[0], [], []
                for _ in range(min(settings.rounds, 5)):
                    before = loader.stats
                    seconds = _train(step, loader.stream(stop=loader.step + steps))
                    shares.append((loader.stats - before).waiting / seconds)
                    slowdowns.append(seconds / _train(step, itertools.repeat(ready, steps)))
                share, slowdown = statistics.median(shares), statistics.median(slowdowns)
                yield Target(f"{name}{label}: time waiting for data", 100 * share, "%", most=5)
                yield Target(f"{name}{label}: the loop over one with no loader", slowdown, "x")


def _step() -> Callable[[], jax.Array]:
    """Returns the fewest matrix products that take `STEP_SECONDS`."""
    weights = jnp.eye(256)
    multiply = jax.jit(lambda w, count: jax.lax.fori_loop(0, count, lambda _, x: x @ w, w))
    count = 1
    while min(_train(lambda: multiply(weights, count), [()]) for _ in range(5)) < STEP_SECONDS:  # noqa: B023
        count += 1
    return lambda: multiply(weights, count)


def _train(step: Callable[[], jax.Array], batches: Iterable) -> float:
    began = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
        step().block_until_ready()
    return time.perf_counter() - began
