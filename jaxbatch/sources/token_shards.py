"""A variable-length source over HDF5 token shards."""

import dataclasses
import functools
from typing import Any

from jaxbatch import arguments
from jaxbatch.columns.column import ArrayColumn, Column
from jaxbatch.columns.pinned import PinnedColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.tokens.prepared_folder import check_finished, tokenizers_of
from jaxbatch.formats.tokens.shard_reader import Instances, Shard
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import MAX_THREADS, thread_map


class TokenShards(BaseSource):
    """The instances of one or more shards, as `ShardWriter` and the legacy code write them.

    The fields are `input_ids`, `segment_a_length` and, if any instance has masked positions,
    `mlm_targets`: 1 more than the original id at those, and 0 elsewhere. `jb.mlm_inputs`
    expands them.

    Args:
        paths: A file, a glob pattern, a folder with `.h5` files directly in it, or a list of
            these, local or URLs. The files of a pattern or a folder are taken in order of name.
        cache_bytes: If all tokens fit in this many bytes, they are loaded. Otherwise they are read
            as needed, and this much is kept of the latest inflated and remote blocks. By default,
            all sources share a quarter of the process's memory.
        cache_dir: The folder that keeps such blocks, or `False` for none.
        storage_options: Passed to fsspec for a URL.

    Attributes:
        files: The path of each shard.

    A folder from `prepare` holds every epoch, so choose one by a pattern. An instance with a masked
    position outside its tokens is a bad row. Past the cache, the source holds 36 bytes an instance.

    >>> jb.Loader(TokenShards("tokens.h5"), 8, buckets=[32])[0]["input_ids"].dtype
    dtype('uint16')
    """

    SUFFIXES = (".h5", ".hdf5")

    def __init__(
        self,
        paths: Paths,
        *,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = Cache(cache_bytes, cache_dir)
        self._stored, given, _ = find_files(
            paths, storage_options, suffixes=self.SUFFIXES, recursive=False
        )
        check_finished(given, self._stored)
        self.files = tuple(file.path for file in self._stored)
        self._instances = self._open()
        self._linked = [file for file in self._instances.linked if not file.is_remote]
        super().__init__(self._columns, tokenizers=tokenizers_of(self._stored))
        if not len(self):
            raise DataError(f"There are no instances in {arguments.listed(self.files)}.")
        for column in self._columns.values():
            if isinstance(column, PinnedColumn):
                column.load_now()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in a worker process reads the index again, since it is large."""
        state = super().__getstate__()
        return {name: state[name] for name in state.keys() - {"_instances", "_columns"}}

    def describe(self) -> Description:
        """Adds the blocks of compressed shards."""
        return dataclasses.replace(super().describe(), block_rows=self._instances.block_rows)

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's shard, and the row's number there."""
        return self._instances.locate(arguments.integer("row", row, 0, len(self) - 1))

    def fingerprint(self) -> str:
        """Depends on each instance's first segment and count of targets, and not on the files."""
        return digest([self._instances.segment_a_lengths, self._instances.target_counts])

    @functools.cached_property
    def _instances(self) -> Instances:
        instances = self._open()
        for file in self._linked:
            file.check()
        return instances

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:  # type: ignore[override]
        instances = self._instances
        tokens = {name: PinnedColumn(own, self._cache) for name, own in instances.columns.items()}
        return {**tokens, "segment_a_length": ArrayColumn(instances.segment_a_lengths)}

    def _open(self) -> Instances:
        def open_shard(file: StoredFile) -> Shard:
            bar.update()
            return Shard(file, self._cache)

        most = MAX_THREADS if any(file.is_remote for file in self._stored) else 1
        with Progress(total=len(self._stored), desc="Opening") as bar:
            return Instances(thread_map(open_shard, self._stored, most))
