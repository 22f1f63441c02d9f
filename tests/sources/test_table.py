import ast
import datetime
import decimal
import io
import pickle
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import jaxbatch as jb
from jaxbatch.errors import DataError
from tests.helpers import plain, rows_of, run_python, slow_pad

ROWS = 60


def records(count=ROWS):
    rng = np.random.default_rng(0)
    return [
        {
            "ids": rng.integers(1, 999, rng.integers(12)).tolist(),
            "pose": rng.integers(9, size=(rng.integers(1, 5), 2)).tolist(),
            "embedding": rng.integers(9, size=3).astype(float).tolist(),
            "x": row / 4,
            "flag": row % 3 == 0,
            "id": 2**40 * (row == count - 2) + row,
            "text": "é" * (row % 4),
            "raw": bytes([row % 256]) * (row % 3),
            "words": [f"w{n}" for n in range(row % 3)],
            "jagged": [[1] * n for n in range(row % 4)],
            "box": {"w": row, "who": f"speaker {row % 7}"},
            "day": datetime.date(2024, 1, 1) + datetime.timedelta(row),
        }
        for row in range(count)
    ]


def listed(fields):
    def python(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return {name: [python(value) for value in values] for name, values in fields.items()}


def whole(source):
    return listed(source.read(range(len(source))))


def parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def arrow(path, table, opener, compression=None):
    with opener(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table, max_chunksize=17)
    return path


def written(form, table, folder):
    path = folder / "data"
    library = form.split()[0]
    module = pytest.importorskip(library) if library in ("pandas", "polars", "datasets") else None
    match form:
        case "table":
            return table
        case "chunks":
            return pa.Table.from_batches(table.to_batches(7))
        case "parquet":
            pq.write_table(table, path, row_group_size=17)
        case "shards":
            for n, start in enumerate(range(0, len(table), 25)):
                parquet(path / f"train-{n}.parquet", table.slice(start, 25), row_group_size=9)
            parquet(path / "train-9.parquet", table.slice(0, 0))
        case "file" | "stream" | "file lz4" | "stream zstd":
            opener = pa.ipc.new_file if library == "file" else pa.ipc.new_stream
            arrow(path, table, opener, *form.split()[1:])
        case "pandas":
            return module.DataFrame(table.to_pylist())
        case "pandas parquet":
            module.DataFrame(table.to_pylist(), index=np.arange(ROWS) ** 2).to_parquet(path)
        case "polars":
            return module.from_arrow(table)
        case "polars parquet":
            module.from_arrow(table).write_parquet(path, row_group_size=17)
        case "polars ipc":
            module.from_arrow(table).write_ipc(path)
        case "datasets":
            return module.Dataset(table)
        case "datasets parquet":
            module.Dataset(table).to_parquet(path)
        case "datasets folder":
            module.Dataset(table).save_to_disk(path, num_shards=3)
    return path


FORMS = ["table", "chunks", "parquet", "shards", "file", "stream", "file lz4", "stream zstd"]
FORMS += ["pandas", "pandas parquet", "polars", "polars parquet", "polars ipc"]
FORMS += ["datasets", "datasets parquet", "datasets folder"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_that_were_written(form, tmp_path):
    rows = records()
    table = pa.Table.from_pylist(rows)
    data, chosen = written(form, table, tmp_path), [59, 0, 16, 17, 18, 58, 0, 33]
    for row in rows:
        row.update({f"box/{name}": value for name, value in row.pop("box").items()})
    expected = {name: [rows[row][name] for row in chosen] for name in rows[0]}
    for cache in {"cache_bytes": 0}, {"cache_dir": False}:
        source = jb.Table(data, **cache)
        assert listed(source.read(chosen)) == expected
    assert listed(pickle.loads(pickle.dumps(source)).read(chosen)) == expected
    assert source.fingerprint() == jb.Table(table).fingerprint()
    assert source.lengths["ids"].tolist() == [len(row["ids"]) for row in rows]
    fields = source.read([0])
    assert set(source.time_axes) == {"ids", "pose"}
    assert fields["embedding"].shape == (1, 3)
    hosts = {name for name, values in fields.items() if values.dtype.kind in "OM"}
    assert hosts == {"id", "text", "raw", "words", "jagged", "box/who", "day"}


def test_the_fingerprint_is_fixed_and_tells_tables_apart():
    columns = {"ids": [[1], [2, 3], [4]], "text": ["a", "b", "c"], "y": ["u", "v", "u"]}
    changes = [{}, {"ids": [[1], [2], [4, 3]]}, {"text": [*"abd"]}, {"y": [*"vuu"]}]
    found = [jb.Table(columns | change, label="y").fingerprint() for change in changes]
    assert len(set(found)) == 4
    assert found[0] == "65fcaeeed37c3e6a755f9606321de393"


PAIRS = [[1, 2], [3, 4], [5, 6]]
WHEN = datetime.datetime(2024, 5, 6, 7, 8, 9)
TYPES = {
    "large list": (pa.array([[1], [], [2, 3]], pa.large_list(pa.uint16())), None),
    "list view": (pa.array([[1], [], [2, 3]], pa.list_view(pa.int8())), None),
    "fixed list": (pa.array(PAIRS, pa.list_(pa.float32(), 2)), None),
    "nested fixed": (pa.array([PAIRS] * 3, pa.list_(pa.list_(pa.int32(), 2))), None),
    "text view": (pa.array(["a", "a long text, past twelve bytes", ""], pa.string_view()), None),
    "bytes view": (pa.array([b"a", b"b" * 20, b""], pa.binary_view()), None),
    "fixed bytes": (pa.array([b"ab", b"cd", b"ef"], pa.binary(2)), None),
    "dictionary": (pa.array(["u", "v", "u"]).dictionary_encode(), None),
    "half": (pa.array(np.array([0.5, 1, 2], np.float16)), None),
    "uint64": (pa.array([2**64 - 1, 0, 1], pa.uint64()), None),
    "wide lists": (pa.array([[2**40], [], [1, 2]]), None),
    "timestamp": (pa.array([WHEN] * 3, pa.timestamp("ms", "Asia/Tokyo")), [WHEN] * 3),
    "duration": (pa.array([datetime.timedelta(seconds=n) for n in range(3)]), None),
    "time": (pa.array([datetime.time(1, 2)] * 3, pa.time32("ms")), ["01:02:00.000"] * 3),
    "decimal": (pa.array([decimal.Decimal("0.30")] * 3), [0.3] * 3),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([PAIRS] * 3)), [PAIRS] * 3),
}


