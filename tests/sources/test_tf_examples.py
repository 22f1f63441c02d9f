import gzip
import json
import shutil
import struct

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.formats.records.examples import indexing, record_files, shards
from tests.helpers import DATA, plain, read_all, rows_of
from tests.texts import reference_encoder, sentences, write_tokenizer
from tests.tf_files import (
    checksum,
    framed,
    serialized,
    write_array_record,
    write_pets,
    write_tfds,
    write_tfrecord,
)

RNG = np.random.default_rng(0)
ROWS = [
    {
        "n": [n],
        "ids": RNG.integers(-9, 70_000, n % 7).tolist(),
        "x": [n / 4, 0.5],
        "large": [RNG.bytes(700 + n)],
        "small": [b"s%d" % n],
    }
    for n in range(60)
]
RECORDS = [*map(serialized, ROWS)]
WRITERS = {
    "a.tfrecord": write_tfrecord,
    "a.tfrecord.gz": write_tfrecord,
    "a.array_record": write_array_record,
    "grouped.array_record": lambda path, records: write_array_record(path, records, 8),
}
EXPECTED = json.loads((DATA / "tfds" / "expected.json").read_text())
READABLE = sorted(EXPECTED["test"][0].keys() - {"decoded", "nested", "free", "depth"})
AS_TFDS = {"maybe": -(2**31)}


@pytest.fixture(autouse=True)
def _several_runs_a_file(monkeypatch):
    monkeypatch.setattr(record_files, "RUN_BYTES", 5000)
    monkeypatch.setattr(shards, "RUN_BYTES", 5000)
    monkeypatch.setattr(shards, "_MOST_STRETCH", 2)


def source_of(folder, rows, name="a.tfrecord", **options):
    return jb.TFExamples(write_tfrecord(folder / name, map(serialized, rows)), **options)


def as_lists(fields):
    """Returns rows as `ROWS` has them."""
    columns = {
        name: [[own] if isinstance(own, bytes) else np.ravel(own).tolist() for own in values]
        for name, values in fields.items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def test_a_file_that_tensorflow_wrote():
    source = jb.TFExamples(DATA / "tfds" / "plain.tfrecord.gz")
    assert repr(source) == "TFExamples(5 rows, ids=int32[T], n=int32, name=bytes, x=float32[2])"
    assert as_lists(read_all(source)) == [
        {"n": [n], "ids": [-1, 300, 2**31 - 1, 7][:n], "x": [n / 4, -1.5], "name": [b"n%d" % n]}
        for n in range(5)
    ]


@pytest.mark.filterwarnings("ignore:The data does not fit in the cache")
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_any_rows_wherever_it_lies(web, name, remote, cached):
    for number, part in enumerate([RECORDS[:35], [], RECORDS[35:]]):
        WRITERS[name](web.folder / f"{number}{name}", part)
    paths = [f"{web.url if remote else web.folder}/{number}{name}" for number in range(3)]
    source = jb.TFExamples(paths, **({} if cached else {"cache_bytes": 0, "cache_dir": False}))
    rows = [59, 0, 34, 35, 7, 7, 20]
    assert as_lists(source.read(rows)) == [ROWS[row] for row in rows]
    assert as_lists(read_all(source)) == ROWS
    assert source.locate(36) == (paths[2], 1)
    assert source.fingerprint() == source_of(web.folder, ROWS).fingerprint()


@pytest.mark.parametrize("name", ["a.tfrecord", "a.array_record"])
def test_a_second_run_parses_nothing_and_pictures_are_not_copied(tmp_path, monkeypatch, name):
    rows = [row | {"large": [row["large"][0] * 50]} for row in ROWS]
    path = WRITERS[name](tmp_path / name, map(serialized, rows))
    monkeypatch.setattr(record_files, "RUN_BYTES", 2**21)
    jb.TFExamples(path, cache_dir=tmp_path / "cache")
    monkeypatch.delattr(indexing, "parse")
    assert as_lists(read_all(jb.TFExamples(path, cache_dir=tmp_path / "cache"))) == rows
    assert sum(own.stat().st_size for own in tmp_path.glob("cache/*/*")) < 60 * 700


def test_a_file_that_was_written_again_is_read_anew(tmp_path):
    assert [source_of(tmp_path, [{"n": [n]}])[0]["n"] for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.array_record"])
def test_a_damaged_record_is_a_bad_row(tmp_path, name):
    plain_name = name.removesuffix(".gz")
    data = bytearray(WRITERS[name](tmp_path / plain_name, RECORDS).read_bytes())
    data[data.index(ROWS[41]["large"][0][300:320])] ^= 1
    (tmp_path / name).write_bytes(gzip.compress(data) if name != plain_name else data)
    source = jb.TFExamples(tmp_path / name, label="n", classes=range(60))
    with pytest.raises(jb.DataError, match=rf"Record 41 of '.*{name}' is damaged: its checksum"):
        jb.Loader(source, 8)
    with pytest.warns(UserWarning, match="Record 41"):
        batches = list(jb.Loader(source, 64, on_error="mask"))
    assert sorted(rows_of(batches)) == [row for row in range(60) if row != 41]
    assert read_all(jb.subset(source, [40, 42]))["x"].tolist() == [ROWS[40]["x"], ROWS[42]["x"]]


def with_length(length):
    return (header := struct.pack("<Q", length)) + checksum(header) + bytes(99)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz"])
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (framed(RECORDS[0])[:-1], "is cut off, short of its"),
        (framed(RECORDS[0])[:5], "is cut off"),
        (b"\x01" + framed(RECORDS[0])[1:], "has a damaged length"),
        (with_length(2**31 - 1), "is cut off, short of its 2,147,483,647 bytes"),
        (with_length(2**62), "claims to have 4,611,686,018,427,387,904 bytes"),
    ],
    ids=range(5),
)
def test_a_broken_frame_names_its_file_and_number(tmp_path, name, ending, message):
    data = (good := b"".join(map(framed, RECORDS[:20]))) + ending
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    with pytest.raises(jb.DataError, match=f"Record 20 of '.*', at byte {len(good):,}, {message}"):
        jb.TFExamples(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"), [("a.tfrecord.gz", "cannot be inflated"), ("a.array_record", "cut off")]
)
def test_a_cut_container_is_refused(tmp_path, name, message):
    path = WRITERS[name](tmp_path / name, RECORDS)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(jb.DataError, match=f"{name}'.* {message}"):
        jb.TFExamples(path)


