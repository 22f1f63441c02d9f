import itertools

import pytest

import jaxbatch as jb
from tests.corpora import write_lines, write_tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer.json")


@pytest.fixture
def train_shard(tmp_path, tokenizer):
    """Prepares a file or some records, all for training, and returns the path of the shard."""
    numbers = itertools.count()

    def prepare(corpus, **options):
        if isinstance(corpus, list):
            corpus = write_lines(tmp_path / "corpus", corpus)
        options = {"tokenizer": tokenizer, "dev_share": 0} | options
        return jb.prepare(corpus, tmp_path / f"out{next(numbers)}", **options).shards[0].path

    return prepare
