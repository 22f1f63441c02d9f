"""Splits any source into a training part and a validation part."""

import functools
import numbers
from typing import Any

import numpy as np
from jaxtyping import Bool, Int64, Integer

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SEED, Use, make_key, permute
from jaxbatch.sources.access import read_rows
from jaxbatch.sources.coercion import SourceLike, as_source
from jaxbatch.sources.fingerprints import digest, fingerprint_of
from jaxbatch.sources.lengths import Lengths, lengths_of, time_axes_of
from jaxbatch.sources.protocol import Fields, Rows, Source
from jaxbatch.sources.runs import Ranges, Runs, check_plannable, known_runs, runs_of


def split(
    source: SourceLike,
    validation: float = 0.1,
    *,
    seed: int = 0,
    stratify: str | None = None,
    by: str | None = None,
) -> tuple["Part", "Part"]:
    """Returns `(training, validation)`: two sources that hold each row once between them.

    The blocks of a file stay together, so no file is in both parts. Neither part is ever empty.

    Args:
        source: Any source, or a dict of arrays.
        validation: The share to hold out: of the files or groups if there are any, else of rows.
        seed: Chooses which are held out.
        stratify: A field, such as `"label"`, each of whose values is split in that share. A value
            is in both parts unless it has only one file, group or row, which goes to training.
        by: A field whose equal values stay together, such as a patient's number. The default is
            the source's `split_by`, which is `"file"` for `FileBlocks`.

    >>> train, validation = split({"label": [0, 0, 0, 0, 1, 1, 1, 1]}, 0.25, stratify="label")
    >>> len(train), validation.read(np.arange(2))["label"].tolist()
    (6, [0, 1])
    """
    source = as_source(source)
    if not isinstance(validation, numbers.Real) or not 0 < float(validation) < 1:
        raise ValueError(f"validation must be a share between 0 and 1, but it is {validation!r}.")
    seed = arguments.integer("seed", seed, 0, MAX_SEED)
    for name, key in (("stratify", stratify), ("by", by)):
        if not isinstance(key, str | None):
            raise TypeError(f'{name} must be a field\'s name, such as "label", but it is {key!r}.')

    by = by or getattr(source, "split_by", None)
    if by is None:
        check_plannable(len(source))
        unit, groups = "row", Runs(np.arange(len(source)), np.ones(len(source), np.int64))
    else:
        unit, groups = by, runs_of(source, by)
        groups = Runs(np.unique(groups.values, return_inverse=True)[1], groups.counts)
    strata = np.zeros(groups.values.max() + 1, np.int64)
    if stratify is not None:
        strata = _strata(groups, unit, runs_of(source, stratify), stratify)
    held = _hold_out(strata, float(validation), seed)[groups.values]
    if not held.any():
        where = "the source" if stratify is None else f"each value of {stratify!r}"
        raise ValueError(f"Nothing can be held out, since {where} has only one {unit}. Add more.")
    return Part(source, _ranges(groups, ~held), by), Part(source, _ranges(groups, held), by)


