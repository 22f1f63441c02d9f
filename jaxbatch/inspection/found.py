"""What is known of a path, from its opening to the end of its check."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.errors import DataError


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
        faults: The cause for each bad file.
        notes: The guesses that were made.
    """

    source: Any = None
    call: str = ""
    files: int = 0
    parts: list[FileRows] = dataclasses.field(default_factory=list)
    label: str | None = None
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def blaming(self, path: str) -> Iterator[None]:
        """Ends the block at a `DataError`, and records it as that file's fault."""
        try:
            yield
        except DataError as error:
            self.faults.setdefault(os.path.abspath(path), str(error))

    def make(self, kind: type, path: str, cache_bytes: int = 0, **options: Any) -> None:
        """Makes the source and its `call` from the same arguments. One pass needs no cache."""
        options = {name: value for name, value in options.items() if value is not None}
        self.source = kind(path, **options, cache_bytes=cache_bytes)
        given = [repr(path), *(f"{name}={value!r}" for name, value in options.items())]
        self.call = f"jb.{kind.__name__}({', '.join(given)})"

    def lengths(self) -> np.ndarray:
        """Returns the length of each row in `parts`."""
        return np.concatenate([self.source.lengths[p.rows.start : p.rows.stop] for p in self.parts])


def end_to_end(paths: Sequence[str], counts: Any) -> list[FileRows]:
    """Returns the parts of files that have these counts of rows."""
    ends = zip(paths, counts, np.cumsum(counts).tolist(), strict=True)
    return [FileRows(path, range(end - count, end)) for path, count, end in ends]
