"""Finds the separator and the header of a CSV file, and has pyarrow parse its cells."""

import collections
import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import csv_values
from jaxbatch.formats.table_parts import LoadedPart
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text

_SEPARATORS = "\t;,|"  # of two that fit equally well, the first is the rarer inside a cell
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**17 - 1, 200  # the `csv` module takes no longer cell
_BLOCK_BYTES = 2**24
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's own way to name the separator


class CsvOptions(NamedTuple):
    """What a user has said of a file. `texts` are the columns that must stay text."""

    separator: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: tuple[str, ...] | None = None
    encoding: str | None = None
    texts: tuple[str, ...] = ()

    @classmethod
    def checked(
        cls,
        separator: Any,
        decimal: Any,
        skip: Any,
        names: Any,
        encoding: Any,
        dtypes: Mapping[str, Any],
    ) -> Self:
        """Takes the arguments of `Table`."""
        is_character = isinstance(separator, str) and len(separator.encode()) == 1
        if separator is not None and (not is_character or separator in '"\r\n'):
            raise ValueError(f'separator must be one character, such as ";", not {separator!r}.')
        return cls(
            separator,
            None if decimal is None else arguments.choice("decimal", decimal, (".", ",")),
            None if skip is None else arguments.integer("skip_lines", skip, 0),
            None if names is None else tuple(map(str, arguments.distinct("names", names))),
            checked_encoding(encoding),
            tuple(name for name, dtype in dtypes.items() if np.dtype(dtype).kind == "U"),
        )


class _Row(NamedTuple):
    cells: list[str]
    lines: int  # in the file, up to its end


