"""Describes the rows' lengths, and the padding that buckets or packing would leave."""

import numpy as np

from jaxbatch.inspection.found import Report
from jaxbatch.plan.least_padding import choose_widths
from jaxbatch.plan.packing import Packing

_FAIR_PADDING = 0.1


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
    """Counts the leftovers that move up a bucket, and the last batch's filler."""
    ends = np.bincount(np.searchsorted(widths, lengths)).cumsum() // batch_size
    ends[-1] = -(-len(lengths) // batch_size)
    cells = int(np.diff(ends, prepend=0) @ widths) * batch_size
    return 1 - int(lengths.sum(dtype=np.int64)) / cells
