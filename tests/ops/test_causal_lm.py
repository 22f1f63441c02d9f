import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbatch as jb

EOS = 3
NAMES = ["input_ids", "labels", "attention_mask", "segment_ids", "position_ids"]
PADDING = (0, -100, False, 0, 0)
RNG = np.random.default_rng(0)
IDS = [RNG.integers(1, 12, length, np.uint16) for length in RNG.integers(1, 14, 21)]
MAY_BE_LABEL = [RNG.random(len(ids)) < 0.7 for ids in IDS]


def slow_inputs(sequences, eos_id=None):
    """A tuple in the order of NAMES for each token of some `(ids, may_be_label)` in one row."""
    tokens, segment = [], 0
    for ids, may_be_label in sequences:
        for at, token in enumerate(ids):
            if at == 0 or ids[at - 1] == eos_id:
                segment, position = segment + 1, 0
            has_label = at + 1 < len(ids) and token != eos_id and may_be_label[at + 1]
            tokens.append((token, ids[at + 1] if has_label else -100, True, segment, position))
            position += 1
    return tokens


def by_token(inputs):
    arrays = [inputs[name].tolist() for name in NAMES]
    return [list(zip(*row, strict=True)) for row in zip(*arrays, strict=True)]


def first_batch(fields, kind=jb.Sequences, **options):
    size = len(fields["input_ids"])
    return jb.Loader(kind(fields), size, order="sequential", **options)[0]


@pytest.mark.parametrize(
    ("options", "marked_by", "eos_id"),
    [
        ({"buckets": 1}, "loss_mask", None),
        ({"buckets": 1, "padding_side": "left"}, "labels", EOS),
        ({"buckets": [6], "too_long": "crop"}, "labels", None),
        ({"pack": 20}, "labels", None),
        ({"pack": 20}, "assistant_masks", None),
        ({"buckets": 1}, "completion_mask", None),
        ({"pack": 10, "too_long": "crop"}, "loss_mask", EOS),
    ],
)
def test_sequences_match_a_loop(options, marked_by, eos_id):
    labels = [np.where(m, i.astype(int), -100) for i, m in zip(IDS, MAY_BE_LABEL, strict=True)]
    marks = labels if marked_by == "labels" else MAY_BE_LABEL
    for batch in jb.Loader(jb.Sequences({"input_ids": IDS, marked_by: marks}), 8, **options):
        inputs = jb.lm_inputs(batch, eos_id=eos_id)
        assert [str(inputs[name].dtype) for name in NAMES] == [
            *["int32"] * 2,
            "bool",
            *["int32"] * 2,
        ]
        rows, width = np.reshape(batch.index.tolist(), (8, -1)), inputs["labels"].shape[1]
        starts = np.reshape(batch["start"].tolist(), (8, -1)) if "start" in batch else 0 * rows
        for slot, found in enumerate(by_token(inputs)):
            kept = [(r, s) for r, s in zip(rows[slot], starts[slot], strict=True) if r >= 0]
            sequences = [(IDS[r][s : s + width], MAY_BE_LABEL[r][s:]) for r, s in kept]
            tokens = slow_inputs(sequences, eos_id)
            padding = [PADDING] * (width - len(tokens))
            assert found == (padding + tokens if "padding_side" in options else tokens + padding)


@pytest.mark.parametrize(("eos_id", "x64"), [(None, False), (EOS, False), (None, True)])
def test_a_token_file_matches_a_loop(tmp_path, eos_id, x64):
    tokens = np.concatenate(IDS)[:100] % 11  # 0 is a real token here
    np.save(tmp_path / "a.npy", tokens)
    with jax.enable_x64(x64):
        batch = jb.Loader(jb.TokenFile(tmp_path / "a.npy", 7), 16, order="sequential")[0]
        inputs = jb.lm_inputs(batch, eos_id=eos_id)
    assert {str(array.dtype) for array in inputs.values()} == {"int32", "bool"}
    for row, found in enumerate(by_token(inputs)):
        expected = slow_inputs([(tokens[7 * row :][:8], [True] * 8)], eos_id)
        assert found == (expected + [PADDING] * 7)[:7]
    if eos_id is None:
        assert np.asarray(inputs["labels"])[inputs["labels"] >= 0].tolist() == tokens[1:].tolist()


