"""Going on with another mixture. `tests/plan/mixture` holds random edits to a slow loop."""

import copy
import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxbatch as jb
from tests.helpers import DATA, Counting, numbered, plain

A, B, C = ({"x": 1000 * number + np.arange(size)} for number, size in enumerate([60, 60, 30]))
LENGTHS = np.arange(50) * 7 % 11 + 1
SHORT, LONG = numbered(LENGTHS), numbered(LENGTHS[:20] + 9)


def saved(loader, step):
    loader.step = step
    return json.loads(json.dumps(loader.state_dict()))


def loaded(state, source, batch_size=4, rebatch=False, **options):
    loader = jb.Loader(source, batch_size, **options)
    loader.load_state_dict(state, remix=True, rebatch=rebatch)
    return loader


def values(loader, start, stop):
    return [x for batch in loader.stream(start, stop) for x in batch["x"][batch.valid].tolist()]


def content(batch):
    """A batch without its row and source numbers, which go by the mixture."""
    fields, _, keys = plain(batch)
    return {name: field for name, field in fields.items() if name != "source"}, keys


def test_sources_come_go_and_come_back_without_a_repeat():
    first = jb.Loader(jb.mix([A, B], [1, 1]), 4)
    second = loaded(saved(first, 5), jb.mix([C, A], [1, 3]))
    third = loaded(saved(second, 15), jb.mix([B, C, A], [50, 20, 20]))
    seen = values(first, 0, 5) + values(second, 5, 15) + values(third, 15, 38)[:90]
    assert sorted(seen) == [x for source in (A, B, C) for x in source["x"]]
    assert values(third, 0, 15) == seen[:60]
    assert (second.drawn(15), third.drawn(15), third.epoch) == ((10, 40), (10, 10, 40), 2)
    with pytest.raises(ValueError, match="Step 4 needs a source that this mixture lacks"):
        second[4]
    row = sum(second.source.counts[:1]) + seen[0]
    assert second.steps_of(row, 15) == [0]


def test_a_new_shard_of_the_same_size_is_a_new_source(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(81, dtype=np.uint16) + 100 * number)
    shards = [jb.TokenFile(tmp_path / f"{number}.npy", 8) for number in range(3)]
    state = saved(jb.Loader(jb.mix(shards[:2]), 4), 3)
    assert loaded(state, jb.mix(shards[::-1])).drawn(3) == (0, 6, 6)
    assert loaded(state, jb.mix(shards[2:])).drawn(3) == (0,)


@pytest.mark.parametrize("options", [{"buckets": 3}, {"pack": 20}, {"buckets": 1}])
@pytest.mark.parametrize("size", [4, jb.Budget(80, multiple_of=2)])
def test_earlier_steps_replay_in_their_own_shapes(size, options):
    first = jb.Loader(
        jb.mix([SHORT], [1]), size, max_segments=20 if "pack" in options else None, **options
    )
    options = {"max_segments": 20} | options if "pack" in options else options
    second = loaded(saved(first, 7), jb.mix([LONG, SHORT], [1, 1]), size, **options)
    assert "pack" in options or first.widths != second.widths
    assert [*map(content, second.stream(0, 7))] == [*map(content, first.stream(0, 7))]
    shapes = {spec["x"].shape for spec in second.specs}
    assert {batch["x"].shape for batch in second.stream(7, 30)} <= shapes


