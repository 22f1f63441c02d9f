"""Joins several sources into one, in given proportions."""

import dataclasses
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.offsets import Offsets
from jaxbatch.permutation import MAX_SIZE, Use, make_key, permute
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.lengths import Lengths, Tiled, aligned_fields, map_lengths
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.core.shares import Shares, smallest_epoch
from jaxbatch.sources.custom import SourceLike, as_sources
from jaxbatch.sources.derived.concatenation import Concatenation
from jaxbatch.sources.derived.row_map import RowMap

_UNSPLITTABLE = "mixture"

MixtureWeights = Iterable[float] | Mapping[int, Iterable[float]]


def mix(
    sources: Iterable[SourceLike], weights: MixtureWeights | None = None, *, by: str = "rows"
) -> "Mixture":
    """Returns a source that has the rows of all `sources`, with a field `source` that says which.

    A loader draws each source from its own endless series of shuffles, so no row comes twice
    before all of its source's rows have come once.

    Args:
        sources: They must agree as for `concat`.
        weights: Each one's share. An epoch is the smallest with these shares that is large enough
            for every source, so the others repeat. Without weights, each row comes once. A dict
            such as `{0: [3, 1], 5000: [1, 1]}` gives the weights from each of these steps on.
        by: Whether the weights are shares of `"rows"` or of `"tokens"`.

    Notes:
        - With one shape, each batch has every source's share to within a few rows, and with `pack`
          likewise in packed rows. With buckets or a `Budget`, the order and the shares hold within
          stretches of some thousand rows, and under a `Budget` up to 1 step in 32 is half filler.
          With `pack` or a `Budget`, a weighted epoch meets `counts` only on average.
        - Tokens are counted after `too_long`. `drop_last` loses no row: the rest of an epoch begins
          the next. New weights begin a new epoch, and move no cursor.
        - With `order="sequential"` the sources take turns, or without weights follow one another.
          `Balanced` and `Weighted` draw on a mixture's rows as on any source's, with no cursors.
          Under a `BlockShuffle` each source has its share of the window.
        - As a source, it has `counts` rows from each of its sources, so `subset` and `predict` see
          the repeats, and `split` is refused. A batch's `index` has a row's first number. If the
          weights change, or the repeats would pass 2**31 rows, each row is there once and `subset`
          is refused.
        - To mix a mixture, leave out its field `source` with `map_rows`.

    >>> mixture = mix([{"x": [1, 2, 3, 4, 5, 6]}, {"x": [70]}], [3, 1])
    >>> sorted(jb.Loader(mixture, 8)[0]["x"].tolist())
    [1, 2, 3, 4, 5, 6, 70, 70]
    """
    parts = as_sources("mix", sources)
    by_tokens = arguments.choice("unit for by", by, ("rows", "tokens")) == "tokens"
    if weights is None and by_tokens:
        raise ValueError('by="tokens" says what weights are shares of, so give weights too.')
    return Mixture(parts, _by_step(weights, len(parts)), by_tokens)


