"""Chooses the files of a data set by pattern or kind, and gives each a class."""

import collections
import fnmatch
import operator
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.file_table import FileTable
from jaxbatch.storage.finding import sort_classes
from jaxbatch.storage.listing import (
    Listing,
    Paths,
    StorageOptions,
    StrPath,
    list_files,
    spelled_out,
    split_pattern,
    subfolders,
)
from jaxbatch.storage.remote import Outage
from jaxbatch.storage.splits import check_not_splits, other_splits
from jaxbatch.storage.urls import shown
from jaxbatch.threads import thread_map

Class = str | int
Label = str | Callable[[Path], Class | None]

_START_BYTES = 64
_TABLE = re.compile(r"\.(csv|tsv|jsonl|parquet)(\.gz)?$|^labels?\.")


class FileKind(NamedTuple):
    """The files that a decoder takes: those named as such, and others that begin as such."""

    name: str  # such as "an image"
    suffixes: tuple[str, ...]  # in lower case
    recognizes: Callable[[bytes], bool]  # given the first 64 bytes


class Labelled(NamedTuple):
    """The files that have data and a class, and the reason for each path that was passed over."""

    files: FileTable
    labels: Int32[np.ndarray, " files"]
    classes: tuple[Class, ...]
    skipped: dict[str, str]


def list_labelled(
    root: Paths,
    options: StorageOptions,
    label: Label | None,
    classes: Sequence[Class] | None,
    unknown: str,
    *,
    pattern: str | Sequence[str] | None = None,
    kind: FileKind | None = None,
    by_number: bool = False,
    allows_none: bool = True,
) -> Labelled:
    """Lists and labels the files that match `pattern`. With no `label`, all have the class `""`.

    Classes are numbered as in `classes`, or else in sorted order.

    Args:
        by_number: Whether class `2` comes before `10`, if all classes are numbers.
        allows_none: Whether the source takes `label=None`, so that an error may suggest it.
    """
    arguments.choice("value for unknown", unknown, ("raise", "skip"))
    if label is None and classes is not None:
        raise ValueError("classes has no use with label=None. Leave one of them out.")
    if label is not None and not callable(label):
        arguments.choice("label", label, ("extension", "folder"))
    paths, patterns = spelled_out(root), _checked_patterns(pattern)
    listing = _choose(list_files(paths, options), patterns, kind)
    if label == "folder" and not listing.root:  # or each drive would be a class
        raise DataError(
            "The paths lie on two drives, so no folder holds all their class folders. Pass "
            "label=lambda path: path.parent.name."
        )
    folder, below = split_pattern(paths[0])
    compare = len(paths) == 1 and classes is None and label is not None
    if compare and label == "folder":
        listing = listing._replace(folders=_class_folders(folder, below, options))
    found = _label_files(listing, label, classes, unknown, by_number, keep_empty=kind is not None)
    if not found.files:
        reasons = collections.Counter(found.skipped.values()).most_common(4)
        seen = ", ".join(f"{count:,} skipped as {why}" for why, count in reasons) or "empty"
        remedy = "Name a folder that holds files with data"
        if "not in a class folder" in dict(reasons):
            remedy = "Sort them into a folder for each class" + ", or pass label=None" * allows_none
        raise DataError(f"{listing.root!r} has no files to read ({seen}). {remedy}.")
    if label == "folder" and classes is None:
        check_not_splits(listing.root, [*map(str, found.classes)])
    if compare and label == "folder" and kind is not None:
        _check_not_annotated(folder, found, kind, options)
    if compare and label == "folder" and len(found.classes) == 1:
        _check_no_other_labels(listing.root, found, allows_none)
    for other in other_splits(folder, options) if compare else ():
        theirs: Collection[Class]
        if label == "folder":
            theirs = _class_folders(other, below, options)
        else:
            try:
                beside = _choose(list_files(f"{other}/{below}", options), patterns, kind)
                theirs = _label_files(beside, label, None, "raise").classes
            except Outage:
                raise
            except Exception:  # If it cannot be labelled like this one, they cannot disagree.
                continue
        _check_sorted_by_class(listing.root, found, shown(other), theirs, allows_none)
        check_same_classes(repr(listing.root), found.classes, shown(other), theirs, by_number)
    return found


