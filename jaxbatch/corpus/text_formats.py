"""Cuts one file into records: its lines, its paragraphs, its whole text or a table's column."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError, extra
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.passes import pieces_of, sound_rows
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile

MAX_CHARACTERS = 4_000_000

_PIECE_CHARACTERS = 2**14
# Tokenizers begin a token at a lone space or line break, so a cut before one changes no token.
_UP_TO_A_CUT = [re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S(?=\s\S)")]
_TABLE_ROWS = 256
_PACKED_NAME = re.compile(r"\.(xz|bz2|lz4|zip|7z|tar|tgz|tar\.gz)$", re.IGNORECASE)
_START_CHARACTERS, _CONTROL_SHARE = 4_096, 0.02  # random bytes have a share of 0.09
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_UNREADABLE = re.compile(r"[\x00\udc80-\udcff]")  # a zero byte, or one that did not decode


class Record(NamedTuple):
    """A line, a paragraph, a row, or a piece of a long document. It is not blank."""

    path: str
    line: int
    is_json: bool
    text: str | None  # None if it is too long, or has a fault
    starts: bool = True  # its document
    ends: bool = True
    fault: str | None = None  # why its row cannot be read

    def report(self, cause: object) -> str:
        return f"{self.path}:{self.line}: bad record: {cause}"


def check_text(path: str, file: IO[str]) -> None:
    """Raises if the file is packed or binary, since all of it could pass for one bad record."""
    start = file.read(_START_CHARACTERS)
    file.seek(0)
    controls = len(_CONTROL.findall(start)) if _UNREADABLE.search(start) else 0
    if _PACKED_NAME.search(path) or controls > max(_CONTROL_SHARE * len(start), 1):
        raise DataError(
            f"{path!r} is not text: it begins {start[:12]!a}. Unpack it, since only gzip and "
            "Zstandard are read as they are, or leave it out."
        )


def lines(path: str, file: IO[str], is_json: bool) -> Iterator[Record]:
    """Yields each line, stripped."""
    return (Record(path, number, is_json, text) for number, text in _lines(file) if text != "")


def paragraphs(path: str, file: IO[str]) -> Iterator[Record]:
    """Yields the text between blank lines, as one line."""
    for blank, group in itertools.groupby(_lines(file), lambda line: line[1] == ""):
        if not blank:
            yield _paragraph(path, group)


def documents(path: str, file: IO[str], separator: str | None, inline: bool) -> Iterator[Record]:
    """Yields the text as it is written, in pieces that depend only on their own document.

    A line of only `separator` ends a document, and with `inline` so does one within a line.
    """
    text, first, starts = "", 1, True
    for part, ends in _parts(file, separator, inline):
        if ends:
            if not starts or text.strip():
                yield Record(path, first, False, text, starts, True)
            text, first, starts = "", first + text.count("\n") + part.count("\n"), True
            continue
        text += part
        if len(text) > _PIECE_CHARACTERS:
            matches = (pattern.match(text, len(text) // 2) for pattern in _UP_TO_A_CUT)
            cut = next((match.end() for match in matches if match), len(text) - 1)
            yield Record(path, first, False, text[:cut], starts, False)
            text, first, starts = text[cut:], first + text.count("\n", 0, cut), False


def table_column(file: StoredFile, column: str, encoding: str | None) -> Iterator[Record]:
    """Yields the strings of a column, numbering the rows from 1. A null is a blank."""
    with extra("tables", f"Reading {file.path!r}"):
        from jaxbatch.formats.tables.arrow_columns import leaves_of, unnest
        from jaxbatch.formats.tables.csv_header import CsvOptions
        from jaxbatch.sources.tables.opening import open_file

    part = open_file(file, [column], CsvOptions(encoding=encoding, texts=[column]), Cache())
    texts = {own.name: own for own in leaves_of(part.schema) if own.contents == "text"}
    if column not in texts:
        others = arguments.listed(getattr(part, "columns", texts)) or "none"
        raise DataError(
            f"{file.path!r} has no column of text named {column!r}. Set column to one of those "
            f"that it has: {others}."
        )
    part.piece_rows = _TABLE_ROWS
    arrays = (own for group in range(len(part.groups)) for own in part.pieces(group, texts[column]))
    with part.reading():
        values = (text for own in arrays for text in unnest(own, texts[column])[1].to_pylist())
        yield from _rows(file.path, enumerate(values), part.faults)


def source_column(source: BaseSource, name: str, column: str) -> Iterator[Record]:
    """Yields the text in a field of any source, numbering the rows from 1."""
    for ends in itertools.pairwise(pieces_of(source).edges.tolist()):
        faults, rows = dict[int, str](), np.arange(*ends)
        values = dict.fromkeys(rows.tolist())
        for sound, fields in sound_rows(source, rows, [column], faults):
            values |= zip(sound.tolist(), fields[column], strict=True)
        yield from _rows(name, values.items(), faults)


def _rows(
    path: str, values: Iterable[tuple[int, Any]], faults: Mapping[int, str]
) -> Iterator[Record]:
    for row, value in values:
        text = value.decode("utf-8-sig", "surrogateescape") if isinstance(value, bytes) else value
        if row in faults or not isinstance(text, str | None):
            fault = faults.get(row, f"it holds {value!r:.80}, which is not text.")
            yield Record(path, row + 1, False, None, fault=fault)
        elif text and not text.isspace():
            yield Record(path, row + 1, False, None if len(text) > MAX_CHARACTERS else str(text))


def _parts(file: IO[str], separator: str | None, inline: bool) -> Iterator[tuple[str, bool]]:
    """Yields lines, long ones in parts, and whether each is the end of a document, not its text."""
    ahead, at_line_start, at_end = "", True, False
    size = _PIECE_CHARACTERS + len(separator or "")  # so that no cut hides a separator
    while ahead := ahead if ahead.endswith("\n") else ahead + file.readline(size - len(ahead)):
        part = ahead[:_PIECE_CHARACTERS]
        ends = part.strip() == separator if at_line_start else at_end and part.isspace()
        if inline and separator and not ends and (at := ahead.find(separator)) >= 0:
            part, ends = ahead[:at] or separator, at == 0
        yield part, ends
        ahead, at_line_start, at_end = ahead[len(part) :], part.endswith("\n"), ends
    yield "", True


def _lines(file: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yields stripped lines, and passes over one that is too long without ever holding it."""
    for number in itertools.count(1):
        line = file.readline(MAX_CHARACTERS + 1)
        if not line:
            return
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Files joined end to end keep their byte-order marks.
            yield number, line.strip().strip("\ufeff").strip()
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = file.readline(MAX_CHARACTERS)


def _paragraph(path: str, lines: Iterator[tuple[int, str | None]]) -> Record:
    first = next(lines)
    parts, size = [], -1
    for _, text in itertools.chain([first], lines):
        if text is None or (size := size + len(text) + 1) > MAX_CHARACTERS:
            return Record(path, first[0], False, None)
        parts.append(text)
    return Record(path, first[0], False, " ".join(parts))
