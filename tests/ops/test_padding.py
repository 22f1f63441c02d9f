import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb
from tests.helpers import slow_pad

length_mask, pad_ragged, segment_mask = (
    jaxtyped(typechecker=beartype.beartype)(f)
    for f in (jb.length_mask, jb.pad_ragged, jb.segment_mask)
)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_length_mask(shape, x64):
    lengths = np.random.default_rng(0).integers(-1, 7, shape)
    expected = np.reshape([[t < n for t in range(5)] for n in np.ravel(lengths)], (*shape, 5))
    with jax.enable_x64(x64):
        np.testing.assert_array_equal(length_mask(lengths, 5), expected)
        both = jax.jit(jax.vmap(lambda n: length_mask(n, 5)))(np.stack([lengths] * 2))
    np.testing.assert_array_equal(both[1], expected)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("frame", [(), (2, 3)])
def test_pad_ragged_matches_a_loop(frame, x64):
    lengths = np.uint8([[200, 0], [100, 3]])
    values = np.random.default_rng(0).random((310, *frame), np.float32)
    rows = np.split(values, np.cumsum(lengths, dtype=int))[:4]
    expected = slow_pad([row[:120] for row in rows], 120, fill=-1).reshape(2, 2, 120, *frame)
    with jax.enable_x64(x64):
        np.testing.assert_array_equal(pad_ragged(values, lengths, 120, fill=-1.0), expected)
        mapped = jax.jit(jax.vmap(lambda v, n: pad_ragged(v, n, 120, fill=-1.0)))
        np.testing.assert_array_equal(mapped(values[None], lengths[None])[0], expected)


def test_gradients_reach_only_the_values_that_are_kept():
    total = jax.grad(lambda values: pad_ragged(values, jnp.array([3, 1]), 2).sum())
    assert total(jnp.array([1, 2, 3, 4, jnp.nan])).tolist() == [1, 1, 0, 1, 0]


def test_lengths_past_the_values_give_fill_on_the_device():
    assert jb.pad_ragged(jnp.array([1, 2]), jnp.array([1, 2]), 2).tolist() == [[1, 0], [2, 0]]
    assert jb.pad_ragged(np.zeros((0, 1)), [0], 2, fill=5).tolist() == [[[5], [5]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.length_mask([1.5], 3), "must hold integers"),
        (lambda: jb.length_mask([2**32 + 1], 3), "would wrap"),
        (lambda: jb.length_mask([1], -3), "width must be at least 0"),
        (lambda: jb.pad_ragged([1, 2], [1, 2], 3), "at most the 2 values"),
        (lambda: jb.pad_ragged([1, 2], [-1, 2], 3), "the least is -1"),
        (lambda: jb.pad_ragged(1.7e9 + np.arange(9), [9], 9), "Subtract an offset first"),
        (lambda: jb.pad_ragged([2**40], [1], 3), "would wrap"),
        (lambda: jb.pad_ragged(np.uint8([1]), [1], 3, fill=-100), "uint8 cannot hold"),
        (lambda: jb.pad_ragged([1], [1], 3, fill=np.nan), "int32 cannot hold"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("causal", [False, True])
def test_segment_mask_matches_a_loop(causal):
    ids = np.array([[1, 1, 2, 2, 2, 0], [1, 3, 3, 0, 0, 0]])
    expected = [
        [[row[q] == row[k] != 0 and (k <= q or not causal) for k in range(6)] for q in range(6)]
        for row in ids
    ]
    assert segment_mask(ids, causal=causal).tolist() == expected
    assert jax.jit(jax.vmap(lambda row: segment_mask(row, causal=causal)))(ids).tolist() == expected
