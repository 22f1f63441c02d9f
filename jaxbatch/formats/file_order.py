"""Puts the files of a table or a series in order, with `part-2` before `part-10`."""

import collections
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxbatch.storage.listing import Paths, in_order, portable_name
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url
from jaxbatch.threads import MAX_THREADS, thread_map

_UUID_OR_NUMBER = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){6}|[0-9]+")


class Ordered(NamedTuple):
    """Files in order.

    Attributes:
        given: The paths that named them.
        mark: For the source's fingerprint. It is empty if this is also the order of their names
            as plain text, in which a state may have been saved.
    """

    given: list[str]
    files: list[StoredFile]
    mark: list[str]


def by_number(paths: Paths, files_of: Callable[[str], Sequence[StoredFile]]) -> Ordered:
    """Sorts the files that each path names. A list keeps its order, and a set has none."""
    given = in_order(paths)
    listed = thread_map(files_of, given, MAX_THREADS if any(map(is_url, given)) else 1)
    as_text = [file for own in listed for file in own]
    if len(set(as_text)) < len(as_text):
        twice = collections.Counter(as_text).most_common(1)[0][0]
        raise ValueError(f"The paths have {twice.path!r} twice. Name each file once.")
    groups = listed if isinstance(paths, os.PathLike | Sequence) else [as_text]
    files = [file for own in groups for file in sorted(own, key=_with_padded_numbers)]
    return Ordered(given, files, [] if files == as_text else ["by number"])


def _with_padded_numbers(file: StoredFile) -> str:
    # A UUID is too long to be padded, so its digits are not taken for numbers.
    return _UUID_OR_NUMBER.sub(lambda found: found[0].zfill(32), portable_name(file.path))
