"""`tokenize` on plain text, against the `tokenizers` package text by text."""

import collections
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxbatch as jb
from jaxbatch.formats.tables import json_files
from jaxbatch.sources.tokenizing import Tokenizing
from tests import texts
from tests.helpers import ROOT
from tests.texts import SPECIAL, write_json_lines, write_tokenizer

TEXTS, END = texts.sentences(200), SPECIAL.index("</s>")


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch, tmp_path):
    monkeypatch.setattr(json_files, "_CHUNK_BYTES", 2000)
    monkeypatch.setenv("JAXBATCH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "model", chat_template=texts.template("roles in a line"))


@pytest.fixture
def path(tmp_path):
    rows = [{"text": text, "n": n, "url": f"u{n}"} for n, text in enumerate(TEXTS)]
    return write_json_lines(tmp_path / "a.jsonl", rows)


@pytest.fixture
def tokenized_rows(monkeypatch):
    """Collects the rows that are tokenized."""
    rows, tokens = [], Tokenizing.tokens
    monkeypatch.setattr(
        Tokenizing, "tokens", lambda self, own: rows.extend(own) or tokens(self, own)
    )
    return rows


def ids_of(source, name="input_ids"):
    return [row.tolist() for row in source.read(range(len(source)))[name]]


def expected(folder, given=TEXTS, ending=(END,)):
    encode = texts.reference_encoder(folder)
    return [[*encode(text), *ending] for text in given]


SOURCES = {
    "JSON": lambda path: jb.Table(path),
    "no folder": lambda path: jb.Table(path, cache_dir=False),
    "Parquet": lambda path: (
        pd.read_json(path, lines=True).to_parquet(own := path.with_suffix(".pq"), row_group_size=30)
        or jb.Table(own)
    ),
    "dict": lambda path: {"text": TEXTS, "n": np.arange(200), "url": [f"u{n}" for n in range(200)]},
    "bytes": lambda path: jb.map_rows(
        jb.Table(path), lambda r, _: r | {"text": r["text"].encode()}
    ),
    "joined": lambda path: jb.concat(
        [jb.subset(jb.Table(path), rows) for rows in (range(50), range(50, 200))]
    ),
}


@pytest.mark.parametrize("family", ["bytes", "spaces"])
@pytest.mark.parametrize("kind", SOURCES)
def test_ids_take_the_place_of_the_text(tmp_path, path, kind, family):
    folder = write_tokenizer(tmp_path / "model", family)
    source = jb.tokenize(SOURCES[kind](path), folder)
    assert ids_of(source) == expected(folder)
    assert source.lengths.tolist() == [*map(len, expected(folder))]
    assert source[7].keys() == {"input_ids", "n", "url"}
    assert (source[7]["n"], source[7]["url"], source[7]["input_ids"].dtype) == (7, "u7", np.uint16)
    assert (tmp_path / "cache").exists() == (kind != "no folder")


def test_the_end_token_can_be_chosen(path, folder):
    table = jb.Table(path)
    assert ids_of(jb.tokenize(table, folder, eos=False)) == expected(folder, ending=[])
    assert ids_of(jb.tokenize(table, folder, eos="<s>")) == expected(folder, ending=[1])
    (folder / "tokenizer_config.json").unlink()
    assert ids_of(jb.tokenize(table, folder)) == expected(folder, ending=[3])


def test_a_config_that_cannot_be_fetched_is_not_taken_for_none(tmp_path, folder, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (repo := tmp_path / "hub/models--a--b/refs").mkdir(parents=True)
    (repo / "main").write_text(commit := "0" * 40)
    saved = shutil.copytree(folder, repo.parent / "snapshots" / commit)
    assert ids_of(jb.tokenize({"text": TEXTS}, "a/b")) == expected(folder)
    (saved / "tokenizer_config.json").unlink()
    with pytest.raises(jb.DataError, match="cannot be reached for the tokenizer_config"):
        jb.tokenize({"text": TEXTS}, "a/b")


def test_each_field_of_a_list_keeps_its_name(folder):
    source = jb.tokenize({"en": TEXTS[:9], "de": TEXTS[9:18]}, folder, field=["en", "de"])
    assert ids_of(source, "en") + ids_of(source, "de") == expected(folder, TEXTS[:18])


def test_text_that_spells_a_special_token_stays_text(folder):
    rows = ids_of(jb.tokenize({"text": ["a<|endoftext|></s>", "", "\ud83d"]}, folder))
    assert [sum(n < len(SPECIAL) for n in row) for row in rows] == [1, 1, 1]
    assert rows[2] == expected(folder, ["\ufffd"])[0]


@pytest.mark.parametrize("kind", ["JSON", "Parquet", "dict", "joined"])
def test_a_second_run_tokenizes_nothing(path, folder, tokenized_rows, kind):
    inner = SOURCES[kind](path)
    jb.tokenize(inner, folder)
    assert sorted(tokenized_rows) == list(range(200))
    assert ids_of(jb.tokenize(pickle.loads(pickle.dumps(inner)), folder)) == expected(folder)
    assert len(tokenized_rows) == 200


def test_nothing_else_meets_old_tokens(tmp_path, path, folder):
    changed = [*TEXTS[:99], TEXTS[99][::-1], *TEXTS[100:]]  # which no fingerprint would notice
    for given in TEXTS, changed:
        write_json_lines(path, [{"text": text, "title": text[:5]} for text in given])
        table = jb.Table(path)
        for inner in table, {"text": given}, jb.map_rows(table, lambda row, _: row):
            assert ids_of(jb.tokenize(inner, folder)) == expected(folder, given)
    titles = [text[:5] for text in changed]
    assert ids_of(jb.tokenize(table, folder, field="title")) == expected(folder, titles)
    for rows in [1, 2], [1, 3]:
        own = [changed[row] for row in rows]
        assert ids_of(jb.tokenize(jb.subset(table, rows), folder)) == expected(folder, own)
    write_tokenizer(folder, "spaces")
    assert ids_of(jb.tokenize(table, folder)) == expected(folder, changed)
    write_json_lines(path, [{"text": "a"}, {}])
    for filling in "so", "the":
        source = jb.tokenize(jb.Table(path, missing={"text": filling}), folder)
        assert ids_of(source) == expected(folder, ["a", filling])


def test_lost_tokens_are_made_again_unless_the_text_has_changed(tmp_path, folder):
    given = np.array(TEXTS, object)
    source = jb.tokenize({"text": given}, folder, cache_bytes=0)
    shutil.rmtree(tmp_path / "cache")
    assert ids_of(pickle.loads(pickle.dumps(source))) == expected(folder)
    shutil.rmtree(tmp_path / "cache")
    records = [{"text": text} for text in TEXTS]
    source = jb.tokenize(jb.Records(records), folder, cache_bytes=0)
    shutil.rmtree(tmp_path / "cache")
    records[5]["text"] = "another"
    with pytest.raises(jb.DataError, match="has changed since it was tokenized"):
        source[0]


def test_a_read_that_fails_once_is_not_kept_as_a_bad_row(folder):
    reads, is_flaky = collections.Counter(), True

    def read(row, rng):
        reads[n := int(row["n"])] += 1
        if is_flaky and n == 51 and reads[n] > 1:
            raise ConnectionError("no route")
        return {"text": TEXTS[n]}

    source = jb.map_rows({"n": np.arange(200)}, read)
    with pytest.raises(jb.DataError, match=r"failed only once.*Row 51 .* no route"):
        jb.tokenize(source, folder)
    is_flaky = False
    assert ids_of(jb.tokenize(source, folder)) == expected(folder)


def test_a_row_that_a_filter_could_not_read_gives_no_tokens(path, folder):
    write_json_lines(path, [{"text": "so", "lang": "en"}, {"text": "spam"}])
    good = jb.subset(jb.Table(path), lambda columns: columns["lang"] == "en")
    for own in good, jb.tokenize(good, folder):
        assert list(own.faults) == [1]
        assert "'lang' has no value in line 2" in own.faults[1]
    assert own.lengths[1] == 0


RUN = """
import os, sys, time
import jaxbatch as jb
from jaxbatch.formats.tables import json_files
from jaxbatch.sources.tokenizing import Tokenizing

json_files._CHUNK_BYTES, tokens, (path, folder, last) = 2000, Tokenizing.tokens, sys.argv[1:]

def slowly(self, rows):
    if rows[0] > int(last):
        os.kill(os.getpid(), 9)
    os.write(1, b"%d\\n" % len(rows))
    time.sleep(0.2)
    return tokens(self, rows)

Tokenizing.tokens = slowly
jb.tokenize(jb.Table(path), folder)
"""


def start(*arguments):
    command = [sys.executable, "-c", RUN, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_killed_pass_goes_on(path, folder, tokenized_rows):
    with start(path, folder, 150) as process:
        assert process.wait() == -9
    assert ids_of(jb.tokenize(jb.Table(path), folder)) == expected(folder)
    assert 0 < len(tokenized_rows) < 200


@pytest.mark.slow
def test_processes_share_the_work(path, folder):
    processes = [start(path, folder, 200) for _ in range(3)]
    counts = [sum(map(int, process.communicate()[0].split())) for process in processes]
    assert [process.returncode for process in processes] == [0] * 3
    assert sum(counts) == 200


def test_bad_rows_keep_their_place_and_their_reason(path, folder):
    lines = path.read_text().splitlines()
    lines[3], lines[150] = lines[3][:-5], json.dumps({"n": 150, "url": ""})
    path.write_text("\n".join(lines))
    for _ in range(2):
        source = jb.tokenize(jb.Table(path), folder)
        assert list(source.faults) == [3, 150]
        assert "Line 4 of" in source.faults[3]
        assert "'text' has no value in line 151" in source.faults[150]
        assert source[151]["input_ids"].tolist() == expected(folder)[151]
        with pytest.raises(jb.DataError, match="line 151"):
            source[150]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"id": [1], "body": ["a"]}, {}, "field=NAME. The source has 'id', 'body'"),
        ({"text": ["a"], "completion": ["a"]}, {}, "Say which field"),
        ({"text": ["a"]}, {"field": "txt"}, "no field 'txt'. It has 'text'"),
        ({"text": [1]}, {}, "neither text nor a list of messages"),
        ({"text": ["a"], "input_ids": [1]}, {}, "'input_ids' cannot be passed on"),
        ({"text": ["a"]}, {"eos": "<end>"}, "lacks '<end>'"),
        ({"text": ["a"]}, {"chat_template": "{{ 1 }}"}, "holds plain text"),
        (jb.Table({"messages": texts.chats(1)}), {"eos": False}, "eos is for plain text"),
        (jb.mix([{"text": ["a"], "x": [1]}]), {}, "Tokenize each source"),
    ],
)
def test_mistakes_are_named(folder, data, options, message):
    with pytest.raises(ValueError, match=message):
        jb.tokenize(data, folder, **options)


