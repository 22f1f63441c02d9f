"""Opens sources whose fields are named columns: tables, examples and array files."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError, extra
from jaxbatch.formats.arrays import array_files
from jaxbatch.formats.records.examples.naming import TFDS_INFO
from jaxbatch.formats.text.examples import usual_fields
from jaxbatch.inspection.dataset import Dataset, call_of, given
from jaxbatch.inspection.media import decode_any_field, encoded_fields, first_row
from jaxbatch.inspection.recognition import files_at, is_json
from jaxbatch.sources.array_fields import chosen_names
from jaxbatch.sources.array_stores import store_fields
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.media.box_fields import plain_boxes
from jaxbatch.sources.table import ColumnSummary, Table, rows_by_file, summarize_columns
from jaxbatch.sources.tf_examples import TFExamples, records_by_file
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import list_files

_LABEL_WORDS = {"y", "label", "labels", "class", "target", "targets"}
_MOST_GUESSED_CLASSES = 1000


def open_table(
    data: Dataset, path: str, fields: list[str] | None = None, label: str | None = None, **csv: Any
) -> None:
    """Opens Parquet, Arrow, CSV or JSON files. `label` is `""` for `--no-labels`."""
    files = files_at(path, "table")
    # Without the cache's folder, a large JSON file would be parsed again for each read.
    cache_dir: CacheDir = None if any(map(is_json, files)) else False
    needed = list(dict.fromkeys([*fields, label])) if fields and label else fields
    columns: dict[str, ColumnSummary] = {}

    def unlabelled(paths: Any) -> Table:
        nonlocal columns
        table = Table(paths, fields=needed, **csv, cache_dir=cache_dir)
        columns = summarize_columns(table)  # which may find a damaged file
        return table

    if not data.open(unlabelled, path, files):
        return
    data.facts["columns"] = [
        {"name": name, "type": column.type, "nulls": len(column.nulls)}
        for name, column in columns.items()
    ]
    # Nulls in a host field stop no loader, but unless they are filled they would stop the check.
    missing = {n: _filling(c.type) for n, c in columns.items() if len(c.nulls) and not c.is_numeric}
    paths = list(data.source.files) if data.faults else path
    make = functools.partial(
        Table, paths, fields=fields, missing=missing, **csv, cache_dir=cache_dir
    )
    if label is None:
        label = _guess_label(data, columns, make)
    if missing:
        data.notes.append(
            f"To read {arguments.listed(missing)} on the host, fill the nulls with missing=."
        )
    if label or missing:
        missing.pop(label or "", None)  # a row must have a class
        data.source = make(label=label or None)
    texts = {name: "" for name in usual_fields(data.source.fields) if missing.get(str(name)) == ""}
    options = given(fields=fields, label=label or None, missing=texts or None)
    data.call = call_of(Table, repr(path), **options, **csv)
    data.label = "label" if label else None
    data.set_files(data.source.files, rows_by_file(data.source))
    _set_nulls_aside(data, columns)
    decode_any_field(data, but=missing)


def open_records(data: Dataset, path: str, **options: Any) -> None:
    """Opens TFRecord or ArrayRecord files, or one split of a TFDS folder."""
    files = [file.stored for file in list_files(path).files]
    if os.path.isdir(path) and any(file.path.endswith(TFDS_INFO) for file in files):
        with extra("records", "TFExamples"):
            from jaxbatch.formats.records.examples.indexing import is_among
            from jaxbatch.formats.records.examples.tfds import TfdsFolder

        folder = TfdsFolder(files)
        splits = sorted(folder.splits, key=lambda name: name != "train")
        optional = (name for name, own in folder.features.items() if own.is_optional)
        if missing := {name: 0 for name in optional if is_among(options.get("fields"), name)}:
            options["missing"] = missing
            data.notes.append("Some features are optional. Choose their values with missing=.")
        options = {"split": next(iter(splits), None)} | options
        if len(splits) > 1:
            data.notes.append(f"The splits are {arguments.listed(splits)}. Choose with --split.")
        data.source = TFExamples(path, **options)
        data.file_count = len(data.source.files)
    elif not data.open(functools.partial(TFExamples, **options), path, files_at(path, "records")):
        return
    if guessed := _for_a_classifier(data, options):
        with contextlib.suppress(ValueError):  # as for amounts, or a class that a split lacks
            data.source, options = TFExamples(path, **options | guessed), options | guessed
            chosen = ", ".join(f"{name}={value!r}" for name, value in guessed.items())
            data.notes.append(f"For a classifier, it is read with {chosen}. If not, pass --fields.")
    data.call = call_of(TFExamples, repr(path), **options)
    data.set_files(data.source.files, records_by_file(data.source))
    data.label = "label" if isinstance(first_row(data).get("label"), np.integer) else None
    decode_any_field(data)


def open_arrays(
    data: Dataset, path: str, fields: list[str] | None = None, label: str | None = None
) -> None:
    """Opens one `.npy`, `.npz` or HDF5 file, or a Zarr store."""
    data.file_count, is_store = 1, os.path.isdir(path)
    stored: Mapping[str, Any]
    if is_store:
        parts, _ = store_fields([path], chosen_names(fields), None, Cache(0, False), None)
        stored = {name: array for name, (array,) in parts.items()}
    else:
        stored = array_files.open_arrays(path, fields)
    if fields is None and (fields := _longest_set(stored)):
        others = arguments.listed(name for name in stored if name not in fields)
        data.notes.append(f"These arrays are left out: {others}. To choose, pass --fields.")
    stored = {name: stored[arguments.choice("field", name, stored)] for name in fields or stored}
    usable = [n for n, a in stored.items() if a.dtype.kind in "biu" and set(a.shape[1:]) <= {1}]
    if label is not None and label not in usable:
        raise ValueError(
            f"--label must name an array with a whole number for each row, but it is {label!r}. "
            f"Those are [{arguments.listed(usable)}]."
        )
    data.label = label or next(iter(_named_like_labels(usable)), None)
    # It has a cache, since an archive's checksums are verified only for arrays that are loaded.
    data.source = Arrays(path, fields=fields, cache_dir=False if is_store else None)
    data.call = call_of(Arrays, repr(path), **given(fields=fields))
    data.set_files([path], [len(data.source)])


def _for_a_classifier(data: Dataset, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that name the records' class, and leave out boxes beside a picture."""
    row = {} if "fields" in options else first_row(data)
    named = (name for name in row if name.rpartition("/")[2] in ("label", "class"))
    if not (labels := [name for name in named if isinstance(row[name], np.integer)]):
        return {}
    guessed = {} if "label" in row else {"label": labels[0]}
    if (pictures := encoded_fields(row, "images")) and plain_boxes([row]):
        is_stored = not guessed and "label" not in options
        return {"fields": pictures[:1] + ["label"] * is_stored} | guessed
    return guessed


