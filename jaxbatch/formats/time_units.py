"""Turns netCDF's times, which are numbers in units such as "hours since 2020-01-01", into dates."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.extras import extra

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_TICKS = "microseconds since 1970-01-01"
_MOST_TICKS = 2**62
_SOME_NUMBERS = np.array([0, 1])


@dataclasses.dataclass(frozen=True)
class TimeUnits:
    """A variable's attributes `units` and `calendar`."""

    units: str
    calendar: str

    def __str__(self) -> str:
        return f"{self.units!r} in the calendar {self.calendar!r}"

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """Returns `datetime64`, or cftime's dates if the calendar is a climate model's."""
        with extra("netcdf", "Reading netCDF's times as dates"):
            import cftime

        missing = np.ma.getmaskarray(np.ma.masked_invalid(numbers))
        present = np.where(missing, 0, np.ma.getdata(numbers))
        origin, after_one = cftime.num2date([0, 1], self.units, self.calendar)
        if self.calendar not in _REAL_CALENDARS:  # which may have a 30th of February
            dates = np.array(cftime.num2date(present, self.units, self.calendar), object)
            return np.where(missing, np.array(None), dates)
        first, second = (int(cftime.date2num(date, _TICKS)) for date in (origin, after_one))
        if np.abs(present.astype(float)).max(initial=0) * (second - first) > _MOST_TICKS:
            raise DataError(f"{present.max()} {self.units} is no date. Mark it as missing.")
        whole, part = np.divmod(present, 1)
        ticks = whole.astype(np.int64) * (second - first) + first
        ticks += np.rint(part.astype(float) * (second - first)).astype(np.int64)
        return np.where(missing, np.datetime64("NaT", "us"), ticks.astype("M8[us]"))


def time_units_of(attrs: Mapping[str, Any]) -> TimeUnits | None:
    """Returns the units of a variable that counts time since a date."""
    given = attrs.get("units"), attrs.get("calendar", "standard")
    units, calendar = (
        a.decode(errors="replace") if isinstance(a, bytes) else str(a) for a in given
    )
    is_time = re.match(r"\s*\w+ +since +\d", units, re.IGNORECASE)
    return TimeUnits(units, calendar.lower()) if is_time else None


def are_alike(one: TimeUnits, other: TimeUnits) -> bool:
    """Whether a number means the same date in both, however they are spelled."""
    if one == other:
        return True
    with contextlib.suppress(ValueError, TypeError):  # no dates, or none that can be compared
        return np.array_equal(one(_SOME_NUMBERS), other(_SOME_NUMBERS))
    return False


def differing_units(each: Iterable[Mapping[str, TimeUnits]]) -> str | None:
    """Describes a field whose numbers count from different dates in different sources, if any."""
    seen: dict[str, TimeUnits] = {}
    for name, own in (item for by_field in each for item in by_field.items()):
        if not are_alike(seen.setdefault(name, own), own):
            return (
                f"Field {name!r} counts {seen[name]} in one source, but {own} in another. Make "
                "each with jb.Arrays(..., dates=True)."
            )
    return None
