"""Refuses a `float64` field whose values `float32` could not tell apart, such as timestamps."""

import contextlib
from collections.abc import Mapping

import numpy as np

from jaxbatch.casting import LARGE, merged_by_rounding
from jaxbatch.errors import SourceError
from jaxbatch.sources.access import spread
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.probing import Probe
from jaxbatch.sources.ragged import Ragged
from jaxbatch.sources.request import Request

_STRETCHES, _STRETCH_ROWS, _SAMPLE_BYTES = 4, 16, 2**24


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
            fields = source.serve(Request.of(row, names))
            for name in (name for name in names if fields[name].shape[1:] == found.shapes[name]):
                values = fields[name]
                timed = isinstance(values, Ragged)
                samples[name].append(np.moveaxis(values[0], values.axis, 0) if timed else values)
    for name, parts in samples.items():
        timed = None in found.shapes[name]
        for sample in [*parts[: _STRETCHES * timed], *([np.concatenate(parts)] if parts else [])]:
            if pair := merged_by_rounding(sample.astype(np.float64)):
                raise SourceError(
                    f"Field {name!r} holds float64 values such as {pair[0]!r} and {pair[1]!r}, "
                    "which would be equal in the device's float32. Subtract an offset first, such "
                    "as the field's smallest value, or turn on jax_enable_x64. If rounding does no "
                    "harm, convert the field to float32 yourself."
                )
