"""Every source on each of its storage routes, the loaders to try on it, and what is compared.

The same code runs on the release and on the present tree, so it uses only the public API. Paths are
relative to a working folder that `data.write_all` has filled.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import jax
import numpy as np
import pandas as pd

import jaxbatch as jb
from tests.released import data
from tests.released.data import IDS, LENGTHS, ROWS, SMALL, TEXT

RECORD = Path(__file__).parent.parent / "data" / "released.json"
BATCHES = 4  # the last two of the first epoch, and the first two of the next

LOADERS = {
    "shuffle": {},
    "sequential": {"order": "sequential"},
    "blocks": {"order": jb.BlockShuffle(window=2)},
    "default blocks": {"order": jb.BlockShuffle()},
    "balanced": {"order": jb.Balanced("label")},
    "by file": {"order": jb.Balanced("file")},
    "buckets": {"buckets": [6, 12]},
    "best buckets": {"buckets": 2},
    "block buckets": {"buckets": [6, 12], "order": jb.BlockShuffle(window=2)},
    "budget": {"batch_size": jb.Budget(24, multiple_of=2), "buckets": [6, 12]},
    "packed": {"batch_size": 2, "pack": 12},
    "cropped": {"buckets": [6], "too_long": "crop"},
    "dropped": {"buckets": [6], "too_long": "drop", "padding_side": "left"},
    "one width": {"buckets": 1},
    "long crops": {"buckets": [600], "too_long": "crop"},
}
FIXED = ("shuffle", "blocks")
RAGGED = ("buckets", "block buckets", "packed")
EVERY_RAGGED = (*RAGGED, "best buckets", "budget", "cropped", "dropped")


class Case(NamedTuple):
    """A source to record.

    Attributes:
        make: Returns the source. If `stored`, it takes a prefix for its paths, and cache options.
        loaders: Keys of `LOADERS`.
    """

    make: Callable
    loaders: tuple[str, ...] = FIXED
    stored: bool = False


def stored(kind, paths, *args, loaders=FIXED, then=lambda source: source, **options):
    """Returns the case of `then(kind(paths, *args, **options))`."""

    def make(root="", **cache):
        where = root + paths if isinstance(paths, str) else [root + path for path in paths]
        return then(kind(where, *args, **options, **cache))

    return Case(make, loaders, stored=True)


class Squares:
    """A user's own source, with the optional members that reach a state."""

    block_rows, classes = (4, 11, 6, 9), ("even", "odd")

    def __len__(self):
        return ROWS

    def read(self, rows):
        return {"square": rows**2, "label": rows % 2}

    def fingerprint(self):
        return "squares"


def _frames(root, **cache):
    folder = root.removesuffix("frames")
    labels = {"labels": folder + "truth", "mapping": folder + "mapping.txt"}
    return jb.NpyFolder(root, axis=1, stride=2, **labels, **cache)


def _over(outer, inner):
    """Returns a decoding source's constructor that opens its files with `inner`."""
    return lambda paths, *args, inner_options=None, **options: outer(
        inner(paths, **inner_options or {}, **{k: options[k] for k in options if "cache" in k}),
        *args,
        **options,
    )


def _first_bytes(source):
    def start(row, rng):
        return {**row, "start": np.frombuffer(row["data"][:8], np.uint8)}

    return jb.map_rows(source, start)


def _jitter(row, rng):
    return {"x": row["x"] + np.float32(rng.bit_generator.random_raw() % 64), "label": row["label"]}


def _tokenize(row, rng):
    return {"ids": list(row["text"].encode()[3:]), "label": row["label"]}


def _sequences():
    return jb.Sequences({"ids": IDS, "label": SMALL["label"], "text": TEXT}, fill={"ids": -1})


def _records():
    return [{"ids": ids, "meta": {"row": row}, "text": TEXT[row]} for row, ids in enumerate(IDS)]


def _paths(folder):
    return {"file": sorted(path.as_posix() for path in Path(folder).glob("*/*"))}


def _parquet(root="", **cache):
    return jb.Table(root + "tables/parts/*.parquet", label="kind", **cache)


def _joined(root="", **cache):
    return jb.concat([jb.Arrays(root + "arrays/npz/*.npz", **cache), SMALL])


def _mixed(root="", **cache):
    parts = [jb.TokenFile(f"{root}tokens/parts/{stem}.bin", 8, dtype="uint16", **cache)
             for stem in data.PARTS]  # fmt: skip
    return jb.mix(parts)