@pytest.mark.parametrize("name", TYPES)
def test_arrow_types(name, tmp_path):
    array, expected = TYPES[name]
    table = pa.table({"v": array})
    for data in table, parquet(tmp_path / "a.parquet", table):
        for cache_bytes in 0, 2**20:
            found = listed(jb.Table(data, cache_bytes=cache_bytes).read([2, 0, 1]))["v"]
            assert found == [(expected or array.to_pylist())[row] for row in (2, 0, 1)]


def test_lists_of_structs_and_maps_give_a_list_for_each_member(tmp_path):
    things = [[{"kind": 3, "name": "cat"}, {"kind": 4, "name": "dog"}], []]
    scores = pa.array([[("a", 1)], [("b", 2), ("c", 3)]], pa.map_(pa.string(), pa.int8()))
    columns = {"things": things, "scores": scores, "a.b": [1, 2], "a": [{"b": 7}, {"b": 8}]}
    for data in columns, parquet(tmp_path / "a.parquet", columns):
        assert whole(jb.Table(data)) == {
            "things/kind": [[3, 4], []],
            "things/name": [["cat", "dog"], []],
            "scores/key": [["a"], ["b", "c"]],
            "scores/value": [[1], [2, 3]],
            "a.b": [1, 2],
            "a/b": [7, 8],
        }
        assert jb.Table(data, fields=["things", "a/b"]).fields == (
            "things/kind",
            "things/name",
            "a/b",
        )


def test_files_may_differ_in_order_and_width(tmp_path):
    parquet(tmp_path / "0.parquet", {"a": pa.array([1], pa.int8()), "b": [[1.5]]})
    parquet(tmp_path / "1.parquet", {"b": [[2, 3]], "a": pa.array([70_000], pa.uint64())})
    parquet(tmp_path / "2.parquet", {"b": [None], "a": [None]})
    source = jb.Table(tmp_path, missing={"a": -1, "b": []})
    assert whole(source) == {"a": [1, 70_000, -1], "b": [[1.5], [2.0, 3.0], []]}
    assert source.read([0])["a"].dtype == np.int64


