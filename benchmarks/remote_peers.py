"""The streaming loaders on the remote workload. Their workers import this, so it needs no JAX."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from benchmarks import photo_peers, table_peers
from benchmarks.processes import forking_with
from benchmarks.workloads import photos

_BUFFER_ROWS = {"table": 10_000, "photos": 256}  # how many rows a worker shuffles at a time


def prepared(peer: str, workload: str, workers: int, scratch: str) -> Callable[..., Iterable]:
    """Does a peer's imports. Returns a function from the URLs to an epoch of values and labels."""
    # Hugging Face's libraries must not call home, or write to the home folder.
    os.environ.update(HF_HOME=scratch, HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.environ.update(HF_ENDPOINT="http://127.0.0.1:9", no_proxy="*")
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    kind, modules = _PEERS[peer]
    modules = [*modules, *["torchvision"] * (workload == "photos")]
    for module in modules:
        importlib.import_module(module)
    context = forking_with(__name__, *modules) if workers else None

    def epoch(urls: list[str]) -> Iterator:
        options = {"num_workers": workers, "multiprocessing_context": context}
        for batch in torch.utils.data.DataLoader(kind(workload, urls), None, **options):
            yield tuple(tensor.numpy() for tensor in batch)

    return epoch


class HuggingFace(torch.utils.data.IterableDataset):
    def __init__(self, workload: str, urls: list[str]) -> None:
        import datasets

        datasets.disable_progress_bars()
        kind = "parquet" if workload == "table" else "webdataset"
        self.rows = datasets.load_dataset(kind, data_files=urls, split="train", streaming=True)
        self.workload = workload

    def __iter__(self) -> Iterator:
        import datasets

        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or each epoch ends in a pause of 5 s
        worker, buffer = torch.utils.data.get_worker_info(), _BUFFER_ROWS[self.workload]
        own = self.rows if worker is None else self.rows.shard(worker.num_workers, worker.id)
        if self.workload == "photos":
            for batch in own.decode(False).shuffle(0, buffer_size=buffer).iter(photos.BATCH):
                pixels = np.stack([_cropped(image["bytes"]) for image in batch["jpg"]])
                yield pixels, np.array(batch["cls"])
        else:
            tables = own.with_format("arrow").shuffle(0, buffer_size=buffer).iter(table_peers.BATCH)
            yield from map(_padded, tables)


class WebDataset(torch.utils.data.IterableDataset):
    def __init__(self, workload: str, urls: list[str]) -> None:
        import webdataset

        rows = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(_BUFFER_ROWS[workload])
        self.batches = rows.to_tuple("jpg", "cls").map_tuple(_cropped, int).batched(photos.BATCH)

    def __iter__(self) -> Iterator:
        return iter(self.batches)


def _padded(table) -> tuple[np.ndarray, np.ndarray]:
    tokens = table["input_ids"].combine_chunks()
    lengths = tokens.value_lengths().to_numpy()
    padded = np.zeros((len(table), table_peers.WIDTH), np.int32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = tokens.flatten().to_numpy()
    return padded, table["label"].to_numpy().copy()


def _cropped(jpeg: bytes) -> np.ndarray:
    """As `photo_peers.TorchCrops` does it."""
    from torchvision.io import ImageReadMode, decode_jpeg

    pixels = decode_jpeg(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), ImageReadMode.RGB)
    left, top, right, bottom = photo_peers.CROP.random_box(*pixels.shape[1:], _rng(os.getpid()))
    part = pixels.permute(1, 2, 0)[None, top:bottom, left:right].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(part, photos.SIZE, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


_rng = functools.cache(np.random.default_rng)
_PEERS = {
    "Hugging Face": (HuggingFace, ["datasets", "fsspec.implementations.http", "pyarrow.dataset"]),
    "WebDataset": (WebDataset, ["webdataset"]),
}
