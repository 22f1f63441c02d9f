"""Finds each row's file by a path with the row's values in it, such as `"train/{id}.jpg"`."""

import os
import re
import stat
import string
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.media.encoded import Encoded, FileField
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url, shown

_STEM = "stem"
# A step up from the folder, or a fresh start at a root or a drive.
_LEAVES_FOLDER = re.compile(r"(^|[/\\])\.\.([/\\]|$)|^([/\\]|[A-Za-z]:)")


class NamedFiles(FileField):
    """The local files that a template names, all of which lie in the folder that it begins with.

    Its `name` is the template without that folder, so that the data can move.

    Args:
        names: The source's fields.
        template: Each `{column}` may have a format, as in `{id:06d}`. `{stem}` is the field `name`
            without its extension.
        result: The name of the decoded field. It takes the place of a column of that name.
    """

    def __init__(
        self, inner: BaseSource, names: Collection[str], template: Any, result: str
    ) -> None:
        (start, *first), *rest = _parsed(template)
        folder, start = os.path.split(start)
        folder = folder if os.path.lexists(folder) else os.path.expanduser(folder)
        if not os.path.isdir(folder or os.curdir):
            raise DataError(
                f"The path {template!r} begins with {folder!r}, which is not a folder (the working "
                f"folder is {os.getcwd()!r}). Check the path."
            )
        self._folder = os.path.join(os.path.realpath(folder), "")
        self._parts: list[Any] = [(start, *first), *rest]
        self._columns = [column for _, column, _ in self._parts if column is not None]
        self._has_stem = _STEM not in names and "name" in names
        self._labels = dict(inner.description.categories)
        if inner.description.classes is not None:
            self._labels["label"] = inner.description.classes
        self.holders = ["name" if self._is_stem(column) else column for column in self._columns]
        if unknown := [column for column in self.holders if column not in names]:
            hint = " The column that label= names is {label}." * ("label" in names)
            raise ValueError(
                f"The path {template!r} names {unknown[0]!r}, but the source has only "
                f"{arguments.listed(names)}.{hint}"
            )
        name = "".join(text + f"{{{at}:{spec}}}" * bool(at) for text, at, spec in self._parts)
        super().__init__(inner, names, name, [result] * (result in self.holders), result)

    def _file(self, row: int, values: Sequence[Any]) -> Encoded:
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        given, name = dict(zip(self._columns, values, strict=True)), ""
        for text, column, spec in self._parts:
            name += text if column is None else text + self._text(row, column, given[column], spec)
        if _LEAVES_FOLDER.search(name):
            raise DataError(
                f"{self._inner.description.name_of(row)} names {name!r:.200}, which leads out of "
                f"{self._folder!r}. Correct the row or, for a column of whole paths, use field=."
            )
        path = self._folder + name
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{self._inner.description.name_of(row)} names {path!r:.300}, which is not a file. "
                "Put the file there, or correct the path or the row."
            )
        return Encoded(repr(path), StoredFile.local(path, status))

    def _text(self, row: int, column: str, value: Any, spec: str) -> str:
        """Spells a value as the table did, so a class by its name."""
        try:
            if value is None:
                raise ValueError("it is empty")
            if isinstance(value, float) and not spec:
                raise ValueError(f"a float has many spellings, so give one, as in {{{column}:.2f}}")
            if column in self._labels:
                if not 0 <= value < len(self._labels[column]):
                    raise ValueError("it stands for no class")
                value = self._labels[column][value]
            elif self._is_stem(column):
                value = os.path.splitext(value)[0]
            return format(os.fsdecode(value) if isinstance(value, bytes) else value, spec)
        except (ValueError, TypeError) as error:
            raise DataError(
                f"{self._inner.description.name_of(row)} has {value!r:.60} in {column!r}, which "
                f"cannot go into its path: {error}. Correct the row or the path."
            ) from None

    def _is_stem(self, column: str) -> bool:
        return self._has_stem and column == _STEM


def _parsed(template: Any) -> list[tuple[str, Any, Any]]:
    """Returns each run of text, with the column that follows it and that column's format."""
    if not isinstance(template, str | os.PathLike):
        raise TypeError(f'A path must be text such as "train/{{id}}.jpg", not {template!r:.80}.')
    if is_url(template := os.fspath(template)):
        raise ValueError(
            f"The path {shown(template)!r} must be local. Download the files, or mount their store."
        )
    try:
        parts = [part[:3] for part in string.Formatter().parse(template)]
    except ValueError as error:
        raise ValueError(f"The path {template!r} has a stray brace ({error}). Double it.") from None
    if not any(column for _, column, _ in parts):
        raise ValueError(f'The path {template!r} must name a column, as "train/{{id}}.jpg" does.')
    while parts[0][1] is None:  # a doubled brace ends a run too
        (text, _, _), (more, column, spec) = parts[:2]
        parts[:2] = [(text + more, column, spec)]
    return parts
