"""No document changes sides. The `prepared_*` folders must never be recorded again."""

import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jaxbatch as jb
from tests.corpora import (
    VOCABULARY,
    WORDS,
    contents,
    goes_to_dev,
    texts,
    write_lines,
    write_tokenizer,
)
from tests.helpers import DATA

OPTIONS = {1: {"masks": False}, 2: {"flat": True, "eos": "[SEP]", "format": "lines"}}


def words_in(folder):
    """Each of these tests' documents is one word."""
    found = [w for path in folder.glob("epoch_0*.h5") for text in texts(path) for w in text.split()]
    found += [VOCABULARY[n] for path in folder.glob("*.npy") for n in np.load(path)]
    return sorted(word for word in found if word in WORDS)


def sides(out):
    return words_in(out / "train"), words_in(out / "dev")


@pytest.fixture(params=[1, 2], ids=["masked", "flat"])
def version(request):
    return request.param


@pytest.fixture
def prepare(tmp_path, tokenizer, version, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    write_lines(tmp_path / "corpus/a.txt", WORDS[:20])

    def run(out="out", inputs="corpus", **more):
        options = OPTIONS[version] | {"dev_share": 0.25} | more
        return jb.prepare(inputs, out, tokenizer=tokenizer.name, **options)

    return run


@pytest.fixture
def old(tmp_path, version):
    """The same corpus, as a release prepared it that chose dev by a shuffle."""
    return shutil.copytree(DATA / f"prepared_v{version}", tmp_path / "out")


def test_a_side_depends_only_on_the_text_and_the_seed(tmp_path, prepare):
    def expected(words, seed=0):
        dev = sorted(word for word in words if goes_to_dev(word, 0.25, seed))
        return sorted(word for word in words if word not in dev), dev

    prepare()
    assert sides(tmp_path / "out") == expected(WORDS[:20])
    write_lines(tmp_path / "corpus/0.txt", WORDS[10:])
    prepare()
    assert sides(tmp_path / "out") == expected(WORDS + WORDS[10:20])

    write_lines(tmp_path / "a.jsonl", [{"id": n, "text": f"{w}\n"} for n, w in enumerate(WORDS)])
    pyarrow.parquet.write_table(pyarrow.table({"text": WORDS[::-1]}), tmp_path / "a.parquet")
    for name in "a.jsonl", "a.parquet":
        summary = prepare(inputs=name, format="auto", seed=7)
        assert sides(tmp_path / "out") == expected(WORDS, seed=7)
        assert 50 < summary.config["dev_records"] == summary.shards[1].instances < 100


def test_a_corpus_is_never_held_out_whole_by_chance(tmp_path, prepare):
    write_lines(tmp_path / "corpus/a.txt", [next(filter(goes_to_dev, WORDS))])
    with pytest.raises(jb.DataError, match=r"none to train on.*dev_share to 0"):
        prepare()
    assert prepare(dev_share=0).shards[0].instances == 1
    assert prepare(dev_share=1).shards[1].instances == 1


def test_an_old_folder_keeps_its_files_even_if_it_was_not_finished(prepare, old, version):
    before = contents(old)
    assert [shard.reused for shard in prepare().shards] == [True, True]
    assert contents(old) == before
    for path in [old / "config.json", *old.glob("dev/*")]:
        path.unlink()
    assert [shard.reused for shard in prepare().shards] == [True, False]
    assert sides(old) == sides(DATA / f"prepared_v{version}")


def test_an_old_folder_keeps_its_readme_and_its_inline_separators(tmp_path, tokenizer):
    old = shutil.copytree(DATA / "prepared_v2_readme", tmp_path / "old")
    before = contents(old / "out")
    write_lines(old / "corpus/LICENSE", ["w9"])
    options = {"flat": True, "eos": "[SEP]", "dev_share": 0.25}
    summary = jb.prepare(old / "corpus", old / "out", tokenizer=tokenizer, **options)
    assert [shard.reused for shard in summary.shards] == [True, True]
    assert summary.config["files"] == ["README.md", "a.txt"]
    assert {**contents(old / "out"), "config.json": 0} == {**before, "config.json": 0}


def test_an_old_folder_keeps_its_sides_with_another_tokenizer(prepare, old, tokenizer):
    before = sides(old)
    write_tokenizer(tokenizer, [*VOCABULARY, "more"])
    assert [shard.reused for shard in prepare().shards] == [False, False]
    assert sides(old) == before


def test_an_old_folder_refuses_another_shard(tmp_path, prepare, old, version):
    before = contents(old)
    write_lines(tmp_path / "corpus/b.txt", WORDS[20:40])
    with pytest.raises(ValueError, match=r"would change sides. Prepare only the new files"):
        prepare()
    assert contents(old) == before

    prepare("more", inputs="corpus/b.txt")
    folders = [old / "train", tmp_path / "more/train"]
    source = jb.TokenShards(folders) if version == 1 else jb.TokenFile(folders, 1)
    ids = source.read(range(len(source)))["input_ids" if version == 1 else "tokens"]
    found = {VOCABULARY[n] for row in ids for n in row} & set(WORDS)
    assert found == set(WORDS[:40]) - {*sides(old)[1], *sides(tmp_path / "more")[1]}
