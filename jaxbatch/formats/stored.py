"""Arrays that stay where they lie until their rows are asked for."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Int64, Shaped

from jaxbatch.formats.time_units import TimeUnits
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import Read, StoredFile, read_all
from jaxbatch.threads import thread_map

T = TypeVar("T")
R = TypeVar("R")
Counts = Int64[np.ndarray, " n"]
Decoder = Callable[[np.ndarray], np.ndarray]  # from rows as stored to what they stand for


class Reading:
    """Collects reads from many arrays, so that a disk or a store can work on all of them at once.

    The arrays that were returned within a `with` block are filled when it ends.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.pending: list[Read] = []

    def __enter__(self) -> "Reading":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error is None and self.pending:
            read_all(self.pending, self.cache)


@contextlib.contextmanager
def unchanged(files: Sequence[StoredFile]) -> Iterator[None]:
    """Raises if a local file changes before the block ends, whatever other error that caused.

    HDF5 reads zeros past the end of a file that was cut, and a cache outlives a file.
    """
    local = [file for file in files if not file.is_remote]
    try:
        yield
    except Exception:
        for file in local:
            file.check()
        raise
    for file in local:
        file.check()


def for_each(call: Callable[[T], R], items: Iterable[T], *, remote: bool) -> list[R]:
    """Returns `call(item)` for each item: in turn, or all at once if they wait for a store."""
    return thread_map(call, items) if remote else [call(item) for item in items]


class RawArray(abc.ABC):
    """Values just as they are stored.

    Attributes:
        nbytes: The memory that loading it takes, or `None` if it is never to be loaded.
        block_rows: The rows that are stored together, if reading one costs as much as all.
        in_memory: All its values, if they need no reading and no checks.
    """

    block_rows: int | None = None
    is_remote = False
    in_memory: np.ndarray | None = None

    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes: int | None = math.prod(shape) * dtype.itemsize

    @abc.abstractmethod
    def stretches(
        self, starts: Counts, counts: Counts, reading: Reading
    ) -> Shaped[np.ndarray, "total ..."]:
        """Returns `counts` rows from each of `starts`, end to end."""

    def take(self, rows: Counts, reading: Reading) -> Shaped[np.ndarray, "n ..."]:
        """Returns the given rows."""
        return self.stretches(rows, np.ones(len(rows), np.int64), reading)

    def load(self, cache: Cache) -> np.ndarray:
        """Reads all of it."""
        with Reading(cache) as reading:
            return self.stretches(np.zeros(1, np.int64), np.array(self.shape[:1]), reading)

    def prepare(self, cache: Cache) -> None:  # noqa: B027
        """Does once whatever reading single rows needs."""


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A field: a raw array, and the steps that turn its rows into the field's values.

    Attributes:
        item_dtype: The type of each row's values, if its rows are arrays of different lengths.
        pickled: Whether its values are pickled, and so cannot be read.
        time_units: What its numbers count, if they stand for dates.
    """

    raw: RawArray
    shape: tuple[int, ...]
    dtype: np.dtype
    steps: tuple[Decoder, ...] = ()
    item_dtype: np.dtype | None = None
    pickled: bool = False
    time_units: TimeUnits | None = None

    @classmethod
    def of(cls, raw: RawArray) -> "StoredArray":
        """Returns the field whose values are those stored."""
        return cls(raw, raw.shape, raw.dtype)

    def then(self, step: Decoder) -> "StoredArray":
        """Returns the field with one more step."""
        none = step(np.empty((0, *self.shape[1:]), self.dtype))
        shape = self.shape and (self.shape[0], *none.shape[1:])
        return dataclasses.replace(self, shape=shape, dtype=none.dtype, steps=(*self.steps, step))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """Turns rows of `raw` into the field's."""
        for step in self.steps:
            rows = step(rows)
        return rows
