"""Endless streams of padded batches from the other loaders, in each of their faster ways.

Worker processes import this module, so it leaves JAX alone.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BATCH, WIDTH, CLASSES = 256, 512, 10

Streams = dict[str, Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]]


def pad_columns(batch: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = batch["input_ids"]
    ids = np.zeros((len(rows), WIDTH), np.int32)
    for place, row in enumerate(rows):
        ids[place, : len(row)] = row
    return ids, np.array([*map(len, rows)], np.int32), np.asarray(batch["label"], np.int32)


def pad_rows(rows: list[dict]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return pad_columns({name: [row[name] for row in rows] for name in rows[0]})


def pad_arrow(batch: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pads with no Python for each row."""
    lists = batch["input_ids"].combine_chunks()
    lengths, ids = pc.list_value_length(lists).to_numpy(), np.zeros((len(lists), WIDTH), np.int32)
    ids[np.arange(WIDTH) < lengths[:, None]] = lists.flatten().to_numpy()
    return ids, lengths, batch["label"].to_numpy().astype(np.int32)


class ArrowBatches:
    """A data set whose item is a whole padded batch, for workers that are given row numbers."""

    def __init__(self, data) -> None:
        self._data = data.with_format("arrow")

    def __getitem__(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return pad_arrow(self._data[rows])


def converted(path: Path, folder: Path):
    """The data set in Hugging Face's own format, whose making is not timed."""
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_parquet(str(path), cache_dir=str(folder))


def hugging_face_streams(path: Path, folder: Path) -> Streams:
    data = converted(path, folder)

    def shuffled(form: str, pad) -> Iterator:
        for seed in itertools.count():
            epoch = data.shuffle(seed, keep_in_memory=True).with_format(form)
            yield from map(pad, epoch.iter(BATCH, drop_last_batch=True))

    streams = {
        "Hugging Face, NumPy": shuffled("numpy", pad_columns),
        "Hugging Face, Arrow": shuffled("arrow", pad_arrow),
    }
    try:
        from torch.utils.data import BatchSampler, DataLoader, RandomSampler
    except ImportError:
        return streams

    def from_workers() -> Iterator:
        sampler = BatchSampler(RandomSampler(range(len(data))), BATCH, drop_last=True)
        workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
        loader = DataLoader(ArrowBatches(data), None, sampler=sampler, collate_fn=tuple, **workers)
        while True:
            yield from loader

    return streams | {"Hugging Face, Arrow, 2 PyTorch workers": from_workers()}


def grain_streams(path: Path, folder: Path) -> Streams:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read a flag
    rows = grain.MapDataset.source(converted(path, folder)).shuffle(0).repeat()

    def batches(threads: int, processes: int = 0) -> Iterator:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        padded = rows.batch(BATCH, batch_fn=pad_rows).to_iter_dataset(options)
        yield from padded.mp_prefetch(grain.MultiprocessingOptions(processes))

    def windows() -> Iterator:
        in_order = grain.experimental.ParquetIterDataset(str(path))
        for seed in itertools.count():
            mixed = grain.experimental.WindowShuffleIterDataset(
                in_order, window_size=BATCH, seed=seed
            )
            yield from mixed.batch(BATCH, drop_remainder=True, batch_fn=pad_rows)

    return {
        "Grain, no threads": batches(0),
        "Grain, 2 processes": batches(0, 2),
        "Grain, Parquet in order with a window": windows(),
    }
