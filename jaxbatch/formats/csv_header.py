"""Finds the separator and the header of a CSV file, from its first lines."""

import collections
import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.csv_values import NULLS
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text
from jaxbatch.voting import vote

_SEPARATORS = "\t;,|"  # of two that fit equally well, the first is the rarer inside a cell
_NO_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**18, 200
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's own way to name the separator
_JSON_OR_XML = re.compile(r'\s*(\{\s*"|\[\s*[{\[]|<[?!]|<html)')
_VALUE = re.compile(r"[+-]?[.,]?\d[\d.,:/ T-]*(e[+-]?\d+)?")
# What a cell may be that a column's name seldom is. The first that fits counts.
_FORMS = {
    "year": r"(19|20)\d\d",
    "date": r"\d+([-/.]\d+){2}([ T]\d.*)?",
    "number": _VALUE.pattern,
    "boolean": r"(?i)true|false",
    "address": r"\S+[./]\w{2,4}|\w+://\S+",
    "sentence": r"(?s).*[.!?。]|\S+(\s+\S+){4,}",
}
_TYPED = ("year", "date", "number", "boolean")


class CsvOptions(NamedTuple):
    """What a user has said of a file.

    Attributes:
        texts: The columns that must stay text.
        nullable: The columns in which an empty cell is a null, even among text.
        numbers: The columns that are numbers, even with leading zeros.
        codes: The columns whose whole numbers stay as they were typed.
    """

    separator: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: Sequence[str] | None = None
    encoding: str | None = None
    texts: Sequence[str] = ()
    nullable: Sequence[str | None] = ()
    numbers: Sequence[str | None] = ()
    codes: Sequence[str] = ()

    def checked(self) -> Self:
        """Checks the arguments of `Table`."""
        separator, decimal, skip, names, encoding, *_ = self
        is_character = isinstance(separator, str) and len(separator.encode()) == 1
        if separator is not None and (not is_character or separator in '"\r\n'):
            raise ValueError(f'separator must be one character, such as ";", not {separator!r}.')
        if decimal is not None:
            arguments.choice("decimal", decimal, (".", ","))
        return self._replace(
            skip_lines=None if skip is None else arguments.integer("skip_lines", skip, 0),
            names=None if names is None else [*map(str, arguments.distinct("names", names))],
            encoding=checked_encoding(encoding),
        )


class Header(NamedTuple):
    """The separator, the count of lines before the first row, and each column's name or ""."""

    separator: str
    lines: int
    names: list[str]


class _Row(NamedTuple):
    cells: list[str]
    lines: int  # in the sample, up to its end
    after_blank: bool


def find_header(file: StoredFile, options: CsvOptions) -> Header:
    """Works out whatever the options leave open."""
    skipped, separator = options.skip_lines or 0, options.separator
    with open_text(file, options.encoding) as stream:
        for _ in range(skipped):
            stream.readline()
        sample = stream.read(_SAMPLE_CHARACTERS) + stream.readline(_SAMPLE_CHARACTERS)
    if hint := _HINT.match(sample):
        sample, skipped, separator = sample[hint.end() :], skipped + 1, separator or hint[1]
    if "\0" in sample or (_JSON_OR_XML.match(sample) and not separator):
        found = "has a NUL byte" if "\0" in sample else "begins like JSON, XML or HTML"
        raise DataError(
            f"{file.path!r} {found}, so it is not CSV. Table reads Parquet, Arrow, CSV and TSV."
        )
    if separator is None:
        fits = {mark: _fit(_rows(sample, mark)) for mark in _SEPARATORS}
        best = max(fits, key=fits.__getitem__)
        separator = best if fits[best][0] else _NO_SEPARATOR
    if not (rows := _rows(sample, separator)):
        raise DataError(f"{file.path!r} has no rows. Check the file.")
    if options.names is not None:
        return Header(separator, skipped, list(options.names))
    rows = rows[0 if options.skip_lines is not None else _header_place(rows) :]
    names, lines = [cell.strip() for cell in rows[0].cells], skipped + rows[0].lines
    if options.skip_lines is not None:
        return Header(separator, lines, names)
    if _are_values(names) or _is_like_the_rest(names, rows[1:]):
        raise DataError(
            f"{file.path!r} seems to have no header: line {lines:,} is "
            f"[{arguments.listed(names, 6)}]. Name its columns with names=[...]. If that line is "
            f"the header, pass skip_lines={lines - 1}."
        )
    if not any(names[1:]) and _is_set_off(rows, 1) and _form(rows[1].cells[0]) not in _TYPED:
        raise DataError(
            f"In {file.path!r}, {names[0]!r:.80} may be a title or the header. If it is the "
            f"header, pass skip_lines={lines - 1}. If {rows[1].cells[0]!r:.80} is, pass "
            f"skip_lines={skipped + rows[1].lines - 1}."
        )
    return Header(separator, lines, names)


