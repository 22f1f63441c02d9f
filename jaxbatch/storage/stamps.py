"""Notices that a file is no longer the one that a source was made from."""

import os
from typing import NamedTuple

from jaxbatch.errors import SourceError


class Stamp(NamedTuple):
    """What writing to a file changes."""

    size: int
    modified: int  # in nanoseconds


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
        raise SourceError(
            f"{path!r} was changed, cut short or removed after it was opened. "
            "Make the source again."
        )
