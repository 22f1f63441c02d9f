"""The five guarantees, on every source.

A source joins by a function here. It writes any files into `folder`, and returns a function that
makes the source from cache options, the field to check, and what each row holds there.

Each source goes both ways to the device: with no sharding, which on a single CPU has shortcuts, and
with one, as to an accelerator.
"""

import io
import json
import pickle
import tarfile

import cloudpickle
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import xarray
from PIL import Image

import jaxbatch as jb
from tests.devices import copies_to_devices, sharding_for
from tests.helpers import plain, rows_of, write_files, write_shard
from tests.texts import reference_encoder, sentences, write_json_lines, write_tokenizer
from tests.tf_files import serialized, write_tfds, write_tfrecord

RNG = np.random.default_rng(0)
FIXED = RNG.integers(1, 256, (23, 48), np.uint8)
RAGGED = [RNG.integers(1, 60_000, length, np.uint16) for length in RNG.integers(1, 40, 23)]
NAMES = [f"{row // 8}/{row:02}" for row in range(23)]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def arrays(folder):
    np.savez_compressed(folder / "a.npz", x=FIXED[:9])
    with h5py.File(folder / "b.h5", "w") as file:
        file.create_dataset("x", data=FIXED[9:], chunks=(4, 48), compression="gzip")
    return lambda **cache: jb.Arrays(folder / "*", **cache), "x", FIXED


@case
def records(folder):
    items = [{"x": row, "name": name} for row, name in zip(RAGGED, NAMES, strict=True)]
    return lambda: jb.Records(items, lengths=[len(row) for row in RAGGED]), "x", RAGGED


@case
def sequences(folder):
    return lambda: jb.Sequences(RAGGED), "features", RAGGED


@case
def file_blocks(folder):
    write_files(folder, {"a.x": FIXED[:9].tobytes(), "b.y": FIXED[9:].tobytes()})
    return lambda **cache: jb.FileBlocks(folder, block_size=48, **cache), "block", FIXED


@case
def files(folder):
    write_files(folder, {name: row.tobytes() for name, row in zip(NAMES, FIXED, strict=True)})
    return (
        lambda **cache: jb.map_rows(
            jb.Files(folder, **cache), lambda row, rng: {"x": np.frombuffer(row["data"], np.uint8)}
        ),
        "x",
        FIXED,
    )


@case
def npy_folder(folder):
    for row, values in enumerate(RAGGED):
        np.save(folder / f"{row:02}.npy", values)
    return lambda **cache: jb.NpyFolder(folder, **cache), "features", RAGGED


@case
def token_shards(folder):
    write_shard(folder / "a.h5", [{"token_ids": row} for row in RAGGED])
    return lambda **cache: jb.TokenShards(folder, **cache), "input_ids", RAGGED


@case
def token_file(folder):
    tokens = np.concatenate(RAGGED)[: 23 * 8 + 1]
    tokens.tofile(folder / "a.bin")
    rows = [tokens[at : at + 9] for at in range(0, 23 * 8, 8)]
    return (
        lambda **cache: jb.TokenFile(folder / "a.bin", 8, dtype="uint16", **cache),
        "tokens",
        rows,
    )


@case
def table(folder):
    pq.write_table(pa.table({"x": RAGGED, "name": NAMES}), folder / "a.parquet", row_group_size=5)
    return lambda **cache: jb.Table(folder / "a.parquet", **cache), "x", RAGGED


@case
def table_with_json(folder):
    write_json_lines(folder / "a.jsonl", [{"x": row.tolist()} for row in RAGGED])
    return lambda **cache: jb.Table(folder / "a.jsonl", dtypes={"x": "u2"}, **cache), "x", RAGGED


@case
def tokenize(folder):
    model, texts = write_tokenizer(folder / "model"), sentences(23, longest=6)
    path = write_json_lines(folder / "a.jsonl", [{"text": text} for text in texts])
    rows = [*map(np.uint16, map(reference_encoder(model), texts))]

    def make(**cache):
        return jb.tokenize(jb.Table(path, **cache), model, eos=False, **cache)

    return make, "input_ids", rows


@case
def tars(folder):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for name, row in zip(NAMES, FIXED, strict=True):
            member, content = tarfile.TarInfo(f"{name}.npy"), io.BytesIO()
            np.save(content, row)
            member.size = content.tell()
            archive.addfile(member, io.BytesIO(content.getvalue()))
    return lambda **cache: jb.Tars(folder / "a.tar", **cache), "npy", FIXED


@case
def tf_examples(folder):
    rows = [row.astype(np.int32) for row in RAGGED]
    write_tfrecord(folder / "a.tfrecord", [serialized({"x": row}) for row in rows])
    return lambda **cache: jb.TFExamples(folder, **cache), "x", rows


