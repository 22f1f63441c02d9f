"""Runs a function over every row of a loader's source, and masks the padding in its results."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxbatch import arguments
from jaxbatch.device.batch import Batch
from jaxbatch.loader.loader import Loader, first_epoch, pipeline_of
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.ops.padding import length_mask
from jaxbatch.ops.token_fields import is_flat
from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.plan.shapes import BatchShape, Shapes, Widths
from jaxbatch.progress import Progress
from jaxbatch.read.bookkeeping import ROWS
from jaxbatch.read.reader import HostBatch

TimeAxes = dict[int, int]  # from an axis of a result to the batch's length axis that it follows

_REMEDY = (
    "Pass per_token=True if the second axis holds the batch's tokens (or a field's name, if the "
    "fields differ in length), or per_token=False to leave the batch's padding unmasked. For "
    "several results, pass a pytree of these."
)


class Piece(NamedTuple):
    """One of the results, for the real rows of one batch.

    Attributes:
        padding: Those rows' padding along each of the batch's length axes, if it may be needed.
    """

    rows: Int32[np.ndarray, " n"]
    values: np.ndarray
    padding: Sequence[Bool[np.ndarray, "n _width"]] = ()


class Counted(NamedTuple):
    """A length axis over a field of fixed size, whose real entries another field counts.

    Attributes:
        less: 1 for what `lm_inputs` makes of a `TokenFile`'s row, which has a label for each
            real token but one. Otherwise 0.
    """

    name: str
    counts: str
    less: int


def predict(fn: Callable[[Any], Any], loader: Loader, *, per_token: Any = None) -> Any:
    """Returns `fn(batch)` for every row, as a pytree of NumPy arrays in the source's order.

    Each row is read once, whatever the loader's `order` and `drop_last`, and the loader's position
    stays as it is. Every host must call it, and gets the whole result. A result that has padding,
    or that lacks masked or dropped rows, is a masked array.

    Args:
        fn: Takes what the loader yields, and returns arrays with an entry for each row of the
            batch. For a packed batch, they have one for each segment or for each token.
        loader: Results that differ in width between buckets are padded to the widest.
        per_token: Whether a result's second axis holds the tokens: `True`, `False`, the name of
            a padded field, or a pytree of these like the result. By default, an axis
            does if its size follows the batch's width. Where the loader's own widths cannot show
            that, `fn` is called once more, on a batch of filler with another width.

    `per_token=False` leaves the axis as it is, as for tokens that are generated into the padding.
    The padding that ends a `TokenFile` or `FileBlocks` is masked too, so the mean of per-token
    losses is the log of the perplexity. A shifted or strided result is an error with several
    widths, and a plain array with one.

    >>> predict(lambda batch: 2 * batch["x"], jb.Loader({"x": [1, 2, 3]}, 2)).tolist()
    [2, 4, 6]
    >>> predict(lambda batch: batch["x"], jb.Loader(jb.Sequences({"x": [[1], [2, 3]]}), 2)).tolist()
    [[1, None], [2, 3]]
    """
    if not (callable(fn) and isinstance(loader, Loader)):
        raise TypeError(
            f"predict takes a function and a jb.Loader, but it got a {type(fn).__name__} and a "
            f"{type(loader).__name__}."
        )
    pipeline = pipeline_of(loader)
    if pipeline.shapes.pieces() is not None:
        raise ValueError(
            'predict gives one result for each row, and too_long="split" cuts these rows into '
            'pieces. Loop over the loader, and place each piece by batch.index and batch["start"].'
        )
    if pipeline.placement.layout.microbatches is not None:
        raise ValueError(
            "predict calls fn on one batch at a time, so it takes no microbatches. Give it a "
            "loader without them, whose batch_size is that of one."
        )
    order = pipeline.ordering.order
    if not isinstance(order, BlockShuffle):  # only a shuffle puts rows of one length together
        order = "shuffle" if len(pipeline.shapes.shapes) > 1 else "sequential"
    ordering = pipeline.ordering._replace(order=order, drop_last=False)
    timeline = pipeline.plain_timeline(ordering)
    shapes, gather = pipeline.shapes, pipeline.placement.gather
    counted, finder = _counted(pipeline), TimeAxisFinder()
    allowed = _length_axes(shapes, counted)
    sizes = {own.name: cast(int, pipeline.schema.shapes[own.name][0]) for own in counted}
    axes: Sequence[TimeAxes] = ()  # for each result, once they are known
    pieces: list[list[Piece]] = []
    with contextlib.closing(first_epoch(loader, timeline)) as batches:
        for host, batch in Progress(batches, desc="predict"):
            widths = (*host.shape.widths, *(sizes[own.name] - own.less for own in counted))
            layout = _layout(pipeline, host, counted)
            # First, since fn may donate the batch.
            padding = _padding(shapes, batch, layout, counted, sizes)
            result = gather(fn(batch))
            leaves, tree = jax.tree.flatten(result)
            whole: Any = layout if pipeline.placement.mesh is None else gather(layout)
            rows = whole.bookkeeping[:, ROWS]
            _check_rows(leaves, len(rows))
            if per_token is not None:
                axes = _stated_time_axes(per_token, result, allowed, widths)
            if shapes.packed:
                pairs = itertools.zip_longest(leaves, axes)
                pieces.append([_unpacked(*pair, rows, whole["length"], *widths) for pair in pairs])
                continue
            if widths and not axes:
                finder.add(widths, leaves)
            real = rows[:, 0] >= 0
            needed = any(size in widths for leaf in leaves for size in leaf.shape[1:])
            kept = (
                [own.reshape(-1, own.shape[-1])[real] for own in gather(padding)] if needed else []
            )
            pieces.append([Piece(rows[real, 0], leaf[real], kept) for leaf in leaves])
    if not axes and any(own.any() for step in pieces for p in step[:1] for own in p.padding):
        count, known = len(shapes.axes), (*host.shape.widths, *sizes.values())
        # One token less would leave a slice such as `tokens[:, :length]` as wide as it was.
        multiple = math.lcm(shapes.options.multiple_of, pipeline.placement.layout.time_parts)
        other = _other_widths(known, multiple * (2 if counted else 1))
        resized = dict(zip(sizes, other[count:], strict=True))
        axes = finder.time_axes(
            (*other[:count], *(resized[own.name] - own.less for own in counted)),
            lambda: fn(_filler(pipeline, host.shape, other[:count], resized)),
        )
    by_leaf = zip(zip(*pieces, strict=True), axes or [{}] * len(leaves), strict=True)
    size, left = pipeline.description.size, shapes.options.padding_side == "left"
    return jax.tree.unflatten(tree, [_assembled(*pair, size, left) for pair in by_leaf])


def _counted(pipeline: Pipeline) -> list[Counted]:
    """Returns the length axes of the fixed-size fields, which are numbered after the others."""
    pairs = () if pipeline.shapes.packed else pipeline.transfer.counted
    return [
        Counted(name, counts, less)
        for name, counts in pairs
        for less in range(1 + is_flat((name, counts), name))
    ]


def _length_axes(shapes: Shapes, counted: Sequence[Counted]) -> dict[Any, list[int]]:
    """Returns the length axes that a field's name, or `True`, stands for in `per_token`."""
    by_name = {name: [axis] for axis, names in enumerate(shapes.axes) for name in names}
    for axis, own in enumerate(counted, len(shapes.axes)):
        by_name.setdefault(own.name, []).append(axis)
    first = [names[0] for names in shapes.axes] or list(by_name)
    return {**by_name, True: by_name[first[0]]} if len(first) == 1 else {**by_name}


