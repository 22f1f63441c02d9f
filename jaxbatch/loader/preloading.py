"""Reads a whole source into the arrays of a `Resident`, if it will fit."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Bool, Int64

from jaxbatch.device.resident import Resident, Settings
from jaxbatch.device.traced_orders import TracedOrder
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.shapes import Sizing
from jaxbatch.progress import Progress
from jaxbatch.read.reader import RowError
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Fields, Rows
from jaxbatch.storage.buffers import aligned_empty

_READ_BYTES = 2**22

Report = Callable[[tuple[RowError, ...]], None]


def make_resident(pipeline: Pipeline, report: Report) -> Resident:
    """Reads every row. Those that are masked go to `report`."""
    rows, layout, sharding = len(pipeline.source), pipeline.layout, pipeline.placement.sharding
    with pipeline.together() as facts:
        layout.check_transferable()
        lengths = _kept_lengths(pipeline.sizing, rows)
        arrays = _allocate(pipeline, lengths)
        valid = _fill(arrays, pipeline, lengths, report)
        facts["masked rows"] = digest([np.flatnonzero(~valid)])
    frames = {name: arrays.pop(name) for name in layout.time_axes}
    settings = Settings(
        pipeline.batch_size,
        pipeline.schedule.steps_per_epoch,
        next(iter(pipeline.delivery.timings.values()), None),
        pipeline.sizing.too_long == "crop",
        sharding,
        pipeline.delivery.finish,
    )
    order = TracedOrder.of(pipeline.schedule.order, rows, pipeline.seed)
    starts: Any = None if lengths is None else (lengths.cumsum() - lengths).astype(np.int32)
    fills: Any = {name: layout.fills[name] for name in frames}
    masked: Any = None if valid.all() else valid
    return _replicate(Resident(order, arrays, frames, starts, fills, masked, settings), sharding)


def _kept_lengths(sizing: Sizing, rows: int) -> Int64[np.ndarray, " rows"] | None:
    """Returns the frames that each row needs room for, or raises if it cannot be resident."""
    if sizing.packed or len(sizing.widths) > 1:
        kind = "is packed" if sizing.packed else f"has {len(sizing.widths)} widths"
        raise ValueError(
            f"resident() needs one sequence a row and one width, and this loader {kind}. Make it "
            "with buckets=1, or loop over it on the host."
        )
    if not sizing.widths:
        return None
    if sizing.lengths is None and sizing.too_long == "crop":
        raise ValueError('resident() with too_long="crop" needs lengths. Give the source them.')
    lengths = np.broadcast_to(sizing.widths[0] if sizing.lengths is None else sizing.lengths, rows)
    limit = MAX_SIZE if sizing.too_long == "crop" else sizing.widths[0]
    lengths = np.minimum(lengths, limit).astype(np.int64)
    if lengths.sum() > MAX_SIZE - sizing.widths[0]:
        raise ValueError(
            f"resident() holds at most {MAX_SIZE:,} frames or tokens, and this source has "
            f"{lengths.sum():,}. Loop over the loader on the host."
        )
    return lengths


def _allocate(pipeline: Pipeline, lengths: Int64[np.ndarray, " rows"] | None) -> Fields:
    """Returns an empty array for each field, with a row's or else a frame's shape."""
    rows, layout = len(pipeline.source), pipeline.layout
    frames = 0 if lengths is None else max(int(lengths.sum()), 1)
    kinds = {
        name: (
            (frames if None in shape else rows, *(size for size in shape if size is not None)),
            layout.fills[name].dtype,
        )
        for name, shape in layout.shapes.items()
    }
    kinds |= {} if lengths is None else {"length": ((rows,), np.dtype(np.int32))}
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values())
    if size > (room := _room_on(pipeline.placement.sharding)):
        raise ValueError(
            f"The data takes {size:,} bytes, and a device has room for {room:,}. Loop over the "
            "loader on the host, which needs room only for a few batches."
        )
    return {name: aligned_empty(*kind) for name, kind in kinds.items()}


def _fill(
    arrays: Fields, pipeline: Pipeline, lengths: Int64[np.ndarray, " rows"] | None, report: Report
) -> Bool[np.ndarray, " rows"]:
    """Reads the source in turn, as the loader would, and returns which rows could be read."""
    valid, axes, at = np.zeros(len(pipeline.source), bool), pipeline.layout.time_axes, 0
    row_bytes = sum(array.nbytes for array in arrays.values()) / len(valid)
    row_bytes *= 1 if lengths is None else lengths.max() / max(lengths.mean(), 1)  # when padded
    for part in _parts(len(valid), int(_READ_BYTES / max(row_bytes, 1))):
        counts = 0 * part if lengths is None else lengths[part]
        width = 0 if lengths is None else max(int(counts.max()), 1)
        tags = np.zeros((len(part), 3), np.int32)
        tags[:, 0] = part
        host = pipeline.reader.read_alone(0, tags, width)
        report(host.errors)
        valid[part] = tags[:, 0] >= 0
        for name, array in arrays.items():
            if name in axes:
                frames = np.moveaxis(host.fields[name], axes[name] + 1, 1)
                array[at : at + counts.sum()] = frames[np.arange(width) < counts[:, None]]
            else:
                array[part[0] : part[-1] + 1] = host.fields[name]
        at += counts.sum()
    return valid


def _room_on(sharding: Sharding | None) -> int:
    """Returns the free bytes on each device that would hold the data."""
    devices = jax.device_put(0).devices() if sharding is None else sharding.addressable_devices
    rooms = []
    for device in devices:
        stats = device.memory_stats() or {}
        if "bytes_limit" in stats:
            rooms.append(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
    with contextlib.suppress(AttributeError, ValueError):  # where the system does not say
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        rooms.append(memory // (1 if rooms else len(devices)))
    return min(rooms, default=2**63)


def _replicate(tree: Any, sharding: Sharding | None) -> Any:
    """Puts the whole of each array on every device."""
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(tree, sharding)
    whole = sharding.update(spec=PartitionSpec())
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, whole, a.__getitem__), tree)


def _parts(rows: int, most: int) -> Iterator[Rows]:
    most = min(max(most, 1), 2**14)
    with Progress(total=rows, desc="Loading") as bar:
        for start in range(0, rows, most):
            yield (part := np.arange(start, min(start + most, rows)))
            bar.update(len(part))
