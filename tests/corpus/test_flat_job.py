import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

import jaxbatch as jb
from jaxbatch.cli.main import main
from jaxbatch.corpus import dev_split, job, records, text_formats
from tests.corpora import VOCABULARY, WORDS, contents, goes_to_dev, write_lines, write_tokenizer
from tests.helpers import DATA

SEP = VOCABULARY.index("[SEP]")
DOCUMENTS = [" ".join(WORDS[n : n + 1 + n % 7]) for n in range(60)]


@pytest.fixture
def flat(tmp_path, tokenizer):
    def prepare(corpus, out="out", **options):
        usual = {"tokenizer": tokenizer, "eos": "[SEP]", "dev_share": 0}
        return jb.prepare(corpus, tmp_path / out, flat=True, **usual | options)

    return prepare


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """The documents as JSON lines, which make five parts."""
    monkeypatch.setattr(records, "_PART_CHARACTERS", 350)
    monkeypatch.setattr(job, "_TASK_RECORDS", 5)
    return write_lines(tmp_path / "a.jsonl", [{"text": text} for text in DOCUMENTS])


def stream(folder):
    return [token for path in sorted(folder.glob("*.npy")) for token in np.load(path).tolist()]


def expected(documents):
    return [n for text in documents for n in [*map(VOCABULARY.index, text.split()), SEP]]


def documents_of(tokens):
    return " ".join(VOCABULARY[n] for n in tokens).removesuffix(" [SEP]").split(" [SEP] ")


def reference(source):
    return source.compile() if hasattr(source, "compile") else source


def test_text_tables_and_sources_give_the_same_tokens(tmp_path, flat):
    write_lines(tmp_path / "a.jsonl", [{"body": text} for text in [None, *DOCUMENTS, ""]])
    write_lines(tmp_path / "lines", DOCUMENTS)
    (tmp_path / "a.gz").write_bytes(gzip.compress("\r\n[SEP]\r\n".join(DOCUMENTS).encode()))
    body = pyarrow.array([None, *DOCUMENTS, " "])
    for name, column in {"a": body, "b": body.dictionary_encode()}.items():
        table = pyarrow.table({"id": range(62), "body": column})
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=25)
    packed = pyarrow.compress((tmp_path / "a.jsonl").read_bytes(), "zstd", asbytes=True)
    (tmp_path / "a.jsonl.zst").write_bytes(packed)
    table.to_pandas().to_json(tmp_path / "a.json", orient="records", indent=1)
    table.to_pandas().to_csv(tmp_path / "a.csv")
    names = ["a.jsonl", "lines", "a.gz", "a.parquet", "b.parquet", "a.jsonl.zst", "a.json", "a.csv"]
    sources = {"table": jb.Table(table, missing={"body": ""}), "dict": {"body": DOCUMENTS}}
    for name, corpus in ({name: tmp_path / name for name in names} | sources).items():
        format = "lines" if name == "lines" else "auto"
        train, dev = flat(corpus, column="body", format=format).shards
        assert np.load(train.path).tolist() == expected(DOCUMENTS), name
        assert (train.instances, train.tokens) == (60, len(expected(DOCUMENTS)))
        assert (np.load(dev.path).shape, np.load(dev.path).dtype) == ((0,), np.uint16)


def long_text():
    rng = random.Random(0)
    parts = ["word", " the", " café", "\n", "\n\n", "    def", ".", " 12", " 日本語", "\t", " <s>"]
    return "".join(rng.choices(parts, k=4_000))


def test_a_long_file_gives_what_gpt2_gives_for_all_of_it(tmp_path, flat, monkeypatch):
    monkeypatch.setattr(text_formats, "_PIECE_CHARACTERS", 300)
    (tmp_path / "a.txt").write_text(long_text(), encoding="utf-8")
    name = "openai-community/gpt2"
    summary = flat(tmp_path / "a.txt", tokenizer=name, eos=None)
    whole = reference(tokenizers.Tokenizer.from_pretrained(name)).encode(long_text()).ids
    assert stream(tmp_path / "out/train") == [*whole, 50_256]
    assert (summary.records > 40, summary.config["eos_id"]) == (True, 50_256)


