"""Runs a function over every row of a loader's source."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from jaxbatch.device.batch import Batch
from jaxbatch.loader.loader import Loader
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.progress import Progress
from jaxbatch.read.bookkeeping import ROWS
from jaxbatch.read.reader import HostBatch

Piece = tuple[Int32[np.ndarray, " n"], np.ndarray]  # some rows, and a result for each


def predict(fn: Callable[[Any], Any], loader: Loader) -> Any:
    """Returns `fn(batch)` for every row, as a pytree of NumPy arrays in the source's order.

    Each row is read once, whatever the loader's `order` and `drop_last`, and the loader's position
    stays as it is. Every host must call it, and gets the whole result.

    Args:
        fn: Takes what the loader yields, and returns arrays with an entry for each row of the
            batch. For a packed batch, they have one for each segment or for each token.
        loader: Results that differ in width between buckets are padded to the widest.
            Such a result is a masked array, as is one that lacks masked or dropped rows.

    >>> predict(lambda batch: 2 * batch["x"], jb.Loader({"x": [1, 2, 3]}, 2)).tolist()
    [2, 4, 6]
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
    pieces: list[list[Piece]] = []
    with contextlib.closing(loader.first_epoch(timeline)) as batches:
        for host, batch in Progress(batches, desc="predict"):
            leaves, tree = jax.tree.flatten(pipeline.placement.gather(fn(batch)))
            rows, lengths = _whole_batch(pipeline, host)
            pieces.append([_by_row(leaf, rows, lengths, host) for leaf in leaves])
    left = pipeline.shapes.options.padding_side == "left"
    size = pipeline.description.size
    return jax.tree.unflatten(tree, [_assembled(p, size, left) for p in zip(*pieces, strict=True)])


def _whole_batch(pipeline: Pipeline, host: HostBatch) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the rows in all hosts' slots and, if they are packed, their lengths."""
    fields = {"length": host.fields["length"]} if pipeline.shapes.packed else {}
    if pipeline.placement.mesh is None:
        return host.rows, fields.get("length")
    batch = pipeline.placement.put(Batch(fields, host.bookkeeping), host.shape.rows)
    whole = pipeline.placement.gather(pipeline.placement.reconcile(batch))
    return whole.bookkeeping[:, ROWS], whole.fields.get("length")


def _by_row(
    leaf: np.ndarray, rows: np.ndarray, lengths: np.ndarray | None, host: HostBatch
) -> Piece:
    real = rows >= 0
    if leaf.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"fn returned an array of shape {leaf.shape} for a batch of {len(rows):,} rows. Return "
            "a value for each row, and take means or sums of predict's result."
        )
    if lengths is None:
        return rows[real], leaf[real[:, 0]]
    segments, (width,) = rows.shape[1], host.shape.widths
    if leaf.shape[1:2] not in ((segments,), (width,)) or segments == width > 1:
        raise ValueError(
            f"fn returned an array of shape {leaf.shape} for a packed batch. Its second axis must "
            f"be either the {segments:,} segments or the {width:,} tokens, and if those are equal, "
            "lower max_segments."
        )
    if leaf.shape[1] == segments:
        return rows[real], leaf[real]
    starts, counts = (lengths.cumsum(axis=1) - lengths)[real], lengths[real]
    times = np.arange(counts.max(initial=0))
    tokens = leaf[np.nonzero(real)[0][:, None], np.minimum(starts[:, None] + times, width - 1)]
    absent = np.zeros(tokens.shape, bool)
    absent[times >= counts[:, None]] = True
    tokens[absent] = 0
    return rows[real], np.ma.array(tokens, mask=absent)


def _assembled(pieces: tuple[Piece, ...], size: int, left: bool) -> np.ndarray:
    shape = np.max([values.shape[1:] for _, values in pieces], axis=0).astype(int).tolist()
    result, missing = np.zeros((size, *shape), pieces[0][1].dtype), np.ones((size, *shape), bool)
    for rows, values in pieces:
        sizes = zip(values.shape[1:], shape, strict=True)
        place: Any = rows, *(slice(most - own, None) if left else slice(own) for own, most in sizes)
        result[place], missing[place] = values, np.ma.getmask(values)
    return np.ma.array(result, mask=missing) if missing.any() else result
