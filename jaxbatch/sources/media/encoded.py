"""Finds each row's encoded file, for the sources that decode pictures and recordings."""

import abc
import hashlib
import io
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.core.base import BaseSource, DerivedSource, fetch_rows, original_of
from jaxbatch.sources.core.description import Load, Loads
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.custom import SourceLike, as_source
from jaxbatch.sources.file_labels import FileKind
from jaxbatch.sources.files import STORED_FILE, Files
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import Paths, find_file
from jaxbatch.storage.stored_file import FileRead, StoredFile, read_all
from jaxbatch.storage.urls import is_url, shown

Contents = bytes | memoryview


class Encoded(NamedTuple):
    """One row's file: its bytes, or else where they are stored. `name` is for messages."""

    name: str
    content: bytes | StoredFile

    @property
    def key(self) -> str:
        """Stands for these contents in the keys of a cache. A stored file is not read for it."""
        content = self.content
        return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else content.key

    def read(self, cache: Cache | None = None) -> bytes:
        """Returns all its bytes. A remote file's are kept in `cache`."""
        content = self.content
        return content if isinstance(content, bytes) else content.read(cache=cache)

    def open(self, cache: Cache | None = None) -> IO[bytes]:
        """Returns a seekable file object."""
        content = self.content
        return io.BytesIO(content) if isinstance(content, bytes) else content.open(cache)


class DecodedSource(DerivedSource):
    """A source that decodes the files of another."""

    _inner: BaseSource

    @property
    def source(self) -> Any:
        """The source of the encoded files. For a folder it is a `Files`."""
        return original_of(self._inner)

    @property
    def skipped(self) -> Mapping[str, str]:
        """The reason for each path in the folder that was left out."""
        return getattr(self.source, "skipped", {})

    def _loads_unless(self, is_kept: Callable[[int], bool]) -> Loads | None:
        """Returns the `loads` of the encoded files, but for the rows that it keeps decoded."""
        if (inner := self._inner.description.loads) is None:
            return None

        def loads(rows: Rows) -> Iterator[tuple[Load, Rows]]:
            places = np.flatnonzero([not is_kept(row) for row in rows.tolist()])
            for load, at in inner(rows[places]) if places.size else ():
                yield load, places[at]

        return loads


def source_or_folder(
    data: SourceLike | Paths, kind: FileKind, field: str | None, path: Any, **listing: Any
) -> BaseSource:
    """Returns a source as it is, and for a folder the `Files` of this kind.

    `listing` holds the options for `Files`. Those that choose labels are refused with a source.
    """
    paths: Any = data if isinstance(data, list | tuple) else [data]
    if path is not None and field is not None:
        raise ValueError("Pass field= for a column of files or paths, or path=, but not both.")
    if all(isinstance(own, str | os.PathLike) for own in paths):
        if path is not None:
            raise TypeError("path= needs a source with columns. Pass jb.Table(file), not the file.")
        return Files(paths, kind=kind, **listing)
    for name, default in (("label", "folder"), ("classes", None), ("storage_options", None)):
        if (given := listing.get(name, default)) is not default and given != default:
            raise ValueError(f"{name} is for a folder. With a source, give it to that source.")
    return as_source(data)  # type: ignore[arg-type]


def sample_rows(source: BaseSource) -> list[dict[str, Any]]:
    """Returns a few rows that stand for all."""
    return first_results(lambda row: source[row], probe_rows(source))


class ReplacedField:
    """The fields of a source whose place a decoded one takes, and the fields that remain.

    Args:
        names: All of the source's fields.
        name: Stands for the choice in messages and fingerprints.
        replaced: The fields that go.
        result: The name of the decoded field.
    """

    def __init__(
        self,
        inner: BaseSource,
        names: Collection[str],
        name: str,
        replaced: Sequence[str],
        result: str,
    ) -> None:
        self._inner, self.name, self.replaced = inner, name, [*replaced]
        if result in names and result not in replaced:
            raise ValueError(
                f"The source already has a field {result!r}, which is the name of the decoded "
                f"{name!r}. Rename it, or leave it out."
            )
        self._others = frozenset(names) - set(replaced)

    def replace_also(self, names: Collection[str]) -> None:
        """Has more fields go."""
        self.replaced += names
        self._others -= set(names)

    def others(self, request: Request) -> Fields:
        """Returns the wanted fields that remain, for rows that need no decoding."""
        return self.read(request, ())[1] if self._wanted(request) else {}

    def read(self, request: Request, holders: Collection[str]) -> tuple[Fields, Fields]:
        """Reads these fields with the wanted ones that remain. Returns all, and then the latter."""
        wanted = self._wanted(request).union(holders)
        fields = fetch_rows(self._inner, request._replace(fields=wanted))
        return fields, {name: values for name, values in fields.items() if name in self._others}

    def _wanted(self, request: Request) -> frozenset[str]:
        return self._others if request.fields is None else self._others & request.fields


