"""Splits any source into training and validation parts."""

import hashlib
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float64, Int64

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SEED, MAX_SIZE, Use, fold, make_key, permute
from jaxbatch.sources.core.base import BaseSource, original_of
from jaxbatch.sources.core.probing import groups_of, runs_of
from jaxbatch.sources.core.runs import Ranges, Runs, check_plannable
from jaxbatch.sources.custom import SourceLike, as_source
from jaxbatch.sources.derived.concatenation import OWN_GROUPS, Concatenation
from jaxbatch.sources.derived.mapping import Mapped
from jaxbatch.sources.derived.subsets import Subset
from jaxbatch.sources.media.encoded import DecodedSource

Flags = Bool[np.ndarray, " groups"]
Numbers = Int64[np.ndarray, " groups"]


def split(
    source: SourceLike,
    validation: float = 0.1,
    *,
    seed: int = 0,
    stratify: str | None = None,
    by: str | None = None,
    stable: bool = False,
) -> tuple[Subset, Subset]:
    """Returns `(training, validation)`: two sources that hold each row once between them.

    The blocks of a file stay together, and so do the windows of a series. The windows of a lone
    series are split by time, and those that would overlap the validation part are left out.
    The copies of a row that `subset` or `concat` repeats stay together too, and count as one.
    Neither part is ever empty.

    Args:
        source: Any source, or a dict of arrays.
        validation: The share to hold out: of the files or groups if there are any, else of rows.
        seed: Chooses which are held out.
        stratify: A field, such as `"label"`, each of whose values is split in that share. A value
            is in both parts unless it has only one file, group or row, which goes to training.
        by: A field whose equal values stay together, such as a patient's number or name. The
            default is the source's `split_by`, which is `"file"` for `FileBlocks`.
        stable: Whether to choose each side by a hash of the file's name, the group's value or the
            row's number, so that added data moves no old row across. The share is then met only
            on average.

    >>> train, validation = split({"label": [0, 0, 0, 0, 1, 1, 1, 1]}, 0.25, stratify="label")
    >>> len(train), validation.read([0, 1])["label"].tolist()
    (6, [0, 1])
    """
    if not isinstance(validation, numbers.Real) or not 0 < float(validation) < 1:
        raise ValueError(f"validation must be a share between 0 and 1, but it is {validation!r}.")
    if stable and stratify is not None:
        raise ValueError(
            "stable=True holds out each class in that share on average. Exact shares would move "
            "rows as data is added, so leave out stratify."
        )
    groups, share = _Units(source, seed, stratify, by), float(validation)
    if stable:
        held = groups.hashes() < share
        if held.all() or not held.any():
            raise ValueError(
                f"With stable=True, all {len(held):,} {groups.unit}s fell on one side. Add more, "
                "or use another share or seed."
            )
        return groups.parts(held)
    ranks, sizes = groups.ranks()
    held = ranks < np.minimum(np.maximum(np.floor(sizes * share + 0.5), 1), sizes - 1)
    if not held.any():
        where = "the source" if stratify is None else f"each value of {stratify!r}"
        raise ValueError(
            f"Nothing can be held out, since {where} has only one {groups.unit}. Add more."
        )
    return groups.parts(held)


def folds(
    source: SourceLike, k: int, *, by: str | None = None, stratify: str | None = None, seed: int = 0
) -> list[tuple[Subset, Subset]]:
    """Returns `k` pairs `(training, validation)`, with each row in one validation part.

    The other arguments are those of `split`. The parts differ by at most one file, group or row,
    in all and in each value of `stratify`.

    >>> [len(validation) for _, validation in folds({"x": np.arange(10)}, 3)]
    [4, 3, 3]
    """
    groups, k = _Units(source, seed, stratify, by), arguments.integer("k", k, 2)
    if k > (count := len(groups.strata)):
        raise ValueError(f"k is {k:,}, but the source has only {count:,} {groups.unit}s. Lower k.")
    places = np.argsort(groups.shuffled())
    fold_of = (count - 1 - places) * k // count if groups.by_time else places % k
    return [groups.parts(fold_of == number) for number in range(k)]