class Mixture(RowMap):
    """The rows of one source after another's, each repeated to its count. `mix` makes these.

    So `subset`, `predict` and a `Balanced` order see the weights, though a loader repeats rows by
    itself. If the weights change with the step, or the repeats would make more rows than a source
    may have, each row is here once.

    Attributes:
        counts: How many rows each source has in the mixture.
    """

    def __init__(
        self, parts: list[BaseSource], weights: Mapping[int, tuple[float, ...]], by_tokens: bool
    ) -> None:
        self._all = Concatenation(parts)
        super().__init__(parts := self._all._parts, self._all._shared)
        if "source" in self._all.fields:
            raise ValueError("mix adds the field 'source', which these have. Mix all in one call.")
        self._sizes = sizes = tuple(map(len, parts))
        tokens = [_mean_length(own) for own in self._all.describe_parts()] if by_tokens else None
        counts = {
            step: smallest_epoch(sizes, _per_row(own, tokens)) for step, own in weights.items()
        }
        self.counts = counts[0] if len(counts) == 1 and sum(counts[0]) <= MAX_SIZE else sizes
        self._offsets = Offsets(self.counts)
        row_count(self)
        firsts = tuple(self._offsets.edges.tolist())
        self._shares = Shares(tuple(parts), firsts, weights, tokens, counts)

    def __len__(self) -> int:
        return self._offsets.total

    def fetch(self, request: Request) -> Fields:
        """Returns the given rows."""
        parts, own = self._locate(request.rows)
        return self._fetch_from(parts, own, request) | {"source": parts.astype(np.int32)}

    def describe(self) -> Description:
        """Repeats the sources' descriptions as their rows are repeated."""
        once, firsts = self._all.description, self._offsets.edges.tolist()
        edges = once.block_edges()
        return dataclasses.replace(
            once,
            kind="Mixture",
            size=len(self),
            runs=self._runs,
            fingerprint=self._fingerprint,
            lengths=map_lengths(self._repeated, once.lengths),
            names=self._names(),
            faults={
                first + row: reason
                for first, count, part in zip(firsts, self.counts, self._parts, strict=False)
                for row, reason in (part.description.faults.items() if count else ())
            },
            split_by=_UNSPLITTABLE,
            extents=None,
            block_rows=None if edges is None else self._blocks(edges),
            loads=self._loads(),
            shares=self._shares,
        )

    def _locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Returns each row's source, and its number there.

        A source's rows come round after round. A last round that is cut short is a fair sample.
        """
        parts, own = self._offsets.locate(rows)
        sizes = np.array(self._sizes)[parts]
        if (own >= sizes).any():
            in_last = own >= np.array(self.counts)[parts] // sizes * sizes
            own %= sizes
            own[in_last] = permute(own[in_last], sizes[in_last], make_key(0, Use.MIX))
        return parts, own

    def _unrepeated(self, rows: Rows) -> Rows:
        """Returns each row's number among the sources' rows, end to end."""
        parts, own = self._locate(rows)
        return Offsets(self._sizes).edges[parts] + own

    def _repeated(self, lengths: Lengths) -> Lengths:
        """Takes the lengths of the sources' rows, and returns those of the mixture's."""
        if self.counts == self._sizes:
            return lengths
        pieces: list[tuple[np.ndarray, int]] = []
        each = np.split(lengths, np.cumsum(self._sizes))
        for own, count, end in zip(each, self.counts, self._offsets.edges[1:], strict=False):
            rounds, rest = divmod(count, len(own))
            last = lengths[self._unrepeated(np.arange(end - rest, end))]
            pieces += [(own, min(rounds, 1)), (own, rounds - 1), (last, 1)]
        return Tiled.of(pieces).as_array()

    def _runs(self, key: str) -> Runs | None:
        if key == _UNSPLITTABLE:  # a row's repeats, or a file's blocks, could fall on both sides
            raise ValueError("A mixture cannot be split. Split each source, and mix the parts.")
        if key == "source":
            counts = np.array(self.counts)
            return Runs(np.flatnonzero(counts), counts[counts > 0])
        once = self._all.description.runs(key)
        if once is None or self.counts == self._sizes:
            return once
        values = once.at(self._unrepeated(np.arange(len(self))))
        return Runs(values, np.ones(len(values), np.int64))

    def _blocks(self, edges: Rows) -> Rows:
        """Keeps each source's blocks for its first round. The plan lays out the repeats."""
        firsts, blocks = Offsets(self._sizes).edges, []
        for first, size, count in zip(firsts, self._sizes, self.counts, strict=False):
            own = edges[(edges >= first) & (edges <= first + size)]
            blocks += [np.diff(own), [count - size]] if count else []
        counts = np.concatenate(blocks)
        return counts[counts > 0]

    def _fingerprint(self) -> str:
        described = [[fingerprint_of(part.description), len(part)] for part in self._parts]
        steps = self._shares.counts
        return digest([described, list(steps.items()) if len(steps) > 1 else self._shares.epoch])


def _by_step(weights: Any, count: int) -> dict[int, tuple[float, ...]]:
    """Returns the weights that hold from each step on, in order of step."""
    if weights is None:
        return {}
    steps = weights if isinstance(weights, Mapping) else {0: weights}
    for own in steps.values():
        if isinstance(own, Mapping | set | str) or not isinstance(own, Iterable):
            raise TypeError(
                "weights must be a list, in the order of the sources, or a dict of such lists by "
                f"step, not {weights!r}."
            )
    steps = {arguments.integer("A step in weights", s, 0): list(own) for s, own in steps.items()}
    if 0 not in steps:
        raise ValueError(f"weights has the steps {sorted(steps)}. Give the weights at step 0 too.")
    return {step: _checked(own, count) for step, own in sorted(steps.items())}


def _checked(weights: list[Any], count: int) -> tuple[float, ...]:
    given = np.array(weights, np.float64)
    usable = np.isfinite(given).all() and (given >= 0).all() and given.any()
    if given.shape != (count,) or not usable:
        raise ValueError(
            f"weights must have a finite number of 0 or more for each of the {count} sources, "
            f"and not all 0, but it is [{arguments.listed(weights)}]."
        )
    return tuple(given.tolist())


def _per_row(weights: tuple[float, ...], tokens: list[Fraction] | None) -> list[Fraction]:
    """Turns shares of tokens, if they are that, into shares of rows."""
    return [Fraction(weight) / (tokens[at] if tokens else 1) for at, weight in enumerate(weights)]


def _mean_length(source: Description) -> Fraction:
    """Returns the tokens in an average row. Rows of a fixed size all count alike."""
    if not source.time_axes:
        return Fraction(1)
    lengths = source.lengths or {}
    total = sum(int(lengths[name].sum(dtype=np.int64)) for name, *_ in aligned_fields(lengths))
    if not total:
        raise ValueError(
            f'by="tokens" needs the lengths of every source, and this {source.kind} has '
            f"{'no tokens' if lengths else 'only a width. Give it lengths'}."
        )
    return Fraction(total, source.size)
