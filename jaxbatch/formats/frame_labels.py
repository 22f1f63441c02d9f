"""The text files of a frame-labelled data set: labels, their mapping, and lists of names."""

import array
import difflib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import DataError
from jaxbatch.formats.label_lines import bad_line, blocks_of_lines, clean, entries, whole_number
from jaxbatch.formats.label_mapping import read_mapping as read_mapping
from jaxbatch.storage.text import TextFile, path_of

MAX_NAMES = 2**24


def read_labels(
    path: TextFile,
    ids: Mapping[str, int] | None,
    frames: int,
    encoding: str | None = None,
    most: float = math.inf,
    skip_lines: int = 0,
) -> Int32[np.ndarray, " labels"]:
    """Returns the id on each line of a file that should have about `frames` of them.

    A long file is refused soon after `most` labels, without being read to its end.
    """
    labels = array.array("i")
    first_blank, last_used = 0, 0  # line numbers
    for first, lines in blocks_of_lines(path, encoding):
        if len(labels) > most:
            raise DataError(
                f"{path_of(path)!r} has at least {len(labels):,} labels, but its features have "
                f"{frames:,} frames. Fix the files, or the axis."
            )
        if (above := skip_lines + 1 - first) > 0:
            first, lines = first + above, lines[above:]
        found = _ids_of_lines(path, first, lines, ids)
        kept = [found[line] for line in lines if line in found]
        labels.fromlist(kept)
        if len(kept) < len(lines) and not first_blank:
            first_blank = first + next(at for at, line in enumerate(lines) if line not in found)
        if kept:
            last_used = first + next(at for at in range(len(lines))[::-1] if lines[at] in found)
    if abs(last_used - skip_lines - frames) < abs(len(labels) - frames):
        remedy = "By the count of lines it may be a frame. Label or remove it"
        raise bad_line(path, first_blank, "", remedy)
    return np.frombuffer(labels, np.int32)


class Surplus(NamedTuple):
    """A file whose labels outnumber its frames by `extra`, which may be negative."""

    path: TextFile
    extra: int
    starts_alone: bool  # whether its first label differs from the second


def check_no_header(uneven: Sequence[Surplus], encoding: str | None) -> None:
    """Raises if the "0" that pandas writes above a column would explain the files' lengths.

    One uneven file without it shows that the lengths differ for another reason.
    """
    likely = [file for file in uneven if file.extra == 1 or file.starts_alone]
    firsts = (next(blocks_of_lines(file.path, encoding), (1, [""]))[1][0] for file in uneven)
    if 2 * len(likely) > len(uneven) and all(clean(line) == "0" for line in firsts):
        remedy = (
            f"The labels and frames differ in number by {abs(likely[0].extra)}, so that may be the "
            "header that pandas writes. If it is, pass skip_lines=1. If it is a label, pass "
            "skip_lines=0"
        )
        raise bad_line(likely[0].path, 1, "0", remedy)


def read_names(path: TextFile, encoding: str | None = None) -> list[str]:
    """Returns the lines that are neither blank nor comments."""
    return [clean(line, spaces=False) for _, line in entries(path, encoding, MAX_NAMES)]


def _ids_of_lines(
    path: TextFile, first: int, lines: list[str], ids: Mapping[str, int] | None
) -> dict[str, int]:
    """Returns the id of each different line that is not blank."""
    found = {}
    for line in dict.fromkeys(lines):
        if name := clean(line):
            number = whole_number(name) if ids is None else ids.get(name)
            if number is None or abs(number) >= 2**31:
                raise bad_line(path, first + lines.index(line), line, _remedy(name, ids))
            found[line] = number
    return found


def _remedy(name: str, ids: Mapping[str, int] | None) -> str:
    if ids is None:
        return "It is not a whole number within int32, so pass mapping= to number the names"
    close = difflib.get_close_matches(name[:200].lower(), ids, 1)
    hint = f" (perhaps to {close[0]!r})" if close else ""
    return f"That label is not in the mapping. Add it there, or correct it{hint}"
