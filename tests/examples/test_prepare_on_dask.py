import subprocess
import sys

import pytest

import jaxbatch as jb
from tests.corpora import contents, random_tables, write_lines, write_tokenizer
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_a_dask_cluster_writes_what_one_process_does(tmp_path):
    corpus = write_lines(tmp_path / "tables.jsonl", random_tables(900))  # more than one task
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    script = ROOT / "examples" / "prepare_on_dask.py"
    command = [sys.executable, script, corpus, tmp_path / "dask", "--tokenizer", tokenizer]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    jb.prepare(corpus, tmp_path / "here", tokenizer=tokenizer)
    assert contents(tmp_path / "dask") == contents(tmp_path / "here")
