"""The lines and values of the text files that describe labels, read in bounded memory."""

import re
import unicodedata
from collections.abc import Iterator

from jaxbatch.errors import DataError
from jaxbatch.storage.text import TextFile, open_text, path_of

MAX_CHARACTERS = 2**28
MAX_LINE = 2**16
NUMBER = re.compile(r"[+-]?[0-9]{1,99}(\.[0-9]*(e\+0[0-9])?)?")  # np.savetxt's too
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x00"))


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
