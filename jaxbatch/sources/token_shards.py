"""A variable-length source over HDF5 token shards."""

import glob
import os
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.shard_reader import ShardReader
from jaxbatch.progress import Progress
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import DEFAULT_CACHE_BYTES, Fields, Rows
from jaxbatch.sources.ragged import Flat
from jaxbatch.storage import spans
from jaxbatch.storage.listing import StrPath, portable_name

_LOAD_TOKENS = 2**22
_SPARE_TOKENS = 2**13  # these let the last row be copied as a window of the batch's width


class TokenShards:
    """The instances of one or more shards, as `ShardWriter` and the legacy code write them.

    The fields are `input_ids`, `segment_a_length` and, if any instance has masked positions,
    `mlm_targets`: 1 more than the original id at those, and 0 elsewhere. `jb.mlm_inputs`
    expands them.

    Args:
        paths: A file, a glob pattern, a folder with `.h5` files directly in it, or a list of
            these. The files of a pattern or a folder are taken in order of name.
        cache_bytes: If all tokens fit in this many bytes, they are loaded. Otherwise each batch is
            read from disk.

    Attributes:
        files: The path of each shard.
        lengths: Each instance's tokens.

    >>> jb.Loader(TokenShards("tokens.h5"), 8, buckets=[32])[0]["input_ids"].dtype
    dtype('uint16')
    """

    thread_safe = True

    def __init__(
        self, paths: StrPath | Iterable[StrPath], *, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> None:
        budget = arguments.integer("cache_bytes", cache_bytes, 0)
        self.files = shard_paths(paths)
        self._shards = shards = [ShardReader(path) for path in Progress(self.files, desc="Opening")]
        self._firsts = np.cumsum([0, *map(len, shards)])
        if not len(self):
            raise DataError(f"There are no instances in {arguments.listed(self.files)}.")
        self.lengths = np.concatenate([shard.lengths for shard in shards])
        self._first_segments = np.concatenate([shard.segment_a_lengths for shard in shards])
        self._dtypes = {"input_ids": np.dtype("i4" if any(s.wide_ids for s in shards) else "u2")}
        if (largest := max(shard.largest_target for shard in shards)) >= 0:
            self._dtypes["mlm_targets"] = np.dtype("u2" if largest < 2**16 - 1 else "u4")
        self.time_axes = dict.fromkeys(self._dtypes, 0)
        self._cache: dict[str, np.ndarray] | None = None
        tokens = int(self.lengths.sum(dtype=np.int64))
        if tokens * sum(d.itemsize for d in self._dtypes.values()) + 9 * len(self) <= budget:
            self._load()

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, rows: Rows) -> Fields:
        """Returns the given instances, unpadded."""
        lengths = self.lengths[rows].astype(np.int64)
        if self._cache is not None:
            values, starts, bad = self._cache, self._starts[rows], self._bad[rows]
        else:
            rising, places = np.unique(rows, return_inverse=True)
            values, bad = self._read_rising(rising)
            starts, bad = self.lengths[rising].cumsum()[places] - lengths, bad[places]
        if bad.any():
            path, instance = self.locate(rows[bad.argmax()])
            raise DataError(
                f"Instance {instance} of {path!r} has a masked position outside its tokens, or an "
                "id below 0 or above 2**31 - 1. Write the shard again."
            )
        fields: Fields = {name: Flat(flat, starts, lengths) for name, flat in values.items()}
        return fields | {"segment_a_length": self._first_segments[rows]}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's shard, and the row's number there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        shard = np.searchsorted(self._firsts, row, "right") - 1
        return self.files[shard], row - int(self._firsts[shard])

    def fingerprint(self) -> str:
        """Depends on each instance's first segment and count of targets, and not on the files."""
        counts = np.concatenate([shard.target_counts for shard in self._shards])
        return digest([self._first_segments, counts])

    def _load(self) -> None:
        ends = self.lengths.cumsum(dtype=np.int64)
        self._starts, self._bad = ends - self.lengths, np.zeros(len(self), bool)
        cache = self._zeros(int(ends[-1]))
        for rows in np.array_split(
            np.arange(len(self)), min(ends[-1] // _LOAD_TOKENS + 1, len(self))
        ):
            values, self._bad[rows] = self._read_rising(rows)
            start, stop = self._starts[rows[0]], ends[rows[-1]]
            for name, flat in values.items():
                cache[name][start:stop] = flat[: stop - start]
        for flat in cache.values():
            flat.flags.writeable = False
        self._cache = cache

    def _read_rising(self, rows: Rows) -> tuple[dict[str, np.ndarray], Bool[np.ndarray, " n"]]:
        """Returns the fields with the rows end to end, and which rows are bad."""
        values, bad = self._zeros(int(self.lengths[rows].sum())), np.zeros(len(rows), bool)
        shards, at = np.searchsorted(self._firsts, rows, "right") - 1, 0
        for first, stop in zip(*spans.consecutive(shards + np.arange(len(rows))), strict=True):
            shard = shards[first]
            found = self._shards[shard].read(rows[first:stop] - self._firsts[shard])
            values["input_ids"][at : at + len(found.ids)], bad[first:stop] = found.ids, found.bad
            if "mlm_targets" in values:
                values["mlm_targets"][at + found.target_places] = (
                    found.target_ids.astype(np.int64) + 1
                )
            at += len(found.ids)
        return values, bad

    def _zeros(self, tokens: int) -> dict[str, np.ndarray]:
        return {
            name: np.zeros(tokens + _SPARE_TOKENS, dtype) for name, dtype in self._dtypes.items()
        }


def shard_paths(paths: StrPath | Iterable[StrPath]) -> tuple[str, ...]:
    """Returns the files that `TokenShards` takes `paths` to mean."""
    files = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.fspath(given)
        if os.path.isdir(path):
            names = (n for n in os.listdir(path) if n.lower().endswith((".h5", ".hdf5")))
            found = [os.path.join(path, name) for name in names if not name.startswith(".")]
        else:
            found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        if not found:
            raise DataError(
                f"{path!r} names no shard (the working folder is {os.getcwd()!r}). Give a file, a "
                'pattern such as "out/train/epoch_0.*.h5", or a folder with .h5 files in it.'
            )
        files += sorted(map(os.path.abspath, found), key=portable_name)
    if not isinstance(paths, str | os.PathLike | Sequence):  # a set, or Path.glob, has no order
        files.sort(key=portable_name)
    return tuple(arguments.distinct("paths", files))
