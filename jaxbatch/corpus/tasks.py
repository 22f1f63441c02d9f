"""Cuts a pass over a corpus into tasks, each of which any worker turns into the same result."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.corpus.text_formats import Record
from jaxbatch.permutation import Use, make_key, permute

_TASK_CHARACTERS, _TASK_RECORDS = 500_000, 2_000
_SPLIT_BLOCK = 2**14

Task = list[tuple[int, str, Record]]  # each record's number in the corpus, and its split


class Outcome(NamedTuple):
    """What became of one record."""

    split: str
    instances: list[Any]  # for the split's open file to add
    problem: str | None


@dataclasses.dataclass(frozen=True)
class DevSplit:
    """Dev is the records that a shuffle of all of them puts first, and train is the rest."""

    seed: int
    records: int
    dev_records: int

    def of(self, numbers: range) -> Iterator[str]:
        """Yields the split of each record."""
        key = make_key(self.seed, Use.SPLIT)
        for start in range(0, len(numbers), _SPLIT_BLOCK):
            places = permute(np.array(numbers[start : start + _SPLIT_BLOCK]), self.records, key)
            yield from ("dev" if place < self.dev_records else "train" for place in places.tolist())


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
