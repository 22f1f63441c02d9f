"""The other loaders on the photos workload. Worker processes import this, so it needs no JAX.

Each is handed its crops, drawn beforehand, and gives batches of pixels, labels and row numbers.
"""

import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from PIL import Image

from benchmarks.workloads.photos import BATCH, SIZE

Epochs = Callable[[], Iterable[tuple]]  # gives the next epoch each time it is called
CORES = os.cpu_count() or 1
WORKERS = sorted({CORES, CORES + CORES // 2})


class Crops:
    """A map-style data set that decodes and resizes with Pillow."""

    def __init__(self, paths: list[str], labels: np.ndarray, boxes: np.ndarray) -> None:
        self.paths, self.labels, self.boxes = paths, labels, boxes

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple:
        with Image.open(self.paths[row]) as image:
            return self.resize(image.crop(self.boxes[row].tolist())), self.labels[row], row

    def resize(self, image: Image.Image) -> np.ndarray:
        return np.array(image.resize((SIZE, SIZE), Image.BILINEAR))


class TorchCrops(Crops):
    """Resizes with PyTorch's own kernel for bytes, as torchvision's v2 transforms do."""

    def resize(self, image: Image.Image):
        import torch

        pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        pixels = torch.nn.functional.interpolate(pixels, SIZE, mode="bilinear", antialias=True)
        return pixels[0].permute(1, 2, 0)


def pytorch(data: Crops) -> Iterator[tuple[str, Epochs]]:
    from torch.utils.data import DataLoader

    ways = {"Pillow's": data, "its own": TorchCrops(data.paths, data.labels, data.boxes)}
    way = min(ways, key=lambda way: _seconds_for_a_row(ways[way]))
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    for workers in WORKERS:
        options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
        loader = DataLoader(ways[way], BATCH, shuffle=True, num_workers=workers, **options)

        def epoch(loader=loader):
            return (tuple(tensor.numpy() for tensor in batch) for batch in loader)

        yield f"{way} resize, {workers} workers", epoch


def _seconds_for_a_row(data: Crops) -> float:
    """On one thread, as in a worker."""
    import torch

    threads, seconds = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for row in range(BATCH):
        began = time.perf_counter()
        data[row]
        seconds.append(time.perf_counter() - began)
    torch.set_num_threads(threads)
    return float(np.median(seconds))


def grain(data: Crops) -> Iterator[tuple[str, Epochs]]:
    import grain

    rows, seeds = grain.MapDataset.source(data), itertools.count()
    for threads in WORKERS:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * BATCH)

        def epoch(options=options):
            return rows.shuffle(next(seeds)).to_iter_dataset(options).batch(BATCH)

        yield f"{threads} threads", epoch
    # One endless stream, since each new iterator would start new processes.
    endless = rows.shuffle(0).repeat().batch(BATCH).to_iter_dataset(grain.ReadOptions(0, 0))
    batches = iter(endless.mp_prefetch(grain.MultiprocessingOptions(CORES)))

    def next_epoch():
        for _ in range(3 * CORES):  # these were read ahead while the clock was stopped
            next(batches)
        return itertools.islice(batches, len(data) // BATCH)

    yield f"{CORES} processes", next_epoch


def tf_data(data: Crops) -> Iterator[tuple[str, Epochs]]:
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    left, top, right, bottom = data.boxes.astype(np.int32).T
    windows = np.column_stack([top, left, bottom - top, right - left])

    def load(path, window, label, row):
        pixels = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), window, channels=3)
        pixels = tf.image.resize(pixels, (SIZE, SIZE), antialias=True)
        return tf.cast(pixels + 0.5, tf.uint8), label, row

    columns = data.paths, windows, data.labels, np.arange(len(data))
    rows = tf.data.Dataset.from_tensor_slices(columns).shuffle(len(data))
    for calls in (CORES, tf.data.AUTOTUNE):
        batches = rows.map(load, calls, deterministic=False).batch(BATCH).prefetch(2)
        name = "autotuned" if calls == tf.data.AUTOTUNE else f"{calls} parallel calls"
        yield name, batches.as_numpy_iterator


PEERS = {"PyTorch": pytorch, "Grain": grain, "tf.data": tf_data}
