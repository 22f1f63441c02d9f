"""Finds the rows of an `xarray.Dataset`: one dimension, and the variables that lie along it."""

from collections.abc import Callable, Collection
from typing import Any

from jaxbatch import arguments
from jaxbatch.formats.arrays.chunked import Origin, libraries_of

TIME = "time"


def is_dataset(value: object) -> bool:
    """Says whether a value is an `xarray.Dataset`."""
    return "xarray" in libraries_of(value) and hasattr(type(value), "data_vars")


class Labelled:
    """The variables of a data set that have the rows' dimension.

    Args:
        wanted: The names to keep, by default all. The dimension's dates are kept in any case.
        dim: The dimension, by default the one that `row_dimension` finds.
        origin_of: Gives a variable's `Origin`, by name.

    Attributes:
        variables: By name, with the dimension's own coordinate first.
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
        self.dates = self.dim if self.dim in along and _holds_dates(every[self.dim]) else None
        kept = [n for n in along if wanted is None or n in wanted or n == self.dates]
        self.variables = {n: every[n] for n in sorted(kept, key=lambda name: name != self.dim)}


def row_dimension(dataset: Any, dim: str | None) -> str:
    """Returns `dim`, or else `time`, the dimension of dates, or the largest variable's first."""
    dims = [*dataset.sizes]
    if not dims:
        raise ValueError("No variable has a dimension. A source needs at least one row.")
    if dim is not None:
        return arguments.choice("dim", dim, dims)
    if TIME in dims:
        return TIME
    found = [own for own in dims if own in dataset.coords and _holds_dates(dataset.variables[own])]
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


def _holds_dates(variable: Any) -> bool:
    if variable.ndim != 1 or variable.dtype.kind != "O" or not variable.size:
        return variable.ndim == 1 and variable.dtype.kind == "M"
    return hasattr(variable[0].values.item(), "timetuple")  # as cftime's dates have
