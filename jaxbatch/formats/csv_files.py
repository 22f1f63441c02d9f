"""Makes a table of a CSV file: its header, its cells, and then a type for each column."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxbatch.errors import DataError
from jaxbatch.formats import csv_values
from jaxbatch.formats.csv_cells import read_cells
from jaxbatch.formats.csv_header import CsvOptions, find_header
from jaxbatch.formats.table_parts import LoadedPart
from jaxbatch.storage.stored_file import StoredFile


class CsvPart(LoadedPart):
    """The whole file is parsed into memory, since a column's type depends on all of its cells.

    Attributes:
        codes: The columns of whole numbers, or of lists of them, that were kept as text.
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
        if name not in options.texts:
            spelling = spelling._replace(is_number=name in options.numbers)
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
        if len(self._header.names) == 1:  # lines of text
            return column.filter(csv_values.has_text(column))
        if name in options.nullable:
            return pc.if_else(csv_values.has_text(column), column, None)
        return column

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