def test_files_that_disagree_are_named(tmp_path):
    for n in range(3):
        parquet(tmp_path / f"{n}.parquet", {"a": [1], "b": ["x" if n == 1 else 2], f"c{n}": [3]})
    with pytest.raises(DataError, match=r"'b' holds text in .*1\.parquet', but int64 in"):
        jb.Table(tmp_path, fields=["b"])
    with pytest.raises(DataError, match=r"1\.parquet' has no column 'c0'"):
        jb.Table(tmp_path, fields=["c0"])
    with pytest.raises(DataError, match=r"has no column 'A'.*Did you mean 'a'"):
        jb.Table(tmp_path, fields=["A"])
    assert whole(jb.Table(tmp_path, fields=["a"])) == {"a": [1, 1, 1]}


@pytest.mark.parametrize(
    ("values", "missing", "filled"),
    [
        ([1, 2, None, 4], -1, -1),
        ([1.5, 2.5, None, 4.5], 0.5, 0.5),
        ([True, True, None, True], False, False),
        (["a", "b", None, "d"], "?", "?"),
        (["a", "b", None, "d"], None, None),
        ([WHEN, WHEN, None, WHEN], "NaT", None),
        ([[1], [2, 3], None, []], [], []),
        ([[1], [2, 3], [4, None], []], 9, [4, 9]),
        ([[1, 2], [2, 3], None, [4, 5]], 9, [9, 9]),
        ([["a"], [], None, []], [], []),
    ],
)
def test_a_null_is_an_error_unless_it_is_filled(values, missing, filled, tmp_path):
    parquet(tmp_path / "0.parquet", {"v": values[:2]})
    parquet(tmp_path / "1.parquet", {"v": values}, row_group_size=2)
    source = jb.Table(tmp_path)
    assert listed(source.read([5, 1]))["v"] == [values[3], values[1]]
    with pytest.raises(DataError, match=r"'v' has no value in row 2 of .*1\.parquet'.*missing="):
        source.read([0, 4])
    source = jb.Table(tmp_path, missing={"v": missing})
    assert whole(source)["v"] == [*values[:2], *values[:2], filled, values[3]]
    assert not source.faults


def test_a_loader_refuses_nulls_at_once_or_masks_them():
    source = jb.Table({"x": [None if row == 77 else row for row in range(100)]})
    with pytest.raises(DataError, match="'x' has no value in row 77"):
        jb.Loader(source, 10)
    with pytest.warns(UserWarning, match="row 77"):
        rows = rows_of(jb.Loader(source, 10, on_error="mask"))
    assert sorted(rows) == [row for row in range(100) if row != 77]


def test_dtypes_convert_and_check():
    columns = {"volume": [2**40, 1], "ids": [[1], [2, 70_000]], "code": [7, 8]}
    source = jb.Table(columns, dtypes={"volume": "float32", "code": str})
    assert source.read([0])["volume"].dtype == np.float32
    assert whole(source) == columns | {"code": ["7", "8"]}
    assert jb.Table(columns, dtypes={"volume": "int64"}).read([0])["volume"].dtype == np.int64
    with pytest.raises(DataError, match=r"'ids' holds 70000 in row 1 .* does not fit uint16"):
        jb.Table(columns, dtypes={"ids": "uint16"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "x"}, "fields must be a list"),
        ({"missing": 0}, "missing must be a dict"),
        ({"missing": {"z": 0}}, "Unknown field in missing 'z'"),
        ({"missing": {"x": 0.5}}, "missing gives 0.5 for 'x', which holds int64"),
        ({"missing": {"text": 0}}, "missing gives 0 for 'text'"),
        ({"fill": {"x": 1}}, "Unknown list column in fill 'x'"),
        ({"dtypes": {"text": "int32"}}, "pass label='text'"),
        ({"label": "ids", "fields": ["x"]}, "one class a row"),
        ({"label": "text"}, "would replace the column 'label'"),
        ({"label": "price", "fields": ["x"]}, "For regression, leave label out"),
        ({"classes": [0]}, "holds 1 in row 1 of the dict, but classes is"),
        ({"separator": "ab"}, "separator must be one character"),
    ],
)
def test_bad_arguments(options, message):
    columns = {"x": [1, 2], "text": ["a", "b"], "ids": [[1], []], "price": [0.5, 1.0]}
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Table(columns | {"label": [0, 1]}, **options)