class Part:
    """Some of a source's rows, in their order and numbered from 0. `split` makes these.

    Attributes:
        source: The whole source.
    """

    thread_safe = True

    def __init__(self, source: Source, ranges: Ranges, split_by: str | None) -> None:
        self.source, self._ranges, self.split_by = source, ranges, split_by
        self.time_axes = time_axes_of(source)
        self.width, self.fill = getattr(source, "width", None), getattr(source, "fill", None)

    def __len__(self) -> int:
        return len(self._ranges)

    @property
    def classes(self) -> Any:
        """The whole source's `classes`, or `None`."""
        return getattr(self.source, "classes", None)

    @functools.cached_property
    def lengths(self) -> Lengths | None:
        """Each row's length, if the whole source has them."""
        whole = lengths_of(self.source) if self.time_axes else None
        return None if whole is None else whole[self._ranges.rows(np.arange(len(self)))]

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        """Each row's name, if the whole source has them."""
        whole = getattr(self.source, "names", None)
        rows = () if whole is None else self._ranges.rows(np.arange(len(self))).tolist()
        return None if whole is None else tuple(whole[row] for row in rows)

    @property
    def faults(self) -> dict[int, str]:
        """The whole source's `faults` that lie in this part."""
        starts, offsets, faults = self._ranges.starts, self._ranges.offsets, {}
        for row, reason in getattr(self.source, "faults", {}).items():
            run = np.searchsorted(starts, row, "right") - 1
            if run >= 0 and (place := offsets[run] + row - starts[run]) < offsets[run + 1]:
                faults[int(place)] = reason
        return faults

    def source_rows(self, rows: Integer[Any, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        """Returns the whole source's numbers for this part's rows. Filler, -1, stays -1."""
        rows = np.asarray(rows).astype(np.int64, casting="same_kind")
        for bound in (rows.min(initial=0), rows.max(initial=0)):
            arguments.integer("row", bound, -1, len(self) - 1)
        return np.where(rows < 0, -1, self._ranges.rows(np.maximum(rows, 0)))

    def read(self, rows: Rows) -> Fields:
        """Returns the given rows."""
        return read_rows(self.source, self._ranges.rows(rows))

    def runs(self, key: str) -> Runs | None:
        """Returns the whole source's runs, cut down to this part."""
        whole = known_runs(self.source, key)
        if whole is None:
            return None
        starts, offsets = self._ranges.starts, self._ranges.offsets
        # A run starts wherever a range does, and wherever one of the whole starts inside a range.
        changes = whole.starts()
        around = np.maximum(np.searchsorted(starts, changes, "right") - 1, 0)
        inside = np.clip(offsets[around] + changes - starts[around], 0, offsets[around + 1])
        edges = np.sort(np.concatenate([offsets, inside]), kind="stable")  # both are sorted
        edges = edges[np.diff(edges, prepend=-1) > 0]
        return Runs(whole.at(self._ranges.rows(edges[:-1])), np.diff(edges))

    def fingerprint(self) -> str:
        """Depends on the whole source and on which rows are in the part."""
        return digest([fingerprint_of(self.source), self._ranges.starts, self._ranges.offsets])


def _strata(groups: Runs, unit: str, labels: Runs, key: str) -> Int64[np.ndarray, " groups"]:
    """Numbers each group's label."""
    edges = np.concatenate([groups.starts(), labels.starts()])
    group, label = groups.at(edges), labels.at(edges)
    strata = np.empty(group.max() + 1, np.int64)
    strata[group] = label
    mixed = np.flatnonzero(strata[group] != label)
    if mixed.size:
        raise ValueError(
            f"Row {edges[mixed[0]]} has {label[mixed[0]]} as its {key!r}, but another row of the "
            f"same {unit} has {strata[group[mixed[0]]]}. Split without stratify."
        )
    return np.unique(strata, return_inverse=True)[1]


def _hold_out(
    strata: Int64[np.ndarray, " groups"], share: float, seed: int
) -> Bool[np.ndarray, " groups"]:
    shuffled = permute(np.arange(len(strata)), len(strata), make_key(seed, Use.SPLIT))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata)
    quotas = np.minimum(np.maximum(np.floor(sizes * share + 0.5), 1), sizes - 1)
    stops = np.cumsum(sizes) - sizes + quotas
    held = np.empty(len(strata), bool)
    held[by_stratum] = np.arange(len(strata)) < np.repeat(stops, sizes)
    return held


def _ranges(groups: Runs, chosen: Bool[np.ndarray, " runs"]) -> Ranges:
    """Joins the chosen runs that touch."""
    edges = np.concatenate([[0], np.cumsum(groups.counts)])
    turns = edges[np.diff(chosen, prepend=False, append=False)]
    return Ranges(turns[::2], turns[1::2] - turns[::2])
