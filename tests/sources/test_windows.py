import itertools
import pickle
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxbatch as jb
from tests.helpers import plain, read_all, rows_of

DAYS = np.datetime64("2024-01-20") + np.arange(30).astype("m8[D]")
SALES = np.arange(30) + 0.5


def slow_windows(series, length, stride=1):
    return [
        (number, start, np.asarray(values[start : start + length]).tolist())
        for number, values in enumerate(series)
        for start in range(0, len(values) - length + 1, stride)
    ]


def found(source, field="features"):
    fields = read_all(source)
    return list(zip(*(fields[name].tolist() for name in ("series", "start", field)), strict=True))


def write_csv(path, rows, header="date,sales"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: jb.Arrays({"features": a})])
@pytest.mark.parametrize(("length", "stride"), [(1, 1), (4, 1), (4, 3), (2, 5), (12, 2)])
def test_matches_a_loop(wrap, length, stride):
    rng = np.random.default_rng(0)
    series = [rng.random((size, 2, 3)) for size in (7, 3, 12, 4)]
    source = jb.Windows([wrap(one) for one in series], length, stride=stride)
    assert found(source) == slow_windows(series, length, stride)
    assert found(pickle.loads(pickle.dumps(source))) == found(source)
    assert list(source.skipped) == [n for n, one in enumerate(series) if len(one) < length]
    assert source.description.block_edges()[-1] == len(source)


def test_whatever_holds_a_series(tmp_path, web):
    np.save(tmp_path / "a.npy", SALES)
    np.savez(tmp_path / "a.npz", features=SALES)
    frame = pd.DataFrame({"date": DAYS, "features": SALES})
    frame.to_csv(web.folder / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", data=SALES, chunks=(8,), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file:
        holders = [
            *(SALES, SALES.tolist(), {"features": SALES}, frame["features"], file["features"]),
            *(frame, frame.set_index("date"), pl.DataFrame({"features": SALES})),
            *(tmp_path / f"a.{suffix}" for suffix in ("npy", "npz", "h5", "parquet")),
            *(f"{web.url}/a.csv", jb.Table(tmp_path / "a.parquet")),
        ]
        for holder in holders:
            assert found(jb.Windows(holder, 5, stride=4)) == slow_windows([SALES], 5, 4)
        assert found(jb.Windows(holders, 29)) == slow_windows([SALES] * len(holders), 29)


def test_each_file_is_a_series_and_a_short_one_keeps_its_number(tmp_path):
    series = [np.arange(5), np.arange(2), np.arange(4) / 2]
    for name, values in zip("abc", series, strict=True):
        np.save(tmp_path / f"{name}.npy", values)
    for paths in tmp_path, tmp_path / "*.npy":
        source = jb.Windows(paths, 3)
        assert found(source) == slow_windows(series, 3)
        assert source.series[2] == str(tmp_path / "c.npy")
        assert source.skipped == {1: "2 steps, fewer than a window's 3"}
    assert found(jb.Windows([[], [1, 2]], 2)) == [(1, 0, [1, 2])]


def test_no_more_than_a_batch_is_copied():
    series = [np.zeros((100_000, 8), np.float32), np.zeros((8, 100_000), np.float32).T]
    jb.Windows(series, 2).read([0])
    tracemalloc.start()
    try:
        batch = jb.Windows(series, 100).read(np.arange(0, 190_000, 6000))["features"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * batch.nbytes < series[0].nbytes / 10


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_dates_stay_on_the_host_and_set_the_order(tmp_path, step):
    source = jb.Windows(write_csv(tmp_path / "a.csv", [*zip(DAYS, SALES, strict=True)][::step]), 7)
    assert found(source, "sales") == slow_windows([SALES], 7)
    np.testing.assert_array_equal(source[2]["date"], DAYS[2:9])
    assert jb.Loader(source, 4)[0].keys() == {"sales", "series", "start"}


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%dT%H:%M+01:00", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%b %d %Y", "%d%b%Y"),
        *("%A, %B %d, %Y", "%d/%m/%y", "%Y.%m.%d", "%a %b %d 10:00:00 EST %Y", "%d-%b-%y"),
        *("%m/%d/%Y 12:00:00 AM", "%a, %d %b %Y 09:30:00 +0100", "%Y%m%dT1200"),
    ],
)
def test_dates_as_text_set_the_order(spelling):
    data = {"id": ["20240101"] * 30, "date": [day.strftime(spelling) for day in DAYS.tolist()]}
    backwards = {name: values[::-1] for name, values in (data | {"sales": SALES}).items()}
    assert found(jb.Windows(backwards, 7), "sales") == slow_windows([SALES], 7)