def _named_like_labels(names: Iterable[str]) -> list[str]:
    """Returns names such as `y`, `labels` or `train/target`."""
    return [name for name in names if _LABEL_WORDS.intersection(re.split("[/_]", name.lower()))]


def _guess_label(
    data: Dataset, columns: Mapping[str, ColumnSummary], make: Callable[..., Table]
) -> str | None:
    """Returns the first column that is named like labels and has few words or whole numbers."""
    # Another column's numbers would take the name `label`, so one of that name is the only choice.
    for name in ["label"] if "label" in columns else _named_like_labels(columns):
        if len(columns[name].nulls) or not re.fullmatch(r"text|bool|u?int\d+", columns[name].type):
            continue
        values = set(data.source.runs(name)[0].tolist())
        are_few = len(values) <= min(len(data.source) / 2, _MOST_GUESSED_CLASSES)
        if "" in values or not (are_few or name == "label"):
            continue
        try:
            make(fields=[name], label=name, missing=None)
        except DataError:
            pass  # They are classes, and the fault comes again when the whole table is opened.
        except ValueError:  # `Table` takes them for amounts
            continue
        data.notes.append(f"The classes seem to be in {name!r}. If not, pass --no-labels.")
        return name
    data.notes.append("To number a column's values as classes, pass --label.")
    return None


def _filling(column_type: str) -> Any:
    """Returns a value for `missing` that a column of this type can hold."""
    fillings = {"lists": [], "text": "", "bytes": b"", "datetime": "NaT", "timedelta": "NaT"}
    return next((value for start, value in fillings.items() if column_type.startswith(start)), 0)


def _set_nulls_aside(data: Dataset, columns: Mapping[str, ColumnSummary]) -> None:
    """Marks the rows with a null among their numbers, and blames each file for its first."""
    data.bad_rows = np.zeros(len(data.source), bool)
    for column in columns.values():
        data.bad_rows[column.nulls] |= column.is_numeric
    for path, rows, _ in data.files:
        if (bad := data.bad_rows[rows.start : rows.stop]).any():
            with data.blaming(path):
                data.source.read([rows.start + bad.argmax()])


def _longest_set(stored: Mapping[str, Any]) -> list[str] | None:
    """Picks the longest arrays of a file that holds more, such as a test set or class names.

    An array of numbers that is alone in its length may have lost rows, so then nothing is picked.
    """
    numeric = (array for array in stored.values() if array.dtype.kind not in "OSTU")
    sets = collections.Counter(array.shape[0] for array in numeric if array.shape)
    if not sets or (len(sets) > 1 and min(sets.values()) == 1):
        return None
    chosen = [name for name, array in stored.items() if array.shape[:1] == (max(sets),)]
    return chosen if len(chosen) < len(stored) else None
