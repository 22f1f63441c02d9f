"""Finds the rows that `subset` or `concat` has repeated, so that a split can keep them together."""

from typing import Any

import numpy as np

from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.base import BaseSource, original_of
from jaxbatch.sources.concatenation import Concatenation
from jaxbatch.sources.encoded import DecodedSource
from jaxbatch.sources.mapping import Mapped
from jaxbatch.sources.runs import Ranges, Runs, check_plannable
from jaxbatch.sources.subsets import Subset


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
