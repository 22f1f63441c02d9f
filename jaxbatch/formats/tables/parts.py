"""What a table asks of each of its parts, and the parts whose rows are already in memory."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int64

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import Leaf, leaves_of
from jaxbatch.offsets import Offsets
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import StoredFile

PIECE_ROWS = 2**13


class Part(abc.ABC):
    """A file, or a table in memory. It pickles without what it can read again.

    Attributes:
        name: Names it in a message.
        path: Where it came from, if from a file.
        file: That file, if its bytes alone decide the rows, so that what is decoded may be kept.
        schema: Its Arrow schema.
        groups: The rows in each group. A group can only be read from its start.
        piece_rows: How many rows of a group are decoded at a time.
        constants: Further columns, with one value each.
        faults: The reason for each row that is broken as a whole.
    """

    name: str
    schema: Any
    groups: Int64[np.ndarray, " groups"]
    path: str | None = None
    file: StoredFile | None = None
    piece_rows = PIECE_ROWS
    constants: Mapping[str, Any] = MappingProxyType({})
    faults: Mapping[int, str] = MappingProxyType({})

    @property
    def key(self) -> str | None:
        """Stands for its rows in the keys of a cache, if they may be kept."""
        return self.file.key if self.file else None

    def leaves(self) -> list[Leaf]:
        """Returns the leaves of its schema."""
        return leaves_of(self.schema)

    def add_constants(self, values: Mapping[str, Any]) -> None:
        """Adds those of these columns that it does not have."""
        self.constants = {n: v for n, v in values.items() if n not in self.schema.names}
        for name, value in self.constants.items():
            self.schema = self.schema.append(pa.field(name, pa.scalar(value).type))

    @abc.abstractmethod
    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        """Yields the column that holds a leaf, in Arrow arrays of any size."""

    def fetched(self, group: int, leaves: Sequence[Leaf]) -> contextlib.AbstractContextManager[Any]:
        """May fetch these leaves now, in one request. The result wraps a thread's reads of them."""
        return contextlib.nullcontext()

    def bounds(self, leaf: Leaf) -> tuple[Any, Any] | None:
        """Returns a column's least and greatest value, if it is known to have no nulls."""
        return None

    def null_count(self, leaf: Leaf) -> int | None:
        """Returns how many rows of a column are null, if that takes no reading."""
        return int(self.groups.sum()) if leaf.kind == "nulls" and not leaf.depth else None

    def find(self, group: int, leaf: Leaf, passed: int, values: np.ndarray) -> int:
        """Returns where the file has these values, after `passed` bytes of their group, or -1."""
        return -1

    def pieces(self, group: int, leaf: Leaf) -> Iterator[Any]:
        """Yields the column in arrays of `piece_rows` rows, and then one with the rest."""
        left, held = int(self.groups[group]), []
        is_constant = leaf.name in self.constants
        with self.reading():
            for array in (
                [pa.repeat(self.constants[leaf.name], left)]
                if is_constant
                else self.arrays(group, leaf)
            ):
                held.append(array)
                while left and sum(map(len, held)) >= (count := min(left, self.piece_rows)):
                    joined = held[0] if len(held) == 1 else pa.concat_arrays(held)
                    held = [joined.slice(count)] if len(joined) > count else []
                    left -= count
                    yield joined.slice(0, count)
            if left:
                raise pa.ArrowInvalid(f"column {leaf.name!r} lacks {left:,} of its rows")

    def row_name(self, row: int) -> str:
        """Names a row for a message."""
        return f"row {row:,} of {self.name}"

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns pyarrow's errors into one that names the file."""
        try:
            yield
        except (DataError, MemoryError):
            raise
        except (pa.ArrowException, OSError, EOFError, UnicodeError) as error:
            if self.file is not None:
                self.file.check()
            raise DataError(
                f"{self.name} is cut off or damaged ({str(error).strip():.200}). Download or "
                "write it again."
            ) from error


class LoadedPart(Part):
    """A part that is in memory or mapped into it, so that any row can be had without a cache."""

    @abc.abstractmethod
    def load(self) -> Any:
        """Returns the Arrow table. Each process calls it once."""

    @functools.cached_property
    def table(self) -> Any:
        """The Arrow table."""
        with self.reading():
            return self.load()

    def measure(self) -> None:
        """Sets `schema` and `groups`."""
        self.schema, rows = self.table.schema, self.table.num_rows
        self.groups = np.diff(np.arange(0, rows, PIECE_ROWS), append=rows)

    def column(self, leaf: Leaf) -> Any:
        """Returns the chunked array that holds a leaf."""
        return self.table.column(leaf.path[0])

    def null_count(self, leaf: Leaf) -> int | None:
        if leaf.name in self.constants or len(leaf.path) > 1:
            return super().null_count(leaf)
        return self.column(leaf).null_count

    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        return iter(self.column(leaf).slice(group * PIECE_ROWS, PIECE_ROWS).chunks)

    def take(self, rows: Int64[np.ndarray, " n"], leaf: Leaf) -> Any:
        """Returns these rows of the column, as one array."""
        if leaf.name in self.constants:
            return pa.repeat(self.constants[leaf.name], len(rows))
        column = self.column(leaf)
        if column.num_chunks == 1:
            with contextlib.suppress(pa.ArrowNotImplementedError):  # as for view types
                return column.chunk(0).take(rows)
        # A chunked array's own `take` would first join all of its chunks.
        if leaf.path[0] not in self._chunks:
            self._chunks[leaf.path[0]] = column.chunks, Offsets([len(c) for c in column.chunks])
        chunks, offsets = self._chunks[leaf.path[0]]
        numbers, within = offsets.locate(rows)
        # The sum leaves a gap between chunks.
        _, firsts, counts = Spans.end_to_end(rows + numbers, np.ones_like(rows)).merged()
        stretches = np.column_stack([numbers[firsts], within[firsts], counts]).tolist()
        return pa.concat_arrays(
            [chunks[number].slice(at, count) for number, at, count in stretches]
        )

    @functools.cached_property
    def _chunks(self) -> dict[str, tuple[list[Any], Offsets]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("table", "_chunks")}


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
