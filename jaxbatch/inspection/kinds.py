"""Recognises the kind of data at a path, and opens each kind without stopping at a bad file."""

import collections
import contextlib
import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import frame_labels, hdf5, npy, shard_format
from jaxbatch.formats.array_files import open_arrays
from jaxbatch.formats.named_files import NamedFiles
from jaxbatch.formats.shard_reader import ShardReader
from jaxbatch.formats.stored import StoredArray
from jaxbatch.inspection.found import FileRows, Found, end_to_end
from jaxbatch.progress import Progress
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.file_blocks import FileBlocks
from jaxbatch.sources.npy_folder import NpyFolder
from jaxbatch.sources.protocol import DEFAULT_CACHE_BYTES
from jaxbatch.sources.ragged import without_time
from jaxbatch.sources.token_shards import TokenShards, shard_paths
from jaxbatch.storage.listing import list_files

PREPARE = "To train on its tokens, run: jaxbatch prepare PATH OUT --tokenizer NAME."


def is_text(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".txt", ".jsonl", ".ndjson"))


def guess_kind(path: str) -> str:
    """Goes by a file's content, and by the names in a folder."""
    if os.path.isfile(path):
        return "tokens" if _is_shard(path) else "arrays"
    if not os.path.isdir(path) or _is_prepared(path):
        return "tokens"
    with contextlib.suppress(DataError):  # which comes again when the folder is opened
        names = [Path(file.name.lower()) for file in list_files(_features(path)).files]
        counts = collections.Counter(name.suffix for name in names if name.suffix != ".json")
        shards = sum(name.suffix in (".h5", ".hdf5") and not name.parent.name for name in names)
        most = max(counts.values(), default=1)
        arrays = sorted(Path(path).glob("*.h5")) if most == shards else []
        if arrays and all(_is_shard(str(file)) is False for file in arrays):
            raise ValueError(f"{path!r} holds array files. Name one, such as {str(arrays[0])!r}.")
        if most in (counts[".npy"], shards):
            return "sequences" if counts[".npy"] == most else "tokens"
    return "files"


def open_sequences(
    found: Found,
    path: str,
    axis: int | None = None,
    labels: str | None = None,
    mapping: str | None = None,
    tolerance: int | None = None,
) -> None:
    root = _features(path)
    files = NamedFiles(root, ".npy")
    names, shapes = files.choose(None), {}
    found.files = len(names)
    if labels is None and (beside := _beside(root, "groundTruth")):  # it may be another set's
        labels = beside if any(Path(beside, f"{name}.txt").exists() for name in names) else None
    labels = labels or None  # "" stands for --no-labels
    if labels is not None and mapping is None:
        mapping = _beside(labels, "mapping.txt") or _beside(root, "mapping.txt")
    for name in Progress(names, desc="Reading headers"):
        with found.blaming(files.path(name)):
            shapes[name] = npy.header_of(files.path(name)).shape
    if not shapes:
        return
    if labels is not None:
        if mapping is not None:
            with found.blaming(mapping):
                frame_labels.read_mapping(mapping)
        with found.blaming(labels):
            NamedFiles(labels, ".txt")
        if found.faults.keys() & {os.path.abspath(p) for p in (labels, mapping) if p}:
            labels = mapping = None
            found.notes.append("No label file could be checked.")
    rank = max(1, *map(len, shapes.values()))
    if axis is None:
        axis = _time_axis(shapes, rank, labels)
        found.notes.append(f"Time seems to be axis {axis} of a file. If not, pass --axis.")
    axis = arguments.integer("--axis", axis, -rank, rank - 1)
    found.make(NpyFolder, root, axis=axis, labels=labels, mapping=mapping, tolerance=tolerance)
    found.parts = end_to_end([files.path(name) for name in names], [1] * len(names))
    found.label = None if labels is None else "labels"
    if labels is not None and (
        spare := sorted({*NamedFiles(labels, ".txt").choose(None)} - {*names})
    ):
        found.notes.append(f"These label files have no features: {arguments.listed(spare)}.")
    if labels is None and len({name.rpartition("/")[0] for name in names}) > 1:
        found.notes.append("Subfolders give no labels. For that, load the files into jb.Sequences.")


def open_files(found: Found, path: str, label: str | None = None) -> None:
    if label is None:
        names = [Path(file.name) for file in list_files(path).files]
        folders = collections.Counter(name.parts[0] for name in names if name.parent.name)
        commonest = max(collections.Counter(n.suffix.lower() for n in names).values(), default=0)
        alike = len(folders) > 1 and min(commonest, folders.total()) >= 0.9 * len(names)
        label = "folder" if alike else "extension"
        found.notes.append(f"A file's class seems to be its {label}. If not, pass --label.")
    found.make(FileBlocks, path, label=label)
    if all(map(is_text, found.source.files)):
        found.notes.append(f"This seems to be a corpus. {PREPARE}")
    found.files, found.label = len(found.source.files), "label"
    found.parts = end_to_end(found.source.files, found.source.runs("file").counts)


