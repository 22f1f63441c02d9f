"""The interface of a kind of output, and the tasks that its work is cut into.

A `Job` makes passes over the corpus. Each pass is cut into tasks, and any worker turns a task into
the same outcomes.
"""

import contextlib
import errno
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxbatch.corpus.dev_split import DevSplit
from jaxbatch.corpus.text_formats import Record

_TASK_CHARACTERS, _TASK_RECORDS = 500_000, 2_000

Task = list[tuple[int, str, Record]]  # each record's number in the corpus, and its split


class Outcome(NamedTuple):
    """What became of one record."""

    split: str
    instances: list[Any]  # for the split's open file to add
    problem: str | None


def make_tasks(
    records: Iterator[tuple[int, Record]], numbers: range, dev: DevSplit, splits: Collection[str]
) -> Iterator[Task]:
    """Groups the records that have these numbers and splits, and reads no further than the last."""
    task: Task = []
    size = 0
    wanted = (pair for pair in records if pair[0] in numbers)
    for split, (number, record) in zip(dev.of(numbers), wanted, strict=False):
        if split in splits:
            task.append((number, split, record))
            size += len(record.text or "")
            if size >= _TASK_CHARACTERS or len(task) >= _TASK_RECORDS:
                yield task
                task, size = [], 0
    if task:
        yield task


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

    def open(self, path: Path, rank: int) -> contextlib.AbstractContextManager[OpenFile]:
        """The file replaces `path` when the block ends well."""

    def read_note(self, path: Path) -> str:
        """Raises unless the file is whole, and has a note."""


@contextlib.contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Adds `path` to the error of a write, which names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise
