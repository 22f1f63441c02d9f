"""Has pyarrow parse the cells of a CSV file, and refuses rows that do not fit its header."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import csv_values
from jaxbatch.formats.csv_header import CsvOptions, find_header
from jaxbatch.formats.table_parts import LoadedPart
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import open_text

_BLOCK_BYTES = 2**24


class CsvPart(LoadedPart):
    """The whole file is parsed into memory, since a column's type depends on all of its cells.

    Attributes:
        codes: The columns of whole numbers that were kept as text.
    """

    def __init__(
        self, file: StoredFile, wanted: Callable[[str], bool], options: CsvOptions
    ) -> None:
        self.path, self.name, self._file, self._options = file.path, repr(file.path), file, options
        self._separator, self._skip, self._header = find_header(file, options)
        self.columns = [name for name in self._header if name]
        # pandas and R write their index first, without a name.
        self._has_index = not self._header[0] and "index" not in self._header
        names = ["index", *self._header[1:]] if self._has_index else self._header
        self._wanted = {at: name for at, name in enumerate(names) if name and wanted(name)}
        self.codes: set[str] = set()
        self.measure()

    def keep_codes(self, names: set[str]) -> None:
        """Reads the file again, if it has numbers in a column that holds codes in another."""
        if any(field.name in names and pa.types.is_integer(field.type) for field in self.schema):
            self._options = self._options._replace(codes=sorted(names))
            del self.table
            self.measure()

    def load(self) -> Any:
        cells, options = self._cells(), self._options
        for at, name in enumerate(self._header):
            if not name and at and csv_values.has_text(cells[at]).any():
                raise DataError(
                    f"Column {at + 1} of {self.name} has values, but no name in the header. Name "
                    "it or remove it."
                )
        self._check_one_header(cells)
        mark = options.decimal or csv_values.decimal_mark(cells, self._separator)
        if csv_values.ends_in_totals(cells, mark):
            raise DataError(
                f"The last row of {self.name} holds the totals of the others. Remove that row."
            )
        names, columns = [], []
        for at, name in self._wanted.items():
            column = cells[at]
            if name not in options.texts:
                column = csv_values.typed(column, name, mark, self.row_name)
            if column.type == pa.large_string() and len(cells) == 1:  # lines of text
                column = column.filter(csv_values.has_text(column))
            elif column.type == pa.large_string() and name in options.nullable:
                column = pc.if_else(csv_values.has_text(column), column, None)
            elif pa.types.is_integer(column.type) and name not in options.numbers:
                digits = csv_values.as_typed(cells[at], column)
                if name in options.codes or csv_values.are_codes(digits):
                    self.codes.add(name)
                    column = digits
            if not (self._has_index and at == 0 and pa.types.is_integer(column.type)):
                names.append(name)
                columns.append(column)
        return pa.table(columns, names) if names else pa.table({"": cells[0]}).select([])

    def row_name(self, row: int) -> str:
        return f"row {row:,} of {self.name} (the first below the header is row 0)"

    def _check_one_header(self, cells: list[Any]) -> None:
        """Among numbers a second header is an error anyway, but among text it would be a row."""
        if len(cells) < 2:
            return
        rows = np.flatnonzero(pc.equal(cells[-1], self._header[-1]))
        for column, name in zip(cells, self._header, strict=True):
            found = pc.utf8_trim(column.take(rows), " \t\ufeff")
            rows = rows[np.asarray(pc.equal(found, name), bool)]
        if rows.size:
            raise DataError(
                f"The header is repeated in {self.row_name(int(rows[0]))}. Remove that line. If "
                "you joined several files, give Table a list of them instead."
            )

    def _cells(self) -> list[Any]:
        """Returns each column as text, without the rows that are blank."""
        with open_text(self._file, self._options.encoding) as stream:
            for _ in range(self._skip):
                stream.readline()
            data = b"".join(text.encode() for text in iter(lambda: stream.read(_BLOCK_BYTES), ""))
        # With one column, a blank line between two others is how an empty cell is saved.
        is_narrow = len(self._header) == 1
        if is_narrow and re.fullmatch(rb"(?:\n[^\n]++\n)++\n?", data):  # unless it follows each
            data = data.replace(b"\n\n", b"\n")
        data, odd = data.strip() if is_narrow else data, []

        def judge(row: Any) -> str:
            if row.text.strip(f'{self._separator}" \t'):
                odd.append(row)
                return "error"
            return "skip"

        numbers = [str(at) for at in range(len(self._header))]
        # A last row of nothing but separators, which an unclosed quote would swallow.
        ending = "\n" + self._separator.join(['""'] * len(numbers)) + "\n"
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
                    ignore_empty_lines=not is_narrow,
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
        if table.column(len(numbers) - 1)[-1].as_py() not in ("", '""'):
            raise DataError(
                f"A quote in {self.row_name(len(table) - 1)} is never closed. Close it, or double "
                "it and put quotes around its cell."
            )
        table = table.slice(0, len(table) - 1)
        blank = np.arange(0 if is_narrow and data else len(table))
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