def test_dates_in_a_pandas_index_set_the_order():
    backwards = pd.Series(SALES, pd.DatetimeIndex(DAYS, tz="Europe/Paris"))[::-1]
    for data in backwards, backwards.to_frame("features"):
        assert found(jb.Windows(data, 7)) == slow_windows([SALES], 7)
    periods = backwards.tz_localize(None).to_period("D")
    assert found(jb.Windows(periods, 7)) == slow_windows([SALES], 7)
    shops = pd.concat({"a": backwards, "b": -backwards}, names=["shop", "day"])
    assert found(jb.Windows(shops, 7, by="shop")) == slow_windows([SALES, -SALES], 7)


def test_dates_out_of_order_and_both_remedies():
    order = [0, 1, 3, 2, *range(4, 30)]
    data = {"date": DAYS[order], "sales": SALES[order]}
    with pytest.raises(jb.DataError, match="from 2024-01-23 in row 2 to 2024-01-22 in row 3"):
        jb.Windows(data, 3)
    assert found(jb.Windows(data, 3, time="date"), "sales") == slow_windows([SALES], 3)
    assert found(jb.Windows(data, 3, time=None), "sales") == slow_windows([SALES[order]], 3)


@pytest.mark.parametrize("column", ["shop", "series"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_table_of_several_series(tmp_path, interleaved, column):
    shops = {"north": SALES, "south": -SALES}
    rows = [(*row, shop) for shop in shops for row in zip(DAYS, shops[shop], strict=True)]
    path = write_csv(tmp_path / "a.csv", sorted(rows) if interleaved else rows, f"d,sales,{column}")
    with pytest.raises(ValueError, match="pass by="):
        jb.Windows(path, 5)
    source = jb.Windows(path, 5, by=column)
    assert found(source, "sales") == slow_windows(shops.values(), 5)
    assert source.series == ("north", "south")


def test_an_empty_cell_fails_early_or_is_masked_or_filled(tmp_path):
    rows = [(day, "" if at == 9 else SALES[at]) for at, day in enumerate(DAYS)]
    source = jb.Windows(path := write_csv(tmp_path / "a.csv", rows), 3)
    with pytest.raises(jb.DataError, match="missing="):
        jb.Loader(source, 2, order="sequential")[0]
    with pytest.warns(UserWarning, match="sales"):
        kept = rows_of(jb.Loader(source, 8, on_error="mask"))
    assert set(range(28)) - set(kept) == {7, 8, 9}
    assert jb.Windows(path, 3, missing={"sales": -1})[8]["sales"].tolist() == [8.5, -1, 10.5]


def test_random_steps_change_with_the_epoch_alone():
    noise = jb.map_rows({"x": SALES}, lambda row, rng: {"x": rng.random()})
    source = jb.Windows(noise, 4)
    loader = jb.Loader(source, 27, order="sequential")
    assert len(np.unique(loader[0]["x"][0])) == 4
    assert plain(loader[0]) == plain(loader[0])
    assert loader[0]["x"].tolist() != loader[1]["x"].tolist()
    np.testing.assert_array_equal(source.read([5])["x"][0], read_all(source)["x"][5])


def test_the_fingerprint_tells_windows_apart():
    halves = [SALES[:15], SALES[15:]]
    given = [(SALES, 3), (SALES, 4), (-SALES, 3), (halves, 3), (halves[::-1], 3), (SALES.copy(), 3)]
    prints = [jb.Windows(*arguments).fingerprint() for arguments in given]
    assert (len(set(prints)), prints[0]) == (5, prints[-1])


def numbered(*sizes, first=0, **options):
    """Windows in which every step has a value of its own."""
    series = [first + 1000 * at + np.arange(size) for at, size in enumerate(sizes)]
    return jb.Windows(series, 6, **options)


def steps_of(source):
    return set(read_all(source)["features"].ravel().tolist())


SOURCES = {
    "one": lambda: numbered(120),
    "strided": lambda: numbered(120, stride=4),
    "one long enough": lambda: numbered(3, 120, 5),
    "several": lambda: numbered(20, 30, 4, 25, 40),
    "mapped": lambda: jb.map_rows(numbered(120), lambda row, rng: {"features": row["features"]}),
    "shuffled": lambda: jb.subset(numbered(120), np.random.default_rng(0).permutation(115)),
    "one of several": lambda: jb.subset(numbered(10, 120), range(5, 120)),
    "split twice": lambda: jb.split(numbered(150), 0.1)[0],
    "concat": lambda: jb.concat([numbered(50), numbered(40, 30, first=5000)]),
    "concat of one": lambda: jb.concat([numbered(120)]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_no_training_window_overlaps_a_validation_one(name):
    source = SOURCES[name]()
    folds = jb.folds(source, 3)
    for train, validation in [jb.split(source, 0.2), jb.split(source, 0.4, seed=1), *folds]:
        assert not steps_of(train) & steps_of(validation)
    held = itertools.chain(*(part.source_rows(range(len(part))) for _, part in folds))
    assert sorted(held) == list(range(len(source)))


def test_one_series_is_split_by_time_and_several_by_series():
    train, validation = jb.split(numbered(105), 0.2)
    assert (steps_of(train), steps_of(validation)) == (set(range(80)), set(range(80, 105)))
    train, validation = jb.split(numbered(*[8] * 10), 0.2)
    assert (len(train), len(validation)) == (24, 6)


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (np.zeros((2, 50)), "length is 3, but the longest series has 2 steps.*first axis"),
        ([], "empty list"),
        (5, "must share their first axis"),
        ({"a": [1, 2, 3], "b": [1, 2]}, r"'a': \(3,\), 'b': \(2,\)"),
        ([np.zeros((5, 2)), np.zeros((5, 3))], r"series 1 has .*\(3,\).*0 has .*\(2,\)"),
        ({"start": [1, 2, 3]}, "field 'start'.*Rename"),
        (jb.Sequences([[1], [2, 3]]), "differ in length.*list of the series"),
        ({"d": np.array(["2024", "NaT", "2025"], "M8[D]")}, "Row 1 .* has no 'd'.*time=None"),
    ],
)
def test_bad_series(series, message):
    with pytest.raises(ValueError, match=message):
        jb.Windows(series, 3)


def test_a_series_that_is_spread_over_the_parts_of_a_table_is_one_series(tmp_path):
    for part, days in enumerate([(1, 3), (2, 4)]):
        rows = "".join(f"{shop},{day}\n" for shop in "ab" for day in days)
        (tmp_path / f"part-{part:05}.csv").write_text("shop,day\n" + rows)
    source = jb.Windows(tmp_path, 2, by="shop", time="day")
    assert source.series == ("a", "b")
    assert source.read(range(len(source)))["day"].tolist() == [[1, 2], [2, 3], [3, 4]] * 2


def test_dates_whose_order_depends_on_the_spelling_are_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("day,x\n01/02/2020,1\n02/01/2020,2\n")
    with pytest.raises(jb.DataError, match="the day or the month comes first"):
        jb.Windows(path, 2)
    assert jb.Windows(path, 2, time=None)[0]["x"].tolist() == [1, 2]
    path.write_text("day,x\n02/01/2020,2\n01/01/2020,1\n")
    assert jb.Windows(path, 2)[0]["x"].tolist() == [1, 2]


@pytest.mark.parametrize("years", [(1967, 1971), (1935, 2025), (1998, 2003)])
@pytest.mark.parametrize(("time", "step"), [("auto", 1), ("auto", -1), ("date", -1)])
def test_two_digit_years(years, time, step):
    years = np.arange(*years)
    data = {"date": [f"12/31/{year % 100:02}" for year in years[::step]], "y": years[::step]}
    assert jb.Windows(data, len(years), time=time)[0]["y"].tolist() == years.tolist()


def test_two_digit_years_that_fill_a_century_are_refused():
    data = {"date": [f"31-Dec-{year % 100:02}" for year in range(1900, 2020)], "y": range(120)}
    with pytest.raises(jb.DataError, match="each year's century"):
        jb.Windows(data, 120, time="date")
    assert jb.Windows(data, 120, time=None)[0]["y"].tolist() == [*range(120)]


def test_a_series_goes_on_through_partition_folders(tmp_path):
    for month in 9, 10:
        (folder := tmp_path / "shop=a" / f"month={month}").mkdir(parents=True)
        write_csv(folder / "data_0.csv", [[month], [-month]], "sales")
    source = jb.Windows(tmp_path, 4, by="shop")
    assert (source.series, source[0]["sales"].tolist()) == (("a",), [9, -9, 10, -10])


@pytest.mark.parametrize(
    ("spelling", "step"),
    [
        ("%m/%d/%Y %I:%M:%S %p", "317min"),
        ("%d/%m/%Y %H:%M", "7h"),
        ("%b %d %Y %H:%M:%S.%f", "250ms"),
        ("%d %B %Y, %I:%M%p", "5h"),
        ("%m/%d/%Y, %I:%M:%S\u202f%p", "h"),
        ("%m/%d/%Y %I %p", "5h"),
        ("%Y-%m-%d %H%M", "5h"),
        ("%Y-%m-%dT%H", "5h"),
        ("%Y%m%dT%H%M%SZ", "5h"),
        ("%H:%M %d/%m/%Y", "5h"),
        ("%a %m/%d/%Y", "D"),
        ("%m/%Y", "MS"),
        ("%Y-%m", "MS"),
        ("%B %Y", "MS"),
    ],
)
def test_shuffled_dates_are_sorted_as_pandas_wrote_them(tmp_path, spelling, step):
    texts = pd.date_range("2023-12-20", periods=120, freq=step).strftime(spelling)
    frame, path = pd.DataFrame({"when": texts, "x": range(120)}), tmp_path / "a.csv"
    frame[::-1].to_csv(path, index=False)
    assert jb.Windows(path, 120)[0]["x"].tolist() == [*range(120)]
    pd.concat([frame, frame]).to_csv(path, index=False)
    with pytest.raises(jb.DataError, match="pass by="):
        jb.Windows(path, 3)
    frame.sample(frac=1, random_state=0).to_csv(path, index=False)
    assert jb.Windows(path, 120, time="when")[0]["x"].tolist() == [*range(120)]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["2020Q3", "2020Q2", "2020Q1"], "'2020Q3' cannot be read"),
        (["Mar-20", "Feb-20", "Jan-20"], "'Mar-20' cannot be read"),
        (["3. Okt 2020", "2. Okt 2020", "1. Okt 2020"], "'3. Okt 2020' cannot be read"),
        (["", "Jan 2 2000", "Jan 1 2000"], "'' cannot be read"),
        (["Feb 30 2000", "Feb 2 2000", "Feb 1 2000"], "'Feb 30 2000' cannot be read"),
        (["13/01/2020", "01/14/2020", "15/01/2020"], "'01/14/2020' cannot be read"),
        (["19/11/30", "19/12/01", "20/01/02"], "the year, the day"),
        (["2023:12:19 00:00", "2023:12:18 00:00", "2023:12:17 00:00"], "cannot be read"),
        (["2019_11_22", "2019_11_21", "2019_11_20"], "'2019_11_22' cannot be read"),
        (["03.2019", "02.2019", "01.2019"], "'03.2019' cannot be read"),
        (["1/13/20", "1/14/2020", "1/15/2020"], "digits of their years"),
        (["Nov 5 2023 1:30 EDT", "Nov 5 2023 1:10 EST", "Nov 5 2023 2:00 EST"], "their zones"),
    ],
)
def test_what_looks_like_dates_and_cannot_be_read_is_refused(texts, message):
    data = {"when": texts, "x": [3, 2, 1]}
    with pytest.raises(jb.DataError, match=f"{message}.*time=None"):
        jb.Windows(data, 3)
    assert jb.Windows(data, 3, time=None)[0]["x"].tolist() == [3, 2, 1]
    assert jb.Windows(data | {"day": DAYS[2::-1]}, 3, time="day")[0]["x"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "text",
    [
        "May",
        "May 15 was wet",
        "1.2.3",
        "10.0.0.1",
        "555-123-4567",
        "S-2020",
        "10:30",
        "12",
        "2020-01-05.jpg",
    ],
)
def test_other_text_is_no_date(text):
    assert jb.Windows({"note": [text] * 3, "x": [3, 2, 1]}, 3)[0]["x"].tolist() == [3, 2, 1]


