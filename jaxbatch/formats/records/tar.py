"""Finds the WebDataset samples in a tar file, once, and then reads any member directly."""

import contextlib
import functools
import gzip
import itertools
import json
import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.columns.column import Column
from jaxbatch.columns.files import FileColumn
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays import npy
from jaxbatch.formats.inflating import BLOCK_BYTES, InflatedBlocks, InflatingReader
from jaxbatch.formats.records.tar_headers import DamagedTar, entries
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.fetching import block_keys
from jaxbatch.storage.listing import is_hidden
from jaxbatch.storage.sharing import Piece, shared_map
from jaxbatch.storage.stored_file import StoredFile

MOST_INFLATED_BYTES = 2**31
_REMOTE_BUFFER_BYTES = 2**23  # hopping from header to header would wait for a reply at each
_HEAD_BUFFER_BYTES = 2**19
_AT_ONCE = 8  # shards
_LABEL_BYTES = 64
_MOST_FIELDS = 1000
_METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset's names for what is no sample
_TOOL_FOLDER = re.compile(
    r"\.(git|hg|svn|bzr|dvc|ipynb_checkpoints|idea|vscode|Trash(es|-\d+)?"
    r"|AppleDouble|DocumentRevisions-V100|fseventsd|Spotlight-V100|TemporaryItems)"
)


class Member(NamedTuple):
    """A file in a tar file."""

    offset: int
    size: int
    # What would otherwise take a second pass: the number in a `cls`, and the type and shape of an
    # `npy`. It is `None` for other kinds, and if the member cannot be parsed.
    about: Any


_ABSENT = Member(-1, -1, None)


class TarIndex(NamedTuple):
    """A shard's samples, by column.

    Attributes:
        places: By extension, each sample's offset and size, or -1 twice if it lacks that member.
        about: By extension, each sample's `Member.about`, for the kinds that have one.
        inflated_size: The bytes in a gzipped shard once it is inflated, or else `None`.
    """

    names: list[str]
    places: dict[str, Int64[np.ndarray, "samples 2"]]
    about: dict[str, list[Any]]
    inflated_size: int | None


