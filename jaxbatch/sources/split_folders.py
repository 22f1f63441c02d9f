"""Recognises folders such as `train/` and `test/` as parts of one data set, by their names."""

import os
import re

from jaxbatch.storage.folders import subfolders
from jaxbatch.storage.listing import StorageOptions

_SPLIT = re.compile(
    r"(?P<before>|.*[^a-z])"
    r"(?:train(?:ing|val)?|val(?:id|idate|idation)?|dev|test(?:ing)?|eval(?:uation)?|hold_?out"
    r"|(?:fold|split)_?\d+)"
    r"(?:_?(?:set|data|images|files))?(?P<after>|[^a-z].*)"
)


def other_splits(folder: str, options: StorageOptions) -> list[str]:
    """Returns the paths of the folders beside `folder` that are other splits of the same data."""
    parent, name = os.path.split(folder)
    if _around(name) is None:
        return []
    beside = subfolders(parent, options)
    return [beside[other] for other in sorted(beside) if other != name and are_splits(name, other)]


def are_splits(one: str, other: str) -> bool:
    """Says whether two names differ in a word for a split, and otherwise at most in an ending.

    >>> are_splits("seg_train", "seg_test"), are_splits("Train", "test-hard")
    (True, True)
    >>> are_splits("cifar10_train", "cifar100_test"), are_splits("train", "latest")
    (False, False)
    """
    ours, theirs = _around(one), _around(other)
    if ours is None or theirs is None:
        return False
    return ours[0] == theirs[0] and (ours[1] == theirs[1] or not ours[1] or not theirs[1])


def _around(name: str) -> tuple[str, str] | None:
    """Returns what comes before and after the word for a split, if there is one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    found = _SPLIT.fullmatch(words)
    return None if found is None else (found["before"].strip("_"), found["after"].strip("_"))