def test_dates_that_can_be_read_go_before_those_that_cannot():
    data = {"quarter": ["2024Q1"] * 30, "month": ["Jan-2024"] * 30}
    data |= {"date": DAYS[::-1], "sales": SALES[::-1]}
    assert found(jb.Windows(data, 7), "sales") == slow_windows([SALES], 7)


def write_netcdf(path, origin, hours, calendar="standard", kind="i8", unit="hours"):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(hours))
        time = file.createVariable("time", kind, ("time",))
        time.units, time.calendar, time[:] = f"{unit} Since {origin}", calendar, hours
        file.createVariable("x", "f4", ("time",))[:] = np.arange(len(hours))
        return netCDF4.num2date(time[:], time.units, calendar).tolist() if unit == "hours" else None


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_netcdf_files_that_count_from_different_dates(tmp_path, calendar, cache_bytes):
    dates = write_netcdf(tmp_path / "a.nc", "2020-02-28", [0, 24, 48], calendar)
    dates += write_netcdf(tmp_path / "b.nc", "2020-03-05 06:00 +01:00", [0, 1.5, 3], calendar, "f8")
    dates += write_netcdf(tmp_path / "c.nc", "1-1-1 00:00:0.0", [17_800_000], calendar, "i4")
    paths = sorted(tmp_path.iterdir())
    for source in (
        jb.Arrays(paths, cache_bytes=cache_bytes),
        jb.concat([jb.Arrays(path, dates=True) for path in paths]),
    ):
        window = jb.Windows(source, 7, time="time")[0]
        assert [*map(str, window["time"].tolist())] == [*map(str, dates)]
        assert window["x"].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert jb.Windows(jb.Arrays(paths[::-1]), 7, time="time")[0]["x"].tolist()[:3] == [0, 1, 2]
    by_file = read_all(jb.Windows(tmp_path, 3))["time"].ravel().tolist()
    assert [*map(str, by_file)] == [*map(str, dates[:6])]
    for join in jb.concat, lambda sources: jb.Windows(sources, 3):
        with pytest.raises(ValueError, match=r"Since 2020-02-28.*dates=True"):
            join([jb.Arrays(path) for path in paths])


