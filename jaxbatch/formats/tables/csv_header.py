"""Finds the separator and the header of a CSV file, from its first lines.

The header is the first line. A later one is taken only where the file shows that the lines above it
are titles, and a file that may be read either way is refused.
"""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Self

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.csv_values import NULLS
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text
from jaxbatch.voting import vote

NO_SEPARATOR = "\x1f"  # for a file of one column

_SEPARATORS = "\t;,|"  # in the order in which they are tried
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**18, 200
_MOST_HEADER_LINES = 4
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's own way to name the separator
_JSON_OR_XML = re.compile(r'\s*(\{\s*"|\[\s*[{\[]|<[?!]|<html)')
_COMMENT = re.compile(r"#(?!\w)")  # "#tag" is a name
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,:/ T-]*(e[+-]?\d+)?")
# What a cell may be that a column's name seldom is. The first that fits counts.
_FORMS = {
    "year": r"(19|20)\d\d",
    "date": r"\d+([-/.]\d+){2}([ T]\d.*)?",
    "number": rf"(?i){_NUMBER.pattern}|[+-]?inf(inity)?",
    "boolean": r"(?i)true|false",
    "address": r"\S+[./]\w{2,4}|\w+://\S+",
    "sentence": r"(?s).*[.!?。]|\S+(\s+\S+){4,}",
}
_VALUES = ("year", "date", "number", "boolean")


class CsvOptions(NamedTuple):
    """What a user has said of a file.

    Attributes:
        texts: The columns that must stay text.
        nullable: The columns in which an empty cell is a null, even among text.
        numbers: The columns that are numbers, even with leading zeros.
        codes: The columns whose whole numbers stay as they were typed.
        categories: The columns that are text unless all their cells are whole numbers or booleans.
        label: The column of classes.
    """

    separator: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: Sequence[str] | None = None
    encoding: str | None = None
    quoted: bool | None = None
    texts: Sequence[str] = ()
    nullable: Sequence[str | None] = ()
    numbers: Sequence[str | None] = ()
    codes: Sequence[str] = ()
    categories: Sequence[str] = ()
    label: str | None = None

    def checked(self) -> Self:
        """Checks the arguments of `Table`."""
        separator, decimal, skip, names, encoding, *_ = self
        is_character = isinstance(separator, str) and len(separator.encode()) == 1
        if separator is not None and (not is_character or separator in '"\r\n'):
            raise ValueError(f'separator must be one character, such as ";", not {separator!r}.')
        if decimal is not None:
            arguments.choice("decimal", decimal, (".", ","))
        if not isinstance(self.quoted, bool | None):
            raise TypeError(f"quoted must be True or False, not {self.quoted!r:.80}.")
        return self._replace(
            skip_lines=None if skip is None else arguments.integer("skip_lines", skip, 0),
            names=None if names is None else [*map(str, arguments.distinct("names", names))],
            encoding=checked_encoding(encoding),
        )


class CsvHeader(NamedTuple):
    """The separator, the count of lines before the first row, and each column's name or "".

    `is_padded` says whether the first line has spaces around its cells, as in `age, city`.
    """

    separator: str
    lines: int
    names: list[str]
    is_padded: bool


class _Row(NamedTuple):
    """A row that is not blank, with its trimmed cells and the lines above and up to its end."""

    cells: list[str]
    start: int
    stop: int
    after_blank: bool
    is_padded: bool


def find_header(file: StoredFile, options: CsvOptions) -> CsvHeader:
    """Works out whatever the options leave open."""
    sample, skipped, separator = _sample(file, options)
    marks = separator or _SEPARATORS + NO_SEPARATOR
    cuts = {mark: _rows(sample, mark, skipped, options.quoted) for mark in marks}
    if not (cuts := {mark: rows for mark, rows in cuts.items() if rows}):
        raise DataError(f"{file.path!r} has no rows. Check the file.")
    if options.names is not None:
        fitting = (mark for mark, rows in cuts.items() if _width(rows) == len(options.names))
        separator = NO_SEPARATOR if len(options.names) == 1 and not separator else None
        separator = separator or next(fitting, _of_first_line(cuts))
        is_padded = separator in cuts and cuts[separator][0].is_padded
        return CsvHeader(separator, skipped, [*options.names], is_padded)
    if options.skip_lines is None:
        separator, rows = _without_titles(file.path, _without_comments(file.path, cuts))
        _check_is_header(file.path, rows)
        _check_is_one_line(file.path, rows, options.texts)
    else:
        rows = cuts[separator := _of_first_line(cuts)]
    return CsvHeader(separator, rows[0].stop, rows[0].cells, rows[0].is_padded)


def _sample(file: StoredFile, options: CsvOptions) -> tuple[str, int, str | None]:
    """Returns the first lines, how many were skipped above them, and any stated separator."""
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
    return sample, skipped, separator


