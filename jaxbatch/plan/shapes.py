"""Chooses the shapes of a loader's batches, from its options and the source's lengths."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int64, Integer, UInt8

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan import least_padding
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.lengths import Lengths, Tiled, tally

_COST_SCALE = 16  # costs are whole numbers, so that every machine chooses the same shapes
_TOO_LONG = ("raise", "truncate", "keep_end", "crop", "split", "drop")
Widths = least_padding.Widths
Axes = tuple[tuple[str, ...], ...]  # the fields that lie along each length axis


@dataclasses.dataclass(frozen=True)
class Budget:
    """As `batch_size`, gives each shape as many rows as fit in `cells` padded tokens or frames.

    Args:
        cells: The most that a batch holds, padding included, summed over its length axes.
        multiple_of: What the rows of every shape are a multiple of, so that devices can share them.

    The widths are those that need the fewest steps. A row longer than `cells / multiple_of` follows
    the loader's `too_long`. A budget of several shapes refuses `drop_last`, `Balanced` and
    `Weighted`.

    >>> source = jb.Sequences([[1] * 4] * 32 + [[2] * 16] * 8)
    >>> [spec["features"].shape for spec in jb.Loader(source, Budget(128)).specs]
    [(32, 4), (8, 16)]
    """

    cells: int
    _: dataclasses.KW_ONLY
    multiple_of: int = 8

    def __post_init__(self) -> None:
        multiple = arguments.integer("A Budget's multiple_of", self.multiple_of, 1, MAX_SIZE)
        cells = arguments.integer("A Budget's cells", self.cells, multiple, MAX_SIZE)
        vars(self).update(cells=cells, multiple_of=multiple)

    def __repr__(self) -> str:
        return f"Budget({self.cells}, multiple_of={self.multiple_of})"

    def rows(self, width: int) -> int:
        """Returns the rows of a batch in which each takes `width` cells."""
        if width * self.multiple_of > self.cells:
            raise ValueError(
                f"{self.multiple_of} rows of width {width:,} exceed {self!r}. Raise the budget, "
                "or lower its multiple_of or the width."
            )
        return self.cells // width // self.multiple_of * self.multiple_of

    def costs(self, widths: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
        """Returns the relative cost of one row at each width: the fewer rows fit, the higher."""
        rows = self.cells // widths // self.multiple_of * self.multiple_of
        return self.cells * _COST_SCALE // np.maximum(rows, 1)

    def limits(
        self,
        lengths: Sequence[Integer[np.ndarray, " rows"]],
        limits: tuple[int, ...],
        multiple: int,
    ) -> tuple[int, ...]:
        """Lowers each axis's limit on width until a batch of `multiple_of` rows fits the budget."""
        needs = [max(-(-int(own.max()) // multiple), 1) * multiple for own in lengths]
        widths, room = list(map(min, needs, limits)), self.cells // self.multiple_of
        for done, axis in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
            share = room // (len(widths) - done) // multiple * multiple
            widths[axis] = max(min(widths[axis], share), multiple)
            room -= widths[axis]
        return tuple(widths)


class BatchShape(NamedTuple):
    """The rows of a batch, and what it is padded to. A fixed-size source has no widths."""

    rows: int
    widths: Widths = ()


def differ_in_rows(shapes: Sequence[BatchShape]) -> bool:
    """Whether wider batches have fewer rows, as under a `Budget`."""
    return shapes[0].rows != shapes[-1].rows


@dataclasses.dataclass(frozen=True)
class ShapeOptions:
    """The loader's options for variable-length rows."""

    buckets: Any = 8
    multiple_of: int = 1
    max_width: int | Mapping[str, int] | None = None
    pack: int | None = None
    max_segments: int | None = None
    too_long: str = "raise"
    padding_side: str = "right"

    def given(self) -> list[str]:
        """Returns the names of the options that are not at their defaults."""
        defaults = vars(ShapeOptions())
        return [name for name, own in vars(self).items() if not np.array_equal(own, defaults[name])]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The shapes of a loader's batches, with the options and row lengths that chose them.

    Attributes:
        shapes: Each is at least as wide as the one before, on every axis.
        lengths: Each row's length on each axis, unless they show only as rows are read.
        by_field: Whether each field has its own length and mask, as with several axes.
    """

    shapes: tuple[BatchShape, ...]
    options: ShapeOptions = dataclasses.field(default_factory=ShapeOptions)
    axes: Axes = ()
    lengths: tuple[Lengths, ...] | None = None
    by_field: bool = False

    @property
    def packed(self) -> bool:
        """Whether several sequences share a row."""
        return self.options.pack is not None

    def of_rows(self, start: int, stop: int) -> "Shapes":
        """Returns the same shapes for a source of only these rows."""
        lengths = self.lengths and tuple(own[start:stop] for own in self.lengths)
        return dataclasses.replace(self, lengths=lengths)

    def length_fields(self, axis: int) -> list[str]:
        """Returns the fields in which a batch holds the lengths along an axis."""
        return [f"{name}_length" for name in self.axes[axis]] if self.by_field else ["length"]

    def public_widths(self) -> tuple[Any, ...]:
        """Returns each shape's width, or its widths by field, as `buckets` takes them."""
        if not self.by_field:
            return tuple(width for shape in self.shapes for width in shape.widths)
        return tuple(
            {name: w for names, w in zip(self.axes, shape.widths, strict=True) for name in names}
            for shape in self.shapes
        )

    def bucket_of(self, lengths: Sequence[Lengths]) -> UInt8[np.ndarray, " rows"]:
        """Returns the index of the narrowest shape that each row fits in, or else of the widest."""
        widths = np.array([shape.widths for shape in self.shapes[:-1]], np.int32).T
        each = (
            np.searchsorted(*pair).astype(np.uint8) for pair in zip(widths, lengths, strict=True)
        )
        return np.maximum.reduce(list(each))

    def dropped(self) -> Bool[np.ndarray, " rows"] | None:
        """Marks the rows that `too_long="drop"` leaves out, or returns `None` if none is known."""
        if not self.lengths or self.options.too_long != "drop":
            return None
        too_long = _is_too_long(self.lengths, self.shapes[-1].widths)
        return too_long if too_long.any() else None

    def pieces(self) -> Lengths | None:
        """Returns how many pieces `too_long="split"` makes of each row, if it splits any."""
        if not self.lengths or self.options.too_long != "split":
            return None
        counts = _pieces(self.lengths[0], self.shapes[-1].widths[0])
        return counts if counts.max() > 1 else None

    def lengths_digest(self) -> str:
        """Returns a hash of all the lengths."""
        return digest(map(np.asarray, self.lengths) if self.lengths else [None])

    def settings(self) -> dict[str, Any]:
        """Returns the options that decide the batches, as a saved state holds them."""
        if not self.axes:
            return {}
        newer = {"max_segments", "padding_side"}.intersection(self.options.given())
        return {
            "widths": list(self.public_widths()),
            "packed": self.packed,
            "too_long": self.options.too_long,
        } | {name: getattr(self.options, name) for name in sorted(newer)}


def settle_shapes(source: Description, batch_size: int | Budget, options: ShapeOptions) -> Shapes:
    """Checks the options against the source, and chooses the widths."""
    options = _checked(source, batch_size, options)
    if not source.time_axes:
        assert isinstance(batch_size, int)
        return Shapes((BatchShape(batch_size),))
    budget = batch_size if isinstance(batch_size, Budget) else None
    fields, multiple = sorted(source.time_axes), options.multiple_of
    buckets: Any = options.buckets if options.pack is None else [options.pack]
    listed = isinstance(buckets, Iterable) and getattr(buckets, "ndim", 1) > 0
    buckets = list(buckets) if listed else buckets
    by_name = [options.max_width, source.width, *(buckets if listed else ())]
    axes = _axes(source, [value for value in by_name if isinstance(value, Mapping)])
    by_field = len(axes) > 1 or any(isinstance(value, Mapping) for value in by_name)
    if len(axes) > 1 and (options.pack is not None or options.too_long in ("crop", "split")):
        raise ValueError(
            f"{arguments.listed(fields)} differ in length, so they cannot be packed or cropped or "
            'split together. Use buckets, with too_long="truncate", "keep_end" or "drop". If one '
            "is not needed, leave it out of the source."
        )

    def per_axis(name: str, value: Any, low: int) -> Widths:
        values = [value.get(names[0]) if isinstance(value, Mapping) else value for names in axes]
        return tuple(arguments.integer(name, own, low, MAX_SIZE) for own in values)

    most: Any = MAX_SIZE if options.max_width is None else options.max_width
    if isinstance(most, Mapping):
        most = dict.fromkeys(fields, MAX_SIZE) | dict(most)
    limits = tuple(w // multiple * multiple for w in per_axis("max_width", most, multiple))
    lengths = source.lengths and tuple(source.lengths[names[0]] for names in axes)
    usable: Sequence[Lengths] = lengths or [
        np.array([width]) for width in per_axis("width", source.width, 1)
    ]
    if listed:
        given = [per_axis("A width in buckets", own, 1) for own in buckets]
        widths = least_padding.checked_widths(given, multiple, limits)
    else:
        limits = limits if budget is None else budget.limits(usable, limits, multiple)
        usable = _usable_lengths(source, usable, limits, options) if lengths else usable
        cost_of = None if budget is None else budget.costs
        widths = least_padding.best_widths(usable, buckets, multiple, limits, cost_of)
    if not lengths and (options.pack is not None or len(widths) > 1 or options.too_long == "split"):
        raise ValueError(
            f"Splitting, packing and buckets need every row's length, and this {source.kind} has "
            "only a width. Give it lengths instead."
        )
    rows: list[Any] = [batch_size if budget is None else budget.rows(sum(own)) for own in widths]
    shapes = Shapes(tuple(map(BatchShape, rows, widths)), options, axes, lengths or None, by_field)
    if lengths and options.too_long == "raise":
        for own, width in zip(lengths, widths[-1], strict=True):
            if count := int((own > width).sum()):
                row = int(own.argmax())
                raise too_long_error(source, shapes, row, int(own[row]), width, count - 1, budget)
    return shapes


def too_long_error(
    source: Description,
    shapes: Shapes,
    row: int,
    length: int,
    width: int,
    others: int = 0,
    budget: Budget | None = None,
) -> DataError:
    """Returns the error for a row that does not fit the widest batch."""
    more = f", and so do {others:,} other rows" if others else ""
    room = f" (a batch of {budget!r} has at least {budget.multiple_of} rows)" if budget else ""
    is_one = len(shapes.axes) == 1
    ways = ['"truncate"', '"keep_end"', *['"crop"'] * is_one]
    if shapes.packed:
        remedy = 'Give the loader too_long="split", which loses no token. Or allow a larger width'
    else:
        remedy = f"Allow a larger width{room}"
        ways += ['"split"'] * (is_one and bool(shapes.lengths))
    return DataError(
        f"{source.name_of(row)} has length {length:,}, which exceeds the width {width:,}{more}. "
        f'{remedy}, or give the loader too_long={", ".join(ways)} or "drop".'
    )


def _checked(source: Description, batch_size: int | Budget, options: ShapeOptions) -> ShapeOptions:
    """Refuses options that clash, and returns them with plain integers."""
    given = options.given()
    arguments.choice("too_long", options.too_long, _TOO_LONG)
    arguments.choice("padding_side", options.padding_side, ("right", "left"))
    if not source.time_axes and (given or isinstance(batch_size, Budget)):
        raise ValueError(
            f"{[*given, 'A Budget'][0]} is for variable-length sources, and the rows of this "
            f"{source.kind} have a fixed size. Leave it out, or use jb.Sequences."
        )
    multiple = arguments.integer("multiple_of", options.multiple_of, 1, MAX_SIZE)
    if options.pack is None:
        if options.max_segments is not None:
            raise ValueError("max_segments has no use without pack=, the width of a packed row.")
        return dataclasses.replace(options, multiple_of=multiple)
    if clash := [n for n in given if n in ("buckets", "multiple_of", "max_width", "padding_side")]:
        raise ValueError(f"pack sets the one width of all batches, so leave out {clash[0]}.")
    pack, segments = arguments.integer("pack", options.pack, 1, MAX_SIZE), options.max_segments
    segments = None if segments is None else arguments.integer("max_segments", segments, 1, pack)
    return dataclasses.replace(options, pack=pack, max_segments=segments)


def _axes(source: Description, widths: list[Mapping[str, Any]]) -> Axes:
    """Groups the fields that have the same lengths, and that no option tells apart."""
    for name in (name for own in widths for name in own):
        arguments.choice("variable-length field", name, source.time_axes)
    groups: dict[Any, tuple[str, ...]] = {}
    for name in sorted(source.time_axes):
        # Without lengths, a width for each field says that they differ.
        unknown = name if isinstance(source.width, Mapping) else None
        key = (
            id(source.lengths[name]) if source.lengths else unknown,
            *(w.get(name) for w in widths),
        )
        groups[key] = (*groups.get(key, ()), name)
    return tuple(groups.values())


def _usable_lengths(
    source: Description, lengths: Sequence[Lengths], limits: Widths, options: ShapeOptions
) -> Sequence[Lengths]:
    """Leaves out the rows that will be dropped, and the bad ones whose length is not known.

    Rows that will be split give their pieces' lengths, in any order.
    """
    ignored = lengths[0] < 0
    ignored[[row for row in source.faults if not any(own[row] for own in lengths)]] = True
    if options.too_long == "drop":
        ignored = ignored | _is_too_long(lengths, limits)
    if ignored.any() and not ignored.all():
        lengths = [own[~ignored] for own in lengths]
    if options.too_long != "split" or lengths[0].max() <= limits[0]:
        return lengths
    values, counts = tally(lengths[0])
    whole = _pieces(values, limits[0]) - 1  # the pieces before each row's last
    values = np.concatenate([values - whole * limits[0], limits])
    return [Tiled(values, np.ones_like(values), np.append(counts, counts @ whole)).as_array()]


def _pieces(lengths: Lengths, width: int) -> Lengths:
    return np.maximum(-(-lengths // width), 1)


def _is_too_long(lengths: Sequence[Lengths], widths: Widths) -> Bool[np.ndarray, " rows"]:
    return functools.reduce(operator.or_, map(operator.gt, lengths, widths))
