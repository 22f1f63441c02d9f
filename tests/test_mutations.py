"""Damages each kind of file at random. A parser must then refuse it, or agree with another reader.

`MUTATIONS=2000 pytest tests/test_mutations.py` tries more seeds. Past that, a rare one trips the
other reader alone, or makes the HDF5 library itself loop. Pickles have a test of their own.
"""

import collections
import contextlib
import faulthandler
import functools
import gzip
import io
import itertools
import json
import os
import random
import re
import struct
import sys
import tracemalloc
import warnings
import zipfile

import h5py
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.corpus.parsing import parse
from jaxbatch.corpus.records import Corpus
from jaxbatch.formats.sequences import features as npy_sequences
from jaxbatch.formats.sequences import frame_labels
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from tests import shards
from tests.corpora import random_tables
from tests.helpers import DATA

SEEDS = int(os.environ.get("MUTATIONS", 200))
MOST_BYTES, MOST_SECONDS = 2**26, 60
NUMBERS = [0, 1, -1, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**40, 2**63 - 1, 2**63, 10**30]
WORDS = [b"\n", b"\r", b" ", b",", b'"', b"#", b"\0", b"\xff", b"-", b"null", b"[]", b"{}", b"1e99"]
ZIP_METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
X, Y = np.arange(60, dtype="<f4").reshape(5, 4, 3), np.arange(5, dtype=">i2")


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # HDF5 files are mostly unused zeros.
        used = [match.start() for match in re.finditer(rb"[^\0]", content)] or [0]
        at, size = rng.choice(used), rng.choice([1, 2, 4, 8])
        digits = [match.span() for match in re.finditer(rb"\d+", content)] or [(at, at)]
        start, stop = rng.choice(digits)
        number = rng.choice(NUMBERS)
        start, stop, new = rng.choice(
            [
                (at, at + 1, rng.randbytes(1)),
                (at, at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])),
                (at, at + size, (number % 256**size).to_bytes(size, "little")),
                (start, stop, str(number).encode()),
                (at, at + size, b""),
                (at, at, rng.choice(WORDS)),
                (at, at + 1, rng.choice(WORDS)),
                (at, len(content), b""),
            ]
        )
        content[start:stop] = new
    return bytes(content)


@contextlib.contextmanager
def bounded():
    """Fails on a large allocation, touched or not. A hang ends the run, even one in C."""
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True, file=sys.__stderr__)
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
        assert peak < MOST_BYTES


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def npy_file(rng):
    array = rng.choice([X, np.asfortranarray(X), Y])
    whole = saved(np.lib.format.write_array, array, version=rng.choice([(1, 0), (2, 0), (3, 0)]))
    if rng.random() < 0.3:
        return mutated(whole, rng)
    # The header keeps its size, or its new text would seldom be parsed.
    start, stop = whole.index(b"{"), whole.index(b"\n")
    text = mutated(whole[start:stop].rstrip(), rng).ljust(stop - start)
    return whole[:start] + text[: stop - start] + whole[stop:]


def npz_file(rng):
    inner, method = rng.random() < 0.5, rng.choice(ZIP_METHODS)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in ("x", npy_file(rng) if inner else saved(np.save, X)), ("y", None):
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content or saved(np.save, Y), method)
    return file.getvalue() if inner else mutated(file.getvalue(), rng)


@functools.cache
def hdf5_content(layout, tokens):
    datasets = {"x": X, "group/y": Y}
    if tokens:
        found = shards.datasets(DATA / "shard_v1.h5")
        datasets = {name: np.array(values, dtype) for name, (dtype, _, values) in found.items()}
    with h5py.File(content := io.BytesIO(), "w") as file:
        for name, values in datasets.items():
            growing = {"maxshape": (None,) * values.ndim, "chunks": (2, *values.shape[1:])}
            options = [{}, growing, growing | {"compression": "gzip"}][layout]
            file.create_dataset(name, data=values, **options)
    return content.getvalue()


def hdf5_file(rng, tokens=False):
    return mutated(hdf5_content(rng.randrange(3), tokens), rng)


def text_file(text, rng):
    content = text.encode()
    if rng.random() < 0.2:
        return mutated(gzip.compress(content, mtime=0), rng)
    return mutated(content, rng)


def lines_of(path):
    """The stripped lines, or `None` if they are not plain enough to have only one reading."""
    content = path.read_bytes()
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    if re.search(rb"[^ -~\r\n]", content):
        return None
    return [line.strip() for line in content.decode().splitlines() if line.strip()]


