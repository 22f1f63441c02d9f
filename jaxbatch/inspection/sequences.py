"""Opens a folder with one sequence in each `.npy` file, and finds its time axis and labels."""

import math
import os
from pathlib import Path
from typing import Any

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays.array_files import open_arrays
from jaxbatch.inspection.dataset import Dataset, call_of, given
from jaxbatch.inspection.recognition import are_class_folders, features_in
from jaxbatch.sources.core.probing import first_results
from jaxbatch.sources.npy_folder import NpyFolder
from jaxbatch.storage.listing import list_files


def open_sequences(
    data: Dataset,
    path: str,
    axis: int | None = None,
    labels: str | None = None,
    mapping: str | None = None,
    label: str | None = None,
    **label_file_options: Any,
) -> None:
    """Opens the folder, or its `features/`. `labels` is `""` for `--no-labels`."""
    root = features_in(path)
    paths = _by_name(root, ".npy")
    data.file_count, data.stats_fields = len(paths), ["features"]
    if labels is None and (beside := _beside(root, "groundTruth")):  # it may be another set's
        labels = beside if any(Path(beside, f"{name}.txt").exists() for name in paths) else None
    if labels is None and label is None and are_class_folders(list(paths), share=1):
        label = "folder"
        data.notes.append("A file's class seems to be its folder. If not, pass --no-labels.")
    if labels and mapping is None:
        mapping = _beside(labels, "mapping.txt") or _beside(root, "mapping.txt")
    try:
        rank = max(first_results(_rank_of, paths.values())) if paths else 1
    except DataError:  # `NpyFolder` would name only the first of them
        for file in paths.values():
            with data.blaming(file):
                _rank_of(file)
        return
    labelling = given(labels=labels or None, mapping=mapping) | label_file_options
    if axis is None:
        axis = _time_axis(root, rank, labelling)
        data.notes.append(f"Time seems to be axis {axis} of a file. If not, pass --axis.")
    options = given(axis=arguments.integer("--axis", axis, -rank, rank - 1), label=label)
    try:
        data.source = NpyFolder(root, **options, **labelling, cache_bytes=0)
        options |= labelling
    except DataError as error:
        data.source = NpyFolder(root, **options, cache_bytes=0)  # raises if labels are not at fault
        is_mapping = mapping is not None and os.path.basename(mapping) in str(error)
        with data.blaming((mapping if is_mapping else labels) or root):
            raise
        data.notes.append("No label file could be checked.")
        labels = None
    data.call, names = call_of(NpyFolder, repr(root), **options), data.source.names
    # A broken link is a row too, though no file.
    data.file_count = len(paths.keys() | names)
    data.set_files(
        [paths.get(n) or os.path.join(root, f"{n}.npy") for n in names], [1] * len(names)
    )
    if label or labels:
        data.label, data.class_unit = ("label", "rows") if label else ("labels", "frames")
    if labels and (spare := sorted(_by_name(labels, ".txt").keys() - paths.keys())):
        data.notes.append(f"These label files have no features: {arguments.listed(spare)}.")


def _time_axis(root: str, rank: int, labelling: dict[str, Any]) -> int:
    """Returns the axis with which `NpyFolder` finds the fewest bad files.

    The shapes come first. If they leave a tie, the labels decide, and last their exact counts.
    """

    def bad_files(axis: int, options: dict[str, Any]) -> float:
        try:
            return len(NpyFolder(root, axis=axis, **options, cache_bytes=0).faults)
        except DataError:
            return math.inf

    axes = list(range(rank))
    for options in [{}, labelling, labelling | {"tolerance": 0}] if "labels" in labelling else [{}]:
        if len(axes) > 1:
            counts = {axis: bad_files(axis, options) for axis in axes}
            axes = [axis for axis in axes if counts[axis] == min(counts.values())]
    return axes[0]


def _rank_of(path: str) -> int:
    return max([1, *(len(array.shape) for array in open_arrays(path, None).values())])


def _by_name(folder: str, extension: str) -> dict[str, str]:
    """Returns the paths of such files, by their names without the extension."""
    files = (file for file in list_files(folder).files if file.name.lower().endswith(extension))
    return {file.name[: -len(extension)]: file.path for file in files}


def _beside(folder: str, name: str) -> str | None:
    path = os.path.normpath(os.path.join(folder, os.pardir, name))
    return path if os.path.exists(path) else None
