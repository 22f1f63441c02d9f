"""Finds a column's categories, and makes it a field of their numbers."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import distinct_values, rows_of, unnest, whole_if_can
from jaxbatch.formats.tables.csv_header import CsvOptions
from jaxbatch.formats.tables.parts import Part
from jaxbatch.sources.core.classes import two_spellings
from jaxbatch.sources.tables.fields import Field, choose_fields
from jaxbatch.sources.tables.layout import Layout
from jaxbatch.sources.tables.opening import open_parts, splits_beside
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.finding import sort_classes
from jaxbatch.storage.sharing import Piece, shared_map

Given = Mapping[str, Sequence[Any] | None]  # each column's categories, or `None` to find them
FirstRows = dict[Any, int]  # each value of a column, with the first stored row that holds it


def checked_categories(given: Any) -> dict[str, list[Any] | None]:
    """Checks the argument, which is a list of columns or a dict of their categories."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(map(str, arguments.distinct("categories", given)))
    checked: dict[str, list[Any] | None] = {}
    for name, listed in given.items():
        argument = f"categories[{name!r}]"
        checked[str(name)] = values = [*map(_plain, arguments.distinct(argument, listed))]
        if odd := [value for value in values if not isinstance(value, str | int)]:
            raise TypeError(
                f"{argument} must list text or whole numbers, but it has {odd[0]!r:.80}. To give "
                "nulls a category, fill them with missing."
            )
        arguments.distinct(argument, map(str, values))
    return checked


def with_categories(
    parts: Sequence[Part], fields: Mapping[str, Field], given: Given, csv: CsvOptions, cache: Cache
) -> dict[str, Field]:
    """Returns the fields, with `int32` numbers in place of the values of those that are given."""
    if not given:
        return dict(fields)
    layout, chosen = Layout(parts, cache), [fields[name] for name in given]
    for field in chosen:
        _check_type(field)
    categories = {
        field.name: _settled(layout, field, found, given[field.name])
        for field, found in zip(chosen, _values_of(layout, chosen), strict=True)
    }
    if unlisted := {name: own for name, own in categories.items() if given[name] is None}:
        _check_other_splits(parts, unlisted, csv, cache)
    return {**fields, **{name: _numbered(fields[name], own) for name, own in categories.items()}}


def _check_type(field: Field) -> None:
    leaf = field.leaf
    if leaf.kind not in ("text", "numbers") or leaf.depth > 1 or leaf.tensor:
        as_text = f", or make it text with dtypes={{{field.name!r}: str}}" * (not leaf.depth)
        raise ValueError(
            f"categories takes columns of text or whole numbers, but {field.name!r} holds "
            f"{leaf.contents}. Leave it out of categories{as_text}."
        )


def _settled(layout: Layout, field: Field, found: FirstRows, given: Any) -> tuple[Any, ...]:
    """Returns the given categories if they cover the column, or else its own in sorted order."""
    name, fillings = field.name, _fillings(field)

    def where(value: Any) -> str:
        if value not in found:
            return "missing"
        if (order := getattr(layout.parts[0], "order", None)) is None:
            return layout.row_name(found[value])
        return layout.parts[0].row_name(int(np.argmax(order == found[value])))

    values = [*dict.fromkeys([*found, *fillings])]
    if fractions := [value for value in values if isinstance(value, float)]:
        raise ValueError(
            f"categories takes columns of text or whole numbers, but {name!r} has {fractions[0]} "
            f"in {where(fractions[0])}. Leave it out of categories, or make it text with "
            f"dtypes={{{name!r}: str}}."
        )
    if given is not None:
        known = set(map(str, given))
        if unknown := [value for value in values if str(value) not in known]:
            others = f" It also lacks {arguments.listed(unknown[1:])}." * (len(unknown) > 1)
            raise DataError(
                f"Column {name!r} has {unknown[0]!r:.80} in {where(unknown[0])}, but "
                f"categories[{name!r}] is [{arguments.listed(given)}].{others} Add what it lacks "
                "at the end of that list, which keeps the other numbers, or correct the data."
            )
        return tuple(given)
    if not values:
        raise DataError(f"Column {name!r} has no values. Leave it out of categories.")
    if alike := two_spellings(values):
        raise DataError(
            f"Column {name!r} holds both {alike[0]!r} and {alike[1]!r}, as in {where(alike[1])}. "
            "Spell the category one way or, if they are two, list all in "
            f"categories={{{name!r}: [...]}}."
        )
    return tuple(sort_classes(values, by_number=True))


