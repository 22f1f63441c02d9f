"""Finds the WebDataset samples in a tar file, once, and then reads any member directly."""

import collections
import gzip
import io
import itertools
import json
import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats import npy
from jaxbatch.formats.tar_headers import DamagedTar, entries
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.listing import is_hidden
from jaxbatch.storage.stored_file import Read, StoredFile, read_all

MOST_INFLATED_BYTES = 2**31
_REMOTE_BUFFER_BYTES = 2**23  # hopping from header to header would wait for a reply at each
_LABEL_BYTES = 64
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


class Index(NamedTuple):
    """Each sample's name and its members by extension."""

    samples: list[tuple[str, dict[str, Member]]]
    gzipped: bool


def index_of(file: StoredFile, cache: Cache) -> Index:
    """Returns a shard's index, which is kept in the cache's folder."""
    key = ("tar index 3", file.key)
    stored = cache.get(key, lambda: json.dumps(_scan(file, cache)).encode(), costly=True)
    samples, gzipped = json.loads(stored)
    return Index([(name, {e: Member(*m) for e, m in s.items()}) for name, s in samples], gzipped)


def read_members(
    wanted: Sequence[tuple[StoredFile, bool, int, int]], cache: Cache, large: bool
) -> list[bytes]:
    """Reads members, each given by its shard, whether that is gzipped, its offset and its size.

    If the samples are `large`, each is worth a request. Others are fetched with their neighbours.
    """
    edges = list(itertools.accumulate((size for *_, size in wanted), initial=0))
    buffer = np.empty(edges[-1], np.uint8).data
    by_shard = collections.defaultdict(list)
    for (file, gzipped, offset, size), place in zip(wanted, edges, strict=False):
        by_shard[file, gzipped].append((offset, place, place + size))
    plain = []
    for (file, gzipped), spans in by_shard.items():
        if gzipped:
            cache.read_into(_inflated_key(file), partial(_inflate, file), buffer, spans)
        else:
            plain.append(Read(file, buffer, spans))
    read_all(plain, cache, single=large)
    return [bytes(buffer[start:stop]) for start, stop in itertools.pairwise(edges)]


def kind_of(extension: str) -> str:
    """Returns the last part of an extension such as `depth.npy`."""
    return extension.rpartition(".")[2]


def _scan(file: StoredFile, cache: Cache) -> Index:
    gzipped = file.read(0, 2, cache) == b"\x1f\x8b"
    with file.open(cache, _REMOTE_BUFFER_BYTES if file.is_remote else 2**12) as opened:
        stream: IO[bytes] = opened
        if gzipped:
            inflated = cache.get(_inflated_key(file), partial(_inflate, file), costly=True)
            stream = io.BytesIO(inflated)
        try:
            samples = _samples(stream)
        except DamagedTar as error:
            raise DataError(
                f"{file.path!r} cannot be read as a .tar or .tar.gz file: {error}"
            ) from None
    _check_together(file.path, samples)
    return Index(samples, gzipped)


def _samples(stream: IO[bytes]) -> list[tuple[str, dict[str, Member]]]:
    """Groups neighbours of one name, as WebDataset does. A repeated extension starts a sample."""
    samples: list[tuple[str, dict[str, Member]]] = []
    for name, extension, member in _members(stream):
        if not samples or name != samples[-1][0] or extension in samples[-1][1]:
            samples.append((name, {}))
        samples[-1][1][extension] = member
    return samples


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
        yield name, extension, Member(*places[path], _about(extension, stream, *places[path]))


def _is_tool_folder(name: str) -> bool:
    """A dot alone does not make it one, since a shard may be packed from `.cache/data/`."""
    return bool(_TOOL_FOLDER.fullmatch(name)) if name.startswith(".") else is_hidden(name)


def _about(extension: str, stream: IO[bytes], offset: int, size: int) -> Any:
    try:
        if extension == "cls" and size <= _LABEL_BYTES:
            stream.seek(offset)
            return int(stream.read(size).decode("utf-8-sig"))
        if kind_of(extension) == "npy":
            stream.seek(offset)
            with npy.intact(extension):
                header = npy.read_header(stream, size)
            return header.dtype.str, header.shape
    except SourceError:
        raise
    except ValueError:
        pass
    return None


def _inflated_key(file: StoredFile) -> Key:
    return "inflated tar 1", file.key


def _inflate(file: StoredFile) -> bytes:
    """Gzip has no way in but the start, so the whole shard becomes one entry of the cache."""
    inflated = io.BytesIO()
    try:
        with file.open(None, _REMOTE_BUFFER_BYTES) as raw, gzip.GzipFile(fileobj=raw) as stream:
            while inflated.tell() <= MOST_INFLATED_BYTES and (piece := stream.read(2**20)):
                inflated.write(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file.path!r} cannot be inflated: {error}. Copy it again.") from None
    if inflated.tell() > MOST_INFLATED_BYTES:
        raise DataError(
            f"{file.path!r} inflates to more than {MOST_INFLATED_BYTES:,} bytes, which is the "
            "limit for a gzipped shard. Unpack it to a .tar file with gunzip."
        )
    return inflated.getvalue()
