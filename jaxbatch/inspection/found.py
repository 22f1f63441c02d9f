"""What is known of a path, from its opening to the end of its check."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.offsets import Offsets
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.sources.ragged import Flat, Ragged
from jaxbatch.sources.request import Request
from jaxbatch.sources.scanning import Scan

Report = dict[str, Any]  # all or part of what `--json` prints


class FileRows(NamedTuple):
    """The source's rows that lie in one file."""

    path: str
    rows: range
    described: bool = True  # or else only checked


@dataclasses.dataclass
class Found:
    """A path as a source, unless it is too bad to be one.

    Attributes:
        call: The Python that makes the source.
        parts: The files to read. After the check, the good ones to describe.
        label: The field that holds classes.
        class_unit: What that field has a class for.
        measured: The fields for `--stats`, by default all but the label.
        readable: The fields to read, by default all.
        bad_rows: Marks the rows that are left out though the rest of their file is described.
        faults: The cause for each bad file.
        skipped: The reason for each path that the source leaves out.
        notes: The guesses that were made.
        facts: Entries of the report that only this kind has.
    """

    source: Any = None
    call: str = ""
    files: int = 0
    parts: list[FileRows] = dataclasses.field(default_factory=list)
    label: str | None = None
    class_unit: str = "rows"
    measured: list[str] | None = None
    readable: set[str] | None = None
    bad_rows: np.ndarray | None = None
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    facts: Report = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def blaming(self, path: str) -> Iterator[None]:
        """Ends the block at a `DataError`, and records it as that file's fault."""
        try:
            yield
        except DataError as error:
            self.blame(path, str(error))

    def blame(self, path: str, cause: str) -> None:
        """Records a file's fault, unless it has one."""
        self.faults.setdefault(os.path.abspath(path), cause)

    def make(self, kind: type, path: str, *args: Any, cache_bytes: int = 0, **options: Any) -> None:
        """Makes the source and its `call` from the same arguments. One pass needs no cache."""
        self.source = kind(path, *args, **given(options), cache_bytes=cache_bytes)
        self.call = call_of(kind, repr(path), *args, **options)

    def good_files(self, paths: Sequence[str], attempt: Any) -> list[str]:
        """Returns the paths for which `attempt([path])` works, and blames the others."""
        good = []
        for path in paths:
            with self.blaming(path):
                attempt([path])
                good.append(path)
        return good

    def rows(self, part: FileRows) -> Rows:
        """Returns a file's rows, without `bad_rows`."""
        return self._usable(np.arange(part.rows.start, part.rows.stop))

    def reads(self, part: FileRows) -> Iterator[tuple[Rows, Fields]]:
        """Yields a file's rows, a few megabytes at a time."""
        for chunk in (scan := Scan(part.rows)):
            fields = self.read(rows) if len(rows := self._usable(chunk)) else {}
            scan.note(fields)
            if fields:
                yield rows, fields

    def read(self, rows: Rows) -> Fields:
        """Returns the readable fields of these rows."""
        return self.source.serve(Request.of(rows, self.readable))

    def longest_field(self) -> str | None:
        """Returns the variable-length field that has the most frames, if there is one."""
        lengths = self.source.description.lengths or {}
        return max(lengths, key=lambda name: lengths[name].sum(dtype=np.int64), default=None)

    def lengths(self) -> np.ndarray:
        """Returns the length in that field of each row in `parts`."""
        lengths = self.source.description.lengths[self.longest_field()]
        return np.concatenate([lengths[self.rows(part)] for part in self.parts])

    def _usable(self, rows: Rows) -> Rows:
        return rows if self.bad_rows is None else rows[~self.bad_rows[rows]]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that are `None`."""
    return {name: value for name, value in options.items() if value is not None}


def call_of(kind: type, first: str, *args: Any, **options: Any) -> str:
    """Writes a call. `first` is code, and all else is quoted, so a file's text stays text."""
    named = (f"{name}={value!r}" for name, value in given(options).items())
    return f"jb.{kind.__name__}({', '.join([first, *map(repr, args), *named])})"


def end_to_end(paths: Sequence[str], counts: Any) -> list[FileRows]:
    """Returns the parts of files that have these counts of rows."""
    bounds = itertools.pairwise(Offsets(counts).edges.tolist())
    return [FileRows(path, range(*own)) for path, own in zip(paths, bounds, strict=True)]


def values_of(field: Any) -> np.ndarray:
    """Joins a variable-length field's rows along time. Other fields are returned as they are."""
    if isinstance(field, Flat):
        shifts = field.starts - Offsets(field.lengths).edges[:-1]
        return field.values[np.repeat(shifts, field.lengths) + np.arange(field.lengths.sum())]
    return np.concatenate(list(field), field.axis) if isinstance(field, Ragged) else field
