"""A folder with one sequence in each `.npy` file, and perhaps labels."""

import contextlib
import os
from pathlib import Path

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import frame_labels, label_mapping, npy_sequences
from jaxbatch.formats.named_files import NamedFiles
from jaxbatch.inspection.found import Found, end_to_end
from jaxbatch.inspection.kinds.folders import are_class_folders
from jaxbatch.progress import Progress
from jaxbatch.sources.npy_folder import NpyFolder
from jaxbatch.sources.ragged import without_time
from jaxbatch.voting import vote


def open_sequences(
    found: Found,
    path: str,
    axis: int | None = None,
    labels: str | None = None,
    mapping: str | None = None,
    tolerance: int | None = None,
    skip_lines: int | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> None:
    """`labels` is `""` for `--no-labels`."""
    root = features_in(path)
    files = NamedFiles(root, ".npy")
    names, shapes = files.choose(None), {}
    found.files, found.measured = len(names), ["features"]
    if labels is None and (beside := _beside(root, "groundTruth")):  # it may be another set's
        labels = beside if any(Path(beside, f"{name}.txt").exists() for name in names) else None
    if labels is None and label is None and are_class_folders(names):
        label = "folder"
        found.notes.append("A file's class seems to be its folder. If not, pass --no-labels.")
    labels = labels or None
    if labels is not None and mapping is None:
        mapping = _beside(labels, "mapping.txt") or _beside(root, "mapping.txt")
    for name in Progress(names, desc="Reading headers"):
        with found.blaming(files.path(name)):
            shapes[name] = npy_sequences.header_of(files.file(name)).shape
    if not shapes:
        return
    if labels is not None and not _can_be_checked(found, labels, mapping, encoding):
        labels = mapping = None
        found.notes.append("No label file could be checked.")
    rank = max(1, *map(len, shapes.values()))
    if axis is None:
        axis = _time_axis(shapes, rank, labels, encoding)
        found.notes.append(f"Time seems to be axis {axis} of a file. If not, pass --axis.")
    axis = arguments.integer("--axis", axis, -rank, rank - 1)
    found.make(
        NpyFolder,
        root,
        axis=axis,
        labels=labels,
        mapping=mapping,
        label=label,
        tolerance=tolerance,
        skip_lines=skip_lines,
        encoding=encoding,
    )
    used = found.source.description.names
    found.parts = end_to_end([files.path(name) for name in used], [1] * len(used))
    if label is not None or labels is not None:
        found.label, found.class_unit = ("label", "rows") if label else ("labels", "frames")
    if labels is not None and (
        spare := sorted({*NamedFiles(labels, ".txt").choose(None)} - {*names})
    ):
        found.notes.append(f"These label files have no features: {arguments.listed(spare)}.")


def features_in(path: str) -> str:
    """Steps from a data set's top folder to its sequences."""
    inner = os.path.join(path, "features")
    return inner if any(Path(inner).glob("*.npy")) else path


def _beside(folder: str, name: str) -> str | None:
    path = os.path.normpath(os.path.join(folder, os.pardir, name))
    return path if os.path.exists(path) else None


def _can_be_checked(found: Found, labels: str, mapping: str | None, encoding: str | None) -> bool:
    if mapping is not None:
        with found.blaming(mapping):
            label_mapping.read_mapping(mapping, encoding)
    with found.blaming(labels):
        NamedFiles(labels, ".txt")
    return not found.faults.keys() & {os.path.abspath(p) for p in (labels, mapping) if p}


def _time_axis(
    shapes: dict[str, tuple[int, ...]], rank: int, labels: str | None, encoding: str | None
) -> int:
    """Returns the axis that varies or, if most files have one shape, that fits their labels."""
    usual = vote(shapes.values())
    if usual.has_majority and (sizes := usual.winner) and labels is not None:
        files = NamedFiles(labels, ".txt")
        for name in (name for name, shape in shapes.items() if shape == sizes):
            with contextlib.suppress(DataError):
                frames = len(frame_labels.read_names(files.path(name), encoding))
                return min(range(len(sizes)), key=lambda axis: abs(sizes[axis] - frames))

    def agreeing(axis: int) -> int:
        return vote(without_time(shape, axis) for shape in shapes.values()).votes

    return max(range(rank), key=agreeing)
