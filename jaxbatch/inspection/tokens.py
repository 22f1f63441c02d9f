"""Opens token shards and flat token files, alone or as `jaxbatch prepare` lays them out."""

import bisect
import contextlib
import glob
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.inspection.dataset import Dataset, call_of, given
from jaxbatch.inspection.recognition import files_at, prepared_kind
from jaxbatch.sources.token_file import TokenFile
from jaxbatch.sources.token_shards import TokenShards

_USUAL_LENGTH = 1024


def open_shards(data: Dataset, path: str) -> None:
    """Opens HDF5 shards. Of a prepared folder, all are checked and the first epoch is described."""

    def make(paths: Any) -> TokenShards:
        if isinstance(paths, list) and (lost := [p for p in paths if not os.path.exists(p)]):
            raise DataError(f"{lost[0]!r} is missing. Restore it, or write it again.")
        return TokenShards(paths, cache_bytes=0)

    if prepared_kind(path) == "tokens":
        paths = [os.path.abspath(file) for file in sorted(Path(path).glob("*/epoch_*.h5"))]
        with data.blaming(os.path.join(path, "config.json")):
            paths = list(dict.fromkeys(paths + _planned_shards(os.path.abspath(path))))
        path = os.path.join(glob.escape(path), "train", "epoch_0.*.h5")
        data.notes.append("All shards were checked. The figures are for train/epoch_0.")
        described = set(map(os.path.abspath, glob.glob(path)))
        is_open = data.open(make, paths, paths)
    else:
        paths = files_at(path, "tokens")
        if os.path.isdir(path):  # whose subfolders `TokenShards` does not read
            paths = [file for file in paths if os.path.samefile(os.path.dirname(file), path)]
        described, is_open = None, data.open(make, path, paths)
    if not is_open:
        return
    data.call, data.stats_fields = call_of(TokenShards, repr(path)), ["input_ids"]
    data.set_files(data.source.files, _rows_by_shard(data.source))
    if described is not None:
        data.files = [file._replace(described=file.path in described) for file in data.files]
    if not data.faults and not any(file.rows for file in data.files if file.described):
        raise DataError(f"There are no instances in {path!r}. Write the shards again.")


def open_flat_tokens(data: Dataset, path: str, dtype: str | None = None) -> None:
    """Opens flat files of token ids, in rows of the usual length or else of the longest file's."""

    def make(paths: Any, length: int = _USUAL_LENGTH, dtype: str | None = dtype) -> TokenFile:
        return TokenFile(paths, length, dtype=dtype, cache_bytes=0)

    if prepared_kind(path) == "flat":
        path = os.path.join(path, "train")
        data.notes.append("Only train/ was checked.")
    path = re.sub(r"\.idx$", ".bin", path)
    is_open = data.open(make, path, [p for p in files_at(path, "flat") if not p.endswith(".idx")])
    for file in data.faults if dtype is None else ():
        with contextlib.suppress(DataError):
            make(file, dtype="uint8")  # only a file without a header can be taken for bytes
            raise ValueError(
                f"Nothing gives the type of the tokens in {file!r}. Pass --dtype uint16, uint32 "
                "or int64, whichever it was saved as."
            )
    if not is_open:
        return
    paths, counts = list(data.source.files), data.source.token_counts
    length = min(_USUAL_LENGTH, int(counts.max()) - 1)
    data.source, data.stats_fields = make(paths, length), []
    data.call = call_of(TokenFile, repr(path), length, **given(dtype=dtype))
    data.set_files(paths, data.source.runs("file")[1])
    data.notes.append(f"There are {counts.sum():,} tokens. Change {length} to your model's length.")


def _rows_by_shard(source: TokenShards) -> list[int]:
    """Counts each shard's rows, by searching for the row at which `locate` passes it."""
    numbers = {path: number for number, path in enumerate(source.files)}
    ends = [
        bisect.bisect(range(len(source)), number, key=lambda row: numbers[source.locate(row)[0]])
        for number in numbers.values()
    ]
    return np.diff(ends, prepend=0).tolist()


def _planned_shards(root: str) -> list[str]:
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
