"""A source over the aligned blocks of files."""

import dataclasses
import itertools
import threading
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32, Int64, UInt8

from jaxbatch import arguments
from jaxbatch.offsets import Offsets
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.access import row_count
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.file_labels import Class, Label, list_labelled
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.gathering import gather
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs
from jaxbatch.storage import spans
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.fetching import BLOCK_BYTES
from jaxbatch.storage.listing import FileTable, Paths, StorageOptions
from jaxbatch.storage.stored_file import Read, read_all


class _InMemory(NamedTuple):
    """Room for all the blocks, which is filled a file at a time."""

    blocks: UInt8[np.ndarray, "rows block_size"]
    file_of_row: Int32[np.ndarray, " rows"]
    is_loaded: Bool[np.ndarray, " files"]
    # Without it, a late read of a file that has changed could overwrite the copy that was checked.
    lock: threading.Lock


class FileBlocks(BaseSource):
    """Every block of every file under a folder, in order of name.

    The fields are `block` (`uint8[block_size]`, with zeros after a file's end), `label` (the
    place of the file's class in `classes`) and `length` (the block's real bytes).

    Args:
        root: A folder, a glob pattern or a URL, or a list of these and of files.
        block_size: The bytes in a row.
        label: `"extension"` (in lower case, and `""` for none), `"folder"` (the one directly
            below `root`), or a function from a file's `Path` to a `str`, an `int`, or `None` to
            leave the file out.
        classes: Fixes the classes and their numbers. By default they are those found, sorted.
        unknown: Whether to `"raise"` on a file whose class is not in `classes`, or `"skip"` it.
        cache_bytes: If all blocks fit in this many bytes, each file is kept once it is read.
            Of remote files, this many bytes are kept.
        cache_dir: The folder that keeps remote files, `None` for the default, or `False` for none.
        storage_options: What fsspec needs to reach a URL, such as credentials.

    Attributes:
        classes: The class that each label stands for.
        files: The path of each file.
        skipped: The reason for each path that was left out, such as a hidden or empty file.

    >>> source = FileBlocks("corpus/")
    >>> source.classes
    ('jpg', 'txt')
    >>> source.read(np.array([0, 1]))["block"].shape
    (2, 512)
    """

    split_by = "file"
    counted_by: ClassVar = {"block": "length"}

    def __init__(
        self,
        root: Paths,
        *,
        block_size: int = 512,
        label: Label = "extension",
        classes: Sequence[Class] | None = None,
        unknown: str = "raise",
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.block_size = arguments.integer("block_size", block_size, 1, MAX_SIZE)
        self._cache = Cache(cache_bytes, cache_dir)
        if not callable(label):
            arguments.choice("label", label, ("extension", "folder"))
        found = list_labelled(root, storage_options, label, classes, unknown, allows_none=False)
        self.classes, self.skipped = found.classes, found.skipped
        self.files = tuple(file.path for file in found.files)
        self._files, self._labels = FileTable(found.files), np.array(found.labels, np.int32)
        self._counts = -(-self._files.sizes // self.block_size)
        self._offsets = Offsets(self._counts)
        row_count(self)
        # Where each file's bytes would end if all the blocks lay end to end.
        self._ends = self._offsets.edges[:-1] * self.block_size + self._files.sizes

    def __len__(self) -> int:
        return self._offsets.total

    def fetch(self, request: Request) -> Fields:
        rows, memory = request.rows, self._in_memory()
        files = self._offsets.locate(rows)[0] if memory is None else memory.file_of_row[rows]
        files = files.astype(np.intp, copy=False)  # or each look-up below would convert it
        fields: Fields = {}
        if request.wants("block") and memory is None:
            fields["block"] = self._read_blocks(rows, files)
        elif request.wants("block") and memory is not None:
            self._load(memory, files)
            fields["block"] = gather(memory.blocks, rows)
        left = self._ends[files] - rows * self.block_size
        lengths = np.minimum(left, self.block_size).astype(np.int32)
        return fields | {"label": self._labels[files], "length": lengths}

    def describe(self) -> Description:
        return dataclasses.replace(
            super().describe(),
            block_rows=max(BLOCK_BYTES // self.block_size, 1),
            bottleneck="latency" if self._files.is_remote else "memory",
        )

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the offset of the row's first byte in it."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,), (block,) = self._offsets.locate(np.array([row]))
        return self.files[file], int(block) * self.block_size

    def runs(self, key: str) -> Runs | None:
        """Returns each file's `"label"`, `"name"` or number (`"file"`), and its count of rows."""
        if key == "name":
            return Runs(np.array(self._files.names, object), self._counts.copy())
        if key not in ("label", "file"):
            return None
        values = self._labels.astype(np.int64) if key == "label" else np.arange(len(self.files))
        return Runs(values, self._counts.copy())

    def fingerprint(self) -> str:
        """Depends on the files' names below the root, their sizes and their classes."""
        files = self._files
        return digest([self.block_size, self.classes, files.names, files.sizes, self._labels])

    def _in_memory(self) -> _InMemory | None:
        def make() -> _InMemory:
            # Untouched pages of zeros take no memory, so this costs only what has been read.
            blocks = np.zeros((len(self), self.block_size), np.uint8)
            numbers = np.arange(len(self.files), dtype=np.int32)
            is_loaded = np.zeros(len(numbers), bool)
            return _InMemory(blocks, numbers.repeat(self._counts), is_loaded, threading.Lock())

        if self._files.is_remote:  # one row should not cost the download of its whole file
            return None
        return self._cache.whole("blocks", len(self) * (self.block_size + 4), make)

    def _load(self, memory: _InMemory, files: np.ndarray) -> None:
        if memory.is_loaded[files].all():
            return
        with memory.lock:
            missing = np.unique(files[~memory.is_loaded[files]])
            room = memory.blocks.reshape(-1).data
            places = self._offsets.edges[missing] * self.block_size
            whole = spans.spans_of(np.zeros_like(places), places, self._files.sizes[missing])
            pairs = zip(missing.tolist(), whole, strict=True)
            read_all(Read(self._files[file], room, [span]) for file, span in pairs)
            memory.is_loaded[missing] = True

    def _read_blocks(
        self, rows: Rows, files: Int64[np.ndarray, " n"]
    ) -> UInt8[np.ndarray, "n block_size"]:
        """Opens each file once, and reads neighbouring blocks in one call."""
        rows, chosen, places = np.unique(rows, return_index=True, return_inverse=True)
        files, size = files[chosen], self.block_size
        blocks = np.zeros((len(rows), size), np.uint8)
        # Adding the file number leaves a gap between files, so no run of blocks spans two.
        starts, stops = (np.array(ends, int) for ends in spans.consecutive(rows + files))
        files = files[starts]
        offsets = (rows[starts] - self._offsets.edges[files]) * size
        counts = np.minimum((stops - starts) * size, self._files.sizes[files] - offsets)
        parts, room = spans.spans_of(offsets, starts * size, counts), blocks.reshape(-1).data
        shares = np.column_stack(np.unique(files, return_counts=True)).tolist()
        reads = (Read(self._files[f], room, itertools.islice(parts, n)) for f, n in shares)
        read_all(reads, self._cache)
        return gather(blocks, places)
