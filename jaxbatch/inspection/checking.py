"""Reads every row as a loader would, and works out the figures: classes, lengths and statistics."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.device.placement import device_dtype
from jaxbatch.errors import DataError
from jaxbatch.inspection.dataset import Dataset, FileRows, Report
from jaxbatch.limits import usable_cores
from jaxbatch.plan.least_padding import choose_widths
from jaxbatch.plan.packing import Packing
from jaxbatch.progress import Progress
from jaxbatch.read.schema import cast
from jaxbatch.statistics.mean_std import mean_std
from jaxbatch.threads import thread_map

_MOST_CLASSES = 100_000
_FILES_AT_A_TIME = 1024  # each has its own count of classes until they are added up
_FAIR_PADDING = 0.1

Counts = collections.Counter[int]


def check(data: Dataset) -> Report:
    """Keeps the good files in `data.files`, and returns their rows, fields and classes."""
    description, good, total, classes = data.source.description, [], 0, Counts()
    threads = 1 if description.exact else usable_cores()  # only decoding gains from more
    with Progress(total=description.size, desc="Checking", unit=" rows") as bar:
        for start in range(0, len(data.files), _FILES_AT_A_TIME):
            files = data.files[start : start + _FILES_AT_A_TIME]
            results = thread_map(lambda file: _check_file(data, file, bar), files, threads)
            for file, (rows, counts) in zip(files, results, strict=True):
                if rows and file.described:
                    good.append(file)
                    total += rows
                    classes.update(counts)
    data.files = good
    if not good:
        return {}
    _, sample = next(data.reads(good[0]))
    numeric = {name: field for name, field in sample.items() if is_numeric(field.dtype)}
    # A table's classes may be numbers, and the report's are text.
    names = {i: str(name) for i, name in enumerate(description.classes or ()) if name is not None}
    listed = [
        {"id": i, "name": names.get(i), "count": classes[i]} for i in sorted({*classes, *names})
    ]
    return {
        "rows": total,
        "fields": {
            name: {"shape": list(field.shape[1:]), "dtype": field.dtype.name}
            for name, field in numeric.items()
        },
        "host_fields": sorted(sample.keys() - numeric.keys()),
        "classes": listed if data.label and 0 < len(listed) <= _MOST_CLASSES else None,
    }


def _check_file(data: Dataset, file: FileRows, bar: Progress) -> tuple[int, Counts]:
    """Returns the count of rows and of each class in a good file, and none for a bad one."""
    total, counts = 0, Counts()
    with data.blaming(file.path):
        for rows, fields in data.reads(file):
            values = {n: _joined(f) for n, f in fields.items() if is_numeric(f.dtype)}
            for name, own in values.items():
                _check_values(name, own, file.path)
            if data.label is not None and len(counts) <= _MOST_CLASSES:
                seen, times = np.unique(values[data.label], return_counts=True)
                counts.update(dict(zip(map(int, seen), times.tolist(), strict=True)))
            total += len(rows)
            bar.update(len(rows))
        return total, counts
    return 0, Counts()


def _check_values(name: str, values: np.ndarray, path: str) -> None:
    try:
        values = cast(name, values, device_dtype(values.dtype))
    except DataError as error:
        raise DataError(f"In {path!r}: {error}") from None
    if values.dtype.kind not in "biu" and not np.isfinite(values).all():
        raise DataError(f"{path!r} has NaN or an infinity in {name!r}. Replace such values.")


def _joined(field: Any) -> np.ndarray:
    """Joins a variable-length field's rows along time. Other fields are returned as they are."""
    shape = field.shape[1:]
    return np.concatenate(list(field), shape.index(None)) if None in shape else field


def percentiles(values: np.ndarray) -> Report:
    """Returns a few of the values, from the least to the most, and their mean and total."""
    points = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
    spread = np.percentile(values, list(points.values()), method="inverted_cdf").tolist()
    total = values.sum(dtype=np.result_type(values, np.int64)).item()
    return dict(zip(points, spread, strict=True), mean=total / len(values), total=total)


def describe_lengths(lengths: np.ndarray, packs: bool) -> Report:
    """Returns the report's `lengths`, `buckets` and, if the rows are such as to pack, `packed`."""
    spread, buckets, packed = percentiles(lengths), [], None
    total = spread["total"]
    for count in (1, 2, 4, 8, 16):
        widths = choose_widths(lengths, count)
        cells = int(np.array(widths)[np.searchsorted(widths, lengths)].sum())
        buckets.append({"buckets": count, "widths": list(widths), "padding": 1 - total / cells})
    if packs:
        rows = Packing(lengths, width := widths[-1]).size
        packed = {"width": width, "rows": rows, "padding": 1 - total / (rows * width)}
    return {"lengths": spread, "buckets": buckets, "packed": packed}


def advised(buckets: list[Report]) -> Report:
    """Returns the entry with the fewest shapes to compile, of those with little padding."""
    return next((entry for entry in buckets if entry["padding"] <= _FAIR_PADDING), buckets[-1])


def padding_in_batches(lengths: np.ndarray, widths: list[int], batch_size: int) -> float:
    """Returns a loader's padding, with the leftovers that move up a bucket and the last filler."""
    ends = np.bincount(np.searchsorted(widths, lengths)).cumsum() // batch_size
    ends[-1] = -(-len(lengths) // batch_size)
    cells = int(np.diff(ends, prepend=0) @ widths) * batch_size
    return 1 - int(lengths.sum(dtype=np.int64)) / cells


def mean_and_deviation(data: Dataset, name: str, field: Report, axis: int | None) -> Report | None:
    """Returns a field's entry of `stats`, from its stored values, which a loader might round."""
    shape, count = field["shape"], data.source.description.counted_by.get(name)
    if field["dtype"].startswith("complex") or 0 in shape:
        return None
    if None in shape and not data.lengths()[name].any():
        return None
    free = [at for at, size in enumerate(shape, 1) if size is not None and not count]
    if axis is not None and free:
        axis = axis + len(shape) + 1 if axis < 0 else axis
        if axis not in free:
            raise ValueError(f"--channel-axis must be one of {free} for a batch of {name!r}.")
    elif (colours := colour_axis(shape)) is not None and None not in shape:
        axis = colours + 1
    else:
        is_vector = len(shape) == 1 and field["dtype"].startswith("float")
        axis = free[0] if free and (is_vector or None in shape) else None

    def batches() -> Iterator[np.ndarray]:
        for _, fields in (read for file in data.files for read in data.reads(file)):
            values = _joined(fields[name])
            if count:
                values = values[np.arange(shape[0]) < fields[count][:, None]]
            yield values[None] if None in shape else values

    mean, std = mean_std(batches(), channel_axis=axis)
    return {"channel_axis": axis, "mean": mean.ravel().tolist(), "std": std.ravel().tolist()}


def colour_axis(shape: Sequence[int | None]) -> int | None:
    """Returns the axis of a row that seems to hold an image's colours."""
    return next((axis for axis in (2, 0) if len(shape) == 3 and shape[axis] in (1, 3, 4)), None)
