import ast
import bz2
import codecs
import functools
import gzip
import json
import lzma
import os
import re
import tracemalloc

import pyarrow
import pytest

import jaxbatch as jb
from tests.corpora import WORDS, heading, texts, web_table, wiki_table, write_lines
from tests.helpers import write_files
from tests.servers import WebServer
from tests.shards import instances

FORMS = {
    "web": json.dumps(web_table(["w1"], [["café"], ["w2"]], ["w3 w4"]), ensure_ascii=False),
    "wikipedia": json.dumps(wiki_table(["w1"], [["café"]], [["w3"]], "w4"), ensure_ascii=False),
    "text": "w1 café w2 w3",
}
SAVED = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "joined files": lambda text: b"".join(s.encode("utf-8-sig") for s in text.splitlines(True)),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "UTF-16": lambda text: text.encode("utf-16"),
    "split accents": lambda text: text.replace("é", "e\u0301").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_however_it_was_saved(tmp_path, train_shard, form):
    clean = train_shard([FORMS[form]] * 3)
    assert "café" in " ".join(texts(clean))
    for name, save in SAVED.items():
        (tmp_path / name).write_bytes(save(f"{FORMS[form]}\n" * 3))
        assert instances(train_shard(tmp_path / name)) == instances(clean), name


def test_cells_may_be_numbers_and_nulls_and_rows_short(train_shard):
    line = '{"table": {"header": ["w1", "w2", "w3", 7, "w5"], "data": [[1.50, null, true, NaN]]}}'
    cells = ["w1 | text | 1 . 50", "w2 | text |", "w3 | text | true", "7 | text |", "w5 | text |"]
    assert texts(train_shard([line])) == [f"[CLS] [SEP] {' [SEP] '.join(cells)} [SEP]"]


def test_the_form_goes_by_the_keys_and_not_by_the_uuid_alone(train_shard):
    web = web_table(["w1"], [["w2"]]) | {"uuid": "example.org/wiki"}
    wiki = wiki_table(["w1"], [["w2"]]) | {"uuid": 7}
    assert set(texts(train_shard([web, wiki] * 9))) == {"[CLS] [SEP] w1 | text | w2 [SEP]"}


def test_text_comes_as_lines_paragraphs_or_json(train_shard):
    lines = ["w1", "w2", "", "", "w3"]
    assert len(texts(train_shard(lines))) == 3
    expected = ["[CLS] w1 w2 [SEP]", "[CLS] w3 [SEP]"]
    assert texts(train_shard(lines, format="paragraphs")) == expected
    assert texts(train_shard([{"text": "w1\nw2"}, {"text": "w3"}])) == expected
    assert "[UNK]" in texts(train_shard([{"text": "w3"}], format="lines"))[0]


def test_a_folder_is_read_in_order_of_name(tmp_path, train_shard):
    (tmp_path / "in").mkdir()
    for name, line in {"b.jsonl": {"text": "w2"}, "a.txt": "w1", ".hidden": "w3"}.items():
        write_lines(tmp_path / "in" / name, [line])
    assert texts(train_shard(tmp_path / "in")) == ["[CLS] w1 [SEP]", "[CLS] w2 [SEP]"]


def test_a_folder_of_several_splits_is_refused_and_a_readme_is_no_document(
    tmp_path, train_shard, tokenizer, capsys
):
    names = {"c4-train.00000.json": "w1", "c4-validation.00000.json": "w2", "README.md": "w3"}
    names |= {"LICENSE": "w4", "en/readme.txt": "w5", "readme.jsonl": "w6"}
    names |= dict.fromkeys(["README_en.md", "README.zh-CN.md", "readme.markdown"], "w8")
    folder = write_files(
        tmp_path / "c4", {n: b'{"text": "%s"}' % w.encode() for n, w in names.items()}
    )
    other = write_lines(tmp_path / "a.txt", ["w7"])
    with WebServer(tmp_path) as web:
        for inputs in folder, [folder], [other, folder], [f"{web.url}/a.txt", f"{web.url}/c4/"]:
            with pytest.raises(jb.DataError, match=r"holds both 'c4-train.*' and 'c4-validation"):
                jb.prepare(inputs, tmp_path / "out", tokenizer=tokenizer)
    assert texts(train_shard(folder / "c4-train.*")) == ["[CLS] w1 [SEP]"]
    assert [text.split()[1] for text in texts(train_shard(folder / "*"))] == ["w1", "w2", "w6"]
    assert re.search("passed over: .*LICENSE.*README.md", capsys.readouterr().err)
    assert texts(train_shard(folder / "README.md")) == ["[CLS] w3 [SEP]"]
    assert texts(train_shard((folder / "README.md", other))) == [f"[CLS] w{n} [SEP]" for n in "73"]


