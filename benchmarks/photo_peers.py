"""The other loaders on the photos workload. Worker processes import this, so it needs no JAX.

Each gives batches of pixels, labels and row numbers. `torchvision_batches` starts from a folder.
Those in `PEERS` are handed their crops, drawn beforehand, so that their pixels can be checked.
"""

import functools
import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import forking_with
from benchmarks.workloads.photos import BATCH, SIZE
from jaxbatch.formats.images.crops import AREA, RATIO, Crop

Epochs = Callable[[], Iterable[tuple]]  # gives the next epoch each time it is called
CORES = os.cpu_count() or 1
WORKERS = sorted({CORES, CORES + CORES // 2})
CROP = Crop.checked("random", SIZE, AREA, RATIO)


class Crops:
    """A map-style data set that decodes and resizes with Pillow."""

    def __init__(self, paths: list[str], labels: np.ndarray, boxes: np.ndarray | None) -> None:
        self.paths, self.labels, self.boxes = paths, labels, boxes

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple:
        with Image.open(self.paths[row]) as image:
            part = image.crop(self.box(row, image.height, image.width))
            return np.array(part.resize((SIZE, SIZE), Image.BILINEAR)), self.labels[row], row

    def box(self, row: int, height: int, width: int) -> tuple:
        """Draws one if it was handed none, which is quicker than `RandomResizedCrop` does."""
        if self.boxes is None:
            return CROP.random_box(height, width, _generator(os.getpid()))
        return tuple(self.boxes[row].tolist())


class TorchCrops(Crops):
    """Uses torchvision's decoder, and the kernel for bytes that its v2 transforms call.

    Calling the kernel itself keeps the channels last, which takes a third less time.
    """

    def __getitem__(self, row: int) -> tuple:
        from torch.nn.functional import interpolate
        from torchvision.io import ImageReadMode, decode_jpeg, read_file

        pixels = decode_jpeg(read_file(self.paths[row]), ImageReadMode.RGB).permute(1, 2, 0)
        left, top, right, bottom = self.box(row, *pixels.shape[:2])
        part = pixels[None, top:bottom, left:right].permute(0, 3, 1, 2)
        resized = interpolate(part, SIZE, mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0), self.labels[row], row


@functools.cache
def _generator(process: int) -> np.random.Generator:
    return np.random.default_rng(process)


@functools.cache
def import_torchvision() -> multiprocessing.context.BaseContext:
    """Does PyTorch's imports, for its workers too. Call it before the clock starts."""
    import torchvision  # noqa: F401

    return forking_with("torchvision", __name__)


def torchvision_batches(folder: Path, workers: int = CORES) -> Iterator[tuple]:
    """Yields one shuffled epoch after another, with no pause for its workers between them."""
    from torchvision.datasets import ImageFolder

    paths, labels = zip(*ImageFolder(folder).samples, strict=True)
    data, rng = TorchCrops(list(paths), np.array(labels), None), np.random.default_rng(0)
    rows = (row for _ in itertools.count() for row in rng.permutation(len(data)).tolist())
    return as_arrays(data_loader(data, workers, sampler=rows))


def pytorch(data: Crops) -> Iterator[tuple[str, Epochs]]:
    data = TorchCrops(data.paths, data.labels, data.boxes)
    for workers in WORKERS:
        loader = data_loader(data, workers, shuffle=True, persistent_workers=True)
        yield f"torchvision, {workers} workers", functools.partial(as_arrays, loader)


def data_loader(data: object, workers: int, **options: object) -> Iterable:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    context = import_torchvision()
    return DataLoader(data, BATCH, num_workers=workers, multiprocessing_context=context, **options)


def as_arrays(loader: Iterable) -> Iterator[tuple]:
    return (tuple(tensor.numpy() for tensor in batch) for batch in loader)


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