@pytest.mark.parametrize(
    ("values", "given", "classes", "numbers"),
    [
        (["b", "a", "b"], None, ("a", "b"), [1, 0, 1]),
        (["b", "a", "b"], ["z", "b", "a"], ("z", "b", "a"), [1, 2, 1]),
        (["10", "9", "2"], None, ("2", "9", "10"), [2, 1, 0]),
        ([5, -1, 3], None, (-1, 3, 5), [2, 0, 1]),
        ([1, 0, 1], ["no", "yes"], ("no", "yes"), [1, 0, 1]),
        ([True, False, True], None, (False, True), [1, 0, 1]),
    ],
)
def test_labels_are_numbered(values, given, classes, numbers):
    source = jb.Table({"x": [1, 2, 3], "y": values}, label="y", classes=given)
    assert (source.classes, whole(source)) == (classes, {"x": [1, 2, 3], "label": numbers})


def test_classes_that_would_be_numbered_wrongly_are_refused(tmp_path):
    with pytest.raises(DataError, match="both 'cat' and 'Cat', as in row 2"):
        jb.Table({"y": ["cat", "dog", "Cat"]}, label="y")
    train = parquet(tmp_path / "train-00000-of-00002.parquet", {"y": [*"abc"]})
    test = parquet(tmp_path / "test-00000-of-00001.parquet", {"y": [*"ca"]})
    assert jb.Table(train, label="y").classes == ("a", "b", "c")
    with pytest.raises(DataError, match=re.escape("Pass classes=['a', 'b', 'c']")):
        jb.Table(test, label="y")
    assert whole(jb.Table(test, label="y", classes=["a", "b", "c"])) == {"label": [2, 0]}


def test_hugging_face_classes_pictures_and_index_map(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        label=datasets.ClassLabel(names=["sad", "glad", "mad"]),
        image=datasets.Image(decode=False),
        ids=datasets.List(datasets.Value("int32")),
        grid=datasets.Array2D((1, 2), "int8"),
    )
    columns = {
        "label": [row % 2 for row in range(20)],
        "image": [{"bytes": bytes([row]), "path": None} for row in range(20)],
        "ids": [None if row == 3 else [row] * row for row in range(20)],
        "grid": [[[row, 0]] for row in range(20)],
    }
    data = datasets.Dataset.from_dict(columns, features)
    data = data.filter(lambda row: row["ids"] is not None).shuffle(0).select(range(12))
    data.to_parquet(tmp_path / "a.parquet")
    for given in data, tmp_path / "a.parquet":
        source = jb.Table(given)
        assert (source.classes, source.faults) == (("sad", "glad", "mad"), {})
        assert source.lengths.tolist() == [len(ids) for ids in data["ids"]]
        assert whole(source) == {
            **{name: list(data[name]) for name in ("label", "ids", "grid")},
            "image/bytes": [image["bytes"] for image in data["image"]],
            "image/path": [None] * 12,
        }
        source = jb.Table(given, fields=["image"], classes=["glad", "sad"])
        assert source.fields == ("image/bytes", "image/path", "label")
        assert whole(source)["label"] == [1 - label for label in data["label"]]
    splits = datasets.DatasetDict(train=data, test=data.select([0]))
    splits.save_to_disk(tmp_path / "saved")
    for given in splits, tmp_path / "saved":
        with pytest.raises(DataError, match="holds the splits 'train', 'test'"):
            jb.Table(given)
    assert len(jb.Table(tmp_path / "saved" / "train")) == 12
    with pytest.raises(ValueError, match="has a transform"):
        jb.Table(data.with_transform(dict))
    with pytest.raises(TypeError, match="cannot be read by number"):
        jb.Table(data.to_iterable_dataset())


