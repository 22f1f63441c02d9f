"""Finds the rows of an `xarray.Dataset`: one dimension, and the variables that lie along it."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.formats.arrays.chunked import Origin, libraries_of
from jaxbatch.formats.tables.text_dates import holds_dates

TIME = "time"


def is_dataset(value: object) -> bool:
    """Says whether a value is an `xarray.Dataset`."""
    return "xarray" in libraries_of(value) and hasattr(type(value), "data_vars")


class Labelled:
    """The variables of a data set that have the rows' dimension.

    Args:
        wanted: The names to keep, by default all. The rows' dates are kept in any case.
        dim: The dimension, by default the one that `row_dimension` finds.
        origin_of: Gives a variable's `Origin`, by name.

    Attributes:
        variables: By name, with the dimension's own coordinate first.
        dates: The first variable that has a date for each row, if any.
        grids: As in a source's `Description`.
    """

    def __init__(
        self,
        dataset: Any,
        wanted: Collection[str] | None,
        dim: str | None,
        origin_of: Callable[[str], Origin | None] = lambda name: None,
    ) -> None:
        every = {str(name): variable for name, variable in dataset.variables.items()}
        self.dim = row_dimension(dataset, dim)
        self.origin_of, along = origin_of, [n for n in every if self.dim in every[n].dims]
        for name in wanted or ():
            if arguments.choice("field", name, every) not in along:
                raise ValueError(
                    f"{name!r} has the dimensions {every[name].dims}, but rows lie along "
                    f"{self.dim!r}. Read it with xarray, and give it to your model as a constant, "
                    "or choose another dimension with dim=."
                )
        along.sort(key=lambda name: name != self.dim)
        self.dates = next((name for name in along if is_dated(every[name])), None)
        kept = [n for n in along if wanted is None or n in wanted or n == self.dates]
        self.variables, self.grids = {n: every[n] for n in kept}, dict[str, np.ndarray]()
        for name in kept:
            others = [own for own in every[name].dims if own != self.dim]
            self.grids[f"dimensions of {name!r}"] = np.array(others)
            self.grids |= {f"values of {n!r}": every[n].values for n in others if n in every}


def row_dimension(dataset: Any, dim: str | None) -> str:
    """Returns `dim`, or else `time`, the dimension of dates, or the largest variable's first."""
    dims = [*dataset.sizes]
    if not dims:
        raise ValueError("No variable has a dimension. A source needs at least one row.")
    if dim is not None:
        return arguments.choice("dim", dim, dims)
    if TIME in dims:
        return TIME
    found = [own for own in dims if own in dataset.coords and is_dated(dataset.variables[own])]
    if not found:
        variables = [v for v in (dataset.data_vars or dataset.coords).values() if v.ndim]
        largest = max((variable.size for variable in variables), default=0)
        found = [*dict.fromkeys(v.dims[0] for v in variables if v.size == largest)] or dims
    if len(found) > 1:
        raise ValueError(
            f"Rows could lie along any of the dimensions {arguments.listed(found)}. Choose one, as "
            f"in dim={found[0]!r}."
        )
    return found[0]


def is_dated(array: Any) -> bool:
    """Says whether an array of xarray or Zarr is a list of dates. It reads at most the first."""
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return holds_dates(np.asarray(array[:1]))
    return array.ndim == 1 and array.dtype.kind == "M"


def check_first_axis_is_time(name: str, value: Any) -> None:
    """Refuses an `xarray.DataArray` whose labels say that its first axis is not time, going on."""
    if "xarray" not in libraries_of(value) or not hasattr(value, "coords"):
        return
    dated = [own for own in value.coords.values() if is_dated(own.variable)]
    rise = (o.dims == value.dims[:1] and (o.values[1:] >= o.values[:-1]).all() for o in dated)
    if TIME in value.dims[1:] or not all(rise):
        raise ValueError(
            f"In a dict, {name!r} would be read along its first axis as stored, but by its labels "
            "time does not rise along that. Pass xarray.Dataset(the dict), which keeps its dates."
        )
