"""netCDF's conventions for packed and missing values, which HDF5 itself knows nothing of."""

import dataclasses

import h5py
import numpy as np

from jaxbatch.casting import checked_cast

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
