"""`too_long="split"` and `"keep_end"`, against slices of the rows themselves."""

import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.columns.column import Column, ListColumn
from jaxbatch.offsets import Offsets, expand
from jaxbatch.sources.core.base import BaseSource
from tests.helpers import Sized, numbered, plain

LENGTHS = [0, 8, 9, 16, 41, 1, *np.random.default_rng(0).integers(1, 30, 24).tolist()]
OTHERS = [3, 20, 7, 8, 33, 2]
WIDTH = 8
LAYOUTS = {
    "packed": {"pack": WIDTH},
    "buckets": {"max_width": WIDTH, "buckets": 3},
    "in turn": {"buckets": [3, WIDTH], "order": "sequential"},
    "left": {"buckets": [WIDTH], "padding_side": "left"},
    "budget": {"batch_size": jb.Budget(4 * WIDTH, multiple_of=4), "buckets": 2},
    "packed blocks": {"pack": WIDTH, "order": jb.BlockShuffle(4, 2)},
    "lanes": {"max_width": WIDTH, "buckets": 2, "order": jb.BlockShuffle(4, 4, 2)},
}


def splitting(source, batch_size=4, **options):
    return jb.Loader(source, batch_size, too_long="split", **options)


def slow_pieces(source, first=0):
    """The row, start and tokens of every piece."""
    rows = enumerate((row.tolist() for row in source.read(range(len(source)))["x"]), first)
    return [
        (n, at, row[at : at + WIDTH]) for n, row in rows for at in range(0, len(row) or 1, WIDTH)
    ]


def pieces_in(batches):
    found = []
    for batch in batches:
        x, mask = np.asarray(batch["x"]), np.asarray(batch.mask)
        assert not x[~mask].any()
        rows, starts = (np.asarray(a).reshape(len(x), -1) for a in (batch.index, batch["start"]))
        segments = np.asarray(batch["segment_ids"]) if "segment_ids" in batch else mask
        for slot, at in np.argwhere(rows >= 0):
            tokens = x[slot][segments[slot] == at + 1].tolist()
            found.append((int(rows[slot, at]), int(starts[slot, at]), tokens))
    return found


class Values(Column):
    """Value `i` is `i % 251 + 1`. It notes how many are read, and fails on the `bad` one."""

    def __init__(self, size, bad):
        super().__init__((size,), np.uint8)
        self.bad, self.count = bad, 0

    def read(self, starts, counts, out=None):
        places = expand(starts, counts)
        self.count += len(places)
        if self.bad in places:
            raise jb.DataError("A value is damaged.")
        return (places % 251 + 1).astype(np.uint8)


class Lists(BaseSource):
    def __init__(self, lengths, bad=-1):
        self.values = Values(sum(lengths), bad)
        super().__init__({"x": ListColumn(self.values, np.int32(lengths), Offsets(lengths).edges)})


def only_x(lengths):
    return jb.Sequences({"x": list(numbered(lengths).read(range(len(lengths)))["x"])})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mixed", [False, True])
def test_every_piece_comes_once_an_epoch_under_its_rows_number(layout, mixed):
    source = jb.mix([Lists(LENGTHS), only_x(OTHERS)]) if mixed else numbered(LENGTHS)
    loader = splitting(source, **LAYOUTS[layout])
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert sorted(pieces_in(batches)) == slow_pieces(source)
    assert (pieces_in(epochs[0]) == pieces_in(epochs[1])) == (layout == "in turn")
    assert loader.stats.truncated == 0
    rows = [np.asarray(batch.index) for batch in epochs[0] + epochs[1]]
    assert [loader.rows(step).tolist() for step in range(len(rows))] == [r.tolist() for r in rows]
    for row in (0, 4, len(source) - 2):
        assert loader.steps_of(row, len(rows)) == [s for s, own in enumerate(rows) if row in own]
    if not mixed:
        labels, index = np.asarray(epochs[0][0]["label"]), rows[0]
        assert labels[index >= 0].tolist() == (index[index >= 0] % 3).tolist()


