import contextlib
import json
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxbatch as jb
from jaxbatch.corpus import job, writing
from jaxbatch.corpus.writing import ordered_map
from jaxbatch.storage.atomic import replacing
from tests.corpora import (
    VOCABULARY,
    WORDS,
    contents,
    goes_to_dev,
    random_tables,
    texts,
    write_lines,
    write_tokenizer,
)
from tests.helpers import DATA
from tests.shards import instances


@pytest.fixture
def prepare(tmp_path, tokenizer, monkeypatch):
    """Prepares 100 tables, in tasks of 7."""
    monkeypatch.setattr(job, "_TASK_RECORDS", 7)
    corpus = write_lines(tmp_path / "tables.jsonl", random_tables(100))
    return lambda out="out", **more: jb.prepare(corpus, tmp_path / out, tokenizer=tokenizer, **more)


def reused(summary):
    return [shard.reused for shard in summary.shards]


def test_the_files_of_a_run(tmp_path, prepare):
    summary = prepare(epochs=2)
    files = contents(tmp_path / "out")
    stems = ["train/epoch_0.shard0", "dev/epoch_0.shard0", "train/epoch_1.shard0"]
    assert set(files) == {"config.json", *(s + e for s in stems for e in (".h5", ".sample.json"))}
    assert json.loads(files["config.json"]) == summary.config
    assert summary.config["vocab_size"] == len(VOCABULARY)
    assert summary.config["special_tokens"] == {"pad": 0, "unk": 1, "cls": 2, "sep": 3, "mask": 4}
    dev = sum(goes_to_dev(json.dumps(table)) for table in random_tables(100))
    assert summary.config["dev_records"] == dev
    for stem, shard, count in zip(stems, summary.shards, (100 - dev, dev, 100 - dev), strict=True):
        rows = instances(tmp_path / "out" / f"{stem}.h5")
        assert (shard.instances, len(rows)) == (count, count)
        assert shard.tokens == sum(len(row["token_ids"]) for row in rows)
        sample = [json.loads(line) for line in files[f"{stem}.sample.json"].splitlines()]
        assert [{key: line[key] for key in rows[0]} for line in sample] == rows[::20]
        assert sample[0]["tokens"] == [VOCABULARY[number] for number in rows[0]["token_ids"]]


def test_the_config_keeps_the_keys_of_version_1(prepare):
    recorded = json.loads((DATA / "prepare_config_v1.json").read_text())
    config = prepare().config
    assert {key: type(config[key]) for key in recorded} == {k: type(v) for k, v in recorded.items()}


def test_every_epoch_has_all_but_the_dev_records_with_new_masks(tmp_path, tokenizer):
    corpus = write_lines(tmp_path / "a.txt", [f"{word} " * 20 for word in WORDS[:50]])
    first, dev, second = (
        s.path
        for s in jb.prepare(corpus, tmp_path / "a", tokenizer=tokenizer, epochs=2, seed=2).shards
    )
    assert texts(first) == texts(second)
    assert sorted(text.split()[1] for text in texts(first) + texts(dev)) == sorted(WORDS[:50])
    assert instances(first) != instances(second)
    other = jb.prepare(corpus, tmp_path / "b", tokenizer=tokenizer, seed=1).shards[1].path
    assert [] != texts(other) != texts(dev) != []


@pytest.mark.slow
def test_the_bytes_are_the_same_for_any_workers(tmp_path, prepare):
    prepare("one", epochs=2)
    prepare("processes", epochs=2, workers=3)
    with ThreadPoolExecutor(4) as threads:
        prepare("threads", epochs=2, executor=threads)
        assert threads.submit(int).result() == 0  # it is the caller's to shut down
    assert contents(tmp_path / "processes") == contents(tmp_path / "one")
    assert contents(tmp_path / "threads") == contents(tmp_path / "one")


def test_only_a_few_tasks_are_held_at_once():
    numbers = iter(range(100))
    with ThreadPoolExecutor(2) as threads:
        results = ordered_map(abs, numbers, threads, 4)
        assert (next(results), next(results), next(numbers)) == (0, 1, 5)
        results.close()


def test_ranks_share_out_the_instances_of_one_job(tmp_path, prepare):
    whole = prepare("whole").shards
    ranks = [prepare("array", rank=rank, world_size=3) for rank in (2, 0, 1)]
    assert [summary.records for summary in ranks] == [33, 34, 33]
    for split in (0, 1):
        rows = [row for summary in ranks for row in instances(summary.shards[split].path)]
        assert sorted(rows, key=str) == sorted(instances(whole[split].path), key=str)
    assert sorted(os.listdir(tmp_path / "array" / "dev")) == [
        "epoch_0.shard0.h5",
        "epoch_0.shard0.sample.json",
        "epoch_0.shard1.h5",
        "epoch_0.shard2.h5",
    ]


def test_a_rerun_writes_only_what_is_missing_or_damaged(tmp_path, prepare):
    train, dev, _ = (shard.path for shard in prepare(epochs=2).shards)
    before, inode = contents(tmp_path / "out"), train.stat().st_ino
    dev.write_bytes(dev.read_bytes()[:-1])
    assert reused(prepare(epochs=2)) == [True, False, True]
    assert (contents(tmp_path / "out"), train.stat().st_ino) == (before, inode)
    assert reused(prepare(epochs=3)) == [True, True, True, False]
    prepare("fresh", epochs=3)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_rank_leaves_the_temporary_files_of_the_others(tmp_path, prepare):
    prepare(world_size=2)
    train = tmp_path / "out" / "train"
    killed = [train / f".epoch_7.shard{rank}.h5.0123456789ab.tmp" for rank in (0, 2)]
    for path in killed:
        path.touch()
    with replacing(train / "epoch_0.shard1.h5") as running:
        prepare(world_size=2)
        assert [str(path) for path in train.glob(".*")] == [running]