def test_a_token_file_takes_a_loss_mask_and_a_replaced_valid(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(7))
    batch = jb.Loader(jb.TokenFile(tmp_path / "a.npy", 3), 2, order="sequential")[0]
    inputs = jb.lm_inputs(batch.replace(loss_mask=batch["tokens"] != 2, valid=[True, False]))
    assert inputs["labels"].tolist() == [[1, -100, 3], [-100] * 3]
    assert inputs["segment_ids"].tolist() == [[1] * 3, [0] * 3]
    with pytest.raises(ValueError, match=r"'loss_mask' must .* each token.* It has shape \(2, 3\)"):
        jb.lm_inputs(batch.replace(loss_mask=np.ones((2, 3))))


@pytest.mark.parametrize("kind", [jb.Sequences, jb.Arrays])
def test_records_that_came_padded_with_the_end_token(kind):
    ids, mask = np.array([[3, 3, 5, 6], [5, 3, 3, 3]]), np.array([[0, 0, 1, 1], [1, 1, 0, 0]])
    batch = first_batch({"input_ids": ids, "attention_mask": mask, "labels": np.arange(2)}, kind)
    inputs = jax.vmap(lambda row: jb.lm_inputs(row, eos_id=EOS, ignore_index=-1))(batch)
    assert inputs["labels"].tolist() == [[-1, -1, 6, -1], [3, -1, -1, -1]]
    assert inputs["position_ids"].tolist() == [[0, 0, 0, 1], [0, 1, 0, 0]]
    assert inputs["segment_ids"].tolist() == mask.tolist()


@pytest.mark.parametrize("name", ["segment_ids", "position_ids"])
def test_records_that_came_packed(name):
    given = {"segment_ids": [[1, 1, 2, 2]], "position_ids": [[0, 1, 0, 1]]}
    inputs = jb.lm_inputs(first_batch({"input_ids": [[5, 6, 7, 8]], name: given[name]}))
    assert inputs["labels"].tolist() == [[6, -100, 8, -100]]
    assert {key: inputs[key].tolist() for key in given} == given


def test_no_label_lies_on_or_follows_what_a_replaced_mask_hides():
    batch = first_batch({"input_ids": [[4, 5, 6, 7, 8]]})
    inputs = jb.lm_inputs(batch.replace(mask=batch["input_ids"] != 6))
    assert inputs["labels"].tolist() == [[5, -100, -100, 8, -100]]
    assert inputs["position_ids"].tolist() == [[0, 1, 0, 2, 3]]


@pytest.mark.parametrize("function", [jb.lm_inputs, jb.mlm_inputs])
def test_other_fields_may_differ_in_length_but_labels_may_not(function):
    ids = [[5, 6, 7], [8, 9]]
    alone = function(first_batch({"input_ids": ids, "labels": ids}, padding_side="left"))
    fields = {"input_ids": ids, "labels": ids, "audio": [[0.5], [0.5] * 3]}
    beside = function(first_batch(fields, padding_side="left"))
    jax.tree.map(np.testing.assert_array_equal, alone, beside)
    for others in ({}, {"audio": fields["audio"]}):
        with pytest.raises(ValueError, match="'labels' must have a value for each token"):
            function(first_batch({"input_ids": ids, "labels": [[6, 7], [9]]} | others))
    with pytest.raises(ValueError, match=r"1 has length . in '\w+', but . in"):
        function(first_batch({"input_ids": ids, "labels": [[5, 6, 7], [9]]}))


