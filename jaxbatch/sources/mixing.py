"""Joins several sources into one, in given proportions."""

import functools
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.errors import SourceError
from jaxbatch.permutation import MAX_SIZE, Use, make_key, permute
from jaxbatch.sources.access import read_rows
from jaxbatch.sources.coercion import SourceLike, as_source
from jaxbatch.sources.fingerprints import digest, fingerprint_of
from jaxbatch.sources.lengths import Lengths, lengths_of, time_axes_of
from jaxbatch.sources.probing import probe
from jaxbatch.sources.protocol import Fields, Rows, Source
from jaxbatch.sources.ragged import joined
from jaxbatch.sources.runs import Runs

_EXACT_ROWS = 1000


def mix(sources: Iterable[SourceLike], weights: Iterable[float] | None = None) -> "Mixture":
    """Returns a source that has the rows of all `sources`, with a field `source` that says which.

    Args:
        sources: They must have the same fields and shapes, and the same `classes` if any.
        weights: Each one's share of the rows. The mixture is the smallest that has these shares
            and every row, so the other sources repeat. Without weights, each row comes once.

    >>> mixture = mix([{"x": [1, 2, 3, 4, 5, 6]}, {"x": [70]}], [3, 1])
    >>> sorted(jb.Loader(mixture, 8)[0]["x"].tolist())
    [1, 2, 3, 4, 5, 6, 70, 70]
    """
    if isinstance(sources, Mapping | Source | set) or not isinstance(sources, Iterable):
        raise TypeError(f"mix takes a list of sources, but it got a {type(sources).__name__}.")
    if isinstance(weights, Mapping | set | str) or not isinstance(weights, Iterable | None):
        raise TypeError(f"weights must be a list, in the order of the sources, not {weights!r}.")
    parts = [as_source(source) for source in sources]
    if not parts:
        raise ValueError("mix needs at least one source.")
    sizes = [len(part) for part in parts]
    counts = sizes if weights is None else _counts(sizes, list(weights))
    if sum(counts) > MAX_SIZE:
        raise ValueError(
            f"To hold every row in these shares, the mixture needs {sum(counts):,} rows, and the "
            f"limit is {MAX_SIZE:,}. Raise the weight of the largest source, or use a part of it."
        )
    return Mixture(parts, counts)


class Mixture:
    """The rows of one source after another's, each repeated to its count. `mix` makes these.

    Attributes:
        sources: The sources.
        counts: How many rows each has in the mixture.
    """

    thread_safe = True
    split_by = "origin"

    def __init__(self, sources: list[Source], counts: list[int]) -> None:
        self.sources, self.counts = tuple(sources), tuple(counts)
        self._firsts = np.cumsum([0, *counts])
        self.time_axes, self.fill = time_axes_of(sources[0]), getattr(sources[0], "fill", None)
        self._dtypes, self.classes = _shared(sources)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, rows: Rows) -> Fields:
        """Returns the given rows."""
        which = np.searchsorted(self._firsts, rows, "right") - 1
        parts = [
            read_rows(self.sources[n], self._own_rows(n, rows[which == n] - self._firsts[n]))
            for n in np.unique(which).tolist()
        ]
        places = np.argsort(np.argsort(which, kind="stable"))
        fields: Fields = {}
        for name, values in joined(parts).items():
            dtype = np.result_type(values.dtype, self._dtypes.get(name, values.dtype))
            if isinstance(values, np.ndarray):
                fields[name] = values[places].astype(dtype, copy=False)
            else:
                fields[name] = values.take(places)
                fields[name].dtype = dtype
        return fields | {"source": which.astype(np.int32)}

    def locate(self, row: int) -> tuple[int, int]:
        """Returns the place of a row's source in `sources`, and the row's number there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        n = int(np.searchsorted(self._firsts, row, "right")) - 1
        return n, int(self._own_rows(n, np.array([row - self._firsts[n]]))[0])

    def runs(self, key: str) -> Runs | None:
        """Returns each source's number and count, for the key `"source"`."""
        if key == self.split_by:  # a row's repeats, or a file's blocks, could fall on both sides
            raise ValueError("A mixture cannot be split. Split each source, and mix the parts.")
        return Runs(np.arange(len(self.counts)), np.array(self.counts)) if key == "source" else None

    def fingerprint(self) -> str:
        """Depends on the sources and their counts."""
        described = [[fingerprint_of(source), len(source)] for source in self.sources]
        return digest([described, self.counts])

    @functools.cached_property
    def lengths(self) -> Lengths | None:
        """Each row's length, if all sources have them."""
        each = [lengths_of(source) if self.time_axes else None for source in self.sources]
        known = [
            own[self._own_rows(n, np.arange(self.counts[n]))]
            for n, own in enumerate(each)
            if own is not None
        ]
        return np.concatenate(known) if len(known) == len(each) else None

    @property
    def width(self) -> int:
        """The largest width or length of any source."""
        known = ((source, lengths_of(source)) for source in self.sources)
        return max(getattr(s, "width") if own is None else int(own.max()) for s, own in known)  # noqa: B009

    @property
    def faults(self) -> dict[int, str]:
        """The sources' `faults`, each at its first row here."""
        return {
            int(self._firsts[n]) + row: reason
            for n, source in enumerate(self.sources)
            for row, reason in getattr(source, "faults", {}).items()
            if self.counts[n]
        }

    def _own_rows(self, n: int, places: Rows) -> Int64[np.ndarray, " n"]:
        """Goes through the source in turn. A last round that is cut short takes a fair sample."""
        size = len(self.sources[n])
        rows, in_last = places % size, places >= self.counts[n] // size * size
        if in_last.any():
            rows[in_last] = permute(rows[in_last], size, make_key(0, Use.MIX))
        return rows


def _counts(sizes: list[int], weights: list[Any]) -> list[int]:
    given = np.array(weights, np.float64)
    usable = np.isfinite(given).all() and (given >= 0).all() and given.any()
    if given.shape != (len(sizes),) or not usable:
        raise ValueError(
            f"weights must have a finite number of 0 or more for each of the {len(sizes)} sources, "
            f"and not all 0, but it is [{arguments.listed(weights)}]."
        )
    # Reads 0.1 as a tenth, and 1 / 3 as a third.
    exact = [Fraction(weight) / Fraction(given.max()) for weight in given.tolist()]
    shares = [share.limit_denominator(10**6) or share for share in exact]
    scale: Fraction = max(size / share for size, share in zip(sizes, shares, strict=True) if share)
    unit = math.lcm(*(share.denominator for share in shares))
    if unit <= scale or unit <= _EXACT_ROWS:
        scale = Fraction(math.ceil(scale / unit) * unit)
    return [round(share * scale) for share in shares]


def _shared(sources: list[Source]) -> tuple[dict[str, np.dtype], Any]:
    """Returns a type that holds each field, and the classes, unless the sources disagree."""
    found: dict[str, tuple[int, Any]] = {}  # the first source to have each fact, and its value
    dtypes: dict[str, np.dtype] = {}
    for number, source in enumerate(sources):
        probes = probe(source)
        shapes = [{name: array.shape[1:] for name, array in fields.items()} for fields in probes]
        usual, classes = max(shapes, key=shapes.count), getattr(source, "classes", None)
        if "source" in usual:
            raise ValueError("mix adds the field 'source', which these have. Mix all in one call.")
        fill = {name: str(v) for name, v in (getattr(source, "fill", None) or {}).items() if v}
        facts: dict[str, Any] = {"fields": usual, "fill": fill}
        facts |= {} if classes is None else {"classes": tuple(classes)}
        for name in usual:
            dtype = np.result_type(*(fields[name].dtype for fields in probes if name in fields))
            facts[f"{name!r} in"] = "integers" if dtype.kind in "biu" else "floats"
            dtypes[name] = np.result_type(dtypes.get(name, dtype), dtype)
        for what, value in facts.items():
            first, expected = found.setdefault(what, (number, value))
            if value != expected:
                raise SourceError(
                    f"Source {first} has the {what} {expected}, but source {number} has {value}. "
                    "Mix only sources that agree in this."
                )
    return dtypes, found.get("classes", (0, None))[1]