def test_a_pandas_frame_keeps_a_named_index_and_converts_only_what_is_chosen():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({0: [1, 2], "odd": [1, "a"], "kind": pd.Categorical(["v", "u"])})
    frame.index = pd.Index([7, 9], name="hour")
    with pytest.raises(DataError, match="odd"):
        jb.Table(frame)
    source = jb.Table(frame, fields=["hour", 0], label="kind")
    assert whole(source) == {"hour": [7, 9], "0": [1, 2], "label": [1, 0]}
    with pytest.raises(DataError, match=r"has no column 'z'\. It has 'hour', '0', 'odd', 'kind'"):
        jb.Table(frame, fields=["z"])


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002.parquet", "test-00000-of-00001.parquet"],
        ["train/0.parquet", "test/0.parquet"],
        ["split=train/0.parquet", "split=test/0.parquet"],
    ],
)
def test_a_folder_of_splits_is_refused(names, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    paths = [parquet(folder / name, {"x": [n]}) for n, name in enumerate(names)]
    for given in folder, f"{folder}/**/*.parquet":
        with pytest.raises(DataError, match=r"holds both '.*train.*' and '.*test") as caught:
            jb.Table(given)
    pattern = re.search(r'such as "(.*?)"', str(caught.value))[1]
    assert whole(jb.Table(folder / pattern))["x"] == [0]
    assert whole(jb.Table(paths)) == {"x": [0, 1]}
    assert whole(jb.Table(iter(paths))) == {"x": [1, 0]}


@pytest.mark.parametrize("form", ["parquet", "csv", "arrow"])
def test_partition_folders_are_columns(tmp_path, form):
    keys = {"month": [9, 10, 10], "city": ["a b", "1", "c"], "zip": ["007", "7", "7"]}
    table = pa.table({"x": [1, 2, 3], **keys})
    options = {"format": form, "partitioning": [*keys], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, tmp_path / "rate=1", **options)
    (tmp_path / "rate=1" / "_SUCCESS").touch()
    assert whole(jb.Table(tmp_path / "rate=1")) == table.to_pydict()
    copy = pickle.loads(pickle.dumps(jb.Table(tmp_path / "rate=1", fields=["month"], label="zip")))
    assert whole(copy) == {"month": [9, 10, 10], "label": [0, 1, 1]}


@pytest.mark.parametrize("form", ["parquet", "file", "stream", "stream zstd"])
def test_a_cut_file_is_named(form, tmp_path):
    path = written(form, pa.table({"x": range(ROWS)}), tmp_path)
    data = path.read_bytes()
    for stop in 9, len(data) // 2, len(data) - 8, len(data) - 1:
        path.write_bytes(data[:stop])
        with pytest.raises(DataError, match="data' is cut off or damaged"):
            jb.Table(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04", "Excel"),
        (b'{"a": 1, "b": 2}\n', "JSON"),
    ],
)
def test_other_formats_are_named(content, cause, tmp_path):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        jb.Table(tmp_path / "data")


