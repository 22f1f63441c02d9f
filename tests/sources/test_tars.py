import gzip
import io
import itertools
import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.formats.records import tar
from tests.helpers import read_all, write_files


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_shards(folder, suffix=".tar", size=3000):
    rng, samples = np.random.default_rng(0), []
    for shard in range(3):
        members = {}
        for number in range(5):
            name = f"v1.0/{'é' * 60}{shard}{number}"
            sample = {"name": name, "label": number, "jpg": rng.bytes(size), "txt": f"№ {number}"}
            samples.append(sample | {"depth.npy": rng.random((2, 3)), "npy": np.arange(number + 1)})
            members |= {f"{name}.JPG": sample["jpg"], f"{name}.cls": b"%d\n" % number}
            members[f"{name}.txt"] = sample["txt"].encode()
            members |= {f"{name}.{e}": npy(samples[-1][e]) for e in ("npy", "depth.npy")}
        write_tar(folder / f"s-{shard:02}{suffix}", members, "w:gz" if "gz" in suffix else "w")
    return samples


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache_bytes": 0}, {"cache_dir": False}])
def test_samples_are_what_was_written(web, suffix, remote, options):
    samples = write_shards(web.folder, suffix)
    source = jb.Tars(f"{web.url if remote else web.folder}/s-{{00..02}}{suffix}", **options)
    rows = [14, 0, 7, 7, 3]
    fields = pickle.loads(pickle.dumps(source)).read(rows)
    for at, row in enumerate(rows):
        np.testing.assert_equal({name: fields[name][at] for name in fields}, samples[row])
    assert source.description.lengths["npy"].tolist() == [1, 2, 3, 4, 5] * 3
    assert source.fingerprint() == jb.Tars(web.folder).fingerprint()
    assert source.locate(7) == (source.files[1], samples[7]["name"])


def test_it_reads_what_webdataset_writes(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    samples = [{"cls": n, "txt": "é" * n, "npy": np.full(2, n), "bin": b"\0" * n} for n in range(4)]
    with open(tmp_path / "a.tar", "wb") as file, webdataset.TarWriter(file) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"k{number}", **sample})
    source = jb.Tars(tmp_path / "a.tar")
    for number, sample in enumerate(samples):
        expected = sample | {"label": sample["cls"], "name": f"k{number}"}
        del expected["cls"]
        np.testing.assert_equal(source[number], expected)


# The members of a shard, and the samples that WebDataset makes of them.
GROUPS = {
    "dot folder": (".v/a.x .v/a.y b/.c/d.x", {0: ".v/a x y", 2: "b/.c/d x"}),
    "parent folder": ("../a.x ../a.y", {0: "../a x y"}),
    "metadata": ("__meta__/a.x a.x __b.c__ a.y __d.x", {1: "a x y", 4: "__d x"}),
    "a name again": ("a.x b.x a.y a.x", {0: "a x", 1: "b x", 2: "a y x"}),
    "no extension": ("a.x README .hidden a.Y", {0: "a x y"}),
}


def ours(path):
    source = jb.Tars(path)
    return [{k: v for k, v in source[n].items() if v is not None} for n in range(len(source))]


def theirs(path):
    iterators = pytest.importorskip("webdataset.tariterators")
    with open(path, "rb") as stream:
        members = iterators.tar_file_expander([{"url": "", "stream": stream}])
        return [
            {"name": sample["__key__"]} | {k: v for k, v in sample.items() if k[:2] != "__"}
            for sample in iterators.group_by_keys(members)
        ]


@pytest.mark.parametrize("read", [ours, theirs])
@pytest.mark.parametrize("case", GROUPS)
def test_members_are_grouped_as_by_webdataset(tmp_path, case, read):
    names, samples = GROUPS[case]
    members = [(name, b"%d" % at) for at, name in enumerate(names.split())]
    found = read(write_tar(tmp_path / "a.tar", members))
    expected = []
    for first, sample in samples.items():
        name, *extensions = sample.split()
        later = {n.lower(): data for n, data in reversed(members[first:])}
        expected.append({"name": name} | {e: later[f"{name}.{e}"] for e in extensions})
    assert found == expected


