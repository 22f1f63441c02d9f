"""`concat`, `subset` and `map_rows`, and what every source offers in a notebook."""

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered, plain, read_all, rows_of, write_files


class Described(Counting):
    """Has every optional member."""

    classes, split_by, time_axes, fill = ("a", "b"), "patient", {"x": 0}, {"x": -1}

    def __init__(self, size, start):
        super().__init__(size)
        self.ids = np.arange(start, start + size)
        self.lengths, self.names = 1 + self.ids % 4, [f"n{i}" for i in self.ids]
        self.faults = {2: f"n{start + 2} is bad"}

    def read(self, rows):
        self.reads.append(len(rows))
        ids = self.ids[rows]
        return {"x": [[i] * (1 + i % 4) for i in ids], "label": ids // 3 % 2, "id": ids}

    def runs(self, key):
        values = {"label": self.ids // 3 % 2, "patient": self.ids // 2}.get(key)
        return None if values is None else (values, np.ones(self.size, int))


WRAPPERS = {
    "concat": lambda a, b: jb.concat([a, b]),
    "mix": lambda a, b: jb.mix([a, b], [1, 2]),
    "subset": lambda a, b: jb.subset(jb.concat([a, b]), [14, 2, 3, 4, 5, 2, 19, 0]),
    "mask": lambda a, b: jb.subset(a, np.arange(12) % 3 > 0),
    "mapped": lambda a, b: jb.map_rows(a, lambda row, rng: row),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_pass_the_whole_description_on(name):
    parts = Described(12, 0), Described(8, 100)
    source = WRAPPERS[name](*parts)
    ids = read_all(source)["id"]
    assert list(source.names) == [f"n{i}" for i in ids]
    assert source.lengths.tolist() == (1 + ids % 4).tolist()
    assert source.classes == ("a", "b")
    assert np.repeat(*source.runs("patient")).tolist() == (ids // 2).tolist()
    assert {f"n{ids[row]} is bad" for row in source.faults} == set(source.faults.values())
    assert {ids[row] for row in source.faults} == {2, 102} & set(ids)
    batch = jb.Loader(source, 4, buckets=[4], on_error="mask")[0]
    assert (np.asarray(batch["x"])[~batch.mask] == -1).all()
    if name != "mix":
        train, validation = (set(read_all(part)["id"] // 2) for part in jb.split(source, 0.4))
        assert not train & validation


def test_files_of_two_folders_are_different_groups(tmp_path):
    write_files(tmp_path, {f"{root}/{i}.x": bytes([i]) * 3 for root in "ab" for i in range(4)})
    blocks = [jb.FileBlocks(tmp_path / root, block_size=1) for root in "ab"]
    assert np.repeat(*jb.concat(blocks).runs("file")).tolist() == (np.arange(24) // 3).tolist()
    loose = {name: values[:5] for name, values in read_all(blocks[0]).items()}
    validation = jb.split(jb.concat([blocks[0], loose]), 0.5)[1]
    rows = validation.source_rows(np.arange(len(validation)))
    assert set(np.bincount(rows[rows < 12] // 3)) <= {0, 3}
    assert (rows < 12).sum() // 3 + (rows >= 12).sum() == 5


def test_concat_widens_types_and_keeps_the_host_fields_that_all_have():
    one = {"x": np.uint8([1]), "name": ["a"], "note": ["n"]}
    rows = jb.concat([one, {"x": np.int16([-300]), "name": ["bb"]}]).read([1, 0])
    assert {name: values.tolist() for name, values in rows.items()} == {
        "x": [-300, 1],
        "name": ["bb", "a"],
    }


def test_the_generator_depends_on_the_seed_the_epoch_and_the_example_alone():
    def draw(row, rng):
        return row | {"draw": rng.integers(2**30)}

    def draws(epoch=0, **options):
        loader = jb.Loader(source, **{"batch_size": 4} | options)
        batches = loader.stream(epoch * len(loader), (epoch + 1) * len(loader))
        pairs = ((np.ravel(b.index).tolist(), np.ravel(b["draw"]).tolist()) for b in batches)
        return {
            row: draw
            for rows, draws in pairs
            for row, draw in zip(rows, draws, strict=True)
            if row >= 0
        }

    source = jb.map_rows(numbered(np.arange(20) % 5 + 1), draw)
    assert draws() == draws(batch_size=7, order="sequential", workers=3) == draws(pack=12)
    assert len({*draws().values(), *draws(1).values(), *draws(seed=1).values()}) == 60
    stacked = read_all(
        jb.map_rows(source, lambda row, rng: draw(row, rng) | {"inner": row["draw"]})
    )
    assert stacked["inner"].tolist() == read_all(source)["draw"].tolist()
    assert (stacked["inner"] != stacked["draw"]).all()


def test_a_function_that_writes_to_its_row_leaves_the_source_alone():
    def double(row, rng):
        row["x"] *= 2
        return row

    loader = jb.Loader(jb.map_rows(numbered([2, 1]), double), 2, order="sequential")
    assert plain(loader[0])[0] == plain(loader[1])[0]
    assert loader[0]["x"].tolist() == [[2, 4], [2002, 0]]


def test_text_is_tokenised_as_it_is_read():
    def tokenise(row, rng):
        return {"ids": list(row["text"].encode())}

    texts = {"text": ["a", "", "abc"]}
    for sizes in {"lengths": [1, 0, 3]}, {"width": 3}:
        loader = jb.Loader(
            jb.map_rows(texts, tokenise, fill={"ids": 1}, **sizes), 3, order="sequential"
        )
        assert loader[0]["ids"].tolist() == [[97, 1, 1], [1, 1, 1], [97, 98, 99]]
    with pytest.raises(jb.DataError, match=r"no usual shape.*jb.map_rows their lengths"):
        jb.Loader(jb.map_rows(texts, tokenise), 3)


def test_a_changed_label_is_not_taken_from_the_inner_source():
    merged = jb.map_rows(Described(12, 0), lambda row, rng: {"label": row["id"] // 11})
    assert merged.classes is None
    assert rows_of(jb.Loader(merged, 12, order=jb.Balanced(), on_error="mask")).count(11) == 6


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jb.subset(Counting(5), [5]), IndexError, "no row 5: the source has 5"),
        (lambda: jb.subset(Counting(5), [True]), ValueError, "a boolean for each of the 5 rows"),
        (lambda: jb.subset(Counting(5), [0.5]), TypeError, "list of row numbers"),
        (lambda: jb.subset(Counting(5), []), jb.DataError, "chooses no row"),
        (lambda: jb.concat(Counting(5)), TypeError, "concat takes a list"),
        (lambda: jb.concat([Counting(5), {"y": [1]}]), jb.DataError, "source 1 has .*'y'"),
        (lambda: jb.map_rows(Counting(5), lambda row, rng: 3), jb.DataError, "must return a dict"),
        (lambda: numbered([1]).read([-1]), IndexError, r"batch.index\[batch.index >= 0\]"),
        (lambda: jb.mean_std(numbered([1])), TypeError, r"pass jb.Loader\(source"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_source_in_a_notebook():
    source = jb.subset(Described(12, 0), [3, 4])
    assert repr(source) == "Subset(2 rows, x=int64[T], label=int64, id=int64, classes=['a', 'b'])"
    assert (source[0]["x"].tolist(), source[-1]["id"], len(list(source))) == ([3] * 4, 4, 2)
    assert (
        repr(jb.Arrays({"x": np.ones((9, 2, 3)), "s": ["a"] * 9}))
        == "Arrays(9 rows, x=float64[2, 3], s=str)"
    )
    assert len(source.read([])["id"]) == 0


def test_a_function_that_changes_a_list_leaves_the_source_alone():
    def close(row, rng):
        row["words"].append("end")
        return {"count": len(row["words"])}

    source = jb.map_rows(jb.Records([{"words": ["a", "b"], "y": y} for y in range(4)]), close)
    assert [read_all(source)["count"].tolist() for _ in range(2)] == [[3] * 4] * 2


def test_a_files_tail_is_padding_only_while_the_block_is_a_block(tmp_path):
    blocks = jb.FileBlocks(write_files(tmp_path, {f"{n}.x": bytes([200] * 64) for n in range(3)}))
    counts = jb.map_rows(
        blocks, lambda row, _: row | {"block": np.bincount(row["block"][:64], minlength=256)}
    )
    means = [
        jb.mean_std(jb.Loader(s, 2), "block", channel_axis=None)[0]
        for s in (blocks, jb.split(blocks)[0], counts)
    ]
    assert means == [200, 200, 0.25]


def test_a_new_field_as_long_as_a_variable_one_is_padded_with_it():
    def label(row, rng):
        return row | {"next": row["x"] + 1, "pairs": np.stack([row["x"]] * 2), "size": [0, 0]}

    batch = jb.Loader(jb.map_rows(numbered([2, 1, 3]), label), 3, order="sequential")[0]
    assert batch["next"].tolist() == [[2, 3, 0], [1002, 0, 0], [2002, 2003, 2004]]
    assert (batch["pairs"].shape, batch["size"].shape, batch.mask.sum()) == ((3, 2, 3), (3, 2), 6)
