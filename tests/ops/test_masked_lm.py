import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import random_instances, write_shard

INSTANCES = random_instances(60)
OPTIONS = {"mask_id": 70_000, "vocab_size": 500}


def slow_inputs(instance, start, count):
    """One `(id, attended, type, label)` for each token that is kept."""
    labels = dict(
        zip(instance["masked_lm_positions"], instance["masked_lm_label_ids"], strict=True)
    )
    return [
        (token, True, int(at >= instance["segment_a_length"]), labels.get(at, -1))
        for at, token in enumerate(instance["token_ids"])
    ][start : start + count]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 2},
        {"buckets": [9], "too_long": "truncate"},
        {"buckets": [9], "too_long": "crop"},
        {"buckets": [9], "too_long": "crop", "padding_side": "left"},
        {"pack": 40},
        {"pack": 20, "too_long": "crop"},
    ],
)
def test_mlm_inputs_match_a_loop(tmp_path, options, x64):
    source = jb.TokenShards(write_shard(tmp_path / "a.h5", INSTANCES))
    names = ["input_ids", "attention_mask", "token_type_ids", "labels"]
    with jax.enable_x64(x64):
        batches = [(b, jb.mlm_inputs(b, ignore_index=-1)) for b in jb.Loader(source, 16, **options)]
    for batch, inputs in batches:
        left = "padding_side" in options
        placed = ["segment_ids", "position_ids"] * (left or "pack" in options)
        assert set(inputs) == {*names, *placed}
        assert {str(array.dtype) for array in inputs.values()} == {"int32", "bool"}
        rows, width = np.reshape(batch.index.tolist(), (16, -1)), inputs["labels"].shape[1]
        starts = np.reshape(batch["start"].tolist(), (16, -1)) if "start" in batch else 0 * rows
        for slot in range(16):
            kept = [(r, s) for r, s in zip(rows[slot], starts[slot], strict=True) if r >= 0]
            expected = [token for r, s in kept for token in slow_inputs(INSTANCES[r], s, width)]
            found = zip(*(np.asarray(inputs[name])[slot].tolist() for name in names), strict=True)
            padding = [(0, False, 0, -1)] * (width - len(expected))
            assert list(found) == (padding + expected if left else expected + padding)
            if left:
                positions = [0] * len(padding) + list(range(len(expected)))
                assert inputs["position_ids"].tolist()[slot] == positions


@pytest.mark.parametrize("member", ["valid", "mask"])
def test_what_a_replaced_member_hides_is_padding(tmp_path, member):
    batch = jb.Loader(jb.TokenShards(write_shard(tmp_path / "a.h5", INSTANCES)), 2, pack=64)[0]
    hidden = np.array(getattr(batch, member))
    hidden[0] = False
    before, after = jb.mlm_inputs(batch), jb.mlm_inputs(batch.replace(**{member: hidden}))
    for name in before.keys() - {"input_ids"}:
        padding = [-100 if name == "labels" else 0] * 64
        assert before[name].tolist()[0] != padding
        assert after[name].tolist() == [padding, before[name].tolist()[1]]


def test_mlm_inputs_take_any_source_of_input_ids():
    columns = {
        "input_ids": [[5, 6], [7]],
        "labels": [[-100, 9], [8]],
        "token_type_ids": [[0, 1], [1]],
    }
    batch = jb.Loader(jb.Sequences(columns), 2, order="sequential")[0]
    inputs = jax.vmap(jb.mlm_inputs)(batch)
    assert inputs["labels"].tolist() == [[-100, 9], [8, -100]]
    assert inputs["token_type_ids"].tolist() == [[0, 1], [1, 0]]
    padded = jb.Sequences({"input_ids": [[5, 0]], "attention_mask": [[1, 0]], "labels": [1]})
    inputs = jb.mlm_inputs(jb.Loader(padded, 1, pack=2, max_segments=2)[0])
    assert inputs["attention_mask"].tolist() == [[True, False]]
    assert inputs["labels"].tolist() == [[-100, -100]]
    with pytest.raises(TypeError, match="with the field 'input_ids'"):
        jb.mlm_inputs(jb.Loader({"x": [1]}, 1)[0])


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("keys", ["one", "legacy", "rows"])
def test_mask_tokens_keeps_its_shares(keys, x64):
    rng = np.random.default_rng(0)
    ids, maskable = (
        rng.integers(1000, 2000, (4, 100, 500), np.uint16),
        rng.random((4, 100, 500)) < 0.8,
    )
    key = jax.random.PRNGKey(0) if keys == "legacy" else jax.random.key(0)
    with jax.enable_x64(x64):
        key = jax.random.split(key, (4, 100)) if keys == "rows" else key
        shown, labels = map(np.asarray, jb.mask_tokens(key, ids, maskable, **OPTIONS))
    targets = labels != -100
    assert shown.dtype == labels.dtype == np.int32
    assert not targets[~maskable].any()
    assert (labels == ids)[targets].all()
    assert (shown == ids)[~targets].all()
    assert targets[maskable].mean() == pytest.approx(0.15, abs=0.005)
    shares = [kind[targets].mean() for kind in (shown == 70_000, shown < 500, shown == ids)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert len(np.unique(shown[shown < 500])) > 480


def test_a_row_with_anything_maskable_has_a_target():
    maskable = np.arange(4) < np.arange(400)[:, None] % 4
    call = jax.jit(
        lambda key, rate: jb.mask_tokens(key, 9 * maskable, maskable, rate=rate, **OPTIONS)
    )
    targets = np.asarray(call(jax.random.key(0), 0.0)[1]) == 9
    np.testing.assert_array_equal(targets.sum(axis=1), maskable.any(axis=1))
    assert targets[3::4, :3].sum(axis=0).min() > 20


def test_masks_depend_on_the_example_and_the_epoch_alone():
    source = jb.Sequences({"input_ids": [instance["token_ids"] for instance in INSTANCES]})

    def masked(batch):
        return batch.index, jb.mask_tokens(batch.rngs, batch["input_ids"], batch.mask, **OPTIONS)[1]

    def targets(loader):
        pairs = (zip(*jax.device_get(batch), strict=True) for batch in loader)
        return {r: np.flatnonzero(t >= 0).tolist() for pair in pairs for r, t in pair if r >= 0}

    loader = jb.Loader(source, 8, buckets=2, transform=masked)
    first = targets(loader)
    assert first == targets(jb.Loader(source, 5, buckets=[64], transform=masked))
    assert first != targets(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, "key must come from"),
        ({"key": np.zeros((3, 2), np.uint32)}, "one key, or one a row"),
        ({"maskable": [True, False]}, "one shape"),
        ({"ids": [[1.5, 2]]}, "must hold integers"),
        ({"rate": 15}, "share from 0 to 1"),
        ({"vocab_size": 0}, "vocab_size must be"),
    ],
)
def test_bad_input(change, message):
    given = {"key": jax.random.key(0), "ids": [[1, 2]], "maskable": [[True, True]]}
    with pytest.raises((TypeError, ValueError), match=message):
        jb.mask_tokens(**given | OPTIONS | change)
