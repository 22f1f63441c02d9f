"""Runs a function over every row of a loader's source."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxbatch.device.batch import Batch
from jaxbatch.loader.loader import Loader
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.time_axes import Evidence, TimeAxes, stated_time_axes
from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.plan.shapes import BatchShape, Shapes, Widths
from jaxbatch.plan.slots import Slots
from jaxbatch.progress import Progress
from jaxbatch.read.bookkeeping import ROWS
from jaxbatch.read.collation import Collator
from jaxbatch.read.reader import HostBatch, Reader


class Piece(NamedTuple):
    """One of the results, for the real rows of one batch.

    Attributes:
        padding: Those rows' padding along each of the batch's length axes, if it may be needed.
    """

    rows: Int32[np.ndarray, " n"]
    values: np.ndarray
    padding: Sequence[Bool[np.ndarray, "n _width"]] = ()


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
            a variable-length field, or a pytree of these like the result. By default, an axis
            does if its size follows the batch's width. Where the loader's own widths cannot show
            that, `fn` is called once more, on a batch of filler with another width.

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
    pipeline, order = loader.pipeline, loader.pipeline.ordering.order
    if not isinstance(order, BlockShuffle):  # only a shuffle puts rows of one length together
        order = "shuffle" if len(pipeline.shapes.shapes) > 1 else "sequential"
    ordering = pipeline.ordering._replace(order=order, drop_last=False)
    timeline = pipeline.make_timeline(ordering, take_turns=False)
    shapes, gather = pipeline.shapes, pipeline.placement.gather
    evidence = Evidence()
    axes: Sequence[TimeAxes] = ()  # for each result, once they are known
    pieces: list[list[Piece]] = []
    with contextlib.closing(loader.first_epoch(timeline)) as batches:
        for host, batch in Progress(batches, desc="predict"):
            widths, layout = host.shape.widths, _layout(pipeline, host)
            padding = _padding(shapes, batch, layout)  # first, since fn may donate the batch
            result = gather(fn(batch))
            leaves, tree = jax.tree.flatten(result)
            whole: Any = layout if pipeline.placement.mesh is None else gather(layout)
            rows = whole.bookkeeping[:, ROWS]
            _check_rows(leaves, len(rows))
            if per_token is not None:
                axes = stated_time_axes(per_token, result, shapes, widths)
            if shapes.packed:
                pairs = itertools.zip_longest(leaves, axes)
                pieces.append([_unpacked(*pair, rows, whole["length"], *widths) for pair in pairs])
                continue
            if widths and not axes:
                evidence.add(widths, leaves)
            real = rows[:, 0] >= 0
            needed = any(size in widths for leaf in leaves for size in leaf.shape[1:])
            kept = (
                [own.reshape(-1, own.shape[-1])[real] for own in gather(padding)] if needed else []
            )
            pieces.append([Piece(rows[real, 0], leaf[real], kept) for leaf in leaves])
    if not axes and any(own.any() for step in pieces for p in step[:1] for own in p.padding):
        axes = evidence.time_axes(
            shapes.options.multiple_of, lambda other: fn(_filler(pipeline, host.shape, other))
        )
    by_leaf = zip(zip(*pieces, strict=True), axes or [{}] * len(leaves), strict=True)
    size, left = pipeline.description.size, shapes.options.padding_side == "left"
    return jax.tree.unflatten(tree, [_assembled(*pair, size, left) for pair in by_leaf])


def _layout(pipeline: Pipeline, host: HostBatch) -> Batch:
    """Returns the batch of all hosts with only its rows and lengths, which a transform may drop."""
    lengths = {n: host.fields[n] for names in pipeline.collator.length_fields for n in names}
    batch = Batch(lengths, host.bookkeeping, None, pipeline.transfer.paddings.get(host.shape))
    if pipeline.placement.mesh is None:
        return batch
    return pipeline.placement.reconcile(pipeline.placement.put(batch, host.shape.rows))


def _padding(shapes: Shapes, batch: Any, layout: Batch) -> list[Bool[Array, "..."]]:
    """Marks the padding along each length axis. A transform's own mask comes first."""
    own = batch if isinstance(batch, Batch) and batch.padding else layout
    with jax.transfer_guard_host_to_device("allow"):
        return [] if shapes.packed else [~own.mask_of(names[0]) for names in shapes.axes]


def _filler(pipeline: Pipeline, like: BatchShape, widths: Widths) -> Any:
    """Returns what the loader would yield for a batch with no real row, at these widths."""
    shapes, transfer = pipeline.shapes, pipeline.transfer
    slots = Slots.empty(len(pipeline.placement.slots(like.rows)), 1)
    reader = Reader(Collator(pipeline.source, pipeline.schema, shapes), False)
    host = reader.filler(BatchShape(like.rows, widths), slots)
    by_name = sorted((n, w) for names, w in zip(shapes.axes, widths, strict=True) for n in names)
    padding = transfer.paddings[like]._replace(widths=tuple(by_name))
    batch = Batch(host.fields, host.bookkeeping, None, padding, transfer.counted)
    with jax.transfer_guard_host_to_device("allow"):
        return jax.jit(transfer.finish)(pipeline.placement.put(batch, like.rows))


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
    shape = np.max([piece.values.shape[1:] for piece in pieces], axis=0).astype(int).tolist()
    result = np.zeros((size, *shape), pieces[0].values.dtype)
    missing = np.ones(result.shape, bool)
    for rows, values, padding in pieces:
        absent: Any = np.ma.getmask(values)
        for axis, length_axis in axes.items() if padding else ():
            others = [other for other in range(1, values.ndim) if other != axis]
            absent = absent | np.expand_dims(padding[length_axis], others)
        sizes = zip(values.shape[1:], shape, strict=True)
        place: Any = rows, *(slice(most - own, None) if left else slice(own) for own, most in sizes)
        result[place], missing[place] = values, absent
    return np.ma.array(result, mask=missing) if missing.any() else result