def test_what_holds_no_examples_is_refused(tmp_path):
    path = tmp_path / "a.tfrecord"
    for records, message in [
        ([b"plain text"] * 3, "Record 0 .* is not a tf.train.Example, and 3 of its first 3"),
        ([RECORDS[0] + b"\x12\x00"], "SequenceExamples"),
        ([], "no records"),
        ([b""], "no features"),
        ([serialized({str(n): [n] for n in range(1001)})], "over 1,000 features"),
    ]:
        with pytest.raises(jb.DataError, match=message):
            jb.TFExamples(write_tfrecord(path, records))
    assert jb.TFExamples(path, fields=["7"])[0] == {"7": 7}
    path.write_text("id,label\n1,2\n")
    with pytest.raises(jb.DataError, match="begins with b'id,label"):
        jb.TFExamples(path)


def test_features_that_some_records_lack(tmp_path):
    rows = [{"n": [1], "ids": [1, 2], "b": [b"x"]}, {"ids": []}, {"n": [3], "never": []}] * 200
    source = source_of(tmp_path, rows)
    assert source.fields == ("b", "ids", "n")
    assert source.lengths[:3].tolist() == [2, 0, 0]
    assert source.read([0, 2])["b"].tolist() == [b"x", None]
    with pytest.raises(jb.DataError, match=r"Record 4 .* lacks 'n'.* missing=\{'n': 0\}"):
        source.read([4])
    for value in -1, 7:
        filled = jb.TFExamples(source.files, missing={"n": value})
        assert read_all(filled)["n"].tolist() == [1, value, 3] * 200
    with pytest.raises(jb.DataError, match="1,200 records lack 'n', such as record 1 of"):
        source_of(tmp_path, rows * 6)


def test_a_feature_of_two_kinds_is_refused_unless_it_is_left_out(tmp_path):
    rows = [{"n": [1], "x": [1]}, {"n": [2], "x": [0.5]}]
    with pytest.raises(jb.DataError, match=r"'x' has floats in record 1 .* integers in record 0"):
        source_of(tmp_path, rows)
    assert source_of(tmp_path, rows, fields=["n"])[1] == {"n": 2}
    with pytest.raises(ValueError, match=r"Unknown feature 'N'. Use one of 'n', 'x'"):
        source_of(tmp_path, rows, fields=["N"])


