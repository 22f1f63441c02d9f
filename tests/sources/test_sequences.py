import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import numbered, plain, rows_of, slow_pad

RNG = np.random.default_rng(0)
LENGTHS = [5, 1, 0, 9, 4, 4, 7]
COLUMNS = {
    "pose": [RNG.random((2, n, 3)) for n in LENGTHS],
    "frames": [RNG.integers(9, size=n).tolist() for n in LENGTHS],
    "label": list(range(7)),
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
OPTIONS = {"axis": 1, "fill": {"frames": -100}}


class Own:
    time_axes, lengths, fill = {"pose": -2, "frames": 0}, LENGTHS, {"frames": -100}

    def __len__(self):
        return 7

    def read(self, rows):
        return {name: [column[row] for row in rows] for name, column in COLUMNS.items()}


@pytest.mark.parametrize(
    "source",
    [
        jb.Sequences(COLUMNS, **OPTIONS),
        jb.Records(RECORDS, lengths=LENGTHS, **OPTIONS),
        jb.Records(RECORDS, width=9, **OPTIONS),
        Own(),
    ],
)
def test_aligned_fields_are_padded_and_others_kept(source):
    batch = jb.Loader(source, 8, order="sequential")[0]
    poses = slow_pad([*COLUMNS["pose"], np.zeros((2, 0, 3))], 9, axis=1)
    np.testing.assert_array_equal(batch["pose"], poses.astype(np.float32))
    np.testing.assert_array_equal(batch["frames"], slow_pad([*COLUMNS["frames"], []], 9, fill=-100))
    assert batch["frames"].dtype == np.int32
    assert batch["label"].tolist() == [*range(7), 0]
    assert batch["length"].tolist() == [*LENGTHS, 0]


def test_large_rows_are_padded_too():
    arrays = [RNG.random((40, n, 9), np.float32) for n in (30, 2, 17)]
    batch = jb.Loader(jb.Sequences(arrays, axis=1, fill={"features": -1}), 3, order="sequential")[0]
    np.testing.assert_array_equal(batch["features"], slow_pad(arrays, 30, axis=1, fill=-1))


def test_fields_that_the_axes_leave_out_have_a_fixed_shape():
    source = jb.Sequences({"x": [[1], [2, 3]], "hot": np.eye(2)}, axis={"x": 0})
    assert jb.Loader(source, 2, order="sequential")[0]["hot"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("make", [jb.Sequences, lambda rows, **o: jb.Records(rows, width=2, **o)])
def test_an_empty_list_is_an_empty_sequence(make):
    loader = jb.Loader(make([[], [[1, 2], [3, 4]], []], axis=1), 1, order="sequential", buckets=[2])
    fields = [next(a for name, a in batch.items() if name != "length") for batch in loader]
    assert [field.tolist() for field in fields[:2]] == [[[[0, 0], [0, 0]]], [[[1, 2], [3, 4]]]]
    assert fields[0].dtype == np.int32


def test_parts_keep_lengths_and_fills():
    train, held = jb.split(numbered(range(1, 31), fill={"x": -1}), 0.2, stratify="label")
    rows = held.source_rows(np.arange(len(held)))
    assert (len(train), held.lengths.tolist()) == (24, (rows + 1).tolist())
    batch = jb.Loader(held, 6, order="sequential")[0]
    expected = [np.arange(1, row + 2) + 1000 * row for row in rows]
    np.testing.assert_array_equal(batch["x"], slow_pad(expected, rows.max() + 1, fill=-1))


def test_a_state_notices_other_sequences():
    state = jb.Loader(jb.Sequences([[1, 2], [3]]), 1).state_dict()
    jb.Loader(jb.Sequences([[1, 2], [3]]), 1).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        jb.Loader(jb.Sequences([[1, 2], [4]]), 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jb.Sequences([]), "no sequences"),
        (lambda: jb.Sequences("features/"), "use jb.NpyFolder"),
        (lambda: jb.Sequences([1, 2]), "has a time axis"),
        (lambda: jb.Sequences([["a"]]), "holds strings"),
        (lambda: jb.Sequences({"x": [[1]], "y": [1, 2]}), "same number of rows"),
        (lambda: jb.Sequences(COLUMNS), r"shape \(2, 1, 3\) in row 1, but \(T, 5, 3\)"),
        (lambda: jb.Sequences(COLUMNS, axis=3), "have no axis 3"),
        (lambda: jb.Sequences([[1]], fill={"x": 1}), "Unknown variable-length field in fill 'x'"),
        (lambda: jb.Sequences([[1]], fill=-1), "fill must be a dict"),
        (lambda: jb.Sequences([np.uint8([1])], fill={"features": -1}), "uint8 cannot hold"),
        (lambda: jb.Sequences([[2**40]]), "would wrap"),
        (lambda: jb.Sequences({"x": [[1]], "length": [2]}), "2 according to its field 'length'"),
        (lambda: jb.Records([[1]], lengths=[1, 2]), "one integer for each of the 1 rows"),
        (lambda: jb.Records([[1]], lengths=[-1]), "Each of lengths"),
        (lambda: jb.Records([[1]], lengths=[2]), "2 according to the source's lengths"),
        (lambda: jb.Records([[1]], lengths=[1], width=1), "not both"),
        (lambda: jb.Records([[1]], axis=1), "Give lengths or width"),
        (lambda: jb.Records([[1, 2]], width=1), "has length 2, which exceeds the width 1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Loader(make(), 2)[0]


def test_a_fault_in_every_length_is_not_masked():
    source = jb.Records([[1] * n for n in range(2, 40)], lengths=range(1, 39))
    with pytest.raises(jb.DataError, match="according to the source's lengths"):
        jb.Loader(source, 4, on_error="mask")


def test_a_state_notices_another_fill():
    def loader(fill):
        return jb.Loader(jb.Sequences([np.ones(2, jnp.bfloat16)], fill={"features": fill}), 2)

    lowest = loader(jnp.finfo(jnp.bfloat16).min)
    assert lowest[0]["features"].min() == jnp.finfo(jnp.bfloat16).min
    loader(np.nan).load_state_dict(loader(np.nan).state_dict())
    with pytest.raises(ValueError, match="fill was"):
        loader(0).load_state_dict(lowest.state_dict())


def test_a_width_alone_allows_no_buckets():
    for options in ({"buckets": [4, 9]}, {"pack": 9}):
        with pytest.raises(ValueError, match="has only a width"):
            jb.Loader(jb.Records(RECORDS, width=9, axis=1), 2, **options)


def test_a_bad_record_is_masked_alone():
    records = [[row] * (1 + row % 3) for row in range(20)]
    lengths = list(map(len, records))
    clean = jb.Loader(jb.Records(list(records), lengths=lengths), 4)
    records[3], records[6], records[7] = [1] * 9, [2**40], [[1], [2]]
    loader = jb.Loader(jb.Records(records, lengths=lengths), 4, on_error="mask")
    with pytest.warns(UserWarning, match="Masked row"):
        batches = list(loader)
    assert rows_of(batches) == [row for row in rows_of(clean) if row not in (3, 6, 7)]
    for step, batch in enumerate(batches):
        assert plain(batch) == plain(loader[step])
        np.testing.assert_array_equal(batch["0"], np.where(batch.mask, clean[step]["0"], 0))


def test_names_and_words_are_host_fields():
    source = jb.Sequences({"ids": [[4, 5], []], "name": ["a", "b"], "words": [["to", "be"], []]})
    assert set(jb.Loader(source, 2)[0].keys()) == {"ids", "length"}
    assert (source[0]["name"], source[0]["words"]) == ("a", ["to", "be"])
