"""Finds each row's samples and rate, for `Audio` of a source whose sound is already decoded."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_inexact, is_numeric
from jaxbatch.columns.ragged import format_shape
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.audio import recordings
from jaxbatch.formats.audio.containers import is_audio
from jaxbatch.formats.audio.recordings import MAX_RATE, MIN_RATE, AudioHeader, Compact
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.media.encoded import ReplacedField

_RATE = "sampling_rate"
_USUAL_NAME = re.compile(r"audio|(.*[/.])?array")


class Sampled(NamedTuple):
    """One row's sound. `name` is for messages, and `samples` is `None` if they were not read."""

    name: str
    rate: Any
    frames: int
    samples: np.ndarray | None = None

    def header(self) -> AudioHeader:
        """Raises `DataError` if the row has no samples, or a rate that cannot be one."""
        rate = self.rate
        if not (isinstance(rate, int | float) and MIN_RATE <= rate <= MAX_RATE and rate % 1 == 0):
            raise DataError(
                f"{self.name} has the {_RATE} {rate!r:.60}, which is not a whole number of Hz from "
                f"{MIN_RATE} to {MAX_RATE:,}. Correct or remove the row."
            )
        if not self.frames:
            raise DataError(f"{self.name} has no samples. Correct or remove the row.")
        return AudioHeader(int(rate), 1, self.frames, True)

    def decode(self, header: AudioHeader, start: int, stop: int) -> Compact:
        """Returns these frames, as a file of the same samples would decode."""
        assert self.samples is not None
        if (self.rate, self.frames) != (header.rate, header.frames):
            raise SourceError(
                f"{self.name} has {self.frames:,} samples at {self.rate!r} Hz, but had "
                f"{header.frames:,} at {header.rate} when the source was made. Keep those the same."
            )
        return recordings.from_array(self.name, self.samples[start:stop])


class SampleField(ReplacedField):
    """The field of a source that holds samples, with the field of their rate.

    Args:
        rows: A few of the source's rows.
        name, rate: The two fields.
    """

    def __init__(
        self, inner: BaseSource, rows: Sequence[dict[str, Any]], name: str, rate: str
    ) -> None:
        super().__init__(inner, rows[0], name, [name, rate], "audio")
        self._rate, samples = rate, rows[0][name]
        if not (isinstance(samples, np.ndarray) and samples.ndim == 1 and _is_sound(samples.dtype)):
            is_array = isinstance(samples, np.ndarray) and is_numeric(samples.dtype)
            found = f"{samples.dtype}{format_shape(samples.shape)}" if is_array else repr(samples)
            raise ValueError(
                f"Field {name!r} must hold one channel as a list of floats or of 16-bit samples, "
                f"but a row has {found:.60}. Average the channels or scale the samples first, as "
                "with jb.map_rows."
            )
        # Its length in every row, if it has one.
        self._frames = None if name in inner.description.time_axes else len(samples)

    def measured(self, rows: Rows) -> list[Sampled]:
        """Returns each row's rate and length. It reads samples only if nothing knows the length."""
        known = (self._inner.description.lengths or {}).get(self.name)
        if known is None and self._frames is None:
            return self.sounds_and_others(Request.of(rows, ()))[0]
        frames = np.full(len(rows), self._frames) if known is None else known[rows]
        rates = fetch_rows(self._inner, Request.of(rows, [self._rate]))[self._rate]
        return [*map(Sampled, self._names(rows), rates.tolist(), frames.tolist())]

    def sounds_and_others(self, request: Request) -> tuple[list[Sampled], Fields]:
        """Returns each row's sound, and the other fields that are wanted."""
        fields, others = self.read(request, self.replaced)
        samples, rates = list(fields[self.name]), fields[self._rate].tolist()
        return [*map(Sampled, self._names(request.rows), rates, map(len, samples), samples)], others

    def _names(self, rows: Rows) -> list[str]:
        return [*map(self._inner.description.name_of, rows.tolist())]


def sample_field(
    inner: BaseSource, rows: Sequence[dict[str, Any]], field: str | None
) -> SampleField | None:
    """Returns the field of samples that is meant, or `None` if the sound is in encoded files."""
    names = rows[0].keys()
    if field is not None:
        meant = [name for name in (f"{field}/array", field) if name in names]
    elif any(isinstance(v, bytes) and is_audio(v) for row in rows for v in row.values()):
        return None
    else:
        meant = [
            name for name in names if _USUAL_NAME.fullmatch(name) or f"{name}/{_RATE}" in names
        ]
        meant = [name for name in meant if _rate_of(name, names) or name.startswith("audio")]
    meant = [name for name in meant if isinstance(rows[0][name], np.ndarray | list)]
    if len(meant) > 1:
        raise ValueError(
            f"The audio could be in any of {arguments.listed(meant)}. Choose one with field=."
        )
    if not meant:
        return None
    if (rate := _rate_of(meant[0], names)) is None:
        raise ValueError(
            f"Field {meant[0]!r} holds samples, but the source has no {_RATE!r} beside it, only "
            f"{arguments.listed(names)}. Add that column, or name it in fields."
        )
    return SampleField(inner, rows, meant[0], rate)


def _rate_of(name: str, names: Collection[str]) -> str | None:
    """Finds the rate under the samples' name, as TFDS has it, or in their struct or their row."""
    outer = name[: max(map(name.rfind, "/.")) + 1]
    return next((rate for rate in (f"{name}/{_RATE}", outer + _RATE, _RATE) if rate in names), None)


def _is_sound(dtype: np.dtype) -> bool:
    """Whether it is a type of real numbers, or one that holds all 16-bit samples."""
    return dtype.itemsize > 1 if dtype.kind == "i" else is_inexact(dtype) and dtype.kind != "c"
