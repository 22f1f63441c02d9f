import numpy as np
import pytest
from PIL import Image

import jaxbatch as jb
from tests.helpers import Counting, read_all, write_files


def source_rows(part):
    return part.source_rows(np.arange(len(part))).tolist()


@pytest.fixture
def blocks(tmp_path):
    rng = np.random.default_rng(0)
    counts = {"a": 20, "b": 10, "c": 2, "d": 1}
    names = [f"{i}.{extension}" for extension, count in counts.items() for i in range(count)]
    files = {name: rng.bytes(rng.integers(1, 40)) for name in names}
    return jb.FileBlocks(write_files(tmp_path, files), block_size=4)


@pytest.mark.parametrize(
    ("size", "share", "held"), [(100, 0.1, 10), (7, 0.5, 4), (2, 0.01, 1), (3, 0.99, 2)]
)
def test_the_parts_hold_each_row_once_and_in_order(size, share, held):
    parts = jb.split(Counting(size), share)
    train, validation = (read_all(part)["x"].tolist() for part in parts)
    assert len(validation) == held
    assert sorted(train + validation) == list(range(size))
    assert [source_rows(part) for part in parts] == [sorted(train), sorted(validation)]


def test_the_seed_decides():
    one, same, other = (jb.split(Counting(100), seed=seed)[1] for seed in (0, 0, 1))
    assert source_rows(one) == source_rows(same) != source_rows(other)
    assert one.fingerprint() == same.fingerprint() != other.fingerprint()


@pytest.mark.parametrize("wrap", [lambda y: {"y": y}, lambda y: jb.Records(y, fields=["y"])])
def test_stratified_rows(wrap):
    labels = np.random.default_rng(0).permutation([0] * 80 + [1] * 15 + [2] * 2 + [3])
    train, validation = jb.split(wrap(labels), 0.2, stratify="y")
    assert np.bincount(read_all(train)["y"]).tolist() == [64, 12, 1, 1]
    assert np.bincount(read_all(validation)["y"]).tolist() == [16, 3, 1]


@pytest.mark.parametrize("stratify", [None, "label"])
@pytest.mark.parametrize("seed", range(3))
def test_no_file_leaks_and_class_numbers_stay(blocks, stratify, seed):
    parts = jb.split(blocks, 0.2, stratify=stratify, seed=seed)
    paths = [[blocks.locate(row)[0] for row in source_rows(part)] for part in parts]
    assert not set(paths[0]) & set(paths[1])
    assert (len(set(paths[1])), len(paths[0]) + len(paths[1])) == (7, len(blocks))
    if stratify:
        assert sorted(path[-1] for path in set(paths[1])) == list("aaaabbc")
    for part, files in zip(parts, paths, strict=True):
        labels = read_all(part)["label"].tolist()
        assert [part.classes[label] for label in labels] == [path[-1] for path in files]
        assert np.repeat(*part.runs("label")).tolist() == labels
        assert [blocks.files[file] for file in np.repeat(*part.runs("file"))] == files


def test_a_part_splits_again_by_file(blocks):
    rest, _ = jb.split(blocks, 0.3)
    files = [
        {blocks.locate(row)[0] for row in rest.source_rows(source_rows(part))}
        for part in jb.split(rest, 0.5)
    ]
    assert (len(files[0]), len(files[1]), files[0] & files[1]) == (11, 12, set())


def test_runs_of_a_part_that_cuts_through_them():
    for part in jb.split({"y": np.repeat([5, 3, 5, 9], [30, 1, 20, 9])}, 0.4):
        np.testing.assert_array_equal(np.repeat(*part.runs("y")), read_all(part)["y"])


def test_a_field_named_file_is_a_field_like_any_other():
    assert [len(part) for part in jb.split({"file": np.zeros((10, 4))}, 0.2)] == [8, 2]


def test_scattered_groups_stay_together():
    parts = jb.split({"patient": np.arange(100) % 10 * 7}, 0.3, by="patient")
    train, validation = (set(read_all(part)["patient"].tolist()) for part in parts)
    assert (len(train), len(validation), train & validation) == (7, 3, set())