def _rows(sample: str, separator: str) -> list[_Row]:
    """Returns the first rows that are not blank."""
    reader, rows = csv.reader(io.StringIO(sample), delimiter=separator), []
    after_blank = False
    try:
        for cells in reader:
            if is_filled := any(cell.strip() for cell in cells):
                rows.append(_Row(cells, reader.line_num, after_blank))
            after_blank = not is_filled
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:  # a very long cell, which pyarrow will judge
        pass
    return rows


def _usual_width(rows: Sequence[_Row]) -> int:
    """A row of one cell counts for half, since titles and notes are such rows."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width), default=1)


def _fit(rows: Sequence[_Row]) -> tuple[float, bool]:
    """Scores a separator by the share of rows that it cuts alike, and by finding names."""
    if not rows:
        return 0, False
    place, width = _header_place(rows), _usual_width(rows)
    is_named = not _are_values(rows[place].cells)
    if width == 1:  # a header is still a header if the lines below it are broken
        return (1e-3 if len(rows[place].cells) > 1 else 0), is_named
    if place and not is_named and width == 2:  # one column of numbers with decimal commas
        return 0, False
    return sum(len(row.cells) == width for row in rows) / len(rows), is_named


def _header_place(rows: Sequence[_Row]) -> int:
    """Passes over comments, and over titles, which fill fewer cells than a header does."""
    cells = _usual_width(rows)
    places = [[at for at, cell in enumerate(row.cells) if cell.strip()] for row in rows]
    width = min(cells, max(own[-1] for own in places) + 1)  # lines may end in separators
    if width == 1:  # Only a blank line tells a title from a header, and only above values.
        values = [at for at, row in enumerate(rows) if _form(row.cells[0]) in _TYPED]
        first = min(values, default=0)
        if first > 1 and 2 * len(values) > len(rows) - first and _is_set_off(rows, first - 1):
            return first - 1
    for place, (row, filled) in enumerate(zip(rows[:-1], places, strict=False)):
        is_comment = row.cells[0].startswith("#") and (len(row.cells) != cells or width == 1)
        is_title = len(filled) == 1 and (width > 2 or (width == 2 and filled == [0]))
        is_note = len(filled) == 2 and width > 3
        if not (is_comment or is_title or is_note):
            return place
    return len(rows) - 1


def _is_set_off(rows: Sequence[_Row], place: int) -> bool:
    """Whether a row could be a header below a title: it follows a blank line, unlike the next."""
    spacing = [row.after_blank for row in rows[place : place + 2]]
    return spacing == [True, False] and rows[place].cells[0].strip().lower() not in NULLS


def _is_like_the_rest(cells: Sequence[str], rows: Sequence[_Row]) -> bool:
    """Whether some cell is like those below it, while none is a name above values or paths."""
    below = [[cell.strip().lstrip("\ufeff") for cell in row.cells] for row in rows]
    # A header that comes again, as in files that were joined, has an error of its own.
    is_repeated = len(cells) > 1 and cells in below
    below = [row for row in below if len(row) == len(cells) and not (is_repeated and row == cells)]
    is_like = False
    for cell, *column in zip(cells, *below, strict=True):
        column = [other for other in column if other.lower() not in NULLS]
        if not column or cell.lower() in NULLS:
            continue
        own, usual = _form(cell), vote(map(_form, column)).winner
        if (usual in _TYPED and own not in _TYPED) or (usual == "address" and "." not in cell):
            return False
        is_class = cell in column and len(set(column)) <= max(len(column) / 2, 10)
        is_like |= (is_class and not is_repeated) or own == usual != ""
    return is_like and not _counts_up(cells)


def _form(cell: str) -> str:
    """Returns a key of `_FORMS`, or the same text for all ids such as "S07", or else ""."""
    cell = cell.strip()[:200]
    found = (name for name, pattern in _FORMS.items() if re.fullmatch(pattern, cell))
    return next(found, re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else "")


def _are_values(cells: Sequence[str]) -> bool:
    """Whether a row has too many numbers or dates to be a header."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    return 2 * sum(map(bool, map(_VALUE.fullmatch, filled))) >= len(filled) and not _counts_up(
        filled
    )


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the numbers are 0, 1, 2 and so on, as pandas names columns."""
    numbers = [cell for cell in cells if _VALUE.fullmatch(cell)]
    return len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]
