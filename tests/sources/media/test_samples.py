"""`Audio` of samples that are already decoded, against the same samples in files."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soxr

import jaxbatch as jb
from jaxbatch.errors import DataError, SourceError
from tests.helpers import read_all, rows_of
from tests.sounds import encoded

RATES, FRAMES, LENGTHS = [16_000, 44_100, 8000], [300, 4410, 20_000], [300, 1600, 40_000]
ARRAYS = [np.random.default_rng(n).uniform(-0.9, 0.9, n).astype(np.float32) for n in FRAMES]


def from_files(arrays, subtype):
    files = [encoded(a, rate, subtype=subtype) for a, rate in zip(arrays, RATES, strict=True)]
    return read_all(jb.Audio(jb.Table({"audio": files}), 16_000))["audio"]


def assert_same(source, expected):
    for found, own in zip(read_all(source)["audio"], expected, strict=True):
        np.testing.assert_array_equal(found, own, strict=True)


@pytest.mark.parametrize("form", ["data set", "saved", "parquet", "flattened"])
@pytest.mark.parametrize("paths", [[None] * 3, ["a.wav", None, "c.wav"]])
def test_a_hugging_face_data_set(tmp_path, form, paths):
    datasets = pytest.importorskip("datasets")
    sounds = zip(ARRAYS, RATES, paths, strict=True)
    column = [{"array": a.tolist(), "sampling_rate": rate, "path": p} for a, rate, p in sounds]
    data = datasets.Dataset.from_dict({"audio": column, "ids": [[1], [2, 3], [4]]})
    if form == "saved":
        data.save_to_disk(data := str(tmp_path / "saved"))
    elif form == "parquet":
        data.to_parquet(data := tmp_path / "a.parquet")
    source = jb.Audio(jb.Table(data.flatten() if form == "flattened" else data), 16_000)
    assert source.lengths["audio"].tolist() == LENGTHS
    assert source.header(1).rate == 44_100
    assert {name for name in source[1] if not name.endswith("path")} == {"audio", "ids"}
    assert_same(pickle.loads(pickle.dumps(source)), from_files(ARRAYS, "FLOAT"))


@pytest.mark.parametrize(("name", "field"), [("array", None), ("audio", None), ("wave", "wave")])
@pytest.mark.parametrize("width", [None, 20_000])
def test_top_level_columns(name, field, width):
    table = jb.Table({name: ARRAYS, "sampling_rate": np.float64(RATES)}, width=width)
    source = jb.Audio(table, 16_000, field=field, cache_bytes=0)
    assert source.lengths.tolist() == LENGTHS
    assert list(source[0]) == ["audio"]
    expected = soxr.resample(ARRAYS[1], 44_100, 16_000)
    np.testing.assert_allclose(source[1]["audio"], expected, atol=1e-5)


def test_crops_are_parts_of_the_whole():
    source = jb.Audio(jb.Table({"array": ARRAYS, "sampling_rate": RATES}), 16_000, cache_bytes=0)
    batch = jb.Loader(source, 3, order="sequential", max_width=300, too_long="crop")[0]
    assert set(batch.keys()) == {"audio", "length", "start"}
    for found, start, whole in zip(
        batch["audio"], batch["start"].tolist(), from_files(ARRAYS, "FLOAT"), strict=True
    ):
        np.testing.assert_array_equal(found, whole[start : start + 300])


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_whole_numbers_are_16_bit_samples(dtype):
    arrays = [(array * 2**15).astype(np.int16) for array in ARRAYS]
    table = jb.Table({"array": [a.astype(dtype) for a in arrays], "sampling_rate": RATES})
    assert_same(jb.Audio(table, 16_000), from_files(arrays, "PCM_16"))


def test_equally_long_clips_join_others():
    def clips(frames):
        return jb.Audio(
            jb.Table({"audio": [[0.5] * frames] * 2, "sampling_rate": [8000] * 2}), 4000
        )

    assert jb.concat([clips(10), clips(7)]).lengths.tolist() == [5, 5, 4, 4]


def test_lengths_take_no_read_of_the_samples(tmp_path, monkeypatch):
    columns = {"array": [[0.5] * (n + 1) for n in range(99)], "sampling_rate": [8000] * 99}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    table, read, fetch = jb.Table(tmp_path / "a.parquet"), [], jb.Table.fetch

    def spy(self, request):
        read.extend(request.rows if request.wants("array") else ())
        return fetch(self, request)

    monkeypatch.setattr(jb.Table, "fetch", spy)
    assert jb.Audio(table, 16_000).lengths.tolist() == [*range(2, 200, 2)]
    assert len(read) <= 5


def test_bad_rows():
    rates = [8000, 0, 44.1, 8000.5, float("nan"), None, 8000, 8000, 8000]
    arrays = [[0.5]] * 6 + [[], None, [0.5, float("inf")]]
    source = jb.Audio(jb.Table({"array": arrays, "sampling_rate": rates}), 16_000)
    assert sorted(source.faults) == [1, 2, 3, 4, 5, 6, 7]
    assert "Row 2 has the sampling_rate 44.1, which is not a whole number of Hz" in source.faults[2]
    assert "no value in row 5" in source.faults[5]
    assert "no samples" in source.faults[6]
    with pytest.warns(UserWarning, match="[Rr]ow"):
        assert rows_of(jb.Loader(source, 9, on_error="mask")) == [0]
    with pytest.raises(DataError, match="Row 8 holds NaN or infinite"):
        source[8]
    with pytest.raises(DataError, match=r"Row 0 has the sample 40,000.*16-bit"):
        jb.Audio(jb.Table({"array": [[1, 40_000]], "sampling_rate": [8000]}), 8000)[0]


def test_a_row_that_changes_is_an_error():
    rates = np.array([8000])
    source = jb.Audio({"array": np.zeros((1, 9)), "sampling_rate": rates}, 8000)
    rates[0] = 4000
    with pytest.raises(SourceError, match="at 4000 Hz, but had 9 at 8000"):
        source[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"array": [[[0.5, 0.5]] * 3]}, r"one channel.*float64\(3, 2\)"),
        ({"array": [[[0.5], [0.5]], [[0.5] * 2] * 2]}, "one channel"),
        ({"array": [np.uint8([128])]}, "16-bit samples, but a row has uint8"),
        ({"a": [{"array": [0.5]}], "b": [{"array": [0.5]}]}, "any of 'a/array', 'b/array'"),
        ({"wave": [[0.5]]}, "or samples, name it with field="),
    ],
)
def test_refusals(columns, message):
    rates = [8000] * len(next(iter(columns.values())))
    with pytest.raises(ValueError, match=message):
        jb.Audio(jb.Table(columns | {"sampling_rate": rates}), 8000)


def test_samples_need_their_rate():
    with pytest.raises(ValueError, match=r"'audio/array' holds samples, but .* no 'sampling_rate'"):
        jb.Audio(jb.Table({"audio": [{"array": [0.5]}]}), 8000)
