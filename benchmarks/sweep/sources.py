"""A case for each source. A peer that reads little at a time stays in the main process.

Peers pad a batch to its longest row, which costs them no compiling here.
"""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.processes import forking_with
from benchmarks.sweep import inputs
from benchmarks.sweep.inputs import KINDS, NUMBERS

BATCH, WIDE_BATCH = 48, 384  # the second is for rows of a few numbers


class Case(NamedTuple):
    """One job, done by jaxbatch and by a peer.

    Attributes:
        make: Makes the input, as the functions in `inputs` do.
        count: The rows or files of the small input.
        ours, theirs: Each takes the input and yields epochs, whose batches are on the device.
        tolerance: How far checksums may differ, as a share of the largest. With `None` the job
            is random, and only shapes and types must agree.
    """

    make: Callable[..., Any]
    count: int
    ours: Callable[[Any], Iterator[Iterable]]
    peer: str
    theirs: Callable[[Any], Iterator[Iterable]]
    tolerance: float | None = 1e-6


def case(make, count, source, peer, read, batch=BATCH, tolerance=1e-6) -> Case:
    """Takes a function that gives a source or several, and a peer's `read(input, batch)`."""

    def ours(data):
        parts = source(data)
        loaders = [jb.Loader(own, batch) for own in (parts if type(parts) is tuple else [parts])]
        try:
            while True:
                yield itertools.chain(*loaders)
        finally:
            for loader in loaders:
                loader.close()

    def theirs(data):
        return (map(jax.device_put, epoch) for epoch in read(data, batch))

    return Case(make, count, ours, peer, theirs, tolerance)


def numpy_loop(count, take, batch):
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(count)
        yield (take(order[at : at + batch]) for at in range(0, count, batch))


def array_loop(arrays, batch, rows=None):
    def take(at):
        at = at if rows is None else rows[at]
        return {name: values[at] for name, values in arrays.items()}

    return numpy_loop(len(next(iter(arrays.values())) if rows is None else rows), take, batch)


def row_loop(rows, load, batch):
    return numpy_loop(len(rows), lambda at: collate([load(rows[own]) for own in at]), batch)


def collate(rows):
    return {name: padded([row[name] for row in rows]) for name in rows[0]}


def padded(rows):
    if not np.ndim(rows[0]):
        return np.array(rows)
    out = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for into, row in zip(out, rows, strict=True):
        into[: len(row)] = row
    return out


class Mapped:
    """A map-style data set."""

    def __init__(self, rows, load):
        self.rows, self.load = rows, load

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        return self.load(self.rows[at])


@functools.cache
def _worker_context():
    return forking_with("torch", "torchvision", "soundfile", "soxr", __name__)


def torch_loop(data, batch, *, workers=False, **options):
    from torch.utils.data import DataLoader

    if workers:
        options |= {"num_workers": os.cpu_count(), "persistent_workers": True}
        options["multiprocessing_context"] = _worker_context()
    loader = DataLoader(data, batch, shuffle=True, **options)
    while True:
        yield ({name: np.asarray(values) for name, values in own.items()} for own in loader)


def _labelled(folder):
    return [(path, at) for at, kind in enumerate(KINDS) for path in (folder / kind).iterdir()]


def _picture(row):
    return {"image": row[0].permute(1, 2, 0), "label": row[1]}


def image_folder(folder, batch):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    data = ImageFolder(folder, v2.Compose([v2.Resize(96), v2.CenterCrop(96), v2.PILToTensor()]))
    return torch_loop(Mapped(data, _picture), batch, workers=True)