def test_a_label_needs_every_loss_mask():
    masks = {"assistant_masks": [[0, 1, 0, 1, 1]], "completion_mask": [[0, 0, 1, 1, 1]]}
    inputs = jb.lm_inputs(first_batch({"input_ids": [[4, 5, 6, 7, 8]], **masks}))
    assert inputs["labels"].tolist() == [[-100, -100, 7, 8, -100]]


CHOSEN, OTHERS = [[5, 6, 7], [8, 9]], [[1], [2, 3, 4]]


def loaded(fields, **options):
    return jb.Loader(jb.Sequences(fields), 3, order="sequential", **options)[0]


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("function", [jb.lm_inputs, jb.mlm_inputs])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("other", ["rejected", "input_ids"])
def test_a_field_given_as_the_ids_keeps_its_own_mask(function, side, other):
    expected = function(loaded({"input_ids": CHOSEN}, padding_side=side))
    batch = loaded({"chosen": CHOSEN, other: OTHERS}, padding_side=side)

    def renamed(batch):
        return batch.replace(input_ids=batch["chosen"])

    assert_same(function(renamed(batch)), expected)
    assert_same(jax.jit(lambda batch: function(renamed(batch)))(batch), expected)
    if other == "input_ids":
        assert_same(function(jax.jit(renamed)(batch)), expected)
        return
    computed = batch.replace(input_ids=batch["chosen"].astype(jnp.uint16))
    for unknown in computed, jax.jit(lambda batch: jax.tree.map(jnp.copy, renamed(batch)))(batch):
        with pytest.raises(ValueError, match=r"not known.*attention_mask=batch\.mask_of"):
            function(unknown)
        assert_same(function(unknown.replace(attention_mask=batch.mask_of("chosen"))), expected)


@pytest.mark.parametrize("others", [[[1], [2, 3]], OTHERS])
def test_the_advice_for_computed_ids_holds_at_any_width_of_the_old_ones(others):
    batch = loaded({"chosen": CHOSEN, "input_ids": others})
    expected = jb.lm_inputs(loaded({"input_ids": CHOSEN}))
    assert_same(jb.lm_inputs(batch.replace(input_ids=batch["chosen"])), expected)
    with pytest.raises(ValueError, match=r"mask_of\(name\) and input_ids_length=batch"):
        jb.lm_inputs(batch.replace(input_ids=batch["chosen"][:, :1]))
    advised = {
        "attention_mask": batch.mask_of("chosen"),
        "input_ids_length": batch["chosen_length"],
    }
    assert_same(jb.lm_inputs(batch.replace(input_ids=batch["chosen"] + 0, **advised)), expected)


def test_replace_gives_one_structure_for_loaded_and_computed_values():
    batch = loaded({"input_ids": CHOSEN, "target": OTHERS})

    def swapped(b):
        return b.replace(input_ids=b["target"], target=b["input_ids"], labels=b["target"])

    def changed(b):
        return b.replace(input_ids=b["input_ids"] + 1, labels=b["target"] + 1)

    assert swapped(batch).keys() - batch.keys() == {"labels"}
    assert swapped(batch).padding == changed(batch).padding == batch.padding
    for swap, origin in (True, "target"), (False, "input_ids"):
        found = jax.lax.cond(swap, swapped, changed, batch)
        assert_same(found.mask_for("input_ids"), batch.mask_of(origin))
    start = batch.replace(prev=jnp.zeros_like(batch["target"]))
    end = jax.lax.fori_loop(
        0, 2, lambda _, b: b.replace(prev=b["target"], target=b["target"] + 1), start
    )
    assert_same(end["prev"], batch["target"] + 1)


def test_a_loss_mask_must_go_with_the_field_that_is_given_as_the_ids():
    batch = loaded({"chosen": CHOSEN, "loss_mask": [[0, 0, 1], [0, 1]], "rejected": OTHERS})
    inputs = jb.lm_inputs(batch.replace(input_ids=batch["chosen"]))
    assert inputs["labels"][:2].tolist() == [[-100, 7, -100], [9, -100, -100]]
    with pytest.raises(ValueError, match="'loss_mask' must have a value for each token"):
        jb.lm_inputs(batch.replace(input_ids=batch["rejected"]))


