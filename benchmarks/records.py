"""The table's rows as TFRecord and ArrayRecord, the photos as a TFDS folder, and their peers.

Grain's worker processes import this module, so it leaves JAX alone.
"""

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.table_peers import BATCH, WIDTH, pad_columns
from tests import tf_files

SHARDS, BUFFER = 8, 10_000


def write_table(form: str, folder: Path, scale: float) -> None:
    import pyarrow.parquet as pq

    from benchmarks import table

    table.write_table(path := folder / "0.parquet", table.ROWS * scale)
    rows = pq.read_table(path).to_pylist()
    path.unlink()
    records = [tf_files.serialized(row | {"label": [row["label"]]}) for row in rows]
    write = tf_files.write_tfrecord if form == "tfrecord" else tf_files.write_array_record
    for number in range(SHARDS):
        write(folder / f"train.{form}-{number:05}-of-{SHARDS:05}", records[number::SHARDS])


def write_photos(folder: Path, scale: float) -> None:
    """Writes them as files, and again as a TFDS folder."""
    from benchmarks.workloads import photos

    (files := folder / "files").mkdir()
    photos.write(files, scale)
    classes = sorted(path.name for path in files.iterdir())
    rows = [(path.read_bytes(), classes.index(path.parent.name)) for path in files.glob("*/*")]
    shards = [rows[number::SHARDS] for number in range(SHARDS)]
    tf_files.write_tfds(folder / "tfds", {"train": shards}, classes)


def parsed_by_tensorflow(records):
    """Parses a batch in one call."""
    import tensorflow as tf

    features = {
        "input_ids": tf.io.RaggedFeature(tf.int64),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }
    found = tf.io.parse_example(records, features)
    ids, label = (tf.cast(found[name], tf.int32) for name in features)
    return ids.to_tensor(shape=(None, WIDTH)), tf.cast(ids.row_lengths(), tf.int32), label


def tf_data(folder: Path, readers: int):
    """Shuffles the shards, and then only within a buffer."""
    import tensorflow as tf

    files = tf.data.Dataset.list_files(str(folder / "*"))
    records = tf.data.TFRecordDataset(files, num_parallel_reads=readers if readers > 1 else None)
    batches = records.shuffle(BUFFER).batch(BATCH)
    return batches.map(parsed_by_tensorflow, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def grain_batches(folder: Path, parser: str, processes: int) -> tuple[Iterable, int]:
    """Returns endless batches under a full shuffle, and how many make an epoch."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read a flag
    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.iterdir())))
    parse = _by_tensorflow if parser == "tensorflow" else _by_protobuf
    epoch = grain.MapDataset.source(source).shuffle(0).batch(BATCH, batch_fn=parse)
    batches = epoch.repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    return batches.mp_prefetch(grain.MultiprocessingOptions(processes)), len(epoch)


def _by_protobuf(records: list[bytes]) -> tuple[np.ndarray, ...]:
    rows = [tf_files.example_type().FromString(record).features.feature for record in records]
    ids = [np.array(row["input_ids"].int64_list.value) for row in rows]
    return pad_columns({"input_ids": ids, "label": [r["label"].int64_list.value[0] for r in rows]})


def _by_tensorflow(records: list[bytes]) -> tuple[np.ndarray, ...]:
    return tuple(tensor.numpy() for tensor in _traced_parser()(np.array(records, object)))


@functools.cache
def _traced_parser():
    import tensorflow as tf

    return tf.function(parsed_by_tensorflow, input_signature=[tf.TensorSpec([None], tf.string)])