@pytest.mark.parametrize("top", ["", "./", ".cache/data/", ".gitlab/"])
def test_the_folders_of_tools_hold_no_samples(tmp_path, top):
    clutter = [".ipynb_checkpoints/0-checkpoint.txt", ".git/hooks/pre-commit.sample"]
    clutter += ["d/__MACOSX/2.txt", ".Trash-1000/files/3.txt", "$RECYCLE.BIN/4.txt"]
    clean, cluttered = (
        jb.Tars(write_tar(tmp_path / f"{len(names)}.tar", {top + name: b"x" for name in names}))
        for names in (["0.txt", "1.txt"], ["0.txt", *clutter, "1.txt"])
    )
    assert cluttered.names == tuple(top.removeprefix("./") + name for name in "01")
    assert cluttered.fingerprint() == clean.fingerprint()


def test_neighbours_that_repeat_a_name_are_all_rows(tmp_path):
    members = [("a.x", b"0"), ("a.cls", b"0"), ("a.x", b"1"), ("a.cls", b"1")]
    fields = read_all(jb.Tars(write_tar(tmp_path / "a.tar", members)))
    assert (fields["x"].tolist(), fields["label"].tolist()) == ([b"0", b"1"], [0, 1])


def test_dots_in_names_are_pointed_out_where_samples_differ(tmp_path):
    with pytest.warns(UserWarning, match=r"'b\.v2\.x' in .* field 'v2\.x' of 'b'. Only 1 of the 3"):
        jb.Tars(write_tar(tmp_path / "a.tar", dict.fromkeys(["a.x", "b.v2.x", "c.x"], b"")))
    renamed = write_tar(tmp_path / "b.tar", dict.fromkeys(["a.x", "b_v2.x", "c.x"], b""))
    assert jb.Tars(renamed).names == ("a", "b_v2", "c")


def test_dots_in_names_are_pointed_out_where_fields_outnumber_samples(tmp_path):
    names = [f"{animal}.{n}.jpg" for animal in ("cat", "dog") for n in range(5)]
    with pytest.warns(UserWarning, match=r"'cat\.0\.jpg' in .* fields \(5\) than samples \(2\)"):
        jb.Tars(write_tar(tmp_path / "a.tar", dict.fromkeys(names, b"")))
    renamed = {name.replace(".", "_", 1): b"" for name in names}
    assert len(jb.Tars(write_tar(tmp_path / "b.tar", renamed))) == 10
    views = {f"{scene}.{n}.jpg": b"" for scene in "abc" for n in range(3)}
    assert len(jb.Tars(write_tar(tmp_path / "c.tar", views))) == 3  # a warning would fail the test


@pytest.mark.parametrize("shards", [1, 2])
def test_names_that_would_each_be_a_field_are_refused(tmp_path, shards):
    for shard in range(shards):
        write_tar(
            tmp_path / f"{shard}.tar", {f"cat.{n}.x": b"" for n in range(shard, 1002, shards)}
        )
    with pytest.raises(jb.DataError, match=r"0\.tar'.* 1,002 extensions.*first dot"):
        jb.Tars(tmp_path)


