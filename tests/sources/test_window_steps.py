"""`Windows` with offsets for each field, and with padding."""

import io

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import read_all

SIZES = (7, 1, 12, 4)
OFFSETS = [
    {"x": [0], "y": range(3)},
    {"x": [-2, -1, 0], "y": [3]},
    {"y": [2, -1, 2]},
    {"x": [2, 3], "y": np.array([2, 3])},
    {"x": range(-2, -6, -2)},
]


def episodes():
    rng = np.random.default_rng(0)
    return [{"x": rng.random((n, 2)), "y": rng.integers(99, size=n)} for n in SIZES]


def slow_rows(series, offsets, stride, pad):
    rows = []
    for number, one in enumerate(series):
        size = len(one["x"])
        every = [offset for own in offsets.values() for offset in own]
        whole = [at for at in range(size) if all(0 <= at + offset < size for offset in every)]
        for at in (range(size) if pad else whole)[::stride]:
            rows.append({"series": number, "start": at})
            for name, own in offsets.items():
                rows[-1][name] = [one[name][min(max(at + n, 0), size - 1)].tolist() for n in own]
                if pad:
                    rows[-1][f"{name}_valid"] = [0 <= at + n < size for n in own]
    return rows


def rows_in(source):
    fields = read_all(source)
    return [{name: a[row].tolist() for name, a in fields.items()} for row in range(len(source))]


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("offsets", [*OFFSETS, 5])
def test_matches_a_loop(offsets, stride, pad):
    series = episodes()
    named = {"x": range(5), "y": range(5)} if offsets == 5 else offsets
    expected = slow_rows(series, named, stride, pad)
    table = {name: np.concatenate([one[name] for one in series]) for name in "xy"}
    table["series"] = np.repeat(range(len(SIZES)), SIZES)
    mixed = np.argsort(np.concatenate([np.arange(size) for size in SIZES]), kind="stable")
    table = {name: values[mixed] for name, values in table.items()}
    sources = [jb.Arrays(one) for one in series]
    for given, by in (
        (series, None),
        (sources, None),
        (table, "series"),
        (jb.Arrays(table), "series"),
    ):
        assert rows_in(jb.Windows(given, offsets, stride=stride, pad=pad, by=by)) == expected


def test_only_the_named_steps_of_pictures_are_decoded():
    pytest.importorskip("PIL.Image").new("RGB", (4, 4), (2, 0, 0)).save(file := io.BytesIO(), "png")
    encoded = [file.getvalue() if step == 2 else b"no picture" for step in range(8)]
    table = {"image": encoded, "episode": np.arange(8) // 4, "action": np.arange(8.0)}
    pictures = jb.Images(jb.Table(table), 4)
    source = jb.Windows(pictures, {"image": [0], "action": range(4)}, by="episode", pad=True)
    row = source[2]
    assert row["image"][:, 0, 0, 0].tolist() == [2]
    assert row["action"].tolist() == [2, 3, 3, 3]
    assert row["action_valid"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("offsets", [{"x": [-3, 0], "y": [4]}, {"x": [5, 7]}, {"y": [-6]}])
def test_splits_share_no_step(offsets, pad):
    source = jb.Windows({"x": np.arange(80), "y": np.arange(80)}, offsets, pad=pad)
    for parts in jb.split(source, 0.2), *jb.folds(source, 3):
        steps = [{*np.concatenate([read_all(p)[n] for n in offsets], None)} for p in parts]
        assert all(steps)
        assert not steps[0] & steps[1]


def test_the_fingerprint_tells_offsets_and_padding_apart():
    def fingerprint(length, pad=False):
        return jb.Windows(episodes(), length, pad=pad).fingerprint()

    found = [fingerprint(length, pad) for length in (*OFFSETS, 3) for pad in (False, True)]
    assert len(set(found)) == len(found)
    assert fingerprint({"y": [0, 1, 2], "x": (0,)}) == found[0]


def test_a_bad_step_is_blamed_on_a_row_that_reads_it(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,2\n" * 6 + ",2\n" + "1,2\n" * 3)
    source = jb.Windows(tmp_path / "a.csv", {"x": [-1, 2]})
    assert [*source.faults] == [3]
    with pytest.raises(jb.DataError):
        source.read([3])


def test_fields_that_are_not_named_need_not_agree():
    series = [{"x": np.arange(3), "start": np.zeros((3, width))} for width in (1, 2)]
    assert jb.Windows(series, {"x": [1]})[0].keys() == {"x", "series", "start"}


@pytest.mark.parametrize(
    ("length", "pad", "message"),
    [
        ({"x": 3}, False, r"just 3.*Write \[3\] or range\(3\)"),
        ({"x": []}, False, "'x' has no offsets"),
        ({"x": [0.5]}, False, "An offset of 'x' must be an integer"),
        ({"x": {0, 1}}, False, "must be a list or a range"),
        ({}, False, "length must name one or more"),
        ({"z": [0]}, False, "Unknown field 'z'. Use one of 'x'"),
        ({"x": [-2, 3]}, False, "span 6, but the longest series has 5 steps"),
        (2, True, "has a field 'x_valid'"),
        (2, "yes", "pad must be True or False"),
    ],
)
def test_bad_arguments(length, pad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Windows({"x": np.arange(5), "x_valid": np.arange(5)}, length, pad=pad)


def test_files_must_number_their_categories_alike(tmp_path):
    (tmp_path / "a.csv").write_text("sky,heat\nrain,1\nsun,2\n")
    (tmp_path / "b.csv").write_text("sky,heat\nsun,3\nsun,4\n")
    with pytest.raises(jb.DataError, match="'rain' in series 0, but 'sun' in series 1"):
        jb.Loader(jb.Windows(tmp_path, 2, categories=["sky"]), 2)
    windows = jb.Windows(tmp_path, 2, categories=jb.Table(tmp_path, categories=["sky"]).categories)
    assert windows.read([0, 1])["sky"].tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize("count", [1, 5])
def test_windows_of_the_same_steps_at_several_lead_times_are_split_as_one(count):
    def at(lead):
        return jb.Windows([{"x": x} for x in np.split(np.arange(200), count)], {"x": [0, lead]})

    whole, other = jb.concat([at(1), at(4)]), jb.Windows({"x": np.arange(200, 260)}, {"x": [0, 2]})
    training, validation = ({*read_all(part)["x"].flat} for part in jb.split(whole, 0.2))
    assert not training & validation
    assert len(training) > 150
    assert len(validation) > 35
    for parts in jb.folds(jb.concat([at(1), other, at(4)]), 3):
        assert not {*read_all(parts[0])["x"].flat} & {*read_all(parts[1])["x"].flat}