def same(ours, theirs):
    assert (ours.shape, ours.dtype.newbyteorder("=")) == (
        theirs.shape,
        theirs.dtype.newbyteorder("="),
    )
    if theirs.dtype == object:
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours.astype(theirs.dtype).tobytes() == theirs.tobytes()


def first_rows(path, rng):
    with bounded():
        source = jb.Arrays(path, cache_bytes=rng.choice([0, 2**20]))
        return source.read(np.arange(min(len(source), 8)))


def column(array, field):
    """Damage can make a type structured, or one of strings."""
    array = array[field.split("/")[-1]] if array.dtype.names else array
    return array.astype(object) if array.dtype.kind in "SUV" else array


def check_sequence(path, rng):
    with bounded():
        file = find_file(path)
        ours = npy_sequences.load(file, npy_sequences.header_of(file), Cache(0, False))
    same(ours, np.load(path))


def check_npy(path, rng):
    for name, values in first_rows(path, rng).items():
        same(values, column(np.load(path), name)[:8])


def check_npz(path, rng):
    ours = first_rows(path, rng)
    with np.load(path) as theirs:
        for name, values in ours.items():
            with contextlib.suppress(zipfile.BadZipFile):  # a checksum, unread past the cache
                same(values, column(theirs[name.split("/")[0]], name)[:8])


def check_hdf5(path, rng):
    ours = first_rows(path, rng)
    with h5py.File(path) as theirs:
        for name, values in ours.items():
            same(values, theirs[name][:8])


def check_shard(path, rng):
    with bounded():
        source = jb.TokenShards(path, cache_bytes=rng.choice([0, 2**20]))
        ours = source.read(np.arange(len(source)))
    try:
        theirs = shards.instances(path)
    except OSError:  # HDF5 also refuses a damaged level of gzip, which inflating has no need of.
        theirs = shards.instances(DATA / "shard_v1.h5")
    assert [ids.tolist() for ids in ours["input_ids"]] == [row["token_ids"] for row in theirs]
    for at, row in enumerate(theirs):
        targets = dict(zip(row["masked_lm_positions"], row["masked_lm_label_ids"], strict=True))
        found = ours["mlm_targets"][at].tolist() if "mlm_targets" in ours else []
        assert {place: value - 1 for place, value in enumerate(found) if value} == targets
        first = min(max(row["segment_a_length"], 0), len(row["token_ids"]))
        assert ours["segment_a_length"][at] == first


def bare(path, pattern):
    """The lines, unless they have a spreadsheet's punctuation, which other tests cover."""
    lines = lines_of(path)
    return lines if lines is not None and all(re.fullmatch(pattern, n) for n in lines) else None


def check_labels(path, rng):
    ids = rng.choice([None, {"0": 5, "1": 6, "12": 7}])
    with bounded():
        ours = frame_labels.read_labels(str(path), ids, 6).tolist()
    if (lines := bare(path, r"[-\w]+")) is not None:
        assert ours == [int(line) if ids is None else ids[line] for line in lines]


def check_mapping(path, rng):
    with bounded():
        ours = frame_labels.read_mapping(path)
    if (lines := bare(path, r"-?\d+ +[a-z]\w*")) is not None:
        assert ours == {name: int(number) for number, name in map(str.split, lines)}


def check_names(path, rng):
    with bounded():
        ours = frame_labels.read_names(path)
    if (lines := bare(path, r"[-\w. ]+")) is not None:
        assert ours == lines


def check_text(path, rng):
    with bounded():
        ours = [parse(record) for record in Corpus(path, "lines")]
    assert lines_of(path) in (None, ours)


def check_json_lines(path, rng):
    with bounded():
        ours = [parse(record) for record in Corpus(path, "jsonl")]
    for parsed, line in zip(ours, lines_of(path) or [], strict=lines_of(path) is not None):
        entry = json.loads(line, parse_int=str, parse_float=str)
        if isinstance(parsed, str):
            assert parsed == (entry["text"] or "").strip()
            continue
        table = entry.get("table", entry)
        rows = (table.get("data") or [])["table" not in entry and "wiki" in parsed.uuid :]
        for at, (column, heading) in enumerate(zip(parsed.columns, table["header"], strict=True)):
            cells = [c[1] if isinstance(c, list) else c for r in rows for c in r[at : at + 1]]
            cells = [cell.strip() for cell in cells if cell and cell.strip()]
            assert column.name == heading["name"].strip()
            assert column.values in (cells, cells[1:] if cells[:1] == [column.name] else cells)


