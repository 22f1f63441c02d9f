"""Recognises the kind of data at a path."""

import collections
import contextlib
import os
from pathlib import Path

from jaxbatch.errors import DataError
from jaxbatch.formats import images
from jaxbatch.inspection.kinds import flat_tokens, sequences, shards
from jaxbatch.inspection.kinds.media import RECORDINGS
from jaxbatch.sources.images import Images
from jaxbatch.storage.listing import File, list_files

_SUFFIXES = {
    "sequences": (".npy",),
    "tokens": (".h5", ".hdf5"),
    "flat": (".bin", ".idx"),
    "tars": (".tar", ".tar.gz", ".tgz"),
    "table": (
        *(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
        *(".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    ),
    "images": images.SUFFIXES,
    "audio": RECORDINGS.suffixes,
}
_MEDIA = {"images": Images.KIND, "audio": RECORDINGS}
_ANNOTATIONS = (".txt", ".xml", ".csv", ".tsv", ".md", ".yaml", ".lab", ".textgrid", ".phn", ".wrd")
_FIRST_FILES = 16  # those whose content is looked at


def guess_kind(path: str, has_dtype: bool) -> str:
    """Goes by the names of the files, and by the content of a few."""
    if os.path.isfile(path):
        return _of_file(path)
    if shards.is_prepared(path) or flat_tokens.is_prepared(path):
        return "tokens" if shards.is_prepared(path) else "flat"
    kind = "files"
    with contextlib.suppress(DataError):  # which comes again when the path is opened
        kind = _of_files(path, list_files(sequences.features_in(path)).files, has_dtype)
    return "tokens" if kind in ("files", "sequences") and not os.path.isdir(path) else kind


def _by_name(name: str) -> str:
    """Returns the kind that a name stands for, or else its extension."""
    kinds = (kind for kind, suffixes in _SUFFIXES.items() if name.lower().endswith(suffixes))
    return next(kinds, Path(name.lower()).suffix)


def _of_file(path: str) -> str:
    if (is_shard := shards.is_shard(path)) is not None:
        return "tokens" if is_shard else "arrays"
    kind = _by_name(path)
    with contextlib.suppress(DataError):
        if kind in _MEDIA and _begin_as(kind, list_files(path).files):
            return kind
    return kind if kind in ("flat", "tars", "table") else "arrays"


def _of_files(path: str, files: list[File], has_dtype: bool) -> str:
    groups = collections.defaultdict(list)
    for file in files:
        kind, name = _by_name(file.name), file.name.lower()
        if not name.endswith(".json"):
            groups[".h5" if kind == "tokens" and "/" in name else kind].append(file)
    most = max(map(len, groups.values()), default=0)
    commonest = [kind for kind in _SUFFIXES if most and len(groups[kind]) == most]
    if "sequences" in commonest:
        return "flat" if has_dtype else "sequences"
    if "tokens" in commonest:
        arrays = sorted(Path(path).glob("*.h5"))
        if arrays and all(shards.is_shard(str(file)) is False for file in arrays):
            raise ValueError(f"{path!r} holds array files. Name one, such as {str(arrays[0])!r}.")
        return "tokens"
    others = sum(not file.name.lower().endswith((".json", *_ANNOTATIONS)) for file in files)
    for kind in _MEDIA:  # each of which may have an annotation or two
        if len(groups[kind]) >= max(0.8 * others, most / 2) and _begin_as(kind, groups[kind]):
            return kind
    if "flat" in commonest and (has_dtype or flat_tokens.seem_tokens(groups["flat"])):
        return "flat"
    return next((kind for kind in commonest if kind in ("tars", "table")), "files")


def _begin_as(kind: str, files: list[File]) -> bool:
    return any(_MEDIA[kind].recognizes(file.stored.read(0, 64)) for file in files[:_FIRST_FILES])
