"""The sweep's synthetic inputs. Each function takes a folder, a count and a random generator."""

import io
import json
import tarfile

import numpy as np

import jaxbatch as jb
from benchmarks import synthetic_corpus

NUMBERS = [f"n{at}" for at in range(13)]
KINDS = np.array(["ash", "birch", "cedar", "elm", "fir"])


def _class_paths(folder, count, suffix):
    for kind in KINDS:
        (folder / kind).mkdir()
    return [folder / KINDS[at % len(KINDS)] / f"{at}.{suffix}" for at in range(count)]


def pictures(folder, count, rng):
    from PIL import Image

    for path in _class_paths(folder, count, "jpg"):
        coarse = Image.fromarray(rng.integers(rng.integers(64, 257), size=(30, 30, 3), dtype="u1"))
        coarse.resize(rng.integers(180, 340, 2).tolist(), Image.BILINEAR).save(path, quality=85)
    return folder


def recordings(folder, count, rng):
    import soundfile

    noise = rng.normal(0, 0.01, 55_000)
    for path in _class_paths(folder, count, "flac"):
        steps = np.arange(rng.integers(11_000, len(noise)), dtype=np.float32)
        soundfile.write(path, 0.3 * np.sin(steps / rng.uniform(3, 30)) + noise[: len(steps)], 22050)
    return folder


def table(suffix, folder, count, rng):
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv

    frame = pd.DataFrame(rng.normal(size=(count, len(NUMBERS))).round(4), columns=NUMBERS)
    frame = frame.assign(age=rng.integers(100, size=count), kind=rng.choice(KINDS, count))
    write = {
        "parquet": frame.to_parquet,
        "csv": lambda path: pa.csv.write_csv(pa.table(frame), path),
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
    }
    write[suffix](path := folder / f"table.{suffix}")
    return path


def sensors(folder, count, rng):
    """A table of series of 250 steps, whose rows take turns as in a log."""
    import pandas as pd

    frame = pd.DataFrame(rng.random((count, 5), np.float32), columns=NUMBERS[:5])
    frame.assign(sensor=np.arange(count) % (count // 250)).to_parquet(path := folder / "a.parquet")
    return path


def examples(folder, count, rng):
    from tests import tf_files

    rows = (
        {"x": rng.random(41), "ids": rng.integers(1, 9000, rng.integers(5, 60)), "y": [at % 9]}
        for at in range(count)
    )
    return tf_files.write_tfrecord(folder / "a.tfrecord", map(tf_files.serialized, rows))


def token_file(folder, count, rng):
    rng.integers(32_000, size=count * 384 + 1, dtype=np.uint16).tofile(path := folder / "a.bin")
    return path


def arrays(suffix, folder, count, rng):
    """HDF5 and Zarr compress their arrays, in the chunks that they choose themselves."""
    x = rng.integers(1000, size=(count, 14, 33)).astype(np.float32)
    fields, path = {"x": x, "y": rng.integers(9, size=count, dtype="i4")}, folder / f"x.{suffix}"
    if suffix == "npy":
        np.save(path, x)
    elif suffix == "npz":
        np.savez(path, **fields)
    elif suffix == "h5":
        import h5py

        with h5py.File(path, "w") as file:
            for name, values in fields.items():
                file.create_dataset(name, data=values, compression=1)
    else:
        import zarr

        zarr.save_group(str(path), **fields)
    return path


def files(sizes, folder, count, rng):
    for path in _class_paths(folder, count, "dat"):
        path.write_bytes(rng.bytes(rng.integers(*sizes)))
    return folder


def tars(folder, count, rng):
    for shard, rows in enumerate(np.array_split(np.arange(count), 4)):
        with tarfile.open(folder / f"{shard}.tar", "w") as file:
            for row in rows:
                np.save(array := io.BytesIO(), rng.random((24, 10), np.float32))
                for suffix, data in ("npy", array.getvalue()), ("cls", b"%d" % (row % 9)):
                    (member := tarfile.TarInfo(f"{row}.{suffix}")).size = len(data)
                    file.addfile(member, io.BytesIO(data))
    return folder


def npy_folder(folder, count, rng):
    for path in _class_paths(folder, count, "npy"):
        np.save(path, rng.random((rng.integers(20, 180), 26), np.float32))
    return folder


def token_shard(folder, count, rng):
    with jb.ShardWriter(path := folder / "a.h5") as writer:
        for length in rng.integers(16, 160, count).tolist():
            ids, at = rng.integers(1, 9000, length), np.arange(length % 7, length, 7)
            writer.add(ids, masked_lm_positions=at, masked_lm_label_ids=ids[at] + 1)
    return path


def texts(folder, count, rng):
    synthetic_corpus.write_tokenizer(folder / "tokenizer.json")
    synthetic_corpus.write_corpus(plain := folder / "a.txt", "text", count)
    lines = (json.dumps({"text": line}) + "\n" for line in plain.read_text().splitlines())
    (folder / "a.jsonl").write_text("".join(lines))
    return folder


def sequences(folder, count, rng):
    return [rng.random((length, 6), np.float32) for length in rng.integers(5, 90, count)]


def columns(folder, count, rng):
    numbers = {"y": rng.integers(9, size=count), "user": rng.integers(count // 20, size=count)}
    return {"x": rng.random((count, 19), np.float32), **numbers}
