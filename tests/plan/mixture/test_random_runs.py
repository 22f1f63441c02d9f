"""Random runs, held to a slow loop that has a queue for each source."""

import itertools
import json

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.plan.mixture import queues, stages, stretches
from jaxbatch.plan.mixture.queues import seed_of

pytestmark = [pytest.mark.slow, pytest.mark.long]

LAYOUTS = {
    "one width": {"buckets": 1},
    "dropped": {"buckets": 1, "max_width": 9, "too_long": "drop"},
    "drop_last": {"buckets": 1, "drop_last": True},
    "packed": {"pack": 16},
    "packed and dropped": {"pack": 9, "too_long": "drop", "max_segments": 3},
    "buckets": {"buckets": 3},
    "buckets and drop_last": {"buckets": 3, "drop_last": True},
    "budget": {"buckets": 3, "budget": True},
    "budget and dropped": {"buckets": 2, "budget": True, "max_width": 9, "too_long": "drop"},
}
ORDERS = {"shuffle": "shuffle", "sequential": "sequential", "blocks": jb.BlockShuffle(4, 5)}
ORDERS["lanes"] = jb.BlockShuffle(4, 5, lanes=2)
CASES = [
    (seed, layout, order)
    for seed, layout, order in itertools.product(range(2), LAYOUTS, ORDERS)
    if order != "lanes" or not (seed or "budget" in layout or "dropped" in layout)
]


@pytest.fixture(autouse=True)
def _short_stretches(monkeypatch):
    """Small runs then cross many stretches, and `steps_of` searches where it would scan."""
    monkeypatch.setattr(stretches, "_MIN_ROWS", 1)
    monkeypatch.setattr(stretches, "STEPS_PER_BUCKET", 2)
    monkeypatch.setattr(stretches, "_STEPS_PER_SPARE", 2)
    monkeypatch.setattr(queues, "_PART_ROWS", 7)
    monkeypatch.setattr(stages, "_SEARCH_COST", 0)
    monkeypatch.setattr("jaxbatch.plan.timeline._FIRST_PLAN_SLOTS", 24)


def make_source(rng, name):
    lengths = [3, *rng.integers(1, rng.choice([5, 15]), rng.integers(8, 60))]
    return jb.Sequences({"x": [np.full(n, 1000 * name + row) for row, n in enumerate(lengths)]})


def series(source, seed, window, order, layout):
    """Yields a source's rows without end, as plain loaders give them one at a time."""
    options = {n: v for n, v in layout.items() if n not in ("budget", "drop_last", "buckets")}
    if isinstance(order, jb.BlockShuffle):
        order = jb.BlockShuffle(order.block, window, order.lanes) if window else "shuffle"
    options |= {} if "pack" in options else {"buckets": 1}
    loader = jb.Loader(source, 64, seed=seed, order=order, **options)
    for step in itertools.count():
        yield from (row for row in in_turn(loader, step) if row >= 0)


def in_turn(loader, step):
    """Returns a step's rows, with a slot from each lane in turn."""
    rows, lanes = loader.rows(step), getattr(loader._pipeline.ordering.order, "lanes", 1)
    return np.stack(np.split(rows, lanes), axis=1).ravel().tolist()


class Queue:
    def __init__(self, rows):
        self.rows, self.series, self.given = rows, [], []

    def first(self, count):
        self.series += itertools.islice(self.rows, max(count - len(self.series), 0))
        return self.series[:count]

    def check_in_order(self):
        assert self.given == self.first(len(self.given))

    def check_all_but(self, cursor):
        """The given rows are those before a saved cursor, but for the ones that it has pending."""
        end, bits = cursor[:2] if isinstance(cursor, list) else (cursor, "0")
        behind = enumerate(reversed(self.first(end)))
        assert sorted(self.given) == sorted(
            row for at, row in behind if not int(bits, 16) >> at & 1
        )


def located(loader, names, step):
    places = (loader.source.locate(row) for row in in_turn(loader, step) if row >= 0)
    return [(names[source], row) for source, row in places]