@case
def tf_examples_with_tfds(folder):
    rows = [(row.tobytes(), 0) for row in FIXED]
    write_tfds(folder, {"all": [rows[:9], rows[9:]]}, ["one"], "array_record")
    return (
        lambda **cache: jb.map_rows(
            jb.TFExamples(folder, **cache),
            lambda row, rng: {"x": np.frombuffer(row["image"], "u1")},
        ),
        "x",
        FIXED,
    )


@case
def table_with_a_width(folder):
    table(folder)
    return lambda **cache: jb.Table(folder / "a.parquet", width=40, **cache), "x", RAGGED


@case
def table_with_a_stack(folder):
    columns = {"age": FIXED[:, 0], "kind": [name[0] for name in NAMES]}
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=5)
    options = {"categories": ["kind"], "stack": {"x": ["age", "kind"]}}
    rows = np.float32([FIXED[:, 0], np.arange(23) // 8]).T
    return lambda **cache: jb.Table(folder / "a.parquet", **options, **cache), "x", rows


@case
def audio_with_samples(folder):
    clips = [(row / 2**16).astype(np.float32) for row in RAGGED]
    pq.write_table(pa.table({"array": clips, "sampling_rate": [8000] * 23}), folder / "a.parquet")
    return lambda **cache: jb.Audio(jb.Table(folder / "a.parquet", **cache), 8000), "audio", clips


@case
def tars_with_counts(folder):
    tars(folder)
    return lambda **cache: jb.Tars(folder / "a.tar", counts=23, **cache), "npy", FIXED


@case
def windows(folder):
    np.savez(folder / "a.npz", x=FIXED)
    rows = [FIXED[at : at + 4] for at in range(20)]
    return lambda **cache: jb.Windows(folder / "a.npz", 4, **cache), "x", rows


@case
def arrays_with_zarr(folder):
    data = xarray.Dataset({"x": (("time", "place"), FIXED)})
    chunks = {"x": {"chunks": (4, 48)}}
    data.to_zarr(folder / "a.zarr", encoding=chunks, consolidated=False)
    return lambda **cache: jb.Arrays(folder / "a.zarr", **cache), "x", FIXED


@case
def windows_with_offsets(folder):
    arrays_with_zarr(folder)
    rows = [FIXED[[max(at - 1, 0), at, min(at + 5, 22)]] for at in range(23)]
    steps = {"x": [-1, 0, 5]}
    return lambda **cache: jb.Windows(folder / "a.zarr", steps, pad=True, **cache), "x", rows


@case
def images(folder):
    pixels = FIXED.reshape(23, 4, 4, 3)
    for name, picture in zip(NAMES, pixels, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / f"{name}.png")
    return lambda **cache: jb.Images(folder, 4, **cache), "image", pixels


@case
def images_with_masks(folder):
    masks = FIXED[:, :16].reshape(23, 4, 4)
    for row, mask in enumerate(masks):
        Image.fromarray(mask).save(folder / f"{row}.png")
        Image.fromarray(mask).save(folder / f"{row}.jpg")
    rows = {"id": np.arange(23), "bbox": np.tile([1, 1, 2, 2], (23, 1))}
    options = {"path": f"{folder}/{{id}}.jpg", "masks": {"mask": f"{folder}/{{id}}.png"}}
    options |= {"boxes": "bbox", "views": 2, "crop": "random", "area": (1, 1), "ratio": (1, 1)}
    return lambda **cache: jb.Images(rows, 4, **options, **cache), "mask", np.stack([masks] * 2, 1)


@case
def audio_with_segments(folder):
    clips = [(row / 2**16).astype(np.float32) for row in RAGGED]
    soundfile.write(folder / "0.wav", np.concatenate(clips), 8000, "FLOAT")
    edges = np.cumsum([0, *map(len, clips)]) / 8000
    rows = {"id": np.zeros(23, int), "from": edges[:-1], "to": edges[1:]}
    options = {"path": f"{folder}/{{id}}.wav", "start": "from", "end": "to"}
    return lambda **cache: jb.Audio(rows, 8000, **options, **cache), "audio", clips


@case
def audio(folder):
    clips = [(row / 2**16).astype(np.float32) for row in RAGGED]
    for name, clip in zip(NAMES, clips, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        soundfile.write(folder / f"{name}.wav", clip, 8000, "FLOAT")
    return lambda **cache: jb.Audio(folder, 8000, **cache), "audio", clips


@case
def derived(folder):
    make, field, _ = table(folder)

    def wrapped(**cache):
        halves = [jb.subset(make(**cache), rows) for rows in (range(10), range(22, 9, -1))]
        return jb.mix([jb.concat(halves), jb.split(make(**cache), 0.01, by="name")[1]])

    held_out = jb.split(make(), 0.01, by="name")[1].source_rows([0])[0]
    return wrapped, field, [*RAGGED[:10], *RAGGED[:9:-1], RAGGED[held_out]]


def test_every_source_has_a_case():
    classes = [value for name in jb.__all__ if isinstance(value := getattr(jb, name), type)]
    names = {c.__name__.lower() for c in classes if hasattr(c, "fetch")} | {"tokenize"}
    assert names == {name.partition("_with_")[0].replace("_", "") for name in CASES} - {"derived"}


def types_of(tree):
    return [(array.shape, array.dtype) for array in jax.tree.leaves(tree)]


# With no cache at all, each read of an example parses its neighbours too, and rightly warns.
THRASHES = pytest.mark.filterwarnings("ignore:The data does not fit in the cache")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[THRASHES] * name.endswith("tfds")) for name in CASES]
)
def test_the_five_guarantees(tmp_path, name):
    make, field, rows = CASES[name](tmp_path)
    on_disk, varies = any(tmp_path.iterdir()), len({len(row) for row in rows}) > 1
    uncached = {"cache_bytes": 0, "cache_dir": False} if on_disk else {}
    options = {"batch_size": 4, "seed": 3} | ({"buckets": 2} if varies else {})
    sharded = options | {"sharding": sharding_for(4)}
    loaders = [loader := jb.Loader(make(), **options), jb.Loader(make(), **sharded)]
    specs = [own.specs for own in loaders]
    epochs = [list(own) for own in loaders for _ in range(2)]
    runs = [*epochs[0], *epochs[1]], [*epochs[2], *epochs[3]]
    batches, values = [*runs[0], *runs[1]], [plain(batch) for batch in runs[0]]

    # 1. A batch depends on its step alone, and not on devices, workers, caches or resuming.
    assert [plain(batch) for batch in runs[1]] == values
    alone = jb.Loader(make(**uncached), prefetch=0, **sharded)
    with copies_to_devices() as copies:
        first = list(alone.stream(0, 3))
    assert [plain(batch) for batch in first] == values[:3]
    for settings in sharded | {"workers": 3}, options | {"workers": 1, "processes": True}:
        with jb.Loader(make(), **settings) as resumed:
            resumed.load_state_dict(json.loads(json.dumps(alone.state_dict())))
            assert [plain(batch) for batch in resumed.stream(stop=len(values))] == values[3:]
            assert plain(resumed[1]) == values[1]

    # 2. Every shape was known before step 0.
    for known, run in zip(specs, runs, strict=True):
        assert len(known) <= 2
        assert all(types_of(batch) in map(types_of, known) for batch in run)

    # 3. The data is as narrow on the wire as it is stored, and a worker gets no copy of the cache.
    for (_, *sent), batch in zip(copies, first, strict=True):
        assert types_of(sent) == types_of(batch.fields)
    assert {batch[field].dtype for batch in batches} == {rows[0].dtype}
    assert len(cloudpickle.dumps(loader.source)) < len(cloudpickle.dumps(make())) + 300
    assert len(pickle.loads(cloudpickle.dumps(loader.source))) == len(rows)

    # 4. Every example comes once an epoch, and filler is flagged.
    assert [sorted(rows_of(epoch)) for epoch in epochs] == [list(range(len(rows)))] * 4

    # 5. No value is wrong, and a file that is cut short stops the run.
    for batch in batches:
        for found, row in zip(np.asarray(batch[field]), batch.index.tolist(), strict=True):
            expected = rows[row] if row >= 0 else found[:0]
            np.testing.assert_array_equal(found[: len(expected)], expected)
            assert not found[len(expected) :].any()
    if on_disk:
        masking = [jb.Loader(make(**uncached), on_error="mask", **o) for o in (options, sharded)]
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            path.write_bytes(path.read_bytes()[:-1])
        # The pictures that `path=` names are first seen when they are read.
        cause = "fails on rows that it gave before" if "masks" in name else "was changed"
        for own in masking:
            with pytest.raises(jb.DataError, match=cause):
                list(own)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("name", ["arrays", "file_blocks", "files", "tars", "windows", "images"])
def test_rows_of_one_size_are_read_into_memory_that_jax_can_share(tmp_path, name, cached):
    make, field, _ = CASES[name](tmp_path)
    source = make() if cached else make(cache_bytes=0)
    for whole in source, jb.concat([source, source]):
        loader = jb.Loader(whole, 4, drop_last=True, prefetch=0, sharding=sharding_for(4))
        with copies_to_devices() as copies:
            *_, batch = loader.stream(0, 20)
        at = 1 + sorted(batch.keys()).index(field)  # after the bookkeeping
        assert [sent[at].ctypes.data % 64 for sent in copies] == [0] * 20
