"""Runs in each process of a cluster, and writes what that process saw as JSON."""

import contextlib
import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import jaxbatch as jb
from tests.helpers import Counting, numbered
from tests.hosts import cluster, pacing
from tests.hosts.checkpoints import restored_steps

LENGTHS = np.random.default_rng(0).integers(1, 12, 21)
PAIRS = {
    "source": [np.arange(n) + row for row, n in enumerate(LENGTHS)],
    "target": [np.arange(n) - row for row, n in enumerate(LENGTHS[::-1])],
}
PARTS = [numbered(LENGTHS), numbered(LENGTHS[:6])]


def remixed(**options):
    first = jb.Loader(jb.mix(PARTS[:1]), 8, pack=16, **options)
    first.step, loader = 1, jb.Loader(jb.mix(PARTS[::-1], [1, 2]), 4, pack=16, **options)
    loader.load_state_dict(first.state_dict(), remix=True, rebatch=True)
    loader.step = 0
    return loader


def loaders(folder):
    """Each source, as a function from more options to a loader."""
    return {
        "arrays": lambda **o: jb.Loader(jb.Arrays(folder / "train.npz", cache_bytes=0), 256, **o),
        "blocks": lambda **o: jb.Loader(
            jb.FileBlocks(folder / "corpus", block_size=4096), 32, order=jb.Balanced(), **o
        ),
        "records": lambda **o: jb.Loader(jb.Records([(i, i / 2) for i in range(3)]), 8, **o),
        "folder": lambda **o: jb.Loader(
            jb.NpyFolder(folder / "features", axis=1), 8, buckets=2, **o
        ),
        "in turn": lambda **o: jb.Loader(numbered(LENGTHS), 4, buckets=2, order="sequential", **o),
        "few": lambda **o: jb.Loader(numbered([5]), 4, buckets=[3], too_long="crop", **o),
        "packed": lambda **o: jb.Loader(jb.TokenShards(folder / "tokens.h5"), 4, pack=64, **o),
        "mixture": lambda **o: jb.Loader(jb.mix([Counting(9), Counting(2)], [1, 1]), 8, **o),
        "mixture on a budget": lambda **o: jb.Loader(
            jb.mix(PARTS, {0: [1, 1], 3: [1, 4]}), jb.Budget(48, multiple_of=4), buckets=2, **o
        ),
        "remixed": remixed,
        "budget": lambda **o: jb.Loader(
            numbered(LENGTHS), jb.Budget(48, multiple_of=4), buckets=2, **o
        ),
        "block shuffle": lambda **o: jb.Loader(
            numbered(LENGTHS), 4, buckets=2, order=jb.BlockShuffle(3, 3), **o
        ),
        "lanes": lambda **o: jb.Loader(Counting(21), 8, order=jb.BlockShuffle(3, 4, 2), **o),
        "two axes": lambda **o: jb.Loader(jb.Sequences(PAIRS), 8, buckets=2, **o),
    }


def predictions(**options):
    """Each row's sum, or its tokens, from a fixed, a bucketed, a padded and a packed loader."""
    fixed = jb.Loader({"x": np.arange(42).reshape(21, 2)}, 8, **options)
    bucketed = jb.Loader(numbered(LENGTHS), 4, buckets=2, **options)
    padded = jb.Loader(numbered(LENGTHS), 8, buckets=1, **options)
    packed = jb.Loader(numbered(LENGTHS), 4, pack=16, **options)
    sums = jax.jit(lambda batch: batch["x"].sum(axis=1))
    return {
        "fixed": jb.predict(sums, fixed).tolist(),
        "bucketed": jb.predict(sums, bucketed).tolist(),
        "padded": jb.predict(lambda batch: batch["x"], padded).filled(-1).tolist(),
        "packed": jb.predict(lambda batch: batch["x"], packed).filled(0).tolist(),
    }


def shardings():
    devices, auto, explicit = np.array(jax.devices()), AxisType.Auto, AxisType.Explicit
    found = {"data": jax.NamedSharding(Mesh(devices, "data", (auto,)), jax.P("data"))}
    if len(devices) == 4:
        square, names = devices.reshape(2, 2), ("data", "model")
        found |= {
            "interleaved": jax.NamedSharding(
                Mesh(devices[[3, 0, 2, 1]], "data", (explicit,)), jax.P("data", None)
            ),
            "copies within": jax.NamedSharding(Mesh(square, names, (auto,) * 2), jax.P("data")),
            "copies across": jax.NamedSharding(
                Mesh(square.T, names, (explicit,) * 2), jax.P("data")
            ),
            "mixed": jax.NamedSharding(Mesh(square, names, (auto, explicit)), jax.P("data")),
            "both axes": jax.NamedSharding(Mesh(square.T, names, (auto,) * 2), jax.P(names)),
        }
    return found


def pieces(array):
    """The rows that each of this process's devices holds, read without any collective."""
    rows = range(len(array))
    return [[list(rows[s.index[0]]), np.asarray(s.data).tolist()] for s in array.addressable_shards]


@jax.jit
def members(batch):
    extra = {"mask": batch.mask} if "length" in batch and batch.padding else {}
    keys = jax.random.key_data(batch.rngs)
    return {**batch, **extra, "index": batch.index, "valid": batch.valid, "keys": keys}


