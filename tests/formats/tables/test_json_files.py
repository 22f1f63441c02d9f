"""JSON tables, against Python's own parser and files from pandas and Arrow's compressors."""

import gzip
import json
import os
import pickle
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxbatch as jb
from jaxbatch.formats.tables import json_files, json_values

ROWS = [
    {"text": f"é {n} \U0001f600\n", "n": n, "x": n / 4, "ids": [n] * (n % 4), "day": "2024-01-02"}
    for n in range(300)
]


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_BYTES", 2000)


def lines(rows, ending="\n", **options):
    return "".join(json.dumps(row, **options) + ending for row in rows).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def rows_of(table):
    columns = table.read(range(len(table)))
    plain = {n: [v.tolist() if hasattr(v, "tolist") else v for v in c] for n, c in columns.items()}
    return [dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True)]


@pytest.fixture
def table_of(tmp_path):
    def make(data, name="a.jsonl", **options):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else lines(data))
        return jb.Table(tmp_path / name, **options)

    return make


FORMS = {
    "a.jsonl": lines(ROWS),
    "A.NDJSON": lines(ROWS, ensure_ascii=False).rstrip(),
    "lines.json": lines(ROWS),
    "a.jsonl.gz": gzip.compress(lines(ROWS[:9])) + gzip.compress(lines(ROWS[9:])),
    "a.jsonl.zst": zstd(lines(ROWS[:9])) + zstd(lines(ROWS[9:])),
    "mark.jsonl": b"\xef\xbb\xbf" + lines(ROWS[:9]) + b"\xef\xbb\xbf" + lines(ROWS[9:]),
    "crlf.jsonl": lines(ROWS, "\r\n"),
    "blank.jsonl": b"\n \n" + lines(ROWS, "\n\r\n"),
    "utf16.jsonl": lines(ROWS, ensure_ascii=False).decode().encode("utf-16"),
    "array.json": json.dumps(ROWS).encode(),
    "array.json.zst": zstd(b"\xef\xbb\xbf\r\n" + json.dumps(ROWS, indent=2).encode() + b"\n"),
    "pandas.json": pd.DataFrame(ROWS).to_json(orient="records").encode(),
    "pandas.jsonl": pd.DataFrame(ROWS).to_json(orient="records", lines=True).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(table_of, name):
    table = table_of(FORMS[name], name)
    assert len(table.description.block_rows) > 5
    assert rows_of(table) == ROWS
    assert rows_of(pickle.loads(pickle.dumps(table))) == ROWS


def test_a_folder_and_urls_give_each_file_in_turn(web):
    for shard in range(12):
        (web.folder / f"part-{shard}.jsonl.zst").write_bytes(zstd(lines(ROWS[shard * 25 :][:25])))
    (web.folder / "dataset_info.json").write_text("{}")
    assert rows_of(jb.Table(web.folder)) == ROWS
    assert rows_of(jb.Table(f"{web.url}/part-{{0..11}}.jsonl.zst")) == ROWS
    before = web.sent
    assert rows_of(jb.Table(f"{web.url}/part-{{0..11}}.jsonl.zst")) == ROWS
    assert web.sent - before <= 12  # a byte of each, to learn its size


def test_json_is_not_data_beside_parquet_and_may_be_beside_csv(tmp_path):
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "episodes.jsonl").write_bytes(lines(ROWS))
    assert rows_of(jb.Table(tmp_path)) == [{"x": 1}]
    (tmp_path / "a.parquet").rename(tmp_path / "a.csv").write_text("x\n1\n")
    with pytest.raises(jb.DataError, match="holds several formats"):
        jb.Table(tmp_path)


def test_other_fields_may_be_anything(table_of):
    odd = [1, "one", None, [1, "a"], {"a": {"b": 2**70}}, float("nan")]
    rows = [{"meta": {"keep": n, "odd": odd[n % 6]}, f"key{n}": odd[n % 5]} for n in range(1200)]
    assert rows_of(table_of(rows, fields=["meta/keep"])) == [{"meta/keep": n} for n in range(1200)]
    with pytest.raises(
        jb.DataError, match="'meta/odd' holds a number in line 1, but text in line 2"
    ):
        table_of(rows, fields=["meta"])
    with pytest.raises(jb.DataError, match=r"no column 'metta'.*Did you mean 'meta'"):
        table_of(rows, fields=["metta"])


