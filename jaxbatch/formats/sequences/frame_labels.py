"""The text files of a frame-labelled data set: labels, their mapping, and lists of names."""

import array
import csv
import difflib
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.listing import StorageOptions
from jaxbatch.storage.text import TextFile, open_text, path_of, text_file
from jaxbatch.voting import vote

MAX_CHARACTERS = 2**28
MAX_LINE = 2**16
NUMBER = re.compile(r"[+-]?[0-9]{1,99}(\.[0-9]*(e\+0[0-9])?)?")  # np.savetxt's too
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x00"))
MAX_NAMES = 2**24
MAX_ID = 2**20
Lines = dict[int, str]  # by line number
Pairs = dict[int, tuple[str, int] | None]  # each line's name and id, if it has them
_BETWEEN = r"\s*[,;:=|]\s*|\s+"
_MAX_TYPED_LINE = 1_000  # the patterns take quadratic time


def blocks_of_lines(path: TextFile, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yields some thousands of lines at a time, each time with the number of the first."""
    first, characters = 1, 0
    with open_text(path, encoding) as file:
        while text := file.read(MAX_LINE):
            rest = file.readline(MAX_LINE)
            characters += len(text) + len(rest)
            if characters > MAX_CHARACTERS:
                raise DataError(
                    f"{path_of(path)!r} is over the limit of {MAX_CHARACTERS:,} characters."
                )
            lines = (text + rest).removesuffix("\n").split("\n")
            if len(lines[-1]) >= MAX_LINE:
                advice = f"A line must have under {MAX_LINE:,} characters"
                raise bad_line(path, first + len(lines) - 1, lines[-1], advice)
            yield first, lines
            first += len(lines)


def entries(path: TextFile, encoding: str | None, most: int) -> Iterator[tuple[int, str]]:
    """Yields each line that is neither blank nor a comment, with its number."""
    count = 0
    for first, lines in blocks_of_lines(path, encoding):
        wanted = {line for line in set(lines) if clean(line)[:1] not in ("", "#")}
        found = [(n, line) for n, line in enumerate(lines, first) if line in wanted]
        if (count := count + len(found)) > most:
            raise DataError(f"{path_of(path)!r} is over the limit of {most:,} lines.")
        yield from found


def clean(text: str, *, spaces: bool = True) -> str:
    """Removes what editors and spreadsheets put around a value, and evens out its `spaces`.

    >>> clean(' "cut  tomato",,')
    'cut tomato'
    """
    text = unicodedata.normalize("NFC", text.translate(INVISIBLE))
    text = text.strip().strip(",;").strip()
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1].replace('""', '"').strip()
    return " ".join(text.split()) if spaces else text


def whole_number(text: str) -> int | None:
    """Returns the whole number that `text` spells, if it spells one."""
    value = float(text) if NUMBER.fullmatch(text) else 0.5
    return int(value) if value.is_integer() else None


def bad_line(path: TextFile, line: int, text: str, remedy: str) -> DataError:
    held = f"{text.strip()!r:.80}" if text else "blank"
    return DataError(f"{path_of(path)!r}, line {line}, is {held}. {remedy}.")


def read_labels(
    path: TextFile,
    ids: Mapping[str, int] | None,
    frames: int,
    encoding: str | None = None,
    most: float = math.inf,
    skip_lines: int = 0,
) -> Int32[np.ndarray, " labels"]:
    """Returns the id on each line of a file that should have about `frames` of them.

    A long file is refused soon after `most` labels, without being read to its end.
    """
    labels = array.array("i")
    first_blank, last_used = 0, 0  # line numbers
    for first, lines in blocks_of_lines(path, encoding):
        if len(labels) > most:
            raise DataError(
                f"{path_of(path)!r} has at least {len(labels):,} labels, but its features have "
                f"{frames:,} frames. Fix the files, or the axis."
            )
        if (above := skip_lines + 1 - first) > 0:
            first, lines = first + above, lines[above:]
        found = _ids_of_lines(path, first, lines, ids)
        kept = [found[line] for line in lines if line in found]
        labels.fromlist(kept)
        if len(kept) < len(lines) and not first_blank:
            first_blank = first + next(at for at, line in enumerate(lines) if line not in found)
        if kept:
            last_used = first + next(at for at in range(len(lines))[::-1] if lines[at] in found)
    if abs(last_used - skip_lines - frames) < abs(len(labels) - frames):
        remedy = "By the count of lines it may be a frame. Label or remove it"
        raise bad_line(path, first_blank, "", remedy)
    return np.frombuffer(labels, np.int32)


class Surplus(NamedTuple):
    """A file whose labels outnumber its frames by `extra`, which may be negative."""

    path: TextFile
    extra: int
    starts_alone: bool  # whether its first label differs from the second


def check_no_header(uneven: Sequence[Surplus], encoding: str | None) -> None:
    """Raises if the "0" that pandas writes above a column would explain the files' lengths.

    One uneven file without it shows that the lengths differ for another reason.
    """
    likely = [file for file in uneven if file.extra == 1 or file.starts_alone]
    firsts = (next(blocks_of_lines(file.path, encoding), (1, [""]))[1][0] for file in uneven)
    if 2 * len(likely) > len(uneven) and all(clean(line) == "0" for line in firsts):
        remedy = (
            f"The labels and frames differ in number by {abs(likely[0].extra)}, so that may be the "
            "header that pandas writes. If it is, pass skip_lines=1. If it is a label, pass "
            "skip_lines=0"
        )
        raise bad_line(likely[0].path, 1, "0", remedy)


def read_names(path: TextFile, encoding: str | None = None) -> list[str]:
    """Returns the lines that are neither blank nor comments."""
    return [clean(line, spaces=False) for _, line in entries(path, encoding, MAX_NAMES)]


def _ids_of_lines(
    path: TextFile, first: int, lines: list[str], ids: Mapping[str, int] | None
) -> dict[str, int]:
    """Returns the id of each different line that is not blank."""
    found = {}
    for line in dict.fromkeys(lines):
        if name := clean(line):
            number = whole_number(name) if ids is None else ids.get(name)
            if number is None or abs(number) >= 2**31:
                raise bad_line(path, first + lines.index(line), line, _remedy(name, ids))
            found[line] = number
    return found


def _remedy(name: str, ids: Mapping[str, int] | None) -> str:
    if ids is None:
        return "It is not a whole number within int32, so pass mapping= to number the names"
    close = difflib.get_close_matches(name[:200].lower(), ids, 1)
    hint = f" (perhaps to {close[0]!r})" if close else ""
    return f"That label is not in the mapping. Add it there, or correct it{hint}"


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
