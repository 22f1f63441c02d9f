import gzip
import os
import pickle
import struct

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.columns import pinned
from jaxbatch.errors import SourceError
from tests.corpora import VOCABULARY, write_lines, write_tokenizer
from tests.servers import WebServer

RNG = np.random.default_rng(0)


def write_llmc(path, tokens):
    magic, version = (20240520, 1) if tokens.itemsize == 2 else (20240801, 7)
    header = struct.pack("<3i1012x", magic, version, len(tokens))
    path.write_bytes(header + tokens.tobytes())
    return path


def write_megatron(path, tokens):
    """Cuts the tokens into three documents of one sequence each."""
    code = {"uint16": 8, "int32": 4, "float32": 7}[tokens.dtype.name]
    sizes = np.array([len(part) for part in np.array_split(tokens, 3)], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * tokens.itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    tables = sizes.tobytes() + offsets.tobytes() + np.arange(4, dtype="<i8").tobytes()
    path.with_suffix(".idx").write_bytes(header + tables)
    return write_raw(path, tokens)


def write_npy(path, tokens):
    with open(path, "wb") as file:
        np.save(file, tokens)
    return path


def write_raw(path, tokens):
    tokens.tofile(path)
    return path


def ids(count, dtype="<u2"):
    return RNG.integers(1, 50_000, count).astype(dtype)


def slow_rows(files, length):
    stretches = [t[at : at + length + 1] for t in files for at in range(0, len(t) - 1, length)]
    padded = [[*stretch.tolist(), *[0] * (length + 1 - len(stretch))] for stretch in stretches]
    return padded, [len(stretch) for stretch in stretches]


def all_rows(source):
    fields = source.read(range(len(source)))
    return fields["tokens"].tolist(), fields["token_count"].tolist()


FORMATS = [
    *((write_raw, dtype) for dtype in ("<u2", "<u4", "<i8")),
    *((write_llmc, dtype) for dtype in ("<u2", "<u4")),
    *((write_megatron, dtype) for dtype in ("<u2", "<i4")),
    *((write_npy, dtype) for dtype in ("u1", "<u2", ">u2", "<i8")),
]


@pytest.mark.parametrize(("write", "dtype"), FORMATS)
@pytest.mark.parametrize("length", [1, 8])
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_rows_match_a_loop(tmp_path, monkeypatch, write, dtype, length, cache_bytes):
    monkeypatch.setattr(pinned, "_BLOCK_BYTES", 50)
    files = [ids(count, dtype) for count in (17, 0, 1, 2, 8, 9, 10, 700)]
    for number, tokens in enumerate(files):
        write(tmp_path / f"{number}.bin", tokens)
    source = jb.TokenFile(
        tmp_path, length, dtype=dtype if write is write_raw else None, cache_bytes=cache_bytes
    )
    padded, counts = slow_rows(files, length)
    rows = RNG.integers(len(padded), size=300)
    source.read(rows[:20])
    fields = source.read(rows)
    assert all_rows(pickle.loads(pickle.dumps(source))) == (padded, counts)
    assert len(source) == len(padded)
    assert fields["tokens"].tolist() == [padded[row] for row in rows]
    assert fields["token_count"].tolist() == [counts[row] for row in rows]
    assert fields["tokens"].dtype == np.dtype(dtype).newbyteorder("=")
    assert fields["token_count"].dtype == np.int32


def test_every_token_but_each_files_first_is_a_label_once(tmp_path):
    files = np.split(np.arange(1, 101, dtype="<u2"), [33, 40])
    paths = [write_llmc(tmp_path / f"{9 - at}.bin", tokens) for at, tokens in enumerate(files)]
    labels = []
    for batch in jb.Loader(jb.TokenFile(paths, 8), 4, transform=jb.lm_inputs):
        real = batch["labels"] != -100
        assert (batch["labels"] == batch["input_ids"] + 1)[real].all()
        labels += batch["labels"][real].tolist()
    assert sorted(labels) == [n for n in range(1, 101) if n not in (1, 34, 41)]


def test_locate_gives_a_rows_file_and_first_token(tmp_path):
    files = {"a.npy": np.arange(1, 12), "b.npy": np.arange(1), "c.npy": np.arange(100, 109)}
    for name, ids in files.items():
        np.save(tmp_path / name, ids.astype(np.uint16))
    source = jb.TokenFile(tmp_path, 4)
    rows = source.read(range(len(source)))
    for row, (tokens, count) in enumerate(zip(rows["tokens"], rows["token_count"], strict=True)):
        path, start = source.locate(row)
        assert np.load(path)[start : start + 5].tolist() == tokens[:count].tolist()
    assert np.repeat(*source.runs("token_count")).tolist() == [5, 5, 3, 5, 5]
    with pytest.raises(ValueError, match="row must be from 0 to 4"):
        source.locate(-1)


def test_files_of_several_formats_and_types_share_one_type(tmp_path):
    files = [ids(12), ids(7, "<u4") + 70_000]
    paths = [write_megatron(tmp_path / "b.bin", files[0]), write_npy(tmp_path / "a.npy", files[1])]
    assert all_rows(jb.TokenFile(paths, 5)) == slow_rows(files, 5)


def test_a_megatron_pair_is_named_by_its_prefix_or_a_pattern(tmp_path):
    write_megatron(tmp_path / "web_text_document.bin", tokens := ids(20))
    for name in ("web_text_document", "web*"):
        assert all_rows(jb.TokenFile(tmp_path / name, 6)) == slow_rows([tokens], 6)
    with pytest.raises(jb.DataError, match=r"Name '.*web_text_document\.bin'"):
        jb.TokenFile(tmp_path / "web_text_document.idx", 6)


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)
    return path


