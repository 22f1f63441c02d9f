"""Zarr stores, xarray's data sets and chunked arrays, against what their own libraries read."""

import gc
import pickle
import shutil
import warnings

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.formats.arrays import chunked
from jaxbatch.formats.arrays.zarr_arrays import is_zarr_store
from tests.helpers import plain, read_all
from tests.servers import Reply

xr, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

STEPS = 12
ROWS = np.random.default_rng(0).permutation(STEPS)
VALUES = np.arange(1, STEPS * 6 + 1, dtype=np.int32).reshape(STEPS, 2, 3)
both_versions = pytest.mark.parametrize("version", [2, 3])


@pytest.fixture(autouse=True)
def _a_block_for_each_chunk(monkeypatch):
    monkeypatch.setattr(chunked, "_LEAST_BLOCK_BYTES", 1)


def weather(start="2020-01-01"):
    rng = np.random.default_rng(0)
    heat = rng.normal(280, 10, (STEPS, 2, 3))
    heat[5, 1, 2] = np.nan
    times = np.datetime64(start, "ns") + np.arange(STEPS) * np.timedelta64(6, "h")
    variables = {
        "heat": (("time", "lat", "lon"), heat),
        "wind": (("lat", "time", "lon"), rng.random((2, STEPS, 3), np.float32)),
        "land": (("lat", "lon"), rng.random((2, 3))),
    }
    return xr.Dataset(variables, {"time": times, "lat": [10.0, 20.0]})


def written(path, version=3, data=None, consolidated=True):
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}
    encoding = {"heat": packed | {"chunks": (4, 1, 3)}, "wind": {"chunks": (2, 5, 3)}}
    data = weather() if data is None else data
    data.to_zarr(path, zarr_format=version, encoding=encoding, consolidated=consolidated)
    return path


def plain_store(path, version=3, **options):
    group = zarr.create_group(path, zarr_format=version)
    group.create_array("x", data=VALUES, chunks=(4, 2, 3), **options)
    return path


def chunk_of(path, number):
    return path / "x" / (f"{number}.0.0" if (path / ".zgroup").exists() else f"c/{number}/0/0")


def assert_as_xarray(source, data, names=("time", "heat", "wind"), dim="time"):
    rows = np.random.default_rng(1).permutation(len(source))
    found = source.read(rows)
    assert len(source) == data.sizes[dim]
    assert sorted(found) == sorted(names)
    for name in names:
        expected = data[name].compute().transpose(dim, ...).values[rows]
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.fixture
def decoded(monkeypatch):
    """The name and block of each load so far."""
    loads, load = [], chunked.ChunkedArray._load_block

    def _load_block(self, block):
        loads.append((self._name, block))
        return load(self, block)

    monkeypatch.setattr(chunked.ChunkedArray, "_load_block", _load_block)
    return loads


@both_versions
@pytest.mark.parametrize("consolidated", [True, False])
def test_a_store_reads_as_xarray_decodes_it(web, version, consolidated):
    path = written(web.folder / "w.zarr", version, consolidated=consolidated)
    data, source = xr.open_zarr(path, chunks=None, consolidated=consolidated), jb.Arrays(path)
    assert np.isnan(source[5]["heat"]).sum() == 1
    assert source.description.block_edges().tolist() == [0, 4, 8, 12]
    for same in source, pickle.loads(pickle.dumps(source)), jb.Arrays(f"{web.url}/w.zarr"):
        assert_as_xarray(same, data)
        assert same.fingerprint() == source.fingerprint()


@pytest.mark.parametrize("how", ["lazy", "dask", "loaded"])
def test_a_dataset_reads_as_its_store_does(tmp_path, how):
    path = written(tmp_path / "w.zarr")
    data = xr.open_zarr(path, chunks={} if how == "dask" else None)
    data = data.load() if how == "loaded" else data
    assert jb.Arrays(data).fingerprint() == jb.Arrays(path).fingerprint()
    part = data.isel(time=slice(1, None))
    assert_as_xarray(jb.Arrays(part), part)
    assert_as_xarray(jb.Arrays(data, dim="lat"), data, ["lat", "heat", "wind", "land"], "lat")


