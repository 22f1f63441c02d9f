import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, slow_pad

LENGTHS = np.arange(37) * 7 % 11
SOURCE = numbered(LENGTHS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True},
        {"order": jb.Weighted(np.arange(37))},
        {"order": jb.BlockShuffle(4, 2)},
        {"transform": lambda batch: {"x": batch["x"]}},
    ],
)
def test_each_row_gets_its_own_result(options):
    loader = jb.Loader(Counting(37), 8, **options)
    list(loader.stream(stop=2))
    result = jb.predict(jax.jit(lambda batch: {"a": (batch["x"] ** 2, None)}), loader)
    assert type(result["a"][0]) is np.ndarray
    assert result["a"][0].tolist() == [row**2 for row in range(37)]
    assert (loader.step, loader.stats.batches) == (2, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 3},
        {"pack": 16},
        {"batch_size": jb.Budget(80)},
        {"padding_side": "left", "buckets": 2},
    ],
)
def test_results_for_sequences_and_for_their_tokens(options):
    loader = jb.Loader(SOURCE, **{"batch_size": 4} | options)
    labels, tokens = jb.predict(lambda batch: (batch["label"], batch["x"]), loader)
    arrays, step = SOURCE.read(range(37))["x"], -1 if "padding_side" in options else 1
    assert labels.tolist() == [row % 3 for row in range(37)]
    expected = slow_pad([array[::step] for array in arrays], 10)
    np.testing.assert_array_equal(tokens.filled(0)[:, ::step], expected)


def padding_of(lengths, width, left=False):
    real = slow_pad([np.ones(n, int) for n in lengths], width)
    return real[:, :: -1 if left else 1] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 1},
        {"buckets": 2},
        {"buckets": 1, "multiple_of": 5, "padding_side": "left"},
        {"buckets": 2, "padding_side": "left", "transform": lambda batch: {"x": batch["x"]}},
        {"buckets": 1, "transform": lambda batch: {"x": batch["x"]}},
        {"batch_size": jb.Budget(80), "buckets": 2},
        {"pack": 16},
    ],
)
def test_all_padding_is_masked_and_nothing_else(options):
    def results(batch):
        ones = np.ones(batch["x"].shape)
        return ones, ones[..., None].repeat(10, axis=-1)  # as many classes as the widest has tokens

    tokens, logits = jb.predict(results, jb.Loader(SOURCE, **{"batch_size": 8} | options))
    padding = padding_of(LENGTHS, 10, "padding_side" in options)
    assert tokens.mean() == logits.mean() == 1
    np.testing.assert_array_equal(tokens.mask, padding)
    np.testing.assert_array_equal(logits.mask, padding[..., None].repeat(10, axis=-1))


@pytest.mark.parametrize("buckets", [1, [4, 10]])
def test_time_may_lie_on_any_axes_and_an_equal_size_is_not_enough(buckets):
    def results(batch):
        rows, width = batch["x"].shape
        return np.ones((rows, 10)), np.ones((rows, 4, width)), np.ones((rows, width, width))

    classes, last, pairs = jb.predict(results, jb.Loader(SOURCE, 8, buckets=buckets))
    padding = padding_of(LENGTHS, 10)
    assert type(classes) is np.ndarray
    np.testing.assert_array_equal(last.mask, padding[:, None].repeat(4, axis=1))
    np.testing.assert_array_equal(pairs.mask, padding[:, None] | padding[:, :, None])