def classes_by_folder(
    root: StrPath,
    options: StorageOptions,
    label: str | None,
    classes: Sequence[Class] | None,
    names: Sequence[str],
    *,
    chosen: bool,
) -> tuple[tuple[str, ...], Int32[np.ndarray, " rows"], tuple[Class, ...]]:
    """Returns those of an `NpyFolder`'s names that have a class, their labels, and the classes.

    The classes are numbered as `Files` numbers them, whichever of the files are in use. A file in
    no folder is left out, unless the user has `chosen` it.
    """
    if label is None:
        raise ValueError('classes has no use without label="folder". For frames, use mapping=.')
    if label != "folder":
        raise ValueError(
            f'label must be "folder" or None, but it is {label!r}. A folder of frame labels goes '
            "in labels=."
        )
    found = list_labelled(root, options, label, classes, "skip", pattern="*.npy", by_number=True)
    numbers = {f"{name}/": number for number, name in enumerate(found.classes)}
    folders = {name: name[: name.find("/") + 1] for name in names if chosen or "/" in name}
    for name, folder in folders.items():
        if folder not in numbers:
            raise DataError(
                f"{name!r} is in none of the class folders [{arguments.listed(found.classes)}]. "
                "Add its folder to classes, or leave it out with names=."
            )
    labels = np.array([numbers[folder] for folder in folders.values()], np.int32)
    return tuple(folders), labels, found.classes


def check_same_classes(
    what: str, ours: Sequence[Class], other: str, theirs: Collection[Class], by_number: bool
) -> None:
    """Raises if `what` and the split at `other` would number their classes differently.

    Splits that have no class in common, as in few-shot learning, are meant to.
    """
    theirs = sort_classes(theirs, by_number)
    folded, other_folded = ([str(name).casefold() for name in part] for part in (ours, theirs))
    missing = sort_classes(set(theirs) - set(ours), by_number)
    if missing and folded != other_folded and set(folded) & set(other_folded):
        every = arguments.listed(sort_classes({*ours, *theirs}, by_number), 30)
        raise DataError(
            f"{what} lacks {arguments.listed(missing)}, which {other!r} beside it has, so the two "
            f"would number their classes differently. Pass classes=[{every}] for both. If they "
            "are unrelated, pass this one's own classes."
        )


def _checked_patterns(pattern: str | Sequence[str] | None) -> list[str]:
    """Returns a `pattern` argument as a list for `_choose`."""
    if pattern is None:
        return []
    patterns = [pattern] if isinstance(pattern, str) else arguments.distinct("pattern", pattern)
    if not all(isinstance(one, str) and one for one in patterns):
        raise TypeError(f'pattern must be like "*.jpg", or a list of such, but it is {pattern!r}.')
    return [unicodedata.normalize("NFC", one).lower().removeprefix("**/") for one in patterns]


def _choose(listing: Listing, patterns: list[str], kind: FileKind | None) -> Listing:
    """Keeps the files of a kind whose names end in a match, in any case: cameras write ".JPG".

    A file that is named as one of the kind stays whatever it holds, to be found bad when read.
    """
    table, left_out, unsure = listing.table, {}, []
    for place, name in enumerate(map(str.lower, table.names)):
        if patterns and not any(map(PurePosixPath(name).match, patterns)):
            left_out[place] = "not matching the pattern"
        elif kind is not None and not name.endswith(kind.suffixes):
            unsure.append(place)
    if kind is not None and unsure:
        each = thread_map if table[unsure[0]].is_remote else map
        starts = each(lambda place: table[place].read(0, _START_BYTES), unsure)
        for place, start in zip(unsure, starts, strict=True):
            if not kind.recognizes(start):
                left_out[place] = f"not {kind.name}"
    return _without(listing, left_out)


def _without(listing: Listing, reasons: dict[int, str]) -> Listing:
    """Moves the files at these places to those that are skipped."""
    if not reasons:
        return listing
    table, kept = listing.table, np.delete(np.arange(len(listing.table)), list(reasons))
    skipped = {table.path(place): reason for place, reason in reasons.items()}
    return listing._replace(table=table.subset(kept), skipped=listing.skipped | skipped)


def _label_files(
    listing: Listing,
    label: Label | None,
    classes: Sequence[Class] | None,
    unknown: str,
    by_number: bool = False,
    keep_empty: bool = False,
) -> Labelled:
    """Gives each file with data a class. A class folder has its number even if it has no files."""
    fixed = None if classes is None else arguments.distinct("classes", classes)
    numbers = None if fixed is None else _numbers([_canonical(c, label) for c in fixed])
    table, left_out = listing.table, {}
    found: dict[Class, int] = {}  # numbered as they come
    labels = [-1] * len(table)
    for place, has_data in enumerate(((table.sizes > 0) | keep_empty).tolist()):
        if not has_data:
            left_out[place] = "empty"
        elif (name := _class_of(table, place, label)) is None:
            left_out[place] = "not in a class folder" if label == "folder" else "labelled None"
        elif numbers is None or name in numbers:
            labels[place] = found.setdefault(name, len(found))
        elif unknown == "skip":
            left_out[place] = "not in classes"
        else:
            raise DataError(
                f"{table.path(place)!r} is of class {name!r}, but classes is "
                f'[{arguments.listed(numbers)}]. Add its class, or pass unknown="skip" to leave '
                "such files out."
            )
    # Each file once, or it could end up on both sides of a split. This comes after the classes,
    # so that a path which is left out does not take its links with it.
    first_path: dict[str, str] = {}
    doubtful = {at: table.file(at) for at in table.perhaps_repeated() if at not in left_out}
    for place, file in sorted(doubtful.items(), key=lambda item: item[1].linked):
        if first_path.setdefault(file.real, file.path) != file.path:
            left_out[place] = f"the same as {first_path[file.real]!r}"
    kept, names = np.delete(np.array(labels, np.int32), list(left_out)), list(found)
    if numbers is None:
        used = [names[number] for number in np.unique(kept).tolist()]
        folders = listing.folders if label == "folder" else ()
        numbers = _numbers(sort_classes({*used, *folders}, by_number))
    renumbered = np.array([numbers.get(name, -1) for name in names], np.int32)
    listing = _without(listing, left_out)
    return Labelled(listing.table, renumbered[kept], tuple(numbers), listing.skipped)