def open_tokens(found: Found, path: str) -> None:
    if _is_prepared(path):
        files = [os.path.abspath(file) for file in sorted(Path(path).glob("*/epoch_*.h5"))]
        with found.blaming(os.path.join(path, "config.json")):
            files = list(dict.fromkeys(files + _planned(os.path.abspath(path))))
        path = os.path.join(glob.escape(path), "train", "epoch_0.*.h5")
        found.notes.append("All shards were checked. The figures are for train/epoch_0.")
        described = set(map(os.path.abspath, glob.glob(path)))
    else:
        files = list(shard_paths(path))
        described = set(files)
    found.files, found.call = len(files), f"jb.TokenShards({path!r})"
    counts = {}
    for file in Progress(files, desc="Opening"):
        with found.blaming(file):
            if not os.path.isfile(file):
                raise DataError(f"{file!r} is missing. Restore it, or write it again.")
            counts[file] = len(ShardReader(file))
    if not found.faults and not any(counts[file] for file in described):
        raise DataError(f"There are no instances in {path!r}. Write the shards again.")
    if any(counts.values()):
        found.source = TokenShards(list(counts), cache_bytes=0)
        parts = end_to_end(list(counts), list(counts.values()))
        found.parts = [part._replace(described=part.path in described) for part in parts]


def open_array_file(
    found: Found, path: str, fields: list[str] | None = None, label: str | None = None
) -> None:
    found.files = 1
    stored = open_arrays(path, fields)
    if fields is None and (fields := _one_set(stored)):
        others = arguments.listed(name for name in stored if name not in fields)
        found.notes.append(f"These arrays are left out: {others}. To choose, pass --fields.")
    stored = {name: stored[arguments.choice("field", name, stored)] for name in fields or stored}
    usable = [n for n, a in stored.items() if a.dtype.kind in "biu" and set(a.shape[1:]) <= {1}]
    if label is not None and label not in usable:
        raise ValueError(
            f"--label must name an array with a whole number for each row, but it is {label!r}. "
            f"Those are [{arguments.listed(usable)}]."
        )
    words = ("y", "label", "labels", "class", "target", "targets")
    named = (n for n in usable if set(n.lower().replace("/", "_").split("_")) & set(words))
    found.label = label or next(named, None)
    # An archive's checksums are verified only for the arrays that are loaded.
    found.make(Arrays, path, DEFAULT_CACHE_BYTES, fields=fields)
    found.parts = [FileRows(path, range(len(found.source)))]


def _is_shard(path: str) -> bool | None:
    """Returns `None` for a file that is not HDF5."""
    with contextlib.suppress(DataError), hdf5.opened(path) as file:
        return shard_format.SEQUENCE_OFFSETS in file or shard_format.MASKED_LM_OFFSETS in file
    return None


def _one_set(stored: Mapping[str, StoredArray]) -> list[str] | None:
    """Picks the longest arrays of a file that holds more, such as a test set or class names.

    An array that is alone in its length may have lost rows, so then nothing is picked.
    """
    sets = collections.defaultdict(list)
    for name, array in stored.items():
        if array.shape and array.dtype.kind not in "OSTU":
            sets[array.shape[0]].append(name)
    sound = len(sets) == 1 or min(map(len, sets.values()), default=0) > 1
    return sets[max(sets)] if sound and len(sets[max(sets)]) < len(stored) else None


def _features(path: str) -> str:
    """Steps from a data set's top folder to its sequences."""
    inner = os.path.join(path, "features")
    return inner if any(Path(inner).glob("*.npy")) else path


def _beside(folder: str, name: str) -> str | None:
    path = os.path.normpath(os.path.join(folder, os.pardir, name))
    return path if os.path.exists(path) else None


def _time_axis(shapes: dict[str, tuple[int, ...]], rank: int, labels: str | None) -> int:
    """Returns the axis that varies or, if most files have one shape, that fits their labels."""
    usual, count = collections.Counter(shapes.values()).most_common(1)[0]
    if 2 * count > len(shapes) and usual and labels is not None:
        files = NamedFiles(labels, ".txt")
        for name in (name for name, shape in shapes.items() if shape == usual):
            with contextlib.suppress(DataError):
                frames = len(frame_labels.read_names(files.path(name)))
                return min(range(len(usual)), key=lambda axis: abs(usual[axis] - frames))

    def agreeing(axis: int) -> int:
        return max(collections.Counter(without_time(s, axis) for s in shapes.values()).values())

    return max(range(rank), key=agreeing)


def _is_prepared(path: str) -> bool:
    return any(Path(path).glob("train/epoch_*.shard*.h5"))


def _planned(root: str) -> list[str]:
    """Returns the shards that `jaxbatch prepare` says that it wrote."""
    path = os.path.join(root, "config.json")
    try:
        config = json.loads(Path(path).read_bytes())
        epochs = arguments.integer("epochs", config["epochs"], 1, 10**6)
        ranks = arguments.integer("world_size", config["world_size"], 1, 10**6 // epochs)
    except (OSError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DataError(
            f"{path!r} is missing or damaged ({error!r}), so shards may be missing too. "
            "Run jaxbatch prepare to its end."
        ) from None
    splits = [("dev", 0), *(("train", epoch) for epoch in range(epochs))]
    names = (f"{s}/epoch_{e}.shard{rank}.h5" for s, e in splits for rank in range(ranks))
    return [str(Path(root, name)) for name in names]
