"""Sources whose lists happen to be equally long join those of other lengths."""

import ast
import pickle
import re

import numpy as np
import pyarrow as pa
import pytest

import jaxbatch as jb
from tests.helpers import slow_pad

THREES, TWOS, UNEVEN = [[1, 2, 3], [4, 5, 6]], [[7, 8]], [[9], [10, 11, 12, 13]]


def table(rows, **options):
    return jb.Table({"ids": rows, "labels": rows, "point": [[0.5, 1.5]] * len(rows)}, **options)


def records(rows, **options):
    return jb.Records([{"ids": r, "labels": r, "point": [0.5, 1.5]} for r in rows], **options)


def sequences(rows):
    fields = {"ids": rows, "labels": rows, "point": [[0.5, 1.5]] * len(rows)}
    return jb.Sequences(fields, axis={"ids": 0, "labels": 0})


def whole(source):
    return jb.Loader(source, len(source), order="sequential", buckets=1)[0]


JOINS = {
    "uniform first": (lambda: [table(THREES), table(UNEVEN)], THREES + UNEVEN),
    "uniform last": (lambda: [table(UNEVEN), table(THREES)], UNEVEN + THREES),
    "both uniform": (lambda: [table(TWOS), table(THREES)], TWOS + THREES),
    "Sequences": (lambda: [table(THREES), sequences(TWOS)], THREES + TWOS),
    "Records": (lambda: [records(THREES), table(UNEVEN)], THREES + UNEVEN),
    "a width": (
        lambda: [table(THREES), records(TWOS, width=2, axis={"ids": 0, "labels": 0})],
        THREES + TWOS,
    ),
    "derived": (
        lambda: [
            jb.concat([table(TWOS), table(TWOS)]),
            jb.map_rows(jb.subset(table(THREES), [1]), lambda row, rng: row),
        ],
        TWOS * 2 + THREES[1:],
    ),
}


@pytest.mark.parametrize("join", [jb.concat, jb.mix])
@pytest.mark.parametrize("name", JOINS)
def test_lists_of_different_lengths_join(join, name):
    sources, rows = JOINS[name]
    batch, width = whole(join(sources())), max(map(len, rows))
    assert batch["ids"].tolist() == slow_pad([*map(np.array, rows)], width).tolist()
    assert batch["labels"].tolist() == slow_pad([*map(np.array, rows)], width, fill=-100).tolist()
    assert batch.mask.sum(axis=1).tolist() == [len(row) for row in rows]
    assert batch["point"].tolist() == [[0.5, 1.5]] * len(rows)


def test_they_can_be_pickled_packed_and_mixed_by_tokens():
    mixture = pickle.loads(pickle.dumps(jb.mix([table(THREES), table(TWOS)], [1, 1], by="tokens")))
    batch = jb.Loader(mixture, 5, pack=5)[0]
    assert sorted(batch["ids"][batch.mask].tolist()) == [1, 2, 3, 4, 5, 6, 7, 7, 7, 8, 8, 8]


def test_each_field_keeps_its_own_lengths_and_other_axes():
    one = jb.Table({"a": UNEVEN, "boxes": [[[1, 2]], [[3, 4]]]})
    batch = whole(jb.concat([one, jb.Table({"a": TWOS, "boxes": [[[5, 6], [7, 8]]]})]))
    assert (batch["a_length"].tolist(), batch["boxes_length"].tolist()) == ([1, 4, 2], [1, 1, 2])
    assert batch["boxes"][1:].tolist() == [[[3, 4], [0, 0]], [[5, 6], [7, 8]]]


def test_lists_that_are_all_empty_join():
    empty = jb.Table(pa.table({"ids": pa.array([[], []], pa.list_(pa.int64()))}))
    assert jb.concat([empty, jb.Table({"ids": TWOS})]).lengths.tolist() == [0, 0, 2]
    assert whole(jb.concat([empty, jb.Table({"ids": TWOS})]))["ids"].tolist()[1:] == [
        [0, 0],
        [7, 8],
    ]


@pytest.mark.parametrize("rows", [TWOS, UNEVEN, [[0.5], [1.5, 2.5]], [[True], [False, True]]])
def test_empty_lists_of_no_type_join_as_advised(rows):
    empty, full = {"x": [[], []], "y": [1, 2]}, jb.Table({"x": rows, "y": [3] * len(rows)})
    with pytest.raises(jb.DataError, match="Source 1 has empty lists of no type in 'x'") as error:
        jb.concat([full, jb.Table(empty)])
    missing = ast.literal_eval(re.search(r"missing=(\{.*\})", str(error.value))[1])
    joined = jb.concat([full, jb.Table(empty, missing=missing)])
    assert [joined[row]["x"].tolist() for row in range(len(joined))] == [*rows, [], []]
    assert whole(joined)["x"].dtype == jb.Loader(full, 1)[0]["x"].dtype


def test_a_uniform_tables_fill_counts_once_it_is_padded():
    filled = table(TWOS, fill={"ids": -1})
    assert whole(jb.concat([table(THREES), filled]))["ids"][2].tolist() == [7, 8, -1]
    with pytest.raises(jb.DataError, match="fill of 'ids' at -1, but source 1 has -2"):
        jb.concat([filled, table(THREES, fill={"ids": -2})])


def test_lists_of_one_length_throughout_keep_their_fixed_size():
    assert set(jb.Loader(jb.concat([table(THREES), table(THREES)]), 4)[0].keys()) == {
        "ids",
        "labels",
        "point",
    }


def tensors(size):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, size), np.int32))
    return jb.Table(pa.table({"x": column}))


@pytest.mark.parametrize(
    "sources",
    [
        lambda: [{"x": THREES}, {"x": TWOS}],
        lambda: [jb.Table({"x": THREES}), {"x": TWOS}],
        lambda: [tensors(3), tensors(2)],
        lambda: [jb.Table({"x": [THREES]}), jb.Table({"x": [TWOS]})],
        lambda: [jb.Table({"x": UNEVEN}), jb.Table({"x": [1]})],
    ],
)
def test_other_differences_of_shape_are_refused(sources):
    with pytest.raises(jb.DataError, match="Source 0 has the fields"):
        jb.concat(sources())
