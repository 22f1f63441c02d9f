"""Numbers a column's values as classes."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.csv_header import CsvOptions
from jaxbatch.formats.tables.parts import Part
from jaxbatch.sources.file_labels import check_same_classes
from jaxbatch.sources.tables.fields import Field, choose_fields
from jaxbatch.sources.tables.opening import open_parts
from jaxbatch.sources.tables.reading import TableReader
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.finding import sort_classes
from jaxbatch.storage.splits import other_splits_of_file
from jaxbatch.storage.urls import is_url

_NO_CLASSES = (
    "label must name a column of classes, but {!r} holds {}. For regression, leave label out: the "
    "column is a field already."
)
_FEWEST_AMOUNTS = 5


class Labels(NamedTuple):
    """The classes, and each row's place among them."""

    classes: tuple[Any, ...]
    numbers: Int32[np.ndarray, " rows"]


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
    leaf = reader.columns[name].field.leaf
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
        raise ValueError(_NO_CLASSES.format(name, "fractions or NaN")) from error
    values = runs.values.astype(bool) if leaf.dtype == np.dtype(bool) else runs.values
    distinct, codes = distinct_of(values)
    names = stored_classes(reader.layout.parts, reader.columns[name].field)
    are_names = classes is not None and all(isinstance(one, str) for one in classes)
    if names is None and are_names and leaf.kind == "numbers":
        spelled = {str(value) for value in distinct} <= set(classes or ())
        distinct, names = (
            ([*map(str, distinct)], None) if spelled else (distinct, tuple(classes or ()))
        )
    if names is not None and (classes is None or are_names):
        distinct = [names[value] if 0 <= value < len(names) else value for value in distinct]
    is_guess = not (classes or names)
    if is_guess and are_amounts(distinct, np.bincount(codes, runs.counts)):
        raise ValueError(
            _NO_CLASSES.format(name, f"{len(distinct):,} different numbers, most of them only once")
            + " If they are classes, list them all in classes."
        )
    classes = tuple(classes or names or sort_classes(distinct, by_number=True))
    numbers = {one: number for number, one in enumerate(classes)}
    if names is not None or reader.columns[name].field.missing == -1:
        numbers.setdefault(-1, -1)  # marks a row without a label, as in a test split

    def where(value: Any) -> str:
        return reader.row_name(int(runs.starts()[np.argmax(codes == distinct.index(value))]))

    for value in distinct:
        if value not in numbers:
            raise DataError(
                f"Column {name!r} holds {value!r} in {where(value)}, but classes is "
                f"[{arguments.listed(classes)}]. Add it to classes, or correct the row."
            )
    if is_guess and (alike := _alike(distinct)):
        raise DataError(
            f"Column {name!r} holds both {alike[0]!r} and {alike[1]!r}, as in {where(alike[1])}. "
            "Spell the class one way or, if they are two, list all in classes."
        )
    lookup = np.array([numbers[value] for value in distinct], np.int32)
    return Labels(classes, np.repeat(lookup[codes], runs.counts))


def are_amounts(distinct: Sequence[Any], counts: Float[np.ndarray, " distinct"]) -> bool:
    """Whether most of a column's numbers come only once, and they reach far past their count."""
    if len(distinct) < _FEWEST_AMOUNTS or isinstance(distinct[0], str):
        return False
    return max(map(abs, distinct)) > 2 * len(distinct) and 2 * np.sum(counts == 1) > len(distinct)


def check_other_splits(
    reader: TableReader, name: str, classes: Sequence[Any], csv: CsvOptions
) -> None:
    """Raises if a split beside this one, such as train.csv, would number its classes otherwise."""
    path, column = reader.layout.parts[0].path, reader.columns[name].field
    if path is None or is_url(path) or stored_classes(reader.layout.parts, column):
        return
    own, cache = {part.path for part in reader.layout.parts}, Cache(cache_dir=False)
    for other in other_splits_of_file(path):
        if other in own:
            continue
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


def distinct_of(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Like `np.unique`, which is slow to sort Python objects."""
    if values.dtype != object:
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))


def _alike(values: list[Any]) -> tuple[str, str] | None:
    """Finds two spellings of one word. Single letters, as in handwriting, may differ in case."""
    seen: dict[str, str] = {}
    for value in values:
        if isinstance(value, str) and len(value) > 1:
            word = unicodedata.normalize("NFKC", value).casefold().strip().removesuffix(".")
            if seen.setdefault(word, value) != value:
                return seen[word], value
    return None


def _class_names(part: Part, path: tuple[str, ...]) -> tuple[str, ...] | None:
    try:
        feature = json.loads((part.schema.metadata or {})[b"huggingface"])["info"]["features"]
        for name in path:
            feature = feature[name]
        return tuple(feature["names"]) if feature["_type"] == "ClassLabel" else None
    except (LookupError, TypeError, ValueError):
        return None