def _numbered(field: Field, categories: tuple[Any, ...]) -> Field:
    leaf = field.leaf._replace(kind="numbers", dtype=np.dtype(np.int32))
    spelled = [*map(str, categories)]
    missing = next((np.int32(spelled.index(str(value))) for value in _fillings(field)), None)
    return dataclasses.replace(field, leaf=leaf, missing=missing, categories=categories)


def _fillings(field: Field) -> list[Any]:
    """Returns the value that fills nulls, if any. It is a category even where no row is null."""
    return (
        [] if field.missing is None or isinstance(field.missing, list) else [_plain(field.missing)]
    )


def _plain(value: Any) -> Any:
    return whole_if_can(value.item() if isinstance(value, np.generic) else value)


def _values_of(layout: Layout, fields: Sequence[Field]) -> list[FirstRows]:
    """Reads each field through, unless the cache's folder has the values of its files."""
    runs = [(part, run) for part in range(len(layout.parts)) for run in layout.runs_of_groups(part)]
    is_used = None  # A data set that was filtered or split still stores the other rows.
    if (order := getattr(layout.parts[0], "order", None)) is not None:
        is_used = np.zeros(layout.rows.total, bool)
        is_used[order] = True

    def key(part: int, run: list[int]) -> Key | None:
        return layout.key_of_run("table categories", part, run, fields)

    def scan(number: int) -> Piece:
        (part, run), found = runs[number], [FirstRows() for _ in fields]
        for group in run:
            with layout.fetched(fields, group), layout.parts[part].reading():
                for field, own in zip(fields, found, strict=True):
                    for _, rows, array, _ in layout.pieces(field, group):
                        _note_values(field, rows - layout.rows.edges[part], array, is_used, own)
        text = json.dumps([[*own.items()] for own in found])
        return {"values": np.frombuffer(text.encode(), np.uint8)}

    keys, sizes = [key(*run) for run in runs], [int(layout.group_rows[r].sum()) for _, r in runs]
    pieces = shared_map(
        scan, keys, layout.cache, threads=layout.threads, title="Finding categories", sizes=sizes
    )
    every = [FirstRows() for _ in fields]
    for (part, _), piece in zip(runs, pieces, strict=True):
        first = int(layout.rows.edges[part])
        for field, own, pairs in zip(
            fields, every, json.loads(piece["values"].tobytes()), strict=True
        ):
            for value, row in pairs:
                own.setdefault(str(value) if field.leaf.kind == "text" else value, first + row)
    return every


def _note_values(
    field: Field, rows: np.ndarray, array: Any, is_used: np.ndarray | None, found: FirstRows
) -> None:
    levels, values = unnest(array, field.leaf)
    distinct, codes = distinct_values(values)
    if all(value in found for value in distinct):
        return
    owners = rows[rows_of(levels, np.arange(len(codes)))]
    counted = codes >= 0 if is_used is None else (codes >= 0) & is_used[owners]
    present, firsts = np.unique(codes[counted], return_index=True)
    for code, row in zip(present.tolist(), owners[counted][firsts].tolist(), strict=True):
        found.setdefault(distinct[code], row)


def _check_other_splits(
    parts: Sequence[Part],
    categories: Mapping[str, Sequence[Any]],
    csv: CsvOptions,
    cache: Cache,
) -> None:
    """Raises if a split beside this one, such as train.csv, has a category that this one lacks."""
    for other in splits_beside(parts):
        try:
            theirs, _ = open_parts(other, [*categories], csv, None, cache)
        except ValueError:  # If it cannot be read like this one, they cannot disagree.
            continue
        for name, ours in categories.items():
            try:
                dtypes = {name: str} if name in csv.texts else {}
                _check_type(field := choose_fields(theirs, [name], {}, dtypes, None)[name])
                (found,) = _values_of(Layout(theirs, cache), [field])
            except ValueError:
                continue
            known = set(map(str, ours))
            if lacking := [value for value in found if str(value) not in known]:
                raise DataError(
                    f"Column {name!r} of {parts[0].name} lacks {arguments.listed(lacking)}, which "
                    f"{other!r} beside it has, so the two would number their categories "
                    "differently. Give both the same dict as categories: the training table's "
                    ".categories or, if that lacks some, those of a Table of a list of all files."
                )