def test_windows_gets_no_more_processes_than_it_can_wait_for(monkeypatch):
    monkeypatch.setattr(writing, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(writing, "_Workers", lambda n, *_: contextlib.nullcontext(n))
    with writing.pool(None, 128) as count:
        assert count == 61


def test_no_wait_for_a_task_is_one_that_ignores_ctrl_c_on_windows(monkeypatch):
    timeouts = []

    def wait(self, timeout=None, real=threading.Condition.wait):
        if threading.current_thread() is caller:
            timeouts.append(timeout)
        return real(self, timeout)

    caller = threading.current_thread()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # starting the thread is a wait too
        monkeypatch.setattr(threading.Condition, "wait", wait)
        assert list(ordered_map(time.sleep, [0.2], executor, 2)) == [None]
    assert timeouts
    assert all(timeout is not None and timeout < 1 for timeout in timeouts)


def test_any_change_makes_the_shards_again(tmp_path, prepare, tokenizer):
    options = {}
    prepare()
    for change in ({"seed": 1}, {"masks": False}, {"dev_share": 0.2}, {"world_size": 2}):
        options |= change
        assert reused(prepare(**options)) == [False, False], change
    write_tokenizer(tokenizer, [*VOCABULARY, "more"])
    assert reused(prepare(**options)) == [False, False]
    write_lines(tmp_path / "tables.jsonl", random_tables(100, seed=1))
    assert reused(prepare(**options)) == [False, False]
    assert reused(prepare(**options, max_context=256)) == [True, True]


def test_shards_of_other_settings_are_never_left_among_new_ones(tmp_path, prepare):
    prepare(rank=1, world_size=2)
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match=r"other settings.*epoch_0\.shard1\.h5"):
        prepare()
    assert contents(tmp_path / "out") == before


def test_a_folder_left_between_two_runs_has_no_config_until_a_rerun(tmp_path, prepare):
    class FailingInEpoch1(ThreadPoolExecutor):
        def submit(self, work, task):
            if work.args == (1,):
                raise KeyboardInterrupt
            return super().submit(work, task)

    prepare(epochs=2)
    with FailingInEpoch1(1) as executor, pytest.raises(KeyboardInterrupt):
        prepare(epochs=2, seed=1, executor=executor)
    assert "config.json" not in contents(tmp_path / "out")
    assert reused(prepare(epochs=2, seed=1)) == [True, True, False]
    assert json.loads(contents(tmp_path / "out")["config.json"])["seed"] == 1


def test_other_files_are_not_overwritten_or_read_back(tmp_path, prepare, tokenizer):
    (tmp_path / "config.json").write_text('{"vocab_size": 5}')
    with pytest.raises(ValueError, match="written by another program"):
        prepare(".")
    with pytest.raises(ValueError, match="is a file"):
        prepare("config.json")
    with pytest.raises(ValueError, match="is inside the input"):
        jb.prepare(tmp_path, tmp_path / "out", tokenizer=tokenizer)


def test_too_many_bad_records_stop_the_run_and_every_rerun(tmp_path, prepare):
    write_lines(tmp_path / "tables.jsonl", [*random_tables(95), *"{" * 5])
    assert prepare().bad_records == prepare().bad_records == 5
    with pytest.raises(jb.DataError, match="5 bad of 100 records"):
        prepare(max_bad_share=0.04)
    before = contents(tmp_path / "out")
    write_lines(tmp_path / "tables.jsonl", [*random_tables(94), *"{" * 6])
    with pytest.raises(jb.DataError, match=r"6 bad of 100 .* 5%.*tables\.jsonl:100"):
        prepare()
    assert contents(tmp_path / "out") == before


def test_a_corpus_that_changes_meanwhile_is_refused(tmp_path, prepare):
    class Appending(ThreadPoolExecutor):
        def submit(self, *task):
            with open(tmp_path / "tables.jsonl", "a") as file:
                print('{"text": "w1"}', file=file)
            return super().submit(*task)

    with Appending(1) as executor, pytest.raises(jb.DataError, match=r"tables\.jsonl' was changed"):
        prepare(executor=executor)
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs must be from 1"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be from 0 to 1"),
        ({"max_length": 64, "max_context": 60}, ValueError, "max_context must be from 1 to 56"),
        ({"mask_rate": 15}, ValueError, "mask_rate must be from 0 to 1"),
        ({"dev_share": float("nan")}, ValueError, "dev_share must be from 0 to 1"),
        ({"context": "all"}, ValueError, "Unknown context 'all'"),
        ({"encoding": "ansi-ish"}, ValueError, "Unknown encoding 'ansi-ish'"),
        ({"flat": True, "epochs": 2}, ValueError, "epochs is for masked-LM shards"),
        ({"flat": True, "max_length": 64}, ValueError, "max_length is for masked-LM shards"),
        ({"flat": True}, ValueError, r"no usual end-of-text token. Set eos.*'\[SEP\]'"),
        ({"flat": True, "eos": "<end>"}, ValueError, "lacks '<end>'"),
        ({"eos": "[SEP]"}, ValueError, "no use without flat"),
        ({"format": "csv"}, ValueError, "Unknown format 'csv'"),
        ({"masks": "no"}, TypeError, "masks must be True or False"),
        ({"max_len": 9}, TypeError, "Unknown option 'max_len'"),
        ({"executor": 4}, TypeError, "executor must be"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_made(
    tmp_path, prepare, options, error, message
):
    with pytest.raises(error, match=message):
        prepare(**options)
    assert not (tmp_path / "out").exists()