def test_a_tokenizer_that_adds_a_space_and_a_first_token_adds_them_once(
    tmp_path, flat, tokenizer, monkeypatch
):
    monkeypatch.setattr(text_formats, "_PIECE_CHARACTERS", 20)
    vocab = {token: number for number, token in enumerate([*VOCABULARY[:5], *"▁ab\n"])}
    write_tokenizer(
        tokenizer,
        model={"type": "BPE", "vocab": vocab, "merges": []},
        pre_tokenizer=None,
        normalizer={  # as Llama 2's
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        post_processor={"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    )
    text = "ab ba a\n" * 30
    (tmp_path / "a.txt").write_text(text)
    flat(tmp_path / "a.txt", eos=None)
    assert stream(tmp_path / "out/train") == [2, *map(vocab.get, f" {text}".replace(" ", "▁")), 3]


def test_a_document_ends_where_a_piece_of_it_goes_to_the_other_split(tmp_path, flat, monkeypatch):
    monkeypatch.setattr(text_formats, "_PIECE_CHARACTERS", 40)
    monkeypatch.setattr(dev_split, "_WHOLE_CHARACTERS", 100)
    flat(write_lines(tmp_path / "a.txt", [" ".join(WORDS[:9]), " ".join(WORDS[9:])]), dev_share=0.3)
    found = [
        d for split in ("train", "dev") for d in documents_of(stream(tmp_path / "out" / split))
    ]
    assert len(found) > 4
    assert " ".join(sorted(found, key=lambda text: int(text.split()[0][1:]))) == " ".join(WORDS)


@pytest.mark.parametrize("joint", ["[SEP]", "[SEP]\n", "\n[SEP]\n", " [SEP] "])
def test_a_document_has_one_side_whatever_comes_before_it(tmp_path, flat, monkeypatch, joint):
    monkeypatch.setattr(text_formats, "_PIECE_CHARACTERS", 40)
    documents = [" ".join([word] * (20 + n)) for n, word in enumerate(WORDS[:50])]
    dev = [text for text in documents if goes_to_dev(text, 0.3)]
    (tmp_path / "a.txt").write_text(joint.join(documents))
    flat(tmp_path / "a.txt", dev_share=0.3)
    assert stream(tmp_path / "out/dev") == expected(dev)
    assert stream(tmp_path / "out/train") == expected(t for t in documents if t not in dev)


@pytest.mark.parametrize("joint", ["[SEP]", "[SEP]\n", "\n[SEP]\n"])
def test_the_pieces_of_a_long_document_keep_their_sides(tmp_path, flat, monkeypatch, joint):
    monkeypatch.setattr(text_formats, "_PIECE_CHARACTERS", 40)
    monkeypatch.setattr(dev_split, "_WHOLE_CHARACTERS", 100)
    found = set()
    for front in "", *("w0" + " " * spaces + joint for spaces in range(30, 45)):
        (tmp_path / "a.txt").write_text(front + " ".join(WORDS[1:]))
        flat(tmp_path / "a.txt", dev_share=0.3)
        found.add(frozenset({VOCABULARY[n] for n in stream(tmp_path / "out/dev")} - {"w0"}))
    (dev,) = found
    assert 20 < len(dev) < 200


@pytest.mark.slow
def test_any_workers_and_ranks_give_the_same_tokens(tmp_path, flat, corpus):
    assert len(flat(corpus, "one", dev_share=0.2).shards) == 10
    train, dev = (documents_of(stream(tmp_path / "one" / split)) for split in ("train", "dev"))
    assert sorted(train + dev) == sorted(DOCUMENTS)
    assert dev == [text for text in DOCUMENTS if goes_to_dev(text, 0.2)]
    flat(corpus, "processes", dev_share=0.2, workers=2)
    assert contents(tmp_path / "processes") == contents(tmp_path / "one")
    ranks = [flat(corpus, "array", dev_share=0.2, rank=r, world_size=7) for r in range(7)[::-1]]
    assert sum(summary.records for summary in ranks) == 60
    for split in ("train", "dev"):
        assert stream(tmp_path / "array" / split) == stream(tmp_path / "one" / split)
    with pytest.raises(ValueError, match=r"other settings.*part_00000\.shard1\.npy"):
        flat(corpus, "array", dev_share=0.2)


def test_a_rerun_goes_on_from_the_part_that_failed(tmp_path, flat, corpus):
    class Failing(ThreadPoolExecutor):
        def submit(self, work, task):
            if task[0][0] > 32:
                raise KeyboardInterrupt
            return super().submit(work, task)

    with Failing(1) as executor, pytest.raises(KeyboardInterrupt):
        flat(corpus, executor=executor)
    assert not (tmp_path / "out/config.json").exists()
    first = tmp_path / "out/train/part_00000.shard0.npy"
    first.write_bytes(first.read_bytes()[:-2])
    assert [shard.reused for shard in flat(corpus).shards[::2]] == [False, True] + [False] * 3
    flat(corpus, "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    assert stream(tmp_path / "out/train") == expected(DOCUMENTS)
    assert not any(shard.reused for shard in flat(corpus, eos="[PAD]").shards)


def test_bad_records_are_skipped_and_counted_over_all_parts(tmp_path, flat, corpus, capsys):
    good = [{"text": text} for text in DOCUMENTS]
    write_lines(corpus, [{"body": "w1"}, *good[:30], "{", *good[30:], {"text": ["w1"]}])
    assert flat(corpus).bad_records == flat(corpus).bad_records == 3
    assert stream(tmp_path / "out/train") == expected(DOCUMENTS)
    reports = capsys.readouterr().err.splitlines()
    assert [report.split(":")[1] for report in reports] == ["1", "32", "63"]
    assert "Set column to one of 'body'" in reports[0]
    with pytest.raises(jb.DataError, match="3 bad of 63 records"):
        flat(corpus, max_bad_share=0.04)


def test_a_wrong_column_or_a_cut_parquet_file_is_named(tmp_path, flat):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": [[1]], "body": ["w1"]}), path)
    with pytest.raises(jb.DataError, match=r"a\.parquet' has no column of text.*: 'body'"):
        flat(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(jb.DataError, match=r"a\.parquet' is cut off or damaged"):
        flat(path)


def test_a_csv_file_is_not_taken_for_text_unasked(tmp_path, flat):
    path = write_lines(tmp_path / "a.csv", ["w1 w2"])
    with pytest.raises(jb.DataError, match=r"a\.csv' has no column of text named 'text'"):
        flat(path)
    assert np.load(flat(path, format="lines").shards[0].path).tolist() == expected(["w1 w2"])


def test_a_sources_bad_row_is_a_bad_record(flat, corpus, capsys):
    corpus.write_text(corpus.read_text() + "{\n")
    summary = flat(jb.Table(corpus))
    assert (stream(summary.shards[0].path.parent), summary.bad_records) == (expected(DOCUMENTS), 1)
    assert "Line 61 of" in capsys.readouterr().err


def test_a_vocabulary_past_uint16(tmp_path, flat, tokenizer):
    write_tokenizer(tokenizer, [*VOCABULARY, *(f"x{n}" for n in range(len(VOCABULARY), 65_537))])
    summary = flat(write_lines(tmp_path / "a.txt", ["x65536"]))
    assert (stream(tmp_path / "out/train"), summary.config["dtype"]) == ([65_536, SEP], "uint32")


def test_the_command_writes_config_version_3_and_keeps_version_2(
    tmp_path, tokenizer, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "a.txt", ["w1 w2"])
    command = "prepare a.txt out --tokenizer tokenizer.json --flat --eos [SEP]"
    assert main(command.split()) == 0
    assert "part_00000.shard0.npy: 1 documents, 3 tokens" in capsys.readouterr().out
    recorded = json.loads((DATA / "prepare_config_v3.json").read_text())
    assert json.loads((tmp_path / "out/config.json").read_text()) == recorded
    (tmp_path / "out/config.json").write_bytes(
        old := (DATA / "prepare_config_v2.json").read_bytes()
    )
    assert main(command.split()) == 0
    assert (tmp_path / "out/config.json").read_bytes() == old