def test_stores_follow_one_another(tmp_path):
    parts = {9: weather("2009-01-01"), 10: weather("2010-01-01")}
    paths = [written(tmp_path / f"{year}.zarr", data=data) for year, data in parts.items()]
    whole = xr.concat([xr.open_zarr(path)[["heat", "wind"]] for path in paths], "time")
    for given in tmp_path / "*.zarr", tmp_path.glob("*.zarr"):
        assert_as_xarray(jb.Arrays(given), whole)
    assert jb.Windows(paths, 3).series == tuple(map(str, paths))
    with pytest.raises(jb.DataError, match=r"9\.zarr' is a Zarr store, but .* is not"):
        jb.Arrays([paths[0], tmp_path])


def test_which_dimension_counts_the_rows(tmp_path):
    data = weather().rename(time="valid")
    assert_as_xarray(jb.Arrays(data), data, ["valid", "heat", "wind"], "valid")
    climate = data.convert_calendar("noleap", dim="valid")
    for given in climate, written(tmp_path / "w.zarr", data=climate):
        assert jb.Arrays(given, fields=["wind"])[1]["valid"] == climate.valid.values[1]
        with pytest.raises(ValueError, match=r"'land' has the dimensions .* along 'valid'"):
            jb.Arrays(given, fields=["land"])
    undated = data.drop_vars("valid")
    assert len(jb.Arrays(undated[["heat", "land"]])) == STEPS
    for ambiguous in undated, data.assign_coords(lat=data.valid.values[:2]):
        with pytest.raises(ValueError, match=r"any of the dimensions 'valid', 'lat'.*dim="):
            jb.Arrays(ambiguous)
    with pytest.raises(ValueError, match="Unknown dim 'day'"):
        jb.Arrays(tmp_path / "w.zarr", dim="day")
    with pytest.raises(ValueError, match="dim is 'time', but only a Zarr store"):
        jb.Arrays({"x": VALUES}, dim="time")


@both_versions
def test_plain_groups_and_arrays(tmp_path, version):
    group = zarr.open_group(plain_store(tmp_path / "p", version))
    words = np.array([f"word {n}" for n in range(STEPS)], np.dtypes.StringDType())
    group.create_group("text").create_array("words", data=words, chunks=(5,))
    group.create_array("unwritten", shape=(STEPS,), chunks=(4,), dtype="i2", fill_value=7)
    found = jb.Arrays(tmp_path / "p").read(ROWS)
    assert {name: a.tolist() for name, a in found.items()} == {
        "x": VALUES[ROWS].tolist(),
        "text/words": words[ROWS].tolist(),
        "unwritten": [7] * STEPS,
    }
    assert jb.Arrays(tmp_path / "p" / "x")[3]["x"].tolist() == VALUES[3].tolist()
    assert jb.Windows(tmp_path / "p" / "x", 2)[3]["features"].tolist() == VALUES[3:5].tolist()
    with pytest.raises(TypeError, match="by its path"):
        jb.Arrays(group)


def test_shards_are_read_by_range(web):
    path = plain_store(web.folder / "p", shards=(8, 2, 3))
    for given in path, f"{web.url}/p":
        assert is_zarr_store(given)
        np.testing.assert_array_equal(jb.Arrays(given).read(ROWS)["x"], VALUES[ROWS])
    assert not any(map(is_zarr_store, [web.folder, web.url, f"{web.url}/p/*", f"{web.url}/a.npy"]))


def test_what_cannot_be_opened(tmp_path, web):
    path = written(tmp_path / "w.zarr")
    with pytest.raises(jb.DataError, match=r"'heat' in .* has 'scale_factor'"):
        jb.Arrays(path / "heat")
    with pytest.raises(jb.DataError, match=r"Unknown field 'rain'.*'heat'"):
        jb.Arrays(path, fields=["rain"])
    with pytest.raises(jb.DataError, match=r"none\.zarr' does not exist"):
        jb.Arrays(f"{web.url}/none.zarr")
    (path / "zarr.json").write_text("{")
    with pytest.raises(jb.DataError, match=r"metadata of .*w\.zarr' cannot be read"):
        jb.Arrays(path)