@pytest.mark.parametrize("function", [jb.lm_inputs, jb.mlm_inputs])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"pack": 6}])
def test_ids_made_after_loading_take_the_batchs_one_mask(function, options):
    batch = loaded({"ids": CHOSEN}, **options)
    expected = function(loaded({"input_ids": CHOSEN}, **options))
    assert_same(function(batch.replace(input_ids=batch["ids"].astype(jnp.uint16))), expected)


def test_the_tail_of_a_block_of_bytes_is_no_label(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes([1, 2, 3, 4, 5, 6]))
    batch = jb.Loader(jb.FileBlocks(tmp_path, block_size=4), 2, order="sequential")[0]
    inputs = jb.lm_inputs(batch.replace(input_ids=batch["block"]))
    assert inputs["labels"].tolist() == [[2, 3, 4, -100], [6, -100, -100, -100]]
    with pytest.raises(ValueError, match="its padding is not known"):
        jb.lm_inputs(batch.replace(input_ids=batch["block"][:, 1:]))


def test_computed_ids_keep_the_mask_of_those_that_they_replace():
    batch = loaded({"input_ids": CHOSEN, "target": OTHERS})
    batch = batch.replace(input_ids=batch["input_ids"] + 1)
    assert jb.lm_inputs(batch)["labels"][:2].tolist() == [[7, 8, -100], [10, -100, -100]]
    assert jb.mlm_inputs(batch)["attention_mask"].sum(1).tolist() == [3, 2, 0]


def test_ids_of_fixed_size_beside_padded_ones_of_their_width():
    def batch_with(name):
        source = jb.Sequences({"chosen": CHOSEN, name: [[1, 2, 3]] * 2}, axis={"chosen": 0})
        return jb.Loader(source, 2, buckets=1, order="sequential")[0]

    batch = batch_with("caption")
    assert jb.lm_inputs(batch.replace(input_ids=batch["caption"]))["attention_mask"].all()
    with pytest.raises(ValueError, match="its padding is not known"):
        jb.lm_inputs(batch.replace(input_ids=batch["caption"] + 1))
    batch = batch_with("input_ids")
    assert jb.lm_inputs(batch)["attention_mask"].all()
    renamed = jax.jit(lambda batch: batch.replace(input_ids=batch["chosen"]))(batch)
    assert_same(jb.lm_inputs(renamed)["attention_mask"], batch.mask)


@pytest.mark.parametrize(
    ("field", "mark", "options"),
    [
        ("chosen", "chosen_loss_mask", {"buckets": [8, 16]}),
        ("chosen", "chosen_labels", {"buckets": [16], "padding_side": "left"}),
        ("chosen_input_ids", "chosen_labels", {"buckets": 1}),
    ],
)
def test_a_named_field_takes_its_own_marks_and_no_others(field, mark, options):
    labels = [np.where(m, i.astype(int), -100) for i, m in zip(IDS, MAY_BE_LABEL, strict=True)]
    fields = {field: IDS, mark: labels if "labels" in mark else MAY_BE_LABEL}
    nothing = [0 * ids for ids in IDS]  # as long as the field's rows, so they would fit
    fields |= dict.fromkeys(["input_ids", "loss_mask", "labels", "attention_mask"], nothing)
    fields |= {"segment_ids": nothing, "rejected": IDS[::-1], "rejected_loss_mask": nothing[::-1]}
    for batch in jb.Loader(jb.Sequences(fields), 7, **options):
        for row, found in zip(batch.index, by_token(jb.lm_inputs(batch, field=field)), strict=True):
            tokens = slow_inputs([(IDS[row], MAY_BE_LABEL[row])])
            padding = [PADDING] * (len(found) - len(tokens))
            assert found == (padding + tokens if "padding_side" in options else tokens + padding)
        rejected = jb.lm_inputs(batch, field="rejected")
        assert (rejected["labels"] == -100).all()
        assert_same(rejected["attention_mask"], batch.mask_of("rejected"))
        if options["buckets"] != 1:  # listed widths hold for every field
            assert batch["rejected"].shape == batch[field].shape


