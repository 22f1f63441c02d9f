"""The streaming loaders on the remote workload.

They run in a process that never starts JAX, so that PyTorch can fork their workers.
"""

import functools
import importlib
import io
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image

from benchmarks import table_peers
from benchmarks.workloads import photos
from jaxbatch.formats.images.crops import AREA, RATIO, Crop

_BUFFER_ROWS = {"table": 10_000, "photos": 256}  # how many rows a worker shuffles at a time
_CROP = Crop.checked("random", photos.SIZE, AREA, RATIO)


def stay_local(folder: str) -> None:
    """Keeps Hugging Face's libraries from calling home, and from writing to the home folder."""
    os.environ.update(HF_HOME=folder, HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.environ.update(HF_ENDPOINT="http://127.0.0.1:9", no_proxy="*")
    warnings.filterwarnings("ignore", "This DataLoader will create")


def first_epoch(peer: str, workload: str, urls: list[str], workers: int) -> tuple[float, int]:
    """Returns the seconds from the URLs to the last batch, imports aside, and a checksum."""
    for package in ("torch", *_PEERS[peer][0]):
        importlib.import_module(package)
    # Each epoch has its own process, since forked workers can spoil their parent's connections.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_timed, _PEERS[peer][1], workload, urls, workers).result()


def _timed(make, workload: str, urls: list[str], workers: int) -> tuple[float, int]:
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator:
            return batches()

    began, total = time.perf_counter(), 0
    batches = make(workload, urls)
    options = (
        {"num_workers": workers, "multiprocessing_context": "fork", "timeout": 15}
        if workers
        else {}
    )
    for values, labels in torch.utils.data.DataLoader(Batches(), None, **options):
        total += checksum(workload, values.numpy(), labels.numpy())
    return time.perf_counter() - began, total


def checksum(workload: str, values: np.ndarray, labels: np.ndarray) -> int:
    """Is the same for any order. Crops are random, so photos count by their labels and shape."""
    if workload == "photos":
        return int((labels + 1).sum()) * values[0].size
    return int((values.sum(axis=1, dtype=np.int64) * (labels + 1)).sum())


def _hugging_face(workload: str, urls: list[str]):
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or each epoch ends in a pause of 5 s
    kind = "parquet" if workload == "table" else "webdataset"
    rows = datasets.load_dataset(kind, data_files=urls, split="train", streaming=True)

    def batches() -> Iterator:
        own, buffer = _own(rows), _BUFFER_ROWS[workload]
        if workload == "photos":
            for batch in own.decode(False).shuffle(0, buffer_size=buffer).iter(photos.BATCH):
                pixels = np.stack([_cropped(image["bytes"]) for image in batch["jpg"]])
                yield pixels, np.array(batch["cls"])
        else:
            for table in (
                own.with_format("arrow").shuffle(0, buffer_size=buffer).iter(table_peers.BATCH)
            ):
                yield _padded(table)

    return batches


def _own(rows):
    """Returns this worker's shards."""
    import torch

    worker = torch.utils.data.get_worker_info()
    return rows if worker is None else rows.shard(worker.num_workers, worker.id)


def _webdataset(workload: str, urls: list[str]):
    import webdataset

    rows = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(_BUFFER_ROWS[workload])
    pairs = rows.to_tuple("jpg", "cls").map_tuple(_cropped, int)
    return pairs.batched(photos.BATCH).__iter__


def _padded(table) -> tuple[np.ndarray, np.ndarray]:
    tokens = table["input_ids"].combine_chunks()
    lengths = tokens.value_lengths().to_numpy()
    padded = np.zeros((len(table), table_peers.WIDTH), np.int32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = tokens.flatten().to_numpy()
    return padded, table["label"].to_numpy().copy()


def _cropped(jpeg: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(jpeg)) as image:
        part = image.crop(_CROP.random_box(image.height, image.width, _generator(os.getpid())))
        return np.array(part.resize((photos.SIZE, photos.SIZE), Image.BILINEAR))


_generator = functools.cache(np.random.default_rng)
_PEERS = {
    "Hugging Face": (["datasets", "fsspec.implementations.http", "pyarrow.dataset"], _hugging_face),
    "WebDataset": (["webdataset"], _webdataset),
}