LABELLED = (*FIXED, "balanced")
KIND = {"label": "kind"}
SIZE = (6, 8)
SOUND = ("one width", "long crops")

CASES = {
    "Arrays in memory": Case(lambda: jb.Arrays(SMALL | {"text": TEXT}), (*LABELLED, "sequential")),
    "Arrays of many rows": Case(lambda: jb.Arrays({"x": np.arange(1001)})),
    "Arrays memmap": Case(lambda: jb.Arrays({"x": np.load("arrays/x.npy", mmap_mode="r")})),
    "Arrays h5py dataset": Case(lambda: jb.Arrays({"x": h5py.File("arrays/gzip.h5")["x"]})),
    **{
        f"Arrays {name}": stored(jb.Arrays, f"arrays/{name}")
        for name in [
            *["x.npy", "fortran.npy", "big_endian.npy", "structured.npy"],
            *["plain.npz", "text.npz", "contiguous.h5", "chunked.h5", "lzf.h5", "tiled.h5"],
            *["groups.h5", "npz/*.npz", "h5/"],
        ]
    },
    **{
        f"Arrays {name}": stored(jb.Arrays, f"arrays/{name}", loaders=(*FIXED, "default blocks"))
        for name in ["compressed.npz", "gzip.h5"]
    },
    "Arrays ragged.h5": stored(jb.Arrays, "arrays/ragged.h5", loaders=RAGGED),
    "Arrays renamed": stored(jb.Arrays, "arrays/groups.h5", fields={"y": "inner/x"}),
    "Arrays patterns": stored(jb.Arrays, ["arrays/npy/x_*.npy", "arrays/npy/label_*.npy"]),
    "Arrays listed": stored(jb.Arrays, ["arrays/npz/s-10.npz", "arrays/npz/s-1.npz"]),
    "Sequences": Case(_sequences, (*EVERY_RAGGED, "balanced")),
    "Sequences on axis 1": Case(
        lambda: jb.Sequences([np.stack([ids, -ids]) for ids in IDS], axis=1), RAGGED
    ),
    "Sequences of pairs": Case(
        lambda: jb.Sequences({"source": IDS, "target": IDS[::-1]}), ("best buckets",)
    ),
    "NpyFolder classes": stored(
        jb.NpyFolder, "clips", label="folder", loaders=(*RAGGED, "balanced")
    ),
    "NpyFolder numbered": stored(jb.NpyFolder, "numbered_clips", label="folder", loaders=RAGGED),
    "NpyFolder frames": stored(_frames, "frames", loaders=EVERY_RAGGED),
    "NpyFolder names": stored(
        jb.NpyFolder,
        "frames",
        axis=1,
        names=[f"s-{row * 5 % 14}" for row in range(13)],
        loaders=("one width",),
    ),
    "FileBlocks": stored(jb.FileBlocks, "files", block_size=8, loaders=(*LABELLED, "by file")),
    "FileBlocks classes": stored(jb.FileBlocks, "files", block_size=8, label="folder"),
    "FileBlocks numbered": stored(jb.FileBlocks, "numbered_files", block_size=8, label="folder"),
    "FileBlocks large": stored(jb.FileBlocks, "large_files", loaders=(*FIXED, "default blocks")),
    "Files": stored(jb.Files, "files", loaders=LABELLED),
    "Files numbered": stored(jb.Files, "numbered_files"),
    "Files extensions": stored(jb.Files, "files", label="extension"),
    "Files chosen": stored(jb.Files, "files", classes=["a", "2", "10"], unknown="skip"),
    "Files pattern": stored(jb.Files, "files", pattern="s-*", label=None, then=_first_bytes),
    "TokenFile bin": stored(jb.TokenFile, "tokens/one.bin", 8, dtype="uint16"),
    "TokenFile npy": stored(jb.TokenFile, "tokens/one.npy", 8),
    "TokenFile llm.c": stored(jb.TokenFile, "tokens/llmc.bin", 8),
    "TokenFile Megatron": stored(jb.TokenFile, "tokens/megatron.bin", 8),
    "TokenFile parts": stored(
        jb.TokenFile, "tokens/parts", 8, dtype="uint16", loaders=(*FIXED, "by file")
    ),
    "TokenFile large": stored(jb.TokenFile, "tokens/large/*.npy", 1000),
    "TokenShards": stored(jb.TokenShards, "shards/*.h5", loaders=EVERY_RAGGED),
    "TokenShards gzip": stored(jb.TokenShards, "legacy_shard.h5", loaders=RAGGED[:2]),
    "Tars": stored(jb.Tars, "tars/*.tar", loaders=(*RAGGED, "balanced")),
    "Tars gzip": stored(jb.Tars, "gzipped_tars/*.tar.gz", loaders=RAGGED),
    "Tars large": stored(jb.Tars, "large_tars"),
    "Table Parquet": stored(
        jb.Table, "tables/one.parquet", **KIND, loaders=(*EVERY_RAGGED, "balanced")
    ),
    **{
        f"Table {name}": stored(jb.Table, f"tables/{name}", **KIND, loaders=RAGGED[:2])
        for name in ["plain.parquet", "file.arrow", "zstd.arrow", "stream.arrow", "parts/", "hive/"]
    },
    "Table fields": stored(
        jb.Table,
        "tables/one.parquet",
        fields=["meta", "count"],
        label="grade",
        dtypes={"count": "float32"},
    ),
    "Table nested": stored(
        jb.Table, "tables/nested.parquet", missing={"gaps": -1}, loaders=RAGGED[:2]
    ),
    **{
        f"Table {name}": stored(jb.Table, f"tables/{name}", **KIND)
        for name in ["one.csv", "one.tsv", "commas.csv", "csv/*.csv"]
    },
    "Table in memory": Case(lambda: jb.Table(data.table(), **KIND, fill={"ids": 7}), RAGGED),
    "Table dict": Case(lambda: jb.Table({"ids": IDS, "text": TEXT}), RAGGED[:2]),
    "Table pandas": Case(
        lambda: jb.Table(pd.DataFrame({"n": LENGTHS, "kind": data.CLASSES[1:] * 10}), **KIND)
    ),
    "Images center": stored(jb.Images, "pictures", SIZE, loaders=LABELLED),
    "Images random": stored(jb.Images, "pictures", SIZE, crop="random"),
    "Images grey": stored(jb.Images, "pictures", 5, crop="stretch", channels=1, label=None),
    "Images of Files": stored(_over(jb.Images, jb.Files), "pictures", SIZE, crop="random"),
    "Images of Tars": stored(_over(jb.Images, jb.Tars), "pictures.tar", SIZE, crop="random"),
    "Images of Table": stored(
        _over(jb.Images, jb.Table), "pictures.parquet", SIZE, crop="random", inner_options=KIND
    ),
    "Images of paths": Case(lambda: jb.Images(jb.Table(_paths("pictures")), SIZE, field="file")),
    "Audio WAV": stored(jb.Audio, "waves", 8000, loaders=EVERY_RAGGED),
    "Audio resampled": stored(jb.Audio, "sounds", 8000, loaders=SOUND),
    "Audio of Tars": stored(_over(jb.Audio, jb.Tars), "sounds.tar", 8000, loaders=SOUND),
    "Audio of Table": stored(
        _over(jb.Audio, jb.Table), "sounds.parquet", 8000, inner_options=KIND, loaders=SOUND
    ),
    "Audio of paths": Case(
        lambda: jb.Audio(jb.Table(_paths("waves")), 8000, field="file"), RAGGED[:1]
    ),
    "Windows array": Case(lambda: jb.Windows(np.arange(1500), 5, stride=2)),
    "Windows list": Case(lambda: jb.Windows([SMALL["x"], SMALL["x"][:2], SMALL["x"][9:]], 5)),
    "Windows source": Case(lambda: jb.Windows(Squares(), 5)),
    "Windows CSV": stored(jb.Windows, "series/newest_first.csv", 5),
    "Windows by": stored(jb.Windows, "series/shops.parquet", 3, by="shop", time="day"),
    "Windows files": stored(jb.Windows, "series/npy/*.npy", 3),
    "Windows gzip": stored(jb.Windows, "arrays/gzip.h5", 3, stride=2),
    "Records tuples": Case(
        lambda: jb.Records([*zip(*SMALL.values(), strict=True)], fields=["x", "label"]), LABELLED
    ),
    "Records lengths": Case(lambda: jb.Records(_records(), lengths=LENGTHS), RAGGED),
    "Records width": Case(lambda: jb.Records(_records(), width=12)),
    "own source": Case(Squares, LABELLED),
    "subset": Case(
        lambda *root, **cache: jb.subset(_parquet(*root, **cache), [*range(29, 8, -1), 3, 4, 4]),
        RAGGED,
        stored=True,
    ),
    "subset by mask": stored(
        jb.Arrays, "arrays/gzip.h5", then=lambda s: jb.subset(s, np.arange(len(s)) % 7 < 4)
    ),
    "concat": Case(_joined, LABELLED, stored=True),
    "concat ragged": Case(lambda: jb.concat([_parquet(), jb.subset(_parquet(), [5, 1])]), RAGGED),
    "split rows": Case(lambda: jb.split(_parquet(), 0.3, seed=2)[0], RAGGED),
    "split stratified": Case(lambda: jb.split(SMALL, 0.4, stratify="label")[1]),
    "split by text": Case(lambda: jb.split(_sequences(), 0.3, by="text")[0], RAGGED[:1]),
    "split stable": stored(jb.Files, "files", then=lambda s: jb.split(s, 0.2, stable=True)[0]),
    "split stable Tars": stored(
        jb.Tars, "tars", then=lambda s: jb.split(s, 0.3, stable=True)[0], loaders=RAGGED[:1]
    ),
    "split blocks": stored(
        jb.FileBlocks, "files", block_size=8, then=lambda s: jb.split(s, 0.3)[1]
    ),
    "split tokens": stored(
        jb.TokenFile,
        "tokens/parts",
        8,
        dtype="uint16",
        then=lambda s: jb.split(s, 0.3, by="file")[0],
    ),
    "split time": Case(lambda: jb.split(jb.Windows(SMALL, 3), 0.3)[0]),
    "split series": stored(jb.Windows, "series/npy/*.npy", 3, then=lambda s: jb.split(s, 0.3)[0]),
    "split Images": stored(jb.Images, "pictures", SIZE, then=lambda s: jb.split(s, 0.2)[0]),
    "folds": Case(lambda: jb.folds(SMALL, 3, stratify="label", seed=1)[1][0]),
    "map_rows random": stored(
        jb.Arrays, "arrays/npz/*.npz", then=lambda s: jb.map_rows(s, _jitter)
    ),
    "map_rows width": Case(lambda: jb.map_rows(_parquet(), _tokenize, width=12)),
    "map_rows ragged": Case(
        lambda: jb.map_rows(_sequences(), lambda row, rng: {"ids": row["ids"][::-1]}), RAGGED
    ),
    "mix": Case(_mixed, stored=True),
}