@pytest.mark.slow
def test_the_missing_extra_is_named():
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import jaxbatch as jb
        try:
            jb.Table("a.csv")
        except ImportError as error:
            print(error)
    """
    assert "Table needs the extra 'tables'" in run_python(code)


class TestWithTheRest:
    @pytest.fixture
    def path(self, tmp_path):
        return parquet(tmp_path / "a.parquet", pa.Table.from_pylist(records()), row_group_size=17)

    @pytest.mark.parametrize("cache_bytes", [0, 2**20])
    @pytest.mark.parametrize(("name", "fill"), [("ids", 0), ("ids", -100), ("pose", 0)])
    def test_buckets(self, path, name, fill, cache_bytes):
        source = jb.Table(path, fields=[name, "text"], fill={name: fill}, cache_bytes=cache_bytes)
        rows, batches = records(), list(jb.Loader(source, 4, buckets=2))
        assert sorted(rows_of(batches)) == list(range(ROWS))
        for batch in batches:
            wanted = [rows[row][name] for row in rows_of([batch])]
            found = np.asarray(batch[name])[np.asarray(batch.valid)]
            assert np.array_equal(found, slow_pad(wanted, found.shape[1], fill=fill))

    def test_packing_and_resident_data_match_sequences(self, path):
        source = jb.Table(path, fields=["ids"])
        same = jb.Sequences({"ids": [row["ids"] for row in records()]})
        packed = (jb.Loader(one, 2, pack=32) for one in (source, same))
        ours, theirs = ([*map(plain, loader)] for loader in packed)
        assert ours == theirs
        loader = jb.Loader(jb.Table(path, fields=["x", "embedding", "day"]), 8)
        assert plain(loader.resident()[3]) == plain(loader[3])

    def test_splits_balance_mixtures_and_statistics(self, path):
        source = jb.Table(path, fields=["embedding", "box"], label="flag")
        sides = [set(whole(side)["box/who"]) for side in jb.split(source, 0.3, by="box/who")]
        assert (len(sides[0] | sides[1]), sides[0] & sides[1]) == (7, set())
        labels = [
            b["label"] for b in jb.Loader(source, 10, order=jb.Balanced("label")).stream(0, 6)
        ]
        assert np.mean(labels) == 0.5
        assert len(jb.mix([source, source])) == 2 * ROWS
        mean, _ = jb.mean_std(jb.Loader(source, 16), "embedding")
        assert np.allclose(mean, np.mean([row["embedding"] for row in records()], axis=0))

    def test_text_is_tokenised_as_it_is_read(self, path):
        def tokenise(row, rng):
            return {"ids": np.frombuffer(row["text"].encode(), np.uint8)}

        source = jb.map_rows(jb.Table(path, fields=["text"]), tokenise, width=8)
        batch = jb.Loader(source, 3, order="sequential")[0]
        assert batch["length"].tolist() == [0, 2, 4]
        assert batch["ids"][1, :3].tolist() == [*"é".encode(), 0]

    def test_lists_may_differ_from_one_another(self, path):
        rows = records()
        batches = list(jb.Loader(jb.Table(path, fields=["ids", "pose"]), jb.Budget(256), buckets=2))
        assert sorted(rows_of(batches)) == list(range(ROWS))
        for batch in batches:
            for name in "ids", "pose":
                found = np.asarray(batch[name])[np.asarray(batch.mask_of(name))].tolist()
                assert found == [item for row in rows_of([batch]) for item in rows[row][name]]

    def test_a_block_shuffle_goes_by_row_groups_and_resumes_on_a_copy(self, path, tmp_path):
        def loader(path):
            return jb.Loader(jb.Table(path, fields=["x"]), 4, order=jb.BlockShuffle(window=1))

        first = loader(path)
        groups = np.array(rows_of(first)) // 17
        assert np.count_nonzero(np.diff(groups)) == 3
        next(batches := iter(first))
        second = loader(shutil.copy(path, tmp_path / "copy.parquet"))
        second.load_state_dict(first.state_dict())
        assert [*map(plain, second)] == [*map(plain, batches)]

    def test_pictures_and_sounds(self, tmp_path):
        def encoded(save):
            save(file := io.BytesIO())
            return {"bytes": file.getvalue(), "path": None}

        pictures = [Image.new("RGB", (9, 7), (n, 0, 0)) for n in range(3)]
        sounds = [np.full(100 + n, n / 4) for n in range(3)]
        columns = {
            "image": [encoded(lambda file, p=p: p.save(file, "PNG")) for p in pictures],
            "audio": [
                encoded(lambda file, s=s: soundfile.write(file, s, 8000, format="FLAC"))
                for s in sounds
            ],
        }
        path = parquet(tmp_path / "media.parquet", columns)
        images = jb.Images(jb.Table(path, fields=["image"]), 4).read([2, 1])["image"]
        assert images[:, 0, 0].tolist() == [[2, 0, 0], [1, 0, 0]]
        audio = jb.Audio(jb.Table(path, fields=["audio"]), 8000)
        assert audio.lengths.tolist() == [100, 101, 102]
        assert np.allclose(audio[2]["audio"], sounds[2], atol=1e-4)


def test_a_second_header_among_text_is_not_a_row(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,mood\ntext,glad\ntext,mood\nbye now,sad\n")
    with pytest.raises(jb.DataError, match="header is repeated in row 1 "):
        jb.Table(path, label="mood")


@pytest.mark.parametrize("kind", [int, float])
def test_a_label_of_amounts_is_refused_like_fractions(kind):
    prices = [kind(price) for price in np.random.default_rng(0).integers(50, 900, 200) * 1000]
    with pytest.raises(ValueError, match=r"only once\. For regression, leave label out"):
        jb.Table({"price": prices}, label="price")
    assert whole(jb.Table({"price": prices})) == {"price": prices}
    source = jb.Table({"price": prices}, label="price", classes=sorted(set(prices)))
    assert [source.classes[number] for number in whole(source)["label"]] == prices


@pytest.mark.parametrize(
    "values", [[*range(50)], [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], [*range(0, 500, 10)] * 2]
)
def test_many_classes_are_no_amounts(values):
    assert jb.Table({"y": values}, label="y").classes == tuple(sorted(set(values)))


@pytest.mark.parametrize("log", [".hoodie/hoodie.properties", "_delta_log/0.json"])
def test_a_table_that_keeps_old_versions_is_refused(log, tmp_path):
    paths = [parquet(tmp_path / "t" / "day=1" / f"{n}.parquet", {"x": [n]}) for n in range(2)]
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    for given in tmp_path / "t", paths[0].parent, f"{tmp_path}/t/*/*.parquet":
        for source in jb.Table, lambda path: jb.Windows(path, 1):
            with pytest.raises(DataError, match=r"(Hudi|Delta Lake) table.*old versions"):
                source(given)
    assert whole(jb.Table(paths[1:])) == {"x": [1]}


def test_a_remote_hudi_table_is_known_by_its_names():
    fsspec = pytest.importorskip("fsspec")
    for commit in "20240101120000123", "20240102120000123":
        url = f"memory://hudi/1f0c0a8e-5d3b-4c77-9d51-0b6e3a2f4c11-0_0-25-34_{commit}.parquet"
        with fsspec.open(url, "wb") as file:
            pq.write_table(pa.table({"x": [1]}), file)
    with pytest.raises(DataError, match="Hudi table"):
        jb.Table("memory://hudi/")


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
@pytest.mark.parametrize("order", [1, -1])
def test_a_part_whose_lists_of_structs_are_all_empty(tmp_path, order, cache_bytes):
    things = [[{"kind": 3, "name": "cat", "box": [1, 2]}], []]
    paths = [
        parquet(tmp_path / "0.parquet", {"things": [[], []], "who": [None, None]}),
        parquet(tmp_path / "1.parquet", {"things": things, "who": [{"id": 7}, {"id": 8}]}),
    ]
    source = jb.Table(paths[::order], missing={"who/id": -1}, cache_bytes=cache_bytes)
    rows = [0, 1, 2, 3] if order == 1 else [2, 3, 0, 1]
    assert listed(source.read(rows)) == {
        "things/kind": [[], [], [3], []],
        "things/name": [[], [], ["cat"], []],
        "things/box": [[], [], [[1, 2]], []],
        "who/id": [-1, -1, 7, 8],
    }
    assert jb.Table(paths[::order], fields=["things"]).fields == source.fields[:3]


def saved(frame, form, folder):
    if form != "frame":
        getattr(frame, f"to_{form}")(folder / f"a.{form}")
    return frame if form == "frame" else folder / f"a.{form}"


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_an_empty_column_is_left_out_unless_it_is_asked_for(form, tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": [1, 2], "note": pd.array([None] * 2, "string"), "y": np.nan})
    data = saved(frame, form, tmp_path)
    assert whole(jb.Table(data)) == {"x": [1, 2]}
    assert whole(jb.Table(data, missing={"y": 0.5})) == {"x": [1, 2], "y": [0.5, 0.5]}
    with pytest.raises(DataError, match="'y' has no value in row 0"):
        jb.Loader(jb.Table(data, fields=["x", "y"]), 2)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_one_error_names_every_column_with_nulls(form, tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(np.where(np.eye(20), np.nan, 1.5)).add_prefix("c")
    data = saved(frame.assign(note=["a", None] * 10), form, tmp_path)
    with pytest.raises(DataError, match=r"'c0' has no value in row 0.*nulls in 2\d col") as caught:
        jb.Loader(jb.Table(data), 4)
    missing = ast.literal_eval(re.search(r"missing=(\{.*\})", str(caught.value))[1])
    found = whole(jb.Table(data, missing=missing))
    assert found == frame.fillna(0).assign(note=["a", ""] * 10).to_dict("list")


def test_dtypes_gives_a_type_to_lists_that_are_all_empty():
    empty = jb.Table({"x": [[], []]}, dtypes={"x": "int32"})
    joined = jb.concat([empty, jb.Table({"x": [[1], [2, 3]]})])
    assert jb.Loader(joined, 4, order="sequential")[0]["x"].tolist() == [
        [0, 0],
        [0, 0],
        [1, 0],
        [2, 3],
    ]
