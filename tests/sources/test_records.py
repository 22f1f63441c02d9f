import collections
import dataclasses
import pathlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxbatch as jb
from tests.helpers import read_all, rows_of

Pair = collections.namedtuple("Pair", ["x", "y"])
Point = dataclasses.make_dataclass("Point", ["x", "y"])
X, Y = [[0, 0], [1, 1]], [0, 1]


@pytest.mark.parametrize(
    ("make", "fields", "expected"),
    [
        (lambda x, y: {"x": x, "y": y}, None, {"x": X, "y": Y}),
        (lambda x, y: {"x": x, "text": "unused"}, ["x"], {"x": X}),
        (lambda x, y: {"a": {"x": x}, "y": y}, None, {"a/x": X, "y": Y}),
        (Pair, None, {"x": X, "y": Y}),
        (Point, None, {"x": X, "y": Y}),
        (lambda x, y: (x, y), None, {"0": X, "1": Y}),
        (lambda x, y: [x, y], ["x", "y"], {"x": X, "y": Y}),
        (lambda x, y: (x, {"id": y}), ["x", "target"], {"x": X, "target/id": Y}),
        (lambda x, y: (x, {"id": y, "s": ""}, ""), {"x": "0", "y": "1/id"}, {"x": X, "y": Y}),
        (Pair, {"label": "y"}, {"label": Y}),
        (lambda x, y: x, None, {"0": X}),
        (lambda x, y: x.tolist(), ["x"], {"x": X}),
    ],
)
def test_forms_of_record(make, fields, expected):
    source = jb.Records([make(np.array(x), y) for x, y in zip(X, Y, strict=True)], fields=fields)
    assert {name: array.tolist() for name, array in read_all(source).items()} == expected


def test_a_data_set_that_refills_one_buffer():
    class Reusing:
        buffer = np.zeros(1, np.int32)

        def __len__(self):
            return 5

        def __getitem__(self, row):
            assert type(row) is int
            self.buffer[0] = row
            return self.buffer

    assert read_all(jb.Records(Reusing()))["0"].ravel().tolist() == [0, 1, 2, 3, 4]


def test_whole_numbers_among_floats_give_one_type():
    loader = jb.Loader(jb.Records([1, 2, 2.5, 4]), 2, order="sequential")
    assert [(b["0"].dtype, b["0"].tolist()) for b in loader] == [
        (np.float32, [1, 2]),
        (np.float32, [2.5, 4]),
    ]


@pytest.mark.parametrize("row", [0, 13])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": [1, 2, 3]}, r"shape \(3,\) in a row, but \(2,\)"),
        ({"x": [1]}, r"shape \(1,\) in a row, but \(2,\)"),
        ({"z": [1, 2]}, "fields 'z', but other rows have 'x'"),
        ({"x": ["a", "b"]}, r"'x' holds \['a', 'b'\] in a row"),
        ({"x": None}, "'x' holds None in a row"),
    ],
)
def test_the_odd_record_is_the_one_blamed(row, odd, message):
    records = [odd if i == row else {"x": [i, i]} for i in range(40)]
    with pytest.raises((jb.DataError, TypeError), match=f"(?s){message}.*row {row},"):
        list(jb.Loader(jb.Records(records), 8))
    with pytest.warns(UserWarning, match=message):
        seen = rows_of(jb.Loader(jb.Records(records), 8, on_error="mask"))
    assert sorted(seen) == [i for i in range(40) if i != row]


def test_a_fraction_is_never_cut_to_a_whole_number():
    values = [0, 0.5, *range(3000)]
    assert (
        jb.predict(lambda batch: batch["0"], jb.Loader(jb.Records(values), 512)).tolist() == values
    )
    lazy = collections.UserList([0, 0.5, 1, 1] * 25 + [1])  # the five rows first tried are whole
    lazy[25] = 0
    assert jb.Loader(jb.Records(lazy), 4, order="sequential")[0]["0"].tolist() == [0, 0.5, 1, 1]
    with pytest.raises(jb.DataError, match=r"holds 0\.5, which does not fit the int32.*float"):
        list(jb.Loader(jb.Records(collections.UserList(values)), 512))