def loader_of(source, name):
    return jb.Loader(source, **{"batch_size": 4, "seed": 3} | LOADERS[name])


def describe(source):
    """Returns what a source tells of itself, and hashes of some rows, host fields included."""
    rows = source.read(np.linspace(0, len(source) - 1, min(len(source), ROWS)).astype(np.int64))
    facts = {"rows": len(source), "classes": ascii(getattr(source, "classes", None))}
    return facts | {name: _digest(rows[name]) for name in sorted(rows) if name not in TOLERANCES}


# The last bits of these fields vary with the decoders' releases and with the processor.
TOLERANCES = {"image": 3, "audio": 0.01}


def observe(loader):
    """Returns a hash of each part of the next batches, and some values of each decoded field."""
    parts = {}
    for batch in loader.stream(stop=loader.step + BATCHES):
        members = {".index": batch.index, ".valid": batch.valid}
        members[".rngs"] = jax.random.key_data(batch.rngs)
        for name, value in [*batch.items(), *members.items()]:
            parts.setdefault(name, []).append(np.asarray(value))
        for name in sorted(batch.keys()):
            for mask in _mask(batch, name):
                parts.setdefault(".masks", []).append(mask)
    hashes, values = {}, {}
    for name, arrays in sorted(parts.items()):
        if name in TOLERANCES:
            flat = np.concatenate([array.ravel() for array in arrays])
            some = flat[np.arange(48) * 7919 % len(flat)]  # a prime, so as to meet every axis
            values[name] = [round(value, 3) for value in some.tolist()]
            arrays = [np.zeros_like(array) for array in arrays]
        hashes[name] = _digest(arrays)
    return hashes, values


def _mask(batch, name):
    """Returns a list with the field's mask, or an empty one if it is not variable-length."""
    try:
        return [np.asarray(batch.mask_of(name))]
    except ValueError:
        return []


def _digest(rows):
    hasher = hashlib.sha256()
    for row in rows:
        if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "biufM":
            hasher.update(f"{row.dtype.name}{row.shape}".encode())
            hasher.update(row.astype(row.dtype.newbyteorder("<")).tobytes())
        elif isinstance(row, bytes):
            hasher.update(b"%d:%b" % (len(row), row))
        else:
            hasher.update(ascii(np.asarray(row, object).tolist()).encode())
    return hasher.hexdigest()[:8]
