"""The flat workload: a token file to inputs and labels on the device, against a memory map."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.loaders import consume
from benchmarks.timing import Result, Settings, Target, race
from benchmarks.workloads.base import Outputs

BATCH, LENGTH = 32, 1_024
BATCHES_A_CALL = 200
LOOP, LOOP_MAPPED_ONCE = "Memory map, as in nanoGPT", "Memory map, opened once"


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _race(Path(folder, "train.bin"), settings)
    with tempfile.TemporaryDirectory() as folder:
        yield _opening(Path(folder), round(10_000 * settings.scale))


def write(path: Path, scale: float) -> int:
    """Returns the count of tokens. They leave no tail, which the loop would lack."""
    count = round(200e6 * scale) // LENGTH * LENGTH + 1
    np.random.default_rng(0).integers(50_257, size=count, dtype=np.uint16).tofile(path)
    return count


def _race(path: Path, settings: Settings) -> Iterator[Result]:
    count, rng = write(path, settings.scale), np.random.default_rng(0)
    source, mapped = jb.TokenFile(path, LENGTH, dtype="uint16"), np.memmap(path, np.uint16, "r")
    loader = jb.Loader(source, BATCH, transform=inputs_and_labels)
    loops = {
        LOOP: lambda starts: from_map(np.memmap(path, np.uint16, "r"), starts),
        LOOP_MAPPED_ONCE: lambda starts: from_map(mapped, starts),
    }
    streams = {"jaxbatch": loader.stream(0)}
    for name, loop in loops.items():
        streams[name] = map(
            loop, (rng.integers(count - LENGTH, size=BATCH) for _ in itertools.count())
        )
    # Given the places of jaxbatch's first batch, the loops must give that batch.
    first = np.asarray(jb.Loader(source, BATCH)[0].index, np.int64) * LENGTH
    outputs = {name: lambda loop=loop: loop(first) for name, loop in loops.items()}
    outputs["jaxbatch"] = lambda: loader[0]
    with loader:
        result = race(
            f"The flat workload, {count:,} tokens, batch {BATCH} x {LENGTH:,}",
            "jaxbatch",
            {
                n: lambda s=s: consume(itertools.islice(s, BATCHES_A_CALL))
                for n, s in streams.items()
            },
            settings,
            outputs=outputs,
            batches=BATCHES_A_CALL,
        )
    yield result
    yield Target("flat: against the memory-map loop", result.ratio(LOOP), "x", least=6)
    yield Target("flat: against that loop with one map", result.ratio(LOOP_MAPPED_ONCE), "x")
    yield Target(
        "flat: a whole first epoch, from opening the file", _first_epoch(path, loops[LOOP]), "x"
    )


def _first_epoch(path: Path, loop: Callable[[np.ndarray], Outputs]) -> float:
    """Counts what the race leaves out, which is filling the cache and compiling."""
    began = time.perf_counter()
    source = jb.TokenFile(path, LENGTH, dtype="uint16")
    with jb.Loader(source, BATCH, transform=inputs_and_labels) as loader:
        consume(loader)
    middle = time.perf_counter()
    starts = np.random.default_rng(0).integers(
        len(source) * LENGTH - LENGTH, size=(len(loader), BATCH)
    )
    consume(map(loop, starts))
    return (time.perf_counter() - middle) / (middle - began)


def inputs_and_labels(batch: jb.Batch) -> Outputs:
    inputs = jb.lm_inputs(batch)
    return inputs["input_ids"], inputs["labels"]


def from_map(tokens: np.ndarray, starts: np.ndarray) -> Outputs:
    """Widens to `int32`, which JAX takes as it is, rather than to PyTorch's `int64`."""
    inputs = np.stack([tokens[at : at + LENGTH].astype(np.int32) for at in starts])
    labels = np.stack([tokens[at + 1 : at + 1 + LENGTH].astype(np.int32) for at in starts])
    return jax.device_put((inputs, labels))


def _opening(folder: Path, files: int) -> Target:
    for number in range(files):
        with open(folder / f"{number}.bin", "wb") as file:
            file.truncate(2 * 10**8)  # a hole, which takes no disk
    began = time.perf_counter()
    source = jb.TokenFile(folder, LENGTH, dtype="uint16")
    name = f"Opening {files:,} token files of {source.token_counts.sum():,} tokens"
    return Target(name, time.perf_counter() - began, " s")
