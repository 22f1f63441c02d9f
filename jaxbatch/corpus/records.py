"""Cuts a corpus's files into records, one at a time and without parsing them."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus.recipe import FORMATS
from jaxbatch.errors import DataError, SourceError
from jaxbatch.progress import Progress
from jaxbatch.storage.listing import StrPath, list_files
from jaxbatch.storage.stamps import stamp
from jaxbatch.storage.text import checked_encoding, open_text

MAX_CHARACTERS = 4_000_000

_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r'\{\s*"')


class Record(NamedTuple):
    """A line or a paragraph that is not blank."""

    path: str
    line: int
    is_json: bool
    text: str | None  # None if it is too long

    def report(self, cause: object) -> str:
        return f"{self.path}:{self.line}: bad record: {cause}"


class Corpus:
    """The records of files, and of the files below folders, in order of name."""

    def __init__(
        self, inputs: StrPath | Iterable[StrPath], format: str = "auto", encoding: str | None = None
    ) -> None:
        self._encoding = checked_encoding(encoding)
        self._format = arguments.choice("format", format, FORMATS)
        listing = list_files(inputs)
        self.paths = [file.path for file in listing.files]
        self.names = [file.name for file in listing.files]
        if not self.paths:
            raise DataError(
                f"Found no regular file in {inputs!r}. Name files or folders; a pipe will not "
                "do, since the corpus is read more than once."
            )
        self._stamps = [stamp(path) for path in self.paths]

    def __iter__(self) -> Iterator[Record]:
        for path in self.paths:
            # A byte that does not decode then spoils only its own record.
            with open_text(path, self._encoding, "surrogateescape") as file:
                yield from self._records(path, _lines(file))

    def survey(self, progress: bool) -> tuple[int, str]:
        """Counts and hashes the records. How the files were named or saved plays no part."""
        count, digest = 0, hashlib.sha256()
        hidden = None if progress else True
        for record in Progress(self, desc="Counting", unit=" records", disable=hidden):
            count += 1
            digest.update(f"{record.is_json}{record.text}\n".encode(errors="surrogatepass"))
        return count, digest.hexdigest()

    def check_unchanged(self) -> None:
        for path, earlier in zip(self.paths, self._stamps, strict=True):
            if stamp(path) != earlier:
                raise SourceError(
                    f"{path!r} changed while it was read. Run again once it is whole."
                )

    def _records(self, path: str, lines: Iterator[tuple[int, str | None]]) -> Iterator[Record]:
        if self._format == "paragraphs":
            for blank, group in itertools.groupby(lines, lambda line: line[1] == ""):
                if not blank:
                    yield _paragraph(path, group)
            return
        is_json = {"jsonl": True, "lines": False}.get(self._format)
        for number, text in lines:
            if text != "":
                if is_json is None:
                    is_json = bool(_JSON_NAME.search(path) or _JSON_START.match(text or ""))
                yield Record(path, number, is_json, text)


def _lines(file: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yields stripped lines, and passes over one that is too long without ever holding it."""
    for number in itertools.count(1):
        line = file.readline(MAX_CHARACTERS + 1)
        if not line:
            return
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Files joined end to end keep their byte-order marks.
            yield number, line.strip().strip("\ufeff").strip()
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = file.readline(MAX_CHARACTERS)


def _paragraph(path: str, lines: Iterator[tuple[int, str | None]]) -> Record:
    first = next(lines)
    parts, size = [], -1
    for _, text in itertools.chain([first], lines):
        if text is None or (size := size + len(text) + 1) > MAX_CHARACTERS:
            return Record(path, first[0], False, None)
        parts.append(text)
    return Record(path, first[0], False, " ".join(parts))
