"""Makes a table of a CSV file: its header, its cells, and then a type for each column."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables import csv_values
from jaxbatch.formats.tables.csv_header import NO_SEPARATOR, CsvHeader, CsvOptions, find_header
from jaxbatch.formats.tables.csv_values import has_text
from jaxbatch.formats.tables.parts import LoadedPart
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import open_text

_BLOCK_BYTES = 2**24
_PROSE = ("text", "prompt", "completion", "chosen", "rejected")  # which `tokenize` looks for


class CsvPart(LoadedPart):
    """The whole file is parsed into memory, since a column's type depends on all of its cells.

    Attributes:
        codes: The columns of whole numbers, their lists or categories that were kept as text.
    """

    def __init__(
        self, file: StoredFile, wanted: Callable[[str], bool], options: CsvOptions
    ) -> None:
        self.path, self.name, self._file, self._options = file.path, repr(file.path), file, options
        self._header = find_header(file, options)
        given = self._header.names
        self.columns = [name for name in given if name]
        # pandas and R write their index first, without a name.
        self._has_index = not given[0] and "index" not in given
        names = [name or f"column {at + 1}" for at, name in enumerate(given)]
        names[0] = "index" if self._has_index else names[0]
        self._wanted = {at: name for at, name in enumerate(names) if wanted(name)}
        self.codes: set[str] = set()
        self.measure()

    def keep_codes(self, names: set[str]) -> None:
        """Reads the file again, if it has numbers in a column that holds codes in another."""
        if any(field.name in names and pa.types.is_integer(field.type) for field in self.schema):
            self._options = self._options._replace(codes=sorted(names))
            del self.table
            self.measure()

    def load(self) -> Any:
        cells, separator = (
            read_cells(self._file, self._header, self._options),
            self._header.separator,
        )
        self._check_one_header(cells)
        mark = self._options.decimal or csv_values.decimal_mark(cells, separator)
        spelling = csv_values.Spelling(separator, mark)
        if csv_values.ends_in_totals(cells, spelling):
            raise DataError(
                f"The last row of {self.name} holds the totals of the others. Remove that row."
            )
        names, columns = [], []
        for at, name in self._wanted.items():
            if not (self._header.names[at] or csv_values.has_text(cells[at]).any()):
                continue  # the lines end in separators
            column = self._typed(cells[at], name, spelling)
            if not (self._has_index and at == 0 and pa.types.is_integer(column.type)):
                names.append(name)
                columns.append(column)
        return pa.table(columns, names) if names else pa.table({"": cells[0]}).select([])

    def row_name(self, row: int) -> str:
        return f"row {row:,} of {self.name} (the first below the header is row 0)"

    def _typed(self, cells: Any, name: str, spelling: csv_values.Spelling) -> Any:
        column, options = cells, self._options
        spelling = spelling._replace(is_number=name in options.numbers)
        if name in options.categories:
            is_text = name in options.texts or name in options.codes
            if not is_text and (found := csv_values.as_categories(cells, spelling)) is not None:
                return found
            self.codes.add(name)
            return csv_values.trimmed_or_null(cells)
        if name not in options.texts:
            column = csv_values.typed(cells, name, spelling, self.row_name)
        if pa.types.is_integer(column.type) and name not in options.numbers:
            digits = csv_values.as_typed(cells, column)
            if name in options.codes or csv_values.are_codes(digits):
                self.codes.add(name)
                return digits
        if column.type != pa.large_string():
            return column
        if csv_values.are_lists(column):
            self.codes.add(name)
        if self._is_prose(cells, name):
            column = cells
        if len(self._header.names) == 1:  # lines of text
            return column.filter(csv_values.has_text(column))
        if name in options.nullable:
            return pc.if_else(csv_values.has_text(column), column, None)
        return column

    def _is_prose(self, cells: Any, name: str) -> bool:
        """Whether the spaces around a column's cells are text, as in code, and so are kept."""
        if self._header.is_padded or name == self._options.label:
            return False
        return name in _PROSE or pc.any(pc.match_substring(cells, "\n")).as_py()

    def _check_one_header(self, cells: list[Any]) -> None:
        """Among numbers a second header is an error anyway, but among text it would be a row."""
        if len(cells) < 2:
            return
        rows = np.flatnonzero(pc.equal(cells[-1], self._header.names[-1]))
        for column, name in zip(cells, self._header.names, strict=True):
            found = pc.utf8_trim(column.take(rows), " \t\ufeff")
            rows = rows[np.asarray(pc.equal(found, name), bool)]
        if rows.size:
            raise DataError(
                f"The header is repeated in {self.row_name(int(rows[0]))}. Remove that line. If "
                "you joined several files, give Table a list of them instead."
            )


