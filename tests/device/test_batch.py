import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, plain


def keys_by_row(batches):
    return {row: tuple(key) for b in batches for row, key in zip(*plain(b)[1:], strict=True)}


def test_is_a_pytree_of_device_arrays_with_a_batch_axis():
    batch = jb.Loader({"x": np.arange(5), "index": np.ones((5, 2))}, 6)[0]
    leaves = jax.tree.leaves(batch)
    assert all(isinstance(leaf, jax.Array) and len(leaf) == 6 for leaf in leaves)
    assert len(leaves) == 3
    halves = jax.tree.map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), batch)
    _, counts = jax.lax.scan(lambda _, half: (None, half.valid.sum()), None, halves)
    assert counts.tolist() == [3, 2]
    draws = jax.vmap(lambda row: jax.random.uniform(row.rngs))(batch)
    np.testing.assert_array_equal(draws, jax.vmap(jax.random.uniform)(batch.rngs))


def test_reads_like_a_dict():
    batch = jb.Loader(Counting(4), 4)[0]
    more = batch.replace(y=jnp.zeros((4, 2)))
    assert (list(batch), list(dict(more)), "y" in more) == (["x"], ["x", "y"], True)
    assert plain(more)[1:] == plain(batch)[1:]
    assert repr(more) == "Batch(x=int32[4], y=float32[4, 2])"
    with pytest.raises(KeyError, match="no field 'y', only 'x'"):
        batch["y"]


def test_rngs_follow_the_example_whatever_the_batch_size_or_order():
    shuffled, in_order = (
        jb.Loader(Counting(60), 4, seed=3),
        jb.Loader(Counting(60), 15, seed=3, order="sequential"),
    )
    for _ in range(2):
        assert keys_by_row(shuffled) == keys_by_row(in_order)


def test_rngs_differ_by_seed_epoch_and_example():
    loaders = [jb.Loader(Counting(1000), 1000, seed=seed) for seed in range(3)]
    batches = [loader[epoch] for loader in loaders for epoch in range(3)]
    assert len({key for batch in batches for key in keys_by_row([batch]).values()}) == 9000
    draws = np.concatenate([jax.vmap(jax.random.normal)(batch.rngs) for batch in batches])
    assert abs(draws.mean()) < 0.04
    assert abs(draws.std() - 1) < 0.04


def test_rngs_do_not_depend_on_jax_settings():
    expected = plain(jb.Loader({"x": np.int32([1, 2])}, 2)[0])
    with jax.enable_x64(), jax.default_prng_impl("rbg"):
        assert plain(jb.Loader({"x": np.int32([1, 2])}, 2)[0]) == expected


@pytest.mark.parametrize("member", ["index", "valid", "rngs"])
def test_a_cast_of_every_leaf_is_found_out(member):
    batch = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), jb.Loader(Counting(9), 4)[0])
    assert [value.dtype for value in batch.values()] == [jnp.bfloat16]
    with pytest.raises(TypeError, match=r"cast to bfloat16.*batch\.replace"):
        getattr(batch, member)
