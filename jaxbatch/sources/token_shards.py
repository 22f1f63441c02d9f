"""A variable-length source over HDF5 token shards."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.prepared_folder import check_finished, tokenizers_of
from jaxbatch.formats.shard_reader import ShardReader
from jaxbatch.formats.stored import Reading, for_each
from jaxbatch.offsets import Offsets
from jaxbatch.progress import Progress
from jaxbatch.sources.array_columns import bottleneck_of
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.lengths import Lengths
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import Flat
from jaxbatch.sources.request import Request
from jaxbatch.sources.stores import Store
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.stored_file import StoredFile

_SUFFIXES = (".h5", ".hdf5")
_LOAD_TOKENS = 2**22
_SPARE_TOKENS = 2**13  # these let the last row be copied as a window of the batch's width


class _Index(NamedTuple):
    """What is known of every instance without its tokens."""

    shards: list[ShardReader]
    lengths: Lengths
    segment_a_lengths: Lengths


class _Tokens(NamedTuple):
    """The fields of some instances, end to end."""

    values: dict[str, np.ndarray]
    starts: Int64[np.ndarray, " n"]
    bad: Bool[np.ndarray, " n"]


class TokenShards(BaseSource):
    """The instances of one or more shards, as `ShardWriter` and the legacy code write them.

    The fields are `input_ids`, `segment_a_length` and, if any instance has masked positions,
    `mlm_targets`: 1 more than the original id at those, and 0 elsewhere. `jb.mlm_inputs`
    expands them.

    Args:
        paths: A file, a glob pattern, a folder with `.h5` files directly in it, or a list of
            these, local or URLs. The files of a pattern or a folder are taken in order of name.
        cache_bytes: If all tokens fit in this many bytes, they are loaded. Otherwise they are read
            as needed, and this much is kept of the latest inflated and remote blocks.
        cache_dir: The folder that keeps such blocks, or `False` for none.
        storage_options: Passed to fsspec for a URL.

    Attributes:
        files: The path of each shard.

    >>> jb.Loader(TokenShards("tokens.h5"), 8, buckets=[32])[0]["input_ids"].dtype
    dtype('uint16')
    """

    def __init__(
        self,
        paths: Paths,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = Cache(cache_bytes, cache_dir)
        self._stored, given, _ = find_files(
            paths, storage_options, suffixes=_SUFFIXES, recursive=False
        )
        check_finished(given, self._stored)
        self._tokenizers = tokenizers_of(self._stored)
        self.files = tuple(file.path for file in self._stored)
        self._remote = any(file.is_remote for file in self._stored)
        shards = self._open(Progress(self._stored, desc="Opening"))
        self._linked = [file for shard in shards for file in shard.files if not file.is_remote]
        self._offsets = Offsets([len(shard) for shard in shards])
        if not len(self):
            raise DataError(f"There are no instances in {arguments.listed(self.files)}.")
        self._dtypes = {"input_ids": np.dtype("i4" if any(s.wide_ids for s in shards) else "u2")}
        if (largest := max(shard.largest_target for shard in shards)) >= 0:
            self._dtypes["mlm_targets"] = np.dtype("u2" if largest < 2**16 - 1 else "u4")
        self.time_axes = dict.fromkeys(self._dtypes, 0)
        self._index = _index_of(shards)
        tokens = int(self.lengths.sum(dtype=np.int64))
        self._nbytes = tokens * sum(d.itemsize for d in self._dtypes.values()) + 9 * len(self)
        self._loaded()

    def __len__(self) -> int:
        return self._offsets.total

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_index"}

    @property
    def lengths(self) -> Lengths:
        """Each instance's tokens."""
        return self._index.lengths

    def describe(self) -> Description:
        """Adds the blocks of compressed shards, and what a read waits for."""
        shards = self._index.shards
        compressed = any(shard.is_compressed for shard in shards)
        waits = self._loaded() is None
        return dataclasses.replace(
            super().describe(),
            tokenizers=self._tokenizers,
            block_rows=np.concatenate([s.block_rows() for s in shards]) if compressed else None,
            bottleneck=bottleneck_of(remote=waits and self._remote, inflates=waits and compressed),
        )

    def fetch(self, request: Request) -> Fields:
        """Returns the given instances, unpadded."""
        rows, fields = request.rows, Fields()
        if wanted := [name for name in self._dtypes if request.wants(name)]:
            tokens, places = self._loaded(), rows
            if tokens is None:
                rising, places = np.unique(rows, return_inverse=True)
                tokens = self._read_rising(rising, wanted)
            if (bad := tokens.bad[places]).any():
                path, instance = self.locate(rows[bad.argmax()])
                raise DataError(
                    f"Instance {instance} of {path!r} has a masked position outside its tokens, or "
                    "an id below 0 or above 2**31 - 1. Write the shard again."
                )
            starts = tokens.starts[places]
            fields = {
                name: starts
                if name in request.located
                else Flat(tokens.values[name], starts, self.lengths[rows].astype(np.int64))
                for name in wanted
            }
        return {**fields, "segment_a_length": self._index.segment_a_lengths[rows]}

    def stores(self) -> dict[str, Store]:
        """Returns the tokens, if they are loaded."""
        values = {} if (tokens := self._loaded()) is None else tokens.values
        return {name: Store(flat, _SPARE_TOKENS) for name, flat in values.items()}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's shard, and the row's number there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (shard,), (instance,) = self._offsets.locate(np.array([row]))
        return self.files[shard], int(instance)

    def fingerprint(self) -> str:
        """Depends on each instance's first segment and count of targets, and not on the files."""
        counts = np.concatenate([shard.target_counts for shard in self._index.shards])
        return digest([self._index.segment_a_lengths, counts])

    @functools.cached_property
    def _index(self) -> _Index:
        """A copy in a worker process reads the index again, since it is large."""
        index = _index_of(self._open(self._stored))
        for file in self._linked:
            file.check()
        return index

    def _open(self, files: Iterable[StoredFile]) -> list[ShardReader]:
        return for_each(lambda file: ShardReader(file, self._cache), files, remote=self._remote)

    def _loaded(self) -> _Tokens | None:
        return self._cache.whole("tokens", self._nbytes, self._load)

    def _load(self) -> _Tokens:
        tokens = self._blank(self.lengths, self._dtypes)
        pieces = min(int(tokens.starts[-1]) // _LOAD_TOKENS + 1, len(self))
        for rows in np.array_split(np.arange(len(self)), pieces):
            piece, start = self._read_rising(rows, self._dtypes), tokens.starts[rows[0]]
            tokens.bad[rows] = piece.bad
            for name, flat in piece.values.items():
                tokens.values[name][start : start + len(flat)] = flat
        for flat in tokens.values.values():
            flat.flags.writeable = False
        return tokens

    def _read_rising(self, rows: Rows, fields: Collection[str]) -> _Tokens:
        tokens, shards = self._blank(self.lengths[rows], fields), self._index.shards
        groups = list(self._offsets.group(rows))
        with Reading(self._cache) as reading:
            results = for_each(
                lambda group: shards[group[0]].start_read(group[2], reading),
                groups,
                remote=self._remote,
            )
        for (_, places, _), result in zip(groups, results, strict=True):
            found, at = result(), tokens.starts[places[0]]
            tokens.bad[places] = found.bad
            if "input_ids" in fields:
                tokens.values["input_ids"][at : at + len(found.ids)] = found.ids
            if "mlm_targets" in fields:
                targets = found.target_ids.astype(np.int64) + 1
                tokens.values["mlm_targets"][at + found.target_places] = targets
        return tokens

    def _blank(self, lengths: Lengths, fields: Collection[str]) -> _Tokens:
        edges = Offsets(lengths).edges
        values = {name: np.zeros(edges[-1] + _SPARE_TOKENS, self._dtypes[name]) for name in fields}
        return _Tokens(values, edges[:-1], np.zeros(len(lengths), bool))


def shard_paths(paths: Paths) -> tuple[str, ...]:
    """Returns the files that `TokenShards` takes `paths` to mean."""
    return tuple(f.path for f in find_files(paths, suffixes=_SUFFIXES, recursive=False).files)


def _index_of(shards: list[ShardReader]) -> _Index:
    lengths = np.concatenate([shard.lengths for shard in shards])
    return _Index(shards, lengths, np.concatenate([s.segment_a_lengths for s in shards]))
