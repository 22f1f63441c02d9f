"""Orders say which row stands at each position of an epoch. None depends on the batch size."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float64, Int64

from jaxbatch import arguments
from jaxbatch.permutation import Use, fold, make_key, permute
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Rows, Source
from jaxbatch.sources.runs import Ranges
from jaxbatch.sources.scanning import runs_of


@dataclasses.dataclass(frozen=True)
class Balanced:
    """An order that draws each value of `key` equally often, repeating rows as needed.

    An epoch has as many draws as the source has rows. Each value gets its share of them to
    within one draw, and spreads that share over its rows as evenly as it can.

    Args:
        key: A field with one whole number a row, or `"file"` for a source that knows its files.
        weights: Relative shares: a list with one for each value from 0 up, or a dict by class
            name or by value, in which those left out have weight 1.

    >>> data = {"label": [0, 0, 0, 0, 0, 1]}
    >>> sorted(jb.Loader(data, 6, order=Balanced("label"))[0]["label"].tolist())
    [0, 0, 0, 1, 1, 1]
    """

    key: str = "label"
    weights: Mapping[Any, float] | Sequence[float] | None = None


class Order(Protocol):
    """An order, bound to a source and a seed."""

    name: str  # as a saved state holds it
    repeats: bool  # whether a row can come twice in an epoch

    def rows(self, epoch: int, positions: Rows) -> Rows:
        """Returns the row at each position."""


def make_order(order: str | Balanced, source: Source, seed: int) -> Order:
    """Binds the loader's `order` argument."""
    if isinstance(order, Balanced):
        return Draws(order, source, seed)
    if not isinstance(order, str) or order not in ("shuffle", "sequential"):
        raise ValueError(f"Unknown order {order!r}. Use 'shuffle', 'sequential' or a jb.Balanced.")
    return Shuffle(len(source), seed) if order == "shuffle" else InTurn()


class InTurn:
    """The source's own order."""

    name, repeats = "sequential", False

    def rows(self, epoch: int, positions: Rows) -> Rows:
        """Returns the row at each position."""
        return positions


class Shuffle:
    """Another permutation each epoch."""

    name, repeats = "shuffle", False

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed

    def rows(self, epoch: int, positions: Rows) -> Rows:
        """Returns the row at each position."""
        return permute(positions, self._size, make_key(self._seed, Use.ORDER, epoch))


class Draws:
    """Deals an epoch's shuffled slots out to the groups, and a group's slots out to its rows."""

    repeats = True

    def __init__(self, order: Balanced, source: Source, seed: int) -> None:
        if not isinstance(order.key, str):
            raise TypeError(f'Balanced takes a field\'s name, such as "label", not {order.key!r}.')
        runs = runs_of(source, order.key)
        by_value = np.argsort(runs.values, kind="stable")
        values, first_runs = np.unique(runs.values[by_value], return_index=True)
        self.members = Ranges(runs.starts()[by_value], runs.counts[by_value])
        self.firsts = self.members.offsets.edges[first_runs]
        self.sizes = np.diff(self.firsts, append=len(source))
        classes = source.description.classes if order.key == "label" else None
        totals = np.cumsum(_weights(order, values, [] if classes is None else list(classes)))
        # Where each group's slots begin, with 32 bits after the point.
        shares = np.concatenate([[0], totals[:-1] / totals[-1]])
        self.bounds = (shares * float(len(source) << 32)).astype(np.int64)
        self._slots, self._seed = Shuffle(len(source), seed), seed
        self.name = f"balanced by {order.key} ({digest([self.bounds])[:16]})"

    def rows(self, epoch: int, positions: Rows) -> Rows:
        slots = self._slots.rows(epoch, positions)
        # One random fraction an epoch decides who gets the slots that straddle two groups, so
        # that shares are exact in the long run even when they are below one draw an epoch.
        fraction = int(make_key(self._seed, Use.QUOTAS, epoch)[0][0])
        points = (slots << 32) + fraction
        groups = np.searchsorted(self.bounds, points, "right") - 1
        draws = (points - self.bounds[groups]) >> 32
        sizes = self.sizes[groups]
        keys = fold(make_key(self._seed, Use.MEMBERS, epoch), groups)
        return self.members.rows(self.firsts[groups] + permute(draws % sizes, sizes, keys))


def _weights(
    order: Balanced, values: Int64[np.ndarray, " groups"], classes: list[Any]
) -> Float64[np.ndarray, " groups"]:
    """Returns the weight of each value that the source has."""
    if order.weights is None:
        return np.ones(len(values))
    if isinstance(order.weights, Mapping):
        known = {name: number for number, name in enumerate(classes)}
        if all(isinstance(name, str) for name in classes):  # else a number could mean either
            known |= {value: value for value in range(len(classes)) or values.tolist()}
        for name in order.weights:
            if name not in known:
                raise ValueError(
                    f"weights names {name!r}, which is no value of {order.key!r}. "
                    f"Use {arguments.listed(classes or known)}."
                )
        given = np.array(list(order.weights.values()), np.float64)
        table = dict(zip((known[name] for name in order.weights), given, strict=True))
        weights = np.array([table.get(value, 1.0) for value in values.tolist()])
    else:
        given = np.array(order.weights, np.float64)
        needed = len(classes) or values[-1] + 1
        too_many = bool(classes) and given.size > needed
        if given.ndim != 1 or given.size < needed or too_many or values[0] < 0:
            raise ValueError(
                f"weights has shape {given.shape}, but {order.key!r} runs from {min(values[0], 0)} "
                f"to {needed - 1}. Give one weight for each value from 0 up, or a dict."
            )
        weights = given[values]
    if not (np.isfinite(given).all() and (given >= 0).all() and weights.any()):
        raise ValueError(
            "weights must be finite, not negative, and above 0 for a value that has rows, but "
            f"they are [{arguments.listed(given.tolist())}]."
        )
    return weights / weights.max()
