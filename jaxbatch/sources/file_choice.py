"""Chooses among listed files: by a pattern, or by the kind that a decoder takes."""

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jaxbatch import arguments
from jaxbatch.storage.listing import File, Listing
from jaxbatch.threads import thread_map

_START_BYTES = 64


class FileKind(NamedTuple):
    """The files that a decoder takes: those named as such, and others that begin as such."""

    name: str  # such as "an image"
    suffixes: tuple[str, ...]  # in lower case
    recognizes: Callable[[bytes], bool]  # given the first 64 bytes


def checked_patterns(pattern: str | Sequence[str] | None) -> list[str]:
    """Returns a `pattern` argument as a list for `choose`."""
    if pattern is None:
        return []
    patterns = [pattern] if isinstance(pattern, str) else arguments.distinct("pattern", pattern)
    if not all(isinstance(one, str) and one for one in patterns):
        raise TypeError(f'pattern must be like "*.jpg", or a list of such, but it is {pattern!r}.')
    return [unicodedata.normalize("NFC", one).lower().removeprefix("**/") for one in patterns]


def choose(listing: Listing, patterns: list[str], kind: FileKind | None) -> Listing:
    """Keeps the files of a kind whose names end in a match, in any case: cameras write ".JPG".

    A file that is named as one of the kind stays whatever it holds, to be found bad when read.
    """
    left_out: dict[str, str] = {}
    unsure: list[File] = []
    for file in listing.files:
        name = file.name.lower()
        if patterns and not any(map(PurePosixPath(name).match, patterns)):
            left_out[file.path] = "not matching the pattern"
        elif kind is not None and not name.endswith(kind.suffixes):
            unsure.append(file)
    if kind is not None and unsure:
        each = thread_map if unsure[0].stored.is_remote else map
        starts = each(lambda file: file.stored.read(0, _START_BYTES), unsure)
        for file, start in zip(unsure, starts, strict=True):
            if not kind.recognizes(start):
                left_out[file.path] = f"not {kind.name}"
    files = [file for file in listing.files if file.path not in left_out]
    return listing._replace(files=files, skipped=listing.skipped | left_out)
