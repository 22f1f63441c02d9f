"""Refuses a `float64` field whose values `float32` could not tell apart, such as timestamps."""

import contextlib
from collections.abc import Mapping

import numpy as np

from jaxbatch.casting import LARGE, merged_by_rounding
from jaxbatch.columns.ragged import Ragged
from jaxbatch.errors import SourceError
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.probing import Probe
from jaxbatch.sources.core.protocol import Request

_STRETCHES, _STRETCH_ROWS, _SAMPLE_BYTES = 4, 16, 2**24
_WHOLE_NUMBERS_END = 2**24  # past this, `float32` lacks some of them
_NARROW = 0.05  # of the values' size: some years, for timestamps


def check_precision(source: BaseSource, found: Probe, dtypes: Mapping[str, np.dtype]) -> None:
    """Reads a few stretches of neighbouring rows, if the rows tried so far hold large values."""
    narrowed = [n for n in dtypes if found.dtypes[n].char == "d" and dtypes[n] == np.float32]
    names = [n for n in narrowed if any((np.abs(row[n][0]) >= LARGE).any() for row in found.rows)]
    if not names:
        return
    row_bytes = max(sum(row[name].nbytes for name in names) for row in found.rows)
    count = min(max(_SAMPLE_BYTES // _STRETCHES // row_bytes, 1), _STRETCH_ROWS, len(source))
    rows = np.unique(spread(len(source) - count + 1, _STRETCHES)[:, None] + np.arange(count))
    samples: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for row in rows[:, None]:
        with contextlib.suppress(Exception):  # a bad row is reported at its own step
            fields = fetch_rows(source, Request.of(row, names))
            for name in (name for name in names if fields[name].shape[1:] == found.shapes[name]):
                values = fields[name]
                timed = isinstance(values, Ragged)
                samples[name].append(np.moveaxis(values[0], values.axis, 0) if timed else values)
    for name, parts in samples.items():
        timed = None in found.shapes[name]
        for sample in [*parts[: _STRETCHES * timed], *([np.concatenate(parts)] if parts else [])]:
            sample = sample.astype(np.float64)
            if found_at := merged_by_rounding(sample) or _crowded(sample, len(source)):
                raise SourceError(
                    f"Field {name!r} holds float64 values near {found_at[0]!r} that lie so close "
                    "together that the device's float32 would make many equal. Subtract an offset "
                    "first, such as the field's smallest value, or turn on jax_enable_x64. If "
                    "rounding does no harm, convert the field to float32 yourself."
                )


def _crowded(sample: np.ndarray, rows: int) -> list[float]:
    """Finds values whose column spans a narrow range, with fewer `float32` steps than rows.

    In shuffled data, the rows that would be merged are not neighbours.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        size, span = np.abs(sample).min(axis=0), np.ptp(sample, axis=0)
        narrow = (size >= _WHOLE_NUMBERS_END) & (span > 1e-14 * size) & (span < _NARROW * size)
        rounds = (sample.astype(np.float32) != sample).any(axis=0)
        crowded = narrow & rounds & (span < rows * np.spacing(size.astype(np.float32)))
    return np.asarray(sample[0])[crowded].tolist()
