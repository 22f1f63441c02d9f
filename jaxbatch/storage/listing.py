"""Lists the files under folders, in an order that no file system or locale can change."""

import os
import stat
import unicodedata
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from jaxbatch.errors import DataError

StrPath = str | os.PathLike[str]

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
    path: str  # absolute, as the operating system spells it
    size: int
    real: str  # the same for all links to one file
    linked: bool  # whether a link leads to it


class Listing(NamedTuple):
    """The files in order of name, and the reason for each path that was passed over."""

    root: str
    files: list[File]
    skipped: dict[str, str]


def list_files(roots: StrPath | Iterable[StrPath]) -> Listing:
    """Lists a folder and all below it, or several folders and files.

    Links are followed. A folder that several paths lead to is listed once, under its real path if
    that is among them. The root of several paths is the deepest folder that holds them all.
    """
    if isinstance(roots, str | bytes | os.PathLike) or not isinstance(roots, Iterable):
        roots = [roots]
    paths = sorted({_absolute(root) for root in roots}, key=portable_name)
    if not paths:
        raise DataError("The list of paths is empty. Name at least one folder or file.")
    root = os.path.commonpath([p if os.path.isdir(p) else os.path.dirname(p) for p in paths])
    return _walk(root, paths)


def portable_name(name: str) -> str:
    """Spells a name one way, whatever the locale, the separator or the form of its accents."""
    text = os.fsencode(name).decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", text).replace(os.sep, "/")


def _absolute(root: StrPath) -> str:
    if not isinstance(root, str | bytes | os.PathLike):
        raise TypeError(f"A path must be a str or a PathLike, but this one is {root!r}.")
    path = os.fsdecode(root)
    if not os.path.exists(path):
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
            files[path] = File(portable_name(path[prefix:]), path, status.st_size, real, linked)
        elif stat.S_ISDIR(status.st_mode):
            first_path[real] = path
        else:
            skipped[path] = "not a regular file"
        for entry in sorted(entries, key=lambda entry: (portable_name(entry.name), entry.name)):
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                skipped[entry.path] = "hidden"
            elif entry.is_symlink():
                links.append(entry.path)
            else:
                pending.append((entry.path, os.path.join(real, entry.name)))
    return Listing(root, sorted(files.values()), skipped)


def _real_parent(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _holds(folder: str, paths: list[str]) -> bool:
    prefix = os.path.join(folder, "")
    return any(path == folder or path.startswith(prefix) for path in paths)
