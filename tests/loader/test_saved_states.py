"""States that users have saved must keep resuming to the same batches.

Never record `data/state_v*.json` again: a failure here means that the code must be mended.
"""

import json

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import DATA, Counting, Sized, numbered, plain, write_files

ARRAYS = {"x": np.arange(50, dtype=np.float32).reshape(25, 2), "label": np.arange(25) // 11}
LENGTHS = [1 + 7 * row % 11 for row in range(26)]


def blocks(folder):
    files = {f"{i}.{'ab'[i % 2]}": bytes(range(i, 4 * i + 1)) for i in range(8)}
    return jb.FileBlocks(write_files(folder, files), block_size=4)


def sequences(folder):
    for row, length in enumerate(LENGTHS):
        np.save(folder / f"{row}.npy", np.arange(length) + row)
    return jb.NpyFolder(folder, stride=2)


LOADERS = {
    "arrays": lambda folder: jb.Loader(ARRAYS, 4),
    "sequential": lambda folder: jb.Loader(ARRAYS, 4, order="sequential", drop_last=True),
    "weighted": lambda folder: jb.Loader(ARRAYS, 4, order=jb.Balanced("label", [0.1, 0.7, 1])),
    "records": lambda folder: jb.Loader(jb.Records([{"x": i} for i in range(40)]), 4, seed=1),
    "large": lambda folder: jb.Loader(Counting(2**31 - 1), 4, seed=2**40),
    "blocks": lambda folder: jb.Loader(blocks(folder), 4, order=jb.Balanced("file")),
    "split rows": lambda folder: jb.Loader(jb.split(ARRAYS, 0.3, seed=2)[1], 4),
    "split files": lambda folder: jb.Loader(jb.split(blocks(folder), 0.3, stratify="label")[0], 4),
    "buckets": lambda folder: jb.Loader(numbered(LENGTHS), 4, buckets=3),
    "dropped": lambda folder: jb.Loader(numbered(LENGTHS), 4, buckets=3, drop_last=True),
    "balanced buckets": lambda folder: jb.Loader(numbered(LENGTHS), 4, order=jb.Balanced()),
    "cropped": lambda folder: jb.Loader(numbered(LENGTHS), 4, buckets=[4], too_long="crop"),
    "packed": lambda folder: jb.Loader(numbered(LENGTHS), 2, pack=13),
    "mixture": lambda folder: jb.Loader(jb.mix([Counting(7), Counting(10)], [1, 1]), 4),
    "folder": lambda folder: jb.Loader(sequences(folder), 4, buckets=2),
    "shard": lambda folder: jb.Loader(jb.TokenShards(DATA / "shard_v1.h5"), 2),
}


PAIRS = {"a": [range(n) for n in LENGTHS], "b": [range(n) for n in np.roll(LENGTHS, 3)]}
BLOCKS = jb.BlockShuffle(3, 4)
UNEVEN = [numbered(LENGTHS), numbered(LENGTHS[:7])]
NEWER = {
    "rebatched": lambda folder: jb.Loader(ARRAYS, 6),
    "budget": lambda folder: jb.Loader(numbered(LENGTHS), jb.Budget(24, multiple_of=2), buckets=3),
    "pairs": lambda folder: jb.Loader(jb.Sequences(PAIRS), 4, buckets=3),
    "left": lambda folder: jb.Loader(
        numbered(LENGTHS), 4, max_width=6, too_long="drop", padding_side="left"
    ),
    "block shuffle": lambda folder: jb.Loader(ARRAYS, 4, order=BLOCKS),
    "block buckets": lambda folder: jb.Loader(numbered(LENGTHS), 4, order=BLOCKS, buckets=2),
    "block packed": lambda folder: jb.Loader(numbered(LENGTHS), 2, order=BLOCKS, pack=13),
    "by row": lambda folder: jb.Loader(ARRAYS, 4, order=jb.Weighted(np.arange(25))),
    "per class": lambda folder: jb.Loader(ARRAYS, 4, order=jb.Balanced(per_class=2)),
    "turns": lambda folder: jb.Loader(jb.mix(UNEVEN, [1, 1], by="tokens"), 8, pack=13),
    "new weights": lambda folder: jb.Loader(jb.mix(UNEVEN, {0: [1, 1], 10: [1, 3]}), 4, buckets=1),
    "folds": lambda folder: jb.Loader(jb.concat(jb.folds(ARRAYS, 3)[1]), 4),
}


@pytest.mark.parametrize(
    ("version", "name"), [*((1, name) for name in LOADERS), *((2, name) for name in NEWER)]
)
def test_a_recorded_state(tmp_path, version, name):
    recorded = json.loads((DATA / f"state_v{version}.json").read_text())[name]
    first, loader = ((LOADERS | NEWER)[name](tmp_path) for _ in range(2))
    first.load_state_dict(recorded["state"])
    loader.load_state_dict(json.loads(json.dumps(first.state_dict())))  # saved again, as of today
    batches = [plain(batch) for batch in loader.stream(stop=loader.step + 3)]
    assert json.loads(json.dumps(batches)) == recorded["batches"]


def dropped_label(row, rng):
    return {"x": row["x"]}


def mixed(weights, batch_size=4, sources=UNEVEN, **options):
    return jb.Loader(jb.mix(sources, weights), batch_size, **options)


MIXTURES = {
    "no weights": lambda: mixed(None, buckets=2),
    "no weights in blocks": lambda: mixed(None, order=BLOCKS, pack=13),
    "whole rounds": lambda: mixed([1, 3], sources=[Counting(6), Counting(6)]),
    "no share": lambda: mixed([2, 0, 1], sources=[Counting(9), Counting(5), Counting(3)]),
    "one width": lambda: mixed([3, 2], buckets=1),
    "in order": lambda: mixed([1, 2], order="sequential", buckets=3),
    "buckets": lambda: mixed([2, 3], buckets=3, drop_last=True),
    "budget": lambda: mixed([1, 2], jb.Budget(24, multiple_of=2), buckets=3),
    "dropped": lambda: mixed([1, 2], buckets=2, max_width=8, too_long="drop"),
    "pairs": lambda: mixed(
        [1, 2.5], sources=[jb.Sequences(PAIRS)] * 2, buckets=3, max_width=9, too_long="drop"
    ),
    "blocks": lambda: mixed([1, 2], order=jb.BlockShuffle(3), buckets=2),
    "packed blocks": lambda: mixed([3, 2], 2, order=BLOCKS, pack=13),
    "balanced": lambda: mixed([1, 2], order=jb.Balanced(), buckets=2),
    "stages": lambda: mixed({0: [1, 1], 12: [1, 3], 18: [0, 1]}, pack=13),
    "nested": lambda: mixed(
        [1, 1],
        sources=[
            jb.map_rows(jb.mix([Counting(4), Counting(3)], [1, 2]), dropped_label),
            Counting(5),
        ],
    ),
}


def test_a_version_2_mixture_with_a_source_whose_rows_are_all_dropped():
    recorded = json.loads((DATA / "state_v2_mixtures.json").read_text())["all dropped"]
    loader = all_dropped()
    loader.load_state_dict(recorded["state"])
    assert json.loads(json.dumps([*map(plain, loader.stream(stop=20))])) == recorded["batches"]


def all_dropped():
    return mixed([1, 1], sources=[UNEVEN[0], numbered([50])], max_width=20, too_long="drop")


WIDE = [Sized(1 + np.arange(size) ** 2 % most) for size, most in [(9000, 61), (700, 13), (50, 29)]]
RUNS = {
    "one width": {"buckets": 1},
    "in order": {"buckets": 2, "order": "sequential", "drop_last": True},
    "buckets": {"buckets": 3},
    "large buckets": {"buckets": 2, "batch_size": 160},
    "budget": {"buckets": 3, "batch_size": jb.Budget(128, multiple_of=2)},
    "large budget": {"buckets": [4, 64], "batch_size": jb.Budget(640, multiple_of=2)},
    "packed": {"pack": 64, "batch_size": 2},
    "blocks": {"buckets": 2, "order": jb.BlockShuffle(16, 12)},
}


def edited_run(name):
    """The recorded states are of this mixture, after it replaced one of two sources at step 11."""
    weights = {0: [1, 5, 2.3], 14: [2, 3, 1]}
    return mixed(weights, sources=WIDE[::-1], **{"seed": 3} | RUNS[name])


def remixed_steps(loader):
    return [loader.state_dict()["mixture"]["stages"][-1], loader.rows(14).tolist()]


def later_steps(loader):
    steps = [5, 12, 13, 14, 15, 700, 10**12]
    return [[loader.rows(s).tolist(), plain(loader[s])[2][0]] for s in steps]


@pytest.mark.parametrize("name", RUNS)
def test_a_recorded_mixture_of_version_3(name):
    recorded, loader = json.loads((DATA / "state_v3.json").read_text())[name], edited_run(name)
    loader.load_state_dict(recorded["state"])
    assert json.loads(json.dumps(loader.state_dict())) == recorded["state"]
    assert later_steps(loader) == recorded["steps"]
    other = mixed([1, 1], sources=WIDE[:2], **{"seed": 3} | RUNS[name])
    other.load_state_dict(recorded["state"], remix=True)
    assert remixed_steps(other) == recorded["remixed"]


@pytest.mark.parametrize("name", MIXTURES)
def test_a_recorded_mixture_of_version_2(name):
    recorded = json.loads((DATA / "state_v2_mixtures.json").read_text())[name]
    first, loader = MIXTURES[name](), MIXTURES[name]()
    first.load_state_dict(recorded["state"])
    assert json.loads(json.dumps(first.state_dict())) == recorded["state"]
    loader.load_state_dict(first.state_dict())
    batches = [plain(batch) for batch in loader.stream(stop=loader.step + 3)]
    assert json.loads(json.dumps(batches)) == recorded["batches"]