@pytest.mark.parametrize("library", ["zarr", "dask", "tensorstore", "xarray"])
def test_a_dicts_arrays_are_read_by_chunk(tmp_path, decoded, library):
    path = plain_store(tmp_path / "p") / "x"
    array, values, edges = zarr.open_array(path), VALUES, [0, 4, 8, 12]
    if library == "dask":
        array = pytest.importorskip("dask.array").from_array(VALUES, chunks=((3, 7, 2), 1, 3))
        edges = [0, 3, 10, 12]
    elif library == "tensorstore":
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        array = pytest.importorskip("tensorstore").open(spec).result()[1:]
        values, edges = VALUES[1:], [0, 3, 7, 11]
    elif library == "xarray":
        data = xr.Dataset({"x": (("a", "b", "c"), VALUES)})
        data.to_zarr(tmp_path / "x", encoding={"x": {"chunks": (4, 2, 3)}})
        array = xr.open_zarr(tmp_path / "x", chunks=None)["x"]
    source = jb.Arrays({"x": array}, cache_bytes=0)
    assert not decoded
    for row in range(len(values)):
        np.testing.assert_array_equal(source[row]["x"], values[row], strict=True)
        assert decoded == [("x", block) for block in range(np.searchsorted(edges, row, "right"))]
    same = jb.Arrays({"x": values})
    assert source.fingerprint() == same.fingerprint()
    assert source.description.block_rows == same.description.block_rows
    assert jb.Windows(array, 2)[2]["features"].tolist() == values[2:4].tolist()


def test_small_chunks_are_joined_and_large_ones_cut(tmp_path, monkeypatch):
    path = plain_store(tmp_path / "p")
    for least, most, edges in (5, 99, [0, 8, 12]), (1, 3, [0, 3, 4, 7, 8, 11, 12]):
        monkeypatch.setattr(chunked, "_LEAST_BLOCK_BYTES", least * VALUES[0].nbytes)
        monkeypatch.setattr(chunked, "_MOST_BLOCK_BYTES", most * VALUES[0].nbytes)
        source = jb.Arrays(path)
        assert source.description.block_edges().tolist() == edges
        np.testing.assert_array_equal(source.read(ROWS)["x"], VALUES[ROWS])