def test_types_and_keys_that_come_late_hold_for_all_rows(tmp_path):
    early = [{"x": 1, "turns": [], "about": {"a": 1}}] * 200
    late = [{"new": "b", "x": 0.5, "turns": [{"to": "c"}, {}], "about": {"b": 2, "a": 3}}]
    (tmp_path / "0.jsonl").write_bytes(lines(early))
    (tmp_path / "1.jsonl").write_bytes(lines(early + late))
    rows = rows_of(jb.Table(tmp_path, missing={"new": "", "about/b": -1}))
    first = {"x": 1.0, "turns/to": [], "about/a": 1, "about/b": -1, "new": ""}
    last = {"x": 0.5, "turns/to": ["c", None], "about/a": 3, "about/b": 2, "new": "b"}
    assert rows == [first] * 400 + [last]


@pytest.mark.parametrize("late", ["text", True, [1], {"a": 1}])
def test_a_column_of_two_types_is_refused(table_of, late):
    with pytest.raises(jb.DataError, match=r"line \d+.*a.jsonl|a.jsonl.*line \d+") as caught:
        table_of([{"x": 1}] * 1000 + [{"x": late}] * 1000)
    assert "leave it out of fields" in str(caught.value)


@pytest.mark.parametrize("seed", range(12))
def test_both_parsers_agree(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    makers = {
        "i": lambda: int(rng.integers(-(2**62), 2**62)),
        "f": lambda: [rng.normal() * 10.0 ** rng.integers(-30, 30), 3, -0.0][rng.integers(3)],
        "s": lambda: ["2020-01-01", "", '\\"\u2028\0', "\U0001f600"][rng.integers(4)],
        "l": lambda: [[None, 1, 2][rng.integers(3)] for _ in range(rng.integers(3))],
        "m": lambda: [row("is") for _ in range(rng.integers(3))],
        "o": lambda: row("fl"),
    }

    def row(keys):
        return {k: None if rng.random() < 0.1 else makers[k]() for k in keys if rng.random() < 0.9}

    data, fields = lines(row(makers) for _ in range(300)), [None, ["s", "i"], ["m", "o"]][seed % 3]
    chunk = json_values.Lines(data, np.flatnonzero(np.frombuffer(data, np.uint8) == 10), 1)
    slow = json_values.from_lines(chunk, None, "a", fields).table
    monkeypatch.delattr(json_values, "_rows")
    assert json_values.from_lines(chunk, slow.schema, "a", fields).table.equals(slow)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"text": "a"}{"text": "b"}', "is not JSON"),
        (b'{"text": "a", "other": "\xff"}', "has bytes that are not text"),
        (b"[1, 2]", "is not an object"),
        (b"null", "is not an object"),
        (b"[" * 100_000, "cannot be parsed"),
    ],
    ids=range(6),
)
def test_a_broken_line_is_a_bad_row(table_of, broken, cause):
    data = b"\n" + lines(ROWS[:200]) + broken + b"\n" + lines(ROWS[200:])
    table = table_of(data, fields=["text", "n"], missing={"text": "", "n": 0})
    assert list(table.faults) == [200]
    for use in (lambda: jb.Loader(table, 8), lambda: table[200]):
        with pytest.raises(jb.DataError, match=f"Line 202 of '.*a.jsonl' {cause}"):
            use()
    with pytest.warns(UserWarning, match="Masked row 200"):
        batch = jb.Loader(table, 301, order="sequential", on_error="mask")[0]
    assert batch["n"][batch.valid].tolist() == list(range(300))


def test_a_null_is_named_by_its_line(table_of):
    table = table_of(lines([*ROWS[:100], {"text": "a"}], "\n\n"), fields=["n"])
    with pytest.raises(jb.DataError, match="'n' has no value in line 201 of"):
        table[100]


