"""Several length axes, dropped rows and left padding."""

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import numbered, plain, rows_of, slow_pad

RNG = np.random.default_rng(0)
LENGTHS = {"source": RNG.integers(1, 30, 50)}
LENGTHS["target"] = (LENGTHS["source"] * RNG.lognormal(0, 0.3, 50)).astype(int)
PAIRS = {name: [RNG.integers(1, 99, n) for n in own] for name, own in LENGTHS.items()}
RECORDS = [{"source": s, "target": t} for s, t in zip(*PAIRS.values(), strict=True)]
SOURCES = {
    "sequences": lambda: jb.Sequences(PAIRS),
    "records": lambda: jb.Records(RECORDS, lengths=LENGTHS),
    "widths": lambda: jb.Records(RECORDS, width={"source": 30, "target": 60}),
    "table": lambda: jb.Table(pytest.importorskip("pyarrow").table(PAIRS)),
    "mapped": lambda: jb.map_rows(
        {"i": range(50)}, lambda row, _: RECORDS[row["i"]], lengths=LENGTHS
    ),
    "joined": lambda: jb.concat(
        [jb.subset(jb.Sequences(PAIRS), rows) for rows in ([0], range(1, 50))]
    ),
}


@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, 8) for name in SOURCES), ("sequences", jb.Budget(400, multiple_of=2))],
)
def test_each_field_is_padded_to_its_own_width(name, size):
    loader = jb.Loader(SOURCES[name](), size, buckets=3)
    batches = list(loader)
    assert sorted(rows_of(batches)) == list(range(50))
    assert len(loader.widths) <= 3
    for batch in batches:
        assert {field: batch[field].shape[1] for field in PAIRS} in loader.widths
        assert size == 8 or batch["source"].size + batch["target"].size <= 400
        for field, arrays in PAIRS.items():
            expected = slow_pad([arrays[row] for row in rows_of([batch])], batch[field].shape[1])
            np.testing.assert_array_equal(batch[field][: len(expected)], expected)
            np.testing.assert_array_equal(batch.mask_of(field), batch[field] > 0)
            np.testing.assert_array_equal(batch[f"{field}_length"], batch.mask_for(field).sum(1))
    assert loader.stats.used == sum(own.sum() for own in LENGTHS.values())


def test_the_mask_names_the_first_row_whose_lengths_differ():
    for odd in 1, 2:  # the second loader must not get the first one's message
        labels = [[1] * (2 + (row == odd)) for row in range(4)]
        batch = jb.Loader(jb.Sequences({"frames": [[5, 5]] * 4, "labels": labels}), 4)[0]
        with pytest.raises(
            ValueError, match=f"Row {odd} has length 2 in 'frames', but 3 in 'labels'"
        ):
            jax.jit(lambda batch: batch.mask)(batch)


def test_a_second_loader_takes_the_firsts_shapes_and_compiles_nothing_new():
    train, validation = jb.split(jb.Sequences(PAIRS), 0.3)
    first, traces = jb.Loader(train, 4, buckets=3), []
    second = jb.Loader(validation, 4, buckets=first.widths, too_long="truncate")
    step = jax.jit(lambda batch: traces.append(0) or batch.mask_of("target").sum())
    for spec in first.specs:
        step.lower(spec).compile()
    assert sum(map(step, second)) > 0
    assert (second.widths, len(traces)) == (first.widths, 3)


def test_the_axis_that_matters_most_decides_the_shapes():
    rng = np.random.default_rng(0)
    lengths = {"audio": rng.integers(100, 1000, 2000), "text": rng.integers(1, 20, 2000)}
    source = jb.Sequences({name: [np.zeros(n, bool) for n in own] for name, own in lengths.items()})
    widths = jb.Loader(source, 8).widths
    cells = [
        min(w["audio"] + w["text"] for w in widths if w["audio"] >= audio and w["text"] >= text)
        for audio, text in zip(*lengths.values(), strict=True)
    ]
    alone = np.array(jb.Loader(numbered(lengths["audio"]), 8).widths)
    assert sum(cells) <= (alone[alone.searchsorted(lengths["audio"])] + 19).sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": 99}, "cannot be packed or cropped"),
        ({"too_long": "crop"}, "cannot be packed or cropped"),
        ({"max_width": {"sorce": 9}}, "Unknown variable-length field 'sorce'"),
        (
            {"buckets": [{"source": 9, "target": 99}, {"source": 99, "target": 9}]},
            "at least as wide",
        ),
        ({"max_width": {"target": 9}}, "exceeds the width 9"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(jb.Sequences(PAIRS), 4, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_width": 15},
        {"pack": 15},
        {"buckets": [4, 15], "order": "sequential"},
        {"max_width": 15, "order": jb.BlockShuffle(4, 2)},
    ],
)
def test_dropped_rows_leave_no_gaps_and_are_counted(options):
    lengths = LENGTHS["source"]
    loader = jb.Loader(numbered(lengths), 4, too_long="drop", **options)
    for epoch in 1, 2:
        batches = list(loader)
        assert sorted(rows_of(batches)) == np.flatnonzero(lengths <= 15).tolist()
        assert all(batch.valid.all() for batch in batches[:-1])
        assert (loader.stats.dropped, loader.stats.truncated) == (epoch * (lengths > 15).sum(), 0)
    assert f"{2 * (lengths > 15).sum()} rows dropped" in str(loader.stats)


def test_a_balanced_order_draws_only_the_rows_that_are_kept():
    loader = jb.Loader(
        numbered([9, 1, 1, 2, 9, 1, 9, 9, 1]),
        6,
        order=jb.Balanced(weights=[3, 2, 0]),
        max_width=5,
        too_long="drop",
    )
    assert sorted(rows_of(loader)) == [1, 1, 3, 3, 3]


def test_without_lengths_a_row_that_is_too_long_becomes_invalid():
    source = jb.Records([[7] * n for n in (2, 9, 3, 9, 9, 9)], width=4)
    loader = jb.Loader(source, 4, order="sequential", too_long="drop")
    first, second = loader
    assert (first.index.tolist(), first["length"].tolist()) == ([0, -1, 2, -1], [2, 0, 3, 0])
    assert (first["0"].sum(), second.valid.sum(), loader.stats.dropped) == (35, 0, 4)


def test_left_padding():
    source = jb.Sequences({"x": [[1, 2], [3], [4, 5, 6, 7]]}, fill={"x": 9})
    options = {"order": "sequential", "buckets": [3], "too_long": "truncate"}
    batch = jb.Loader(source, 4, padding_side="left", **options)[0]
    assert batch["x"].tolist() == [[9, 1, 2], [9, 9, 3], [4, 5, 6], [9, 9, 9]]
    assert batch.mask.tolist() == (batch["x"] != 9).tolist()
    assert plain(batch)[1:] == plain(jb.Loader(source, 4, **options)[0])[1:]
