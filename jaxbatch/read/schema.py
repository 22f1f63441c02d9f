"""Holds every batch of a loader to one set of fields, shapes and types."""

import collections
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.ops.inputs import fill_value
from jaxbatch.sources.probing import first_results, probe
from jaxbatch.sources.protocol import Fields, Source
from jaxbatch.sources.ragged import Flat, Listed, Shape, format_shape, with_time

_WIDE = ("int64", "uint64", "float64", "complex128")


class Layout:
    """The shape of a row in each field, and the type that the device will hold it in.

    It goes by the majority of a few evenly spaced rows, so that one odd row is the one blamed.

    Attributes:
        shapes: Each field's row, with `None` for a time axis.
        time_axes: That axis, for the fields that have one.
        fills: What each field holds where it has no data, in its type.
        windowed: The fields that the host leaves unpadded, for the device to zero past each row.
    """

    def __init__(self, source: Source) -> None:
        axes = source.description.time_axes
        probes = [{n: row[n] for n in found.shapes} for found in [probe(source)] for row in found.rows]
        shapes = [tuple(sorted((n, a.shape[1:]) for n, a in row.items())) for row in probes]
        (usual, votes), *others = collections.Counter(shapes).most_common()
        if 2 * votes <= len(probes):
            raise DataError(
                f"The rows have no usual shape: one has {dict(usual)} and another has "
                f"{dict(others[0][0])}. Give all rows the same shape or, to have them padded, use "
                "jb.Sequences, or jb.Records with lengths. All of a row's padded fields must share "
                "one length."
            )
        probes = [row for row, shape in zip(probes, shapes, strict=True) if shape == usual]
        self.shapes: dict[str, Shape] = dict(usual)
        self.time_axes = {
            name: self.shapes[arguments.choice("field in time_axes", name, self.shapes)].index(None)
            for name in axes
        }
        self._dtypes = {
            name: device_dtype(np.result_type(*(row[name].dtype for row in probes)))
            for name in self.shapes
        }
        self.fills = {name: np.zeros((), dtype) for name, dtype in self._dtypes.items()}
        fills = source.description.fill if axes else None
        if not isinstance(fills, Mapping | None):
            raise TypeError(f'fill must be a dict, such as {{"labels": -100}}, not {fills!r}.')
        for name, value in (fills or {}).items():
            arguments.choice("variable-length field in fill", name, axes)
            self.fills[name] = fill_value(f"The fill of {name!r}", value, self._dtypes[name])
        flat = (name for name in sorted(axes) if isinstance(probes[0][name], Flat))
        self.windowed = tuple(name for name in flat if not self.fills[name])
        self._wide = [n for n, d in self._dtypes.items() if d.name in _WIDE]
        # If no probe fits, the fault is the field's, and masking would hide the whole source.
        first_results(
            lambda row: {n: self.cast(n, a[0] if n in axes else a) for n, a in row.items()},
            probes,
        )

    def __str__(self) -> str:
        return ", ".join(f"{n}={self._dtypes[n]}{format_shape(s)}" for n, s in self.shapes.items())

    def check(self, fields: Fields) -> Fields:
        """Returns the fields, unless their names or shapes are unusual."""
        if fields.keys() != self.shapes.keys():
            raise DataError(
                f"A row has the fields {arguments.listed(fields)}, but other rows have "
                f"{arguments.listed(self.shapes)}. Give all rows the same fields."
            )
        for name, array in fields.items():
            if array.shape[1:] == self.shapes[name]:
                continue
            if name in self.time_axes and array.shape[1:] == (None,) and not array.lengths.any():
                empty = np.zeros(with_time(self.shapes[name], 0), self._dtypes[name])
                fields[name] = Listed(name, [empty] * len(array), self.time_axes[name])
                continue  # an empty Python list has no other axes to be wrong
            raise DataError(
                f"Field {name!r} has shape {format_shape(array.shape[1:])} in a row, but "
                f"{format_shape(self.shapes[name])} in other rows. Give all rows the same shape."
            )
        return fields

    def cast(self, name: str, array: np.ndarray) -> np.ndarray:
        """Returns the array in its field's type, unless a value does not fit."""
        return cast(name, array, self._dtypes[name])

    def check_transferable(self) -> None:
        """Raises if JAX would now narrow a field, which it does without checking the values."""
        for name in self._wide:
            if device_dtype(self._dtypes[name]) != self._dtypes[name]:
                raise ValueError(
                    f"Field {name!r} is {self._dtypes[name]}, but jax_enable_x64 has been turned "
                    "off since this loader was made. Turn it on, or make the loader again."
                )


def device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX will hold this one in."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round. Any other change of value is an error."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise DataError(f"Field {name!r} is complex in a row, but {dtype} in others. Use one type.")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            changed = np.isinf(result)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            changed = result != array
    if not changed.any():
        return result
    if device_dtype(array.dtype) == dtype:
        effect = "wrap" if dtype.kind in "iu" else "overflow"
        problem = f"would {effect} in the device's {dtype}. Rescale it, or turn on jax_enable_x64"
    else:
        problem = f"does not fit the {dtype} of other rows. Give the field one type in all rows"
    raise DataError(f"Field {name!r} holds {array[changed][0]}, which {problem}.")
