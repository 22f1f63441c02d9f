"""Writing shards, against collecting Python lists, and where `prepare` spends its time."""

import contextlib
import importlib.metadata
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

import jaxbatch as jb
from benchmarks.processes import in_new_process, peak_bytes
from benchmarks.synthetic_corpus import write_corpus, write_tokenizer
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing, race
from jaxbatch.corpus import instances, masked_job
from jaxbatch.formats.text import tokenizer
from jaxbatch.formats.tokens.shard_format import DATASETS

Row = tuple[np.ndarray, int, np.ndarray, np.ndarray]

# Where each part of `prepare` is timed. Building includes the tokenizer, which is taken off.
PARTS = {
    "tokenizer": (tokenizer.Tokenizer, "encode_unchecked"),
    "parsing": (masked_job, "parse"),
    "building and masking": (instances.InstanceBuilder, "build"),
    "writing": (masked_job.EpochFile, "add"),
}


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        yield from _writing(Path(name), settings)
        yield from _preparing(Path(name), settings)


def _writing(folder: Path, settings: Settings) -> Iterator[Result]:
    count = round(100_000 * settings.scale)
    rows, path = list(_rows(count)), folder / "shard.h5"
    writers = {"ShardWriter": _with_writer, "Python lists": _with_lists}
    calls = {name: lambda w=write: w(path, rows) for name, write in writers.items()}
    outputs = {name: lambda c=call: (c(), _read(path))[1] for name, call in calls.items()}
    title = f"Writing an instance, of {count:,}"
    yield (result := race(title, "ShardWriter", calls, settings, outputs=outputs, batches=count))
    yield Target("Writing against Python lists", result.ratio("Python lists"), "x", least=2)
    yield _flat("writing", *in_new_process(_writing_peaks, path, count))


def _preparing(folder: Path, settings: Settings) -> Iterator[Result]:
    try:
        version = importlib.metadata.version("tokenizers")
    except importlib.metadata.PackageNotFoundError:
        yield Missing("prepare", "the tokenizers package is not installed")
        return
    count = round(2_000 * settings.scale)
    write_tokenizer(folder / "tokenizer.json")
    for form in ("tables", "text"):
        write_corpus(folder / form, form, count)
    write_corpus(folder / "more text", "text", 10 * count)
    peaks, parts = in_new_process(_prepare_figures, folder, settings.rounds)
    for form, rounds in parts.items():
        timings = {part: Timing(0, [r[part] / count for r in rounds]) for part in rounds[0]}
        title = f"prepare on {form}, with tokenizers {version}"
        yield Race(f"{title}, for a record", "all", timings)
        share = statistics.median(100 * r["tokenizer"] / r["all"] for r in rounds)
        yield Target(f"Time in the tokenizer, {title}", share, "%", least=50)
    yield _flat("prepare", *peaks)


def _flat(job: str, small: int, large: int) -> Target:
    name = f"Peak memory of {job} at 10x the data ({small / 1e6:.0f} to {large / 1e6:.0f} MB)"
    return Target(name, large / small, "x", most=1.05)


def _rows(count: int) -> Iterator[Row]:
    """The tokens workload."""
    rng = np.random.default_rng(0)
    for length in np.clip(rng.lognormal(4.7, 0.6, count), 16, 512).astype(int).tolist():
        tokens = rng.integers(30_522, size=length)
        positions = np.sort(rng.permutation(length)[: round(0.15 * length)])
        yield tokens, length // 2, positions, tokens[positions]


def _with_writer(path: Path, rows: Iterable[Row]) -> None:
    with jb.ShardWriter(path) as writer:
        for tokens, first, positions, labels in rows:
            writer.add(
                tokens,
                segment_a_length=first,
                masked_lm_positions=positions,
                masked_lm_label_ids=labels,
            )


def _with_lists(path: Path, rows: Iterable[Row]) -> None:
    """With `tolist`, which is faster than extending by an array, and with no checks and no sync."""
    lists = sequences, ranges, firsts, places, ids, mask_ranges = [], [], [], [], [], []
    for tokens, first, positions, labels in rows:
        ranges.append((len(sequences), len(sequences) + len(tokens)))
        mask_ranges.append((len(places), len(places) + len(positions)))
        sequences += tokens.tolist()
        firsts.append(first)
        places += positions.tolist()
        ids += labels.tolist()
    with h5py.File(path, "w") as file:
        for name, values in zip(DATASETS, lists, strict=True):
            file[name] = np.array(values, np.uint64 if name.endswith("offsets") else np.uint16)


def _read(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return np.concatenate([file[name][()].ravel() for name in DATASETS])


def _writing_peaks(path: Path, count: int) -> list[int]:
    rows, peaks = list(_rows(1_000)), []
    for size in (count, 10 * count):
        _with_writer(path, itertools.islice(itertools.cycle(rows), size))
        peaks.append(peak_bytes())
    return peaks


def _prepare_figures(folder: Path, rounds: int) -> tuple[list[int], dict[str, list[Counter]]]:
    tokenizer.use_one_thread()
    peaks = []
    for name in ("text", "more text"):
        _time_parts(folder, name)
        peaks.append(peak_bytes())
    return peaks, {f: [_time_parts(folder, f) for _ in range(rounds)] for f in ("tables", "text")}


def _time_parts(folder: Path, corpus: str) -> Counter:
    seconds: Counter = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **options)
            seconds[part] += time.perf_counter() - began
            return result

        return call

    with contextlib.ExitStack() as stack:
        for part, (owner, name) in PARTS.items():
            stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        timed("all", jb.prepare)(folder / corpus, out, tokenizer=folder, progress=False)
    seconds["building and masking"] -= seconds["tokenizer"]
    seconds["the rest"] = seconds["all"] - sum(seconds[part] for part in PARTS)
    return seconds