def test_text_chats_and_token_files_mix(tmp_path, path, folder):
    stored = np.arange(10, 110, dtype=np.uint16)
    stored.tofile(tmp_path / "a.bin")
    flat = jb.TokenFile(tmp_path / "a.bin", 16, dtype="uint16")
    plain = jb.tokenize(jb.Table(path, fields=["text"]), folder)
    chats = jb.tokenize(jb.Table({"messages": texts.chats(5)}), folder)
    mixture = jb.mix([flat, plain, chats])
    assert mixture.sources == (flat, plain, chats)
    seen = collections.Counter()
    for batch in jb.Loader(mixture, 4, pack=64, too_long="split"):
        seen.update(batch["input_ids"][batch["loss_mask"] & batch.mask].tolist())
    replies = [chats[row]["input_ids"][chats[row]["loss_mask"]] for row in range(5)]
    assert seen == collections.Counter(
        np.concatenate([stored, *expected(folder), *replies]).tolist()
    )


def test_another_tokenizer_is_not_mixed_in(tmp_path, path, folder):
    jb.prepare(path, tmp_path / "out", tokenizer=folder, flat=True, progress=False)
    flat, table = jb.TokenFile(tmp_path / "out/train", 16), jb.Table(path, fields=["text"])
    assert len(jb.mix([flat, jb.tokenize(table, folder)])) == len(flat) + 200
    with pytest.raises(jb.DataError, match="different tokenizers"):
        jb.mix([flat, jb.tokenize(table, write_tokenizer(tmp_path / "other", "spaces"))])
