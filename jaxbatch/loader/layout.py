"""Holds every batch of a loader to one set of fields, shapes and types."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.sources.access import read_rows, spread
from jaxbatch.sources.protocol import Fields, Source

_PROBES, _PROBE_TRIES = 5, 65
_WIDE = ("int64", "uint64", "float64", "complex128")


class Layout:
    """The shape of a row in each field, and the type that the device will hold it in.

    It goes by the majority of a few evenly spaced rows, so that one odd row is the one blamed.
    """

    def __init__(self, source: Source) -> None:
        probes = _probe(source)
        shapes = [tuple(sorted((n, a.shape[1:]) for n, a in probe.items())) for probe in probes]
        (usual, votes), *others = collections.Counter(shapes).most_common()
        if 2 * votes <= len(probes):
            raise DataError(
                f"The rows have no usual shape: one has {dict(usual)} and another has "
                f"{dict(others[0][0])}. Pad or cut all rows to the same shape."
            )
        probes = [probe for probe, shape in zip(probes, shapes, strict=True) if shape == usual]
        self._shapes = dict(usual)
        self._dtypes = {
            name: _device_dtype(np.result_type(*(probe[name].dtype for probe in probes)))
            for name in self._shapes
        }
        self.row_bytes = sum(math.prod(s) * self._dtypes[n].itemsize for n, s in usual)
        self._wide = [n for n, d in self._dtypes.items() if d.name in _WIDE]
        # If no probe fits, the fault is the field's, and masking would hide the whole source.
        _some(self.conform, probes)

    def conform(self, fields: Fields) -> Fields:
        """Casts the fields to their types, and raises if a shape or a value does not fit."""
        if fields.keys() != self._shapes.keys():
            raise DataError(
                f"A row has the fields {arguments.listed(fields)}, but other rows have "
                f"{arguments.listed(self._shapes)}. Give all rows the same fields."
            )
        for name, array in fields.items():
            if array.shape[1:] != self._shapes[name]:
                raise DataError(
                    f"Field {name!r} has shape {array.shape[1:]} in a row, but "
                    f"{self._shapes[name]} in other rows. Give all rows the same shape."
                )
        return {name: _cast(name, array, self._dtypes[name]) for name, array in fields.items()}

    def zeros(self, rows: int) -> Fields:
        """Returns that many filler rows."""
        return {n: np.zeros((rows, *shape), self._dtypes[n]) for n, shape in self._shapes.items()}

    def check_transferable(self) -> None:
        """Raises if JAX would now narrow a field, which it does without checking the values."""
        for name in self._wide:
            if _device_dtype(self._dtypes[name]) != self._dtypes[name]:
                raise ValueError(
                    f"Field {name!r} is {self._dtypes[name]}, but jax_enable_x64 has been turned "
                    "off since this loader was made. Turn it on, or make the loader again."
                )


def _probe(source: Source) -> list[Fields]:
    rows = [*spread(len(source), _PROBES).tolist(), *spread(len(source), _PROBE_TRIES).tolist()]
    return _some(lambda row: read_rows(source, np.array([row])), dict.fromkeys(rows))


def _some(attempt: Callable[[Any], Fields], rows: Iterable[Any]) -> list[Fields]:
    """Returns the first few results, or raises the first error if there are none."""
    results, errors = [], []
    for row in rows:
        try:
            results.append(attempt(row))
        except Exception as error:
            errors.append(error)
        if len(results) == _PROBES:
            break
    if not results:
        errors[0].add_note(f"None of the {len(errors)} rows tried could be used.")
        raise errors[0]
    return results


def _device_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round. Any other change of value is an error."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise DataError(f"Field {name!r} is complex in a row, but {dtype} in others. Use one type.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            changed = np.isinf(cast)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            changed = cast != array
    if not changed.any():
        return cast
    if _device_dtype(array.dtype) == dtype:
        effect = "wrap" if dtype.kind in "iu" else "overflow"
        problem = f"would {effect} in the device's {dtype}. Rescale it, or turn on jax_enable_x64"
    else:
        problem = f"does not fit the {dtype} of other rows. Give the field one type in all rows"
    raise DataError(f"Field {name!r} holds {array[changed][0]}, which {problem}.")
