"""What a kind of output tells the code that runs the workers, shows progress and resumes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxbatch.corpus.tasks import Outcome, Task


class Pass(NamedTuple):
    """Records that are written in one go, to a file for each split. A rerun keeps whole files."""

    title: str
    numbers: range
    names: dict[str, str]  # of the files, by split
    work: Callable[[Task], list[Outcome]]  # travels to the workers with each task


class OpenFile(Protocol):
    """A file that is being written, and how much has gone into it."""

    instances: int
    tokens: int

    def add(self, instance: Any) -> None: ...

    def set_note(self, note: str) -> None:
        """Keeps a text with the file, for `Job.read_note`."""


class Job(Protocol):
    """One kind of output."""

    @property
    def shuffled_version(self) -> int:
        """That of its `config.json` in a folder whose dev records were chosen by a shuffle."""

    @property
    def settings(self) -> dict[str, Any]:
        """Its own share of what decides the files' contents."""

    def passes(self, rank: int) -> list[Pass]: ...

    def expects(self, split: str, name: str) -> bool:
        """Whether one of the ranks writes this file."""

    def open(self, path: Path, rank: int) -> AbstractContextManager[OpenFile]:
        """The file replaces `path` when the block ends well."""

    def read_note(self, path: Path) -> str:
        """Raises unless the file is whole, and has a note."""
