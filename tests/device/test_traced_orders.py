"""The device's shuffle against the host's, where stray values have the longest way back."""

import jax
import numpy as np
import pytest

from jaxbatch.device.traced_orders import Strays, _permute
from jaxbatch.permutation import Use, fold, grid, make_key, permute

traced = jax.jit(_permute, static_argnums=4)


def keys_of(words):
    return fold(make_key(7, Use.ORDER), words)


def test_many_shuffles_at_once():
    # In a shuffle of one, every other cell is stray, so some ways back pass through all 15.
    rng = np.random.default_rng(0)
    sizes = np.array([*[1] * 200, *range(2, 300), 2**31 - 1], np.uint32)
    which = rng.permutation(np.repeat(np.arange(len(sizes)), np.minimum(sizes, 300)))
    own, key = sizes[which], keys_of(which % 250)  # some sizes share a key
    positions = rng.integers(own).astype(np.uint32)
    found = traced(positions, own, grid(own), key, Strays.of(sizes, len(which)))
    np.testing.assert_array_equal(found, permute(positions, own, key))


@pytest.mark.parametrize("size", [1, 16, 50, 1025])
def test_one_shuffle_under_many_keys(size):
    sizes, positions = np.array([size], np.uint32), np.arange(size, dtype=np.uint32)
    for word in range(300):
        key = keys_of(np.array([word]))
        found = traced(positions, sizes, grid(sizes), key, Strays.of(sizes, 1))
        np.testing.assert_array_equal(found, permute(positions, size, key))
