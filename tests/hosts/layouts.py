"""Runs on four devices, and holds microbatches and split time to the batches of one device."""

import contextlib
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxbatch as jb
from tests.helpers import Counting
from tests.hosts import cluster

RNG = np.random.default_rng(0)
IDS = [RNG.integers(1, 9, length) for length in RNG.integers(1, 14, 21)]
CHATS = jb.Sequences({"input_ids": IDS, "loss_mask": [ids > 2 for ids in IDS]})
WIDTH = 8


def assert_shards(array, expected, mesh, *spec):
    """Checks the sharding, and this process's shards, without any collective."""
    assert array.shape == np.shape(expected)
    wanted = jax.NamedSharding(mesh, jax.P(*spec))
    assert array.sharding.is_equivalent_to(wanted, array.ndim), (array.sharding, wanted)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(expected)[shard.index])


def stacked(tree, count):
    return jax.tree.map(lambda x: np.reshape(x, (count, -1, *x.shape[1:])) if count else x, tree)


def inputs_of(batch):
    return jb.lm_inputs(batch, eos_id=3)


def slow_attention(segments):
    mask = np.zeros((*segments.shape[:-1], 1, WIDTH, WIDTH), bool)
    for *row, _, query, key in np.ndindex(mask.shape):
        own = segments[(*row,)]
        mask[(*row, 0, query, key)] = key == query or (key < query and own[key] == own[query] != 0)
    return mask


@jax.jit
def summed(batch):
    """What a step does with one microbatch."""
    inputs = inputs_of(batch)
    mask = jb.attention_mask(inputs["segment_ids"], causal=True)
    return jb.masked_mean(mask[:, 0].sum(-1) * inputs["labels"], inputs["labels"] >= 0)


def check_tokens(make, mesh, count, time):
    plain, lead = make()[1], [None] * bool(count)
    expected = stacked(jax.device_get(inputs_of(plain)), count)
    fields, index = stacked(jax.device_get((plain.fields, plain.index)), count)
    mask = stacked(np.asarray(plain.mask), count) if plain.padding else None
    sums = [float(summed(plain))]
    if count:
        parts = [slice(at * 8 // count, (at + 1) * 8 // count) for at in range(count)]
        sums = [float(summed(jax.tree.map(lambda x, own=own: x[own], plain))) for own in parts]
    options = {"sharding": jax.NamedSharding(mesh, jax.P("data", time)), "microbatches": count}
    with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        batch = make(**options)[1]
        for name, array in batch.items():
            has_time = name not in ("length", "start", "tokens", "token_count")
            assert_shards(array, fields[name], mesh, *lead, "data", *[time] * has_time)
        assert_shards(batch.index, index, mesh, *lead, "data")
        if mask is not None:
            assert_shards(batch.mask, mask, mesh, *lead, "data", time)
        for inputs in make(**options, transform=inputs_of)[1], jax.jit(inputs_of)(batch):
            for name, array in inputs.items():
                assert_shards(array, expected[name], mesh, *lead, "data", time)
        if plain.padding and not count:
            found = jb.mlm_inputs(batch)["attention_mask"]
            assert_shards(found, mask, mesh, "data", time)
        pairs = jb.attention_mask(inputs["segment_ids"], causal=True)
        assert_shards(
            pairs, slow_attention(expected["segment_ids"]), mesh, *lead, "data", None, time
        )
        found = jax.jit(lambda b: jax.lax.map(summed, b) if count else summed(b)[None])(batch)
        np.testing.assert_allclose(found, sums, rtol=1e-6)
        if jax.process_index() == 0:  # which must not wait for the others
            assert np.asarray(batch.step).tolist() == ([1] * count if count else 1)


def check_other_fields(mesh):
    sharding = jax.NamedSharding(mesh, jax.P("data", "seq"))
    data = {"x": RNG.random((9, 4, 3), np.float32), "odd": np.ones((9, 3), np.int32)}
    clips = jb.Sequences([RNG.random((2, n), np.float32) for n in (3, 5, 1, 4, 2)], axis=1)
    expected = stacked(jax.device_get(jb.Loader(data, 8)[1].fields), 2)
    whole = jb.Loader(clips, 4, buckets=[6])
    features, statistics = np.asarray(whole[0]["features"]), jb.mean_std(whole, channel_axis=1)
    with jax.set_mesh(mesh):
        loader = jb.Loader(data, 8, sharding=sharding, microbatches=2)
        for batch in loader[1], loader.resident()[1]:
            assert_shards(batch["x"], expected["x"], mesh, None, "data", "seq")
            assert_shards(batch["odd"], expected["odd"], mesh, None, "data")
        loader = jb.Loader(clips, 4, buckets=[6], sharding=sharding)
        batch = loader[0]
        assert_shards(batch["features"], features, mesh, "data", None, "seq")
        hidden = batch.replace(valid=~batch.valid)
        assert not jnp.where(hidden.mask_for("features"), batch["features"], 0).any()
        np.testing.assert_allclose(jb.mean_std(loader, channel_axis=1), statistics, rtol=1e-5)
        found = jb.predict(lambda batch: batch["features"][:, 0], loader)
        assert found.count(axis=1).tolist() == [3, 5, 1, 4, 2]


def check_functions(mesh):
    def transform(batch):
        keys, labels = batch.rngs, (batch["y"], batch.valid)
        return {
            "mixed": jb.mixup(keys, batch["x"], *labels, classes=2),
            "cut": jb.cutmix(keys, batch["x"], *labels, classes=2),
            "mels": jb.log_mel(batch["audio"], batch["y"] + 700, rate=16000),
        }

    data = {"x": RNG.random((8, 4, 4, 1), np.float32), "y": np.arange(8) % 2}
    data["audio"] = RNG.random((8, 800), np.float32)
    expected = jax.device_get(jb.Loader(data, 8, transform=transform)[0])
    sharding = jax.NamedSharding(mesh, jax.P("data", "seq"))
    with jax.set_mesh(mesh):
        found = jax.jit(transform)(jb.Loader(data, 8, sharding=sharding)[0])
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), found, expected)

        options = {"buckets": [16], "sharding": sharding}
        pair = jb.Loader(CHATS, 4, transform=lambda b: jnp.vstack([b["input_ids"]] * 2), **options)
        batch = jb.Loader(CHATS, 4, **options)[0]
        assert_shards(pair[0], np.tile(np.asarray(batch["input_ids"]), (2, 1)), mesh, "data", "seq")
        with pytest.raises(ValueError, match="shard_map splits time over 'seq'"):
            jax.shard_map(jb.lm_inputs, out_specs=sharding.spec)(batch)


