"""Holds every batch of a loader to one set of fields, shapes and types."""

from collections.abc import Callable

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import checked_cast, fill_value, is_numeric
from jaxbatch.columns.ragged import Ragged, format_shape, with_time
from jaxbatch.errors import DataError
from jaxbatch.read.precision import check_precision
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import default_fill
from jaxbatch.sources.core.probing import first_results, probe
from jaxbatch.sources.core.protocol import Fields


class Schema:
    """The shape of a row in each numeric field, and the type that the device will hold it in.

    Attributes:
        shapes: Each field's row, with `None` for a time axis.
        time_axes: That axis, for the fields that have one.
        fills: What each field holds where it has no data, in its type.
        flat: The fields that can be copied without their padding, for the device to zero it.
        steady: The fields with a time axis that had one length in all the rows tried.
    """

    def __init__(self, source: BaseSource, device_dtype: Callable[[np.dtype], np.dtype]) -> None:
        found, axes = probe(source), source.description.time_axes
        if not found.shapes:
            raise TypeError(
                f"This {source.description.kind} has only the host fields "
                f"{arguments.listed(found.host_fields)}, which no device can hold. "
                + ways_to_device(found.host_fields[0] if found.host_fields else "name")
            )
        self.shapes, self._host_fields = found.shapes, set(found.host_fields)
        self.time_axes = {
            name: self.shapes[arguments.choice("field in time_axes", name, self.shapes)].index(None)
            for name in axes
        }
        self.dtypes = {name: device_dtype(dtype) for name, dtype in found.dtypes.items()}
        self.fills = {name: np.zeros((), dtype) for name, dtype in self.dtypes.items()}
        defaults = {name: default_fill(name, self.dtypes[name]) for name in axes}
        for name, value in {**defaults, **source.description.fill}.items():
            default = defaults[arguments.choice("variable-length field in fill", name, axes)]
            if default < 0 and self.dtypes[name].kind == "u" and np.array_equal(value, default):
                self.dtypes[name] = device_dtype(np.dtype(np.int64))
            self.fills[name] = fill_value(f"The fill of {name!r}", value, self.dtypes[name])
        flat = (name for name in sorted(axes) if found.rows[0][name].is_flat)
        self.flat = tuple(name for name in flat if not self.fills[name])
        self.steady = {n for n in axes if len({row[n].lengths[0] for row in found.rows}) == 1}
        # If no row fits, the fault is the field's, and masking would hide the whole source.
        narrowed = [n for n in self.shapes if not np.can_cast(found.dtypes[n], self.dtypes[n])]
        first_results(
            lambda row: [self.cast(n, np.asarray(row[n][0])) for n in narrowed], found.rows
        )
        check_precision(source, found, self.dtypes)

    def __str__(self) -> str:
        return ", ".join(f"{n}={self.dtypes[n]}{format_shape(s)}" for n, s in self.shapes.items())

    def check(self, fields: Fields) -> Fields:
        """Returns the numeric fields, unless their names or shapes are unusual."""
        if fields.keys() != self.shapes.keys():
            given = fields
            fields = {
                name: array
                for name, array in given.items()
                if name in self.shapes
                or (name not in self._host_fields and is_numeric(array.dtype))
            }
            if fields.keys() != self.shapes.keys():
                raise DataError(
                    f"A row has the fields {arguments.listed(given)}, but other "
                    f"rows have {arguments.listed(self.shapes)}. Give all rows the same fields, "
                    "with numbers in place of any None, or leave the others out."
                )
        for name, array in fields.items():
            if array.dtype != self.dtypes[name] and not is_numeric(array.dtype):
                raise DataError(
                    f"Field {name!r} holds {array[0]!r:.80} in a row, but numbers in other rows. "
                    "Give it numbers in all rows, or leave the field out."
                )
            if array.shape[1:] == self.shapes[name]:
                continue
            if name in self.time_axes and array.shape[1:] == (None,) and not array.lengths.any():
                empty = np.zeros(with_time(self.shapes[name], 0), self.dtypes[name])
                fields[name] = Ragged.of(name, [empty] * len(array), self.time_axes[name])
                continue  # an empty Python list has no other axes to be wrong
            raise DataError(
                f"Field {name!r} has shape {format_shape(array.shape[1:])} in a row, but "
                f"{format_shape(self.shapes[name])} in other rows. Give all rows the same shape."
            )
        return fields

    def cast(self, name: str, array: np.ndarray) -> np.ndarray:
        """Returns the array in its field's type, unless a value does not fit."""
        return cast(name, array, self.dtypes[name])


def ways_to_device(name: str) -> str:
    """Says how to make numbers of a host field, for a message."""
    return (
        f"To bring one to the device, give a Table categories=[{name!r}] or label={name!r} for "
        f"classes, and dtypes={{{name!r}: 'float32'}} or stack= for 64-bit integers. Use "
        "jb.tokenize for text, jb.Images or jb.Audio for files, and jb.map_rows for anything else."
    )


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round. Any other change of value is an error."""
    if array.dtype.kind == "b":  # Pillow stores true as 255, which JAX would count as -1
        array = array.view(np.uint8) != 0
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise DataError(f"Field {name!r} is complex in a row, but {dtype} in others. Use one type.")
    result, lost = checked_cast(array, dtype)
    if lost is None:
        return result
    if array.dtype.kind == dtype.kind and array.itemsize == 2 * dtype.itemsize >= 8:
        effect = "wrap" if dtype.kind in "iu" else "overflow"
        problem = f"would {effect} in the device's {dtype}. Rescale it, or turn on jax_enable_x64"
        problem += ", or leave it out of the source's fields"
    else:
        problem = (
            f"does not fit the {dtype} of other rows. Give the field one type in all rows, such as "
            "float"
        )
    raise DataError(f"Field {name!r} holds {array[lost][0]}, which {problem}.")
