"""A corpus as the records of its files, one at a time and not yet parsed."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus import text_formats
from jaxbatch.corpus.recipe import FORMATS
from jaxbatch.corpus.text_formats import Record
from jaxbatch.errors import DataError
from jaxbatch.progress import Progress
from jaxbatch.storage.listing import Paths, list_files
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import checked_encoding, open_text

_PART_CHARACTERS = 400_000_000  # about 100 million tokens
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r'\{\s*"')


class Survey(NamedTuple):
    """What one pass over a corpus finds. How the files were named or saved plays no part."""

    records: int
    sha256: str
    part_starts: list[int]  # the record numbers that cut it into parts of about equal size


class Corpus:
    """The records of files, and of the files below folders, in order of name.

    Args:
        column: The text's column in a Parquet file.
        plain: The format that `"auto"` gives plain text.
        separator: A line that ends a document, in the format `"documents"`.
    """

    def __init__(
        self,
        inputs: Paths,
        format: str = "auto",
        encoding: str | None = None,
        *,
        column: str = "text",
        plain: str = "lines",
        separator: str | None = None,
    ) -> None:
        self._format = arguments.choice("format", format, FORMATS)
        self._encoding = checked_encoding(encoding)
        self._column, self._plain, self._separator = column, plain, separator
        listing = list_files(inputs)
        self._files = [file.stored for file in listing.files]
        self.paths = [file.path for file in listing.files]
        self.names = [file.name for file in listing.files]
        if not self.paths:
            raise DataError(
                f"Found no regular file among {arguments.listed(listing.skipped or [listing.root])}"
                ". Name files or folders; a pipe will not do, since the corpus is read more than "
                "once."
            )

    def __iter__(self) -> Iterator[Record]:
        for file in self._files:
            yield from self._records(file, self._format_of(file))

    def survey(self, progress: bool) -> Survey:
        """Counts and hashes the records."""
        count, digest, part_starts, size = 0, hashlib.sha256(), [0], 0
        hidden = None if progress else True
        for record in Progress(self, desc="Counting", unit=" records", disable=hidden):
            if size >= _PART_CHARACTERS:
                part_starts.append(count)
                size = 0
            count, size = count + 1, size + len(record.text or "")
            kind = record.is_json if record.ends else "Continued"
            digest.update(f"{kind}{record.text}\n".encode(errors="surrogatepass"))
        return Survey(count, digest.hexdigest(), part_starts)

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check()

    def _format_of(self, file: StoredFile) -> str:
        if self._format != "auto":
            return self._format
        if file.path.lower().endswith(".parquet"):
            return "parquet"
        if _TABLE_NAME.search(file.path) and (self._plain, self._column) != ("lines", "text"):
            raise DataError(
                f"{file.path!r} is a table, and all its columns would be taken for text. Save it "
                "as Parquet or JSON lines, or set format to 'lines'."
            )
        first = next((record.text or "" for record in self._records(file, "lines")), "")
        return "jsonl" if _JSON_NAME.search(file.path) or _JSON_START.match(first) else self._plain

    def _records(self, file: StoredFile, format: str) -> Iterator[Record]:
        if format == "parquet":
            yield from text_formats.parquet_column(file, self._column)
            return
        # A byte that does not decode then spoils only its own record.
        with open_text(file, self._encoding, "surrogateescape") as stream:
            if format == "documents":
                yield from text_formats.documents(file.path, stream, self._separator)
            elif format == "paragraphs":
                yield from text_formats.paragraphs(file.path, stream)
            else:
                yield from text_formats.lines(file.path, stream, format == "jsonl")
