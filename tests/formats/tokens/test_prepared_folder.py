import json
import shutil

import pytest

import jaxbatch as jb
from tests.corpora import VOCABULARY, write_lines, write_tokenizer
from tests.helpers import DATA
from tests.servers import WebServer


@pytest.fixture(params=[True, False], ids=["flat", "masked"])
def kind(request, tmp_path):
    """Returns a function that runs `prepare`, and the source that reads its files."""
    flat = request.param
    corpus = write_lines(tmp_path / "a.txt", ["w1 w2 w3", "", "w4 w5 w6", "", "w2 w2"])
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    options = {"flat": True, "eos": "[SEP]"} if flat else {}

    def run(out="out", **more):
        jb.prepare(corpus, tmp_path / out, tokenizer=tokenizer, format="lines", **options, **more)
        return tmp_path / out / "train"

    return run, (lambda paths: jb.TokenFile(paths, 2)) if flat else jb.TokenShards


def test_a_run_that_was_stopped_is_refused_until_it_is_resumed(kind, tmp_path):
    (run, source), train = kind, tmp_path / "out/train"
    run()
    rows = len(source(train))
    (tmp_path / "out/config.json").unlink()
    for paths in train, train / "*.[hn][5p]*":
        with pytest.raises(jb.DataError, match=r"has not finished .*no config\.json"):
            source(paths)
    assert len(source(train.glob("*.[hn][5p]*"))) == rows
    assert len(source(shutil.copytree(train, tmp_path / "copy/train"))) == rows
    run()
    assert len(source(train)) == rows


def test_a_job_array_is_refused_until_every_job_has_run(kind, tmp_path):
    run, source = kind
    run(rank=1, world_size=2)
    with pytest.raises(jb.DataError, match="job 0 of 2 has written no"):
        source(tmp_path / "out/train")
    run(rank=0, world_size=2)
    assert len(source(tmp_path / "out/train").files) == 2


def test_files_of_two_tokenizers_do_not_join(kind, tmp_path):
    run, source = kind
    one = run("one")
    write_tokenizer(tmp_path / "tokenizer.json", [*VOCABULARY[:5], *VOCABULARY[:4:-1]])
    other = run("other")
    (file,) = other.glob("*.[hn][5p]*")
    link = tmp_path / f"link{file.suffix}"
    link.symlink_to(file)
    (tmp_path / "web").symlink_to(other)
    derived = jb.map_rows(jb.concat([jb.subset(source(other), [0])]), lambda row, rng: row)
    joins = [
        lambda: source([one, other]),
        lambda: source([one, link]),
        lambda: jb.mix([source(one), source(tmp_path / "web")]),
        lambda: jb.concat([source(one), source(other)]),
        lambda: jb.mix([source(one), derived], [1, 1]),
    ]
    for join in joins:
        with pytest.raises(jb.DataError, match=r"one/config\.json.*other/config\.json.*tokenizers"):
            join()
    with WebServer(tmp_path) as web, pytest.raises(jb.DataError, match="different tokenizers"):
        jb.mix([source(one), source(f"{web.url}/other/train/{file.name}")])

    config = json.loads((tmp_path / "other/config.json").read_text())
    del config["tokenizer_sha256"]
    (tmp_path / "other/config.json").write_text(json.dumps(config))
    assert len(jb.concat([source(one), source(other)])) == len(source([one, other]))


def test_a_link_does_not_hide_that_a_folder_is_unfinished(kind, tmp_path):
    run, source = kind
    (tmp_path / "web").symlink_to(run(rank=0, world_size=2))
    with pytest.raises(jb.DataError, match="has not finished"):
        source(tmp_path / "web")


def test_a_folder_of_training_and_held_out_files_is_refused(kind, tmp_path):
    run, source = kind
    (file,) = run().glob("*.[hn][5p]*")
    for split in "train", "dev":
        shutil.copy(file, tmp_path / f"out/{split}{file.suffix}")
    for split in "train", "dev":
        shutil.rmtree(tmp_path / "out" / split)
    with pytest.raises(jb.DataError, match=r"holds both 'train.* and 'dev.*one split"):
        source(tmp_path / "out")
    assert len(source(tmp_path / "out/train*").files) == 1
    assert len(source(tmp_path / f"out/*{file.suffix}").files) == 2


def test_one_tokenizer_that_was_saved_in_two_ways_is_one(kind, tmp_path):
    run, source = kind
    one, tokenizer = run("one"), tmp_path / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()), indent=1))
    assert len(jb.mix([source(one), source(run("other"))])) == 2 * len(source(one))


def test_folders_of_versions_1_and_2_name_their_tokenizer_too(kind, tmp_path):
    run, source = kind
    same = run("same")
    old = DATA / ("prepared_v2" if any(same.glob("*.npy")) else "prepared_v1") / "train"
    assert len(source([old, same]).files) == 2
    write_tokenizer(tmp_path / "tokenizer.json", [*VOCABULARY[:5], *VOCABULARY[:4:-1]])
    with pytest.raises(jb.DataError, match="different tokenizers"):
        source([old, run("other")])
