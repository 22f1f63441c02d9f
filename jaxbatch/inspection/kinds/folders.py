"""Tells what the subfolders of a data set stand for, from its files' names below the root."""

import os
from collections.abc import Sequence

from jaxbatch import arguments
from jaxbatch.sources.split_folders import are_splits


def are_class_folders(names: Sequence[str], share: float = 1) -> bool:
    """Whether that share of the files lies in two or more subfolders, which are not splits."""
    tops = _top_folders(names)
    return len(set(tops)) > 1 and len(tops) >= share * len(names) and not _splits(names)


def check_one_split(path: str, names: Sequence[str]) -> None:
    """Raises if the files lie in folders such as `train/` and `test/`, which are no classes."""
    if splits := _splits(names):
        example = os.path.join(path, next((s for s in splits if "train" in s.lower()), splits[0]))
        raise ValueError(
            f"{path!r} holds the splits {arguments.listed(splits)}. Name one, such as {example!r}."
        )


def _top_folders(names: Sequence[str]) -> list[str]:
    return [name.partition("/")[0] for name in names if "/" in name]


def _splits(names: Sequence[str]) -> list[str]:
    """Returns those of the subfolders, unless most are not, as when one class is `train`."""
    tops = sorted(set(_top_folders(names)))
    splits = [top for top in tops if are_splits(top, top)]
    return splits if len(splits) > max(len(tops) / 2, 1) else []
