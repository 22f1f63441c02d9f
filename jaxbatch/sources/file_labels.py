"""Gives each listed file a class."""

import operator
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.listing import File, Listing

Class = str | int
Label = str | Callable[[Path], Class | None]


class Labelled(NamedTuple):
    """The files that have data and a class, and the reason for each path that was passed over."""

    files: list[File]
    labels: list[int]
    classes: tuple[Class, ...]
    skipped: dict[str, str]


def label_files(
    listing: Listing, label: Label, classes: Sequence[Class] | None, unknown: str
) -> Labelled:
    """Numbers the classes as `classes` does, or else in sorted order."""
    fixed = None if classes is None else arguments.distinct("classes", classes)
    numbers = None if fixed is None else _numbers([_canonical(c, label) for c in fixed])
    skipped = dict(listing.skipped)
    kept: dict[File, Class] = {}
    for file in listing.files:
        name = _class_of(file, label) if file.size else None
        if not file.size:
            skipped[file.path] = "empty"
        elif name is None:
            skipped[file.path] = "not in a class folder" if label == "folder" else "labelled None"
        elif numbers is None or name in numbers:
            kept[file] = name
        elif unknown == "skip":
            skipped[file.path] = "not in classes"
        else:
            raise DataError(
                f"{file.path!r} is of class {name!r}, but classes is [{arguments.listed(numbers)}]."
                ' Add its class, or pass unknown="skip" to leave such files out.'
            )
    # Each file once, or it could end up on both sides of a split. This comes after the classes,
    # so that a path which is left out does not take its links with it.
    first_path: dict[str, str] = {}
    for file in sorted(kept, key=lambda file: file.linked):
        if first_path.setdefault(file.real, file.path) != file.path:
            skipped[file.path] = f"the same as {first_path[file.real]!r}"
            del kept[file]
    if numbers is None:
        numbers = _numbers(sorted(set(kept.values()), key=lambda c: (isinstance(c, str), c)))
    return Labelled(list(kept), [numbers[c] for c in kept.values()], tuple(numbers), skipped)


def _class_of(file: File, label: Label) -> Class | None:
    if callable(label):
        try:
            name = label(Path(file.path))
            return None if name is None else _canonical(name, label)
        except Exception as error:
            error.add_note(f"This happened while labelling {file.path!r}.")
            raise
    if label == "folder":
        folder, slash, _ = file.name.partition("/")
        return folder if slash else None
    return _canonical(posixpath.splitext(file.name)[1], label)


def _canonical(name: Any, label: Label) -> Class:
    if isinstance(name, str):
        name = unicodedata.normalize("NFC", str(name))
        return str(name.lower().removeprefix(".") if label == "extension" else name)
    try:
        return int(operator.index(name))
    except TypeError:
        raise TypeError(f"A class must be a str or an int, but one is {name!r}.") from None


def _numbers(classes: list[Class]) -> dict[Class, int]:
    if classes:
        arguments.distinct("classes", classes)
    return {name: number for number, name in enumerate(classes)}