@pytest.mark.parametrize(
    "options",
    [
        {"buckets": 1},
        {"buckets": 1, "drop_last": True, "seed": 5},
        {"buckets": 2, "order": "sequential"},
        {"buckets": 1, "order": jb.BlockShuffle(4, 3)},
        {"buckets": 1, "order": jb.BlockShuffle()},
        {"buckets": [10], "too_long": "drop"},
        {"pack": 20},
        {"pack": 22, "drop_last": True},
        {"pack": 20, "order": jb.BlockShuffle(4, 8)},
    ],
)
def test_a_plain_loader_goes_on_as_a_mixture(options):
    def examples(loader, start, stop):
        rows = np.concatenate([loader.rows(step).ravel() for step in range(start, stop)])
        locate = getattr(loader.source, "locate", lambda row: (1, row))
        return [own for source, own in map(locate, rows[rows >= 0]) if source == 1]

    first = jb.Loader(SHORT, 4, **options)
    step = len(first) + 2
    mixed = loaded(saved(first, step), jb.mix([LONG, SHORT], [1, 2]), **options)
    resumed = jb.Loader(mixed.source, 4, **options)
    resumed.load_state_dict(saved(mixed, step + 1))
    rest = examples(first, step, 2 * len(first))
    assert examples(resumed, step, step + 40)[: len(rest)] == rest
    assert [*map(content, resumed.stream(0, step))] == [*map(content, first.stream(0, step))]
    for at in 3, step:
        assert resumed.drawn(at) == (0, len(examples(first, 0, at)))


def test_a_plain_loader_with_buckets_needs_an_epochs_end():
    first, mixture = jb.Loader(SHORT, 4, buckets=3), jb.mix([SHORT, LONG], [1, 1])
    with pytest.raises(ValueError, match=r"middle of epoch 0.*jb.mix\(\[source\]\)"):
        loaded(saved(first, 2), mixture, buckets=3)
    mixed = loaded(saved(first, len(first)), mixture, buckets=3)
    assert mixed.drawn(len(first)) == (50, 0)
    assert content(mixed[2]) == content(first[2])


def test_a_version_1_state_goes_on_as_a_mixture():
    recorded = json.loads((DATA / "state_v1.json").read_text())["records"]
    records = jb.Records([{"x": i} for i in range(40)])
    loader = loaded(recorded["state"], jb.mix([records, B], [1, 1]), seed=1)
    rows = [row for _, index, _ in recorded["batches"] for row in index]
    assert [x for x in values(loader, loader.step, loader.step + 6) if x < 1000] == rows


def test_a_rebatched_plain_loader_goes_on_as_a_mixture():
    first = jb.Loader(A, 4)
    second = loaded(saved(first, 3), A, 7, rebatch=True)
    third = loaded(saved(second, 5), jb.mix([A]), 2, rebatch=True)
    assert values(first, 0, 3) + values(third, 3, 22) == values(first, 0, 15)
    with pytest.raises(ValueError, match=r"batch size at step 3.*start=3"):
        third.steps_of(0, 22)
    assert third.steps_of(third.rows(4)[0], 22, start=3) == [4]


def test_rebatch_keeps_a_mixtures_epoch_and_its_earlier_steps():
    first = jb.Loader(jb.mix([A, B, C], [3, 2, 1]), 4)
    other = jb.Loader(first.source, 7)
    other.load_state_dict(saved(first, len(first) + 3), rebatch=True)
    assert other.epoch == 1
    rest = [x for batch in other for x in batch["x"][batch.valid].tolist()]
    assert rest == values(first, len(first) + 3, 2 * len(first))
    assert plain(other[5]) == plain(first[5])


def test_a_packed_source_whose_weight_is_now_0_keeps_its_count():
    first = jb.Loader(jb.mix([SHORT, LONG], [1, 1]), 4, pack=20)
    second = loaded(saved(first, 3), jb.mix([SHORT, LONG], [0, 1]), pack=20)
    assert second.drawn(9)[0] == first.drawn(3)[0] > 0


def test_steps_after_a_source_went_can_be_searched_with_buckets():
    second = loaded(saved(jb.Loader(jb.mix([SHORT, LONG]), 4), 5), jb.mix([SHORT]))
    with pytest.raises(ValueError, match="give steps_of a start"):
        second.steps_of(0, 9)
    assert second.steps_of(second.rows(6)[0], 7, start=6) == [6]
    with pytest.raises(ValueError, match="lacked a source, so it has no cursors"):
        loaded(saved(second, 2), jb.mix([LONG]))


