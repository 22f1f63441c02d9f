"""What a table fetches, inflates and keeps."""

import collections
import contextlib
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.tables.parquet import ParquetPart
from jaxbatch.storage import local
from tests.helpers import plain

ROWS = 20_000
ROWS_READ = np.random.default_rng(1).integers(ROWS - 3, size=300)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(40, size=ROWS).cumsum())
    ids = pa.ListArray.from_arrays(offsets, rng.integers(2**30, size=offsets[-1], dtype=np.int32))
    return pa.table({"ids": ids, "x": np.arange(ROWS), "text": [f"row {n}" for n in range(ROWS)]})


@pytest.fixture
def inflated(monkeypatch):
    counts, arrays = collections.Counter(), ParquetPart.arrays

    def counting(self, group, leaf):
        counts[leaf.name, group] += 1
        return arrays(self, group, leaf)

    monkeypatch.setattr(ParquetPart, "arrays", counting)
    return counts


def check(source, table, rows):
    for name, values in source.read(rows).items():
        found = [value if isinstance(value, str) else value.tolist() for value in values]
        assert found == table[name].take(rows).to_pylist()


@pytest.mark.parametrize("group_rows", [1000, ROWS])
@pytest.mark.parametrize(("cache_bytes", "folder"), [(2**16, True), (2**24, True), (2**24, False)])
def test_a_shuffle_inflates_each_group_once(
    table, tmp_path, inflated, group_rows, cache_bytes, folder
):
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    cache_dir = folder and tmp_path / "cache"
    source = jb.Table(tmp_path / "a.parquet", cache_bytes=cache_bytes, cache_dir=cache_dir)
    batches = np.random.default_rng(0).permutation(ROWS)[:1280].reshape(-1, 64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check(source, table, rows), batches))
    assert (len(inflated), set(inflated.values())) == (3 * ROWS // group_rows, {1})


def test_only_the_chosen_columns_are_fetched_and_only_once(table, tmp_path, web):
    wide = table.append_column("unused", table["ids"]).append_column("also", table["ids"])
    pq.write_table(wide, web.folder / "a.parquet", row_group_size=2000)
    options = {"fields": table.column_names, "cache_bytes": 2**16, "cache_dir": tmp_path / "cache"}
    source = jb.Table(f"{web.url}/a.parquet", **options)
    check(source, table, np.arange(0, ROWS, 97))
    assert web.sent < 0.45 * (web.folder / "a.parquet").stat().st_size
    assert source.description.bottleneck == "latency"
    assert source.description.block_rows.tolist() == [2000] * 10
    sent = web.sent
    for again in jb.Table(f"{web.url}/a.parquet", **options), pickle.loads(pickle.dumps(source)):
        assert again.lengths.tolist() == source.lengths.tolist()
        check(again, table, np.arange(5, ROWS, 89))
    assert web.sent - sent < 100


@pytest.mark.parametrize("opener", [pa.ipc.new_file, pa.ipc.new_stream])
def test_remote_arrow_and_csv(table, web, opener):
    small = table.slice(0, 300)
    small = small.set_column(2, "text", small["text"].dictionary_encode())
    with opener(web.folder / "a.arrow", small.schema) as writer:
        writer.write_table(small, max_chunksize=70)
    check(jb.Table(f"{web.url}/a.arrow"), small, [299, 0, 70, 69])
    (web.folder / "a.csv").write_text("x;text\n0;row 0\n1;row 1\n")
    check(jb.Table(f"{web.url}/a.csv"), small, [1, 0])


def test_an_outage_is_not_blamed_on_the_file(table, web):
    pq.write_table(table, web.folder / "a.parquet")
    source = jb.Table(f"{web.url}/a.parquet", fields=["text"], cache_dir=False)
    web.down = 404
    with pytest.raises(SourceError):
        source.read([0])


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv"])
def test_it_pickles_small_and_notices_a_changed_file(table, tmp_path, name):
    path = tmp_path / name
    if name == "a.csv":
        path.write_text("text\n" + "\n".join(table["text"].to_pylist()))
    elif name == "a.arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, path)
    source = jb.Table(path, cache_bytes=0, cache_dir=False)
    check(source, table, [7])
    assert source.description.size == ROWS
    saved = pickle.dumps(source)
    assert len(saved) < 4000
    path.write_bytes(path.read_bytes()[:100])
    for stale in [pickle.loads(saved), *[source] * (name != "a.csv")]:
        with pytest.raises(SourceError):
            stale.read([7])


@pytest.mark.parametrize("opener", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_that_is_cut_in_the_middle_of_a_read(table, tmp_path, monkeypatch, opener):
    with opener(path := tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    source, check_unchanged = jb.Table(path, fields=["text"]), local.check_unchanged

    def cut_after_checking(*args):
        check_unchanged(*args)
        os.truncate(path, 0)

    monkeypatch.setattr(local, "check_unchanged", cut_after_checking)
    with contextlib.suppress(SourceError):  # The read may have had all that it needed.
        check(source, table, [ROWS - 1])
    assert path.stat().st_size == 0


def _save_with_polars(table, path):
    polars.from_arrow(table).write_ipc(path)


def _save_with(opener):
    def save(table, path):
        with opener(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=9000)

    return save


@pytest.mark.parametrize(
    "save", [_save_with(pa.ipc.new_file), _save_with(pa.ipc.new_stream), _save_with_polars]
)
def test_an_uncompressed_arrow_file_is_read_in_place(table, tmp_path, save):
    kinds = pa.array(["a", "b"] * (ROWS // 2))
    whole = pa.table(
        {
            "empty": pa.nulls(ROWS),
            "kind": kinds.dictionary_encode(),
            "view": kinds.cast(pa.string_view()),
            "box": pa.StructArray.from_arrays([table["ids"].chunk(0), kinds], ["ids", "kind"]),
            "page": [f"{row:0400}" for row in range(ROWS)],
            "ids": table["ids"],
        }
    )
    save(whole.slice(3), path := tmp_path / "a.arrow")
    fields = ["ids", "box/ids", *["page"] * (save is not _save_with_polars)]
    for _ in range(2):  # The second finds the index in the folder.
        source = jb.Table(path, fields=fields, cache_bytes=0, cache_dir=tmp_path / "cache")
        check(source, whole.slice(3).flatten().rename_columns({"box.ids": "box/ids"}), ROWS_READ)
    cached = sum(entry.stat().st_size for entry in tmp_path.glob("cache/*/*"))
    assert cached < 30 * ROWS < whole["ids"].nbytes / 2


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrows"])
def test_a_wide_file_is_not_opened_again_for_each_column(tmp_path, monkeypatch, name):
    wide = pa.table({f"c{at}": np.arange(20) + at for at in range(640)})
    if name == "a.parquet":
        pq.write_table(wide, tmp_path / name, row_group_size=10)
    else:
        with (pa.ipc.new_file if name == "a.feather" else pa.ipc.new_stream)(
            tmp_path / name, wide.schema
        ) as writer:
            writer.write_table(wide, max_chunksize=10)
    opened = []
    for module, function in (pq, "ParquetReader"), (pa.ipc, "open_file"), (pa.ipc, "open_stream"):
        real = getattr(module, function)
        monkeypatch.setattr(
            module, function, lambda *a, f=real, **k: opened.append(1) or f(*a, **k)
        )
    check(jb.Table(tmp_path / name), wide, [19, 0, 10])
    assert 0 < len(opened) < 100


def test_a_damaged_row_group_spoils_only_its_own_rows(table, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(table.select(["text"]), path, row_group_size=5000, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).data_page_offset + 500] ^= 1
    path.write_bytes(data)
    source = jb.Table(path)
    check(source, table, [0, 10_000])
    with pytest.raises(DataError, match=r"a\.parquet' is cut off or damaged"):
        source.read([5000])


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 0, "cache_dir": False}])
def test_damage_late_in_a_row_group_spoils_no_earlier_block(table, tmp_path, options):
    path, layout = tmp_path / "a.parquet", {"use_dictionary": False, "data_page_size": 1000}
    pq.write_table(table.select(["text"]), path, write_page_checksum=True, **layout)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(0).column(0).total_compressed_size - 100] ^= 1
    path.write_bytes(data)
    source = jb.Table(path, **options)
    check(source, table, [0])
    with pytest.raises(DataError, match="cut off or damaged"):
        source.read([ROWS - 1])


def test_a_null_in_an_arrow_file_has_only_its_own_block_cached(tmp_path):
    whole = pa.table({"x": pa.array(np.arange(200_000), mask=np.arange(200_000) == 5)})
    _save_with(pa.ipc.new_file)(whole, tmp_path / "a.arrow")
    source = jb.Table(tmp_path / "a.arrow", missing={"x": -1}, cache_dir=tmp_path / "cache")
    assert source.read(range(200_000))["x"].tolist() == whole["x"].fill_null(-1).to_pylist()
    assert sum(entry.stat().st_size for entry in tmp_path.glob("cache/*/*")) < 100_000


def test_a_cached_column_depends_on_its_options(tmp_path):
    pq.write_table(pa.table({"v": [[1, None], [2]]}), tmp_path / "a.parquet")
    for value, dtype in (7, "int64"), (8, "int64"), (8, "float32"):
        source = jb.Table(tmp_path / "a.parquet", missing={"v": value}, dtypes={"v": dtype})
        assert source[0]["v"].tolist() == [1, value]


@pytest.mark.parametrize(("fields", "waits"), [(["x"], "memory"), (["x", "text"], "latency")])
def test_a_remote_table_waits_for_the_store_only_if_it_may_not_fit(table, web, fields, waits):
    pq.write_table(table, web.folder / "a.parquet")
    url = f"{web.url}/a.parquet"
    assert jb.Table(url, fields=fields).description.bottleneck == "memory"
    assert jb.Table(url, fields=fields, cache_bytes=2**18).description.bottleneck == waits


def _save_parquet(table, path):
    pq.write_table(table, path, row_group_size=9000)


@pytest.mark.parametrize("save", [_save_parquet, _save_with(pa.ipc.new_file), None])
@pytest.mark.parametrize("options", [{}, {"cache_bytes": 0}])
def test_a_width_changes_no_row(table, tmp_path, save, options):
    if save:
        save(table, tmp_path / "a")
    source = jb.Table(tmp_path / "a" if save else table, width=40, fill={"ids": -1}, **options)
    check(pickle.loads(pickle.dumps(source)), table, ROWS_READ)
    measured = jb.Loader(jb.Table(table, fill={"ids": -1}), 64, buckets=[40])
    assert plain(jb.Loader(source, 64)[3]) == plain(measured[3])
    assert source.lengths is None


@pytest.mark.parametrize("in_file", [True, False])
def test_with_a_width_faults_are_found_as_rows_are_read(tmp_path, in_file):
    data = pa.table({"v": [[1], [2], [3], [4], [5], None, [6, None], [7, 8, 9], [2**40], []]})
    if in_file:
        pq.write_table(data, data := tmp_path / "a.parquet", row_group_size=4)
    loader = jb.Loader(jb.Table(data, width=2), 10, order="sequential", on_error="mask")
    with pytest.warns(UserWarning, match="Masked row 5"):
        assert loader[0].index.tolist() == [0, 1, 2, 3, 4, -1, -1, -1, -1, 9]
    reasons = ["no value in row 5", "no value in row 6", "exceeds the width 2", "would wrap"]
    assert all(text in e.message for text, e in zip(reasons, loader.errors, strict=True))
    filled = jb.Table(data, width=2, missing={"v": -1})
    assert [row.tolist() for row in filled.read([5, 6])["v"]] == [[], [6, -1]]


def test_a_width_by_field_and_lists_of_a_fixed_size_need_only_footers(tmp_path, inflated):
    pairs = pa.array([[1.0, 2.0]] * 3, pa.list_(pa.float32(), 2))
    columns = {"a": [[1], [2], [3]], "b": [[1, 2], [], [3]], "pair": pairs}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    source = jb.Table(path, width={"a": 3, "b": 5})
    assert source.time_axes == {"a": 0, "b": 0}
    assert not inflated
    shapes = {name: array.shape for name, array in jb.Loader(source, 3)[0].items()}
    assert (shapes["a"], shapes["b"], shapes["pair"]) == ((3, 3), (3, 5), (3, 2))
    assert jb.Loader(jb.Table(path, width={"a": 3}), 3).widths == ({"a": 3, "b": 2},)
    with pytest.raises(DataError, match="width as a dict by field"):
        list(jb.Loader(jb.Table(path, width=4), 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width must be from 1"),
        ({"width": {"text": 3}}, "Unknown list of numbers in width 'text'. Use one of 'ids'"),
        ({"width": 3, "fields": ["x"]}, "applies to none of 'x'"),
    ],
)
def test_bad_widths(table, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Table(table, **options)


def test_with_a_width_a_type_that_is_too_narrow_stops_even_a_run_that_masks(tmp_path):
    pq.write_table(pa.table({"v": [[1]] * 15 + [[300]]}), tmp_path / "a.parquet", row_group_size=8)
    source = jb.Table(tmp_path / "a.parquet", width=2, dtypes={"v": "uint8"})
    with pytest.raises(SourceError, match=r"holds 300 in row 15 .* does not fit uint8"):
        list(jb.Loader(source, 4, on_error="mask"))


def test_with_a_width_the_fingerprint_notices_swapped_files(tmp_path):
    for number in range(3):
        pq.write_table(pa.table({"v": [[number]]}), tmp_path / f"{number}.parquet")
    one, other = ([tmp_path / f"{n}.parquet" for n in order] for order in ("012", "021"))
    assert jb.Table(one, width=1).fingerprint() != jb.Table(other, width=1).fingerprint()
