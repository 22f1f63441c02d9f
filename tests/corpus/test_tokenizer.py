import hashlib
import json
import sys

import h5py
import pytest
import tokenizers

import jaxbatch as jb
from tests.corpora import VOCABULARY, texts, web_table, write_lines, write_tokenizer
from tests.helpers import DATA
from tests.shards import instances


def test_bert_by_name(train_shard):
    table = web_table(["City"], [["Paris"]], ["Hello, world!"])
    path = train_shard([table], tokenizer="google-bert/bert-base-uncased", masks=False)
    context, cell = [7592, 1010, 2088, 999], [2103, 1064, 3793, 1064, 3000]
    assert instances(path)[0]["token_ids"] == [101, *context, 102, *cell, 102]
    config = json.loads((path.parent.parent / "config.json").read_text())
    assert config["vocab_size"] == 30_522
    assert config["special_tokens"] == {"pad": 0, "cls": 101, "sep": 102, "mask": 103, "unk": 100}


def test_special_ids_are_those_of_the_tokenizers_own_template(tmp_path):
    name = "sentence-transformers/all-mpnet-base-v2"  # it has [CLS] and [MASK] as unused words
    corpus = write_lines(tmp_path / "a.txt", ["Hello, world!"])
    summary = jb.prepare(corpus, tmp_path / "out", tokenizer=name, masks=False)
    expected = {"cls": 0, "pad": 1, "sep": 2, "unk": 104, "mask": 30_526}
    assert summary.config["special_tokens"] == expected
    assert instances(summary.shards[0].path)[0]["token_ids"] == [0, 7596, 1014, 2092, 1003, 2]


LETTERS = ["<s>", "</s>", "<unk>", "<mask>", *"▁<>/abkmnsu"]
MERGES = [["<", "s"], ["<s", ">"], ["<s>", "a"]]
MODELS = {  # as in XLM-R, the model itself can make a special token
    "unigram": {"type": "Unigram", "unk_id": 2, "vocab": [[token, -1.0] for token in LETTERS]},
    "bpe": {
        "type": "BPE",
        "unk_token": "<unk>",
        "vocab": {token: number for number, token in enumerate([*LETTERS, "<s", "<s>a"])},
        "merges": MERGES,
    },
}


def write_model(path, model):
    marked = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": LETTERS[n], "special": True, **marked} for n in range(4)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return write_tokenizer(path, model=MODELS[model], added_tokens=added, pre_tokenizer=spaces)


@pytest.mark.parametrize("model", MODELS)
def test_markup_that_looks_like_a_special_token_stays_text(train_shard, tokenizer, model):
    text = "a <s>b</s> <mask> <unk>"
    (row,) = instances(train_shard([text], tokenizer=write_model(tokenizer, model), masks=False))
    first, *middle, last = row["token_ids"]
    assert (first, last, min(middle) > 3) == (0, 1, True)
    assert "".join([*LETTERS, "<s"][n] for n in middle).replace("▁", " ").strip() == text


@pytest.mark.parametrize("kind", ["plain", "two spellings", "reachable"])
def test_a_rerun_keeps_a_first_releases_shards_only_if_they_are_right(tmp_path, tokenizer, kind):
    if kind == "two spellings":
        template = {"type": "BertProcessing", "cls": ["w0", 14], "sep": ["w1", 15]}
        write_tokenizer(tokenizer, post_processor=template)
    elif kind == "reachable":
        write_model(tokenizer, "unigram")
    corpus = write_lines(tmp_path / "a.txt", ["a b"])
    summary = jb.prepare(corpus, tmp_path / "out", tokenizer=tokenizer)
    keys = list(json.loads((DATA / "prepare_config_v1.json").read_text()))
    settings = {key: summary.config[key] for key in keys[keys.index("context") :]}
    old = hashlib.sha256(json.dumps([1, settings], sort_keys=True).encode()).hexdigest()[:32]
    with h5py.File(summary.shards[0].path, "r+") as file:
        file.attrs["prepare"] = file.attrs["prepare"].replace(summary.config["fingerprint"], old)
    (tmp_path / "out/config.json").write_text(json.dumps(summary.config | {"format_version": 1}))
    rerun = jb.prepare(corpus, tmp_path / "out", tokenizer=tokenizer)
    assert rerun.shards[0].reused == (kind == "plain")


def test_a_tokenizer_is_a_file_a_folder_or_an_object(train_shard, tokenizer):
    for source in (
        str(tokenizer),
        tokenizer.parent,
        tokenizers.Tokenizer.from_file(str(tokenizer)),
    ):
        assert texts(train_shard(["w1 w2"], tokenizer=source)) == ["[CLS] w1 w2 [SEP]"]


def test_its_own_padding_and_truncation_are_ignored(train_shard, tokenizer):
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_token": "w9"}
    padding |= {"pad_id": VOCABULARY.index("w9"), "pad_type_id": 0}
    truncation = {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    write_tokenizer(tokenizer, padding=padding, truncation=truncation)
    assert texts(train_shard(["w1 w2"])) == ["[CLS] w1 w2 [SEP]"]


def test_text_cannot_spell_a_special_token_or_break_the_tokenizer(train_shard, tokenizer):
    lines = [{"text": "w1 [SEP] w2"}, {"text": "w1 \ud83d"}]
    found = texts(train_shard(lines))
    assert found == ["[CLS] w1 [UNK] [UNK] [UNK] w2 [SEP]", "[CLS] w1 [UNK] [SEP]"]
    write_tokenizer(tokenizer, pre_tokenizer={"type": "WhitespaceSplit"})  # "[SEP]" is a word now
    assert texts(train_shard(lines))[0] == "[CLS] w1 [UNK] w2 [SEP]"


def test_a_vocabulary_past_uint16(train_shard, tokenizer):
    write_tokenizer(tokenizer, [*VOCABULARY, *(f"x{n}" for n in range(len(VOCABULARY), 66_000))])
    assert instances(train_shard(["x65999"], masks=False))[0]["token_ids"] == [2, 65_999, 3]


def test_a_mask_token_is_needed_only_for_masks(train_shard, tokenizer):
    write_tokenizer(tokenizer, ["w0" + t if t == "[MASK]" else t for t in VOCABULARY])
    assert texts(train_shard(["w1"], masks=False)) == ["[CLS] w1 [SEP]"]
    with pytest.raises(jb.DataError, match=r"no \[MASK\] or <mask> token"):
        train_shard(["w1"])


def test_a_wrong_file_is_named(train_shard, tokenizer):
    with pytest.raises(jb.DataError, match=r"'gone\.json' cannot be read"):
        train_shard(["w1"], tokenizer="gone.json")
    for content in ("[PAD]\n[UNK]\n", "{}", '{"model": {"type": "Other"}}'):
        tokenizer.write_text(content)
        with pytest.raises(jb.DataError, match=r"tokenizer\.json' is not a tokenizer\.json"):
            train_shard(["w1"])


def test_without_the_package_the_extra_is_named(train_shard, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"\.\[tokenizers\]"):
        train_shard(["w1"])