def _layout(pipeline: Pipeline, host: HostBatch, counted: Sequence[Counted]) -> Batch:
    """Returns the batch of all hosts with only its rows and lengths, which a transform may drop."""
    lengths = {n: host.fields[n] for names in pipeline.collator.length_fields for n in names}
    lengths |= {own.counts: host.fields[own.counts] for own in counted}
    batch = Batch(lengths, host.bookkeeping, None, pipeline.transfer.padding(host.shape.widths))
    if pipeline.placement.mesh is None:
        return batch
    return pipeline.placement.reconcile(pipeline.placement.put(batch))


def _padding(
    shapes: Shapes, batch: Any, layout: Batch, counted: Sequence[Counted], sizes: dict[str, int]
) -> list[Bool[Array, "..."]]:
    """Marks the padding along each length axis. A transform's own mask or counts come first."""
    given = batch if isinstance(batch, Batch) else layout
    own = given if given.padding else layout
    with jax.transfer_guard_host_to_device("allow"):
        real = [] if shapes.packed else [own.mask_of(names[0]) for names in shapes.axes]
        for name, by, less in counted:
            counts = (given if (name, by) in given.counted else layout)[by]
            real.append(length_mask(counts, sizes[name])[..., less:])
        return [~mask for mask in real]


def _filler(pipeline: Pipeline, like: BatchShape, widths: Widths, sizes: dict[str, int]) -> Any:
    """Returns what the loader would yield for a batch with no real row, at these widths.

    Args:
        sizes: The width of each counted field.
    """
    transfer = pipeline.transfer
    host = pipeline.filler(BatchShape(like.rows, widths))
    resized = {name: host.fields[name][:, :1].repeat(size, 1) for name, size in sizes.items()}
    batch = Batch(
        host.fields | resized, host.bookkeeping, None, transfer.padding(widths), transfer.counted
    )
    with jax.transfer_guard_host_to_device("allow"):
        return jax.jit(transfer.finish)(pipeline.placement.put(batch))