@pytest.mark.parametrize(
    ("dataset", "fields", "error", "message"),
    [
        (iter([1]), None, TypeError, "needs __len__ and __getitem__"),
        ([{"name": "a"}], None, TypeError, "only the host fields 'name'.*jb.map_rows"),
        ([(1, 2)], ["x"], ValueError, "1 names, but record 0 has 2 items"),
        ([{"x": 1}], ["y"], ValueError, "Unknown field 'y'"),
        ({"train": [1]}, None, TypeError, "by number.*'train'"),
        ([], None, jb.DataError, "no rows"),
    ],
)
def test_unusable_data_sets_fail_before_the_first_batch(dataset, fields, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(jb.Records(dataset, fields=fields), 2, on_error="mask")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the packages that Grain imports
def test_a_grain_data_set():
    import grain

    dataset = grain.MapDataset.range(10).map(lambda i: {"x": np.full(2, i), "y": 2 * i})
    batch = jb.Loader(jb.Records(dataset), 4)[0]
    assert batch["x"][:, 0].tolist() == (batch["y"] // 2).tolist() == batch.index.tolist()


def test_a_pytorch_data_set():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.eye(6), torch.arange(6))
    batch = jb.Loader(jb.Records(dataset, fields=["x", "y"]), 4)[0]
    assert batch["x"].argmax(axis=1).tolist() == batch["y"].tolist() == batch.index.tolist()


def test_text_paths_and_none_are_host_fields():
    records = [
        {"x": i, "id": f"r{i}", "raw": b"a\0", "path": pathlib.Path(f"{i}.png"), "note": None}
        for i in range(9)
    ]
    records[3]["note"] = "odd"
    loader = jb.Loader(jb.Records(records), 4)
    batch = loader[2]
    assert list(batch.keys()) == ["x"]
    with pytest.raises(KeyError, match=r"host fields.*source.read\(rows.*loader.rows"):
        batch["id"]
    assert loader.source.read(batch.index[batch.index >= 0])["id"].tolist() == [f"r{batch['x'][0]}"]
    assert loader.source[3] == records[3]


@pytest.mark.parametrize("filled", [[9], [0, 9, 10], [1, 2]])
def test_numbers_among_many_nones_are_not_left_out(filled):
    records = [{"x": i, "y": 0.5 if i in filled else None} for i in range(40)]
    with pytest.raises(jb.DataError, match="'y'"):
        list(jb.Loader(jb.Records(records), 1))
    assert len(rows_of(jb.Loader(jb.Records(records, fields=["x"]), 8))) == 40


def test_rows_with_none_are_the_ones_masked():
    records = [{"y": i if i < 10 else None} for i in range(40)]
    with pytest.warns(UserWarning, match="'y' holds None"):
        batches = list(jb.Loader(jb.Records(records), 8, on_error="mask"))
    assert sorted(y for b in batches for y in b["y"][b.valid].tolist()) == [*range(10)]


def test_fields_that_are_never_filled_together_are_refused():
    records = [{"a": 1, "b": None}, {"a": None, "b": 1}]
    with pytest.raises(jb.DataError, match="'b' holds None in a row, but numbers"):
        jb.Loader(jb.Records(records), 2)


def test_a_record_that_is_none_is_named():
    with pytest.raises(jb.DataError, match="Record 7 is None"):
        list(jb.Loader(jb.Records([None if i == 7 else (i, i) for i in range(20)]), 4))


def test_pandas_goes_by_position():
    series = pd.Series([10, 20, 30], index=[2, 0, 1])
    assert jb.Loader(jb.Records(series), 3, order="sequential")[0]["0"].tolist() == [10, 20, 30]
    with pytest.raises(TypeError, match=r"gives its columns.*jb.Table"):
        jb.Records(pd.DataFrame(np.eye(3)))


def test_white_pixels_of_a_1_bit_picture_count_as_1():
    picture = Image.new("1", (4, 4), 1)
    for source in jb.Records([picture]), {"0": np.stack([picture])}, jb.Sequences({"0": [picture]}):
        assert jb.Loader(source, 1)[0]["0"].sum() == 16


def test_tensors_in_bfloat16_or_with_gradients():
    torch = pytest.importorskip("torch")
    record = torch.full((2,), 1.5, dtype=torch.bfloat16), torch.ones(2, requires_grad=True) * 3
    batch = jb.Loader(jb.Records([record]), 1)[0]
    assert (batch["0"].tolist(), batch["1"].tolist()) == ([[1.5, 1.5]], [[3, 3]])


def test_masked_values_are_refused():
    with pytest.raises(TypeError, match="masked array"):
        jb.Loader(jb.Records([np.ma.array([1, 2], mask=[0, 1])]), 1)


def test_the_advice_for_a_picture_beside_its_boxes_works():
    records = [{"image": np.ones((8, 8)), "boxes": np.ones((n, 4))} for n in (1, 3, 2, 5, 4)]
    for sizes in {"lengths": [1, 3, 2, 5, 4]}, {"width": 8}:
        with pytest.raises(jb.DataError, match=r"'image' has one shape.*axis=\{'boxes': 0\}"):
            jb.Loader(jb.Records(records, **sizes), 5)
        batch = jb.Loader(jb.Records(records, axis={"boxes": 0}, **sizes), 5)[0]
        assert (batch["image"].shape, batch.mask.sum()) == ((5, 8, 8), 15)


class Batched:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return row

    def __getitems__(self, rows):
        self.calls.append(len(rows))
        return rows


def test_a_batched_fetch_is_used_unless_a_subclass_has_its_own_getitem():
    class Doubled(Batched):
        def __getitem__(self, row):
            return 2 * row

    dataset = Batched()
    assert jb.Loader(jb.Records(dataset), 8, order="sequential")[0]["0"].tolist() == [*range(8)]
    assert dataset.calls[-1] == 8
    assert jb.Records(Doubled()).read([1, 2])["0"].tolist() == [2, 4]


def test_classes_come_from_a_class_label_and_through_subsets():
    import datasets

    features = datasets.Features({"kind": datasets.ClassLabel(names=["cat", "dog"])})
    table = datasets.Dataset.from_dict({"kind": [0, 1, 1]}, features)
    assert jb.Records(table, fields={"label": "kind"}).classes == ("cat", "dog")
    assert jb.Records(table).read([2, 0])["kind"].tolist() == [1, 0]
    data = pytest.importorskip("torch").utils.data
    dataset = Batched()
    dataset.classes = ["a", "b"]
    source = jb.Records(data.Subset(data.Subset(dataset, [5, 6, 7]), [2, 0]))
    assert (source.classes, source.read([0, 1])["0"].tolist()) == (["a", "b"], [7, 5])
