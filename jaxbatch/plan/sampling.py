"""Orders that draw rows with repetition, by class or by weight."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64

from jaxbatch import arguments
from jaxbatch.offsets import part_of
from jaxbatch.permutation import Use, fold, make_key, permute
from jaxbatch.plan.orders import Order, Shuffle
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Rows
from jaxbatch.sources.core.runs import Ranges, Runs, check_plannable

Weights = Float64[np.ndarray, " groups"]


@dataclasses.dataclass(frozen=True)
class Balanced:
    """An order that draws each value of `key` equally often, repeating rows as needed.

    An epoch has as many draws as the source has rows. Each value gets its share of them to
    within one draw, and spreads that share over its rows as evenly as it can.

    Args:
        key: A field with one whole number or text a row, or `"file"` for a source of files.
        weights: Relative shares: a list with one for each value from 0 up, or a dict by class
            name or by value, in which those left out have weight 1.
        per_class: If given, each batch holds `batch_size / per_class` different values, with this
            many rows of each side by side, as metric learning needs.

    A single batch is a random sample of the epoch. With `per_class`, values come equally often on
    average, one with too few rows repeats them, and no batch has filler. A source without `runs` is
    read once in full for its keys, and a bad row is then an error.

    >>> data = {"label": [0, 0, 0, 0, 0, 1]}
    >>> sorted(jb.Loader(data, 6, order=Balanced("label"))[0]["label"].tolist())
    [0, 0, 0, 1, 1, 1]
    """

    key: str = "label"
    weights: Mapping[Any, float] | Sequence[float] | None = None
    per_class: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Weighted:
    """An order that draws each row in proportion to its weight, repeating rows as needed.

    An epoch has as many draws as the source has rows, and each row gets its share of them to
    within one draw.

    >>> sorted(jb.Loader({"x": [5, 6, 7, 8]}, 4, order=Weighted([3, 0, 0, 1]))[0]["x"].tolist())
    [5, 5, 5, 8]
    """

    weights: Any

    def of_rows(self, size: int) -> Weights:
        """Returns the weights as an array, and raises unless there are `size` of them."""
        weights = np.asarray(self.weights, np.float64)
        if weights.shape != (size,):
            raise ValueError(
                f"Weighted needs a weight for each of the {size:,} rows, but weights has shape "
                f"{weights.shape}. For a weight for each class, use jb.Balanced."
            )
        check_plannable(size)
        return weights


class Groups:
    """Groups rows by their value of a key, such as their class.

    Attributes:
        values: The distinct values.
        members: All rows, one group after another.
        firsts: Where each group begins among them.
        sizes: Each group's rows.
    """

    def __init__(self, runs: Runs) -> None:
        runs, self.values = runs.numbered()
        by_value = np.argsort(runs.values, kind="stable")
        self.members = Ranges(runs.starts()[by_value], runs.counts[by_value])
        first_runs = np.searchsorted(runs.values[by_value], np.arange(len(self.values)))
        self.firsts = self.members.offsets.edges[first_runs]
        self.sizes = np.diff(self.firsts, append=len(self.members))
        # A search of a table that outgrows the processor's cache would cost more for each draw.
        self._table = self.members.all_rows() if 8 * len(by_value) > len(self.members) else None

    def draw(self, groups: Rows, turns: Rows, seed: int, epoch: int) -> Rows:
        """Returns each group's row for that turn. A group cycles through one shuffle an epoch."""
        sizes, keys = self.sizes[groups], fold(make_key(seed, Use.MEMBERS, epoch), groups)
        places = self.firsts[groups] + permute(turns % sizes, sizes, keys)
        if self._table is None:
            return self.members.rows(places)
        return self._table[places].astype(np.int64)


