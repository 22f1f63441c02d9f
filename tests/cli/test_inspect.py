import collections
import contextlib
import io
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from tests.corpora import random_tables, write_lines, write_tokenizer
from tests.helpers import DATA, random_instances, run_command, run_python, write_files, write_shard
from tests.shards import instances

pytestmark = pytest.mark.usefixtures("sample_files")


def run(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        return run_command("inspect", *arguments), out.getvalue(), err.getvalue()


def report_of(*arguments):
    status, out, _ = run(*arguments, "--json")
    report = json.loads(out)
    assert status == bool(report["faults"])
    return report


def faults_of(*arguments):
    faults = report_of(*arguments)["faults"]
    assert all(fault["cause"][:40] in run(*arguments)[1] for fault in faults[:1])
    return {os.path.relpath(fault["path"]): fault["cause"] for fault in faults}


def pasted(*arguments):
    """Runs the lines at the end of the text."""
    status, out, _ = run(*arguments)
    assert status == 0
    exec(out.split("Load it with:")[1], namespace := {})
    return namespace["loader"]


def prepare(out):
    corpus = write_lines(Path("tables.jsonl"), random_tables(30))
    jb.prepare(corpus, out, tokenizer=write_tokenizer(Path("tokenizer.json")), epochs=3)


@pytest.mark.parametrize(
    ("path", "kind", "rows"),
    [
        ("features", "sequences", 20),
        (".", "sequences", 20),
        ("corpus/", "files", 560),
        ("tokens.h5", "tokens", 40),
        ("tok*.h5", "tokens", 40),
        ("train.npz", "arrays", 600),
    ],
)
def test_each_kind_is_recognised_and_its_lines_run(path, kind, rows):
    report, loader = report_of(path), pasted(path)
    assert (report["kind"], report["rows"], len(loader.source)) == (kind, rows, rows)
    assert len(list(loader)) == -(-rows // loader.batch_size)


def test_the_json_keeps_all_that_version_1_had():
    report, old = (
        report_of("features", "--stats"),
        json.loads((DATA / "inspect_v1.json").read_text()),
    )
    assert report["version"] == old["version"]
    for key in (
        "path",
        "kind",
        "files",
        "rows",
        "fields",
        "lengths",
        "buckets",
        "packed",
        "faults",
    ):
        assert report[key] == old[key]
    assert report.keys() >= old.keys()
    assert report["classes"][0].keys() >= old["classes"][0].keys()
    assert report["stats"]["features"].keys() >= old["stats"]["features"].keys()


def test_the_figures_are_those_of_numpy_and_of_a_loader():
    report = report_of("features", "--stats")
    frames = np.concatenate([np.load(p) for p in Path("features").iterdir()], 1).astype(float)
    np.testing.assert_allclose(report["stats"]["features"]["mean"], frames.mean(1), 1e-12)
    np.testing.assert_allclose(report["stats"]["features"]["std"], frames.std(1), 1e-12)
    words = [word for path in Path("groundTruth").iterdir() for word in path.read_text().split()]
    assert {c["name"]: c["count"] for c in report["classes"]} == collections.Counter(words)
    source, lengths = jb.NpyFolder("features", axis=1), range(5, 65, 3)
    for entry in report["buckets"]:
        widths = jb.Loader(source, 1, buckets=entry["buckets"]).widths
        cells = sum(min(width for width in widths if width >= length) for length in lengths)
        assert (tuple(entry["widths"]), entry["padding"]) == (widths, 1 - sum(lengths) / cells)
    assert report["packed"]["rows"] == len(jb.Loader(source, 1, pack=62))


def test_stats_leave_out_the_zeros_after_a_file_and_cover_every_read(monkeypatch):
    monkeypatch.setattr("jaxbatch.sources.core.probing._CHUNK_BYTES", 100)
    files = np.frombuffer(b"".join(path.read_bytes() for path in Path("corpus").iterdir()), "u1")
    tokens = [token for row in instances("tokens.h5") for token in row["token_ids"]]
    for path, values in ("corpus", files), ("tokens.h5", tokens):
        (stats,) = report_of(path, "--stats")["stats"].values()
        np.testing.assert_allclose(stats["mean"] + stats["std"], [np.mean(values), np.std(values)])


@pytest.mark.parametrize(
    ("shape", "flags", "axis"),
    [((8, 8, 3), [], 3), ((3, 8, 8), [], 1), ((5,), [], 1), ((6, 7), ["--channel-axis=-2"], 1)],
)
def test_channels(shape, flags, axis):
    x = 1e9 + np.random.default_rng(0).random((10, *shape))  # float32 would lose the deviation
    np.save("x.npy", x)
    stats = report_of("x.npy", "--stats", *flags)["stats"]["x"]
    expected = np.moveaxis(x - 1e9, axis, 0).reshape(x.shape[axis], -1).std(1)
    np.testing.assert_allclose(stats["std"], expected, 1e-6)


def test_the_time_axis_comes_from_the_shapes_or_else_the_labels():
    os.makedirs("set/poses")
    for number in range(3):
        np.save(f"set/poses/{number}.npy", np.zeros((3, 25, 10 + number)))
    assert pasted("set/poses").source.time_axes == {"features": 2}
    for number in range(3):
        np.save(f"set/poses/{number}.npy", np.zeros((3, 25, 40)))
        write_files(Path("set/groundTruth"), {f"{number}.txt": b"4\n" * 25})
    assert pasted("set/poses").source.time_axes == {"features": 1, "labels": 0}
    assert pasted("set/poses", "--no-labels", "--axis", "-1").widths == (40,)


def test_flags_override_the_guesses():
    os.rename("groundTruth", "truth")
    write_files(Path("groundTruth"), {"of another set.txt": b"1"})
    os.rename("mapping.txt", "ids.txt")
    assert report_of("features")["classes"] is None
    assert (
        pasted("features", "--labels", "truth", "--mapping", "ids.txt").source.classes[2] == "wave"
    )
    assert pasted("features", "--kind", "files").source.classes == ("npy",)
    write_files(Path("pets"), {"cat/a.jpg": b"1", "dog/a.jpg": b"2", "dog/.hidden": b"3"})
    assert pasted("pets").source.classes == ("cat", "dog")
    assert pasted("pets", "--label", "extension").source.classes == ("jpg",)
    np.savez("two.npz", a=np.ones(3), b=[1, 1, 0], other=np.ones(2))
    assert "fields=" in run("two.npz")[1]
    classes = report_of("two.npz", "--fields", "a", "b", "--label", "b")["classes"]
    assert [entry["count"] for entry in classes] == [1, 2]


def test_every_bad_sequence_is_listed():
    Path("features/S00.npy").write_bytes(Path("features/S00.npy").read_bytes()[:-1])
    np.save("features/S01.npy", np.zeros((7, 8)))
    np.save("features/S02.npy", np.full((6, 11), np.nan))
    np.save("features/S03.npy", np.full((6, 14), 1e300))
    Path("groundTruth/S04.txt").write_text("wlak\n" * 17)
    os.remove("groundTruth/S05.txt")
    causes = ["truncated", "shape (7, 8)", "NaN", "overflow", "'walk'", "S05.txt' cannot be read"]
    faults = faults_of("features", "--stats")
    assert list(faults) == [f"features/S0{number}.npy" for number in range(6)]
    assert all(cause in said for cause, said in zip(causes, faults.values(), strict=True))
    for path in faults:
        os.remove(path)
    assert len(pasted("features").source) == 14
    Path("mapping.txt").write_text("0 rest\nwalk\n")
    for path in Path("features").iterdir():
        path.write_bytes(b"")
    assert len(faults_of("features")) == 14
    np.save("features/S19.npy", np.zeros((6, 62)))
    assert "line 2" in faults_of("features")["mapping.txt"]


def test_every_bad_shard_is_listed():
    os.mkdir("shards")
    for name in "abcde":
        write_shard(f"shards/{name}.h5", random_instances(20 * (name != "e")))
    os.truncate("shards/a.h5", 1_000)
    with h5py.File("shards/b.h5", "r+") as one, h5py.File("shards/d.h5", "r+") as other:
        one["masked_lm_positions"][-1] = 999
        del other["sequences"]
    assert list(faults_of("shards")) == ["shards/a.h5", "shards/b.h5", "shards/d.h5"]
    assert report_of("shards")["rows"] == 20


def test_a_prepared_folder_is_checked_whole_and_loaded_by_epoch():
    prepare("out[1]")
    report = report_of("out[1]")
    assert (report["files"], report["rows"], len(pasted("out[1]").source)) == (4, 28, 28)
    os.remove("out[1]/train/epoch_1.shard0.h5")
    os.truncate("out[1]/dev/epoch_0.shard0.h5", 100)
    assert [Path(path).parent.name for path in faults_of("out[1]")] == ["dev", "train"]
    os.remove("out[1]/config.json")
    assert "out[1]/config.json" in faults_of("out[1]")


def test_data_that_is_no_source_is_a_fault():
    os.mkdir("empty")
    np.save("wide.npy", np.array([1, 2**40]))
    Path("a.npy").write_bytes(b"Hello.")
    causes = {"empty": "no files", "wide.npy": "wrap"}
    for path, cause in (causes | {"corpus/0.jpg": "not a picture", "a.npy": "not an .npy"}).items():
        assert cause in faults_of(path, "--stats")[path]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "does not exist"),
        ("features --mapping gone", "does not exist"),
        ("features --axis 2", "--axis must be from -2 to 1"),
        ("features --stats --channel-axis 2", "must be one of [1]"),
        ("features --channel-axis 1", "without --stats"),
        ("features --kind arrays", "is not a file"),
        ("features --plot gone/a.png", "folder that exists"),
        ("corpus/*.txt --kind files", "is a pattern"),
        ("corpus --axis 0", "--axis does not apply to files"),
        ("corpus --label size", "Unknown label"),
        ("train.npz --fields z", "Unknown field 'z'"),
        ("train.npz --label x", "Those are ['y']"),
    ],
)
def test_bad_usage(arguments, message):
    status, out, err = run(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_control_characters_are_escaped_everywhere(capsys):
    name = "a\x1b[2J\n\x7f\x9b\u202e'"
    shutil.copytree("features", name)
    assert len(pasted(name).source) == 20
    Path(name, f"{name}.npy").write_bytes(b"")
    assert run_command("inspect", name, name) == 2
    printed = [capsys.readouterr().err, run(name + "x")[2], *run(name)[1:], run(name, "--json")[1]]
    for text in printed:
        assert text.replace("\n", "").isprintable()
        assert "[2J\\n" in text


@pytest.mark.parametrize(("path", "panels"), [("features", 2), ("corpus", 1), ("images.npz", 2)])
def test_plots(path, panels):
    image = pytest.importorskip("matplotlib.image")
    write_files(Path("corpus"), {"a.$^$猫": b"1"})
    np.savez("images.npz", x=np.arange(960).reshape(5, 3, 8, 8), y=np.arange(5))
    assert run(path, "--plot", "plot.png")[0] == 0
    pixels = image.imread("plot.png")
    assert len(pixels) == 385 * panels
    assert all(np.ptp(p[..., :3], axis=-1).mean() > 0.02 for p in np.split(pixels, panels))


def test_a_plot_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = run("features", "--plot", "a.png")
    assert (status, ".[plot]" in err) == (2, True)


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=3).__next__)
    assert run("features")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_command("inspect", "features")
    assert "Checking" in capsys.readouterr().err