@pytest.mark.parametrize("fault", ["joined", "one header", "a whole member", "unfinished"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_zeros_in_place_of_a_header_are_not_the_end(tmp_path, fault, compress):
    data = write_tar(tmp_path / "a.tar", {f"{n}.x": b"x" * 512 for n in range(40)}).read_bytes()
    damaged = {
        "joined": data + data,
        "one header": data[:1024] + bytes(512) + data[1536:],
        "a whole member": data[:1024] + bytes(1024) + data[2048:],
        "unfinished": data[:20_000].ljust(len(data), b"\0"),
    }
    (tmp_path / "a.tar").write_bytes(compress(damaged[fault]))
    with pytest.raises(jb.DataError, match=r"a\.tar' cannot be read.* zeros"):
        jb.Tars(tmp_path)


@pytest.mark.parametrize("lost", [11 * 1024, 2**16])
def test_a_size_that_is_a_power_of_two_hides_no_more_zeros(tmp_path, lost):
    data = write_tar(tmp_path / "a.tar", {f"{n}.x": b"x" for n in range(256)}).read_bytes()
    (tmp_path / "a.tar").write_bytes(data[: 2**18 - lost] + bytes(lost))
    with pytest.raises(jb.DataError, match=f"zeros .* at byte {2**18 - lost:,} .*copy it again"):
        jb.Tars(tmp_path)


def test_an_end_mark_may_have_any_padding_that_tarfile_writes(tmp_path):
    for blocks in range(20):
        assert (
            len(jb.Tars(write_tar(tmp_path / f"{blocks}.tar", {"a.x": bytes(512 * blocks)}))) == 1
        )


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("size", [2**40, 2**63, 2**80])
@pytest.mark.parametrize("name", ["a.x", "a.npy"])
def test_an_absurd_size_is_refused(tmp_path, format, size, name):
    entry = tarfile.TarInfo(name)
    entry.size = size
    (tmp_path / "a.tar").write_bytes(entry.tobuf(format) + bytes(2048))
    with pytest.raises(jb.DataError, match=r"a\.tar' cannot be read"):
        jb.Tars(tmp_path)


def has_gnu_tar():
    return shutil.which("tar") and b"GNU" in subprocess.check_output(["tar", "--version"])


needs_gnu_tar = pytest.mark.skipif(not has_gnu_tar(), reason="needs GNU tar")


def run_tar(folder, *arguments):
    subprocess.run(["tar", *arguments], cwd=folder, check=True)


@needs_gnu_tar
@pytest.mark.parametrize("blocks", [1, 20])
def test_records_up_to_the_usual_size(tmp_path, blocks):
    run_tar(write_files(tmp_path, {"a.x": b"A"}), "-b", str(blocks), "-cf", "s.tar", "a.x")
    assert ours(tmp_path) == [{"name": "a", "x": b"A"}]


@needs_gnu_tar
@pytest.mark.parametrize("blocks", [100, 126, 2048])
def test_larger_records_are_read_once_packed_as_advised(tmp_path, blocks):
    run_tar(write_files(tmp_path, {"d/a.x": b"A"}), "-b", str(blocks), "-cf", "s.tar", "d")
    shutil.rmtree(tmp_path / "d")
    with pytest.raises(jb.DataError, match=r"s\.tar'.*`tar -b` padded.*--ignore-zeros.*no `-b`"):
        jb.Tars(tmp_path)
    run_tar(tmp_path, "--ignore-zeros", "-xf", "s.tar")
    run_tar(tmp_path, "--sort=name", "-cf", "s.tar", "d")
    assert ours(tmp_path) == [{"name": "d/a", "x": b"A"}]


@needs_gnu_tar
def test_joined_and_unsorted_shards_are_read_once_packed_as_advised(tmp_path):
    parts = [{"d/a.x": b"A", "d/b.x": b"B", "d/a.y": b"a"}, {"d/b.y": b"b"}]
    shards = [write_tar(tmp_path / f"{at}.tar", part) for at, part in enumerate(parts)]
    with pytest.raises(jb.DataError, match=r"'d/a\.x' and 'd/a\.y' lie apart.*tar --sort=name"):
        jb.Tars(shards[0])
    (tmp_path / "cat.tar").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    with pytest.raises(jb.DataError, match="tar --ignore-zeros -xf"):
        jb.Tars(tmp_path / "cat.tar")
    run_tar(tmp_path, "--ignore-zeros", "-xf", "cat.tar")
    run_tar(tmp_path, "--sort=name", "-cf", "new.tar", "d")
    expected = [{"name": "d/a", "x": b"A", "y": b"a"}, {"name": "d/b", "x": b"B", "y": b"b"}]
    assert ours(tmp_path / "new.tar") == expected


@pytest.mark.skipif(shutil.which("tar") is None, reason="needs tar")
def test_a_folder_packed_by_tar_with_clutter_and_links(tmp_path):
    files = {"a.jpg": b"A", "._a.jpg": b"?", "README": b"?", "a.cls": b"0", "b.cls": b"1"}
    write_files(tmp_path, files | {"b.json": b"{}"})
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    run_tar(tmp_path, "cf", "s.tar", *(f"./{name}" for name in [*files, "b.jpg", "b.json"]))
    fields = {name: values.tolist() for name, values in read_all(jb.Tars(tmp_path)).items()}
    assert fields == {"name": ["a", "b"], "label": [0, 1], "jpg": [b"A"] * 2, "json": [None, b"{}"]}


def test_the_index_is_made_once_and_a_read_fetches_only_its_sample(web):
    samples = write_shards(web.folder, size=600_000)
    jb.Tars(f"{web.url}/*.tar")
    for entry in web.folder.parent.glob("cache/*/*"):
        if not entry.read_bytes().startswith(b'[["v1.0/'):  # all but the indexes
            entry.unlink()
    web.sent = 0
    assert jb.Tars(f"{web.url}/*.tar")[8]["jpg"] == samples[8]["jpg"]
    assert jb.Tars(f"{web.url}/*.tar")[8]["jpg"] == samples[8]["jpg"]
    assert 600_000 < web.sent < 620_000


def test_a_rewritten_shard_is_an_error_and_then_indexed_again(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.cls": b"1", "a.x": b"old"})
    os.utime(path, (0, 0))
    source = jb.Tars(path)
    write_tar(path, {"b.x": b"new", "b.cls": b"2"})
    with pytest.raises(SourceError, match=r"a\.tar' was changed"):
        source.read([0])
    os.utime(path, (0, 0))
    assert jb.Tars(path)[0] == {"x": b"new", "label": 2, "name": "b"}


@pytest.mark.parametrize("damage", ["in data", "between members", "header", "other", "gzip"])
def test_a_damaged_shard_is_never_just_shorter(tmp_path, damage):
    members = {f"{number}.x": os.urandom(512) for number in range(3)}
    data = write_tar(tmp_path / "a.tar", members, "w:gz" if damage == "gzip" else "w").read_bytes()
    damaged = {"in data": data[:1800], "between members": data[:2048], "gzip": data[:-20]}
    damaged |= {"header": data[:1024] + b"?" * 100 + data[1124:], "other": b"<html>" * 200}
    (tmp_path / "a.tar").write_bytes(damaged[damage])
    with pytest.raises(jb.DataError, match=r"a\.tar' cannot be .*Copy it again"):
        jb.Tars(tmp_path)


def test_bad_samples_are_bad_rows(tmp_path):
    good = {"cls": b"1", "npy": npy(np.zeros((2, 2))), "txt": b"fine"}
    odd = [{"cls": b"cat"}, {"cls": None}, {"npy": good["npy"][:-1]}, {"npy": npy(np.zeros(3))}]
    samples = [good | change for change in [*odd, {"txt": b"\xff"}, {}, {}]]
    members = {f"{n}.{e}": data for n, s in enumerate(samples) for e, data in s.items() if data}
    source = jb.Tars(write_tar(tmp_path / "a.tar", members))
    faults = ["whole number", "is missing", "whole .npy", r"\(3,\), not \(2, 2\)", "not UTF-8"]
    for row, fault in enumerate(faults):
        with pytest.raises(jb.DataError, match=rf"'{row}\.\w+' in '.*a\.tar' .*{fault}"):
            source.read([5, row])
    assert (sorted(source.faults), source[6]["txt"]) == ([0, 1, 2, 3], "fine")


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(jb.DataError, match=r"no samples in '.*a\.tar'"):
        jb.Tars(write_tar(tmp_path / "a.tar", {"README": b"x"}))
    monkeypatch.setattr(tar, "MOST_INFLATED_BYTES", 1000)
    with pytest.raises(jb.DataError, match=r"more than 1,000 bytes.*gunzip"):
        jb.Tars(write_tar(tmp_path / "b.tgz", {"a.x": b"x"}, "w:gz"))


def write_counted(folder, counts=(12, 12, 7), suffix=".tar", odd=None):
    """Row `n` has the label `n`. `odd` gives members to add or replace, by row."""
    rows = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        members = {}
        for row in itertools.islice(rows, count):
            sample = {"cls": b"%d" % row, "npy": npy(np.full(2, row, "i2")), "txt": b"t%d" % row}
            sample |= (odd or {}).get(row, {})
            members |= {f"s{row}.{extension}": data for extension, data in sample.items()}
        write_tar(folder / f"{shard}{suffix}", members, "w:gz" if "gz" in suffix else "w")


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("counts", [(12, 12, 7), (3, 20, 8)])
def test_counts_change_no_row(web, suffix, counts):
    write_counted(web.folder, counts, suffix)
    whole, source = jb.Tars(web.folder), jb.Tars(f"{web.url}/*{suffix}", counts=counts)
    for rows in [0, 2], [30, 0, 12, 12, 5, 11]:
        np.testing.assert_equal(pickle.loads(pickle.dumps(source)).read(rows), whole.read(rows))
    assert (list(source.names), source.names[25]) == (list(whole.names), "s25")
    assert source.locate(25) == (source.files[2], "s25")
    np.testing.assert_equal(source.runs("label"), whole.runs("label"))
    for options in {}, {"by": "file"}:
        ours, theirs = (read_all(jb.split(own, 0.3, **options)[1]) for own in (source, whole))
        np.testing.assert_equal(ours, theirs)


def test_a_wrong_count_or_a_damaged_shard_stops_even_a_run_that_masks(tmp_path):
    write_counted(tmp_path)
    loader = jb.Loader(jb.Tars(tmp_path, counts=12), 12, order="sequential", on_error="mask")
    assert loader[1]["label"].tolist() == list(range(12, 24))
    with pytest.raises(SourceError, match=r"2\.tar' has 7 samples, but counts gives it 12"):
        loader[2]
    for count in 5, 8, 11, 13:
        with pytest.raises(SourceError, match=r"0\.tar' has 12 samples"):
            jb.Tars(tmp_path / "0.tar", counts=count).read(range(count))
    with pytest.raises(SourceError, match=r"2\.tar' has 7 samples"):
        jb.Tars(tmp_path / "2.tar", counts=12)
    os.truncate(tmp_path / "1.tar", 5000)
    with pytest.raises(SourceError, match=r"1\.tar' cannot be read"):
        jb.Tars(tmp_path, counts=[12, 12, 7]).read([12])


@pytest.mark.parametrize(
    ("counts", "message"),
    [([12, 12], "2 numbers, but there are 3 shards"), (0, "from 1"), ([1, 2.5, 3], "an integer")],
)
def test_bad_counts(tmp_path, counts, message):
    write_counted(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Tars(tmp_path, counts=counts)


def test_with_counts_later_samples_are_held_to_the_first(tmp_path):
    odd = {13: {"npy": npy(np.zeros(3, "i2"))}, 14: {"npy": npy(np.ones(2) / 2)}, 15: {"cls": b"?"}}
    write_counted(tmp_path, odd=odd | {30: {"png": b""}})
    source = jb.Tars(tmp_path, counts=[12, 12, 7])
    faults = [
        r"shape \(3,\), not \(2,\).*leave out counts",
        "holds float64, not int16",
        "whole number",
    ]
    for row, fault in enumerate(faults, 13):
        with pytest.raises(jb.DataError, match=rf"'s{row}\.\w+' in '.*1\.tar' .*{fault}"):
            source.read([0, row])
    with pytest.warns(
        UserWarning, match=r"2\.tar' has members that end in 'png'.*leave out counts"
    ):
        assert source[30].keys() == source[0].keys()
    assert not source.faults


def test_with_counts_arrays_that_differ_in_size_need_a_width(tmp_path):
    write_counted(tmp_path, odd={row: {"npy": npy(np.arange(row % 5))} for row in range(31)})
    with pytest.warns(UserWarning, match="'npy' arrays .* batches will lack that field"):
        samples = jb.Tars(tmp_path, counts=[12, 12, 7])
    source = jb.map_rows(samples, lambda row, _: row, width=4)
    assert jb.Loader(source, 14, order="sequential")[1]["npy"][0].tolist() == [0, 1, 2, 3]


def test_with_counts_a_state_notices_other_shards(tmp_path):
    write_counted(tmp_path)
    state = jb.Loader(jb.Tars(tmp_path, counts=[12, 12, 7]), 4).state_dict()
    swapped = [tmp_path / f"{shard}.tar" for shard in (0, 2, 1)]
    write_counted(tmp_path, (12, 12, 12))
    alike = jb.Tars(tmp_path, counts=12)
    assert len({os.path.getsize(path) for path in swapped}) == 1
    assert jb.Tars(swapped, counts=12).fingerprint() != alike.fingerprint()
    moved = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved"))
    assert jb.Tars(moved, counts=12).fingerprint() == alike.fingerprint()
    write_counted(tmp_path, odd={30: {"txt": bytes(20_000)}})
    with pytest.raises(ValueError, match="other data"):
        jb.Loader(jb.Tars(tmp_path, counts=[12, 12, 7]), 4).load_state_dict(state)