def test_half_a_character_is_replaced(table_of):
    rows = (
        [{"text": "a"}] * 500 + [{"text": "\ud83d"}] + [{"text": "a"}] * 500 + [{"text": "\ude00"}]
    )
    assert table_of(rows).read([500, 1001])["text"].tolist() == ["\ufffd"] * 2


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS))[:-20], "cannot be read"),
        ("a.jsonl.zst", zstd(lines(ROWS))[:-20], "cannot be read"),
        ("b.jsonl.zst", zstd(lines(ROWS))[:9] + bytes(range(256)) * 9, "cannot be read"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "Item 300 of .* is cut off"),
        ("b.json", b'[{"a": 1}, {"a": 2} {"a": 3}]', "Item 2 of .* not JSON"),
        ("c.json", b'[{"a": 1}]\n[{"a": 2}]\n', "goes on after its array"),
        ("d.json", pd.DataFrame({"a": [1, 2]}).to_json().encode(), "holds one object"),
        ("e.json", b'{\n "data": [\n  {"a": 1}\n ]\n}', "is not a JSON table. Line 1"),
        ("f.json", b"[1, 2]", "Item 1 of .* is not an object"),
        ("g.json", b" [ ]\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("b.jsonl", b"a,b\n1,2\n", "is not a JSON table"),
        ("c.jsonl", lines([{"id": 2**64}]), "does not fit int64"),
        ("d.jsonl", lines({"a": {str(n): 1}} for n in range(1100)), "over 1,000 different keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table_is_refused(table_of, name, data, message):
    with pytest.raises(jb.DataError, match=message):
        table_of(data, name)


@pytest.mark.parametrize(
    "data", [lines([{"a": "b" * 9000}]), json.dumps([{"a": "b" * 9000}]).encode()]
)
def test_a_row_past_the_limit_is_refused(table_of, monkeypatch, data):
    monkeypatch.setattr(json_files, "_MOST_ROW_BYTES", 3000)
    with pytest.raises(jb.DataError, match="over 3,000 bytes"):
        table_of(data)


def test_it_is_parsed_once_and_again_if_the_cache_is_lost(table_of, tmp_path, monkeypatch):
    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 0, "fields": ["text"]}
    table, expected = table_of(ROWS, **options), [{"text": row["text"]} for row in ROWS]
    with monkeypatch.context() as patch:
        patch.delattr(json_files.JsonPart, "chunks")
        assert rows_of(jb.Table(tmp_path / "a.jsonl", **options)) == expected
    shutil.rmtree(tmp_path / "cache")
    assert rows_of(table) == expected
    assert rows_of(table_of(ROWS, cache_dir=False)) == ROWS


def test_a_rewritten_file_never_meets_its_old_rows(table_of, tmp_path):
    assert table_of([{"x": 1}, {"x": 2}])[1] == {"x": 2}
    before = os.stat(tmp_path / "a.jsonl")
    assert table_of([{"x": 1}, {"x": 3}])[1] == {"x": 3}
    assert os.stat(tmp_path / "a.jsonl").st_size == before.st_size


def test_messages_and_tools_stay_whole_unless_a_member_is_named(table_of):
    chats = [[{"role": "user", "content": [n] if n % 2 else "a", "n": n}] for n in range(200)]
    rows = [{"messages": [], "tools": None}] * 100
    rows += [{"messages": chat, "tools": [{"b": 1, "a": {}}]} for chat in chats]
    for options in {}, {"cache_dir": False}:
        assert rows_of(table_of(rows, **options)) == rows
    assert table_of(rows, fields=["messages/role"])[100] == {"messages/role": ["user"]}
    with pytest.raises(ValueError, match="cannot be grouped by values such as"):
        jb.split(table_of(rows), 0.5, by="messages")


def test_a_large_integer_joins_the_fractions_of_another_file(tmp_path, table_of):
    table_of([{"x": 2**60 + 1}])
    table_of([{"x": 0.5}], "b.jsonl")
    assert jb.Table(tmp_path).read([0, 1])["x"].tolist() == [2.0**60, 0.5]


def test_a_broken_first_line_is_one_bad_row_under_any_name(table_of):
    assert list(table_of(b'{"text": \n' + lines(ROWS), "a.json").faults) == [0]


def test_a_group_is_opened_no_more_often_for_many_columns_than_for_few(table_of, monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_BYTES", 2**20)
    monkeypatch.setattr(pa.ipc, "open_stream", opened := mock.Mock(wraps=pa.ipc.open_stream))
    counts = []
    for width in 2, 40:
        values, names = np.arange(30 * width).reshape(30, width), [f"c{n}" for n in range(width)]
        rows = [dict(zip(names, own, strict=True)) for own in values.tolist()]
        opened.reset_mock()
        table = table_of(rows, f"{width}.jsonl", stack={"x": names})
        np.testing.assert_array_equal(table.read(range(30))["x"], values)
        counts.append(opened.call_count)
    assert counts[0] == counts[1] > 0
