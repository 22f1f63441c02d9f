"""Cuts a pass over a corpus into tasks, each of which any worker turns into the same result."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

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
