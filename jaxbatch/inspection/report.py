"""Reads every row that was found, and makes the report, which is what `--json` prints."""

import collections
import inspect
import os
from collections.abc import Callable, Iterator
from glob import glob
from typing import Any

import numpy as np

from jaxbatch.device.dtypes import device_dtype
from jaxbatch.errors import DataError
from jaxbatch.inspection import kinds
from jaxbatch.inspection.found import FileRows, Found
from jaxbatch.plan.least_padding import choose_widths
from jaxbatch.plan.packing import Packing
from jaxbatch.progress import Progress
from jaxbatch.read.schema import cast
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.ragged import Flat, Ragged, Shape
from jaxbatch.statistics.mean_std import mean_std

VERSION = 1
MAX_CLASSES = 100_000

Report = dict[str, Any]

_OPENERS: dict[str, Callable[..., None]] = {
    "sequences": kinds.open_sequences,
    "files": kinds.open_files,
    "tokens": kinds.open_tokens,
    "arrays": kinds.open_array_file,
}
_DATA_FIELD = {"sequences": "features", "files": "block", "tokens": "input_ids"}
_READ_BYTES = 2**22
_FAIR_PADDING = 0.1


def survey(
    path: str, kind: str | None, stats: bool, channel_axis: int | None, **options: Any
) -> tuple[Report, Found]:
    """Takes the command's flags. It raises only for bad usage: bad data goes into the report."""
    options = {name: value for name, value in options.items() if value is not None}
    kind = _checked_kind(path, kind, options)
    if channel_axis is not None and not stats:
        raise ValueError("--channel-axis has no use without --stats.")
    found = Found()
    report: Report = {"version": VERSION, "path": path, "kind": kind, "files": 0, "rows": 0}
    report |= dict.fromkeys(["fields", "classes", "lengths", "buckets", "packed", "stats", "code"])
    with found.blaming(path):
        _OPENERS[kind](found, path, **options)
        if found.source is not None:
            report |= _check(found)
    if report["rows"]:
        if hasattr(found.source, "lengths"):
            report |= _padding(found.lengths())
        report["code"] = _code(report, found)
    if report["rows"] and stats:
        others = [name for name in report["fields"] if name != found.label]
        with found.blaming(path):
            report["stats"] = {
                name: _stats(found, name, report["fields"][name], channel_axis)
                for name in ([_DATA_FIELD[kind]] if kind in _DATA_FIELD else others)
            }
    report |= {"files": found.files, "notes": found.notes}
    for key, causes in ("skipped", getattr(found.source, "skipped", {})), ("faults", found.faults):
        report[key] = [{"path": file, "cause": causes[file]} for file in sorted(causes)]
    return report, found


def image_channel_axis(shape: Shape) -> int | None:
    """Returns the axis of a row that seems to hold an image's colours."""
    axes = (axis for axis in (2, 0) if len(shape) == 3 and shape[axis] in (1, 3, 4))
    return next(axes, None)


def _checked_kind(path: str, kind: str | None, options: dict[str, Any]) -> str:
    for given in (path, options.get("labels") or None, options.get("mapping")):
        if given is not None and not (os.path.exists(given) or glob(given, recursive=True)):
            raise ValueError(f"{given!r} does not exist (the working folder is {os.getcwd()!r}).")
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"{path!r} is a pipe or a device. Name a file or a folder.")
    if kind is None and os.path.isfile(path) and kinds.is_text(path):
        raise ValueError(f"{path!r} is a corpus. {kinds.PREPARE} Then inspect OUT.")
    kind = kind or kinds.guess_kind(path)
    if kind == "arrays" and not os.path.isfile(path):
        raise ValueError(f"{path!r} is not a file. Name one .npy, .npz or HDF5 file.")
    if kind != "tokens" and not os.path.exists(path):
        raise ValueError(f"{path!r} is a pattern, which only shards may be. Name a folder.")
    for name in options:
        if name not in inspect.signature(_OPENERS[kind]).parameters:
            raise ValueError(f"--{name} does not apply to {kind}. Leave it out, or pass --kind.")
    return kind


def _check(found: Found) -> Report:
    """Reads and casts each file as a loader would, and keeps the good ones in `found.parts`."""
    classes: collections.Counter[int] = collections.Counter()
    good = []
    with Progress(total=len(found.source), desc="Checking", unit=" rows") as progress:
        for part in found.parts:
            with found.blaming(part.path):
                counts: collections.Counter[int] = collections.Counter()
                for rows, fields in _reads(found, part):
                    for name, field in fields.items():
                        _check_values(name, _flat(field), part.path)
                    if found.label is not None and len(counts) <= MAX_CLASSES:
                        seen, times = np.unique(_flat(fields[found.label]), return_counts=True)
                        counts.update(dict(zip(map(int, seen), times.tolist(), strict=True)))
                    progress.update(rows)
                if part.described and part.rows:
                    good.append(part)
                    classes.update(counts)
    found.parts = good
    if not good:
        return {}
    sample = found.source.read(np.array([good[0].rows.start]))
    names = dict(enumerate(getattr(found.source, "classes", None) or ()))
    ids = sorted({*classes, *(number for number, name in names.items() if name is not None)})
    return {
        "rows": sum(len(part.rows) for part in good),
        "fields": {
            name: {"shape": list(field.shape[1:]), "dtype": field.dtype.name}
            for name, field in sample.items()
        },
        "classes": [{"id": i, "name": names.get(i), "count": classes[i]} for i in ids]
        if 0 < len(ids) <= MAX_CLASSES
        else None,
    }