def test_help_imports_nothing_slow():
    code = """
        import contextlib, runpy, sys

        sys.argv[1:] = ["inspect", "--help"]
        with contextlib.suppress(SystemExit):
            runpy.run_module("jaxbatch", run_name="__main__")
        assert not {"numpy", "tqdm", "jaxbatch.inspection"} & sys.modules.keys()
    """
    assert "--stats" in run_python(code)


@pytest.mark.parametrize("path", ["features", "tokens.h5"])
def test_the_printed_padding_is_the_loaders(path):
    code, names = report_of(path)["code"], {}
    exec("\n".join(code), names)
    list(names["loader"])
    assert code[-1].endswith(f"# {names['loader'].stats.padding:.0%} padding")


def test_notes_say_what_the_lines_leave_out():
    write_shard("plain.h5", [{"token_ids": [5, 6]}])
    Path("features/S03.npy").unlink()
    np.savez("sets.npz", x_train=[1, 2], y_train=[0, 1], x_test=[3], y_test=[0], names=[*"abc"])
    notes = {"plain.h5": "jb.mask_tokens", "features": "no features: 'S03'"}
    notes |= {"sets.npz": "out: 'x_test', 'y_test', 'names'"}
    for path, note in notes.items():
        report = report_of(path)
        assert not report["faults"]
        assert note in " ".join(report["notes"])
        assert "mlm_inputs" not in report["code"][-1]


def test_a_folder_of_array_files_gets_directions(capsys):
    write_files(Path("sets"), {"notes.json": b"{}"})
    with h5py.File("sets/a.h5", "w") as file:
        file["x"] = [1]
    assert run_command("inspect", "sets") == 2
    assert "such as 'sets/a.h5'" in capsys.readouterr().err