def test_the_buckets_fit_the_pieces():
    source = numbered([18] * 8)
    for own in (source, jb.mix([source], [1])):
        loader = splitting(own, max_width=WIDTH, buckets=2)
        assert loader.widths == (2, 8)
        assert sorted(batch["x"].shape[1] for batch in loader) == [2, 2, 8, 8, 8, 8]
    in_turn = splitting(jb.mix([source], [1]), 1, buckets=[2, 8], order="sequential")
    assert [in_turn[step]["x"].shape[1] for step in range(4)] == [8, 8, 2, 8]


@pytest.mark.parametrize("options", [{"pack": WIDTH}, {"buckets": [WIDTH]}])
def test_a_large_mixture_searches_for_each_piece_of_a_row(options):
    loader = splitting(jb.mix([Sized([20] + [8] * 90_000), Sized([9])]), 2048, **options)
    steps = range(len(loader))
    expected = [step for step in steps if 0 in loader.rows(step)]
    assert len(expected) == 3
    assert loader.steps_of(0, len(steps)) == expected


@pytest.mark.parametrize("layout", ["packed", "buckets"])
@pytest.mark.parametrize("began_plain", [False, True])
def test_a_run_resumes_and_remixes_with_no_piece_lost_or_repeated(layout, began_plain):
    one, two, options = numbered(LENGTHS), numbered(OTHERS), LAYOUTS[layout]
    began = one if began_plain else jb.mix([one])
    first = splitting(began, **options)
    steps = len(first) if began_plain and layout == "buckets" else 5
    seen = pieces_in(first.stream(0, steps))
    state = json.loads(json.dumps(first.state_dict()))
    resumed = splitting(began, **options)
    resumed.load_state_dict(state)
    assert [*map(plain, resumed.stream(stop=steps + 2))] == [
        plain(first[steps + n]) for n in (0, 1)
    ]

    remixed = splitting(jb.mix([one, two], [2, 1]), **options)
    remixed.load_state_dict(state, remix=True)
    assert pieces_in(remixed.stream(0, steps)) == seen
    later = pieces_in(remixed.stream(stop=steps + 2 * len(remixed)))
    for source, start in (one, 0), (two, remixed.source.counts[0]):
        own = [piece for piece in seen + later if 0 <= piece[0] - start < len(source)]
        counts = [own.count(piece) for piece in slow_pieces(source, start)]
        assert sum(counts) == len(own)
        assert min(counts) >= max(max(counts) - 1, 1)


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: jb.mix([source])])
def test_a_state_is_refused_where_the_pieces_would_differ(wrap):
    source = numbered([15] * 8)  # two pieces each, at either width
    state = splitting(wrap(source), buckets=[8]).state_dict()
    with pytest.raises(ValueError, match="split at another width"):
        splitting(jb.mix([source, numbered([3])]), buckets=[9]).load_state_dict(state, remix=True)
    with pytest.raises(ValueError, match="too_long was 'split'"):
        jb.Loader(wrap(source), 4, buckets=[8], too_long="crop").load_state_dict(state)


def test_shares_of_tokens_count_all_of_a_long_row():
    mixture = jb.mix([Sized([80] * 5), Sized([2] * 50)], [1, 1], by="tokens")
    tokens = np.zeros(2)
    for batch in splitting(mixture, 50, buckets=[WIDTH]):
        np.add.at(tokens, np.asarray(batch["source"]), np.asarray(batch["length"]))
    assert tokens.tolist() == [400, 400]


def test_a_rows_pieces_share_its_random_work_and_have_keys_of_their_own():
    def shifted(row, rng):
        return {"x": row["x"] + rng.integers(10**6)}

    source = jb.map_rows(numbered([20, 3]), shifted)
    whole = jb.Loader(source, 2, order="sequential")[0]
    batch = splitting(source, buckets=[WIDTH], order="sequential")[0]
    assert batch["x"][batch.mask].tolist() == whole["x"][whole.mask].tolist()
    keys, own = (jax.random.key_data(b.rngs).tolist() for b in (batch, whole))
    assert [keys[0], keys[3]] == own
    assert len({*map(tuple, keys)}) == 4


@pytest.mark.slow
def test_worker_processes_read_a_table_past_its_cache(tmp_path):
    rows = [row.tolist() for row in numbered(LENGTHS).read(range(len(LENGTHS)))["x"]]
    pq.write_table(pa.table({"x": rows}), tmp_path / "a.parquet", row_group_size=7)
    table = jb.Table(tmp_path / "a.parquet", cache_bytes=0)
    with splitting(table, pack=WIDTH, order=jb.BlockShuffle(), processes=True, workers=1) as loader:
        assert sorted(pieces_in(loader)) == slow_pieces(numbered(LENGTHS))