def _check_values(name: str, values: np.ndarray, path: str) -> None:
    try:
        values = cast(name, values, device_dtype(values.dtype))
    except DataError as error:
        raise DataError(f"In {path!r}: {error}") from None
    if values.dtype.kind not in "biu" and not np.isfinite(values).all():
        raise DataError(f"{path!r} has NaN or an infinity in {name!r}. Replace such values.")


def _reads(found: Found, part: FileRows) -> Iterator[tuple[int, Fields]]:
    """Yields a few megabytes at a time, going by the size of the rows so far."""
    start, most = part.rows.start, 1
    while start < part.rows.stop:
        rows = np.arange(start, min(start + most, part.rows.stop))
        fields = found.source.read(rows)
        yield len(rows), fields
        size = sum(field.nbytes for field in fields.values())
        start, most = start + len(rows), min(_READ_BYTES * len(rows) // (size + 1) + 1, 256 * most)


def _flat(field: Any) -> np.ndarray:
    if isinstance(field, Flat):  # consecutive rows lie end to end
        return field.values[field.starts[0] :][: field.lengths.sum()]
    return field[0] if isinstance(field, Ragged) else field  # a sequence is a file of one row


def _padding(lengths: np.ndarray) -> Report:
    total, buckets = int(lengths.sum(dtype=np.int64)), []
    for count in (1, 2, 4, 8, 16):
        widths = choose_widths(lengths, count)
        cells = int(np.array(widths)[np.searchsorted(widths, lengths)].sum())
        buckets.append({"buckets": count, "widths": list(widths), "padding": 1 - total / cells})
    width = widths[-1]
    rows = Packing(lengths, width).size
    points = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
    spread = np.percentile(lengths, list(points.values()), method="inverted_cdf").tolist()
    return {
        "lengths": dict(zip(points, spread, strict=True), mean=total / len(lengths), total=total),
        "buckets": buckets,
        "packed": {"width": width, "rows": rows, "padding": 1 - total / (rows * width)},
    }


def advised(buckets: list[Report]) -> Report:
    """Returns the entry with the fewest shapes to compile, of those with little padding."""
    return next((entry for entry in buckets if entry["padding"] <= _FAIR_PADDING), buckets[-1])


def _code(report: Report, found: Found) -> list[str]:
    size, remark = min(32, report["rows"]), ""
    options = f"batch_size={size}"
    if report["buckets"]:
        entry = advised(report["buckets"])
        options += f", buckets={entry['buckets']}"
        remark = f"  # {_padding_in_batches(found.lengths(), entry['widths'], size):.0%} padding"
    if "mlm_targets" in report["fields"]:
        options += ", transform=jb.mlm_inputs"
    elif report["kind"] == "tokens":
        found.notes.append("No masks are stored. To train on new ones, use jb.mask_tokens.")
    loader = f"loader = jb.Loader(source, {options}){remark}"
    return ["import jaxbatch as jb", f"source = {found.call}", loader]


def _padding_in_batches(lengths: np.ndarray, widths: list[int], batch_size: int) -> float:
    """Counts the leftovers that move up a bucket, and the last batch's filler."""
    ends = np.bincount(np.searchsorted(widths, lengths)).cumsum() // batch_size
    ends[-1] = -(-len(lengths) // batch_size)
    cells = int(np.diff(ends, prepend=0) @ widths) * batch_size
    return 1 - int(lengths.sum(dtype=np.int64)) / cells


def _stats(found: Found, name: str, field: Report, axis: int | None) -> Report | None:
    """Gives `mean_std` the stored values, which a loader might round to a narrower type."""
    shape, blocks = field["shape"], hasattr(found.source, "block_size")
    if field["dtype"].startswith("complex") or 0 in shape:
        return None
    if None in shape and not found.lengths().any():
        return None
    free = [at for at, size in enumerate(shape, 1) if size is not None and not blocks]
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
        for _, fields in (read for part in found.parts for read in _reads(found, part)):
            values = _flat(fields[name])
            if blocks:
                values = values[np.arange(shape[0]) < fields["length"][:, None]]
            yield values[None] if None in shape else values

    mean, std = mean_std(batches(), channel_axis=axis)
    return {"channel_axis": axis, "mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
