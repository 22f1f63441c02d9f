import collections
import dataclasses

import numpy as np
import pytest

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
        ({"x": ["a", "b"]}, "'x' holds strings"),
        ({"x": None}, "'x' holds Python objects"),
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
    with pytest.raises(jb.DataError, match=r"holds 0\.5, which does not fit the int32"):
        list(jb.Loader(jb.Records([0, 0.5, *range(30)]), 4))


@pytest.mark.parametrize(
    ("dataset", "fields", "error", "message"),
    [
        (iter([1]), None, TypeError, "needs __len__ and __getitem__"),
        ([{"x": 1, "name": "a"}], None, TypeError, "'name' holds strings.*fields="),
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
    torch = pytest.importorskip("torch", reason="PyTorch comes with the bench extra")
    dataset = torch.utils.data.TensorDataset(torch.eye(6), torch.arange(6))
    batch = jb.Loader(jb.Records(dataset, fields=["x", "y"]), 4)[0]
    assert batch["x"].argmax(axis=1).tolist() == batch["y"].tolist() == batch.index.tolist()
