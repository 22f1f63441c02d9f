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
    """The instances made from one record, or else its problem."""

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
    """A range of records, written to one file for each split. A rerun keeps finished files."""

    title: str
    numbers: range
    names: dict[str, str]  # of the files, by split
    work: Callable[[Task], list[Outcome]]  # travels to the workers with each task


class OpenFile(Protocol):
    """A file that is being written, and how much has gone into it."""

    instances: int
    tokens: int

    def add(self, instance: Any) -> None:
        """Appends one of an `Outcome`'s instances."""

    def set_note(self, note: str) -> None:
        """Stores a text with the file, which `Job.read_note` returns."""


class Job(Protocol):
    """One kind of output: `FlatJob` or `MaskedJob`."""

    @property
    def shuffled_version(self) -> int:
        """The `format_version` of a folder whose dev records were chosen by a shuffle."""

    @property
    def settings(self) -> dict[str, Any]:
        """The job's own settings that decide the files' contents."""

    def passes(self, rank: int) -> list[Pass]:
        """Returns a rank's passes, in order."""

    def expects(self, split: str, name: str) -> bool:
        """Whether one of the ranks writes this file."""

    def open(self, path: Path, rank: int) -> contextlib.AbstractContextManager[OpenFile]:
        """Opens a new file, which replaces `path` if the `with` block ends without an error."""

    def read_note(self, path: Path) -> str:
        """Returns a file's note, and raises if it has none or is incomplete."""


@contextlib.contextmanager
def add_path_to_disk_errors(path: Path) -> Iterator[None]:
    """Adds `path` to a full disk's error, since a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise
