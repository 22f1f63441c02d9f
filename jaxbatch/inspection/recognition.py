"""Recognises the kind of data at a path, or says that it is of no kind that jaxbatch reads."""

import collections
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.array_files import open_arrays
from jaxbatch.formats.arrays.zarr_arrays import is_zarr_store
from jaxbatch.formats.records.examples.naming import SIDE_FILES, is_record_file, may_hold_records
from jaxbatch.formats.tokens.shard_format import MASKED_LM_OFFSETS, SEQUENCE_OFFSETS
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.audio import Audio
from jaxbatch.sources.images import Images
from jaxbatch.sources.npy_folder import NpyFolder
from jaxbatch.sources.table import Table
from jaxbatch.sources.tars import Tars
from jaxbatch.sources.token_file import TokenFile
from jaxbatch.sources.token_shards import TokenShards
from jaxbatch.storage.file_table import File
from jaxbatch.storage.listing import list_files
from jaxbatch.storage.splits import split_words, splits_among

MEDIA = {"images": Images.KIND, "audio": Audio.KIND}
# By `--kind`. Where two kinds have a suffix, the first has the better claim to it.
SUFFIXES = {
    "sequences": NpyFolder.SUFFIXES,
    "tokens": TokenShards.SUFFIXES,
    "flat": TokenFile.SUFFIXES,
    "tars": Tars.SUFFIXES,
    "table": Table.SUFFIXES,
    **{name: kind.suffixes for name, kind in MEDIA.items()},
    "arrays": Arrays.SUFFIXES,
}
_JSON = re.compile(r"\.(jsonl?|ndjson)(\.gz|\.zst)?$", re.IGNORECASE)

# Files that hold many examples each, so that blocks of their bytes are not the data.
_RECORDS = re.compile(
    r"\.(zip|7z|rar|gz|bz2|xz|zst|json|jsonl|ndjson|pkl|pickle|pt|pth|safetensors|avro|orc|rec"
    r"|mdb|db|sqlite3?)$|[.-](tfrec|tfrecords?|array_?record|riegeli)\b|idx\d-ubyte"
    r"|(^|/)\d+(\.\d+)*$"  # the chunks of a Zarr store
)
_NO_TYPE = ("", ".bin", ".dat", ".data")
_DOCUMENTATION = re.compile(r"(^|/)(readme|licen[cs]e)[^/]*$|\.md$")
_ANNOTATIONS = (
    ".json",
    ".txt",
    ".xml",
    ".csv",
    ".tsv",
    ".yaml",
    ".lab",
    ".textgrid",
    ".phn",
    ".wrd",
)
# Folders that are parts of every example, as images/ and masks/ are, and so are not classes.
_TARGET_FOLDER = re.compile(r"(^|/)(annotations?|labels?|masks|segmentation\w*|ground_?truth|gt)/")
_INPUT_FOLDERS = {"image", "images", "img", "imgs", "jpegimages", "audio", "wavs"}
_FIRST_FILES = 16  # those whose content is looked at


def guess_kind(path: str, label: str | None, has_dtype: bool) -> str:
    """Returns a value of `--kind`, by the names of the files and the content of a few.

    Raises `ValueError` if it does not know the data. `label` is `""` for `--no-labels`.
    """
    if kind := prepared_kind(path):
        return kind
    if is_zarr_store(path):
        return "arrays"
    try:
        files = list_files(features_in(path)).files
    except DataError:
        files = []
    if not files:
        return "files"  # whose source says why there are none
    if label != "extension" and _are_examples(files):
        return "records"
    kind = _of_file(files[0]) if os.path.isfile(path) else _of_folder(path, files, label, has_dtype)
    if label == "extension" and kind in (None, "text", *MEDIA):
        return "files"  # the formats are the classes, so the bytes are the data
    if kind is None:
        raise _unknown(path, files)
    return kind


def prepared_kind(path: str) -> str | None:
    """Returns the kind of a folder that `jaxbatch prepare` wrote, and otherwise `None`."""
    patterns = {"tokens": "train/epoch_*.shard*.h5", "flat": "train/part_*.shard*.npy"}
    return next((kind for kind, own in patterns.items() if any(Path(path).glob(own))), None)


def features_in(path: str) -> str:
    """Steps from a data set's top folder to its sequences, if it has `features/*.npy`."""
    inner = os.path.join(path, "features")
    return inner if any(Path(inner).glob("*.npy")) else path


