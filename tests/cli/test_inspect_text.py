"""`jaxbatch inspect` on text and chats, whose lines must lead to the tokenizer's own ids."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.inspection import text
from tests.cli.test_inspect import faults_of, pasted, report_of, run
from tests.cli.test_inspect_kinds import JPEG
from tests.helpers import write_files
from tests.tf_files import serialized, write_tfrecord

TEXTS = ["one two", "two two one", "one"]
LINES = "".join(json.dumps({"id": n, "text": own}) + "\n" for n, own in enumerate(TEXTS)).encode()
IDS = {(1, 2, 0), (2, 2, 1, 0), (1, 0)}


@pytest.fixture(autouse=True)
def _with_small_tokenizers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["<|endoftext|>", "one", "two", "user", "assistant", "?"]
    model = {"type": "WordLevel", "unk_token": "?", "vocab": {w: i for i, w in enumerate(words)}}
    end = {"id": 0, "content": words[0], "special": True}
    end |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = json.dumps(
        {
            "version": "1.0",
            "model": model,
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "added_tokens": [end],
        }
    )
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    files = {"text/tokenizer.json": spec, "chat/tokenizer.json": spec}
    write_files(
        Path(), {n: t.encode() for n, t in (files | {"chat/chat_template.jinja": template}).items()}
    )
    monkeypatch.setattr(text, "_FOR_TEXT", "text")
    monkeypatch.setattr(text, "_FOR_CHATS", "chat")


def ids_of(source):
    return {tuple(source[row]["input_ids"].tolist()) for row in range(len(source))}


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("a.jsonl", {"a.jsonl": LINES}),
        ("*.json.gz", {"a.json.gz": gzip.compress(LINES)}),
        (
            "data",
            {"data/a.JSONL": LINES, "data/README.md": b"About.", "data/dataset_info.json": b"{}"},
        ),
        ("a.json", {"a.json": json.dumps([{"text": own} for own in TEXTS]).encode()}),
        ("a.csv", {"a.csv": "\n".join(["id,text", *(f"7,{own}" for own in TEXTS)]).encode()}),
        ("data", {f"data/{n}.txt": own.encode() for n, own in enumerate(TEXTS)}),
    ],
)
def test_the_lines_for_text_give_a_language_models_inputs(path, files):
    write_files(Path(), files)
    loader = pasted(path)
    assert ids_of(loader.source) == IDS
    assert (loader[0]["labels"] >= 0).sum() == 6


def test_one_text_file_and_records_of_text():
    Path("input.txt").write_text(TEXTS[1])
    assert ids_of(pasted("input.txt").source) == {(2, 2, 1, 0)}
    write_tfrecord(Path("a.tfrecord"), (serialized({"text": [own.encode()]}) for own in TEXTS))
    assert ids_of(pasted("a.tfrecord").source) == IDS


def test_text_in_class_folders_is_not_packed_and_keeps_its_labels():
    write_files(Path("data"), {"bad/a.txt": b"one", "good/a.txt": b"two two"})
    batch = pasted("data")[0]
    assert dict(zip(batch["label"].tolist(), batch["length"].tolist(), strict=True)) == {0: 2, 1: 3}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]},
        {"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]},
    ],
)
def test_the_lines_for_chats_learn_only_the_replies(row):
    Path("a.jsonl").write_text(json.dumps(row | {"id": "a"}) + "\n")
    inputs = pasted("a.jsonl")[0]
    assert inputs["input_ids"][0, :4].tolist() == [3, 1, 4, 2]
    assert inputs["labels"][inputs["labels"] >= 0].tolist() == [2]


def test_text_beside_its_ids_and_a_list_of_words_are_not_tokenized():
    Path("a.jsonl").write_text('{"text": "one", "ids": [1, 5]}\n{"text": "two", "ids": [2]}\n')
    assert "ids" in pasted("a.jsonl")[0]
    Path("b.jsonl").write_text('{"words": ["one", "two"]}\n')
    assert not any("tokenize" in line for line in report_of("b.jsonl")["code"])


def test_bad_text_is_listed_and_splits_are_refused():
    write_files(Path("data"), {"a.txt": "é".encode("latin1"), "b.txt": b"one"})
    assert "not UTF-8" in faults_of("data")["data/a.txt"]
    assert (report_of("data")["rows"], "tokenize" in report_of("data")["code"][2]) == (1, True)
    Path("a.jsonl").write_bytes(LINES + b"oops\n" + LINES)
    assert list(faults_of("a.jsonl")) == ["a.jsonl"]
    write_files(Path("splits"), {"train.jsonl": LINES, "test.jsonl": LINES})
    status, _, err = run("splits")
    assert (status, "holds both" in err) == (2, True)


def test_records_as_imagenets_give_pictures_and_labels_of_one_shape():
    def example(row):
        edges = {f"image/object/bbox/{e}": [0.5] * row for e in ("xmin", "ymin", "xmax", "ymax")}
        return serialized({"image/encoded": [JPEG], "image/class/label": [1 + row % 2], **edges})

    write_tfrecord(Path("a.tfrecord"), map(example, range(1, 7)))
    batch = pasted("a.tfrecord")[0]
    assert set(batch.keys()) == {"image", "label"}
    assert np.array_equal(batch["label"], (batch.index + 1) % 2)


def test_text_files_of_several_splits_are_refused_unless_they_are_listed():
    write_files(Path("wiki"), {"wiki.train.txt": b"one", "wiki.valid.txt": b"two"})
    status, _, err = run("wiki")
    assert (status, "holds both" in err) == (2, True)
    with pytest.raises(jb.DataError, match="holds both"):
        jb.tokenize(jb.Files("wiki", label=None), "text")
    listed = jb.Files(sorted(Path("wiki").iterdir()), label=None)
    assert ids_of(jb.tokenize(listed, "text")) == {(1, 0), (2, 0)}
    write_files(Path("titles"), {"Bullet_train.txt": b"one", "Turing_test.txt": b"two"})
    assert len(pasted("titles").source) == 2


def test_a_text_too_large_for_one_document_is_sent_to_prepare():
    Path("a.txt").write_bytes(b"one " * 2**22 + b"two")
    status, _, err = run("a.txt")
    assert (status, "jaxbatch prepare" in err) == (2, True)
    with pytest.raises(jb.DataError, match="jaxbatch prepare --flat"):
        jb.tokenize(jb.Files("a.txt", label=None), "text")


def test_a_lone_field_is_tokenized_when_asked_but_not_taken_for_text():
    Path("a.csv").write_text("filename,label\none,cat\ntwo,dog\none,cat\ntwo,dog\n")
    assert not any("tokenize" in line for line in report_of("a.csv")["code"])
    assert ids_of(jb.tokenize(jb.Table("a.csv", label="label"), "text")) == {(1, 0), (2, 0)}
    with pytest.raises(ValueError, match="Say which field"):
        jb.tokenize({"name": ["one"], "language": ["two"]}, "text")


def test_what_a_chat_asks_for_and_would_not_get_is_refused():
    turns = [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]
    row = jb.tokenize({"conversations": [json.dumps(turns)]}, "chat")[0]
    assert row["input_ids"][row["loss_mask"]].tolist() == [2]
    with pytest.raises(ValueError, match="'system' would not be part"):
        jb.tokenize({"conversations": [turns], "system": ["one"]}, "chat")
    with pytest.raises(jb.DataError, match="message 1 has the weight 0"):
        jb.tokenize({"conversations": [[turns[0], turns[1] | {"weight": 0}]]}, "chat")


def test_records_of_other_whole_numbers_get_no_guessed_label():
    rows = [{"pos_y": [n], "num_labels": [2], "target": [5 * n]} for n in (0, 1, 0, 1)]
    write_tfrecord(Path("a.tfrecord"), map(serialized, rows))
    assert sorted(pasted("a.tfrecord")[0]["target"].tolist()) == [0, 0, 5, 5]