def text_of(text):
    return functools.partial(text_file, text)


ENTRIES = [*random_tables(2), {"text": "w1 w2"}]
PARSERS = {
    "sequence": (npy_file, check_sequence),
    "npy": (npy_file, check_npy),
    "npz": (npz_file, check_npz),
    "hdf5": (hdf5_file, check_hdf5),
    "shard": (functools.partial(hdf5_file, tokens=True), check_shard),
    "labels": (text_of("0\n0\n1\n12\n12\n1\n"), check_labels),
    "mapping": (text_of("0 rest\n1 walk\n12 wave_hand\n"), check_mapping),
    "names": (text_of("S01.txt\nS02.npy\nS 3\n"), check_names),
    "text": (text_of("One line.\n\nAnd 2 more,\nof text.\n"), check_text),
    "json lines": (text_of("\n".join(map(json.dumps, ENTRIES))), check_json_lines),
}


def outcome(name, seed, path):
    make, check = PARSERS[name]
    rng = random.Random(f"{name} {seed}")
    path.write_bytes(make(rng))
    try:
        with warnings.catch_warnings():
            # NumPy's and Python's remarks on an odd header, such as one that Python 2 wrote.
            for category in (DeprecationWarning, SyntaxWarning, UserWarning):
                warnings.simplefilter("ignore", category)
            check(path, rng)
    except jb.DataError as error:
        named = path.name in str(error) or check in (check_text, check_json_lines)  # by the caller
        return "refused" if named else f"refused without a name: {error}"
    except Exception as error:
        error.add_note(f"The seed is {seed}.")
        raise
    return "read"


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_refused_by_name_or_read_right(name, tmp_path):
    assert {outcome(name, seed, tmp_path / "harmed") for seed in range(SEEDS)} == {
        "read",
        "refused",
    }


@pytest.mark.parametrize("name", PARSERS)
def test_the_same_files_are_all_read_when_they_are_whole(name, tmp_path, monkeypatch):
    """Without this, a parser that refused nearly everything would pass."""
    monkeypatch.setitem(globals(), "mutated", lambda content, rng: content)
    assert {outcome(name, seed, tmp_path / "whole") for seed in range(20)} == {"read"}


@pytest.mark.parametrize("name", ["npz", "hdf5"])
def test_damage_to_values_alone_shows_in_the_result_or_fails_a_checksum(
    name, tmp_path, monkeypatch
):
    """Random damage mostly hits headers, so that few files get as far as the comparison."""
    values = X.tobytes()[20:24]
    harmed = []

    def change_a_value(content, rng):
        harmed.append(values in content)
        return content.replace(values, rng.randbytes(4), 1)

    monkeypatch.setitem(globals(), "mutated", change_a_value)
    outcomes = [outcome(name, seed, tmp_path / "harmed") for seed in range(40)]
    assert sum(harmed) >= 4
    assert set(outcomes) == ({"read", "refused"} if name == "npz" else {"read"})


def header(shape, descr="<f4"):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, fields)


@pytest.mark.parametrize(
    "claim",
    [
        header((2**38,)),
        header((4, 2**36)),
        header((2**40, 0)),
        header((2**31 - 1, 0)),
        header((4, 0, 2**63)),
        header((4, 0, 2**62, 2**62)),
        header((4,), "(3,)<f4"),
        header((4, 2**40), "S0"),
        header((True, 2)),
        header((1,) * 70),
    ],
    ids=lambda claim: claim[10:70].decode(),
)
@pytest.mark.parametrize("check", [check_sequence, check_npy])
def test_an_impossible_npy_header_is_refused(claim, check, tmp_path):
    (tmp_path / "a").write_bytes(claim + bytes(64))
    for seed in range(2):
        with pytest.raises(jb.DataError):
            check(tmp_path / "a", random.Random(seed))


@pytest.mark.parametrize("method", ZIP_METHODS)
@pytest.mark.parametrize("cache_bytes", [0, 2**29])
def test_an_archive_that_backs_a_false_header_is_refused(method, cache_bytes, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive:
        archive.writestr("x.npy", header((4, 2**36)) + np.random.default_rng(0).bytes(10_000))
        archive.getinfo("x.npy").file_size = 128 + 2**40
    with pytest.raises(jb.DataError), bounded():
        jb.Arrays(tmp_path / "a.npz", cache_bytes=cache_bytes).read(np.arange(4))


@pytest.mark.parametrize("chunks", [None, (1, 1024)])
def test_an_hdf5_file_that_claims_a_terabyte_is_refused(chunks, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4, 2**36), "f4", chunks=chunks)
        file["y"] = np.arange(4)
    with pytest.raises(jb.DataError, match="never written"), bounded():
        jb.Arrays(tmp_path / "a.h5").read(np.arange(4))
    assert len(jb.Arrays(tmp_path / "a.h5", fields=["y"])) == 4


