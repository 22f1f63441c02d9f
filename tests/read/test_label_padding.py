"""A variable-length field `labels` is padded with -100, since 0 is a real class."""

import json

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import DATA, slow_pad

ROWS = [[1, 2, 3], [4], [5, 6], [7, 8, 9]]
FIELDS = {"ids": ROWS, "labels": ROWS}
RECORDS = [{"ids": row, "labels": row} for row in ROWS]


class Own:
    def __init__(self):
        self.time_axes, self.lengths = {"ids": 0, "labels": 0}, [len(row) for row in ROWS]

    def __len__(self):
        return len(ROWS)

    def read(self, rows):
        return {name: [ROWS[row] for row in rows] for name in self.time_axes}


SOURCES = {
    "Table": lambda **fill: jb.Table(FIELDS, **fill),
    "Sequences": lambda **fill: jb.Sequences(FIELDS, **fill),
    "Records": lambda **fill: jb.Records(RECORDS, width=3, **fill),
    "map_rows": lambda **fill: jb.map_rows(
        jb.Sequences({"ids": ROWS}), lambda row, rng: row | {"labels": row["ids"]}, **fill
    ),
    "subset": lambda **fill: jb.subset(jb.Table(FIELDS, **fill), range(4)),
    "mix": lambda **fill: jb.mix(
        [jb.Sequences({"ids": half, "labels": half}, **fill) for half in (ROWS[:2], ROWS[2:])]
    ),
}


def padded(fill):
    return slow_pad([*map(np.array, ROWS), np.zeros(0, int)], 3, fill=fill).tolist()


def whole(source, **options):
    return jb.Loader(source, 5, order="sequential", buckets=1, **options)


@pytest.mark.parametrize("kind", SOURCES)
def test_labels_alone_are_padded_with_minus_100_unless_a_fill_is_given(kind):
    batch = whole(SOURCES[kind]())[0]
    assert (batch["labels"].tolist(), batch["ids"].tolist()) == (padded(-100), padded(0))
    assert whole(SOURCES[kind](fill={"ids": 7}))[0]["labels"].tolist() == padded(-100)
    assert whole(SOURCES[kind](fill={"labels": 0}))[0]["labels"].tolist() == padded(0)


def test_in_every_layout_and_in_a_source_of_ones_own():
    assert whole(Own())[0]["labels"].tolist() == padded(-100)
    assert whole(Own()).resident()[0]["labels"].tolist() == padded(-100)
    for options in {"pack": 7}, {"padding_side": "left"}, {"buckets": [2], "too_long": "crop"}:
        batch = jb.Loader(jb.Table(FIELDS), 2, **options)[0]
        assert (batch["labels"] == np.where(batch.mask, batch["ids"], -100)).all()


@pytest.mark.parametrize(
    ("stored", "held"), [("u1", "i4"), ("u4", "i4"), ("u8", "i4"), ("i1", "i1"), ("f2", "f2")]
)
def test_only_unsigned_labels_change_their_type(stored, held):
    fields = {"labels": [np.array(row, stored) for row in ROWS]}
    labels = whole(jb.Sequences(fields))[0]["labels"]
    assert (labels.dtype, labels.tolist()) == (held, padded(-100))
    labels = whole(jb.Sequences(fields, fill={"labels": 0}))[0]["labels"]
    assert (labels.dtype.kind, labels.tolist()) == (stored[0], padded(0))


def test_flags_are_padded_with_false():
    labels = whole(jb.Sequences({"labels": [[True, True], [True]]}))[0]["labels"]
    assert (labels.dtype, labels.sum()) == (bool, 3)


@pytest.mark.parametrize(("dtype", "large"), [("u4", 2**31 + 1), ("u8", 2**62 + 1)])
def test_a_large_unsigned_label_is_never_changed(dtype, large):
    source = jb.Sequences({"labels": [np.array([large], dtype), np.array([1, 2], dtype)]})
    with pytest.raises(jb.DataError, match=f"'labels' holds {large}.*jax_enable_x64"):
        whole(source)[0]
    with jax.enable_x64():
        assert whole(source)[0]["labels"][0].tolist() == [large, -100]


def test_the_default_agrees_only_with_a_fill_of_minus_100():
    default = jb.Sequences(FIELDS)
    joined = jb.concat([jb.Sequences(FIELDS, fill={"labels": -100}), default])
    assert whole(joined)[1]["labels"][0].tolist() == [4, -100, -100]
    with pytest.raises(jb.DataError, match="fill of 'labels' at -100, but source 1 has 0"):
        jb.concat([default, jb.Sequences(FIELDS, fill={"labels": 0})])


SAVED = {
    "labels": lambda: jb.Sequences(
        {"ids": ROWS, "labels": [np.uint16(row) for row in ROWS]}, fill={"ids": 9}
    ),
    "no fill": lambda: jb.Table({"labels": ROWS}),
    "given": lambda: jb.Table({"labels": ROWS}, fill={"labels": -100}),
    "uniform": lambda: jb.concat([jb.Table({"labels": [[1, 2], [3, 4]]}, fill={"labels": -1})] * 2),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_state_from_when_labels_were_padded_with_0_resumes(name):
    recorded = json.loads((DATA / "state_v2_labels.json").read_text())[name]
    loader = jb.Loader(SAVED[name](), 3, seed=1)
    loader.load_state_dict(recorded["state"])
    batch = next(iter(loader))
    assert batch.index.tolist() == recorded["index"]
    assert batch["labels"].tolist() == [[n or -100 for n in row] for row in recorded["labels"]]


@pytest.mark.parametrize(("then", "now"), [({}, {"labels": 0}), ({"labels": 0}, {})])
def test_a_state_with_another_fill_is_refused(then, now):
    state = whole(jb.Sequences(FIELDS, fill=then)).state_dict()
    with pytest.raises(ValueError, match="fill was"):
        whole(jb.Sequences(FIELDS, fill=now)).load_state_dict(state)