class _Units:
    """The sets of rows that stay together, numbered from 0.

    Attributes:
        unit: What a group is, for messages.
        strata: Each group's value of `stratify`, numbered from 0.
        by_time: Whether these are the windows of one series.
    """

    def __init__(self, source: SourceLike, seed: int, stratify: str | None, by: str | None) -> None:
        for name, key in (("stratify", stratify), ("by", by)):
            if not isinstance(key, str | None):
                raise TypeError(f'{name} must be a field\'s name, such as "label", not {key!r}.')
        self._source, self._seed = as_source(source), arguments.integer("seed", seed, 0, MAX_SEED)
        if (shares := self._source.description.shares) and not shares.in_rows:
            raise ValueError("A mixture cannot be split. Split each source, and mix the parts.")
        self._by = by or self._source.description.split_by
        self._extents = self._source.description.extents
        groups = groups_of(self._source, by)
        self._runs = join_repeats(self._source, groups)
        self.unit = self._by or ("row" if self._runs is groups else "distinct row")
        self.by_time = self._extents is not None and (not self._by or not self._runs.values.any())
        if self.by_time:
            check_plannable(size := len(self._source))
            self._runs, self.unit = Runs(np.arange(size), np.ones(size, np.int64)), "window"
        self.strata = np.zeros(self._runs.values.max() + 1, np.int64)
        if stratify is not None:
            self.strata = _strata(self._runs, self.unit, runs_of(self._source, stratify), stratify)

    def shuffled(self) -> Numbers:
        """Returns the groups by stratum, and within it at random, or else the latest first."""
        groups = np.arange(len(self.strata))
        if self.by_time and self._extents:
            order = np.argsort(-self._extents(groups)[0], kind="stable")
        else:
            order = permute(groups, len(groups), make_key(self._seed, Use.SPLIT))
        return order[np.argsort(self.strata[order], kind="stable")]

    def ranks(self) -> tuple[Numbers, Numbers]:
        """Returns each group's place among those of its stratum, and how many those are."""
        sizes, ranks = np.bincount(self.strata), np.empty_like(self.strata)
        ranks[self.shuffled()] = np.arange(len(ranks)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return ranks, sizes[self.strata]

    def hashes(self) -> Float64[np.ndarray, " groups"]:
        """Returns a number from 0 up to 1 for each group, which depends on no other group."""
        if self.by_time:
            raise ValueError("A lone series is split by time, so leave out stable=True.")
        identities = _identities(self._source, self._by, self._runs)
        if identities.dtype != np.int64:
            identities = np.array([_hash(value) for value in identities.tolist()])
        key = fold(fold(make_key(self._seed, Use.SPLIT), identities >> 32), identities)
        return key[1] / 2**32

    def parts(self, held: Flags) -> tuple[Subset, Subset]:
        """Returns the rows of the other groups, and those of the `held` ones."""
        chosen = held[self._runs.values]
        training, validation = _ranges(self._runs, ~chosen), _ranges(self._runs, chosen)
        if self._extents is not None:
            training = _clear_of(training, validation, self._extents)
        return Subset(self._source, training, self._by), Subset(self._source, validation, self._by)


def _identities(source: BaseSource, by: str | None, groups: Runs) -> np.ndarray:
    """Returns what each group is known by: a file's or a row's name, its value, or its number."""
    firsts = groups.starts()[np.unique(groups.values, return_index=True)[1]]
    description = source.description
    if by is None:
        names = description.names
        return firsts if names is None else np.array(list(names), object)[firsts]
    if by == description.split_by == OWN_GROUPS:
        raise ValueError("These groups have no lasting names. Split each source, and then concat.")
    numbered = by == description.split_by and by in ("file", "series")
    return ((description.runs("name") if numbered else None) or runs_of(source, by)).at(firsts)


def _hash(value: Any) -> int:
    text = value if isinstance(value, bytes) else str(value).encode("utf-8", "surrogateescape")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little", signed=True)


def _strata(groups: Runs, unit: str, labels: Runs, key: str) -> Numbers:
    """Numbers each group's label."""
    labels, values = labels.numbered()
    edges = np.concatenate([groups.starts(), labels.starts()])
    group, label = groups.at(edges), labels.at(edges)
    strata = np.empty(group.max() + 1, np.int64)
    strata[group] = label
    mixed = np.flatnonzero(strata[group] != label)
    if mixed.size:
        raise ValueError(
            f"Row {edges[mixed[0]]} has {values[label[mixed[0]]]} as its {key!r}, but another row "
            f"of the same {unit} has {values[strata[group[mixed[0]]]]}. Split without stratify."
        )
    return strata


def _ranges(groups: Runs, chosen: Bool[np.ndarray, " runs"]) -> Ranges:
    """Joins the chosen runs that touch."""
    edges = np.concatenate([[0], np.cumsum(groups.counts)])
    turns = edges[np.diff(chosen, prepend=False, append=False)]
    return Ranges(turns[::2], turns[1::2] - turns[::2])


def _clear_of(training: Ranges, validation: Ranges, extents: Callable[..., Any]) -> Ranges:
    """Leaves out the training rows that overlap a validation row."""
    check_plannable(len(training) + len(validation))
    rows = training.rows(np.arange(len(training)))
    starts, stops = extents(rows)
    held_starts, held_stops = map(np.sort, extents(validation.rows(np.arange(len(validation)))))
    begun, ended = np.searchsorted(held_starts, stops), np.searchsorted(held_stops, starts, "right")
    if not (clear := begun == ended).any():
        raise ValueError(
            "Every training window would overlap a validation one. Use a longer series, shorter "
            "windows or a smaller share."
        )
    return Ranges.of(rows[clear])


def join_repeats(source: BaseSource, groups: Runs) -> Runs:
    """Joins the groups that hold copies of one row. With no copies, it returns `groups` itself."""
    origins = _origins(original_of(source), {})
    order = np.argsort(origins.starts)
    starts, counts = origins.starts[order], np.diff(origins.offsets.edges)[order]
    if (starts[1:] >= (starts + counts)[:-1]).all():
        return groups
    check_plannable(size := len(source))
    examples = np.unique(origins.rows(np.arange(size)), return_inverse=True)[1]
    numbers = groups.values.repeat(groups.counts)
    while True:  # a group takes the lowest number among its rows' copies, until all agree
        by_example, by_group = np.full(size, size), np.arange(size)
        np.minimum.at(by_example, examples, numbers)
        if ((lowest := by_example[examples]) == numbers).all():
            return Runs(numbers, np.ones(size, np.int64)).numbered()[0]
        np.minimum.at(by_group, numbers, lowest)
        while (by_group != (further := by_group[by_group])).any():  # or long chains would be slow
            by_group = further
        numbers = by_group[numbers]


def _origins(source: Any, firsts: dict[object, int]) -> Ranges:
    """Maps the rows to those of the underlying sources, each numbered on from its `firsts`."""
    if isinstance(source, Mapped | DecodedSource):
        return _origins(source.source, firsts)
    if isinstance(source, Subset):
        return source.cut(_origins(source.source, firsts))
    if isinstance(source, Concatenation):
        parts = [_origins(part, firsts) for part in source.sources]
        counts = np.concatenate([np.diff(part.offsets.edges) for part in parts])
        return Ranges(np.concatenate([part.starts for part in parts]), counts)
    wrapped = source._dict_values if isinstance(source, BaseSource) else ()
    first = firsts.setdefault(tuple(map(id, wrapped or [source])), len(firsts) * MAX_SIZE)
    return Ranges(np.array([first]), np.array([len(source)]))
