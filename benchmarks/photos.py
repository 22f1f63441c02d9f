"""Races `Images` against the other loaders, over whole epochs of random crops from JPEG files."""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import jaxbatch as jb
from benchmarks.photo_peers import CORES, CROP, PEERS, Crops, Epochs
from benchmarks.timing import Missing, Race, Result, Settings, Target, Timing, compilations
from benchmarks.workloads import photos
from benchmarks.workloads.photos import BATCH, SIZE
from jaxbatch.sources.core.protocol import Request

FIRST, LATER, UNCACHED = "jaxbatch, first epoch", "jaxbatch, later epochs", "jaxbatch, cache off"
_MOST_ROUNDS = 2  # a round takes about a quarter of a minute
_TRIAL_BATCHES = 6 * CORES  # which each of the worker counts divides


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder), settings.scale)
        yield from measure(Path(folder), settings)


def measure(folder: Path, settings: Settings) -> Iterator[Result]:
    def new_loader(**options: int) -> jb.Loader:
        return jb.Loader(jb.Images(folder, SIZE, crop="random", **options), BATCH)

    def first_epoch() -> Iterator[jb.Batch]:
        yield from new_loader()  # so that listing the folder and making the loader are timed too

    source = jb.Images(folder, SIZE, crop="random", cache_bytes=0)
    data, peers = _crops_of(source), {}
    tried = []  # kept to the end, since PyTorch's workers abort if stopped while they read ahead
    for peer, ways in PEERS.items():
        try:
            tried.append(dict(ways(data)))
            way, epochs = min(tried[-1].items(), key=lambda way: _trial(source, *way))
            peers[f"{peer}, {way}"] = lambda epochs=epochs: map(jax.device_put, epochs())
        except ImportError as error:
            yield Missing(f"{peer} on photos", f'{error}. Try pip install ".[bench]".')
    cached, uncached = new_loader(), new_loader(cache_bytes=0)
    _seconds(cached)
    contenders = {FIRST: first_epoch, LATER: lambda: cached, UNCACHED: lambda: uncached, **peers}
    names, timings = list(contenders), {name: Timing(0) for name in contenders}
    for turn in range(min(settings.rounds, _MOST_ROUNDS)):
        for name in names[turn:] + names[:turn]:
            with compilations() as seen:
                timings[name].seconds.append(_seconds(contenders[name]()) / len(cached))
            timings[name].later_compilations += int(seen["count"])
            time.sleep(settings.turn_seconds * (4 if "processes" in name else 1))  # for read-ahead
    result = Race(f"The photos workload, {len(data):,} rows, batch {BATCH}", FIRST, timings)
    yield result
    if peers:
        best = min(timings[name].median for name in peers)
        for name, least in {FIRST: 1.5, LATER: 4, UNCACHED: None}.items():
            title = f"photos: {name.removeprefix('jaxbatch, ')}, against the best peer"
            yield Target(title, best / timings[name].median, "x", least=least)


def _crops_of(source: jb.Images) -> Crops:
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
    _seconds(itertools.islice(batches, CORES - 1))
    seconds = _seconds(itertools.islice(batches, _TRIAL_BATCHES))
    expected = source.read(rows[:16])
    off = np.abs(pixels[:16].astype(int) - expected["image"]).mean()
    if off > 2 or not np.array_equal(labels[:16], expected["label"]):
        raise RuntimeError(f"photos: {name!r} and jaxbatch give different results.")
    return seconds


def _seconds(batches: Iterable) -> float:
    began = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
    return time.perf_counter() - began
