"""A source over the aligned blocks of files."""

from collections.abc import Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.files import FileColumn, WindowColumn
from jaxbatch.columns.pinned import pinned_if_local
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.file_labels import Class, Label, list_labelled
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.fetching import BLOCK_BYTES
from jaxbatch.storage.listing import Paths, StorageOptions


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
        cache_bytes: If all blocks fit in this many bytes, each is kept once it is read. Of remote
            files, this many bytes are kept. By default, all sources share a quarter of the
            process's memory.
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

    def __init__(
        self,
        root: Paths,
        *,
        block_size: int = 512,
        label: Label = "extension",
        classes: Sequence[Class] | None = None,
        unknown: str = "raise",
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.block_size = arguments.integer("block_size", block_size, 1, MAX_SIZE)
        cache = Cache(cache_bytes, cache_dir)
        if not callable(label):
            arguments.choice("label", label, ("extension", "folder"))
        found = list_labelled(root, storage_options, label, classes, unknown, allows_none=False)
        self.files, self.skipped = tuple(file.path for file in found.files), found.skipped
        self._files, self._labels = found.files, np.array(found.labels, np.int32)
        size, sizes = self.block_size, self._files.sizes
        self._counts = -(-sizes // size)
        data = FileColumn.of_bytes(self._files, sizes, cache)
        self._blocks = WindowColumn(data, sizes, self._counts, size, size)
        super().__init__(
            {"block": pinned_if_local(self._blocks, cache, self._counts)},
            classes=found.classes,
            split_by="file",
            counted_by={"block": "length"},
            block_rows=max(BLOCK_BYTES // size, 1),
        )
        row_count(self)

    def fetch(self, request: Request) -> Fields:
        files = self._blocks.windows.locate(request.rows)[0]
        lengths = self._blocks.filled(request.rows, files).astype(np.int32)
        return super().fetch(request) | {"label": self._labels[files], "length": lengths}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the offset of the row's first byte in it."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,), (block,) = self._blocks.windows.locate(np.array([row]))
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