@pytest.mark.parametrize(
    ("shape", "dtype", "chunks"),
    [
        *(((n,), h5py.vlen_dtype("i4"), None) for n in (2**20, 2**31 - 1, 2**31, 2**40)),
        ((2**31 - 1,), h5py.vlen_dtype("i4"), (1024,)),
        ((2**10, 2**20), h5py.string_dtype(), None),
        ((2**31 - 1, 4), "f4", (1, 4)),
        ((2**40,), "f4", None),
        ((2**40, 0), "f4", None),
    ],
)
def test_an_hdf5_file_that_claims_rows_it_lacks_is_refused(shape, dtype, chunks, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", shape, dtype, chunks=chunks)
        if chunks:
            dataset[0] = np.arange(4)
    with pytest.raises(jb.DataError, match=r"'x' in .*a\.h5' claims .* never written"), bounded():
        jb.Loader(jb.Arrays(tmp_path / "a.h5"), 2)


def test_a_small_hdf5_file_may_have_rows_that_were_never_written(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (20,), h5py.vlen_dtype("i4"), chunks=(2,))[0] = [1, 2]
    assert jb.Arrays(tmp_path / "a.h5").lengths.tolist() == [2] + [0] * 19


@pytest.mark.slow
@pytest.mark.parametrize("soft", [False, True])
def test_hdf5_groups_that_all_link_to_each_other_are_refused(soft, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(12):
            file[f"g{n}/x"] = [n, n]
        for one, other in itertools.permutations(range(12), 2):
            file[f"g{one}/to{other}"] = h5py.SoftLink(f"/g{other}") if soft else file[f"g{other}"]
    with pytest.raises(jb.DataError, match=r"a\.h5' is a group .* 100 names.*fields="), bounded():
        jb.Arrays(tmp_path / "a.h5")
    with bounded():
        row = jb.Arrays(tmp_path / "a.h5", fields=["g9/x", "g3/to7/to5/x"])[0]
    assert row == {"g9/x": 9, "g3/to7/to5/x": 5}


ROWS = 777
TABLES = {"numbers": np.arange(ROWS), "text": ["a"] * ROWS, "lists": [[1]] * ROWS}


def thrift_number(value):
    """A 64-bit field that follows the one before it: zigzag, and then seven bits to a byte."""
    value = value << 1 ^ value >> 63
    groups = [value >> shift & 127 for shift in range(0, value.bit_length(), 7)]
    return bytes([0x16, *(group | 128 for group in groups[:-1]), groups[-1]])


def parquet_claiming(values, rows, group_only=False):
    content = saved(lambda file: pq.write_table(pa.table({"x": values}), file))
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    parts = content[start:-8].rsplit(thrift_number(ROWS), 1 if group_only else -1)
    footer = thrift_number(rows).join(parts)
    return content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def arrow_claiming(new, values, number, instead_of=ROWS, **options):
    table, file = pa.table({"x": values}), io.BytesIO()
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table.slice(0, 5))
        writer.write_table(table)
    return file.getvalue().replace(struct.pack("<q", instead_of), struct.pack("<q", number))


@pytest.mark.parametrize("rows", [2**40, 2**31 - 1, -3])
@pytest.mark.parametrize("column", TABLES)
@pytest.mark.parametrize(
    "write",
    [
        parquet_claiming,
        functools.partial(parquet_claiming, group_only=True),
        functools.partial(arrow_claiming, pa.ipc.new_file),
        functools.partial(arrow_claiming, pa.ipc.new_stream),
    ],
    ids=["parquet", "row group", "arrow", "stream"],
)
def test_a_table_that_claims_rows_it_lacks_is_refused(write, column, rows, tmp_path):
    (tmp_path / "true").write_bytes(write(TABLES[column], ROWS))
    assert len(jb.Table(tmp_path / "true")) >= ROWS
    (tmp_path / "false").write_bytes(write(TABLES[column], rows))
    with pytest.raises(jb.DataError, match=r"false' (claims|is cut off or damaged)"), bounded():
        jb.Table(tmp_path / "false")


def test_a_row_group_that_claims_too_few_rows_is_refused(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet_claiming(TABLES["numbers"], 5, group_only=True))
    with pytest.raises(jb.DataError, match=r"a\.parquet' .* claims 5 rows"):
        jb.Table(tmp_path / "a.parquet")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_compressed_buffer_that_claims_a_petabyte_is_refused(new, tmp_path):
    content = arrow_claiming(new, TABLES["numbers"], 2**50, 8 * ROWS, compression="zstd")
    (tmp_path / "a.arrow").write_bytes(content)
    with pytest.raises(jb.DataError, match=r"a\.arrow' asks for more memory"):
        jb.Table(tmp_path / "a.arrow")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("options", [{}, {"fields": ["x"]}, {"missing": {"x": 0}}, {"label": "x"}])
def test_a_table_of_billions_of_nulls_is_refused(new, options, tmp_path):
    table = pa.table({"x": pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])})
    with new(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(jb.DataError, match=r"a\.arrow' claims .* only nulls"), bounded():
        jb.Loader(jb.Table(tmp_path / "a.arrow", **options), 2)[0]


def test_a_constant_column_may_pack_many_rows_into_few_bytes(tmp_path):
    polars.DataFrame({"x": np.ones(2**20, np.int8)}).write_parquet(
        path := tmp_path / "a.parquet", row_group_size=2**20, data_page_size=2**30
    )
    assert len(jb.Table(path)) == 2**20 > 1000 * path.stat().st_size


def test_a_record_that_holds_itself_is_refused():
    record, items = {"x": 1}, []
    record["parent"] = record
    items += [items, items]
    for bad in record, {"x": items}:
        with pytest.raises(jb.DataError, match="holds itself"), bounded():
            jb.Loader(jb.Records([bad]), 1)[0]
        with pytest.raises(jb.DataError, match="holds itself"), bounded():
            jb.map_rows({"n": [0]}, lambda row, _, bad=bad: bad)[0]
    with pytest.raises(jb.DataError, match=r"Record 3 .* 'parent/parent/"):
        jb.Records([{"x": 1}] * 3 + [record])[3]
    for source in jb.Arrays, jb.Sequences:
        with pytest.raises(jb.DataError, match="holds itself"), bounded():
            source({"x": [items]})


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
@pytest.mark.parametrize(
    "source", [jb.TokenShards, functools.partial(jb.Arrays, fields=["sequences"])]
)
@pytest.mark.parametrize("layout", [1, 2])
def test_a_chunk_that_lies_outside_the_file_is_refused(layout, source, cache_bytes, tmp_path):
    content = bytearray(hdf5_content(layout, True))
    with h5py.File(io.BytesIO(content)) as file:
        address = file["sequences"].id.get_chunk_info(1).byte_offset
    content[content.index(address.to_bytes(8, "little")) + 4] = 255
    (tmp_path / "a.h5").write_bytes(content)
    with pytest.raises(jb.DataError, match=r"a\.h5"):
        source(tmp_path / "a.h5", cache_bytes=cache_bytes).read([0, 1, 2])


def parts_of(tree):
    for key, value in tree.items():
        yield tree, key
        if isinstance(value, dict):
            yield from parts_of(value)


def test_a_damaged_state_is_refused_or_resumes_at_its_step():
    loader = jb.Loader({"x": X}, 2)
    good, outcomes = loader.state_dict() | {"step": 7}, collections.Counter()
    values = [None, True, 1.5, float("nan"), "", "7", [], [1], {}, {"x": []}, *NUMBERS]
    for seed in range(5 * SEEDS):
        rng, state = random.Random(seed), json.loads(json.dumps(good))
        if seed % 2:
            tree, key = rng.choice(list(parts_of(state)))
            tree[key] = rng.choice(values)
        else:
            with contextlib.suppress(ValueError):
                state = json.loads(mutated(json.dumps(good).encode(), rng))
        if state == good or not isinstance(state, dict):
            continue
        before = loader.step
        try:
            loader.load_state_dict(state)
        except ValueError:
            outcomes["refused"] += 1
            assert loader.step == before
        else:
            outcomes["read"] += 1
            assert type(state["step"]) is int
            assert loader.step == state["step"] >= 0
            kept = {name: state["fingerprint"].get(name) for name in good["fingerprint"]}
            assert kept | {"sample": None} == good["fingerprint"] | {"sample": None}
    assert min(outcomes["read"], outcomes["refused"]) >= SEEDS // 50
