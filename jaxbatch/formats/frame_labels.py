"""The text files of a frame-labelled data set: labels, their mapping, and lists of names."""

import difflib
import os
import re
import unicodedata
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import DataError
from jaxbatch.storage.listing import StrPath
from jaxbatch.storage.text import open_text

MAX_ID = 2**20
MAX_CHARACTERS = 2**28

_NUMBER = re.compile(r"[+-]?[0-9]{1,10}(\.[0-9]*(e\+0[0-9])?)?")  # np.savetxt's too
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\x00"))
_BETWEEN = r"\s*[,;:=|]\s*|\s+"


def read_mapping(path: StrPath) -> dict[str, int]:
    """Returns the id of each name, from lines of `id name` or of `name id`."""
    lines = {number: line for number, line in enumerate(_lines(path), 1) if clean(line)}
    lines = {n: line for n, line in lines.items() if not clean(line).startswith("#")}
    # The order of the columns is the one that more lines fit, since a name may be a number too.
    orders = [{n: _pair(line, first) for n, line in lines.items()} for first in (True, False)]
    pairs = max(orders, key=lambda order: sum(pair is not None for pair in order.values()))
    ids: dict[str, int] = {}
    for number, pair in pairs.items():
        if pair is None and not ids and _is_header(lines[number]):
            continue
        if pair is None or not 0 <= pair[1] < MAX_ID:
            raise _at(
                path, number, lines[number], f"Write an id from 0 to {MAX_ID - 1:,} and a name only"
            )
        if ids.setdefault(*pair) != pair[1]:
            raise _at(path, number, lines[number], f"Its name already has the id {ids[pair[0]]}")
    if not ids:
        raise DataError(f"{os.fspath(path)!r} has no labels. Write 'id name' on each line.")
    return ids


def read_labels(
    path: str, ids: Mapping[str, int] | None, frames: int
) -> Int32[np.ndarray, " labels"]:
    """Returns the id on each line of a file that should have about `frames` of them."""
    lines = _lines(path)
    names = {line: clean(line) for line in set(lines)}
    found = {line: _id(name, ids) for line, name in names.items() if name}
    if None in found.values():
        number = next(n for n, line in enumerate(lines) if found.get(line, 0) is None)
        raise _at(path, number + 1, lines[number], _remedy(names[lines[number]], ids))
    used = np.flatnonzero([line in found for line in lines])
    if used.size and abs(used[-1] + 1 - frames) < abs(len(used) - frames):
        gap = (used != np.arange(len(used))).argmax()
        raise _at(path, gap + 1, "", "By the count of lines it may be a frame. Label or remove it")
    return np.array([found[line] for line in lines if line in found], np.int32)


def read_names(path: StrPath) -> list[str]:
    """Returns the lines that are neither blank nor comments."""
    names = (clean(line, spaces=False) for line in _lines(path))
    return [name for name in names if name and not name.startswith("#")]


def clean(text: str, *, spaces: bool = True) -> str:
    """Removes what editors and spreadsheets put around a value, and evens out its `spaces`.

    >>> clean(' "cut  tomato",,')
    'cut tomato'
    """
    text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    text = text.strip().strip(",;").strip()
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1].replace('""', '"').strip()
    return " ".join(text.split()) if spaces else text


def _lines(path: StrPath) -> list[str]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise DataError(f"{os.fspath(path)!r} is over the limit of {MAX_CHARACTERS:,} characters.")
    if not text.isascii() and re.search("[\udc80-\udcff]", text):  # not UTF-8, so from Windows
        text = text.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
    return text.split("\n")


def _pair(line: str, id_first: bool) -> tuple[str, int] | None:
    line = line.translate(_INVISIBLE).strip().strip(",;").strip()
    if line.count('"') == 2 and line[0] == line[-1] == '"':  # a spreadsheet's single column
        line = line[1:-1]
    number = rf'"?(?P<id>{_NUMBER.pattern})"?'
    parts = (number, "(?P<name>.+)") if id_first else ("(?P<name>.+?)", number)
    match = re.fullmatch(f"(?P<between>{_BETWEEN})".join(parts), line) if len(line) < 1000 else None
    if match is None or (value := _number(match["id"])) is None:
        return None
    between, name = match["between"].strip(), match["name"]
    third_column = between in (",", ";") and between in re.sub('"[^"]*"', "", name)
    return None if third_column else (clean(name), value)


def _is_header(line: str) -> bool:
    words = set(re.findall("[a-z]+", line.lower()))
    return not re.search("[0-9]", line) and bool(words & {"id", "index", "name", "label", "sep"})


def _id(name: str, ids: Mapping[str, int] | None) -> int | None:
    return _number(name) if ids is None else ids.get(name)


def _number(text: str) -> int | None:
    value = float(text) if _NUMBER.fullmatch(text) else 0.5
    return int(value) if value.is_integer() and abs(value) < 2**31 else None


def _remedy(name: str, ids: Mapping[str, int] | None) -> str:
    if ids is None:
        return "It is not a whole number, so pass mapping= to number the names"
    close = difflib.get_close_matches(name[:200].lower(), ids, 1)
    hint = f" (perhaps to {close[0]!r})" if close else ""
    return f"That label is not in the mapping. Add it there, or correct it{hint}"


def _at(path: StrPath, line: int, text: str, remedy: str) -> DataError:
    held = f"{text.strip()!r:.80}" if text else "blank"
    return DataError(f"{os.fspath(path)!r}, line {line}, is {held}. {remedy}.")