class WeightedOrder(Order):
    """Gives each group a share of the shuffled positions by weight, spread evenly over its rows.

    Attributes:
        bounds: Where each group's positions begin, with 32 bits after the point.
    """

    repeats = True

    def __init__(self, name: str, groups: Groups, weights: Weights, seed: int) -> None:
        self.groups, self.size, self._seed = groups, len(groups.members), seed
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise _bad_weights_error(weights)
        totals = np.cumsum(weights / weights.max())
        shares = np.concatenate([[0], totals[:-1] / totals[-1]])
        self.bounds = (shares * float(self.size << 32)).astype(np.int64)
        self._shuffle = Shuffle(self.size, seed)
        self.name = f"{name} ({digest([self.bounds])[:16]})"

    def rows(self, epoch: int, positions: Rows) -> Rows:
        # One random fraction an epoch decides who gets the positions that straddle two groups, so
        # that shares are exact in the long run even when they are below one draw an epoch.
        fraction = int(make_key(self._seed, Use.QUOTAS, epoch)[0][0])
        points = (self._shuffle.rows(epoch, positions) << 32) + fraction
        groups = part_of(self.bounds, points)
        return self.groups.draw(groups, (points - self.bounds[groups]) >> 32, self._seed, epoch)


class ClassBatchOrder(Order):
    """Fills each batch with `per_class` rows of each of several groups.

    The batches come in rounds. Each round shuffles the groups and takes each at most once.
    """

    repeats = True

    def __init__(self, order: Balanced, groups: Groups, batch_size: Any, seed: int) -> None:
        self._each = each = arguments.integer("per_class", order.per_class, 1)
        if order.weights is not None:
            raise ValueError("per_class draws every class equally often, so leave out weights.")
        if not isinstance(batch_size, int) or batch_size % each:
            raise ValueError(
                f"batch_size must be a multiple of per_class={each}, but it is {batch_size!r}."
            )
        classes, count = batch_size // each, len(groups.values)
        if classes > count:
            raise ValueError(
                f"A batch of {batch_size:,} with per_class={each} needs {classes:,} values of "
                f"{order.key!r}, and the source has {count:,}. Lower batch_size or raise per_class."
            )
        self._groups, self._seed, self._round = groups, seed, count // classes * classes
        self.size = -(-len(groups.members) // batch_size) * batch_size
        self.name = f"{each} of each {order.key}"

    def rows(self, epoch: int, positions: Rows) -> Rows:
        picks, within = np.divmod(positions, self._each)
        rounds, places = np.divmod(picks, self._round)
        keys = fold(make_key(self._seed, Use.CLASSES, epoch), rounds)
        groups = permute(places, len(self._groups.values), keys)
        return self._groups.draw(groups, rounds * self._each + within, self._seed, epoch)


def class_weights(order: Balanced, values: np.ndarray, classes: Sequence[Any]) -> Weights:
    """Returns the weight of each of `values`, which are all those that the source has."""
    given: Any = order.weights
    if given is None:
        return np.ones(len(values))
    if hasattr(given, "to_dict"):  # a pandas Series, such as 1 / value_counts(), goes by its index
        given = given.to_dict()
    numbers = np.array(list(given.values()) if isinstance(given, Mapping) else given, np.float64)
    if not (np.isfinite(numbers).all() and (numbers >= 0).all()):
        raise _bad_weights_error(numbers)
    if isinstance(given, Mapping):
        known = {name: number for number, name in enumerate(classes)}
        if all(isinstance(name, str) for name in classes):  # else a number could mean either
            known |= {value: value for value in range(len(classes)) or values.tolist()}
        for name in given:
            if name not in known:
                raise ValueError(
                    f"weights names {name!r}, which is no value of {order.key!r}. "
                    f"Use {arguments.listed(classes or known)}."
                )
        table = dict(zip((known[name] for name in given), numbers, strict=True))
        return np.array([table.get(value, 1.0) for value in values.tolist()])
    if values.dtype != np.int64:
        raise ValueError(f"{order.key!r} holds no numbers, so give weights as a dict by value.")
    needed = len(classes) or values[-1] + 1
    if numbers.shape != (needed,) or values[0] < 0 or values[-1] >= needed:
        raise ValueError(
            f"weights has shape {numbers.shape}, but {order.key!r} runs from {min(values[0], 0)} "
            f"to {needed - 1}. Give one weight for each value from 0 up, or a dict. For a weight "
            "for each row, use jb.Weighted."
        )
    return numbers[values]


def _bad_weights_error(weights: Weights) -> ValueError:
    return ValueError(
        "weights must be finite, not negative, and above 0 for a value that has rows, but they "
        f"are [{arguments.listed(weights.ravel().tolist())}]."
    )
