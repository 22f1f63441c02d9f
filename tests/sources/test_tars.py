import io
import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.formats import tar
from tests.helpers import read_all, write_files


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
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


@pytest.mark.skipif(shutil.which("tar") is None, reason="needs tar")
def test_a_folder_packed_by_tar_in_any_order(tmp_path):
    files = {"a.jpg": b"A", "b.cls": b"1", "._a.jpg": b"?", "README": b"?", "a.cls": b"0"}
    write_files(tmp_path, files | {"b.json": b"{}"})
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    names = [f"./{name}" for name in [*files, "b.jpg", "b.json"]]
    subprocess.run(["tar", "cf", "s.tar", *names], cwd=tmp_path, check=True)
    fields = {name: values.tolist() for name, values in read_all(jb.Tars(tmp_path)).items()}
    assert fields == {"name": ["a", "b"], "label": [0, 1], "jpg": [b"A"] * 2, "json": [None, b"{}"]}


def test_the_index_is_made_once_and_a_read_fetches_only_its_sample(web):
    samples = write_shards(web.folder, size=600_000)
    jb.Tars(f"{web.url}/*.tar")
    for entry in web.folder.parent.glob("cache/*/*"):
        if not entry.read_bytes().startswith(b'[[["v1.0/'):  # all but the indexes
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
