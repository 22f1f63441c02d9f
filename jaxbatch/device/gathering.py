"""Gathers and pads rows inside the jitted call, from fields that a CPU can read in place.

The host then sends only where each row lies, and a light transform needs no copy of the rows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Shaped

from jaxbatch.device.batch import Batch
from jaxbatch.device.sharing import flat_on_device
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.shapes import Shapes
from jaxbatch.read.schema import Schema
from jaxbatch.sources.ragged import Shape, with_time
from jaxbatch.sources.stores import Store
from jaxbatch.storage.buffers import ALIGNMENT

# Of a field in a batch. A worker copies less in no time, and more while the user's step runs.
_GATHERED_BYTES = range(2**15, 2**21)
_MIN_ROW_BYTES = 64


class Layout(NamedTuple):
    """Where in a flat array a field's entries begin, and what its rows are like."""

    offset: int
    shape: Shape


class Stored(NamedTuple):
    """The fields to gather. The flat arrays are arguments of the call, in the layouts' order."""

    layouts: dict[str, Layout]
    arrays: list[jax.Array]


def choose_stored(
    stores: Mapping[str, Store], schema: Schema, shapes: Shapes, transformed: bool
) -> Stored:
    """Shares with JAX the fields that it gathers faster than the host does."""
    stored, (rows, widths) = Stored({}, []), shapes.shapes[-1]
    if shapes.packed or shapes.options.padding_side == "left":
        return stored
    width_of = {name: w for names, w in zip(shapes.axes, widths, strict=True) for name in names}
    for name, (entries, spare) in stores.items():
        if name not in schema.shapes or not _is_plain(entries, schema.dtypes[name]):
            continue
        shape, width = schema.shapes[name], width_of.get(name, 0)
        size = math.prod(with_time(shape, width)) * entries.itemsize
        # With no transform, rows of one size that the host has gathered need no call at all.
        fits = spare >= width and not schema.fills[name] if name in width_of else transformed
        pays = fits and size >= _MIN_ROW_BYTES and rows * size in _GATHERED_BYTES
        if pays and (shared := flat_on_device(entries)):
            stored.layouts[name] = Layout(shared[1], shape)
            stored.arrays.append(shared[0])
    return stored


def gather(batch: Batch, name: str, layout: Layout, flat: Array) -> Shaped[Array, "batch ..."]:
    """Returns a field's rows, with zeros for padding. The batch holds their places instead."""
    (offset, shape), places = layout, batch[name]
    if None in shape:  # a window runs on into the next row, or into the spare values
        real = batch.mask_of(name)
        rows = _windows(flat, offset + places, real.shape[1])
    else:
        real, size = batch.valid[:, None], math.prod(with_time(shape, 0))
        rows = _windows(flat, offset + places * size, size)
    # Fused into a heavy transform, a gather is slower, and could change how a sum is rounded.
    rows = jnp.where(real, rows, flat.dtype.type(0))
    return jax.lax.optimization_barrier(rows).reshape(len(rows), *with_time(shape, rows.shape[1]))


def _windows(flat: Array, starts: Int32[Array, " n"], size: int) -> Shaped[Array, "n size"]:
    axes = jax.lax.GatherDimensionNumbers((1,), (), (0,))
    return jax.lax.gather(flat, starts[:, None], axes, (size,), mode="promise_in_bounds")


def _is_plain(entries: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the values need no cast or check, and an `int32` can count them."""
    laid_out = type(entries) is np.ndarray and entries.flags.c_contiguous and entries.flags.aligned
    typed = entries.dtype == dtype and dtype.kind in "iuf"
    return laid_out and typed and entries.size <= MAX_SIZE - ALIGNMENT