def _rows(sample: str, separator: str, skipped: int, quoted: bool | None) -> list[_Row]:
    """Returns the first rows that are not blank."""
    quote = None if quoted is False else '"'
    reader, rows = csv.reader(io.StringIO(sample), delimiter=separator, quotechar=quote), []
    start, after_blank = skipped, False
    try:
        for typed in reader:
            cells, stop = [cell.strip() for cell in typed], skipped + reader.line_num
            if any(cells):
                rows.append(_Row(cells, start, stop, after_blank, cells != typed))
            start, after_blank = stop, not any(cells)
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:  # a very long cell, which pyarrow will judge
        pass
    return rows


def _width(rows: Sequence[_Row]) -> int:
    """Returns the usual count of cells, among the rows that have several."""
    return vote([len(row.cells) for row in rows[::-1] if len(row.cells) > 1] or [1]).winner


def _even(cuts: dict[str, list[_Row]]) -> list[str]:
    """Returns the separators that cut every line into the same number of cells."""
    widths = {mark: {len(row.cells) for row in rows} for mark, rows in cuts.items()}
    return [mark for mark, own in widths.items() if len(own) == 1 and own != {1}]


def _of_first_line(cuts: dict[str, list[_Row]]) -> str:
    """Returns the separator of a file that has no title."""
    if even := _even(cuts):
        return even[0]
    widest = max(cuts, key=lambda mark: len(cuts[mark][0].cells))
    if len(cuts[widest][0].cells) > 1 or NO_SEPARATOR not in cuts:
        return widest
    # One column. If numbers with commas are quoted in it, its writer separates by commas.
    rows = cuts.get(",", [])
    is_quoted = _width(rows) == 1 and any(re.fullmatch(r"\d+(,\d+)+", r.cells[0]) for r in rows)
    return "," if is_quoted else NO_SEPARATOR


def _without_comments(path: str, cuts: dict[str, list[_Row]]) -> dict[str, list[_Row]]:
    """Drops the comments at the top, but not the last if it is the header, as NumPy writes it."""
    count = min(
        next((at for at, row in enumerate(rows) if not _COMMENT.match(row.cells[0])), 0)
        for rows in cuts.values()
    )
    if not count:
        return cuts
    rest = {mark: rows[count:] for mark, rows in cuts.items()}
    last, rows = cuts[separator := _of_first_line(rest)][count - 1], rest[separator]
    is_apart = len(last.cells) != len(rows[0].cells) or _is_set_off(rows, 0)
    is_named = all(map(_is_word, rows[0].cells))
    if is_apart or _names_values(rows) or (is_named and len(last.cells) == 1):
        return rest
    if is_named:
        _refuse_title(path, last, rows[0])
    return {mark: rows[count - 1 :] for mark, rows in cuts.items()}


def _without_titles(path: str, cuts: dict[str, list[_Row]]) -> tuple[str, list[_Row]]:
    """Returns the separator, and the rows from the header on."""
    for separator in _even(cuts) or cuts:
        rows = cuts[separator]
        if not _is_table(separator, rows, place := _below_titles(rows)):
            continue
        if place and not (_names_values(rows[place:]) or _is_set_off(rows, place)):
            _refuse_title(path, rows[0], rows[place])
        return separator, rows[place:]
    rows = cuts[separator := _of_first_line(cuts)]
    # In one column a title looks like a row, so it needs both a blank line and numbers below.
    place = len([*itertools.takewhile(lambda row: _is_word(row.cells[0]), rows)]) - 1
    is_titled = place > 0 and _is_set_off(rows, place) and _names_values(rows[place:])
    return separator, rows[place if is_titled and not any(rows[0].cells[1:]) else 0 :]


def _below_titles(rows: Sequence[_Row]) -> int:
    """Counts the first lines that have the shape of titles."""
    width = _width(rows)
    for place, row in enumerate(rows):
        if place and _is_set_off(rows, place) and _names_values(rows[place:]):
            return place  # below notes that a spreadsheet has padded to the table's width
        if len(row.cells) == width and all(row.cells[1:]):
            break
    named = (at for at, r in enumerate(rows) if any(r.cells[1:]) and 2 * len(r.cells) > width)
    return next(named, len(rows))


def _is_table(separator: str, rows: Sequence[_Row], place: int) -> bool:
    """Whether the rows from `place` on are several columns, and not one that holds separators."""
    widths = [len(row.cells) for row in rows[place:]]
    if len(widths) < 2 or 2 * widths.count(_width(rows)) <= len(widths):
        return False
    if not place or _names_values(rows[place:]):
        return True
    if separator == "," and re.fullmatch(r"-?[\d.]+,\d+", ",".join(rows[place].cells)):
        return False  # decimal commas
    if separator == "|" and len(rows[0].cells[0].split()) == 1 and not _is_set_off(rows, place):
        return False  # tags, as in "Comedy|Drama" below "genres"
    return len(set(widths)) == 1 or separator in ",\t"  # which a writer would have quoted


