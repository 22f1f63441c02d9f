"""What a real run sees: data of ten times the cache, in a new process with an empty cache folder.

jaxbatch gets a sharding, so that its batches go the way that they go to an accelerator.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.headline_jobs import JOBS, Job, ours
from benchmarks.loaders import consume
from benchmarks.processes import in_new_process
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing, time_turn
from tests.devices import sharding_for

OURS = "jaxbatch"
EPOCHS = ("first epoch", "later epochs")
_MOST_ROUNDS, _TURNS = 3, 5
_SAMPLES_A_SECOND, _SAMPLED_SECONDS = 200, 4


class Trial(NamedTuple):
    """One process's seconds for each of `EPOCHS`, and a digest and a count of an epoch's rows."""

    seconds: tuple[float, float]
    digest: str
    rows: int


def run(settings: Settings, name: str) -> Iterator[Result]:
    job = JOBS[name]
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "data")).mkdir()
        job.write(folder, settings.scale)
        trials: dict[str, list[Trial]] = {}
        for way in (OURS, *job.peers):
            try:
                trials[way] = [in_new_process(_trial, name, way, folder, settings)]
            except ImportError as error:
                yield Missing(f"{way} on {name}", f'{error}. Try pip install ".[bench]".')
        # Only the peers' fastest way for each kind of epoch is timed again.
        peers = [way for way in trials if way != OURS]
        best = {min(peers, key=lambda w: trials[w][0].seconds[at]) for at in (0, 1) if peers}
        for _ in range(1, min(settings.rounds, _MOST_ROUNDS)):
            for way in (*sorted(best), OURS):
                trials[way].append(in_new_process(_trial, name, way, folder, settings))
        yield from _results(name, trials)
        yield from in_new_process(_costs, name, folder, trials[OURS][0].rows, settings)


def _results(name: str, trials: dict[str, list[Trial]]) -> Iterator[Result]:
    _, digest, rows = trials[OURS][0]
    for way, own in trials.items():
        if any(trial.digest != digest for trial in own):
            raise RuntimeError(f"{name}: {way!r} and jaxbatch give different results.")
    for at, (epochs, least) in enumerate(zip(EPOCHS, JOBS[name].least, strict=True)):
        timings = {way: Timing(0, [t.seconds[at] for t in own]) for way, own in trials.items()}
        yield (race := Race(f"Past the cache: {name}, {epochs} of {rows:,} rows", OURS, timings))
        if peer := min(trials.keys() - {OURS}, key=race.ratio, default=None):
            yield Target(f"{name}, {epochs}: against {peer}", race.ratio(peer), "x", least)


def _trial(name: str, way: str, folder: Path, settings: Settings) -> Trial:
    with _prepared(name, way, folder) as epochs:
        began = time.perf_counter()
        consume(next(epochs))
        first = time.perf_counter() - began
        later = time_turn(lambda: consume(next(epochs)), _TURNS * settings.turn_seconds)
        sums = np.sort(np.concatenate([_checksums(JOBS[name], batch) for batch in next(epochs)]))
    return Trial((first, later), hashlib.sha256(sums).hexdigest(), len(sums))


def _checksums(job: Job, batch: Iterable[jax.Array]) -> np.ndarray:
    """A last array of one flag for each row marks those that are not filler."""
    *arrays, last = map(np.asarray, batch)
    if last.dtype == bool and last.ndim == 1:
        return job.checksums(*arrays)[last].astype(np.int64)
    return job.checksums(*arrays, last).astype(np.int64)


@contextlib.contextmanager
def _prepared(name: str, way: str, folder: Path) -> Iterator[Iterator[Iterable]]:
    """Yields endless epochs. Libraries are imported and JAX has started, but no file is open."""
    job = JOBS[name]
    jax.block_until_ready(jb.Loader({"x": [1]}, 1, sharding=sharding_for(1))[0])
    np.empty(2**25 - 2**17, np.uint8)  # which spares results page faults, as a loader does
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXBATCH_CACHE_DIR"] = scratch
        epochs = (ours if way == OURS else job.peers[way])(job, folder, Path(scratch))
        with contextlib.closing(epochs):
            next(epochs)
            yield epochs


def _costs(name: str, folder: Path, rows: int, settings: Settings) -> list[Result]:
    """Returns a row's CPU time in later epochs, and the part of it for which the GIL is held."""
    with _prepared(name, OURS, folder) as epochs:
        consume(next(epochs))
        cpu, began = time.process_time(), time.perf_counter()
        epoch = time_turn(lambda: consume(next(epochs)), _TURNS * settings.turn_seconds)
        cores = (time.process_time() - cpu) / (time.perf_counter() - began)
        costs: list[Result] = [Target(f"{name}: CPU time a row", cores * epoch / rows * 1e6, " µs")]
        title = f"{name}: the part of it that holds the GIL"
        try:
            seconds = _gil_seconds(epochs, max(round(_SAMPLED_SECONDS * settings.scale), 1))
        except OSError as error:
            return [*costs, Missing(title, str(error))]
    return [*costs, Target(title, seconds / rows * 1e6, " µs")]


def _gil_seconds(epochs: Iterator[Iterable], seconds: int) -> float:
    """Returns for how long an epoch holds the GIL, from py-spy's samples of this process."""
    if not (program := shutil.which("py-spy", path=Path(sys.executable).parent)):
        raise OSError('No py-spy. Try pip install ".[bench]".')
    with tempfile.NamedTemporaryFile("r") as stacks:
        command = [program, "record", "--gil", "--nonblocking", "-f", "raw", "-o", stacks.name]
        command += ["-r", str(_SAMPLES_A_SECOND), "-d", str(seconds), "-p", str(os.getpid())]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
            count, began = 0, time.perf_counter()
            while sampler.poll() is None:
                consume(next(epochs))
                count += 1
            epoch = (time.perf_counter() - began) / max(count, 1)
        if sampler.returncode:
            raise OSError("py-spy failed. It needs leave to trace its parent.")
        held = sum(int(line.split()[-1]) for line in stacks)
    return epoch * held / (_SAMPLES_A_SECOND * seconds)