def test_netcdf_times_stay_numbers_if_the_files_agree(tmp_path):
    write_netcdf(tmp_path / "a.nc", "2020-01-01", [0, 1])
    write_netcdf(tmp_path / "b.nc", "2020-1-1 00:00:00", [2, 3], "gregorian")
    assert len(jb.concat([jb.Arrays(path) for path in tmp_path.iterdir()])) == 4
    assert jb.Loader(jb.Windows(jb.Arrays(tmp_path), 4), 1)[0]["time"].tolist() == [[0, 1, 2, 3]]


def test_netcdf_times_that_are_missing_or_no_dates(tmp_path):
    write_netcdf(tmp_path / "a.nc", "2020-01-01", np.ma.masked_equal([1, 2], 2))
    times = jb.Arrays(tmp_path, dates=True).read([0, 1])["time"]
    assert times.astype(str).tolist() == ["2020-01-01T01:00:00.000000", "NaT"]
    write_netcdf(tmp_path / "b.nc", "2021-01-01", [0, 1], unit="months")
    with pytest.raises(jb.DataError, match=r"'time' in .*b\.nc' cannot be read as dates"):
        jb.Arrays(tmp_path)
    assert len(jb.Arrays(tmp_path, fields=["x"])) == 4


def test_digits_alone_are_no_dates():
    with pytest.raises(jb.DataError, match="'091231' cannot be read"):
        jb.Windows({"day": ["091231", "100101"], "x": [1, 2]}, 2, time="day")