def seen(batches, sharding):
    found = [members(batch) for batch in batches]
    if sharding is not None:
        wanted = sharding.update(spec=jax.P(sharding.spec[0]))
        for name, array in (item for batch in found for item in batch.items()):
            assert name == "firsts" or array.sharding.is_equivalent_to(wanted, array.ndim), name
    return [{name: pieces(array) for name, array in batch.items()} for batch in found]


class Watched(Counting):
    def read(self, rows):
        self.rows = [*getattr(self, "rows", []), *rows.tolist()]
        return super().read(rows)


def device_functions(batch):
    inputs = jb.mlm_inputs(batch)
    ids, labels = jb.mask_tokens(
        batch.rngs, inputs["input_ids"], batch.mask, mask_id=1, vocab_size=9
    )
    one_key = jb.mask_tokens(jax.random.key(0), ids, batch.mask, mask_id=1, vocab_size=9)[1]
    firsts = jb.pad_ragged(ids[:, 1], batch.valid.astype(int), 2)
    batch = batch.replace(one_key=one_key, firsts=firsts)
    pairs = jb.segment_mask(inputs["segment_ids"], causal=True).sum(axis=-1)
    return batch.replace(**inputs | {"shown": ids, "new": labels, "pairs": pairs})


def refusal(make):
    try:
        make()
    except (OSError, ValueError) as error:
        return str(error)


def observe(folder, output):
    out, last, all_shardings = {}, jax.process_index() == jax.process_count() - 1, shardings()
    for layout, sharding in all_shardings.items():
        explicit = AxisType.Explicit in sharding.mesh.axis_types
        with jax.set_mesh(sharding.mesh) if explicit else contextlib.nullcontext():
            for name, make in loaders(folder).items():
                if layout in ("data", "interleaved") or name in ("in turn", "packed"):
                    loader = make(sharding=sharding)
                    out[f"batches/{name}/{layout}"] = seen([*loader, *loader], sharding)
            if layout in ("data", "copies across", "mixed"):
                loader = loaders(folder)["packed"](sharding=sharding, transform=device_functions)
                out[f"functions/{layout}"] = seen([loader[1]], sharding)
                resident = loaders(folder)["few"](sharding=sharding).resident()
                out[f"batches/few/resident {layout}"] = seen(
                    map(resident.__getitem__, [0, 1]), sharding
                )
                loader = loaders(folder)["folder"](sharding=sharding)
                statistics = jb.mean_std(loader, "features", channel_axis=1)
                out[f"statistics/{layout}"] = np.asarray(statistics).tolist()
            if layout in ("data", "interleaved", "copies across"):
                out[f"predictions/{layout}"] = predictions(sharding=sharding)
        # Only the last process fails to read these rows, whether or not another has a copy.
        source = Counting(16, bad=[1, 5, 6, 14] if last else [])
        loader = jb.Loader(source, 8, order="sequential", sharding=sharding, on_error="mask")
        with warnings.catch_warnings(action="ignore"):
            out[f"masked/{layout}"] = seen(loader, sharding), [e.row for e in loader.errors]

    sharding = all_shardings["data"]
    loader = jb.Loader(source := Watched(50), 8, sharding=sharding)
    source.rows = []
    counts = jax.jit(lambda batch: jax.numpy.zeros(50).at[batch["x"]].add(batch.valid))
    out["counts"] = np.sum([np.asarray(counts(batch)) for batch in loader], axis=0).tolist()
    out["rows read"] = source.rows

    loader = loaders(folder)["in turn"](sharding=sharding)
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    out["resumed"], out["state"] = seen(loader, sharding), loader.state_dict()
    step = jax.jit(lambda batch: batch["x"].sum())
    compiled = {spec["x"].shape: step.lower(spec).compile() for spec in loader.specs}
    out["sums"] = [int(compiled[batch["x"].shape](batch)) for batch in loader]

    batch = loader[3]
    if last:  # neither may wait for the other processes
        out["alone"] = int(batch.step), loader.rows(3).tolist()
    out["step"] = int(jax.jit(lambda x, step: x.size + step - x.size)(batch["x"], batch.step))

    if jax.process_count() > 1:
        out["orbax"] = restored_steps(lambda: jb.Loader(Counting(9), 4, sharding=sharding), output)

    third_axis = sharding.update(spec=jax.P(None, None, "data"))
    out["refusals"] = [
        refusal(lambda: loader.load_state_dict(loader.state_dict() | {"step": int(last)})),
        refusal(lambda: jb.Loader({"x": np.arange(9 + last)}, 4, sharding=sharding)),
        refusal(lambda: jb.Loader(jb.Records([last] * 9), 4, sharding=sharding)),
        refusal(lambda: jb.Loader({"x": np.arange(9)}, 4, seed=int(last), sharding=sharding)),
        refusal(lambda: jb.Loader(Counting(2, bad=[0, 1] * last), 4, sharding=sharding)),
        refusal(lambda: jb.Loader({"x": np.arange(9)}, 10, sharding=sharding)),
        refusal(lambda: jb.Loader({"x": [[1]]}, 4, sharding=third_axis)),
    ]
    return out


if __name__ == "__main__":
    folder, output, *join = sys.argv[1:]
    cluster.join(*join)
    report = pacing.observe(Path(output)) if join else {}  # first, as it tests first collectives
    report |= observe(Path(folder), Path(output))
    Path(output, f"{jax.process_index()}.json").write_text(json.dumps(report))