def files_at(path: str, kind: str) -> list[str]:
    """Returns the files that a path names, or a folder's files of a kind, broken links included."""
    listing = list_files(path)
    paths = [file.path for file in listing.files]
    paths += [link for link in listing.skipped if not os.path.exists(link)]
    if kind == "records":
        return [p for p in paths if not os.path.isdir(path) or is_record_file(p)]
    own = [p for p in paths if not os.path.isdir(path) or p.lower().endswith(SUFFIXES[kind])]
    return own or [p for p in paths if kind == "table" and is_json(p)]


def holds_splits(root: str, paths: Sequence[str]) -> bool:
    """Whether these files below `root` belong to different splits."""
    words = {split_words(os.path.relpath(path, root)) for path in paths}
    return len(words) > 1 or os.path.exists(os.path.join(root, "dataset_dict.json"))


def split_folders(names: Sequence[str]) -> list[str]:
    """Returns the subfolders such as `train/` and `test/`, given the files' names."""
    return splits_among(sorted(_top_folders(names)))


def are_class_folders(names: Sequence[str], share: float = 0.9) -> bool:
    """Whether that share of the files lies in two or more subfolders that may be classes."""
    tops = _top_folders(names)
    is_sorted = len(tops) > 1 and tops.total() >= share * len(names)
    return is_sorted and not split_folders(names) and not _has_part_folders(names)


def label_of_blocks(files: Sequence[File]) -> str:
    """Returns `"folder"` if the files are in subfolders and of one type, or else `"extension"`."""
    tops = _top_folders([file.name for file in files])
    most = max(collections.Counter(map(_extension, files)).values(), default=0)
    return (
        "folder" if len(tops) > 1 and min(most, tops.total()) >= 0.9 * len(files) else "extension"
    )


def is_json(name: str) -> bool:
    """Whether a file is named as JSON or JSON lines, compressed or not."""
    return _JSON.search(name) is not None


def _are_examples(files: Sequence[File]) -> bool:
    """Whether most of the bytes are in TFRecord or ArrayRecord files."""
    named = [file for file in files if is_record_file(file.name)]
    if 2 * sum(file.size for file in named) <= sum(f.size for f in files if not _is_side_file(f)):
        return False
    with contextlib.suppress(DataError):
        return any(may_hold_records(file.stored.read(0, 8)) for file in named[:_FIRST_FILES])
    return True  # so that the file which cannot be read is listed


def _is_side_file(file: File) -> bool:
    return file.name.lower().endswith(SIDE_FILES)


def _of_file(file: File) -> str | None:
    """Array files are known by their content, whatever their names."""
    kind = _by_name(file)
    if (is_shard := _is_shard(file)) is not None and kind != "flat":
        return "tokens" if is_shard else "arrays"
    if file.name.endswith(".idx") and Path(file.path).with_suffix(".bin").exists():
        return "flat"
    if kind in ("sequences", "tokens"):
        return "arrays"
    return "text" if kind == ".txt" else kind if kind in SUFFIXES else None


def _of_folder(path: str, files: list[File], label: str | None, has_dtype: bool) -> str | None:
    """Goes by the commonest files. Documentation and JSON beside the data have no say."""
    files = [file for file in files if not _DOCUMENTATION.search(file.name.lower())] or files
    groups = collections.defaultdict(list)
    for file in [file for file in files if _extension(file) != ".json"] or files:
        groups[_by_name(file)].append(file)

    def rank(kind: str) -> tuple[int, bool, int]:
        own = groups[kind]
        return len(own), kind in SUFFIXES or _holds_records(own[0]), sum(f.size for f in own)

    commonest = max(groups, key=rank)
    for kind in MEDIA:
        if _is_mostly(kind, files):
            if label is None and _are_annotated(groups[kind], files):
                raise _unknown(path, files, kind)
            if 2 * len(groups[kind]) >= len(groups[commonest]):
                return kind
    own = groups[commonest]
    if commonest == "sequences":
        return "flat" if has_dtype else "sequences"
    if commonest in ("tokens", "arrays"):
        # `TokenShards` does not look in a folder's subfolders.
        near = [file for file in own if "/" not in file.name or not os.path.isdir(path)]
        if commonest == "tokens" and any(_is_shard(f) is not False for f in near[:_FIRST_FILES]):
            return "tokens"
        example = os.path.join(path, own[0].name) if os.path.isdir(path) else own[0].path
        raise ValueError(f"{path!r} holds array files. Name one, such as {example!r}.")
    if commonest in ("tars", "table") or (commonest == "flat" and (has_dtype or _are_tokens(own))):
        return commonest
    if groups.keys() == {".txt"}:
        return "text"
    return "files" if label == "folder" or _are_for_blocks(files) else None