def test_two_maps_of_one_inner_mixture_are_two_sources():
    def shifted(by):
        return jb.map_rows(jb.mix([A, C], [1, 1]), lambda row, rng: {"x": row["x"] + by})

    state = saved(jb.Loader(jb.mix([shifted(0), shifted(5)], [1, 3]), 4), 10)
    assert loaded(state, jb.mix([shifted(5), shifted(7), shifted(0)])).drawn(10) == (30, 0, 10)


def test_a_source_gets_its_window_when_it_first_has_a_weight():
    order = jb.BlockShuffle(5, 4)
    state = saved(jb.Loader(jb.mix([A, B], [1, 0]), 4, order=order), 3)
    second = loaded(state, jb.mix([A, B], [1, 1]), order=order)
    assert len({x // 5 for x in values(second, 3, 8) if x >= 1000}) == 2


def test_remix_changes_nothing_if_nothing_differs():
    first = jb.Loader(jb.mix([SHORT, LONG], {0: [1, 1], 20: [1, 3]}), 4)
    state = saved(first, 9)
    assert saved(loaded(state, first.source), 9) == state
    # Only later weights differ, so the epoch goes on.
    other = loaded(state, jb.mix([SHORT, LONG], {0: [2, 2], 30: [1, 0]}))
    assert [*map(plain, other.stream(0, 20))] == [*map(plain, first.stream(0, 20))]
    assert other.drawn(50)[1] == other.drawn(30)[1]


def test_a_state_from_before_an_edit_keeps_the_edit():
    second = loaded(saved(jb.Loader(jb.mix([A, B], [1, 1]), 4), 9), jb.mix([A, B], [1, 3]))
    third = jb.Loader(second.source, 4)
    third.load_state_dict(saved(second, 2))
    assert values(third, 2, 20) == values(second, 2, 20)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            jb.mix([A, B], [51, 49]),
            {},
            r"weights was \[0.5, 0.5\] and is now \[0.51, 0.49\].*remix",
        ),
        (jb.mix([A, B], {0: [1, 1], 50: [1, 0]}), {}, "weights was .* '50': .*remix=True"),
        (jb.mix([A, B, C], [1, 1, 1]), {}, r"sources \[2\] are new.*remix=True"),
        (jb.mix([B], [1]), {}, r"sources \[0\] are gone.*remix=True"),
        (jb.mix([B, A], [1, 1]), {}, r"sources \[0, 1\] have moved.*remix=True"),
        (jb.mix([A, B], [1, 2]), {"seed": 1}, "seed was 0 and is now 1"),
        (jb.mix([A, B], [1, 2]), {"batch_size": 8}, "rebatch=True"),
        (jb.mix([A, B], [1, 1]), {"order": jb.Balanced("source")}, "no Balanced"),
        (A, {}, "even for one source"),
    ],
)
def test_the_error_says_what_differs(source, options, message):
    state = saved(jb.Loader(jb.mix([A, B], [1, 1]), 4), 9)
    with pytest.raises(ValueError, match=message) as raised:
        jb.Loader(source, **{"batch_size": 4} | options).load_state_dict(state)
    assert "take_turns" not in str(raised.value)


