"""Finds the files of examples at some paths, and opens them as columns."""

import collections
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import fill_value
from jaxbatch.columns.column import Column, ComputedColumn
from jaxbatch.errors import DataError
from jaxbatch.formats.records.examples import tfds
from jaxbatch.formats.records.examples.columns import column_of, found_features
from jaxbatch.formats.records.examples.features import Feature
from jaxbatch.formats.records.examples.indexing import ShardIndex, is_among
from jaxbatch.formats.records.examples.naming import SIDE_FILES, TFDS_INFO, is_record_file
from jaxbatch.formats.records.examples.record_files import open_records
from jaxbatch.formats.records.examples.shards import Shards
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions, is_pattern
from jaxbatch.storage.splits import check_one_split
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import shown
from jaxbatch.threads import MAX_THREADS, thread_map

_NUMBERED = re.compile(r"(.*-)(\d+)-of-(\d+)(\D*)")


class Opened(NamedTuple):
    """Examples, with the rows in each split and the class names if a TFDS folder states them."""

    shards: Shards
    columns: dict[str, Column]
    splits: dict[str, int]
    class_names: dict[str, tuple[str, ...]]
    named: list[str]  # the class labels whose names are not just their numbers


def open_examples(
    paths: Paths,
    split: str | None,
    fields: Sequence[str] | None,
    missing: Mapping[str, Any],
    cache: Cache,
    options: StorageOptions,
) -> Opened:
    """Takes the arguments of `TFExamples`."""
    folders: list[tfds.TfdsFolder] = []

    def select(path: str, files: list[StoredFile]) -> list[StoredFile]:
        infos = [file for file in files if re.search(rf"[/\\]{TFDS_INFO}$", file.path)]
        if not infos or is_pattern(path):
            if split is not None:
                raise ValueError(
                    f"split is for a folder that has TFDS's {TFDS_INFO}, and {shown(path)!r} is "
                    'none. Name the files of one split instead, as in "data/train*".'
                )
            return _record_files(path, files)
        folders.append(tfds.TfdsFolder(files))
        return infos

    files, given, _ = find_files(paths, options, by_number=True, select=select)
    if folders and len(given) > 1:
        raise ValueError("Give one TFDS folder at a time, and join the sources with jb.concat.")
    if folders:
        return _open_tfds(folders[0], split, fields, missing, cache)
    threads = MAX_THREADS if any(file.is_remote for file in files) else 1
    opened = thread_map(lambda file: open_records(file, cache), files, threads)
    if len(formats := {own.FORMAT: own.file.path for own in opened}) > 1:
        raise DataError(f"The files differ in format: {formats}. Name those of one.")
    shards = Shards(opened, cache, fields)
    indexes = shards.index_all()
    if not shards.rows.total:
        raise DataError(f"There are no records in {arguments.listed(f.path for f in files)}.")
    shards.features = found_features(shards, indexes, missing)
    if fields is not None and not all(_members(field, shards.features) for field in fields):
        _choose(fields, [*shards.features, *shards.first_names()])
        raise DataError(f"One of {arguments.listed(fields)} has no value in any record.")
    if not shards.features:
        raise DataError(next(iter(shards.faults.values()), f"{files[0].path!r} has no features."))
    return Opened(shards, _columns(shards, indexes), {}, {}, [])


def _record_files(path: str, files: list[StoredFile]) -> list[StoredFile]:
    """Returns a folder's files that are named as records, and all that a pattern may mean."""
    if is_pattern(path) or len(files) == 1:
        files = [file for file in files if not file.path.lower().endswith(SIDE_FILES)] or files
        check_one_split(files)
        return files
    if not (named := [file for file in files if is_record_file(file.path)]):
        raise DataError(
            f"{shown(path)!r} has no files named like a.tfrecord, a.array_record or "
            "a-00000-of-00008. Name its files by a pattern."
        )
    found = collections.defaultdict(set)
    for match in filter(None, (_NUMBERED.fullmatch(file.path) for file in named)):
        found[match[1], match[3], match[4]].add(int(match[2]))
    for (stem, total, ending), numbers in found.items():
        if len(numbers) < int(total):
            raise DataError(
                f"There are only {len(numbers):,} of the shards '{stem}*-of-{total}{ending}'. "
                "Restore the others or, to read just these, name them by that pattern."
            )
    return named


def _open_tfds(
    folder: tfds.TfdsFolder,
    split: str | None,
    fields: Sequence[str] | None,
    missing: Mapping[str, Any],
    cache: Cache,
) -> Opened:
    if split is None and len(folder.splits) == 1:
        (split,) = folder.splits
    if split is None or split not in folder.splits:
        raise ValueError(
            f"split must be one of {arguments.listed(folder.splits)}, but it is {split!r:.80}."
            + " For a part of one, use jb.split or jb.subset." * ("[" in str(split))
        )
    chosen = {name: folder.features[name].feature for name in _choose(fields, folder.features)}
    features = {name: own for name, own in chosen.items() if isinstance(own, Feature)}
    if reasons := [f"{name!r} {own}" for name, own in chosen.items() if isinstance(own, str)]:
        raise DataError(
            f"In {folder.path!r}, {' and '.join(reasons)}, which cannot be read. Choose the other "
            f"features with fields=[{arguments.listed(features, 100)}]."
        )
    numbers = {name: own for name, own in features.items() if not own.dtype.hasobject}
    for name, value in missing.items():
        own = numbers[arguments.choice("feature of numbers in missing", name, numbers)]
        filling = fill_value(f"missing[{name!r}]", value, own.dtype).item()
        features[name] = own._replace(filling=filling, is_optional=True)
    if optional := [n for n in numbers if folder.features[n].is_optional and n not in missing]:
        raise ValueError(
            f"In {folder.path!r}, a record may lack {arguments.listed(optional)}. Say what it then "
            f"gets, as in missing={dict.fromkeys(optional, 0)}, or leave them out of fields."
        )
    if not sum(counts := folder.splits[split]):
        raise DataError(f"The split {split!r} of {folder.path!r} has no records.")
    shards = Shards(folder.shards(split, cache), cache, stated=(features, counts))
    indexes = shards.index_all() if any(None in own.shape for own in numbers.values()) else []
    splits = {name: sum(own) for name, own in folder.splits.items()}
    classes = {name: names for name in features if (names := folder.class_names(name))}
    columns = _columns(shards, indexes)
    for name in features:
        if rate := folder.features[name].rate:
            rates = functools.partial(np.full_like, fill_value=rate, dtype=np.int32)
            columns[f"{name}/sampling_rate"] = ComputedColumn((sum(counts),), np.dtype("i4"), rates)
    return Opened(shards, columns, splits, classes, [*filter(folder.has_names, features)])


def _columns(shards: Shards, indexes: Sequence[ShardIndex]) -> dict[str, Column]:
    return {name: column_of(shards, own, indexes) for name, own in shards.features.items()}


def _members(field: str, known: Collection[str]) -> list[str]:
    return [name for name in known if is_among([field], name)]


def _choose(fields: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Returns the features that `fields` stands for."""
    for field in fields or ():
        if not _members(field, known):
            arguments.choice("feature", field, dict.fromkeys(known))
    return [name for name in known if is_among(fields, name)]