class ShardBytes:
    """The bytes that a shard's index points into, and the blocks that the cache keeps them in."""

    def __init__(self, file: StoredFile, inflated_size: int | None, cache: Cache) -> None:
        self._file, self._inflated_size, self._cache = file, inflated_size, cache

    def column(self, exact_ranges: bool = False) -> Column:
        """Returns them all. `exact_ranges` is as for `FileColumn`."""
        file, cache = self._file, self._cache
        if self._inflated_size is None:
            return FileColumn.of_bytes([file], [file.size], cache, exact_ranges=exact_ranges)
        return _inflated(file, cache).column(self._inflated_size)

    def keys(self, start: int, stop: int) -> dict[int, Key]:
        """Returns the key of each block that holds some of these bytes, by its first byte."""
        if self._inflated_size is None:
            return block_keys(self._file, start, stop) if self._file.is_remote else {}
        key, blocks = _inflated(self._file, self._cache).key, range(0, stop, BLOCK_BYTES)
        return {first: key(first // BLOCK_BYTES) for first in blocks[start // BLOCK_BYTES :]}

    def load(self, start: int, stop: int) -> None:
        """Brings those blocks into the cache."""
        self.column().take(np.fromiter(self.keys(start, stop), np.int64))


def indexes_of(files: Sequence[StoredFile], cache: Cache) -> list[TarIndex]:
    """Returns each shard's index, which is kept in the cache's folder."""

    def scan(number: int) -> Piece:
        names, places, about, size = _scan(files[number], cache)
        return {"": np.frombuffer(json.dumps([names, about, size]).encode(), np.uint8), **places}

    def parse(piece: Piece) -> TarIndex:
        names, about, size = json.loads(piece[""].tobytes())  # No extension is empty.
        return TarIndex(names, {name: array for name, array in piece.items() if name}, about, size)

    keys = [index_key(file) for file in files]
    return [*map(parse, shared_map(scan, keys, cache, threads=_AT_ONCE, title="Indexing shards"))]


def index_key(file: StoredFile) -> Key:
    """Returns what the cache keeps a shard's index under."""
    return "tar index", file.key


def head_of(file: StoredFile, cache: Cache, count: int) -> TarIndex:
    """Returns the index of a shard's first samples, and reads little more than those."""
    return _scan(file, cache, count)


def checked_extensions(paths: Iterable[str], extensions: Iterable[str]) -> list[str]:
    """Returns the distinct extensions in order, unless too many: each takes memory in every row."""
    if len(found := sorted(set(extensions))) > _MOST_FIELDS:
        raise DataError(
            f"The members of {arguments.listed(paths, 3)} have {len(found):,} extensions, such as "
            f"{arguments.listed(found, 3)}, and the limit is {_MOST_FIELDS:,}. A sample's name "
            "ends at the first dot, so rename the files that have dots in their names."
        )
    return found


def kind_of(extension: str) -> str:
    """Returns the last part of an extension such as `depth.npy`."""
    return extension.rpartition(".")[2]


def _scan(file: StoredFile, cache: Cache, most: int | None = None) -> TarIndex:
    remote_size = _REMOTE_BUFFER_BYTES if most is None else _HEAD_BUFFER_BYTES
    stream: Any = file.open(cache, remote_size if file.is_remote else 2**12)
    with stream, contextlib.ExitStack() as stack:
        # Peeking saves a request, but would fill the cache with a gzipped shard's bytes.
        start = file.read(0, 2) if file.path.lower().endswith("gz") else stream.peek(2)
        if gzipped := start.startswith(b"\x1f\x8b"):
            stream = stack.enter_context(InflatingReader(_inflated(file, cache, remote_size)))
        try:
            samples = list(itertools.islice(_samples(stream), most))
        except DamagedTar as error:
            raise DataError(
                f"{file.path!r} cannot be read as a .tar or .tar.gz file: {error}"
            ) from None
        size = stream.seek(0, os.SEEK_END if most is None else os.SEEK_CUR) if gzipped else None
    _check_together(file.path, samples)
    extensions = checked_extensions([file.path], (e for _, members in samples for e in members))
    places, about = {}, {}
    for extension in extensions:
        column = [members.get(extension, _ABSENT) for _, members in samples]
        places[extension] = np.array([member[:2] for member in column], np.int64)
        if extension == "cls" or kind_of(extension) == "npy":
            about[extension] = [member.about for member in column]
    return TarIndex([name for name, _ in samples], places, about, size)


def _samples(stream: IO[bytes]) -> Iterator[tuple[str, dict[str, Member]]]:
    """Groups neighbours of one name, as WebDataset does. A repeated extension starts a sample."""
    members: dict[str, Member] = {}
    latest = ""
    for name, extension, member in _members(stream):
        if members and (name != latest or extension in members):
            yield latest, members
            members = {}
        latest, members[extension] = name, member
    if members:
        yield latest, members


def _check_together(path: str, samples: list[tuple[str, dict[str, Member]]]) -> None:
    """Raises if two samples have one name and no extension in common, and so are parts of one."""
    earlier: dict[str, dict[str, Member]] = {}
    for name, members in samples:
        if name in earlier and earlier[name].keys().isdisjoint(members):
            first, second = (f"{name}.{next(iter(part))}" for part in (earlier[name], members))
            raise DataError(
                f"{first!r} and {second!r} lie apart in {path!r}, but the members of a sample "
                "must be neighbours. Pack it again with `tar --sort=name` or, if these are two "
                "samples, name them differently."
            )
        earlier[name] = members


def _members(stream: IO[bytes]) -> Iterator[tuple[str, str, Member]]:
    """Yields each member that belongs to a sample, with the sample's name and its extension."""
    places: dict[str, tuple[int, int]] = {}  # by path, for `tar`'s links to an earlier member
    about = functools.cache(functools.partial(_about, stream))  # or each link would seek back
    for entry in entries(stream):
        path = posixpath.normpath(entry.path)
        folder, file_name = posixpath.split(path)
        stem, _, extension = file_name.partition(".")
        if entry.kind == "file":
            places[path] = entry.offset, entry.size
        elif entry.link:
            start = folder if entry.kind == "symbolic link" else ""
            target = posixpath.normpath(posixpath.join(start, entry.link))
            if target in places:
                places[path] = places[target]
        if entry.kind == "folder" or not extension or is_hidden(file_name) or _METADATA.match(path):
            continue
        if any(map(_is_tool_folder, folder.split("/"))):
            continue
        if path not in places:
            raise DamagedTar(f"{path!r} is a link or a sparse file, and holds no data")
        name, extension = posixpath.join(folder, stem), extension.lower()
        yield name, extension, Member(*places[path], about(extension, *places[path]))


def _is_tool_folder(name: str) -> bool:
    """A dot alone does not make it one, since a shard may be packed from `.cache/data/`."""
    return bool(_TOOL_FOLDER.fullmatch(name)) if name.startswith(".") else is_hidden(name)


def _about(stream: IO[bytes], extension: str, offset: int, size: int) -> Any:
    try:
        if extension == "cls" and size <= _LABEL_BYTES:
            stream.seek(offset)
            return int(stream.read(size).decode("utf-8-sig"))
        if kind_of(extension) == "npy":
            stream.seek(offset)
            with npy.intact(extension):
                header = npy.read_header(stream, size)
            return header.dtype.str, header.shape
    except (SourceError, _NotInflatable):
        raise
    except ValueError:
        pass
    return None


class _NotInflatable(DataError):
    """A fault of the whole shard, whichever member was being read."""


def _inflated(
    file: StoredFile, cache: Cache, remote_size: int = _REMOTE_BUFFER_BYTES
) -> InflatedBlocks:
    inflate = functools.partial(_inflate, file, remote_size if file.is_remote else BLOCK_BYTES)
    return InflatedBlocks(cache, file, ("inflated tar",), inflate)


def _inflate(file: StoredFile, buffer_size: int) -> Iterator[bytes]:
    try:
        with file.open(None, buffer_size) as raw, gzip.GzipFile(fileobj=raw) as stream:
            while block := stream.read(BLOCK_BYTES):
                if stream.tell() > MOST_INFLATED_BYTES:
                    raise _NotInflatable(
                        f"{file.path!r} inflates to more than {MOST_INFLATED_BYTES:,} bytes, which "
                        "is the limit for a gzipped shard. Unpack it to a .tar file with gunzip."
                    )
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise _NotInflatable(f"{file.path!r} cannot be inflated: {error}. Copy it again.") from None
