"""Uses an installed jaxbatch that has no extras: the command, and a loader over each source."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np

import jaxbatch as jb


def command(*args):
    program = Path(sys.executable).with_name("jaxbatch")
    return subprocess.run([program, *args], capture_output=True, text=True)


def main():
    package = Path(jb.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    assert (package / "py.typed").exists()
    assert (package / "__init__.pyi").exists()
    for name in jb.__all__:
        getattr(jb, name)

    rows = [np.arange(length) for length in range(1, 6)]
    Path("features").mkdir()
    with jb.ShardWriter("tokens.h5") as writer:
        for row in rows:
            writer.add(row)
            np.save(f"features/{len(row)}.npy", row)
    np.savez("arrays.npz", x=np.arange(5))
    with h5py.File("arrays.h5", "w") as file:
        file["x"] = np.arange(5)
    np.arange(11, dtype=np.uint16).tofile("flat.bin")
    with tarfile.open("shard.tar", "w") as shard:
        shard.add("features")
    sources = [
        *(jb.Arrays(name, cache_bytes=0) for name in ("arrays.npz", "arrays.h5")),
        jb.Records(rows, width=5),
        jb.FileBlocks("features"),
        jb.Sequences(rows),
        jb.NpyFolder("features"),
        jb.TokenShards("tokens.h5"),
        jb.TokenFile("flat.bin", 2, dtype="uint16"),
        jb.Tars("shard.tar"),
        jb.Windows(np.arange(7), 3),
        jb.map_rows(jb.Files("features", label=None), lambda row, rng: {"x": len(row["data"])}),
        jb.mix([{"x": [1, 2]}, {"x": [3, 4, 5]}]),
    ]
    for source in sources:
        assert sum(int(batch.valid.sum()) for batch in jb.Loader(source, 2)) == 5, source
    packed = jb.Loader(jb.TokenShards("tokens.h5"), 3, pack=5, transform=jb.mlm_inputs)
    assert packed[0]["attention_mask"].all()
    loader = jb.Loader(sources[0], 2)
    assert loader.resident()[4]["x"].tolist() == loader[4]["x"].tolist()
    assert jb.mean_std(loader, channel_axis=None)[0] == 2
    jb.save_pickle(dict(loader[0]), "batch.pkl")
    assert jb.load_pickle("batch.pkl")["x"].tolist() == loader[0]["x"].tolist()
    with jb.mini_tf.Session() as session:
        assert session.run(jb.mini_tf.constant(2) + 3) == 5

    for path in ("features", "tokens.h5", "arrays.npz"):
        assert json.loads(command("inspect", path, "--json").stdout)["rows"] == 5


if __name__ == "__main__":
    main()
