"""Turns paths, patterns and URLs into files, in an order that no system or locale can change."""

import collections
import glob
import itertools
import os
import re
import stat
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage import remote_listing
from jaxbatch.storage.remote import StorageOptions as StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import expand_ranges, is_url, shown
from jaxbatch.threads import thread_map

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]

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


class File(NamedTuple):
    """A regular file."""

    name: str  # below the root, with "/" between folders, and the same on every system
    path: str  # absolute, as the operating system spells it, or a URL without its secrets
    size: int
    real: str  # the same for all links to one file
    linked: bool  # whether a link leads to it
    stored: StoredFile


class Listing(NamedTuple):
    """The files in order of name, and the reason for each path that was passed over."""

    root: str
    files: list[File]
    skipped: dict[str, str]
    folders: Sequence[str] = ()  # the names of those directly below the root, even if empty


def find_files(
    paths: Paths, storage_options: StorageOptions = None, *, suffixes: tuple[str, ...] | None = None
) -> list[StoredFile]:
    """Returns the files that paths, patterns, URLs and folders name.

    A list keeps its order, and what each item names is in order of name. A folder gives the files
    below it that end in one of `suffixes`, in any case.
    """

    def files_of(path: str) -> list[StoredFile]:
        if not is_url(path) and os.path.isfile(path):
            return [find_file(path)]
        listing, named = _list([path], storage_options)
        wanted = [
            f for f in listing.files if f.path in named or f.name.lower().endswith(suffixes or "")
        ]
        for link, reason in listing.skipped.items():
            if reason == "a broken link" and link.lower().endswith(suffixes or ""):
                raise DataError(f"{link!r} is a broken link. Restore its target, or remove it.")
        if not wanted:
            kind = f"{arguments.listed(suffixes)} " if suffixes else ""
            raise DataError(f"{shown(path)!r} has no {kind}files. Check the path.")
        return [file.stored for file in wanted]

    given = in_order(paths)
    found = thread_map(files_of, given) if any(map(is_url, given)) else map(files_of, given)
    files = [file for part in found for file in part]
    counts = collections.Counter((file.path, file.location) for file in files)
    if repeats := [path for (path, _), count in counts.items() if count > 1]:
        raise ValueError(f"paths has {arguments.listed(repeats)} twice. Name each file once.")
    return files


def find_file(path: StrPath, storage_options: StorageOptions = None) -> StoredFile:
    """Returns the one file at a path or URL."""
    path = _text(path)
    if is_url(path):
        found = remote_listing.find(path, storage_options)
        if found.is_file:
            return found.files[0]
    elif os.path.isfile(absolute := _absolute(path)):
        return StoredFile.local(absolute, os.stat(absolute))
    raise DataError(f"{shown(path)!r} is not a file. Check the path.")


def list_files(roots: Paths, storage_options: StorageOptions = None) -> Listing:
    """Lists a folder and all below it, or several folders, files and patterns.

    Links are followed. A folder that several paths lead to is listed once, under its real path if
    that is among them. The root of several paths is the deepest folder that holds them all, and
    that of a pattern is the folder before its first wildcard.
    """
    return _list(spelled_out(roots), storage_options)[0]


def portable_name(name: str) -> str:
    """Spells a name one way, whatever the locale, the separator or the form of its accents."""
    text = os.fsencode(name).decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", text).replace(os.sep, "/")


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


def spelled_out(paths: Paths) -> list[str]:
    """Returns a `paths` argument as a list of `str`, with each `{first..last}` expanded."""
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        paths = [paths]
    texts = [_text(path) for path in paths]
    if not texts:
        raise DataError("The list of paths is empty. Name at least one folder or file.")
    return [p for text in texts for p in ([text] if os.path.exists(text) else expand_ranges(text))]


def in_order(paths: Paths) -> list[str]:
    """Like `spelled_out`, but sorts paths that come in no order, as from a set or `Path.glob`."""
    given = spelled_out(paths)
    is_ordered = isinstance(paths, str | bytes | os.PathLike | Sequence)
    return given if is_ordered else sorted(given, key=portable_name)


