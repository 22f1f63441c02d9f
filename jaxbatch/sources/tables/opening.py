"""Finds a table's files, opens each by what it holds, and adds the columns of Hive's folders."""

import functools
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables import arrow_files, json_files
from jaxbatch.formats.tables.arrow_columns import is_wanted
from jaxbatch.formats.tables.csv_files import CsvPart
from jaxbatch.formats.tables.csv_header import CsvOptions
from jaxbatch.formats.tables.csv_values import are_codes
from jaxbatch.formats.tables.json_files import JsonPart
from jaxbatch.formats.tables.parquet import ParquetPart
from jaxbatch.formats.tables.parts import FramePart, Part, is_frame
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.finding import check_not_versioned, find_files
from jaxbatch.storage.listing import StorageOptions, is_pattern, relative_names
from jaxbatch.storage.splits import check_one_split, other_splits_of_file
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url, shown
from jaxbatch.threads import MAX_THREADS, thread_map

PARQUET, ARROW = (".parquet", ".parq", ".pq"), (".arrow", ".arrows", ".feather", ".ipc")
TEXT = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_STATE, _SPLITS = "state.json", "dataset_dict.json"  # both from `save_to_disk`
_NOTES = (_STATE, "dataset_info.json", "dataset_infos.json")
_JSON_LINES = tuple(suffix for suffix in json_files.SUFFIXES if suffix != ".json")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "HDF5, which jb.Arrays reads",
    b"\x93NUM": "a NumPy array, which jb.Arrays reads",
    b"FEA1": "Feather of version 1",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}


def open_parts(
    data: Any, fields: Sequence[str] | None, csv: CsvOptions, options: StorageOptions, cache: Cache
) -> tuple[list[Part], list[str]]:
    """Returns the parts that have rows, and the `mark` of their order for a fingerprint."""
    mark: list[str] = []
    if is_frame(data):
        parts: list[Part] = [FramePart(data, functools.partial(is_wanted, fields=fields))]
    else:
        suffixes = (*PARQUET, *ARROW, *TEXT, *json_files.SUFFIXES)
        files, given, mark = find_files(
            data, options, suffixes=suffixes, by_number=True, select=_data_files
        )
        most = MAX_THREADS if files[0].is_remote else 1
        parts = thread_map(lambda file: _open(file, fields, csv, cache), files, most)
        if jsons := [part for part in parts if isinstance(part, JsonPart)]:
            json_files.open_all(jsons, cache)
        csvs = [part for part in parts if isinstance(part, CsvPart)]
        codes = {name for part in csvs for name in part.codes}
        for one in csvs:
            one.keep_codes(codes)
        for part, values in zip(parts, _partitions(files, given, csv), strict=True):
            part.add_constants(values)
    order = getattr(parts[0], "order", None)
    if not any(part.groups.sum() for part in parts) or (order is not None and not order.size):
        raise DataError(f"There are no rows in {parts[0].name}. A table needs at least one.")
    return [part for part in parts if part.groups.sum()], mark


def splits_beside(parts: Sequence[Part]) -> list[str]:
    """Returns the paths of a local table's other splits, such as test.csv beside train.csv."""
    if (path := parts[0].path) is None or is_url(path):
        return []
    own = {part.path for part in parts}
    return [other for other in other_splits_of_file(path) if other not in own]


