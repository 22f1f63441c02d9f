"""Notices that a file is no longer the one that a source was made from."""

from typing import NamedTuple

import numpy as np

from jaxbatch.errors import SourceError


class Stamp(NamedTuple):
    """What writing to a file changes."""

    size: int
    modified: int | str  # in nanoseconds, or what a remote store calls this version


class Inode(NamedTuple):
    """What tells a local file from a copy that was given its stamp."""

    touched: int  # when it last changed in any way, which no copy can keep
    number: int  # hashed to fit in 64 bits
    sample: list[int] | np.ndarray  # one cell, which holds 0 until the first check fills it


def changed(path: str) -> SourceError:
    """Returns the error for a file that is not as it was."""
    return SourceError(
        f"{path!r} was changed, cut short or removed after it was opened. Make the source again."
    )