def test_source_rows_keeps_filler_and_refuses_other_rows():
    _, part = jb.split(Counting(10), 0.3)
    batch = jb.Loader(part, 4)[0]
    assert part.source_rows(batch.index).tolist() == [*batch["x"].tolist()[:3], -1]
    with pytest.raises(ValueError, match="from -1 to 2, but it is 3"):
        part.source_rows([3])


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (Counting(9), {"validation": 10}, ValueError, "between 0 and 1, but it is 10"),
        (Counting(9), {"stratify": True}, TypeError, "field's name"),
        (Counting(9), {"stratify": "y"}, ValueError, "no field 'y'.*'x'"),
        (Counting(9), {"stratify": "x"}, ValueError, "each value of 'x' has only one row"),
        (Counting(1), {}, ValueError, "only one row"),
        (Counting(10**9), {}, ValueError, "at most 100,000,000 rows"),
        ({"y": np.eye(3)}, {"stratify": "y"}, ValueError, r"shape \(3,\).*argmax"),
        ({"y": [1, 0.5]}, {"stratify": "y"}, ValueError, "holds 0.5"),
        ({"y": [0, 1], "g": [0, 0]}, {"stratify": "y", "by": "g"}, ValueError, "of the same g"),
    ],
)
def test_bad_splits(source, options, error, message):
    with pytest.raises(error, match=message):
        jb.split(source, **options)


def test_text_groups_stay_together():
    data = {"x": np.arange(60), "speaker": [f"s{i % 10}" for i in range(60)]}
    for source in data, jb.Records([{"x": i, "speaker": f"s{i % 10}"} for i in range(60)]):
        parts = [set(read_all(part)["speaker"]) for part in jb.split(source, 0.3, by="speaker")]
        assert (len(parts[0]), len(parts[1]), parts[0] & parts[1]) == (7, 3, set())


@pytest.mark.parametrize("kind", [jb.Files, lambda root: jb.FileBlocks(root, block_size=1)])
def test_a_stable_split_moves_no_file_when_others_are_added(tmp_path, kind):
    def held_out():
        part = jb.split(kind(tmp_path), 0.25, stable=True)[1]
        return set(part.runs("name").values)

    write_files(tmp_path, {f"c{i % 3}/{i}.x": b"ab" for i in range(0, 400, 2)})
    before = held_out()
    write_files(tmp_path, {f"c{i % 3}/{i}.x": b"ab" for i in range(1, 400, 2)})
    after = held_out()
    assert {name for name in after if int(name[3:-2]) % 2 == 0} == before
    assert 75 < len(after) < 125


def test_a_stable_split_of_rows_and_of_groups():
    def held_out(count, **options):
        data = {
            "x": np.arange(count),
            "id": np.arange(count)[::-1] * 7,
            "name": np.arange(count).astype(str),
        }
        field = options.get("by", "x")
        data = {field: data[field], "x": data["x"]}
        return read_all(jb.split(data, 0.2, stable=True, **options)[1])[field].tolist()

    assert held_out(20) == [0, 3, 10, 12, 13]  # these must never change
    assert held_out(20, by="name") == ["4", "11"]
    for options in {}, {"by": "id"}, {"by": "name"}:
        few, many = set(held_out(1000, **options)), set(held_out(2000, **options))
        assert few < many
        assert 340 < len(many) < 460
        assert few != set(held_out(1000, seed=1, **options))
    with pytest.raises(ValueError, match="leave out stratify"):
        jb.split({"label": [0, 1]}, stable=True, stratify="label")


