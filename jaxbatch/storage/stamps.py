"""Notices that a file is no longer the one that a source was made from."""

from typing import NamedTuple

from jaxbatch.errors import SourceError


class Stamp(NamedTuple):
    """What writing to a file changes."""

    size: int
    modified: int | str  # in nanoseconds, or what a remote store calls this version


def changed(path: str) -> SourceError:
    """Returns the error for a file that is not as it was."""
    return SourceError(
        f"{path!r} was changed, cut short or removed after it was opened. Make the source again."
    )
