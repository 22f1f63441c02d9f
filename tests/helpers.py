import json
import runpy
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxbatch as jb
from tests.texts import chats, sentences, write_json_lines

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return root


def read_all(source):
    return source.read(np.arange(len(source)))


def rows_of(batches):
    """The source's row numbers of the valid rows, in order."""
    return [row for batch in batches for row in np.ravel(batch.index).tolist() if row >= 0]


def plain(batch):
    """All that a batch holds, as lists that compare with ==."""
    fields = {name: (str(array.dtype), array.tolist()) for name, array in batch.items()}
    return fields, batch.index.tolist(), jax.random.key_data(batch.rngs).tolist()


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jaxbatch-worker"]


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run_python(code, **options):
    done = subprocess.run(
        python_command(code), capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_command(*arguments):
    """Runs `python -m jaxbatch` in this process, and returns its exit status."""
    with mock.patch.object(sys, "argv", ["jaxbatch", *arguments]):
        try:
            runpy.run_module("jaxbatch", run_name="__main__")
        except SystemExit as end:
            return end.code


class Counting:
    """A source of any size whose row `i` holds `i`, and that fails on the `bad` rows."""

    def __init__(self, size, bad=()):
        self.size, self.bad, self.reads = size, set(bad), []

    def __len__(self):
        return self.size

    def read(self, rows):
        self.reads.append(len(rows))
        for row in self.bad.intersection(rows.tolist()):
            raise OSError(f"sector {row} is gone")
        return {"x": rows}


class Sized:
    """Sequences of any lengths, which take no memory."""

    time_axes = {"x": 0}  # noqa: RUF012

    def __init__(self, lengths):
        self.lengths = np.asarray(lengths).astype(np.int32)

    def __len__(self):
        return len(self.lengths)

    def read(self, rows):
        return {"x": [np.ones(length, np.uint8) for length in self.lengths[rows]]}


def numbered(lengths, **options):
    """Sequences in which frame `t` of row `i` holds `1000 * i + t + 1`."""
    arrays = [np.arange(1, n + 1, dtype=np.int32) + 1000 * i for i, n in enumerate(lengths)]
    return jb.Sequences({"x": arrays, "label": np.arange(len(arrays)) % 3}, **options)


def slow_pad(arrays, width, axis=0, fill=0):
    def pad(array):
        ends = [(0, 0)] * array.ndim
        ends[axis] = (0, width - array.shape[axis])
        return np.pad(array, ends, constant_values=fill)

    return np.stack([pad(np.asarray(array)) for array in arrays])


def write_shard(path, instances):
    with jb.ShardWriter(path) as writer:
        for instance in instances:
            writer.add(**instance)
    return path


def random_instances(count, longest=30, seed=0, vocabulary=1000):
    rng = np.random.default_rng(seed)
    instances = []
    for length in rng.integers(1, longest + 1, count).tolist():
        positions = rng.permutation(length)[: rng.integers(length + 1) // 2]
        instances.append(
            {
                "token_ids": rng.integers(vocabulary, size=length).tolist(),
                "segment_a_length": int(rng.integers(length + 1)),
                "masked_lm_positions": positions.tolist(),
                "masked_lm_label_ids": rng.integers(vocabulary, size=len(positions)).tolist(),
            }
        )
    return instances


def write_samples(folder):
    """Writes the synthetic files that the docs use."""
    import pyarrow as pa  # not at the top, since the tests' worker processes import this module
    import pyarrow.parquet as pq
    from PIL import Image

    from tests.tf_files import serialized, write_array_record, write_pets, write_tfrecord

    rng = np.random.default_rng(0)
    (folder / "corpus").mkdir()
    for number in range(10):
        (folder / "corpus" / f"{number}.jpg").write_bytes(rng.bytes(20_000 + number))
        (folder / "corpus" / f"{number}.txt").write_text(f"Line {number}.\n" * 1_000)
    blocks = rng.integers(256, size=(600, 512), dtype=np.uint8)
    np.savez_compressed(folder / "train.npz", x=blocks, y=np.arange(600) % 3)
    (folder / "features").mkdir()
    (folder / "groundTruth").mkdir()
    (folder / "mapping.txt").write_text("0 rest\n1 walk\n2 wave\n")
    for number, length in enumerate(range(5, 65, 3)):
        np.save(folder / "features" / f"S{number:02}.npy", rng.random((6, length), np.float32))
        labels = rng.choice(["rest", "walk", "wave"], length)
        (folder / "groundTruth" / f"S{number:02}.txt").write_text("\n".join(labels))
    with jb.ShardWriter(folder / "tokens.h5") as writer:
        for length in rng.integers(2, 30, 40):
            ids = [101, 103, *rng.integers(999, 2000, length - 1), 102]
            writer.add(ids, masked_lm_positions=[1], masked_lm_label_ids=[1500])
    for name, brightest in {"cat": [256, 128, 128], "dog": [128, 128, 256]}.items():
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(brightest, size=(48, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.jpg")
    ids = [rng.integers(1000, size=length) for length in rng.integers(1, 30, 40)]
    reviews = {"ids": ids, "text": ["so so", "fine"] * 20, "mood": ["sad", "glad"] * 20}
    pq.write_table(pa.table(reviews), folder / "reviews.parquet")
    np.arange(10_000, dtype=np.uint16).tofile(folder / "train.bin")
    (folder / "web").mkdir()
    for number in range(2):
        pages = [{"text": text, "score": rng.random()} for text in sentences(20, number, 99)]
        lines = "".join(json.dumps(page) + "\n" for page in pages).encode()
        (folder / "web" / f"{number}.jsonl.zst").write_bytes(pa.compress(lines, "zstd", True))
    write_pets(folder / "tensorflow_datasets" / "pets" / "1.0.0")
    rows = [
        {"ids": own, "mood": [mood]} for own, mood in zip(ids, [b"sad", b"glad"] * 20, strict=True)
    ]
    write_tfrecord(folder / "reviews.tfrecord", map(serialized, rows))
    write_json_lines(folder / "chats.jsonl", [{"messages": chat[:3]} for chat in chats(9)])
    write_json_lines(folder / "stories.jsonl", [{"text": text} for text in sentences(30, 2, 99)])
    points = [{"x": rng.random(3).tolist(), "label": row % 4 - 1} for row in range(50)]
    write_array_record(folder / "points.array_record", (json.dumps(p).encode() for p in points))
    return folder


def run_example(name, *args):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
