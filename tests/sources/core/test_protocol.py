"""A source fetches only the fields that a request names, which no batch can show."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.sources.core.protocol import Request
from jaxbatch.sources.files import STORED_FILE
from tests.helpers import random_instances, write_files, write_shard

each_cache = pytest.mark.parametrize("cache_bytes", [0, 10**6])


def fetch(source, rows, *fields):
    return source.fetch(Request.of(np.array(rows), fields))


@each_cache
def test_arrays_leave_out_the_other_fields(tmp_path, cache_bytes):
    fields = {"x": range(4), "name": ["é", "b", "b", "longer"]}
    np.savez(tmp_path / "a.npz", **fields, day=np.arange(4).astype("datetime64[D]"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(fields | {"fixed": np.char.encode(fields["name"])})
    for data in (tmp_path / "a.npz", tmp_path / "a.h5", fields | {"note": [None, "a", None, b""]}):
        assert fetch(jb.Arrays(data, cache_bytes=cache_bytes), [1], "x").keys() == {"x"}


def test_a_table_leaves_out_the_other_columns(tmp_path):
    table = pa.table({"x": [1, 2], "ids": [[1], [2, 3]], "text": ["a", "b"]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert fetch(jb.Table(tmp_path / "a.parquet"), [0, 1], "x").keys() == {"x"}


@each_cache
def test_token_shards_leave_out_the_targets(tmp_path, cache_bytes):
    instances = random_instances(50)
    source = jb.TokenShards(write_shard(tmp_path / "a.h5", instances), cache_bytes=cache_bytes)
    fields = fetch(source, [7], "input_ids")
    assert "mlm_targets" not in fields
    assert fields["input_ids"][0].tolist() == instances[7]["token_ids"]


def test_images_give_labels_without_decoding(tmp_path):
    source = jb.Images(write_files(tmp_path, {"a/0.jpg": b"broken", "b/0.jpg": b"broken"}), 8)
    assert fetch(jb.subset(source, [1, 0]), [0, 1], "label")["label"].tolist() == [1, 0]


def test_a_decoder_can_ask_for_the_stored_file_through_a_subset(tmp_path):
    source = jb.Files(write_files(tmp_path, {"cat/a": b"meow", "dog/b": b"woof"}))
    assert fetch(jb.subset(source, [1]), [0], STORED_FILE)[STORED_FILE][0].read(1, 3) == b"oo"
