"""Tells what the subfolders of a data set stand for, from its files' names below the root."""

from collections.abc import Sequence

from jaxbatch.storage.splits import splits_among


def are_class_folders(names: Sequence[str], share: float = 1) -> bool:
    """Whether that share of the files lies in two or more subfolders, which are not splits."""
    tops = _top_folders(names)
    return len(set(tops)) > 1 and len(tops) >= share * len(names) and not split_folders(names)


def split_folders(names: Sequence[str]) -> list[str]:
    """Returns the subfolders such as `train/` and `test/`, which are no classes."""
    return splits_among(sorted(set(_top_folders(names))))


def _top_folders(names: Sequence[str]) -> list[str]:
    return [name.partition("/")[0] for name in names if "/" in name]