@pytest.mark.parametrize(
    ("names", "are_splits"),
    [
        (["src/train.py", "tests/test_model.py"], False),
        (["Bullet_train.txt", "Turing_test.txt"], False),
        (["wiki.train.raw", "wiki.valid.raw"], True),
        (["train/a.txt", "val/b.txt"], True),
        (["web_train.jsonl", "wiki_test.jsonl"], True),
    ],
)
def test_documents_with_words_for_splits_in_their_names(tmp_path, train_shard, names, are_splits):
    inputs = write_files(tmp_path / "in[1]", dict.fromkeys(names, b'{"text": "w1"}'))
    if are_splits:
        with pytest.raises(jb.DataError, match="holds both") as caught:
            train_shard(inputs)
        inputs = ast.literal_eval(re.search(r"pass ('.*') for all", str(caught.value))[1])
    assert texts(train_shard(inputs)) == ["[CLS] w1 [SEP]"] * 2


TEXT = "".join(f'{{"text": "{word} {n**3}"}}\n' for n, word in enumerate(WORDS)).encode()
UNUSABLE = {
    "b.jsonl.zst": (pyarrow.compress(TEXT, "zstd", asbytes=True)[:-9], "cannot be read"),
    "bz2.txt": (bz2.compress(TEXT), "is not text"),
    "xz.jsonl.gz": (gzip.compress(lzma.compress(TEXT)), "is not text"),
    "unfinished.txt": (bytes(9_000), "is not text"),
    "array.json": (b'["w1", "w2"]', "has no record.*Put one on each line"),
    "nested.json": (b'{"data": [{"text": "w1"}]}', "has no record.*'text'"),
    "key.jsonl": (b'{"content": "w1"}\n{"content": "w2"}', "has no record.*'content'"),
    "indented.json": (b'{\n "text": "w1"\n}', "has no record.*not JSON"),
}


@pytest.mark.parametrize("options", [{}, {"flat": True, "eos": "[SEP]"}, {"encoding": "latin-1"}])
@pytest.mark.parametrize("name", UNUSABLE)
def test_a_whole_file_is_never_skipped_as_a_bad_record(tmp_path, tokenizer, name, options):
    content, cause = UNUSABLE[name]
    folder = write_files(tmp_path / "in", {"a.jsonl": TEXT, name: content})
    with pytest.raises(jb.DataError, match=f"{name}' {cause}"):
        jb.prepare(folder, tmp_path / "out", tokenizer=tokenizer, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"flat": True, "eos": "[SEP]"}])
def test_a_book_in_another_encoding_is_not_skipped(tmp_path, tokenizer, options):
    files = {"a.jsonl": TEXT, "book.txt": "w1 café\n".encode("cp1252") * 9}
    run = functools.partial(jb.prepare, write_files(tmp_path / "in", files), tmp_path / "out")
    with pytest.raises(jb.DataError, match=r"book\.txt' has no record.*encoding"):
        run(tokenizer=tokenizer, **options)
    assert run(tokenizer=tokenizer, encoding="cp1252", **options).bad_records == 0


def test_a_stray_byte_spoils_only_its_record(tmp_path, tokenizer):
    files = {"a.jsonl": TEXT, "b.txt": b"w1\0\nw2", "c.txt": b"caf\xe9\nw2", "d.txt": b"w1\1w2\1w3"}
    summary = jb.prepare(write_files(tmp_path / "in", files), tmp_path / "out", tokenizer=tokenizer)
    assert (summary.records, summary.bad_records) == (305, 2)


