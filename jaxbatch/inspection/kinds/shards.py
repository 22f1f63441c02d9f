"""Token shards, alone or as `jaxbatch prepare` lays them out."""

import contextlib
import glob
import json
import os
from pathlib import Path

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5, shard_format
from jaxbatch.formats.shard_reader import ShardReader
from jaxbatch.inspection.found import Found, end_to_end
from jaxbatch.progress import Progress
from jaxbatch.sources.token_shards import TokenShards, shard_paths


def open_shards(found: Found, path: str) -> None:
    if is_prepared(path):
        files = [os.path.abspath(file) for file in sorted(Path(path).glob("*/epoch_*.h5"))]
        with found.blaming(os.path.join(path, "config.json")):
            files = list(dict.fromkeys(files + _planned(os.path.abspath(path))))
        path = os.path.join(glob.escape(path), "train", "epoch_0.*.h5")
        found.notes.append("All shards were checked. The figures are for train/epoch_0.")
        described = set(map(os.path.abspath, glob.glob(path)))
    else:
        files = list(shard_paths(path))
        described = set(files)
    found.files, found.call = len(files), f"jb.TokenShards({path!r})"
    found.measured, counts = ["input_ids"], {}
    for file in Progress(files, desc="Opening"):
        with found.blaming(file):
            if not os.path.isfile(file):
                raise DataError(f"{file!r} is missing. Restore it, or write it again.")
            counts[file] = len(ShardReader(file))
    if not found.faults and not any(counts[file] for file in described):
        raise DataError(f"There are no instances in {path!r}. Write the shards again.")
    if any(counts.values()):
        found.source = TokenShards(list(counts), cache_bytes=0)
        parts = end_to_end(list(counts), list(counts.values()))
        found.parts = [part._replace(described=part.path in described) for part in parts]


def is_shard(path: str) -> bool | None:
    """Returns `None` for a file that is not HDF5."""
    with contextlib.suppress(DataError), hdf5.opened(path) as file:
        return shard_format.SEQUENCE_OFFSETS in file or shard_format.MASKED_LM_OFFSETS in file
    return None


def is_prepared(path: str) -> bool:
    return any(Path(path).glob("train/epoch_*.shard*.h5"))


def _planned(root: str) -> list[str]:
    """Returns the shards that `jaxbatch prepare` says that it wrote."""
    path = os.path.join(root, "config.json")
    try:
        config = json.loads(Path(path).read_bytes())
        epochs = arguments.integer("epochs", config["epochs"], 1, 10**6)
        ranks = arguments.integer("world_size", config["world_size"], 1, 10**6 // epochs)
    except (OSError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DataError(
            f"{path!r} is missing or damaged ({error!r}), so shards may be missing too. "
            "Run jaxbatch prepare to its end."
        ) from None
    splits = [("dev", 0), *(("train", epoch) for epoch in range(epochs))]
    names = (f"{s}/epoch_{e}.shard{rank}.h5" for s, e in splits for rank in range(ranks))
    return [str(Path(root, name)) for name in names]