def _check_rows(leaves: list[np.ndarray], rows: int) -> None:
    for leaf in leaves:
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"fn returned an array of shape {leaf.shape} for a batch of {rows:,} rows. Return "
                "a value for each row, and take means or sums of predict's result."
            )


def _unpacked(
    leaf: np.ndarray, stated: TimeAxes | None, rows: np.ndarray, lengths: np.ndarray, width: int
) -> Piece:
    """Gives each sequence of a packed batch its own row."""
    real, segments = rows >= 0, rows.shape[1]
    allowed = [segments, width] if stated is None else [width if stated else segments]
    ambiguous = stated is None and segments == width > 1
    if ambiguous or leaf.shape[1:2] not in [(size,) for size in allowed]:
        raise ValueError(
            f"fn returned an array of shape {leaf.shape} for a packed batch. Its second axis must "
            f"be either the {segments:,} segments or the {width:,} tokens, as per_token=False "
            "or per_token=True says. Pass that if they are equal."
        )
    if leaf.shape[1] == segments and not stated:
        return Piece(rows[real], leaf[real])
    starts, counts = (lengths.cumsum(axis=1) - lengths)[real], lengths[real]
    times = np.arange(counts.max(initial=0))
    tokens = leaf[np.nonzero(real)[0][:, None], np.minimum(starts[:, None] + times, width - 1)]
    absent = np.zeros(tokens.shape, bool)
    absent[times >= counts[:, None]] = True
    tokens[absent] = 0
    return Piece(rows[real], np.ma.array(tokens, mask=absent))


def _assembled(pieces: tuple[Piece, ...], axes: TimeAxes, size: int, left: bool) -> np.ndarray:
    """Joins one result's pieces in the source's order, and masks padding and missing rows."""
    shape = np.max([piece.values.shape[1:] for piece in pieces], axis=0).astype(int).tolist()
    result = np.zeros((size, *shape), pieces[0].values.dtype)
    missing = np.ones(result.shape, bool)
    for rows, values, padding in pieces:
        absent: Any = np.ma.getmask(values)
        for axis, length_axis in axes.items() if padding else ():
            others = tuple(other for other in range(1, values.ndim) if other != axis)
            absent = absent | np.expand_dims(padding[length_axis], others)
        sizes = zip(values.shape[1:], shape, strict=True)
        place: Any = rows, *(slice(most - own, None) if left else slice(own) for own, most in sizes)
        result[place], missing[place] = values, absent
    return np.ma.array(result, mask=missing) if missing.any() else result


