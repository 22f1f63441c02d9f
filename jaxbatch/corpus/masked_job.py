"""The job that writes masked-LM shards: a pass over a rank's records for each epoch."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from jaxbatch.corpus.choices import RandomChoices
from jaxbatch.corpus.epoch_file import EpochFile, as_json, open_epoch_file
from jaxbatch.corpus.instances import Builder, Instance, spelled_out
from jaxbatch.corpus.job import Pass
from jaxbatch.corpus.parsing import parse
from jaxbatch.corpus.recipe import Recipe
from jaxbatch.corpus.tasks import Outcome, Task
from jaxbatch.corpus.tokenizer import Tokenizer, unpack
from jaxbatch.errors import DataError

_NAME = re.compile(r"epoch_(\d+)\.shard(\d+)\.h5")
_NOTE = "prepare"  # the attribute in which a shard says how it was made
_SAMPLED_INSTANCES = 20_000  # as JSON, a twentieth of all would be as large as the shard


@dataclasses.dataclass(frozen=True)
class MaskedJob:
    """A `Job` in which each rank takes every `world_size`-th record."""

    tokenizer: bytes
    recipe: Recipe
    column: str
    seed: int
    epochs: int
    records: int
    world_size: int

    shuffled_version = 1

    @property
    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.recipe)

    def passes(self, rank: int) -> list[Pass]:
        return [
            Pass(
                f"Epoch {epoch}",
                range(rank, self.records, self.world_size),
                dict.fromkeys(["train"] if epoch else ["train", "dev"], self._name(epoch, rank)),
                functools.partial(self.build, epoch),
            )
            for epoch in range(self.epochs)
        ]

    def expects(self, split: str, name: str) -> bool:
        match, epochs = _NAME.fullmatch(name), self.epochs if split == "train" else 1
        return match is not None and int(match[1]) < epochs and int(match[2]) < self.world_size

    def build(self, epoch: int, task: Task) -> list[Outcome]:
        builder, outcomes = Builder(unpack(self.tokenizer), self.recipe), []
        for number, split, record in task:
            choices = RandomChoices(self.seed, epoch, number)
            try:
                instances = builder.build(parse(record, self.column), choices)
                outcomes.append(Outcome(split, instances, None))
            except DataError as error:
                outcomes.append(Outcome(split, [], record.report(error)))
        return outcomes

    @contextlib.contextmanager
    def open(self, path: Path, rank: int) -> Iterator["_OpenShard"]:
        with open_epoch_file(path, sample=rank == 0) as file:
            yield _OpenShard(file, unpack(self.tokenizer))

    def read_note(self, path: Path) -> str:
        with h5py.File(path, "r") as file:  # which fails on a truncated one
            return file.attrs[_NOTE]

    def _name(self, epoch: int, rank: int) -> str:
        return f"epoch_{epoch}.shard{rank}.h5"


class _OpenShard:
    def __init__(self, file: EpochFile, tokenizer: Tokenizer) -> None:
        self._file, self._tokenizer = file, tokenizer
        self.instances = self.tokens = 0

    def add(self, instance: Instance) -> None:
        file, line = self._file, None
        if file.wants_sample and file.instances < _SAMPLED_INSTANCES:
            line = as_json(spelled_out(instance, self._tokenizer))
        file.add(instance, line)
        self.instances, self.tokens = file.instances, self.tokens + len(instance["token_ids"])

    def set_note(self, note: str) -> None:
        self._file.writer.attrs[_NOTE] = note