def check_reads(mesh):
    sharding, last = jax.NamedSharding(mesh, jax.P("data")), jax.process_index() == 1
    options = {"order": jb.BlockShuffle(4, 2, lanes=2), "microbatches": 2}
    loader = jb.Loader(Counting(32), 8, sharding=sharding, **options)
    alone = jb.Loader(Counting(32), 8, **options)
    assert_shards(loader[1]["x"], alone[1]["x"], mesh, None, "data")
    # Each process has a stretch of every row, and one cannot read a row that the other can.
    sharding = jax.NamedSharding(mesh, jax.P("seq", "data"))
    source = jb.map_rows(Counting(8, bad=[] if last else [2]), lambda r, _: {"x": [r["x"]] * 2})
    options = {"order": "sequential", "on_error": "mask", "microbatches": 2}
    with warnings.catch_warnings(action="ignore"):
        batch = jb.Loader(source, 8, sharding=sharding, **options)[0]
    rows = np.array([[0, 1, 0, 3], [4, 5, 6, 7]])
    assert_shards(batch["x"], np.stack([rows, rows], -1), mesh, None, "seq", "data")


def check_refusals(mesh, path):
    def refused(message, source, *spec, batch_size=8, **options):
        with pytest.raises(ValueError, match=message):
            jb.Loader(source, batch_size, sharding=jax.NamedSharding(mesh, jax.P(*spec)), **options)

    refused("the width 13. Pass multiple_of=2", CHATS, "data", "seq", buckets=1)
    refused("15. Make it a multiple of 2", CHATS, "data", "seq", pack=15)
    refused("13. Make it a multiple of 2", CHATS, "data", "seq", buckets=[13])
    refused("TokenFile's length, 7", jb.TokenFile(path, 7), "data", "seq")
    refused("second axis of any field", {"x": np.ones((8, 3))}, "data", "seq")
    refused("describes one microbatch", CHATS, None, "data", microbatches=2)
    refused("8 microbatches on 2 devices .* use 16", CHATS, "data", microbatches=8)


def main(path):
    def packed(**options):
        return jb.Loader(CHATS, 8, pack=WIDTH, too_long="split", **options)

    def padded(**options):
        return jb.Loader(CHATS, 8, buckets=[WIDTH], too_long="keep_end", **options)

    def flat(**options):
        return jb.Loader(jb.TokenFile(path, WIDTH), 8, **options)

    square, names = np.array(jax.devices()).reshape(2, 2), ("data", "seq")
    auto, explicit = AxisType.Auto, AxisType.Explicit
    # With two processes, one mesh has them along the batch axis and the other along time.
    by_rows, by_time = Mesh(square, names, (auto, auto)), Mesh(square.T, names, (explicit,) * 2)
    if jax.process_count() > 1:
        check_tokens(packed, by_rows, 2, "seq")
        check_tokens(flat, by_time, 2, "seq")
        check_other_fields(by_rows)
        check_reads(by_rows)
    else:
        check_tokens(padded, by_time, None, "seq")
        check_tokens(flat, Mesh(square, names, (explicit, auto)), None, "seq")
        check_tokens(packed, by_time, 4, None)
        check_other_fields(by_time)
        check_functions(by_time)
        check_refusals(by_rows, path)
    print("checked")


if __name__ == "__main__":
    cluster.join(*sys.argv[2:])
    main(sys.argv[1])
