import jax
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
    assert jb.predict(lambda b: b["x"], loader).tolist() == [[1, 0], [None, None], [2001, 2002]]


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
