"""Races `Audio` against PyTorch with soundfile, over whole epochs of FLAC clips."""

import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing, compilations
from benchmarks.workloads import speech

Epoch = Callable[[], Iterable]

FIRST, LATER = "jaxbatch, first epoch", "jaxbatch, later epochs"
_FIELDS = ("audio", "length", "label")
_MOST_ROUNDS, _CHECKED_BATCHES = 3, 4


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        speech.write(Path(folder), settings.scale)
        yield from measure(Path(folder), settings)


def measure(folder: Path, settings: Settings) -> Iterator[Result]:
    def new_loader() -> jb.Loader:
        source = jb.Audio(folder, speech.RATE)
        return jb.Loader(source, jb.Budget(speech.BUDGET, multiple_of=1))

    cached = new_loader()
    # PyTorch is given the very batches that jaxbatch plans, at no cost.
    plan = [(batch.index.tolist(), batch["audio"].shape[1]) for batch in cached]
    contenders: dict[str, Epoch] = {
        FIRST: new_loader,  # which lists the folder, reads the headers and plans
        LATER: lambda: cached,
    }
    try:
        peer, epoch = _best_pytorch(folder, plan, cached)
    except ImportError as error:
        peer = None
        yield Missing("PyTorch on speech", f'{error}. Try pip install ".[bench]".')
    else:
        contenders[f"{peer}, first epoch"] = lambda: speech.index(folder) and epoch()
        contenders[f"{peer}, later epochs"] = epoch
    names, timings = list(contenders), {name: Timing(0) for name in contenders}
    for turn in range(min(settings.rounds, _MOST_ROUNDS)):
        for name in names[turn:] + names[:turn]:
            with compilations() as seen:
                timings[name].seconds.append(_seconds(contenders[name]) / len(plan))
            timings[name].later_compilations += int(seen["count"])
    clips = sum(row >= 0 for rows, _ in plan for row in rows)
    yield Race(f"The speech workload, {clips:,} clips, batches of 60 s", FIRST, timings)
    for name in (FIRST, LATER) if peer else ():
        theirs = timings[f"{peer}, {'first epoch' if name == FIRST else 'later epochs'}"]
        title = f"speech: {name.removeprefix('jaxbatch, ')}, against PyTorch"
        yield Target(title, theirs.median / timings[name].median, "x", least=1.5)


def _best_pytorch(folder: Path, plan: list, ours: jb.Loader) -> tuple[str, Epoch]:
    """Checks each worker count, which also starts its workers, and times an epoch of it."""
    from torch.utils.data import DataLoader

    clips, cores = speech.PaddedClips(list(speech.index(folder))), os.cpu_count() or 1
    trials = {}
    for workers in sorted({0, cores, cores + 1, 2 * cores}):
        spawned = {"persistent_workers": True, "multiprocessing_context": "spawn"}
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            loader = DataLoader(
                clips, None, sampler=plan, num_workers=workers, **spawned if workers else {}
            )

            def epoch(loader: Iterable = loader) -> Iterator:
                return (jax.device_put([tensor.numpy() for tensor in batch]) for batch in loader)

            for step, batch in enumerate(itertools.islice(epoch(), _CHECKED_BATCHES)):
                if not all(map(np.array_equal, batch, (ours[step][name] for name in _FIELDS))):
                    raise RuntimeError("speech: PyTorch and jaxbatch give different results.")
        trials[f"PyTorch, {workers} workers", epoch] = _seconds(epoch)
    return min(trials, key=trials.__getitem__)


def _seconds(epoch: Epoch) -> float:
    began = time.perf_counter()
    for batch in epoch():
        jax.block_until_ready(batch)
    return time.perf_counter() - began
