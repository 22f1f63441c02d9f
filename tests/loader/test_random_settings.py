"""The guarantees, over seeded random sizes, orders, widths and resume points."""

import json

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.devices import copies_to_devices, sharding_for
from tests.helpers import plain, rows_of


def draw(seed):
    """Returns each row's values, a function that makes a loader over them, and its options."""
    rng = np.random.default_rng(seed)
    kind = ["fixed", "count", "widths", "crop", "pack"][seed % 5]
    count = int(rng.integers(1, 60))
    lengths = np.full(count, 3) if kind == "fixed" else rng.geometric(0.3, count).clip(max=12) - 1
    rows = [rng.integers(1, 60_000, length, np.uint16) for length in lengths]
    orders = ["shuffle", "sequential", jb.BlockShuffle(*rng.integers(1, 6, 2).tolist())]
    orders += [jb.Balanced(), jb.Weighted(rng.random(count))] * (kind != "pack")
    options = {
        "batch_size": int(rng.choice([1, 3, 8, 64])),
        "seed": int(rng.integers(2**63)),
        "order": orders[rng.integers(len(orders))],
    }
    options["drop_last"] = kind != "pack" and count >= options["batch_size"] and rng.random() < 0.3
    options |= {
        "count": {"buckets": int(rng.integers(1, 4)), "multiple_of": int(rng.choice([1, 4]))},
        "widths": {"buckets": [2, 5, 12]},
        "crop": {"buckets": [2, 4], "too_long": "crop"},
        "pack": {"pack": 12},
    }.get(kind, {})
    fields = {"x": rows, "label": rng.integers(3, size=count)}
    source = fields if kind == "fixed" else jb.Sequences(fields)
    return rows, lambda **more: jb.Loader(source, **options, **more), options


@pytest.mark.parametrize("seed", range(40))
def test_the_guarantees_hold(seed):
    rows, make, options = draw(seed)
    loader, rng = make(), np.random.default_rng(seed)
    specs, epochs = loader.specs, [list(loader), list(loader)]
    batches = [*epochs[0], *epochs[1]]
    values = [plain(batch) for batch in batches]

    # 1. A batch is a pure function of its step, so a run resumes from any step.
    at, other, resumed = (
        int(rng.integers(len(batches))),
        make(prefetch=0),
        make(prefetch=5, workers=3),
    )
    assert plain(other[at]) == values[at]
    assert [plain(batch) for batch in other.stream(0, at)] == values[:at]
    resumed.load_state_dict(json.loads(json.dumps(other.state_dict())))
    assert [plain(batch) for batch in resumed.stream(stop=len(batches))] == values[at:]

    # 2. Every shape was known before step 0, and they are within the budget.
    budget = options.get("buckets", 1)
    assert len(specs) <= (budget if isinstance(budget, int) else len(budget))
    known = [jax.tree.map(lambda a: (a.shape, a.dtype), dict(spec)) for spec in specs]
    assert all(jax.tree.map(lambda a: (a.shape, a.dtype), dict(b)) in known for b in batches)

    # 3. The data stays narrow, and the host sends no array but the fields and the row numbers.
    sharded = make(prefetch=0, sharding=sharding_for(options["batch_size"]))
    with copies_to_devices() as copies:
        batch = sharded[at]
    assert plain(batch) == values[at]
    ((_, *sent),) = copies
    names = sorted(batch.keys() & {"x", "label", "length", "start"})
    assert [(a.shape, a.dtype) for a in sent] == [(batch[n].shape, batch[n].dtype) for n in names]
    assert batch["x"].dtype == np.uint16

    # 4. Every example comes once an epoch, unless the options say otherwise.
    kept = len(rows) - options["drop_last"] * (len(rows) % options["batch_size"])
    for epoch in epochs:
        assert len(rows_of(epoch)) == kept
        assert (
            isinstance(options["order"], jb.Balanced | jb.Weighted)
            or len(set(rows_of(epoch))) == kept
        )
        assert "pack" in options or len(epoch) == -(-kept // options["batch_size"])

    # 5. No value was wrong, and none has changed since.
    for batch, (fields, index, _) in zip(batches, values, strict=True):
        starts = fields["start"][1] if "start" in fields else [0] * len(index)
        for x, slot, start in zip(np.asarray(batch["x"]), index, starts, strict=True):
            parts = [rows[row][start : start + len(x)] for row in np.ravel(slot) if row >= 0]
            expected = np.concatenate([*parts, np.zeros(len(x))])[: len(x)]
            np.testing.assert_array_equal(x, expected)
            whole = sum(len(rows[row]) for row in np.ravel(slot) if row >= 0)
            assert "too_long" in options or whole <= len(x)