def test_folds_hold_each_row_out_once_in_even_shares():
    data = {"patient": np.arange(92) // 2, "label": np.arange(92) // 2 % 5 == 0}
    pairs = jb.folds(data, 4, by="patient", stratify="label", seed=3)
    held = [validation.source_rows(np.arange(len(validation))) for _, validation in pairs]
    assert sorted(np.concatenate(held)) == list(range(92))
    for train, validation in pairs:
        assert (len(train) + len(validation), len(validation) in (22, 24)) == (92, True)
        assert not set(read_all(train)["patient"]) & set(read_all(validation)["patient"])
        assert read_all(validation)["label"].sum() in (4, 6)
    with pytest.raises(ValueError, match="k is 47, but the source has only 46 patients"):
        jb.folds(data, 47, by="patient")


def test_a_stable_split_is_not_led_by_a_column_called_name():
    data = {"x": np.arange(3000), "name": [f"species{i % 12}" for i in range(3000)]}
    assert len(set(read_all(jb.split(data, 0.2, stable=True)[1])["name"])) == 12


def test_a_stable_split_of_joined_sources_survives_the_first_ones_growth():
    def held_out(count):
        joined = jb.concat([{"x": -1 - np.arange(count)}, {"x": np.arange(300)}])
        return {x for x in read_all(jb.split(joined, 0.2, stable=True)[1])["x"] if x >= 0}

    assert held_out(50) == held_out(51) != set()


def test_joined_parts_of_one_series_do_not_leak():
    windows = jb.Windows(np.arange(120), 4)
    halves = [jb.subset(windows, rows) for rows in (range(60), range(60, len(windows)))]
    train, validation = (
        set(read_all(p)["features"].flat) for p in jb.split(jb.concat(halves), 0.5)
    )
    assert (len(train) > 50, train & validation) == (True, set())


def same(row, rng):
    return row


ROWS = np.random.default_rng(0).integers(40, size=120)
REPEATING = {
    "subset": lambda whole: jb.subset(whole, ROWS),
    "subset of that": lambda whole: jb.subset(jb.subset(whole, ROWS), range(119, 9, -1)),
    "part of that": lambda whole: jb.split(jb.subset(whole, ROWS), 0.1, seed=5)[0],
    "mapped": lambda whole: jb.map_rows(jb.subset(whole, ROWS), same),
    "joined to another": lambda whole: jb.concat(
        [{"x": [50, 51], "y": [0, 1]}, jb.subset(whole, ROWS)]
    ),
    "oversampled": lambda whole: jb.concat([whole, jb.subset(whole, range(1, 40, 2))]),
    "joined twice": lambda whole: jb.concat([jb.concat([whole]), jb.map_rows(whole, same)]),
    "subset of copies": lambda whole: jb.subset(jb.concat([whole, whole]), range(10, 70)),
}


@pytest.mark.parametrize("options", [{}, {"stratify": "y"}, {"stable": True}])
@pytest.mark.parametrize("kind", REPEATING)
def test_the_copies_of_a_row_fall_on_one_side(kind, options):
    source = REPEATING[kind](jb.Arrays({"x": np.arange(40), "y": np.arange(40) % 2}))
    train, held = (read_all(part)["x"].tolist() for part in jb.split(source, 0.25, **options))
    assert not set(train) & set(held)
    assert sorted(train + held) == sorted(read_all(source)["x"])
    if "stable" not in options:
        assert abs(len(set(held)) - len(set(train + held)) / 4) <= 1


@pytest.mark.parametrize("kind", REPEATING)
def test_the_copies_of_a_row_fall_in_one_fold(kind):
    source = REPEATING[kind](jb.Arrays({"x": np.arange(40), "y": np.arange(40) % 2}))
    held = [read_all(validation)["x"].tolist() for _, validation in jb.folds(source, 3)]
    assert sorted(np.concatenate(held)) == sorted(values := read_all(source)["x"])
    assert sum(len(set(own)) for own in held) == len(set(values))


@pytest.mark.parametrize("options", [{}, {"by": "file"}, {"stable": True}])
def test_a_file_stays_whole_with_the_copies_of_its_blocks(blocks, options):
    rows = np.append(np.arange(len(blocks)), extra := np.arange(0, len(blocks), 3))
    parts = jb.split(jb.concat([blocks, jb.subset(blocks, extra)]), 0.4, **options)
    train, held = ({blocks.locate(row)[0] for row in rows[source_rows(part)]} for part in parts)
    assert (len(train | held), train & held) == (33, set())


def test_groups_that_copies_link_in_a_chain_stay_together():
    whole = Counting(12)
    pairs = [jb.map_rows(whole, same), jb.subset(whole, [1, 2, 3, 4, 7, 8])]
    labelled = [
        jb.map_rows(part, lambda row, rng, n=n: row | {"g": 99 * n + (row["x"] + n) // 2})
        for n, part in enumerate(pairs)
    ]
    folds = jb.folds(jb.concat(labelled), 3, by="g")
    held = sorted(sorted(set(read_all(part)["x"].tolist())) for _, part in folds)
    assert held == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9], [10, 11]]


def test_a_dict_that_is_given_twice_is_one_source_but_an_equal_one_is_not():
    def shared(one, other):
        parts = jb.split(jb.concat([one, jb.subset(other, range(1, 40))]), 0.5)
        return set.intersection(*(set(read_all(part)["x"].tolist()) for part in parts))

    data = {"x": list(range(40))}
    assert shared(data, data) == set() != shared(data, {"x": list(range(40))})


def test_repeated_pictures_fall_on_one_side(tmp_path):
    for number in range(8):
        Image.new("L", (2, 2), number).save(tmp_path / f"{number}.png")
    pictures = jb.Images(jb.subset(jb.Files(tmp_path, label=None), ROWS % 8), 2)
    for stable in False, True:
        parts = jb.split(pictures, 0.5, stable=stable)
        train, held = (set(read_all(part)["image"].flat) for part in parts)
        assert (len(train | held), train & held) == (8, set())


def test_copies_of_one_row_cannot_be_split():
    with pytest.raises(ValueError, match="only one distinct row"):
        jb.split(jb.subset(Counting(9), [4, 4, 4]))


def test_a_split_of_rows_that_come_once_never_changes():
    whole = Counting(20)
    halves = [jb.subset(whole, range(19, 9, -1)), jb.subset(whole, range(10))]
    held = jb.split(jb.concat(halves), 0.25)[1]
    assert (read_all(held)["x"].tolist(), held.fingerprint()) == (
        [17, 13, 1, 4, 8],
        "e5674325e851ea6ef476ec3a4f46d2f3",
    )
