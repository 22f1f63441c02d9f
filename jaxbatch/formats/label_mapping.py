"""A mapping file, which gives each label's name an id: typed by hand, or saved as a table."""

import csv
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.label_lines import INVISIBLE, NUMBER, bad_line, clean, entries, whole_number
from jaxbatch.storage.listing import StorageOptions
from jaxbatch.storage.text import TextFile, path_of, text_file
from jaxbatch.voting import vote

MAX_ID = 2**20

Lines = dict[int, str]  # by line number
Pairs = dict[int, tuple[str, int] | None]  # each line's name and id, if it has them

_BETWEEN = r"\s*[,;:=|]\s*|\s+"
_MAX_TYPED_LINE = 1_000  # the patterns take quadratic time


def read_mapping(path: TextFile, encoding: str | None = None) -> dict[str, int]:
    """Returns the id of each name, from lines of `id name` or of `name id`.

    Lines above the first pair are a title or a header. If one was meant as a pair, the label
    files that use its name are refused, so nothing is mislabelled.
    """
    lines = dict(entries(path, encoding, 2 * MAX_ID))
    ids: dict[str, int] = {}
    for number, pair in (_table(path, lines) or _typed(lines)).items():
        if pair is None and not ids:
            continue
        if pair is None or not 0 <= pair[1] < MAX_ID:
            remedy = f"Write an id from 0 to {MAX_ID - 1:,} and a name, laid out as the other lines"
            raise bad_line(path, number, lines[number], remedy)
        if ids.setdefault(*pair) != pair[1]:
            raise bad_line(
                path, number, lines[number], f"Its name already has the id {ids[pair[0]]}"
            )
    if not ids:
        raise DataError(f"{path_of(path)!r} has no labels. Write 'id name' on each line.")
    _check_no_title(path, lines, list(ids.values()))
    return ids


def _check_no_title(path: TextFile, lines: Lines, ids: list[int]) -> None:
    """A title such as "19 actions" reads as a pair too, and would add a class."""
    first, *rest = lines
    set_apart = len(rest) > 1 and first + 1 < rest[0] and rest[-1] - rest[0] < len(rest)
    if set_apart and len(ids) == len(lines) and ids[0] > max(ids[1:]):
        remedy = "It may be a title. If so, begin it with #, and else remove the blank line below"
        raise bad_line(path, first, lines[first], remedy)


def ids_of(mapping: Any, encoding: str | None, options: StorageOptions) -> dict[str, int]:
    """Returns the id of each name in a user's `mapping`: a path, a URL or a dict."""
    if isinstance(mapping, str | os.PathLike):
        return read_mapping(text_file(mapping, options), encoding)
    if not (isinstance(mapping, Mapping) and mapping and all(isinstance(n, str) for n in mapping)):
        raise TypeError(f"mapping must be a path or a dict from name to id, not {mapping!r:.80}.")
    return {
        clean(name): arguments.integer(f"The id of {name!r}", number, 0, MAX_ID - 1)
        for name, number in mapping.items()
    }


def names_by_id(ids: Mapping[str, int]) -> tuple[str | None, ...]:
    """Returns each id's first name, or `None` for an id that has none."""
    names = {number: name for name, number in reversed(list(ids.items()))}
    return tuple(names.get(number) for number in range(max(names) + 1))


def _table(path: TextFile, lines: Lines) -> Pairs | None:
    """Reads lines that one separator cuts into the same columns. Returns `None` for others."""
    for separator in "\t;|,":  # the comma last, since it may be a decimal one
        rows = {n: _cells(line, separator) for n, line in lines.items() if separator in line}
        body = {n: row for n, row in rows.items() if _has_a_pair(row)}
        if not body or 2 * len(body) < sum(number >= min(body) for number in lines):
            continue
        width = vote(map(len, body.values())).winner
        if any(len(row) != width for row in body.values()):
            continue
        above = [row for number, row in rows.items() if number < min(body)]
        header = above[-1] if above and len(above[-1]) == width else [""] * width
        name_at, id_at = _choose_columns(path, header, list(zip(*body.values(), strict=True)))
        pairs: Pairs = dict.fromkeys(lines)
        for number, row in body.items():
            if row[name_at] and (value := whole_number(row[id_at])) is not None:
                pairs[number] = row[name_at], value
        return pairs
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [clean(c) for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _has_a_pair(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1 and any(whole_number(cell) is not None for cell in row)


def _choose_columns(
    path: TextFile, header: list[str], columns: list[tuple[str, ...]]
) -> tuple[int, int]:
    """Returns the places of the names and of the ids."""
    words = [set(re.findall("[A-Z]?[a-z]+|[A-Z]+", heading)) for heading in header]
    words = [{word.lower() for word in heading} for heading in words]
    used = [at for at, column in enumerate(columns) if any(column)]
    counts = {at: sum(whole_number(cell) is not None for cell in columns[at]) for at in used}
    numeric = [at for at in used if 2 * counts[at] >= len(columns[at])] or used
    found = [at for at in numeric if "id" in words[at]] or numeric
    if len(used) > 2 and len({columns[at] for at in found}) > 1:
        raise DataError(
            f"{path_of(path)!r} has numbers in columns {found[0] + 1} and {found[1] + 1}, so "
            "either may hold the ids. Remove one, or add a header row that calls the right one "
            "'id'."
        )

    def likeness_to_names(at: int) -> tuple[bool, bool, bool, int]:
        labels = bool(words[at] & {"label", "class"})
        return "name" in words[at], at not in numeric, labels, len(set(columns[at]) - {""})

    return max((at for at in used if at != found[0]), key=likeness_to_names), found[0]


def _typed(lines: Lines) -> Pairs:
    # The order of the columns is the one that more lines fit, since a name may be a number too.
    orders = [{n: _pair(line, first) for n, line in lines.items()} for first in (True, False)]
    return max(orders, key=lambda order: sum(pair is not None for pair in order.values()))


def _pair(line: str, id_first: bool) -> tuple[str, int] | None:
    line = line.translate(INVISIBLE).strip().strip(",;").strip()
    if line.count('"') == 2 and line[0] == line[-1] == '"':  # a spreadsheet's single column
        line = line[1:-1]
    number = rf'"?(?P<id>{NUMBER.pattern})"?'
    parts = (number, "(?P<name>.+)") if id_first else ("(?P<name>.+?)", number)
    pattern = f"(?P<between>{_BETWEEN})".join(parts)
    match = re.fullmatch(pattern, line) if len(line) < _MAX_TYPED_LINE else None
    if match is None or (value := whole_number(match["id"])) is None:
        return None
    between, name = match["between"].strip(), match["name"]
    third_column = between in (",", ";") and between in re.sub('"[^"]*"', "", name)
    return None if third_column else (clean(name), value)
