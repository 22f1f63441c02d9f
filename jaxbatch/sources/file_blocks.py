"""A source over the aligned blocks of files."""

import collections
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int64, UInt8

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.access import row_count
from jaxbatch.sources.file_labels import Class, Label, label_files
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.gathering import gather
from jaxbatch.sources.protocol import DEFAULT_CACHE_BYTES, Fields, Rows
from jaxbatch.sources.runs import Runs
from jaxbatch.storage import spans
from jaxbatch.storage.listing import StrPath, list_files


class FileBlocks:
    """Every block of every file under a folder, in order of name.

    The fields are `block` (`uint8[block_size]`, with zeros after a file's end), `label` (the
    place of the file's class in `classes`) and `length` (the block's real bytes).

    Args:
        root: A folder, or a list of folders and files.
        block_size: The bytes in a row.
        label: `"extension"` (in lower case, and `""` for none), `"folder"` (the one directly
            below `root`), or a function from a file's `Path` to a `str`, an `int`, or `None` to
            leave the file out.
        classes: Fixes the classes and their numbers. By default they are those found, sorted.
        unknown: Whether to `"raise"` on a file whose class is not in `classes`, or `"skip"` it.
        cache_bytes: If all blocks fit in this many bytes, each file is kept once it is read.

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

    thread_safe = True
    split_by = "file"

    def __init__(
        self,
        root: StrPath | Iterable[StrPath],
        *,
        block_size: int = 512,
        label: Label = "extension",
        classes: Sequence[Class] | None = None,
        unknown: str = "raise",
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self.block_size = arguments.integer("block_size", block_size, 1, MAX_SIZE)
        budget = arguments.integer("cache_bytes", cache_bytes, 0)
        arguments.choice("value for unknown", unknown, ("raise", "skip"))
        if not callable(label):
            arguments.choice("label", label, ("extension", "folder"))
        listing = list_files(root)
        files, labels, self.classes, self.skipped = label_files(listing, label, classes, unknown)
        if not files:
            reasons = collections.Counter(self.skipped.values()).most_common(4)
            found = ", ".join(f"{count:,} skipped as {why}" for why, count in reasons) or "empty"
            raise DataError(
                f"{listing.root!r} has no files to read ({found}). "
                "Name a folder that holds files with data."
            )
        self.files = tuple(file.path for file in files)
        self._names = [file.name for file in files]
        self._sizes = np.array([file.size for file in files], np.int64)
        self._labels = np.array(labels, np.int32)
        self._counts = -(-self._sizes // self.block_size)
        self._offsets = np.concatenate([[0], np.cumsum(self._counts)])  # each file's first row
        fits = row_count(self) * (self.block_size + 4) <= budget
        # Untouched pages of zeros take no memory, so the cache costs only what has been read.
        self._cache = np.zeros((len(self), self.block_size), np.uint8) if fits else None
        self._file_of_row = (
            np.arange(len(files), dtype=np.int32).repeat(self._counts) if fits else None
        )
        self._cached = np.zeros(len(files), bool)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, rows: Rows) -> Fields:
        """Returns the given blocks."""
        files, offsets = self._locate(rows)
        if self._cache is None:
            blocks = self._read_from_disk(rows, files)
        else:
            missing = files[~self._cached[files]]
            for file in sorted(set(missing.tolist())):
                # Two threads may both get here. They write the same bytes, so no lock is needed.
                first, stop = self._offsets[file : file + 2].tolist()
                size, room = int(self._sizes[file]), self._cache[first:stop].reshape(-1).data
                spans.read_into(self.files[file], room, [(0, 0, size)], size)
                self._cached[file] = True
            blocks = gather(self._cache, rows)
        lengths = np.minimum(self._sizes[files] - offsets, self.block_size).astype(np.int32)
        return {"block": blocks, "label": self._labels[files], "length": lengths}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the offset of the row's first byte in it."""
        files, offsets = self._locate(np.array([arguments.integer("row", row, 0, len(self) - 1)]))
        return self.files[files[0]], int(offsets[0])

    def runs(self, key: str) -> Runs | None:
        """Returns each file's `"label"`, or its number for `"file"`, and its count of rows."""
        if key not in ("label", "file"):
            return None
        values = self._labels.astype(np.int64) if key == "label" else np.arange(len(self.files))
        return Runs(values, self._counts.copy())

    def fingerprint(self) -> str:
        """Depends on the files' names below the root, their sizes and their classes."""
        return digest([self.block_size, self.classes, self._names, self._sizes, self._labels])

    def _locate(self, rows: Rows) -> tuple[Int64[np.ndarray, " n"], Int64[np.ndarray, " n"]]:
        if self._file_of_row is None:
            files = np.searchsorted(self._offsets, rows, "right") - 1
        else:
            files = self._file_of_row[rows].astype(np.int64)
        return files, (rows - self._offsets[files]) * self.block_size

    def _read_from_disk(
        self, rows: Rows, files: Int64[np.ndarray, " n"]
    ) -> UInt8[np.ndarray, "n block_size"]:
        """Opens each file once, and reads neighbouring blocks in one call."""
        rows, chosen, places = np.unique(rows, return_index=True, return_inverse=True)
        files = files[chosen]
        blocks = np.zeros((len(rows), self.block_size), np.uint8)
        # The sum skips a number between files.
        starts, stops = (np.array(ends, int) for ends in spans.consecutive(rows + files))
        files, size = files[starts], self.block_size
        offsets = (rows[starts] - self._offsets[files]) * size
        counts = np.minimum((stops - starts) * size, self._sizes[files] - offsets)  # as listed
        parts, room = spans.spans_of(offsets, starts * size, counts), blocks.reshape(-1).data
        files, shares = np.unique(files, return_counts=True)
        for file, listed, share in np.column_stack([files, self._sizes[files], shares]).tolist():
            spans.read_into(self.files[file], room, itertools.islice(parts, share), listed)
        return gather(blocks, places)
