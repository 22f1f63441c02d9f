"""A corpus as the records of its files, one at a time and not yet parsed."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus import text_formats
from jaxbatch.corpus.dev_split import HashSplit
from jaxbatch.corpus.parsing import content_of, parse, parse_text
from jaxbatch.corpus.recipe import FORMATS
from jaxbatch.corpus.text_formats import Record
from jaxbatch.errors import DataError
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.passes import check_fields
from jaxbatch.storage.file_table import File
from jaxbatch.storage.listing import Paths, is_pattern, list_files, spelled_out
from jaxbatch.storage.splits import check_one_split
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text
from jaxbatch.storage.urls import shown

_PART_CHARACTERS = 400_000_000  # about 100 million tokens
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz|\.zst)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(parquet|arrow|feather)$", re.IGNORECASE)
_CSV_NAME = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
_NOTES_NAME = re.compile(
    r"readme(([._-][a-z]+)*\.(md|markdown|rst|txt))?|licen[cs]e(\.(md|rst|txt))?"
    r"|citation\.cff|dataset_infos?\.json",
    re.IGNORECASE,
)
_JSON_START, _JSON_ARRAY = re.compile(r'\{\s*"'), re.compile(r"\s*\[\s*\{")
_TABLE = "parquet"  # the format of all that `Table` reads


class Survey(NamedTuple):
    """The count and hash of a corpus's records, which do not depend on its files' names."""

    records: int
    sha256: str
    part_starts: list[int]  # the record numbers that cut it into parts of about equal size


class Corpus:
    """The records of files, and of the files below folders, in order of name.

    A README or the like is about the corpus, and is passed over unless it was named itself, or
    there is nothing else.

    Args:
        column: The text's column in a table.
        separator: For flat files, the token that ends a document. Every record must then be text,
            and `"auto"` reads plain text as `"documents"`, not as `"lines"`.
        earlier: For a folder of version 1 or 2, the names of its files. Its records stay as they
            were: these files are all read, and only a separator on its own line counts.
    """

    def __init__(
        self,
        inputs: Paths,
        format: str = "auto",
        encoding: str | None = None,
        *,
        column: str = "text",
        separator: str | None = None,
        earlier: Collection[str] = (),
    ) -> None:
        self._format = arguments.choice("format", format, FORMATS)
        self._encoding = checked_encoding(encoding)
        self._column, self._separator, self._inline = column, separator, not earlier
        self._plain = "lines" if separator is None else "documents"
        listing = list_files(given := spelled_out(inputs))
        named = {*map(shown, given), *map(os.path.abspath, given), *map(os.path.realpath, given)}
        files = [
            file
            for file in listing.files
            if not _NOTES_NAME.fullmatch(file.name.rpartition("/")[2])
            or file.path in named
            or file.name in earlier
        ]
        files = files or listing.files
        self._files = [file.stored for file in files]
        self.paths = [file.path for file in files]
        self.names = [file.name for file in files]
        self.passed_over = sorted({file.path for file in listing.files} - set(self.paths))
        if not self.paths:
            raise DataError(
                f"Found no regular file among {arguments.listed(listing.skipped or [listing.root])}"
                ". Name files or folders; a pipe will not do, since the corpus is read more than "
                "once."
            )
        _check_splits(given, files)

    def __iter__(self) -> Iterator[Record]:
        for file in self._files:
            yield from self._records(file, self._format_of(file))

    def survey(self, dev: HashSplit, progress: bool) -> Survey:
        """Counts and hashes the records, and adds each to `dev`."""
        count, digest, part_starts, size = 0, hashlib.sha256(), [0], 0
        records, hidden = self._counted_records(), None if progress else True
        for record in Progress(records, desc="Counting", unit=" records", disable=hidden):
            if size >= _PART_CHARACTERS:
                part_starts.append(count)
                size = 0
            count, size = count + 1, size + len(record.text or "")
            kind = record.is_json if record.ends else "Continued"
            digest.update(f"{kind}{record.text}\n".encode(errors="surrogatepass"))
            dev.add(content_of(record, self._column), record.ends)
        return Survey(count, digest.hexdigest(), part_starts)

    def check_unchanged(self) -> None:
        """Raises if a file has changed since it was listed."""
        for file in self._files:
            file.check()

    def _counted_records(self) -> Iterator[Record]:
        for file in self._files:
            yield from self._checked(file.path, self._records(file, self._format_of(file)))

    def _checked(self, path: str, records: Iterator[Record]) -> Iterator[Record]:
        """Yields a file's records, and then raises if all were bad, so that no file is lost."""
        problem, usable = None, False
        for record in records:
            try:
                if not usable:
                    (parse if self._separator is None else parse_text)(record, self._column)
                    usable = True
            except DataError as error:
                problem = problem or record.report(error)
            yield record
        if problem and not usable:
            raise DataError(
                f"{path!r} has no record that can be used. Mend it, choose another format, or "
                f"leave it out. The first was {problem}"
            )

    def _format_of(self, file: StoredFile) -> str:
        if self._format != "auto":
            return self._format
        wants_column = (self._plain, self._column) != ("lines", "text")
        if _TABLE_NAME.search(file.path) or (wants_column and _CSV_NAME.search(file.path)):
            return _TABLE
        if _JSON_NAME.search(file.path):
            with open_text(file, self._encoding, "surrogateescape") as stream:
                if _JSON_ARRAY.match(stream.read(2**12)):
                    return _TABLE
        first = next((record.text or "" for record in self._records(file, "lines")), "")
        return "jsonl" if _JSON_NAME.search(file.path) or _JSON_START.match(first) else self._plain

    def _records(self, file: StoredFile, format: str) -> Iterator[Record]:
        if format == _TABLE:
            yield from text_formats.table_column(file, self._column, self._encoding)
            return
        # A byte that does not decode then spoils only its own record.
        with open_text(file, self._encoding, "surrogateescape") as stream:
            text_formats.check_text(file.path, stream)
            if format == "documents":
                yield from text_formats.documents(file.path, stream, self._separator, self._inline)
            elif format == "paragraphs":
                yield from text_formats.paragraphs(file.path, stream)
            else:
                yield from text_formats.lines(file.path, stream, format == "jsonl")


class SourceCorpus(Corpus):
    """The text in a field of any source."""

    def __init__(self, source: BaseSource, column: str, separator: str | None) -> None:
        if check_fields(source, [column]) != [column]:
            raise ValueError(f"column must name a field of text, but {column!r} has members.")
        self._source, self._column, self._separator = source, column, separator
        self.paths = [f"the {source.description.kind}"]
        self._files, self.names, self.passed_over = [], [], []

    def __iter__(self) -> Iterator[Record]:
        return text_formats.source_column(self._source, self.paths[0], self._column)

    def _counted_records(self) -> Iterator[Record]:
        return self._checked(self.paths[0], iter(self))


def _check_splits(inputs: list[str], files: list[File]) -> None:
    """Raises if one of the inputs is a folder that holds both training and held-out files."""
    listed = {file.path for file in files}
    for path in inputs:
        if os.path.isfile(path) or shown(path) in listed or is_pattern(path):
            continue
        own = files if len(inputs) == 1 else list_files(path).files
        try:
            check_one_split([file.stored for file in own], _may_be_one_document)
        except DataError as error:
            pattern = glob.escape(shown(path)).rstrip("/") + "/*"
            raise DataError(f"{error} If they are no splits, pass {pattern!r} for all.") from None


def _may_be_one_document(name: str) -> bool:
    return not (_JSON_NAME.search(name) or _TABLE_NAME.search(name))
