"""What a mixture tells a loader of its sources and their weights."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

_EXACT_ROWS = 1000


class MixedSource(NamedTuple):
    """A source in a mixture, or in a mixture within that.

    Attributes:
        source: A `BaseSource`, which is not itself a mixture.
        first: The outermost mixture's number for its first row. With a weight of 0 it has none.
        outer: Which of that mixture's sources it is, or lies in.
    """

    source: Any
    first: int | None
    outer: int


class Shares(NamedTuple):
    """How a mixture draws on its sources.

    Attributes:
        sources: Each is a `BaseSource`.
        firsts: The mixture's row at which each source's rows begin, and then its size.
        weights: The weights from each step on, if any were given.
        tokens: If those are shares of tokens, the tokens in each source's average row.
        counts: For each of those steps, the rows in an epoch that cuts and drops none.
    """

    sources: tuple[Any, ...]
    firsts: tuple[int, ...]
    weights: Mapping[int, tuple[float, ...]]
    tokens: list[Fraction] | None
    counts: Mapping[int, tuple[int, ...]]

    @property
    def epoch(self) -> tuple[int, ...]:
        """The rows from each source in the first epoch."""
        return self.counts.get(0) or tuple(map(len, self.sources))

    @property
    def in_rows(self) -> bool:
        """Whether the mixture's rows, each taken once, have its weights."""
        own = len(self.counts) <= 1 and sum(self.epoch) == self.firsts[-1]
        return own and all(shares.in_rows for shares in self.inner() if shares)

    def settings(self) -> dict[str, Any]:
        """Returns the weights as a saved state holds them, with those of any mixture within."""
        found: dict[str, Any] = {}
        for number, shares in enumerate(own for own in self.mixtures() if own.weights):
            by_step = {
                str(step): [float(f"{weight / sum(own):.9g}") for weight in own]
                for step, own in shares.weights.items()
            }
            name = f"weights{' of tokens' * bool(shares.tokens)}{f' {number + 1}' * bool(number)}"
            found[name] = by_step if len(by_step) > 1 else by_step["0"]
        return found

    def inner(self) -> list["Shares | None"]:
        """Returns the shares of each source that is itself a mixture."""
        return [source.description.shares for source in self.sources]

    def mixtures(self) -> Iterator["Shares"]:
        """Yields these shares, and those of every mixture within."""
        yield self
        for shares in filter(None, self.inner()):
            yield from shares.mixtures()

    def parts(self) -> Iterator[MixedSource]:
        """Yields the sources, with a mixture's own in its place."""
        for place, (source, shares) in enumerate(zip(self.sources, self.inner(), strict=True)):
            start, stop = self.firsts[place : place + 2]
            for own, first, _ in shares.parts() if shares else [MixedSource(source, 0, 0)]:
                yield MixedSource(
                    own, None if first is None or start == stop else start + first, place
                )

    def draws(self, step: int, parts: Iterator[tuple[int, Fraction | None]]) -> list[int]:
        """Returns how many rows an epoch takes from each of `parts()`, by the weights at a step.

        Args:
            parts: For each, the rows that the loader keeps, and the tokens that it gives of an
                average one, if it knows better than `tokens`.
        """
        sizes: list[int] = []
        each: list[tuple[list[int], Fraction]] = []  # the draws and the amount in each one's epoch
        for place, shares in enumerate(self.inner()):
            own = [next(parts) for _ in (shares.parts() if shares else [None])]
            counts = shares.draws(step, iter(own)) if shares else [own[0][0]]
            means = [(mean or self.tokens[place]) if self.tokens else 1 for _, mean in own]
            each.append((counts, sum(map(operator.mul, counts, means))))
            sizes += [rows for rows, _ in own]
        if not self.weights:
            return [count for counts, _ in each for count in counts]
        weights = self.weights[max(first for first in self.weights if first <= step)]
        rates = [
            Fraction(weight) * count / (amount or 1)
            for weight, (counts, amount) in zip(weights, each, strict=True)
            for count in counts
        ]
        return list(smallest_epoch(sizes, rates))


def smallest_epoch(sizes: Sequence[int], rates: Sequence[Fraction]) -> tuple[int, ...]:
    """Returns the least counts in the ratio of `rates` that are each 0 or at least its size.

    >>> smallest_epoch([10, 3], [Fraction(3), Fraction(1)])
    (12, 4)
    """
    if not (most := max(rates)):
        return (0,) * len(sizes)
    # Reads 0.1 as a tenth, and 1 / 3 as a third.
    shares = [(rate / most).limit_denominator(10**6) or rate / most for rate in rates]
    scale: Fraction = max(size / share for size, share in zip(sizes, shares, strict=True) if share)
    unit = math.lcm(*(share.denominator for share in shares))
    if unit <= scale or unit <= _EXACT_ROWS:
        scale = Fraction(math.ceil(scale / unit) * unit)
    return tuple(round(share * scale) for share in shares)
