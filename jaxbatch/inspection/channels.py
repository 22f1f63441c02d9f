"""Finds a field's axis of channels, and each one's mean and deviation."""

from collections.abc import Iterator

import numpy as np

from jaxbatch.inspection.found import Found, Report, values_of
from jaxbatch.sources.ragged import Shape
from jaxbatch.statistics.mean_std import mean_std


def mean_and_deviation(found: Found, name: str, field: Report, axis: int | None) -> Report | None:
    """Gives `mean_std` the stored values, which a loader might round to a narrower type."""
    shape, count = field["shape"], found.source.description.counted_by.get(name)
    if field["dtype"].startswith("complex") or 0 in shape:
        return None
    if None in shape and not _has_frames(found, name):
        return None
    free = [at for at, size in enumerate(shape, 1) if size is not None and not count]
    if axis is not None and free:
        axis = axis + len(shape) + 1 if axis < 0 else axis
        if axis not in free:
            raise ValueError(f"--channel-axis must be one of {free} for a batch of {name!r}.")
    elif (colours := image_channel_axis(shape)) is not None and None not in shape:
        axis = colours + 1
    else:
        table = len(shape) == 1 and field["dtype"].startswith("float")
        axis = free[0] if free and (table or None in shape) else None

    def batches() -> Iterator[np.ndarray]:
        for _, fields in (read for part in found.parts for read in found.reads(part)):
            values = values_of(fields[name])
            if count:
                values = values[np.arange(shape[0]) < fields[count][:, None]]
            yield values[None] if None in shape else values

    mean, std = mean_std(batches(), channel_axis=axis)
    return {"channel_axis": axis, "mean": mean.ravel().tolist(), "std": std.ravel().tolist()}


def image_channel_axis(shape: Shape) -> int | None:
    """Returns the axis of a row that seems to hold an image's colours."""
    axes = (axis for axis in (2, 0) if len(shape) == 3 and shape[axis] in (1, 3, 4))
    return next(axes, None)


def _has_frames(found: Found, name: str) -> bool:
    lengths = found.source.description.lengths[name]
    return any(lengths[found.rows(part)].any() for part in found.parts)
