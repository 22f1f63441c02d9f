"""`categories` and `stack`, against pandas."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.errors import DataError, SourceError
from jaxbatch.sources.tables import stacks
from tests.helpers import read_all, rows_of

MEMBERS = ["age", "city", "height", "is_member", "id", "floor"]
OPTIONS = {"categories": ["city", "floor"], "stack": {"x": MEMBERS}}
WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=len(frame) // 2 + 1),
    "arrow": lambda frame, path: frame.to_feather(path, compression="uncompressed", chunksize=25),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def people(rows=60):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, rows),
            "city": rng.choice(["Rome", "Oslo", "Łódź", "Bern"], rows),
            "height": rng.integers(96, 128, rows) / 64,
            "is_member": rng.random(rows) < 0.5,
            "id": rng.integers(2**40, size=rows),
            "floor": rng.choice([-1, 9, 10], rows),
            "y": np.arange(rows),
        }
    )


def matrix_of(frame):
    codes = {name: frame[name].astype("category").cat.codes for name in ("city", "floor")}
    return frame.assign(**codes)[MEMBERS].to_numpy(np.float64).astype(np.float32)


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("kind", [*WRITERS, "frame"])
def test_a_stack_has_the_values_that_pandas_gives(tmp_path, kind, cache_bytes):
    frame = people()
    data = frame.astype({"city": "category"})
    if kind != "frame":
        data = [tmp_path / f"{part}.{kind}" for part in "ab"]
        WRITERS[kind](frame[:3], data[0])
        WRITERS[kind](frame[3:].reset_index(drop=True), data[1])
    table = jb.Table(data, **OPTIONS, cache_bytes=cache_bytes)
    assert table.fields == ("y", "x")
    assert table.categories == {"city": ["Bern", "Oslo", "Rome", "Łódź"], "floor": [-1, 9, 10]}
    assert table.fingerprint() == jb.Table(frame, **OPTIONS).fingerprint()
    rows = np.random.default_rng(1).integers(len(frame), size=90)
    for own in table, pickle.loads(pickle.dumps(table)):
        np.testing.assert_array_equal(own.read(rows)["x"], matrix_of(frame)[rows], strict=True)


@pytest.mark.parametrize("options", [{"cache_bytes": 2**18}, {"cache_dir": False}])
def test_a_loader_over_groups_of_several_blocks(tmp_path, monkeypatch, options):
    monkeypatch.setattr(stacks, "_LEAST_ROOM", 0)  # so that a small cache takes several passes
    frame = people(20_000)
    WRITERS["parquet"](frame, path := tmp_path / "people.parquet")
    table, expected = jb.Table(path, **OPTIONS, **options), matrix_of(frame)
    for batch in jb.Loader(table, 5000, order=jb.BlockShuffle()):
        np.testing.assert_array_equal(batch["x"], expected[np.asarray(batch["y"])])


def test_only_the_stack_is_kept(tmp_path):
    frame = people(2000)
    WRITERS["parquet"](frame, path := tmp_path / "people.parquet")
    room, folder = matrix_of(frame).nbytes, tmp_path / "cache"
    table = jb.Table(path, fields=["x"], **OPTIONS, cache_bytes=room, cache_dir=folder)
    assert list(read_all(table)) == ["x"]
    assert table.description.bottleneck == "memory"
    assert room < sum(f.stat().st_size for f in folder.rglob("*") if f.is_file()) < 1.2 * room


def test_a_remote_stack_fetches_no_more_than_its_columns(web):
    frame = people(2000)
    WRITERS["parquet"](frame, web.folder / "people.parquet")
    counts = []
    for options in {}, {"stack": {"x": ["age", "height", "floor"]}}:
        fields = ["x"] if options else ["age", "height", "floor"]
        table = jb.Table(f"{web.url}/people.parquet", fields=fields, **options, cache_dir=False)
        web.requests.clear()
        for load, _ in table.description.loads(np.arange(2000)):
            load.run()()
        found = read_all(table)
        counts.append(len(web.requests))
    np.testing.assert_array_equal(found["x"], frame[["age", "height", "floor"]])
    assert counts[0] == counts[1]


def test_members_stay_if_fields_names_them():
    frame = people()
    table = jb.Table(frame, fields=["city", "id"], label="y", classes=range(60), **OPTIONS)
    assert table.fields == ("city", "id", "x", "label")
    found = read_all(table)
    np.testing.assert_array_equal(found["city"], matrix_of(frame)[:, 1].astype("i4"), strict=True)
    assert found["id"].tolist() == frame["id"].tolist()
    assert jb.Table({"x": [1], "z": [2]}, stack={"x": ["z", "x"]})[0]["x"].tolist() == [2, 1]
    for part in jb.split(jb.Table(frame, **OPTIONS), 0.5, by="city"):
        assert len(set(read_all(part)["x"][:, 1])) < 4


@pytest.mark.parametrize("in_file", [False, True])
def test_lists_of_one_size_are_members(tmp_path, in_file):
    columns = {
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "wide": [[2**40], None, [7]],
        "grid": [[[1, 2], [3, 4]], [[5, None], [7, 8]], [[9, 10], [11, 12]]],
        "box": [{"w": 0.5}, {"w": 1.5}, {"w": 2.5}],
    }
    data = parquet(tmp_path / "a.parquet", **columns) if in_file else columns
    stack = {"x": ["box/w", "fixed", "wide", "grid"], "z": ["fixed"]}
    found = read_all(jb.Table(data, stack=stack, missing={"wide": -1, "grid": -2}))
    assert found["x"].tolist() == [
        [0.5, 1, 2, 2**40, 1, 2, 3, 4],
        [1.5, 3, 4, -1, 5, -2, 7, 8],
        [2.5, 5, 6, 7, 9, 10, 11, 12],
    ]
    assert found["z"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert list(jb.Table(data, stack=stack).faults) == [1]


def test_lists_of_words_are_numbered():
    table = jb.Table({"tags": [["O", "B"], None, ["I"]]}, categories=["tags"], missing={"tags": []})
    assert table.categories == {"tags": ["B", "I", "O"]}
    assert [row.tolist() for row in read_all(table)["tags"]] == [[2, 0], [], [1]]


def test_a_null_spoils_its_row_unless_it_is_filled(tmp_path):
    path = parquet(tmp_path / "a.parquet", age=[1, None, 3, 4], city=["b", "a", None, "b"])
    options = {"categories": ["city"], "stack": {"x": ["age", "city"]}}
    table = jb.Table(path, **options)
    assert list(table.faults) == [1, 2]
    with pytest.raises(DataError, match=r"'city' has no value in row 2 of .*'city': \"\", 'age'"):
        table.read([0, 2])
    with pytest.warns(UserWarning, match="[Rr]ow"):
        assert sorted(rows_of(jb.Loader(table, 2, on_error="mask"))) == [0, 3]
    filled = jb.Table(path, **options, missing={"age": -1, "city": "none"})
    assert read_all(filled)["x"].tolist() == [[1, 1], [-1, 0], [3, 2], [4, 1]]
    # So a split without nulls can give its categories to one with them.
    whole = jb.Table({"city": ["a"]}, categories=["city"], missing={"city": "none"})
    assert whole.categories == {"city": ["a", "none"]}


def test_another_split_takes_the_categories(tmp_path):
    train = jb.Table(
        {"a": ["x", "y", "z"], "b": [7.0, None, 3], "c": [True] * 3}, categories=[*"abc"]
    )
    assert json.dumps(train.categories) == '{"a": ["x", "y", "z"], "b": [3, 7], "c": [true]}'
    saved = json.loads(json.dumps(train.categories))
    assert saved == train.categories
    path = parquet(tmp_path / "b.parquet", a=["z"], b=[7], c=[True])
    assert jb.Table(path, categories=saved)[0] == {"a": 2, "b": 1, "c": 0}
    assert jb.Table(path, categories={"a": np.array(["z", "x"])})[0]["a"] == 0
    later = parquet(tmp_path / "c.parquet", a=[*"xyzwv"], b=[3] * 5, c=[True] * 5)
    for _ in "first", "from the cache":
        with pytest.raises(DataError, match=r"'a' has 'w' in row 3 of .*c.parquet.*lacks 'v'"):
            jb.Table([path, later], categories=saved)


def test_rows_that_a_data_set_left_out_do_not_count():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"a": ["odd", "y", "x", None], "b": [1, 2, 3, 4]})
    table = jb.Table(data.select([2, 1]), categories=["a"], stack={"x": ["a", "b"]})
    assert (table.categories, table.faults) == ({"a": ["x", "y"]}, {})
    assert read_all(table)["x"].tolist() == [[0, 3], [1, 2]]
    with pytest.raises(DataError, match="'odd' in row 1 of"):
        jb.Table(data.select([2, 0]), categories=table.categories)


@pytest.mark.parametrize(
    ("first", "second", "categories", "numbers"),
    [
        ("10|9|2", "9", [2, 9, 10], [1]),
        ("1.0|2.0|", "2", [1, 2], [1]),
        ("0|1|2|3+", "2|0", ["0", "1", "2", "3+"], [2, 0]),
        ("007|120", "120", ["007", "120"], [1]),
        ("007|7|-1", "7", ["-1", "007", "7"], [2]),
        ("1E5|10E4", "10E4", ["10E4", "1E5"], [0]),
        ("true|false|unknown", "true|false", ["false", "true", "unknown"], [1, 0]),
        ("1.1|1.10", "1.10", ["1.1", "1.10"], [1]),
        ("A1|5|?", "5|?", ["5", "?", "A1"], [0, 1]),
        (" no| yes", "yes ", ["no", "yes"], [1]),
        ("2024-01-02|2023-05-06", "2024-01-02", ["2023-05-06", "2024-01-02"], [1]),
    ],
)
def test_csv_cells_that_look_like_numbers(tmp_path, first, second, categories, numbers):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, cells in zip(paths, (first, second), strict=True):
        path.write_text("row,c\n" + "".join(f"1,{cell}\n" for cell in cells.split("|")))
    assert jb.Table(paths[0], categories=["c"]).categories == {"c": categories}
    assert jb.Table(paths, categories=["c"]).categories == {"c": categories}
    assert read_all(jb.Table(paths[1], categories={"c": categories}))["c"].tolist() == numbers


def test_splits_side_by_side_cannot_be_numbered_differently(tmp_path):
    train = parquet(tmp_path / "train.parquet", a=[*"xyz"], b=[1, 2, 3])
    test = parquet(tmp_path / "test.parquet", a=[*"xz"])
    categories = jb.Table(train, categories=["a", "b"]).categories
    with pytest.raises(DataError, match=r"'a' of .*test.parquet' lacks 'y'.*train.parquet"):
        jb.Table(test, categories=["a"])
    assert jb.Table(test, categories={"a": categories["a"]})[1] == {"a": 2}
    assert jb.Table([train, test], fields=["a"], categories=["a"]).categories == {"a": [*"xyz"]}


@pytest.mark.parametrize("join", [jb.concat, jb.mix])
def test_tables_that_are_numbered_differently_cannot_be_joined(join):
    def table(values, categories):
        return jb.Table({"a": values}, categories=categories, stack={"x": ["a"]})

    one = table([*"xyz"], ["a"])
    with pytest.raises(SourceError, match="1 of 'a' is 'y' in source 0, but 'z' in source 1"):
        join([jb.subset(jb.concat([one, one]), [0]), table([*"xz"], ["a"])])
    assert len(join([one, table([*"xz"], one.categories)])) == 5


def test_the_arguments_are_in_the_fingerprint_and_version(tmp_path):
    path = parquet(tmp_path / "a.parquet", a=[0, 1, 2, 0], b=[0, 5, 5, 0])
    choices = [
        {},
        {"categories": ["a"]},
        {"categories": {"a": [0, 2, 1]}},
        {"stack": {"x": ["a", "b"]}},
        {"stack": {"x": ["b", "a"]}},
        {"stack": {"x": ["b", "a"]}, "fields": ["a"]},
        {"stack": {"x": ["b", "a"]}, "categories": {"a": [0, 2, 1]}},
    ]
    tables = [jb.Table(path, **options) for options in choices]
    assert len({t.fingerprint() for t in tables}) == len({t.version() for t in tables}) == 7
    assert [table[1]["x"].tolist() for table in tables[3:]] == [[1, 5], [5, 1], [5, 1], [5, 2]]


def test_windows_of_a_stack():
    frame = people()
    np.testing.assert_array_equal(jb.Windows(frame, 4, **OPTIONS)[3]["x"], matrix_of(frame)[3:7])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stack": ["n"]}, "stack must be a dict"),
        ({"stack": {"x": "n"}}, r"stack\['x'\] must be a list"),
        ({"stack": {"x": ["wrd"]}}, "no column 'wrd'.*Did you mean 'word'"),
        ({"stack": {"x": ["word"]}}, r"'word', which holds text.*categories=\['word'\]"),
        ({"stack": {"x": ["day"]}}, "'day', which holds datetime64.*map_rows"),
        ({"stack": {"x": ["ids"]}}, "'ids', which holds lists that may differ"),
        ({"stack": {"x": ["none"]}}, "only nulls.*missing={'none': 0}"),
        ({"stack": {"x": ["box"]}}, "the struct 'box'.*'box/w'"),
        ({"stack": {"x": ["big"]}}, r"1e\+300 in row 1 .* float32"),
        ({"stack": {"word": ["n"]}}, "has one already"),
        ({"stack": {"label": ["big"]}, "label": "n"}, "has one already"),
        ({"categories": "word"}, "categories must be a list"),
        ({"categories": ["word"]}, "both 'Oslo' and 'oslo', as in row 1"),
        ({"categories": ["big"]}, "'big' has 0.5 in row 0.*dtypes"),
        ({"categories": ["day"]}, "'day' holds datetime64.*dtypes"),
        ({"categories": ["none"]}, "has no values"),
        ({"categories": ["n"], "label": "n"}, "label numbers 'n' already"),
        ({"categories": {"n": [1, None]}}, "must list text or whole numbers"),
        ({"categories": {"n": [1, "1"]}}, "each once"),
        ({"categories": {"n": [1, 2]}, "missing": {"n": 0}}, "has 0 in missing"),
    ],
)
def test_refusals(options, message):
    columns = {"n": [1, 2], "word": ["Oslo", "oslo"], "ids": [[1], [2, 3]], "big": [0.5, 1e300]}
    columns |= {"day": np.array([0, 1], "M8[D]"), "none": [None] * 2, "box": [{"w": 1}] * 2}
    with pytest.raises((TypeError, ValueError), match=message):
        read_all(jb.Table(columns, **options))


def test_a_host_field_is_told_how_to_reach_the_device():
    columns = {"city": ["Oslo"], "id": [2**40], "y": [1]}
    remedies = r"categories=\[.?'city.?'\] or label=.*dtypes=.*stack=.*jb.tokenize"
    with pytest.raises(KeyError, match=f"one of the host fields.*{remedies}"):
        jb.Loader(jb.Table(columns), 1)[0]["city"]
    with pytest.raises(TypeError, match=f"only the host fields 'city', 'id'.*{remedies}"):
        jb.Loader(jb.Table(columns, fields=["city", "id"]), 1)


def test_stacks_in_another_order_are_not_joined():
    tables = [jb.Table({"p": [1], "q": [2]}, stack={"x": [*order]}) for order in ("pq", "qp")]
    with pytest.raises(SourceError, match=r"'x' stacks \['p', 'q'\] in one source, but \['q', 'p'"):
        jb.concat([jb.concat(tables[:1] * 2), tables[1]])
