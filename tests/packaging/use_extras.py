"""Uses what one extra brings, or `all` of them. With `none`, each use must name its extra."""

import contextlib
import functools
import http.server
import importlib.metadata
import io
import json
import sys
import threading
import wave
from pathlib import Path

import h5py
import numpy as np

import jaxbatch as jb


def command(*args):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="jaxbatch")
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(errors := io.StringIO()),
    ):
        if script.load()(args):
            raise ImportError(errors.getvalue())


def images():
    Path("photos/teal").mkdir(parents=True)
    Path("photos/teal/a.jpg").write_bytes(b"\xff\xd8\xff")
    with contextlib.suppress(ImportError):
        from PIL import Image

        for name in "a.jpg", "b.png", "c.webp":
            Image.new("RGB", (40, 30), "teal").save(f"photos/teal/{name}")
    pixels = jb.Loader(jb.Images("photos", 8, crop="random"), 3)[0]["image"]
    assert np.abs(np.asarray(pixels, int) - [0, 128, 128]).max() < 5
    for name in "deep.tif", "deep.png":
        Image.new("I;16", (40, 30), 2880).save(name)
    options = {"path": "{id}.tif", "masks": {"mask": "{id}.png"}, "resize": 9, "dtype": "uint16"}
    row = jb.Images({"id": ["deep"]}, 8, **options)[0]
    assert (row["image"] == 2880).all()
    assert (row["mask"] == 2880).all()


def audio():
    Path("clips/hum").mkdir(parents=True)
    with wave.open("clips/hum/a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.full(8000, 2**14, "<i2").tobytes())
    with contextlib.suppress(ImportError):
        import soundfile

        for name in "b.flac", "c.mp3":
            soundfile.write(f"clips/hum/{name}", np.full(8000, 0.5), 8000)
    batch = jb.Loader(jb.Audio("clips", 16_000), 3)[0]
    assert np.abs(batch["audio"][:, 8000] - 0.5).max() < 0.05


def netcdf():
    with h5py.File("times.nc", "w") as file:
        file["time"] = [0, 36]
        file["time"].attrs["units"] = "hours since 2020-01-01"
    assert jb.Arrays("times.nc", dates=True)[1]["time"] == np.datetime64("2020-01-02T12")


def tables():
    Path("rows.csv").write_text("x;kind\n1,5;b\n2,5;a\n")
    batch = jb.Loader(jb.Table("rows.csv", label="kind"), 2, order="sequential")[0]
    assert (batch["x"].tolist(), batch["label"].tolist()) == ([1.5, 2.5], [1, 0])
    import pyarrow.parquet

    rows = pyarrow.table({"ids": [[1], [2, 3]], "text": ["a", "b"]})
    pyarrow.parquet.write_table(rows, "rows.parquet")
    table = jb.Table("rows.parquet")
    assert jb.Loader(table, 2, order="sequential")[0]["ids"].tolist() == [[1, 0], [2, 3]]
    assert table[1]["text"] == "b"
    lines = b'{"m": {"a": 1}}\n' * 300_000 + b'{"m": {"b": 2, "a": 3}}'
    Path("rows.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", True))
    table = jb.Table("rows.jsonl.zst", missing={"m/b": 0}, cache_dir=False)
    assert (table[0], table[-1]) == ({"m/a": 1, "m/b": 0}, {"m/a": 3, "m/b": 2})


def records():
    folder = Path(__file__).parents[1] / "data" / "tfds"
    assert jb.TFExamples(folder / "plain.tfrecord.gz")[3]["ids"].tolist() == [-1, 300, 2**31 - 1]
    source = jb.TFExamples(folder / "array_record", split="test", fields=["id", "label"])
    assert sorted(jb.Loader(source, 2)[0]["id"].tolist()) == [5, 6]


def zarr():
    Path("wind.zarr").mkdir()
    facts = {"zarr_format": 2, "shape": [4], "chunks": [4], "dtype": "|u1", "order": "C"}
    facts |= dict.fromkeys(["compressor", "fill_value", "filters"])
    Path("wind.zarr/.zarray").write_text(json.dumps(facts))
    Path("wind.zarr/0").write_bytes(bytes([3, 1, 4, 1]))
    (values,) = jb.Arrays("wind.zarr").read([2, 0]).values()
    assert values.tolist() == [4, 3]
    import xarray

    xarray.Dataset({"x": ("time", [1.0, 2.0, 4.0])}).to_zarr("x.zarr", zarr_format=2)
    assert jb.Windows("x.zarr", {"x": [0, 2]})[0]["x"].tolist() == [1, 4]


def remote():
    np.save("x.npy", np.arange(5))
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = jb.Arrays(f"http://127.0.0.1:{server.server_port}/x.npy")
        assert jb.Loader(source, 5, order="sequential")[0]["x"].tolist() == [0, 1, 2, 3, 4]
        server.shutdown()


def plot():
    np.savez("digits.npz", x=np.ones((4, 8, 8)), y=np.arange(4))
    command("inspect", "digits.npz", "--plot", "plot.png")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def tokenizers():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "some", "text"]
    model = {"type": "WordPiece", "vocab": {word: number for number, word in enumerate(words)}}
    model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model["max_input_chars_per_word"] = 100
    spec = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    Path("tokenizer.json").write_text(json.dumps(spec | {"added_tokens": []}))
    Path("text.txt").write_text("some text\nsome text\n\n" * 20)
    command("prepare", "text.txt", "out", "--tokenizer", "tokenizer.json", "--flat", "--eos=[SEP]")
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == len(words)
    assert jb.Loader(jb.TokenFile("out/train", 4), 1, order="sequential")[0]["tokens"][0, 0] == 5
    chats = jb.Records([{"prompt": "some", "completion": "text"}])
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    row = jb.tokenize(chats, "tokenizer.json", chat_template=template, cache_dir=False)[0]
    assert (row["input_ids"].tolist(), row["loss_mask"].tolist()) == ([5, 6], [False, True])


def orbax():
    import orbax.checkpoint as ocp

    loader, resumed, last = (jb.Loader({"x": np.arange(9)}, 2) for _ in range(3))
    loader.step = 3
    with ocp.CheckpointManager(Path("steps").resolve()) as manager:
        manager.save(3, args=ocp.args.StandardSave({"loader": loader.state_dict()}))
        manager.wait_until_finished()
        resumed.load_state_dict(manager.restore(3)["loader"])
    ocp.v1.save_checkpointables(Path("v1").resolve(), {"loader": resumed})
    ocp.v1.load_checkpointables(Path("v1").resolve(), {"loader": last})
    assert last.step == 3


USES = {
    use.__name__: use
    for use in (images, audio, netcdf, tables, records, zarr, remote, plot, tokenizers, orbax)
}


def error_of(use):
    try:
        use()
    except ImportError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    if (extra := sys.argv[1]) == "none":
        for name in USES.keys() - {"orbax"}:  # which only the user's own code imports
            assert f"[{name}]" in (message := error_of(USES[name])), (name, message)
    else:
        for name in USES if extra == "all" else [extra]:
            USES[name]()
