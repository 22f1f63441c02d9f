"""Reads a whole source into the arrays of a `Resident`, if it will fit."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Bool, Int64

from jaxbatch.device.resident import Resident, ResidentSettings
from jaxbatch.device.traced_orders import TracedMixture, TracedOrder
from jaxbatch.limits import usable_memory
from jaxbatch.loader.delivery import Report
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.plan.slots import Slots, Steps
from jaxbatch.plan.timeline import Timeline
from jaxbatch.progress import Progress
from jaxbatch.read.reader import HostBatch
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.storage.buffers import aligned_empty

_ROWS_READ_TWICE = 16

Room = list[Int64[np.ndarray, " rows"]]  # the frames that each row needs, on each length axis


def load_onto_device(pipeline: Pipeline, timeline: Timeline, report: Report) -> Resident:
    """Reads every row into a `Resident`. Those that are masked go to `report`."""
    shapes, schema, transfer = pipeline.shapes, pipeline.schema, pipeline.transfer
    schedule, sharding = timeline.epoch_of(0).schedule, pipeline.placement.sharding
    with pipeline.on_all_hosts() as facts:
        if not timeline.is_uniform or timeline.origin is not None:
            raise ValueError(
                "resident() needs epochs that are all alike, and this run's weights or batch size "
                "change. Loop over the loader on the host."
            )
        transfer.check_types()
        room = _room_for_rows(shapes, pipeline.description.size)
        order = (
            TracedOrder.of(schedule, pipeline.ordering.seed)
            if isinstance(schedule, Schedule)
            else TracedMixture.of(schedule)
        )
        arrays = _allocate(pipeline, room)
        valid = _fill(arrays, pipeline, room, report)
        facts["masked rows"] = digest([np.flatnonzero(~valid)])
    frames = {name: arrays.pop(name) for name in schema.time_axes}
    settings = ResidentSettings(
        shapes.shapes[0].rows,
        schedule.steps(0),
        transfer.padding(shapes.shapes[0].widths),
        transfer.counted,
        shapes.options.too_long == "crop",
        sharding,
        pipeline.placement.layout,
        transfer.resident_finish(),
    )
    firsts = [(own.cumsum() - own).astype(np.int32) for own in room]
    starts: Any = {n: own for names, own in zip(shapes.axes, firsts, strict=True) for n in names}
    fills: Any = {name: schema.fills[name] for name in frames}
    masked: Any = None if valid.all() else valid
    resident = Resident(order, arrays, frames, starts, fills, masked, settings)
    with jax.transfer_guard_host_to_device("allow"):
        return _replicate(resident, sharding)


def _room_for_rows(shapes: Shapes, rows: int) -> Room:
    """Returns the frames to keep of each row, or raises if a `Resident` cannot hold them."""
    if shapes.packed or len(shapes.shapes) > 1:
        kind = "is packed" if shapes.packed else f"has {len(shapes.shapes)} widths"
        raise ValueError(
            f"resident() needs one sequence a row and one width, and this loader {kind}. Make it "
            "with buckets=1, or loop over it on the host."
        )
    if shapes.pieces() is not None:
        raise ValueError(
            'resident() holds whole rows, and too_long="split" cuts these into pieces. Use "crop", '
            "or loop over the loader on the host."
        )
    crop, room = shapes.options.too_long == "crop", []
    if shapes.lengths is None and crop:
        raise ValueError('resident() with too_long="crop" needs lengths. Give the source them.')
    for axis, width in enumerate(shapes.shapes[0].widths):
        lengths = np.broadcast_to(width if shapes.lengths is None else shapes.lengths[axis], rows)
        room.append(np.minimum(lengths, MAX_SIZE if crop else width).astype(np.int64))
        if room[-1].sum() > MAX_SIZE - width:
            raise ValueError(
                f"resident() holds at most {MAX_SIZE:,} frames or tokens, and this source has "
                f"{room[-1].sum():,}. Loop over the loader on the host."
            )
    return room


def _allocate(pipeline: Pipeline, room: Room) -> Fields:
    """Returns an empty array for each field's rows or frames, or raises if they would not fit."""
    rows, schema, axes = pipeline.description.size, pipeline.schema, pipeline.shapes.axes
    frames = {
        n: max(int(own.sum()), 1) for names, own in zip(axes, room, strict=True) for n in names
    }
    kinds = {
        name: ((frames.get(name, rows), *(s for s in shape if s is not None)), schema.dtypes[name])
        for name, shape in schema.shapes.items()
    }
    kinds |= dict.fromkeys(pipeline.collator.added, ((rows,), np.dtype(np.int32)))
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values())
    if size > (free := _free_bytes(pipeline.placement.sharding)):
        raise ValueError(
            f"The data takes {size:,} bytes, and a device has room for {free:,}. Loop over the "
            "loader on the host, which needs room only for a few batches."
        )
    return {name: aligned_empty(*kind) for name, kind in kinds.items()}


