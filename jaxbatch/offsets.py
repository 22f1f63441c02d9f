"""Finds the part that holds a row, when parts such as files or runs lie end to end."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int64, Integer

Numbers = Int64[np.ndarray, " n"]


class Offsets:
    """Numbers the rows of parts with these `counts` from 0, one part after another.

    Attributes:
        edges: Each part's first row, and then the total.

    >>> parts, within = Offsets([2, 0, 3]).locate(np.array([1, 2, 4]))
    >>> parts.tolist(), within.tolist()
    ([0, 2, 2], [1, 0, 2])
    """

    def __init__(self, counts: Sequence[int] | Integer[np.ndarray, " parts"]) -> None:
        self.edges: Numbers = np.zeros(len(counts) + 1, np.int64)
        self.edges[1:] = counts  # `cumsum` would make another copy, to widen them
        np.cumsum(self.edges, out=self.edges)

    @property
    def total(self) -> int:
        """The rows in all parts."""
        return int(self.edges[-1])

    @property
    def counts(self) -> Numbers:
        """The rows in each part."""
        return np.diff(self.edges)

    def split(self, most: int | Integer[np.ndarray, " parts"]) -> "Offsets":
        """Cuts each part into pieces of `most` rows, and a last one with the rest.

        >>> Offsets([5, 0, 2]).split(2).counts.tolist()
        [2, 2, 1, 2]
        """
        counts, sizes = np.broadcast_arrays(self.counts, most)
        pieces = -(-counts // sizes)
        counts, sizes = counts.repeat(pieces), sizes.repeat(pieces)
        return Offsets(np.minimum(counts - expand(np.zeros_like(pieces), pieces) * sizes, sizes))

    def locate(self, rows: Integer[np.ndarray, " n"]) -> tuple[Numbers, Numbers]:
        """Returns each row's part, and its number within that part."""
        parts = part_of(self.edges, rows)
        return parts, rows - self.edges[parts]

    def group(self, rows: Integer[np.ndarray, " n"]) -> Iterator[tuple[int, Numbers, Numbers]]:
        """Yields each part that holds some of `rows`, with their places and their numbers in it.

        >>> groups = Offsets([2, 3]).group(np.array([4, 0, 2]))
        >>> [(part, places.tolist(), own.tolist()) for part, places, own in groups]
        [(0, [1], [0]), (1, [0, 2], [2, 0])]
        """
        if not len(rows):
            return
        if len(self.edges) == 2:
            yield 0, np.arange(len(rows)), rows.astype(np.int64)
            return
        parts, within = self.locate(rows)
        for part, places in grouped(parts):
            yield part, places, within[places]


def grouped(parts: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Yields each of the numbers that `parts` has, rising, with its places there."""
    order, edges = sorted_by_part(parts)
    for start, stop in itertools.pairwise(edges):
        yield int(parts[order[start]]), order[start:stop]


def sorted_by_part(parts: Numbers) -> tuple[Numbers, list[int]]:
    """Returns the order that sorts `parts`, and where each part begins in it and the last ends."""
    narrow = parts.astype(np.min_scalar_type(-2 - int(parts.max())))  # which sorts by radix
    order = np.argsort(narrow, kind="stable")
    cuts = np.flatnonzero(np.diff(narrow[order])) + 1
    return order, [0, *cuts.tolist(), len(parts)]


def expand(starts: Numbers, counts: Numbers) -> Numbers:
    """Returns `counts` consecutive numbers from each of `starts`, end to end.

    >>> expand(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    shifts = (starts - (counts.cumsum() - counts)).repeat(counts)
    return shifts + np.arange(len(shifts))


def part_of(firsts: Integer[np.ndarray, " parts"], rows: Integer[np.ndarray, " n"]) -> Numbers:
    """Returns the last part that begins at or before each row, or -1. `firsts` must not fall."""
    return np.asarray(firsts).searchsorted(rows, "right") - 1
