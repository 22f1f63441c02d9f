"""Lists the files at paths, patterns and URLs, in an order that no system or locale can change."""

import glob
import itertools
import os
import re
import stat
import struct
import unicodedata
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.storage import remote_listing
from jaxbatch.storage.file_table import File, FileTable
from jaxbatch.storage.remote import Outage
from jaxbatch.storage.remote import StorageOptions as StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import expand_ranges, is_url, shown
from jaxbatch.threads import thread_map

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]
Entry = os.DirEntry[str]

# What operating systems leave in folders, besides names that begin with a dot.
_CLUTTER = {
    "$recycle.bin",
    "__macosx",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
_BROKEN_LINK = "a broken link"
_STATUS = struct.Struct("4q")  # a file's size, and the times and number of its inode


class Listing(NamedTuple):
    """The files in order of name, and the reason for each path that was passed over."""

    root: str
    table: FileTable
    skipped: dict[str, str]
    folders: Sequence[str] = ()  # the names of those directly below the root, even if empty
    named: Collection[str] = ()  # the paths that were given or matched, not found in a folder

    @property
    def files(self) -> list[File]:
        """An object for each file. For very many, `table` takes far less time and memory."""
        return [*map(self.table.file, range(len(self.table)))]

    @property
    def broken_links(self) -> list[str]:
        """The paths of the links that lead nowhere."""
        return [path for path, reason in self.skipped.items() if reason == _BROKEN_LINK]


def list_files(
    roots: Paths, storage_options: StorageOptions = None, *, recursive: bool = True
) -> Listing:
    """Lists a folder and all below it, or several folders, files and patterns.

    Links are followed. A folder that several paths lead to is listed once, under its real path if
    that is among them. The root of several paths is the deepest folder that holds them all, and
    that of a pattern is the folder before its first wildcard.

    Unless `recursive`, a folder gives only the files directly in it, and a pattern only files.
    """
    paths = spelled_out(roots)
    urls = [path for path in paths if is_url(path)]
    if urls and len(urls) < len(paths):
        raise DataError(f"{shown(urls[0])!r} is listed with local paths. Give only one kind.")
    return _list_remote(urls, storage_options, recursive) if urls else _list_local(paths, recursive)


def find_file(path: StrPath | StoredFile, storage_options: StorageOptions = None) -> StoredFile:
    """Returns the one file at a path or URL. A file that was found before stays as it was."""
    if isinstance(path, StoredFile):
        return path
    path = _text(path)
    if is_url(path):
        found = remote_listing.find(path, storage_options)
        if found.is_file:
            return found.files[0]
    elif os.path.isfile(_absolute(path)):
        folder, name = os.path.split(path)  # a link keeps its name, which may name a field
        absolute = os.path.join(_absolute(folder or os.curdir), name)
        return StoredFile.local(absolute, os.stat(absolute))
    raise DataError(f"{shown(path)!r} is not a file. Check the path.")


def subfolders(folder: str, options: StorageOptions) -> dict[str, str]:
    """Returns the path of each folder directly in `folder` by name, or none if it won't be listed.

    The path of a remote one keeps the secrets of `folder`.
    """
    try:
        if is_url(folder):
            names = remote_listing.subfolders(folder, options)
        else:
            names = [entry.name for entry in list(os.scandir(folder)) if entry.is_dir()]
    except Outage:
        raise
    except (OSError, DataError):
        return {}
    return {portable_name(name): f"{folder}/{name}" for name in names if not is_hidden(name)}


def relative_names(files: Sequence[StoredFile]) -> tuple[str, list[str]]:
    """Returns the deepest folder that holds all the files, and the name of each below it."""
    paths = [file.path for file in files]
    # `commonpath` would drop one of a URL's two slashes.
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
    return folder, [path[len(folder) :].replace(os.sep, "/").lstrip("/") for path in paths]


def portable_name(name: str) -> str:
    """Spells a name one way, whatever the locale, the separator or the form of its accents."""
    text = os.fsencode(name).decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", text).replace(os.sep, "/")


def spelled_out(paths: Paths) -> list[str]:
    """Returns a `paths` argument as a list of `str`, with each `{first..last}` expanded."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        paths = [paths]
    texts = [_text(path) for path in paths]
    if not texts:
        raise DataError("The list of paths is empty. Name at least one folder or file.")
    return [p for text in texts for p in ([text] if os.path.exists(text) else expand_ranges(text))]


def split_pattern(path: str) -> tuple[str, str]:
    """Returns the folder before a path's first wildcard, and the rest.

    >>> split_pattern("s3://bucket/train/*/*.jpg")
    ('s3://bucket/train', '*/*.jpg')
    """
    if not is_url(path) and os.path.exists(path):
        return os.path.abspath(path), ""
    parts = path.replace(os.sep, "/").rstrip("/").split("/")
    first = 3 if is_url(path) else 0  # a host's address may have brackets
    wild = (at for at in range(first, len(parts)) if re.search(r"[*?\[{]", parts[at]))
    count = next(wild, len(parts))
    folder, rest = "/".join(parts[:count]), "/".join(parts[count:])
    if is_url(path):
        return folder, rest
    # Without its slash, the top of a disk ("" or "D:") would mean the working folder.
    return os.path.abspath(f"{folder}/" if count else os.curdir), rest


def is_pattern(path: str) -> bool:
    """Says whether a path has a wildcard, and is not the name of a local file or folder."""
    return bool(split_pattern(path)[1])


def is_hidden(name: str) -> bool:
    """Says whether a listing passes over a file or folder of this name."""
    return name.startswith(".") or name.lower() in _CLUTTER


class _Found:
    """Collects the files below a root, in any order.

    Args:
        named: The paths that were given, which come as `singles` even if their folder is listed.

    Attributes:
        singles: Files that need not be plain. One replaces another that has the same key.
    """

    def __init__(self, root: str, real: str, named: Iterable[str] = ()) -> None:
        self._prefixes, self._named = (os.path.join(root, ""), os.path.join(real, "")), set(named)
        self._names: list[str] = []
        self._statuses = bytearray()
        self.singles: dict[Hashable, File] = {}

    def add_folder(self, path: str, real: str, entries: list[Entry]) -> list[Entry]:
        """Takes the plain files of a folder that no link leads to. Returns the other entries.

        The loop runs once for each file of a data set.
        """
        inside = os.path.join(path, ""), os.path.join(real, "")
        folder, others = portable_name(inside[0][len(self._prefixes[0]) :]), []
        if inside != self._paths(folder):
            return entries
        for entry in entries:
            name, path = entry.name, entry.path
            is_portable = name.isascii() or name == portable_name(name)
            try:
                is_usual = is_portable and not is_hidden(name) and path not in self._named
                if is_usual and entry.is_file(follow_symlinks=False):
                    status = os.stat(path)
                    self._statuses += _STATUS.pack(
                        status.st_size, status.st_mtime_ns, status.st_ctime_ns, hash(status.st_ino)
                    )
                    self._names.append(folder + name)
                    continue
            except (OSError, struct.error):  # the caller words the error, or keeps the odd time
                pass
            others.append(entry)
        return others

    def table(self) -> FileTable:
        """Returns all the files, in order."""
        others = {}
        for file in self.singles.values():
            status = (*file.stored.stamp, *file.stored.inode[:2])
            is_plain = not (file.linked or file.stored.is_remote) and all(map(_is_int64, status))
            if not is_plain or (file.path, file.real) != self._paths(file.name):
                others[len(self._names)], status = file, (file.size, 0, 0, 0)
            self._names.append(file.name)
            self._statuses += _STATUS.pack(*status)
        statuses = np.frombuffer(self._statuses, np.int64).reshape(-1, 4)
        return FileTable(self._prefixes, self._names, statuses, others).sorted()

    def _paths(self, name: str) -> tuple[str, ...]:
        return tuple(prefix + name.replace("/", os.sep) for prefix in self._prefixes)


def _is_int64(number: int | str) -> bool:
    return isinstance(number, int) and abs(number) < 2**63


def _text(path: StrPath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"A path must be a str or a PathLike, but one is a {type(path).__name__}.")
    # A `UPath` holds a URL, and gives it only to `str`.
    text = str(path) if is_url(str(path)) else os.fsdecode(path)
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        has_drive = os.path.splitdrive(text[1:])[0].endswith(":")  # as in file:///C:/data
        return text[1:] if has_drive else text
    return text if os.path.lexists(text) else os.path.expanduser(text)


def _list_local(paths: list[str], recursive: bool) -> Listing:
    matches, folders = set(), []
    for path in paths:
        matched = [] if os.path.exists(path) else glob.glob(path, recursive=True)
        while matched and not os.path.isdir(path or os.curdir):
            path = os.path.dirname(path)
        folder = _absolute(path or os.curdir)
        wanted = (match for match in matched if recursive or not os.path.isdir(match))
        below = (os.path.relpath(match, path or os.curdir) for match in wanted)
        kept = (n for n in below if not _CLUTTER.intersection(n.lower().split(os.sep)))
        matches |= {_absolute(os.path.join(folder, n)) for n in kept} if matched else {folder}
        folders.append(folder if os.path.isdir(folder) else os.path.dirname(folder))
    try:
        root = os.path.commonpath([*folders, *matches])
    except ValueError:  # They lie on two drives, so each name begins with its drive.
        root = ""
    return _walk(root, sorted(matches, key=portable_name), recursive)._replace(named=matches)


def _list_remote(urls: list[str], options: StorageOptions, recursive: bool) -> Listing:
    found = thread_map(lambda url: remote_listing.find(url, options), urls)
    levels = zip(*(part.folder.split("/") for part in found), strict=False)
    root = "/".join(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels))
    files, skipped = _Found(root, root), {}
    for url, part in zip(urls, found, strict=True):
        if not part.files:
            raise DataError(
                f"{shown(url)!r} does not exist, or has no files. Check the URL, and that it has "
                "not expired and needs no login."
            )
        for file in part.files:
            below = file.path[len(part.folder) :].lstrip("/")
            if not part.is_file and any(map(is_hidden, below.split("/"))):
                skipped[file.path] = "hidden"
            elif recursive or not part.is_folder or "/" not in below:
                name = unicodedata.normalize("NFC", file.path[len(root) :].lstrip("/"))
                real = file.key  # two URLs may differ only in their query
                listed = File(name, file.path, file.size, real, False, file)
                files.singles[file.location, file.path] = listed
    named = {file.path for part in found if not part.is_folder for file in part.files}
    return Listing(root, files.table(), skipped, named=named)


def _absolute(path: str) -> str:
    if not os.path.exists(path):
        if re.match(r"[a-z][a-z0-9]+:[/\\]", path):  # not shown, since it may hold secrets
            raise DataError("A URL has lost a slash, as it does in a Path. Give it as a str.")
        raise DataError(
            f"{path!r} does not exist (the working folder is {os.getcwd()!r}). Check the path."
        )
    # After a link, ".." does not lead where dropping the name before it does.
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)


def _walk(root: str, roots: list[str], recursive: bool) -> Listing:
    files = _Found(root, os.path.realpath(root), roots)
    skipped: dict[str, str] = {}
    first_path: dict[str, str] = {}  # of each folder, by its real path
    prefix, linked = len(os.path.join(root, "")), False
    pending = deque((path, os.path.realpath(path)) for path in roots)
    real_roots = [real for _, real in pending]
    links: deque[str] = deque()  # these wait, so that a real path wins over a link to it
    while pending or links:
        if not pending:
            link, linked = links.popleft(), True
            real = os.path.realpath(link)
            if not os.path.exists(link):
                skipped[link] = _BROKEN_LINK
            elif os.path.isdir(link) and _holds(real, [*real_roots, _real_parent(link)]):
                skipped[link] = "a link to a folder above it"
            else:
                pending.append((link, real))
            continue
        path, real = pending.popleft()
        if real in first_path:
            if first_path[real] != path:
                skipped[path] = f"the same as {first_path[real]!r}"
            continue
        try:
            status = os.stat(path)
            entries = list(os.scandir(path)) if stat.S_ISDIR(status.st_mode) else []
        except OSError as error:
            raise DataError(
                f"{path!r} cannot be listed: {error.strerror}. Fix it or move it away."
            ) from error
        if stat.S_ISREG(status.st_mode):
            name, stored = portable_name(path[prefix:]), StoredFile.local(path, status)
            files.singles[path] = File(name, path, status.st_size, real, linked, stored)
        elif stat.S_ISDIR(status.st_mode):
            first_path[real] = path
            entries = entries if linked else files.add_folder(path, real, entries)
        else:
            skipped[path] = "not a regular file"
        for entry in sorted(entries, key=lambda entry: (portable_name(entry.name), entry.name)):
            if is_hidden(entry.name):
                skipped[entry.path] = "hidden"
            elif not recursive and os.path.isdir(entry):
                continue
            elif entry.is_symlink():
                links.append(entry.path)
            else:
                pending.append((entry.path, os.path.join(real, entry.name)))
    folders = [p for p in first_path.values() if p != root and os.path.dirname(p) == root]
    names = sorted(portable_name(path[prefix:]) for path in folders)
    return Listing(root, files.table(), skipped, names)


def _real_parent(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _holds(folder: str, paths: list[str]) -> bool:
    prefix = os.path.join(folder, "")
    return any(path == folder or path.startswith(prefix) for path in paths)
