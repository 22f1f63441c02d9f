"""netCDF's conventions, which HDF5 knows nothing of: packed values, missing values and times."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import h5py
import numpy as np

from jaxbatch.casting import checked_cast
from jaxbatch.errors import DataError, extra

_PLACEHOLDER = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # goes before the name of a variable that a dimension has too
# What an unwritten value holds. Bytes have none here, since every value of theirs is in use.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 2**16 - 1,
    "int32": -(2**31) + 1,
    "uint32": 2**32 - 1,
    "int64": -(2**63) + 2,
    "uint64": 2**64 - 2,
    "float32": 15 * 2.0**119,
    "float64": 15 * 2.0**119,
}
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_TICKS = "microseconds since 1970-01-01"
_MOST_TICKS = 2**62
_SOME_NUMBERS = np.array([0, 1])


def variable_name(name: str, dataset: h5py.Dataset) -> str | None:
    """Returns netCDF's name for a dataset, or `None` if it only stands for a dimension."""
    label = dataset.attrs.get("NAME")
    if isinstance(label, bytes) and label.startswith(_PLACEHOLDER):
        return None
    return name.replace(_RENAMED, "")


@dataclasses.dataclass(frozen=True)
class Unpack:
    """Turns stored values into what they stand for. Missing ones are NaN, or masked integers."""

    dtype: np.dtype  # of the stored values, which may be unsigned ones kept in a signed type
    missing: np.ndarray
    low: np.generic | None
    high: np.generic | None
    scale: np.generic | None
    offset: np.generic | None

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self.dtype, copy=False)
        missing = np.isin(values, self.missing)
        if self.low is not None:
            missing |= values < self.low
        if self.high is not None:
            missing |= values > self.high
        with np.errstate(over="ignore"):  # of fill values, which are replaced below
            values = values if self.scale is None else values * self.scale
            values = values if self.offset is None else values + self.offset
        if not missing.any():
            return values
        if values.dtype.kind == "f":
            return np.where(missing, np.nan, values)
        return np.ma.MaskedArray(values, missing)


def unpacking(dataset: h5py.Dataset) -> Unpack | None:
    """Returns what a dataset's attributes ask for, if anything."""
    attrs, stored = dataset.attrs, dataset.dtype.newbyteorder("=")
    if stored.kind not in "iuf":
        return None
    is_netcdf = "_NCProperties" in dataset.file.attrs or any(
        name in attrs for name in ("_Netcdf4Dimid", "_Netcdf4Coordinates")
    )
    scale, offset = (_first(_numbers(attrs, name)) for name in ("scale_factor", "add_offset"))
    fill = _numbers(attrs, "_FillValue")
    # Elsewhere a whole `scale_factor` alone is more likely to be an image's zoom.
    if not (is_netcdf or fill.size or offset is not None or isinstance(scale, np.floating)):
        return None
    if is_netcdf and not fill.size and stored.name in _DEFAULT_FILLS:
        fill = np.array([_DEFAULT_FILLS[stored.name]], stored)
    unsigned = stored.kind == "i" and np.isin(attrs.get("_Unsigned", ""), [b"true", b"True"]).any()
    dtype = np.dtype(f"u{stored.itemsize}") if unsigned else stored

    def typed(values: np.ndarray) -> np.ndarray:
        """A float may round. Like netCDF4, this ignores a number that an integer cannot hold."""
        cast, lost = checked_cast(values, stored)
        return (cast if lost is None else cast[~lost]).astype(dtype)

    missing = np.concatenate([typed(fill), typed(_numbers(attrs, "missing_value"))])
    low, high = (_first(typed(_numbers(attrs, name))) for name in ("valid_min", "valid_max"))
    if len(both := typed(_numbers(attrs, "valid_range"))) == 2:
        low, high = both
    return Unpack(dtype, missing, low, high, scale, offset)


def _numbers(attrs: h5py.AttributeManager, name: str) -> np.ndarray:
    values = np.asarray(attrs.get(name, [])).reshape(-1)
    return values if values.dtype.kind in "iuf" else np.zeros(0)


def _first(values: np.ndarray) -> np.generic | None:
    return values[0] if values.size else None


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
