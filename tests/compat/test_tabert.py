import json
from types import SimpleNamespace

import numpy as np
import pytest

from jaxbatch.compat.tabert import ContextSampler, InputFormatter, TableDatabase, generate_for_epoch
from tests.corpora import contents, random_tables, texts, web_table, write_lines, write_tokenizer
from tests.helpers import DATA, run_python
from tests.shards import datasets, instance, instances

RECORDED = [json.loads(line) for line in (DATA / "instances.jsonl").read_text().splitlines()]
MASTER, OTHER = SimpleNamespace(is_master=True), SimpleNamespace(is_master=False)


class Example(list):
    """A user's example: the instances to give, and the errors to raise, in turn."""

    def serialize(self):
        return {"uuid": f"table of {len(self)}"}


class Formatter:
    def get_pretraining_instances_from_example(self, example, context_sampler):
        for item in example:
            if isinstance(item, BaseException):
                raise item
            yield item | {"info": np.arange(2)}

    def remove_unecessary_instance_entries(self, instance):
        del instance["info"]


def generate(path, examples, args=OTHER):
    database = [Example(example) for example in examples]
    generate_for_epoch(database, range(len(database)), path, Formatter(), args)
    return path


def test_the_shard_is_the_legacy_one(tmp_path):
    database = {5: Example(RECORDED[:2]), 1: Example(), 3: Example(RECORDED[2:]), 4: None}
    generate_for_epoch(database, iter([5, 1, 3]), str(tmp_path / "a.h5"), Formatter(), OTHER)
    assert datasets(tmp_path / "a.h5") == datasets(DATA / "epoch_0.shard0.h5")
    assert list(contents(tmp_path)) == ["a.h5"]


def test_the_master_samples_instances_before_entries_are_removed(tmp_path):
    rows = [instance([number]) for number in range(100)]
    generate(tmp_path / "epoch_0.shard0.h5", [rows], MASTER)
    lines = (tmp_path / "epoch_0.shard0.sample.json").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [row | {"info": [0, 1]} for row in rows[::20]]


def test_a_failing_example_is_reported_and_the_rest_go_on(tmp_path, capsys):
    first, second, *rest = RECORDED
    wrong = second | {"masked_lm_label_ids": []}
    examples = [[wrong], [first, OSError("no table")], [{"token_ids": [1]}], [second, *rest]]
    assert instances(generate(tmp_path / "a.h5", examples, MASTER)) == RECORDED
    err = capsys.readouterr().err
    assert err.count("Traceback") == 3
    assert 'Example 1 failed: {"uuid": "table of 2"}' in err
    assert "OSError: no table" in err
    assert json.loads((tmp_path / "a.sample.json").read_text())["token_ids"] == first["token_ids"]


def test_an_example_that_cannot_be_read_or_serialized_is_reported_too(tmp_path, capsys):
    generate_for_epoch([7, Example(RECORDED)], [9, 0, 1], tmp_path / "a.h5", Formatter(), OTHER)
    assert instances(tmp_path / "a.h5") == RECORDED
    assert capsys.readouterr().err.count(" failed: ") == 2


def test_ctrl_c_ends_it_and_leaves_the_old_files(tmp_path):
    generate(tmp_path / "a.h5", [RECORDED], MASTER)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        generate(tmp_path / "a.h5", [RECORDED[1:], [KeyboardInterrupt()]], MASTER)
    assert contents(tmp_path) == before


def test_a_full_disk_is_not_blamed_on_the_examples(tmp_path):
    tokenizer = str(write_tokenizer(tmp_path / "tokenizer.json"))
    corpus = str(write_lines(tmp_path / "a.jsonl", random_tables(12)))
    code = f"""
        import resource, sys, types
        from jaxbatch.compat.tabert import *

        sys.stderr = sys.stdout
        tables, formatter = TableDatabase({corpus!r}, {tokenizer!r}), InputFormatter({tokenizer!r})
        args = types.SimpleNamespace(is_master=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, 1_000))
        try:
            generate_for_epoch(tables, [11] * 1_000, {str(tmp_path / "a.h5")!r}, formatter, args)
        except OSError as error:
            print(error.strerror)
    """
    assert run_python(code) == "File too large\n"


def test_our_database_and_formatter_fit(tmp_path, capsys):
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    table = web_table(["w1"], [["w2"]], ["w3 w4", "w5"])
    corpus = write_lines(tmp_path / "a.jsonl", [table, "{", {"text": "w1"}, *random_tables(20)])
    database = TableDatabase(corpus, tokenizer)
    assert len(database) == 21
    assert [line.split(":")[1] for line in capsys.readouterr().err.splitlines()] == ["2", "3"]
    assert database[0].serialize()["columns"] == [{"name": "w1", "type": "text", "values": ["w2"]}]
    formatter = InputFormatter(tokenizer, context="windows", max_context=2)

    def epoch(name, indices=range(21), **args):
        args = SimpleNamespace(is_master=True, **args)
        generate_for_epoch(database, np.array(indices), tmp_path / name, formatter, args)
        return instances(tmp_path / name)

    rows = epoch("0.h5")
    assert texts(tmp_path / "0.h5")[:2] == [
        f"[CLS] {context} [SEP] w1 | text | w2 [SEP]" for context in ("w3 w4", "w5")
    ]
    assert '"tokens": ["[CLS]"' in (tmp_path / "0.sample.json").read_text()
    assert epoch("0.h5", range(1, 21)) == rows[2:]
    assert epoch("1.h5") != rows != epoch("0.h5", seed=1)
    assert capsys.readouterr().err == ""


def test_the_sampler_serves_a_users_own_tokens():
    example = SimpleNamespace(context=([["a", "b"], ["c"]], []))
    assert list(ContextSampler()(example, 2)) == [["b", "c"]]
    assert list(ContextSampler()(example, 2, "windows")) == [["a", "b"], ["c"]]


def test_an_entry_that_json_cannot_spell_costs_no_instance(tmp_path):
    formatter = SimpleNamespace(
        get_pretraining_instances_from_example=lambda example, sampler: [
            instance([example]) | {"spans": {(0, 1): "cell"}}
        ],
        remove_unecessary_instance_entries=lambda instance: None,
    )
    generate_for_epoch(
        [5, 6], [0, 1], tmp_path / "a.h5", formatter, SimpleNamespace(is_master=True)
    )
    assert instances(tmp_path / "a.h5") == [instance([5]), instance([6])]