def _recording(row):
    import soundfile
    import soxr

    samples, rate = soundfile.read(row[0], dtype="float32")
    length = -(-len(samples) * 16_000 // rate)  # rounded up, as jaxbatch and librosa do
    return {"audio": soxr.resample(np.pad(samples, (0, 2)), rate, 16_000)[:length], "label": row[1]}


def sound_folder(folder, batch):
    data = Mapped(_labelled(folder), _recording)
    return torch_loop(data, batch, workers=True, collate_fn=collate)


def arrow_table(path, batch):
    from pyarrow import csv, json, parquet

    read = {".parquet": parquet.read_table, ".csv": csv.read_csv, ".jsonl": json.read_json}
    frame = read[path.suffix](path).to_pandas()
    arrays = {"x": np.ascontiguousarray(frame[NUMBERS], np.float32), "age": frame["age"].to_numpy()}
    return array_loop(arrays | {"label": frame["kind"].factorize(sort=True)[0]}, batch)


def tf_data(path, batch):
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    fixed = {"x": tf.io.FixedLenFeature([41], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}
    features = fixed | {"ids": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
    records = tf.data.TFRecordDataset(str(path)).shuffle(10_000).batch(batch)
    batches = records.map(lambda own: tf.io.parse_example(own, features), tf.data.AUTOTUNE)
    while True:
        yield batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def memory_map(path, batch):
    rows = np.lib.stride_tricks.sliding_window_view(np.memmap(path, np.uint16, "r"), 385)[::384]
    return array_loop({"tokens": rows}, batch)


def whole_arrays(path, batch):
    if path.suffix == ".h5":
        import h5py

        store = h5py.File(path)
    elif path.suffix == ".zarr":
        import zarr

        store = zarr.open_group(path, mode="r")
    else:
        store = np.load(path) if path.suffix == ".npz" else {"x": np.load(path)}
    return array_loop({name: store[name][:] for name in store}, batch)


def pandas_windows(path, batch):
    import pandas as pd

    frame = pd.read_parquet(path).sort_values("sensor", kind="stable")
    groups = frame.groupby("sensor")
    fits = (groups.cumcount() % 3 == 0) & (groups.cumcount(ascending=False) >= 35)
    view = functools.partial(np.lib.stride_tricks.sliding_window_view, window_shape=36)
    windows = {name: view(frame[name].to_numpy()) for name in NUMBERS[:5]}
    return array_loop(windows, batch, np.flatnonzero(fits))


def _head(row, rng=None):
    return {"head": np.frombuffer(row["data"], np.uint8, 256), "label": row["label"]}


def file_heads(folder, batch):
    def load(row):
        return _head({"data": row[0].read_bytes(), "label": row[1]})

    return row_loop(_labelled(folder), load, batch)


def file_blocks(folder, batch):
    paths, labels = zip(*_labelled(folder), strict=True)
    files = [(data := path.read_bytes()) + bytes(-len(data) % 768) for path in paths]
    blocks = np.frombuffer(b"".join(files), np.uint8).reshape(-1, 768)
    labels = np.repeat(labels, [len(data) // 768 for data in files])
    return array_loop({"block": blocks, "label": labels}, batch)


def web_dataset(folder, batch):
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=4)
    batches = shards.shuffle(1000).decode().to_tuple("npy", "cls").batched(batch)
    while True:
        yield ({"npy": arrays, "label": labels} for arrays, labels in batches)


def npy_files(folder, batch):
    rows = _labelled(folder)
    return row_loop(rows, lambda row: {"features": np.load(row[0]), "label": row[1]}, batch)


def h5py_shard(path, batch):
    import h5py

    with h5py.File(path) as file:
        shard = {name: values[:] for name, values in file.items()}
    spans = np.hstack([shard["sequence_offsets"], shard["masked_lm_offsets"]]).tolist()

    def load(span):
        ids, masked = shard["sequences"][span[0] : span[1]], slice(*span[2:])
        targets = np.zeros_like(ids)
        targets[shard["masked_lm_positions"][masked]] = shard["masked_lm_label_ids"][masked] + 1
        return {"input_ids": ids, "mlm_targets": targets}

    return row_loop(spans, load, batch)


def tokenized(folder, batch):
    from benchmarks.text import Encoder

    with open(folder / "a.jsonl") as file:
        ids = Encoder(str(folder / "tokenizer.json"))([json.loads(line)["text"] for line in file])
    return row_loop(ids, lambda row: {"input_ids": row}, batch)


def padded_sequences(rows, batch):
    return numpy_loop(len(rows), lambda at: {"features": padded([rows[i] for i in at])}, batch)


def _records(data, load=dict):
    return Mapped(range(len(data["x"])), lambda at: load({n: v[at] for n, v in data.items()}))


def _centred(row, rng=None):
    return {"x": row["x"] - row["x"].mean(), "y": row["y"]}


def _both_parts(data, batch, parts):
    loops = [array_loop(data, batch, rows) for rows in parts]
    return (itertools.chain(*epochs) for epochs in zip(*loops, strict=True))


def sklearn_split(data, batch):
    from sklearn.model_selection import train_test_split

    parts = train_test_split(np.arange(len(data["y"])), test_size=0.1, stratify=data["y"])
    return _both_parts(data, batch, parts)


def sklearn_folds(data, batch):
    from sklearn.model_selection import GroupKFold

    return _both_parts(data, batch, next(GroupKFold(5).split(data["x"], groups=data["user"])))


def _fifths(data):
    return [{name: np.split(own, 5)[at] for name, own in data.items()} for at in range(5)]


def _joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def numpy_mix(data, batch):
    """Mixes the data in equal shares with its first fifth, which therefore comes five times."""
    count = len(data["y"])
    rows = np.concatenate([np.arange(count), count + np.arange(count) % (count // 5)])
    return array_loop(_joined([data, _fifths(data)[0]]), batch, rows)


def _table(suffix):
    source = functools.partial(jb.Table, label="kind", stack={"x": NUMBERS})
    make = functools.partial(inputs.table, suffix)
    return case(make, 3000, source, "pyarrow, pandas", arrow_table, WIDE_BATCH)


def _arrays(suffix, peer):
    return case(functools.partial(inputs.arrays, suffix), 400, jb.Arrays, peer, whole_arrays)


def _derived(source, peer, read, count=5000):
    return case(inputs.columns, count, source, peer, read, WIDE_BATCH)


# fmt: off
CASES = {
    "Images": case(
        inputs.pictures, 25, lambda path: jb.Images(path, 96),
        "torchvision", image_folder, tolerance=0.02),  # their filters differ
    "Audio": case(
        inputs.recordings, 15, lambda path: jb.Audio(path, 16_000),
        "soundfile, PyTorch", sound_folder, tolerance=1e-4),
    "Table: Parquet": _table("parquet"),
    "Table: CSV": _table("csv"),
    "Table: JSON lines": _table("jsonl"),
    "TFExamples": case(inputs.examples, 500, jb.TFExamples, "tf.data", tf_data),
    "TokenFile": case(
        inputs.token_file, 1000, lambda path: jb.TokenFile(path, 384, dtype="uint16"),
        "np.memmap", memory_map),
    "Arrays: npy": _arrays("npy", "np.load"),
    "Arrays: npz": _arrays("npz", "np.load"),
    "Arrays: HDF5": _arrays("h5", "h5py"),
    "Arrays: Zarr": _arrays("zarr", "zarr"),
    "Windows": case(
        inputs.sensors, 3000, lambda path: jb.Windows(path, 36, stride=3, by="sensor"),
        "pandas", pandas_windows, WIDE_BATCH),
    "Files": case(
        functools.partial(inputs.files, (300, 3000)), 150,
        lambda path: jb.map_rows(jb.Files(path), _head), "pathlib", file_heads),
    "FileBlocks": case(
        functools.partial(inputs.files, (5000, 60_000)), 30,
        lambda path: jb.FileBlocks(path, block_size=768, label="folder"),
        "pathlib", file_blocks, WIDE_BATCH),
    "Tars": case(inputs.tars, 80, jb.Tars, "webdataset", web_dataset),
    "NpyFolder": case(
        inputs.npy_folder, 80, lambda path: jb.NpyFolder(path, label="folder"),
        "np.load", npy_files),
    "TokenShards": case(inputs.token_shard, 500, jb.TokenShards, "h5py", h5py_shard),
    "Sequences": case(inputs.sequences, 500, jb.Sequences, "NumPy", padded_sequences),
    "Records": _derived(
        lambda data: jb.Records(_records(data)),
        "PyTorch", lambda data, batch: torch_loop(_records(data), batch), 500),
    "split": _derived(lambda data: jb.split(data, stratify="y"), "scikit-learn", sklearn_split),
    "folds": _derived(lambda data: jb.folds(data, 5, by="user")[0], "scikit-learn", sklearn_folds),
    "map_rows": _derived(
        lambda data: jb.map_rows(data, _centred),
        "PyTorch", lambda data, batch: torch_loop(_records(data, _centred), batch), 500),
    "concat": _derived(
        lambda data: jb.concat(_fifths(data)),
        "NumPy", lambda data, batch: array_loop(_joined(_fifths(data)), batch)),
    "subset": _derived(
        lambda data: jb.subset(data, lambda rows: rows["y"] < 6),
        "NumPy", lambda data, batch: array_loop(data, batch, np.flatnonzero(data["y"] < 6))),
    "tokenize": case(
        inputs.texts, 150,
        lambda path: jb.tokenize(jb.Table(path / "a.jsonl"), path / "tokenizer.json", eos=False),
        "tokenizers", tokenized),
    "mix": _derived(lambda data: jb.mix([data, _fifths(data)[0]], [1, 1]), "NumPy", numpy_mix),
}
# fmt: on
