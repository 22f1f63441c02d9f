"""A data set under inspection: its source, the rows of each file, and the faults found so far."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.inspection.recognition import holds_splits
from jaxbatch.sources.core.probing import Scan

Report = dict[str, Any]  # all or part of what `--json` prints


class FileRows(NamedTuple):
    """The source's rows that lie in one file."""

    path: str
    rows: range
    described: bool = True  # or else only checked


@dataclasses.dataclass
class Dataset:
    """An `open_` function fills this in, and the check narrows it to the good files.

    Attributes:
        source: The public source, or `None` if the data is too bad to make one.
        call: The Python that makes the source.
        file_count: The data files, bad ones included.
        files: The files to read. After the check, the good ones to describe.
        label: The field that holds classes.
        class_unit: What that field has a class for.
        stats_fields: The fields for `--stats`, by default all but the label.
        bad_rows: Marks the rows that are left out though the rest of their file is described.
        faults: The cause for each bad file.
        skipped: The reason for each path that the source leaves out.
        notes: The guesses that were made.
        facts: Entries of the report that only this kind has.
    """

    source: Any = None
    call: str = ""
    file_count: int = 0
    files: list[FileRows] = dataclasses.field(default_factory=list)
    label: str | None = None
    class_unit: str = "rows"
    stats_fields: list[str] | None = None
    bad_rows: np.ndarray | None = None
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    facts: Report = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def blaming(self, path: str) -> Iterator[None]:
        """Ends the block at a `DataError`, and records it unless that file has a fault already."""
        try:
            yield
        except DataError as error:
            self.faults.setdefault(os.path.abspath(path), str(error))

    def open(self, make: Callable[[Any], Any], data: str | list[str], paths: list[str]) -> bool:
        """Sets `source` to `make(data)`, and returns whether there is one.

        A source stops at its first bad file. So if it refuses `data`, each of the `paths` that
        `data` stands for is tried alone, and the source is made of the good ones.
        """
        try:
            self.source = make(data)
            self.file_count = len(self.source.files)
            return True
        except DataError as error:
            self.file_count, refusal = len(paths), error
        good = self._good_files(make, paths)
        if str(refusal) not in self.faults.values():  # so it is about the files together
            if isinstance(data, str) and holds_splits(data, paths):
                raise ValueError(str(refusal))  # which is bad usage, not bad data
            if len(good) == len(paths):
                raise refusal
        self.source = make(good) if good else None
        return bool(good)

    def set_files(self, paths: Sequence[str], counts: Iterable[int]) -> None:
        """Records that the source's rows are those of these files, one file after another."""
        edges = itertools.pairwise(itertools.accumulate(map(int, counts), initial=0))
        self.files = [FileRows(path, range(*own)) for path, own in zip(paths, edges, strict=True)]

    def good_rows(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns these rows, by default those of all `files`, without `bad_rows`."""
        if rows is None:
            rows = np.concatenate([np.arange(f.rows.start, f.rows.stop) for f in self.files])
        return rows if self.bad_rows is None else rows[~self.bad_rows[rows]]

    def reads(self, file: FileRows) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Yields a file's good rows and their fields, a few megabytes at a time."""
        for chunk in (scan := Scan(file.rows)):
            fields = self.source.read(rows) if len(rows := self.good_rows(chunk)) else {}
            scan.note(fields)
            if fields:
                yield rows, fields

    def lengths(self) -> dict[str, np.ndarray]:
        """Returns the good rows' lengths in each variable-length field, longest field first."""
        lengths = self.source.description.lengths or {}
        names = sorted(lengths, key=lambda name: -lengths[name].sum(dtype=np.int64))
        return {name: lengths[name][self.good_rows()] for name in names}

    def _good_files(self, make: Callable[[Any], Any], paths: list[str]) -> list[str]:
        """Returns the paths that `make` takes, and blames the others."""
        for path in paths:
            with self.blaming(path):
                make([path])
        good = [path for path in paths if path not in self.faults]
        # A file without rows makes no source alone, but does no harm beside one that has some.
        for path in self.faults.keys() & paths if good else ():
            with contextlib.suppress(DataError):
                make([good[0], path])
                del self.faults[path]
        return [path for path in paths if path not in self.faults]


def given(**options: Any) -> dict[str, Any]:
    """Leaves out the options that are `None`."""
    return {name: value for name, value in options.items() if value is not None}


def call_of(kind: type, first: str, *args: Any, **options: Any) -> str:
    """Writes a call. `first` is code, and all else is quoted, so a file's text stays text."""
    named = (f"{name}={value!r}" for name, value in options.items())
    return f"jb.{kind.__name__}({', '.join([first, *map(repr, args), *named])})"