class TimeAxisFinder:
    """Finds which axes of the results hold tokens, from their shapes at each width of batch.

    An axis holds tokens if its size is always the batch's width, and has changed with it.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[Widths, tuple[tuple[int, ...], ...]], None] = {}
        # For each result, the axes whose size has always been a width, and which widths.
        self._matches: list[dict[int, list[int]]] = []

    def add(self, widths: Widths, leaves: Sequence[np.ndarray]) -> None:
        """Notes one batch's results. Raises if a size changes without following a width."""
        if (key := (widths, tuple(leaf.shape[1:] for leaf in leaves))) in self._seen:
            return
        self._seen[key] = None
        all_widths = np.array([own for own, _ in self._seen])
        self._matches = []
        for shapes in zip(*(shapes for _, shapes in self._seen), strict=True):
            self._matches.append({})
            for axis, sizes in enumerate(np.array(shapes).T, 1):
                if equal := np.flatnonzero((sizes[None] == all_widths.T).all(axis=1)).tolist():
                    self._matches[-1][axis] = equal
                elif np.ptp(sizes):
                    raise ValueError(
                        f"Axis {axis} of a result had the sizes {sizes.tolist()} in batches of the "
                        f"widths {all_widths.squeeze().tolist()}, so predict cannot tell which "
                        "entries are padding. Pad the result to the batch's width, or pass "
                        "per_token=True if it has that in the loader's own batches, or pass "
                        "per_token=False and return a mask or lengths beside it."
                    )

    def time_axes(self, widths: Widths, run: Callable[[], Any]) -> list[TimeAxes]:
        """Returns each result's time axes. If an equal size could be chance, it calls `run`.

        Args:
            widths: Those at which `run` gives a result, which differ from the last batch's.
        """
        all_widths = np.array([own for own, _ in self._seen])
        matches = (equal for own in self._matches for equal in own.values())
        if any(len(equal) > 1 or not np.ptp(all_widths[:, equal]) for equal in matches):
            known = all_widths[-1]
            try:
                leaves = jax.tree.leaves(run())
            except Exception as error:
                raise ValueError(
                    f"A result is as wide as the batch, {known.squeeze()}, which may be chance. To "
                    f"find out, predict tried a batch of width {np.squeeze(widths)}, but that "
                    f"raised {type(error).__name__}. {_REMEDY}"
                ) from error
            self.add(widths, leaves)
        return [{axis: equal[0] for axis, equal in own.items()} for own in self._matches]


def _other_widths(known: Widths, multiple: int) -> Widths:
    """Returns widths for a trial batch that differ from the known ones.

    They are narrower, since a model may have a limit, but not near 1, which broadcasts. Each
    length axis moves by its own step, so that equal widths come apart.
    """
    steps = (multiple * number for number in range(1, len(known) + 1))
    return tuple(w - s if w - s > 2 else w + s for w, s in zip(known, steps, strict=True))


def _stated_time_axes(
    per_token: Any, result: Any, allowed: Mapping[Any, Sequence[int]], widths: Widths
) -> list[TimeAxes]:
    """Checks `per_token` against one batch's result, and returns what it says of each leaf.

    Args:
        allowed: The length axes that each value but `False` may stand for.
    """
    try:
        stated = jax.tree.leaves(jax.tree.broadcast(per_token, result))
    except ValueError as error:
        raise ValueError(
            f"per_token is {per_token!r}, but fn returns {jax.tree.structure(result)}. Give one "
            "value for all the results, or one for each."
        ) from error
    found: list[TimeAxes] = []
    for own, leaf in zip(stated, jax.tree.leaves(result), strict=True):
        if own is False:
            found.append({})
            continue
        if not isinstance(own, bool | str) or own not in allowed:
            raise ValueError(
                f"per_token holds {own!r}, but this loader takes "
                f"{arguments.listed([False, *allowed])}."
            )
        if not (equal := [axis for axis in allowed[own] if leaf.shape[1:2] == (widths[axis],)]):
            sizes = " or ".join(f"{widths[axis]:,}" for axis in allowed[own])
            raise ValueError(
                f"per_token is {own!r} for a result of shape {leaf.shape}, whose second axis is "
                f"not the batch's width, {sizes}. Put the tokens there, or pass False for it."
            )
        found.append({1: equal[0]})
    return found
