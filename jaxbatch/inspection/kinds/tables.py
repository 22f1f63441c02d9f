"""Parquet, Arrow and CSV files, and `save_to_disk` folders."""

import os
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.extras import extra
from jaxbatch.inspection.found import Found, call_of, end_to_end, given
from jaxbatch.inspection.kinds.arrays import named_like_labels
from jaxbatch.inspection.kinds.media import decode_any_field
from jaxbatch.offsets import part_of
from jaxbatch.sources.protocol import Rows
from jaxbatch.sources.scanning import Scan
from jaxbatch.sources.table import Table
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import list_files
from jaxbatch.storage.splits import split_words

_MOST_GUESSED_CLASSES = 1000


def open_table(
    found: Found,
    path: str,
    fields: list[str] | None = None,
    label: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip_lines: int | None = None,
    names: list[str] | None = None,
    encoding: str | None = None,
    quoted: bool | None = None,
) -> None:
    """`label` is `""` for `--no-labels`."""
    csv: dict[str, Any] = {"separator": separator, "decimal": decimal, "skip_lines": skip_lines}
    csv |= {"names": names, "encoding": encoding, "quoted": quoted}
    wanted = list(dict.fromkeys([*fields, label])) if fields and label else fields
    data: str | list[str] = path
    try:
        reader, nulls = _scanned(path, wanted, csv)
        found.files = len(reader.layout.parts)
    except DataError as error:
        found.files = len(paths := _files_of_one_split(path, error))
        data = found.good_files(paths, lambda one: _scanned(one, wanted, csv))
        if not found.faults:  # so the files disagree, or one is missing
            raise
        if not data:
            return
        reader, nulls = _scanned(data, wanted, csv)
    found.facts["columns"] = [
        {"name": name, "type": column.leaf.contents, "nulls": len(nulls[name])}
        for name, column in reader.columns.items()
    ]
    if label is None:
        label = _guess_label(found, reader, nulls)
    options = given({"fields": fields, "label": label or None, **csv})
    found.source = Table(data, **options, cache_dir=False)
    found.call, found.label = call_of(Table, repr(path), **options), "label" if label else None
    parts = reader.layout.parts
    found.parts = end_to_end([part.path for part in parts], [part.groups.sum() for part in parts])
    _set_nulls_aside(found, reader, nulls)
    decode_any_field(found)


def _files_of_one_split(path: str, error: DataError) -> list[str]:
    """Lists a table that could not be opened whole. Mixed splits are bad usage, not bad data."""
    from jaxbatch.sources.tables import opening

    if os.path.isfile(path):
        return [path]
    suffixes = (*opening.PARQUET, *opening.ARROW, *opening.TEXT)
    files = [file for file in list_files(path).files if file.name.lower().endswith(suffixes)]
    is_dict = os.path.exists(os.path.join(path, "dataset_dict.json"))
    if is_dict or len({split_words(file.name) for file in files}) > 1:
        raise ValueError(str(error)) from None
    return [file.path for file in files]


def _scanned(
    data: str | list[str], fields: list[str] | None, csv: dict[str, Any]
) -> tuple[Any, dict[str, Rows]]:
    """Returns a reader of the columns and, having read them all, each one's rows with a null."""
    with extra("tables", "A table"):
        from jaxbatch.formats.csv_header import CsvOptions
        from jaxbatch.sources.tables import columns, numbers, objects, opening, reading

    cache = Cache(cache_dir=False)
    parts, _ = opening.open_parts(data, fields, CsvOptions(**csv).checked(), None, cache)
    chosen = columns.choose_columns(parts, fields, {}, {}, None)
    reader = reading.Reader(parts, chosen, cache, False)

    def null_rows(name: str, column: Any) -> Rows:
        found = [np.zeros(0, np.int64)]
        if column.leaf.optional:
            return found[0]
        if column.leaf.kind in ("numbers", "times"):
            return numbers.NumberReader(reader.layout, column).index.nulls
        for rows in (scan := Scan(range(reader.size))):
            scan.note({name: (values := reader.raw(name, rows))})
            found.append(rows[objects.nulls_in(values)])
        return np.concatenate(found)

    return reader, {name: null_rows(name, column) for name, column in reader.columns.items()}


def _guess_label(found: Found, reader: Any, nulls: dict[str, Rows]) -> str | None:
    from jaxbatch.sources.tables.labels import are_amounts, distinct_of

    # Another column's numbers would take the name `label`, so one of that name is the only choice.
    for name in ["label"] if "label" in reader.columns else named_like_labels(reader.columns):
        leaf = reader.columns[name].leaf
        is_whole = leaf.kind == "numbers" and leaf.dtype.kind in "biu"
        if leaf.depth or len(nulls[name]) or not (is_whole or leaf.kind == "text"):
            continue
        runs = reader.runs(name)
        values, codes = distinct_of(runs.values)
        if name == "label" or len(values) <= min(reader.size / 2, _MOST_GUESSED_CLASSES):
            if "" in values or are_amounts(values, np.bincount(codes, runs.counts)):
                continue
            found.notes.append(f"The classes seem to be in {name!r}. If not, pass --no-labels.")
            return name
    found.notes.append("To number a column's values as classes, pass --label.")
    return None


def _set_nulls_aside(found: Found, reader: Any, nulls: dict[str, Rows]) -> None:
    """A null among numbers makes its row bad. One in a host field stops no loader."""
    found.bad_rows = np.zeros(reader.size, bool)
    firsts = np.array([part.rows.start for part in found.parts])
    for name in filter(reader.is_numeric, nulls):
        found.bad_rows[nulls[name]] = True
        _, places = np.unique(part_of(firsts, nulls[name]), return_index=True)
        for row in nulls[name][places, None]:
            with found.blaming(found.parts[part_of(firsts, row)[0]].path):
                reader.read([name], row)
    if gappy := [name for name in nulls if len(nulls[name]) and not reader.is_numeric(name)]:
        found.readable = set(found.source.fields) - set(gappy)
        found.facts["host_fields"] = gappy
        found.notes.append(
            f"To read {arguments.listed(gappy)} on the host, fill the nulls with missing=."
        )