def read_cells(file: StoredFile, header: CsvHeader, options: CsvOptions) -> list[Any]:
    """Returns each column below the header as text, without the rows that are blank."""
    with open_text(file, options.encoding) as stream:
        for _ in range(header.lines):
            stream.readline()
        data = b"".join(text.encode() for text in iter(lambda: stream.read(_BLOCK_BYTES), ""))
    # With one column, a blank line between two others is how an empty cell is saved.
    if is_narrow := len(header.names) == 1:
        is_double_spaced = re.fullmatch(rb"(?:\n[^\n]++\n)++\n?", data)
        data = _without_blank_ends(data.replace(b"\n\n", b"\n") if is_double_spaced else data)
    table = _with_or_without_quotes(file.path, data + b"\n", header, options.quoted)
    blank = np.arange(0 if is_narrow and data else len(table))
    for column in table.columns:
        blank = blank[~has_text(column.take(blank))] if blank.size else blank
    if blank.size:
        table = table.filter(~np.isin(np.arange(len(table)), blank))
    return [column.combine_chunks() for column in table.columns]


def _without_blank_ends(data: bytes) -> bytes:
    """Drops the blank lines at either end, and keeps the spaces in the others."""
    if not (last := len(data.rstrip())):
        return b""
    start = data.rfind(b"\n", 0, len(data) - len(data.lstrip())) + 1
    return data[start:last] + data[last:].partition(b"\n")[0]


def _with_or_without_quotes(path: str, data: bytes, header: CsvHeader, quoted: bool | None) -> Any:
    """Files with tabs or bars often do not quote, so that a cell may begin with its own quote."""
    if quoted is False or b'"' not in data:
        return _parse(path, data, header, quoted=False)
    mark = re.escape(header.separator.encode())
    is_lone_tsv = header.separator == NO_SEPARATOR and ".tsv" in path.lower()
    if quoted or not (header.separator in "\t|" or is_lone_tsv):
        return _with_quotes(path, data, header)
    one_cell = rb'"(?:[^"\n%b]++|"")*+" *+(?=[\n%b])' % (mark, mark)
    if _first_odd_quote(data, mark, one_cell) is None:
        return _parse(path, data, header, quoted=True)
    plain = None
    with contextlib.suppress(DataError):
        plain = _parse(path, data, header, quoted=False)
    if plain is not None and _first_odd_quote(data, mark, _closed(mark)) is not None:
        return plain
    try:
        table = _with_quotes(path, data, header)
    except DataError:
        if plain is None:
            raise
        return plain
    # Both ways may be meant. Only a writer that quotes doubles a quote within a cell.
    cells = [] if re.search(rb'[^\n%b]""' % mark, data) else _cells_of_several_lines(table)
    if not (cells := [cell for cell in cells if is_lone_tsv or header.separator in cell]):
        return table
    if plain is not None and not is_lone_tsv and any(cell.count("\n") > 1 for cell in cells):
        return plain  # a whole row lies between two quotes
    raise DataError(
        f"In {path!r}, quotes enclose several lines: {cells[0]!r:.80}. If those are one cell, "
        "pass quoted=True. If each line is a row, pass quoted=False."
    )


def _cells_of_several_lines(table: Any) -> list[str]:
    found = (column.filter(pc.match_substring(column, "\n")) for column in table.columns)
    return [cell for cells in found for cell in cells.to_pylist()]


def _with_quotes(path: str, data: bytes, header: CsvHeader) -> Any:
    mark = re.escape(header.separator.encode())
    # A quote that is closed on its own line swallows no row, whatever follows it.
    place = _first_odd_quote(data, mark, _closed(mark) + rb'|"(?:[^"\n]++|"")*+"')
    if place is not None:
        line = header.lines + data.count(b"\n", 0, place) + 1
        raise DataError(
            f"A quote in line {line:,} of {path!r} is never closed at the end of a cell. Close it, "
            "or pass quoted=False if the file's quotes are plain text."
        )
    return _parse(path, data, header, quoted=True)


def _closed(mark: bytes) -> bytes:
    """Matches a quoted cell, which may hold separators and line ends."""
    return rb'"(?:[^"]++|"")*+" *+(?=[\n%b])' % mark


def _first_odd_quote(data: bytes, mark: bytes, allowed: bytes) -> int | None:
    """Returns the place of the first quote that begins a cell, but not an `allowed` one."""
    found = re.match(rb'(?:[^"]++|(?<=[^\n%b])"|%b)*+' % (mark, allowed), data)
    return found.end() if found and found.end() < len(data) else None


def _parse(path: str, data: bytes, header: CsvHeader, *, quoted: bool) -> Any:
    numbers, odd = [str(at) for at in range(len(header.names))], []

    def judge(row: Any) -> str:
        if not row.text.strip(f'{header.separator}" \t'):
            return "skip"
        odd.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, column_names=numbers
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=len(numbers) > 1,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not odd:
            raise DataError(
                f"{path!r} cannot be parsed ({error!s:.200}). A row may have at most "
                f"{_BLOCK_BYTES // 2**20} MiB."
            ) from error
        above = (b"\n" + data).partition(b"\n" + odd[0].text.encode() + b"\n")[0]
        line = header.lines + above.count(b"\n") + 1
        raise DataError(
            f"Line {line:,} of {path!r} has {odd[0].actual_columns} cells, but the header has "
            f"{len(numbers)}: {odd[0].text!r:.120}. Correct or remove the line. If the header is "
            f"not [{arguments.listed(header.names, 6)}], pass separator or skip_lines."
        ) from error