BAD = {
    "no type": (lambda p: write_raw(p, ids(9)), None, "no header.*Pass dtype="),
    "odd size": (lambda p: write_raw(p, ids(9)), "uint32", "18 bytes.*no whole number"),
    "too wide": (lambda p: write_raw(p, ids(600)), "uint32", 'Pass dtype="uint16"'),
    "too narrow": (lambda p: write_raw(p, ids(600, "<u4")), "uint16", 'Pass dtype="uint32"'),
    "not llm.c's": (lambda p: write_llmc(p, ids(8)), "uint32", "holds uint16, by its header"),
    "not the index's": (lambda p: write_megatron(p, ids(8, "<i4")), "uint16", r"int32, by.*\.idx"),
    "cut llm.c": (lambda p: cut(write_llmc(p, ids(9)), 2), None, "1,040 bytes.*describes 1,042"),
    "cut header": (lambda p: cut(write_llmc(p, ids(9)), 1_037), None, "describes 1,024"),
    "cut Megatron": (lambda p: cut(write_megatron(p, ids(9)), 2), None, "16 bytes.*describes 18"),
    "cut index": (lambda p: cut(write_megatron(p, ids(9)).with_suffix(".idx"), 1), None, "whole"),
    "cut npy": (lambda p: cut(write_npy(p, ids(9)), 2), None, "truncated"),
    "floats": (lambda p: write_megatron(p, ids(9, "<f4")), None, "holds float32"),
    "two axes": (lambda p: write_npy(p, ids((3, 3))), None, r"\(3, 3\).*jb\.Arrays"),
    "version": (lambda p: write_raw(p, np.int32([20240520, 9, 0])), None, "unknown version 9"),
    "gzip": (lambda p: p.write_bytes(gzip.compress(bytes(99))), "uint16", "gzipped"),
    "one token": (lambda p: write_npy(p, ids(1)), None, "needs two tokens"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_is_named(tmp_path, fault):
    write, dtype, message = BAD[fault]
    write(tmp_path / "a.bin")
    with pytest.raises(jb.DataError, match=message) as caught:
        jb.TokenFile(tmp_path / "a.bin", 4, dtype=dtype)
    assert str(tmp_path / "a.") in str(caught.value)


@pytest.mark.parametrize("count", [16, 2_000])
@pytest.mark.parametrize(
    ("saved", "vocabulary"),
    [("uint16", 50_257), ("uint32", 4), ("uint32", 50_257), ("int64", 4), ("int64", 262_144)],
)
def test_any_wrong_width_is_refused_with_the_right_one(tmp_path, saved, vocabulary, count):
    tokens = np.random.default_rng(0).integers(0, vocabulary, count).astype(saved)
    path = write_raw(tmp_path / "a.bin", tokens)
    for wrong in {None, "uint16", "int32", "uint32", "int64"} - {saved, saved.lstrip("u")}:
        with pytest.raises(jb.DataError, match=f'Pass dtype={"" if wrong else ".*"}"{saved}"'):
            jb.TokenFile(path, 4, dtype=wrong)
    assert all_rows(jb.TokenFile(path, 4, dtype=saved)) == slow_rows([tokens], 4)


@pytest.mark.parametrize("vocabulary", [4, 65, 256])
@pytest.mark.parametrize("wrong", ["uint32", "int64"])
def test_characters_are_not_read_two_at_a_time(tmp_path, vocabulary, wrong):
    tokens = np.random.default_rng(0).integers(0, vocabulary, 2_000).astype("uint16")
    with pytest.raises(jb.DataError, match='Pass dtype="uint16"'):
        jb.TokenFile(path := write_raw(tmp_path / "a.bin", tokens), 4, dtype=wrong)
    assert all_rows(jb.TokenFile(path, 4, dtype="uint16")) == slow_rows([tokens], 4)


@pytest.mark.parametrize("first", [2**16, 2**17 - 30, 200_000])
def test_a_few_ids_far_into_a_large_vocabulary_are_no_wrong_width(tmp_path, first):
    tokens = np.r_[0, np.random.default_rng(0).integers(first, first + 65, 1_999)].astype("uint32")
    path = write_raw(tmp_path / "a.bin", tokens)
    assert all_rows(jb.TokenFile(path, 4, dtype="uint32")) == slow_rows([tokens], 4)


@pytest.mark.parametrize("dtype", ["<u2", "<u4", ">u2", ">i8"])
def test_a_few_small_ids_or_a_padded_start_are_no_wrong_width(tmp_path, dtype):
    for tokens in np.arange(2_000) % 4, np.pad([5, 0, 7], (0, 2_001)):
        path = write_raw(tmp_path / "a.bin", tokens.astype(dtype))
        assert all_rows(jb.TokenFile(path, 4, dtype=dtype)) == slow_rows([tokens], 4)


@pytest.mark.parametrize("dtype", ["float32", "wide", 16])
def test_a_dtype_must_be_an_integer_type(tmp_path, dtype):
    with pytest.raises(ValueError, match="dtype must be an integer type"):
        jb.TokenFile(write_raw(tmp_path / "a.bin", ids(9)), 4, dtype=dtype)


def test_prepares_files_are_read_one_split_at_a_time(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", ["w1 w2 w3"])
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    jb.prepare(corpus, tmp_path / "out", tokenizer=tokenizer, flat=True, eos="[SEP]")
    with pytest.raises(jb.DataError, match=r"holds both .*train.* and .*dev"):
        jb.TokenFile(tmp_path / "out", 3)
    tokens = jb.TokenFile(tmp_path / "out/train", 3)[0]["tokens"]
    assert [VOCABULARY[token] for token in tokens] == ["w1", "w2", "w3", "[SEP]"]


def test_a_file_that_is_rewritten_stops_the_run(tmp_path):
    os.utime(path := write_npy(tmp_path / "a.npy", ids(50)), (0, 0))
    source = jb.TokenFile(path, 4)
    write_npy(path, ids(50))
    with pytest.raises(SourceError, match=r"a\.npy' was changed"):
        list(jb.Loader(source, 2, on_error="mask"))


def test_it_pickles_without_its_tokens(tmp_path):
    source = jb.TokenFile(write_npy(tmp_path / "a.npy", ids(50_000)), 64)
    all_rows(source)
    assert len(pickle.dumps(source)) < 3_000


def test_a_split_can_keep_files_whole(tmp_path):
    for number in range(9):
        write_npy(tmp_path / f"{number}.npy", np.full(20 + number, number + 1, "<u2"))
    for stable in (False, True):
        parts = jb.split(jb.TokenFile(tmp_path, 4), 0.5, by="file", stable=stable)
        one, other = ({row[0] for row in all_rows(part)[0]} for part in parts)
        assert sorted([*one, *other]) == [*range(1, 10)]


def test_remote_files_give_the_same_rows_and_are_fetched_once(tmp_path, tmp_path_factory):
    files = [ids(300_000), ids(30), ids(11)]
    for name, write, tokens in zip(
        "abc", (write_llmc, write_megatron, write_raw), files, strict=True
    ):
        write(tmp_path / f"{name}.bin", tokens)
    cache = {"cache_bytes": 0, "cache_dir": tmp_path_factory.mktemp("cache")}
    with WebServer(tmp_path) as web:
        assert jb.TokenFile(f"{web.url}/b.bin", 8, **cache).token_counts.tolist() == [30]
        source = jb.TokenFile(f"{web.url}/*.bin", 1_000, dtype="uint16", **cache)
        assert all_rows(source) == all_rows(source) == slow_rows(files, 1_000)
        assert web.sent < 1.05 * sum(tokens.nbytes for tokens in files)
    assert source.fingerprint() == jb.TokenFile(tmp_path, 1_000, dtype="uint16").fingerprint()


@pytest.mark.slow
def test_a_trillion_tokens_take_memory_only_for_each_file(tmp_path):
    count, header = 10**8, struct.pack("<3i", 20240520, 1, 10**8)
    for number in range(10_000):
        with open(tmp_path / f"{number:04}.bin", "wb") as file:
            file.write(header)
            file.truncate(1_024 + 2 * count)  # the rest is a hole
    with open(tmp_path / "9999.bin", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(struct.pack("<2H", 7, 8))
    source = jb.TokenFile(tmp_path, 2_048)
    assert len(pickle.dumps(source)) < 500 * 10_000
    assert (source.token_counts.sum(), len(source)) == (10**12, 488_290_000)
    assert (source[-1]["token_count"], source[-1]["tokens"][254:257].tolist()) == (256, [7, 8, 0])
    assert jb.Loader(source, 4)[10**8]["tokens"].shape == (4, 2_049)
