import shutil

import pytest

import jaxbatch as jb
from tests.corpora import write_lines, write_tokenizer


@pytest.fixture(params=[True, False], ids=["flat", "masked"])
def kind(request, tmp_path):
    """Returns a function that runs `prepare`, and the source that reads its files."""
    flat = request.param
    corpus = write_lines(tmp_path / "a.txt", ["w1 w2 w3", "", "w4 w5 w6", "", "w2 w2"])
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    options = {"flat": True, "eos": "[SEP]"} if flat else {}

    def run(**more):
        jb.prepare(corpus, tmp_path / "out", tokenizer=tokenizer, format="lines", **options, **more)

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
