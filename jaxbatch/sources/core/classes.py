"""Numbers the values of a field as classes."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.core.runs import Runs
from jaxbatch.storage.finding import sort_classes

NO_CLASSES = (
    "label must name a column of classes, but {!r} holds {}. For regression, leave label out: the "
    "column is a field already."
)
_FEWEST_AMOUNTS = 5


class Labels(NamedTuple):
    """The classes, and each row's place among them."""

    classes: tuple[Any, ...]
    numbers: Int32[np.ndarray, " rows"]


def number_classes(
    name: str,
    runs: Runs,
    classes: Sequence[Any] | None,
    names: tuple[str, ...] | None,
    row_name: Callable[[int], str],
    may_lack: bool = False,
) -> Labels:
    """Numbers a field's values as in `classes`, or else in `names`, or else in sorted order.

    Args:
        runs: Every row's value: numbers, or `str` objects.
        names: What the files say that each number stands for, if they do.
        may_lack: Whether -1 marks a row without a label, as it does wherever there are `names`.
    """
    distinct, codes = distinct_of(runs.values)
    are_names = classes is not None and all(isinstance(one, str) for one in classes)
    if names is None and are_names and runs.values.dtype != object:
        spelled = {str(value) for value in distinct} <= set(classes or ())
        distinct, names = (
            ([*map(str, distinct)], None) if spelled else (distinct, tuple(classes or ()))
        )
    if names is not None and (classes is None or are_names):
        distinct = [names[value] if 0 <= value < len(names) else value for value in distinct]
    is_guess = not (classes or names)
    if is_guess and are_amounts(distinct, np.bincount(codes, runs.counts)):
        raise ValueError(
            NO_CLASSES.format(name, f"{len(distinct):,} different numbers, most of them only once")
            + " If they are classes, list them all in classes."
        )
    classes = tuple(classes or names or sort_classes(distinct, by_number=True))
    numbers = {one: number for number, one in enumerate(classes)}
    if names is not None or may_lack:
        numbers.setdefault(-1, -1)  # marks a row without a label, as in a test split

    def where(value: Any) -> str:
        return row_name(int(runs.starts()[np.argmax(codes == distinct.index(value))]))

    for value in distinct:
        if value not in numbers:
            raise DataError(
                f"Column {name!r} holds {value!r} in {where(value)}, but classes is "
                f"[{arguments.listed(classes)}]. Add it to classes, or correct the row."
            )
    if is_guess and (alike := two_spellings(distinct)):
        raise DataError(
            f"Column {name!r} holds both {alike[0]!r} and {alike[1]!r}, as in {where(alike[1])}. "
            "Spell the class one way or, if they are two, list all in classes."
        )
    lookup = np.array([numbers[value] for value in distinct], np.int32)
    return Labels(classes, np.repeat(lookup[codes], runs.counts))


def are_amounts(distinct: Sequence[Any], counts: Float[np.ndarray, " distinct"]) -> bool:
    """Whether most of a column's numbers come only once, and they reach far past their count."""
    if len(distinct) < _FEWEST_AMOUNTS or isinstance(distinct[0], str):
        return False
    return max(map(abs, distinct)) > 2 * len(distinct) and 2 * np.sum(counts == 1) > len(distinct)


def distinct_of(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Like `np.unique`, which is slow to sort Python objects."""
    if values.dtype != object:
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))


def two_spellings(values: list[Any]) -> tuple[str, str] | None:
    """Finds two spellings of one word. Single letters, as in handwriting, may differ in case."""
    seen: dict[str, str] = {}
    for value in values:
        if isinstance(value, str) and len(value) > 1:
            word = unicodedata.normalize("NFKC", value).casefold().strip().removesuffix(".")
            if seen.setdefault(word, value) != value:
                return seen[word], value
    return None
