"""The interface of an array that stays on disk until its rows are asked for."""

import abc
import math

import numpy as np
from jaxtyping import Integer, Shaped

from jaxbatch.storage.stamps import check_unchanged, stamp


class StoredArray(abc.ABC):
    """An array inside the file at `path`."""

    def __init__(self, path: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._stamp = stamp(path)

    @abc.abstractmethod
    def load(self) -> np.ndarray:
        """Reads all of it."""

    @abc.abstractmethod
    def _read(self, rows: Integer[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
        """Reads the given rows."""

    def prepare(self) -> None:  # noqa: B027
        """Does once whatever reading single rows needs."""

    def __getitem__(self, rows: Integer[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
        check_unchanged(self.path, self._stamp)
        return self._read(rows)
