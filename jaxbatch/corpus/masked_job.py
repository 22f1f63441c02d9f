"""Writes masked-LM shards, one for each epoch and rank, with a sample for people to read."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import h5py

from jaxbatch.corpus.instances import Instance, InstanceBuilder, RandomChoices, with_token_text
from jaxbatch.corpus.job import Outcome, Pass, Task, add_path_to_disk_errors
from jaxbatch.corpus.parsing import parse
from jaxbatch.corpus.recipe import Recipe
from jaxbatch.errors import DataError
from jaxbatch.formats.text.tokenizer import Tokenizer, unpack
from jaxbatch.formats.tokens.shard_writer import ShardWriter
from jaxbatch.storage.atomic import replacing

_NAME = re.compile(r"epoch_(\d+)\.shard(\d+)\.h5")
_NOTE = "prepare"  # the attribute in which a shard says how it was made
_SAMPLED_INSTANCES = 20_000  # as JSON, a twentieth of all would be as large as the shard
_SAMPLE_EVERY = 20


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
        builder, outcomes = InstanceBuilder(unpack(self.tokenizer), self.recipe), []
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
    """An `EpochFile` as an `OpenFile`, which counts tokens and writes the sample's lines."""

    def __init__(self, file: "EpochFile", tokenizer: Tokenizer) -> None:
        self._file, self._tokenizer = file, tokenizer
        self.instances = self.tokens = 0

    def add(self, instance: Instance) -> None:
        file, line = self._file, None
        if file.wants_sample and file.instances < _SAMPLED_INSTANCES:
            line = as_json(with_token_text(instance, self._tokenizer))
        file.add(instance, line)
        self.instances, self.tokens = file.instances, self.tokens + len(instance["token_ids"])

    def set_note(self, note: str) -> None:
        self._file.writer.attrs[_NOTE] = note


class EpochFile:
    """An open shard, and how much has gone into it."""

    def __init__(self, writer: ShardWriter, sample: IO[str] | None) -> None:
        self.writer, self._sample = writer, sample
        self.instances = 0

    @property
    def wants_sample(self) -> bool:
        """Whether the next instance belongs in the sample."""
        return self._sample is not None and self.instances % _SAMPLE_EVERY == 0

    def add(self, instance: Mapping[str, Any], sample_line: str | None = None) -> None:
        self.writer.add(
            instance["token_ids"],
            segment_a_length=instance["segment_a_length"],
            masked_lm_positions=instance["masked_lm_positions"],
            masked_lm_label_ids=instance["masked_lm_label_ids"],
        )
        self.instances += 1
        if self._sample and sample_line:
            self._sample.write(sample_line + "\n")


@contextlib.contextmanager
def open_epoch_file(path: Path, *, sample: bool) -> Iterator[EpochFile]:
    """Opens a new shard and, with `sample`, a `.sample.json` file beside it.

    The sample closes before the shard and is renamed after it, so a full disk stops both.
    """
    with add_path_to_disk_errors(path), contextlib.ExitStack() as stack:
        temporary = sample and stack.enter_context(replacing(path.with_suffix(".sample.json")))
        writer, file = stack.enter_context(ShardWriter(path)), None
        if temporary:
            file = stack.enter_context(
                open(temporary, "w", encoding="utf-8", errors="backslashreplace")
            )
        yield EpochFile(writer, file)


def as_json(value: Any) -> str:
    """Returns JSON, with arrays as lists and any other unsupported value as text."""
    return json.dumps(
        value,
        ensure_ascii=False,
        skipkeys=True,  # such as tuples, which must not cost the instance its place in the shard
        default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item),
    )