def random_edit(rng, step, layout):
    names = rng.permutation(5)[: rng.integers(1, 5)].tolist()
    weights = {}
    for start in [0, step + int(rng.integers(1, 20))][: rng.integers(1, 3)]:
        weights[start] = rng.choice([0, 1, 1, 2, 0.37, 5], len(names))
        weights[start][rng.integers(len(names))] += 1
    size = int(rng.choice([4, 4, 4, 8]))
    return names, weights, jb.Budget(16 * size, multiple_of=4) if "budget" in layout else size


@pytest.mark.parametrize(("seed", "layout", "order"), CASES)
def test_no_row_is_repeated_or_skipped(seed, layout, order):
    rng = np.random.default_rng([seed, list(LAYOUTS).index(layout), list(ORDERS).index(order)])
    layout, order = LAYOUTS[layout], ORDERS[order]
    options = {n: v for n, v in layout.items() if n != "budget"} | {"seed": seed, "order": order}
    sources, queues, joined = [make_source(rng, name) for name in range(5)], {}, []
    is_sorted = layout.get("buckets", 1) > 1 and ("budget" in layout or order != "sequential")

    def make(names, weights, size):
        return jb.Loader(jb.mix([sources[name] for name in names], weights), size, **options)

    state, history, counts = None, [], []
    for _ in range(5):
        names, weights, size = edit = random_edit(rng, len(history), layout)
        loader = make(*edit)
        if state is not None:
            loader.load_state_dict(state, remix=True, rebatch=True)
        joined += [name for name in names if name not in joined]
        windows = [own["window"] for own in loader.state_dict()["mixture"]["sources"]]
        start = len(history)
        for step in range(start, start + int(rng.integers(0, 40))):
            history.append(located(loader, names, step))
            counts.append([len(queues[name].given) if name in queues else 0 for name in range(5)])
            for name, row in history[-1]:
                number = joined.index(name)
                rows = series(sources[name], seed_of(seed, number), windows[number], order, layout)
                queues.setdefault(name, Queue(rows)).given.append(row)
        loader.step = len(history)
        state = json.loads(json.dumps(loader.state_dict()))
        for name, cursor in zip(joined, state["mixture"]["cursors"], strict=False):
            if name in queues and is_sorted:
                queues[name].check_all_but(cursor)
            elif name in queues:
                queues[name].check_in_order()
        if not is_sorted and "pack" not in layout and order != ORDERS["lanes"]:
            check_shares(history[max(start, *weights) :], names, weights[max(weights)])

        resumed = make(*edit)
        resumed.load_state_dict(state)
        later = range(len(history), len(history) + 25, 6)
        assert [located(resumed, names, s) for s in later] == [
            located(loader, names, s) for s in later
        ]

    everything = make(range(5), [1] * 5, size)
    everything.load_state_dict(state, remix=True)
    assert [located(everything, range(5), step) for step in range(len(history))] == history
    assert [list(everything.drawn(step)) for step in range(0, len(history), 7)] == counts[::7]
    for name in joined:
        row = int(rng.integers(len(sources[name])))
        number = sum(everything.source.counts[:name]) + row
        expected = [step for step, rows in enumerate(history) if (name, row) in rows]
        assert everything.steps_of(number, len(history)) == expected
    check_hosts(everything, len(history), int(rng.choice([2, 4])))


def check_shares(steps, names, weights):
    """An epoch's counts are whole numbers, which in sources this small moves a share a little."""
    given = [name for rows in steps for name, _ in rows]
    for name, share in zip(names, weights / weights.sum(), strict=True):
        assert given.count(name) == pytest.approx(share * len(given), abs=2 + 0.01 * len(given))


def check_hosts(loader, stop, hosts):
    """Plans each host's slots of many steps at once, as a loop does."""
    timeline, each = loader._timeline, []
    for host in range(hosts):

        def held(rows, host=host):
            return np.arange(rows).reshape(hosts, -1)[host]

        plans = list(timeline.plans(0, stop, held))
        each.append([p.part(at, at + 1).slots for p in plans for at in range(len(p.shapes))])
    for step, parts in enumerate(zip(*each, strict=True)):
        (whole,) = timeline.plans(step, step + 1, np.arange)
        assert np.array_equal(np.concatenate([own.rows for own in parts]), whole.slots.rows)
        assert np.array_equal(np.concatenate([own.keys for own in parts]), whole.slots.keys)
    assert len(each[0]) == stop