@pytest.mark.parametrize(
    ("buckets", "per_token"),
    [(1, None), ([{"a": 4, "b": 4}, {"a": 10, "b": 10}], None), (3, None), (1, ("a", "b"))],
)
def test_each_field_has_its_own_padding(buckets, per_token):
    lengths = {"a": LENGTHS, "b": LENGTHS // 2 + 5 * (LENGTHS > 8)}
    pairs = jb.Sequences({name: [[1] * n for n in own] for name, own in lengths.items()})
    loader = jb.Loader(pairs, 8, buckets=buckets)
    results = jb.predict(lambda batch: (batch["a"], batch["b"]), loader, per_token=per_token)
    for result, own in zip(results, lengths.values(), strict=True):
        np.testing.assert_array_equal(result.mask, padding_of(own, 10))
    with pytest.raises(ValueError, match="holds True, but this loader takes False, 'a', 'b'"):
        jb.predict(lambda batch: batch["a"], loader, per_token=True)


def test_rows_that_are_cut_or_whose_length_shows_only_on_reading():
    records = jb.Records([[1] * n for n in (2, 9, 0)], width=9)
    loader = jb.Loader(records, 2, max_width=3, too_long="truncate")
    assert jb.predict(lambda batch: batch["0"], loader).count(axis=1).tolist() == [2, 3, 0]


@pytest.fixture
def token_file(tmp_path):
    np.arange(1, 71, dtype=np.uint16).tofile(tmp_path / "a.bin")
    return jb.TokenFile(tmp_path / "a.bin", 32, dtype="uint16")


@pytest.mark.parametrize("per_token", [None, (True, False), ("tokens", False)])
def test_a_token_file_gives_a_result_for_each_label(token_file, per_token):
    loader = jb.Loader(token_file, 2, transform=jb.lm_inputs)
    labels, classes = jb.predict(
        lambda inputs: (inputs["labels"], np.ones((2, 32))), loader, per_token=per_token
    )
    assert labels.compressed().tolist() == list(range(2, 71))
    assert type(classes) is np.ndarray
    tokens, counts = jb.predict(
        lambda b: (b["tokens"], b["token_count"]), jb.Loader(token_file, 2), per_token=per_token
    )
    assert tokens.count(axis=1).tolist() == counts.tolist() == [33, 33, 6]
    assert type(counts) is np.ndarray


def test_a_slice_to_the_models_length_is_not_left_unmasked(token_file):
    loader = jb.Loader(token_file, 2, transform=lambda batch: batch["tokens"][:, :32])
    with pytest.raises(ValueError, match=r"cannot tell.*per_token=True"):
        jb.predict(lambda ids: ids, loader)
    ids = jb.predict(lambda ids: ids, loader, per_token=True)
    assert ids.compressed().tolist() == list(range(1, 70))


def test_the_tail_of_a_block_is_masked_unless_its_width_may_be_chance(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(1, 11)))
    loader = jb.Loader(jb.FileBlocks(tmp_path, block_size=8), 2)
    assert jb.predict(lambda b: b["block"], loader).compressed().tolist() == list(range(1, 11))

    def dense(outputs):
        return lambda batch: np.asarray(batch["block"]) @ np.ones((8, outputs))

    assert jb.predict(dense(7), loader).tolist() == [[36] * 7, [19] * 7]
    with pytest.raises(ValueError, match=r"may be chance.*per_token=False"):
        jb.predict(dense(8), loader)
    assert jb.predict(dense(8), loader, per_token=False).tolist() == [[36] * 8, [19] * 8]
    assert jb.predict(dense(8), loader, per_token=True).count() == 10


def test_a_token_that_the_transform_adds_is_not_hidden():
    def with_end(batch):
        ends = jnp.arange(batch["x"].shape[1])[None] == batch["length"][:, None]
        return batch.replace(x=jnp.where(ends, 9, batch["x"]), mask=batch.mask | ends)

    loader = jb.Loader(jb.Sequences({"x": [[1], [2, 3]]}), 2, buckets=[3], transform=with_end)
    assert jb.predict(lambda batch: batch["x"], loader).tolist() == [[1, 9, None], [2, 3, 9]]


def test_the_function_may_donate_its_batch():
    double = jax.jit(lambda batch: (2 * batch["x"], batch["length"] + 1), donate_argnums=0)
    with warnings.catch_warnings(action="ignore"):  # of the buffers that it cannot use
        tokens, _ = jb.predict(double, jb.Loader(numbered([1, 2]), 2, buckets=1))
    assert tokens.tolist() == [[2, None], [2002, 2004]]


@pytest.mark.parametrize(
    ("buckets", "field", "per_token", "widths"),
    [([4, 10], "x", None, {4, 10}), (1, "label", None, {10}), (1, "x", True, {10})],
)
def test_no_other_width_is_tried_without_need(buckets, field, per_token, widths):
    def result(batch):
        seen.add(batch["x"].shape[1])
        return batch[field]

    seen = set()
    jb.predict(result, jb.Loader(SOURCE, 8, buckets=buckets), per_token=per_token)
    assert seen == widths


