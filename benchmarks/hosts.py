"""An epoch inside `lax.scan`, and one host's share of the work among many."""

import itertools
import time
import tracemalloc
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.peers import cyreal_loader, cyreal_valid
from benchmarks.timing import Contender, Missing, Result, Settings, Target, race
from jaxbatch.loader.loader import pipeline_of

BATCH = 128


def run(settings: Settings) -> Iterator[Result]:
    rng, rows = np.random.default_rng(0), round(60_000 * settings.scale)
    images = rng.integers(256, size=(rows, 28, 28), dtype=np.uint8)
    data = {"image": images, "label": rng.integers(10, size=rows, dtype=np.int32)}
    contenders = {"jaxbatch": _scanned(data)}
    try:
        contenders |= _cyreal(jax.device_put(data))
    except ImportError as error:
        yield Missing("Cyreal in a scan", f'{error}. Try pip install ".[bench]".')
    title = f"An epoch of {rows:,} x 28 x 28 on the device, batch {BATCH}"
    yield (result := race(title, "jaxbatch", contenders, settings, batches=-(-rows // BATCH)))
    if ratios := [result.ratio(name) for name in contenders if name != "jaxbatch"]:
        yield Target("A scanned epoch against Cyreal's faster mode", min(ratios), "x", least=2)

    for hosts in (1, 4, 64):
        share = _one_host(round(10**6 * settings.scale), hosts, 256)
        yield Target(f"Rows read by 1 host of {hosts}, times {hosts}", share * hosts, " of all")
    rows, began = round(10**9 * settings.scale), time.perf_counter()
    share = _one_host(rows, 1024, 1024 * 32)
    seconds = time.perf_counter() - began
    yield Target("Rows read by 1 host of 1,024, times 1,024", share * 1024, " of all")
    yield Target(f"That host's planning of an epoch of {rows:,} rows", seconds, " s")
    tracemalloc.start()
    _one_host(rows, 1024, 1024 * 32)
    yield Target("The most memory that it takes", tracemalloc.get_traced_memory()[1] / 1e6, " MB")
    tracemalloc.stop()


def _update(totals: jax.Array, batch, valid: jax.Array) -> jax.Array:
    """Reads every pixel, and gives totals that no order of the rows changes."""
    weights = (batch["label"] + 1) * valid
    return totals + (batch["image"].astype(jnp.int32) * weights[:, None, None]).sum(axis=0)


def _scanned(data: dict[str, np.ndarray]) -> Contender:
    resident, epochs = jb.Loader(data, BATCH).resident(), itertools.count()

    @jax.jit
    def epoch(resident, number):
        def body(totals, step):
            batch = resident[step]
            return _update(totals, batch, batch.valid), None

        steps = number * len(resident) + jnp.arange(len(resident))
        return jax.lax.scan(body, jnp.zeros((28, 28), jnp.int32), steps)[0]

    return lambda: epoch(resident, next(epochs))


def _cyreal(data: dict[str, jax.Array]) -> dict[str, Contender]:
    """Its data is an argument, as jaxbatch's is, and its state is donated."""
    steps, seeds = cyreal_loader(data, BATCH).steps_per_epoch, itertools.count()

    @jax.jit
    def start(data, seed):
        state = cyreal_loader(data, BATCH).init_state(jax.random.key(seed))
        return state, (jnp.zeros((28, 28), jnp.int32), jnp.int32(0))

    def body(carry, batch, _):
        valid = cyreal_valid(carry[1], BATCH, len(data["label"]))
        return (_update(carry[0], batch, valid), carry[1] + 1), None

    @jax.jit
    def scanned(data, seed):
        return cyreal_loader(data, BATCH).scan_epoch(*start(data, seed), body)[1][0]

    @jax.jit(donate_argnums=(1, 2))
    def step(data, state, carry):
        batch, state, valid = cyreal_loader(data, BATCH).next(state)
        return state, body(carry, batch, valid)[0]

    def stepped():
        state, carry = start(data, next(seeds))
        for _ in range(steps):
            state, carry = step(data, state, carry)
        return carry[0]

    as_documented = jax.jit(cyreal_loader(data, BATCH).next)  # with the data as a constant
    update = jax.jit(lambda carry, batch: body(carry, batch, None)[0])

    def documented():
        state, carry = start(data, next(seeds))
        for _ in range(steps):
            batch, state, _ = as_documented(state)
            carry = update(carry, batch)
        return carry[0]

    return {
        "Cyreal, next as documented": documented,
        "Cyreal, scan_epoch": lambda: scanned(data, next(seeds)),
        "Cyreal, jitted next": stepped,
    }


class _Numbers:
    thread_safe = True

    def __init__(self, rows: int) -> None:
        self.rows, self.rows_read = rows, 0

    def __len__(self) -> int:
        return self.rows

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        self.rows_read += len(rows)
        return {"x": rows}


def _one_host(rows: int, hosts: int, batch_size: int) -> float:
    """Runs the last host's reader for an epoch, with the slots that its devices would hold."""
    loader = jb.Loader(source := _Numbers(rows), batch_size)
    held = {batch_size: np.arange(batch_size).reshape(hosts, -1)[-1]}
    pipeline = pipeline_of(loader)
    plans, source.rows_read = pipeline.timeline.plans(0, len(loader), held.get), 0
    for _ in pipeline.prefetcher.reads(plans):
        pass
    return source.rows_read / rows
