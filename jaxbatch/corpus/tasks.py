"""Cuts one pass over a corpus into tasks, each of which any worker turns into the same result."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from jaxbatch.corpus.choices import RandomChoices
from jaxbatch.corpus.instances import Builder, Instance
from jaxbatch.corpus.parsing import parse
from jaxbatch.corpus.recipe import Recipe
from jaxbatch.corpus.records import Corpus, Record
from jaxbatch.corpus.tokenizer import unpack
from jaxbatch.errors import DataError
from jaxbatch.permutation import Use, make_key, permute

_TASK_CHARACTERS, _TASK_RECORDS = 500_000, 2_000
_SPLIT_BLOCK = 2**14


class Outcome(NamedTuple):
    """What became of one record."""

    split: str
    instances: list[Instance]
    problem: str | None


Task = list[tuple[int, str, Record]]  # each record's number in the corpus, and its split


@dataclasses.dataclass(frozen=True)
class RankShare:
    """Which records go where, and how they are built. It travels with each task."""

    tokenizer: bytes
    recipe: Recipe
    seed: int
    records: int
    dev_records: int
    rank: int
    world_size: int

    @property
    def numbers(self) -> range:
        """The numbers of this rank's records."""
        return range(self.rank, self.records, self.world_size)

    def count(self, splits: Collection[str]) -> int:
        return sum(split in splits for split in self._splits())

    def tasks(self, corpus: Corpus, splits: Collection[str]) -> Iterator[Task]:
        task: Task = []
        size = 0
        records = itertools.islice(corpus, self.rank, None, self.world_size)
        for number, split, record in zip(self.numbers, self._splits(), records, strict=False):
            if split in splits:
                task.append((number, split, record))
                size += len(record.text or "")
                if size >= _TASK_CHARACTERS or len(task) >= _TASK_RECORDS:
                    yield task
                    task, size = [], 0
        if task:
            yield task

    def run(self, epoch: int, task: Task) -> list[Outcome]:
        builder, outcomes = Builder(unpack(self.tokenizer), self.recipe), []
        for number, split, record in task:
            try:
                instances = builder.build(parse(record), RandomChoices(self.seed, epoch, number))
                outcomes.append(Outcome(split, instances, None))
            except DataError as error:
                outcomes.append(Outcome(split, [], record.report(error)))
        return outcomes

    def _splits(self) -> Iterator[str]:
        """Dev is the records that a shuffle of all of them puts first."""
        key = make_key(self.seed, Use.SPLIT)
        for start in range(0, len(self.numbers), _SPLIT_BLOCK):
            places = permute(
                np.array(self.numbers[start : start + _SPLIT_BLOCK]), self.records, key
            )
            yield from ("dev" if place < self.dev_records else "train" for place in places.tolist())