def _data_files(path: str, files: list[StoredFile]) -> list[StoredFile]:
    """Returns those of a path's files that hold the table's rows, and not notes or leftovers."""
    if len(files) == 1 and os.path.basename(files[0].path) not in (_SPLITS, *_NOTES):
        return files
    shared, names = relative_names(files)
    by_name = dict(zip(names, files, strict=True))
    if _SPLITS in by_name:
        splits = _listed_in(by_name[_SPLITS], lambda found: list(found["splits"]))
        raise DataError(
            f"{shown(path)!r} holds the splits {arguments.listed(splits)}. Name one, as in "
            f"{shared + '/' + splits[0]!r}."
        )
    if _STATE in by_name and "dataset_info.json" in by_name:
        # The folder may also hold what `map` and `shuffle` have cached.
        names = _listed_in(by_name[_STATE], lambda s: [f["filename"] for f in s["_data_files"]])
        if lost := [name for name in names if name not in by_name]:
            raise DataError(f"{shown(path)!r} lacks {arguments.listed(lost)}. Save it again.")
        return [by_name[name] for name in names]
    check_not_versioned(path, files)
    # Spark and its kin begin the names of what is not data with "_".
    tables = {n: f for n, f in by_name.items() if not re.search(r"(^|/)_", n)}
    # Beside Parquet or Arrow, JSON is about the data. Beside CSV, JSON lines may as well be it.
    others = {n: f for n, f in tables.items() if not n.lower().endswith(json_files.SUFFIXES)}
    if any(name.lower().endswith(TEXT) for name in others):
        others |= {n: f for n, f in tables.items() if n.lower().endswith(_JSON_LINES)}
    tables = others or {n: f for n, f in tables.items() if n.rpartition("/")[2] not in _NOTES}
    if not tables:
        raise DataError(f"{shown(path)!r} names no Parquet, Arrow, CSV, TSV or JSON file of rows.")
    if is_pattern(path):  # A table is as often named by "*.parquet" as by its folder.
        check_one_split(list(tables.values()))
    _check_one_format(shown(path), list(tables))
    return list(tables.values())


def _check_one_format(path: str, names: list[str]) -> None:
    formats = {
        kind: n
        for n in names
        for kind in (PARQUET, ARROW, TEXT, _JSON_LINES)
        if n.lower().endswith(kind)
    }
    if len(formats) > 1:
        raise DataError(
            f"{path!r} holds several formats, as in {arguments.listed(formats.values())}, which "
            'may be copies of one table. Choose with a pattern, such as "*.parquet", or list the '
            "files."
        )


def _listed_in(file: StoredFile, pick: Callable[[Any], list[str]]) -> list[str]:
    text = file.read()
    try:
        if names := pick(json.loads(text)):
            return names
    except (ValueError, LookupError, TypeError):
        pass
    raise DataError(f"{file.path!r} lists no data, or is damaged. Save the data set again.")


def open_file(file: StoredFile, fields: Sequence[str], csv: CsvOptions, cache: Cache) -> Part:
    """Opens one file by itself."""
    if isinstance(part := _open(file, fields, csv, cache), JsonPart):
        json_files.open_all([part], cache)
    return part


def _open(file: StoredFile, fields: Sequence[str] | None, csv: CsvOptions, cache: Cache) -> Part:
    name, wanted = file.path.lower(), functools.partial(is_wanted, fields=fields)
    if file.is_remote and name.endswith(PARQUET):  # saves a request
        return ParquetPart(file, cache)
    start = file.read(0, 32, cache)
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise DataError(f"{file.path!r} is {what}. Table reads Parquet, Arrow, CSV and JSON.")
    if name.endswith(json_files.SUFFIXES):
        return JsonPart(file, fields, csv.encoding, cache)
    if start.startswith((arrow_files.FILE_MAGIC, arrow_files.STREAM_MAGIC)) or name.endswith(ARROW):
        return arrow_files.open_arrow(file, wanted, cache)
    if name.endswith(PARQUET) or (start.startswith(b"PAR1") and not name.endswith(TEXT)):
        return ParquetPart(file, cache)
    try:
        return CsvPart(file, wanted, csv)
    except DataError as error:
        if name.endswith(".txt"):
            error.add_note("If it is plain text and no table, use jb.Files(path, label=None).")
        raise


def _partitions(
    files: Sequence[StoredFile], given: Sequence[str], options: CsvOptions
) -> list[dict[str, Any]]:
    """Returns the values that each file's folders, such as `year=2024`, stand for.

    A folder that the `given` paths spell out gives none.
    """
    absolute = (path if is_url(path) else os.path.abspath(path) for path in given)
    named = {name for path in absolute for name in _segments(path)}
    found: list[dict[str, Any]] = []
    for file in files:
        folders = [name for name in _segments(file.path)[:-1] if "=" in name and name not in named]
        pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in folders)
        found.append({key: None if value == _HIVE_NULL else value for key, value in pairs})
    for key in {key for own in found for key in own}.difference(options.texts):
        filled = [own for own in found if own.get(key) is not None]
        texts = [own[key] for own in filled]
        if all(re.fullmatch(r"-?\d{1,18}", text) for text in texts) and (
            key in options.numbers or not are_codes(pa.array(texts, pa.string()))
        ):
            for own in filled:
                own[key] = int(own[key])
    return found


def _segments(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")