def test_wide_integers_and_lists_of_bytes_stay_on_the_host(tmp_path):
    rows = [row | {"id": [n], "words": [b"w"] * (n % 3)} for n, row in enumerate(ROWS)]
    rows[50]["id"] = [2**40]
    source = source_of(tmp_path, rows, fields=["id", "words", "n"])
    assert read_all(source)["id"].tolist() == [row["id"][0] for row in rows]
    assert read_all(source)["words"].tolist() == [row["words"] for row in rows]
    assert set(jb.Loader(source, 4)[0].keys()) == {"n"}


def test_labels_are_numbered_alike_in_all_splits(tmp_path):
    rows = [{"kind": [kind]} for kind in (b"dog", b"cat", b"eel", b"dog")]
    train = source_of(tmp_path, rows, "train-00000-of-00001", label="kind")
    assert (train.classes, train.fields) == (("cat", "dog", "eel"), ("label",))
    assert read_all(train)["label"].tolist() == [1, 0, 2, 1]
    with pytest.raises(jb.DataError, match="lacks 'cat', which"):
        source_of(tmp_path, rows[2:], "test-00000-of-00001", label="kind")
    test = jb.TFExamples(tmp_path / "test*", label="kind", classes=train.classes)
    assert read_all(test)["label"].tolist() == [2, 1]
    with pytest.raises(ValueError, match="'ids' holds lists"):
        source_of(tmp_path, ROWS, label="ids")


def test_a_folder_must_hold_one_whole_split(tmp_path):
    for name in "train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001":
        write_tfrecord(tmp_path / name, RECORDS[:3])
    (tmp_path / "train-00000-of-00002.idx").write_text("0 12\n")
    for paths in tmp_path, tmp_path / "*":
        with pytest.raises(jb.DataError, match="would train on its held-out data"):
            jb.TFExamples(paths)
    (tmp_path / "test-00000-of-00001").unlink()
    assert len(jb.TFExamples(tmp_path)) == len(jb.TFExamples(tmp_path / "*")) == 6
    with pytest.raises(ValueError, match="split is for a folder that has TFDS's"):
        jb.TFExamples(tmp_path, split="train")
    (tmp_path / "train-00001-of-00002").unlink()
    with pytest.raises(jb.DataError, match="only 1 of the shards"):
        jb.TFExamples(tmp_path)


def test_text_is_tokenized(tmp_path):
    model, texts = write_tokenizer(tmp_path / "model"), sentences(9, longest=6)
    source = source_of(tmp_path, [{"text": [text.encode()]} for text in texts])
    found = read_all(jb.tokenize(source, model, eos=False))["input_ids"]
    assert [row.tolist() for row in found] == [*map(reference_encoder(model), texts)]


