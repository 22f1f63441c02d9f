import math
from collections import Counter
from fractions import Fraction

import pytest

from tests.corpora import (
    SPECIAL,
    VOCABULARY,
    heading,
    random_tables,
    texts,
    unmasked,
    web_table,
    wiki_table,
    words,
)
from tests.shards import instance, instances


def test_a_web_table(train_shard):
    table = web_table(["w1 w2", heading("w3", "real")], [[words(10, 18), "7"]], ["w4 .", "w5"])
    path = train_shard([table])
    assert texts(path) == [
        "[CLS] w4 . w5 [SEP] w1 w2 | text | w10 w11 w12 w13 w14 [SEP] w3 | real | 7 [SEP]"
    ]
    assert instances(path)[0]["segment_a_length"] == 5


def test_a_wikipedia_table_loses_its_first_row_and_gains_its_caption(train_shard):
    table = wiki_table(["w1"], [["w2"]], [["w3", "w4"], ["w5"]], "w6")
    assert set(texts(train_shard([table] * 20))) == {"[CLS] w3 w4 w5 w6 [SEP] w1 | text | w2 [SEP]"}


def test_text_is_cut_into_instances_and_none_of_it_is_lost(train_shard):
    path = train_shard([words(0, 20), "w1"], max_length=16)
    assert texts(path) == [f"[CLS] {text} [SEP]" for text in (words(0, 14), words(14, 20), "w1")]
    assert [row["segment_a_length"] for row in instances(path)] == [16, 8, 3]


def test_a_value_is_any_that_is_not_empty_and_an_empty_column_stays(train_shard):
    names = ["w1", "w2", heading("w3", sample="w9")]
    table = web_table(names, [["w4", "", ""], [" ", None], ["w5"], []])
    assert set(texts(train_shard([table] * 30))) == {
        f"[CLS] [SEP] w1 | text | {value} [SEP] w2 | text | [SEP] w3 | text | w9 [SEP]"
        for value in ("w4", "w5")
    }


def test_the_nearest_context_is_on_either_side(train_shard):
    table = web_table(["w0"], [], ["w1 w2", "w3 w4"], ["w5 w6", "w7 w8"])
    found = {text.split(" [SEP]")[0] for text in texts(train_shard([table] * 30, max_context=3))}
    assert found == {"[CLS] w2 w3 w4", "[CLS] w5 w6 w7"}


def test_windows_hold_whole_sentences_where_they_can(train_shard):
    table = web_table(["w0"], [], ["w1 w2", "w3", "w4 w5"], ["w6 w7 w8 w9", "w10"])
    found = texts(train_shard([table, web_table(["w0"], [])], max_context=3, context="windows"))
    windows = ["w1 w2 w3 ", "w4 w5 ", "w6 w7 w8 ", "w9 w10 ", ""]
    assert found == [f"[CLS] {window}[SEP] w0 | text | [SEP]" for window in windows]


def test_columns_are_dropped_whole_but_the_first_is_cut_to_fit(train_shard):
    tables = [web_table(["w1", "w2", "w3"], [["w4"] * 3]), web_table([words(0, 50)], [["w4"]])]
    assert texts(train_shard(tables, max_length=16)) == [
        "[CLS] [SEP] w1 | text | w4 [SEP] w2 | text | w4 [SEP]",
        f"[CLS] [SEP] {words(0, 9)} | text | w4 [SEP]",
    ]


def test_the_default_caps_are_512_and_256(train_shard):
    (row,) = instances(train_shard([web_table(["w1"] * 200, [], [words(0, 300)])]))
    assert (row["segment_a_length"], len(row["token_ids"])) == (258, 258 + 50 * 5)


def test_masks_cover_a_fifth_of_the_columns_and_15_percent_of_the_context(train_shard):
    fates = Counter()
    for row in instances(train_shard([*random_tables(600), web_table(["w1"] * 15, [])])):
        tokens, places = unmasked(row), set(row["masked_lm_positions"])
        context = set(range(1, row["segment_a_length"] - 1))
        assert len(places & context) == min(max(1, round(0.15 * len(context))), len(context))
        headings, start = [], row["segment_a_length"]
        while start < len(tokens):
            bar = tokens.index("|", start)
            headings.append({*range(start, bar), bar + 1})
            start = tokens.index("[SEP]", start) + 1
        chosen = [heading for heading in headings if heading <= places]
        assert len(chosen) == math.ceil(Fraction(len(headings), 5))
        assert places - context == set().union(*chosen)
        for place in places:
            token = VOCABULARY[row["token_ids"][place]]
            assert token == "[MASK]" or token not in SPECIAL
            fates["mask" if token == "[MASK]" else token == tokens[place]] += 1
    shares = [fates[fate] / fates.total() for fate in ("mask", True, False)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


@pytest.mark.parametrize("context", ["nearest", "windows"])
@pytest.mark.parametrize(("length", "most", "cap"), [(16, 8, 1), (17, 9, 2), (40, 30, 5)])
def test_caps_are_always_kept_and_no_separator_is_masked(train_shard, context, length, most, cap):
    options = {"max_length": length, "max_context": most, "max_predictions": cap}
    for row in instances(train_shard([*random_tables(60)], context=context, **options)):
        tokens, places = unmasked(row), row["masked_lm_positions"]
        assert row["segment_a_length"] < len(tokens) <= length
        assert row["segment_a_length"] <= most + 2
        assert tokens[-1] == tokens[row["segment_a_length"] - 1] == "[SEP]"
        assert 1 <= len(places) == len(set(places)) <= cap
        assert not {tokens[place] for place in places} & {"[CLS]", "[SEP]", "|"}


def test_without_masks_the_tokens_are_the_same(train_shard):
    tables = list(random_tables(30))
    options = {"context": "windows", "max_context": 20}
    plain = train_shard(tables, masks=False, **options)
    assert texts(plain) == texts(train_shard(tables, **options))
    assert not any(row["masked_lm_positions"] for row in instances(plain))


def test_a_seed_gives_the_same_instance_in_every_release(train_shard):
    table = web_table(["w1", "w2"], [["w3", "w4"], ["w5", "w6"]], [words(10, 20)], [words(20, 30)])
    tokens = [2, 24, 25, 26, 27, 28, 29, 30, 4, 32, 33, 3, 15, 5, 6, 5, 19, 3, 4, 5, 6, 5, 20, 3]
    expected = instance(tokens, 12, [7, 8, 18, 20], [30, 31, 16, 6])
    assert instances(train_shard([table], seed=7)) == [expected]