def _by_name(file: File) -> str:
    """Returns the kind that a file's name stands for, or else its extension."""
    kinds = (kind for kind, suffixes in SUFFIXES.items() if file.name.lower().endswith(suffixes))
    return next(kinds, "table" if is_json(file.name) else _extension(file))


def _is_shard(file: File) -> bool | None:
    """Whether an array file is a token shard. Returns `None` if it has no arrays to read."""
    with contextlib.suppress(DataError):
        if arrays := open_arrays(file.stored, None):
            return any(name in arrays for name in (SEQUENCE_OFFSETS, MASKED_LM_OFFSETS))
    return None


def _are_tokens(files: Sequence[File]) -> bool:
    """Whether `.bin` files have an index or a header, or are named as nanoGPT's are."""
    paths = [Path(file.path) for file in files]
    if any(p.name in ("train.bin", "val.bin") or p.with_suffix(".idx").exists() for p in paths):
        return True
    with contextlib.suppress(DataError):
        return bool(TokenFile(paths[0], 1, cache_bytes=0).files)
    return False


def _is_mostly(kind: str, files: Sequence[File]) -> bool:
    """Whether four in five files, annotations aside, are pictures or are recordings."""
    own = [file for file in files if _by_name(file) == kind]
    others = (file.name.lower() for file in files if _by_name(file) != kind)
    strays = sum(not (n.endswith(_ANNOTATIONS) or _TARGET_FOLDER.search(n)) for n in others)
    starts = (file.stored.read(0, 64) for file in own[:_FIRST_FILES])
    with contextlib.suppress(DataError):
        return len(own) >= 4 * strays and any(map(MEDIA[kind].recognizes, starts))
    return True  # so that the file which cannot be read is listed


def _are_annotated(media: Sequence[File], files: Sequence[File]) -> bool:
    """Whether the labels of these pictures or recordings lie in other files, as in Pascal VOC."""
    stems = {Path(file.name).stem for file in files if _by_name(file) not in MEDIA}
    most_have_one = 2 * sum(Path(file.name).stem in stems for file in media) > len(media)
    if most_have_one and not are_class_folders([file.name for file in media]):
        return True
    return _has_part_folders([file.name for file in files])


def _has_part_folders(names: Sequence[str]) -> bool:
    """Whether subfolders hold the parts of each example, as `images/` and `masks/` do."""
    tops = {name.lower() for name in _top_folders(names)}
    beside_inputs = len(tops) > 1 and not tops.isdisjoint(_INPUT_FOLDERS)
    return beside_inputs or any(_TARGET_FOLDER.search(name.lower()) for name in names)


def _are_for_blocks(files: Sequence[File]) -> bool:
    """Whether the files are of several classes, and are not mostly of records."""
    by_folder = label_of_blocks(files) == "folder"
    opaque = (
        f for f in files if _holds_records(f) or (not by_folder and _extension(f) in _NO_TYPE)
    )
    if 2 * sum(file.size for file in opaque) > sum(file.size for file in files):
        return False
    return by_folder or len({*map(_extension, files)}) > 1


def _holds_records(file: File) -> bool:
    return _RECORDS.search(file.name.lower()) is not None


def _unknown(path: str, files: Sequence[File], annotated: str | None = None) -> ValueError:
    """Says what is there, what jaxbatch reads, and what to try. `annotated` is a kind of media."""
    examples = {_extension(file): file.name for file in reversed(files)}
    counts = collections.Counter(map(_extension, files))
    seen = ", ".join(f"{n:,} like {examples[ending]!r}" for ending, n in counts.most_common(4))
    seen = f"Of its files, there are {seen}{', and others' * (len(counts) > 4)}. "
    if annotated:
        remedy = (
            "Labels seem to lie in other files, which no source pairs with these. To check the "
            f"{annotated} alone, name their folder or pass --no-labels. If the subfolders are "
            "classes, pass --label folder."
        )
    else:
        remedy = "Unpack an archive first. For another format, write a jb.Records."
    return ValueError(
        f"inspect does not know the data in {path!r}, and has not checked it. "
        f"{seen * (not os.path.isfile(path))}It knows pictures, recordings, Parquet, Arrow, CSV, "
        "TSV, JSON, .txt, WebDataset tars, TFRecord, ArrayRecord, .npy, .npz, HDF5, Zarr and token "
        f"files. {remedy} To choose a reader, pass --kind: --kind files reads any folder as blocks "
        "of bytes."
    )


def _extension(file: File) -> str:
    return os.path.splitext(file.name)[1].lower()


def _top_folders(names: Sequence[str]) -> collections.Counter[str]:
    return collections.Counter(name.partition("/")[0] for name in names if "/" in name)
