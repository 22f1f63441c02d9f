"""One `.npy`, `.npz` or HDF5 file."""

import collections
import re
from collections.abc import Iterable, Mapping

from jaxbatch import arguments
from jaxbatch.formats.array_files import open_arrays
from jaxbatch.formats.stored import StoredArray
from jaxbatch.inspection.found import FileRows, Found
from jaxbatch.sources.arrays import Arrays
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES

_LABEL_WORDS = {"y", "label", "labels", "class", "target", "targets"}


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
    found.label = label or next(iter(named_like_labels(usable)), None)
    # An archive's checksums are verified only for the arrays that are loaded.
    found.make(Arrays, path, cache_bytes=DEFAULT_CACHE_BYTES, fields=fields)
    found.parts = [FileRows(path, range(len(found.source)))]


def named_like_labels(names: Iterable[str]) -> list[str]:
    """Returns names such as `y`, `labels` or `train/target`."""
    return [name for name in names if _LABEL_WORDS.intersection(re.split("[/_]", name.lower()))]


def _one_set(stored: Mapping[str, StoredArray]) -> list[str] | None:
    """Picks the longest arrays of a file that holds more, such as a test set or class names.

    An array of numbers that is alone in its length may have lost rows, so then nothing is picked.
    """
    numeric = (array for array in stored.values() if array.dtype.kind not in "OSTU")
    sets = collections.Counter(array.shape[0] for array in numeric if array.shape)
    if not sets or (len(sets) > 1 and min(sets.values()) == 1):
        return None
    chosen = [name for name, array in stored.items() if array.shape[:1] == (max(sets),)]
    return chosen if len(chosen) < len(stored) else None
