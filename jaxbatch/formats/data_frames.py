"""Takes an Arrow table, a pandas or Polars frame or a Hugging Face data set as a table's part."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.table_parts import LoadedPart


def is_frame(data: Any) -> bool:
    """Whether this is data in memory, as opposed to paths."""
    is_table = hasattr(data, "__arrow_c_stream__") or hasattr(data, "column_names")
    return is_table or isinstance(data, Mapping) or _library(data) in ("pandas", "polars")


class FramePart(LoadedPart):
    """Converts only the columns that are `wanted`, and copies no more than Arrow must.

    Attributes:
        order: The stored row that each row is, if a data set was shuffled, filtered or selected.
        columns: The names of all columns, wanted or not.
    """

    def __init__(self, data: Any, wanted: Callable[[str], bool]) -> None:
        self.name = f"the {type(data).__name__}"
        self.order: Int64[np.ndarray, " rows"] | None = None
        if _library(data) == "datasets" and not isinstance(data, pa.Table):
            self._take_data_set(data)
            return
        if hasattr(data, "collect"):
            raise TypeError(f"Table cannot take a {type(data).__name__}. Call its collect() first.")
        try:
            table = self._from_pandas(data, wanted) if _library(data) == "pandas" else None
            if table is None:
                table = data.to_arrow() if _library(data) == "polars" else data
                table = pa.table(dict(table) if isinstance(table, Mapping) else table)
                self.columns = table.column_names
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"Arrow cannot hold {self.name}: {'. '.join(map(str, error.args)):.300}. Give each "
                "column one type, or leave it out of fields."
            ) from error
        self._data = table.select([at for at, n in enumerate(table.column_names) if wanted(n)])
        self.measure()

    def load(self) -> Any:
        return self._data if isinstance(self._data, pa.Table) else self._data.table

    def _from_pandas(self, frame: Any, wanted: Callable[[str], bool]) -> Any:
        frame = frame.to_frame() if frame.ndim == 1 else frame
        if frame.columns.nlevels > 1:  # named as a struct's members are
            levels = (filter(None, map(str, names)) for names in frame.columns)
            frame = frame.set_axis([*map("/".join, levels)], axis=1)
        # An index with a name is data, such as the dates. Any other only numbers the rows.
        named = [name for name in frame.index.names if name is not None and name not in frame]
        frame = (frame.reset_index(named) if named else frame).rename(columns=str)
        self.columns = list(frame.columns)
        chosen = frame.loc[:, [wanted(name) for name in self.columns]]
        if chosen.columns.empty:  # keeps the rows, so that the error is about the columns
            return pa.table({"": pa.nulls(len(frame))}).select([])
        return pa.Table.from_pandas(chosen, preserve_index=False)

    def _take_data_set(self, data: Any) -> None:
        if isinstance(data, Mapping):
            raise DataError(
                f"The data set holds the splits {arguments.listed(map(str, data))}. Choose one, as "
                f"in data[{str(next(iter(data), 'train'))!r}]."
            )
        if not hasattr(data, "data"):
            raise TypeError(
                f"The rows of this {type(data).__name__} cannot be read by number. Give Table its "
                "Parquet files, or load it without streaming=True."
            )
        if data.format["type"] == "custom":
            raise ValueError(
                "The data set has a transform, which Table would not run. Pass "
                "data.with_format(None) and use jb.map_rows, or wrap it in jb.Records."
            )
        # The library's table pickles as a path if it is mapped. Its index map has no public name.
        self._data, self.columns = data.data, data.column_names
        if (indices := data._indices) is not None:
            self.order = indices.column(0).to_numpy().astype(np.int64)
        self.measure()
        self.schema = self.schema.with_metadata(data.features.arrow_schema.metadata)


def _library(data: Any) -> str:
    """Names the package of an object's class or of a base class, without importing any."""
    packages = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((name for name in packages if name in ("pandas", "polars", "datasets")), "")