class CsvPart(LoadedPart):
    """The whole file is parsed into memory, since a column's type depends on all of its cells."""

    def __init__(
        self, file: StoredFile, wanted: Callable[[str], bool], options: CsvOptions
    ) -> None:
        self.path, self.name, self._file, self._options = file.path, repr(file.path), file, options
        with open_text(file, options.encoding) as stream:
            skipped = [stream.readline() for _ in range(options.skip_lines or 0)]
            sample = stream.read(_SAMPLE_CHARACTERS)
            if len(sample) == _SAMPLE_CHARACTERS:
                sample += stream.readline()
        self._skip, self._separator = len(skipped), options.separator
        if hint := _HINT.match(sample):
            sample, self._skip = sample[hint.end() :], self._skip + 1
            self._separator = self._separator or hint[1]
        self._header = self._find_header(sample)
        self.columns = [name for name in self._header if name]
        self._wanted = [at for at, name in enumerate(self._header) if name and wanted(name)]
        self.measure()

    def load(self) -> Any:
        cells = self._cells()
        for at, name in enumerate(self._header):
            if not name and at and csv_values.has_text(cells[at]).any():
                raise DataError(
                    f"Column {at + 1} of {self.name} has values, but no name in the header. Name "
                    "it or remove it."
                )
        names = [self._header[at] for at in self._wanted]
        mark = self._options.decimal or csv_values.decimal_mark(cells, self._separator)
        columns = [
            csv_values.typed(cells[at], name, mark, self.row_name, name in self._options.texts)
            for at, name in zip(self._wanted, names, strict=True)
        ]
        return pa.table(columns, names) if names else pa.table({"": cells[0]})

    def row_name(self, row: int) -> str:
        return f"row {row:,} of {self.name} (the first below the header is row 0)"

    def _find_header(self, sample: str) -> list[str]:
        """Also settles the separator, and how many lines come before the first row."""
        if "\0" in sample or re.match(r'\s*(\{\s*"|\[\s*[{\[]|<[?!a-z])', sample):
            raise DataError(f"{self.name} is not Parquet, Arrow, CSV or TSV. Convert it to one.")
        tried = {mark: _rows(sample, mark) for mark in self._separator or _SEPARATORS}
        self._separator = max(tried, key=lambda mark: _fit(tried[mark]))
        rows = tried[self._separator]
        if not self._options.separator and not _fit(rows)[0]:  # one column, so nothing separates
            self._separator, rows = "\x1f", _rows(sample, "\x1f")
        if not rows:
            raise DataError(f"{self.name} has no rows. Check the file.")
        if self._options.names is not None:
            return list(self._options.names)
        first = 0 if self._options.skip_lines is not None else _header_place(rows)
        self._skip += rows[first].lines
        header = [cell.strip() for cell in rows[first].cells]
        if self._options.skip_lines is None and csv_values.are_values(header):
            raise DataError(
                f"{self.name} seems to have no header: line {self._skip:,} is "
                f"[{arguments.listed(header, 6)}]. Name its columns with names=[...]. If that line "
                f"is the header, pass skip_lines={self._skip - 1}."
            )
        return header

    def _cells(self) -> list[Any]:
        """Returns each column as text, without the rows that are blank."""
        with open_text(self._file, self._options.encoding) as stream:
            for _ in range(self._skip):
                stream.readline()
            data = b"".join(text.encode() for text in iter(lambda: stream.read(_BLOCK_BYTES), ""))
        odd = []

        def judge(row: Any) -> str:
            if row.text.strip(f'{self._separator}" \t'):
                odd.append(row)
                return "error"
            return "skip"

        numbers = [str(at) for at in range(len(self._header))]
        # A last row of nothing but separators, which an unclosed quote would swallow.
        ending = "\n" + str(self._separator).join(['""'] * len(numbers)) + "\n"
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data + ending.encode()),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=_BLOCK_BYTES, column_names=numbers
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    quote_char=self._quote(data),
                    newlines_in_values=True,
                    invalid_row_handler=judge,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            if not odd:
                raise DataError(
                    f"{self.name} cannot be parsed ({error!s:.200}). Look for a quote that is "
                    "not closed."
                ) from error
            text = odd[0].text.removesuffix(ending)
            line = (
                self._skip
                + (b"\n" + data + b"\n").partition(b"\n" + text.encode() + b"\n")[0].count(b"\n")
                + 1
            )
            raise DataError(
                f"Line {line:,} of {self.name} has {odd[0].actual_columns} cells, but the header "
                f"has {len(numbers)}: {text!r:.120}. Correct or remove the line. If the header is "
                f"not [{arguments.listed(self._header, 6)}], pass separator or skip_lines."
            ) from error
        if table.column(-1 % len(numbers))[-1].as_py() not in ("", '""'):
            raise DataError(
                f"A quote in {self.row_name(len(table) - 1)} is never closed. Close it, or double "
                "it and put quotes around its cell."
            )
        table = table.slice(0, len(table) - 1)
        blank = np.arange(len(table))
        for column in table.columns:
            blank = blank[~csv_values.has_text(column.take(blank))] if blank.size else blank
        if blank.size:
            table = table.filter(~np.isin(np.arange(len(table)), blank))
        return [column.combine_chunks() for column in table.columns]

    def _quote(self, data: bytes) -> str | bool:
        """Many TSV files do not quote, so that a cell may well begin with a quote of its own."""
        if self._separator != "\t" or b'"' not in data:
            return '"'
        unquoted = re.sub(rb'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])', b"", data)
        return False if re.search(rb'(?<![^\t\n])"', unquoted) else '"'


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
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width), default=1)


def _fit(rows: Sequence[_Row]) -> tuple[float, bool]:
    """Scores a separator by the share of rows that it cuts alike, if it cuts out a header."""
    width = _usual_width(rows)
    if width == 1:
        return 0, False
    place = _header_place(rows)
    is_named = not csv_values.are_values(rows[place].cells)
    if not is_named and place:  # as for one column of numbers with decimal commas
        return 0, False
    return sum(len(row.cells) == width for row in rows) / len(rows), is_named


def _header_place(rows: Sequence[_Row]) -> int:
    """Passes over titles and comments, which fill fewer cells than a header does."""
    width = _usual_width(rows)
    for place, row in enumerate(rows[:-1]):
        filled = [at for at, cell in enumerate(row.cells) if cell.strip()]
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        is_title = len(filled) == 1 and (width > 2 or (width == 2 and filled == [0]))
        is_note = len(filled) == 2 and width > 3
        if not (is_comment or is_title or is_note):
            return place
    return 0 if len(rows) < 2 else len(rows) - 1
