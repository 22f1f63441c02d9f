"""A source with a row for each file under a folder."""

import os
from collections.abc import Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.column import ArrayColumn, BytesColumn, Column
from jaxbatch.columns.files import FileColumn
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.core.runs import Runs, column_runs
from jaxbatch.sources.file_labels import Class, FileKind, Label, list_labelled
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.splits import check_one_split, split_words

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
        cache_bytes: How many bytes of remote files are kept in memory. By default, all sources
            share a quarter of the process's memory.
        cache_dir: The folder that keeps remote files, `None` for the default, or `False` for none.
        storage_options: What fsspec needs to reach a URL, such as credentials.

    Attributes:
        classes: The class that each label stands for, or `None`.
        names: Each file's path below `root`.
        skipped: The reason for each path that was left out, such as a hidden or empty file.

    Notes:
        - The root of a list is the folder that holds it all, and that of a glob is the folder
          before its first wildcard. With `label="folder"`, files directly in the root are skipped,
          and an empty class folder keeps its number.
        - Folders such as `train/` and `test/` are refused as classes, and so is a split that lacks
          a class of the one beside it, unless you pass `classes`. Splits are known by their names,
          so pass `classes` for those that are named otherwise or lie apart.
        - A lone class folder is refused if it has several folders of its own, or a table beside it.
        - A split whose files all have a class that the other lacks, such as `val/images/`, needs
          `label=None`. With `kind`, so does `images/` beside a folder of other files, such as
          `labels/`.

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
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        cache = Cache(cache_bytes, cache_dir)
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
        self._files, self.skipped = found.files, found.skipped
        self._is_one_path = isinstance(root, str | os.PathLike)
        self._labels = None if label is None else np.array(found.labels, np.int32)
        data = FileColumn.of_bytes(self._files, self._files.sizes, cache, exact_ranges=True)
        columns: dict[str, Column] = {
            "data": BytesColumn(data, data.extents.edges[:-1], self._files.sizes),
            "name": ArrayColumn(np.array(self._files.names, object)),
        }
        if self._labels is not None:
            columns["label"] = ArrayColumn(self._labels)
        classes = None if label is None else found.classes
        super().__init__(columns, names=self._files.names, classes=classes)

    def fetch(self, request: Request) -> Fields:
        fields = super().fetch(request)
        if request.fields is not None and STORED_FILE in request.fields:
            fields[STORED_FILE] = np.fromiter(self._files.take(request.rows), object)
        return fields

    def locate(self, row: int) -> str:
        """Returns the path or URL of a row's file."""
        return self._files.path(arguments.integer("row", row, 0, len(self) - 1))

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `"label"` or `"name"`."""
        if key == "name":
            return column_runs(key, np.array(self.names, object))
        known = key == "label" and self._labels is not None
        return column_runs(key, np.asarray(self._labels)) if known else None

    def fingerprint(self) -> str:
        """Depends on the files' names below the root, their sizes and their classes."""
        return digest([self.classes, self.names, self._files.sizes, self._labels])


def check_documents_of_one_split(source: Files) -> None:
    """Raises if a folder or pattern has text files for training beside held-out ones."""
    table = source._files
    if source._is_one_path:
        named = [table[place] for place, name in enumerate(table.names) if split_words(name)]
        if len(named) > 1:
            check_one_split(named, is_document=lambda name: True)
