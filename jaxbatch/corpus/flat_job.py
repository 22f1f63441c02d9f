"""The job that writes flat token files: documents end to end, in parts of the corpus."""

import dataclasses
import functools
import itertools
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch.corpus import flat_file
from jaxbatch.corpus.flat_file import FlatFile, Piece
from jaxbatch.corpus.job import Pass
from jaxbatch.corpus.parsing import parse_text
from jaxbatch.corpus.tasks import Outcome, Task
from jaxbatch.corpus.tokenizer import unpack
from jaxbatch.errors import DataError

_NAME = re.compile(r"part_\d+\.shard(\d+)\.npy")


@dataclasses.dataclass(frozen=True)
class FlatJob:
    """A `Job` in which each rank takes one stretch of the records, so the text stays in order."""

    tokenizer: bytes
    column: str
    eos_id: int
    records: int
    part_starts: list[int]
    world_size: int

    shuffled_version = 2

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "flat": True,
            "dtype": self._dtype.name,
            "bos_ids": unpack(self.tokenizer).leading_ids,
            "eos_id": self.eos_id,
            "parts": len(self.part_starts),
        }

    def passes(self, rank: int) -> list[Pass]:
        first, end = (self.records * r // self.world_size for r in (rank, rank + 1))
        work = functools.partial(_tokenize, self.tokenizer, self.column, self._dtype)
        return [
            Pass(
                f"Part {part + 1} of {len(self.part_starts)}",
                numbers,
                dict.fromkeys(["train", "dev"], f"part_{part:05}.shard{rank}.npy"),
                work,
            )
            for part, (start, stop) in enumerate(itertools.pairwise([*self.part_starts, end]))
            if (numbers := range(max(start, first), min(stop, end)))
        ]

    def expects(self, split: str, name: str) -> bool:
        match = _NAME.fullmatch(name)
        passes = self.passes(int(match[1])) if match and int(match[1]) < self.world_size else []
        return any(one.names[split] == name for one in passes)

    def open(self, path: Path, rank: int) -> AbstractContextManager[FlatFile]:
        leading = unpack(self.tokenizer).leading_ids
        return flat_file.open_flat_file(path, self._dtype, leading, self.eos_id)

    def read_note(self, path: Path) -> str:
        return flat_file.read_note(path)

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype("<u2" if unpack(self.tokenizer).vocab_size <= 2**16 else "<u4")


def _tokenize(tokenizer: bytes, column: str, dtype: np.dtype, task: Task) -> list[Outcome]:
    try:
        texts = [parse_text(record, column) for _, _, record in task]
        rows = unpack(tokenizer).encode_pieces(texts, [record.starts for _, _, record in task])
    except DataError as error:
        if len(task) == 1:
            return [Outcome(task[0][1], [], task[0][2].report(error))]
        # One call for many records is faster, so the bad ones are found by halving.
        halves = task[: len(task) // 2], task[len(task) // 2 :]
        return [outcome for half in halves for outcome in _tokenize(tokenizer, column, dtype, half)]
    return [
        Outcome(split, [Piece(number, np.array(ids, dtype).tobytes(), record.ends)], None)
        for (number, split, record), ids in zip(task, rows, strict=True)
    ]
