"""Writes documents end to end as a one-axis `.npy` file, and beside it a note of how."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from jaxbatch.corpus.epoch_file import naming_a_full_disk
from jaxbatch.storage.atomic import replacing


class Piece(NamedTuple):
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

    def add(self, piece: Piece) -> None:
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
        """NumPy leaves room in a header for the count to grow, so a second one fits the first."""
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
    """The old note goes before the file is replaced, so that no note describes another file."""
    with naming_a_full_disk(path):
        with replacing(path) as temporary:
            with open(temporary, "wb") as stream:
                file = FlatFile(stream, dtype, leading, eos)
                file.write_header()
                yield file
                file.write_header()
            path.with_suffix(".json").unlink(missing_ok=True)
        with replacing(path.with_suffix(".json")) as temporary:
            Path(temporary).write_text(file.note + "\n", encoding="utf-8")


def read_note(path: Path) -> str:
    """Returns the note of a file that has as many tokens as the note says."""
    note = path.with_suffix(".json").read_text(encoding="utf-8")
    with open(path, "rb") as file:
        npy_format.read_magic(file)
        _, _, dtype = npy_format.read_array_header_1_0(file)
        if path.stat().st_size != file.tell() + json.loads(note)["tokens"] * dtype.itemsize:
            raise ValueError(f"{str(path)!r} is not whole.")
    return note
