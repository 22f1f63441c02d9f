import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, plain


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
    assert (list(batch.keys()), list(dict(more)), "y" in more) == (["x"], ["x", "y"], True)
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


def test_unpacking_says_how_to_take_the_fields():
    with pytest.raises(TypeError, match=r"for batch in loader.*batch\['x'\], batch\['y'\]"):
        [x for x, y in jb.Loader({"x": [1], "y": [2]}, 1)]


def test_replacing_valid_reaches_all_that_depends_on_it():
    def keep_long(batch):
        return batch.replace(valid=batch.valid & (batch["length"] > 1))

    loader = jb.Loader(numbered([2, 1, 3]), 4, order="sequential", buckets=1, transform=keep_long)
    batch = loader[0]
    assert "valid" not in batch
    assert (batch.valid.tolist(), batch.index.tolist()) == ([1, 0, 1, 0], [0, -1, 2, -1])
    assert (
        batch.mask.sum(axis=1).tolist() == batch.mask_for("x").sum(axis=1).tolist() == [2, 0, 3, 0]
    )
    assert jb.mean_std(loader, "x", channel_axis=None)[0] == np.mean([1, 2, 2001, 2002, 2003])


def test_replacing_the_mask_the_keys_or_the_index():
    batch = jb.Loader(numbered([2, 3]), 2, order="sequential", buckets=1)[0]
    mask, keys = batch.mask.at[:, 0].set(False), batch.rngs[::-1]
    new = jax.jit(lambda b: b.replace(mask=mask, rngs=keys).replace(index=b.index + 5))(batch)
    assert new.mask.tolist() == new.mask_for("x").tolist() == mask.tolist()
    assert ((new.rngs == keys).all(), new.index.tolist()) == (True, [5, 6])
    with pytest.raises(ValueError, match=r"batch.valid is bool\[2\], so it cannot be replaced"):
        batch.replace(valid=mask)


def test_a_field_with_a_members_name_stays_a_field():
    batch = jb.Loader({"valid": [1, 1]}, 2)[0].replace(valid=jnp.zeros(2), mask=jnp.ones((2, 3)))
    assert (batch["valid"].sum(), batch["mask"].sum(), batch.valid.sum()) == (0, 6, 2)


def test_a_transform_sees_the_step_and_is_traced_once():
    traces = []
    loader = jb.Loader(Counting(8), 4, transform=lambda batch: traces.append(0) or batch.step)
    assert [int(step) for step in loader.stream(3, 8)] == [3, 4, 5, 6, 7]
    assert (loader[2**31 - 1], loader[2**31], len(traces)) == (2**31 - 1, -1, 1)


def test_batches_come_under_a_transfer_guard():
    loader = jb.Loader(numbered([2, 1, 3]), 2, buckets=1)
    with jax.transfer_guard("disallow"):
        batches = [*loader, loader[0], loader.resident()[0]]
        members = [(batch.valid, batch.index, batch.mask, batch.rngs) for batch in batches]
    assert sum(int(mask.sum()) for _, _, mask, _ in members[:2]) == 6