def test_what_cannot_be_remixed():
    def doubled(mixture, factor):
        return jb.map_rows(mixture, lambda row, rng: {"x": row["x"] * factor})

    halved = jb.map_rows(
        jb.mix([SHORT]), lambda row, rng: {"x": row["x"][::2]}, lengths=(LENGTHS + 1) // 2
    )
    aligned, pairs = (jb.Sequences({"a": [[1], [2, 3]], "b": [[1] * n, [2, 3]]}) for n in (1, 2))
    dropping = {"too_long": "drop", "buckets": 1}
    old = json.loads((DATA / "state_v2_mixtures.json").read_text())["whole rounds"]["state"]
    for first, source, options, message in [
        (jb.Loader(C, 4), jb.mix([A, B]), {}, "neither this mixture nor one of its sources"),
        (jb.Loader(A, 4), jb.mix([A, B], [0, 1]), {}, "a weight above 0"),
        (jb.Loader(A, 4), B, {}, "remix=True needs a mixture"),
        (jb.Loader(jb.mix([A, A]), 4), jb.mix([A]), {}, "not known which was removed"),
        (jb.Loader(doubled(jb.mix([A]), 2), 4), doubled(jb.mix([A]), 3), {}, "differs in 'x'"),
        (
            jb.Loader(jb.mix([SHORT]), 4, max_width=8, **dropping),
            jb.mix([SHORT, LONG]),
            dropping,
            "Source 0 has other lengths, blocks or dropped rows",
        ),
        (jb.Loader(SHORT, 4, max_width=8, **dropping), jb.mix([SHORT]), dropping, "dropped rows"),
        (jb.Loader(jb.mix([SHORT]), 4, pack=20), jb.mix([SHORT, LONG]), {"pack": 30}, "widths was"),
        (jb.Loader(SHORT, jb.Budget(96)), jb.mix([SHORT]), {"rebatch": True}, "in a second step"),
        (jb.Loader(SHORT, 4, pack=20), halved, {"pack": 20}, "other lengths"),
        (jb.Loader(jb.mix([aligned]), 4), jb.mix([aligned, pairs]), {}, "aligned with one another"),
        (old, jb.mix([Counting(6), Counting(6)], [1, 2]), {}, "from an earlier release"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(first if isinstance(first, dict) else saved(first, 2), source, **options)
    with pytest.raises(ValueError, match=r"source 1 alone.*remix=True"):
        jb.Loader(jb.mix([A, B]), 4).load_state_dict(saved(jb.Loader(B, 4), 2))


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: run.pop("stages"),
        lambda run: run["stages"].clear(),
        lambda run: run["sources"].pop(),
        lambda run: run["cursors"].pop(),
        lambda run: run["cursors"].__setitem__(0, [2, "ff", 0]),
        lambda run: run["cursors"].__setitem__(0, -1),
        lambda run: run["stages"][0].update(rates=[0, 0]),
        lambda run: run["stages"][0].update(size=0),
        lambda run: run["stages"][0].update(shapes=[[0]]),
        lambda run: run["sources"][0].update(sample=3),
    ],
)
def test_a_damaged_state(damage):
    loader = jb.Loader(jb.mix([A, B], [1, 1]), 4)
    damage((state := saved(loader, 3))["mixture"])
    with pytest.raises(ValueError, match="mixture is damaged"):
        loader.load_state_dict(state)


def test_orbax_restores_a_state_that_has_outgrown_its_template(tmp_path):
    loader = jb.Loader(jb.mix([A, B], [1, 1]), 4)
    for edit in range(1, 60):
        loader = loaded(saved(loader, 2 * edit), jb.mix([A, B], [1, edit]))
    state, fresh = loader.state_dict(), jb.Loader(loader.source, 4)
    assert jax.tree.leaves(state)[0].size > jax.tree.leaves(fresh.state_dict())[0].size
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.StandardSave({"loader": state}))
        manager.wait_until_finished()
        template = ocp.args.StandardRestore({"loader": fresh.state_dict()})
        fresh.load_state_dict(manager.restore(0, args=template)["loader"])
    assert values(fresh, 100, 130) == values(loader, 100, 130)


def test_a_remixed_loader_can_be_copied():
    loader = loaded(saved(jb.Loader(SHORT, 4, buckets=1), 2), jb.mix([SHORT, LONG]))
    other = copy.deepcopy(loader)
    assert [plain(other[step]) for step in (1, 5)] == [plain(loader[step]) for step in (1, 5)]