def test_dask_arrays_that_are_not_as_they_say():
    array = pytest.importorskip("dask.array").from_array(np.arange(6), chunks=3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        jb.Arrays({"x": array[array > 1]})
    with pytest.raises(SourceError, match=r"gave float64 .* promised int64"):
        jb.Arrays({"x": array.map_blocks(np.sqrt, dtype=np.int64)}).read([0])

    def fail(block):
        raise OSError("https://me:secret@127.0.0.1/x?key=secret is down")

    with pytest.raises(SourceError, match=r"Rows 3 to 5 of 'x'.*is down") as caught:
        jb.Arrays({"x": array.map_blocks(fail, meta=np.arange(0))}).read([4])
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


@both_versions
def test_later_runs_reuse_decoded_blocks_until_the_store_changes(tmp_path, decoded, version):
    path = written(tmp_path / "w.zarr", version, consolidated=False)
    for _ in range(2):
        read_all(jb.Arrays(path, fields=["heat"]))
    assert len(decoded) == 3
    heat = zarr.open_array(path / "heat", mode="r+")
    for change in lambda: heat.__setitem__(6, 55), lambda: heat.attrs.update(add_offset=1.0):
        change()
        data = xr.open_zarr(path, chunks=None, consolidated=False)
        assert_as_xarray(jb.Arrays(path, fields=["heat"]), data, ["time", "heat"])


def test_blocks_of_no_known_version_serve_one_source_and_its_workers(tmp_path, decoded):
    array, folder = zarr.create_array({}, data=VALUES, chunks=(4, 2, 3)), tmp_path / "cache"
    source = jb.Arrays({"x": array}, cache_dir=folder)
    read_all(source)
    read_all(pickle.loads(pickle.dumps(source)))
    assert len(decoded) == len([*folder.glob("*/*")]) == 3
    array[0] = 0
    assert not jb.Arrays({"x": array}, cache_dir=folder)[0]["x"].any()
    del source
    gc.collect()
    assert not [*folder.glob("*/*")]


@both_versions
@pytest.mark.parametrize("change", ["rewritten", "removed", "added", "metadata", "all gone"])
def test_a_store_that_changes_stops_the_run(tmp_path, version, change):
    path = plain_store(tmp_path / "p", version)
    array = zarr.open_array(path / "x", mode="r+")
    if change == "added":
        chunk_of(path, 1).unlink()
    source = jb.Arrays(path)
    if change == "removed":
        chunk_of(path, 1).unlink()
    elif change == "metadata":
        array.attrs["note"] = "new"
    elif change == "all gone":
        shutil.rmtree(path)
    else:
        array[5] = 99
    with pytest.raises(SourceError, match="was changed"):
        source.read([5])


def test_a_damaged_chunk_spoils_only_its_rows(tmp_path):
    path = plain_store(tmp_path / "p")
    chunk_of(path, 1).write_bytes(b"damaged")
    with pytest.raises(jb.DataError, match=r"Rows 4 to 7 of 'x' in .*p' cannot be read") as caught:
        jb.Arrays(path).read([5])
    assert not isinstance(caught.value, SourceError)
    with pytest.warns(UserWarning, match="Rows 4 to 7"):
        batch = jb.Loader(jb.Arrays(path), STEPS, order="sequential", on_error="mask")[0]
    assert batch.valid.tolist() == [True] * 4 + [False] * 4 + [True] * 4


def test_an_empty_shard_is_damage_and_not_the_fill_value(tmp_path):
    path = plain_store(tmp_path / "p", shards=(4, 2, 3))
    chunk_of(path, 1).write_bytes(b"")
    with pytest.raises(jb.DataError, match=r"Rows 4 to 7 .* is empty or cut short"):
        jb.Arrays(path).read([5])


def test_only_a_404_is_a_missing_chunk(web):
    path = plain_store(web.folder / "p.zarr", fill_value=7)
    zarr.consolidate_metadata(path)
    chunk_of(path, 2).unlink()
    source = jb.Arrays(f"{web.url}/p.zarr?key=secret")
    web.faults.extend([503, "drop", "cut", "short"])
    np.testing.assert_array_equal(source[0]["x"], VALUES[0])
    assert (source[9]["x"] == 7).all()
    assert all(asked.endswith("?key=secret") for asked, _ in web.requests)

    def assert_stops(message):
        with pytest.raises(SourceError, match=message) as caught:
            source.read([5])
        assert "secret" not in str(caught.value)

    for web.down in 403, 500:
        assert_stops(f"status {web.down}")
    web.down, web.answer = None, lambda _: Reply(200, {"Content-Type": "text/html"}, b"Log in")
    assert_stops("leads to a web page")
    web.answer = lambda _: None
    shutil.rmtree(path)
    assert_stops("was removed")


def test_an_outage_while_xarray_opens_a_store(web):
    written(web.folder / "w.zarr")
    web.answer = lambda request: Reply(403, {}) if "/time/c" in request.path else None
    with pytest.raises(SourceError, match="status 403"):
        jb.Arrays(f"{web.url}/w.zarr")


def test_a_bucket_is_listed(tmp_path, decoded):
    bucket = pytest.importorskip("fsspec").filesystem("memory")
    root = f"memory://{tmp_path.name}/p"
    bucket.put(str(plain_store(tmp_path / "p", 2)), root, recursive=True)
    try:
        for _ in range(2):
            source = jb.Arrays(root)
            np.testing.assert_array_equal(source[0]["x"], VALUES[0])
        assert len(decoded) == 1
        bucket.rm(f"{root}/x/1.0.0")
        with pytest.raises(SourceError, match="removed"):
            source.read([5])
    finally:
        bucket.rm(root, recursive=True)


def test_windows_touch_only_the_named_variables_and_go_by_time(web):
    path = written(web.folder / "w.zarr", data=weather().isel(time=slice(None, None, -1)))
    data = xr.open_zarr(path, chunks=None)
    expected = data.wind.compute().sortby("time").transpose("time", ...).values
    for given in f"{web.url}/w.zarr", data:
        source = jb.Windows(given, {"wind": [-1, 2]})
        assert source.description.lazy
        assert source.fingerprint()
        np.testing.assert_array_equal(source[3]["wind"], expected[[3, 6]])
    fetched = {asked.split("/")[2] for asked, _ in web.requests if "/c/" in asked}
    assert fetched == {"time", "lat", "wind"}
    np.testing.assert_array_equal(jb.Windows(data.wind, 2)[3]["features"], expected[3:5])


@pytest.mark.slow
def test_worker_processes_give_the_same_batches(tmp_path):
    source = jb.Windows(written(tmp_path / "w.zarr"), {"wind": [0, 2]}, pad=True, cache_dir=False)
    with jb.Loader(source, 4, processes=True, workers=1) as loader:
        assert [*map(plain, loader)] == [*map(plain, jb.Loader(source, 4))]


@pytest.mark.parametrize("spelling", ["datetime64[ns]", "U10"])
def test_offsets_go_by_dates_that_are_not_the_dimensions_own(tmp_path, spelling):
    days = (np.datetime64("2020-01-31") - np.arange(9).astype("m8[D]")).astype(spelling)
    data = xr.Dataset({"x": ("obs", np.arange(9)[::-1])}, {"day": ("obs", days)})
    with warnings.catch_warnings(action="ignore"):  # that Zarr 3 has not settled these types
        data.to_zarr(tmp_path / "labelled")
        group = zarr.create_group(tmp_path / "plain")
        group["x"], group["day"] = data.x.values, days
    for given in data, tmp_path / "labelled", tmp_path / "plain":
        assert jb.Windows(given, {"x": [0, 1]})[0]["x"].tolist() == [0, 1]
    assert jb.Windows(data.x, 2)[0]["features"].tolist() == [0, 1]


def test_a_dict_may_not_lose_the_labels_that_say_how_time_goes():
    data = weather()
    np.testing.assert_array_equal(jb.Windows({"x": data.heat}, 2)[0]["x"], data.heat[:2])
    for value in data.heat[::-1], data.wind, data.wind.drop_vars("time"):
        with pytest.raises(ValueError, match=r"time does not rise .*xarray\.Dataset"):
            jb.Windows({"x": value}, 2)


def test_grids_in_another_order_are_not_joined(tmp_path):
    data = weather()
    first = written(tmp_path / "a.zarr")
    changed = {
        "values of 'lat'": data.sortby("lat", ascending=False),
        "dimensions of 'heat'": data.assign(heat=data.heat.transpose("time", "lon", "lat")),
    }
    for what, other in changed.items():
        other.to_zarr(path := tmp_path / "b.zarr", mode="w")
        with pytest.raises(jb.DataError, match=rf"The {what} are .* another order in .*b\.zarr"):
            jb.Arrays([first, path], fields=["heat"])
        with pytest.raises(jb.DataError, match=f"The {what} are .* another order in source 1"):
            jb.concat([jb.Arrays(data), jb.Arrays(other)])
    with pytest.raises(jb.DataError, match="another order in series 1"):
        jb.Loader(jb.Windows([data, changed["values of 'lat'"]], 2), 2)
    elsewhere = written(tmp_path / "c.zarr", data=data.assign_coords(lat=[30.0, 40.0]))
    assert len(jb.Arrays([first, elsewhere])) == 2 * STEPS


def test_an_array_that_names_time_is_not_read_as_a_plain_one(tmp_path):
    data = weather().assign(count=("time", np.arange(STEPS)))
    path = written(tmp_path / "w.zarr", data=data, consolidated=False)
    zarr.open_array(path / "wind", mode="r+").attrs.put({})
    with pytest.raises(jb.DataError, match=r"'wind' in .* has 'the dimension time'"):
        jb.Arrays(path / "wind")
    zarr.open_group(path)["mean"] = np.zeros(3)
    with pytest.raises(jb.DataError, match=r"'count' in .* has 'the dimension time'"):
        jb.Arrays(path, fields=["count"])


def test_a_tree_is_read_by_its_nodes(tmp_path):
    data = weather().isel(time=slice(None, None, -1))
    tree = xr.DataTree.from_dict({"/": data[["time"]], "surface": data[["heat"]]})
    tree.to_zarr(tmp_path / "tree.zarr")
    with pytest.raises(jb.DataError, match="has the groups 'surface' beside its variables 'time'"):
        jb.Arrays(tmp_path / "tree.zarr")
    np.testing.assert_array_equal(jb.Windows(tree["surface"], 2)[0]["heat"], weather().heat[:2])


def test_stores_that_are_named_in_other_ways(tmp_path):
    written(tmp_path / "2020.zarr")
    hints = {tmp_path: "holds Zarr stores", "memory://a/*.zarr": "a list", "a.zarr.zip": "Unpack"}
    for given, hint in hints.items():
        with pytest.raises(jb.DataError, match=hint):
            jb.Windows(given, 2)


def test_a_run_that_masks_a_damaged_last_chunk_resumes(tmp_path):
    path = plain_store(tmp_path / "p")
    chunk_of(path, 2).write_bytes(b"damaged")
    first, second = (jb.Loader(jb.Arrays(path), 4, on_error="mask") for _ in range(2))
    with pytest.warns(UserWarning, match="Rows 8 to 11"):  # noqa: PT031
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert [*map(plain, second)] == [plain(first[1]), plain(first[2])]


def test_chunks_that_are_decoded_many_times_give_a_warning(monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_BLOCK_BYTES", 2 * VALUES[0].nbytes)
    with pytest.warns(UserWarning, match="span 12 rows.* about 6 times"):
        jb.Arrays({"x": zarr.create_array({}, data=VALUES, chunks=(STEPS, 1, 1))})
