"""Recognises splits, such as `train/` and `test.csv`, by name. No other file guesses at them.

A word such as `dev` or `test` proves nothing within a name, as in `dev-server.parquet`. So files
count as mixed splits only if one is named for training and another for held-out data, or if one
has such a word as its whole name and another has none, as with `test.csv` beside `data.csv`.
"""

import collections
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.storage.listing import StorageOptions, relative_names, subfolders
from jaxbatch.storage.stored_file import StoredFile

_TRAINING = r"train(?:ing|val)?"
_HELD_OUT = r"val(?:id|idate|idation)?|dev|test(?:ing)?|eval(?:uation)?|hold_?out"
_SPLIT = re.compile(
    r"(?P<before>|.*[^a-z])"
    rf"(?:{_TRAINING}|{_HELD_OUT}|(?:fold|split)_?\d+)(?:_?(?:set|data|images|files))?"
    r"(?P<after>|[^a-z].*)"
)
_WHOLE_NAME = re.compile(rf"(?i)(^|/)({_HELD_OUT})([_-]?(set|data))?([-_.\d]|of)*(/|\.[a-z0-9.]+$)")
_WORD = re.compile(r"[^\W\d_]+")


def split_words(name: str) -> str:
    """Returns the words of a path that name a split.

    >>> split_words("en/Test-00000-of-00002.parquet"), split_words("latest.csv")
    ('test', '')
    """
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = (word.rstrip("0123456789") for word in words if _SPLIT.fullmatch(word))
    return " ".join(dict.fromkeys(found))


def are_splits(one: str, other: str) -> bool:
    """Says whether two names differ in a word for a split, and otherwise at most in an ending.

    >>> are_splits("seg_train", "seg_test"), are_splits("Train", "test-hard")
    (True, True)
    >>> are_splits("cifar10_train", "cifar100_test"), are_splits("train", "latest")
    (False, False)
    """
    ours, theirs = _around_split_word(one), _around_split_word(other)
    if ours is None or theirs is None:
        return False
    return ours[0] == theirs[0] and (ours[1] == theirs[1] or not ours[1] or not theirs[1])


def splits_among(folders: Sequence[str]) -> list[str]:
    """Returns those that are named as splits, if most are. A lone `train/` may hold vehicles."""
    splits = [name for name in folders if _around_split_word(name)]
    return splits if len(splits) > max(len(folders) / 2, 1) else []


def other_splits(folder: str, options: StorageOptions) -> list[str]:
    """Returns the paths of the folders beside `folder` that are other splits of the same data."""
    parent, name = os.path.split(folder)
    if _around_split_word(name) is None:
        return []
    beside = subfolders(parent, options)
    return [beside[other] for other in sorted(beside) if other != name and are_splits(name, other)]


def other_splits_of_file(path: str) -> list[str]:
    """Returns a local file's other splits: folders beside its own, and files beside itself.

    Of a split that has several shards, only the first is given.
    """

    def stem(name: str) -> str:
        return re.sub(r"-\d+-of-\d+.*|[-_]\d+$", "", name.partition(".")[0])

    folder, name = os.path.split(path)
    extension = name.partition(".")[2]
    beside = [other for other in os.listdir(folder) if other.partition(".")[2] == extension]
    firsts = {stem(other): other for other in sorted(beside, reverse=True)}
    return other_splits(folder, None) + [
        os.path.join(folder, other)
        for other_stem, other in sorted(firsts.items())
        if other_stem != stem(name) and are_splits(stem(name), other_stem)
    ]


def check_one_split(
    files: Sequence[StoredFile], is_document: Callable[[str], bool] | None = None
) -> None:
    """Raises if one of the files is named for training, and another for held-out data.

    Args:
        is_document: Says of a name whether it may be a title. Two titles count only if they agree
            up to the word for the split, which `Bullet_train.txt` and `Turing_test.txt` do not.
    """
    groups = collections.defaultdict(list)
    for name, file in zip(relative_names(files)[1], files, strict=True):
        words = _WORD.findall(name) if is_document and is_document(name) else []
        groups[tuple(itertools.takewhile(lambda word: not split_words(word), words))].append(file)
    for group in groups.values():
        folder, names = relative_names(group)
        pair = _training_and_held_out(names) if len(group) > 1 else None
        if not (pair or is_document) and (pair := _unnamed_and_held_out(names)):
            raise DataError(
                f"{folder!r} holds {pair[1]!r} beside {pair[0]!r}, so a model could train on "
                "held-out data. Name the files of one split. To read them all, pass a list of the "
                "files."
            )
        if pair:
            raise DataError(
                f"{folder!r} holds both {pair[0]!r} and {pair[1]!r}, so a model would train on its "
                "held-out data. Name the files of one split, such as "
                f'"{_training_pattern(pair[0])}". To read them all, pass a list of the files.'
            )


def check_not_splits(root: str, classes: Sequence[str]) -> None:
    """Raises if the class folders are splits for training and for held-out data."""
    if pair := _training_and_held_out(splits := splits_among(classes)):
        raise DataError(
            f"{root!r} holds the splits {arguments.listed(splits)}, which would be taken for its "
            f"classes. Name one, such as {root + '/' + pair[0]!r}. If they are classes, list them "
            "in classes."
        )


def _training_and_held_out(names: Iterable[str]) -> tuple[str, str] | None:
    """Returns a name with a word for training, and one of another split with a held-out word."""
    examples: dict[str, str] = {}  # the first name that has these words for splits
    seen: set[str] = set()
    for name in names:
        # Names that differ only in their numbers are judged once, since there may be a great many.
        if (shape := re.sub(r"\d+", "0", name)) not in seen:
            seen.add(shape)
            examples.setdefault(split_words(name), name)
    training = [words for words in examples if re.search(rf"\b(?:{_TRAINING})", words)]
    held_out = [words for words in examples if re.search(rf"\b(?:{_HELD_OUT})", words)]
    pairs = itertools.product(training, held_out)
    return next(((examples[one], examples[other]) for one, other in pairs if one != other), None)


def _unnamed_and_held_out(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns a name with no word for a split, and one with a part such as `test.csv` or `dev/`."""
    held_out = next(filter(_WHOLE_NAME.search, names), None)
    others = (name for name in names if not split_words(name)) if held_out else iter(())
    return (other, held_out) if held_out and (other := next(others, None)) else None


def _training_pattern(name: str) -> str:
    """Returns the folder or the pattern that names a training file's split.

    >>> _training_pattern("en/Train/0.csv"), _training_pattern("en/c4-train.01.csv")
    ('en/Train', 'en/*train*.csv')
    """
    parts = name.split("/")
    depth = max(at for at, part in enumerate(parts) if "train" in split_words(part))
    if depth == len(parts) - 1:
        word = re.findall("train", parts[depth], re.IGNORECASE)[0]
        parts[depth] = f"*{word}*{os.path.splitext(name)[1]}"
    return "/".join(parts[: depth + 1])


def _around_split_word(name: str) -> tuple[str, str] | None:
    """Returns what comes before and after the word for a split, if there is one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    found = _SPLIT.fullmatch(words)
    return None if found is None else (found["before"].strip("_"), found["after"].strip("_"))
