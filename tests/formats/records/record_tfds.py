"""Writes tests/data/tfds with TensorFlow and TFDS, from synthetic values.

Run it where `tensorflow` and `tensorflow-datasets` are installed. `expected.json` holds what they
read back, with bytes in hexadecimal and pictures both undecoded and as pixels.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as F

OUT = Path(__file__).parents[2] / "data" / "tfds"
FEATURES = {
    "image": F.Image(shape=(None, None, 3)),
    "label": F.ClassLabel(names=["cat", "dög", "sea lion"]),
    "coarse": F.ClassLabel(num_classes=2),
    "caption": F.Text(),
    "id": F.Scalar(np.int64),
    "flag": np.bool_,
    "pose": F.Tensor(shape=(2, 3), dtype=np.float64),
    "pixels": F.Tensor(shape=(4,), dtype=np.uint8),
    "hash": F.Tensor(shape=(), dtype=np.uint64),
    "raw": F.Tensor(shape=(2, 2), dtype=np.float64, encoding="bytes"),
    "zipped": F.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"),
    "tokens": F.Tensor(shape=(None,), dtype=np.int32),
    "pair": F.Sequence(np.int32, length=2),
    "words": F.Sequence(F.Text()),
    "sound": F.Audio(sample_rate=8000),
    "text": F.Translation(["de", "en"]),
    "objects": F.Sequence({"bbox": F.BBoxFeature(), "label": F.ClassLabel(names=["a", "b"])}),
    "steps": F.Dataset(
        {"state": F.Tensor(shape=(2,), dtype=np.float32, encoding="zlib"), "view": F.Image()}
    ),
    "depth": F.Image(shape=(1, 1, 1), dtype=np.float32),
    "maybe": F.Tensor(shape=(), dtype=np.int32, optional=True),
    "nested": F.Sequence(F.Sequence(np.int32)),
    "free": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"),
}


def example(number):
    rng = np.random.default_rng(number)
    count = number % 3

    def picture(side):
        return rng.integers(256, size=(side, side, 3), dtype=np.uint8)

    return {
        "image": picture(4),
        "label": number % 3,
        "coarse": number % 2,
        "caption": f"Größe {number}",
        "id": number - 2,
        "flag": number % 2 == 0,
        "pose": rng.random((2, 3)),
        "pixels": rng.integers(256, size=4, dtype=np.uint8),
        "hash": np.uint64(2**64 - 1 - number),
        "raw": rng.random((2, 2)),
        "zipped": rng.integers(-999, 999, (count + 1, 2), np.int16),
        "tokens": rng.integers(-5, 50_000, 2 * count, np.int32),
        "pair": [number, -number],
        "words": ["one", "", "drei"][:count],
        "sound": rng.integers(-999, 999, 5 + number),
        "text": {"de": "Haus", "en": f"house {number}"},
        "objects": [
            {"bbox": F.BBox(0.1 * at, 0.2, 0.5, 0.75), "label": at % 2} for at in range(count)
        ],
        "steps": [
            {"state": rng.random(2, np.float32), "view": picture(1)} for _ in range(count + 1)
        ],
        "depth": np.ones((1, 1, 1), np.float32),
        "maybe": count or None,
        "nested": [[1], [2, number]],
        "free": np.ones((1, count + 1), np.uint8),
    }


class Synthetic(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(FEATURES))

    def _split_generators(self, manager):
        splits = {"train": range(7), "test": range(7, 9)}
        return {name: self._generate_examples(numbers) for name, numbers in splits.items()}

    def _generate_examples(self, numbers):
        return ((number, example(number)) for number in numbers)


def plain(value, name=""):
    """Returns a flat dict of what JSON can hold."""
    if isinstance(value, tf.data.Dataset):
        value = next(iter(value.batch(100)))
    if isinstance(value, dict):
        parts = (plain(inner, f"{name}/{key}".lstrip("/")) for key, inner in value.items())
        return {key: inner for part in parts for key, inner in part.items()}
    value = value.to_list() if isinstance(value, tf.RaggedTensor) else np.asarray(value).tolist()
    return {name: value}


def write_tfds(file_format):
    with tempfile.TemporaryDirectory() as scratch:
        builder = Synthetic(data_dir=scratch, file_format=file_format)
        config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
        shutil.copytree(builder.data_dir, OUT / file_format)


def write_plain():
    """Writes `plain.tfrecord.gz`, in which record `n` can be told from `n`."""
    with tf.io.TFRecordWriter(str(OUT / "plain.tfrecord.gz"), "GZIP") as writer:
        for n in range(5):
            feature = {
                "n": tf.train.Feature(int64_list={"value": [n]}),
                "ids": tf.train.Feature(int64_list={"value": [-1, 300, 2**31 - 1, 7][:n]}),
                "x": tf.train.Feature(float_list={"value": [n / 4, -1.5]}),
                "name": tf.train.Feature(bytes_list={"value": [f"n{n}".encode()]}),
            }
            writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    write_tfds("tfrecord")
    write_tfds("array_record")
    write_plain()
    builder, expected = tfds.builder_from_directory(OUT / "tfrecord"), {}
    skip = tfds.decode.SkipDecoding()
    for split in ("train", "test"):
        options = {"split": split, "read_config": tfds.ReadConfig(interleave_cycle_length=1)}
        undecoded = builder.as_dataset(decoders={"image": skip, "steps": {"view": skip}}, **options)
        expected[split] = [
            plain(row) | {"decoded": decoded["image"].numpy().tolist()}
            for row, decoded in zip(undecoded, builder.as_dataset(**options), strict=True)
        ]
    (OUT / "expected.json").write_text(json.dumps(expected, default=bytes.hex) + "\n")