def test_a_named_field_is_packed_and_its_name_alone_chooses_its_mask():
    masks = [[0, 0, 1], [0, 1]]
    expected = jb.lm_inputs(loaded({"input_ids": CHOSEN, "loss_mask": masks}, pack=6))
    batch = loaded({"chosen": CHOSEN, "chosen_loss_mask": masks}, pack=6)
    assert_same(jb.lm_inputs(batch, field="chosen"), expected)
    assert_same(
        jb.lm_inputs(batch.replace(chosen_ids=batch["chosen"]), field="chosen_ids"), expected
    )
    renamed = batch.replace(input_ids=batch["chosen"])
    assert_same(jb.lm_inputs(renamed), jax.jit(jb.lm_inputs)(renamed))


def test_a_named_field_refuses_a_mask_that_is_misaligned_or_has_no_owner():
    with pytest.raises(ValueError, match="'chosen_loss_mask' must have a value for each token"):
        jb.lm_inputs(loaded({"chosen": CHOSEN, "chosen_loss_mask": OTHERS}), field="chosen")
    batch = loaded({"ids": CHOSEN, "loss_mask": CHOSEN})
    with pytest.raises(ValueError, match="name it 'ids_loss_mask'"):
        jb.lm_inputs(batch, field="ids")
    with pytest.raises(TypeError, match=r"whose field 'chosen' .* pass its name as field="):
        jb.lm_inputs(batch, field="chosen")


def test_bad_input():
    batch = first_batch({"input_ids": [[5, 6]]})
    for wrong in (dict(batch.items()), jb.Loader({"input_ids": [1]}, 1)[0]):
        with pytest.raises(TypeError, match="lm_inputs takes a Batch"):
            jb.lm_inputs(wrong)
    with pytest.raises(TypeError, match="eos_id must be an integer"):
        jb.lm_inputs(batch, eos_id="</s>")
    with pytest.raises(TypeError, match="input_ids must hold integers"):
        jb.lm_inputs(batch.replace(input_ids=batch["input_ids"] / 2))
    with pytest.raises(ValueError, match="its padding is not known"):
        jb.lm_inputs(batch.replace(input_ids=batch["input_ids"][:, 1:]))
    with pytest.raises(ValueError, match="one for each sequence"):
        jb.lm_inputs(batch.replace(loss_mask=batch.valid))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(12, 8, rngs=rngs), nnx.Embed(32, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 8, decode=False, rngs=rngs)

    def __call__(self, inputs):
        x = self.tokens(inputs["input_ids"]) + self.positions(inputs["position_ids"])
        x += self.attention(x, mask=jb.attention_mask(inputs["segment_ids"], causal=True))
        return self.tokens.attend(x)


@pytest.mark.slow
def test_a_flax_decoder_has_the_same_loss_packed_and_unpacked():
    rng = np.random.default_rng(0)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Decoder(nnx.Rngs(0))))
    weights = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype("f4"), shapes)

    @jax.jit
    def summed_loss(batch):
        inputs = jb.lm_inputs(batch)
        log_odds = jax.nn.log_softmax(nnx.merge(graph, weights)(inputs))
        return -jnp.sum(log_odds * jax.nn.one_hot(inputs["labels"], 12))

    # There are as many rows as heads, so a mask without an axis for the heads would be misread.
    source = jb.Sequences({"input_ids": IDS})
    layouts = [{"buckets": 1}, {"pack": 32}, {"buckets": 1, "padding_side": "left"}]
    losses = [sum(map(summed_loss, jb.Loader(source, 4, **layout))) for layout in layouts]
    assert losses[0] > 100
    np.testing.assert_allclose(losses[1:], losses[0], rtol=1e-5)
