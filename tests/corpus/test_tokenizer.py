import json
import sys

import pytest
import tokenizers

import jaxbatch as jb
from tests.corpora import VOCABULARY, texts, web_table, write_tokenizer
from tests.shards import instances


def test_bert_by_name(train_shard):
    table = web_table(["City"], [["Paris"]], ["Hello, world!"])
    path = train_shard([table], tokenizer="google-bert/bert-base-uncased", masks=False)
    context, cell = [7592, 1010, 2088, 999], [2103, 1064, 3793, 1064, 3000]
    assert instances(path)[0]["token_ids"] == [101, *context, 102, *cell, 102]
    config = json.loads((path.parent.parent / "config.json").read_text())
    assert config["vocab_size"] == 30_522
    assert config["special_tokens"] == {"pad": 0, "cls": 101, "sep": 102, "mask": 103, "unk": 100}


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
    assert texts(train_shard(lines))[0] == "[CLS] w1 w2 [SEP]"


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