@pytest.mark.parametrize("too_long", ["split", "keep_end"])
def test_only_the_piece_is_read_also_through_a_mixture(too_long):
    lists = Lists([4000, 5, 0, 900])
    for source in lists, jb.mix([jb.subset(lists, [3, 0]), only_x([70, 3])]):
        loader = jb.Loader(source, 8, pack=64, too_long=too_long)
        lists.values.count = 0
        batches = list(loader)
        assert 0 < lists.values.count <= sum(int(batch["length"].sum()) for batch in batches)


def test_a_source_of_whole_rows_gives_each_once_for_all_its_pieces():
    calls = []
    source = jb.map_rows(numbered([40, 3]), lambda row, _: calls.append(len(row["x"])) or row)
    loader = splitting(source, 8, pack=WIDTH, prefetch=0)
    calls.clear()
    assert sorted(pieces_in([loader[0]])) == slow_pieces(numbered([40, 3]))
    assert sorted(calls) == [3, 40]


def test_damage_costs_only_its_own_piece():
    lengths = [5, 41, 20, 7, 30]
    expected = [piece for piece in slow_pieces(Lists(lengths)) if piece[:2] != (1, 8)]
    loader = splitting(Lists(lengths, bad=14), 16, pack=WIDTH, on_error="mask")
    with pytest.warns(UserWarning, match="Masked row 1 "):
        assert sorted(pieces_in(loader)) == expected
    assert [error.row for error in loader.errors] == [1]


@pytest.mark.parametrize("layout", ["packed", "buckets", "left"])
def test_keep_end_keeps_the_last_tokens(layout):
    rows = numbered(LENGTHS).read(range(len(LENGTHS)))["x"]
    expected = [(n, max(len(x) - WIDTH, 0), x[-WIDTH:].tolist()) for n, x in enumerate(rows)]
    loader = jb.Loader(numbered(LENGTHS), 4, too_long="keep_end", **LAYOUTS[layout])
    assert sorted(pieces_in(loader)) == expected
    assert loader.stats.truncated == sum(length > WIDTH for length in LENGTHS)
    if layout == "left":
        resident = loader.resident()
        assert [plain(resident[step]) for step in (0, 7)] == [plain(loader[s]) for s in (0, 7)]


def test_keep_end_cuts_each_field_by_its_own_length():
    pairs = jb.Sequences({"a": [[1, 2, 3], [4]], "b": [[5], [6, 7, 8, 9]]})
    batch = jb.Loader(pairs, 2, buckets=[2], too_long="keep_end", order="sequential")[0]
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[2, 3], [4, 0]], [[5, 0], [8, 9]])


def test_what_cannot_be_split_is_refused_and_never_offered():
    pairs, source = jb.Sequences({"a": [[1, 2, 3]], "b": [[5]]}), numbered([20])
    unmeasured = jb.Records([{"x": [1, 2, 3]}], width=2)
    with pytest.raises(jb.DataError, match=r'width 8\. Give the loader too_long="split"'):
        jb.Loader(source, 1, pack=WIDTH)
    with pytest.raises(jb.DataError, match='"crop", "split" or "drop"'):
        jb.Loader(source, 1, max_width=WIDTH)
    for own, message in (pairs, "differ in length"), (unmeasured, "Give it lengths"):
        with pytest.raises(ValueError, match=message):
            splitting(own, max_width=2)
        with pytest.raises(jb.DataError, match="keep_end") as caught:
            jb.Loader(own, 1, max_width=2)
        assert "split" not in str(caught.value)
    with pytest.raises(ValueError, match="4,294,967,292 pieces"):
        splitting(Counted(), pack=1)
    loader = splitting(source, buckets=[WIDTH])
    with pytest.raises(ValueError, match="holds whole rows"):
        loader.resident()
    with pytest.raises(ValueError, match="one result for each row"):
        jb.predict(lambda batch: batch["length"], loader)


class Counted(Sized):
    """States enormous lengths, and gives short rows."""

    def __init__(self):
        super().__init__([2**31 - 2] * 2)

    def read(self, rows):
        return {"x": [[1]] * len(rows)}
