"""The one rule by which a source's `paths` become its files, and the order of those files."""

import collections
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.listing import (
    Paths,
    StorageOptions,
    find_file,
    is_pattern,
    list_files,
    portable_name,
    spelled_out,
)
from jaxbatch.storage.splits import check_one_split
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url, shown
from jaxbatch.threads import thread_map

# A UUID is too long to be padded, so its digits are not taken for numbers.
_UUID_OR_NUMBER = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){6}|[0-9]+")

# What shows a table that keeps old versions: a local folder of logs, or a file's name. A store is
# not asked for more than its listing, which leaves out dot folders such as Hudi's.
_VERSION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_VERSIONED_NAMES = {
    r"[/\\]_delta_log[/\\]": "Delta Lake",
    r"\.metadata\.json$": "Iceberg",
    r"_\d+-\d+-\d+_\d{14,17}\.parquet$": "Hudi",
}


class FoundFiles(NamedTuple):
    """A source's files, in the order of their rows.

    Attributes:
        given: The paths that named them, with ranges expanded.
        mark: To add to the source's fingerprint. It is empty unless `by_number` changed the order,
            so a state that was saved in the order of plain text is refused only if it would differ.
    """

    files: list[StoredFile]
    given: list[str]
    mark: list[str]


def find_files(
    paths: Paths,
    options: StorageOptions = None,
    *,
    suffixes: tuple[str, ...] = (),
    by_number: bool = False,
    recursive: bool = True,
    never_joined: tuple[str, ...] = (),
    select: Callable[[str, list[StoredFile]], list[StoredFile]] | None = None,
) -> FoundFiles:
    """Returns the files that paths, patterns, URLs and folders name.

    A list keeps its order, and what each item names is in order of name. A path that names nothing,
    a broken link, a file that comes twice and a folder of several splits are errors.

    Args:
        suffixes: A folder gives only the files that end in one of these, in any case.
        by_number: Whether `part-2` comes before `part-10`. Saved states depend on the order, so a
            source can never change this.
        recursive: Whether a folder also gives the files of its subfolders.
        never_joined: The suffixes of files that become fields of their own, and so cannot mix the
            rows of two splits.
        select: Takes one of the paths and its files, and returns those that hold data.
    """

    def files_of(path: str) -> list[StoredFile]:
        files = _files_at(path, options, suffixes, recursive)
        if select is not None:
            files = select(path, files)
        if len(files) > 1 and not is_pattern(path):
            check_one_split([f for f in files if not f.path.lower().endswith(never_joined)])
        return files

    given = spelled_out(paths)
    is_ordered = isinstance(paths, os.PathLike | Sequence)  # unlike a set, or `Path.glob`
    if not is_ordered:
        given.sort(key=portable_name)
    groups = thread_map(files_of, given) if any(map(is_url, given)) else [*map(files_of, given)]
    as_text = [file for group in groups for file in group]
    counts = collections.Counter((file.path, file.location) for file in as_text)
    if repeats := [path for (path, _), count in counts.items() if count > 1]:
        raise ValueError(f"The paths have {arguments.listed(repeats)} twice. Name each file once.")
    if not by_number:
        return FoundFiles(as_text, given, [])
    files = [
        file
        for group in (groups if is_ordered else [as_text])
        for file in sorted(group, key=lambda file: path_key(file.path))
    ]
    return FoundFiles(files, given, [] if files == as_text else ["by number"])


def sort_classes(classes: Iterable[Any], by_number: bool) -> list[Any]:
    """Sorts classes as text, with numbers first. `by_number` applies only if all are numbers.

    >>> sort_classes(["10", "9"], by_number=True), sort_classes(["10", "9"], by_number=False)
    (['9', '10'], ['10', '9'])
    """
    ordered = sorted(classes, key=lambda name: (isinstance(name, str), name))
    if by_number and all(_is_integer(str(name)) for name in ordered):
        ordered.sort(key=lambda name: _number_key(str(name)))
    return ordered


def check_not_versioned(path: str, files: Sequence[StoredFile]) -> None:
    """Raises if the files at `path` belong to a table of Delta Lake, Iceberg or Hudi."""
    kinds = [
        kind
        for name, kind in _VERSIONED_NAMES.items()
        if any(re.search(name, file.path) for file in files)
    ]
    folders = {os.path.dirname(file.path) for file in files if file.path.endswith(".parquet")}
    while folders and not files[0].is_remote:
        for log, kind in _VERSION_LOGS.items():
            if any(os.path.isdir(os.path.join(folder, log)) for folder in folders):
                kinds.append(kind)
        folders = {os.path.dirname(folder) for folder in folders} - folders
    if kinds:
        raise DataError(
            f"{shown(path)!r} names files of a {kinds[0]} table, whose folder also holds deleted "
            "rows and old versions of rows. Load it with its own library, and pass the Arrow "
            "table, or a list of the files that are current."
        )


def _files_at(
    path: str, options: StorageOptions, suffixes: tuple[str, ...], recursive: bool
) -> list[StoredFile]:
    def has_suffix(name: str) -> bool:
        return not suffixes or name.lower().endswith(suffixes)

    if not is_url(path) and os.path.isfile(path):
        return [find_file(path)]
    listing = list_files(path, options, recursive=recursive)
    if link := next(filter(has_suffix, listing.broken_links), None):
        raise DataError(f"{link!r} is a broken link. Restore its target, or remove it.")
    files = [f.stored for f in listing.files if f.path in listing.named or has_suffix(f.name)]
    if not files:
        kind = f"{arguments.listed(suffixes)} " if suffixes else ""
        where = "" if recursive else " directly in it"
        raise DataError(
            f"{shown(path)!r} has no {kind}files{where}. Give a file, a pattern, or a folder of "
            "such files."
        )
    return files


def path_key(path: str) -> tuple[int, str]:
    """Sorts paths alike on every system, with `part-2` before `part-10`."""
    return _number_key(portable_name(path))


def _number_key(name: str) -> tuple[int, str]:
    """Orders integers by value, and other names as text in which each number is padded."""
    if _is_integer(name):
        return int(name), ""
    return 0, _UUID_OR_NUMBER.sub(lambda found: found[0].zfill(32), name)


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal()
