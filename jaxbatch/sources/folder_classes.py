"""Gives each sequence of an `NpyFolder` the class of the folder that it lies in."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.file_labels import Class, list_labelled
from jaxbatch.storage.listing import StorageOptions, StrPath


def classes_by_folder(
    root: StrPath,
    options: StorageOptions,
    label: str | None,
    classes: Sequence[Class] | None,
    names: Sequence[str],
    *,
    chosen: bool,
) -> tuple[tuple[str, ...], Int32[np.ndarray, " rows"], tuple[Class, ...]]:
    """Returns the names that have a class, the number of each one's, and the classes.

    The classes are numbered as `Files` numbers them, whichever of the files are in use. A file in
    no folder is left out, unless the user has `chosen` it.
    """
    if label is None:
        raise ValueError('classes has no use without label="folder". For frames, use mapping=.')
    if label != "folder":
        raise ValueError(
            f'label must be "folder" or None, but it is {label!r}. A folder of frame labels goes '
            "in labels=."
        )
    found = list_labelled(root, options, label, classes, "skip", pattern="*.npy", by_value=True)
    numbers = {f"{name}/": number for number, name in enumerate(found.classes)}
    folders = {name: name[: name.find("/") + 1] for name in names if chosen or "/" in name}
    for name, folder in folders.items():
        if folder not in numbers:
            raise DataError(
                f"{name!r} is in none of the class folders [{arguments.listed(found.classes)}]. "
                "Add its folder to classes, or leave it out with names=."
            )
    labels = np.array([numbers[folder] for folder in folders.values()], np.int32)
    return tuple(folders), labels, found.classes
