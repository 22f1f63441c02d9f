"""Finds the separator and the header of a CSV file, from its first lines."""

import collections
import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text

_SEPARATORS = "\t;,|"  # of two that fit equally well, the first is the rarer inside a cell
_NO_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**18, 200
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's own way to name the separator
_JSON_OR_XML = re.compile(r'\s*(\{\s*"|\[\s*[{\[]|<[?!]|<html)')
_VALUE = re.compile(r"[+-]?[.,]?\d[\d.,:/ T-]*(e[+-]?\d+)?")


class CsvOptions(NamedTuple):
    """What a user has said of a file.

    Attributes:
        texts: The columns that must stay text.
        nullable: The columns in which an empty cell is a null, even among text.
    """

    separator: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: Sequence[str] | None = None
    encoding: str | None = None
    texts: Sequence[str] = ()
    nullable: Sequence[str | None] = ()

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
    row = rows[0 if options.skip_lines is not None else _header_place(rows)]
    names, lines = [cell.strip() for cell in row.cells], skipped + row.lines
    if options.skip_lines is None and _are_values(names):
        raise DataError(
            f"{file.path!r} seems to have no header: line {lines:,} is "
            f"[{arguments.listed(names, 6)}]. Name its columns with names=[...]. If that line is "
            f"the header, pass skip_lines={lines - 1}."
        )
    return Header(separator, lines, names)


def _rows(sample: str, separator: str) -> list[_Row]:
    """Returns the first rows that are not blank."""
    reader, rows = csv.reader(io.StringIO(sample), delimiter=separator), []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(_Row(cells, reader.line_num))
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
    width = _usual_width(rows)
    for place, row in enumerate(rows[:-1]):
        filled = [at for at, cell in enumerate(row.cells) if cell.strip()]
        is_comment = row.cells[0].startswith("#") and (len(row.cells) != width or width == 1)
        is_title = len(filled) == 1 and (width > 2 or (width == 2 and filled == [0]))
        is_note = len(filled) == 2 and width > 3
        if not (is_comment or is_title or is_note):
            return place
    return len(rows) - 1


def _are_values(cells: Sequence[str]) -> bool:
    """Whether a row has too many numbers or dates to be a header."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in filled if _VALUE.fullmatch(cell)]
    counts_up = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]  # as pandas
    return 2 * len(numbers) >= len(filled) and not counts_up
