"""Recognises folders and files such as `train/` and `test.csv` as the splits of one data set."""

import os
import re
from collections.abc import Sequence

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.folders import split_pattern, subfolders
from jaxbatch.storage.listing import Paths, StorageOptions, spelled_out
from jaxbatch.storage.stored_file import StoredFile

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


def split_words(name: str) -> str:
    """Returns the words of a path that name a split.

    >>> split_words("en/Test-00000-of-00002.parquet"), split_words("latest.csv")
    ('test', '')
    """
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = [word for word in words if are_splits(word, "train")]
    return " ".join(dict.fromkeys(word.rstrip("0123456789") for word in found))


def check_one_split(paths: Paths, files: Sequence[StoredFile]) -> None:
    """Raises if `paths` is one folder, and these files of it are for training and for testing.

    Tools write all splits to one folder, which is easy to name whole. A pattern or a list is
    taken to be meant.
    """
    if len(files) < 2 or not isinstance(paths, str | os.PathLike):
        return
    given = spelled_out(paths)
    if len(given) > 1 or split_pattern(given[0])[1]:
        return
    # `commonpath` would drop one of a URL's two slashes.
    folder = os.path.dirname(os.path.commonprefix([file.path for file in files]))  # noqa: RUF071
    if pair := _training_and_held_out([file.path[len(folder) + 1 :] for file in files]):
        raise DataError(
            f"{folder!r} holds both {pair[0]!r} and {pair[1]!r}, so a model would train on its "
            "held-out data. Name the files of one split, by a path, a pattern or a list."
        )


def splits_among(folders: Sequence[str]) -> list[str]:
    """Returns those that are named as splits, if most are. A lone `train/` may hold vehicles."""
    splits = [name for name in folders if _around(name)]
    return splits if len(splits) > max(len(folders) / 2, 1) else []


def check_not_splits(root: str, classes: Sequence[str]) -> None:
    """Raises if the class folders are splits for training and for testing."""
    if pair := _training_and_held_out(splits := splits_among(classes)):
        raise DataError(
            f"{root!r} holds the splits {arguments.listed(splits)}, which would be taken for its "
            f"classes. Name one, such as {root + '/' + pair[0]!r}. If they are classes, list them "
            "in classes."
        )


def _training_and_held_out(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns a name that says it is for training and one that says it is not, if both exist."""
    found: dict[bool, str] = {}
    # Names that differ only in their numbers are judged once, since there may be a great many.
    for name in {re.sub(r"\d+", "0", name): name for name in reversed(names)}.values():
        if words := set(split_words(name).split()) - {"fold", "split"}:
            found[any(word.startswith("train") for word in words)] = name
    return (found[True], found[False]) if len(found) == 2 else None


def _around(name: str) -> tuple[str, str] | None:
    """Returns what comes before and after the word for a split, if there is one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    found = _SPLIT.fullmatch(words)
    return None if found is None else (found["before"].strip("_"), found["after"].strip("_"))
