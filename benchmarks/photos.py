"""Races `Images` against the other loaders, and times tiny pictures and opening a large folder."""

import io
import itertools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import jaxbatch as jb
from benchmarks.photo_peers import CORES, CROP, PEERS, Crops, Epochs
from benchmarks.processes import in_new_process, peak_bytes
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing, compilations
from benchmarks.workloads import photos
from benchmarks.workloads.photos import BATCH, SIZE
from jaxbatch.sources.core.protocol import Request

CACHED, UNCACHED = "jaxbatch, from memory", "jaxbatch, cache off"
_MOST_ROUNDS = 2  # a round takes about a quarter of a minute
_TRIAL_BATCHES = 6 * CORES  # which each of the worker counts divides
_TINY_COUNT, _TINY_SIDE = 2**15, 16
_FOLDERS, _FILES_IN_FOLDER = 100, 1300  # a tenth of ImageNet


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder, "photos"), settings.scale)
        yield from measure(Path(folder, "photos"), settings)
        yield from tiny_pictures(Path(folder, "photos"), Path(folder, "tiny"), settings)
        yield from opening(Path(folder, "many"), settings)


def measure(folder: Path, settings: Settings) -> Iterator[Result]:
    def new_loader(**options: int) -> jb.Loader:
        return jb.Loader(jb.Images(folder, SIZE, crop="random", **options), BATCH)

    source = jb.Images(folder, SIZE, crop="random", cache_bytes=0)
    data, peers = crops_of(source), {}
    tried = []  # kept to the end, since PyTorch's workers abort if stopped while they read ahead
    for peer, ways in PEERS.items():
        try:
            tried.append(dict(ways(data)))
            way, epochs = min(tried[-1].items(), key=lambda way: _trial(source, *way))
            peers[f"{peer}, {way}"] = lambda epochs=epochs: map(jax.device_put, epochs())
        except ImportError as error:
            yield Missing(f"{peer} on photos", f'{error}. Try pip install ".[bench]".')
    cached, uncached = new_loader(), new_loader(cache_bytes=0)
    seconds_of(cached)
    contenders = {CACHED: lambda: cached, UNCACHED: lambda: uncached, **peers}
    timings = epochs_in_turns(contenders, len(cached), settings, _MOST_ROUNDS)
    result = Race(f"The photos workload, {len(data):,} rows, batch {BATCH}", UNCACHED, timings)
    yield result
    if peers:
        best = min(timings[name].median for name in peers)
        for name, least in {CACHED: 4, UNCACHED: 1.3}.items():
            title = f"photos: {name.removeprefix('jaxbatch, ')}, against the best peer"
            yield Target(title, best / timings[name].median, "x", least=least)


def epochs_in_turns(
    contenders: dict[str, Epochs], batches: int, settings: Settings, most_rounds: int
) -> dict[str, Timing]:
    """Times an epoch of each contender in each round."""
    names, timings = list(contenders), {name: Timing(0) for name in contenders}
    for turn in range(min(settings.rounds, most_rounds)):
        for name in names[turn:] + names[:turn]:
            with compilations() as seen:
                timings[name].seconds.append(seconds_of(contenders[name]()) / batches)
            timings[name].later_compilations += int(seen["count"])
            time.sleep(settings.turn_seconds * (4 if "processes" in name else 1))  # for read-ahead
    return timings


def tiny_pictures(originals: Path, folder: Path, settings: Settings) -> Iterator[Result]:
    """Times pictures so small that nearly all of their time is Python's."""
    (folder / "class").mkdir(parents=True)
    files = []
    for path in sorted(originals.glob("*/*"))[::8]:
        with Image.open(path) as image:
            image.resize((_TINY_SIDE, _TINY_SIDE)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    for number in range(max(round(_TINY_COUNT * settings.scale), BATCH)):
        (folder / "class" / f"{number}.jpg").write_bytes(files[number % len(files)])
    source = jb.Images(folder, _TINY_SIDE, crop="random", cache_bytes=0)
    loaders = {f"workers={n}": jb.Loader(source, BATCH, workers=n) for n in (1, CORES, 2 * CORES)}
    timings = {name: Timing(0) for name in loaders}
    for turn in range(1 + settings.rounds):
        for name, loader in loaders.items():
            seconds = seconds_of(loader) / len(loader)
            if turn:  # the first compiles
                timings[name].seconds.append(seconds)
    result = Race(f"JPEG files of {_TINY_SIDE} pixels, batch {BATCH}", "workers=1", timings)
    yield result
    yield Target("tiny pictures: each", timings["workers=1"].median / BATCH * 1e6, " µs", most=30)
    slowest = max(map(result.ratio, timings))
    yield Target("tiny pictures: time with more workers, against one", slowest, "x", most=1.05)


def opening(folder: Path, settings: Settings) -> Iterator[Result]:
    """Opens empty files that are named as ImageNet's, and scales the costs to its 1.3 million."""
    folders = max(round(_FOLDERS * settings.scale), 2)
    for name in (f"n{number:08}" for number in range(folders)):
        (folder / name).mkdir(parents=True)
        for number in range(_FILES_IN_FOLDER):
            (folder / name / f"{name}_{number * 17}.JPEG").touch()
    (seconds, size), factor = in_new_process(_open, folder), 1000 / folders
    began = time.perf_counter()
    for inner in list(os.scandir(folder)):
        for entry in list(os.scandir(inner)):
            entry.stat()
    bare = time.perf_counter() - began
    yield Target("opening: time, for 1.3 million pictures", seconds * factor, " s", most=8)
    yield Target("opening: time, against a bare walk with stat", seconds / bare, "x")
    yield Target("opening: added peak memory, for as many", size * factor / 1e6, " MB", most=500)


def _open(folder: Path) -> tuple[float, int]:
    jb.Images(next(folder.glob("*/*")), SIZE, label=None)  # does the imports
    before, began = peak_bytes(), time.perf_counter()
    jb.Images(folder, SIZE).fingerprint()
    return time.perf_counter() - began, peak_bytes() - before


def crops_of(source: jb.Images) -> Crops:
    """Gives the peers the boxes that `source.read` uses, so that their pixels can be compared."""
    request = Request.of(np.arange(len(source)))
    paths, boxes = [source.source.locate(row) for row in range(len(source))], []
    for row, path in enumerate(paths):
        with Image.open(path) as image:
            boxes.append(CROP.random_box(image.height, image.width, request.generator(row, 0)))
    labels = source.fetch(Request.of(request.rows, ["label"]))["label"]
    return Crops(paths, labels, np.array(boxes))


def _trial(source: jb.Images, name: str, epochs: Epochs) -> float:
    """Checks one way to set up a peer, which also starts its workers, and times some batches."""
    batches = iter(epochs())
    pixels, labels, rows = next(batches)
    seconds_of(itertools.islice(batches, CORES - 1))
    seconds = seconds_of(itertools.islice(batches, _TRIAL_BATCHES))
    expected = source.read(rows[:16])
    off = np.abs(pixels[:16].astype(int) - expected["image"]).mean()
    if off > 2 or not np.array_equal(labels[:16], expected["label"]):
        raise RuntimeError(f"photos: {name!r} and jaxbatch give different results.")
    return seconds


def seconds_of(batches: Iterable) -> float:
    began = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
    return time.perf_counter() - began