def test_a_model_of_one_width_must_say_which_results_are_per_token():
    def results(batch):
        return {"tokens": np.asarray(batch["x"]) + np.ones(10), "classes": batch["x"] @ np.eye(10)}

    loader = jb.Loader(SOURCE, 8, buckets=1)
    with pytest.raises(ValueError, match=r"as wide as the batch, 10, .* width 9.*per_token=True"):
        jb.predict(results, loader)
    found = jb.predict(results, loader, per_token={"tokens": True, "classes": False})
    np.testing.assert_array_equal(found["tokens"].mask, padding_of(LENGTHS, 10))
    assert type(found["classes"]) is np.ndarray


def test_a_model_of_width_2_is_not_tried_at_a_width_that_broadcasts():
    loader = jb.Loader(numbered([1, 2]), 2, buckets=1)
    with pytest.raises(ValueError, match="tried a batch of width 3"):
        jb.predict(lambda batch: np.asarray(batch["x"]) + np.ones(2), loader)


def test_a_result_that_is_shorter_than_the_batch_cannot_be_masked():
    loader = jb.Loader(SOURCE, 8, buckets=[4, 10])
    with pytest.raises(ValueError, match=r"sizes \[(3, 9|9, 3)\] .* widths \[(4, 10|10, 4)\]"):
        jb.predict(lambda batch: batch["x"][:, 1:], loader)
    padded = jb.predict(lambda batch: jnp.pad(batch["x"][:, 1:], [(0, 0), (1, 0)]), loader)
    x, mask = jb.predict(lambda b: (b["x"][:, 1:], b.mask[:, 1:]), loader, per_token=False)
    expected = [value for row in SOURCE.read(range(37))["x"] for value in row[1:]]
    assert padded[:, 1:].compressed().tolist() == x[mask.filled(False)].tolist() == expected


def test_per_token_tells_segments_from_as_many_tokens():
    loader = jb.Loader(numbered([1, 1, 2]), 2, pack=2)
    with pytest.raises(ValueError, match="Pass that if they are equal"):
        jb.predict(lambda batch: batch["x"], loader)
    x, lengths = jb.predict(lambda b: (b["x"], b["length"]), loader, per_token=(True, False))
    assert (x.tolist(), lengths.tolist()) == ([[1, None], [1001, None], [2001, 2002]], [1, 1, 2])


@pytest.mark.parametrize(
    ("per_token", "message"),
    [
        (True, r"shape \(8,\), whose second axis is not the batch's width, 10"),
        ((1, False), "holds 1, but this loader takes False, 'x', True"),
        ((True, None), "one value for all the results, or one for each"),
        ({"x": True}, "one value for all the results, or one for each"),
    ],
)
def test_a_wrong_per_token_is_named(per_token, message):
    loader = jb.Loader(SOURCE, 8, buckets=1)
    with pytest.raises(ValueError, match=message):
        jb.predict(lambda batch: (batch["x"], batch["label"]), loader, per_token=per_token)


@pytest.mark.parametrize("options", [{"buckets": 2}, {"pack": 8}])
def test_the_padding_that_predict_adds_cannot_pass_for_a_result(options):
    source = jb.Sequences({"labels": [[5] * n for n in (1, 2, 3, 6)]}, fill={"labels": -100})
    labels = jb.predict(lambda batch: batch["labels"], jb.Loader(source, 2, **options))
    assert (labels != -100).sum() == 12


def test_rows_that_are_left_out_keep_their_place():
    with pytest.warns(UserWarning, match="Masked row 3"):
        result = jb.predict(lambda b: b["x"], jb.Loader(Counting(6, [3]), 4, on_error="mask"))
    assert result.tolist() == [0, 1, 2, None, 4, 5]
    loader = jb.Loader(numbered([1, 9, 2]), 2, max_width=2, too_long="drop")
    assert jb.predict(lambda b: b["x"], loader).tolist() == [[1, None], [None, None], [2001, 2002]]


def test_a_mixture_gives_each_of_its_rows():
    mixture = jb.mix([Counting(5), Counting(3)], [1, 1])
    expected = mixture.read(range(10))["x"].tolist()
    assert jb.predict(lambda batch: batch["x"], jb.Loader(mixture, 4)).tolist() == expected


def test_bad_calls():
    loader = jb.Loader(SOURCE, 4, pack=16)
    with pytest.raises(TypeError, match=r"takes a function and a jb\.Loader"):
        jb.predict(loader, len)
    with pytest.raises(ValueError, match=r"shape \(\) for a batch of 4 rows"):
        jb.predict(lambda batch: batch["x"].mean(), loader)
    with pytest.raises(ValueError, match="segments or the 16 tokens"):
        jb.predict(lambda batch: batch.valid, loader)
