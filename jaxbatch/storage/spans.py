"""Says which stretches of a file or a column go where in a buffer."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from jaxbatch.offsets import Numbers, expand, part_of, sorted_by_part

Span = tuple[int, int, int]  # an offset in a file, and a start and a stop in a buffer


class Spans(NamedTuple):
    """`counts` bytes or rows go from `starts` in the data to `places` in a buffer."""

    starts: Numbers
    places: Numbers
    counts: Numbers

    @classmethod
    def end_to_end(cls, starts: Numbers, counts: Numbers) -> Self:
        """Lays the stretches one after another."""
        return cls(starts, counts.cumsum() - counts, counts)

    def take(self, some: np.ndarray) -> "Spans":
        """Returns the spans that an index or a mask selects."""
        return Spans(self.starts[some], self.places[some], self.counts[some])

    def times(self, size: int) -> "Spans":
        """Turns spans of rows into spans of bytes, given the size of a row."""
        if size == 1:
            return self
        wide = np.int64(size)  # counts may be of a narrow type
        return Spans(self.starts * wide, self.places * wide, self.counts * wide)

    def merged(self) -> "Spans":
        """Drops empty spans, and joins neighbours that touch in both the data and the buffer.

        >>> Spans.end_to_end(np.array([8, 12, 0]), np.array([4, 4, 4])).merged().tolist()
        [(8, 0, 8), (0, 8, 12)]
        """
        has_empty = np.count_nonzero(self.counts) < len(self.counts)  # faster than `all`
        starts, places, counts = spans = self.take(self.counts > 0) if has_empty else self
        touching = starts[1:] - starts[:-1] == counts[:-1]
        if not np.count_nonzero(touching):
            return spans
        touching &= places[1:] - places[:-1] == counts[:-1]
        firsts = np.flatnonzero(np.append(True, ~touching))
        return Spans(starts[firsts], places[firsts], np.add.reduceat(counts, firsts))

    def cut(self, edges: Numbers) -> tuple[Numbers, "Spans"]:
        """Cuts the spans where parts begin. Returns each piece's part, and its span in that part.

        Args:
            edges: Each part's first position, and then the total. No span may be empty.

        >>> parts, pieces = Spans.end_to_end(np.array([7]), np.array([5])).cut(np.r_[0, 10, 20])
        >>> parts.tolist(), pieces.tolist()
        ([0, 1], [(7, 0, 3), (0, 3, 5)])
        """
        if len(edges) == 2:
            return np.zeros(len(self.starts), np.int64), self
        firsts, stops = part_of(edges, self.starts), self.starts + self.counts
        if (stops <= edges[firsts + 1]).all():
            return firsts, Spans(self.starts - edges[firsts], self.places, self.counts)
        pieces = part_of(edges, stops - 1) - firsts + 1
        parts = expand(firsts, pieces)
        starts = np.maximum(self.starts.repeat(pieces), edges[parts])
        counts = np.minimum(stops.repeat(pieces), edges[parts + 1]) - starts
        places = (self.places - self.starts).repeat(pieces) + starts
        return parts[counts > 0], Spans(starts - edges[parts], places, counts).take(counts > 0)

    def tolist(self) -> list[Span]:
        """Returns each span as its start, and its first and last place."""
        stops = self.places + self.counts
        return list(zip(self.starts.tolist(), self.places.tolist(), stops.tolist(), strict=True))

    def by_part(self, parts: Numbers) -> Iterator[tuple[int, Iterator[Span]]]:
        """Yields each of the parts that the spans lie in, with its own spans.

        They are not listed, since a tuple for each of many rows would be slow to make and collect.
        """
        if not len(parts):
            return
        spans, edges, firsts = self, [0, len(parts)], [int(parts[0])]
        if np.count_nonzero(parts - parts[0]):
            order, edges = sorted_by_part(parts)
            spans, firsts = self.take(order), parts[order[edges[:-1]]].tolist()
        starts, places = spans.starts.tolist(), spans.places.tolist()
        stops = (spans.places + spans.counts).tolist()
        for part, (a, b) in zip(firsts, itertools.pairwise(edges), strict=True):
            yield part, zip(starts[a:b], places[a:b], stops[a:b], strict=True)
