"""Numbers a column's values as classes."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.csv_header import CsvOptions
from jaxbatch.formats.tables.parts import Part
from jaxbatch.sources.core.classes import NO_CLASSES, Labels, number_classes
from jaxbatch.sources.file_labels import check_same_classes
from jaxbatch.sources.tables.fields import Field, choose_fields
from jaxbatch.sources.tables.opening import open_parts, splits_beside
from jaxbatch.sources.tables.reading import TableReader
from jaxbatch.storage.cache import Cache


def stored_classes(parts: Sequence[Part], field: Field) -> tuple[str, ...] | None:
    """Returns the names that Hugging Face keeps for a column's numbers, if there are any."""
    found = {names: part for part in parts if (names := _class_names(part, field.leaf.path))}
    if len(found) > 1:
        (ours, one), (theirs, other) = list(found.items())[:2]
        raise DataError(
            f"The classes of {field.name!r} are [{arguments.listed(ours)}] in {one.name}, but "
            f"[{arguments.listed(theirs)}] in {other.name}. Make a Table of each with the same "
            "label and classes, and join them with jb.concat."
        )
    return next(iter(found), None) if field.leaf.kind == "numbers" else None


def number_labels(reader: TableReader, name: str, classes: Sequence[Any] | None) -> Labels:
    """Numbers the column's values as in `classes`, or else in sorted order."""
    field = reader.stored[name].field
    leaf = field.leaf
    if leaf.depth or leaf.kind not in ("numbers", "text"):
        raise ValueError(
            f"label must name a column with one class a row, but {name!r} holds {leaf.contents}. "
            "Leave label out to have it as a field."
        )
    try:
        runs = reader.runs(name)
    except DataError:
        raise
    except ValueError as error:
        raise ValueError(NO_CLASSES.format(name, "fractions or NaN")) from error
    values = runs.values.astype(bool) if leaf.dtype == np.dtype(bool) else runs.values
    names, runs = stored_classes(reader.layout.parts, field), runs._replace(values=values)
    return number_classes(name, runs, classes, names, reader.row_name, field.missing == -1)


def check_other_splits(
    reader: TableReader, name: str, classes: Sequence[Any], csv: CsvOptions
) -> None:
    """Raises if a split beside this one, such as train.csv, would number its classes otherwise."""
    path, column = reader.layout.parts[0].path, reader.stored[name].field
    if stored_classes(reader.layout.parts, column):
        return
    cache = Cache(cache_dir=False)
    for other in splits_beside(reader.layout.parts):
        try:
            parts, _ = open_parts(other, [name], csv, None, cache)
            missing = {name: column.missing} if column.filled else {}
            columns = choose_fields(parts, [name], missing, {}, name)
            theirs = number_labels(TableReader(parts, columns, cache), name, None).classes
        except ValueError:  # If it cannot be labelled like this one, they cannot disagree.
            continue
        ours = classes
        if isinstance(ours[0], str) != isinstance(theirs[0], str):  # only one has leading zeros
            ours, theirs = [*map(str, ours)], (*map(str, theirs),)
        check_same_classes(f"Column {name!r} of {path!r}", ours, other, theirs, by_number=True)


def _class_names(part: Part, path: tuple[str, ...]) -> tuple[str, ...] | None:
    try:
        feature = json.loads((part.schema.metadata or {})[b"huggingface"])["info"]["features"]
        for name in path:
            feature = feature[name]
        return tuple(feature["names"]) if feature["_type"] == "ClassLabel" else None
    except (LookupError, TypeError, ValueError):
        return None