class FileField(ReplacedField, abc.ABC):
    """Gives an encoded file for each row.

    Attributes:
        holders: The fields from which it finds one.
        of_files: Whether the rows are those of `Files`, so that one can be found and left unread.
    """

    holders: Sequence[str]
    of_files = False

    def files(self, request: Request, read: bool = False) -> list[Encoded]:
        """Returns each row's file. Those of a folder are left unread, unless asked to `read`."""
        return self.files_and_others(request._replace(fields=frozenset()), read)[0]

    def files_and_others(
        self, request: Request, read: bool = False
    ) -> tuple[list[Encoded], Fields]:
        """Returns what `files` and `others` do, from one read."""
        read = read and self.of_files
        fields, others = self.read(request, [*self.holders, *[self.name] * read])
        return self.files_in(fields, request.rows, read), others

    def files_in(self, fields: Fields, rows: Rows, read: bool = False) -> list[Encoded]:
        """Returns each row's file, given a read of the `holders`."""
        if self.of_files:
            stored = fields[STORED_FILE].tolist()
            contents = fields[self.name].tolist() if read else stored
            return [*map(Encoded, [repr(file.path) for file in stored], contents)]
        columns = zip(rows.tolist(), *(fields[name] for name in self.holders), strict=True)
        return [self._file(row, values) for row, *values in columns]

    def contents(self, request: Request, files: Mapping[int, Encoded]) -> dict[int, Contents]:
        """Returns the bytes of the files at these places of a request, which are read together.

        Local ones share a buffer that is used again, which saves a copy and its page faults.
        """
        contents: dict[int, Any] = {at: file.content for at, file in files.items()}
        unread = {at: file for at, file in contents.items() if isinstance(file, StoredFile)}
        if any(file.store for file in unread.values()):  # their source has a cache for them
            fetched = self.files(request.take(np.array([*files])), read=True)
            return {at: file.read() for at, file in zip(files, fetched, strict=True)}
        size = sum(file.stamp.size for file in unread.values())

        def reads(room: memoryview) -> Iterator[FileRead]:
            for at, file in unread.items():
                contents[at], room = room[: file.stamp.size], room[file.stamp.size :]
                yield FileRead(file, contents[at], [(0, 0, file.stamp.size)])

        read_all(reads(aligned_empty((size,), np.dtype(np.uint8)).data))
        return contents

    @abc.abstractmethod
    def _file(self, row: int, values: Sequence[Any]) -> Encoded:
        """Takes a row's values of the `holders`."""


class EncodedField(FileField):
    """The host field of a source that holds encoded files, or their local paths.

    A Hugging Face column `audio` has `audio/bytes`, and `audio/path` for the rows where that is
    `None`.

    Args:
        rows: The source's `sample_rows`.
        encoded: The field, and then any that may stand in for it.
        result: The name of the decoded field, which takes its place.
    """

    def __init__(
        self, inner: BaseSource, rows: list[dict[str, Any]], encoded: Sequence[str], result: str
    ) -> None:
        names = list(rows[0])
        if f"{encoded[0]}/bytes" in names:
            encoded = [f"{encoded[0]}/bytes"]
        name = arguments.choice("field", encoded[0], names)
        path = name.removesuffix("bytes") + "path"
        super().__init__(inner, names, name, encoded, result)
        self.holders = [*encoded, *[path] * (name.endswith("/bytes") and path in names)]
        if name == "data" and self._has_stored_files():
            self.of_files, self.holders = True, [STORED_FILE]

    def _has_stored_files(self) -> bool:
        def has(row: int) -> bool:
            return STORED_FILE in fetch_rows(
                self._inner, Request.of(np.array([row]), [STORED_FILE])
            )

        return all(first_results(has, probe_rows(self._inner)))

    def _file(self, row: int, values: Sequence[Any]) -> Encoded:
        value = next((value for value in values if value is not None), None)
        name = self._inner.description.name_of(row)
        if isinstance(value, bytes | bytearray):
            return Encoded(name, bytes(value))
        if not isinstance(value, str | os.PathLike):
            raise DataError(
                f"{name} has {value!r:.60} in {self.name!r}, not a file's bytes or path. Fix the "
                "row, or name another field with field=."
            )
        # A table's contents must not choose which hosts are contacted.
        if is_url(path := os.fspath(value)) or not os.path.isfile(path):
            raise DataError(
                f"{name} names {shown(path)!r:.200}, which is not a local file. Put the file "
                "there, or give its folder in place of field=, as in "
                f"path={f'FOLDER/{{{self.name}}}'!r}."
            )
        return Encoded(repr(path), find_file(path))


def choose_encoded(
    rows: list[dict[str, Any]],
    result: str,
    recognizes: Callable[[bytes], bool],
    suffixes: Collection[str],
) -> list[str]:
    """Returns the field that holds files of the wanted kind, and any that may stand in for it.

    Args:
        recognizes: Tells from a file's bytes whether it is of that kind.
        suffixes: Those of such files. In a tar, each row may have another of them.
    """
    held = {name: [row[name] for row in rows if isinstance(row[name], bytes)] for name in rows[0]}
    encoded = [name for name, values in held.items() if values or name.endswith("/bytes")]
    known = [name for name in encoded if any(map(recognizes, held[name]))]
    if known and all(sum(row[name] is not None for name in known) < 2 for row in rows):
        # In a tar, some samples may have a .jpg and others a .png.
        having = [row for row in rows if any(row[name] is not None for name in known)]
        others = [name for name in held if all(row[name] is None for row in having)]
        return known + [name for name in others if f".{name.lower()}" in suffixes]
    named = [name for name in known or encoded if name in (result, f"{result}/bytes")]
    for choices in (named, known or encoded):
        if len(choices) == 1:
            return choices
    if encoded:
        raise ValueError(
            f"The {result} could be in any of {arguments.listed(known or encoded)}. Choose one "
            "with field=."
        )
    raise ValueError(
        f"None of the fields {arguments.listed(rows[0])} holds the bytes of files. If one holds "
        f"their paths{', or samples' * (result == 'audio')}, name it with field=. For paths made "
        'of columns, pass one such as path="train/{id}.ext".'
    )
