"""`subset` by a function and `lengths="measure"`, against loops over the rows."""

import numpy as np
import pytest

import jaxbatch as jb
from tests.texts import sentences, write_json_lines

TEXTS = sentences(3000)


@pytest.fixture
def table(tmp_path):
    rows = [{"text": text, "meta": {"score": n % 7}} for n, text in enumerate(TEXTS)]
    return jb.Table(write_json_lines(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_function_chooses_rows(table, in_memory):
    source = table.read(range(3000)) if in_memory else table
    long = jb.subset(source, lambda columns: [len(text) > 30 for text in columns["text"]])
    assert long.read(range(len(long)))["text"].tolist() == [t for t in TEXTS if len(t) > 30]

    def is_best(columns):
        assert list(columns) == ["meta/score"]
        return columns["meta/score"] == 6

    best = jb.subset(source, is_best, fields=["meta"])
    assert best.source_rows(np.arange(len(best))).tolist() == list(range(6, 3000, 7))


def test_a_row_that_cannot_be_read_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 0}\n{"x": 1}\n{"x": \n{"x": 3}\n')
    odd = jb.subset(jb.Table(tmp_path / "a.jsonl"), lambda columns: columns["x"] % 2 == 1)
    assert odd.source_rows([0, 1, 2]).tolist() == [1, 2, 3]
    with pytest.raises(jb.DataError, match="Line 3"):
        jb.Loader(odd, 2)


@pytest.mark.parametrize(
    ("rows", "fields", "error", "message"),
    [
        (lambda columns: True, None, TypeError, "a boolean for each"),
        (lambda columns: columns["meta/score"], None, TypeError, "a boolean for each"),
        (lambda columns: columns["meta/score"] > 9, None, jb.DataError, "chooses no row"),
        (lambda columns: columns["other"], None, KeyError, "other"),
        (lambda columns: [], ["txt"], ValueError, "no field 'txt'"),
        ([0], ["text"], ValueError, "rows is none"),
    ],
)
def test_mistakes_are_named(table, rows, fields, error, message):
    with pytest.raises(error, match=message):
        jb.subset(table, rows, fields=fields)


def letters(row, rng):
    ids = np.frombuffer(row["text"].encode(), np.uint8)
    return {"ids": ids, "mask": ids > 97, "noise": rng.random(2), "first": ids[: len(ids) // 2]}


def test_lengths_are_measured_for_the_fields_that_vary(table):
    source, lengths = (
        jb.map_rows(table, letters, lengths="measure"),
        [len(t.encode()) for t in TEXTS],
    )
    assert source.time_axes.keys() == {"ids", "mask", "first"}
    assert source.lengths["ids"].tolist() == source.lengths["mask"].tolist() == lengths
    assert source.lengths["first"].tolist() == [length // 2 for length in lengths]


def test_measured_rows_pack_and_one_that_fails_is_a_bad_row():
    def encode(row, rng):
        n = int(row["n"])
        return {"ids": np.full(6 // (n % 4) if n in (1, 8) else n % 5, n)}

    source = jb.map_rows({"n": np.arange(1, 30)}, encode, lengths="measure")
    assert list(source.faults) == [7]
    with pytest.warns(UserWarning, match="Masked row 7"):
        batches = list(jb.Loader(source, 2, pack=16, on_error="mask"))
    found = np.concatenate([batch["ids"][batch.mask] for batch in batches])
    assert np.bincount(found).tolist() == [{1: 6, 8: 0}.get(n, n % 5) for n in range(30)]
    with pytest.raises(ValueError, match="'measure'"):
        jb.map_rows({"n": [1]}, encode, lengths="count")
