"""Times each case on a small input, and on one 100 times as large.

A trial goes from the input to the end of a first epoch, with an empty cache folder and nothing
compiled, and then times later epochs. Imports are left out. The files are in the page cache.
"""

import contextlib
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.sweep import functions, sources
from benchmarks.sweep.sources import Case
from benchmarks.timing import Comparison, Missing, Result, Settings, time_turn

CASES = sources.CASES | functions.CASES
_MOST_ROUNDS, _SECONDS_A_SIZE = 3, 2  # no round begins after that long


def run(settings: Settings) -> Iterator[Result]:
    for name in CASES:
        try:
            yield compare(name, settings)
        except ImportError as error:
            yield Missing(f"sweep: {name}", f'{error}. Try pip install ".[bench]".')
    gc.unfreeze()


def compare(name: str, settings: Settings) -> Comparison:
    """Times one case. On tiny data there is only the small input, and its times include imports."""
    case = CASES[name]
    result = Comparison(name, case.peer, "shapes" if case.tolerance is None else "values", {})
    counts = {"small": case.count, "large": round(100 * case.count * settings.scale)}
    for size in counts if counts["large"] > case.count else ["small"]:
        with tempfile.TemporaryDirectory() as folder:
            data = case.make(Path(folder), counts[size], np.random.default_rng(0))
            rounds = [_round(name, case, data, settings, check=True)]
            if size == "small" and settings.rounds > 1:
                rounds.clear()  # that round did the imports
            began = time.perf_counter() - np.sum(rounds)
            while len(rounds) < min(settings.rounds, _MOST_ROUNDS):
                if time.perf_counter() - began > _SECONDS_A_SIZE:
                    break
                rounds.append(_round(name, case, data, settings, check=False))
        for at, epoch in enumerate(("first", "later")):
            medians = (statistics.median(own[side][at] for own in rounds) for side in (0, 1))
            result.seconds[f"{size}, {epoch} epoch"] = tuple(medians)
    return result


def _round(name: str, case: Case, data: Any, settings: Settings, *, check: bool) -> list[tuple]:
    """Returns our seconds and then the peer's, each for the first epoch and for a later one."""
    seconds, sums = [], []
    for contender in case.theirs, case.ours:  # the peer first, since it may be missing
        with _from_cold(contender, data) as epochs:
            first = time_turn(lambda: _consume(next(epochs)), 0)
            if check:  # on the same epoch of both, since a transform may combine a batch's rows
                sums.append(checksums(next(epochs), sums[0] if sums else None))
            later = time_turn(lambda: _consume(next(epochs)), settings.turn_seconds / 4)
            seconds.insert(0, (first, later))
    if check and not agree(*sums, case.tolerance):
        raise RuntimeError(f"{name}: {case.peer!r} and jaxbatch give different results.")
    return seconds


@contextlib.contextmanager
def _from_cold(contender: Callable[[Any], Iterator], data: Any) -> Iterator[Iterator[Iterable]]:
    def epochs() -> Iterator[Iterable]:  # a generator, so that opening waits for the clock
        yield from contender(data)

    gc.collect()
    gc.freeze()  # or a pass over all the peers' libraries would land in somebody's time
    jax.clear_caches()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, JAXBATCH_CACHE_DIR=cache),
        contextlib.closing(epochs()) as opened,
    ):
        yield opened


def _consume(batches: Iterable) -> None:
    for batch in batches:
        for array in jax.tree.leaves(batch):
            array.block_until_ready()


def checksums(batches: Iterable, names: Iterable | None = None) -> dict[Any, tuple]:
    """Returns for each field a row's shape, its type, and a sum for each row but filler.

    A sum weights each value by its place in the row, and padding with zeros does not change it.
    """
    found: dict[Any, tuple] = {}
    for batch in batches:
        valid = np.asarray(batch.valid) if isinstance(batch, jb.Batch) else slice(None)
        for name in names or batch:
            values = np.asarray(batch[name])
            rows = values.reshape(len(values), -1)
            sums = found[name][2] if name in found else []
            sums.extend(np.einsum("ij,j", rows, np.arange(rows.shape[1]) % 7 + 1.0)[valid].tolist())
            found[name] = values.shape[1:], values.dtype, sums
    return found


def agree(theirs: dict[Any, tuple], ours: dict[Any, tuple], tolerance: float | None) -> bool:
    """Compares each field's sums in any order, and their totals, which tie a row's fields."""
    layouts = [[(*own[name][:2], len(own[name][2])) for name in theirs] for own in (theirs, ours)]
    if tolerance is None:
        return layouts[0] == layouts[1]
    sums = [[own[name][2] for name in theirs] for own in (theirs, ours)]
    expected, found = (np.sort([*own, np.sum(own, 0)]) for own in sums)
    bounds = tolerance * np.abs(expected).max(1, keepdims=True)
    return found.shape == expected.shape and bool(np.all(np.abs(found - expected) <= bounds))