def as_json(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    return json.loads(json.dumps(value, default=bytes.hex))


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_that_tfds_wrote_gives_what_tfds_reads(form, split):
    source = jb.TFExamples(DATA / "tfds" / form, split=split, fields=READABLE, missing=AS_TFDS)
    fields = read_all(source)
    assert fields.pop("sound/sampling_rate").tolist() == [8000] * len(source)
    sounds = [(own * 2**15).tolist() for own in read_all(jb.Audio(source, 8000))["audio"]]
    assert sounds == [row["sound"] for row in EXPECTED[split]]
    for name, values in fields.items():
        is_text = name in ("caption", "words", "text/de", "text/en")
        values = [np.char.encode(np.array(own, str)) if is_text else own for own in values]
        assert [*map(as_json, values)] == [row[name] for row in EXPECTED[split]], name
    assert [*fields] == READABLE
    assert (source.splits, source.classes) == ({"train": 7, "test": 2}, ("cat", "dög", "sea lion"))
    assert (source.class_names["objects/label"], source.class_names["coarse"]) == (
        ("a", "b"),
        ("0", "1"),
    )
    images = jb.Images(source, 4, field="image", boxes="objects/bbox", box_format="yxyx")
    batch = jb.Loader(images, 7, order="sequential")[0]
    assert batch["image"][: len(source)].tolist() == [row["decoded"] for row in EXPECTED[split]]
    types = {n: (str(batch[n].dtype), batch[n].shape[-1]) for n in ("pixels", "zipped", "flag")}
    assert types == {"pixels": ("uint8", 4), "zipped": ("int16", 2), "flag": ("bool", 7)}
    assert (batch["objects/bbox"].shape[::2], batch["pose"].shape) == ((7, 4), (7, 2, 3))


def test_what_a_tfds_folder_cannot_give_is_named():
    folder = DATA / "tfds" / "tfrecord"
    message = (
        r"'depth' is a picture of float32 and 'free' has the .* 'nested' is a .* fields=\['cap"
    )
    with pytest.raises(jb.DataError, match=message):
        jb.TFExamples(folder, split="train")
    with pytest.raises(ValueError, match=r"may lack 'maybe'.* missing=\{'maybe': 0\}"):
        jb.TFExamples(folder, split="train", fields=READABLE)
    with pytest.raises(ValueError, match=r"one of 'train', 'test', but it is None"):
        jb.TFExamples(folder)
    with pytest.raises(ValueError, match=r"use jb\.split"):
        jb.TFExamples(folder, split="train[:80%]")
    with pytest.raises(jb.DataError, match="several data sets"):
        jb.TFExamples(folder.parent, split="train")
    source = jb.TFExamples(folder, split="test", fields=["objects"], label="coarse")
    assert source.fields == ("objects/bbox", "objects/label", "label")
    assert read_all(source)["label"].tolist() == [row["coarse"] for row in EXPECTED["test"]]


def test_classes_renumber_those_of_tfds(tmp_path):
    source = jb.TFExamples(write_pets(tmp_path), split="test", classes=["eel", "dog", "cat"])
    assert read_all(source)["label"].tolist() == [2, 1] * 4
    assert source.class_names == {"label": ("eel", "dog", "cat")}
    (tmp_path / "label.labels.txt").unlink()
    unnamed = jb.TFExamples(tmp_path, split="test", classes=["red", "blue"])
    assert (unnamed.classes, unnamed[1]["label"]) == (("red", "blue"), 1)


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_shards_are_indexed_when_needed_and_their_counts_checked(tmp_path, form):
    folder = write_pets(tmp_path / "pets" / "1.0.0", form)
    shutil.copy(*folder.glob("*-test.*"), folder / f"pets-train.{form}-00001-of-00002")
    loader = jb.Loader(
        jb.TFExamples(tmp_path, split="train"), 8, order="sequential", on_error="mask"
    )
    assert (len(loader), loader[1]["label"].tolist()) == (4, [0, 1] * 4)
    assert loader.state_dict()
    with pytest.raises(jb.DataError, match=r"00001-of-00002' has 8 records, but .* gives it 16"):
        loader[2]
    (folder / f"pets-train.{form}-00001-of-00002").unlink()
    with pytest.raises(jb.DataError, match="lacks 'pets-train"):
        jb.TFExamples(folder, split="train")


def test_a_record_that_does_not_suit_its_tfds_features_is_a_bad_row(tmp_path):
    write_tfds(tmp_path, {"all": [[(b"", 0)] * 6]}, ["cat"])
    labels = [[1], [1, 2], [0.5], None, [2**40], [2]]
    rows = [
        {"image": [b"%d" % n]} | ({"label": own} if own else {}) for n, own in enumerate(labels)
    ]
    write_tfrecord(*tmp_path.glob("*-all.*"), map(serialized, rows))
    source = jb.TFExamples(tmp_path)
    assert as_lists(source.read([5, 0])) == [rows[5], rows[0]]
    messages = "has 2 values in 'label'", "has floats in", "lacks 'label'", "has a .* not fit int32"
    for row, message in enumerate(messages, 1):
        with pytest.raises(jb.DataError, match=f"Record {row} of .* {message}"):
            source.read([row])
    assert jb.TFExamples(tmp_path, missing={"label": -1})[3]["label"] == -1


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_a_remote_tfds_folder_gives_the_same_batches(web, form):
    write_pets(web.folder / "pets", form)

    def batches(root):
        source = jb.Images(jb.TFExamples(f"{root}/pets", split="train"), 8)
        return [*map(plain, jb.Loader(source, 8, order=jb.BlockShuffle(window=1)))]

    assert batches(web.url) == batches(web.folder)
