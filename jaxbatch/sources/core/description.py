"""All that is known of a source before any row is read, as one value."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.columns.column import Bottleneck
from jaxbatch.errors import SourceError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.lengths import Lengths, lengths_by_field
from jaxbatch.sources.core.protocol import Rows
from jaxbatch.sources.core.runs import Runs
from jaxbatch.sources.core.shares import Shares
from jaxbatch.storage.cache import Cache, Key

Grids = Mapping[str, np.ndarray]
Extents = Callable[[Rows], tuple[Int64[np.ndarray, " n"], Int64[np.ndarray, " n"]]]

LABELS, _NO_LABEL = "labels", -100


class Load(NamedTuple):
    """Work that some rows need before they can be read, such as fetching their row group.

    A read does it too, if need be. A loader does it early.

    Attributes:
        name: Tells it from the other loads of its cache.
        weight: A measure of its size, such as its rows, to compare it with those.
        run: Puts what is missing into `cache`. It may only fetch, and return a function that does
            the rest, which takes a core and no waiting.
        keys: Gives the entries that it has put there.
        least: How many rows must need it. Fewer are cheaper to fetch one by one.
    """

    cache: Cache
    name: Hashable
    weight: int
    run: Callable[[], Callable[[], None] | None]
    keys: Callable[[], Iterable[Key]]
    least: int = 0


# Takes rows, and gives each load that they need with the places of the rows that need it.
Loads = Callable[[Rows], Iterable[tuple[Load, Rows]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """A source that is made of others transforms theirs, with `dataclasses.replace`.

    Attributes:
        kind: The source's type, for messages.
        size: Its rows.
        runs: Gives every row's value of a field or other key, or `None` if only a read can tell.
        fingerprint: Gives a string that identifies the data, or `None`.
        time_axes: The axis along which each variable-length field's rows differ.
        lengths: Each row's length in each of those fields, if that is known. Fields that are
            aligned share one array. A mixture's may be `Tiled`.
        width: Failing that, the width to pad to: one for aligned fields, or one for each field.
        fill: The value that pads a field, where one was given. Otherwise see `default_fill`.
        uniform_lists: The fields of fixed size whose rows are lists that happen to be equally long,
            each with the fill that it was given, or `None`. A join with other lengths pads them.
        counted_by: For a field of fixed size whose rows end in padding, the field that counts
            the real values.
        dtypes: Types that fields need, though a few rows might not show it.
        tokenizers: For ids that `prepare` wrote, the `TokenizerHashes` of each `config.json`.
        time_units: The `TimeUnits` of each field of numbers that stand for dates.
        classes: The name of each number in the field `label`.
        categories: The value that each number stands for, by column, even if that is in a stack.
        stacks: The columns that lie side by side in each stacked field.
        grids: What orders the values within a row of labelled arrays, by its name in a message:
            each field's dimensions, and each dimension's coordinate.
        names: A name for each row.
        faults: The reason for each row that is known to be bad.
        split_by: The key whose equal values a split keeps together by default.
        extents: For rows that overlap, as windows do, gives where each begins and ends on one
            line. Rows of different series never meet on it.
        origin: The source whose line that is.
        line_data: Gives a string that identifies the steps on that line, or `None`.
        block_rows: The rows that are stored together: one count for all blocks, or one for each.
        loads: Says what to fetch or inflate ahead of a read, if anything.
        lazy: Whether even its index is read only as needed. Rows that stand for all, in a probe or
            a saved state, are then its first ones, since each of the others may cost a shard.
        bottleneck: What a read waits for, which decides the default number of workers.
        serial: Whether all the work of a read is done under a lock.
        caches_rows: Whether it keeps single rows in memory, so that a row should always go to the
            same worker process.
        random_stages: How many stages of a read depend on the rows' keys.
        exact: False if values come from a decoder whose next release may round differently. A
            saved state then holds no sample of them.
        shares: Set for a mixture, and for a source that maps a mixture's rows.
    """

    kind: str
    size: int
    runs: Callable[[str], Runs | None]
    fingerprint: Callable[[], str | None]
    time_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lengths: Mapping[str, Lengths] | None = None
    width: int | Mapping[str, int] | None = None
    fill: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    uniform_lists: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    counted_by: Mapping[str, str] = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, np.dtype] = dataclasses.field(default_factory=dict)
    tokenizers: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    time_units: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    classes: Any = None
    categories: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    stacks: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    grids: Grids = dataclasses.field(default_factory=dict)
    names: Sequence[str] | None = None
    faults: Mapping[int, str] = dataclasses.field(default_factory=dict)
    split_by: str | None = None
    extents: Extents | None = None
    origin: object = None
    line_data: Callable[[], str | None] | None = None
    block_rows: int | Int64[np.ndarray, " blocks"] | None = None
    loads: Loads | None = None
    lazy: bool = False
    bottleneck: Bottleneck = "memory"
    serial: bool = False
    caches_rows: bool = False
    random_stages: int = 0
    exact: bool = True
    shares: Shares | None = None

    def name_of(self, row: int) -> str:
        """Names a row for a message."""
        return f"Row {row}" if self.names is None else f"Row {row} ({self.names[row]!r})"

    def block_edges(self) -> Int64[np.ndarray, " blocks+1"] | None:
        """Returns the first row of each stored block, and then the size."""
        if isinstance(self.block_rows, int):
            return np.append(np.arange(0, self.size, self.block_rows), self.size)
        return None if self.block_rows is None else np.append(0, np.cumsum(self.block_rows))


def default_fill(name: str, dtype: np.dtype) -> int:
    """Returns what pads a field that has no `fill`. In `labels`, 0 would be a real class."""
    return _NO_LABEL if name == LABELS and dtype.kind != "b" else 0


def shared_categories(
    each: Iterable[Description], what: str = "source"
) -> dict[str, Sequence[Any]]:
    """Returns the categories of all sources, unless two number a column differently."""
    found: dict[str, tuple[int, Sequence[Any]]] = {}  # with the first source to have each
    for number, one in enumerate(each):
        for name, own in one.categories.items():
            first, known = found.setdefault(name, (number, own))
            pairs = itertools.zip_longest(map(str, known), map(str, own))
            if (at := next((at for at, (a, b) in enumerate(pairs) if a != b), None)) is not None:
                ours, theirs = (arguments.listed(v[at : at + 1]) or "unused" for v in (known, own))
                raise SourceError(
                    f"Number {at} of {name!r} is {ours} in {what} {first}, but {theirs} in {what} "
                    f"{number}. Give all the same dict as categories, such as the .categories of "
                    "a Table of all their files."
                )
    return {name: own for name, (_, own) in found.items()}


def shared_stacks(each: Iterable[Description]) -> dict[str, Sequence[str]]:
    """Returns the stacks of all sources, unless two have the same columns in another order."""
    found: dict[str, Sequence[str]] = {}
    for name, own in (pair for one in each for pair in one.stacks.items()):
        if (known := found.setdefault(name, own)) != own and set(known) == set(own):
            raise SourceError(
                f"{name!r} stacks [{arguments.listed(known)}] in one source, but "
                f"[{arguments.listed(own)}] in another. Give both the same stack."
            )
    return found


def shared_grids(each: Mapping[str, Grids]) -> Grids:
    """Joins the grids of some sources, given by name, unless two differ only in their order.

    Grids with other values may be of other regions, which can rightly be joined.
    """
    found: dict[str, tuple[str, np.ndarray]] = {}
    for name, grids in each.items():
        for what, own in grids.items():
            first, known = found.setdefault(what, (name, own))
            if not np.array_equal(known, own) and set(known.flat) == set(own.flat):
                raise SourceError(
                    f"The {what} are [{arguments.listed(known.tolist(), 3)}] in {first}, but in "
                    f"another order in {name}: [{arguments.listed(own.tolist(), 3)}]. Open them "
                    "with xarray, align them with sortby or transpose, and pass the Datasets."
                )
    return {what: own for what, (_, own) in found.items()}


def with_time_axes(
    description: Description, axes: Mapping[str, int], lengths: Any, width: Any, fill: Any
) -> Description:
    """Checks what a variable-length source says of itself, and adds it to a description."""
    if not isinstance(fill, Mapping | None):
        raise TypeError(f'fill must be a dict, such as {{"labels": -100}}, not {fill!r}.')
    if lengths is not None:
        lengths, width = lengths_by_field(lengths, axes, description.size), None
    elif width is None:
        raise TypeError(
            f"This {description.kind} has time_axes, so it needs lengths or a width as well."
        )
    elif isinstance(width, Mapping):
        width = {n: arguments.integer(f"width of {n!r}", width.get(n), 1, MAX_SIZE) for n in axes}
    else:
        width = arguments.integer("width", width, 1, MAX_SIZE)
    return dataclasses.replace(
        description, time_axes=dict(axes), lengths=lengths, width=width, fill=dict(fill or {})
    )