def _refuse_title(path: str, first: _Row, other: _Row) -> NoReturn:
    raise DataError(
        f"In {path!r}, {first.cells[0]!r:.80} may be a title or the header. If it is the header, "
        f"pass skip_lines={first.start}. If {arguments.listed(filter(None, other.cells), 6):.200} "
        f"is, pass skip_lines={other.start}, and if that is a row, pass names=[...] too."
    )


def _check_is_header(path: str, rows: Sequence[_Row]) -> None:
    """Refuses a first row that is like the others, since taking it for names would lose it."""
    header, filled = rows[0], [cell for cell in rows[0].cells if cell]
    numbers = [cell for cell in filled if _NUMBER.fullmatch(cell)]
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        return  # as pandas names columns
    if 2 * len(numbers) >= len(filled) or _is_like_the_rest(header.cells, rows[1:]):
        raise DataError(
            f"{path!r} seems to have no header: line {header.stop:,} is "
            f"[{arguments.listed(header.cells, 6)}]. Name its columns with names=[...]. If that "
            f"line is the header, pass skip_lines={header.start}."
        )


def _check_is_one_line(path: str, rows: Sequence[_Row], texts: Sequence[str]) -> None:
    """Refuses a second row that may be the header, or its units or second level of names."""
    head = [*itertools.takewhile(lambda row: not any(map(_is_value, row.cells)), rows)]
    if len(head) < 2 or head[1].cells == head[0].cells or not any(map(_is_word, head[1].cells)):
        return
    if _is_set_off(rows, 1):
        _refuse_title(path, rows[0], rows[1])
    if len(head) > _MOST_HEADER_LINES or len({len(row.cells) for row in head}) > 1:
        return
    columns = [at for at in _value_columns(rows[len(head) - 1 :]) if rows[0].cells[at] not in texts]
    body = [row.cells for row in rows[len(head) :] if len(row.cells) == len(rows[0].cells)]
    columns = [at for at in columns if not any(_is_word(cells[at]) for cells in body)]
    cells = [head[1].cells[at] for at in columns if rows[0].cells[at] or at]
    if cells and all(cells) and any(_is_word(cell) and not cell[0].isdigit() for cell in cells):
        levels = zip(*(row.cells for row in head), strict=True)
        names = ["/".join(filter(None, parts)) for parts in levels]
        raise DataError(
            f"In {path!r}, line {head[1].stop:,} has [{arguments.listed(head[1].cells, 6)}] above "
            f"numbers. If the header has several lines, pass skip_lines={head[-1].stop} and "
            f"names=[{arguments.listed(names, 100)}]. If that line alone is the header, pass "
            f"skip_lines={head[1].start}, and if it is a row, skip_lines={head[0].start}."
        )


def _is_set_off(rows: Sequence[_Row], place: int) -> bool:
    """Whether a row follows a blank line, unlike the next."""
    return [row.after_blank for row in rows[place : place + 2]] == [True, False]


def _value_columns(rows: Sequence[_Row]) -> list[int]:
    """Returns the columns in which most cells below the first row are numbers, dates or flags."""
    below = [row.cells for row in rows[1:] if len(row.cells) == len(rows[0].cells)]
    filled = ([c for c in column if c.lower() not in NULLS] for column in zip(*below, strict=True))
    return [at for at, cells in enumerate(filled) if 2 * sum(map(_is_value, cells)) > len(cells)]


def _names_values(rows: Sequence[_Row]) -> bool:
    """Whether the first row has a word above a column of values, and no value above one."""
    cells = [rows[0].cells[at] for at in _value_columns(rows)]
    return any(map(_is_word, cells)) and all(_form(c) == "year" or not _is_value(c) for c in cells)


def _is_like_the_rest(cells: Sequence[str], rows: Sequence[_Row]) -> bool:
    """Whether some cell is like those below it, while none is a name above values or paths."""
    below = [[cell.lstrip("\ufeff") for cell in row.cells] for row in rows]
    # A header that comes again, as in files that were joined, has an error of its own.
    is_repeated = len(cells) > 1 and cells in below
    below = [row for row in below if len(row) == len(cells) and not (is_repeated and row == cells)]
    is_like = False
    for cell, *column in zip(cells, *below, strict=True):
        column = [other for other in column if other.lower() not in NULLS]
        if not column or cell.lower() in NULLS:
            continue
        own, usual = _form(cell), vote(map(_form, column)).winner
        if (usual in _VALUES and own not in _VALUES) or (usual == "address" and "." not in cell):
            return False
        is_class = cell in column and len(set(column)) <= max(len(column) / 2, 10)
        is_like |= (is_class and not is_repeated) or own == usual != ""
    return is_like


def _form(cell: str) -> str:
    """Returns a key of `_FORMS`, or the same text for all ids such as "S07", or else ""."""
    cell = cell[:200]
    found = (name for name, pattern in _FORMS.items() if re.fullmatch(pattern, cell))
    return next(found, re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else "")


def _is_value(cell: str) -> bool:
    return _form(cell) in _VALUES


def _is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and cell.lower() not in NULLS and not _is_value(cell)
