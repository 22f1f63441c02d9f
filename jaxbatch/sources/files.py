"""A source with a row for each file under a folder."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.file_labels import Class, FileKind, Label, list_labelled
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs, column_runs
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.listing import FileTable, Paths, StorageOptions
from jaxbatch.storage.stored_file import read_whole

# A host field with each row's `StoredFile`, given only to a request that names it. A decoder can
# so read just a header, even through a split or a concatenation.
STORED_FILE = "stored file"


class Files(BaseSource):
    """Every file under a folder, in order of name.

    The fields are `data` (the file's bytes), `name` (its path below `root`) and `label` (the place
    of its class in `classes`). The first two are host fields: `map_rows`, `Images` and `Audio` see
    them, and batches leave them out.

    Args:
        root: A folder, a glob pattern or a URL, or a list of these and of files.
        pattern: Keeps only the files that match, in any case: `"*.jpg"`, or a list of patterns.
        label: `"folder"` (the one directly below `root`), `"extension"`, `None` for no label, or
            a function from a file's `Path` to a `str`, an `int`, or `None` to leave the file out.
        classes: Fixes the classes and their numbers. By default they are those found, sorted: by
            value, if all are numbers.
        unknown: Whether to `"raise"` on a file whose class is not in `classes`, or `"skip"` it.
        kind: Keeps only the files that a decoder takes. `Images` and `Audio` set it.
        cache_bytes: How many bytes of remote files are kept in memory.
        cache_dir: The folder that keeps remote files, `None` for the default, or `False` for none.
        storage_options: What fsspec needs to reach a URL, such as credentials.

    Attributes:
        classes: The class that each label stands for, or `None`.
        names: Each file's path below `root`.
        skipped: The reason for each path that was left out, such as a hidden or empty file.

    >>> source = Files("corpus/", pattern="*.txt", label=None)
    >>> source[3]["name"], source[3]["data"][:7]
    ('3.txt', b'Line 3.')
    """

    def __init__(
        self,
        root: Paths,
        *,
        pattern: str | Sequence[str] | None = None,
        label: Label | None = "folder",
        classes: Sequence[Class] | None = None,
        unknown: str = "raise",
        kind: FileKind | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = Cache(cache_bytes, cache_dir)
        found = list_labelled(
            root,
            storage_options,
            label,
            classes,
            unknown,
            pattern=pattern,
            kind=kind,
            by_number=True,
        )
        self._files, self.skipped = FileTable(found.files), found.skipped
        self.names = self._files.names
        self.classes = None if label is None else found.classes
        self._labels = None if label is None else np.array(found.labels, np.int32)

    def __len__(self) -> int:
        return len(self._files)

    def fetch(self, request: Request) -> Fields:
        rows = request.rows.tolist()
        fields: Fields = {}
        if request.wants("data"):
            data = read_whole([self._files[row] for row in rows], self._cache)
            fields["data"] = np.array(data, object)
        fields["name"] = np.array([self.names[row] for row in rows], object)
        if self._labels is not None:
            fields["label"] = self._labels[request.rows]
        if request.fields is not None and STORED_FILE in request.fields:
            fields[STORED_FILE] = np.array([self._files[row] for row in rows], object)
        return fields

    def describe(self) -> Description:
        described = super().describe()
        remote = self._files.is_remote
        return dataclasses.replace(described, bottleneck="latency") if remote else described

    def locate(self, row: int) -> str:
        """Returns the path or URL of a row's file."""
        return self._files[arguments.integer("row", row, 0, len(self) - 1)].path

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `"label"` or `"name"`."""
        if key == "name":
            return column_runs(key, np.array(self.names, object))
        known = key == "label" and self._labels is not None
        return column_runs(key, np.asarray(self._labels)) if known else None

    def fingerprint(self) -> str:
        """Depends on the files' names below the root, their sizes and their classes."""
        return digest([self.classes, self.names, self._files.sizes, self._labels])