def _list(paths: list[str], options: StorageOptions) -> tuple[Listing, set[str]]:
    """Also returns the paths that were named or matched, rather than found in a folder."""
    urls = [path for path in paths if is_url(path)]
    if urls and len(urls) < len(paths):
        raise DataError(f"{shown(urls[0])!r} is listed with local paths. Give only one kind.")
    if urls:
        found = thread_map(lambda url: remote_listing.find(url, options), urls)
        for url, part in zip(urls, found, strict=True):
            if not part.files:
                raise DataError(
                    f"{shown(url)!r} does not exist, or has no files. Check the URL, and that it "
                    "has not expired and needs no login."
                )
        named = {file.path for part in found if not part.is_folder for file in part.files}
        return _list_remote(found), named
    matches, folders = set(), []
    for path in paths:
        matched = [] if os.path.exists(path) else glob.glob(path, recursive=True)
        while matched and not os.path.isdir(path or os.curdir):
            path = os.path.dirname(path)
        folder = _absolute(path or os.curdir)
        below = (os.path.relpath(match, path or os.curdir) for match in matched)
        kept = (n for n in below if not _CLUTTER.intersection(n.lower().split(os.sep)))
        matches |= {_absolute(os.path.join(folder, n)) for n in kept} if matched else {folder}
        folders.append(folder if os.path.isdir(folder) else os.path.dirname(folder))
    try:
        root = os.path.commonpath([*folders, *matches])
    except ValueError:  # They lie on two drives, so each name begins with its drive.
        root = ""
    return _walk(root, sorted(matches, key=portable_name)), matches


def _list_remote(found: list[remote_listing.Found]) -> Listing:
    levels = zip(*(part.folder.split("/") for part in found), strict=False)
    root = "/".join(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels))
    files, skipped = {}, {}
    for part in found:
        for file in part.files:
            if not part.is_file and any(map(is_hidden, file.path[len(part.folder) :].split("/"))):
                skipped[file.path] = "hidden"
            else:
                name = unicodedata.normalize("NFC", file.path[len(root) :].lstrip("/"))
                real = file.key  # two URLs may differ only in their query
                files[file.location, file.path] = File(
                    name, file.path, file.size, real, False, file
                )
    return Listing(root, sorted(files.values(), key=lambda file: file[:2]), skipped)


def is_hidden(name: str) -> bool:
    """Says whether a listing passes over a file or folder of this name."""
    return name.startswith(".") or name.lower() in _CLUTTER


def _absolute(path: str) -> str:
    if not os.path.exists(path):
        if re.match(r"[a-z][a-z0-9]+:[/\\]", path):  # not shown, since it may hold secrets
            raise DataError("A URL has lost a slash, as it does in a Path. Give it as a str.")
        raise DataError(
            f"{path!r} does not exist (the working folder is {os.getcwd()!r}). Check the path."
        )
    # After a link, ".." does not lead where dropping the name before it does.
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)


def _walk(root: str, roots: list[str]) -> Listing:
    files: dict[str, File] = {}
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
                skipped[link] = "a broken link"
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
            files[path] = File(name, path, status.st_size, real, linked, stored)
        elif stat.S_ISDIR(status.st_mode):
            first_path[real] = path
        else:
            skipped[path] = "not a regular file"
        for entry in sorted(entries, key=lambda entry: (portable_name(entry.name), entry.name)):
            if is_hidden(entry.name):
                skipped[entry.path] = "hidden"
            elif entry.is_symlink():
                links.append(entry.path)
            else:
                pending.append((entry.path, os.path.join(real, entry.name)))
    folders = [p for p in first_path.values() if p != root and os.path.dirname(p) == root]
    names = sorted(portable_name(path[prefix:]) for path in folders)
    return Listing(root, sorted(files.values()), skipped, names)


def _real_parent(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _holds(folder: str, paths: list[str]) -> bool:
    prefix = os.path.join(folder, "")
    return any(path == folder or path.startswith(prefix) for path in paths)
