"""Notices that a file is no longer the one that a source was made from."""

import os
from typing import NamedTuple

from jaxbatch.errors import SourceError


class Stamp(NamedTuple):
    """What writing to a file changes."""

    size: int
    modified: int | str  # in nanoseconds, or what a remote store calls this version


def stamp(file: str | os.PathLike[str] | int) -> Stamp | None:
    """Returns the stamp of a path or an open descriptor, or `None` if there is no such file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns)


def check_unchanged(path: str, earlier: Stamp | None, descriptor: int | None = None) -> None:
    """Raises unless the file still has its `earlier` stamp. Call it after a read."""
    if stamp(path if descriptor is None else descriptor) != earlier:
        raise changed(path)


def changed(path: str) -> SourceError:
    """Returns the error for a file that is not as it was."""
    return SourceError(
        f"{path!r} was changed, cut short or removed after it was opened. Make the source again."
    )