def _class_folders(folder: str, below: str, options: StorageOptions) -> list[str]:
    wanted = below.partition("/")[0] or "*"
    return [name for name in subfolders(folder, options) if fnmatch.fnmatchcase(name, wanted)]


def _check_sorted_by_class(
    folder: str, found: Labelled, other: str, theirs: Collection[Class], allows_none: bool
) -> None:
    """Raises if all files have one class that another split lacks, as those of `val/images/` do."""
    only, folded = found.classes[found.labels[0]], {str(name).casefold() for name in theirs}
    if folded and str(only).casefold() not in folded and not np.ptp(found.labels):
        sign = f"{other!r} beside it has {arguments.listed(sort_classes(theirs, by_number=False))}"
        raise _unsorted(folder, only, sign, allows_none)


def _check_not_annotated(
    folder: str, found: Labelled, kind: FileKind, options: StorageOptions
) -> None:
    """Raises if all files have one class and another holds only other kinds, as `labels/` does."""
    if np.ptp(found.labels):
        return
    only = found.classes[found.labels[0]]
    for name, path in sorted(subfolders(folder, options).items()):
        if name == only or name not in found.classes:
            continue
        try:
            names = list_files(path, options).table.names
        except Outage:
            raise
        except DataError:  # as for an empty folder in a store
            continue
        if names and not any(one.lower().endswith(kind.suffixes) for one in names):
            sign = f"no file in {name!r} is {kind.name}"
            raise _unsorted(shown(folder), only, sign, allows_none=True)


def _check_no_other_labels(folder: str, found: Labelled, allows_none: bool) -> None:
    """Raises if the only class folder has folders of its own, or a table beside it."""
    (only,), parents = found.classes, {*map(posixpath.dirname, found.files.names)}
    shared = posixpath.commonpath([*parents])
    if len(inner := {own[len(shared) + 1 :].partition("/")[0] for own in parents} - {""}) > 1:
        sign = f"{shared!r} holds {arguments.listed(sorted(inner), 5)}"
        remedy = f"If those are the classes, name {posixpath.join(folder, shared)!r}"
        raise _unsorted(folder, only, sign, allows_none, remedy)
    for path in found.skipped:
        if _TABLE.search(Path(path).name.lower()) and Path(path).parent == Path(folder):
            remedy = "If that has the labels, open it with jb.Table, and name the files by path="
            raise _unsorted(folder, only, f"{path!r} lies beside it", allows_none, remedy)


def _unsorted(
    folder: str,
    only: Class,
    sign: str,
    allows_none: bool,
    remedy: str = "Sort them into a folder for each class",
) -> DataError:
    return DataError(
        f"All files in {folder!r} would have the class {only!r}, but {sign}. {remedy}"
        f"{', or pass label=None' * allows_none}. If it is their class, list it in classes."
    )


def _class_of(table: FileTable, place: int, label: Label | None) -> Class | None:
    if label is None:
        return ""
    if callable(label):
        try:
            name = label(Path(table.path(place)))
            return None if name is None else _canonical(name, label)
        except Exception as error:
            error.add_note(f"This happened while labelling {table.path(place)!r}.")
            raise
    if label == "folder":
        folder, slash, _ = table.names[place].partition("/")
        return folder if slash else None
    return _canonical(posixpath.splitext(table.names[place])[1], label)


def _canonical(name: Any, label: Label | None) -> Class:
    if isinstance(name, str):
        name = unicodedata.normalize("NFC", str(name))
        return str(name.lower().removeprefix(".") if label == "extension" else name)
    try:
        number = int(operator.index(name))
    except TypeError:
        raise TypeError(f"A class must be a str or an int, but one is {name!r}.") from None
    return str(number) if label == "folder" else number


def _numbers(classes: list[Class]) -> dict[Class, int]:
    if classes:
        arguments.distinct("classes", classes)
    return {name: number for number, name in enumerate(classes)}
