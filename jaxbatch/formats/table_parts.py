"""What a table asks of each of its files, and the kind of part whose rows are all at hand."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int64

from jaxbatch.errors import DataError
from jaxbatch.formats.arrow_columns import Leaf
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
    """

    name: str
    schema: Any
    groups: Int64[np.ndarray, " groups"]
    path: str | None = None
    file: StoredFile | None = None
    piece_rows = PIECE_ROWS
    constants: Mapping[str, Any] = MappingProxyType({})

    def add_constants(self, values: Mapping[str, Any]) -> None:
        """Adds those of these columns that it does not have."""
        self.constants = {n: v for n, v in values.items() if n not in self.schema.names}
        for name, value in self.constants.items():
            self.schema = self.schema.append(pa.field(name, pa.scalar(value).type))

    @abc.abstractmethod
    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        """Yields the column that holds a leaf, in Arrow arrays of any size."""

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