def _fill(
    arrays: Fields, pipeline: Pipeline, room: Room, report: Report
) -> Bool[np.ndarray, " rows"]:
    """Reads the source in turn, as the loader would, and returns which rows could be read."""
    shapes, valid = pipeline.shapes, np.zeros(pipeline.description.size, bool)
    filled = [0] * len(room)  # the frames on each axis
    for rows, host in _chunks(pipeline, room):
        report(host.errors)
        valid[rows] = host.rows[:, 0] >= 0
        for name in arrays.keys() - pipeline.schema.time_axes.keys():
            arrays[name][rows] = host.fields[name]
        for axis, (names, width) in enumerate(zip(shapes.axes, host.shape.widths, strict=True)):
            times, counts = np.arange(width)[None], room[axis][rows]
            slots, times = np.nonzero(times < counts[:, None])
            if shapes.options.padding_side == "left":
                times = (times - host.fields[shapes.length_fields(axis)[0]][slots]) % width
            for name in names:
                frames = np.moveaxis(host.fields[name], pipeline.schema.time_axes[name] + 1, 1)
                arrays[name][filled[axis] : filled[axis] + len(slots)] = frames[slots, times]
            filled[axis] += len(slots)
    return valid


def _chunks(pipeline: Pipeline, room: Room) -> Iterator[tuple[Rows, HostBatch]]:
    """Yields the source in chunks, and raises if its rows change from epoch to epoch."""

    def read(rows: Rows, epoch: int) -> HostBatch:
        shape = BatchShape(len(rows), tuple(max(int(own[rows].max()), 1) for own in room))
        slots = Slots(rows.astype(np.int32)[:, None], Request.of(rows, epoch=epoch).keys[:, None])
        (done,) = pipeline.prefetcher.reads([Steps(0, [shape], slots, [0, len(rows)])], ahead=False)
        if done.error is not None:
            raise done.error
        return done.batches[0]

    def values(host: HostBatch) -> str:
        return digest(array for name, array in sorted(host.fields.items()) if name != "start")

    # A chunk is padded to its longest row, which could be the longest of all.
    widest = pipeline.collator.slot_bytes([int(own.max()) for own in room])
    scan = Scan(range(pipeline.description.size))
    with Progress(total=pipeline.description.size, desc="Loading") as bar:
        for rows in scan:
            host = read(rows, 0)
            # A data set may also be random by itself, which its first rows will show.
            check = pipeline.description.random_stages or rows[0] < _ROWS_READ_TWICE
            if check and values(read(rows, 1)) != values(host):
                raise ValueError(
                    "resident() holds each row once, but this source's rows change from epoch to "
                    "epoch, as with a random crop. Move that work into transform, with batch.rngs."
                )
            yield rows, host
            scan.note_bytes(int(widest * len(rows)))
            bar.update(len(rows))


def _free_bytes(sharding: Sharding | None) -> int:
    """Returns the most data that fits on each device, and in the host's memory on its way there."""
    devices = (
        jax.device_put(np.int32(0)).devices() if sharding is None else sharding.addressable_devices
    )
    stats = [device.memory_stats() or {} for device in devices]
    free = [
        own["bytes_limit"] - own.get("bytes_in_use", 0) for own in stats if "bytes_limit" in own
    ]
    # CPU devices state no limit, and each keeps its copy in the process's own memory.
    return min(*free, usable_memory()) if free else usable_memory() // len(devices)


def _replicate(tree: Any, sharding: Sharding | None) -> Any:
    """Puts the whole of each array on every device."""
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(tree, sharding)
    whole = sharding.update(spec=PartitionSpec())
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, whole, a.__getitem__), tree)
