"""Writes flat token files: documents end to end in `.npy` files, each with a JSON note."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from jaxbatch.corpus.job import Outcome, Pass, Task, add_path_to_disk_errors
from jaxbatch.corpus.parsing import parse_text
from jaxbatch.errors import DataError
from jaxbatch.formats.text.tokenizer import unpack
from jaxbatch.storage.atomic import replacing

_NAME = re.compile(r"part_\d+\.shard(\d+)\.npy")


@dataclasses.dataclass(frozen=True)
class FlatJob:
    """A `Job` in which each rank takes consecutive records, so that the text stays in order."""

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

    def open(self, path: Path, rank: int) -> contextlib.AbstractContextManager["FlatFile"]:
        leading = unpack(self.tokenizer).leading_ids
        return open_flat_file(path, self._dtype, leading, self.eos_id)

    def read_note(self, path: Path) -> str:
        """Returns the note of a file that has as many tokens as the note says."""
        note = path.with_suffix(".json").read_text(encoding="utf-8")
        with open(path, "rb") as file:
            npy_format.read_magic(file)
            _, _, dtype = npy_format.read_array_header_1_0(file)
            if path.stat().st_size != file.tell() + json.loads(note)["tokens"] * dtype.itemsize:
                raise ValueError(f"{str(path)!r} is not whole.")
        return note

    @property
    def _dtype(self) -> np.dtype:
        return unpack(self.tokenizer).dtype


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
        Outcome(split, [RecordTokens(number, np.array(ids, dtype).tobytes(), record.ends)], None)
        for (number, split, record), ids in zip(task, rows, strict=True)
    ]


class RecordTokens(NamedTuple):
    """The tokens of one record: a document, or a part of a long one."""

    record: int
    tokens: bytes
    ends_document: bool


class FlatFile:
    """An open file, which puts the leading ids before each document and `eos_id` after it."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, leading: Sequence[int], eos: int) -> None:
        self._file, self._dtype = file, dtype
        self._leading, self._eos = (np.array(ids, dtype).tobytes() for ids in (leading, [eos]))
        self._next_record: int | None = None  # the one that would continue an open document
        self.instances = self.tokens = 0
        self.note = ""

    def add(self, piece: RecordTokens) -> None:
        if self._next_record not in (None, piece.record):  # the rest went to the other split
            self._end_document()
        if self._next_record is None:
            if not piece.tokens:
                return
            self._write(self._leading)
            self.instances += 1
        self._write(piece.tokens)
        self._next_record = piece.record + 1
        if piece.ends_document:
            self._end_document()

    def set_note(self, note: str) -> None:
        self.note = note

    def write_header(self) -> None:
        """Writes the header, or rewrites it in place: NumPy leaves room for the count to grow."""
        self._file.seek(0)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.tokens,)}
        npy_format.write_array_header_1_0(self._file, header)

    def _end_document(self) -> None:
        self._write(self._eos)
        self._next_record = None

    def _write(self, tokens: bytes) -> None:
        self.tokens += self._file.write(tokens) // self._dtype.itemsize


@contextlib.contextmanager
def open_flat_file(
    path: Path, dtype: np.dtype, leading: Sequence[int], eos: int
) -> Iterator[FlatFile]:
    """Opens a new token file, and writes its note once the file is in place.

    The old note is removed before the file is replaced, so that no note describes another file.
    """
    with add_path_to_disk_errors(path):
        with replacing(path) as temporary:
            with open(temporary, "wb") as stream:
                file = FlatFile(stream, dtype, leading, eos)
                file.write_header()
                yield file
                file.write_header()
            path.with_suffix(".json").unlink(missing_ok=True)
        with replacing(path.with_suffix(".json")) as temporary:
            Path(temporary).write_text(file.note + "\n", encoding="utf-8")