BAD = [
    ('{"table": ', "it is not JSON"),
    ("[" * 100_000, "nested too deeply"),
    ("[1, 2]", "it is not an object with"),
    ({"uuid": "a"}, "it is not an object with"),
    ({"table": None}, "table must be an object"),
    (web_table([], []), "header has no columns"),
    (web_table([{"title": "w1"}], []), "no 'name'"),
    (web_table([heading("w1", "date")], []), "must be 'text' or 'real', but it is 'date'"),
    (web_table(["w1"], ["w2"]), "a row must be a list"),
    (web_table(["w1"], [[{"a": 1}]]), "a cell must be text"),
    (web_table(["w1"], [["w2", "w3"]]), "a row has 2 cells, but the header has 1"),
    (web_table(["w1"], [], [{}]), "a sentence of context_before must be text"),
    ('{"text": "\0"}', "a zero byte"),
]


def test_bad_lines_are_reported_once_with_their_place_and_skipped(tmp_path, tokenizer, capsys):
    good = {"text": "w1"}
    path = write_lines(tmp_path / "a.jsonl", [good, "", *(line for line, _ in BAD), good])
    path.write_bytes(path.read_bytes() + '{"text": "café"}'.encode("cp1252"))
    options = {"epochs": 2, "dev_share": 0, "max_bad_share": 0.9}
    summary = jb.prepare(path, tmp_path / "out", tokenizer=tokenizer, **options)
    assert (summary.records, summary.bad_records) == (len(BAD) + 3, len(BAD) + 1)
    assert texts(summary.shards[-1].path) == ["[CLS] w1 [SEP]"] * 2
    causes = [*enumerate((cause for _, cause in BAD), 3), (len(BAD) + 4, "encoding=")]
    for report, (line, cause) in zip(capsys.readouterr().err.splitlines(), causes, strict=True):
        assert report.startswith(f"{path}:{line}: bad record: ")
        assert cause in report


@pytest.mark.slow
@pytest.mark.parametrize("format", ["lines", "paragraphs"])
def test_a_huge_line_is_passed_over_without_being_held(tmp_path, train_shard, capsys, format):
    path = write_lines(tmp_path / "a", ["w1", "", "x" * 48_000_000, "", "w2"])
    tracemalloc.start()
    try:
        shard = train_shard(path, format=format, max_bad_share=0.5)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert texts(shard) == ["[CLS] w1 [SEP]", "[CLS] w2 [SEP]"]
    assert "a:3: bad record: it has over 4,000,000 characters" in capsys.readouterr().err


def test_a_file_that_cannot_be_used_is_named(tmp_path, train_shard):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"w1\n" * 1_000)[:-9])
    (tmp_path / "blank").write_text("\n \n")
    os.mkfifo(tmp_path / "pipe")
    causes = {"cut.gz": "cannot be read", "blank": "0 records", "pipe": "a pipe", "gone": "exist"}
    for name, cause in causes.items():
        with pytest.raises(jb.DataError, match=cause) as caught:
            train_shard(tmp_path / name)
        assert str(tmp_path / name) in str(caught.value)


@pytest.mark.parametrize("other", ['"header": "A title"', '"table": null', '"table": "users"'])
def test_text_may_have_other_keys_named_as_a_tables_are(train_shard, other):
    shard = train_shard([f'{{"text": "w1", {other}}}'], format="jsonl")
    assert texts(shard) == ["[CLS] w1 [SEP]"]


def test_another_encoding_must_be_named(tmp_path, train_shard):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_bytes("café w1".encode("cp1252"))
    (tmp_path / "in" / "b.txt").write_bytes("café w2".encode("utf-8-sig"))
    with pytest.raises(jb.DataError, match=r'a\.txt:1: .*encoding="cp1252"'):
        train_shard(tmp_path / "in")
    found = texts(train_shard(tmp_path / "in", encoding="cp1252"))
    assert found == ["[CLS] café w1 [SEP]", "[CLS] café w2 [SEP]"]
